"""Names and small functions for tensors that every layer uses."""

import math
from typing import Any, Protocol

import torch

from memtune.errors import NonFiniteError
from memtune.runtime.device import is_host, read_back

Tensors = dict[str, torch.Tensor]


class TensorSource(Protocol):
    def read(self, name: str, rows: range, dtype: torch.dtype) -> torch.Tensor:
        """Some rows of a tensor, in memory of their own."""


def with_host_copy(tensor: torch.Tensor, on_host: torch.Tensor) -> torch.Tensor:
    """Note which host tensor has the same values, so that `host_copy` need not wait for the device."""
    if tensor is not on_host:
        vars(tensor)["host_copy"] = on_host
    return tensor


def has_host_copy(tensor: torch.Tensor) -> bool:
    return "host_copy" in vars(tensor) or is_host(tensor.device)


def host_copy(tensor: torch.Tensor) -> torch.Tensor:
    return vars(tensor)["host_copy"] if "host_copy" in vars(tensor) else tensor.cpu()


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def check_finite(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor, or raise if it is not finite. Even a finite gradient can overflow a weight or the optimizer's state."""
    if tensor.is_floating_point() and tensor.numel():
        values = tensor if tensor.itemsize > 1 else tensor.bfloat16()  # torch cannot compare fp8
        if not all(math.isfinite(read_back(end)) for end in values.aminmax()):
            raise NonFiniteError(f"The last step left NaN or infinite values in {name}.")
    return tensor


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        ctx.rows, ctx.shape = rows, tensor.shape
        return tensor.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:  # type: ignore[override]
        sums = torch.ops.aten.embedding_dense_backward(gradient.flatten(1).float(), ctx.rows, ctx.shape[0], -1, False)
        return sums.to(gradient.dtype).view(ctx.shape), None


def gather_rows(tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """`tensor[rows]`. The gradients of a row that is taken several times are summed in fp32, and in a fixed order."""
    return _GatherRows.apply(tensor, rows)


def random_values(*shape: int, seed: int) -> torch.Tensor:
    """Values for checking a kernel. They are exact in bf16, so that it and its twin start from the same numbers."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()
