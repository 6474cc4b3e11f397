"""Sampling from the decoder, a token at a time, with a key-value cache."""

from collections.abc import Collection, Iterator, Sequence

import torch
import torch.nn.functional as F

from memtune.models.attention import attend_to_suffix
from memtune.models.decoder import Decoder, after_attention, before_attention


@torch.no_grad()
def generate_tokens(
    decoder: Decoder, prompt: Sequence[int], stop_ids: Collection[int], most: int, temperature: float = 0.0
) -> Iterator[int]:
    """The tokens that follow the prompt, up to but not including a stop token. Temperature 0 is greedy."""
    table = decoder.model.embed_tokens.weight
    shape, size = decoder.shape, len(prompt) + most
    cache = table.new_empty(len(shape.windows), 2, 1, shape.kv_heads, size, shape.head_dim, dtype=decoder.dtype)
    fresh, seen = list(prompt), 0
    for _ in range(most):
        end = seen + len(fresh)
        x = F.embedding(torch.tensor(fresh, device=table.device), table).to(decoder.dtype)
        rotation = decoder.rotation(torch.arange(seen, end, device=table.device))
        for block, (keys, values) in zip(decoder.blocks, cache, strict=True):
            q, k, v = (part.transpose(0, 1)[None] for part in before_attention(block, x, rotation))
            keys[:, :, seen:end], values[:, :, seen:end] = k, v
            attended = attend_to_suffix(q, keys[:, :, :end], values[:, :, :end], block.window)
            x = after_attention(block, x, attended[0].transpose(0, 1))
        logits = decoder.lm_head(decoder.model.norm(x[-1:]))[0].float()
        token = int(torch.multinomial((logits / temperature).softmax(-1), 1) if temperature else logits.argmax())
        if token in stop_ids:
            return
        yield token
        fresh, seen = [token], end
