"""The linear layer, and the operators that it needs beside `F.linear`.

They serve weights that are not held in the type they are multiplied in: NF4, and bf16 on hardware without bf16. Those
are converted a tile at a time. The compiler cannot see into an operator, so it keeps no converted copy for the backward
pass. For the same reason an operator can add an adapter's update in place, or skip its matmul in a recompute.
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


def _needs_operator(x: torch.Tensor, weight: torch.Tensor) -> bool:
    return weight.dtype == torch.uint8 or is_emulated(x) or is_narrow(x, min(weight.shape))


def _weight_tiles(weight: torch.Tensor, shape: tuple[int, int], x: torch.Tensor) -> Iterator[tuple[slice, Any]]:
    """The weight in the type of `x`: whole if it can be used as it is, and else a tile of rows at a time."""
    if weight.dtype == x.dtype and not is_emulated(x):
        yield slice(None), weight
        return
    for rows in _row_tiles(*shape, weight.device):
        if weight.dtype == torch.uint8:
            yield rows, nf4.dequantize(weight, shape, rows, x.dtype)
        else:
            yield rows, weight[rows].to(x.dtype)


@torch.library.custom_op("memtune::linear", mutates_args=())
def linear_operator(
    x: torch.Tensor,
    weight: torch.Tensor,
    out_features: int,
    skip: torch.Tensor | None,
    left: torch.Tensor | None,
    right: torch.Tensor | None,
) -> torch.Tensor:
    """`x @ weight.T + left @ right` for `x` [tokens, in_features], or zeros if `skip` holds True.

    `left` [tokens, rank] and `right` [rank, out_features] are an adapter's, and get no gradient from here.
    """
    if skip is not None and skip.item():
        return x.new_zeros(len(x), out_features)
    out, wide = None, widen(x)
    for rows, tile in _weight_tiles(weight, (out_features, x.shape[1]), x):
        part = product(wide, tile.T)
        if left is not None and right is not None:
            part.addmm_(left.to(part.dtype), right[:, rows].to(part.dtype))
        if len(tile) == out_features:
            return part.to(x.dtype)
        out = x.new_empty(len(x), out_features) if out is None else out
        out[:, rows] = part
        del part
    assert out is not None
    return out


@torch.library.custom_op("memtune::linear_input_gradient", mutates_args=())
def _input_gradient(
    gradient: torch.Tensor,
    weight: torch.Tensor,
    in_features: int,
    left: torch.Tensor | None,
    right: torch.Tensor | None,
) -> torch.Tensor:
    total = None
    for rows, tile in _weight_tiles(weight, (gradient.shape[1], in_features), gradient):
        if total is None:
            total = product(gradient[:, rows], tile)
        else:
            total = total.float()
            add_product(total, gradient[:, rows], tile)
    assert total is not None
    if left is not None and right is not None:
        total.addmm_(left.to(total.dtype), right.to(total.dtype))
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


def input_gradient(
    gradient: torch.Tensor,
    weight: torch.Tensor,
    in_features: int,
    left: torch.Tensor | None = None,
    right: torch.Tensor | None = None,
) -> torch.Tensor:
    """`gradient @ weight + left @ right`."""
    if left is not None or _needs_operator(gradient, weight):
        return _input_gradient(gradient, weight, in_features, left, right)
    return gradient @ weight.to(gradient.dtype)


def weight_gradient(gradient: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`gradient.T @ x`, in the weight's type."""
    if _needs_operator(gradient, weight):
        return _weight_gradient(gradient, x, weight.dtype)
    return (gradient.T @ x).to(weight.dtype)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, weight, *_ = inputs
    ctx.in_features = x.shape[1]
    ctx.save_for_backward(x if weight.requires_grad else None, weight)


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    of_input = input_gradient(gradient, weight, ctx.in_features) if ctx.needs_input_grad[0] else None
    of_weight = weight_gradient(gradient, x, weight) if ctx.needs_input_grad[1] else None
    return of_input, of_weight, None, None, None, None


linear_operator.register_autograd(_backward, setup_context=_remember)
linear_operator.register_fake(lambda x, weight, out_features, *_: x.new_empty(x.shape[0], out_features))
_input_gradient.register_fake(lambda gradient, weight, width, *_: gradient.new_empty(gradient.shape[0], width))
_weight_gradient.register_fake(lambda gradient, x, dtype: x.new_empty(gradient.shape[1], x.shape[1], dtype=dtype))


def linear(x: torch.Tensor, weight: torch.Tensor, out_features: int, skip: torch.Tensor | None = None) -> torch.Tensor:
    """`x @ weight.T` in the type of `x` [..., in_features]. The weight is of any float type, or packed NF4.

    `skip` is a boolean on the host. If it holds True, the result is good for a backward pass and for nothing else.
    It is a tensor so that one compiled graph serves for both of its values.
    """
    if skip is None and not _needs_operator(x, weight):
        return F.linear(x, weight.to(x.dtype))
    rows = linear_operator(x.reshape(-1, x.shape[-1]), weight, out_features, skip, None, None)
    return rows.view(*x.shape[:-1], out_features)


class Linear(nn.Module):
    stored_transposed = False  # as GPT-2's layers are, in their files

    def __init__(self, in_features: int, out_features: int, bias: bool = False) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = nn.Parameter(torch.empty(out_features, in_features))
        self.bias = nn.Parameter(torch.empty(out_features)) if bias else None

    def forward(self, x: torch.Tensor, skip: torch.Tensor | None = None) -> torch.Tensor:
        return self.add_bias(linear(x, self.weight, self.out_features, skip))

    def add_bias(self, y: torch.Tensor) -> torch.Tensor:
        return y if self.bias is None else y + self.bias.to(y.dtype)
