"""A corpus in the rows that `batch_size` counts, and the micro-batches that are made of them."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from memtune.config.schema import Config
from memtune.data.batch import IGNORED, PackedBatch
from memtune.data.corpus import Corpus
from memtune.data.packing import pack, share_out
from memtune.data.vision import ImageProcessor
from memtune.runtime import ranks


class PackedRows:
    """A row is as many samples as fit in `max_seq_len` tokens, or one sample if packing is off or it is longer."""

    def __init__(self, corpus: Corpus, config: Config, shuffle: bool, processor: ImageProcessor | None) -> None:
        self.corpus, self.processor = corpus, processor
        self.packed = config.dataset.packed and not corpus.has_images
        count = len(corpus.sample_tokens)
        order = np.random.default_rng(config.seed).permutation(count) if shuffle else np.arange(count)
        row_of = np.arange(count)
        if self.packed:
            row_of[order] = pack(corpus.sample_tokens[order], config.dataset.max_seq_len)
            _, first_samples = np.unique(row_of, return_index=True)
            row_of = np.argsort(np.argsort(first_samples))[row_of]  # number the rows by their first sample
        self.members = np.argsort(row_of, kind="stable")
        self.starts = np.concatenate([[0], np.cumsum(np.bincount(row_of))])
        self.tokens = np.bincount(row_of, corpus.sample_tokens).astype(np.int64)

    def __len__(self) -> int:
        return len(self.tokens)

    def _batch(self, samples: Sequence[int]) -> PackedBatch:
        corpus, sizes = self.corpus, self.corpus.sample_sizes[samples].tolist()
        starts = corpus.sample_starts[samples].tolist()
        indices = [index for start, size in zip(starts, sizes, strict=True) for index in range(start, start + size)]
        examples = [corpus[index] for index in indices]
        batch = PackedBatch.from_examples(examples, sizes).with_columns(corpus.columns(indices))
        if not (self.processor and corpus.has_images):
            return batch
        images = [
            self.processor.inputs(ids.tolist(), corpus.images(index))
            for (ids, _), index in zip(examples, indices, strict=True)
        ]
        return dataclasses.replace(batch, images=tuple(images))

    def _padding(self) -> PackedBatch:
        """A rank with no row must still take part in the collectives. A loss on samples is shown a real one."""
        if self.corpus.sample_sizes.max() > 1 or self.corpus.sources[0].columns:
            batch = self._batch([int(self.corpus.sample_tokens.argmin())])
        else:
            batch = PackedBatch.from_examples([([0, 0], [IGNORED, IGNORED])])
        return dataclasses.replace(batch, is_padding=True)

    def batches(self, rows: np.ndarray, batch_size: int, rows_per_rank: int) -> list[PackedBatch]:
        """This rank's share of a step's rows."""
        shares = share_out(self.tokens[rows].tolist(), ranks.world_size(), rows_per_rank)
        share, batches = rows[shares[ranks.rank()]], []
        for start in range(0, len(share), batch_size):
            spans = [self.members[self.starts[row] : self.starts[row + 1]] for row in share[start : start + batch_size]]
            batches.append(self._batch(np.concatenate(spans).tolist()))
        return batches or [self._padding()]
