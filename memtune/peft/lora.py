"""The linear layer with an adapter."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from memtune.config.schema import LoraConfig
from memtune.quant.linear import Linear, Update
from memtune.quant.matmul import as_operands, restored
from memtune.quant.operators import input_gradient, linear, output, weight_gradient
from memtune.quant.rounded import Weight


def meta_parameter(*size: int, trained: bool = True) -> nn.Parameter:
    return nn.Parameter(torch.empty(size, dtype=torch.float32, device="meta"), requires_grad=trained)


class _AdaptedLinears(torch.autograd.Function):
    """`x @ W.T + scale * dropped @ A.T @ B.T`, for each of several layers with frozen weights that read the same `x`.

    `dropped` is `x` after dropout, or None for `x` itself. `a` has the layers' A, each below the one before, so that one
    pass over `x` serves them all. `matrices` has each one's W, and then each one's B. In both passes the adapters' share is
    added into the base matmul's result, so it makes no tensor of full width.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Any, dropped: Any, a: Any, format_name: str, scale: float, skip_output: Any, *matrices: Any
    ) -> tuple[torch.Tensor, ...]:
        weights, bs = _halves(matrices)
        operands, factor = as_operands(x) if dropped is None else as_operands(x, dropped)
        low_rank = linear(operands[-1], a, a.shape[0]) * scale  # scaling this saves a pass over the wide result
        ctx.save_for_backward(operands[-1], low_rank, factor, a, *matrices)
        ctx.format_name, ctx.scale, ctx.has_dropout = format_name, scale, dropped is not None
        outputs = []
        for weight, b, part in zip(weights, bs, low_rank.chunk(len(bs), 1), strict=True):
            out = output(operands[0], weight, b.shape[0], format_name, skip_output, part, b.to(part.dtype).T)
            outputs.append(restored(out, factor, x.dtype))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        adapter_input, low_rank, x_factor, a, *matrices = ctx.saved_tensors
        (weights, bs), dtype, in_features = _halves(matrices), gradients[0].dtype, a.shape[1]
        operands, factor = as_operands(*gradients)
        parts = [input_gradient([gradient], [b], b.shape[1]) for gradient, b in zip(operands, bs, strict=True)]
        grad_low_rank = torch.cat(parts, 1) * ctx.scale
        grad_x = grad_dropped = None
        if ctx.needs_input_grad[0]:
            extra = (None, None) if ctx.has_dropout else (grad_low_rank, a.to(grad_low_rank.dtype))
            grad_x = restored(input_gradient(operands, weights, in_features, ctx.format_name, *extra), factor, dtype)
        if ctx.needs_input_grad[0] and ctx.has_dropout:
            grad_dropped = restored(input_gradient([grad_low_rank], [a], in_features), factor, dtype)
        both_factors = None if factor is None else factor * x_factor
        grad_a = weight_gradient(grad_low_rank, adapter_input, a, factor=both_factors)
        grad_bs = [
            weight_gradient(gradient, part, b, factor=both_factors)
            for gradient, part, b in zip(operands, low_rank.chunk(len(bs), 1), bs, strict=True)
        ]
        return grad_x, grad_dropped, grad_a, None, None, None, *[None] * len(weights), *grad_bs


def _halves(tensors: Sequence[torch.Tensor]) -> tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]:
    return tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]


class Adapted:
    """A module with frozen weights and an adapter beside them."""

    enabled = True


def adapter_scale(lora: LoraConfig) -> float:
    return lora.alpha / (math.sqrt(lora.rank) if lora.use_rslora else lora.rank)


