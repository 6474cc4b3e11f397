"""A micro-batch: examples laid end to end, with no padding."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from memtune.runtime.device import send

IGNORED = -100


@dataclass(frozen=True)
class PackedBatch:
    """All that depends on a batch's values is worked out on the host, so the device never has to report back."""

    input_ids: torch.Tensor  # [tokens]
    positions: torch.Tensor  # [tokens], from 0 in each example
    lengths: tuple[int, ...]  # of the examples
    boundaries: torch.Tensor  # [examples + 1], the running sum of `lengths`, in int32
    trained_rows: torch.Tensor  # [trained tokens]: positions in the batch whose next token is trained
    targets: torch.Tensor  # [trained tokens]: those next tokens
    distinct_ids: torch.Tensor  # the ids that occur, and
    distinct_index: torch.Tensor  # [tokens]: which of them each token is
    images: tuple[dict[str, torch.Tensor], ...] = ()  # if any example has some: each one's inputs for the vision tower

    @classmethod
    def from_examples(cls, examples: Sequence[tuple[Sequence[int], Sequence[int]]]) -> "PackedBatch":
        """From (input_ids, labels) pairs. Labels align with the ids, and are -100 where a token is not trained."""
        lengths = tuple(len(ids) for ids, _ in examples)
        ids, labels = (np.concatenate([np.asarray(pair[side], np.int64) for pair in examples]) for side in (0, 1))
        positions = np.concatenate([np.arange(length) for length in lengths])
        trained = np.flatnonzero((labels != IGNORED) & (positions > 0))  # nothing predicts an example's first token
        distinct_ids, distinct_index = np.unique(ids, return_inverse=True)
        return cls(
            input_ids=torch.from_numpy(ids),
            positions=torch.from_numpy(positions),
            lengths=lengths,
            boundaries=torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32),
            trained_rows=torch.from_numpy(trained - 1),
            targets=torch.from_numpy(labels[trained]),
            distinct_ids=torch.from_numpy(distinct_ids),
            distinct_index=torch.from_numpy(distinct_index),
        )

    @property
    def tokens(self) -> int:
        return len(self.input_ids)

    @property
    def trained_tokens(self) -> int:
        return len(self.targets)

    def to(self, device: torch.device) -> "PackedBatch":
        moved = {name: send(value, device) for name, value in vars(self).items() if isinstance(value, torch.Tensor)}
        images = tuple({name: send(tensor, device) for name, tensor in inputs.items()} for inputs in self.images)
        return dataclasses.replace(self, **moved, images=images)  # type: ignore[arg-type]
