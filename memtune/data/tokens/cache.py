"""The token cache: a source is tokenised once, into files that later runs map into memory."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import shutil
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from memtune.config.schema import DatasetConfig
from memtune.data.batching.prefixes import common_length
from memtune.data.chat.rewrites import rewrites_in, without_rewrites
from memtune.data.images.processors import ImageProcessor
from memtune.data.rows.counts import RowCounts
from memtune.data.rows.editing import ToSample
from memtune.data.rows.inputs import Inputs, open_inputs
from memtune.data.tokens.encoder import Encoder
from memtune.data.tokens.text import Example
from memtune.data.tokens.workers import encode_all
from memtune.errors import UserError, notice, recorded_notices
from memtune.runtime import checksums
from memtune.runtime.files import cache_home, sync_folder
from memtune.runtime.progress import progress_bar

_VERSION = 13  # raise it whenever the same rows and options would give other files
_TOKENS = ("ids", "trained", "lengths")
_SAMPLES = ("examples_per_row", "columns")
# `images` has a line of paths for each row, if the model sees. `labels` has a line for each of a classifier's examples.
_WEIGHTS = ("weights", "has_weights")  # the first has the tokens of those examples that the second marks
_FILES = (*_TOKENS, *_SAMPLES, *_WEIGHTS, "keys", "images", "labels")
# Settings left out of `_origin`: the rows' fingerprint or the tokenizer covers them, or the run supplies them.
_NOT_IN_THE_ORIGIN = ("source", "mix", "streaming", "packed", "transform", "chat_template", "special_tokens", "date")


class TokenCache:
    def __init__(self, folder: Path, inputs: Inputs, origin: str) -> None:
        self.folder, self.inputs, self.origin = folder, inputs, origin
        self.files = {file.resolve() for file in inputs.files}
        text = (folder / "tally.json").read_text()
        for then, now in zip(json.loads(text)["files"], inputs.files, strict=False):  # the same rows may have moved
            text = text.replace(json.dumps(then)[1:-1], json.dumps(str(now))[1:-1])
        saved = json.loads(text)
        del saved["files"]
        self.notices: list[str] = saved.pop("notices")  # those that reading the rows gave
        self.key = saved.pop("digest")  # of the tokens, so a resume holds for as long as they are the same
        self.image_digest = saved.pop("image_digest")
        self._common_start = saved.pop("common_start")
        self.vocabulary, column_names = saved.pop("vocabulary"), saved.pop("column_names")
        self.tally = RowCounts(
            first_skipped=saved.pop("first_skipped"), **{name: Counter(v) for name, v in saved.items()}
        )
        self.lengths = np.fromfile(folder / "lengths", np.int32)
        self.starts = np.cumsum(self.lengths, dtype=np.int64) - self.lengths
        per_row = np.fromfile(folder / "examples_per_row", np.int32)
        self.row_of = np.repeat(np.arange(len(per_row)), per_row)
        self.row_keys = np.fromfile(folder / "keys", np.int64)
        self.sample_sizes = np.ones_like(self.lengths) if column_names is None else per_row[per_row > 0]
        values = np.fromfile(folder / "columns", np.float32)
        self.columns = {name: values[index :: len(column_names)] for index, name in enumerate(column_names or ())}
        self._images = (folder / "images").read_bytes().splitlines()

    def images(self, index: int) -> list[Path]:
        return [self.folder / name for name in json.loads(self._images[self.row_of[index]])] if self._images else []

    @functools.cached_property
    def _weight_spans(self) -> tuple[np.ndarray, np.ndarray]:
        lengths = self.lengths * np.fromfile(self.folder / "has_weights", bool)
        return np.cumsum(lengths, dtype=np.int64) - lengths, lengths

    def weights(self, index: int) -> np.ndarray:
        starts, lengths = self._weight_spans
        if not lengths[index]:
            return np.ones(self.lengths[index], np.float32)
        return np.fromfile(self.folder / "weights", np.float32, lengths[index], offset=4 * int(starts[index]))

    def labels(self) -> list[str]:
        return list(map(json.loads, (self.folder / "labels").read_bytes().splitlines()))

    def common_start(self) -> np.ndarray:
        return np.array(self._common_start, np.int32)

    def example(self, index: int) -> Example:
        """Read one example. The files are mapped only meanwhile: a lasting map's pages would count as the run's memory, and grow."""
        start, shape = int(self.starts[index]), (int(self.lengths[index]),)
        ids = np.memmap(self.folder / "ids", np.int32, "r", 4 * start, shape)
        return np.array(ids), np.array(np.memmap(self.folder / "trained", np.bool_, "r", start, shape))


def _digest(parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]


def _origin(inputs: Inputs, settings: DatasetConfig, tokenizer: Any, stop_tokens: Collection[str]) -> str:
    """A digest of all that the user gives. Checkpoints record it, so it must stay the same from release to release:
    it holds only the options that are not at their defaults."""
    defaults = dataclasses.asdict(DatasetConfig())
    options = {
        name: value
        for name, value in dataclasses.asdict(settings).items()
        if name not in _NOT_IN_THE_ORIGIN and value != defaults[name]
    }
    special = {name: str(token) for name, token in tokenizer.special_tokens_map.items()}
    return _digest(
        [
            inputs.fingerprint,
            tokenizer.backend_tokenizer.to_str(),
            special,
            without_rewrites(tokenizer.chat_template),
            options,
            sorted(stop_tokens),
        ]
    )


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """One rank or run builds a cache, and the others wait."""
    lock = filelock.FileLock(folder.with_suffix(".lock"))
    try:
        lock.acquire(timeout=1)
    except filelock.Timeout:
        notice(f"Waiting for another process, which is tokenising the same data (it holds {lock.lock_file}).")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _common_start(so_far: np.ndarray | None, arrays: dict[str, bytes]) -> np.ndarray | None:
    """Returns the prefix that `so_far` has in common with every example in this chunk."""
    ids, lengths = (np.frombuffer(arrays[name], np.int32) for name in ("ids", "lengths"))
    for start, length in zip(np.cumsum(lengths) - lengths, lengths, strict=True):
        example = ids[start : start + length]
        so_far = example.copy() if so_far is None else so_far[: common_length(so_far, example)]
        if not len(so_far):
            break
    return so_far


def _image_names(folder: Path) -> list[str]:
    return [name for line in (folder / "images").read_bytes().splitlines() for name in json.loads(line)]


def _image_files(folder: Path) -> str:
    """A digest of the sizes and times of the image files that a cache's rows name."""
    statuses = [path.stat() for path in map(Path, _image_names(folder)) if path.is_absolute() and path.exists()]
    return _digest([(file.st_size, file.st_mtime_ns, file.st_ctime_ns) for file in statuses])


