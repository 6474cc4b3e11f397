"""The adapted linear layer, and putting it into a decoder."""

import torch
import torch.nn.functional as F
from torch import nn

from memtune.config.patterns import select
from memtune.config.schema import LoraConfig
from memtune.errors import UserError, listing
from memtune.models import nf4
from memtune.models.decoder import Decoder
from memtune.models.linear import Linear, linear

ALL_LINEAR = "all-linear"


def _shape_only(*size: int, dtype: torch.dtype = torch.float32, trained: bool = True) -> nn.Parameter:
    return nn.Parameter(torch.empty(size, dtype=dtype, device="meta"), requires_grad=trained)


class LoraLinear(Linear):
    """`W + scale * B @ A`. With DoRA, each row of that sum is rescaled to a trained magnitude."""

    def __init__(self, base: Linear, lora: LoraConfig) -> None:
        with torch.device("meta"):
            super().__init__(base.in_features, base.out_features)
        self.weight, self.bias = base.weight, base.bias
        self.scale, self.dropout = lora.alpha / lora.rank, lora.dropout
        self.lora_A = _shape_only(lora.rank, base.in_features)
        self.lora_B = _shape_only(base.out_features, lora.rank)
        self.magnitude = _shape_only(base.out_features) if lora.use_dora else None
        self.base_norms = _shape_only(base.out_features, trained=False) if lora.use_dora else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        base = linear(x, self.weight, self.out_features)
        dropping = self.dropout > 0 and self.training  # in this order, validation needs no graph of its own
        kept = F.dropout(x, self.dropout) if dropping else x
        # Scaling the narrow tensor saves a pass over the wide one.
        update = linear(linear(kept, self.lora_A, self.lora_A.shape[0]) * self.scale, self.lora_B, self.out_features)
        if self.magnitude is None:
            return self.add_bias(base + update)
        gain = self.magnitude / self._row_norms(x.dtype)
        base_of_kept = linear(kept, self.weight, self.out_features) if dropping else base
        return self.add_bias(base + (gain - 1).to(x.dtype) * base_of_kept + gain.to(x.dtype) * update)

    def _row_norms(self, dtype: torch.dtype) -> torch.Tensor:
        """Norms of the rows of the adapted weight, by expanding the square, so that the weight is never built.

        As in the DoRA paper, they count as constants in the backward pass.
        """
        assert self.base_norms is not None
        a, b = self.lora_A.detach(), self.lora_B.detach() * self.scale
        base_times_a = linear(a.to(dtype), self.weight.detach(), self.out_features).T
        return (self.base_norms.square() + (b * (2 * base_times_a + b @ (a @ a.T))).sum(1)).sqrt()


def add_adapters(decoder: Decoder, lora: LoraConfig) -> None:
    """Freeze a decoder that is still on the meta device, and give it the adapters that `lora` describes."""
    decoder.requires_grad_(False)
    layers = {name: module for name, module in decoder.named_modules() if isinstance(module, Linear)}
    in_blocks = {name for name in layers if name != "lm_head"}
    named = select(layers, [target for target in lora.targets if target != ALL_LINEAR], "lora.targets")
    leaves = {name: module for name, module in decoder.named_modules() if next(module.children(), None) is None}
    in_full = select(leaves, lora.also_train, "lora.also_train")
    if decoder.shape.tied and in_full & {"lm_head", "model.embed_tokens"}:
        in_full |= {"lm_head", "model.embed_tokens"}
    if both := named & in_full:
        raise UserError(f"{listing(sorted(both))} would be both adapted and trained in full. Remove it from one list.")
    targets = named | (in_blocks - in_full if ALL_LINEAR in lora.targets else set())
    if not targets:
        raise UserError(f"lora.targets selects no layer. Use lora.targets=[{ALL_LINEAR}].")
    for name in in_full:
        leaves[name].requires_grad_(True)
    for name in in_blocks - in_full if lora.quantize_base else ():
        size = nf4.packed_size(layers[name].weight.numel())
        layers[name].weight = _shape_only(size, dtype=torch.uint8, trained=False)
    for name in targets:
        decoder.set_submodule(name, LoraLinear(layers[name], lora))
    # Parameters that train beside adapters take their type, fp32: FSDP2 needs one type in a unit. The embedding and
    # head stay as they are where they can, since they are the large ones.
    for name in in_full:
        beside_adapters = ".layers." in name or ("lm_head" in targets and name == "model.norm")
        for key, parameter in list(leaves[name].named_parameters()) if beside_adapters else ():
            setattr(leaves[name], key, _shape_only(*parameter.shape))
