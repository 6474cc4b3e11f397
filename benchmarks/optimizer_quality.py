"""Held-out loss of SmolLM2-135M after a full fine-tune with fp32 AdamW, and with each low-bit optimizer.

Weights are fp32 in every run, so that the optimizer's state is all that differs. Paged optimizers give the weights of
their unpaged twins, and are left out.
"""

from pathlib import Path

from benchmarks.harness import folder_name
from benchmarks.quality import Curve, held_out_curve, parser_for, print_final_losses
from memtune.runtime.device import has_fp8, parse_device

RUNS = (  # an optimizer, and any other overrides
    "torch.optim.AdamW",
    "torch.optim.AdamW seed=1",
    "memtune.optim.AdamW8bit",
    "bitsandbytes.optim.AdamW8bit",
    "bitsandbytes.optim.AdEMAMix8bit",
    "torchao.optim.AdamW4bit",
    "torchao.optim.AdamW8bit",
    "torchao.optim.AdamWFp8",
    "torchao.optim.AdamWFp8 full_precision_params=[embed_tokens]",
)


def _plot(curves: dict[str, Curve], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 5), layout="constrained")
    axes = figure.subplots()
    for label, curve in curves.items():
        axes.plot(
            list(curve), list(curve.values()), "--" if label.startswith("torch.") else "-", marker=".", label=label
        )
    # The scale suits the curves near fp32's. One that diverges leaves the picture.
    fp32 = curves[RUNS[0]].values()
    axes.set(xlabel="step", ylabel="held-out loss", ylim=(0.99 * min(fp32), 1.07 * max(fp32)))
    figure.legend(loc="outside lower center", ncols=2, fontsize="small", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = parser_for(__doc__, "runs/benchmark-quality")
    parser.add_argument("--plot", type=Path, help="where to write the curves, as a PNG file")
    arguments, curves = parser.parse_args(), {}
    for run in RUNS:
        path, *overrides = run.split()
        if "Fp8" in path and not has_fp8(parse_device("auto")):
            continue
        name = folder_name(run)
        curves[run] = held_out_curve(name, [f"optimizer={path}", "seed=0", "dtype=fp32", *overrides], arguments)
    print_final_losses("optimizer", curves)
    if arguments.plot:
        _plot(curves, arguments.plot)


if __name__ == "__main__":
    main()
