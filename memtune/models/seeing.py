"""The native decoder with a vision tower. The tower is `transformers`' own, and its features take the place of image tokens."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from memtune.data.batching.batch import ImageSpan, PackedBatch
from memtune.models.bridge import files
from memtune.models.bridge.stubs import stubbed
from memtune.models.bridge.towers import checkpointed_layers, image_bytes
from memtune.models.native.architecture import Architecture
from memtune.models.native.decoder import Context, Decoder, TextTower
from memtune.models.native.rope import Rotation
from memtune.models.stages import Decoding, FileMapping, Footprint, Workload
from memtune.runtime.device import send
from memtune.runtime.tensors import Tensors, host_copy, with_host_copy


class _Seen(NamedTuple):
    """What the tower made of one example's images."""

    start: int  # the example's first row in the batch
    rows: torch.Tensor  # of its image tokens, on the host
    features: list[torch.Tensor]  # for those rows: the embeddings, and then what Qwen3-VL adds after its first blocks


def _as_rows(features: torch.Tensor | Iterable[torch.Tensor]) -> torch.Tensor:
    parts = [features] if isinstance(features, torch.Tensor) else features
    return torch.cat([part.flatten(0, -2) for part in parts])


def _spans(seen: _Seen) -> list[ImageSpan]:
    """Each image's tokens are a run of rows, and other tokens stand between two images."""
    runs = seen.rows.tensor_split((seen.rows.diff() > 1).nonzero()[:, 0] + 1)
    return [ImageSpan(seen.start, int(run[0]), int(run[-1]) + 1) for run in runs]


class SeeingDecoder(Decoder):
    """`original` is the whole model as `transformers` builds it. Its language model stays without weights, and never runs."""

    original: Any
    has_dropout = may_skip_parameters = True

    def __init__(self, architecture: Architecture, dtype: torch.dtype, longest: int, path: str, original: Any) -> None:
        super().__init__(architecture, dtype, longest, TextTower(path, path))
        self.__dict__.update(original=original.eval())
        self.image_token, self.has_3d_positions = (
            original.config.image_token_id,
            hasattr(original.model, "get_rope_index"),
        )
        self.tower_paths = []
        for name, module in original.model.named_children():
            if f"model.{name}" != path and "audio" not in name:
                self.model.add_module(name, module)
                self.tower_paths.append(f"model.{name}")
        self.start_paths = [*self.tower_paths, *self.start_paths]
        self.constants = [(m, name, t) for m in original.modules() for name, t in m.named_buffers(recurse=False)]

    def place_constants(self, device: torch.device) -> None:
        for module, name, tensor in self.constants:
            setattr(module, name, tensor.to(device))

    def _see(self, inputs: Tensors, ids: torch.Tensor, start: int) -> _Seen:
        of_pixels = {name: tensor for name, tensor in inputs.items() if not name.endswith("token_type_ids")}
        with stubbed(self, checkpointed_layers(self, self.tower_paths)):
            output = self.original.model.get_image_features(**of_pixels, return_dict=True)
        parts = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        features = [_as_rows(part).to(self.dtype) for part in parts]
        # In generation, the model may have written more such tokens itself.
        return _Seen(start, start + (ids == self.image_token).nonzero()[: len(features[0]), 0], features)

    def _positions_in_3d(self, ids: torch.Tensor, inputs: Tensors) -> torch.Tensor:
        """Qwen's positions for one example, [3, tokens], on the host. An image's tokens have a row and a column."""
        kinds = host_copy(inputs["mm_token_type_ids"])
        positions, _ = self.original.model.get_rope_index(
            ids[None],
            mm_token_type_ids=F.pad(kinds, (0, len(ids) - kinds.shape[1])),
            image_grid_thw=host_copy(inputs["image_grid_thw"]),
        )
        return positions[:, 0]

    def position_shift(self, ids: torch.Tensor, images: Callable[[], Tensors]) -> int:
        return int(self._positions_in_3d(ids, images()).max()) + 1 - len(ids) if self.has_3d_positions else 0

    def _rotation_in_3d(self, batch: PackedBatch, examples: Sequence[torch.Tensor], x: torch.Tensor) -> Rotation:
        positions = [
            send(self._positions_in_3d(ids, inputs), x.device) if inputs else own.expand(3, -1)
            for ids, inputs, own in zip(examples, batch.images, batch.positions.split(batch.lengths), strict=True)
        ]
        both_halves = self.original.get_decoder().rotary_emb(x, torch.cat(positions, 1)[:, None])
        cos, sin = (part[0, :, None].chunk(2, -1)[0].contiguous() for part in both_halves)
        return Rotation(cos, sin, None)

    def _padded_out(self, batch: PackedBatch) -> PackedBatch:
        """Gemma looks up the padding token in the place of an image's."""

        def padded(ids: torch.Tensor) -> torch.Tensor:
            return ids.masked_fill(ids == self.image_token, self.architecture.padding_id or 0)

        ids = with_host_copy(padded(batch.input_ids), padded(host_copy(batch.input_ids)))
        return batch.with_fields(input_ids=ids, distinct_ids=padded(batch.distinct_ids))

    def embed(self, batch: PackedBatch) -> tuple[torch.Tensor, Context]:
        if not any(batch.images):
            return super().embed(batch)
        examples, starts = host_copy(batch.input_ids).split(batch.lengths), itertools.accumulate([0, *batch.lengths])
        seen = [self._see(*one) for one in zip(batch.images, examples, starts, strict=False) if one[0]]
        rows = send(torch.cat([one.rows for one in seen]), batch.input_ids.device)
        embeddings, *added = map(torch.cat, zip(*(one.features for one in seen), strict=True))
        if self.architecture.family.gemma:
            batch = self._padded_out(batch).with_fields(image_spans=tuple(span for one in seen for span in _spans(one)))
        x = self.body.embed_tokens(batch).to(self.dtype).index_copy(0, rows, embeddings)
        positions = self._position_inputs(
            batch, self._rotation_in_3d(batch, examples, x) if self.has_3d_positions else None
        )
        return x, Context(batch, positions, self.body.per_layer_inputs(x, batch), rows, added)

    def footprint(self) -> Callable[[Workload], Footprint]:
        of_text = super().footprint()
        is_trained = any(
            one.requires_grad for path in self.tower_paths for one in self.get_submodule(path).parameters()
        )

        def footprint(work: Workload) -> Footprint:
            text, image = of_text(work), image_bytes(self.original.config, self.dtype.itemsize, work)
            return text._replace(
                context=text.context + work.images * image.states,
                embedding_backward=text.embedding_backward + image.in_tower(work.images, is_trained),
            )

        return footprint

    def decoding(self) -> Decoding:
        return super().decoding()._replace(image_token=self.image_token)

    def file_mappings(self, stored: Mapping[str, Sequence[int]]) -> list[FileMapping]:
        prefixes = tuple(f"{path}." for path in self.tower_paths)
        of_tower = [one for one in files.file_mappings(self.original, stored) if one.names[0].startswith(prefixes)]
        return super().file_mappings(stored) + of_tower
