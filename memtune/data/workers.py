"""Tokenising rows in order, on several processes when there are enough rows to repay them."""

import itertools
import json
import multiprocessing
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor

import numpy as np

from memtune.data.examples import Encoder, RowCounts
from memtune.data.rows import Row
from memtune.runtime.ranks import usable_cpus

_CHUNK_ROWS, _CHUNK_IMAGE_ROWS, _CHUNK_CHARACTERS = 1024, 32, 1 << 20
_worker_encoder: list[Encoder] = []


def _chunks(rows: Iterator[Row], max_rows: int) -> Iterator[list[Row]]:
    chunk, characters = [], 0
    for row in rows:
        chunk.append(row)
        if isinstance(row.value, dict):
            characters += sum(len(value) for value in row.value.values() if isinstance(value, str))
        if len(chunk) == max_rows or characters > _CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


def _encode(rows: list[Row]) -> tuple[dict[str, bytes], RowCounts]:
    """What these rows add to each of the cache's files."""
    (encoder,) = _worker_encoder
    encoded, tally = encoder.encode(rows)
    examples = [example for row in encoded for example in row.examples]
    return {
        "ids": b"".join(ids.tobytes() for ids, _ in examples),
        "trained": b"".join(trained.tobytes() for _, trained in examples),
        "lengths": np.array([len(ids) for ids, _ in examples], np.int32).tobytes(),
        "examples_per_row": np.array([len(row.examples) for row in encoded], np.int32).tobytes(),
        "columns": b"".join(np.array(row.columns, np.float32).tobytes() for row in encoded if row.columns),
        "images": "".join(json.dumps(row.images) + "\n" for row in encoded if encoder.processor).encode(),
    }, tally


def encode_all(rows: Iterator[Row], encoder: Encoder) -> Iterator[tuple[dict[str, bytes], RowCounts]]:
    _worker_encoder[:] = [encoder]  # forked workers inherit it
    chunks = _chunks(rows, _CHUNK_IMAGE_ROWS if encoder.processor else _CHUNK_ROWS)
    yield from map(_encode, itertools.islice(chunks, 4))
    if (fifth := next(chunks, None)) is None:
        return
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    workers = min(16, usable_cpus())
    pending: deque[Future] = deque()
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        for chunk in itertools.chain([fifth], chunks):
            pending.append(pool.submit(_encode, chunk))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
