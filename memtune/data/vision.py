"""Images: finding and checking those that rows name, and making model inputs of them with the model's processor."""

import base64
import binascii
import hashlib
import io
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from memtune.config.schema import ModelConfig
from memtune.data.rows import BadRow
from memtune.errors import UserError, first_line
from memtune.hub import download
from memtune.hub.description import read_settings, sees_images


def _decode(source: Path | bytes) -> Any:
    from PIL import Image, ImageOps

    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            return ImageOps.exif_transpose(image)  # a camera's picture may lie on its side
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        name = "an image in it" if isinstance(source, bytes) else f"the image {source}"
        raise BadRow(f"{name} cannot be read ({getattr(error, 'strerror', None) or type(error).__name__})") from error


def _locate(value: Any, beside: Path | None) -> Path | bytes:
    if isinstance(value, dict):  # as `datasets` and OpenAI hold one
        value = value.get("bytes") or value.get("path") or value.get("url")
    if hasattr(value, "getbands"):
        value.save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or not value.strip():
        raise BadRow("an image is neither a path nor an image's bytes")
    if value.startswith("data:"):
        try:
            return base64.b64decode(value.partition(",")[2])
        except binascii.Error as error:
            raise BadRow(f"an image's data is not base64 ({error})") from error
    if value.startswith(("http://", "https://")):
        raise BadRow(f"it names the image {value[:60]}, and memtune downloads none: save it, and give its path")
    path = Path(value.strip().removeprefix("file://")).expanduser()
    return (beside / path if beside and ((beside / path).exists() or not path.exists()) else path).absolute()


def keep_image(value: Any, beside: Path | None, folder: Path) -> str:
    """A path for a row's image, once that is known to decode. One that the row holds itself is written to `folder`."""
    source = _locate(value, beside)
    _decode(source)
    if isinstance(source, Path):
        return str(source)
    (folder / (name := f"image-{hashlib.sha1(source).hexdigest()}")).write_bytes(source)
    return name


class ImageProcessor:
    """Llama 3.2 Vision's: an image is one token, and the text after it attends to the image's tiles."""

    def __init__(self, model: ModelConfig) -> None:
        from transformers import AutoProcessor

        if not find_spec("PIL"):
            raise UserError("This model reads images, which needs Pillow. Run: pip install pillow")
        try:
            processor = AutoProcessor.from_pretrained(download.fetch_model(model), trust_remote_code=False)
            self.tiler, self.token, self.token_id = (
                processor.image_processor,
                processor.image_token,
                processor.image_token_id,
            )
        except (OSError, ValueError, AttributeError, ImportError) as error:
            raise UserError(f"Cannot load the image processor of {model.source}: {first_line(error)}") from error
        self.chat_template = processor.chat_template

    def inputs(self, ids: Sequence[int], paths: Sequence[Path]) -> dict[str, torch.Tensor]:
        """For one example. Images whose token was cut off are left out."""
        from transformers.models.mllama import processing_mllama as mllama

        spans = mllama.get_cross_attention_token_mask(list(ids), self.token_id)[: len(paths)]
        if not spans:
            return {}
        try:
            found = dict(self.tiler([[_decode(path) for path in paths[: len(spans)]]], return_tensors="pt"))
        except BadRow as error:
            raise UserError(f"Cannot go on: {error}. Check the file.") from error
        tiles = found.pop("num_tiles")
        mask = mllama.convert_sparse_cross_attention_mask_to_dense([spans], tiles, self.tiler.max_image_tiles, len(ids))
        return found | {"cross_attention_mask": torch.from_numpy(mask)}


def open_processor(model: ModelConfig) -> ImageProcessor | None:
    return ImageProcessor(model) if sees_images(read_settings(model)) else None
