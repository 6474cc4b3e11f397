"""Weights that a model's files hold quantised: each is several tensors there, and is decoded when it is asked for."""

import json
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import torch

from memtune.config.schema import LoraConfig
from memtune.errors import UserError, first_line
from memtune.hub.tensor_files import SafetensorsFiles
from memtune.quant import mxfp4, nf4
from memtune.quant.formats import MXFP4, NF4, NF4_FP32_SCALES, WeightFormat

_NF4_STATE = ".quant_state.bitsandbytes__nf4"
_COMPRESSED = "compressed-tensors"


def need_compressed_tensors() -> None:
    if not find_spec("compressed_tensors"):
        raise UserError(f"This format needs the {_COMPRESSED} package. Run: pip install {_COMPRESSED}")


def _compressed_scheme(settings: dict[str, Any]) -> dict[str, Any] | None:
    """The one scheme of a `compressed-tensors` folder, if each weight is a code times a scale and no more."""
    schemes = list((settings.get("config_groups") or {}).values())
    weights = (schemes[0].get("weights") or {}) if len(schemes) == 1 else {}
    is_known = settings.get("format") in ("pack-quantized", "float-quantized", "int-quantized")
    is_reordered = weights.get("actorder") not in (None, False, "weight", "static")
    has_more = settings.get("sparsity_config") or settings.get("transform_config")
    return schemes[0] if is_known and weights.get("symmetric") and not (is_reordered or has_more) else None


def file_format(settings: dict[str, Any]) -> str:
    """Returns "NF4", "MXFP4", "FP8" or "compressed-tensors" for a model's `quantization_config`, and refuses any other."""
    method = settings.get("quant_method")
    if settings.get("load_in_4bit") and settings.get("bnb_4bit_quant_type") == "nf4":
        return "NF4"
    if method in ("mxfp4", "fp8"):
        return method.upper()
    if method == _COMPRESSED and _compressed_scheme(settings):
        return _COMPRESSED
    raise UserError(
        f"This model is quantised with {method or 'an unnamed method'}. Of quantised models, memtune loads bitsandbytes "
        "NF4, MXFP4, FP8, and compressed-tensors with one symmetric scheme. Use the 16-bit model."
    )


def expansion_notice(settings: dict[str, Any], lora: LoraConfig) -> str | None:
    """What to tell the user, if a model with this `quantization_config` will take more memory than its files do."""
    kind = file_format(settings)
    if kind == "NF4" and not lora.quantize_base:
        return "The model is stored in NF4 and is expanded to 16 bits. lora.quantize_base=true keeps it in 4."
    if kind == "MXFP4" and not lora.may_quantize_experts:
        return (
            "The experts are stored in MXFP4 and are expanded to 16 bits. lora.quantize_experts=true keeps them in 4."
        )
    if kind == "FP8" and not lora.quantize_base:
        return "The model is stored in FP8 and is expanded to 16 bits."
    if kind == _COMPRESSED and not lora.quantize_base:
        rounds_inputs = (_compressed_scheme(settings) or {}).get("input_activations")
        more = " A server also rounds each layer's input, and memtune does not." if rounds_inputs else ""
        return f"The model's quantised weights are expanded to 16 bits.{more}"
    return None


def stated_format(settings: dict[str, Any], path: str) -> WeightFormat | None:
    """Returns a layer's format according to an NF4 model's `quantization_config`, or None for a layer in 16 bits."""
    for pattern in settings.get("llm_int8_skip_modules") or ():
        if f".{pattern}." in f".{path}.":
            return None
    return NF4 if settings.get("bnb_4bit_use_double_quant") else NF4_FP32_SCALES


class QuantizedWeight:
    """`key` is what the weight would be called if it were not quantised, and `parts` are its tensors in the files."""

    weight_format: WeightFormat | None = None  # memtune's format with the same values, if it has one
    shape: tuple[int, ...]
    parts: list[str]

    def __init__(self, files: SafetensorsFiles, key: str) -> None:
        self.files, self.key = files, key

    def _need(self, *parts: str) -> None:
        for part in parts:
            if part not in self.files.shapes:
                raise UserError(f"The model's files hold {self.key} quantised, and lack {part}. Download them again.")

    def packed(self) -> torch.Tensor:
        """Returns the weight in the layout of `weight_format`."""
        raise NotImplementedError

    def decode(self, dtype: torch.dtype) -> torch.Tensor:
        raise NotImplementedError


