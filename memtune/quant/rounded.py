"""Matmuls by a weight as an export will round it, for quantisation-aware training. Gradients pass straight through the rounding.

An adapter is merged before the rounding, as it is in the export. The rounded weight is made again for each pass, and never kept.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from memtune.quant import grouped
from memtune.quant.formats import DENSE, FORMATS, row_tiles
from memtune.quant.grids import GRIDS, exact_factors
from memtune.quant.operators import input_gradient, linear, output, weight_gradient
from memtune.runtime.compiler import CompiledForAnySize, why_cannot_compile
from memtune.runtime.fast_kernels import Kernel, may_use


class Rounding(NamedTuple):
    grid: str
    compiles: bool


class Weight(NamedTuple):
    """One matrix [out_features, in_features], or a stack of the experts' [experts, out_features, in_features]."""

    stored: torch.Tensor
    format_name: str
    shape: Sequence[int]
    adapter: tuple[torch.Tensor, torch.Tensor, float] | None = None  # A, B and their scale, stacked likewise


def _rounded_groups(groups: torch.Tensor, update: torch.Tensor | None, grid: str) -> torch.Tensor:
    merged = groups.float() if update is None else groups.float() + update
    return GRIDS[grid].encode(merged[:, None], groups.dtype).values().to(groups.dtype)


COMPILED_ROUNDING = CompiledForAnySize(_rounded_groups)


def _tiles(weight: Weight, dtype: torch.dtype) -> Iterator[tuple[slice, torch.Tensor]]:
    """The weight before its rounding, some rows or some experts at a time."""
    stored, (first_size, *others) = weight.stored, weight.shape
    if len(others) == 1:
        for rows in row_tiles((first_size, others[0]), stored.device):
            yield rows, FORMATS[weight.format_name].decode(stored, (first_size, others[0]), dtype, rows)
    elif weight.format_name == DENSE.name:
        for experts in row_tiles((first_size, math.prod(others)), stored.device):
            yield experts, stored[experts].to(dtype)
    else:
        stack = grouped.Stack(first_size, others[0], others[1], weight.format_name)
        yield from ((slice(at, at + len(tile)), tile) for at, tile in grouped.decoded_tiles(stored, stack, dtype))


@torch.library.custom_op("memtune::rounded_weight", mutates_args=())
def _rounded_weight(
    stored: torch.Tensor,
    format_name: str,
    shape: Sequence[int],
    a: torch.Tensor | None,
    b: torch.Tensor | None,
    scale: float,
    grid: str,
    compiles: bool,
    after: torch.Tensor,
) -> torch.Tensor:
    """The result has the type of `after`. Taking that as an input keeps the compiler from making the result early and saving it."""
    is_compiled = compiles and may_use(Kernel.ROUNDING) and not why_cannot_compile(stored.device)
    round_groups, group, out = COMPILED_ROUNDING if is_compiled else _rounded_groups, GRIDS[grid].group, None
    if a is not None and b is not None:
        a, b = exact_factors(a, b, scale)
    for part, tile in _tiles(Weight(stored, format_name, shape), after.dtype):
        update = None if a is None or b is None else (b[part] @ (a if a.dim() == 2 else a[part])).view(-1, group or -1)
        values = round_groups(tile.detach().reshape(-1, group or -1), update, grid).view(tile.shape)
        if len(values) == shape[0]:
            return values
        out = after.new_empty(shape) if out is None else out
        out[part] = values
        del tile, update, values
    assert out is not None
    return out


_rounded_weight.register_fake(lambda stored, format_name, shape, *others: others[-1].new_empty(shape))


def rounded_weight(weight: Weight, rounding: Rounding, like: torch.Tensor) -> torch.Tensor:
    """The values that a layer multiplies by, in the type of `like`, with no gradient."""
    a, b, scale = weight.adapter or (None, None, 0.0)
    a, b = (None if matrix is None else matrix.detach() for matrix in (a, b))
    stored = weight.stored.detach()
    return _rounded_weight(stored, weight.format_name, weight.shape, a, b, scale, *rounding, like.detach())


class _RoundedMatmul(torch.autograd.Function):
    """`adapted` is the adapter's own output. Its value is in the merged weight already, so it only takes the gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Any, stored: Any, a: Any, b: Any, adapted: Any, bounds: Any, skip_output: Any, *settings: Any
    ) -> torch.Tensor:
        ctx.settings, out_features = settings, settings[1][-2]
        ctx.save_for_backward(x if stored.requires_grad else None, stored, a, b, bounds)
        values = _values(stored, a, b, x, *settings)
        if bounds is None:
            return output(x, values, out_features, DENSE.name, skip_output, None, None)
        return grouped.output(x, values, bounds, out_features, DENSE.name, skip_output)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # type: ignore[override]
        (x, stored, a, b, bounds), in_features = ctx.saved_tensors, ctx.settings[1][-1]
        grad_x = grad_stored = None
        if ctx.needs_input_grad[0]:
            values = _values(stored, a, b, gradient, *ctx.settings)
            if bounds is None:
                grad_x = input_gradient([gradient], [values], in_features)
            else:
                grad_x = grouped.input_gradient(gradient, values, bounds, in_features, DENSE.name)
            del values
        if ctx.needs_input_grad[1] and bounds is None:
            grad_stored = weight_gradient(gradient, x, stored)
        elif ctx.needs_input_grad[1]:
            grad_stored = grouped.weight_gradient(gradient, x, bounds, stored.dtype)
        to_adapter = gradient if ctx.needs_input_grad[4] else None
        return grad_x, grad_stored, None, None, to_adapter, None, None, *[None] * len(ctx.settings)


def _values(
    stored: Any, a: Any, b: Any, like: Any, format_name: str, shape: Any, scale: float, grid: str, compiles: bool
) -> torch.Tensor:
    weight = Weight(stored, format_name, shape, None if a is None else (a, b, scale))
    return rounded_weight(weight, Rounding(grid, compiles), like)


def rounded_linear(
    x: torch.Tensor,
    weight: Weight,
    rounding: Rounding,
    bounds: torch.Tensor | None = None,
    skip_output: torch.Tensor | None = None,
) -> torch.Tensor:
    """`x @ weight.T` for `x` [rows, in_features]. For a stack, `bounds` is as for `grouped_linear`."""

    def multiply(rows: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        if bounds is None:
            return linear(rows, matrix, matrix.shape[0])
        return grouped.grouped_linear(rows, matrix, bounds, matrix.shape[1])

    a, b, scale, adapted = None, None, 0.0, None
    if weight.adapter:
        a, b, scale = weight.adapter
        adapted = multiply(multiply(x.detach(), a) * scale, b) if torch.is_grad_enabled() else None
    settings = weight.format_name, tuple(weight.shape), scale, *rounding
    return _RoundedMatmul.apply(x, weight.stored, a, b, adapted, bounds, skip_output, *settings)


def rounding_workspace(weight: Weight, itemsize: int, device: torch.device, is_compiled: bool) -> int:
    """The bytes that a matmul takes: the rounded weight, and the copies of one tile of it."""
    first_size, others = weight.shape[0], math.prod(weight.shape[1:])
    tiles = row_tiles((first_size, others), device)
    for_each = (4 if weight.adapter else 0) + (0 if is_compiled else 16) + (itemsize if len(tiles) > 1 else 0)
    return itemsize * first_size * others + for_each * len(range(first_size)[tiles[0]]) * others
