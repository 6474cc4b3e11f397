"""A block's gated MLP."""

import torch
import torch.nn.functional as F

from memtune.models.native.architecture import Architecture
from memtune.models.native.projections import Projections
from memtune.quant.linear import Linear


def gelu(x: torch.Tensor) -> torch.Tensor:
    return F.gelu(x, approximate="tanh")


class MLP(Projections):
    def __init__(self, architecture: Architecture, size: int) -> None:
        super().__init__(architecture, {"gate_proj": size, "up_proj": size}, "gate_up_proj", architecture.mlp_bias)
        self.down_proj = Linear(size, architecture.hidden_size, architecture.mlp_bias)
        self.uses_gelu = architecture.family.gemma

    def forward(self, x: torch.Tensor, skip_output: torch.Tensor | None = None) -> torch.Tensor:
        gate, up = self.project(x)
        activated = gelu(gate) if self.uses_gelu else F.silu(gate)
        return self.down_proj(activated * up, skip_output)
