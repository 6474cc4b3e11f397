"""Time and memory to prepare 100,000 and 1,000,000 chat rows, and to reach them again from the cache."""

import argparse
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.harness import GiB, hardware, print_table

_REACH_DATA = """
import sys
from memtune import Data, load_config
data = Data(load_config("smollm2_135M_full", [f"dataset.source={sys.argv[1]}", "dataset.max_seq_len=2048"]))
next(iter(data))
print(data.training.tokens.mean() / 2048, data.training.tokens.sum())
"""


def _write_rows(path: Path, count: int) -> None:
    """Generated rows, with log-normal lengths as real instructions have."""
    draw = random.Random(0)
    words = Path(__file__).parents[1].joinpath("LICENSE").read_text().split()

    def text(median: int) -> str:
        return " ".join(draw.choices(words, k=1 + int(draw.lognormvariate(math.log(median), 0.9))))

    with path.open("w") as file:
        file.writelines(json.dumps({"instruction": text(6), "output": text(12)}) + "\n" for _ in range(count))


def _reach(path: Path) -> tuple[float, int, list[float]]:
    """Seconds, the peak memory of the process and its workers together, and what the process printed."""
    started, peak = time.perf_counter(), 0
    environment = os.environ | {"MEMTUNE_CACHE": str(path.parent)}
    job = psutil.Popen(
        [sys.executable, "-c", _REACH_DATA, path], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment
    )
    while job.poll() is None:
        try:
            peak = max(peak, sum(process.memory_full_info().pss for process in (job, *job.children())))
        except psutil.Error:  # one has just ended
            continue
        time.sleep(0.2)
    return time.perf_counter() - started, peak, [float(word) for word in job.stdout.read().split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="*", default=[100_000, 1_000_000])
    table = []
    for count in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as folder:
            _write_rows(path := Path(folder) / "rows.jsonl", count)
            (first, peak, (filled, tokens)), (second, _, _) = _reach(path), _reach(path)
        table.append(
            [f"{count:,}", f"{tokens:,.0f}", f"{first:.0f}", f"{peak / GiB:.2f}", f"{filled:.2%}", f"{second:.1f}"]
        )
    print(hardware())
    print_table(["rows", "tokens", "first start, s", "peak GiB", "packed", "second start, s"], table)


if __name__ == "__main__":
    main()
