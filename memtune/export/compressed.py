"""Folders in the `compressed-tensors` format, which vLLM, SGLang and `transformers` load. That package is an extra."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from memtune.errors import UserError
from memtune.export.weights import MergedTensors
from memtune.hub.description import text_settings
from memtune.loading.quantized import need_compressed_tensors
from memtune.loading.rounding import rounded_paths
from memtune.models.kernels.experts import MATRICES
from memtune.models.stages import FileMapping, StagedModel
from memtune.quant.grids import GRIDS, Codes
from memtune.runtime.tensors import Tensors

# Each format's scheme and layout, by the package's names.
FORMATS = {"int4": ("W4A16", "pack-quantized"), "fp8": ("FP8_DYNAMIC", "float-quantized")}
_EXPERT_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_BEFORE_THE_BLOCK = re.compile(r"^.*?\.(?=\d+\.)")


class Compression:
    """Turns the tensors of `plain`, the model as it is exported, into those of a quantised folder."""

    def __init__(self, plain: StagedModel, settings: dict[str, Any], name: str) -> None:
        need_compressed_tensors()
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import preset_name_to_scheme

        self.plain, self.grid, (preset, self.layout) = plain, GRIDS[name], FORMATS[name]
        self.scheme = preset_name_to_scheme(preset, ["Linear"])
        self.scheme.format, self.compressor = self.layout, BaseCompressor.get_value_from_registry(self.layout)
        paths = rounded_paths(plain, self.grid, text_settings(settings).get("model_type", ""))
        self.names = {f"{path}.{attribute}" for path in paths for attribute in ("weight", *MATRICES)}

    def _compressed(self, key: str, codes: Codes) -> Tensors:
        """The package finds these same codes again, since the values that it is given lie on its grid."""
        state = {"weight": codes.values(), "weight_scale": codes.scales.squeeze(-1)}
        if not state["weight"].is_meta and not state["weight"].isfinite().all():
            raise UserError(f"{key} has values that are not finite. Export an earlier checkpoint.")
        state = self.compressor.compress(state, self.scheme)
        state["weight_scale"] = state["weight_scale"].to(self.plain.dtype)
        return {key.removesuffix("weight") + part: tensor for part, tensor in state.items()}

    def _matrices(self, part: FileMapping, codes: dict[str, Codes]) -> Iterator[tuple[str, Codes]]:
        """Each matrix under its key in the files, with the experts apart. A scale goes where its row does."""
        name = part.names[0]
        attribute = name.rpartition(".")[2]
        if attribute in MATRICES and part.keys[0].endswith(attribute):
            prefix, parts = part.keys[0].removesuffix(attribute), _EXPERT_PARTS[attribute]
            keys = [f"{prefix}{expert}.{one}.weight" for expert in range(len(codes[name].codes)) for one in parts]
            pieces = (tensor.flatten(0, 1).chunk(len(keys)) for tensor in codes[name])
            yield from zip(keys, map(Codes, *pieces), strict=True)
            return
        saved_codes = part.as_saved({name: one.codes.flatten(-2) for name, one in codes.items()})
        saved_scales = part.as_saved({name: one.scales.squeeze(-1) for name, one in codes.items()})
        for key, scales in saved_scales.items():
            yield key, Codes(saved_codes[key].unflatten(-1, (scales.shape[-1], -1)), scales[..., None])

    def loadable(self, part: FileMapping) -> FileMapping:
        """In a packed folder, `transformers` takes separate experts to be packed too. So those that are not stay joined."""
        are_experts = len(part.keys) > 1 and len(part.names) == 1 and part.names[0].endswith(MATRICES)
        if are_experts and self.grid.group and not self.applies_to(part):
            return FileMapping(part.names, part.names)
        return part

    def applies_to(self, part: FileMapping) -> bool:
        return bool(part.names) and self.names.issuperset(part.names)

    def saved(self, part: FileMapping, tensors: MergedTensors | None) -> Tensors:
        """With no `tensors`, the result has only the shapes."""
        if tensors:
            codes = {name: tensors.codes(name, self.grid) for name in part.names}
        else:
            codes = {name: self._empty_codes(self.plain.get_parameter(name).shape) for name in part.names}
        saved: Tensors = {}
        for key, matrix in self._matrices(part, codes):
            saved |= self._compressed(key, matrix) if tensors else self._shapes(key, matrix)
        return saved

    def _empty_codes(self, shape: Sequence[int]) -> Codes:
        codes = torch.empty(shape, device="meta").unflatten(-1, (-1, self.grid.group or shape[-1]))
        return Codes(codes, codes[..., :1])

    @functools.cache  # noqa: B019 (a mixture has thousands of matrices of each shape)
    def _shapes_for(self, *shape: int) -> Tensors:
        return self._compressed("weight", self._empty_codes(shape))

    def _shapes(self, key: str, codes: Codes) -> Tensors:
        shapes = self._shapes_for(*codes.codes.flatten(-2).shape)
        return {key.removesuffix("weight") + part: tensor for part, tensor in shapes.items()}

    def settings(self, saved: Tensors) -> dict[str, Any]:
        """The `quantization_config` of a folder with these tensors. It names the layers that are left as they were.

        Loaders give a model's towers other prefixes than its files do, so the patterns leave those out.
        """
        from compressed_tensors import __version__
        from compressed_tensors.quantization import QuantizationConfig

        quantized = [key.removesuffix(".weight_scale") for key in saved if key.endswith(".weight_scale")]
        their_words = {word for path in quantized for word in path.split(".")}
        patterns = {"lm_head", self.plain.head_path.rpartition(".")[2]}
        for key, tensor in saved.items():
            if key.endswith(".weight") and tensor.dim() == 2 and f"{key}_scale" not in saved:
                path = key.removesuffix(".weight")
                own_words = (word for word in path.split(".") if word not in their_words and not word.isdigit())
                patterns.add(next(own_words, _BEFORE_THE_BLOCK.sub("", path, count=1)))
        ignored = [rf"re:(.*\.)?{re.escape(pattern)}(\..*)?$" for pattern in sorted(patterns)]
        matches_ignored = re.compile("|".join(pattern.removeprefix("re:") for pattern in ignored)).match
        if clashing := next(filter(matches_ignored, quantized), None):
            raise UserError(
                f"This format cannot tell {clashing} from a layer that is not quantised. Export in 16 bits."
            )
        config = QuantizationConfig(
            config_groups={"group_0": self.scheme}, format=self.layout, quantization_status="compressed", ignore=ignored
        )
        return config.model_dump(mode="json") | {"version": __version__}
