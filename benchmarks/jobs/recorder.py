"""Reading a job, and writing its metrics.jsonl as memtune does."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch

# With several cards in view, TRL would use them all.
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
FOLDER = Path(os.environ.setdefault("BENCHMARK_FOLDER", sys.argv[-1]))
JOB: dict[str, Any] = json.loads((FOLDER / "job.json").read_text())


class Recorder:
    def __init__(self) -> None:
        self.file, self.steps_done = (FOLDER / "metrics.jsonl").open("w", buffering=1), 0
        self.started = time.perf_counter()

    def end_step(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        else:
            peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
        tokens = sum(len(example["input_ids"]) for example in JOB["steps"][self.steps_done])
        speed = tokens / (time.perf_counter() - self.started)
        self.file.write(json.dumps({"tokens": tokens, "tokens_per_second": speed, "peak_memory_bytes": peak}) + "\n")
        self.steps_done, self.started = self.steps_done + 1, time.perf_counter()
        if self.steps_done == len(JOB["steps"]):  # saving the model is not part of the job
            raise SystemExit
