"""The forward and backward passes of a group of micro-batches, stage by stage.

The autograd graph is cut at every stage. With one micro-batch this is the ordinary order of work. With several, each
stage runs them all before the next one starts, so it is fetched once a pass and its gradient is complete at once.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from memtune.config.schema import Config
from memtune.data.batch import PackedBatch
from memtune.engine.halves import halves
from memtune.engine.store import Store
from memtune.engine.units import Unit, Units
from memtune.engine.weights import ResidentWeights
from memtune.models.staged import Staged
from memtune.runtime.allocator import release_free_heap
from memtune.runtime.device import derive_seed, reseed

LossFunction = Callable[[torch.Tensor, nn.Module, PackedBatch], torch.Tensor]


def _cut(outputs: Any) -> Any:
    """The same tensors as leaves of a new graph. One that stands in several places becomes one leaf."""
    leaves: dict[int, torch.Tensor] = {}

    def leaf(tensor: torch.Tensor) -> torch.Tensor:
        return leaves.setdefault(id(tensor), tensor.detach().requires_grad_()) if tensor.requires_grad else tensor

    return tree_map_only(torch.Tensor, leaf, outputs)


def _backward(outputs: Any, gradient: torch.Tensor, leaves: Any) -> None:
    """Backpropagate through a stage: from its hidden states, and from its other outputs, whose `leaves` were used."""
    pairs = {
        id(leaf): (tensor, leaf.grad)
        for tensor, leaf in zip(tree_leaves(outputs[1:]), tree_leaves(leaves), strict=True)
        if isinstance(leaf, torch.Tensor) and leaf.grad is not None
    }
    tensors, gradients = zip((outputs[0], gradient), *pairs.values(), strict=True)
    torch.autograd.backward(tensors, gradients)


class Passes:
    """One group's journey. `seeds` has one entry for each micro-batch when the model has dropout."""

    def __init__(
        self,
        decoder: Staged,
        units: Units,
        weights: ResidentWeights,
        inputs: Store,
        config: Config,
        batches: Sequence[PackedBatch],
        seeds: Sequence[int] | None,
        most_tokens: int,
    ) -> None:
        self.decoder, self.units, self.weights, self.inputs, self.config = decoder, units, weights, inputs, config
        self.batches, self.seeds = [batch.to(weights.device) for batch in batches], seeds
        self.most_tokens = most_tokens  # of any micro-batch, so that a slot in the store is made once
        # For each micro-batch: its hidden states, and on the way back their gradient.
        self.flow: list[torch.Tensor] = []
        self.contexts: list[Any] = []
        self.graphs: dict[tuple[int, int], tuple[torch.Tensor, Sequence[torch.Tensor]]] = {}
        self.router_logits: list[list[list[torch.Tensor]]] = [[] for _ in batches]  # by micro-batch and block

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

    def _embed(self, member: int) -> tuple[torch.Tensor, Any]:
        def embed(batch: PackedBatch) -> tuple[torch.Tensor, Any]:
            x, context = self.decoder.embed(batch)
            # FSDP2 reduces a unit's gradients only if a backward pass visits it, even one that has nothing for them.
            return x if x.requires_grad else x.requires_grad_(torch.is_grad_enabled()).view_as(x), context

        self._seed(-1, member)
        return self.units.embedding(embed, self.batches[member])

    def _block(self, index: int, member: int, x: torch.Tensor, replay: bool = False) -> Sequence[torch.Tensor]:
        functions = halves(self.config.compile, self.config.mlp_tile_tokens, self._seed(index, member), replay)
        return self.units.blocks[index](
            lambda x: self.decoder.run_block(index, x, self.contexts[member], *functions), x
        )

    def forward(self, recomputed_blocks: int | None) -> None:
        """Up to the head. With None, nothing is kept for a backward pass."""
        blocks, learning = self.units.blocks, recomputed_blocks is not None
        stages = [*blocks, self.units.head]
        self._enter(self.units.embedding, stages[0])
        # The graph keeps no tensor and is never run. It shows which tensors of a context have trained weights behind them.
        hollow = torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing)
        for member in range(len(self.batches)):
            with torch.set_grad_enabled(learning and self.units.embedding_trains), hollow:
                x, context = self._embed(member)
            self.flow.append(x.detach())
            self.contexts.append(_cut(context))
        if blocks:
            self.weights.release(self.units.embedding)
        fullest = self.most_tokens * self.flow[0][0].nbytes
        for index, unit in enumerate(blocks):
            self._enter(unit, stages[index + 1])
            for member, x in enumerate(self.flow):
                if recomputed_blocks is None or index < recomputed_blocks:
                    if learning:
                        self.inputs.put((index, member), {"x": x}, reserve=fullest)
                    with torch.no_grad():
                        outputs = self._block(index, member, x)
                else:
                    outputs = self._block(index, member, x.requires_grad_())
                    self.graphs[index, member] = x, outputs
                self.flow[member] = outputs[0].detach()
                self.router_logits[member].append([logits.detach().requires_grad_(learning) for logits in outputs[1:]])
            self.weights.release(unit)

    def head(self, loss_function: LossFunction, scale: float | None, completes: bool = False) -> torch.Tensor:
        """The group's summed loss. With a `scale`, each micro-batch's loss times that is backpropagated at once."""
        unit, blocks, losses = self.units.head, self.units.blocks, []
        head = self.decoder.logits_head()
        if scale is not None:
            head.loss_scale = torch.full((), scale, dtype=torch.float32, device=self.weights.device)

        def summed_loss(x: torch.Tensor, member: int) -> torch.Tensor:
            batch, router_logits = self.batches[member], tree_leaves(self.router_logits[member])
            hidden, router_loss = self.decoder.finish(x, self.contexts[member], router_logits)
            loss = loss_function(hidden, head, batch)
            if loss.dim():  # a recipe's loss may be a tensor of one element
                loss = loss.squeeze()
            # The router loss is a mean over its micro-batch, and no part of a validation loss.
            return loss if router_loss is None or scale is None else loss + router_loss * batch.trained_tokens

        if self.weights.device.type == "cpu":
            release_free_heap()
        self._enter(unit, blocks[-1] if blocks and scale is not None else None)
        for member, x in enumerate(self.flow):
            self._seed(len(blocks), member)
            loss = unit(summed_loss, x.requires_grad_(scale is not None and bool(blocks)), member)
            if scale is not None:
                self.weights.expect_backward(unit, last=completes and member + 1 == len(self.batches))
                loss.backward(head.loss_scale)
                assert x.grad is not None or not blocks, "the loss does not depend on the hidden states"
                self.flow[member] = x if x.grad is None else x.grad
            losses.append(loss.detach().float())
        return torch.stack(losses).sum()

    def backward_block(self, index: int, completes: bool) -> None:
        unit, count = self.units.blocks[index], len(self.batches)
        embedding = self.units.embedding if self.units.embedding_trains else None
        self._enter(unit, self.units.blocks[index - 1] if index else embedding)
        for member in range(count):
            if (index, member) in self.graphs:
                x, outputs = self.graphs.pop((index, member))
            else:
                x = self.inputs.take((index, member))["x"].detach().requires_grad_()
                self.inputs.prefetch((index, member + 1) if member + 1 < count else (index - 1, 0))
                outputs = self._block(index, member, x, replay=True)
            self.weights.expect_backward(unit, last=completes and member + 1 == count)
            _backward(outputs, self.flow[member], self.router_logits[member].pop())
            assert x.grad is not None
            self.flow[member] = x.grad
            del x, outputs

    def backward_embedding(self, completes: bool) -> None:
        unit = self.units.embedding
        if self.weights.device.type == "cpu":
            release_free_heap()
        self._enter(unit, None)
        for member in range(len(self.batches)):
            outputs = self._embed(member)
            self.weights.expect_backward(unit, last=completes and member + 1 == len(self.batches))
            _backward(outputs, self.flow[member], self.contexts[member])
