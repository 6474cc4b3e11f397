"""The experts of a block. Each token goes through a few of them, and the host never learns which."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from memtune.quant.formats import DENSE, WeightFormat
from memtune.quant.grouped import Stack, grouped_linear, stack_workspace
from memtune.quant.rounded import Rounding, Weight, rounded_linear
from memtune.runtime.tensors import gather_rows

MATRICES = ("gate_up_proj", "down_proj")


class Gate:
    """The activation between an expert's two matmuls. The first half of the features gates the second half."""

    def __init__(self, activation: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self.activation = activation

    def __call__(self, gate_up: torch.Tensor) -> torch.Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return self.activation(gate) * up


class ClampedGate:
    """gpt-oss's activation, which clamps its inputs, and in which gate and up features alternate."""

    def __init__(self, limit: float, slope: float) -> None:
        self.limit, self.slope = limit, slope

    def __call__(self, gate_up: torch.Tensor) -> torch.Tensor:
        gate, up = gate_up.unflatten(-1, (-1, 2)).unbind(-1)
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return (up + 1) * (gate * torch.sigmoid(gate * self.slope))


@torch.library.custom_op("memtune::sort_by_expert", mutates_args=())
def _sort_by_expert(chosen: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The order that sorts the choices, its inverse, and the [count + 1] bounds of the experts' runs in that order.

    It is an operator, since the compiler would sort in different ways for different numbers of tokens.
    """
    experts, order = chosen.flatten().sort(stable=True)
    inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    return order, inverse, torch.searchsorted(experts, torch.arange(count + 1, device=order.device), out_int32=True)


@_sort_by_expert.register_fake
def _(chosen: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    rows = chosen.numel()
    return chosen.new_empty(rows), chosen.new_empty(rows), chosen.new_empty(count + 1, dtype=torch.int32)


def _spread(x: torch.Tensor, order: torch.Tensor, per_token: int) -> torch.Tensor:
    return x.index_select(0, order // per_token)


def _collect(rows: torch.Tensor, inverse: torch.Tensor, per_token: int) -> torch.Tensor:
    return rows.index_select(0, inverse).unflatten(0, (-1, per_token)).sum(1)


class _Spread(torch.autograd.Function):
    """Copies each token once for each expert that it chose, sorted by expert. This and `_Collect` are each other's gradient.

    Autograd's gradient would add a token's rows with atomics, in an order that changes from run to run.
    """

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, order: torch.Tensor, inverse: torch.Tensor, per_token: int) -> torch.Tensor:
        ctx.save_for_backward(inverse)
        ctx.per_token = per_token
        return _spread(x, order, per_token)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # type: ignore[override]
        return _collect(gradient, ctx.saved_tensors[0], ctx.per_token), None, None, None


class _Collect(torch.autograd.Function):
    """Sums the experts' outputs for each token."""

    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, order: torch.Tensor, inverse: torch.Tensor, per_token: int
    ) -> torch.Tensor:
        ctx.save_for_backward(order)
        ctx.per_token = per_token
        return _collect(rows, inverse, per_token)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # type: ignore[override]
        return _spread(gradient, ctx.saved_tensors[0], ctx.per_token), None, None, None


class Experts(nn.Module):
    """Gated MLPs. Each of `MATRICES` is [experts, out_features, in_features], or the other way round if `transposed`."""

    gate_up_proj_bias: torch.Tensor
    down_proj_bias: torch.Tensor
    rank = 0  # of each expert's adapters
    rounding: Rounding | None = None  # for quantisation-aware training

    def __init__(
        self,
        count: int,
        hidden_size: int,
        intermediate_size: int,
        gate: Gate | ClampedGate,
        bias: bool = False,
        transposed: bool = False,
    ) -> None:
        super().__init__()
        self.count, self.gate, self.has_bias, self.transposed = count, gate, bias, transposed
        self.weight_format: WeightFormat = DENSE
        self.shapes = {
            "gate_up_proj": (2 * intermediate_size, hidden_size),
            "down_proj": (hidden_size, intermediate_size),
        }
        for name, shape in self.shapes.items():
            matrices = torch.empty(count, *(shape[::-1] if transposed else shape), device="meta")
            self.register_parameter(name, nn.Parameter(matrices))
            if bias:
                self.register_parameter(f"{name}_bias", nn.Parameter(torch.empty(count, shape[0], device="meta")))

    def stacked_shape(self, name: str) -> tuple[int, int]:
        """The shape in which a quantised format holds all the experts' matrices: as one, each below the one before."""
        out_features, in_features = self.shapes[name]
        return self.count * out_features, in_features

    def freeze_as(self, weight_format: WeightFormat) -> None:
        """Freeze the matrices, and have them loaded in `weight_format`."""
        for name in MATRICES:
            stored = weight_format.empty(self.stacked_shape(name), getattr(self, name).dtype)
            setattr(self, name, nn.Parameter(stored, requires_grad=False))
        self.weight_format = weight_format

    def workspace(self, itemsize: int, device: torch.device) -> int:
        """The bytes that dequantising the matrices takes during a matmul, and each adapter's B and its gradient by expert."""
        stacks = [Stack(self.count, *shape, self.weight_format.name) for shape in self.shapes.values()]
        adapters = (2 * 4 + itemsize) * self.count * self.rank * sum(stack.out_features for stack in stacks)
        return adapters + max(stack_workspace(stack, itemsize, device) for stack in stacks)

    def _stored(self, name: str) -> torch.Tensor:
        stored = getattr(self, name)
        return stored.mT if self.transposed and not self.weight_format.is_quantized else stored

    def to_round(self, name: str) -> Weight:
        return Weight(self._stored(name), self.weight_format.name, (self.count, *self.shapes[name]))

    def project(
        self, name: str, rows: torch.Tensor, bounds: torch.Tensor, skip_output: torch.Tensor | None = None
    ) -> torch.Tensor:
        """One of the two matmuls, for rows that are sorted by expert."""
        if self.rounding:
            return rounded_linear(rows, self.to_round(name), self.rounding, bounds, skip_output)
        out_features = self.shapes[name][0]
        return grouped_linear(rows, self._stored(name), bounds, out_features, self.weight_format.name, skip_output)

    def forward(
        self, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor, skip_output: torch.Tensor | None = None
    ) -> torch.Tensor:
        """`x` is [tokens, hidden_size]. `chosen` and their `weights` are [tokens, experts for a token]."""
        order, inverse, bounds = _sort_by_expert(chosen, self.count)
        per_token = chosen.shape[1]
        weights = _Spread.apply(weights.to(x.dtype).reshape(-1, 1), order, inverse, 1)
        gate_up = self.project("gate_up_proj", _Spread.apply(x, order, inverse, per_token), bounds)
        if self.has_bias:
            experts = chosen.flatten()[order]
            gate_up = gate_up + gather_rows(self.gate_up_proj_bias, experts)
        # With the weights applied before the second matmul, no gradient needs its value.
        out = self.project("down_proj", self.gate(gate_up) * weights, bounds, skip_output)
        if self.has_bias:
            out = out + gather_rows(self.down_proj_bias, experts) * weights
        return _Collect.apply(out, order, inverse, per_token)


def expert_paths(model: nn.Module) -> list[str]:
    """The paths of the modules that hold a block's experts together, whether or not they are memtune's."""
    return [
        path
        for path, module in model.named_modules()
        if isinstance(module, Experts)
        or (path.endswith(".experts") and any(parameter.dim() == 3 for parameter in module.parameters(recurse=False)))
    ]
