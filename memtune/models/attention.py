"""Causal attention that stays inside each example, at a cost that follows the examples' lengths."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from memtune.data.batch import PackedBatch
from memtune.models.capped_attention import compiled_capped_attention
from memtune.runtime.device import has_native_bf16

WINDOW_QUERIES = 512  # masks and capped scores cover this many queries at a time, so they never grow with the square


class Scores(NamedTuple):
    """How queries score keys."""

    window: int | None = None  # a query sees this many keys, its own included
    scale: float | None = None  # None: one over the root of head_dim
    cap: float | None = None  # scores become cap * tanh(scores / cap), which no fused kernel of torch's does


def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, batch: PackedBatch, scores: Scores, compile: bool = False
) -> torch.Tensor:
    """q is [tokens, heads, head_dim]; k and v may have fewer heads."""
    if compile and q.is_cuda and scores.cap is not None:
        out = compiled_capped_attention(q, k, v, batch.cu_seqlens, scores.window, scores.scale, scores.cap)
        if out is not None:
            return out
    fits_flash = q.dtype == torch.bfloat16 and q.shape[-1] % 8 == 0 and q.shape[-1] <= 256 and scores.cap is None
    if q.is_cuda and has_native_bf16(q.device) and fits_flash:
        return variable_length_attention(q, k, v, batch, scores)
    return _ExampleAttention.apply(q, k, v, batch.lengths, scores)


@functools.cache
def _flash_kernel() -> tuple[Any, bool]:
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn, "enable_gqa" in inspect.signature(varlen_attn).parameters


def variable_length_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, batch: PackedBatch, scores: Scores
) -> torch.Tensor:
    """One launch of FlashAttention for the whole batch. It runs outside the compiled code, so lengths may vary."""
    kernel, supports_gqa = _flash_kernel()
    options: dict[str, Any] = {"window_size": ((scores.window or 0) - 1, 0), "scale": scores.scale}
    if supports_gqa:
        options["enable_gqa"] = True
    else:
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))
    longest = max(batch.lengths)
    return kernel(q, k, v, batch.cu_seqlens, batch.cu_seqlens, longest, longest, **options)


def _spans(lengths: tuple[int, ...], scores: Scores) -> Iterator[tuple[slice, slice, Scores]]:
    """Runs of queries, each with the keys that it can see, and with a window only if that cuts any off."""
    start = 0
    for length in lengths:
        stop, window = start + length, min(scores.window or length, length)
        if window == length and scores.cap is None:
            yield slice(start, stop), slice(start, stop), scores._replace(window=None)
        else:
            for first in range(start, stop, WINDOW_QUERIES):
                last = min(first + WINDOW_QUERIES, stop)
                yield slice(first, last), slice(max(start, first - window + 1), last), scores
        start = stop


def _heads_first(tensor: torch.Tensor, rows: slice) -> torch.Tensor:
    """In fp32 unless bf16 is fast: the CPU's kernel is slower in bf16 even where matmuls are not."""
    part = tensor[rows].transpose(0, 1)[None]
    return part if tensor.device.type != "cpu" and has_native_bf16(tensor.device) else part.float()


def attend_to_suffix(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scores: Scores) -> torch.Tensor:
    """Attention on [1, heads, tokens, head_dim] tensors, where the queries are the last of the keys' tokens."""
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))  # else CUDA takes its slow kernel
    (window, scale, cap), queries, keys = scores, q.shape[2], k.shape[2]
    if window is None and cap is None and queries == keys:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
    key_index = torch.arange(keys, device=q.device)
    distance = key_index[keys - queries :, None] - key_index
    visible = (distance >= 0) & (distance < (window or keys))
    if cap is None:
        return F.scaled_dot_product_attention(q, k, v, attn_mask=visible, scale=scale)
    capped = ((q @ k.mT).float() * ((scale or q.shape[-1] ** -0.5) / cap)).tanh() * cap
    return capped.masked_fill_(~visible, -torch.inf).softmax(-1).to(v.dtype) @ v


class _ExampleAttention(torch.autograd.Function):
    """A kernel call per example. Only the batch's own tensors are kept for backward, never their fp32 copies."""

    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, v: Any, lengths: tuple[int, ...], scores: Scores) -> torch.Tensor:
        out = q.new_empty(q.shape)
        ctx.spans, ctx.log_sums = list(_spans(lengths, scores)), {}
        for queries, keys, span_scores in ctx.spans:
            parts = _heads_first(q, queries), _heads_first(k, keys), _heads_first(v, keys)
            if q.device.type == "cpu" and span_scores.window is None and span_scores.cap is None:
                kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
                part, ctx.log_sums[queries.start] = kernel(*parts, is_causal=True, scale=span_scores.scale)
            else:
                part = attend_to_suffix(*parts, span_scores)
            out[queries] = part[0].transpose(0, 1)
        ctx.save_for_backward(q, k, v, out)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # type: ignore[override]
        q, k, v, out = ctx.saved_tensors
        totals = [t.new_zeros(t.shape) for t in (q, k, v)]
        for queries, keys, span_scores in ctx.spans:
            parts = _heads_first(q, queries), _heads_first(k, keys), _heads_first(v, keys)
            incoming = _heads_first(gradient, queries)
            if queries.start in ctx.log_sums:
                kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
                results = _heads_first(out, queries), ctx.log_sums[queries.start]
                gradients = kernel(incoming, *parts, *results, 0.0, True, scale=span_scores.scale)
            else:
                with torch.enable_grad():
                    leaves = [part.detach().requires_grad_() for part in parts]
                    gradients = torch.autograd.grad(
                        attend_to_suffix(leaves[0], leaves[1], leaves[2], span_scores), leaves, incoming
                    )
            for total, rows, part in zip(totals, (queries, keys, keys), gradients, strict=True):
                total[rows].add_(part[0].transpose(0, 1).to(total.dtype))
        return (*totals, None, None)
