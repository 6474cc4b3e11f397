"""The seam between models and the engine: an embedding stage, blocks, and a head stage."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from memtune.data.batch import PackedBatch
from memtune.models.linear import Linear

Tensors = dict[str, torch.Tensor]


class Part(NamedTuple):
    """Tensors of a model's files, and the tensors of the model that they become. Mostly one of each, unchanged."""

    keys: tuple[str, ...]
    names: tuple[str, ...]
    load: Callable[[Tensors], Tensors] | None = None
    save: Callable[[Tensors], Tensors] | None = None

    def as_saved(self, tensors: Tensors) -> Tensors:
        return self.save(tensors) if self.save else {self.keys[0]: tensors[self.names[0]]}


class Head(nn.Module):
    """Maps final hidden states to logits. A model that gives logits itself has no `projection`."""

    def __init__(self, projection: Linear | None, scale: float = 1.0, cap: float | None = None) -> None:
        super().__init__()
        self.projection, self.scale, self.cap = projection, scale, cap
        # The gradient that the engine will start the backward pass with. A loss that finds its gradients in the
        # forward pass can build it in.
        self.loss_scale: torch.Tensor | None = None

    @property
    def is_plain(self) -> bool:
        return type(self.projection) is Linear and self.projection.bias is None

    def shape_logits(self, logits: torch.Tensor) -> torch.Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.cap is None else (logits / self.cap).tanh() * self.cap

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.shape_logits(self.projection(hidden)) if self.projection else hidden


class Staged(nn.Module):
    """A causal language model under Hugging Face's parameter names. Its tensors are shapes until they are loaded.

    Between stages flow hidden states, [tokens, width]. A *context* is whatever else the embedding stage works out for
    a micro-batch, as nested tuples, lists and dicts. With no blocks, the whole model runs in the head stage.
    """

    dtype: torch.dtype
    width: int
    embedding_path: str
    head_path: str
    start_paths: Sequence[str]  # the modules of each stage
    block_paths: Sequence[str]
    end_paths: Sequence[str]
    logit_scale: float = 1.0
    logit_cap: float | None = None
    unsplittable: str | None = None  # why it has no blocks
    has_dropout = False
    has_router_loss = False

    def embed(self, batch: PackedBatch) -> tuple[torch.Tensor, Any]:
        """The first hidden states, and the context."""
        raise NotImplementedError

    def run_block(self, index: int, x: torch.Tensor, context: Any, *halves: Any) -> tuple[torch.Tensor, ...]:
        """The next hidden states, and then the logits of the block's routers if they have a loss."""
        raise NotImplementedError

    def finish(self, x: torch.Tensor, context: Any, router_logits: Sequence[torch.Tensor]) -> tuple[torch.Tensor, Any]:
        """The final hidden states in the batch's order, and the router loss or None."""
        raise NotImplementedError

    def generate(self, prompt: PackedBatch, stop_ids: Collection[int], most: int, temperature: float) -> Iterator[int]:
        """The tokens that follow the prompt, up to but not including a stop token. Temperature 0 is greedy."""
        raise NotImplementedError

    def place_constants(self, device: torch.device) -> None:
        """Put the tables that the model works out for itself on the device."""

    def file_parts(self, stored: Mapping[str, Sequence[int]]) -> list[Part]:
        """What files with tensors of these names and shapes hold."""
        return [Part((key,), (key,)) for key in stored if not key.endswith("rotary_emb.inv_freq")]

    def usual_parts(self, names: Collection[str]) -> list[Part]:
        """How `transformers` would save these tensors."""
        return [Part((name,), (name,)) for name in names]

    def logits_head(self) -> Head:
        projection = self.get_submodule(self.head_path) if self.block_paths else None
        return Head(projection, self.logit_scale, self.logit_cap)  # type: ignore[arg-type]

    @property
    def tables(self) -> tuple[str, str]:
        """The names of the embedding's and the head's weights."""
        return f"{self.embedding_path}.weight", f"{self.head_path}.weight"

    @property
    def tied(self) -> bool:
        return self.get_parameter(self.tables[0]) is self.get_parameter(self.tables[1])

    @property
    def vocabulary(self) -> int:
        return len(self.get_parameter(self.tables[0]))

    def held_names(self) -> dict[str, str]:
        """Each parameter's name, with the name that it is held under: they differ for a tied head."""
        held = {id(parameter): name for name, parameter in self.named_parameters()}
        return {name: held[id(parameter)] for name, parameter in self.named_parameters(remove_duplicate=False)}

    def forward(self, batch: PackedBatch) -> torch.Tensor:
        """Logits [tokens, vocabulary], by the plain route. Training goes through the engine instead."""
        return self.logits_and_router_loss(batch)[0]

    def logits_and_router_loss(self, batch: PackedBatch) -> tuple[torch.Tensor, Any]:
        (x, context), router_logits = self.embed(batch), []
        for index in range(len(self.block_paths)):
            x, *found = self.run_block(index, x, context)
            router_logits += found
        hidden, router_loss = self.finish(x, context, router_logits)
        return self.logits_head()(hidden), router_loss
