"""The adapted linear layer, and putting it into a decoder."""

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from memtune.config.patterns import select
from memtune.config.schema import LoraConfig
from memtune.errors import UserError, listing, notice
from memtune.models import nf4
from memtune.models.decoder import RMSNorm
from memtune.models.linear import Linear, input_gradient, linear, linear_operator, weight_gradient
from memtune.models.staged import Staged

ALL_LINEAR = "all-linear"


def _shape_only(*size: int, dtype: torch.dtype = torch.float32, trained: bool = True) -> nn.Parameter:
    return nn.Parameter(torch.empty(size, dtype=dtype, device="meta"), requires_grad=trained)


class _AdaptedLinear(torch.autograd.Function):
    """`x @ W.T + scale * kept @ A.T @ B.T` for a frozen W, where `kept` is `x` after dropout, or None for `x` itself.

    In both passes the adapter's share is added into the base matmul's result, so it makes no tensor of full width.
    """

    @staticmethod
    def forward(ctx: Any, x: Any, kept: Any, weight: Any, a: Any, b: Any, scale: float, skip: Any) -> torch.Tensor:
        adapter_input = x if kept is None else kept
        narrow = linear(adapter_input, a, a.shape[0]) * scale  # scaling this saves a pass over the wide result
        ctx.save_for_backward(adapter_input, narrow, weight, a, b)
        ctx.scale, ctx.dropped = scale, kept is not None
        return linear_operator(x, weight, b.shape[0], skip, narrow, b.to(x.dtype).T)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # type: ignore[override]
        adapter_input, narrow, weight, a, b = ctx.saved_tensors
        rank, in_features = a.shape
        of_narrow = input_gradient(gradient, b, rank) * ctx.scale
        of_x = of_kept = None
        if ctx.needs_input_grad[0] and ctx.dropped:
            of_x, of_kept = input_gradient(gradient, weight, in_features), input_gradient(of_narrow, a, in_features)
        elif ctx.needs_input_grad[0]:
            of_x = input_gradient(gradient, weight, in_features, of_narrow, a.to(gradient.dtype))
        of_a, of_b = weight_gradient(of_narrow, adapter_input, a), weight_gradient(gradient, narrow, b)
        return of_x, of_kept, None, of_a, of_b, None, None


class LoraLinear(Linear):
    """`W + scale * B @ A`. With DoRA, each row of that sum is rescaled to a trained magnitude."""

    def __init__(self, base: Linear, lora: LoraConfig) -> None:
        with torch.device("meta"):
            super().__init__(base.in_features, base.out_features)
        self.weight, self.bias, self.stored_transposed = base.weight, base.bias, base.stored_transposed
        self.scale, self.dropout = lora.alpha / lora.rank, lora.dropout
        self.lora_A = _shape_only(lora.rank, base.in_features)
        self.lora_B = _shape_only(base.out_features, lora.rank)
        self.magnitude = _shape_only(base.out_features) if lora.use_dora else None
        self.base_norms = _shape_only(base.out_features, trained=False) if lora.use_dora else None

    def forward(self, x: torch.Tensor, skip: torch.Tensor | None = None) -> torch.Tensor:
        rows = x.reshape(-1, self.in_features)
        dropping = self.dropout > 0 and self.training  # in this order, validation needs no graph of its own
        kept = F.dropout(rows, self.dropout) if dropping else None
        if self.magnitude is None:
            out = self._adapted(rows, kept, skip)
        else:
            out = self._adapted(rows, kept, None)  # the magnitudes' gradient needs this value
            scaled = out if kept is None else self._adapted(kept, None, None)
            # The gain is near 1, where bf16 is coarse, so only its difference from 1 is rounded.
            out = out + (self.magnitude / self._row_norms(x.dtype) - 1).to(x.dtype) * scaled
        return self.add_bias(out.view(*x.shape[:-1], self.out_features))

    def _adapted(self, x: torch.Tensor, kept: torch.Tensor | None, skip: torch.Tensor | None) -> torch.Tensor:
        return _AdaptedLinear.apply(x, kept, self.weight, self.lora_A, self.lora_B, self.scale, skip)

    def _row_norms(self, dtype: torch.dtype) -> torch.Tensor:
        """Norms of the rows of the adapted weight, by expanding the square, so that the weight is never built.

        As in the DoRA paper, they count as constants in the backward pass.
        """
        assert self.base_norms is not None
        a, b = self.lora_A.detach(), self.lora_B.detach() * self.scale
        base_times_a = linear(a.to(dtype), self.weight.detach(), self.out_features).T
        return (self.base_norms.square() + (b * (2 * base_times_a + b @ (a @ a.T))).sum(1)).sqrt()


