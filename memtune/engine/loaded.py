"""A model whose tensors are in place: on the device, sharded, or in the stores of the savers."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import torch
from torch import nn

from memtune.config.fields import offloads_to_disk
from memtune.config.schema import Config
from memtune.data.batching.micro_batch import MicroBatch
from memtune.engine.layout import layout_here
from memtune.engine.passes import Passes
from memtune.engine.savers import one_stage_notice, resolve_savers, step_device
from memtune.engine.store import open_store
from memtune.engine.units import Unit, Units
from memtune.engine.updates import Updates
from memtune.engine.weights import ResidentWeights, StreamedWeights, fetched_on_use
from memtune.errors import UserError, notice
from memtune.loading.model import ModelSpec
from memtune.loading.tables import row_reader
from memtune.models.kernels.verdicts import check_kernels
from memtune.models.tables import look_up_on_host
from memtune.optim.groups import Optimizers
from memtune.runtime import ranks
from memtune.runtime.allocator import release_free_heap
from memtune.runtime.copy_stream import CopyStream, open_copy_stream
from memtune.runtime.device import HOST, claim_device, is_host
from memtune.runtime.memory import is_in_memory, room_below_limit
from memtune.runtime.progress import progress_bar
from memtune.runtime.tensors import Tensors, TensorSource

Result = TypeVar("Result")


def offload_folder(config: Config) -> Path:
    return Path(config.offload_dir or config.output_dir).expanduser()


class LoadedModel:
    """The state that training steps, forward passes and generation share. Constructing it loads the weights.

    `max_tokens` is the most that a micro-batch is expected to have.
    """

    def __init__(self, model: ModelSpec, config: Config, max_tokens: int) -> None:
        self.decoder, self.config, self.max_tokens = model.decoder, config, max_tokens
        self.device, self.layout = claim_device(config.device), layout_here(config)
        sharded = self.layout.is_sharded
        self.replica_group = ranks.grid_groups(self.layout.shards)[1] if self.layout.replicas > 1 else None
        if config.data_parallel != "auto" and not ranks.is_distributed():
            notice("data_parallel does nothing on a single device.")
        check_kernels(model.decoder, self.device, config.compile)
        self.units = Units(model.decoder, config.offload_tables)
        self.optimizers = Optimizers(config, step_device(config, self.device, sharded), sharded)
        has_tables = bool(model.decoder.frozen_tables())
        self.savers = savers = resolve_savers(config, self.device, model.decoder, self.optimizers, sharded, has_tables)
        for message in savers.notices:
            notice(message)
        if savers.step_on_host or is_host(self.device):
            ranks.share_cores()

        folder, copy_stream = self._checked_offload_folder(), open_copy_stream(self.device)
        self._copy_stream = copy_stream
        self.updates = Updates(self.units, self.layout, self.optimizers, savers, copy_stream, folder)
        self.inputs = open_store(savers.inputs, copy_stream, folder)
        shards_on_host = savers.weights == "host" and sharded  # and so are their gradients
        gradient_copies = CopyStream(HOST) if shards_on_host else copy_stream
        self.pending_gradients = open_store(savers.pending_gradients, gradient_copies, folder)
        self.stores = [self.updates.store, self.inputs, self.pending_gradients]
        self.weights = ResidentWeights(self.device)
        if sharded:
            from memtune.engine.sharding import ShardedWeights

            stay_gathered, may_skip = not config.fsdp_reshard_after_forward, model.decoder.may_skip_parameters
            self.weights = ShardedWeights(self.device, self.units, self.layout, shards_on_host, stay_gathered, may_skip)
        elif savers.streamed:
            self.stores.append(open_store(savers.weights, copy_stream, folder))
            self.weights = StreamedWeights(self.device, self.stores[-1], self.units, savers)
        source = model.tensors(self.device)
        self.table_rows = {name: row_reader(model, source, name) for name in self.units.host_tables}
        self._load(source)

    def _checked_offload_folder(self) -> Path:
        folder = offload_folder(self.config)
        if "disk" not in (self.savers.state, self.savers.weights):
            if self.config.offload_dir and not offloads_to_disk(self.config):
                notice("offload_dir does nothing here: nothing is offloaded to disk.")
        elif is_in_memory(folder):
            raise UserError(f"{folder} is held in memory (tmpfs), so offloading there saves none. Set offload_dir.")
        return folder

    def _load(self, source: TensorSource) -> None:
        def read_whole(name: str) -> torch.Tensor:
            like = self.decoder.get_parameter(name)
            return source.read(name, range(len(like)), like.dtype).cpu()

        for name, read_rows in self.table_rows.items():
            look_up_on_host(self.decoder, name, read_rows, read_whole)
        self.decoder.has_tables_on_host = bool(self.table_rows)
        for unit in progress_bar(self.units.all, desc="Loading", unit="block", leave=False, delay=2):
            self.weights.load(unit, source)
            release_free_heap()
        self.weights.finish_loading()
        self.decoder.place_constants(self.device)
        self.decoder.verify(self.device, self.weights_fetched_on_use)
        if self.units.blocks and not self.decoder.block_paths:
            self.units.run_as_one_stage()
            notice(one_stage_notice(self.decoder))

    def change_savers(self, config: Config) -> None:
        """Between two steps, take a config that differs only in how activations are kept."""
        self.config = config
        sharded, has_tables = self.layout.is_sharded, bool(self.decoder.frozen_tables())
        self.savers = resolve_savers(config, self.device, self.decoder, self.optimizers, sharded, has_tables)
        self.stores.remove(self.inputs)
        self.inputs.close()
        self.inputs = open_store(self.savers.inputs, self._copy_stream, offload_folder(config))
        self.stores.append(self.inputs)

    def set_mode(self, training: bool, step: int) -> None:
        """An optimizer such as a schedule-free one trains at other weights than it evaluates at. Have it move to those."""
        if not self.updates.has_modes or self.updates.is_training == training:
            return
        weights: Tensors = {}
        for unit in self.units.all:
            weights |= self.weights.local(unit)
            if self.optimizers.separable:
                self.updates.set_mode(unit, weights, training, step)
                weights = {}
            self.weights.release(unit, changed=bool(unit.trained))
        if not self.optimizers.separable:  # the first unit has every bucket, and no weight is streamed
            self.updates.set_mode(self.units.all[0], weights, training, step)
        self.updates.is_training = training

    def weights_fetched_on_use(self) -> contextlib.AbstractContextManager:
        """In this context, the model's own `forward` can run: each unit is fetched when it is reached."""
        return fetched_on_use(self.units, self.weights)

    def passes(self, batches: Sequence[MicroBatch], seeds: Sequence[int] | None) -> Passes:
        parts = self.decoder, self.units, self.weights, self.inputs, self.config
        return Passes(*parts, batches, seeds, self.max_tokens, self.savers)

    def run_forward(self, batches: Sequence[MicroBatch], function: Callable[..., Result]) -> list[Result]:
        """What `function(hidden, head, batch)` returns for each micro-batch. They go through each stage together."""
        passes = self.passes(batches, None)
        passes.forward(recomputed_blocks=None)
        self.finish_writes()
        return passes.apply_head(lambda hidden, head, batch, _: function(hidden, head, batch))

    def room(self) -> int:
        """The bytes that may still be taken on the device, between two steps."""
        self.finish_writes()
        return room_below_limit(self.device, self.config.memory_budget)

    def _units_away(self) -> list[Unit]:
        return sorted(filter(self.weights.is_away, self.units.all), key=lambda unit: -unit.nbytes)

    def bytes_away(self) -> list[int]:
        """The size of each unit that is fetched for each use, largest first."""
        return [unit.nbytes for unit in self._units_away()]

    @contextlib.contextmanager
    def holding(self, count: int) -> Iterator[nn.Module]:
        """Keep that many of those units on the device. Yields a module that contains all that is there."""
        with self.weights.holding(self._units_away()[:count]):
            yield nn.ModuleList(unit for unit in self.units.all if not self.weights.is_away(unit))

    @property
    def is_sharded(self) -> bool:
        return self.layout.is_sharded

    def finish_writes(self) -> None:
        """Wait for the last step's write-backs. They overlap the next forward pass, but the head needs their device memory."""
        for store in self.stores:
            store.flush()

    def close(self) -> None:
        for bucket in self.updates:
            bucket.close()
        for store in self.stores:
            store.close()
