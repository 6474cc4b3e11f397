"""Compiling a bridged model's blocks. What mixes tokens stays outside the graphs, so those serve for any lengths.

A block's code is not memtune's, so a graph may break anywhere. torch then compiles the pieces around the break.
"""

import warnings
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from memtune.errors import first_line
from memtune.models.bridge.tracing import Call
from memtune.models.kernels.experts import Experts, expert_paths
from memtune.runtime.compiler import Compiled, compile_in_pieces

_MOST_GRAPHS = 64  # a block that needs more is being compiled again for each length, or for each of its copies
_MIXERS = ("Attention", "Mixer", "DeltaNet", "ShortConv", "MambaLayer", "PLELayer")


def _run(block: nn.Module, x: torch.Tensor, call: Call) -> Any:
    return block(x, *call.arguments, **call.options)


def _left_uncompiled(block: nn.Module, uses_our_attention: bool) -> list[nn.Module]:
    """Mixers may loop over the tokens, and `transformers`' experts over what the router chose."""
    experts = [module for module in map(block.get_submodule, expert_paths(block)) if not isinstance(module, Experts)]
    if uses_our_attention:
        return experts
    return experts + [module for module in block.modules() if type(module).__name__.endswith(_MIXERS)]


class CompiledBlocks(Compiled):
    """Runs the blocks of one model. With no gradients it runs the same graphs, so that a recompute rounds as its first pass did."""

    def __init__(self) -> None:
        super().__init__(_run)
        self._prepared: set[nn.Module] = set()
        self._graphs = 0

    def _prepare(self, block: nn.Module, uses_our_attention: bool) -> None:
        if block not in self._prepared:
            self._prepared.add(block)
            for module in _left_uncompiled(block, uses_our_attention):
                module.forward = torch.compiler.disable(module.forward)  # type: ignore[method-assign]

    def run(self, block: nn.Module, x: torch.Tensor, call: Call, uses_our_attention: bool) -> Any:
        if x.shape[1] < 2 or not self.usable(x.device):
            return _run(block, x.clone(), call)
        self._prepare(block, uses_our_attention)
        self.compiled = self.compiled or compile_in_pieces(_run)
        has_gradients, counts = torch.is_grad_enabled(), torch._dynamo.utils.counters["stats"]
        graphs_before = counts["unique_graphs"]
        try:
            with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
                # A block may change its input in place, which a leaf does not allow.
                result = self.compiled(block, (x if has_gradients else x.detach().requires_grad_()).clone(), call)
        except torch._dynamo.exc.TorchDynamoException as error:
            self.failure = first_line(error)
            return self.run(block, x, call, uses_our_attention)
        self._graphs += counts["unique_graphs"] - graphs_before
        if self._graphs > _MOST_GRAPHS:
            self.failure = "this model's blocks are compiled again and again"
        return result if has_gradients else tree_map_only(torch.Tensor, torch.Tensor.detach, result)
