"""Causal attention that stays inside each example, at a cost that follows the examples' lengths."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from memtune.data.batch import PackedBatch
from memtune.runtime.device import has_native_bf16

_WINDOW_QUERIES = 512  # a mask is built for this many queries at a time, so it never grows with the square


def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, batch: PackedBatch, window: int | None) -> torch.Tensor:
    """q is [tokens, heads, head_dim]; k and v may have fewer heads. A query sees `window` keys, its own included."""
    head_dim = q.shape[-1]
    if q.is_cuda and q.dtype == torch.bfloat16 and has_native_bf16(q.device) and head_dim % 8 == 0 and head_dim <= 256:
        return variable_length_attention(q, k, v, batch, window)
    return _ExampleAttention.apply(q, k, v, batch.lengths, window)


@functools.cache
def _flash_kernel() -> tuple[Any, bool]:
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn, "enable_gqa" in inspect.signature(varlen_attn).parameters


def variable_length_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, batch: PackedBatch, window: int | None
) -> torch.Tensor:
    """One launch of FlashAttention for the whole batch. It runs outside the compiled code, so lengths may vary."""
    kernel, knows_groups = _flash_kernel()
    options: dict[str, Any] = {"window_size": (-1 if window is None else window - 1, 0)}
    if knows_groups:
        options["enable_gqa"] = True
    else:
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))
    longest = max(batch.lengths)
    return kernel(q, k, v, batch.boundaries, batch.boundaries, longest, longest, **options)


def _spans(lengths: tuple[int, ...], window: int | None) -> Iterator[tuple[slice, slice, int | None]]:
    """Runs of queries, each with the keys that it can see and the window if that cuts any off."""
    start = 0
    for length in lengths:
        stop = start + length
        if window is None or length <= window:
            yield slice(start, stop), slice(start, stop), None
        else:
            for first in range(start, stop, _WINDOW_QUERIES):
                last = min(first + _WINDOW_QUERIES, stop)
                yield slice(first, last), slice(max(start, first - window + 1), last), window
        start = stop


def _heads_first(tensor: torch.Tensor, rows: slice) -> torch.Tensor:
    """In fp32 unless bf16 is fast: the CPU's kernel is slower in bf16 even where matrix products are not."""
    part = tensor[rows].transpose(0, 1)[None]
    return part if tensor.device.type != "cpu" and has_native_bf16(tensor.device) else part.float()


def attend_to_suffix(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, window: int | None) -> torch.Tensor:
    """Attention on [1, heads, tokens, head_dim] tensors, where the queries are the last of the keys' tokens."""
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))  # else CUDA takes its slow kernel
    queries, keys = q.shape[2], k.shape[2]
    if window is None and queries == keys:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)
    key_index = torch.arange(keys, device=q.device)
    distance = key_index[keys - queries :, None] - key_index
    return F.scaled_dot_product_attention(q, k, v, attn_mask=(distance >= 0) & (distance < (window or keys)))


class _ExampleAttention(torch.autograd.Function):
    """A kernel call per example. Only the batch's own tensors are kept for backward, never their fp32 copies."""

    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, v: Any, lengths: tuple[int, ...], window: int | None) -> torch.Tensor:
        out = q.new_empty(q.shape)
        ctx.spans, ctx.log_sums = list(_spans(lengths, window)), {}
        for queries, keys, cut in ctx.spans:
            parts = _heads_first(q, queries), _heads_first(k, keys), _heads_first(v, keys)
            if q.device.type == "cpu" and cut is None:
                kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
                part, ctx.log_sums[queries.start] = kernel(*parts, is_causal=True)
            else:
                part = attend_to_suffix(*parts, cut)
            out[queries] = part[0].transpose(0, 1)
        ctx.save_for_backward(q, k, v, out)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # type: ignore[override]
        q, k, v, out = ctx.saved_tensors
        totals = [t.new_zeros(t.shape) for t in (q, k, v)]
        for queries, keys, cut in ctx.spans:
            parts = _heads_first(q, queries), _heads_first(k, keys), _heads_first(v, keys)
            incoming = _heads_first(gradient, queries)
            if queries.start in ctx.log_sums:
                kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
                found = kernel(incoming, *parts, _heads_first(out, queries), ctx.log_sums[queries.start], 0.0, True)
            else:
                with torch.enable_grad():
                    leaves = [part.detach().requires_grad_() for part in parts]
                    found = torch.autograd.grad(
                        attend_to_suffix(leaves[0], leaves[1], leaves[2], cut), leaves, incoming
                    )
            for total, rows, part in zip(totals, (queries, keys, keys), found, strict=True):
                total[rows].add_(part[0].transpose(0, 1).to(total.dtype))
        return (*totals, None, None)
