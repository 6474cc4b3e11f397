"""A run's predicted memory: the fullest moment of a step, and what the process takes besides."""

import dataclasses
import os
from dataclasses import dataclass

import torch

from memtune.config.schema import SYNTHETIC, Config
from memtune.config.sizes import GiB, MiB
from memtune.engine.model import Model
from memtune.engine.savers import Savers, resolve_savers, step_device
from memtune.models.decoder import Decoder
from memtune.optim.kinds import OptimizerKind, describe
from memtune.plan.bridged import footprint
from memtune.plan.moments import Breakdown, Job
from memtune.plan.sizes import Sizes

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
    """Estimates for one model and optimizer, under any savers, batch and sequence length."""

    def __init__(self, model: Model, device: torch.device, ranks: int = 1, sharded: bool = False) -> None:
        self.model, self.device, self.ranks, self.sharded = model, device, ranks, sharded or ranks > 1
        self._bridged = None if isinstance(model.decoder, Decoder) else footprint(model)  # before it is loaded
        self._sizes: dict[torch.device, tuple[OptimizerKind, Sizes]] = {}

    def sizes(self, config: Config) -> tuple[OptimizerKind, Sizes]:
        where = step_device(config, self.device, self.sharded)
        if where not in self._sizes:
            kind = describe(config, where)
            self._sizes[where] = kind, Sizes(self.model, config, kind, self.ranks, where, self._bridged)
        return self._sizes[where]

    def estimate(self, config: Config, tokens: int | None = None) -> Estimate:
        """`tokens` is the most in a micro-batch. By default the rows are full."""
        kind, sizes = self.sizes(config)
        savers = resolve_savers(config, self.device, self.model.decoder, kind, self.sharded)
        tokens = tokens or config.batch_size * config.dataset.max_seq_len
        job = Job(config, kind, sizes, savers, self.device, self.sharded, tokens)
        peak = max(job.moments(), key=lambda moment: moment.total)
        peak = dataclasses.replace(peak, workspace=peak.workspace + sizes.noise * (not savers.step_on_host))
        process = _PROCESS + _COMPILER * (config.compile or kind.library == "torchao")
        process += _LIBRARY * (
            kind.library in ("torchao", "bitsandbytes") or bool(config.lora and config.lora.quantize_base)
        )
        process += _TOKENIZER_PER_TOKEN * sizes.vocabulary * (config.dataset.source != SYNTHETIC)
        offloaded = job.resting("host")
        if self.device.type == "cpu":
            peak = dataclasses.replace(peak, workspace=peak.workspace + process)
            return Estimate(peak, {}, peak.total, sum(job.resting("disk").values()), savers)
        if self.device.type == "cuda":
            peak = dataclasses.replace(peak, workspace=peak.workspace + _CUDA_WORKSPACE)
        passing = max(sizes.head.weights, sizes.embedding.weights)  # a tensor on its way from or to a file
        host = sum(offloaded.values()) + process + _CUDA_PROCESS + passing + sizes.step_workspace * savers.step_on_host
        return Estimate(peak, offloaded, host, sum(job.resting("disk").values()), savers)

    @property
    def local_ranks(self) -> int:
        """Ranks that share this machine's memory and disk."""
        return int(os.environ.get("LOCAL_WORLD_SIZE", self.ranks))
