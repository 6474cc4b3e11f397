"""Causal attention that stays inside each example, at a cost that follows the examples' lengths."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from memtune.data.batch import PackedBatch
from memtune.data.prefixes import PrefixTree
from memtune.models.cache import Decode, Prefill
from memtune.models.cached_attention import attend_to_cache, key_weights
from memtune.models.capped_attention import compiled_capped_attention
from memtune.models.sinks import Sequences, attend_with_sinks
from memtune.runtime.device import has_native_bf16
from memtune.runtime.tensors import gather_rows

WINDOW_QUERIES = 512  # masks and capped scores cover this many queries at a time, so they never grow with the square


def gathered_bytes(q_size: int, kv_size: int, itemsize: int) -> int:
    """What FlashAttention's backward pass takes for each gathered key: the key and its value, their gradients for each
    query head and then summed, and one of those in fp32."""
    return itemsize * (4 * kv_size + 2 * q_size) + 4 * kv_size


class Scores(NamedTuple):
    """How queries score keys."""

    window: int | None = None  # a query sees this many keys, its own included
    scale: float | None = None  # None: one over the root of head_dim
    cap: float | None = None  # scores become cap * tanh(scores / cap), which no fused kernel of torch's does


def fits_flash(head_dim: int) -> bool:
    return head_dim % 8 == 0 and head_dim <= 256


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    batch: PackedBatch,
    scores: Scores,
    compile: bool = False,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """q is [tokens, heads, head_dim]; k and v may have fewer heads. `sinks` is [heads]: see `sinks.py`."""
    if isinstance(batch.cache, Decode):
        return attend_to_cache(q, batch.cache.add_keys(k, v, scores.window), scores.scale, scores.cap, sinks)
    if isinstance(batch.cache, Prefill):
        batch.cache.store_keys(k, v)
    if compile and q.is_cuda and scores.cap is not None:
        out = _capped_attention(q, k, v, batch, scores)
        if out is not None:
            return out
    suits_flash = q.dtype == torch.bfloat16 and fits_flash(q.shape[-1]) and scores.cap is None
    if q.is_cuda and has_native_bf16(q.device) and suits_flash:
        return variable_length_attention(q, k, v, batch, scores, sinks)
    return _ExampleAttention.apply(q, k, v, sinks, batch, scores)


def _capped_attention(q: Any, k: Any, v: Any, batch: PackedBatch, scores: Scores) -> torch.Tensor | None:
    assert scores.cap is not None
    options = scores.window, scores.scale, scores.cap
    if not isinstance(batch, PrefixTree):
        return compiled_capped_attention(q, k, v, batch.cu_seqlens, *options)

    def on_whole_examples(*parts: torch.Tensor) -> torch.Tensor | None:
        """That kernel's mask takes as many queries as keys, so shared queries are repeated."""
        q, k, v = (gather_rows(part, batch.key_rows) for part in parts)
        out = compiled_capped_attention(q, k, v, batch.cu_key_lengths, *options)
        return None if out is None else out.index_select(0, batch.run_rows)

    return checkpoint(on_whole_examples, q, k, v, use_reentrant=False, preserve_rng_state=False)


@functools.cache
def _flash_kernel() -> tuple[Any, bool]:
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn, "enable_gqa" in inspect.signature(varlen_attn).parameters


def _flash(q: Any, k: Any, v: Any, sinks: torch.Tensor | None, sequences: Sequences, scores: Scores) -> torch.Tensor:
    if sinks is not None:
        return attend_with_sinks(q, k, v, sinks, sequences, scores.window, scores.scale)
    kernel, supports_gqa = _flash_kernel()
    options: dict[str, Any] = {"window_size": ((scores.window or 0) - 1, 0), "scale": scores.scale}
    if supports_gqa:
        options["enable_gqa"] = True
    return kernel(q, k, v, *sequences, **options)


