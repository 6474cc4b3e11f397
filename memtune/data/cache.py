"""Tokenising a source once, in parallel, into files that later runs map into memory."""

import contextlib
import dataclasses
import fcntl
import hashlib
import itertools
import json
import multiprocessing
import os
import shutil
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from memtune.config.schema import DatasetConfig
from memtune.data.examples import Encoder, Example, Tally
from memtune.data.images import ImageProcessor
from memtune.data.rows import Row
from memtune.data.sources import Source
from memtune.errors import UserError
from memtune.runtime.progress import progress_bar

_VERSION = 4  # raise it whenever the same rows and options would give other tokens
_TOKENS = ("ids", "trained", "lengths")
_FILES = (*_TOKENS, "examples_per_row", "images")  # the last has a line of paths for each row, if the model sees
_CHUNK_ROWS, _CHUNK_IMAGE_ROWS, _CHUNK_CHARACTERS = 1024, 32, 1 << 20
_NO_EFFECT_ON_TOKENS = ("source", "mix", "streaming", "packed", "chat_template", "special_tokens")
_worker_encoder: list[Encoder] = []


class TokenCache:
    def __init__(self, folder: Path, files: list[Path]) -> None:
        self.folder, self.files = folder, {file.resolve() for file in files}
        saved = json.loads((folder / "tally.json").read_text())
        self.key = saved.pop("digest")  # of the tokens, so a resume holds for as long as they are the same
        self.vocabulary = saved.pop("vocabulary")
        self.tally = Tally(first_skipped=saved.pop("first_skipped"), **{name: Counter(v) for name, v in saved.items()})
        self.lengths = np.fromfile(folder / "lengths", np.int32)
        self.starts = np.cumsum(self.lengths, dtype=np.int64) - self.lengths
        per_row = np.fromfile(folder / "examples_per_row", np.int32)
        self.row_of = np.repeat(np.arange(len(per_row)), per_row)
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


def _key(source: Source, tokenizer: Any, sees_images: bool) -> str:
    options = {k: v for k, v in dataclasses.asdict(source.settings).items() if k not in _NO_EFFECT_ON_TOKENS}
    special = {name: str(token) for name, token in tokenizer.special_tokens_map.items()}
    parts = [
        _VERSION,
        source.fingerprint(),
        tokenizer.backend_tokenizer.to_str(),
        special,
        tokenizer.chat_template,
        options,
        [str(path.absolute()) for path in (Path(), *source.files)] * sees_images,  # where images' paths start
    ]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def _chunks(rows: Iterator[Row], most: int) -> Iterator[list[Row]]:
    chunk, size = [], 0
    for row in rows:
        chunk.append(row)
        size += (
            sum(len(value) for value in row.value.values() if isinstance(value, str))
            if isinstance(row.value, dict)
            else 0
        )
        if len(chunk) == most or size > _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _encode(rows: list[Row]) -> tuple[dict[str, bytes], Tally]:
    per_row, tally = _worker_encoder[0].encode(rows)
    examples = [example for some, _ in per_row for example in some]
    return {
        "ids": b"".join(ids.tobytes() for ids, _ in examples),
        "trained": b"".join(trained.tobytes() for _, trained in examples),
        "lengths": np.array([len(ids) for ids, _ in examples], np.int32).tobytes(),
        "examples_per_row": np.array([len(some) for some, _ in per_row], np.int32).tobytes(),
        "images": "".join(json.dumps(paths) + "\n" for _, paths in per_row if _worker_encoder[0].processor).encode(),
    }, tally


def _encode_all(source: Source, encoder: Encoder) -> Iterator[tuple[dict[str, bytes], Tally]]:
    """In file order. Workers start only for a source that is large enough to repay them."""
    _worker_encoder[:] = [encoder]  # forked workers inherit it
    chunks = _chunks(source.rows(), _CHUNK_IMAGE_ROWS if encoder.processor else _CHUNK_ROWS)
    yield from map(_encode, itertools.islice(chunks, 4))
    if (fifth := next(chunks, None)) is None:
        return
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    workers = min(16, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
    pending: deque[Future] = deque()
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        for chunk in itertools.chain([fifth], chunks):
            pending.append(pool.submit(_encode, chunk))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _build(folder: Path, source: Source, encoder: Encoder) -> None:
    total, largest, digests = Tally(), 0, {name: hashlib.sha1() for name in _FILES}
    with contextlib.ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in _FILES}
        bar = stack.enter_context(progress_bar(desc="Tokenising", unit=" rows", leave=False, delay=1))
        for arrays, tally in _encode_all(source, encoder):
            for name, data in arrays.items():
                files[name].write(data)
                digests[name].update(data)
            largest = int(np.frombuffer(arrays["ids"], np.int32).max(initial=largest))
            total.add(tally)
            bar.update(tally.counts["rows"])
    digest = hashlib.sha1(b"".join(digests[name].digest() for name in _TOKENS)).hexdigest()
    (folder / "tally.json").write_text(json.dumps(vars(total) | {"digest": digest, "vocabulary": largest + 1}))


def tokenize(settings: DatasetConfig, tokenizer: Any, processor: ImageProcessor | None = None) -> TokenCache:
    source = Source(settings)
    folder = cache_folder() / _key(source, tokenizer, bool(processor))
    partial = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # one rank or run builds it, and the others wait
            if not all((folder / name).is_file() for name in (*_FILES, "tally.json")):
                shutil.rmtree(folder, ignore_errors=True)
                partial.mkdir(exist_ok=True)
                try:
                    _build(partial, source, Encoder(tokenizer, settings, processor, partial))
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise UserError(
            f"Cannot write the token cache in {folder.parent}: {error.strerror}. Set MEMTUNE_CACHE."
        ) from error
    return TokenCache(folder, source.files)
