"""From images to a model's inputs: a base class, and a small subclass for each family.

`transformers`' whole processors need torchvision, for video. Their image processors do not, so memtune uses those, and
writes out each image's tokens itself.
"""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from memtune.config.schema import ModelConfig
from memtune.data.chat import answers
from memtune.data.images.files import decode_all, need_pillow
from memtune.data.rows.row import BadRow
from memtune.errors import UserError, first_line, suggestion
from memtune.hub import download
from memtune.hub.description import can_see, read_json_object, read_processor_template, read_settings


def load_image_processor(model: ModelConfig) -> Any:
    need_pillow()
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    try:
        processor = AutoImageProcessor.from_pretrained(
            download.fetch_model(model), trust_remote_code=False, backend="pil", **model.image_processor
        )
    except (OSError, ValueError, TypeError, AttributeError, ImportError) as error:
        raise UserError(f"Cannot load the image processor of {model.source}: {first_line(error)}") from error
    known = processor.valid_kwargs.__annotations__
    if unknown := [key for key in model.image_processor if key not in known]:
        key = unknown[0]
        raise UserError(f"model.image_processor.{key} is not a setting of this processor.{suggestion(key, known)}")
    return processor


class ImageProcessor:
    """A chat template writes `token` for an image. That is then replaced by the image's own text, in which each
    `feature_token` stands for one vector from the vision tower. Nothing is loaded until the first image."""

    token = feature_token = ""
    type_ids_name: str | None = None  # the input that tells the model which tokens are features, if it has one
    fixed_settings: tuple[str, ...] = ()  # the processor's settings that the vision tower was built for

    def __init__(self, model: ModelConfig, settings: dict[str, Any]) -> None:
        self.model, self.settings = model, settings
        self.feature_id: Any = settings.get("image_token_id", settings.get("image_token_index"))

    @functools.cached_property
    def processor(self) -> Any:
        for key in sorted(self.model.image_processor.keys() & set(self.fixed_settings)):
            required = load_image_processor(dataclasses.replace(self.model, image_processor={})).to_dict()[key]
            if self.model.image_processor[key] != required:
                raise UserError(
                    f"The model's vision encoder needs model.image_processor.{key} to be {required}. Remove it."
                )
        return load_image_processor(self.model)

    def description(self) -> list[Any]:
        """All that decides an image's tokens, besides the image."""
        files = sorted(download.fetch_model(self.model).glob("*processor_config.json"))
        return [self.settings, self.model.image_processor, *map(read_json_object, files)]

    def chat_template(self) -> str | None:
        return read_processor_template(download.fetch_model(self.model))

    def _process(self, images: list[Any]) -> tuple[dict[str, Any], list[str]]:
        """The inputs for one example's images, as arrays, and the text of each image."""
        raise NotImplementedError

    def texts(self, paths: Sequence[Path]) -> list[str]:
        try:
            _, texts = self._process(decode_all(paths))
        except ValueError as error:
            raise BadRow(f"the model's image processor refuses its images: {first_line(error)}") from error
        return texts

    def expand(self, sequence: answers.Sequence, texts: Sequence[str]) -> answers.Sequence:
        """Put each image's text in its place. A sequence may end before the conversation's last images."""
        text, spans, start = sequence.text, sequence.spans, 0
        for image_text in texts:
            if (at := text.find(self.token, start)) < 0:
                break
            growth, start = len(image_text) - len(self.token), at + len(image_text)
            text = text[:at] + image_text + text[at + len(self.token) :]
            spans = [(first + growth, last + growth) if first > at else (first, last) for first, last in spans]
        return answers.Sequence(text, spans)

    def _feature_counts(self, texts: Sequence[str]) -> np.ndarray:
        """Returns the running total of feature tokens over the images."""
        return np.cumsum([text.count(self.feature_token) for text in texts])

    def whole_length(self, ids: np.ndarray, texts: Sequence[str]) -> int:
        """Returns the length to cut an example to, so that it holds no partial image."""
        features = np.flatnonzero(ids == self.feature_id)
        in_whole_images = max((count for count in self._feature_counts(texts) if count <= len(features)), default=0)
        return len(ids) if in_whole_images == len(features) else int(features[in_whole_images])

    def inputs(self, ids: Sequence[int], paths: Sequence[Path]) -> dict[str, torch.Tensor]:
        """Returns the vision tower's inputs for one example. Images that come after the example's end are left out."""
        is_feature = torch.tensor(ids) == self.feature_id
        if not (paths and is_feature.any()):
            return {}
        images = decode_all(paths)
        arrays, texts = self._process(images)
        counts = self._feature_counts(texts).tolist()
        if int(is_feature.sum()) not in counts:
            raise UserError(
                f"Cannot go on: {paths[0]}, or another image of its row, has changed its size. Put it back."
            )
        if (shown := counts.index(int(is_feature.sum())) + 1) < len(images):
            arrays, _ = self._process(images[:shown])
        inputs = {name: torch.as_tensor(np.asarray(array)) for name, array in arrays.items()}
        return inputs | ({self.type_ids_name: is_feature[None].long()} if self.type_ids_name else {})


