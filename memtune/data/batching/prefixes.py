"""Shared prefixes: tokens that start several examples of a micro-batch are computed once.

The examples form a prefix tree, and sorting them walks it. Each example then shares its longest prefix with the one before
it, and adds one *run* of new tokens.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from memtune.data.batching.batch import PackedBatch

MIN_SHARED = 4  # tokens. Fewer, as BOS alone, would not repay the gathering of keys.
MIN_SAVING = 0.02  # of a micro-batch's tokens, for the same reason
MAX_GROWTH = 8  # a regrouped micro-batch never holds more than this many times the tokens that it may compute


@dataclass(frozen=True, kw_only=True)
class PrefixTree(PackedBatch):
    """A batch as a model computes it. `lengths` are those of the runs, and a run's keys are its example's tokens so far."""

    key_lengths: tuple[int, ...]  # for each run
    cu_key_lengths: torch.Tensor  # [runs + 1], the running sum of `key_lengths`, in int32
    key_rows: torch.Tensor  # [keys]: which of the tree's tokens each key is
    run_rows: torch.Tensor  # [tokens]: where each token is among the keys of its own run
    rows: torch.Tensor  # [the examples' tokens]: which of the tree's tokens each one is
    parents: tuple[int, ...] = ()  # for each run: which of the tree's tokens comes before its first, or -1 if none does

    def earlier_rows(self, count: int) -> torch.Tensor:
        """[tokens, count]: the tokens that come just before each one in its example, the oldest first. -1 where it has none."""
        back = torch.arange(count, 0, -1, device=self.positions.device)
        rows = self.key_rows[(self.run_rows[:, None] - back).clamp(min=0)]
        return torch.where(self.positions[:, None] >= back, rows, -1)


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """The length of the prefix that two examples will share."""
    count = min(len(first), len(second))
    differs = np.append(first[:count] != second[:count], True)
    length = int(differs.argmax())
    return length if length >= MIN_SHARED else 0


def _walk(examples: Sequence[np.ndarray]) -> Iterator[tuple[int, int]]:
    """Each example's index in sorted order, with the length that it shares with the one before."""
    order = sorted(range(len(examples)), key=lambda index: examples[index].tobytes())
    yield order[0], 0
    for before, index in itertools.pairwise(order):
        yield index, common_length(examples[before], examples[index])


def _tree_tokens(examples: Sequence[np.ndarray]) -> int:
    return sum(len(examples[index]) - shared for index, shared in _walk(examples))


def _pays(tree_tokens: int, tokens: int) -> bool:
    return tree_tokens <= (1 - MIN_SAVING) * tokens


def computed_tokens(examples: Sequence[np.ndarray]) -> int:
    """Returns how many tokens a micro-batch of these examples computes, with prefixes shared if that saves enough."""
    in_tree, tokens = _tree_tokens(examples), sum(map(len, examples))
    return in_tree if _pays(in_tree, tokens) else tokens


def examples_of(batch: PackedBatch) -> list[np.ndarray]:
    return np.split(batch.input_ids.cpu().numpy(), np.cumsum(batch.lengths)[:-1])


