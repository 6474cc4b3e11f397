"""A run's predicted memory: the fullest moment of a step, and what the process takes besides."""

import dataclasses
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass

import torch

from memtune.api.model import Model
from memtune.config.schema import SYNTHETIC, Config
from memtune.config.sizes import GiB, MiB
from memtune.data.batching.prefixes import MAX_GROWTH
from memtune.engine.layout import Layout, layout_for
from memtune.engine.savers import Savers, resolve_savers, step_device
from memtune.engine.weights import resident_indices
from memtune.generation.memory import GenerationSizes
from memtune.generation.sampling import Sampling
from memtune.loading.model import ModelSpec
from memtune.loading.task import Task
from memtune.losses.loss import Loss, may_be_regrouped, reads_only_trained_rows
from memtune.methods.registry import method_of
from memtune.methods.second_model import SecondModel
from memtune.optim.groups import Optimizers, needs_steps_in_parts
from memtune.plan.activations import Sharing, activations
from memtune.plan.between_steps import FrozenMemory, Generation, frozen_model, rollout_demand
from memtune.plan.cards import Card, card_here
from memtune.plan.moments import Breakdown, Job
from memtune.plan.sizes import Sizes, StateSizes
from memtune.runtime.device import has_gpu_kernels, is_host
from memtune.runtime.memory import FRAGMENTATION, device_capacity, peak_limit

# Resident memory of the process itself, measured on Linux with the CPU build of torch.
_PROCESS, _COMPILER, _TOKENIZER_PER_TOKEN, _LIBRARY = 440 * MiB, 110 * MiB, 1000, 30 * MiB
_HOLES_FROM_DEQUANTIZING = 200 * MiB  # free space that is left among the saved activations in the C library's heap
_LARGE_TABLES = 3 * GiB  # more than any model's plain embedding, which a budget leaves on the device
_CUDA_PROCESS = 2 * GiB  # an allowance for CUDA's libraries on the host; not measured
_CUDA_WORKSPACE = 64 * MiB  # cuBLAS, for the forward and the backward thread


@dataclass(frozen=True)
class Estimate:
    """A rank's predicted memory in bytes. On a CPU, `device` and `host` are both the process's peak resident memory."""

    device: Breakdown
    offloaded: dict[str, int]  # tensors that rest on the host, by kind
    host: int
    disk: int
    savers: Savers
    generation: Generation | None = None

    def device_needs(self, device: torch.device) -> int:
        """The capacity that the device must have: the peak, and on a card 5% for fragmentation and 1 GiB for the CUDA context."""
        return self.device.total if is_host(device) else int(self.device.total * FRAGMENTATION) + GiB


