"""A micro-batch: examples laid end to end, with no padding."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from memtune.errors import UserError
from memtune.runtime.device import is_host, send
from memtune.runtime.tensors import with_host_copy

IGNORED = -100


class ImageSpan(NamedTuple):
    """The rows of one image's tokens."""

    example_start: int
    start: int
    end: int


@dataclass(frozen=True)
class PackedBatch:
    """Everything that depends on the batch's values is computed on the host, so that no step has to wait for the device."""

    input_ids: torch.Tensor  # [tokens]
    positions: torch.Tensor  # [tokens], from 0 in each example
    lengths: tuple[int, ...]  # of the examples
    trained_rows: torch.Tensor  # [trained tokens]: positions in the batch whose next token is trained
    targets: torch.Tensor  # [trained tokens]: those next tokens
    images: tuple[dict[str, torch.Tensor], ...] = ()  # each example's inputs for the vision tower, if any has images
    sample_sizes: tuple[int, ...] = ()  # how many sequences, in turn, make each sample; by default, one
    sequence_columns: Mapping[str, torch.Tensor] = field(default_factory=dict)  # each [sequences, ...]
    token_columns: Mapping[str, torch.Tensor] = field(default_factory=dict)  # each [tokens] or [trained tokens]
    is_padding: bool = False  # it only keeps a rank with no rows in step with the others, and counts for nothing
    cache: Any = None  # set only during generation: see `models/cache.py`
    weights: torch.Tensor | None = None  # [trained tokens]: each one's weight in the loss, if the rows give any
    image_spans: tuple[ImageSpan, ...] = ()  # set by a model in which an image's tokens may see each other
    # These follow from the others, so they stay right under `dataclasses.replace`.
    cu_seqlens: torch.Tensor = field(init=False)  # [examples + 1], the running sum of `lengths`, in int32
    cu_trained: torch.Tensor = field(init=False)  # [examples + 1], the same for their trained tokens
    distinct_ids: torch.Tensor = field(init=False)  # the unique values of `input_ids`
    distinct_index: torch.Tensor = field(init=False)  # [tokens]: each token's index in `distinct_ids`

    def __post_init__(self) -> None:
        ids, index = self.input_ids.unique(return_inverse=True)
        cu_seqlens = torch.tensor([0, *itertools.accumulate(self.lengths)], dtype=torch.int32, device=ids.device)
        cu_trained = torch.searchsorted(self.trained_rows.contiguous(), cu_seqlens)
        vars(self).update(cu_seqlens=cu_seqlens, cu_trained=cu_trained, distinct_ids=ids, distinct_index=index)
        if not self.sample_sizes:
            vars(self).update(sample_sizes=(1,) * len(self.lengths))

    @classmethod
    def from_examples(
        cls, examples: Sequence[tuple[Sequence[int], Sequence[int]]], sample_sizes: Sequence[int] = ()
    ) -> "PackedBatch":
        """Build a batch from (input_ids, labels) pairs. Labels align with the ids, and are -100 where a token is not trained."""
        if len(sample_sizes) and sum(sample_sizes) != len(examples):
            raise UserError(f"sample_sizes adds up to {sum(sample_sizes)}, and there are {len(examples)} examples.")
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
            sample_sizes=tuple(map(int, sample_sizes)),
        )

    @property
    def tokens(self) -> int:
        return len(self.input_ids)

    @property
    def trained_tokens(self) -> int:
        return len(self.targets)

    @property
    def samples(self) -> int:
        return len(self.sample_sizes)

    def sum_by_sequence(self, values: torch.Tensor) -> torch.Tensor:
        """Sum [trained tokens] to [sequences], in fp32 and in a fixed order, so that a run repeats exactly."""
        if values.shape[:1] != (self.trained_tokens,):
            raise UserError(
                f"sum_by_sequence was given shape {list(values.shape)}, and the batch has {self.trained_tokens} trained "
                "tokens. Of a value for every token, take values[batch.trained_rows + 1]."
            )
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        return torch.segment_reduce(values, "sum", offsets=self.cu_trained, unsafe=True)

    def with_columns(
        self, by_sequence: Mapping[str, Any] | None = None, by_token: Mapping[str, Any] | None = None
    ) -> "PackedBatch":
        """The same batch with more columns, which go to the device with it."""
        sequence_columns = _columns(by_sequence, [len(self.lengths)], "sequences")
        token_columns = _columns(by_token, [self.tokens, self.trained_tokens], "tokens and trained tokens")
        return self.with_fields(
            sequence_columns={**self.sequence_columns, **sequence_columns},
            token_columns={**self.token_columns, **token_columns},
        )

    def to(self, device: torch.device) -> "PackedBatch":
        def sent(tensors: Mapping[str, Any]) -> dict[str, torch.Tensor]:
            return {name: send(value, device) for name, value in tensors.items() if isinstance(value, torch.Tensor)}

        tensors, images = sent(vars(self)), tuple(map(sent, self.images))
        if is_host(self.input_ids.device):  # for tables that stay on the host, and the positions in an image
            with_host_copy(tensors["input_ids"], self.input_ids)
            for on_device, on_host in zip(images, self.images, strict=True):
                for name, tensor in on_device.items():
                    with_host_copy(tensor, on_host[name])
        return self.with_fields(
            **tensors,
            images=images,
            sequence_columns=sent(self.sequence_columns),
            token_columns=sent(self.token_columns),
        )

    def with_fields(self, **changes: Any) -> "PackedBatch":
        """Like `dataclasses.replace`, but the derived fields are not computed again."""
        batch = copy.copy(self)
        vars(batch).update(changes)
        return batch


def _columns(given: Mapping[str, Any] | None, sizes: list[int], what: str) -> dict[str, torch.Tensor]:
    columns = {name: torch.as_tensor(values).detach() for name, values in (given or {}).items()}
    for name, values in columns.items():
        if not values.dim() or len(values) not in sizes:
            counts = " and ".join(map(str, sizes))
            raise UserError(f"The column '{name}' has shape {list(values.shape)}, and the batch has {counts} {what}.")
    return columns