class _Qwen(ImageProcessor):
    token = feature_token = "<|image_pad|>"
    type_ids_name = "mm_token_type_ids"
    fixed_settings = ("patch_size", "temporal_patch_size", "merge_size")

    def _process(self, images: list[Any]) -> tuple[dict[str, Any], list[str]]:
        arrays = dict(self.processor(images, return_tensors="np"))
        return arrays, [self.token * (grid.prod() // self.processor.merge_size**2) for grid in arrays["image_grid_thw"]]


class _Gemma3(ImageProcessor):
    token, feature_token, type_ids_name = "<start_of_image>", "<image_soft_token>", "token_type_ids"
    fixed_settings = ("size",)

    def _process(self, images: list[Any]) -> tuple[dict[str, Any], list[str]]:
        if self.processor.do_pan_and_scan:
            raise UserError(
                "memtune does not crop images for Gemma 3. Set model.image_processor.do_pan_and_scan=false."
            )
        features = self.feature_token * self.settings.get("mm_tokens_per_image", 256)
        pixels = self.processor([image.convert("RGB") for image in images], return_tensors="np")["pixel_values"]
        return {"pixel_values": pixels}, [f"\n\n{self.token}{features}<end_of_image>\n\n"] * len(images)


class _Gemma4(ImageProcessor):
    token = feature_token = "<|image|>"
    type_ids_name = "mm_token_type_ids"
    fixed_settings = ("patch_size", "pooling_kernel_size")

    def _process(self, images: list[Any]) -> tuple[dict[str, Any], list[str]]:
        arrays = dict(self.processor(images, return_tensors="np"))
        return arrays, [f"<|image>{self.token * count}<image|>" for count in arrays.pop("num_soft_tokens_per_image")]


class _SmolVlm(ImageProcessor):
    """An image is a grid of tiles, and then one tile that shows all of it."""

    token = feature_token = "<image>"
    fixed_settings = ("max_image_size",)
    _BORDER = "<fake_token_around_image>"

    def _text(self, rows: int, columns: int) -> str:
        vision = self.settings["vision_config"]
        side = vision.get("image_size", 224) // vision.get("patch_size", 32) // self.settings.get("scale_factor", 2)
        features, text = self.token * side**2, ""
        for row in range(1, rows + 1):
            text += "".join(f"{self._BORDER}<row_{row}_col_{column}>{features}" for column in range(1, columns + 1))
            text += "\n\n" if row == rows else "\n"
        return f"{text}{self._BORDER}<global-img>{features}{self._BORDER}"

    def _process(self, images: list[Any]) -> tuple[dict[str, Any], list[str]]:
        arrays = dict(self.processor([images], return_tensors="np", return_row_col_info=True))
        (rows,), (columns,) = arrays.pop("rows"), arrays.pop("cols")
        return arrays, list(map(self._text, rows, columns))


class _Mllama(ImageProcessor):
    """In Llama 3.2 Vision an image is one token, and the text after it attends to the image's tiles."""

    token = feature_token = "<|image|>"
    fixed_settings = ("size", "max_image_tiles")

    def texts(self, paths: Sequence[Path]) -> list[str]:
        return [self.token] * len(paths)

    def inputs(self, ids: Sequence[int], paths: Sequence[Path]) -> dict[str, torch.Tensor]:
        from transformers.models.mllama import processing_mllama as mllama

        spans = mllama.get_cross_attention_token_mask(list(ids), self.feature_id)[: len(paths)]
        if not spans:
            return {}
        tensors = dict(self.processor([decode_all(paths[: len(spans)])], return_tensors="pt"))
        tiles, max_tiles = tensors.pop("num_tiles"), self.processor.max_image_tiles
        mask = mllama.convert_sparse_cross_attention_mask_to_dense([spans], tiles, max_tiles, len(ids))
        return tensors | {"cross_attention_mask": torch.from_numpy(mask)}


_FAMILIES = {"mllama": _Mllama, "gemma3": _Gemma3, "gemma4": _Gemma4, "idefics3": _SmolVlm, "smolvlm": _SmolVlm}


def open_processor(model: ModelConfig) -> ImageProcessor | None:
    """Returns None if memtune cannot show the model images, or `model.vision` is false."""
    settings = read_settings(model)
    family = settings.get("model_type", "")
    if not can_see(family) or model.vision is False:
        return None
    return _FAMILIES.get(family, _Qwen)(model, settings)
