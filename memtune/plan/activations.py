"""What a block and the loss hold for each token. Tests hold these formulas to bytes counted in real runs."""

from dataclasses import dataclass

import torch

from memtune.config.schema import Config
from memtune.losses.cross_entropy import EAGER_ELEMENTS, chunk_size
from memtune.models.linear import TILE_ELEMENTS
from memtune.plan.sizes import Sizes, compiles
from memtune.runtime.device import has_native_bf16, is_present


@dataclass(frozen=True)
class Activations:
    """Bytes for one micro-batch."""

    hidden: int  # one tensor of hidden states
    kept: int  # by a block that keeps its graph, its input included
    running: int  # besides that, at the fullest moment of the block's backward pass
    loss: int  # at the fullest moment of the head
    conversion: int  # tiles of converted weights and operands, where bf16 is emulated or weights are NF4


def activations(sizes: Sizes, config: Config, device: torch.device, tokens: int) -> Activations:
    shape, item, lora = sizes.shape, sizes.item, sizes.lora
    width, mlp = shape.width, shape.mlp_width
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    compiled = compiles(config, device)
    emulated = item == 2 and is_present(device) and not has_native_bf16(device)

    def norm(size: int) -> int:
        """Besides its input and its output. Uncompiled, it keeps an fp32 input and the value before the weight."""
        return 0 if compiled else size * ((4 if item == 2 else 0) + (0 if lora else item))

    first_half = item * (2 * width + 2 * queries + 2 * keys) + norm(width) + 4 * shape.heads
    if shape.qk_norm:
        first_half += norm(queries + keys) + (item * (queries + keys) if compiled or item == 4 else 0)
    second_half = item * (width + 3 * mlp) + norm(width) + item * (width if compiled or item == 4 else 0)
    second_half += 0 if compiled else item * mlp
    if lora:
        second_half += item * lora.rank * sizes.adapted_layers
        second_half += (
            (item + (1 if device.type == "cuda" or compiled else item)) * sizes.adapted_inputs * bool(lora.dropout)
        )
        second_half += 2 * item * sizes.adapted_outputs * lora.use_dora
    tile = min(tokens, config.mlp_tile_tokens or tokens)
    gradients = item * ((2 if compiled else 4) * mlp + 2 * width)
    if config.mlp_tile_tokens:
        kept = tokens * first_half
        running = max(tile * (second_half + gradients), tokens * (item * (queries + 2 * keys) + 12 * width))
        running += tokens * item * (width + queries)
    else:
        kept, running = tokens * (first_half + second_half), tokens * gradients

    chunk = chunk_size(config.loss.chunk_tokens, shape.vocabulary, tokens, device)
    logits = chunk * shape.vocabulary
    softmax = (
        item * logits if compiled and device.type == "cuda" else (8 if item == 2 else 4) * min(logits, EAGER_ELEMENTS)
    )
    loss = (
        item * logits * (1 if sizes.head_is_plain else 3)
        + softmax
        + tokens * width * (3 * item + (4 + item) * (item == 2))
    )

    tile_elements = min(width * mlp, TILE_ELEMENTS.get(device.type, TILE_ELEMENTS["other"]))
    conversion = item * tile_elements * 2 if lora and lora.quantize_base else 0
    if emulated:
        conversion += (4 if device.type == "cpu" else 6) * (tile_elements + tile * (mlp + width))
    return Activations(tokens * width * item, kept, running, loss, conversion)
