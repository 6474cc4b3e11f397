"""A block's attention: its projections, their norms, and rotary position embeddings."""

import torch

from memtune.models.attention import Scores
from memtune.models.native.architecture import Architecture, Rope
from memtune.models.native.norm import RMSNorm
from memtune.models.native.projections import Projections
from memtune.quant.linear import Linear
from memtune.runtime.device import send

Rotation = tuple[torch.Tensor, torch.Tensor]  # cosine and sine, each [tokens, 1, head_dim / 2]


def rotation_at(positions: torch.Tensor, rope: Rope, dtype: torch.dtype) -> Rotation:
    angles = positions[:, None, None].float() * send(torch.tensor(rope.frequencies), positions.device)
    return (angles.cos() * rope.scale).to(dtype), (angles.sin() * rope.scale).to(dtype)


def _rotate(x: torch.Tensor, rotation: Rotation) -> torch.Tensor:
    cos, sin = rotation
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Attention(Projections):
    def __init__(self, architecture: Architecture, window: int | None) -> None:
        head_dim = architecture.head_dim
        q_size, kv_size = architecture.heads * head_dim, architecture.kv_heads * head_dim
        sizes = {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}
        super().__init__(architecture, sizes, "qkv_proj", architecture.qkv_bias)
        self.head_dim, self.has_norms = head_dim, architecture.qk_norm
        self.scores = Scores(window, architecture.attention_scale, architecture.attention_cap)
        self.o_proj = Linear(q_size, architecture.hidden_size, architecture.output_bias)
        if self.has_norms:
            self.q_norm, self.k_norm = RMSNorm(head_dim, architecture), RMSNorm(head_dim, architecture)

    def qkv(self, x: torch.Tensor, rotation: Rotation) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """From [tokens, hidden_size] to queries, keys and values, each [tokens, heads, head_dim]."""
        q, k, v = (part.unflatten(1, (-1, self.head_dim)) for part in self.project(x))
        if self.has_norms:
            q, k = self.q_norm(q), self.k_norm(k)
        return _rotate(q, rotation), _rotate(k, rotation), v.contiguous()
