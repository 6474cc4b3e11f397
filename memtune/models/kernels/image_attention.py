"""Gemma's attention for an image's tokens, which see the later tokens of their own image as well as all earlier ones."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from memtune.data.batching.batch import ImageSpan
from memtune.models.kernels.attention_options import AttentionOptions


def _attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: AttentionOptions) -> torch.Tensor:
    """The queries are those of the last keys. Only a window hides any key."""
    mask = None
    if options.window:
        mask = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).triu(len(k) - len(q) - options.window + 1)
    k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], dim=1) for part in (k, v))
    q, k, v = (part.transpose(0, 1)[None] for part in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, scale=options.scale)[0].transpose(0, 1)


def with_whole_images(
    causal: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    spans: Sequence[ImageSpan],
    options: AttentionOptions,
) -> torch.Tensor:
    """The result of `causal` attention, with the images' rows computed again. So all other rows take the usual fast kernel."""
    parts, done = [], 0
    for example_start, start, end in spans:
        keys = slice(max(example_start, start - options.window + 1) if options.window else example_start, end)
        image = checkpoint(
            _attend, q[start:end], k[keys], v[keys], options, use_reentrant=False, preserve_rng_state=False
        )
        parts += [causal[done:start], image]
        done = end
    return torch.cat([*parts, causal[done:]])
