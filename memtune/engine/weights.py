"""Where a unit's weights are between uses: on the device, or in a store. `sharding.py` adds: spread over ranks."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from memtune.engine.savers import Savers
from memtune.engine.store import Store
from memtune.engine.units import Unit, Units
from memtune.runtime.tensors import Tensors, TensorSource


def resident_indices(count: int, blocks: int, recomputed: int) -> list[int]:
    """Which `count` blocks stay on the device: those that keep their graphs, and others that are evenly spaced among the
    first `recomputed`, so that they can hide the transfers."""
    others = count - (blocks - recomputed)
    return [number * recomputed // others for number in range(others)] + list(range(recomputed, blocks))


class ResidentWeights:
    prefetch_allocates = False  # whether a unit takes its memory from the moment that it is prefetched

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.held: set[Unit] = set()  # units that `release` leaves on the device for now

    @property
    def reduces_late(self) -> bool:
        """Whether a unit's gradient is still being reduced during the next unit's backward pass."""
        return False

    def load(self, unit: Unit, source: TensorSource) -> None:
        unit.bind({name: source.read(name, range(len(t)), t.dtype).to(self.device) for name, t in unit.shapes.items()})

    def finish_loading(self) -> None:
        """Called once, after every unit has been loaded."""

    def is_away(self, unit: Unit) -> bool:
        """Whether the unit's weights must be fetched for each use."""
        return False

    @contextlib.contextmanager
    def holding(self, units: Sequence[Unit]) -> Iterator[None]:
        """In this context these units stay on the device. Their weights must not be changed."""
        try:
            for unit in units:
                self.fetch(unit)
                self.held.add(unit)
            yield
        finally:
            self.held.clear()
            for unit in units:
                self.release(unit)

    def prefetch(self, unit: Unit) -> None:
        """Start what `fetch` will wait for."""

    def fetch(self, unit: Unit) -> None:
        """Make the unit ready to run."""

    def release(self, unit: Unit, changed: bool = False) -> None:
        """Let the unit's weights leave the device, and keep its gradients. `changed` says that the weights were stepped."""

    def expect_backward(self, unit: Unit, last: bool) -> None:
        """Announce a backward pass through the unit, and whether that completes its gradient."""

    def prefetch_local(self, unit: Unit) -> None:
        """Start what `local` will wait for."""

    def local(self, unit: Unit) -> Tensors:
        """This rank's part of each tensor that trains, and perhaps of the others, to read or change until `release`."""
        return {name: unit.parameter(name).detach() for name in unit.shapes}

    def whole(self, unit: Unit, name: str) -> torch.Tensor:
        """One unsharded parameter of the unit, which is valid until `release`."""
        self.fetch(unit)
        return self.local(unit)[name]

    def take_gradients(self, unit: Unit) -> Tensors:
        """Remove this rank's part of each gradient from the unit, and return them."""
        gradients = {}
        for name in unit.trained:
            parameter = unit.parameter(name)
            if parameter.grad is not None:
                gradients[name], parameter.grad = parameter.grad, None
        return gradients


class StreamedWeights(ResidentWeights):
    """Only the running unit and the next one are on the device, besides the `resident` blocks.

    While resident blocks run, the next unit that is streamed is already on its way.
    """

    prefetch_allocates = True

    def __init__(self, device: torch.device, store: Store, units: Units, savers: Savers) -> None:
        super().__init__(device)
        self.store, self.units, self.blocks = store, units, list(units.blocks)
        indices = resident_indices(savers.resident_blocks, len(self.blocks), savers.recomputed_blocks)
        self.resident = {self.blocks[index] for index in indices}
        self._trained_alone: dict[Unit, Tensors] = {}  # of units that are being stepped or saved
        self._running = -1  # the index of the block that was last fetched
        self.present: set[Unit] = set()
        self.gradients: dict[Unit, Tensors] = {}

    def load(self, unit: Unit, source: TensorSource) -> None:
        super().load(unit, source)
        self.present.add(unit)
        if unit in self.resident:
            return
        self.store.put(
            (unit.name, "frozen"), {name: unit.parameter(name) for name in unit.shapes.keys() - unit.trained}
        )
        self.release(unit, changed=True)
        self.store.flush()

    def is_away(self, unit: Unit) -> bool:
        return unit not in self.resident and unit not in self.held

    def prefetch(self, unit: Unit) -> None:
        if not self.is_away(unit) and unit in self.blocks:
            index = self.blocks.index(unit)
            to_come = [*self.blocks[index:], self.units.head] if index == self._running + 1 else self.blocks[index::-1]
            unit = next((block for block in to_come if self.is_away(block)), unit)
        if unit not in self.present:
            # Frozen and trained tensors have a slot each, so that an update moves only the trained ones.
            self.store.prefetch((unit.name, "frozen"))
            self.store.prefetch((unit.name, "trained"))

    def prefetch_local(self, unit: Unit) -> None:
        if unit not in self.present:
            self.store.prefetch((unit.name, "trained"))

    def local(self, unit: Unit) -> Tensors:
        if unit in self.present:
            return super().local(unit)
        if unit not in self._trained_alone:
            self._trained_alone[unit] = self.store.take((unit.name, "trained"))
        return self._trained_alone[unit]

    def fetch(self, unit: Unit) -> None:
        before, self._running = self._running, self.blocks.index(unit) if unit in self.blocks else -1
        if (before, self._running) == (1, 0) and unit in self.resident and self.units.embedding not in self.present:
            self.store.prefetch((self.units.embedding.name, "frozen"))  # the backward pass is ending, so it is next
        if unit not in self.present:
            unit.bind(self.store.take((unit.name, "frozen")) | self.store.take((unit.name, "trained")))
            self.present.add(unit)
            for name, gradient in self.gradients.pop(unit, {}).items():
                unit.parameter(name).grad = gradient

    def release(self, unit: Unit, changed: bool = False) -> None:
        if (trained := self._trained_alone.pop(unit, None)) and changed:
            self.store.put((unit.name, "trained"), trained)
        if unit in self.present and self.is_away(unit):
            self.gradients[unit] = self.take_gradients(unit)
            if changed:
                self.store.put((unit.name, "trained"), {name: unit.parameter(name) for name in unit.trained})
            unit.bind(unit.shapes)
            self.present.remove(unit)

    def take_gradients(self, unit: Unit) -> Tensors:
        return super().take_gradients(unit) if unit in self.present else self.gradients.pop(unit, {})


@contextlib.contextmanager
def fetched_on_use(units: Units, weights: ResidentWeights) -> Iterator[None]:
    """In this context the model can run in its own order: each unit is fetched when one of its modules is called."""
    present = units.embedding

    def use(unit: Unit) -> None:
        nonlocal present
        if unit is not present:
            weights.release(present)
            present = unit
            weights.fetch(unit)

    weights.fetch(present)
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: weights.release(present))
        for unit in units.all:
            for module in unit.members:
                if next(module.parameters(), None) is not None:
                    stack.enter_context(module.register_forward_pre_hook(lambda *_, unit=unit: use(unit)))
        yield
