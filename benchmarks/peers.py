"""memtune beside TRL's `SFTTrainer`, each in its own process, on SmolLM2-135M. Needs `pip install ".[peers]"`.

Both get the same tokenised examples in the same steps, AdamW, and no checkpointing. TRL runs with each of its
settings below, and memtune is compared with the fastest of them that has the same dtype.
"""

import argparse
import json
import time
from pathlib import Path

import torch

from benchmarks.harness import GiB, Measured, hardware, measure, print_table, train
from memtune import Data, load_config
from memtune.runtime.device import claim_device

# Examples in a micro-batch (None: the whole step), and whether they are laid end to end instead of padded.
TRL_SETTINGS = {"1-by-1": (1, False), "padded": (None, False), "padding-free": (None, True)}


def matmul_ceiling() -> dict[str, float]:
    """GFLOP/s of a large square product, in each type."""
    device, found = claim_device("auto"), {}
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        size = 8192 if device.type == "cuda" else 1024
        matrix, seconds = torch.randn(size, size, device=device).to(dtype), []
        for _ in range(10):
            started = time.perf_counter()
            (matrix @ matrix.T)[0, 0].item()
            seconds.append(time.perf_counter() - started)
        found[name] = 2 * size**3 / min(seconds) / 1e9
    return found


def _trl(config_name: str, overrides: list[str], mode: str, dtype: str, setting: str, folder: Path) -> Measured:
    config = load_config(config_name, overrides)
    steps = []
    for step in Data(config):
        (batch,) = step.batches
        labels = torch.full_like(batch.input_ids, -100).index_put((batch.trained_rows + 1,), batch.targets)
        pairs = zip(batch.input_ids.split(batch.lengths), labels.split(batch.lengths), strict=True)
        steps.append([{"input_ids": ids.tolist(), "labels": wanted.tolist()} for ids, wanted in pairs])
    micro_batch, padding_free = TRL_SETTINGS[setting]
    job = {"model": config.model.source, "mode": mode, "lr": config.optimizer["lr"], "steps": steps}
    job |= {
        "dtype": "float32" if dtype == "fp32" else "bfloat16",
        "micro_batch": micro_batch or config.batch_size,
        "padding_free": padding_free,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "job.json").write_text(json.dumps(job))
    return measure(["-m", "benchmarks.trl_job", str(folder)], folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="demo")
    parser.add_argument("--modes", nargs="+", default=["full", "lora", "qlora"])
    parser.add_argument("--dtypes", nargs="+", default=["bf16", "fp32"])
    parser.add_argument("--trl-settings", nargs="+", default=list(TRL_SETTINGS))
    parser.add_argument("--examples", type=int, default=4, help="in a step")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--folder", type=Path, default=Path("runs/benchmark-peers"))
    arguments, rows = parser.parse_args(), []
    for mode in arguments.modes:
        for dtype in arguments.dtypes:
            config, folder = f"smollm2_135M_{mode}", arguments.folder / f"{mode}-{dtype}"
            overrides = [
                f"dataset.source={arguments.data}",
                f"max_steps={arguments.steps}",
                f"dtype={dtype}",
                "export=false",
            ]
            overrides += [
                "dataset.packed=false",
                "dataset.max_seq_len=512",
                f"batch_size={arguments.examples}",
                "lr_scheduler=null",
            ]
            runs = {"memtune": train(config, overrides, folder / "memtune")}
            runs |= {f"TRL, {s}": _trl(config, overrides, mode, dtype, s, folder / s) for s in arguments.trl_settings}
            best = max(list(runs.values())[1:], key=lambda run: run.speed)
            for name, run in runs.items():
                figures = f"{run.speed:.1f}", f"{run.peak / GiB:.2f}", f"{run.first_step_seconds:.0f}"
                rows.append(
                    [mode, dtype, name, *figures, f"{run.speed / best.speed:.2f}x", f"{run.peak / best.peak:.0%}"]
                )
    print(
        hardware(),
        "; matmul ceiling: ",
        ", ".join(f"{v:.0f} GFLOP/s in {k}" for k, v in matmul_ceiling().items()),
        sep="",
    )
    print_table(["mode", "dtype", "trainer", "tokens/s", "peak GiB", "first step, s", "speed", "memory"], rows)


if __name__ == "__main__":
    main()
