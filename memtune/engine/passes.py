"""The forward and backward passes of a group of micro-batches, stage by stage.

The autograd graph is cut at every stage. With one micro-batch this is the ordinary order of work. With several, each
stage runs them all before the next one starts, so it is fetched once a pass and its gradient is complete at once.
"""

from collections.abc import Callable, Sequence

import torch
from torch import nn

from memtune.config.schema import Config
from memtune.data.batch import PackedBatch
from memtune.engine.halves import halves
from memtune.engine.store import Store
from memtune.engine.units import Unit, Units
from memtune.engine.weights import ResidentWeights
from memtune.models.decoder import Decoder
from memtune.runtime.allocator import release_free_heap
from memtune.runtime.device import derive_seed, reseed

LossFunction = Callable[[torch.Tensor, nn.Module, PackedBatch], torch.Tensor]


class Passes:
    """One group's journey. `seeds` has one entry for each micro-batch when the model has dropout."""

    def __init__(
        self,
        decoder: Decoder,
        units: Units,
        weights: ResidentWeights,
        inputs: Store,
        config: Config,
        batches: Sequence[PackedBatch],
        seeds: Sequence[int] | None = None,
    ) -> None:
        self.decoder, self.units, self.weights, self.inputs, self.config = decoder, units, weights, inputs, config
        self.batches, self.seeds = [batch.to(weights.device) for batch in batches], seeds
        self.rotations = [decoder.rotation(batch.positions) for batch in self.batches]
        self.flow: list[
            torch.Tensor
        ] = []  # for each micro-batch: its hidden states, and on the way back their gradient
        self.graphs: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] = {}

    def _enter(self, unit: Unit, following: Unit | None) -> None:
        self.weights.fetch(unit)
        if following is not None:
            self.weights.prefetch(following)

    def _seed(self, stage: int, member: int) -> int | None:
        """Dropout depends on the stage and the micro-batch, not on the order of work, so a recompute replays it."""
        if self.seeds is None:
            return None
        seed = derive_seed(self.seeds[member], stage)
        reseed(self.weights.device, seed)
        return seed

    def _embed(self, member: int) -> torch.Tensor:
        return self.units.embedding(self.decoder.model.embed_tokens, self.batches[member])

    def _block(self, index: int, member: int, x: torch.Tensor, replay: bool = False) -> torch.Tensor:
        unit = self.units.blocks[index]
        functions = halves(self.config.compile, self.config.mlp_tile_tokens, self._seed(index, member), replay)
        return unit(lambda x: unit.members[0](x, self.batches[member], self.rotations[member], *functions), x)

    def forward(self, recomputed_blocks: int | None) -> None:
        """Up to the head. With None, nothing is kept for a backward pass."""
        blocks = self.units.blocks
        self._enter(self.units.embedding, blocks[0])
        with torch.no_grad():
            self.flow = [self._embed(member) for member in range(len(self.batches))]
        self.weights.release(self.units.embedding)
        fullest = self.config.batch_size * self.config.dataset.max_seq_len * self.flow[0][0].nbytes
        for index, unit in enumerate(blocks):
            self._enter(unit, blocks[index + 1] if index + 1 < len(blocks) else self.units.head)
            for member in range(len(self.flow)):
                x = self.flow[member]
                if recomputed_blocks is None or index < recomputed_blocks:
                    if recomputed_blocks is not None:
                        self.inputs.put((index, member), {"x": x}, reserve=fullest)
                    with torch.no_grad():
                        self.flow[member] = self._block(index, member, x)
                else:
                    self.graphs[index, member] = x, self._block(index, member, x.requires_grad_())
                    self.flow[member] = self.graphs[index, member][1].detach()
            self.weights.release(unit)
        self.inputs.flush()

    def head(self, loss_function: LossFunction, scale: float | None, completes: bool = False) -> torch.Tensor:
        """The group's summed loss. With a `scale`, each micro-batch's loss times that is backpropagated at once."""
        unit, decoder, losses = self.units.head, self.decoder, []
        if self.weights.device.type == "cpu":
            release_free_heap()
        self._enter(unit, None if scale is None else self.units.blocks[-1])
        for member, batch in enumerate(self.batches):
            self._seed(len(self.units.blocks), member)
            x = self.flow[member].requires_grad_(scale is not None)
            loss = unit(lambda x, batch: loss_function(decoder.model.norm(x), decoder.lm_head, batch), x, batch)
            if scale is not None:
                self.weights.expect_backward(unit, last=completes and member + 1 == len(self.batches))
                (loss * scale).backward()
                assert x.grad is not None, "the loss does not depend on the hidden states"
                self.flow[member] = x.grad
            losses.append(loss.detach().float())
        return torch.stack(losses).sum()

    def backward_block(self, index: int, completes: bool) -> None:
        unit, count = self.units.blocks[index], len(self.batches)
        embedding = self.units.embedding if self.units.embedding_trains else None
        self._enter(unit, self.units.blocks[index - 1] if index else embedding)
        for member in range(count):
            if (index, member) in self.graphs:
                x, y = self.graphs.pop((index, member))
            else:
                x = self.inputs.take((index, member))["x"].detach().requires_grad_()
                self.inputs.prefetch((index, member + 1) if member + 1 < count else (index - 1, 0))
                y = self._block(index, member, x, replay=True)
            self.weights.expect_backward(unit, last=completes and member + 1 == count)
            y.backward(self.flow[member])
            assert x.grad is not None
            self.flow[member] = x.grad
            del x, y

    def backward_embedding(self, completes: bool) -> None:
        unit = self.units.embedding
        self._enter(unit, None)
        for member in range(len(self.batches)):
            y = self._embed(member)
            self.weights.expect_backward(unit, last=completes and member + 1 == len(self.batches))
            y.backward(self.flow[member])
