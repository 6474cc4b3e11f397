"""The activations of a native block, as formulas. Tests hold them to bytes counted in real runs."""

from typing import NamedTuple

from memtune.models.attention import WINDOW_QUERIES, gathered_bytes
from memtune.models.native.architecture import Architecture
from memtune.models.native.block import Block
from memtune.models.stages import Footprint, Workload
from memtune.quant.linear import Linear


class _Saved(NamedTuple):
    """Bytes that are kept of each token for the backward pass."""

    attention: int  # by attention and the part before it
    mlp: int  # by the part after it


def _saved(block: Block, architecture: Architecture, itemsize: int, work: Workload) -> _Saved:
    hidden, intermediate = architecture.hidden_size, architecture.intermediate_size
    q_size, kv_size = architecture.heads * architecture.head_dim, architecture.kv_heads * architecture.head_dim
    # Uncompiled, a norm keeps its input in fp32. If its weight trains, it also keeps the value before that weight.
    norm_input = itemsize if work.compiled else 4
    before_weight = 0
    if not work.compiled and block.input_layernorm.weight.requires_grad:
        before_weight = 4 if architecture.gemma else itemsize
    norm = norm_input + before_weight

    # The block's input is kept in any case, so the first norm's input costs more only as an fp32 copy.
    input_copy = 0 if norm_input == itemsize else norm_input
    attention = hidden * (2 * itemsize + input_copy + before_weight)
    attention += itemsize * (2 * q_size + 2 * kv_size) + 4 * architecture.heads
    if architecture.qk_norm:
        attention += norm * (q_size + kv_size)

    mlp = hidden * (norm + itemsize) + itemsize * intermediate * (3 if work.compiled else 4)
    if work.compiled and work.keeps_graphs:  # the norms' results and the gated product are computed again
        attention, mlp = attention - itemsize * hidden, mlp - itemsize * (hidden + intermediate)
    if architecture.gemma:
        mlp += 2 * norm * hidden
    mask_itemsize = 1 if work.compiled or work.device.type == "cuda" else itemsize
    mlp += sum(layer.saved_bytes(itemsize, mask_itemsize) for layer in block.modules() if isinstance(layer, Linear))
    return _Saved(attention, mlp)


def block_footprint(block: Block, architecture: Architecture, itemsize: int, work: Workload) -> Footprint:
    hidden, intermediate = architecture.hidden_size, architecture.intermediate_size
    q_size, kv_size = architecture.heads * architecture.head_dim, architecture.kv_heads * architecture.head_dim
    per_token = _saved(block, architecture, itemsize, work)
    mlp_gradients = itemsize * ((2 if work.compiled else 4) * intermediate + 2 * hidden)
    if work.compiled and work.keeps_graphs:
        mlp_gradients += itemsize * (intermediate + hidden)
    if work.mlp_tile_tokens:
        saved = work.tokens * per_token.attention
        in_mlp = min(work.tokens, work.mlp_tile_tokens) * (per_token.mlp + mlp_gradients)
        in_attention = work.tokens * (itemsize * (q_size + 2 * kv_size) + 12 * hidden)
        backward = max(in_mlp, in_attention) + work.tokens * itemsize * (hidden + q_size)
    else:
        saved, backward = work.tokens * (per_token.attention + per_token.mlp), work.tokens * mlp_gradients
    if work.gathered_keys and work.device.type == "cuda":
        # By then the MLP's activations are gone.
        freed = 0 if work.mlp_tile_tokens else work.tokens * per_token.mlp
        gathered = work.gathered_keys * gathered_bytes(q_size, kv_size, itemsize)
        backward = max(backward, gathered + work.tokens * (8 * q_size + itemsize * hidden) - freed)
    if architecture.attention_cap and not (work.compiled and work.device.type == "cuda"):
        # The scores of a run of queries exist in full, several times over in fp32.
        backward = max(backward, 20 * architecture.heads * min(work.longest, WINDOW_QUERIES) * work.longest)
    # Compiled code builds the MLP's three weight gradients before it frees the MLP's activations, and eager code one.
    matrices = 3 if work.compiled else 1
    return Footprint(saved, backward, early_gradients=matrices * intermediate / (3 * intermediate + 2 * hidden))
