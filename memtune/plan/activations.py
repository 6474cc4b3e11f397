"""What a block and the loss hold for each token. Tests hold these formulas to bytes counted in real runs."""

from dataclasses import dataclass

import torch

from memtune.config.schema import Config
from memtune.losses.cross_entropy import chunk_size, eager_elements
from memtune.models.architecture import Architecture
from memtune.models.attention import WINDOW_QUERIES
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
    context: int  # what all blocks read, from the embedding stage to its backward pass
    embedding: int  # at the fullest moment of that backward pass
    conversion: int  # tiles of converted weights and operands, where bf16 is emulated or weights are NF4


def _native_block(
    shape: Architecture, sizes: Sizes, config: Config, device: torch.device, tokens: int
) -> tuple[int, int]:
    """What it keeps, and what it takes besides while it runs backward."""
    item, lora = sizes.item, sizes.lora
    width, mlp = shape.width, shape.mlp_width
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    compiled = compiles(config, device)

    def norm(size: int) -> int:
        """Besides its input and its output. Uncompiled, it keeps an fp32 input and the value before the weight."""
        return 0 if compiled else size * ((4 if item == 2 else 0) + (0 if lora else 4 if shape.gemma else item))

    first_half = item * (2 * width + 2 * queries + 2 * keys) + norm(width) + 4 * shape.heads
    if shape.qk_norm:
        first_half += norm(queries + keys) + (item * (queries + keys) if compiled or item == 4 else 0)
    second_half = item * (width + 3 * mlp) + norm(width) + item * (width if compiled or item == 4 else 0)
    second_half += 0 if compiled else item * mlp
    if shape.gemma:
        second_half += 2 * (norm(width) + item * width * (compiled or item == 4))
    if lora:
        second_half += item * lora.rank * sizes.adapted_layers
        second_half += (
            (item + (1 if device.type == "cuda" or compiled else item)) * sizes.adapted_inputs * bool(lora.dropout)
        )
        if lora.use_dora:  # each layer's output before the gain, and with dropout that of the kept inputs too
            second_half += item * sizes.adapted_outputs * (2 if lora.dropout else 1)
    tile = min(tokens, config.mlp_tile_tokens or tokens)
    gradients = item * ((2 if compiled else 4) * mlp + 2 * width)
    if config.mlp_tile_tokens:
        kept = tokens * first_half
        running = max(tile * (second_half + gradients), tokens * (item * (queries + 2 * keys) + 12 * width))
        running += tokens * item * (width + queries)
    else:
        kept, running = tokens * (first_half + second_half), tokens * gradients
    if shape.attention_cap and not (compiled and device.type == "cuda"):
        # Some queries' scores exist in full, several times over in fp32.
        longest = min(tokens, config.dataset.max_seq_len)
        running = max(running, 20 * shape.heads * min(longest, WINDOW_QUERIES) * longest)
    return kept, running


def _loss(sizes: Sizes, config: Config, device: torch.device, tokens: int) -> int:
    item = sizes.item
    logits = chunk_size(config.loss.chunk_tokens, sizes.vocabulary, tokens, device) * sizes.vocabulary
    fused = compiles(config, device) and device.type == "cuda"
    softmax = 0 if fused else (8 if item == 2 else 4) * min(logits, eager_elements(device))
    copies = (1 if sizes.head_is_plain else 3) + 3 * sizes.shapes_logits
    return item * logits * copies + softmax + tokens * sizes.width * (3 * item + (4 + item) * (item == 2))


def activations(sizes: Sizes, config: Config, device: torch.device, tokens: int) -> Activations:
    item, width, loss = sizes.item, sizes.width, _loss(sizes, config, device, tokens)
    context, embedding, tile = 0, 4 * tokens * width * item, tokens
    if sizes.shape:
        kept, running = _native_block(sizes.shape, sizes, config, device, tokens)
        tile = min(tokens, config.mlp_tile_tokens or tokens)
    else:
        bridged = sizes.bridged
        assert bridged is not None
        images = config.batch_size  # one to an example
        kept = int(tokens * (bridged.per_token + bridged.per_pair * min(tokens, config.dataset.max_seq_len)))
        running = kept // 2 + images * bridged.image_in_block
        context, embedding = images * bridged.image_states, embedding + images * bridged.image_in_tower
        if not sizes.blocks:  # whole logits, the trained rows' copy, and the gradient of each
            loss += kept + embedding + 4 * item * tokens * sizes.vocabulary

    tile_elements = min(sizes.largest_layer, TILE_ELEMENTS.get(device.type, TILE_ELEMENTS["other"]))
    conversion = 0
    if sizes.lora and sizes.lora.quantize_base:  # a CPU's kernel takes as much again as the expanded tile
        conversion = item * tile_elements * (1 if device.type == "cuda" else 2)
    if item == 2 and is_present(device) and not has_native_bf16(device):
        # Both operands and the result, in fp32 on a CPU. A GPU holds the operands in fp16.
        conversion += (4 if device.type == "cpu" else 3) * (
            tile_elements + tile * (sizes.largest_layer // width + width)
        )
    return Activations(tokens * width * item, kept, running, loss, context, embedding, conversion)