class _Nf4(QuantizedWeight):
    """With `requantize`, scales that the files hold in fp32 are rounded to 8 bits, as memtune's own are."""

    weight_format: WeightFormat

    def __init__(self, files: SafetensorsFiles, key: str, requantize: bool) -> None:
        super().__init__(files, key)
        self._need(key, f"{key}.absmax")
        self.state = json.loads(files.whole(key + _NF4_STATE).numpy().tobytes())
        self.shape = tuple(self.state["shape"])
        self.weight_format = NF4 if requantize or "nested_offset" in self.state else NF4_FP32_SCALES
        endings = ("", ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map", _NF4_STATE)
        self.parts = [key + ending for ending in endings]

    def _check_settings(self) -> None:
        key, state = self.key, self.state
        for name, usual in (("blocksize", nf4.BLOCK), ("nested_blocksize", nf4.SCALE_BLOCK)):
            if state.get(name, usual) != usual:
                raise UserError(f"{key} is quantised in blocks of {state[name]}. Use the 16-bit model instead.")
        for part, usual_values in zip((f"{key}.quant_map", f"{key}.nested_quant_map"), nf4.tables(), strict=True):
            values = self.files.whole(part).float() if part in self.files.shapes else usual_values
            if values.shape != usual_values.shape or not torch.allclose(values, usual_values, atol=0, rtol=0.01):
                raise UserError(f"{part} is not NF4's usual table of values. Use the 16-bit model instead.")

    def packed(self) -> torch.Tensor:
        self._check_settings()
        key, state, whole = self.key, self.state, self.files.whole
        elements, codes, scales = self.shape[0] * self.shape[1], whole(key), whole(f"{key}.absmax")
        if "nested_offset" in state:
            return nf4.pack(elements, codes, scales, whole(f"{key}.nested_absmax"), state["nested_offset"])
        packer = nf4.compress_scales if self.weight_format is NF4 else nf4.pack_with_plain_scales
        return packer(elements, codes, scales)

    def decode(self, dtype: torch.dtype) -> torch.Tensor:
        return self.weight_format.decode(self.packed(), (self.shape[0], self.shape[1]), dtype)


class _Mxfp4(QuantizedWeight):
    """gpt-oss's experts. Unquantised, they are [experts, in_features, out_features]."""

    weight_format = MXFP4

    def __init__(self, files: SafetensorsFiles, key: str) -> None:
        super().__init__(files, key)
        self.parts = [f"{key}_blocks", f"{key}_scales"]
        self._need(*self.parts)
        count, out_features, blocks = files.shapes[self.parts[1]]
        self.shape = count, blocks * mxfp4.BLOCK, out_features

    def packed(self) -> torch.Tensor:
        return mxfp4.pack(*map(self.files.whole, self.parts))

    def decode(self, dtype: torch.dtype) -> torch.Tensor:
        out = torch.empty(self.shape, dtype=dtype)
        for matrix, packed in zip(out, self.packed().chunk(len(out)), strict=True):
            matrix.copy_(mxfp4.dequantize(packed, self.shape[1], dtype).T)
        return out


class _Fp8(QuantizedWeight):
    """An FP8 weight, with a scale for each block of rows and columns, or one for the whole matrix."""

    def __init__(self, files: SafetensorsFiles, key: str, block: list[int] | None) -> None:
        super().__init__(files, key)
        self._need(key)
        self.shape = files.shapes[key]
        self.block = block or self.shape[-2:]
        # The scale of a layer's input is for inference in 8 bits.
        self.parts = [
            key,
            f"{key}_scale_inv",
            f"{key.removesuffix('weight')}activation_scale",
            f"{key}_activation_scale",
        ]

    def decode(self, dtype: torch.dtype) -> torch.Tensor:
        (height, width), (block_height, block_width) = self.shape[-2:], self.block
        codes, scales = self.files.whole(self.key).view(-1, height, width), self.files.whole(self.parts[1]).float()
        grid = len(codes), -(-height // block_height), -(-width // block_width)
        if scales.numel() != torch.Size(grid).numel():
            raise UserError(
                f"The scales of {self.key} do not fit weight_block_size in config.json. Use the 16-bit model."
            )
        out = torch.empty(codes.shape, dtype=dtype)
        for matrix, matrix_codes, matrix_scales in zip(out, codes, scales.view(grid), strict=True):
            by_column = matrix_scales.repeat_interleave(block_width, dim=1)[:, :width]
            for start, row_scales in zip(range(0, height, block_height), by_column, strict=True):
                rows = slice(start, start + block_height)
                matrix[rows] = matrix_codes[rows].float() * row_scales
        return out.view(self.shape)


class _Compressed(QuantizedWeight):
    """A weight in the `compressed-tensors` format, which that package decodes."""

    def __init__(self, files: SafetensorsFiles, key: str, settings: dict[str, Any]) -> None:
        super().__init__(files, key)
        need_compressed_tensors()
        self.settings, is_packed = settings, settings["format"] == "pack-quantized"
        self.parts = [f"{key}_scale", *((f"{key}_packed", f"{key}_shape") if is_packed else (key,))]
        self._need(*self.parts)
        self.shape = tuple(files.whole(f"{key}_shape").tolist()) if is_packed else files.shapes[key]

    def decode(self, dtype: torch.dtype) -> torch.Tensor:
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationScheme

        state = {part.rpartition(".")[2]: self.files.whole(part) for part in self.parts}
        compressor = BaseCompressor.get_value_from_registry(self.settings["format"])
        try:
            scheme = QuantizationScheme.model_validate(_compressed_scheme(self.settings))
            return compressor.decompress(state, scheme)["weight"].to(dtype).view(self.shape)
        except (ValueError, RuntimeError) as error:
            raise UserError(
                f"{self.key} does not fit the quantization_config of its folder ({first_line(error)}). Restore or export it again."
            ) from error


def quantized_weights(files: SafetensorsFiles, settings: dict[str, Any], requantize: bool) -> Iterator[QuantizedWeight]:
    """Yields each quantised weight in the files. `settings` is the `quantization_config` of config.json."""
    method = settings.get("quant_method")
    scale_ending = "_scale" if method == _COMPRESSED else "_scale_inv"
    for key in files.shapes:
        if key.endswith(_NF4_STATE):
            yield _Nf4(files, key.removesuffix(_NF4_STATE), requantize)
        elif method == "mxfp4" and key.endswith("_blocks"):
            yield _Mxfp4(files, key.removesuffix("_blocks"))
        elif method == "fp8" and key.endswith("_scale_inv"):
            yield _Fp8(files, key.removesuffix("_scale_inv"), settings.get("weight_block_size", [128, 128]))
        elif method == _COMPRESSED and key.endswith(".weight_scale"):
            yield _Compressed(files, key.removesuffix("_scale"), settings)
        elif files.type_names[key].startswith("F8") and f"{key}{scale_ending}" not in files.shapes:
            raise UserError(f"The model's files hold {key} in 8 bits, and no scales for it. Use the 16-bit model.")
