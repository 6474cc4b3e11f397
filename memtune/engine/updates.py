"""Applying the optimizer a bucket at a time, wherever its state rests and whichever processor steps."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from memtune.config.schema import Config
from memtune.engine.savers import Savers
from memtune.engine.state_queue import StateQueue
from memtune.engine.store import Tensors, open_store
from memtune.engine.units import Unit, Units
from memtune.optim.bucket import Bucket
from memtune.optim.kinds import OptimizerKind
from memtune.optim.layout import Piece, divide
from memtune.optim.lost_updates import LostUpdates
from memtune.runtime import ranks
from memtune.runtime.device import HOST
from memtune.runtime.link import Link, Transfer


class Updates:
    def __init__(
        self, units: Units, kind: OptimizerKind, config: Config, savers: Savers, link: Link, folder: Path
    ) -> None:
        self.link = link
        self.device = HOST if savers.step_on_host else link.device
        shards = {unit.name: unit.shards(ranks.rank(), ranks.count()) for unit in units.all}
        divided = divide(shards, kind, config, self.device)
        self.buckets = {
            unit: [Bucket(f"{unit}-{index}", pieces, kind, config) for index, pieces in enumerate(some)]
            for unit, some in divided.items()
        }
        self.queue = StateQueue(units, divided, kind, self.device)
        self.keys = [bucket.key for unit in units.backward_order for bucket in self.buckets.get(unit.name, [])]
        state_link = Link(HOST) if savers.step_on_host else link
        self.store = open_store(savers.state, state_link, folder, window=self.queue.window)
        self.staging: dict[int, torch.Tensor] = {}
        self.lost = LostUpdates(config, kind, [piece for bucket in self for piece in bucket.pieces])

    def __iter__(self) -> Iterator[Bucket]:
        return (bucket for some in self.buckets.values() for bucket in some)

    def prefetch(self, unit: Unit, first: int = 0) -> None:
        """Start reading the state of the unit's bucket number `first`, and of those that are stepped after it."""
        for place in self.queue.read_ahead(self.queue.starts[unit.name] + first):
            self.store.prefetch(self.keys[place])

    def step(self, unit: Unit, weights: Tensors, gradients: Tensors, rate: float, step: int) -> None:
        buckets = self.buckets.get(unit.name, [])
        unused = {piece.shard.name for bucket in buckets for piece in bucket.pieces} - gradients.keys()
        for name in unused:  # a stand-in for the copies; the optimizer skips it, as in a plain loop
            gradients[name] = torch.zeros_like(weights[name])
        work = [[_slices(bucket.pieces, tensors) for tensors in (weights, gradients)] for bucket in buckets]
        visiting = bool(work) and work[0][0][0].device != self.device
        arriving = self._download(0, *work[0]) if visiting else None
        for index, bucket in enumerate(buckets):
            self.prefetch(unit, index)
            own_weights, own_gradients = work[index]
            if arriving:
                transfer, own_weights, own_gradients = arriving
                transfer.synchronize()
                arriving = self._download(index + 1, *work[index + 1]) if index + 1 < len(work) else None
            with self.lost.around(bucket.pieces, own_weights, own_gradients, rate):
                state = bucket.step(own_weights, own_gradients, self.store.take(bucket.key), rate, step, unused)
                self.store.put(bucket.key, state)
                del state
            if visiting:
                # The wait also holds back the next download into this buffer.
                self.link.copy(list(zip(work[index][0], own_weights, strict=True))).wait()

    def _download(self, index: int, weights: list, gradients: list) -> tuple[Transfer, list, list]:
        """Copy a bucket to one of two host buffers, so that the next one arrives while this one is stepped."""
        tensors, start, copies = weights + gradients, 0, []
        sizes = [-(-tensor.nbytes // 64) * 64 for tensor in tensors]
        if len(self.staging.get(index % 2, ())) < sum(sizes):
            self.staging[index % 2] = self.link.host_buffer(sum(sizes))
        for tensor, size in zip(tensors, sizes, strict=True):
            copies.append(self.staging[index % 2][start : start + tensor.nbytes].view(tensor.dtype))
            start += size
        return self.link.copy(list(zip(copies, tensors, strict=True))), copies[: len(weights)], copies[len(weights) :]


def _slices(pieces: Sequence[Piece], tensors: Tensors) -> list[torch.Tensor]:
    return [piece.of(tensors[piece.shard.name]) for piece in pieces]
