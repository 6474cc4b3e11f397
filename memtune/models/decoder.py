"""The Llama-style decoder over a flat run of tokens, with Hugging Face's parameter names."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from memtune.data.batch import PackedBatch
from memtune.models.architecture import Architecture
from memtune.models.attention import attend
from memtune.models.linear import Linear
from memtune.runtime.device import send

Rotation = tuple[torch.Tensor, torch.Tensor]  # cosine and sine, each [tokens, 1, head_dim / 2]


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.eps = eps

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        wide = x.float()
        normal = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)
        return self.weight.to(x.dtype) * normal.to(x.dtype)


class _Lookup(torch.autograd.Function):
    """An embedding lookup whose gradient is added to the table's own, in the rows that were used.

    Autograd would build a second table-sized gradient for each micro-batch: 1 GiB for Llama 3 8B.
    """

    @staticmethod
    def forward(ctx: Any, table: torch.Tensor, batch: PackedBatch) -> torch.Tensor:
        ctx.table, ctx.batch = table, batch
        return F.embedding(batch.input_ids, table)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None]:  # type: ignore[override]
        table, batch = ctx.table, ctx.batch
        # Repeats of a token are summed in fp32 first, so each row is rounded once.
        sums = torch.ops.aten.embedding_dense_backward(
            gradient.float(), batch.distinct_index, len(batch.distinct_ids), -1, False
        )
        if table.grad is None:
            table.grad = torch.zeros_like(table)
        table.grad.index_add_(0, batch.distinct_ids, sums.to(table.dtype))
        return None, None


class Embedding(nn.Module):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(vocabulary, width))

    def forward(self, batch: PackedBatch) -> torch.Tensor:
        return _Lookup.apply(self.weight, batch)


def _rotate(x: torch.Tensor, rotation: Rotation) -> torch.Tensor:
    cos, sin = rotation
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def before_attention(block: "Block", x: torch.Tensor, rotation: Rotation) -> tuple[torch.Tensor, ...]:
    """From hidden states [tokens, width] to queries, keys and values, each [tokens, heads, head_dim]."""
    layers, x = block.self_attn, block.input_layernorm(x)
    q, k, v = (layers[name](x).unflatten(1, (-1, block.head_dim)) for name in ("q_proj", "k_proj", "v_proj"))
    if "q_norm" in layers:
        q, k = layers["q_norm"](q), layers["k_norm"](k)
    return _rotate(q, rotation), _rotate(k, rotation), v


def after_attention(block: "Block", x: torch.Tensor, attended: torch.Tensor) -> torch.Tensor:
    """The rest of the block: the output projection and the MLP."""
    x = x + block.self_attn["o_proj"](attended.flatten(1))
    mlp, normal = block.mlp, block.post_attention_layernorm(x)
    return x + mlp["down_proj"](F.silu(mlp["gate_proj"](normal)) * mlp["up_proj"](normal))


class Block(nn.Module):
    """Attention between two halves that treat each token alone, and so can be compiled or tiled for any batch."""

    def __init__(self, shape: Architecture, window: int | None) -> None:
        super().__init__()
        self.head_dim, self.window = shape.head_dim, window
        self.input_layernorm = RMSNorm(shape.width, shape.norm_eps)
        self.self_attn = nn.ModuleDict()
        for name, heads in (("q_proj", shape.heads), ("k_proj", shape.kv_heads), ("v_proj", shape.kv_heads)):
            self.self_attn[name] = Linear(shape.width, heads * shape.head_dim, shape.qkv_bias)
        self.self_attn["o_proj"] = Linear(shape.heads * shape.head_dim, shape.width, shape.output_bias)
        for name in ("q_norm", "k_norm") if shape.qk_norm else ():
            self.self_attn[name] = RMSNorm(shape.head_dim, shape.norm_eps)
        self.post_attention_layernorm = RMSNorm(shape.width, shape.norm_eps)
        self.mlp = nn.ModuleDict()
        self.mlp["gate_proj"] = Linear(shape.width, shape.mlp_width, shape.mlp_bias)
        self.mlp["up_proj"] = Linear(shape.width, shape.mlp_width, shape.mlp_bias)
        self.mlp["down_proj"] = Linear(shape.mlp_width, shape.width, shape.mlp_bias)

    def forward(
        self,
        x: torch.Tensor,
        batch: PackedBatch,
        rotation: Rotation,
        before: Callable[..., Any] = before_attention,
        after: Callable[..., Any] = after_attention,
    ) -> torch.Tensor:
        q, k, v = before(self, x, rotation)
        return after(self, x, attend(q, k, v, batch, self.window))


class Body(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.embed_tokens = Embedding(shape.vocabulary, shape.width)
        self.layers = nn.ModuleList(Block(shape, window) for window in shape.windows)
        self.norm = RMSNorm(shape.width, shape.norm_eps)


class Decoder(nn.Module):
    """Built on the meta device: its tensors are shapes until they are loaded."""

    def __init__(self, shape: Architecture, dtype: torch.dtype) -> None:
        super().__init__()
        self.shape, self.dtype = shape, dtype
        with torch.device("meta"):
            self.model = Body(shape)
            self.lm_head = Linear(shape.width, shape.vocabulary)
        self.to(dtype)
        if shape.tied:
            self.lm_head.weight = self.model.embed_tokens.weight
        self._frequencies: torch.Tensor | None = None

    @property
    def blocks(self) -> list[Block]:
        return list(self.model.layers)  # type: ignore[arg-type]

    def rotation(self, positions: torch.Tensor) -> Rotation:
        if self._frequencies is None or self._frequencies.device != positions.device:
            self._frequencies = send(torch.tensor(self.shape.rope_frequencies), positions.device)
        angles = positions[:, None, None].float() * self._frequencies
        scale = self.shape.rope_scale
        return (angles.cos() * scale).to(self.dtype), (angles.sin() * scale).to(self.dtype)

    def forward(self, batch: PackedBatch) -> torch.Tensor:
        """Logits [tokens, vocabulary], by the plain route. Training goes through the engine instead."""
        x, rotation = self.model.embed_tokens(batch).to(self.dtype), self.rotation(batch.positions)
        for block in self.blocks:
            x = block(x, batch, rotation)
        return self.lm_head(self.model.norm(x))