class LoraLinear(Linear, Adapted):
    """`W + scale * B @ A`. With DoRA, each row of that sum is rescaled to a trained magnitude."""

    def __init__(self, base: Linear, lora: LoraConfig) -> None:
        super().__init__(base.in_features, base.out_features, stored_transposed=base.stored_transposed)
        self.weight, self.weight_format, self.bias = base.weight, base.weight_format, base.bias
        self.rank, self.scale, self.dropout = lora.rank, adapter_scale(lora), lora.dropout
        self.lora_A = meta_parameter(lora.rank, base.in_features)
        self.lora_B = meta_parameter(base.out_features, lora.rank)
        self.magnitude = meta_parameter(base.out_features) if lora.use_dora else None
        self.base_norms = meta_parameter(base.out_features, trained=False) if lora.use_dora else None

    def _drops(self) -> bool:
        return self.dropout > 0 and self.training and self.enabled  # this order spares validation a graph of its own

    def forward(self, x: torch.Tensor, skip_output: torch.Tensor | None = None) -> torch.Tensor:
        if self.prepared or self.rounding:
            return super().forward(x, skip_output)
        rows = x.reshape(-1, self.in_features)
        dropped = F.dropout(rows, self.dropout) if self._drops() else None
        if self.magnitude is None or not self.enabled:
            (out,) = self._adapted([self], rows, dropped, skip_output)
        else:
            (out,) = self._adapted([self], rows, dropped, None)  # the magnitudes' gradient needs this value
            (scaled,) = (out,) if dropped is None else self._adapted([self], dropped, None, None)
            out = out + self._extra_gain(x.dtype) * scaled
        return self.add_bias(out.view(*x.shape[:-1], self.out_features))

    def to_round(self) -> Weight:
        return super().to_round()._replace(adapter=(self.lora_A, self.lora_B, self.scale) if self.enabled else None)

    def beside(self, others: Sequence[Linear], x: torch.Tensor) -> list[torch.Tensor]:
        """Layers are joined unless each needs an input of its own, for dropout, or its own gain, for DoRA."""
        layers = [self, *(layer for layer in others if isinstance(layer, LoraLinear))]
        are_alike = len(layers) > len(others) and all(layer.weight_format is self.weight_format for layer in layers)
        is_rounded = any(layer.rounding for layer in layers)
        if self.prepared or is_rounded or not are_alike or self.magnitude is not None or self._drops():
            return super().beside(others, x)
        return [layer.add_bias(out) for layer, out in zip(layers, self._adapted(layers, x, None, None), strict=True)]

    def _adapted(
        self,
        layers: Sequence["LoraLinear"],
        x: torch.Tensor,
        dropped: torch.Tensor | None,
        skip_output: torch.Tensor | None,
    ) -> Sequence[torch.Tensor]:
        # A disabled adapter runs the same kernels. So a new adapter's model and its reference round alike, and are equal.
        scale = self.scale if self.enabled else 0.0
        a = torch.cat([layer.lora_A for layer in layers]) if len(layers) > 1 else self.lora_A
        matrices = [layer.weight for layer in layers] + [layer.lora_B for layer in layers]
        return _AdaptedLinears.apply(x, dropped, a, self.weight_format.name, scale, skip_output, *matrices)

    def update(self, dtype: torch.dtype) -> Update | None:
        if not self.enabled or self.rounding:  # a rounded weight has it merged in
            return None
        return Update(self.lora_A, self.lora_B, self.scale, None if self.magnitude is None else self._extra_gain(dtype))

    def _extra_gain(self, dtype: torch.dtype) -> torch.Tensor:
        """DoRA's gain is near 1, where bf16 is coarse, so only its difference from 1 is rounded."""
        assert self.magnitude is not None
        return (self.magnitude / self._row_norms(dtype) - 1).to(dtype)

    def _row_norms(self, dtype: torch.dtype) -> torch.Tensor:
        """Norms of the rows of the adapted weight, by expanding the square, so that the weight is never built.

        As in the DoRA paper, they count as constants in the backward pass.
        """
        assert self.base_norms is not None
        a, b = self.lora_A.detach(), self.lora_B.detach() * self.scale
        base_times_a = linear(a.to(dtype), self.weight.detach(), self.out_features, self.weight_format.storage.name).T
        return (self.base_norms.square() + (b * (2 * base_times_a + b @ (a @ a.T))).sum(1)).sqrt()

    def saved_bytes(self, itemsize: int, mask_itemsize: int) -> int:
        values = len(self.lora_A)
        if self.magnitude is not None:  # the output before the gain, and with dropout that of the dropped input too
            values += self.out_features * (2 if self.dropout else 1)
        if self.dropout:
            return values * itemsize + self.in_features * (itemsize + mask_itemsize)
        return values * itemsize


@contextlib.contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """Temporarily disable the adapters, so that each adapted layer computes its base layer."""
    layers = [module for module in model.modules() if isinstance(module, Adapted)]
    for layer in layers:
        layer.enabled = False
    try:
        yield
    finally:
        for layer in layers:
            layer.enabled = True


def trained_in_full(model: nn.Module) -> list[str]:
    """The paths of the modules whose own weights train, and not an adapter beside them."""
    return [
        path
        for path, module in model.named_modules()
        if not isinstance(module, Adapted) and any(p.requires_grad for p in module.parameters(recurse=False))
    ]
