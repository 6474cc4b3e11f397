"""The order of a run's steps. It follows from the config alone, so a resume needs only a position in it."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from memtune.config.schema import Config
from memtune.data.batching.batch import PackedBatch
from memtune.data.batching.packed_rows import PackedRows
from memtune.data.prepared import PreparedData
from memtune.data.row_format import RowFormat
from memtune.data.rows.editing import ToSample
from memtune.runtime import ranks

Item = TypeVar("Item")


@dataclass(frozen=True)
class Step:
    number: int  # from 1
    batches: list[PackedBatch]  # this rank's micro-batches
    rows_done: int  # in all epochs, once this step is taken
    ends_epoch: bool


def _built_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """Prefetch one item on a thread while the caller works on the one before, so that a GPU never waits for data."""
    with ThreadPoolExecutor(1, "memtune-data") as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item


class StepLoader(PreparedData):
    """Iterating gives the steps that remain, and `len` is the number of the last one."""

    def __init__(
        self, config: Config, row_format: RowFormat, tokenizer: Any, rows: Any, to_sample: ToSample | None
    ) -> None:
        super().__init__(config, row_format, tokenizer, rows, to_sample)
        self.batch_size = config.batch_size
        self.steps_done = self.rows_done = 0
        self.ended = self.shares_prefixes = self.regroups = False

    def continue_from(self, steps_done: int, rows_done: int, ended: bool) -> None:
        """Go to where a checkpoint was saved. `ended` says that the run had stopped early by then."""
        self.steps_done, self.rows_done, self.ended = steps_done, rows_done, ended

    def set_batch_size(self, batch_size: int) -> None:
        """Cut each step into micro-batches of another size. The steps keep their rows."""
        self.batch_size = batch_size

    def set_sharing(self, shares_prefixes: bool, regroups: bool) -> None:
        """Say whether the engine shares prefixes, and whether a step's micro-batches may be regrouped to suit that."""
        self.shares_prefixes, self.regroups = shares_prefixes, shares_prefixes and regroups

    def _rows_at_once(self, rows: PackedRows) -> int:
        if rows.by_example:
            return self.config.examples_per_step
        return self.config.batch_size * self.config.gradient_accumulation_steps * ranks.world_size()

    def _rows_on_a_rank(self, rows: PackedRows) -> int:
        return -(-self._rows_at_once(rows) // ranks.world_size())

    @property
    def rows_per_step(self) -> int:
        return self._rows_at_once(self.training)

    def most_micro_batches(self, batch_size: int) -> int:
        """The most that a rank can have in a step."""
        return self.training.most_micro_batches(self._rows_on_a_rank(self.training), batch_size)

    @property
    def rows_per_epoch(self) -> int:
        max_steps = self.config.max_steps_per_epoch
        return min(len(self.training), max_steps * self.rows_per_step) if max_steps else len(self.training)

    @property
    def steps_per_epoch(self) -> int:
        return self._steps_for(self.rows_per_epoch)

    @property
    def max_tokens(self) -> int:
        """The most tokens that a micro-batch can have to compute."""
        return self.max_tokens_at(self.batch_size)

    def max_tokens_at(self, batch_size: int) -> int:
        return max(self._max_tokens_of(rows, batch_size) for rows in (self.training, self.held_out) if rows)

    def _max_tokens_of(self, rows: PackedRows, batch_size: int) -> int:
        on_a_rank = self._rows_on_a_rank(rows)
        unshared = rows.max_tokens_in_micro_batch(batch_size, on_a_rank)
        if (shape := self.row_format.shape).turns:
            return batch_size * shape.answers * self.config.dataset.max_seq_len
        if shape.answers:  # `unshared` then counts only prompts
            answers = batch_size * shape.answers * shape.answer_tokens
            return answers + unshared * (1 if self.shares_prefixes else shape.answers)
        if not self.shares_prefixes:
            return unshared
        return min(unshared, rows.max_tokens_in(on_a_rank if self.regroups or rows.by_example else batch_size, True))

    @property
    def longest_row(self) -> int:
        """The tokens in the longest packed row. That exceeds `max_seq_len` only for a sample of several sequences."""
        sides = filter(None, (self.training, self.held_out))
        longest = max(rows.max_tokens_in_micro_batch(1, self._rows_on_a_rank(rows)) for rows in sides)
        shape = self.row_format.shape
        if shape.turns:
            return shape.answers * self.config.dataset.max_seq_len
        return shape.answers * (longest + shape.answer_tokens) if shape.answers else longest

    def __len__(self) -> int:
        if self.ended:
            return self.steps_done
        if self.config.max_steps:
            return self.config.max_steps
        last_row = max(1, round(self.config.epochs * self.rows_per_epoch))
        if self.rows_done >= last_row:
            return self.steps_done
        (epoch, done), (last_epoch, rest) = (divmod(rows, self.rows_per_epoch) for rows in (self.rows_done, last_row))
        if epoch == last_epoch:
            return self.steps_done + self._steps_for(rest - done)
        whole_epochs = (last_epoch - epoch - 1) * self.steps_per_epoch
        return self.steps_done + self._steps_for(self.rows_per_epoch - done) + whole_epochs + self._steps_for(rest)

    def _steps_for(self, rows: int) -> int:
        return -(-rows // self.rows_per_step)

    def step_after(self, steps_done: int, rows_done: int) -> Step:
        """Returns the step that follows this position in the data, without its batches."""
        rows_done += min(self.rows_per_step, self.rows_per_epoch - rows_done % self.rows_per_epoch)
        return Step(steps_done + 1, [], rows_done, rows_done % self.rows_per_epoch == 0)

    def __iter__(self) -> Iterator[Step]:
        return _built_ahead(self._steps())

    def _steps(self) -> Iterator[Step]:
        count, rows_done, order = self.rows_per_epoch, self.rows_done, None
        for number in range(self.steps_done + 1, len(self) + 1):
            epoch, start = divmod(rows_done, count)
            if order is None or start == 0:
                shuffled = np.random.default_rng([self.config.seed, epoch]).permutation(len(self.training))
                order = shuffled[:count] if self.config.shuffle else np.arange(count)
            rows = order[start : start + self.rows_per_step]  # an epoch's last step takes what is left
            rows_done += len(rows)
            yield Step(number, self._batches(self.training, rows, self.regroups), rows_done, rows_done % count == 0)

    def _batches(self, rows: PackedRows, chosen: np.ndarray, regroups: bool = False) -> list[PackedBatch]:
        return rows.batches(chosen, self.batch_size, self._rows_on_a_rank(rows), regroups)

    def validation(self) -> Iterator[list[PackedBatch]]:
        """The held-out examples, for `Engine.evaluate`."""
        return self.in_order(self.held_out) if self.held_out else iter(())

    def in_order(self, rows: PackedRows) -> Iterator[list[PackedBatch]]:
        count = self._rows_at_once(rows)
        starts = range(0, len(rows), count)
        return _built_ahead(self._batches(rows, np.arange(at, min(at + count, len(rows)))) for at in starts)
