"""Linear layers that read the same input. Some families store them as one."""

from collections.abc import Sequence

import torch
from torch import nn

from memtune.models.native.architecture import Architecture
from memtune.quant.linear import Linear


class Projections(nn.Module):
    """A layer under each name in `sizes`, or one under `fused_name` if the architecture fuses them."""

    def __init__(self, architecture: Architecture, sizes: dict[str, int], fused_name: str, bias: bool) -> None:
        super().__init__()
        self.sizes, self.fused_name = sizes, fused_name if architecture.family.fused else None
        layers = {fused_name: sum(sizes.values())} if self.fused_name else sizes
        for name, size in layers.items():
            self.add_module(name, Linear(architecture.hidden_size, size, bias))

    def layers_with_one_input(self) -> list[Linear]:
        return [getattr(self, name) for name in ([self.fused_name] if self.fused_name else self.sizes)]

    def project(self, x: torch.Tensor) -> Sequence[torch.Tensor]:
        first, *others = self.layers_with_one_input()
        return first(x).split(list(self.sizes.values()), 1) if self.fused_name else first.beside(others, x)