def variable_length_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    batch: PackedBatch,
    scores: Scores,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """One launch of FlashAttention for the whole batch. It runs outside the compiled code, so lengths may vary."""
    _, supports_gqa = _flash_kernel()
    if not supports_gqa:
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))
    longest = max(batch.lengths)
    if not isinstance(batch, PrefixTree):
        return _flash(q, k, v, sinks, Sequences(batch.cu_seqlens, batch.cu_seqlens, longest, longest), scores)

    # Where a sequence has fewer queries than keys, FlashAttention aligns its causal mask and its window to the last
    # key. torch's own `causal_lower_right` rests on that.
    keys, values = gather_rows(k, batch.key_rows), gather_rows(v, batch.key_rows)
    sources = {keys.data_ptr(): k.detach(), values.data_ptr(): v.detach()}

    def keep(tensor: torch.Tensor) -> tuple[torch.Tensor, bool]:
        """Gathered keys are many times the size of the tree's, so the backward pass gathers them again."""
        source = sources.pop(tensor.data_ptr(), None)
        return (tensor.detach(), False) if source is None else (source, True)

    def restore(kept: tuple[torch.Tensor, bool]) -> torch.Tensor:
        tensor, is_source = kept
        return tensor.index_select(0, batch.key_rows) if is_source else tensor

    sequences = Sequences(batch.cu_seqlens, batch.cu_key_lengths, longest, max(batch.key_lengths))
    with torch.autograd.graph.saved_tensors_hooks(keep, restore):
        return _flash(q, keys, values, sinks, sequences, scores)


Rows = slice | torch.Tensor


class _Span(NamedTuple):
    """Queries, and the keys that they can see."""

    queries: slice
    keys: list[Rows]  # the last part ends with the queries' own tokens, and all of an earlier part is visible
    scores: Scores  # with a window only if that cuts any keys off
    is_fused: bool  # whether it takes the CPU's own kernel


def _spans(batch: PackedBatch, scores: Scores, on_cpu: bool, has_sinks: bool) -> Iterator[_Span]:
    key_lengths = batch.key_lengths if isinstance(batch, PrefixTree) else batch.lengths
    start = key_start = 0
    for length, key_length in zip(batch.lengths, key_lengths, strict=True):
        own, shared, window = slice(start, start + length), key_length - length, scores.window or key_length
        path = batch.key_rows[key_start : key_start + key_length] if isinstance(batch, PrefixTree) and shared else None
        if window >= key_length and scores.cap is None and not has_sinks and (on_cpu or path is None):
            yield _Span(own, [own] if path is None else [path[:shared], own], scores._replace(window=None), on_cpu)
        else:
            for first in range(0, length, WINDOW_QUERIES):
                last, first_key = min(first + WINDOW_QUERIES, length), max(0, shared + first - window + 1)
                keys = slice(start + first_key, start + last) if path is None else path[first_key : shared + last]
                yield _Span(slice(start + first, start + last), [keys], scores, False)
        start, key_start = start + length, key_start + key_length


def _heads_first(tensor: torch.Tensor, rows: Rows) -> torch.Tensor:
    """In fp32 unless bf16 is fast: the CPU's kernel is slower in bf16 even where matmuls are not."""
    part = tensor[rows].transpose(0, 1)[None]
    return part if tensor.device.type != "cpu" and has_native_bf16(tensor.device) else part.float()


def attend_to_suffix(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scores: Scores, sinks: torch.Tensor | None = None
) -> torch.Tensor:
    """Attention on [1, heads, tokens, head_dim] tensors, where the queries are the last of the keys' tokens."""
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))  # else CUDA takes its slow kernel
    (window, scale, cap), queries, keys = scores, q.shape[2], k.shape[2]
    has_kernel = cap is None and sinks is None
    if has_kernel and window is None and queries == keys:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
    key_index = torch.arange(keys, device=q.device)
    distance = key_index[keys - queries :, None] - key_index
    visible = (distance >= 0) & (distance < (window or keys))
    if has_kernel:
        return F.scaled_dot_product_attention(q, k, v, attn_mask=visible, scale=scale)
    if sinks is not None:
        sinks = sinks[:, None, None].expand(1, -1, queries, 1)
    return key_weights((q @ k.mT).float() * (scale or q.shape[-1] ** -0.5), ~visible, cap, sinks).to(v.dtype) @ v


