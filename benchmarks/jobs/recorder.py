"""Reading a job, and writing its metrics.jsonl as memtune does."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.jobs import TRUE_INTEGER_STEPS
from tests import null_gpu
from tests.null_gpu.counters import work_so_far
from tests.null_gpu.true_integers import TrueIntegers

# With several cards in view, TRL would use them all.
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
FOLDER = Path(os.environ.setdefault("BENCHMARK_FOLDER", sys.argv[-1]))
JOB: dict[str, Any] = json.loads((FOLDER / "job.json").read_text())


class Recorder:
    def __init__(self) -> None:
        self.file, self.steps_done = (FOLDER / "metrics.jsonl").open("w", buffering=1), 0
        self._start_step()

    def _start_step(self) -> None:
        self.started = time.perf_counter()
        if null_gpu.is_loaded():
            if len(JOB["steps"]) - self.steps_done == JOB.get("true_integer_steps", TRUE_INTEGER_STEPS):
                TrueIntegers().__enter__()  # for the rest of the process
            torch.cuda.reset_peak_memory_stats()
            self.work_before = work_so_far()

    def _figures(self) -> dict[str, Any]:
        if null_gpu.is_loaded():
            peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
            work = work_so_far().since(self.work_before)
            return work._asdict() | {"peak_memory_bytes": peaks[0], "peak_reserved_bytes": peaks[1]}
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        else:
            peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
        return {"seconds": time.perf_counter() - self.started, "peak_memory_bytes": peak}

    def end_step(self) -> None:
        figures = self._figures()
        tokens = sum(example.get("size") or len(example["input_ids"]) for example in JOB["steps"][self.steps_done])
        self.file.write(
            json.dumps({"tokens": tokens, "tokens_per_second": tokens / figures["seconds"], **figures}) + "\n"
        )
        self.steps_done += 1
        if self.steps_done == len(JOB["steps"]):  # saving the model is not part of the job
            raise SystemExit
        self._start_step()
