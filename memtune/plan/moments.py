"""The tensors on the device at the few moments of a step at which the peak can occur."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from memtune.config.schema import Config
from memtune.engine.layout import Layout
from memtune.engine.savers import Savers
from memtune.plan.activations import Activations
from memtune.plan.sizes import Sizes, StateSizes, UnitSizes
from memtune.runtime.device import has_streams, is_host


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

    def plus(self, weights: int, activations: int) -> "Breakdown":
        return replace(self, weights=self.weights + weights, activations=self.activations + activations)


class Job:
    def __init__(
        self,
        config: Config,
        sizes: Sizes,
        state: StateSizes,
        per_batch: Activations,
        savers: Savers,
        device: torch.device,
        layout: Layout,
    ) -> None:
        self.config, self.sizes, self.state, self.per_batch, self.savers = config, sizes, state, per_batch, savers
        self.device, self.sharded, self.has_replicas = device, layout.is_sharded, layout.replicas > 1
        # What a recomputed block keeps.
        self.kept_input = per_batch.hidden + (per_batch.attention if savers.keeps_attention else 0)
        self.accumulating = config.gradient_accumulation_steps > 1
        self.group_size = config.gradient_accumulation_steps if savers.layer_major else 1
        # Hidden states, or their gradients, between two stages.
        self.between_stages = self.group_size * (per_batch.hidden + per_batch.context)
        self.revisits = self.accumulating and not savers.layer_major  # all gradients exist from the second visit on
        self.shards_on_host = self.sharded and savers.weights == "host" and not is_host(self.device)
        self.streamed, self.step_immediately = savers.streamed, savers.step_immediately
        self.resident_weights = sizes.resident_weights[savers.resident_blocks]
        self.in_flight = state.in_flight[savers.reads_tables_whole]
        self.state_place = "host" if savers.state == "none" and savers.step_on_host else savers.state

    def resting(self, place: str) -> dict[str, int]:
        """The bytes of each kind of tensor that are offloaded to `place`."""
        savers, total = self.savers, self.sizes.total
        growth = self.sizes.pinned_growth if self.shards_on_host and place == "host" else 1
        gradients_place = "host" if self.shards_on_host and not self.step_immediately else savers.pending_gradients
        amounts = {
            "weights": (savers.weights, int(total.shard_weights * growth) - self.resident_weights),
            "gradients": (gradients_place, int(total.shard_gradients * growth)),
            "optimizer_state": (self.state_place, self.state.stored),
            "activations": (savers.inputs, savers.recomputed_blocks * self.group_size * self.kept_input),
        }
        resting = {name: size for name, (where, size) in amounts.items() if where == place}
        if place == "host" and self.state.paged:
            resting["optimizer_state"] = resting.get("optimizer_state", 0) + self.state.paged
        if place == "host" and savers.step_on_host and not self.sharded:
            resting["workspace"] = self.state.host_step_buffers
        return resting

    def _weights(self, *present: UnitSizes) -> int:
        total = self.sizes.total
        resident = self.resident_weights if self.streamed or self.shards_on_host else total.shard_weights
        if self.sharded and not self.config.fsdp_reshard_after_forward:
            return resident + total.weights
        if self.streamed or self.sharded:
            return resident + sum(unit.weights for unit in present)
        return resident

    def _being_written(self, unit: UnitSizes) -> int:
        """The trained weights of a streamed unit that was stepped just before, on their way back to their store."""
        return unit.gradients if self.streamed and self.step_immediately else 0

    def _state(self, in_flight: int) -> int:
        """The bytes of optimizer state on the device: all of it, or only `in_flight` if it is offloaded."""
        if self.state_place == "none":
            return self.state.stored
        return 0 if self.savers.step_on_host else in_flight

    def _state_in_backward(self, in_flight: int) -> int:
        return self._state(in_flight if self.step_immediately else 0)

    def _saved(self, blocks: int) -> int:
        """What the first `blocks` blocks hold for the backward pass, and what passes between stages."""
        recomputed = min(blocks, self.savers.recomputed_blocks)
        inputs = recomputed * self.kept_input if self.savers.inputs == "none" else 0
        return self.group_size * (inputs + (blocks - recomputed) * self.per_batch.saved) + self.between_stages

    def _finished_gradients(self, blocks_done: int) -> int:
        """Gradients on the device while a block runs backward, besides that block's own."""
        sizes, savers = self.sizes, self.savers
        if self.revisits:
            return sizes.total.gradients
        tied = sizes.head.gradients if sizes.tied else 0  # it waits for the embedding's share
        if self.step_immediately or self.shards_on_host:
            return tied
        if savers.pending_gradients != "none":  # the last one put is still on its way
            return tied + (sizes.block.shard_gradients if blocks_done or tied else sizes.head.shard_gradients)
        return (tied or sizes.head.shard_gradients) + blocks_done * sizes.block.shard_gradients

    def _still_reducing(self, unit: UnitSizes) -> int:
        """The buffers of the unit's reduce-scatter, which runs beside the next unit's backward pass."""
        if not (self.sharded and has_streams(self.device)):
            return 0
        output_is_counted = not (self.step_immediately or self.shards_on_host)  # among the finished gradients
        return unit.gradients + (0 if output_is_counted else unit.shard_gradients)

    def moments(self) -> list[Breakdown]:
        count, recomputed = self.sizes.blocks, self.savers.recomputed_blocks
        moments = list(self._at_head())
        if count:
            # Activations fall and gradients rise on the way back, so the peak is at an end of a run of like blocks.
            for index in sorted({0, 1, recomputed - 1, recomputed, count - 2, count - 1} & set(range(count))):
                moments += self._in_block(index)
        moments += self._at_embedding()
        if not self.shards_on_host:
            moments += self._stepping_immediately() if self.step_immediately else self._stepping_at_the_end()
        return moments

    def between_steps(self) -> Breakdown:
        """The memory with no gradient and no activation, as when a teacher runs or answers are sampled."""
        return Breakdown(self._weights(), 0, self._state(0), 0, 0)

    def _at_head(self) -> Iterator[Breakdown]:
        sizes, head = self.sizes, self.sizes.head
        weights, state = self._weights(head, sizes.block), self._state_in_backward(self.in_flight.at_head)
        saved = self._saved(sizes.blocks)
        if self.savers.inputs != "none" and not self.savers.keeps_graphs:  # the last block's stays on the device
            saved += self.kept_input
        gradients = head.gradients if sizes.head_is_plain else 2 * head.gradients
        if self.revisits:
            gradients += sizes.total.gradients
        elif self.accumulating:
            gradients += head.gradients
        yield Breakdown(weights, gradients, state, saved, self.per_batch.loss + self.per_batch.conversion)
        if self.sharded:  # gathering and reducing each pass a unit through one more buffer of its size
            passing = head.weights if sizes.tied or not head.gradients else 2 * head.gradients
            yield Breakdown(weights, 0, state, saved, passing)

    def _in_block(self, index: int) -> Iterator[Breakdown]:
        """The memory at the peak of the block's backward pass, and when its gradient is complete."""
        sizes, per_batch, savers, block = self.sizes, self.per_batch, self.savers, self.sizes.block
        blocks_done = sizes.blocks - 1 - index
        previous = block if blocks_done or sizes.tied else sizes.head
        present = [block]
        if index:
            present.append(block)
        elif sizes.embedding.gradients or savers.resident_blocks:
            present.append(sizes.embedding)
        weights = self._weights(*present) + self._being_written(previous)
        next_in_line = index + 1 if self.has_replicas else index  # a unit that is being summed has yet to be stepped
        state = self._state_in_backward([*self.in_flight.at_blocks, self.in_flight.at_head][next_in_line])
        finished = self._finished_gradients(blocks_done)
        reducing = self._still_reducing(previous)
        if self.has_replicas and (self.step_immediately or savers.pending_gradients != "none"):
            finished += previous.shard_gradients  # it is being summed over the replicas

        saved = self._saved(index + 1) + per_batch.hidden
        if index < savers.recomputed_blocks:
            saved += per_batch.saved - self.kept_input
            if savers.inputs != "none":  # its own input, and the next one that is on its way
                saved += 2 * self.kept_input
        gradients = int(block.gradients * per_batch.early_gradients)
        if self.group_size > 1:
            gradients += block.gradients
        workspace = per_batch.backward + per_batch.conversion + reducing
        if self.sharded:
            workspace += block.weights
        yield Breakdown(weights, finished + gradients, state, saved, workspace)

        workspace = block.gradients + reducing if self.sharded else 0
        if self.step_immediately and not savers.step_on_host:
            workspace = max(workspace, self.state.block_workspace)
        gradients = 0 if self.revisits else block.gradients
        yield Breakdown(weights, finished + gradients, state, self._saved(index), workspace)

    def _at_embedding(self) -> Iterator[Breakdown]:
        sizes, embedding = self.sizes, self.sizes.embedding
        if not sizes.blocks:
            return
        if not embedding.gradients:  # it has no backward pass, but a frozen vision tower takes memory as it runs
            gradients = sizes.total.gradients if self.revisits else 0
            weights, state = self._weights(embedding), self._state(0)
            yield Breakdown(weights, gradients, state, self.between_stages, self.per_batch.embedding)
            return
        weights = self._weights(embedding) + self._being_written(sizes.block)
        gradients = self._finished_gradients(sizes.blocks)
        if not (sizes.tied or self.revisits):
            gradients += embedding.gradients
        if self.has_replicas and self.step_immediately:
            gradients += sizes.block.shard_gradients
        workspace = self.per_batch.embedding
        if sizes.tied or self.accumulating:
            workspace += sizes.lookup_gradient
        if self.sharded:  # a reduce-scatter has an input and an output. gloo, on a CPU, also copies the input.
            copies = 2 if is_host(self.device) else 1
            workspace = max(workspace, copies * embedding.gradients + embedding.shard_gradients)
        yield Breakdown(
            weights, gradients, self._state_in_backward(self.in_flight.at_embedding), self.between_stages, workspace
        )

    def _while_stepping(self, weights: int, gradients: int, saved: int, workspace: int, in_flight: int) -> Breakdown:
        return Breakdown(
            weights, gradients, self._state(in_flight), saved, 0 if self.savers.step_on_host else workspace
        )

    def _stepping_immediately(self) -> Iterator[Breakdown]:
        sizes, units, state, most = self.sizes, self.sizes.units, self.state, self.in_flight.most
        steps = [(units.head, sizes.head, 0 if sizes.tied else sizes.blocks, state.head_workspace)]
        steps.append((units.embedding, sizes.embedding, 0, state.head_workspace))
        for index in {0, 1, sizes.blocks - 1} & set(range(sizes.blocks)):
            steps.append((units.blocks[index], sizes.block, index, state.block_workspace))
        for unit, its_sizes, blocks_to_come, workspace in steps:
            weights = self._weights(its_sizes, sizes.block) if self.streamed else self._weights()
            # With a narrow window every unit has about as much in flight, and the largest figure leaves a margin.
            in_flight = most[unit.name] if self.savers.reads_tables_whole else max(most.values())
            saved = self._saved(blocks_to_come)
            yield self._while_stepping(weights, its_sizes.shard_gradients, saved, workspace, in_flight)

    def _stepping_at_the_end(self) -> Iterator[Breakdown]:
        """The memory while the head and a block are stepped. The largest unit is on the device beside a block in both cases."""
        sizes = self.sizes
        largest = max(sizes.head, sizes.block, key=lambda unit: unit.gradients)
        weights = self._weights()
        if self.streamed:  # and the block before them is still being written back
            weights = self._weights(largest, sizes.block) + sizes.block.gradients
        at_head = at_block = sizes.total.shard_gradients
        if self.savers.pending_gradients != "none":
            at_head = at_block = largest.shard_gradients + sizes.block.shard_gradients
        elif not sizes.tied:  # the head is stepped first, which frees its gradient
            at_block -= sizes.head.shard_gradients
        in_flight = max(self.in_flight.most.values())
        yield self._while_stepping(weights, at_head, 0, self.state.head_workspace, in_flight)
        yield self._while_stepping(weights, at_block, 0, self.state.block_workspace, in_flight)
