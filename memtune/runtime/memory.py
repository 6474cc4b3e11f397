"""Readings of memory in use and memory free."""

import contextlib
import resource
import sys
from pathlib import Path

import psutil
import torch

from memtune.config.sizes import GiB, parse_size
from memtune.runtime import ranks
from memtune.runtime.device import is_present

_CUDA_CONTEXT = 1 << 29
AUTO_SHARE = 0.85  # of the free memory, for which `memory_budget=auto` plans
FRAGMENTATION = 1.05  # what a card's allocator reserves, for each byte of the peak


def peak_resident_bytes() -> int:
    if sys.platform == "linux":  # getrusage would inherit the peak of the process that started this one
        status = Path("/proc/self/status").read_text()
        if "VmHWM:" in status:
            return int(status.partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def peak_memory(device: torch.device) -> dict[str, int]:
    """The peak so far, under the names that metrics.jsonl uses."""
    if device.type == "cuda":
        return {
            "peak_memory_bytes": torch.cuda.max_memory_allocated(device),
            "peak_reserved_bytes": torch.cuda.max_memory_reserved(device),
        }
    return {"peak_memory_bytes": peak_resident_bytes()}


def reset_peak_memory(device: torch.device) -> None:
    """Reset the peaks, so that a run does not report that of an earlier one in the same process."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    with contextlib.suppress(OSError):  # only Linux has this
        Path("/proc/self/clear_refs").write_text("5")


def host_capacity() -> int:
    """Host memory that this process can have in all: what it holds and what is free, within a container's limit."""
    capacity = psutil.virtual_memory().available + psutil.Process().memory_info().rss
    for limit in (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if limit.is_file() and limit.read_text().strip().isdigit():
            capacity = min(capacity, int(limit.read_text()))
    return int(capacity)


def device_capacity(device: torch.device) -> int | None:
    """Memory that this process can have on the device, or None when the device is not here to ask."""
    if device.type == "cpu":
        return host_capacity()
    if device.type != "cuda" or not is_present(device):
        return None
    free, total = torch.cuda.mem_get_info(device)
    limit = int(total * torch.cuda.get_per_process_memory_fraction(device.index))
    # Asking has created the context, and the planner leaves room for it again.
    return min(limit, free + torch.cuda.memory_reserved(device) + _CUDA_CONTEXT)


def memory_in_use(device: torch.device) -> int:
    """The part of `device_capacity` that is taken."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device) + _CUDA_CONTEXT
    return psutil.Process().memory_info().rss if device.type == "cpu" else 0


def release_cached(device: torch.device) -> None:
    """Give the device's memory that torch holds for reuse back to the driver."""
    if device.type == "cuda":
        torch.cuda.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def is_in_memory(folder: Path) -> bool:
    """Whether files in this folder are held in RAM."""
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(m.mountpoint)]
    return bool(mounts) and max(reversed(mounts), key=lambda m: len(m.mountpoint)).fstype in ("tmpfs", "ramfs")


def own_capacity(device: torch.device) -> int:
    """This rank's share of `device_capacity`."""
    capacity = device_capacity(device) or GiB
    return capacity // ranks.local_ranks() if device.type == "cpu" else capacity


def free_memory(device: torch.device) -> int:
    """The bytes that this process can still take on the device."""
    return own_capacity(device) - memory_in_use(device)


def usable_part(stated: int) -> int:
    """A card that is sold as 24 GB has less to give, since the driver and the desktop take their part."""
    return stated - min(stated // 20, GiB)


def highest_peak(capacity: int, device: torch.device) -> int:
    """The peak that fits a capacity. A card also needs 5% for fragmentation, and 1 GiB for the CUDA context."""
    return capacity if device.type == "cpu" else int((capacity - GiB) / FRAGMENTATION)


def peak_limit(device: torch.device, memory_budget: str | None, capacity: int) -> int:
    """The highest peak that a budget allows on a device of that capacity. With no budget, it is that of `auto`."""
    if memory_budget in (None, "auto"):
        return min(highest_peak(capacity, device), int(AUTO_SHARE * capacity))
    return highest_peak(min(capacity, usable_part(parse_size(str(memory_budget), "memory_budget"))), device)


def room_below_limit(device: torch.device, memory_budget: str | None) -> int:
    """The bytes that this process can still take before its peak passes `peak_limit`."""
    allocated = torch.cuda.memory_allocated(device) if device.type == "cuda" else memory_in_use(device)
    return peak_limit(device, memory_budget, own_capacity(device)) - allocated
