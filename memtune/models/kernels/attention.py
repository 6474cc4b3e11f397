"""Causal attention that stays inside each example, at a cost that follows the examples' lengths."""

import functools
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from memtune.data.batching.batch import PackedBatch
from memtune.data.batching.prefixes import PrefixTree
from memtune.models.cache import Decode, Prefill
from memtune.models.kernels.attention_options import AttentionOptions
from memtune.models.kernels.cached_attention import attend_to_cache
from memtune.models.kernels.capped_attention import compiled_capped_attention
from memtune.models.kernels.example_attention import ExampleAttention
from memtune.models.kernels.flash_passes import Sequences, attend_by_passes
from memtune.runtime.device import has_gpu_kernels, has_native_bf16, is_present
from memtune.runtime.fast_kernels import Kernel, may_use
from memtune.runtime.tensors import Tensors, gather_rows


def gathered_bytes(q_size: int, kv_size: int, itemsize: int) -> int:
    """The bytes that FlashAttention's backward pass takes for each gathered key: the key and its value, their gradients for each
    query head and then summed, and one of those in fp32."""
    return itemsize * (4 * kv_size + 2 * q_size) + 4 * kv_size


def takes_flash(device: torch.device, itemsize: int, head_dim: int) -> bool:
    """Whether attention without a cap runs in FlashAttention. A GPU that is only planned for is taken to have bf16."""
    if not (has_gpu_kernels(device) and itemsize == 2 and head_dim % 8 == 0 and head_dim <= 256):
        return False
    return may_use(Kernel.FLASH_ATTENTION) and (not is_present(device) or has_native_bf16(device))


def takes_capped_kernel(device: torch.device, compile: bool) -> bool:
    return compile and has_gpu_kernels(device) and may_use(Kernel.CAPPED_ATTENTION)


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    batch: PackedBatch,
    options: AttentionOptions,
    compile: bool = False,
    sinks: torch.Tensor | None = None,
    kept: Tensors | None = None,
) -> torch.Tensor:
    """q is [tokens, heads, head_dim]; k and v may have fewer heads. `sinks` is [heads]: see `flash_passes.py`.

    `kept` is as a `BlockRunner`'s `kept_attention`. The compiled kernel for capped scores keeps nothing.
    """
    if isinstance(batch.cache, Decode):
        return attend_to_cache(q, k, v, batch.cache, options, sinks)
    if isinstance(batch.cache, Prefill):
        k, v = batch.cache.add_keys(k, v)
    if options.cap is not None and takes_capped_kernel(q.device, compile):
        out = _capped_attention(q, k, v, batch, options)
        if out is not None:
            return out
    if options.cap is None and takes_flash(q.device, q.itemsize, q.shape[-1]):
        return variable_length_attention(q, k, v, batch, options, sinks, kept)
    return ExampleAttention.apply(q, k, v, sinks, batch, options, kept)


def _capped_attention(q: Any, k: Any, v: Any, batch: PackedBatch, options: AttentionOptions) -> torch.Tensor | None:
    assert options.cap is not None
    window_scale_cap = options.window, options.scale, options.cap
    if not isinstance(batch, PrefixTree):
        return compiled_capped_attention(q, k, v, batch.cu_seqlens, *window_scale_cap)

    def on_whole_examples(*parts: torch.Tensor) -> torch.Tensor | None:
        """The capped kernel's mask takes as many queries as keys, so shared queries are repeated."""
        q, k, v = (gather_rows(part, batch.key_rows) for part in parts)
        out = compiled_capped_attention(q, k, v, batch.cu_key_lengths, *window_scale_cap)
        return None if out is None else out.index_select(0, batch.run_rows)

    if len(q) < len(k):  # the other keys are from the cache, and what their queries give is not used
        q = F.pad(q, (0, 0, 0, 0, 0, len(k) - len(q)))
    return checkpoint(on_whole_examples, q, k, v, use_reentrant=False, preserve_rng_state=False)


@functools.cache
def _flash_kernel() -> tuple[Any, bool]:
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn, "enable_gqa" in inspect.signature(varlen_attn).parameters


def _flash(
    q: Any,
    k: Any,
    v: Any,
    sinks: torch.Tensor | None,
    sequences: Sequences,
    options: AttentionOptions,
    kept: Tensors | None,
) -> torch.Tensor:
    if sinks is not None or kept is not None:
        return attend_by_passes(q, k, v, sinks, sequences, options.window, options.scale, kept)
    kernel, supports_gqa = _flash_kernel()
    keywords: dict[str, Any] = {"window_size": ((options.window or 0) - 1, 0), "scale": options.scale}
    if supports_gqa:
        keywords["enable_gqa"] = True
    return kernel(q, k, v, *sequences, **keywords)


def variable_length_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    batch: PackedBatch,
    options: AttentionOptions,
    sinks: torch.Tensor | None = None,
    kept: Tensors | None = None,
) -> torch.Tensor:
    """One launch of FlashAttention for the whole batch. It runs outside the compiled code, so lengths may vary."""
    _, supports_gqa = _flash_kernel()
    if not supports_gqa:
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))
    longest = max(batch.lengths)
    if not isinstance(batch, PrefixTree):
        return _flash(q, k, v, sinks, Sequences(batch.cu_seqlens, batch.cu_seqlens, longest, longest), options, kept)

    # Where a sequence has fewer queries than keys, FlashAttention aligns its causal mask and its window to the last
    # key. torch's own `causal_lower_right` rests on that.
    keys, values = gather_rows(k, batch.key_rows), gather_rows(v, batch.key_rows)
    sources = {keys.data_ptr(): k.detach(), values.data_ptr(): v.detach()}

    def keep(tensor: torch.Tensor) -> tuple[torch.Tensor, bool]:
        """Gathered keys are many times the size of the tree's, so the backward pass gathers them again."""
        source = sources.pop(tensor.data_ptr(), None)
        return (tensor.detach(), False) if source is None else (source, True)

    def restore(saved: tuple[torch.Tensor, bool]) -> torch.Tensor:
        tensor, is_source = saved
        return tensor.index_select(0, batch.key_rows) if is_source else tensor

    sequences = Sequences(batch.cu_seqlens, batch.cu_key_lengths, longest, max(batch.key_lengths))
    with torch.autograd.graph.saved_tensors_hooks(keep, restore):
        return _flash(q, keys, values, sinks, sequences, options, kept)
