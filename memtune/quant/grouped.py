"""Grouped matmuls: each run of rows is multiplied by its own matrix. As in `operators.py`, they are torch operators.

`bounds` is an int32 tensor on the device, in which run `i` goes from `bounds[i]` to `bounds[i + 1]`. A GPU never sends it
to the host. torch's own grouped matmul does on every card before Hopper, so these are Triton kernels.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from memtune.quant import nf4
from memtune.quant.formats import DENSE, FORMATS, row_tiles
from memtune.quant.matmul import matmul, unread_result
from memtune.runtime.compiler import runs_triton
from memtune.runtime.device import is_host
from memtune.runtime.fast_kernels import Kernel, may_use


class Stack(NamedTuple):
    """Matrices of one shape. Dense ones are [count, out_features, in_features]; a quantised format holds them as one."""

    matrices: int
    out_features: int
    in_features: int
    format_name: str


def _tiles(stack: Stack, device: torch.device) -> list[range]:
    """The ranges of matrices to decode at a time. For tiling, each matrix counts as one long row."""
    as_rows = stack.matrices, stack.out_features * stack.in_features
    return [range(stack.matrices)[tile] for tile in row_tiles(as_rows, device)]


def decodes_in_matmul(stack: Stack, device: torch.device) -> bool:
    """Whether the matmul's kernel reads the 4-bit codes, so that no decoded matrix is ever written."""
    is_suited = FORMATS[stack.format_name].is_quantized and stack.in_features % 64 == 0
    return is_suited and runs_triton(Kernel.EXPERTS, device) and may_use(Kernel.QUANTIZED_EXPERTS)


def stack_workspace(stack: Stack, itemsize: int, device: torch.device) -> int:
    matrix = stack.out_features * stack.in_features
    if decodes_in_matmul(stack, device):
        return 0
    return FORMATS[stack.format_name].workspace(len(_tiles(stack, device)[0]) * matrix, itemsize, device)


def _chosen_tiles(stack: Stack, chosen: Sequence[int]) -> list[range]:
    """The smallest ranges that can be decoded and that hold the chosen matrices. Each starts where a group of NF4's scales does."""
    step = nf4.GROUP // math.gcd(stack.out_features * stack.in_features, nf4.GROUP)
    return [range(stack.matrices)[start : start + step] for start in sorted({index - index % step for index in chosen})]


def decoded_tiles(
    stored: torch.Tensor, stack: Stack, dtype: torch.dtype, chosen: Sequence[int] | None = None
) -> Iterator[tuple[int, torch.Tensor]]:
    """Decode a few matrices at a time, and yield each such tile after the index of its first matrix.

    `chosen` are the indices of the matrices that are needed, if not all are.
    """
    if stack.format_name == DENSE.name:
        yield 0, stored.to(dtype)
        return
    height = stack.out_features
    shape, weight_format = (stack.matrices * height, stack.in_features), FORMATS[stack.format_name]
    are_few = chosen is not None and len(chosen) < 0.75 * stack.matrices
    for tile in _chosen_tiles(stack, chosen or ()) if are_few else _tiles(stack, stored.device):
        rows = slice(tile.start * height, tile.stop * height)
        yield tile.start, weight_format.decode(stored, shape, dtype, rows).unflatten(0, (-1, height))


def _kernels(device: torch.device) -> Any:
    if not runs_triton(Kernel.EXPERTS, device):
        return None
    from memtune.quant import grouped_kernels

    return grouped_kernels


def _runs(bounds: torch.Tensor) -> list[slice]:
    return [slice(start, stop) for start, stop in itertools.pairwise(bounds.cpu().tolist())]