def _fused_forward(q: Any, k: Any, v: Any, span: _Span) -> tuple[torch.Tensor, torch.Tensor]:
    """The result, and each query's log-sum of scores. The parts of the keys are attended apart, and then weighted."""
    kernel, queries = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu, _heads_first(q, span.queries)
    *earlier, own = span.keys
    out, log_sum = kernel(queries, _heads_first(k, own), _heads_first(v, own), is_causal=True, scale=span.scores.scale)
    for keys in earlier:
        part, part_log_sum = kernel(queries, _heads_first(k, keys), _heads_first(v, keys), scale=span.scores.scale)
        out.lerp_(part, (part_log_sum - log_sum).sigmoid()[..., None])
        log_sum.copy_(torch.logaddexp(log_sum, part_log_sum))
    return out, log_sum


class _ExampleAttention(torch.autograd.Function):
    """A kernel call per example. Only the batch's own tensors are kept for backward, never their fp32 copies."""

    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, v: Any, sinks: Any, batch: PackedBatch, scores: Scores) -> torch.Tensor:
        out = q.new_empty(q.shape)
        ctx.spans, ctx.log_sums = list(_spans(batch, scores, q.device.type == "cpu", sinks is not None)), {}
        ctx.key_dtype = torch.float32 if isinstance(batch, PrefixTree) else k.dtype  # a shared key has many gradients
        for span in ctx.spans:
            if span.is_fused:
                part, ctx.log_sums[span.queries.start] = _fused_forward(q, k, v, span)
            else:
                (keys,) = span.keys
                part = attend_to_suffix(
                    _heads_first(q, span.queries), _heads_first(k, keys), _heads_first(v, keys), span.scores, sinks
                )
            out[span.queries] = part[0].transpose(0, 1)
        ctx.save_for_backward(q, k, v, sinks, out)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # type: ignore[override]
        q, k, v, sinks, out = ctx.saved_tensors
        if sinks is not None:
            sinks = sinks.detach().float().requires_grad_()  # a leaf that gathers its gradient from all the spans
        totals = [q.new_zeros(q.shape), *(t.new_zeros(t.shape, dtype=ctx.key_dtype) for t in (k, v))]
        for span in ctx.spans:
            queries, incoming = _heads_first(q, span.queries), _heads_first(gradient, span.queries)
            for keys in span.keys:
                parts = queries, _heads_first(k, keys), _heads_first(v, keys)
                if span.is_fused:
                    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
                    results = _heads_first(out, span.queries), ctx.log_sums[span.queries.start]
                    gradients = kernel(incoming, *parts, *results, 0.0, keys is span.keys[-1], scale=span.scores.scale)
                else:
                    with torch.enable_grad():
                        leaves = [part.detach().requires_grad_() for part in parts]
                        attended = attend_to_suffix(leaves[0], leaves[1], leaves[2], span.scores, sinks)
                        attended.backward(incoming)
                    gradients = [leaf.grad for leaf in leaves]
                for total, rows, part in zip(totals, (span.queries, keys, keys), gradients, strict=True):
                    part = part[0].transpose(0, 1).to(total.dtype)
                    if isinstance(rows, slice):
                        total[rows].add_(part)
                    else:
                        total.index_add_(0, rows, part)
        return (
            totals[0],
            totals[1].to(k.dtype),
            totals[2].to(v.dtype),
            None if sinks is None else sinks.grad,
            None,
            None,
        )
