"""Peak memory: the largest of the few moments in a step at which it can occur."""

import dataclasses
import os
from dataclasses import dataclass

import torch

from memtune.config.schema import Config
from memtune.config.sizes import GiB, MiB
from memtune.engine.model import Model
from memtune.engine.savers import Savers, resolve_savers, step_device
from memtune.engine.updates import buckets_in_flight
from memtune.optim.kinds import OptimizerKind, describe
from memtune.optim.layout import BUCKET_ELEMENTS
from memtune.plan.activations import activations
from memtune.plan.sizes import Sizes, UnitSizes
from memtune.runtime.allocator import HEAP_BUFFER_BYTES

# Resident memory of the process itself, measured on Linux with the CPU build of torch.
_PROCESS, _COMPILER, _TOKENIZER_PER_TOKEN, _LIBRARY = 440 * MiB, 110 * MiB, 1000, 30 * MiB
_CUDA_PROCESS = 2 * GiB  # an allowance for CUDA's libraries on the host; not measured
_CUDA_WORKSPACE = 64 * MiB  # cuBLAS, for the forward and the backward thread


@dataclass(frozen=True)
class Breakdown:
    weights: int
    gradients: int
    optimizer_state: int
    activations: int
    workspace: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer_state + self.activations + self.workspace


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
        self._sizes: dict[torch.device, tuple[OptimizerKind, Sizes]] = {}

    def sizes(self, config: Config) -> tuple[OptimizerKind, Sizes]:
        where = step_device(config, self.device, self.sharded)
        if where not in self._sizes:
            kind = describe(config, where)
            self._sizes[where] = kind, Sizes(self.model, config, kind, self.ranks, where)
        return self._sizes[where]

    def estimate(self, config: Config, tokens: int | None = None) -> Estimate:
        """`tokens` is the most in a micro-batch. By default the rows are full."""
        kind, sizes = self.sizes(config)
        savers = resolve_savers(config, self.device, sizes.blocks, kind, self.sharded)
        job = _Job(self, config, kind, sizes, savers, tokens or config.batch_size * config.dataset.max_seq_len)
        peak = max(job.moments(), key=lambda moment: moment.total)
        peak = dataclasses.replace(peak, workspace=peak.workspace + sizes.noise * (not savers.step_on_host))
        process = _PROCESS + _COMPILER * (config.compile or kind.library == "torchao")
        process += _LIBRARY * (
            kind.library in ("torchao", "bitsandbytes") or bool(config.lora and config.lora.quantize_base)
        )
        process += _TOKENIZER_PER_TOKEN * sizes.shape.vocabulary * (config.dataset.source != "synthetic")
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