def _chosen(decoder: Staged, lora: LoraConfig, frozen: Collection[str]) -> tuple[set[str], set[str], set[str]]:
    """The blocks' linear layers, the layers to adapt, and the modules to train in full."""
    layers = [name for name, module in decoder.named_modules() if isinstance(module, Linear)]
    blocks = tuple(f"{path}." for path in decoder.block_paths) or ("",)
    in_blocks = {name for name in layers if name.startswith(blocks)} - {decoder.head_path}
    named = select(layers, [target for target in lora.targets if target != ALL_LINEAR], "lora.targets")
    leaves = [name for name, module in decoder.named_modules() if next(module.children(), None) is None]
    in_full, tables = select(leaves, lora.also_train, "lora.also_train"), {decoder.embedding_path, decoder.head_path}
    if decoder.tied and in_full & tables:
        in_full |= tables
    if transposed := [
        name for name in sorted(in_full) if getattr(decoder.get_submodule(name), "stored_transposed", False)
    ]:
        raise UserError(f"lora.also_train cannot take layers like {transposed[0]}. Adapt them, or fine-tune in full.")
    if both := named & in_full:
        raise UserError(f"{listing(sorted(both))} would be both adapted and trained in full. Remove it from one list.")
    targets = named | (in_blocks - in_full if ALL_LINEAR in lora.targets else set())
    left_out = {name.rpartition(".")[0] for name in frozen}
    if frozen and not left_out & (targets | in_full):
        notice("model.freeze does nothing here: under LoRA, those modules are frozen already.")
    if not targets - left_out:
        raise UserError(f"lora.targets selects no layer. Use lora.targets=[{ALL_LINEAR}].")
    return in_blocks, targets - left_out, in_full - left_out


def add_adapters(decoder: Staged, lora: LoraConfig, frozen: Collection[str] = ()) -> None:
    """Freeze a decoder that is still on the meta device, and give it the adapters that `lora` describes."""
    in_blocks, targets, in_full = _chosen(decoder, lora, frozen)
    modules: dict[str, Any] = dict(decoder.requires_grad_(False).named_modules())
    if any(parameter.dim() == 3 and ".experts." in name for name, parameter in decoder.named_parameters()):
        notice("The experts are not linear layers, so they get no adapters and stay in 16 bits.")
    for name in in_full:
        modules[name].requires_grad_(True)
    for name in in_blocks - in_full if lora.quantize_base else ():
        size = nf4.packed_size(modules[name].weight.numel())
        modules[name].weight = _shape_only(size, dtype=torch.uint8, trained=False)
    for name in targets:
        decoder.set_submodule(name, LoraLinear(modules[name], lora))
    decoder.has_dropout |= lora.dropout > 0
    # Parameters that train beside adapters take their type, fp32: FSDP2 needs one type in a unit. The embedding and
    # head stay as they are, since they are the large ones, and so do modules that cannot compute in another type.
    stages = [[path] for path in decoder.block_paths] + [list(decoder.start_paths), list(decoder.end_paths)]
    for stage in stages:
        prefixes = tuple(f"{path}." for path in stage)
        if any(f"{name}.".startswith(prefixes) for name in targets):
            for name in (name for name in in_full - {decoder.head_path} if f"{name}.".startswith(prefixes)):
                for key, parameter in (
                    list(modules[name].named_parameters()) if isinstance(modules[name], Linear | RMSNorm) else ()
                ):
                    setattr(modules[name], key, _shape_only(*parameter.shape))
