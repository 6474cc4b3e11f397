"""Where a model's first values come from. Tensors are read one at a time, so loading never holds two copies."""

import functools
import json
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open

from memtune.errors import UserError, first_line, listing
from memtune.models import nf4
from memtune.models.staged import Part, Staged
from memtune.runtime.description import read_json
from memtune.runtime.device import derive_seed

Shapes = Mapping[str, Sequence[int]]
_READ_ELEMENTS = 1 << 22
_NF4_STATE = ".quant_state.bitsandbytes__nf4"


class TensorSource(Protocol):
    def read(self, name: str, rows: range, dtype: torch.dtype) -> torch.Tensor:
        """Some rows of a tensor, in memory of their own."""


class SafetensorsFiles:
    """Named tensors in safetensors files."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (not a dict)
                        self.paths[name], self.shapes[name] = path, tuple(file.get_slice(name).get_shape())
            except (SafetensorError, OSError) as error:
                raise UserError(f"Cannot read {path} ({first_line(error)}). Restore or download it again.") from error

    def whole(self, name: str) -> torch.Tensor:
        with safe_open(self.paths[name], "pt") as file:
            return file.get_tensor(name).clone()

    def read(self, name: str, rows: range, dtype: torch.dtype) -> torch.Tensor:
        out = torch.empty(len(rows), *self.shapes[name][1:], dtype=dtype)
        step = max(1, _READ_ELEMENTS // max(1, out[:1].numel()))
        for start in range(0, len(rows), step):
            # Pages of a mapped file count as this process's memory until it is closed, so close it often.
            with safe_open(self.paths[name], "pt") as file:
                part = rows[start : start + step]
                out[start : start + step] = file.get_slice(name)[part.start : part.stop]
        return out


class ModelFiles:
    """A Hugging Face folder, checked against the shapes that its config.json gives."""

    def __init__(self, folder: Path, model: Staged) -> None:
        index = folder / "model.safetensors.index.json"
        names = sorted(set(read_json(index)["weight_map"].values())) if index.is_file() else ["model.safetensors"]
        if not index.is_file() and not (folder / names[0]).is_file():
            raise UserError(f"{folder} has no model.safetensors. Convert other formats with `save_pretrained`.")
        self.files = SafetensorsFiles([folder / name for name in names])
        expected = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
        self.in_nf4 = {key.removesuffix(_NF4_STATE) for key in self.files.shapes if key.endswith(_NF4_STATE)}
        shapes = {
            key: shape
            for key, shape in self.files.shapes.items()
            if key.partition(".weight.")[0] + ".weight" not in self.in_nf4
        } | {key: tuple(self._nf4_state(key)["shape"]) for key in self.in_nf4}
        self.parts = {name: part for part in model.file_parts(shapes) for name in part.names}
        # What the model does not load, as a tower that only another class has, goes into an export unchanged.
        unread = sorted(shapes.keys() - {key for part in self.parts.values() for key in part.keys})
        self.spare = [Part((key,), (), save=functools.partial(self._unchanged, key)) for key in unread]
        stored = {}
        for name, part in self.parts.items():
            like = {key: torch.empty(shapes[key], device="meta") for key in part.keys}
            stored[name] = tuple(part.load(like)[name].shape) if part.load else shapes[part.keys[0]]
        for alias, name in model.held_names().items():
            if alias != name and alias in stored:  # tied, and saved under the other name or both
                self._check_tie(name, alias, stored)
        problems = {
            "missing": [name for name in expected if name not in stored],
            "unexpected": [name for name in stored if name not in expected],
            "of another shape": [name for name in expected if name in stored and stored[name] != expected[name]],
        }
        if found := [f"{kind}: {listing(names)}" for kind, names in problems.items() if names]:
            raise UserError(f"The tensors in {folder} do not fit its config.json. Tensors {'; '.join(found)}.")

    def _check_tie(self, name: str, alias: str, stored: dict[str, tuple[int, ...]]) -> None:
        if name not in stored:
            self.parts[name], stored[name] = self.parts[alias], stored[alias]
        else:
            rows = range(min(64, stored[alias][0]))
            if not torch.equal(*(self.read(either, rows, torch.float32) for either in (name, alias))):
                raise UserError(
                    "config.json ties the embedding to the head, but the files hold two different tensors. "
                    "Add model.overrides.tie_word_embeddings=false."
                )
        del stored[alias], self.parts[alias]

    def _nf4_state(self, name: str) -> dict[str, Any]:
        return json.loads(self.files.whole(name + _NF4_STATE).numpy().tobytes())

    def _unchanged(self, key: str, _: Any) -> dict[str, torch.Tensor]:
        return {key: self._whole(key, torch.bfloat16)}

    def _whole(self, key: str, nf4_dtype: torch.dtype) -> torch.Tensor:
        if key not in self.in_nf4:
            return self.files.whole(key)
        height, width = self._nf4_state(key)["shape"]
        return nf4.dequantize(self._packed(key), (height, width), slice(0, height), nf4_dtype)

    def packed(self, name: str) -> torch.Tensor | None:
        """The weight in memtune's layout, if bitsandbytes saved it in NF4."""
        part = self.parts[name]
        return self._packed(part.keys[0]) if part.keys[0] in self.in_nf4 and not part.load else None

    def _packed(self, name: str) -> torch.Tensor:
        state, codes, scales = self._nf4_state(name), self.files.whole(name), self.files.whole(f"{name}.absmax")
        if state["blocksize"] != nf4.BLOCK:
            raise UserError(f"{name} is quantised in blocks of {state['blocksize']}. Use the 16-bit model instead.")
        elements = state["shape"][0] * state["shape"][1]
        if "nested_offset" not in state:
            return nf4.compress_scales(elements, codes, scales)
        return nf4.pack(elements, codes, scales, self.files.whole(f"{name}.nested_absmax"), state["nested_offset"])

    def read(self, name: str, rows: range, dtype: torch.dtype) -> torch.Tensor:
        part = self.parts[name]
        if part.load is None and part.keys[0] not in self.in_nf4:
            return self.files.read(part.keys[0], rows, dtype)
        stored = {key: self._whole(key, dtype) for key in part.keys}
        whole = part.load(stored)[name] if part.load else stored[part.keys[0]]
        return whole[rows.start : rows.stop].to(dtype, copy=len(rows) < len(whole)).contiguous()


