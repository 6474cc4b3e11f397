"""The native decoder, over a flat run of tokens."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from memtune.data.batching.batch import PackedBatch
from memtune.data.batching.prefixes import PrefixTree
from memtune.errors import UserError
from memtune.models.native import files
from memtune.models.native.architecture import Architecture, AttentionShape, DeltaNetShape
from memtune.models.native.block import Block
from memtune.models.native.delta_net import state_bytes
from memtune.models.native.embedding import Embedding
from memtune.models.native.footprint import decoder_footprint
from memtune.models.native.norm import RMSNorm
from memtune.models.native.rope import Rotation, is_long, rotation_at
from memtune.models.native.routing import balance_loss
from memtune.models.stages import (
    AttentionSize,
    BlockRunner,
    Decoding,
    DeltaNetSize,
    FileMapping,
    Footprint,
    SideOutputs,
    StagedModel,
    Workload,
)
from memtune.quant.linear import Linear


class Body(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        hidden_size, padding_id, size = architecture.hidden_size, architecture.padding_id, architecture.per_layer_size
        scale = hidden_size**0.5 if architecture.family.gemma else None
        self.embed_tokens = Embedding(architecture.vocab_size, hidden_size, padding_id, scale)
        self.layers: Any = nn.ModuleList(Block(architecture, layer) for layer in architecture.layers)
        self.norm = RMSNorm(hidden_size, architecture)
        self.per_layer_size = size
        if size:
            width = len(self.layers) * size
            self.embed_tokens_per_layer = Embedding(architecture.per_layer_vocab_size, width, padding_id, size**0.5)
            self.per_layer_model_projection = Linear(hidden_size, width)
            self.per_layer_projection_norm = RMSNorm(size, architecture)

    def per_layer_inputs(self, x: torch.Tensor, batch: PackedBatch) -> Sequence[torch.Tensor | None]:
        """Gemma 4's extra embedding of the tokens for each block, [tokens, per_layer_size]. Other models give None for each."""
        if not self.per_layer_size:
            return [None] * len(self.layers)
        by_layer = (len(self.layers), self.per_layer_size)
        projected = (self.per_layer_model_projection(x) * x.shape[1] ** -0.5).unflatten(1, by_layer)
        looked_up = self.embed_tokens_per_layer(batch).unflatten(1, by_layer)
        pairs = zip(projected.unbind(1), looked_up.unbind(1), strict=True)
        return [(self.per_layer_projection_norm(one) + other) * 2**-0.5 for one, other in pairs]


class TextTower(NamedTuple):
    """Where the decoder is in a model that also sees or hears."""

    path: str  # in the names of its parameters
    served_path: str | None  # in the class that config.json names, unless that is a text model


class Context(NamedTuple):
    batch: PackedBatch
    position_inputs: list[Any]  # for each block's mixer: a rotation, positions or None. Like blocks share tensors.
    per_layer_inputs: Sequence[torch.Tensor | None]
    image_rows: torch.Tensor | None = None
    image_features: Sequence[torch.Tensor] = ()  # added to those rows after each of the first blocks


