"""Copies between the host and the device that run beside the computation. Tests swap in a link that finishes late."""

import mmap
import weakref
from collections.abc import Sequence
from typing import Any

import torch

Copies = Sequence[tuple[torch.Tensor, torch.Tensor]]  # (target, source)


class Transfer:
    """Copies under way. Until one of the two waits, their targets must not be read nor their sources written."""

    def wait(self) -> None:
        """Order the device's later work after the copies. The host does not block."""

    def synchronize(self) -> None:
        """Block the host until the copies are done."""


class Link:
    """The link of a device that has no copy engine: every copy is done when `copy` returns."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def host_buffer(self, size: int) -> torch.Tensor:
        """Bytes on the host that the link can copy to and from at full speed."""
        return torch.empty(size, dtype=torch.uint8)

    def adopt_thread(self) -> None:
        """Prepare another thread to start copies."""

    def mark(self) -> Any:
        """The point that the device's work has reached, for a copy that another thread will start."""

    def copy(self, copies: Copies, after: Any = None) -> Transfer:
        """Start copies. They follow the link's earlier copies, and the device's work up to `after` or else now."""
        for target, source in copies:
            target.copy_(source)
        return Transfer()


class _CudaTransfer(Transfer):
    def __init__(self, done: torch.cuda.Event, device: torch.device) -> None:
        self.done, self.device = done, device

    def wait(self) -> None:
        torch.cuda.current_stream(self.device).wait_event(self.done)

    def synchronize(self) -> None:
        self.done.synchronize()


class CudaLink(Link):
    """Copies on a side stream.

    Device tensors belong to the main stream's pool. Callers hold each one until they have waited for its transfer,
    so no `record_stream` is needed and memory is reused at a fixed point, however far the host runs ahead.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.stream = torch.cuda.Stream(device)

    def host_buffer(self, size: int) -> torch.Tensor:
        # `pin_memory=True` would round each buffer up to a power of two. Registering takes the exact size.
        pages = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        buffer = torch.frombuffer(pages, dtype=torch.uint8)
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), len(pages), 0))
        weakref.finalize(buffer, self._unregister, buffer.data_ptr(), pages).atexit = False
        return buffer

    def _unregister(self, address: int, pages: mmap.mmap) -> None:
        """`pages` is passed so that the mapping outlives its registration."""
        self.stream.synchronize()
        torch.cuda.cudart().cudaHostUnregister(address)

    def adopt_thread(self) -> None:
        torch.cuda.set_device(self.device)  # a new thread starts on GPU 0, and would open a context there

    def mark(self) -> torch.cuda.Event:
        return torch.cuda.current_stream(self.device).record_event()

    def copy(self, copies: Copies, after: Any = None) -> Transfer:
        self.stream.wait_event(self.mark() if after is None else after)
        with torch.cuda.stream(self.stream):
            for target, source in copies:
                target.copy_(source, non_blocking=True)
        return _CudaTransfer(self.stream.record_event(), self.device)


LINKS: dict[str, type[Link]] = {"cuda": CudaLink}


def open_link(device: torch.device) -> Link:
    return LINKS.get(device.type, Link)(device)
