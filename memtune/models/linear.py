"""The linear layer, for weights that are not held in the type they are multiplied in.

That is NF4 weights, and bf16 weights on hardware without bf16. They are converted a tile at a time inside one
operator, which the compiler cannot see into, so no converted copy is kept for the backward pass.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from memtune.models import nf4
from memtune.runtime.matmul import add_product, is_emulated, is_narrow, product, widen

# A CPU is at full speed on a small tile. A GPU wants few, large launches.
TILE_ELEMENTS = {"cpu": 1 << 22, "other": 1 << 26}


def _row_tiles(rows: int, columns: int, device: torch.device) -> list[slice]:
    unit = (nf4.BLOCK * nf4.SCALE_BLOCK) // math.gcd(columns, nf4.BLOCK * nf4.SCALE_BLOCK)
    step = max(1, TILE_ELEMENTS.get(device.type, TILE_ELEMENTS["other"]) // columns // unit) * unit
    return [slice(start, start + step) for start in range(0, rows, step)]


def _weight_tiles(weight: torch.Tensor, shape: tuple[int, int], dtype: torch.dtype) -> Iterator[tuple[slice, Any]]:
    for rows in _row_tiles(*shape, weight.device):
        yield (
            rows,
            nf4.dequantize(weight, shape, rows, dtype) if weight.dtype == torch.uint8 else weight[rows].to(dtype),
        )


@torch.library.custom_op("memtune::linear", mutates_args=())
def _linear(x: torch.Tensor, weight: torch.Tensor, out_features: int) -> torch.Tensor:
    out, wide = None, widen(x)
    for rows, tile in _weight_tiles(weight, (out_features, x.shape[1]), x.dtype):
        if len(tile) == out_features:
            return product(wide, tile.T).to(x.dtype)
        out = x.new_empty(len(x), out_features) if out is None else out
        out[:, rows] = product(wide, tile.T)
    assert out is not None
    return out


@torch.library.custom_op("memtune::linear_input_gradient", mutates_args=())
def _input_gradient(gradient: torch.Tensor, weight: torch.Tensor, in_features: int) -> torch.Tensor:
    total = None
    for rows, tile in _weight_tiles(weight, (gradient.shape[1], in_features), gradient.dtype):
        if total is None:
            total = product(gradient[:, rows], tile)
        else:
            total = total.float()
            add_product(total, gradient[:, rows], tile)
    assert total is not None
    return total.to(gradient.dtype)


@torch.library.custom_op("memtune::linear_weight_gradient", mutates_args=())
def _weight_gradient(gradient: torch.Tensor, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    out, wide = x.new_empty(gradient.shape[1], x.shape[1], dtype=dtype), widen(x)
    for rows in _row_tiles(len(out), x.shape[1], x.device):
        out[rows] = product(gradient[:, rows].T, wide)
    return out


def add_weight_gradient(total: torch.Tensor, gradient: torch.Tensor, x: torch.Tensor) -> None:
    """`total += gradient.T @ x` with no temporary the size of the weight."""
    wide = widen(x)
    for rows in _row_tiles(len(total), x.shape[1], x.device):
        add_product(total[rows], gradient[:, rows].T, wide)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, weight, _ = inputs
    ctx.in_features = x.shape[1]
    ctx.save_for_backward(x if weight.requires_grad else None, weight)


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    if weight.dtype == gradient.dtype and not is_emulated(gradient):
        of_input = product(gradient, weight) if ctx.needs_input_grad[0] else None
        return of_input, None if x is None else product(gradient.T, x), None
    return (
        _input_gradient(gradient, weight, ctx.in_features) if ctx.needs_input_grad[0] else None,
        _weight_gradient(gradient, x, weight.dtype) if ctx.needs_input_grad[1] else None,
        None,
    )


_linear.register_autograd(_backward, setup_context=_remember)
_linear.register_fake(lambda x, weight, out_features: x.new_empty(x.shape[0], out_features))
_input_gradient.register_fake(lambda gradient, weight, width: gradient.new_empty(gradient.shape[0], width))
_weight_gradient.register_fake(lambda gradient, x, dtype: x.new_empty(gradient.shape[1], x.shape[1], dtype=dtype))


class _GraphOnly(torch.autograd.Function):
    """The product's gradients, with zeros in the place of its value."""

    @staticmethod
    def forward(x: torch.Tensor, weight: torch.Tensor, out_features: int) -> torch.Tensor:
        return x.new_zeros(()).expand(len(x), out_features)

    setup_context = staticmethod(_remember)
    backward = staticmethod(_backward)  # type: ignore[assignment]


def linear(x: torch.Tensor, weight: torch.Tensor, out_features: int, graph_only: bool = False) -> torch.Tensor:
    """`x @ weight.T` in the type of `x` [..., in_features]. The weight is of any float type, or packed NF4."""
    if graph_only:
        return _GraphOnly.apply(x, weight, out_features)
    if weight.dtype == torch.uint8 or is_emulated(x) or is_narrow(x, min(weight.shape)):
        return _linear(x.reshape(-1, x.shape[-1]), weight, out_features).view(*x.shape[:-1], out_features)
    return F.linear(x, weight.to(x.dtype))


class Linear(nn.Module):
    stored_transposed = False  # as GPT-2's layers are, in their files

    def __init__(self, in_features: int, out_features: int, bias: bool = False) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = nn.Parameter(torch.empty(out_features, in_features))
        self.bias = nn.Parameter(torch.empty(out_features)) if bias else None

    def forward(self, x: torch.Tensor, graph_only: bool = False) -> torch.Tensor:
        """With `graph_only`, the result is good for a backward pass and for nothing else."""
        return self.add_bias(linear(x, self.weight, self.out_features, graph_only))

    def add_bias(self, y: torch.Tensor) -> torch.Tensor:
        return y if self.bias is None else y + self.bias.to(y.dtype)
