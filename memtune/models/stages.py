"""The seam between models and the rest: an embedding stage, blocks, and a head stage.

The engine and the planner never ask which class a model is. They use only the interface in this file.
"""

import collections
import contextlib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from memtune.data.batching.batch import PackedBatch
from memtune.errors import UserError
from memtune.models.head import Head, HeadOptions
from memtune.quant.linear import Linear
from memtune.runtime.tensors import Tensors

# For each block so far, what it returned after its hidden states: its routers' logits, or keys and values that it lends.
SideOutputs = Sequence[Sequence[torch.Tensor]]


SCORE_HEAD = "score"  # its name in `transformers`' classifiers


class FileMapping(NamedTuple):
    """Tensors of a model's files, and the tensors of the model that they become. Mostly one of each, unchanged."""

    keys: tuple[str, ...]
    names: tuple[str, ...]
    load: Callable[[Tensors], Tensors] | None = None
    save: Callable[[Tensors], Tensors] | None = None

    def as_saved(self, tensors: Tensors) -> Tensors:
        return self.save(tensors) if self.save else {self.keys[0]: tensors[self.names[0]]}


class BlockRunner:
    """Calls the parts of a block that treat each token alone. This one calls them plainly, and the engine's applies
    compilation, tiling and the shortcuts of a recompute. So a block holds none of those techniques.

    A part is a function of the block and of tensors that have a row for each token.
    """

    compile = False  # whether the block may use kernels that must be compiled
    # If this is empty, attention leaves its results here. If it is not, they are those, and attention is not computed.
    kept_attention: Tensors | None = None

    def run(self, part: Callable[..., Any], block: nn.Module, *inputs: Any) -> Any:
        return part(block, *inputs)

    def run_last(self, part: Callable[..., torch.Tensor], block: nn.Module, *inputs: Any) -> torch.Tensor:
        """Run the part that gives the block's output, in the shape of its first input. Later inputs may be None.

        That part takes one more argument, to pass as `skip_output` to a linear layer whose value no gradient needs.
        """
        return part(block, *inputs, None)


class Workload(NamedTuple):
    """A micro-batch, as the planner describes it to a model."""

    tokens: int
    longest: int  # tokens in one example
    images: int
    device: torch.device
    compiled: bool
    mlp_tile_tokens: int | None
    gathered_keys: int = 0  # the examples' tokens, if prefixes may be shared
    keeps_graphs: bool = False  # some blocks are not recomputed, so compiled code is asked to keep less
    image_tokens: int | None = None  # the most for one image, if the processor is set to a number


class Footprint(NamedTuple):
    """The bytes of activations that a model takes for a `Workload`."""

    saved: int  # saved by a block that keeps its graph, its input included; by the whole model if that has no blocks
    backward: int  # on top of `saved`, at the peak of the block's backward pass
    early_gradients: float  # the share of the block's own gradients that exists at that moment
    context: int = 0  # what all blocks read, from the embedding stage to its backward pass
    embedding_backward: int = 0  # what that stage takes at its fullest besides a lookup's needs, as for a vision tower


class AttentionSize(NamedTuple):
    """A block's attention, as the planner and the checks of kernels need to know it."""

    heads: int
    head_dim: int
    window: int | None = None
    cap: float | None = None
    has_sinks: bool = False


class DeltaNetSize(NamedTuple):
    heads: int
    key_dim: int
    value_dim: int


class Decoding(NamedTuple):
    """How a model generates."""

    in_stages: bool  # its stages use a batch's `cache`; otherwise it has `generate_alone`
    key_elements: int  # cached for each token, as keys and values
    state_bytes: int = 0  # cached for each answer, whatever its length
    shares_prefixes: bool = False  # tokens can follow any that are in the cache, since it has no state but their keys
    expires_after: int | None = None  # an answer's cache is valid only up to this length, as under LongRoPE
    max_positions: int | None = None  # the length of its table of positions, if it has one
    image_token: int | None = None  # what an image's features replace, if it can prefill images in stages


