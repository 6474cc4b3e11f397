"""The order of a run's steps. It follows from the config alone, so a resume needs only a position in it."""

import dataclasses
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from memtune.config.schema import SYNTHETIC, Config
from memtune.data.batch import IGNORED, PackedBatch
from memtune.data.corpus import Corpus, load_corpora, source_settings
from memtune.data.examples import Tally
from memtune.data.images import ImageProcessor, open_processor
from memtune.data.packing import pack, share_out
from memtune.data.template import ChatTemplate
from memtune.data.tokenizer import DEFAULT_TEMPLATE, load_tokenizer
from memtune.runtime import ranks
from memtune.runtime.description import read_settings, stated_vocabulary

Item = TypeVar("Item")


@dataclass(frozen=True)
class Step:
    number: int  # from 1
    batches: list[PackedBatch]  # this rank's micro-batches
    rows_done: int  # in all epochs, once this step is taken
    ends_epoch: bool


def _built_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """The same items. A thread builds each one while the caller works on the one before, so a GPU waits for none."""
    with ThreadPoolExecutor(1, "memtune-data") as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item


class Rows:
    """A corpus in rows: packed ones, or one example each."""

    def __init__(self, corpus: Corpus, config: Config, shuffle: bool, processor: ImageProcessor | None) -> None:
        self.corpus, self.config, self.processor = corpus, config, processor
        self.packed = config.dataset.packed and not corpus.has_images
        count = len(corpus)
        order = np.random.default_rng(config.seed).permutation(count) if shuffle else np.arange(count)
        row_of = np.arange(count)
        if self.packed:
            row_of[order] = pack(corpus.lengths[order], config.dataset.max_seq_len)
            first = np.unique(row_of, return_index=True)[1]
            row_of = np.argsort(np.argsort(first))[row_of]  # number the rows by their first example
        self.members = np.argsort(row_of, kind="stable")
        self.starts = np.concatenate([[0], np.cumsum(np.bincount(row_of))])
        self.tokens = np.bincount(row_of, corpus.lengths).astype(np.int64)

    def __len__(self) -> int:
        return len(self.tokens)

    def _batch(self, rows: np.ndarray) -> PackedBatch:
        indices = [index for row in rows for index in self.members[self.starts[row] : self.starts[row + 1]]]
        batch = PackedBatch.from_examples(examples := [self.corpus[index] for index in indices])
        if not (self.processor and self.corpus.has_images):
            return batch
        images = [
            self.processor.inputs(ids.tolist(), self.corpus.images(i))
            for (ids, _), i in zip(examples, indices, strict=True)
        ]
        return dataclasses.replace(batch, images=tuple(images))

    def batches(self, rows: np.ndarray) -> list[PackedBatch]:
        """This rank's share of a step's rows."""
        size = self.config.batch_size
        shares = share_out(self.tokens[rows].tolist(), ranks.count(), size * self.config.gradient_accumulation_steps)
        own = rows[shares[ranks.rank()]]
        batches = [self._batch(own[at : at + size]) for at in range(0, len(own), size)]
        # A rank with no row must still take part in the collectives. Its stand-in has no trained token.
        return batches or [PackedBatch.from_examples([([0, 0], [IGNORED, IGNORED])])]


class Data:
    """A run's data. Iterating gives the steps that remain, and `len` is the number of the last one.

    `tokenizer` replaces the model's own.
    """

    def __init__(self, config: Config, tokenizer: Any = None) -> None:
        self.config = config
        sources = [settings.source for settings, _ in source_settings(config.dataset)]
        sources += [config.validation.source] if config.validation and config.validation.source else []
        needs_tokenizer = set(sources) != {SYNTHETIC}
        processor = open_processor(config.model) if needs_tokenizer else None
        own_template = processor.chat_template if processor else None
        self.tokenizer: Any = load_tokenizer(config, tokenizer, own_template) if needs_tokenizer else tokenizer
        stated = stated_vocabulary(read_settings(config.model))
        self.vocabulary = len(self.tokenizer) if needs_tokenizer else stated
        training, validation = load_corpora(config, self.tokenizer, processor, self.vocabulary)
        if tokenizer is None and not config.dataset.special_tokens:
            # Some tokenizers come with a token or two beyond the model's table. Unless they occur, it need not grow.
            used = [source.vocabulary for corpus in (training, validation) if corpus for source in corpus.sources]
            self.vocabulary = min(self.vocabulary, max(stated, *used))
        self.training = Rows(training, config, config.shuffle, processor)
        self.held_out = Rows(validation, config, False, processor) if validation else None
        self.tally = Tally()
        for source in training.sources:
            self.tally.add(source.tally)
        self.has_default_template = bool(self.tally.counts["chat"]) and not self.tokenizer.chat_template
        if self.has_default_template:
            self.tokenizer.chat_template = DEFAULT_TEMPLATE
        self.end_token = ChatTemplate(self.tokenizer).end_token if self.tally.counts["chat"] else None
        self.steps_done = self.rows_done = 0
        self.ended = False  # a resumed run may have stopped early already

    @property
    def fingerprint(self) -> list[str]:
        return [source.key for source in self.training.corpus.sources]

    @property
    def rows_per_step(self) -> int:
        return self.config.batch_size * self.config.gradient_accumulation_steps * ranks.count()

    @property
    def rows_per_epoch(self) -> int:
        most = self.config.max_steps_per_epoch
        return min(len(self.training), most * self.rows_per_step) if most else len(self.training)

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.rows_per_epoch // self.rows_per_step)

    @property
    def most_tokens(self) -> int:
        """The most that a micro-batch can hold."""
        rows = [self.training, self.held_out] if self.held_out else [self.training]
        return max(int(np.sort(some.tokens)[-self.config.batch_size :].sum()) for some in rows)

    def __len__(self) -> int:
        if self.ended:
            return self.steps_done
        if self.config.max_steps:
            return self.config.max_steps
        epoch, done = divmod(self.rows_done, self.rows_per_epoch)
        if epoch >= self.config.epochs:
            return self.steps_done
        in_this_epoch = -(-(self.rows_per_epoch - done) // self.rows_per_step)
        return self.steps_done + in_this_epoch + (self.config.epochs - epoch - 1) * self.steps_per_epoch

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
            yield Step(number, self.training.batches(rows), rows_done, rows_done % count == 0)

    def validation(self) -> Iterator[list[PackedBatch]]:
        """The held-out examples, for `Engine.evaluate`."""
        return self.in_order(self.held_out) if self.held_out else iter(())

    def in_order(self, rows: Rows) -> Iterator[list[PackedBatch]]:
        starts = range(0, len(rows), self.rows_per_step)
        return _built_ahead(rows.batches(np.arange(at, min(at + self.rows_per_step, len(rows)))) for at in starts)
