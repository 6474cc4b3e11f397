"""The activation memory of one micro-batch. The model and the loss each estimate their own part."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from memtune.config.schema import SYNTHETIC, Config
from memtune.losses.chunks import HeadWork
from memtune.losses.loss import Loss
from memtune.methods.registry import method_of
from memtune.models.stages import AttentionSize, Workload
from memtune.plan.cards import Card
from memtune.plan.sizes import Sizes, compiles, has_bf16
from memtune.quant.eight_bit import DTYPES, product_dtype
from memtune.quant.formats import EIGHT_BIT_ROWS, tile_elements
from memtune.quant.rounded import rounding_workspace
from memtune.runtime.device import is_host


class Sharing(NamedTuple):
    """The most tokens that a micro-batch's computed tokens stand for, if prefixes may be shared."""

    keys: int = 0  # the keys that attention gathers: all its examples' tokens
    loss_rows: int = 0  # the tokens that the loss reads, which regrouping keeps within the tokens of `batch_size` rows


@dataclass(frozen=True)
class Activations:
    """Bytes for one micro-batch."""

    hidden: int  # one tensor of hidden states
    attention: int  # the output and the log-sums of a block's attention, on average over the blocks
    saved: int  # saved by a block that keeps its graph, its input included
    backward: int  # on top of `saved`, at the peak of the block's backward pass
    early_gradients: float  # the share of the block's own gradients that exists at that moment
    loss: int  # at the fullest moment of the head
    context: int  # what all blocks read, from the embedding stage to its backward pass
    embedding: int  # at the fullest moment of that stage
    conversion: int  # tiles of converted weights and operands, where bf16 is emulated or weights are quantised


def _conversion(sizes: Sizes, device: torch.device, card: Card | None, tokens: int) -> int:
    """The bytes for dequantising a weight and for emulating bf16, in a matmul of at most `tokens` tokens."""
    decoding = max(
        (fmt.workspace(sizes.largest_layer, sizes.itemsize, device) for fmt in sizes.weight_formats), default=0
    )
    if sizes.itemsize != 2 or has_bf16(device, card):
        return decoding
    weight_tile = min(sizes.largest_layer, tile_elements(device))
    activation_elements = tokens * (sizes.largest_layer // sizes.hidden_size + sizes.hidden_size)
    if is_host(device):  # both operands and the result, in fp32
        return decoding + 4 * (weight_tile + activation_elements)
    # A GPU holds the operands in fp16, and decodes a quantised weight straight to that. The result is in fp32.
    return max(decoding, 3 * weight_tile) + 2 * activation_elements


def _rounding(sizes: Sizes, config: Config, device: torch.device, compiled: bool, tokens: int) -> int:
    """The bytes that an 8-bit matmul takes besides its weight's codes: its widest operand's codes, and its unscaled product."""
    if config.matmul_dtype == "auto":
        return 0
    wide = tokens * (sizes.largest_layer // sizes.hidden_size)
    size = wide + product_dtype(DTYPES[config.matmul_dtype]).itemsize * max(
        wide, 0 if config.lora else sizes.largest_layer
    )
    is_held = any(weight_format.storage in EIGHT_BIT_ROWS.values() for weight_format in sizes.weight_formats)
    rounded = max(wide, 0 if is_held else sizes.largest_layer)  # the largest operand that is rounded in a pass
    rotated = 0
    if config.matmul_dtype == "int8":  # its forward pass makes a rotated copy of each
        rotated = (4 if is_host(device) else sizes.itemsize) * rounded
    if compiled:
        return max(size, rotated)
    return size + rotated + 8 * rounded  # two copies in fp32


def activations(
    sizes: Sizes,
    loss: Loss,
    config: Config,
    device: torch.device,
    tokens: int,
    sharing: Sharing,
    keeps_graphs: bool,
    card: Card | None = None,
) -> Activations:
    compiled, hidden = compiles(config, device, card), tokens * sizes.hidden_size * sizes.itemsize
    tile_tokens = config.mlp_tile_tokens if sizes.can_tile_mlp else None
    longest = min(tokens, method_of(config).shape.longest_example(config.dataset.max_seq_len))
    images = 0 if config.dataset.source == SYNTHETIC else config.batch_size  # one to an example
    image_tokens = config.model.image_processor.get("max_soft_tokens")
    model = sizes.footprint(
        Workload(tokens, longest, images, device, compiled, tile_tokens, sharing.keys, keeps_graphs, image_tokens)
    )
    embedding = 4 * hidden + model.embedding_backward
    work = HeadWork(
        tokens=max(tokens, sharing.loss_rows),
        hidden_size=sizes.hidden_size,
        vocab_size=sizes.vocab_size,
        itemsize=sizes.itemsize,
        device=device,
        compiled=compiled,
        chunk_tokens=config.loss.chunk_tokens,
        is_plain=sizes.head_is_plain,
        rescales_logits=sizes.rescales_logits,
    )
    at_head = loss.workspace(work)
    if not sizes.blocks:  # the whole model, whole logits, the trained rows' copy, and the gradient of each
        at_head += model.saved + embedding + 4 * sizes.itemsize * tokens * sizes.vocab_size
    conversion = _conversion(sizes, device, card, min(tokens, tile_tokens or tokens))
    conversion += _rounding(sizes, config, device, compiled and sizes.can_compile, min(tokens, tile_tokens or tokens))
    conversion += max(
        (rounding_workspace(weight, sizes.itemsize, device, compiled) for weight in sizes.rounded_weights), default=0
    )
    attentions = [mixer for mixer in sizes.mixers if isinstance(mixer, AttentionSize)]
    attention = (
        tokens * sum(one.heads * (one.head_dim * sizes.itemsize + 4) for one in attentions) // max(1, sizes.blocks)
    )
    return Activations(
        hidden,
        attention,
        model.saved,
        model.backward,
        model.early_gradients,
        at_head,
        model.context,
        embedding,
        conversion,
    )