# From the logits [answers, vocab_size] of each answer's next token, to those tokens.
ChooseTokens = Callable[[torch.Tensor], torch.Tensor]


class StagedModel(nn.Module):
    """A causal language model under Hugging Face's parameter names. Its tensors are shapes until they are loaded.

    Between stages flow hidden states, [tokens, hidden_size]. A *context* is whatever else the embedding stage works out
    for a micro-batch, as nested tuples, lists and dicts. With no blocks, the whole model runs in the head stage.
    """

    route: str  # native, bridge or one_stage
    dtype: torch.dtype
    hidden_size: int
    embedding_path: str
    head_path: str
    start_paths: Sequence[str]  # the modules of each stage
    block_paths: Sequence[str]
    end_paths: Sequence[str]
    logit_scale: float = 1.0
    logit_cap: float | None = None
    route_notice: str | None = None  # why it does not take the native route
    one_stage_reason: str | None = None  # why it has no blocks

    has_tables_on_host = False  # once it is loaded
    has_score_head = False
    has_dropout = False
    has_router_loss = False
    router_loss_weight = 0.0  # the config's coefficient, even if the router loss is off
    can_compile = False
    can_tile_mlp = False
    can_keep_attention = False
    may_skip_parameters = False  # a pass may leave parameters unused, as it does a vision tower when there is no image
    accumulates_embedding_gradient = False  # in place, with no second tensor of the embedding's size
    converts_files = False  # its files may spell or split its tensors in their own way, which an export must keep

    def embed(self, batch: PackedBatch) -> tuple[torch.Tensor, Any]:
        """The first hidden states, and the context."""
        raise NotImplementedError

    def token_rows(self, context: Any) -> torch.Tensor | None:
        """Which rows of the hidden states are the batch's tokens, or None if all are, in the batch's order."""
        return None

    def run_block(
        self, index: int, x: torch.Tensor, context: Any, earlier: SideOutputs, runner: BlockRunner
    ) -> tuple[torch.Tensor, ...]:
        """The next hidden states, and then the block's side outputs, which later stages may read."""
        raise NotImplementedError

    def finish(self, x: torch.Tensor, context: Any, side_outputs: SideOutputs) -> tuple[torch.Tensor, Any]:
        """The final hidden states in the batch's order, and the router loss or None."""
        raise NotImplementedError

    def mixers(self) -> list[AttentionSize | DeltaNetSize]:
        """What mixes the tokens in each block."""
        raise NotImplementedError

    def decoding(self) -> Decoding:
        raise NotImplementedError

    def position_shift(self, ids: torch.Tensor, images: Callable[[], Tensors]) -> int:
        """What a prompt's images add to the position of each later token. `images` gives the vision tower's inputs."""
        return 0

    def generate_alone(
        self, inputs: Tensors, choose: ChooseTokens, stop_ids: Collection[int], max_new_tokens: int
    ) -> torch.Tensor:
        """Generate with the model's own loop and cache, for prompts of one length. All ranks must call this together.

        Returns the new tokens, [answers, tokens]. Those after an answer's stop token mean nothing.
        """
        raise NotImplementedError

    def footprint(self) -> Callable[[Workload], Footprint]:
        """The model's activation memory as a function of the workload. This must be called before the model is loaded."""
        raise NotImplementedError

    def verify(self, device: torch.device, weights_at_hand: Callable[[], contextlib.AbstractContextManager]) -> None:
        """Check with the loaded weights that the stages compute the right result, and fall back to one stage if not.

        Inside `weights_at_hand()`, each module's weights are on the device when the module is called.
        """

    def why_no_sharing(self) -> str | None:
        """Why sharing prefixes would change the examples' results, or None if it would not."""
        if self.has_router_loss:
            return "the router's loss is taken over each micro-batch's tokens"
        for module in self.modules():
            rates = [value for name, value in vars(module).items() if re.search("drop|jitter", name)]
            if isinstance(module, nn.Dropout):
                rates.append(module.p)
            if any(isinstance(rate, float) and rate > 0 for rate in rates):
                return "dropout gives each example its own values"
        return None

    def frozen_tables(self) -> list[str]:
        """The names of the frozen weights that are only ever looked up by token, and so could stay on the host."""
        uses = collections.Counter(self.canonical_names().values())
        tables = [
            f"{path}.weight"
            for path, module in self.named_modules()
            if isinstance(module, nn.Embedding) or hasattr(module, "read_rows")
        ]
        return [
            name
            for name in tables
            if self.block_paths and uses[name] == 1 and not (table := self.get_parameter(name)).requires_grad
            if len(table) >= self.vocab_size or "embed_tokens" in name  # which leaves out tables of positions
        ]

    def place_constants(self, device: torch.device) -> None:
        """Put the tables that the model works out for itself on the device."""

    def file_mappings(self, stored: Mapping[str, Sequence[int]]) -> list[FileMapping]:
        """How the tensors in the files, which have these names and shapes, map to the model's."""
        raise NotImplementedError

    def default_mappings(self, names: Collection[str]) -> list[FileMapping]:
        """How `transformers` would save these tensors."""
        return [FileMapping((name,), (name,)) for name in names]

    def served_paths(self) -> dict[str, str]:
        """For the language part of a multimodal model, maps its top modules' paths to those in the class that config.json names."""
        return {}

    def use_score_head(self, labels: int) -> None:
        """Replace the vocabulary's head, under the same name, with a classifier's head that has `labels` outputs."""
        if not self.block_paths:
            raise UserError(f"This model cannot be given a score head, since {self.one_stage_reason}. Choose another.")
        inputs = self.get_parameter(self.head_weight).shape[1]
        self.set_submodule(self.head_path, Linear(inputs, labels).to(self.dtype))
        self.has_score_head = True

    def saved_paths(self) -> dict[str, str]:
        """Maps module paths to those in saved files, where they differ: `served_paths`, and the score head's."""
        return self.served_paths() | ({self.head_path: SCORE_HEAD} if self.has_score_head else {})

    def head(self, options: HeadOptions | None = None) -> Head:
        projection: Any = self.get_submodule(self.head_path) if self.block_paths else None
        return Head(projection, self.logit_scale, self.logit_cap, options or HeadOptions())

    @property
    def embedding_weight(self) -> str:
        return f"{self.embedding_path}.weight"

    @property
    def head_weight(self) -> str:
        return f"{self.head_path}.weight"

    @property
    def tied(self) -> bool:
        return self.get_parameter(self.embedding_weight) is self.get_parameter(self.head_weight)

    @property
    def vocab_size(self) -> int:
        return len(self.get_parameter(self.embedding_weight))

    def canonical_names(self) -> dict[str, str]:
        """Maps each parameter's name to the name that it is stored under. The two differ for a tied head."""
        first_names = {id(parameter): name for name, parameter in self.named_parameters()}
        return {name: first_names[id(parameter)] for name, parameter in self.named_parameters(remove_duplicate=False)}

    def forward(self, batch: PackedBatch, runner: BlockRunner | None = None) -> torch.Tensor:
        """Logits [tokens, vocab_size], by the plain route. Training goes through the engine instead."""
        logits, _ = self.logits_and_router_loss(batch, runner)
        return logits

    def logits_and_router_loss(self, batch: PackedBatch, runner: BlockRunner | None = None) -> tuple[torch.Tensor, Any]:
        x, context = self.embed(batch)
        side_outputs: list[Sequence[torch.Tensor]] = []
        for index in range(len(self.block_paths)):
            x, *block_side_outputs = self.run_block(index, x, context, side_outputs, runner or BlockRunner())
            side_outputs.append(block_side_outputs)
        hidden, router_loss = self.finish(x, context, side_outputs)
        return self.head()(hidden), router_loss
