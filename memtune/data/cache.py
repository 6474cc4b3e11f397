"""The token cache: a source is tokenised once, into files that later runs map into memory."""

import contextlib
import dataclasses
import hashlib
import json
import os
import shutil
from collections import Counter
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from memtune.config.schema import DatasetConfig
from memtune.data.editing import ToSample
from memtune.data.examples import Encoder, Example, RowCounts
from memtune.data.inputs import Inputs, open_inputs
from memtune.data.vision import ImageProcessor
from memtune.data.workers import encode_all
from memtune.errors import UserError
from memtune.runtime.progress import progress_bar

_VERSION = 5  # raise it whenever the same rows and options would give other files
_TOKENS = ("ids", "trained", "lengths")
_SAMPLES = ("examples_per_row", "columns")
_FILES = (*_TOKENS, *_SAMPLES, "images")  # the last has a line of paths for each row, if the model sees
# These choose the rows, which have a fingerprint of their own, or they show in the tokenizer.
_NOT_IN_THE_KEY = ("source", "mix", "streaming", "packed", "transform", "chat_template", "special_tokens")


class TokenCache:
    def __init__(self, folder: Path, files: list[Path]) -> None:
        self.folder, self.files = folder, {file.resolve() for file in files}
        saved = json.loads((folder / "tally.json").read_text())
        self.key = saved.pop("digest")  # of the tokens, so a resume holds for as long as they are the same
        self.vocabulary, column_names = saved.pop("vocabulary"), saved.pop("column_names")
        self.tally = RowCounts(
            first_skipped=saved.pop("first_skipped"), **{name: Counter(v) for name, v in saved.items()}
        )
        self.lengths = np.fromfile(folder / "lengths", np.int32)
        self.starts = np.cumsum(self.lengths, dtype=np.int64) - self.lengths
        per_row = np.fromfile(folder / "examples_per_row", np.int32)
        self.row_of = np.repeat(np.arange(len(per_row)), per_row)
        self.sample_sizes = np.ones_like(self.lengths) if column_names is None else per_row[per_row > 0]
        values = np.fromfile(folder / "columns", np.float32)
        self.columns = {name: values[index :: len(column_names)] for index, name in enumerate(column_names or ())}
        self._images = (folder / "images").read_bytes().splitlines()

    def images(self, index: int) -> list[Path]:
        return [self.folder / name for name in json.loads(self._images[self.row_of[index]])] if self._images else []

    def example(self, index: int) -> Example:
        """Mapped for this read only: pages of a lasting map would count as the run's memory, more with every step."""
        start, shape = int(self.starts[index]), (int(self.lengths[index]),)
        ids = np.memmap(self.folder / "ids", np.int32, "r", 4 * start, shape)
        return np.array(ids), np.array(np.memmap(self.folder / "trained", np.bool_, "r", start, shape))


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "memtune"
    return Path(os.environ.get("MEMTUNE_CACHE") or home).expanduser() / "tokens"


def _key(inputs: Inputs, settings: DatasetConfig, tokenizer: Any, sees_images: bool) -> str:
    options = {name: value for name, value in dataclasses.asdict(settings).items() if name not in _NOT_IN_THE_KEY}
    special = {name: str(token) for name, token in tokenizer.special_tokens_map.items()}
    parts = [
        _VERSION,
        inputs.fingerprint,
        tokenizer.backend_tokenizer.to_str(),
        special,
        tokenizer.chat_template,
        options,
    ]
    if sees_images:
        parts.append([str(path.absolute()) for path in (Path(), *inputs.files)])  # where images' paths start
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def _build(folder: Path, inputs: Inputs, encoder: Encoder) -> None:
    total, largest_id, digests = RowCounts(), 0, {name: hashlib.sha1() for name in _FILES}
    with contextlib.ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in _FILES}
        bar = stack.enter_context(progress_bar(desc="Tokenising", unit=" rows", leave=False, delay=1))
        for arrays, tally in encode_all(inputs.rows, encoder):
            for name, data in arrays.items():
                files[name].write(data)
                digests[name].update(data)
            largest_id = int(np.frombuffer(arrays["ids"], np.int32).max(initial=largest_id))
            total.add(tally)
            bar.update(tally.counts["rows"])
    telling = _TOKENS if inputs.column_names is None else (*_TOKENS, *_SAMPLES)
    digest = hashlib.sha1(b"".join(digests[name].digest() for name in telling)).hexdigest()
    about = {"digest": digest, "vocabulary": largest_id + 1, "column_names": inputs.column_names}
    (folder / "tally.json").write_text(json.dumps(vars(total) | about))


def tokenize(
    settings: DatasetConfig,
    tokenizer: Any,
    processor: ImageProcessor | None = None,
    python_rows: Any = None,
    to_sample: ToSample | None = None,
) -> TokenCache:
    caches = cache_folder()
    try:
        caches.mkdir(parents=True, exist_ok=True)
        with open_inputs(settings, python_rows, to_sample, caches) as inputs:
            folder = caches / _key(inputs, settings, tokenizer, bool(processor))
            partial = folder.with_suffix(".partial")
            with filelock.FileLock(folder.with_suffix(".lock")):  # one rank or run builds it, and the others wait
                if not all((folder / name).is_file() for name in (*_FILES, "tally.json")):
                    shutil.rmtree(folder, ignore_errors=True)
                    partial.mkdir(exist_ok=True)
                    try:
                        _build(partial, inputs, Encoder(tokenizer, settings, processor, partial))
                        partial.rename(folder)
                    finally:
                        shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise UserError(f"Cannot write the token cache in {caches}: {error.strerror}. Set MEMTUNE_CACHE.") from error
    return TokenCache(folder, inputs.files)
