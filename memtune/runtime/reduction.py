"""A reduce-scatter for FSDP2 on CUDA that can be waited for later, and whose buffers share the main stream's memory."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor  # its name up to 2.12


class Reduction:
    """One unit's reductions. `allocate` and `__call__` are what `set_custom_reduce_scatter` asks for."""

    def __init__(self, device: torch.device) -> None:
        self.main_stream = torch.cuda.current_stream(device)
        self.stream: torch.cuda.Stream | None = None  # FSDP2's, from the start of a reduction until `mark`
        self.done: torch.cuda.Event | None = None
        self.output: torch.Tensor | None = None

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """The allocator keeps a cache for each stream, and one stream cannot reuse what another has freed.

        Taking the main stream's memory is safe, since the reduction waits for that stream, and its output is kept here
        until that stream has waited in its turn. FSDP2 keeps the input in the same way.
        """
        with torch.cuda.stream(self.main_stream):
            return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, op: Any, async_op: bool = False
    ) -> Any:
        self.stream, self.output = torch.cuda.current_stream(output_tensor.device), output_tensor
        self.stream.wait_stream(self.main_stream)
        return _reduce_scatter(output_tensor, input_tensor, op=op, group=group, async_op=async_op)

    def mark(self) -> None:
        """Note where this reduction ends on FSDP2's stream, before the next unit's is put behind it."""
        if self.stream is not None:
            self.done, self.stream = self.stream.record_event(), None

    def finish(self, on_host: bool) -> None:
        """Order the device's later work after the reduction. Block the host too if the gradients were sent there."""
        self.mark()
        if self.done is not None:
            self.main_stream.wait_event(self.done)
            if on_host:
                self.done.synchronize()
        self.done = self.output = None
