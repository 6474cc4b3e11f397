"""Knowing a base model by its content, so that a run never goes on with another one, wherever the files are."""

import contextlib
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from memtune.hub.description import read_json_object
from memtune.runtime.checksums import file_checksum
from memtune.runtime.files import cache_home
from memtune.runtime.progress import progress_bar

_REMEMBERED_FROM = 1 << 26  # bytes; a smaller file is quicker to read again
# These entries of config.json do not change what the model computes.
_INCIDENTAL = (
    "_name_or_path", "transformers_version", "use_cache", "dtype", "torch_dtype", "bos_token_id", "eos_token_id",
    "pad_token_id",
)  # fmt: skip


class Identity(NamedTuple):
    """Runs store these digests, so the way that they are taken must never change."""

    weights: str
    settings: str


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _remembered_checksum(path: Path) -> str:
    """A large file is read once. Any write to it changes its ctime, which no program can set back."""
    status = path.stat()
    if status.st_size < _REMEMBERED_FROM:
        return file_checksum(path)
    state = [str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    note = cache_home() / "checksums" / _digest(state)
    with contextlib.suppress(OSError, ValueError):
        return json.loads(note.read_text())
    checksum = file_checksum(path)
    with contextlib.suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(json.dumps(checksum))
    return checksum


def identify(folder: Path, weight_files: Iterable[Path]) -> Identity:
    files = progress_bar(sorted(set(weight_files)), desc="Checking the model's files", leave=False, delay=2)
    settings = {key: value for key, value in read_json_object(folder / "config.json").items() if key not in _INCIDENTAL}
    return Identity(_digest(sorted(map(_remembered_checksum, files))), _digest(settings))
