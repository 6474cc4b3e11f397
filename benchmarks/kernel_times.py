"""What some work takes on the card, by kind of kernel: on the null GPU's clock, or from a real card's profile."""

import collections
import contextlib
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from tests import null_gpu
from tests.null_gpu.counters import work_so_far

# The kinds of a real card's kernels, by their names. The first pattern that matches counts.
_KINDS = {
    "attention": r"flash|fmha|attention|join_splits",
    "dequantising": r"Dequantize",
    "matmuls": r"gemm|gemv|cutlass|nvjet|xmma|matmul_kernel|outer_sums_kernel",
    "compiled kernels": r"^triton_",
    "collectives, beside the kernels": r"nccl",
    "copies, beside the kernels": r"Memcpy (HtoD|DtoH)",
    "other kernels": r"",
}


class Reading(NamedTuple):
    """Each of these only ever grows, so the difference of two readings is what the work between them took."""

    seconds: float  # by which the card will have finished
    host_seconds: float  # of CPU time
    launches: int

    def since(self, earlier: "Reading") -> "Reading":
        return Reading(*(now - before for now, before in zip(self, earlier, strict=True)))

    def plus(self, other: "Reading") -> "Reading":
        return Reading(*(one + another for one, another in zip(self, other, strict=True)))


def reading() -> Reading:
    if null_gpu.is_loaded():
        work = work_so_far()
        return Reading(work.seconds, work.host_seconds, work.launches)
    host_seconds = time.process_time()
    torch.cuda.synchronize()
    return Reading(time.perf_counter(), host_seconds, 0)


@contextlib.contextmanager
def kernel_times(example_tokens: int) -> Iterator[collections.Counter]:
    """Yields the seconds that each kind of kernel takes in this context. They are complete when it ends."""
    if null_gpu.is_loaded():
        from tests.null_gpu.kernel_clock import every_kernel

        with every_kernel(example_tokens) as spent:
            yield spent
        return
    spent = collections.Counter()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield spent
        torch.cuda.synchronize()
    for event in profile.key_averages():
        kind = next(kind for kind, pattern in _KINDS.items() if re.search(pattern, event.key))
        spent[kind] += event.self_device_time_total / 1e6


def cost_of(work: Callable[[], object]) -> Reading:
    before = reading()
    work()
    return reading().since(before)


def figures(tokens: int, plain: Reading, watched: Reading, spent: dict[str, float], peak: int) -> dict[str, Any]:
    """A job's line. `plain` is from work that ran by itself, and `watched` from the same work under `kernel_times`."""
    seconds, kinds = plain.seconds, dict(spent)
    if null_gpu.is_loaded():
        seconds = max(watched.seconds, plain.host_seconds)
        kinds["idle"] = watched.seconds - sum(time for kind, time in spent.items() if "beside" not in kind)
    milliseconds = {kind: round(1e3 * time, 1) for kind, time in sorted(kinds.items(), key=lambda item: -item[1])}
    return {
        "tokens_per_second": round(tokens / seconds),
        "peak_gib": round(peak / (1 << 30), 2),
        "host_ms": round(1e3 * plain.host_seconds, 1),
        "ms": {kind: time for kind, time in milliseconds.items() if time},
        **({"launches": round(plain.launches)} if plain.launches else {}),
    }
