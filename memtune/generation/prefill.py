"""Dividing the tokens that must be put in the cache into micro-batches."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from memtune.generation.answers import Answer
from memtune.generation.scheduler import Admitted
from memtune.models.cache import Piece

PREFILL_TOKENS = 2048  # the most that a micro-batch computes, unless a prompt cannot be cut
GATHERED_KEYS = 16 * PREFILL_TOKENS  # the most that its pieces attend to in all, since each gathers its own


def pieces_of(admitted: Iterable[Admitted], slots: Mapping[Answer, np.ndarray], may_cut: bool) -> Iterator[Piece]:
    """A prompt is cut into several pieces if it is long, so that its activations take no more memory than a short one's."""
    for answer, row, cached in admitted:
        tokens = answer.all_tokens()[:-1]
        size = PREFILL_TOKENS if may_cut else answer.length
        for start in range(cached, len(tokens), size):
            yield Piece(tokens[start : start + size], slots[answer][: start + size], row, answer.length)


def in_micro_batches(pieces: Iterable[Piece]) -> list[list[Piece]]:
    """The order stays, since a piece may attend to the tokens of any before it."""
    batches: list[list[Piece]] = []
    tokens = keys = 0
    for piece in pieces:
        tokens, keys = tokens + len(piece.tokens), keys + len(piece.slots)
        if not batches or tokens > PREFILL_TOKENS or keys > GATHERED_KEYS:
            batches.append([])
            tokens, keys = len(piece.tokens), len(piece.slots)
        batches[-1].append(piece)
    return batches
