"""Techniques for the parts of a native block: compiling them, and running the second half in tiles."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from memtune.data.batch import PackedBatch
from memtune.models.attention import Scores, attend
from memtune.models.capped_attention import at_least_a_tile, attend_capped
from memtune.models.decoder import Block, after_attention, before_attention
from memtune.runtime.compiler import Compiled
from memtune.runtime.device import reseed

Half = Callable[..., Any]
_SKIP_LAST = {False: torch.tensor(False), True: torch.tensor(True)}


def _one_graph(compiled: Compiled) -> Half:
    """Use one compiled graph for training, checkpointing and validation alike.

    Without gradients it runs the training graph and drops what that saved. A second graph would take as long to
    compile, and might round differently from the recompute.
    """

    def as_leaf(argument: Any) -> Any:
        if isinstance(argument, torch.Tensor) and argument.is_floating_point():
            return argument.detach().requires_grad_()
        return argument

    def run(*arguments: Any) -> Any:
        if torch.is_grad_enabled():
            return compiled(*arguments)
        with torch.enable_grad():
            return tree_map_only(torch.Tensor, torch.Tensor.detach, compiled(*map(as_leaf, arguments)))

    return run


_before, _after = _one_graph(Compiled(before_attention)), _one_graph(Compiled(after_attention))
_capped = _one_graph(Compiled(attend_capped, fallback=lambda *_: None))  # uncompiled, it would build every score


def _compiled_attention(q: Any, k: Any, v: Any, batch: PackedBatch, scores: Scores) -> torch.Tensor:
    if scores.cap is not None and q.is_cuda:
        window = torch.full((), scores.window or len(q), dtype=torch.int32, device=q.device)
        out = _capped(*map(at_least_a_tile, (q, k, v)), batch.boundaries, window, scores.scale, scores.cap)
        if out is not None:
            return out if len(out) == len(q) else out[: len(q)].clone()
    return attend(q, k, v, batch, scores)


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


def halves(compile: bool, tile_tokens: int | None, seed: int | None, replay: bool) -> tuple[Half, Half, Half]:
    """The functions that a block runs with: its first half, its attention, and its second half.

    In a `replay` only the graph is wanted, not the output. `seed` is given when the block has dropout: a tile must
    draw the same mask each time it runs.
    """
    before, attention, after = (
        (_before, _compiled_attention, _after) if compile else (before_attention, attend, after_attention)
    )

    def whole(block: Block, x: torch.Tensor, attended: torch.Tensor) -> torch.Tensor:
        return after(block, x, attended, _SKIP_LAST[replay])

    def tiled(block: Block, x: torch.Tensor, attended: torch.Tensor) -> torch.Tensor:
        def run(rows: slice, x: torch.Tensor, attended: torch.Tensor, graph_only: bool = False) -> torch.Tensor:
            if seed is not None:
                reseed(x.device, seed + 1 + rows.start)
            return after(block, x, attended, _SKIP_LAST[graph_only])

        assert tile_tokens is not None
        tiles = [slice(start, start + tile_tokens) for start in range(0, len(x), tile_tokens)]
        return _Tiles.apply(x, attended, run, tiles, replay)

    return before, attention, whole if tile_tokens is None else tiled
