"""A model's tensors in a Hugging Face folder. They are read one at a time, so loading never holds two copies."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from memtune.errors import UserError, listing
from memtune.hub.identity import weight_files
from memtune.hub.tensor_files import SafetensorsFiles
from memtune.loading.quantized import quantized_weights
from memtune.models.stages import SCORE_HEAD, FileMapping, StagedModel
from memtune.quant.formats import WeightFormat


def score_mapping(model: StagedModel) -> FileMapping:
    return FileMapping((f"{SCORE_HEAD}.weight",), (model.head_weight,))


class ModelFiles:
    """A Hugging Face folder, checked against the shapes that its config.json gives."""

    def __init__(
        self, folder: Path, model: StagedModel, quantization: dict[str, Any], requantize: bool = False
    ) -> None:
        paths = weight_files(folder)
        if paths == [folder / "model.safetensors"] and not paths[0].is_file():
            raise UserError(f"{folder} has no model.safetensors. Convert other formats with `save_pretrained`.")
        self.files = SafetensorsFiles(paths)
        expected = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
        self.quantized = {weight.key: weight for weight in quantized_weights(self.files, quantization, requantize)}
        parts = {part for weight in self.quantized.values() for part in weight.parts}
        shapes = {key: shape for key, shape in self.files.shapes.items() if key not in parts}
        shapes |= {key: weight.shape for key, weight in self.quantized.items()}
        head_mappings = [score_mapping(model)] if model.has_score_head and f"{SCORE_HEAD}.weight" in shapes else []
        others = {key: shape for key, shape in shapes.items() if not (head_mappings and key in head_mappings[0].keys)}
        self.mappings = {
            name: mapping for mapping in (*model.file_mappings(others), *head_mappings) for name in mapping.names
        }
        # What the model does not load, as a tower that only another class has, goes into an export unchanged.
        unread = sorted(shapes.keys() - {key for mapping in self.mappings.values() for key in mapping.keys})
        self.unloaded = [FileMapping((key,), (), save=functools.partial(self._unchanged, key)) for key in unread]
        stored = {}
        for name, mapping in self.mappings.items():
            like = {key: torch.empty(shapes[key], device="meta") for key in mapping.keys}
            stored[name] = tuple(mapping.load(like)[name].shape) if mapping.load else shapes[mapping.keys[0]]
        for alias, name in model.canonical_names().items():
            if alias != name and alias in stored:  # tied, and saved under the other name or both
                self._check_tie(name, alias, stored)
        problems = {
            "missing": [name for name in expected if name not in stored],
            "unexpected": [name for name in stored if name not in expected],
            "of another shape": [name for name in expected if name in stored and stored[name] != expected[name]],
        }
        if lists := [f"{kind}: {listing(names)}" for kind, names in problems.items() if names]:
            raise UserError(f"The tensors in {folder} do not fit its config.json. Tensors {'; '.join(lists)}.")

    def _check_tie(self, name: str, alias: str, stored: dict[str, tuple[int, ...]]) -> None:
        if name not in stored:
            self.mappings[name], stored[name] = self.mappings[alias], stored[alias]
        else:
            rows = range(min(64, stored[alias][0]))
            if not torch.equal(*(self.read(either, rows, torch.float32) for either in (name, alias))):
                raise UserError(
                    "config.json ties the embedding to the head, but the files hold two different tensors. "
                    "Add model.overrides.tie_word_embeddings=false."
                )
        del stored[alias], self.mappings[alias]

    def _unchanged(self, key: str, _: Any) -> dict[str, torch.Tensor]:
        return {key: self._whole(key, torch.bfloat16)}

    def _whole(self, key: str, decoded_dtype: torch.dtype) -> torch.Tensor:
        return self.quantized[key].decode(decoded_dtype) if key in self.quantized else self.files.whole(key)

    def stored_format(self, name: str) -> WeightFormat | None:
        """Returns the quantised format in which the files hold a weight, or None if it is none of memtune's."""
        weight = self.quantized.get(self.mappings[name].keys[0])
        return weight.weight_format if weight else None

    def is_finer_than_bf16(self, name: str) -> bool:
        keys = self.mappings[name].keys if name in self.mappings else ()
        return any(self.files.type_names.get(key) in ("F16", "F32", "F64") for key in keys)

    def packed(self, name: str, weight_format: WeightFormat) -> torch.Tensor | None:
        """Returns the packed weight if the files store it in `weight_format`, and otherwise None."""
        mapping = self.mappings[name]
        weight = None if mapping.load else self.quantized.get(mapping.keys[0])
        return weight.packed() if weight and weight.weight_format is weight_format else None

    def mapped_rows(self, name: str, shape: Sequence[int]) -> list[torch.Tensor]:
        """A table in its files, in one part or in several. There are none if the files hold it in any other way."""
        keys = self.mappings[name].keys
        if any(key in self.quantized or self.files.shapes[key][1:] != tuple(shape[1:]) for key in keys):
            return []
        return list(map(self.files.mapped, keys)) if sum(self.files.shapes[key][0] for key in keys) == shape[0] else []

    def read(self, name: str, rows: range, dtype: torch.dtype) -> torch.Tensor:
        mapping = self.mappings[name]
        if mapping.load is None and mapping.keys[0] not in self.quantized:
            return self.files.read(mapping.keys[0], rows, dtype)
        stored = {key: self._whole(key, dtype) for key in mapping.keys}
        whole = mapping.load(stored)[name] if mapping.load else stored[mapping.keys[0]]
        return whole[rows.start : rows.stop].to(dtype, copy=len(rows) < len(whole)).contiguous()
