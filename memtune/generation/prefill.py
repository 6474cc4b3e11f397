"""Dividing the tokens that must be put in the cache into micro-batches."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from memtune.generation.answers import Answer
from memtune.generation.scheduler import Admitted
from memtune.models.cache import Piece

PREFILL_TOKENS = 2048  # the most that a micro-batch computes, unless a prompt cannot be cut
GATHERED_KEYS = 16 * PREFILL_TOKENS  # the most that its pieces attend to in all, since each gathers its own


def pieces_of(admitted: Iterable[Admitted], slots: Mapping[Answer, np.ndarray], may_cut: bool) -> Iterator[Piece]:
    """A long prompt is cut into pieces, so that it takes no more memory than a short one. One with images is a single piece."""
    for answer, row, cached in admitted:
        tokens, start = answer.all_tokens()[:-1], cached
        size = PREFILL_TOKENS if may_cut else answer.length
        if answer.images and not cached:
            start = max(size, len(answer.prompt))
            yield Piece(tokens[:start], slots[answer][:start], row, answer.length, answer.images)
        for first in range(start, len(tokens), size):
            own = tokens[first : first + size], slots[answer][: first + size]
            yield Piece(*own, row, answer.length, position_shift=answer.position_shift)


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
