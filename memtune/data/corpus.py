"""The examples of a run: sources mixed by weight, less those held out for validation."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from memtune.config.loading import with_options
from memtune.config.schema import SYNTHETIC, Config, DatasetConfig
from memtune.data.batch import IGNORED
from memtune.data.cache import tokenize
from memtune.data.examples import Example, Tally
from memtune.data.forms import COLUMNS
from memtune.errors import UserError, listing, notice, suggestion

_MIX_KEYS = ("source", "weight", "name", "split", "form", "columns", "max_rows", "encoding", "image_dir")


class Examples(Protocol):
    key: str
    vocabulary: int  # above every id in it
    files: set[Path]
    tally: Tally
    lengths: np.ndarray
    row_of: np.ndarray

    def example(self, index: int) -> Example: ...

    def images(self, index: int) -> list[Path]: ...


class Synthetic:
    """Full rows of random tokens, all trained."""

    def __init__(self, settings: DatasetConfig, vocabulary: int, seed: int) -> None:
        rows = settings.max_rows or 1024
        self.vocabulary, self.seed = vocabulary, seed
        self.key = f"{SYNTHETIC}-{rows}-{settings.max_seq_len}"
        self.lengths, self.row_of = np.full(rows, settings.max_seq_len), np.arange(rows)
        self.files: set[Path] = set()
        self.tally = Tally()
        self.tally.counts["rows"] = self.tally.forms["random tokens"] = rows

    def example(self, index: int) -> Example:
        length = self.lengths[index]
        return np.random.default_rng([self.seed, index]).integers(self.vocabulary, size=length), np.arange(length) > 0

    def images(self, index: int) -> list[Path]:
        return []


class Corpus:
    """Chosen examples of one or more sources. An example may be chosen more than once."""

    def __init__(self, parts: Sequence[tuple[Examples, np.ndarray]]) -> None:
        self.sources = [source for source, _ in parts]
        self.source_of = np.repeat(np.arange(len(parts)), [len(chosen) for _, chosen in parts])
        self.index_of = np.concatenate([chosen for _, chosen in parts])
        self.lengths = np.concatenate([source.lengths[chosen] for source, chosen in parts]).astype(np.int64)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Input ids, and labels that align with them."""
        ids, trained = self.sources[self.source_of[index]].example(int(self.index_of[index]))
        return ids, np.where(trained, ids, IGNORED)

    def images(self, index: int) -> list[Path]:
        return self.sources[self.source_of[index]].images(int(self.index_of[index]))

    @property
    def has_images(self) -> bool:
        return any(source.tally.counts["images"] for source in self.sources)


def source_settings(dataset: DatasetConfig) -> list[tuple[DatasetConfig, float | None]]:
    """Each source's own settings and weight."""
    found = []
    for number, entry in enumerate(dataset.mix or [{"source": dataset.source}]):
        where = f"dataset.mix[{number}]"
        for key in entry.keys() - _MIX_KEYS:
            raise UserError(f"{where} has the unknown key '{key}'.{suggestion(key, _MIX_KEYS)}")
        weight = entry.get("weight")
        if not entry.get("source"):
            raise UserError(f"{where} needs a source.")
        if weight is not None and not (isinstance(weight, int | float) and 0 < weight < math.inf):
            raise UserError(f"{where}.weight is {weight!r}. Use a number above 0.")
        own = {key: value for key, value in entry.items() if key != "weight"}
        settings = with_options(dataset, {"mix": [], **own}, where) if dataset.mix else dataset
        for column in settings.columns.keys() - COLUMNS:
            raise UserError(
                f"dataset.columns: '{column}' is not one of memtune's columns.{suggestion(column, COLUMNS)} "
                "Put memtune's name first and yours second, as in {instruction: my_question}."
            )
        found.append((settings, weight))
    if len({weight is None for _, weight in found}) > 1:
        raise UserError("Give every source in dataset.mix a weight, or none of them.")
    return found


def _open(settings: DatasetConfig, tokenizer: Any, processor: Any, vocabulary: int, seed: int) -> Examples:
    if settings.source == SYNTHETIC:
        return Synthetic(settings, vocabulary, seed)
    cache = tokenize(settings, tokenizer, processor)
    if not len(cache.lengths):
        counts = cache.tally.counts
        cause = cache.tally.first_skipped or "it has no rows"
        if counts["dropped"]:
            cause = f"in all {counts['dropped']} rows, no trained token is within dataset.max_seq_len={settings.max_seq_len}"
        raise UserError(f"{settings.source} gives nothing to train on: {cause}.")
    for ours, theirs in settings.columns.items():
        if not cache.tally.mapped_columns[ours]:
            unused = cache.tally.unused_columns
            raise UserError(f"dataset.columns: {settings.source} has no column '{theirs}'.{suggestion(theirs, unused)}")
    for path in (path for index in range(len(cache.lengths) * bool(processor)) for path in cache.images(index)):
        if not path.is_file():
            raise UserError(f"{settings.source} names the image {path}, which is gone. Put it back, or remove its row.")
    return cache


def load_corpora(config: Config, tokenizer: Any, processor: Any, vocabulary: int) -> tuple[Corpus, Corpus | None]:
    """The training examples, and the validation examples if there are any."""
    sources, held = source_settings(config.dataset), config.validation
    training, validation = [], []
    for settings, _ in sources:
        source = _open(settings, tokenizer, processor, vocabulary, config.seed)
        chosen = np.arange(len(source.lengths))
        if held and held.share:
            # Whole rows are held out, and the same ones whatever the seed, so that runs can be compared.
            rows = np.random.default_rng(0).permutation(np.unique(source.row_of))
            count = max(1, round(len(rows) * held.share))
            if count >= len(rows):
                raise UserError(f"validation.share={held.share} leaves no row of {settings.source} to train on.")
            is_held = np.isin(source.row_of, rows[:count])
            validation.append((source, chosen[is_held]))
            chosen = chosen[~is_held]
        training.append((source, chosen))
    if held and not held.share:
        name, split = (held.source, "train") if held.source else (config.dataset.source, config.dataset.split)
        dataset = dataclasses.replace(config.dataset, mix=[], source=name, split=held.split or split)
        source = _open(dataset, tokenizer, processor, vocabulary, config.seed + 1)
        validation.append((source, np.arange(len(source.lengths))))
        if shared := sorted(str(file) for other, _ in training for file in other.files & source.files):
            notice(
                f"The validation data is also trained on, so its loss will look better than it is: {listing(shared)}."
            )
    if weights := [weight for _, weight in sources if weight]:
        # Examples come in the proportions of the weights. Sources are repeated, so that none loses an example.
        unit = max(len(chosen) / weight for (_, chosen), weight in zip(training, weights, strict=True))
        for at, ((source, chosen), weight) in enumerate(zip(training, weights, strict=True)):
            extra = np.resize(
                np.random.default_rng(config.seed).permutation(chosen), round(unit * weight) - len(chosen)
            )
            training[at] = source, np.concatenate([chosen, extra])
    return Corpus(training), Corpus(validation) if validation else None
