"""The forward and backward passes of a group of micro-batches, stage by stage.

The autograd graph is cut at every stage. With one micro-batch this is the ordinary order of work. With several, each
stage runs them all before the next one starts, so it is fetched once a pass and its gradient is complete at once.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from memtune.config.schema import Config
from memtune.data.batching.batch import PackedBatch
from memtune.data.batching.micro_batch import MicroBatch
from memtune.engine.recompute import SavingRunner
from memtune.engine.savers import Savers
from memtune.engine.store import Store
from memtune.engine.units import Unit, Units
from memtune.engine.weights import ResidentWeights
from memtune.models.cache import Decode
from memtune.models.head import Head, HeadOptions
from memtune.models.stages import BlockRunner, StagedModel
from memtune.runtime.allocator import release_free_heap
from memtune.runtime.device import is_host
from memtune.runtime.seeds import derive_seed, reseed
from memtune.runtime.tensors import Tensors

# A function of a micro-batch's final hidden states, the head, the batch, and the router loss or None.
AtHead = Callable[[torch.Tensor, Head, PackedBatch, Any], Any]
# A function of a micro-batch's index in its group, its embeddings and the batch, to other embeddings.
EditEmbeddings = Callable[[int, torch.Tensor, PackedBatch], torch.Tensor]
_SMALL_EMBEDDING = 1 << 26  # elements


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
    """The passes of one group. `seeds` has one entry for each micro-batch when the model has dropout."""

    def __init__(
        self,
        decoder: StagedModel,
        units: Units,
        weights: ResidentWeights,
        inputs: Store,
        config: Config,
        batches: Sequence[MicroBatch],
        seeds: Sequence[int] | None,
        max_tokens: int,
        savers: Savers,
    ) -> None:
        self.decoder, self.units, self.weights, self.inputs, self.config = decoder, units, weights, inputs, config
        self.batches, self.seeds, self.savers = batches, seeds, savers
        self.max_tokens = max_tokens  # the most in any micro-batch, so that a slot in the store is allocated once
        # For each micro-batch: its hidden states, and on the way back their gradient.
        self.hidden: list[torch.Tensor] = []
        self.contexts: list[Any] = []
        self.graphs: dict[tuple[int, int], tuple[torch.Tensor, Sequence[torch.Tensor]]] = {}
        # By micro-batch and block. These are leaves, which accumulate the gradients of all the later stages that read them.
        self.side_outputs: list[list[list[torch.Tensor]]] = [[] for _ in batches]
        self.edits: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # embeddings before and after a recipe's edit
        self.recomputes = False

    def _enter(self, unit: Unit, next_unit: Unit | None) -> None:
        self.weights.fetch(unit)
        if next_unit is not None:
            self.weights.prefetch(next_unit)

    def _seed(self, stage: int, batch_index: int) -> int | None:
        """Dropout depends on the stage and the micro-batch, not on the order of work, so a recompute replays it."""
        if self.seeds is None:
            return None
        seed = derive_seed(self.seeds[batch_index], stage)
        reseed(self.weights.device, seed)
        return seed

    def _embed(self, batch_index: int) -> tuple[torch.Tensor, Any]:
        def embed(batch: PackedBatch) -> tuple[torch.Tensor, Any]:
            x, context = self.decoder.embed(batch)
            # FSDP2 reduces a unit's gradients only if a backward pass visits it, even one that has nothing for them.
            return x if x.requires_grad else x.requires_grad_(torch.is_grad_enabled()).view_as(x), context

        self._seed(-1, batch_index)
        return self.units.embedding(embed, self.batches[batch_index].for_model)

    def _block(
        self, index: int, batch_index: int, x: torch.Tensor, is_recompute: bool = False, kept: Tensors | None = None
    ) -> Sequence[torch.Tensor]:
        config, seed = self.config, self._seed(index, batch_index)
        runner: BlockRunner = SavingRunner(
            config.compile, config.mlp_tile_tokens, seed, is_recompute, self.savers.keeps_graphs, kept
        )
        if isinstance(self.batches[batch_index].for_model.cache, Decode):
            runner = BlockRunner()  # such a step waits for its weights, so compiled code would gain nothing
        context, earlier = self.contexts[batch_index], self.side_outputs[batch_index]
        return self.units.blocks[index](lambda x: self.decoder.run_block(index, x, context, earlier, runner), x)

    def _keep(self, index: int, batch_index: int, tensors: Tensors) -> None:
        """Store what a block's recompute starts from."""
        token_bytes = sum(tensor.nbytes for tensor in tensors.values()) // len(tensors["x"])
        self.inputs.put((index, batch_index), tensors, reserve=(self.max_tokens + len(tensors) - 1) * token_bytes)

    def _edited(self, batch_index: int, x: torch.Tensor, context: Any, edit: EditEmbeddings) -> torch.Tensor:
        """The edit keeps a graph of its own, so that it runs once though the embedding runs again."""
        x, batch = x.detach().requires_grad_(self.units.embedding_trains), self.batches[batch_index].for_loss
        if (rows := self.decoder.token_rows(context)) is None:
            edited = edit(batch_index, x.clone(), batch)
        else:
            edited = x.index_copy(0, rows, edit(batch_index, x.index_select(0, rows), batch))
        if edited.requires_grad or self.units.embedding_trains:
            self.edits[batch_index] = x, edited
        return edited.contiguous()

    def backward_edits(self) -> None:
        """Backpropagate to the embedding's output, and to any tensors of the recipe's own."""
        while self.edits:
            batch_index, (x, edited) = self.edits.popitem()
            if edited.requires_grad:
                edited.backward(self.hidden[batch_index])
            self.hidden[batch_index] = torch.zeros_like(x) if x.grad is None else x.grad

    def forward(self, recomputed_blocks: int | None, edit: EditEmbeddings | None = None) -> None:
        """Run the embedding and the blocks. The first `recomputed_blocks` keep only their inputs; with None, nothing is kept."""
        blocks, training = self.units.blocks, recomputed_blocks is not None
        stages, self.recomputes = [*blocks, self.units.head], bool(recomputed_blocks)
        self._enter(self.units.embedding, stages[0])
        # The embedding's graph saves no tensor and is never run. It only shows which tensors of a context depend on trained weights.
        without_tensors = torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing)
        for batch_index in range(len(self.batches)):
            with torch.set_grad_enabled(training and self.units.embedding_trains), without_tensors:
                x, context = self._embed(batch_index)
            if edit:
                x = self._edited(batch_index, x, context, edit)
            self.hidden.append(x.detach())
            self.contexts.append(_cut(context))
        if blocks:
            self.weights.release(self.units.embedding)
        for index, unit in enumerate(blocks):
            self._enter(unit, stages[index + 1])
            for batch_index, x in enumerate(self.hidden):
                if recomputed_blocks is None or index < recomputed_blocks:
                    kept: Tensors | None = {} if training and self.savers.keeps_attention else None
                    if training and kept is None:  # now, so that its copy runs beside the block
                        self._keep(index, batch_index, {"x": x})
                    with torch.no_grad():
                        outputs = self._block(index, batch_index, x, kept=kept)
                    if kept is not None:
                        self._keep(index, batch_index, {"x": x} | kept)
                else:
                    outputs = self._block(index, batch_index, x.requires_grad_())
                    self.graphs[index, batch_index] = x, outputs
                self.hidden[batch_index] = outputs[0].detach()
                self.side_outputs[batch_index].append([side.detach().requires_grad_(training) for side in outputs[1:]])
            self.weights.release(unit)

    def prefetch_first_input(self) -> None:
        """Claim the input that the backward pass needs first, so that it is not sent away and then queued behind other reads."""
        self.inputs.prefetch((len(self.units.blocks) - 1, 0))

    def _at_head(self, batch_index: int, function: AtHead, head: Head) -> Any:
        def finish(x: torch.Tensor) -> Any:
            hidden, router_loss = self.decoder.finish(x, self.contexts[batch_index], self.side_outputs[batch_index])
            hidden = self.batches[batch_index].hidden_for_loss(hidden)
            return function(hidden, head, self.batches[batch_index].for_loss, router_loss)

        self._seed(len(self.units.blocks), batch_index)
        call: Callable[..., Any] = finish
        for unit in self.units.at_head:  # each one's hooks must surround the use of its weights
            call = functools.partial(unit, call)
        return call(self.hidden[batch_index])

    def _make_room_for_vocabulary(self) -> None:
        """On a CPU, release the free heap, which vocabulary-sized tensors cannot reuse. Generation has too few logits to gain."""
        if is_host(self.weights.device) and not any(batch.for_model.cache for batch in self.batches):
            release_free_heap()

    def _enter_head(self, next_unit: Unit | None, loss_scale: torch.Tensor | None) -> Head:
        self._make_room_for_vocabulary()
        for unit in self.units.at_head:
            self._enter(unit, next_unit)
        return self.decoder.head(HeadOptions(self.config.loss.chunk_tokens, self.config.compile, loss_scale))

    def apply_head(self, function: AtHead) -> list[Any]:
        """What the function returns for each micro-batch, where no backward pass follows."""
        head = self._enter_head(None, None)
        results = [self._at_head(batch_index, function, head) for batch_index in range(len(self.batches))]
        for unit in self.units.at_head:
            self.weights.release(unit)
        return results

    def backward_head(self, summed_loss: AtHead, scale: float, completes: bool) -> None:
        """Backpropagate each micro-batch's loss, times `scale`, as far as the last block."""
        blocks = self.units.blocks
        loss_scale = torch.full((), scale, dtype=torch.float32, device=self.weights.device)
        head = self._enter_head(blocks[-1] if blocks else None, loss_scale)
        for batch_index, x in enumerate(self.hidden):
            x.requires_grad_(bool(blocks))
            loss = self._at_head(batch_index, summed_loss, head)
            for unit in self.units.at_head:
                self.weights.expect_backward(unit, last=completes and batch_index + 1 == len(self.batches))
            loss.backward(loss_scale)
            assert x.grad is not None or not blocks, "the loss does not depend on the hidden states"
            self.hidden[batch_index] = x if x.grad is None else x.grad

    def backward_block(self, index: int, completes: bool) -> None:
        unit, count = self.units.blocks[index], len(self.batches)
        embedding = self.units.embedding if self.units.embedding_trains else None
        if index == 0 and embedding is not None and self.weights.prefetch_allocates:
            self._make_room_for_vocabulary()  # the embedding arrives while this block runs
        self._enter(unit, self.units.blocks[index - 1] if index else embedding)
        for batch_index in range(count):
            if (index, batch_index) in self.graphs:
                x, outputs = self.graphs.pop((index, batch_index))
            else:
                kept = dict(self.inputs.take((index, batch_index)))
                x = kept.pop("x").detach().requires_grad_()
                self.inputs.prefetch((index, batch_index + 1) if batch_index + 1 < count else (index - 1, 0))
                outputs = self._block(index, batch_index, x, is_recompute=True, kept=kept or None)
                del kept
            self.weights.expect_backward(unit, last=completes and batch_index + 1 == count)
            _backward(outputs, self.hidden[batch_index], self.side_outputs[batch_index].pop())
            assert x.grad is not None
            self.hidden[batch_index] = x.grad
            del x, outputs

    def backward_embedding(self, completes: bool) -> None:
        unit = self.units.embedding
        # All the activations' memory is free by now. To fault it in again costs a small model a tenth of its speed.
        if self.recomputes or self.decoder.vocab_size * self.decoder.hidden_size > _SMALL_EMBEDDING:
            self._make_room_for_vocabulary()
        self._enter(unit, None)
        for batch_index in range(len(self.batches)):
            outputs = self._embed(batch_index)
            self.weights.expect_backward(unit, last=completes and batch_index + 1 == len(self.batches))
            _backward(outputs, self.hidden[batch_index], self.contexts[batch_index])
