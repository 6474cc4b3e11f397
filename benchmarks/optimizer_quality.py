"""Held-out loss of SmolLM2-135M after a full fine-tune with fp32 AdamW, and with each low-bit optimizer.

Weights are fp32 in every run, so that the optimizer's state is all that differs. Paged optimizers give the weights of
their unpaged twins, and are left out.
"""

import argparse
from pathlib import Path

from benchmarks.harness import hardware, print_table, train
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


def _plot(curves: dict[str, dict[int, float]], path: Path) -> None:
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--tokens", type=int, default=128, help="in a step")
    parser.add_argument("--folder", type=Path, default=Path("runs/benchmark-quality"))
    parser.add_argument("--plot", type=Path, help="where to write the curves, as a PNG file")
    arguments, curves = parser.parse_args(), {}
    shared = [
        f"dataset.source={arguments.data}", f"dataset.max_seq_len={arguments.tokens}", f"max_steps={arguments.steps}",
        "dtype=fp32", "optimizer.lr=5e-5", "optimizer.weight_decay=0.01", "lr_scheduler.warmup_steps=10", "export=false",
        "validation.share=0.015", f"validation.every_n_steps={arguments.steps // 4}",
    ]  # fmt: skip
    for path, seed in RUNS:
        if "Fp8" in path and not has_fp8(parse_device("auto")):
            continue
        overrides = [f"optimizer={path}", f"seed={seed}", *shared]
        steps = train("smollm2_135M_full", overrides, arguments.folder / f"{path}-{seed}").steps
        curves[f"{path}, seed {seed}"] = {step["step"]: step["val_loss"] for step in steps if "val_loss" in step}
    final = {label: curve[arguments.steps] for label, curve in curves.items()}
    exact = next(iter(final.values()))
    print(hardware())
    print_table(
        ["optimizer", "held-out loss", "against fp32"],
        [[k, f"{v:.4f}", f"{v / exact - 1:+.2%}"] for k, v in final.items()],
    )
    if arguments.plot:
        _plot(curves, arguments.plot)


if __name__ == "__main__":
    main()
