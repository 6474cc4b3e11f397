"""The engine: one optimizer step, exact under any mix of savers."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from memtune.config.schema import Config
from memtune.data.batch import PackedBatch
from memtune.engine.model import Model
from memtune.engine.passes import LossFunction, Passes
from memtune.engine.savers import resolve_savers, step_device
from memtune.engine.staging import check_staging
from memtune.engine.store import Tensors, open_store
from memtune.engine.units import Unit, Units
from memtune.engine.updates import Updates
from memtune.engine.weights import ResidentWeights, StreamedWeights
from memtune.errors import RunFailed, UserError, notice, suggestion
from memtune.models.decoder import Decoder
from memtune.optim.kinds import describe
from memtune.runtime import ranks
from memtune.runtime.allocator import release_free_heap
from memtune.runtime.device import HOST, claim_device, derive_seed, reseed
from memtune.runtime.link import Link, open_link
from memtune.runtime.memory import is_in_memory
from memtune.runtime.progress import progress_bar


class NonFiniteError(RunFailed):
    """The loss or the gradient is NaN or infinite. No weight has been changed by this step."""


@dataclass(frozen=True)
class StepResult:
    loss: float  # the mean over the step's trained tokens, on all ranks
    lr: float | None
    tokens: int
    grad_norm: float | None  # known when clipping


def offload_folder(config: Config) -> Path:
    return Path(config.offload_dir or config.output_dir).expanduser()


class Engine:
    """Loads a model and trains it as the config says. After `Run(config, distributed=True)`, the model is sharded."""

    def __init__(self, model: Model, config: Config) -> None:
        self.model, self.config = model, config
        self.device = claim_device(config.device)
        self.kind = describe(config, step_device(config, self.device, ranks.joined()))
        self.most_tokens = config.batch_size * config.dataset.max_seq_len
        self._load()
        bridge: Any = model.decoder
        if (
            not isinstance(bridge, Decoder)
            and self.units.blocks
            and (reason := check_staging(bridge, self.units, self.weights))
        ):
            self.close()
            for unit in self.units.all:
                unit.bind(unit.shapes)
            model.build(unsplittable=reason)
            self._load()

    def _load(self) -> None:
        model, config = self.model, self.config
        self.units = Units(model.decoder)
        self.savers = savers = resolve_savers(config, self.device, model.decoder, self.kind, ranks.joined())
        for message in savers.notices:
            notice(message)
        if savers.step_on_host or self.device.type == "cpu":
            ranks.share_cores()
        folder, link = offload_folder(config), open_link(self.device)
        if "disk" not in (savers.state, savers.weights):
            if config.offload_dir:
                notice("offload_dir does nothing here: nothing is offloaded to disk.")
        elif is_in_memory(folder):
            raise UserError(f"{folder} is held in memory (tmpfs), so offloading there saves none. Set offload_dir.")
        self.updates = Updates(self.units, self.kind, config, savers, link, folder)
        self.inputs = open_store(savers.inputs, link, folder)
        shards_on_host = savers.weights == "host" and not savers.streamed  # and so are their gradients
        self.parked = open_store(savers.parked_gradients, Link(HOST) if shards_on_host else link, folder)
        self.stores = [self.updates.store, self.inputs, self.parked]
        self.weights = ResidentWeights(self.device)
        if ranks.joined():
            from memtune.engine.sharding import ShardedWeights

            self.weights = ShardedWeights(
                self.device,
                self.units,
                savers.weights == "host",
                not config.fsdp_reshard_after_forward,
                not isinstance(model.decoder, Decoder),
            )
        elif savers.streamed:
            self.stores.append(open_store(savers.weights, link, folder))
            self.weights = StreamedWeights(self.device, self.stores[-1])
        self.steps_taken, self._read_last = 0, self.units.embedding
        source = model.tensors(self.device)
        for unit in progress_bar(self.units.all, desc="Loading", unit="block", leave=False, delay=2):
            self.weights.load(unit, source)
            release_free_heap()
        self.weights.finish_loading(self.units)
        model.decoder.place_constants(self.device)

    def _groups(self, batches: Sequence[PackedBatch], training: bool) -> Iterator[Passes]:
        decoder, size = self.model.decoder, len(batches) if self.savers.layer_major else 1
        seeds = None
        if decoder.has_dropout:
            decoder.train(training)
            seeds = [derive_seed(self.config.seed, self.steps_taken, ranks.rank(), i) for i in range(len(batches))]
        for start in range(0, len(batches), size):
            group = slice(start, start + size)
            own_seeds = seeds[group] if seeds and training else None
            yield Passes(
                decoder, self.units, self.weights, self.inputs, self.config, batches[group], own_seeds, self.most_tokens
            )

    def train_step(self, batches: Sequence[PackedBatch], loss: LossFunction, lr_factor: float = 1.0) -> StepResult:
        """One optimizer step on this rank's micro-batches, as if those of all ranks were one batch.

        `loss(hidden, head, batch)` returns a sum over the batch's trained tokens.
        """
        counts = torch.tensor([sum(b.tokens for b in batches), sum(b.trained_tokens for b in batches)])
        tokens, trained_tokens = ranks.total(counts).tolist()
        reseed(self.device, derive_seed(self.config.seed, self.steps_taken, ranks.rank()))  # so a resume draws the same
        step = _Step(self, 1 / max(1, trained_tokens), lr_factor)
        remaining = len(batches)
        with torch.enable_grad():
            for group in self._groups(batches, training=True):
                remaining -= len(group.batches)
                step.run(group, loss, completes=not remaining)
        step.finish()
        self.steps_taken += 1
        return StepResult(step.loss, None if self.kind.rate is None else self.kind.rate * lr_factor, tokens, step.norm)

    @torch.no_grad()
    def evaluate(self, steps: Iterable[Sequence[PackedBatch]], loss: LossFunction) -> float:
        """The mean loss over every trained token of `steps`, on all ranks."""
        losses, trained_tokens = [], 0
        for batches in steps:
            trained_tokens += sum(batch.trained_tokens for batch in batches)
            for group in self._groups(batches, training=False):
                group.forward(None)
                self.finish_writes()
                losses.append(group.head(loss, None))
                self.weights.release(self.units.head)
        if not losses:
            raise UserError("There is nothing to evaluate on. Set validation.share, or validation.source.")
        sums = torch.tensor([math.fsum(torch.stack(losses).tolist()), trained_tokens], dtype=torch.float64)
        summed, count = ranks.total(sums).tolist()
        return summed / max(1, count)

    def tensor(self, name: str) -> torch.Tensor:
        """A parameter, whole and on the host. Clone it to keep it past a step. All ranks must ask for it together."""
        if name not in self.model.shapes:
            if name not in (held := self.model.decoder.held_names()):
                raise UserError(f"The model has no parameter '{name}'.{suggestion(name, held)}")
            name = held[name]
        unit = next(unit for unit in self.units.all if name in unit.shapes)
        if self._read_last is not unit:  # a unit stays fetched while its tensors are asked for in turn
            self.weights.release(self._read_last)
            self._read_last = unit
        return self.weights.whole(unit, name).cpu()

    def finish_writes(self) -> None:
        """A step's last write-backs run beside the next forward pass. Their memory is needed again at the head."""
        for store in self.stores:
            store.flush()

    def close(self) -> None:
        """Free the offload buffers and files."""
        for store in self.stores:
            store.close()