class Decoder(StagedModel):
    """memtune's own decoder for an `Architecture`. `longest` is the most tokens that an example will have."""

    route, head_path = "native", "lm_head"
    can_compile = can_tile_mlp = can_keep_attention = accumulates_embedding_gradient = True

    def __init__(
        self, architecture: Architecture, dtype: torch.dtype, longest: int, tower: TextTower | None = None
    ) -> None:
        super().__init__()
        self.architecture, self.dtype, self.longest, self.tower = architecture, dtype, longest, tower
        self.hidden_size, self.logit_cap = architecture.hidden_size, architecture.logit_cap
        self.has_router_loss = architecture.has_router_loss
        self.router_loss_weight = architecture.router_loss_weight
        self.body_path = path = tower.path if tower else "model"
        with torch.device("meta"):
            if path == "model":
                self.model: nn.Module = Body(architecture)
            else:
                self.model = nn.ModuleDict({path.removeprefix("model."): Body(architecture)})
            self.lm_head = Linear(architecture.hidden_size, architecture.vocab_size)
        self.to(dtype)
        if architecture.tied:
            self.lm_head.weight = self.body.embed_tokens.weight

        self.embedding_path, self.end_paths = f"{path}.embed_tokens", (f"{path}.norm", self.head_path)
        self.start_paths = [
            f"{path}.{name}" for name, _ in self.body.named_children() if name not in ("layers", "norm")
        ]
        self.block_paths = [f"{path}.layers.{index}" for index in range(len(architecture.layers))]
        self.attentions = [layer.mixer for layer in architecture.layers if isinstance(layer.mixer, AttentionShape)]
        self.ropes = {attention.rope for attention in self.attentions if attention.rope}
        self.has_delta_nets = len(self.attentions) < len(architecture.layers)
        self.borrows_keys = any(attention.lends for attention in self.attentions)
        has_experts = any(layer.experts for layer in architecture.layers)
        self.converts_files = tower is not None or has_experts or self.has_delta_nets or self.borrows_keys

    @property
    def body(self) -> Any:
        return self.get_submodule(self.body_path)

    def _position_inputs(self, batch: PackedBatch, rotation: Rotation | None = None) -> list[Any]:
        rotations = {rope: rotation or rotation_at(batch, rope, self.dtype) for rope in self.ropes}
        earlier_rows = functools.cache(batch.earlier_rows) if isinstance(batch, PrefixTree) else None
        inputs: list[Any] = []
        for layer in self.architecture.layers:
            if isinstance(layer.mixer, AttentionShape):
                inputs.append(rotations[layer.mixer.rope] if layer.mixer.rope else None)
            else:
                inputs.append(earlier_rows(layer.mixer.kernel_size - 1) if earlier_rows else batch.positions)
        return inputs

    def embed(self, batch: PackedBatch) -> tuple[torch.Tensor, Context]:
        if any(batch.images):
            raise UserError(
                "This batch has images, and the model was built without its vision tower. Set model.vision=true."
            )
        x = self.body.embed_tokens(batch).to(self.dtype)
        return x, Context(batch, self._position_inputs(batch), self.body.per_layer_inputs(x, batch))

    def run_block(
        self, index: int, x: torch.Tensor, context: Context, earlier: SideOutputs, runner: BlockRunner
    ) -> tuple[torch.Tensor, ...]:
        extra = context.per_layer_inputs[index]
        if extra is not None and not extra.requires_grad:
            extra = extra.detach().requires_grad_()  # so that one compiled graph serves in every pass
        x, *others = self.body.layers[index](x, context.batch, context.position_inputs[index], extra, earlier, runner)
        if context.image_rows is not None and index < len(context.image_features):
            x = x.index_add(0, context.image_rows, context.image_features[index])
        return x, *others

    def finish(self, x: torch.Tensor, context: Any, side_outputs: SideOutputs) -> tuple[torch.Tensor, Any]:
        if not self.has_router_loss:
            return self.body.norm(x), None
        per_token = next(layer.experts.per_token for layer in self.architecture.layers if layer.experts)
        router_logits = [logits for outputs in side_outputs for logits in outputs]
        return self.body.norm(x), self.router_loss_weight * balance_loss(router_logits, per_token)

    def why_no_sharing(self) -> str | None:
        if any(is_long(rope, self.longest) for rope in self.ropes):
            return "under LongRoPE a token's rotation depends on the length of its example"
        return super().why_no_sharing()

    def footprint(self) -> Callable[[Workload], Footprint]:
        def trained(block: Block) -> int:
            return sum(parameter.numel() for parameter in block.parameters() if parameter.requires_grad)

        pairs = sorted(zip(self.architecture.layers, self.body.layers, strict=True), key=lambda pair: trained(pair[1]))
        fullest = dict(pairs)  # of each kind of block, the one with the most that trains
        starts_train = any(trained(self.get_submodule(path)) for path in self.start_paths)  # type: ignore[arg-type]
        return functools.partial(decoder_footprint, fullest, self.architecture, self.dtype.itemsize, starts_train)

    def file_mappings(self, stored: Mapping[str, Sequence[int]]) -> list[FileMapping]:
        shapes: Any = dict(self.named_parameters())
        return files.file_mappings(shapes, self.body_path, stored, self.tower is not None, self.borrows_keys)

    def served_paths(self) -> dict[str, str]:
        return {self.body_path: self.tower.served_path} if self.tower and self.tower.served_path else {}

    def mixers(self) -> list[AttentionSize | DeltaNetSize]:
        def size(shape: AttentionShape | DeltaNetShape) -> AttentionSize | DeltaNetSize:
            if isinstance(shape, DeltaNetShape):
                return DeltaNetSize(shape.value_heads, shape.key_dim, shape.value_dim)
            window, _, cap = shape.options
            return AttentionSize(shape.heads, shape.head_dim, window, cap, self.architecture.family.sinks)

        return [size(layer.mixer) for layer in self.architecture.layers]

    def decoding(self) -> Decoding:
        nets = [layer.mixer for layer in self.architecture.layers if isinstance(layer.mixer, DeltaNetShape)]
        return Decoding(
            in_stages=True,
            key_elements=sum(2 * attention.kv_heads * attention.head_dim for attention in self.attentions),
            state_bytes=sum(state_bytes(net, self.dtype) for net in nets),
            shares_prefixes=not nets,
            expires_after=next((rope.original_length for rope in self.ropes if rope.long_frequencies), None),
        )