class Overlay:
    """Some tensors from one source, and the rest from another."""

    def __init__(self, top: TensorSource, names: Collection[str], below: TensorSource) -> None:
        self.top, self.names, self.below = top, names, below

    def read(self, name: str, rows: range, dtype: torch.dtype) -> torch.Tensor:
        return (self.top if name in self.names else self.below).read(name, rows, dtype)


class GrownVocabulary:
    """A source with rows added to its embedding and head. A new row starts as the mean of the old ones."""

    def __init__(self, source: TensorSource, stored: Staged) -> None:
        self.source, self.stored_rows = source, stored.vocabulary
        self.names = (*stored.tables, f"{stored.head_path}.bias")

    def read(self, name: str, rows: range, dtype: torch.dtype) -> torch.Tensor:
        if name not in self.names or rows.stop <= self.stored_rows:
            return self.source.read(name, rows, dtype)
        stored = range(self.stored_rows)
        sums = [self.source.read(name, stored[at : at + 4096], torch.float32).sum(0) for at in stored[::4096]]
        old, mean = self.source.read(name, stored[rows.start :], dtype), torch.stack(sums).sum(0) / len(stored)
        return torch.cat([old, mean.to(dtype).expand(len(rows) - len(old), *mean.shape)])


class RandomTensors:
    """Weights for a model that is only a shape. A row's values depend on the seed and the name, not on the reader."""

    def __init__(self, shapes: Shapes, seed: int) -> None:
        self.shapes, self.seed = shapes, seed

    def read(self, name: str, rows: range, dtype: torch.dtype) -> torch.Tensor:
        if len(self.shapes[name]) == 1:
            return torch.full((len(rows),), 0.0 if name.endswith("bias") else 1.0, dtype=dtype)
        out = torch.empty(len(rows), *self.shapes[name][1:], dtype=dtype)
        step = 64 if math.prod(out.shape[1:]) <= 1 << 16 else 1
        for start in range(rows.start - rows.start % step, rows.stop, step):
            generator = torch.Generator().manual_seed(derive_seed(self.seed, name, start))
            # Uniform values with the usual deviation of 0.02: they are drawn several times faster than normal ones.
            values = torch.empty(step, *out.shape[1:]).uniform_(-0.0346, 0.0346, generator=generator)
            first, last = max(start, rows.start), min(start + step, rows.stop)
            out[first - rows.start : last - rows.start] = values[first - start : last - start]
        return out
