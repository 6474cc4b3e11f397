"""A micro-batch: examples laid end to end, with no padding."""

import copy
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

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
    trained_rows: torch.Tensor  # [trained tokens]: positions in the batch whose next token is trained
    targets: torch.Tensor  # [trained tokens]: those next tokens
    images: tuple[dict[str, torch.Tensor], ...] = ()  # if any example has some: each one's inputs for the vision tower
    # These follow from the others, so they stay right under `dataclasses.replace`.
    boundaries: torch.Tensor = field(init=False)  # [examples + 1], the running sum of `lengths`, in int32
    distinct_ids: torch.Tensor = field(init=False)  # the ids that occur, and
    distinct_index: torch.Tensor = field(init=False)  # [tokens]: which of them each token is

    def __post_init__(self) -> None:
        ids, index = self.input_ids.unique(return_inverse=True)
        boundaries = torch.tensor([0, *itertools.accumulate(self.lengths)], dtype=torch.int32, device=ids.device)
        vars(self).update(boundaries=boundaries, distinct_ids=ids, distinct_index=index)

    @classmethod
    def from_examples(cls, examples: Sequence[tuple[Sequence[int], Sequence[int]]]) -> "PackedBatch":
        """From (input_ids, labels) pairs. Labels align with the ids, and are -100 where a token is not trained."""
        lengths = tuple(len(ids) for ids, _ in examples)
        ids, labels = (np.concatenate([np.asarray(pair[side], np.int64) for pair in examples]) for side in (0, 1))
        positions = np.concatenate([np.arange(length) for length in lengths])
        trained = np.flatnonzero((labels != IGNORED) & (positions > 0))  # nothing predicts an example's first token
        return cls(
            input_ids=torch.from_numpy(ids),
            positions=torch.from_numpy(positions),
            lengths=lengths,
            trained_rows=torch.from_numpy(trained - 1),
            targets=torch.from_numpy(labels[trained]),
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
        vars(batch := copy.copy(self)).update(moved, images=images)
        return batch