class _Job:
    def __init__(
        self, planner: Planner, config: Config, kind: OptimizerKind, sizes: Sizes, savers: Savers, tokens: int
    ) -> None:
        self.config, self.kind, self.sizes, self.savers = config, kind, sizes, savers
        self.device, self.sharded = planner.device, planner.sharded
        self.each = activations(sizes, config, self.device, tokens)
        self.accumulating = config.gradient_accumulation_steps > 1
        self.group = config.gradient_accumulation_steps if savers.layer_major else 1
        self.shards_away = self.sharded and savers.weights == "host" and self.device.type != "cpu"
        self.streamed = savers.weights != "none" and not self.sharded
        self.at_once = savers.in_backward and config.clip_grad_norm is None
        self.state_place = "host" if savers.state == "none" and (savers.step_on_host or kind.paged) else savers.state

    def resting(self, place: str) -> dict[str, int]:
        savers, total = self.savers, self.sizes.total
        amounts = {
            "weights": (savers.weights, total.shard_weights),
            "gradients": (
                "host" if self.shards_away and not self.at_once else savers.parked_gradients,
                total.shard_gradients,
            ),
            "optimizer_state": (self.state_place, self.sizes.state),
            "activations": (savers.inputs, savers.recomputed_blocks * self.group * self.each.hidden),
        }
        found = {name: size for name, (where, size) in amounts.items() if where == place}
        if place == "host" and savers.step_on_host and not self.sharded:
            found["workspace"] = self.sizes.staging
        return found

    def _weights(self, *present: UnitSizes) -> int:
        total = self.sizes.total
        resident = 0 if self.streamed or self.shards_away else total.shard_weights
        if self.sharded and not self.config.fsdp_reshard_after_forward:
            return resident + total.weights
        return resident + sum(unit.weights for unit in present) * (self.streamed or self.sharded)

    def _state(self, reading: UnitSizes | None, writing: bool) -> int:
        """On the device: all of it, or the buckets on their way in and out."""
        if self.state_place == "none":
            return self.sizes.state
        if self.savers.step_on_host or self.kind.paged:
            return 0
        ahead, largest = buckets_in_flight(self.device), max(self.sizes.total.buckets)
        behind = min(self.sizes.state, ahead * BUCKET_ELEMENTS * 2 + largest) * writing
        return min(self.sizes.state, behind + (sum(reading.buckets[:ahead]) if reading else 0))

    def _kept(self, blocks: int) -> int:
        """What the first `blocks` blocks hold for the backward pass."""
        recomputed = min(blocks, self.savers.recomputed_blocks)
        inputs = recomputed * self.each.hidden * (self.savers.inputs == "none")
        return self.group * (inputs + (blocks - recomputed) * self.each.kept)

    def _finished_gradients(self, blocks_done: int) -> int:
        """Gradients on the device while a block runs backward, besides that block's own."""
        sizes, savers = self.sizes, self.savers
        if self.accumulating and not savers.layer_major:
            return sizes.total.gradients
        tied = sizes.head.gradients if sizes.shape.tied else 0  # it waits for the embedding's share
        if self.at_once or self.shards_away:
            return tied
        if savers.parked_gradients != "none":  # the last one put is still on its way
            return tied + (sizes.block.shard_gradients if blocks_done or tied else sizes.head.shard_gradients)
        return (tied or sizes.head.shard_gradients) + blocks_done * sizes.block.shard_gradients

    def moments(self) -> list[Breakdown]:
        sizes, each, savers = self.sizes, self.each, self.savers
        block, head, embedding, count = sizes.block, sizes.head, sizes.embedding, sizes.blocks
        flow, stepping = self.group * each.hidden, self.at_once
        # Gathering and reducing each pass a unit through one more buffer of its size.
        gathering, reducing = (block.weights * self.sharded, block.gradients * self.sharded)
        earlier = (
            sizes.total.gradients
            if self.accumulating and not savers.layer_major
            else head.gradients * self.accumulating
        )
        head_gradients = earlier + head.gradients * (1 if sizes.head_is_plain else 2)
        moments = [
            Breakdown(
                self._weights(head, block),
                head_gradients,
                self._state(None, False),
                self._kept(count) + flow,
                each.loss + each.conversion,
            ),
        ]
        if self.sharded:
            passing = head.weights if sizes.shape.tied or not head.gradients else 2 * head.gradients
            moments.append(
                Breakdown(self._weights(head, block), 0, self._state(None, False), self._kept(count) + flow, passing)
            )
        # Activations fall and gradients rise on the way back, so the peak is at an end of a run of like blocks.
        for index in {
            count - 1,
            max(0, count - 2),
            min(savers.recomputed_blocks, count - 1),
            max(0, savers.recomputed_blocks - 1),
            0,
        }:
            recomputes, done = index < savers.recomputed_blocks, count - 1 - index
            present = [block, block if index else embedding if embedding.gradients else None]
            written = (block if done or sizes.shape.tied else head).gradients * (self.streamed and stepping)
            weights = self._weights(*filter(None, present)) + written
            kept = self._kept(index + 1) + flow + each.hidden
            if recomputes:
                kept += each.kept - each.hidden + 2 * each.hidden * (savers.inputs != "none")
            state = self._state(block if stepping else None, stepping)
            finished = self._finished_gradients(done)
            own = block.gradients * (self.accumulating and savers.layer_major)
            # The MLP's gradients are built while its activations are freed.
            mlp = block.gradients * 3 * sizes.shape.mlp_width // (3 * sizes.shape.mlp_width + 2 * sizes.shape.width)
            fresh = mlp if self.config.compile and self.device.type in ("cpu", "cuda") else mlp // 3
            moments.append(
                Breakdown(weights, finished + own + fresh, state, kept, each.running + each.conversion + gathering)
            )
            alone = 0 if self.accumulating and not savers.layer_major else block.gradients
            workspace = max(self._step_workspace() * stepping, reducing)
            moments.append(Breakdown(weights, finished + alone, state, self._kept(index) + flow, workspace))
        if embedding.gradients:
            waiting = self._finished_gradients(count) + embedding.gradients * (
                not sizes.shape.tied and (savers.layer_major or not self.accumulating)
            )
            workspace = max(4 * each.hidden, embedding.gradients * 3 // 2 * self.sharded) + self._idle_heap()
            moments.append(Breakdown(self._weights(embedding), waiting, self._state(None, stepping), flow, workspace))
        return moments + self._stepping_moments()

    def _idle_heap(self) -> int:
        """On a CPU, what the blocks' backward pass left in the heap, when no gradients were kept to fill it."""
        if self.device.type != "cpu" or not (self.at_once or self.savers.parked_gradients != "none"):
            return 0
        each = self.each
        small = self._kept(self.sizes.blocks) + each.kept + each.running if each.hidden < HEAP_BUFFER_BYTES else 0
        return small + each.conversion + self._step_workspace()

    def _step_workspace(self) -> int:
        return 0 if self.savers.step_on_host else self.sizes.step_workspace

    def _stepping_moments(self) -> list[Breakdown]:
        sizes, savers = self.sizes, self.savers
        large = max(sizes.head, sizes.block, key=lambda unit: unit.gradients)
        weights = self._weights(*([large, sizes.block] if self.streamed else []))
        if self.shards_away:
            return []
        if self.at_once:
            kept = self._kept(sizes.blocks) * (not sizes.shape.tied) + self.group * self.each.hidden
            return [Breakdown(weights, large.shard_gradients, self._state(large, True), kept, self._step_workspace())]
        gradients = sizes.total.shard_gradients
        if savers.parked_gradients != "none":
            gradients = large.shard_gradients + sizes.block.shard_gradients
        return [Breakdown(weights, gradients, self._state(large, True), 0, self._step_workspace())]
