"""What the null GPU has been asked to do, in a process that runs on it."""

import ctypes
import functools
import time
from typing import NamedTuple


class _Counters(ctypes.Structure):
    """As in null_gpu.h."""

    _fields_ = (
        ("launches", ctypes.c_long),
        ("replays", ctypes.c_long),
        ("syncs", ctypes.c_long),
        ("bytes_to_card", ctypes.c_long),
        ("bytes_to_host", ctypes.c_long),
        ("flops", ctypes.c_double),
        ("matmul_seconds", ctypes.c_double),
    )


class Work(NamedTuple):
    launches: int
    replays: int
    syncs: int
    bytes_to_card: int
    bytes_to_host: int
    flops: float
    matmul_seconds: float
    seconds: float  # on the simulated clock
    host_seconds: float  # of real CPU time, in all the process's threads

    def since(self, earlier):
        return Work(*(now - before for now, before in zip(self, earlier, strict=True)))


@functools.cache
def driver():
    stub = ctypes.CDLL("libcuda.so.1")
    stub.null_gpu_seconds.restype = stub.null_gpu_flops_rate.restype = stub.null_gpu_paged_share.restype = (
        ctypes.c_double
    )
    stub.null_gpu_memory_rate.restype = stub.null_gpu_link_rate.restype = ctypes.c_double
    stub.null_gpu_occupy.argtypes = ctypes.c_void_p, ctypes.c_int, ctypes.c_double
    stub.null_gpu_capturing.restype = ctypes.c_void_p
    stub.memory_kind.argtypes = (ctypes.c_void_p,)
    return stub


def live_counters():
    return _Counters.in_dll(driver(), "null_gpu_counters")


def work_so_far():
    counters = live_counters()
    counts = [getattr(counters, name) for name, _ in _Counters._fields_]
    return Work(*counts, driver().null_gpu_seconds(), time.process_time())
