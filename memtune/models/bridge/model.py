"""The bridge: a `transformers` model in stages, with what the planner, generation and exports ask of a model."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import nn

from memtune.models.bridge import files, footprint, generation, layouts, verification
from memtune.models.bridge.building import paths_in_whole_model
from memtune.models.bridge.delta_nets import delta_nets, use_plain_rule
from memtune.models.bridge.recurrent import MixersApart
from memtune.models.bridge.staged import StagedOriginal
from memtune.models.kernels.delta_rule import takes_library_kernel
from memtune.models.stages import (
    AttentionSize,
    ChooseTokens,
    Decoding,
    DeltaNetSize,
    FileMapping,
    Footprint,
    Workload,
)
from memtune.quant.linear import exact_matmuls
from memtune.runtime.device import has_gpu_kernels
from memtune.runtime.tensors import Tensors


class Bridge(StagedOriginal):
    def why_no_sharing(self) -> str | None:
        if reason := super().why_no_sharing():
            return reason
        if self.layout != layouts.PACKED:
            return "this model's examples cannot be packed into memtune's attention"
        if self.recurrent.mixers:
            return "this model's recurrent layers take whole examples"
        return None if self.follows_positions else "this model does not go by the positions that it is given"

    def footprint(self) -> Callable[[Workload], Footprint]:
        return footprint.measure(self, self.original.config, self.sees_images, self.layout == layouts.PACKED)

    def verify(self, device: torch.device, weights_at_hand: Callable[[], contextlib.AbstractContextManager]) -> None:
        if has_gpu_kernels(device) and not takes_library_kernel(device, self.dtype):
            use_plain_rule(self.original)
            self.recurrent = MixersApart(self.original.get_decoder())  # since that gave them a new `forward`
        if self.block_paths:
            # Rounding to 8 bits would magnify a last-bit difference between two layouts.
            with exact_matmuls(self.modules()):
                verification.verify(self, device, weights_at_hand)

    def mixers(self) -> list[AttentionSize | DeltaNetSize]:
        """By the attributes that `transformers` usually gives such modules. Attention is taken to have no window."""
        blocks = nn.ModuleList(map(self.get_submodule, self.block_paths))
        mixers: list[AttentionSize | DeltaNetSize] = []
        for net in delta_nets(self.original):
            sizes = ("num_v_heads", 32), ("head_k_dim", 128), ("head_v_dim", 128)
            mixers.append(DeltaNetSize(*(getattr(net, name, usual) for name, usual in sizes)))
        for module in blocks.modules():
            if type(module).__name__.endswith("Attention"):
                head_dim = getattr(module, "head_dim", None) or getattr(module, "head_size", 128)
                width = getattr(getattr(module, "o_proj", None), "in_features", self.hidden_size)
                cap = getattr(module, "attn_logit_softcapping", None)
                mixers.append(AttentionSize(max(1, width // head_dim), head_dim, cap=cap))
        return mixers

    def decoding(self) -> Decoding:
        uses_our_attention = self.layout == layouts.PACKED and self.follows_positions and not self.recurrent.mixers
        return generation.decoding(self.original, uses_our_attention, self.hidden_size)

    def generate_alone(
        self, inputs: Tensors, choose: ChooseTokens, stop_ids: Collection[int], max_new_tokens: int
    ) -> torch.Tensor:
        for_training = self.layout
        self.use_layout(layouts.ALONE)
        try:
            return generation.generate(self.original, inputs, choose, stop_ids, max_new_tokens)
        finally:
            self.use_layout(for_training)

    def file_mappings(self, stored: Mapping[str, Sequence[int]]) -> list[FileMapping]:
        return files.file_mappings(self.original, stored, self.text_only)

    def default_mappings(self, names: Collection[str]) -> list[FileMapping]:
        return files.default_mappings(self.original, names)

    def served_paths(self) -> dict[str, str]:
        return paths_in_whole_model(self.original, self.whole_config) if self.text_only else {}
