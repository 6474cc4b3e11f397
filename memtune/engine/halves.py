"""Techniques for the two token-wise halves of a block: compiling them, and running the second one in tiles."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from memtune.models.decoder import Block, after_attention, before_attention, up_to_last_layer
from memtune.runtime.compiler import Compiled
from memtune.runtime.device import reseed

Half = Callable[..., Any]


def _one_graph(half: Half) -> Half:
    """Compile a half once for training, checkpointing and validation alike.

    Without gradients it runs the training graph and drops what that saved. A second graph would take as long to
    compile, and might round differently from the recompute.
    """
    compiled = Compiled(half)

    def run(block: Block, *arguments: Any) -> Any:
        if torch.is_grad_enabled():
            return compiled(block, *arguments)
        with torch.enable_grad():
            leaves = [a.detach().requires_grad_() if isinstance(a, torch.Tensor) else a for a in arguments]
            return tree_map_only(torch.Tensor, torch.Tensor.detach, compiled(block, *leaves))

    return run


_COMPILED = _one_graph(before_attention), _one_graph(up_to_last_layer)


class _Tiles(torch.autograd.Function):
    """Keeps only the half's inputs. Backward recomputes a tile at a time, so the MLP's wide tensors stay small."""

    @staticmethod
    def forward(ctx: Any, x: Any, attended: Any, run: Any, tiles: list[slice], skip_output: bool) -> torch.Tensor:
        ctx.run, ctx.tiles = run, tiles
        ctx.save_for_backward(x, attended)
        out = torch.empty_like(x)
        for rows in () if skip_output else tiles:
            out[rows] = run(rows, x[rows], attended[rows])
        return out

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # type: ignore[override]
        inputs = ctx.saved_tensors
        found = [torch.empty_like(tensor) for tensor in inputs]
        for rows in ctx.tiles:
            leaves = [tensor[rows].detach().requires_grad_() for tensor in inputs]
            with torch.enable_grad():
                ctx.run(rows, *leaves, graph_only=True).backward(gradient[rows])
            for total, leaf in zip(found, leaves, strict=True):
                total[rows] = leaf.grad
        return (*found, None, None, None)


def halves(compile: bool, tile_tokens: int | None, seed: int | None, replay: bool) -> tuple[Half, Half]:
    """The functions that a block runs with. In a `replay` only the graph is wanted, not the output.

    `seed` is given when the block has dropout: a tile must draw the same mask each time it runs.
    """
    before, most = _COMPILED if compile else (before_attention, up_to_last_layer)
    if tile_tokens is None:
        return before, functools.partial(after_attention, most=most, graph_only=replay)

    def tiled(block: Block, x: torch.Tensor, attended: torch.Tensor) -> torch.Tensor:
        def run(rows: slice, x: torch.Tensor, attended: torch.Tensor, graph_only: bool = False) -> torch.Tensor:
            if seed is not None:
                reseed(x.device, seed + 1 + rows.start)
            return after_attention(block, x, attended, most, graph_only)

        tiles = [slice(start, start + tile_tokens) for start in range(0, len(x), tile_tokens)]
        return _Tiles.apply(x, attended, run, tiles, replay)

    return before, tiled
