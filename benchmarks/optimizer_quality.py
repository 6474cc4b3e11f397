"""Held-out loss of SmolLM2-135M after a full fine-tune with fp32 AdamW, and with each low-bit optimizer.

Weights are fp32 in every run, so that the optimizer's state is all that differs. Paged optimizers give the weights of
their unpaged twins, and are left out.
"""

from pathlib import Path

from benchmarks.quality import Curve, held_out_curve, parser_for, print_final_losses
from memtune.runtime.device import has_fp8, parse_device

RUNS = (
    ("torch.optim.AdamW", 0),
    ("torch.optim.AdamW", 1),
    ("memtune.optim.AdamW8bit", 0),
    ("bitsandbytes.optim.AdamW8bit", 0),
    ("torchao.optim.AdamW8bit", 0),
    ("torchao.optim.AdamWFp8", 0),
    ("torchao.optim.AdamW4bit", 0),
    ("bitsandbytes.optim.AdEMAMix8bit", 0),
)


def _plot(curves: dict[str, Curve], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    for label, curve in curves.items():
        axes.plot(
            list(curve), list(curve.values()), "--" if label.startswith("torch.") else "-", marker=".", label=label
        )
    axes.set(xlabel="step", ylabel="held-out loss")
    axes.legend(fontsize="small", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = parser_for(__doc__, "runs/benchmark-quality")
    parser.add_argument("--plot", type=Path, help="where to write the curves, as a PNG file")
    arguments, curves = parser.parse_args(), {}
    for path, seed in RUNS:
        if "Fp8" in path and not has_fp8(parse_device("auto")):
            continue
        overrides = [f"optimizer={path}", f"seed={seed}", "dtype=fp32"]
        curves[f"{path}, seed {seed}"] = held_out_curve(f"{path}-{seed}", overrides, arguments)
    print_final_losses("optimizer", curves)
    if arguments.plot:
        _plot(curves, arguments.plot)


if __name__ == "__main__":
    main()
