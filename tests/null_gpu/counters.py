"""What the null GPU has been asked to do, in a process that runs on it."""

import ctypes
import time
from typing import NamedTuple


class _Counters(ctypes.Structure):
    """As in null_gpu.h."""

    _fields_ = (
        ("launches", ctypes.c_long),
        ("syncs", ctypes.c_long),
        ("bytes_to_card", ctypes.c_long),
        ("bytes_to_host", ctypes.c_long),
        ("flops", ctypes.c_double),
    )


class Work(NamedTuple):
    launches: int
    syncs: int
    bytes_to_card: int
    bytes_to_host: int
    flops: float
    seconds: float  # on the simulated clock
    host_seconds: float  # of real CPU time, in all the process's threads

    def since(self, earlier):
        return Work(*(now - before for now, before in zip(self, earlier, strict=True)))


def work_so_far():
    driver = ctypes.CDLL("libcuda.so.1")
    driver.null_gpu_seconds.restype = ctypes.c_double
    counters = _Counters.in_dll(driver, "null_gpu_counters")
    counts = [getattr(counters, name) for name, _ in _Counters._fields_]
    return Work(*counts, driver.null_gpu_seconds(), time.process_time())
