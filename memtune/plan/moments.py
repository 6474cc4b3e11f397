"""The tensors on the device at the few moments of a step at which the peak can occur."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from memtune.config.schema import Config
from memtune.engine.savers import Savers, overlaps_reductions
from memtune.optim.kinds import OptimizerKind
from memtune.plan.activations import activations
from memtune.plan.sizes import Sizes, UnitSizes, compiles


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


class Job:
    def __init__(
        self,
        config: Config,
        kind: OptimizerKind,
        sizes: Sizes,
        savers: Savers,
        device: torch.device,
        sharded: bool,
        tokens: int,
    ) -> None:
        self.config, self.kind, self.sizes, self.savers = config, kind, sizes, savers
        self.device, self.sharded = device, sharded
        self.each = activations(sizes, config, self.device, tokens)
        self.accumulating = config.gradient_accumulation_steps > 1
        self.group = config.gradient_accumulation_steps if savers.layer_major else 1
        # Hidden states, or their gradients, between two stages.
        self.flow = self.group * (self.each.hidden + self.each.context)
        self.revisits = self.accumulating and not savers.layer_major  # all gradients exist from the second visit on
        self.shards_away = self.sharded and savers.weights == "host" and self.device.type != "cpu"
        self.streamed, self.at_once = savers.streamed, savers.at_once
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
        for name in found.keys() & {"weights", "gradients"} if self.shards_away and place == "host" else ():
            found[name] = int(found[name] * self.sizes.pinned_growth)
        if place == "host" and savers.step_on_host and not self.sharded:
            found["workspace"] = self.sizes.staging
        return found

    def _weights(self, *present: UnitSizes) -> int:
        total = self.sizes.total
        resident = 0 if self.streamed or self.shards_away else total.shard_weights
        if self.sharded and not self.config.fsdp_reshard_after_forward:
            return resident + total.weights
        return resident + sum(unit.weights for unit in present) * (self.streamed or self.sharded)

    def _state(self, in_flight: int) -> int:
        """On the device: all of it, or the bytes that are on their way in and out if it is offloaded."""
        if self.state_place == "none":
            return self.sizes.state
        if self.savers.step_on_host or self.kind.paged:
            return self.sizes.never_paged * self.kind.paged
        return in_flight

    def _state_in_backward(self, unit: str) -> int:
        return self._state(self.sizes.state_at.get(unit, 0) if self.at_once else 0)

    def _kept(self, blocks: int) -> int:
        """What the first `blocks` blocks hold for the backward pass."""
        recomputed = min(blocks, self.savers.recomputed_blocks)
        inputs = recomputed * self.each.hidden * (self.savers.inputs == "none")
        return self.group * (inputs + (blocks - recomputed) * self.each.kept)

    def _finished_gradients(self, blocks_done: int) -> int:
        """Gradients on the device while a block runs backward, besides that block's own."""
        sizes, savers = self.sizes, self.savers
        if self.revisits:
            return sizes.total.gradients
        tied = sizes.head.gradients if sizes.tied else 0  # it waits for the embedding's share
        if self.at_once or self.shards_away:
            return tied
        if savers.parked_gradients != "none":  # the last one put is still on its way
            return tied + (sizes.block.shard_gradients if blocks_done or tied else sizes.head.shard_gradients)
        return (tied or sizes.head.shard_gradients) + blocks_done * sizes.block.shard_gradients

    def _still_reducing(self, unit: UnitSizes) -> int:
        """The buffers of the unit's reduce-scatter, which runs beside the next unit's backward pass."""
        if not (self.sharded and overlaps_reductions(self.device)):
            return 0
        output_is_counted = not (self.at_once or self.shards_away)  # among the finished gradients
        return unit.gradients + (0 if output_is_counted else unit.shard_gradients)

    def moments(self) -> list[Breakdown]:
        count, recomputed = self.sizes.blocks, self.savers.recomputed_blocks
        # Activations fall and gradients rise on the way back, so the peak is at an end of a run of like blocks.
        ends = {count - 1, max(0, count - 2), min(recomputed, count - 1), max(0, recomputed - 1), 0}
        in_blocks = [moment for index in sorted(ends) if count for moment in self._in_block(index)]
        return [*self._at_head(), *in_blocks, *self._at_embedding(), *self._stepping()]

    def _at_head(self) -> Iterator[Breakdown]:
        sizes, head = self.sizes, self.sizes.head
        weights, state = self._weights(head, sizes.block), self._state_in_backward("head")
        kept = self._kept(sizes.blocks) + self.flow
        earlier = sizes.total.gradients if self.revisits else head.gradients * self.accumulating
        gradients = earlier + head.gradients * (1 if sizes.head_is_plain else 2)
        yield Breakdown(weights, gradients, state, kept, self.each.loss + self.each.conversion)
        if self.sharded:  # gathering and reducing each pass a unit through one more buffer of its size
            passing = head.weights if sizes.tied or not head.gradients else 2 * head.gradients
            yield Breakdown(weights, 0, state, kept, passing)

    def _in_block(self, index: int) -> Iterator[Breakdown]:
        """At the fullest point of the block's backward pass, and when its gradient is complete."""
        sizes, each, savers, block = self.sizes, self.each, self.savers, self.sizes.block
        done = sizes.blocks - 1 - index
        following = [block] if index else [sizes.embedding] * bool(sizes.embedding.gradients)
        being_written = (block if done or sizes.tied else sizes.head).gradients * (self.streamed and self.at_once)
        weights = self._weights(block, *following) + being_written
        state, finished = self._state_in_backward(f"block-{index}"), self._finished_gradients(done)

        kept = self._kept(index + 1) + self.flow + each.hidden
        if index < savers.recomputed_blocks:
            kept += each.kept - each.hidden + 2 * each.hidden * (savers.inputs != "none")
        # Compiled code builds the MLP's three gradients before it frees that half's activations; eager code, one.
        mlp_width = sizes.shape.mlp_width if sizes.shape else 4 * sizes.width
        mlp = block.gradients * 3 * mlp_width // (3 * mlp_width + 2 * sizes.width)
        own = (mlp if sizes.shape and compiles(self.config, self.device) else mlp // 3) + block.gradients * (
            self.group > 1
        )
        reducing = self._still_reducing(block if done or sizes.tied else sizes.head)
        workspace = each.running + each.conversion + block.weights * self.sharded + reducing
        yield Breakdown(weights, finished + own, state, kept, workspace)

        workspace = max(self._step_workspace() * self.at_once, block.gradients * self.sharded + reducing)
        own = 0 if self.revisits else block.gradients
        yield Breakdown(weights, finished + own, state, self._kept(index) + self.flow, workspace)

    def _at_embedding(self) -> Iterator[Breakdown]:
        sizes, embedding = self.sizes, self.sizes.embedding
        if embedding.gradients and sizes.blocks:
            own = 0 if sizes.tied or self.revisits else embedding.gradients
            weights = self._weights(embedding) + sizes.block.gradients * (self.streamed and self.at_once)
            # A reduce-scatter has an input and an output. gloo, on a CPU, also works on a copy of the input.
            reducing = embedding.gradients * (2 if self.device.type == "cpu" else 1) + embedding.shard_gradients
            # Outside the native decoder, a lookup builds a table of gradients of its own, to be added to the earlier one.
            second = sizes.table_gradient * (sizes.bridged is not None and (sizes.tied or self.accumulating))
            workspace = max(self.each.embedding + second, reducing * self.sharded)
            gradients = self._finished_gradients(sizes.blocks) + own
            yield Breakdown(weights, gradients, self._state_in_backward("embedding"), self.flow, workspace)

    def _step_workspace(self) -> int:
        return 0 if self.savers.step_on_host else self.sizes.step_workspace

    def _stepping(self) -> Iterator[Breakdown]:
        """While the optimizer steps the largest unit."""
        sizes = self.sizes
        large = max(sizes.head, sizes.block, key=lambda unit: unit.gradients)
        gradients, kept = sizes.total.shard_gradients, 0
        if self.at_once:
            gradients, kept = large.shard_gradients, self._kept(sizes.blocks) * (not sizes.tied) + self.flow
        elif self.savers.parked_gradients != "none":
            gradients = large.shard_gradients + sizes.block.shard_gradients
        if not self.shards_away:
            weights = self._weights(*([large, sizes.block] if self.streamed else []))
            if self.streamed and not self.at_once:  # the block before it is still being written back
                weights += sizes.block.gradients
            yield Breakdown(weights, gradients, self._state(sizes.most_state_in_flight), kept, self._step_workspace())
