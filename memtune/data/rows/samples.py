"""Samples: groups of sequences that stay together, as a chosen and a rejected answer must."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from memtune.data.rows.row import BadRow


@dataclass(frozen=True)
class Sample:
    """A group of sequences that is shuffled, packed and given to a rank as one item.

    Each of `sequences` is a row in any form that memtune reads. Each of `columns` is a number for every sequence, or
    one number for them all. A loss finds them in `batch.sequence_columns`.
    """

    sequences: Sequence[Any]
    columns: Mapping[str, Any] = field(default_factory=dict)


def column_values(sample: Sample) -> dict[str, list[float]]:
    """Each column as a number for every sequence, in the order of their names."""
    count, columns = len(sample.sequences), {}
    for name, given in sorted(sample.columns.items()):
        values = [given] * count if isinstance(given, numbers.Real) else given
        if not isinstance(values, list) or len(values) != count or not all(isinstance(v, numbers.Real) for v in values):
            raise BadRow(
                f"its sample's column '{name}' is neither one number nor one for each of its {count} sequences"
            )
        columns[name] = [float(value) for value in values]
    return columns


class SampleShape(NamedTuple):
    """What a method makes of each row of its data."""

    sequences: int = 1  # how many sequences each row gives
    answers: int = 0  # If there are any, the row is a prompt, and it is these answers to it that are trained.
    answer_tokens: int = 0  # the most tokens in one answer, or in one turn of it
    turns: int = 0  # If there are any, an answer is an episode with tools, of up to this many.

    def longest_example(self, max_seq_len: int) -> int:
        """Where rows are prompts, `max_seq_len` limits the prompt alone, unless they are the starts of episodes."""
        return max_seq_len if self.turns else max_seq_len + self.answer_tokens

    def written(self, max_seq_len: int) -> int:
        """The most tokens that the model can write for one answer."""
        return min(max_seq_len, self.turns * self.answer_tokens) if self.turns else self.answer_tokens

    @property
    def usual_length(self) -> int:
        """Where an open `max_seq_len` starts."""
        return 256 if self.answers and not self.turns else 2048