class _Step:
    """What happens to gradients as they complete: they are stepped at once, or wait for the end of the step."""

    def __init__(self, engine: Engine, scale: float, lr_factor: float) -> None:
        self.engine, self.scale, self.lr_factor = engine, scale, lr_factor
        self.limit = engine.config.clip_grad_norm
        self.at_once = engine.savers.at_once
        self.losses: list[torch.Tensor] = []
        self.squares: list[torch.Tensor] = []
        self.waiting: list[Unit] = []
        self.reducing: Unit | None = None
        self.loss = math.nan
        self.norm: float | None = None

    def run(self, group: Passes, loss: LossFunction, completes: bool) -> None:
        engine, units = self.engine, self.engine.units
        head_completes = completes and not (units.head is units.embedding and units.embedding_trains)
        group.forward(engine.savers.recomputed_blocks)
        engine.finish_writes()
        if head_completes:
            self._prefetch_state(units.head)
        self.losses.append(group.head(loss, self.scale, head_completes))
        if self.at_once:
            self._read_back()
        self._leave(units.head, head_completes)
        for index, unit in reversed(list(enumerate(units.blocks))):
            self._prefetch_state(unit)
            group.backward_block(index, completes)
            self._leave(unit, completes)
        if units.embedding_trains:
            self._prefetch_state(units.embedding)
            group.backward_embedding(completes)
            self._leave(units.embedding, completes)

    def _leave(self, unit: Unit, complete: bool) -> None:
        """The unit's backward pass is over, and its gradient may be complete."""
        weights = self.engine.weights
        if not complete:
            weights.release(unit)
        elif weights.reduces_late:
            weights.release(unit)
            if self.reducing is not None:
                self._collect(self.reducing)
            self.reducing = unit
        else:
            self._collect(unit)

    def _collect(self, unit: Unit) -> None:
        engine = self.engine
        gradients = engine.weights.take_gradients(unit)
        if self.at_once and unit.trained:
            return self._apply(unit, engine.weights.local(unit), gradients)
        if self.limit is not None:
            self.squares += _squared_norms(gradients)
        if unit.trained:
            engine.parked.put(unit.name, gradients)
            self.waiting.append(unit)
        engine.weights.release(unit)

    def _prefetch_state(self, unit: Unit) -> None:
        """Before the unit's backward pass: read ahead from the state that will be needed first."""
        if self.at_once:
            self.engine.updates.prefetch(self.reducing or unit)

    def _apply(self, unit: Unit, weights: Tensors, gradients: Tensors) -> None:
        self.engine.updates.step(unit, weights, gradients, self.lr_factor, self.engine.steps_taken + 1)
        self.engine.weights.release(unit, changed=True)

    def _read_back(self) -> None:
        """The step's one wait for the device: after the loss is known, and before any weight changes."""
        loss = torch.stack(self.losses).sum()
        square = torch.stack(self.squares).sum().to(loss.device) if self.squares else torch.zeros_like(loss)
        # Summed on the host. Over NCCL, this would queue behind the head's reduction.
        summed, squared = ranks.total(torch.stack([loss, square]).cpu()).tolist()
        self.loss = summed * self.scale
        if self.limit is not None:
            self.norm = math.sqrt(squared)
        for name, value in (("loss", self.loss), ("gradient's norm", squared)):
            if not math.isfinite(value):
                raise NonFiniteError(f"The {name} is {value} at step {self.engine.steps_taken + 1}.")

    def finish(self) -> None:
        engine = self.engine
        if self.reducing is not None:
            self._collect(self.reducing)
        if not self.at_once:
            self._read_back()
        clip = 1.0 if self.limit is None or self.norm is None else self.limit / (self.norm + 1e-6)
        engine.parked.flush()
        weights: Tensors = {}
        gradients: Tensors = {}
        for unit, following in zip(self.waiting, [*self.waiting[1:], None], strict=False):
            weights |= engine.weights.local(unit)
            gradients |= engine.parked.take(unit.name)
            if following is not None:
                engine.weights.prefetch_local(following)
                engine.parked.prefetch(following.name)
            if engine.kind.separable or following is None:  # otherwise one bucket holds every unit
                for gradient in gradients.values() if clip < 1 else ():
                    gradient.mul_(clip)
                self._apply(unit if engine.kind.separable else engine.units.all[0], weights, gradients)
                weights, gradients = {}, {}
        engine.updates.lost.report()


def _squared_norms(gradients: Tensors) -> list[torch.Tensor]:
    """On a CPU in parts, since there the norm of a bf16 tensor takes an fp32 copy of it."""
    parts = [
        part for g in gradients.values() for part in (g.view(-1).split(1 << 20) if g.device.type == "cpu" else [g])
    ]
    norms = [torch.linalg.vector_norm(part, dtype=torch.float32) for part in parts]
    return [torch.stack(norms).square().sum()] if norms else []
