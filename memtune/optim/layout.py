"""Dividing the trained parameters into buckets: the amounts that are stepped, offloaded and saved at a time.

A large tensor is cut into pieces. A checkpoint always holds the same pieces, whatever wrote it. A GPU, where each call
costs more than its arithmetic, steps several neighbours as one joined piece.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from memtune.config.components import accepts
from memtune.config.patterns import matches, select
from memtune.config.schema import Config
from memtune.errors import UserError, notice
from memtune.optim.kinds import OptimizerKind
from memtune.optim.rounding import BLOCK, rows_for
from memtune.runtime.device import HOST

# Where checkpoints cut a tensor. It is a multiple of every library's block size, so that pieces are quantised just as
# the whole tensor would be.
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
    joins: int = 1  # how many of a checkpoint's pieces it is made of

    @property
    def size(self) -> int:
        return self.stop - self.start

    def of(self, local: torch.Tensor) -> torch.Tensor:
        """This piece of the rank's own part of the parameter, or of its gradient."""
        first = self.start - self.shard.rows.start * math.prod(self.shard.shape[1:])
        return local.view(-1)[first : first + self.size]

    def parts(self) -> list["Piece"]:
        """The pieces that a checkpoint holds for this one. They are all the same size."""
        each = self.size // self.joins
        starts = range(self.start, self.stop, each)
        return [dataclasses.replace(self, start=start, stop=start + each, joins=1) for start in starts]


def state_bytes(piece: Piece, kind: OptimizerKind) -> int:
    size = rows_for(piece.size) * BLOCK if kind.library == "memtune" else piece.size
    if piece.full_precision or (kind.library == "torchao" and (size < 4096 or size % 128)):
        each = 4.0
    elif kind.low_bit:
        each = (kind.bits or 8) / 8 + 4 / (128 if kind.bits == 4 else 256)  # and an fp32 scale for each block
    else:
        each = kind.bits / 8 if kind.bits else piece.shard.dtype.itemsize
    return math.ceil(size * each * kind.moments)


def _bucket_capacity(kind: OptimizerKind, device: torch.device) -> int:
    """In elements. On a GPU, memtune's optimizers take any matrix of an 8B model's block at once. Other libraries'
    take half of that, since they work on fp32 copies."""
    if device.type == "cpu":
        return BUCKET_ELEMENTS
    return BUCKET_ELEMENTS * (8 if kind.library == "memtune" else 4)


def _joined(pieces: Iterable[Piece], capacity: int) -> list[Piece]:
    """One tensor's pieces, with full-sized neighbours joined. A remainder stays apart: its state may have another form."""
    joined: list[Piece] = []
    for piece in pieces:
        if joined and piece.size == BUCKET_ELEMENTS and joined[-1].size + piece.size <= capacity:
            joined[-1] = dataclasses.replace(joined[-1], stop=piece.stop, joins=joined[-1].joins + 1)
        else:
            joined.append(piece)
    return joined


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


def divide(
    units: Mapping[str, Sequence[Shard]], kind: OptimizerKind, config: Config, device: torch.device = HOST
) -> dict[str, list[list[Piece]]]:
    """Each unit's buckets, for an optimizer that steps on `device`."""
    names = [name for shards in units.values() for shard in shards for name in (shard.name, shard.alias) if name]
    select(names, config.full_precision_params, "full_precision_params")
    select(names, [group["match"] for group in config.param_groups], "param_groups")
    if config.min_size_for_low_bit != Config().min_size_for_low_bit and not kind.low_bit:
        notice(f"min_size_for_low_bit does nothing here: {kind.component.__name__} has no low-bit state.")
    capacity = _bucket_capacity(kind, device)
    largest_piece = capacity if kind.joinable else BUCKET_ELEMENTS
    pieces = {
        unit: [piece for shard in shards for piece in _joined(_pieces(shard, kind, config), largest_piece)]
        for unit, shards in units.items()
    }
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
                    room = capacity
                buckets[unit][-1].append(piece)
                room -= piece.size
    return buckets
