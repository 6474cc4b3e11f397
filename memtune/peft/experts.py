"""Experts with an adapter for each. A token goes through its own experts' adapters, and no update is ever built."""

import torch

from memtune.config.schema import LoraConfig
from memtune.models.kernels.experts import Experts
from memtune.peft.lora import Adapted, adapter_scale, meta_parameter
from memtune.quant.grouped import grouped_linear
from memtune.quant.rounded import Weight


def by_expert(a: torch.Tensor, b: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Split `peft`'s A [experts * rank, in_features] and B [out_features, rank * experts] into a matrix for each expert."""
    return a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1).contiguous()


class LoraExperts(Experts, Adapted):
    """The adapter of the matrix `name` is the parameters `name_lora_A` and `name_lora_B`."""

    prepared: dict[str, list[torch.Tensor]] | None = None  # `adapters_for_decoding`, while answers are written

    def __init__(self, base: Experts, lora: LoraConfig) -> None:
        super().__init__(base.count, *base.shapes["down_proj"], base.gate, base.has_bias, base.transposed)
        for name, parameter in base.named_parameters():
            setattr(self, name, parameter)
        self.weight_format, self.scale, self.rank = base.weight_format, adapter_scale(lora), lora.rank
        for name, (out_features, in_features) in self.shapes.items():
            setattr(self, f"{name}_lora_A", meta_parameter(base.count * lora.rank, in_features))
            setattr(self, f"{name}_lora_B", meta_parameter(out_features, lora.rank * base.count))

    def _adapter(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        return by_expert(getattr(self, f"{name}_lora_A"), getattr(self, f"{name}_lora_B"), self.count)

    def adapters_for_decoding(self, dtype: torch.dtype) -> dict[str, list[torch.Tensor]]:
        """Each adapter's matrices as the matmuls read them, so that a step reads only those of the chosen experts."""
        return {name: [matrices.to(dtype) for matrices in self._adapter(name)] for name in self.shapes}

    def to_round(self, name: str) -> Weight:
        return super().to_round(name)._replace(adapter=(*self._adapter(name), self.scale) if self.enabled else None)

    def project(
        self, name: str, rows: torch.Tensor, bounds: torch.Tensor, skip_output: torch.Tensor | None = None
    ) -> torch.Tensor:
        out = super().project(name, rows, bounds, skip_output)
        if not self.enabled or self.rounding:  # a rounded weight has the adapter merged in
            return out
        a, b = self.prepared[name] if self.prepared else self._adapter(name)
        low_rank = grouped_linear(rows, a, bounds, self.rank) * self.scale
        return out + grouped_linear(low_rank, b, bounds, out.shape[1], skip_output=skip_output)
