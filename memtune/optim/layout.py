"""Dividing the trained parameters into buckets: the amounts that are stepped, offloaded and saved at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from memtune.config.components import accepts
from memtune.config.patterns import matches, select
from memtune.config.schema import Config
from memtune.errors import UserError, notice
from memtune.optim.kinds import OptimizerKind

# A multiple of every library's block size, so slices are quantised just as the whole tensor would be.
BUCKET_ELEMENTS = 1 << 23


@dataclass(frozen=True)
class Shard:
    """The rows of a trained parameter that this rank holds."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    rows: range
    alias: str = ""  # its other name, when it is tied


@dataclass(frozen=True)
class Piece:
    """Elements `start` to `stop` of a flattened parameter."""

    shard: Shard
    start: int
    stop: int
    options: tuple[tuple[str, Any], ...]  # optimizer arguments of its own
    full_precision: bool

    @property
    def size(self) -> int:
        return self.stop - self.start

    def of(self, local: torch.Tensor) -> torch.Tensor:
        """This piece of the rank's own part of the parameter, or of its gradient."""
        first = self.start - self.shard.rows.start * math.prod(self.shard.shape[1:])
        return local.view(-1)[first : first + self.size]


def _pieces(shard: Shard, kind: OptimizerKind, config: Config) -> Iterator[Piece]:
    def is_named(pattern: str) -> bool:
        return matches(shard.name, pattern) or matches(shard.alias, pattern)

    options: dict[str, Any] = {}
    if len(shard.shape) < 2 and accepts(kind.component, "weight_decay"):  # norms, biases and DoRA's magnitudes
        options["weight_decay"] = 0.0
    for group in config.param_groups:
        if is_named(group["match"]):
            options |= {key: tuple(v) if isinstance(v, list) else v for key, v in group.items() if key != "match"}
    small = kind.low_bit and math.prod(shard.shape) < config.min_size_for_low_bit
    full_precision = small or any(map(is_named, config.full_precision_params))
    first, last = (row * math.prod(shard.shape[1:]) for row in (shard.rows.start, shard.rows.stop))
    # A short remainder joins the slice before it: alone, a library might find it too small to quantise.
    cuts = range(first + BUCKET_ELEMENTS, last - BUCKET_ELEMENTS // 8, BUCKET_ELEMENTS) if kind.elementwise else ()
    for start, stop in zip([first, *cuts], [*cuts, last], strict=True):
        if stop > start:
            yield Piece(shard, start, stop, tuple(options.items()), full_precision)


def divide(units: Mapping[str, Sequence[Shard]], kind: OptimizerKind, config: Config) -> dict[str, list[list[Piece]]]:
    """Each unit's buckets. No saver has a say in this, so savers may change between a save and a resume."""
    names = [name for shards in units.values() for shard in shards for name in (shard.name, shard.alias) if name]
    select(names, config.full_precision_params, "full_precision_params")
    select(names, [group["match"] for group in config.param_groups], "param_groups")
    if config.min_size_for_low_bit != Config().min_size_for_low_bit and not kind.low_bit:
        notice(f"min_size_for_low_bit does nothing here: {kind.component.__name__} has no low-bit state.")
    pieces = {unit: [p for shard in shards for p in _pieces(shard, kind, config)] for unit, shards in units.items()}
    if not kind.separable:
        if config.full_precision_params:
            raise UserError(f"{kind.component.__name__} sets its own state's type. Remove full_precision_params.")
        return {next(iter(units)): [[piece for some in pieces.values() for piece in some]]}
    buckets: dict[str, list[list[Piece]]] = {unit: [] for unit in units}
    for unit, some in pieces.items():
        for full_precision in (False, True):
            room = 0
            for piece in (piece for piece in some if piece.full_precision == full_precision):
                if piece.size > room:
                    buckets[unit].append([])
                    room = BUCKET_ELEMENTS
                buckets[unit][-1].append(piece)
                room -= piece.size
    return buckets
