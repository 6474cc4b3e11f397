"""The native decoder, over a flat run of tokens: Llama, and the families that differ from it by a few options."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from memtune.data.batch import PackedBatch
from memtune.models.architecture import Architecture
from memtune.models.attention import Scores, attend, attend_to_suffix
from memtune.models.linear import Linear
from memtune.models.staged import Staged
from memtune.runtime.device import send

Rotation = tuple[torch.Tensor, torch.Tensor]  # cosine and sine, each [tokens, 1, head_dim / 2]


class RMSNorm(nn.Module):
    def __init__(self, width: int, shape: Architecture) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.eps, self.gain_from_one = shape.norm_eps, shape.gemma

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        wide = x.float()
        normal = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)
        if self.gain_from_one:
            return (normal * (1 + self.weight.float())).to(x.dtype)
        return self.weight.to(x.dtype) * normal.to(x.dtype)


class _Lookup(torch.autograd.Function):
    """An embedding lookup whose gradient is added to the table's own, in the rows that were used.

    Autograd would build a second table-sized gradient for each micro-batch: 1 GiB for Llama 3 8B.
    """

    @staticmethod
    def forward(ctx: Any, table: torch.Tensor, batch: PackedBatch, padding_id: int | None) -> torch.Tensor:
        ctx.table, ctx.batch, ctx.padding_id = table, batch, padding_id
        return F.embedding(batch.input_ids, table)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, ...]:  # type: ignore[override]
        table, batch = ctx.table, ctx.batch
        # Repeats of a token are summed in fp32 first, so each row is rounded once.
        sums = torch.ops.aten.embedding_dense_backward(
            gradient.float(), batch.distinct_index, len(batch.distinct_ids), -1, False
        )
        if ctx.padding_id is not None:
            sums *= (batch.distinct_ids != ctx.padding_id)[:, None]
        if table.grad is None:
            table.grad = torch.zeros_like(table)
        table.grad.index_add_(0, batch.distinct_ids, sums.to(table.dtype))
        return None, None, None


class Embedding(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape.vocabulary, shape.width))
        self.shape = shape

    def forward(self, batch: PackedBatch) -> torch.Tensor:
        x = _Lookup.apply(self.weight, batch, self.shape.padding_id)
        if self.shape.gemma:  # the factor is rounded to the weights' type, as it was in pre-training
            return x * torch.tensor(self.shape.width**0.5, dtype=x.dtype).item()
        return x


def _rotate(x: torch.Tensor, rotation: Rotation) -> torch.Tensor:
    cos, sin = rotation
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _project(layers: nn.ModuleDict, x: torch.Tensor, widths: dict[str, int], fused: str) -> Sequence[torch.Tensor]:
    return layers[fused](x).split(list(widths.values()), 1) if fused in layers else [layers[name](x) for name in widths]


def before_attention(block: "Block", x: torch.Tensor, rotation: Rotation) -> tuple[torch.Tensor, ...]:
    """From hidden states [tokens, width] to queries, keys and values, each [tokens, heads, head_dim]."""
    layers = block.self_attn
    projected = _project(layers, block.input_layernorm(x), block.attention_widths, "qkv_proj")
    q, k, v = (part.unflatten(1, (-1, block.head_dim)) for part in projected)
    if "q_norm" in layers:
        q, k = layers["q_norm"](q), layers["k_norm"](k)
    return _rotate(q, rotation), _rotate(k, rotation), v.contiguous()


def after_attention(
    block: "Block", x: torch.Tensor, attended: torch.Tensor, skip_last: torch.Tensor | None = None
) -> torch.Tensor:
    """The output projection and the MLP.

    No gradient needs the value of the last matmul, unless a norm follows it. So a recompute sets `skip_last`.
    """
    mlp, mixed = block.mlp, block.self_attn["o_proj"](attended.flatten(1))
    if block.gemma:
        x = x + block.post_attention_layernorm(mixed)
        gate, up = _project(mlp, block.pre_feedforward_layernorm(x), block.mlp_widths, "gate_up_proj")
        return x + block.post_feedforward_layernorm(mlp["down_proj"](F.gelu(gate, approximate="tanh") * up))
    x = x + mixed
    gate, up = _project(mlp, block.post_attention_layernorm(x), block.mlp_widths, "gate_up_proj")
    return x + mlp["down_proj"](F.silu(gate) * up, skip_last)


class Block(nn.Module):
    """Attention between two halves that treat each token alone, and so can be compiled or tiled for any batch."""

    def __init__(self, shape: Architecture, window: int | None) -> None:
        super().__init__()
        self.head_dim, self.gemma = shape.head_dim, shape.gemma
        self.scores = Scores(window, shape.attention_scale, shape.attention_cap)
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        self.attention_widths = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        self.mlp_widths = {"gate_proj": shape.mlp_width, "up_proj": shape.mlp_width}

        def projections(widths: dict[str, int], fused: str, bias: bool) -> nn.ModuleDict:
            widths = {fused: sum(widths.values())} if shape.fused else widths
            layers = OrderedDict((name, Linear(shape.width, width, bias)) for name, width in widths.items())
            return nn.ModuleDict(layers)

        self.input_layernorm = RMSNorm(shape.width, shape)
        self.self_attn = projections(self.attention_widths, "qkv_proj", shape.qkv_bias)
        self.self_attn["o_proj"] = Linear(queries, shape.width, shape.output_bias)
        for name in ("q_norm", "k_norm") if shape.qk_norm else ():
            self.self_attn[name] = RMSNorm(shape.head_dim, shape)
        self.post_attention_layernorm = RMSNorm(shape.width, shape)
        self.mlp = projections(self.mlp_widths, "gate_up_proj", shape.mlp_bias)
        self.mlp["down_proj"] = Linear(shape.mlp_width, shape.width, shape.mlp_bias)
        if shape.gemma:
            self.pre_feedforward_layernorm = RMSNorm(shape.width, shape)
            self.post_feedforward_layernorm = RMSNorm(shape.width, shape)

    def forward(
        self,
        x: torch.Tensor,
        batch: PackedBatch,
        rotation: Rotation,
        before: Callable[..., Any] = before_attention,
        attention: Callable[..., Any] = attend,
        after: Callable[..., Any] = after_attention,
    ) -> torch.Tensor:
        q, k, v = before(self, x, rotation)
        return after(self, x, attention(q, k, v, batch, self.scores))


class Body(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.embed_tokens = Embedding(shape)
        self.layers = nn.ModuleList(Block(shape, window) for window in shape.windows)
        self.norm = RMSNorm(shape.width, shape)


class _Context(NamedTuple):
    batch: PackedBatch
    rotations: list[Rotation]  # one for each block; like blocks share their tensors


class Decoder(Staged):
    embedding_path, head_path = "model.embed_tokens", "lm_head"
    start_paths, end_paths = (embedding_path,), ("model.norm", head_path)

    def __init__(self, shape: Architecture, dtype: torch.dtype) -> None:
        super().__init__()
        self.shape, self.dtype, self.width, self.logit_cap = shape, dtype, shape.width, shape.logit_cap
        self.block_paths = [f"model.layers.{index}" for index in range(len(shape.windows))]
        with torch.device("meta"):
            self.model = Body(shape)
            self.lm_head = Linear(shape.width, shape.vocabulary)
        self.to(dtype)
        if shape.tied:
            self.lm_head.weight = self.model.embed_tokens.weight

    def _rotations(self, positions: torch.Tensor) -> list[Rotation]:
        found = {}
        for rope in set(self.shape.ropes):
            angles = positions[:, None, None].float() * send(torch.tensor(rope.frequencies), positions.device)
            found[rope] = (angles.cos() * rope.scale).to(self.dtype), (angles.sin() * rope.scale).to(self.dtype)
        return [found[rope] for rope in self.shape.ropes]

    def embed(self, batch: PackedBatch) -> tuple[torch.Tensor, _Context]:
        return self.model.embed_tokens(batch).to(self.dtype), _Context(batch, self._rotations(batch.positions))

    def run_block(self, index: int, x: torch.Tensor, context: _Context, *halves: Any) -> tuple[torch.Tensor, ...]:
        return (self.model.layers[index](x, context.batch, context.rotations[index], *halves),)

    def finish(self, x: torch.Tensor, context: Any, router_logits: Sequence[torch.Tensor]) -> tuple[torch.Tensor, None]:
        return self.model.norm(x), None

    @torch.no_grad()
    def generate(self, prompt: PackedBatch, stop_ids: Collection[int], most: int, temperature: float) -> Iterator[int]:
        shape, device, head = self.shape, prompt.input_ids.device, self.logits_head()
        size = len(shape.windows), 2, 1, shape.kv_heads, prompt.tokens + most, shape.head_dim
        cache, fresh, seen = torch.empty(size, dtype=self.dtype, device=device), prompt, 0
        blocks: Any = self.model.layers
        for _ in range(most):
            end, x = seen + fresh.tokens, self.model.embed_tokens(fresh).to(self.dtype)
            for block, rotation, (keys, values) in zip(
                blocks, self._rotations(fresh.positions + seen), cache, strict=True
            ):
                q, k, v = (part.transpose(0, 1)[None] for part in before_attention(block, x, rotation))
                keys[:, :, seen:end], values[:, :, seen:end] = k, v
                attended = attend_to_suffix(q, keys[:, :, :end], values[:, :, :end], block.scores)
                x = after_attention(block, x, attended[0].transpose(0, 1))
            logits = head(self.model.norm(x[-1:]))[0].float()
            token = int(torch.multinomial((logits / temperature).softmax(-1), 1) if temperature else logits.argmax())
            if token in stop_ids:
                return
            yield token
            fresh, seen = PackedBatch.from_examples([([token], [token])]).to(device), end