class Planner:
    """Estimates for one model, loss and optimizer, under any savers, batch and sequence length.

    `sequences_per_row` is the longest row's tokens over `max_seq_len`. A sample of several sequences can put it above 1.
    `growth` is the most that regrouping multiplies a micro-batch's tokens by. With no data at hand, that is its limit.
    `distributed` says that the ranks form a group, as even one may. `card` is the GPU to plan for, if not this machine's.
    """

    def __init__(
        self,
        model: ModelSpec,
        device: torch.device,
        ranks: int = 1,
        distributed: bool = False,
        loss: Loss | None = None,
        sequences_per_row: float | None = None,
        growth: float = MAX_GROWTH,
        card: Card | None = None,
    ) -> None:
        self.model, self.device, self.ranks, self.distributed = model, device, ranks, distributed or ranks > 1
        self.card = card or card_here(device)
        # Generation takes what it can use up to this. It is set again for a budget that the ranks have agreed on.
        self.peak_limit = peak_limit(device, model.config.memory_budget, device_capacity(device) or 1 << 62)
        self.method, self.sequences_per_row = method_of(model.config), sequences_per_row
        self.loss = loss or self.method.loss_and_annotator()[0]
        self.growth = growth if may_be_regrouped(self.loss) and not self.method.shape.answers else 1
        shard_counts = {1, self.local_ranks, ranks}
        self._sizes = {count: Sizes(model, count) for count in shard_counts}
        tables = model.decoder.frozen_tables()
        self._has_tables = bool(tables)
        self.has_large_tables = sum(model.shapes[name].nbytes for name in tables) >= _LARGE_TABLES
        self._sizes_without_tables = self._sizes
        if self.has_large_tables or (tables and model.config.offload_tables):
            self._sizes_without_tables = {count: Sizes(model, count, offload_tables=True) for count in shard_counts}
        self._second_sizes: dict[int, Sizes] = {}
        if second := self.second_model(model.config):
            frozen = ModelSpec(second.config, Task(), shape_only=True, frozen=True)
            self._second_sizes = {count: Sizes(frozen, count) for count in shard_counts}
        self._reward_model = self.method.reward_model(is_host(device))
        if judge := self._reward_model:
            self._reward_sizes = Sizes(ModelSpec(judge.config, judge.task, shape_only=True, frozen=True), 1)
        # Where the data is at hand: the most tokens in a micro-batch, and the most micro-batches, at each batch size.
        self.tokens_at: Callable[[int], int] | None = None
        self.micro_batches_at: Callable[[int], int] | None = None
        self.examples_per_step: int | str | None = None  # as the user has it, for the overrides that are offered
        self.sizes, self.can_share = self._sizes[1], model.decoder.why_no_sharing() is None  # of the whole model
        self._optimizer_cache: dict[tuple[torch.device, bool, Layout], tuple[Optimizers, StateSizes]] = {}

    def layout(self, config: Config) -> Layout:
        return layout_for(config, self.ranks, self.local_ranks) if self.distributed else Layout()

    def sizes_under(self, config: Config) -> Sizes:
        return (self._sizes_without_tables if config.offload_tables else self._sizes)[self.layout(config).shards]

    def second_sizes_under(self, config: Config) -> Sizes | None:
        return self._second_sizes.get(self.layout(config).shards)

    def for_model_of(self, config: Config) -> "Planner":
        """A planner for the same job, with the adapters and weight formats that another config gives the model."""
        model = Model(config, shape_only=True)
        other = Planner(
            model, self.device, self.ranks, self.distributed, self.loss, self.sequences_per_row, self.growth, self.card
        )
        other.tokens_at, other.micro_batches_at = self.tokens_at, self.micro_batches_at
        other.examples_per_step, other.peak_limit = self.examples_per_step, self.peak_limit
        return other

    def second_model(self, config: Config) -> SecondModel | None:
        return method_of(config).second_model(self.model, is_host(self.device))

    def _optimizers(self, config: Config) -> tuple[Optimizers, StateSizes]:
        layout = self.layout(config)
        device = step_device(config, self.device, layout.is_sharded)
        key = device, needs_steps_in_parts(config, layout.is_sharded), layout
        if key not in self._optimizer_cache:
            optimizers = Optimizers(config, device, layout.is_sharded)
            self._optimizer_cache[key] = optimizers, StateSizes(self.sizes.units, optimizers, layout.shards)
        return self._optimizer_cache[key]

    def state_sizes(self, config: Config) -> StateSizes:
        _, state = self._optimizers(config)
        return state

    def can_step_in_parts(self, config: Config) -> bool:
        """Whether every optimizer is known to give the same result when it steps a part of the model at a time."""
        optimizers, _ = self._optimizers(config)
        return all(backend.separable and backend.is_known for backend in optimizers.backends)

    def has_low_bit_state(self, config: Config) -> bool:
        optimizers, _ = self._optimizers(config)
        return optimizers.default.low_bit

    def _process(self, config: Config, optimizers: Optimizers) -> int:
        size = _PROCESS
        if config.compile or any(backend.loads_compiler for backend in optimizers.backends):
            size += _COMPILER
        if self.sizes.is_quantized or any(backend.loads_library for backend in optimizers.backends):
            size += _LIBRARY
        if config.dataset.source != SYNTHETIC:
            size += _TOKENIZER_PER_TOKEN * self.sizes.vocab_size
        return size

    def _row_tokens(self, config: Config) -> float:
        """The tokens in the data's longest row, whether they are shared or not."""
        if self.sequences_per_row is not None:
            return config.dataset.max_seq_len * self.sequences_per_row
        shape = self.method.shape
        return (shape.answers or shape.sequences) * shape.longest_example(config.dataset.max_seq_len)

    def _shares(self, config: Config) -> bool:
        shape = self.method.shape
        has_common_starts = config.dataset.source != SYNTHETIC or shape.sequences > 1 or shape.answers
        return bool(config.share_prefixes and self.can_share and has_common_starts)

    def _sharing(self, config: Config) -> Sharing:
        if not self._shares(config):
            return Sharing()
        tokens = trained = config.batch_size * self._row_tokens(config)
        if (shape := self.method.shape).answers:
            trained = config.batch_size * shape.answers * shape.written(config.dataset.max_seq_len)
        keys = round(tokens * min(config.gradient_accumulation_steps, self.growth))
        return Sharing(keys, round(trained) if reads_only_trained_rows(self.loss) or self.growth == 1 else keys)

    def micro_batch_tokens(self, config: Config) -> int:
        shape, length = self.method.shape, config.dataset.max_seq_len
        if self.tokens_at and length == self.model.config.dataset.max_seq_len:
            return self.tokens_at(config.batch_size)
        if shape.answers and not shape.turns and self._shares(config):
            return config.batch_size * (length + shape.answers * shape.answer_tokens)
        if (
            config.dataset.source == SYNTHETIC and not shape.turns and self._shares(config)
        ):  # half of each sequence is the common prompt
            return round(config.batch_size * length * (1 + shape.sequences) / 2)
        return config.batch_size * round(max(length, self._row_tokens(config)))

    @functools.cached_property
    def generation_sizes(self) -> GenerationSizes:
        return GenerationSizes(self.model.decoder, self.device)

    def _generation(self, job: Job, sampling: Sampling, room: int) -> Generation:
        sizes, units, away = self.generation_sizes, job.sizes.units, []
        if job.streamed or job.sharded:
            indices = resident_indices(job.savers.resident_blocks, len(units.blocks), len(units.blocks))
            resident = [units.blocks[index] for index in indices]
            away = sorted((unit.nbytes for unit in units.all if unit not in resident), reverse=True)
        shares = job.config.share_prefixes and sizes.decoding.shares_prefixes
        demand = rollout_demand(job.config, self.method.shape, sampling, shares)
        allotment = sizes.allot(demand, sampling, room, away, self.sizes.total.weights)
        return Generation(demand, allotment, fetched=sum(away[allotment.held_units :]))

    def _peak(self, job: Job, tokens: int, overhead: int) -> tuple[Breakdown, FrozenMemory, Generation | None]:
        """The fullest moment without the `overhead` that all have, what a second model takes, and what answers do."""
        config, moments, frozen, generation = job.config, job.moments(), FrozenMemory(), None
        if (sizes := self.second_sizes_under(config)) and (second := self.second_model(config)):
            memory = frozen_model(sizes, second, self.device, job.sharded, tokens, self._sharing(config))
            if second.runs_first:
                moments.append(Breakdown(memory.weights + memory.passing_weights, 0, 0, memory.passing_activations, 0))
            else:
                frozen = memory
                moments.append(job.between_steps().plus(frozen.passing_weights, frozen.passing_activations))
        if judge := self._reward_model:
            memory = frozen_model(
                self._reward_sizes, judge, self.device, False, judge.config.dataset.max_seq_len, Sharing()
            )
            moments.append(job.between_steps().plus(memory.passing_weights, memory.passing_activations))
            frozen = frozen._replace(weights=frozen.weights + memory.weights, on_host=memory.offloaded)
        if sampling := self.method.sampling():
            at_rest = job.between_steps().total + frozen.weights + frozen.activations + overhead
            generation = self._generation(job, sampling, self.peak_limit - at_rest)
            moments.append(job.between_steps().plus(0, generation.allotment.peak))
        fullest = max(moments, key=lambda moment: moment.total)
        return fullest.plus(frozen.weights, frozen.activations), frozen, generation

    def estimate(self, config: Config, tokens: int | None = None) -> Estimate:
        """Predict the memory under `config`. `tokens` is the most that a micro-batch computes; by default its rows are full."""
        sizes, layout, (optimizers, state) = self.sizes_under(config), self.layout(config), self._optimizers(config)
        savers = resolve_savers(
            config, self.device, self.model.decoder, optimizers, layout.is_sharded, self._has_tables
        )
        tokens = tokens or self.micro_batch_tokens(config)
        per_batch = activations(
            sizes, self.loss, config, self.device, tokens, self._sharing(config), savers.keeps_graphs, self.card
        )
        job = Job(config, sizes, state, per_batch, savers, self.device, layout)
        process = self._process(config, optimizers)
        overhead = 0 if savers.step_on_host else state.noise
        if is_host(self.device):
            overhead += process
            if sizes.is_quantized and not savers.streamed:
                overhead += min(_HOLES_FROM_DEQUANTIZING, 8 * sizes.largest_layer * sizes.itemsize)
        elif has_gpu_kernels(self.device):
            overhead += _CUDA_WORKSPACE
        peak, frozen, generation = self._peak(job, tokens, overhead)
        peak = dataclasses.replace(peak, workspace=peak.workspace + overhead)
        disk = sum(job.resting("disk").values()) + (frozen.offloaded if frozen.place == "disk" else 0)
        if is_host(self.device):
            return Estimate(peak, {}, peak.total, disk, savers, generation)
        offloaded = job.resting("host") | ({"frozen_model": frozen.offloaded} if frozen.place == "host" else {})
        offloaded |= {"reward_model": frozen.on_host} if frozen.on_host else {}
        passing = max(sizes.head.weights, sizes.embedding.weights)  # a tensor on its way from or to a file
        host = sum(offloaded.values()) + process + _CUDA_PROCESS + passing
        if savers.step_on_host:
            host += max(state.block_workspace, state.head_workspace)
        return Estimate(peak, offloaded, host, disk, savers, generation)

    @property
    def local_ranks(self) -> int:
        """Ranks that share this machine's memory and disk. A plan may be for more ranks than are running."""
        return int(os.environ.get("LOCAL_WORLD_SIZE", self.ranks))
