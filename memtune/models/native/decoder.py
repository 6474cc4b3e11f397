"""The native decoder, over a flat run of tokens: Llama, and the families that differ from it by a few options."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from memtune.data.batch import PackedBatch
from memtune.models.attention import attend_to_suffix
from memtune.models.native.architecture import Architecture
from memtune.models.native.attention import Rotation, rotation_at
from memtune.models.native.block import Block
from memtune.models.native.embedding import Embedding
from memtune.models.native.footprint import block_footprint
from memtune.models.native.norm import RMSNorm
from memtune.models.stages import BlockRunner, Footprint, StagedModel, Workload
from memtune.quant.linear import Linear


class Body(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.embed_tokens = Embedding(architecture)
        self.layers: Any = nn.ModuleList(Block(architecture, window) for window in architecture.windows)
        self.norm = RMSNorm(architecture.hidden_size, architecture)


class _Context(NamedTuple):
    batch: PackedBatch
    rotations: list[Rotation]  # one for each block; like blocks share their tensors


class Decoder(StagedModel):
    embedding_path, head_path = "model.embed_tokens", "lm_head"
    start_paths, end_paths = (embedding_path,), ("model.norm", head_path)
    can_compile = can_tile_mlp = accumulates_embedding_gradient = True

    def __init__(self, architecture: Architecture, dtype: torch.dtype) -> None:
        super().__init__()
        self.architecture, self.dtype = architecture, dtype
        self.hidden_size, self.logit_cap = architecture.hidden_size, architecture.logit_cap
        self.block_paths = [f"model.layers.{index}" for index in range(len(architecture.windows))]
        with torch.device("meta"):
            self.model = Body(architecture)
            self.lm_head = Linear(architecture.hidden_size, architecture.vocab_size)
        self.to(dtype)
        if architecture.tied:
            self.lm_head.weight = self.model.embed_tokens.weight

    def _rotations(self, positions: torch.Tensor) -> list[Rotation]:
        by_rope = {rope: rotation_at(positions, rope, self.dtype) for rope in set(self.architecture.ropes)}
        return [by_rope[rope] for rope in self.architecture.ropes]

    def embed(self, batch: PackedBatch) -> tuple[torch.Tensor, _Context]:
        return self.model.embed_tokens(batch).to(self.dtype), _Context(batch, self._rotations(batch.positions))

    def run_block(self, index: int, x: torch.Tensor, context: _Context, runner: BlockRunner) -> tuple[torch.Tensor]:
        return (self.model.layers[index](x, context.batch, context.rotations[index], runner),)

    def finish(self, x: torch.Tensor, context: Any, router_logits: Sequence[torch.Tensor]) -> tuple[torch.Tensor, None]:
        return self.model.norm(x), None

    def footprint(self) -> Callable[[Workload], Footprint]:
        fullest = max(
            self.model.layers, key=lambda block: sum(p.numel() for p in block.parameters() if p.requires_grad)
        )
        return functools.partial(block_footprint, fullest, self.architecture, self.dtype.itemsize)

    @torch.no_grad()
    def generate(
        self, prompt: PackedBatch, stop_ids: Collection[int], max_new_tokens: int, temperature: float
    ) -> Iterator[int]:
        architecture, blocks, device, head = self.architecture, self.model.layers, prompt.input_ids.device, self.head()
        size = len(blocks), 2, 1, architecture.kv_heads, prompt.tokens + max_new_tokens, architecture.head_dim
        kv_cache = torch.empty(size, dtype=self.dtype, device=device)
        batch, cached = prompt, 0
        for _ in range(max_new_tokens):
            x, end = self.model.embed_tokens(batch).to(self.dtype), cached + batch.tokens
            rotations = self._rotations(batch.positions + cached)
            for block, rotation, (keys, values) in zip(blocks, rotations, kv_cache, strict=True):
                q, k, v = (part.transpose(0, 1)[None] for part in block.before_attention(x, rotation))
                keys[:, :, cached:end], values[:, :, cached:end] = k, v
                attended = attend_to_suffix(q, keys[:, :, :end], values[:, :, :end], block.self_attn.scores)
                x = block.after_attention(x, attended[0].transpose(0, 1))
            logits = head(self.model.norm(x[-1:]))[0].float()
            token = int(torch.multinomial((logits / temperature).softmax(-1), 1) if temperature else logits.argmax())
            if token in stop_ids:
                return
            yield token
            batch, cached = PackedBatch.from_examples([([token], [token])]).to(device), end