@torch.library.custom_op("memtune::grouped_matmul", mutates_args=())
def _grouped_matmul(
    x: torch.Tensor,
    stored: torch.Tensor,
    bounds: torch.Tensor,
    width: int,
    format_name: str,
    dtype: torch.dtype,
    is_backward: bool,
    skip_output: torch.Tensor | None,
) -> torch.Tensor:
    """`x @ matrix.T` for each run, or `x @ matrix` if `is_backward`, with `width` columns. Matrices round to `dtype`."""
    if skip_output is not None and skip_output.item():
        return unread_result(x, width, x.dtype)
    shape = (x.shape[1], width) if is_backward else (width, x.shape[1])
    stack, out, kernels = Stack(len(bounds) - 1, *shape, format_name), x.new_empty(len(x), width), _kernels(x.device)
    if decodes_in_matmul(stack, x.device):
        weights = FORMATS[format_name].four_bit_codes(stored, (stack.matrices * shape[0], shape[1]))
        kernels.grouped_4_bit_matmul(x, weights, bounds, is_backward, out)
        return out
    runs = [] if kernels else _runs(bounds)
    chosen = None if kernels else [index for index, rows in enumerate(runs) if rows.start < rows.stop]
    for first, tile in decoded_tiles(stored, stack, dtype, chosen):
        right = tile if is_backward else tile.mT
        if kernels:
            kernels.grouped_matmul(x, right, bounds, first, out)
        else:
            for index, rows in enumerate(runs[first : first + len(right)]):
                if rows.start < rows.stop:
                    out[rows] = matmul(x[rows], right[index].to(x.dtype))
        del tile, right
    return out


@torch.library.custom_op("memtune::grouped_weight_gradient", mutates_args=())
def _weight_gradient(gradient: torch.Tensor, x: torch.Tensor, bounds: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`gradient.T @ x` for each run."""
    out = x.new_empty(len(bounds) - 1, gradient.shape[1], x.shape[1], dtype=dtype)
    if kernels := _kernels(x.device):
        kernels.grouped_outer_sums(gradient, x, bounds, out)
    else:
        for index, rows in enumerate(_runs(bounds)):
            out[index] = matmul(gradient[rows].T, x[rows].to(gradient.dtype))
    return out


_grouped_matmul.register_fake(lambda x, stored, bounds, width, *_: x.new_empty(x.shape[0], width))
_weight_gradient.register_fake(
    lambda gradient, x, bounds, dtype: x.new_empty(bounds.shape[0] - 1, gradient.shape[1], x.shape[1], dtype=dtype)
)


def _operand(x: torch.Tensor) -> torch.Tensor:
    """`x` in the matmul's dtype. A CPU uses fp32 even if it has bf16, or it would build a kernel for each length of run."""
    return x.float() if is_host(x.device) else x


def output(
    x: torch.Tensor,
    stored: torch.Tensor,
    bounds: torch.Tensor,
    out_features: int,
    format_name: str,
    skip_output: torch.Tensor | None,
) -> torch.Tensor:
    """This and the next two are the three matmuls, for a caller that has a backward pass of its own."""
    out = _grouped_matmul(_operand(x), stored, bounds, out_features, format_name, x.dtype, False, skip_output)
    return out.to(x.dtype)


def input_gradient(
    gradient: torch.Tensor, stored: torch.Tensor, bounds: torch.Tensor, in_features: int, format_name: str
) -> torch.Tensor:
    out = _grouped_matmul(_operand(gradient), stored, bounds, in_features, format_name, gradient.dtype, True, None)
    return out.to(gradient.dtype)


def weight_gradient(gradient: torch.Tensor, x: torch.Tensor, bounds: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return _weight_gradient(_operand(gradient), x, bounds, dtype)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Any, stored: Any, bounds: Any, out_features: int, format_name: str, skip_output: Any
    ) -> torch.Tensor:
        ctx.in_features, ctx.format_name = x.shape[1], format_name
        ctx.save_for_backward(x if stored.requires_grad else None, stored, bounds)
        return output(x, stored, bounds, out_features, format_name, skip_output)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # type: ignore[override]
        x, stored, bounds = ctx.saved_tensors
        grad_x = grad_stored = None
        if ctx.needs_input_grad[0]:
            grad_x = input_gradient(gradient, stored, bounds, ctx.in_features, ctx.format_name)
        if ctx.needs_input_grad[1]:
            grad_stored = weight_gradient(gradient, x, bounds, stored.dtype)
        return grad_x, grad_stored, None, None, None, None


def grouped_linear(
    x: torch.Tensor,
    stored: torch.Tensor,
    bounds: torch.Tensor,
    out_features: int,
    format_name: str = DENSE.name,
    skip_output: torch.Tensor | None = None,
) -> torch.Tensor:
    """`x @ matrix.T` for each run of `x` [rows, in_features]. `skip_output` is as for `linear`."""
    return _GroupedLinear.apply(x, stored, bounds, out_features, format_name, skip_output)
