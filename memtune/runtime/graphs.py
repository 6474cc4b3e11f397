"""CUDA graphs: a function's kernels are recorded once, and launched again with one call in place of thousands."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from memtune.errors import first_line
from memtune.runtime.device import has_streams
from memtune.runtime.fast_kernels import Kernel, may_use
from memtune.runtime.memory import release_cached


class CaptureFailed(Exception):
    """None of the function's kernels has run, and the device works as before."""


def has_graphs(device: torch.device) -> bool:
    return has_streams(device) and may_use(Kernel.CUDA_GRAPH)


@functools.cache
def _capturing_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be captured."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Waiting for the device would spoil a capture. In this context torch raises before it does, so the capture can be ended."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype, and warns of an empty graph
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)


class Graphs:
    """Graphs that never run at the same time, and so can share their working memory. That is freed with this object."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._graphs = device, list[torch.cuda.CUDAGraph]()
        self._pool: Any = None

    def _record(self, function: Callable[[], object]) -> torch.cuda.CUDAGraph:
        self._pool = self._pool or torch.cuda.MemPool()
        graph = torch.cuda.CUDAGraph()
        # Other threads may go on using the device, as one that writes offloaded tensors to disk does.
        graph.capture_begin(self._pool.id, capture_error_mode="thread_local")
        try:
            with _refusing_to_wait():
                function()
        finally:
            with warnings.catch_warnings(action="ignore"):
                graph.capture_end()
        return graph

    def capture(self, function: Callable[[], object]) -> Callable[[], None]:
        """Returns what replays the function, which must have run before, and must leave its results in tensors that exist.

        A replay reads the same addresses, so it sees what has been written to those tensors in the meantime.
        """
        release_cached(self.device)  # a capture can neither use the memory that torch has cached, nor release it
        stream, current = _capturing_stream(self.device), torch.cuda.current_stream(self.device)
        stream.wait_stream(current)
        try:
            with torch.cuda.stream(stream):
                torch.cuda.current_blas_handle()  # its workspace outlives the graphs, so it must not be in their pool
                self._graphs.append(self._record(function))
        except RuntimeError as error:
            raise CaptureFailed(first_line(error)) from error
        current.wait_stream(stream)
        return self._graphs[-1].replay

    def close(self) -> None:
        for graph in self._graphs:
            graph.reset()
        self._graphs, self._pool = [], None