def prefix_tree(batch: PackedBatch) -> PrefixTree | None:
    """Returns the batch with its shared prefixes merged, or None if it has images or its examples share too little."""
    if batch.images or len(batch.lengths) < 2:
        return None
    # A recipe may have set the positions, so two tokens are the same only if those are too.
    examples = np.split((batch.input_ids + (batch.positions << 32)).cpu().numpy(), np.cumsum(batch.lengths)[:-1])
    starts = [0, *itertools.accumulate(batch.lengths)]
    tree_index = np.empty(batch.tokens, np.int64)
    runs, keys, parents, path, count = [], [], [], tree_index[:0], 0
    for index, shared in _walk(examples):
        start, stop = starts[index], starts[index + 1]
        new = stop - start - shared
        tree_index[start:stop] = path = np.concatenate([path[:shared], np.arange(count, count + new)])
        if new:
            runs.append(np.arange(start + shared, stop))
            keys.append(path)
            parents.append(int(path[shared - 1]) if shared else -1)
            count += new
    if not _pays(count, batch.tokens):
        return None
    kept, key_ends = torch.from_numpy(np.concatenate(runs)), np.cumsum([len(path) for path in keys])
    key_index = [np.arange(end - len(run), end) for run, end in zip(runs, key_ends, strict=True)]
    return PrefixTree(
        input_ids=batch.input_ids.cpu()[kept],
        positions=batch.positions.cpu()[kept],
        lengths=tuple(map(len, runs)),
        trained_rows=torch.from_numpy(tree_index)[batch.trained_rows.cpu()],
        targets=batch.targets.cpu(),
        key_lengths=tuple(map(len, keys)),
        cu_key_lengths=torch.tensor([0, *key_ends], dtype=torch.int32),
        key_rows=torch.from_numpy(np.concatenate(keys)),
        run_rows=torch.from_numpy(np.concatenate(key_index)),
        rows=torch.from_numpy(tree_index),
        parents=tuple(parents),
    )


class Level(NamedTuple):
    """Stretches of a tree's tokens in which nothing forks, and which all have the same number of forks before them."""

    rows: list[range]
    parents: list[
        int
    ]  # for each: the index of the stretch that it continues, in the level before. Empty in the first level.


def levels_of(tree: PrefixTree) -> list[Level]:
    """The tree, for a layer that carries a state along its tokens. Each level starts from states that the one before ends with."""
    run_starts = [0, *itertools.accumulate(tree.lengths)]
    parent_of_run = dict(zip(run_starts, tree.parents, strict=False))
    bounds = sorted({*run_starts, *(parent + 1 for parent in tree.parents)})
    levels, ending_at = (
        list[Level](),
        dict[int, tuple[int, int]](),
    )  # a last token's level, and its stretch's index there
    for start, stop in itertools.pairwise(bounds):
        depth, parent = ending_at.get(parent_of_run.get(start, start - 1), (-1, None))
        if depth + 1 == len(levels):
            levels.append(Level([], []))
        level = levels[depth + 1]
        ending_at[stop - 1] = depth + 1, len(level.rows)
        level.rows.append(range(start, stop))
        if parent is not None:
            level.parents.append(parent)
    return levels


@dataclass(frozen=True)
class SampleTokens:
    number: int
    examples: list[np.ndarray]
    trained: int

    @property
    def tokens(self) -> int:
        return sum(map(len, self.examples))


def _computed(samples: Iterable[SampleTokens]) -> int:
    return computed_tokens([example for sample in samples for example in sample.examples])


def regroup(groups: list[list[SampleTokens]], growth: float) -> list[list[SampleTokens]]:
    """A step's micro-batches, arranged so that samples which start alike are together, if that computes fewer tokens.

    There are no more of them than before, and none computes or trains more tokens than the largest had, or holds more
    than `growth` times as many.
    """
    capacity = max(sum(sample.tokens for sample in group) for group in groups)
    samples = sorted(itertools.chain(*groups), key=lambda sample: min(ids.tobytes() for ids in sample.examples))
    regrouped: list[list[SampleTokens]] = []
    computed = trained = tokens = 0
    for sample in samples:
        new = capacity + 1
        if regrouped:  # it shares at least what it does with the sample before it
            before = regrouped[-1][-1].examples
            new = _tree_tokens(before + sample.examples) - _tree_tokens(before)
        computed, trained, tokens = computed + new, trained + sample.trained, tokens + sample.tokens
        if max(computed, trained) > capacity or tokens > growth * capacity:
            regrouped.append([])
            computed, trained, tokens = _tree_tokens(sample.examples), sample.trained, sample.tokens
        regrouped[-1].append(sample)
    sizes = list(map(_computed, regrouped))
    is_better = len(regrouped) <= len(groups) and max(sizes) <= capacity and sum(sizes) < sum(map(_computed, groups))
    return regrouped if is_better else groups
