"""The Triton kernels of `cached_attention.py`. They read each key that an answer can see once, from its slot, and no others.

A few answers would leave most of a card idle, so each one's keys are split among several programs (Flash-Decoding: Dao, Haziza,
Massa and Sizov, 2023). A second, tiny kernel weights their results.
"""

import torch
import triton
import triton.language as tl

from memtune.models.kernels.attention_options import AttentionOptions

_PROGRAMS, _MOST_SPLITS = 512, 16
_TILE_BYTES = 1 << 14  # of keys, and again of values, in each of two stages


@triton.jit(do_not_specialize=["width", "splits"])
def _cached_attention_kernel(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    width: tl.tensor,
    splits: tl.tensor,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE_GROUP: tl.constexpr,
    TILE_DIM: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    answer, kv_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    length = tl.load(positions + answer).to(tl.int32) + 1
    oldest = length * 0
    if WINDOW is not None:
        oldest = tl.maximum(length - WINDOW, 0)
    share = tl.cdiv(tl.cdiv(length - oldest, splits), TILE_KEYS) * TILE_KEYS
    first = oldest + split * share
    stop = tl.minimum(first + share, length)

    in_group, features = tl.arange(0, TILE_GROUP), tl.arange(0, TILE_DIM)[None, :]
    heads = (answer * KV_HEADS + kv_head) * GROUP + in_group
    has_query = (in_group[:, None] < GROUP) & (features < HEAD_DIM)
    queries = tl.load(q + heads[:, None] * HEAD_DIM + features, has_query, other=0)
    largest = tl.full((TILE_GROUP,), -1e30, tl.float32)
    weight_sum = tl.zeros((TILE_GROUP,), tl.float32)
    total = tl.zeros((TILE_GROUP, TILE_DIM), tl.float32)
    for start in range(first, stop, TILE_KEYS):
        columns = start + tl.arange(0, TILE_KEYS)
        slots = tl.load(table + answer * width + columns, columns < stop, other=0).to(tl.int64)
        offsets = (slots[:, None] * KV_HEADS + kv_head) * HEAD_DIM + features
        has_key = (columns[:, None] < stop) & (features < HEAD_DIM)
        scores = tl.dot(queries, tl.trans(tl.load(keys + offsets, has_key, other=0)), input_precision="ieee") * SCALE
        if CAP is not None:
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)  # tanh
        scores = tl.where(columns[None, :] < stop, scores, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
        tile = tl.load(values + offsets, has_key, other=0)
        total = tl.dot(weights.to(tile.dtype), tile, total * shrink[:, None], input_precision="ieee")
        weight_sum = weight_sum * shrink + tl.sum(weights, 1)
        largest = new_largest
    weight_sum = tl.maximum(weight_sum, 1.0)  # it is 0 for a split that has no keys, and otherwise at least 1
    tl.store(parts + (heads[:, None] * splits + split) * HEAD_DIM + features, total / weight_sum[:, None], has_query)
    tl.store(log_sums + heads * splits + split, largest + tl.log(weight_sum), in_group < GROUP)


@triton.jit(do_not_specialize=["splits"])
def _join_splits_kernel(
    parts: tl.tensor,
    log_sums: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE_DIM: tl.constexpr,
    TILE_SPLITS: tl.constexpr,
) -> None:
    head, split, features = tl.program_id(0).to(tl.int64), tl.arange(0, TILE_SPLITS), tl.arange(0, TILE_DIM)
    sums = tl.load(log_sums + head * splits + split, split < splits, other=-1e30)
    largest = tl.max(sums, 0)
    weights = tl.exp(sums - largest)
    weight_sum = tl.sum(weights, 0)
    if sinks is not None:
        weight_sum += tl.exp(tl.load(sinks + head % HEADS).to(tl.float32) - largest)
    has_part = (split[:, None] < splits) & (features[None, :] < HEAD_DIM)
    tile = tl.load(parts + (head * splits + split[:, None]) * HEAD_DIM + features[None, :], has_part, other=0)
    joined = tl.sum(tile * weights[:, None], 0) / weight_sum
    tl.store(out + head * HEAD_DIM + features, joined.to(out.dtype.element_ty), features < HEAD_DIM)


def _side(size: int) -> int:
    return max(16, triton.next_power_of_2(size))


def attend_in_place(
    q: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    table: torch.Tensor,
    positions: torch.Tensor,
    options: AttentionOptions,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """`q` is [answers, heads, head_dim], and `keys` and `values` are [slots, kv_heads, head_dim]. See `Decode` for the rest."""
    (answers, heads, head_dim), kv_heads = q.shape, keys.shape[1]
    splits, tile_dim = min(_MOST_SPLITS, triton.cdiv(_PROGRAMS, answers * kv_heads)), _side(head_dim)
    parts = q.new_empty(answers, heads, splits, head_dim, dtype=torch.float32)
    log_sums, out = parts.new_empty(answers, heads, splits), q.new_empty(q.shape)
    _cached_attention_kernel[answers, kv_heads, splits](
        q.contiguous(),
        keys,
        values,
        table,
        positions,
        parts,
        log_sums,
        table.shape[1],
        splits,
        SCALE=options.scale,
        CAP=options.cap,
        WINDOW=options.window,
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        HEAD_DIM=head_dim,
        TILE_GROUP=_side(heads // kv_heads),
        TILE_DIM=tile_dim,
        TILE_KEYS=_side(min(64, _TILE_BYTES // (tile_dim * keys.itemsize))),
        num_stages=2,
    )
    _join_splits_kernel[answers * heads,](parts, log_sums, sinks, out, splits, heads, head_dim, tile_dim, _MOST_SPLITS)
    return out
