"""A `transformers` model in stages. Its own `forward` runs as far as the blocks, and their arguments are kept for later."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from memtune.data.batching.batch import PackedBatch
from memtune.errors import UserError, first_line
from memtune.models.bridge import footprint, layouts, routing
from memtune.models.bridge.compiling import CompiledBlocks
from memtune.models.bridge.recurrent import Groups, MixersApart
from memtune.models.bridge.stubs import bare_options, stubbed
from memtune.models.bridge.towers import checkpointed_layers
from memtune.models.bridge.tracing import Call, Unsplittable, block_result, path_of, trace_stages
from memtune.models.stages import (
    BlockRunner,
    SideOutputs,
    StagedModel,
)


class _Context(NamedTuple):
    inputs: list[dict[str, Any]]  # for each call of the model that the micro-batch takes
    calls: list[dict[int, Call]]  # for each call of the model: the arguments of each block that it does not skip
    added: list[dict[int, torch.Tensor]]  # for each call of the model: what it adds to each block's output
    token_indices: torch.Tensor | None  # where the batch's tokens are among the padded ones
    groups: Groups | None = None  # for recurrent mixers, if the examples are packed


class _ReachedEnd(Exception):
    pass


def _joined(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


class StagedOriginal(StagedModel):
    """Runs `original`, which was built from `config`, in stages. `longest` is the most tokens that an example will have.

    Unless `sees_images` is true, the model is given only text, and no images.
    """

    original: Any
    route = "bridge"
    has_dropout = True  # assumed, since any of its modules can draw random numbers
    may_skip_parameters = converts_files = True
    idle_paths: Sequence[str] = ()  # the towers of a model that is given text alone
    follows_positions = True  # until `verify` finds otherwise

    def __init__(
        self, original: Any, config: Any, dtype: torch.dtype, longest: int, sees_images: bool, why: str
    ) -> None:
        super().__init__()
        original.eval()
        self.sees_images, self.route_notice = sees_images, why
        # One tree of modules under two roots, so that parameters keep their names.
        self.__dict__.update(original=original, _modules=original._modules, _parameters=original._parameters)
        self.whole_config = config
        self.text_only, config = type(original.config) is not type(config), original.config
        self.constants = [(m, name, t) for m in original.modules() for name, t in m.named_buffers(recurse=False)]
        embedding_path = path_of(original, original.get_input_embeddings())
        head_path = path_of(original, original.get_output_embeddings())
        if not (embedding_path and head_path):
            raise UserError(f"This {config.model_type} model does not say which layers are its embedding and its head.")
        self.embedding_path, self.head_path = embedding_path, head_path
        self.dtype, self.hidden_size = dtype, self.get_parameter(self.embedding_weight).shape[1]
        self.has_router_loss = routing.has_router_loss(original)
        self.router_loss_weight = routing.router_loss_weight(original)
        parts = {"": config} | {name: getattr(config, name) for name in config.sub_configs}
        self.original_attention = {
            name: part._attn_implementation for name, part in parts.items() if part and part._attn_implementation
        }
        # Hooks collect the routers' logits, and would have each call compiled anew.
        self.can_compile, self._compiled_blocks = not self.has_router_loss, CompiledBlocks()
        self.layout, self.recurrent = layouts.ALONE, MixersApart(original.get_decoder())
        try:
            self._split(longest)
        except Unsplittable as error:
            self.run_as_one_stage(str(error))
        except Exception as error:  # a model that breaks the bridge's assumptions fails in many ways
            self.run_as_one_stage(f"it said '{first_line(error)}'")

    def _split(self, longest: int) -> None:
        stages = trace_stages(self.original, self.head_path)
        self.start_paths, self.block_paths, self.end_paths = stages.start, stages.blocks, stages.end
        self.hidden_size, self.extra_results = stages.hidden_size, stages.extra_results
        self.logit_scale, self.logit_cap = stages.logit_scale, stages.logit_cap
        if self.original.config.sub_configs and not self.sees_images:
            self.idle_paths = stages.idle
            for path in stages.idle:
                self.get_submodule(path).requires_grad_(False)
        self.layouts = layouts.candidates(self.original, longest)
        if self.sees_images:  # images need the model's own masks and positions
            self.layouts = [layout for layout in self.layouts if layout != layouts.PACKED]
        if layouts.PACKED in self.layouts:
            try:
                self.use_layout(layouts.PACKED)
                for index in footprint.one_of_each_kind(self):
                    footprint.count_block(self, index, tokens=4)
            except Exception:  # the model passes memtune's attention too little, or more than it supports
                self.layouts.remove(layouts.PACKED)
        self.use_layout(self.layouts[0])

    def drop_towers(self) -> None:
        """Leave out the towers, so that they are never loaded. An export copies their tensors from the model's files."""
        for path in self.idle_paths:
            self.set_submodule(path, nn.Identity())
        self.start_paths = [path for path in self.start_paths if path not in self.idle_paths]
        self.text_only = True

    def run_as_one_stage(self, reason: str) -> None:
        self.start_paths, self.block_paths, self.end_paths = [""], [], [""]
        self.can_compile = False
        self.logit_scale, self.logit_cap = 1.0, None  # its own `forward` applies them
        self.route, self.one_stage_reason, self.layouts = "one_stage", reason, [layouts.ALONE]
        self.use_layout(layouts.ALONE)

    def use_layout(self, layout: str) -> None:
        if (layout == layouts.PACKED) != (self.layout == layouts.PACKED):
            layouts.register_attention()
            self.original.set_attn_implementation(
                layouts.ATTENTION if layout == layouts.PACKED else self.original_attention
            )
        self.layout = layout

    def get_submodule(self, target: str) -> nn.Module:
        """Paths are the original's. A module can have the name of one of this class's methods, as RWKV's `head` does."""
        return self.original.get_submodule(target) if target else self

    def set_submodule(self, target: str, module: nn.Module, strict: bool = False) -> None:
        self.original.set_submodule(target, module, strict)

    def train(self, mode: bool = True) -> "StagedOriginal":
        self.original.train(mode)
        return self

    def place_constants(self, device: torch.device) -> None:
        for module, name, tensor in self.constants:
            setattr(module, name, tensor.to(device))

    def _record(self, inputs: dict[str, Any]) -> tuple[torch.Tensor, dict[int, Call], dict[int, torch.Tensor]]:
        """The first hidden states, what each block is given, and what is added to its output.

        Qwen3-VL adds an image's features between its first blocks. Stubs return zeros, so the next one gets just what was added.
        """
        calls: dict[int, Call] = {}
        added: dict[int, torch.Tensor] = {}
        first: list[torch.Tensor] = []  # the first hidden states, and zeros in their shape

        def arrive(x: torch.Tensor) -> None:
            if not first:
                first.extend([x, torch.zeros_like(x)])
            elif x is not first[1]:
                added[max(calls)] = x

        def block(index: int, *arguments: Any, **options: Any) -> Any:
            x, call = Call.split(arguments, options)
            arrive(x)
            calls[index] = call
            return block_result(first[1], self.extra_results)

        def end(x: torch.Tensor, *_: Any, **__: Any) -> None:
            if "pixel_values" in inputs or not first:
                arrive(x)
            raise _ReachedEnd

        functions = {path: functools.partial(block, index) for index, path in enumerate(self.block_paths)}
        with (
            stubbed(self, {**functions, **checkpointed_layers(self, self.start_paths), self.end_paths[0]: end}),
            contextlib.suppress(_ReachedEnd),
        ):
            self.original(**inputs, **bare_options(self.original))
        return first[0].flatten(0, 1), calls, added

    def embed(self, batch: PackedBatch) -> tuple[torch.Tensor, _Context]:
        inputs, token_indices = layouts.arrange(batch, self.layout)
        if not self.block_paths:
            return torch.zeros(batch.tokens, 1, device=batch.input_ids.device), _Context(inputs, [], [], token_indices)
        starts, calls, added = zip(*map(self._record, inputs), strict=True)
        groups = layouts.groups_for_mixers(batch) if self.layout == layouts.PACKED and self.recurrent.mixers else None
        return _joined(starts), _Context(inputs, list(calls), list(added), token_indices, groups)

    def token_rows(self, context: _Context) -> torch.Tensor | None:
        return context.token_indices

    def run_block(
        self, index: int, x: torch.Tensor, context: _Context, earlier: SideOutputs, runner: BlockRunner
    ) -> tuple[torch.Tensor, ...]:
        block, outputs, routed = self.get_submodule(self.block_paths[index]), [], []
        shapes = [inputs["input_ids"].shape for inputs in context.inputs]
        parts = x.split([shape.numel() for shape in shapes])
        for part, shape, calls, added in zip(parts, shapes, context.calls, context.added, strict=True):
            part = part.unflatten(0, shape)
            if (call := calls.get(index)) is not None:
                with routing.router_logits(self.original, block) as logits, self.recurrent.arranged(context.groups):
                    if runner.compile and self.can_compile:
                        part = self._compiled_blocks.run(block, part, call, self.layout == layouts.PACKED)
                    else:  # a block may change its input in place
                        part = block(part.clone(), *call.arguments, **call.options)
                part = part if self.extra_results is None else part[0]
                routed.append(logits)
            if index in added:
                part = part + added[index]
            outputs.append(part.flatten(0, 1))
        return _joined(outputs), *(_joined(logits) for logits in zip(*routed, strict=True))

    def finish(self, x: torch.Tensor, context: _Context, side_outputs: SideOutputs) -> tuple[torch.Tensor, Any]:
        def without_padding(tensor: torch.Tensor) -> torch.Tensor:
            return tensor if context.token_indices is None else tensor.index_select(0, context.token_indices)

        if not self.block_paths:
            results = [self.run_whole(inputs) for inputs in context.inputs]
            shares = [loss * (len(logits) / len(x)) for logits, loss in results if loss is not None]
            return without_padding(_joined([logits for logits, _ in results])), sum(shares) if shares else None
        x = without_padding(x)[None]
        for path in self.end_paths[:-1]:
            x = self.get_submodule(path)(x)
        router_logits = [without_padding(logits) for outputs in side_outputs for logits in outputs]
        return x[0], routing.router_loss(self.original, router_logits) if router_logits else None

    def run_whole(self, inputs: dict[str, Any]) -> tuple[torch.Tensor, Any]:
        """The logits and the router loss, from the model's own `forward`."""
        output = self.original(**inputs, use_cache=False)
        return output.logits.flatten(0, 1), self.router_loss_weight * output.aux_loss if self.has_router_loss else None
