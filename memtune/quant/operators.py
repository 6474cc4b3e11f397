"""A weight format's matmuls as torch operators, for autograd and the compiler.

The compiler cannot see into an operator, so it keeps no converted weight for the backward pass. For the same reason an
operator can add an adapter's update in place, or skip its matmul in a recompute. An operator takes no objects, so each
function here is given the format's name.
"""

from typing import Any

import torch
import torch.nn.functional as F

from memtune.quant.formats import DENSE, FORMATS, LowRank


def _pair(left: torch.Tensor | None, right: torch.Tensor | None) -> LowRank | None:
    return None if left is None or right is None else (left, right)


@torch.library.custom_op("memtune::linear", mutates_args=())
def linear_operator(
    x: torch.Tensor,
    weight: torch.Tensor,
    out_features: int,
    format_name: str,
    skip_output: torch.Tensor | None,
    left: torch.Tensor | None,
    right: torch.Tensor | None,
) -> torch.Tensor:
    """`x @ weight.T + left @ right` for `x` [tokens, in_features], or zeros if `skip_output` holds True.

    `left` [tokens, rank] and `right` [rank, out_features] are an adapter's, and get no gradient from here.
    """
    return FORMATS[format_name].forward(x, weight, out_features, _pair(left, right), skip_output)


@torch.library.custom_op("memtune::linear_input_gradient", mutates_args=())
def _input_gradient(
    gradient: torch.Tensor,
    weight: torch.Tensor,
    in_features: int,
    format_name: str,
    left: torch.Tensor | None,
    right: torch.Tensor | None,
) -> torch.Tensor:
    return FORMATS[format_name].input_gradient(gradient, weight, in_features, _pair(left, right))


@torch.library.custom_op("memtune::linear_weight_gradient", mutates_args=())
def _weight_gradient(gradient: torch.Tensor, x: torch.Tensor, dtype: torch.dtype, format_name: str) -> torch.Tensor:
    return FORMATS[format_name].weight_gradient(gradient, x, dtype)


def output(
    x: torch.Tensor,
    weight: torch.Tensor,
    out_features: int,
    format_name: str,
    skip_output: torch.Tensor | None,
    left: torch.Tensor | None,
    right: torch.Tensor | None,
) -> torch.Tensor:
    """The value of `linear_operator`, for a caller that has a backward pass of its own."""
    if FORMATS[format_name].is_traced:
        return FORMATS[format_name].forward(x, weight, out_features, _pair(left, right), skip_output)
    return linear_operator(x, weight, out_features, format_name, skip_output, left, right)


class _TracedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, out_features: int, format_name: str, skip_output: Any) -> torch.Tensor:
        _save_for_backward(ctx, (x, weight, out_features, format_name), x)
        return output(x, weight, out_features, format_name, skip_output, None, None)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # type: ignore[override]
        return _backward(ctx, gradient)[:5]


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    out_features: int,
    format_name: str = DENSE.name,
    skip_output: torch.Tensor | None = None,
) -> torch.Tensor:
    """`x @ weight.T` in the type of `x` [..., in_features].

    `skip_output` is a boolean on the host. If it holds True, the result is good for a backward pass and for nothing
    else. It is a tensor so that one compiled graph serves for both of its values.
    """
    if skip_output is None and FORMATS[format_name].suits_torch(x, weight):
        return F.linear(x, weight.to(x.dtype))
    arguments = x.reshape(-1, x.shape[-1]), weight, out_features, format_name, skip_output
    rows = (
        _TracedLinear.apply(*arguments) if FORMATS[format_name].is_traced else linear_operator(*arguments, None, None)
    )
    return rows.view(*x.shape[:-1], out_features)


def input_gradient(
    gradient: torch.Tensor,
    weight: torch.Tensor,
    in_features: int,
    format_name: str = DENSE.name,
    left: torch.Tensor | None = None,
    right: torch.Tensor | None = None,
) -> torch.Tensor:
    """`gradient @ weight + left @ right`."""
    if left is None and FORMATS[format_name].suits_torch(gradient, weight):
        return gradient @ weight.to(gradient.dtype)
    if FORMATS[format_name].is_traced:
        return FORMATS[format_name].input_gradient(gradient, weight, in_features, _pair(left, right))
    return _input_gradient(gradient, weight, in_features, format_name, left, right)


def weight_gradient(
    gradient: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, format_name: str = DENSE.name
) -> torch.Tensor:
    """`gradient.T @ x`, in the weight's type."""
    if FORMATS[format_name].suits_torch(gradient, weight):
        return (gradient.T @ x).to(weight.dtype)
    if FORMATS[format_name].is_traced:
        return FORMATS[format_name].weight_gradient(gradient, x, weight.dtype)
    return _weight_gradient(gradient, x, weight.dtype, format_name)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, weight, _, ctx.format_name, *_ = inputs
    ctx.in_features = x.shape[1]
    ctx.save_for_backward(x if weight.requires_grad else None, weight)


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    x_needs_gradient, weight_needs_gradient = ctx.needs_input_grad[:2]
    grad_x = input_gradient(gradient, weight, ctx.in_features, ctx.format_name) if x_needs_gradient else None
    grad_weight = weight_gradient(gradient, x, weight, ctx.format_name) if weight_needs_gradient else None
    return grad_x, grad_weight, None, None, None, None, None


linear_operator.register_autograd(_backward, setup_context=_save_for_backward)
linear_operator.register_fake(lambda x, weight, out_features, *_: x.new_empty(x.shape[0], out_features))
_input_gradient.register_fake(lambda gradient, weight, size, *_: gradient.new_empty(gradient.shape[0], size))
_weight_gradient.register_fake(lambda gradient, x, dtype, _: x.new_empty(gradient.shape[1], x.shape[1], dtype=dtype))
