"""Decoding 4-bit weights inside a Triton kernel, and a matmul of a few rows that does so."""

import torch
import triton
import triton.language as tl

from memtune.quant import nf4

_SCALE_BLOCK = tl.constexpr(nf4.SCALE_BLOCK)
_PROGRAMS, _MOST_SPLITS = 256, 8


@triton.jit
def block_scales(
    scales: tl.tensor,
    scale_table: tl.tensor,
    outer: tl.tensor,
    offset: tl.tensor,
    blocks: tl.tensor,
    has_row: tl.tensor,
) -> tl.tensor:
    """The fp32 scales at the indices `blocks`. See `FourBitCodes` for the three ways in which they are stored."""
    stored = tl.load(scales + blocks, has_row, other=0)
    if outer is not None:
        outer_scales = tl.load(outer + blocks // _SCALE_BLOCK, has_row, other=0)
        factors = tl.load(scale_table + stored.to(tl.int32)) * outer_scales + tl.load(offset)
    elif stored.dtype == tl.uint8:  # an exponent with fp32's own bias
        factors = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        factors = stored
    return factors


@triton.jit
def decoded_tile(
    codes: tl.tensor,
    factors: tl.tensor,
    table: tl.tensor,
    has_row: tl.tensor,
    SIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    HIGH_BITS_FIRST: tl.constexpr,
) -> tl.tensor:
    """SIDE x SIDE values in fp32. `codes` [SIDE, 1] points at the first of each row, and `factors` has their blocks' scales."""
    pairs = tl.load(codes + tl.arange(0, SIDE // 2)[None, :], has_row, other=0).to(tl.int32)
    if HIGH_BITS_FIRST:
        indices = tl.interleave(pairs >> 4, pairs & 15)
    else:
        indices = tl.interleave(pairs & 15, pairs >> 4)
    blocks = tl.reshape(tl.load(table + indices), (SIDE, SIDE // BLOCK, BLOCK))
    return tl.reshape(blocks * factors[:, :, None], (SIDE, SIDE))


@triton.jit(do_not_specialize=["rows"])
def _nf4_matmul_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    scale_table: tl.tensor,
    outer: tl.tensor,
    offset: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    INNER: tl.constexpr,
    WIDTH: tl.constexpr,
    SHARE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """A program has SIDE of the weight's rows, and a SHARE of its columns."""
    features = (tl.program_id(0) * SIDE + tl.arange(0, SIDE)).to(tl.int64)[:, None]
    split, tokens, is_stored = tl.program_id(1), tl.arange(0, TILE_ROWS)[None, :], features < WIDTH
    total = tl.zeros((SIDE, TILE_ROWS), tl.float32)
    for step in range(0, SHARE, SIDE):
        start = split * SHARE + step
        factors = block_scales(scales, scale_table, outer, offset, (features * INNER + start) // SIDE, is_stored)
        tile = decoded_tile(codes + features * (INNER // 2) + start // 2, factors, table, is_stored, SIDE, SIDE, True)
        inputs = tl.load(x + tokens * INNER + start + tl.arange(0, SIDE)[:, None], tokens < rows, other=0)
        total = tl.dot(tile.to(inputs.dtype), inputs, total, input_precision="ieee")
    place = out + (split * rows + tokens) * WIDTH + features
    tl.store(place, total.to(out.dtype.element_ty), is_stored & (tokens < rows))


def nf4_matmul(x: torch.Tensor, weight: nf4.Parts) -> torch.Tensor:
    """`x @ weight.T`, reading the weight once. A narrow one would leave most of a card idle, so its columns are split too."""
    (rows, inner), width, side = x.shape, len(weight.codes), nf4.BLOCK
    tiles, splits = triton.cdiv(width, side), 1
    while tiles * splits < _PROGRAMS and splits < _MOST_SPLITS and inner % (2 * splits * side) == 0:
        splits *= 2
    out = x.new_empty(splits, rows, width, dtype=x.dtype if splits == 1 else torch.float32)
    tables = nf4.code_table(x.device), *(weight.nested or [None] * 3)
    sizes = inner, width, inner // splits, max(16, triton.next_power_of_2(rows)), side
    _nf4_matmul_kernel[tiles, splits](x.contiguous(), weight.codes, weight.scales, *tables, out, rows, *sizes)
    return out[0] if splits == 1 else out.sum(0).to(x.dtype)
