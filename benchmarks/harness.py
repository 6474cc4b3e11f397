"""What the benchmarks share: running a job in a process of its own, and printing a table."""

import json
import platform
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

GiB = 1 << 30


class JobFailed(Exception):
    pass


def folder_name(label: str) -> str:
    return re.sub(r"\W+", "-", label)


def timed(steps: list[Any]) -> list[Any]:
    """Not the first, which compiles. In a run of four or more not the second either, where other trainers recompile."""
    return steps[2:] if len(steps) > 3 else steps[1:] or steps


@dataclass
class Measured:
    steps: list[dict[str, Any]]  # lines in the form of metrics.jsonl
    first_step_seconds: float  # from the start of the process

    @property
    def speed(self) -> float:
        tokens = [(step["tokens"], step["tokens_per_second"]) for step in timed(self.steps)]
        return sum(count for count, _ in tokens) / sum(count / speed for count, speed in tokens)

    @property
    def peak(self) -> int:
        return max(step["peak_memory_bytes"] for step in self.steps)


def measure(command: list[str], folder: Path, python: str = sys.executable) -> Measured:
    """Run a job that writes `folder`/metrics.jsonl. One that has already finished there is read, not run again."""
    metrics, done = folder / "metrics.jsonl", folder / "measured.json"
    if not done.is_file():
        folder.mkdir(parents=True, exist_ok=True)
        metrics.unlink(missing_ok=True)
        started, first = time.perf_counter(), None
        with (folder / "log.txt").open("w") as log:
            job = subprocess.Popen([python, *command], stdout=log, stderr=log)
            while job.poll() is None:
                if first is None and metrics.is_file() and metrics.stat().st_size:
                    first = time.perf_counter() - started
                time.sleep(0.1)
        if job.returncode:
            ending = (folder / "log.txt").read_text()[-2000:].strip() if job.returncode > 0 else "it was killed"
            raise JobFailed(f"{' '.join(command)} failed:\n{ending}")
        done.write_text(json.dumps(first or time.perf_counter() - started))
    return Measured([json.loads(line) for line in metrics.read_text().splitlines()], json.loads(done.read_text()))


def train(config: str, overrides: list[str], folder: Path, ranks: int = 1) -> Measured:
    mode = "lora" if "lora" in config else "full"
    recipe = (
        [f"{mode}_finetune_single_device"]
        if ranks == 1
        else [f"--nproc_per_node={ranks}", f"{mode}_finetune_distributed"]
    )
    return measure(["-m", "memtune", "run", *recipe, "--config", config, *overrides, f"output_dir={folder}"], folder)


def run_memtune(*arguments: object) -> str:
    """Run one of memtune's commands, and return what it printed."""
    command = [sys.executable, "-m", "memtune", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def hardware() -> str:
    import torch

    from memtune.runtime.device import claim_device, device_name, has_native_bf16

    device = claim_device("auto")
    name = (
        device_name(device) if device.type != "cpu" else f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    )
    return f"{name}, {'with' if has_native_bf16(device) else 'without'} native bf16; torch {torch.__version__}"


def print_table(header: list[str], rows: list[list[Any]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
