"""Finding a model's files, on disk or on the Hugging Face hub."""

import functools
import re
from pathlib import Path

from memtune.errors import UserError, first_line

DESCRIPTION = ("*.json", "*.jinja", "tokenizer.model", "merges.txt")
CODE = ("*.py",)
WEIGHTS = ("model*.safetensors", "adapter_model.safetensors")


def is_hub_id(source: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source)) and not Path(source).exists()


def fetch(source: str, patterns: tuple[str, ...], to: str | None = None) -> Path:
    """The folder that holds the files of `source` which match `patterns`, downloading them if need be."""
    if Path(source).expanduser().is_dir():
        if to:
            raise UserError(f"{source} is a folder on this machine already. Use it where it is, or copy it.")
        return Path(source).expanduser()
    if not is_hub_id(source):
        raise UserError(f"'{source}' is neither a folder nor a hub id such as HuggingFaceTB/SmolLM2-135M-Instruct.")
    return _download(source, patterns, to)


@functools.cache
def _download(source: str, patterns: tuple[str, ...], to: str | None) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import tqdm

    class _LateBar(tqdm):
        """Shown only for a real download, not for finding files in the cache."""

        def __init__(self, *arguments: object, **options: object) -> None:
            super().__init__(*arguments, **options, delay=1)

    try:
        folder = snapshot_download(
            source, allow_patterns=list(patterns), ignore_patterns=["*/*"], local_dir=to, tqdm_class=_LateBar
        )
    except (errors.HfHubHTTPError, errors.HFValidationError, OSError) as error:
        raise UserError(
            f"Cannot get '{source}': there is no such folder, and the hub said: {first_line(error).rstrip('.')}. "
            f"Check the name and your connection. If the model is gated, ask for access at "
            f"https://huggingface.co/{source} and run `hf auth login`."
        ) from error
    return Path(folder)
