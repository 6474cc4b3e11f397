"""A block: attention, between two parts that treat each token alone and so can be compiled or tiled for any batch."""

import torch
from torch import nn

from memtune.data.batch import PackedBatch
from memtune.models.attention import attend
from memtune.models.native.architecture import Architecture
from memtune.models.native.attention import Attention, Rotation
from memtune.models.native.mlp import MLP
from memtune.models.native.norm import RMSNorm
from memtune.models.stages import BlockRunner


class Block(nn.Module):
    def __init__(self, architecture: Architecture, window: int | None) -> None:
        super().__init__()
        self.norms_outputs = architecture.gemma
        self.input_layernorm = RMSNorm(architecture.hidden_size, architecture)
        self.self_attn = Attention(architecture, window)
        self.post_attention_layernorm = RMSNorm(architecture.hidden_size, architecture)
        self.mlp = MLP(architecture)
        if self.norms_outputs:
            self.pre_feedforward_layernorm = RMSNorm(architecture.hidden_size, architecture)
            self.post_feedforward_layernorm = RMSNorm(architecture.hidden_size, architecture)

    def before_attention(self, x: torch.Tensor, rotation: Rotation) -> tuple[torch.Tensor, ...]:
        return self.self_attn.qkv(self.input_layernorm(x), rotation)

    def after_attention(
        self, x: torch.Tensor, attended: torch.Tensor, skip_output: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The output projection and the MLP. No gradient needs the last matmul's value, unless a norm follows it."""
        mixed = self.self_attn.o_proj(attended.flatten(1))
        if self.norms_outputs:
            x = x + self.post_attention_layernorm(mixed)
            return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))
        x = x + mixed
        return x + self.mlp(self.post_attention_layernorm(x), skip_output)

    def forward(self, x: torch.Tensor, batch: PackedBatch, rotation: Rotation, runner: BlockRunner) -> torch.Tensor:
        q, k, v = runner.run(Block.before_attention, self, x, rotation)
        attended = attend(q, k, v, batch, self.self_attn.scores, runner.compile)
        return runner.run_last(Block.after_attention, self, x, attended)
