"""Attention for one new token of each answer, to the keys in the cache.

A GPU runs `cached_attention_kernel.py`, which reads the keys where they are. Its twin here gathers them first. The heads that
share a key head are the rows of one matmul, so queries are [answers, kv_heads, heads in a group, head_dim].
"""

from typing import Any

import torch

from memtune.models.cache import Decode
from memtune.models.kernels.attention_options import AttentionOptions
from memtune.models.kernels.cached_attention_on_cpu import CpuAttention
from memtune.runtime.compiler import runs_triton
from memtune.runtime.device import has_gpu_kernels, is_host
from memtune.runtime.fast_kernels import Kernel


def key_weights(logits: torch.Tensor, mask: torch.Tensor, cap: float | None, sinks: Any) -> torch.Tensor:
    """The attention weights for scaled fp32 scores. `sinks` has the scores' shape, with 1 in the dimension of the keys."""
    if cap is not None:
        logits = (logits / cap).tanh() * cap
    logits.masked_fill_(mask, -torch.inf)
    if sinks is None:
        return logits.softmax(-1)
    return torch.cat([logits, sinks.float()], dim=-1).softmax(-1)[..., :-1]


def _gathered(tensor: torch.Tensor, slots: torch.Tensor, answers: int) -> torch.Tensor:
    """The keys or values in those slots, as [answers, kv_heads, columns, head_dim]."""
    return tensor.index_select(0, slots).view(answers, -1, *tensor.shape[1:]).transpose(1, 2)


class _GatheredAttention:
    """One step's attention, for all the layers that have these options. Its shapes do not depend on any tensor's values."""

    def __init__(self, step: Decode, options: AttentionOptions) -> None:
        table, newest, self.cap = step.table, step.positions[:, None], options.cap
        columns = newest - torch.arange(min(options.window or table.shape[1], table.shape[1]), device=table.device)
        self.slots, self.mask = table.gather(1, columns.clamp(min=0)).flatten(), (columns < 0)[:, None, None]

    def __call__(self, q: Any, keys: Any, values: Any, scale: float, sinks: Any) -> torch.Tensor:
        k = _gathered(keys, self.slots, len(q)).flatten(0, 1)
        if has_gpu_kernels(q.device) and q.dtype != torch.float32:
            scores = torch.bmm(q.flatten(0, 1), k.mT, out_dtype=torch.float32)
        else:
            scores = torch.bmm(q.flatten(0, 1).float(), k.mT.float())
        del k
        weights = key_weights(scores.unflatten(0, q.shape[:2]) * scale, self.mask, self.cap, sinks)
        return weights.to(q.dtype) @ _gathered(values, self.slots, len(q))


def reads_keys_in_place(device: torch.device) -> bool:
    return runs_triton(Kernel.CACHED_ATTENTION, device)


def attend_to_cache(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, step: Decode, options: AttentionOptions, sinks: Any
) -> torch.Tensor:
    """Add `k` and `v` to the cache, and attend to it. `q` and the result are [answers, heads, head_dim]."""
    keys, values = step.add_keys(k, v)
    scale = options.scale or q.shape[-1] ** -0.5
    if reads_keys_in_place(q.device):
        from memtune.models.kernels.cached_attention_kernel import attend_in_place

        return attend_in_place(q, keys, values, step.table, step.positions, options._replace(scale=scale), sinks)
    grouped = q.to(keys.dtype).view(len(q), keys.shape[1], -1, q.shape[2])
    if (kind := (options, grouped.shape, sinks is None)) not in step.attentions:
        if is_host(q.device) and options.cap is None and sinks is None:
            step.attentions[kind] = CpuAttention(step, options.window, grouped)
        else:
            step.attentions[kind] = _GatheredAttention(step, options)
    if sinks is not None:
        sinks = sinks.view(*grouped.shape[1:3], 1).expand(len(q), -1, -1, -1)
    return step.attentions[kind](grouped, keys, values, scale, sinks).flatten(1, 2).to(q.dtype)
