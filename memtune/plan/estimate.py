"""A run's predicted memory: the fullest moment of a step, and what the process takes besides."""

import dataclasses
import os
from dataclasses import dataclass

import torch

from memtune.config.schema import SYNTHETIC, Config
from memtune.config.sizes import GiB, MiB
from memtune.data.prefixes import MAX_GROWTH
from memtune.engine.savers import Savers, resolve_savers, step_device
from memtune.loading.model import Model
from memtune.losses import CrossEntropy
from memtune.losses.cross_entropy import reads_only_trained_rows
from memtune.losses.loss import Loss
from memtune.optim.groups import Optimizers
from memtune.plan.activations import Sharing, activations
from memtune.plan.moments import Breakdown, Job
from memtune.plan.sizes import Sizes, StateSizes

# Resident memory of the process itself, measured on Linux with the CPU build of torch.
_PROCESS, _COMPILER, _TOKENIZER_PER_TOKEN, _LIBRARY = 440 * MiB, 110 * MiB, 1000, 30 * MiB
_CUDA_PROCESS = 2 * GiB  # an allowance for CUDA's libraries on the host; not measured
_CUDA_WORKSPACE = 64 * MiB  # cuBLAS, for the forward and the backward thread


@dataclass(frozen=True)
class Estimate:
    """For each rank. On a CPU the device is the host, and both are the process's peak resident memory."""

    device: Breakdown
    offloaded: dict[str, int]  # tensors that rest on the host, by kind
    host: int
    disk: int
    savers: Savers

    def device_needs(self, device: torch.device) -> int:
        """The capacity that it takes: on a card, 5% for fragmentation and 1 GiB for the CUDA context besides."""
        return self.device.total if device.type == "cpu" else int(self.device.total * 1.05) + GiB


class Planner:
    """Estimates for one model, loss and optimizer, under any savers, batch and sequence length.

    `sequences_per_row` is the longest row's tokens over `max_seq_len`. A sample of several sequences can put it above 1.
    `growth` is the most that regrouping multiplies a micro-batch's tokens by. With no data at hand, that is its limit.
    """

    def __init__(
        self,
        model: Model,
        device: torch.device,
        ranks: int = 1,
        sharded: bool = False,
        loss: Loss | None = None,
        sequences_per_row: float = 1,
        growth: float = MAX_GROWTH,
    ) -> None:
        self.model, self.device, self.ranks, self.sharded = model, device, ranks, sharded or ranks > 1
        self.loss, self.sequences_per_row = loss or CrossEntropy(model.config), sequences_per_row
        self.growth = growth if reads_only_trained_rows(self.loss) else 1
        self.sizes, self.can_share = Sizes(model, ranks), model.decoder.why_no_sharing() is None
        self._by_step_device: dict[torch.device, tuple[Optimizers, StateSizes]] = {}

    def for_model_of(self, config: Config) -> "Planner":
        """A planner for the same job, with the adapters and weight formats that another config gives the model."""
        model = Model(config, shape_only=True)
        return Planner(model, self.device, self.ranks, self.sharded, self.loss, self.sequences_per_row, self.growth)

    def _optimizers(self, config: Config) -> tuple[Optimizers, StateSizes]:
        where = step_device(config, self.device, self.sharded)
        if where not in self._by_step_device:
            optimizers = Optimizers(config, where)
            self._by_step_device[where] = optimizers, StateSizes(self.sizes.units, optimizers, self.ranks)
        return self._by_step_device[where]

    def state_sizes(self, config: Config) -> StateSizes:
        _, state = self._optimizers(config)
        return state

    def has_low_bit_state(self, config: Config) -> bool:
        optimizers, _ = self._optimizers(config)
        return optimizers.default.low_bit

    def _process(self, config: Config, optimizers: Optimizers) -> int:
        size = _PROCESS
        if config.compile or any(backend.loads_compiler for backend in optimizers.backends):
            size += _COMPILER
        is_quantized = any(weight_format.is_quantized for weight_format in self.sizes.weight_formats)
        if is_quantized or any(backend.loads_library for backend in optimizers.backends):
            size += _LIBRARY
        if config.dataset.source != SYNTHETIC:
            size += _TOKENIZER_PER_TOKEN * self.sizes.vocab_size
        return size

    def _sharing(self, config: Config) -> Sharing:
        if not (config.share_prefixes and self.can_share) or config.dataset.source == SYNTHETIC:
            return Sharing()
        tokens = config.batch_size * config.dataset.max_seq_len * self.sequences_per_row
        return Sharing(round(tokens * min(config.gradient_accumulation_steps, self.growth)), round(tokens))

    def estimate(self, config: Config, tokens: int | None = None) -> Estimate:
        """`tokens` is the most that a micro-batch computes. By default the rows are full."""
        sizes, (optimizers, state) = self.sizes, self._optimizers(config)
        savers = resolve_savers(config, self.device, self.model.decoder, optimizers, self.sharded)
        row = round(config.dataset.max_seq_len * max(1, self.sequences_per_row))
        tokens = tokens or config.batch_size * row
        each = activations(sizes, self.loss, config, self.device, tokens, self._sharing(config), savers.keeps_graphs)
        job = Job(config, sizes, state, each, savers, self.device, self.sharded)
        peak = max(job.moments(), key=lambda moment: moment.total)
        workspace, process = peak.workspace, self._process(config, optimizers)
        if not savers.step_on_host:
            workspace += state.noise
        disk = sum(job.resting("disk").values())
        if self.device.type == "cpu":
            peak = dataclasses.replace(peak, workspace=workspace + process)
            return Estimate(peak, {}, peak.total, disk, savers)
        if self.device.type == "cuda":
            workspace += _CUDA_WORKSPACE
        offloaded = job.resting("host")
        passing = max(sizes.head.weights, sizes.embedding.weights)  # a tensor on its way from or to a file
        host = sum(offloaded.values()) + process + _CUDA_PROCESS + passing
        if savers.step_on_host:
            host += max(state.block_workspace, state.head_workspace)
        return Estimate(dataclasses.replace(peak, workspace=workspace), offloaded, host, disk, savers)

    @property
    def local_ranks(self) -> int:
        """Ranks that share this machine's memory and disk."""
        return int(os.environ.get("LOCAL_WORLD_SIZE", self.ranks))
