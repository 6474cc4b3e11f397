"""A block's attention: its projections, their norms, and its gate."""

import torch
from torch import nn

from memtune.data.batching.batch import PackedBatch
from memtune.models.kernels.attention import attend
from memtune.models.kernels.image_attention import with_whole_images
from memtune.models.native.architecture import Architecture, AttentionShape
from memtune.models.native.mixer import Projected
from memtune.models.native.norm import RMSNorm, normalise
from memtune.models.native.projections import Projections
from memtune.models.native.rope import Rotation, rotate
from memtune.models.stages import BlockRunner
from memtune.quant.linear import Linear


class Attention(Projections):
    def __init__(self, architecture: Architecture, shape: AttentionShape) -> None:
        family, has_keys = architecture.family, shape.borrows_from is None
        q_size, kv_size = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        sizes = {"q_proj": 2 * q_size if family.gated_attention else q_size}
        if has_keys:
            sizes["k_proj"] = kv_size
        if has_keys and not shape.values_from_keys:
            sizes["v_proj"] = kv_size
        super().__init__(architecture, sizes, "qkv_proj", shape.qkv_bias)
        self.family, self.eps = family, architecture.norm_eps
        self.head_dim, self.options, self.sees_whole_images = shape.head_dim, shape.options, shape.sees_whole_images
        self.o_proj = Linear(q_size, architecture.hidden_size, shape.output_bias)
        if family.qk_norm:
            self.q_norm = RMSNorm(shape.head_dim, architecture)
        if family.qk_norm and has_keys:
            self.k_norm = RMSNorm(shape.head_dim, architecture)
        self.sinks = nn.Parameter(torch.empty(shape.heads)) if family.sinks else None

    def _queries(self, q: torch.Tensor, rotation: Rotation | None) -> torch.Tensor:
        if self.family.qk_norm:
            q = self.q_norm(q)
        if rotation is None:
            return q.contiguous()
        q = rotate(q, rotation)
        return q if rotation.query_scale is None else q * rotation.query_scale

    def _keys(self, k: torch.Tensor, rotation: Rotation | None) -> torch.Tensor:
        if self.family.qk_norm:
            k = self.k_norm(k)
        return k.contiguous() if rotation is None else rotate(k, rotation)

    def before(self, x: torch.Tensor, position_input: Rotation | None) -> Projected:
        """Queries, and then keys and values unless it borrows them, each [tokens, heads, head_dim]."""
        q, *others = (part.unflatten(1, (-1, self.head_dim)) for part in self.project(x))
        gate = None
        if self.family.gated_attention:  # each head's query is followed by its gate
            q, gate = q[:, 0::2], q[:, 1::2].contiguous()
        if not others:
            return Projected((self._queries(q, position_input),), gate)
        k, v = others[0], others[-1]
        if self.family.value_norm:
            v = normalise(v, self.eps).to(v.dtype)
        return Projected((self._queries(q, position_input), self._keys(k, position_input), v.contiguous()), gate)

    def mix(self, inputs: tuple[torch.Tensor, ...], batch: PackedBatch, runner: BlockRunner) -> torch.Tensor:
        q, k, v = inputs
        out = attend(q, k, v, batch, self.options, runner.compile, self.sinks, runner.kept_attention)
        if self.sees_whole_images and batch.image_spans:
            return with_whole_images(out, q, k, v, batch.image_spans, self.options)
        return out

    def after(self, mixed: torch.Tensor, gate: torch.Tensor | None) -> torch.Tensor:
        if gate is not None:
            mixed = mixed * gate.sigmoid()
        return self.o_proj(mixed.flatten(1))