def _build(folder: Path, inputs: Inputs, encoder: Encoder) -> None:
    total, largest_id, digests = RowCounts(), 0, {name: hashlib.sha1() for name in _FILES}
    common = None
    with contextlib.ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in _FILES}
        notices = stack.enter_context(recorded_notices())
        bar = stack.enter_context(progress_bar(desc="Tokenising", unit=" rows", leave=False, delay=1))
        for arrays, tally in encode_all(inputs.rows(), encoder):
            for name, data in arrays.items():
                files[name].write(data)
                digests[name].update(data)
            largest_id = int(np.frombuffer(arrays["ids"], np.int32).max(initial=largest_id))
            common = _common_start(common, arrays)
            total.add(tally)
            bar.update(tally.counts["rows"])
            if tally.rewrites.keys() - rewrites_in(encoder.tokenizer.chat_template):
                break
    column_names = encoder.sample_columns if inputs.column_names is None else inputs.column_names
    hashed_files = [*_TOKENS, *(() if column_names is None else _SAMPLES), *(["labels"] if total.labels else ())]
    hashed_files += _WEIGHTS if total.counts["weighted"] else ()
    digest = hashlib.sha1(b"".join(digests[name].digest() for name in hashed_files)).hexdigest()
    about: dict[str, Any] = {"digest": digest, "vocabulary": largest_id + 1, "column_names": column_names}
    about["common_start"] = [] if common is None else common.tolist()
    about["image_digest"] = _digest([checksums.file_checksum(folder / name) for name in _image_names(folder)])
    about |= {"notices": notices, "files": list(map(str, inputs.files))}
    (folder / "tally.json").write_text(json.dumps(vars(total) | about))
    (folder / "image_files").write_text(_image_files(folder))
    checksums.write_checksums(folder, folder.iterdir())
    sync_folder(folder)


@contextlib.contextmanager
def _cache_folder() -> Iterator[Path]:
    caches = cache_home() / "tokens"
    try:
        caches.mkdir(parents=True, exist_ok=True)
        yield caches
    except OSError as error:
        raise UserError(f"Cannot write the token cache in {caches}: {error.strerror}. Set MEMTUNE_CACHE.") from error


def read_inputs(settings: DatasetConfig, python_rows: Any, to_sample: ToSample | None, kind: type[Encoder]) -> Inputs:
    with _cache_folder() as caches:
        return open_inputs(settings, python_rows, to_sample, caches, kind.header_names)


def tokenize(
    inputs: Inputs, tokenizer: Any, processor: ImageProcessor | None, stop_tokens: Collection[str], kind: type[Encoder]
) -> TokenCache:
    """If a row needs a rewrite that the chat template lacks, the cache ends soon after it, and only its tally is of use."""
    settings = inputs.source.settings
    with _cache_folder() as caches:
        origin = _origin(inputs, settings, tokenizer, stop_tokens)
        about_images = None
        if processor:  # where their paths start, and what decides their tokens
            about_images = [path.absolute() for path in (Path(), *inputs.files)], processor.description()
        folder = caches / _digest(
            [_VERSION, origin, settings.date, tokenizer.chat_template, about_images, kind.__name__, kind.offered_tools]
        )
        partial = folder.with_suffix(".partial")
        with _locked(folder):
            if folder.exists() and (damage := checksums.find_damage(folder)):
                notice(f"The token cache is damaged, so it is built again: {damage}.")
                shutil.rmtree(folder)
            if processor and folder.exists() and (folder / "image_files").read_text() != _image_files(folder):
                shutil.rmtree(folder)  # an image of another size has other tokens
            if not folder.exists():
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                try:
                    _build(partial, inputs, kind(tokenizer, settings, processor, partial, stop_tokens))
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    cache = TokenCache(folder, inputs, origin)
    for message in cache.notices:
        notice(message)
    return cache
