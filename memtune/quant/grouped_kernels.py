"""The Triton kernels of `grouped.py`. Each output is summed by one program, so results repeat exactly."""

import torch
import triton
import triton.language as tl

from memtune.quant.formats import FourBitCodes
from memtune.quant.four_bit_kernels import block_scales, decoded_tile


@triton.jit
def _own_rows(
    bounds: tl.tensor, count: tl.tensor, tile: tl.tensor, RUNS: tl.constexpr, TILE_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each run is cut into tiles of rows. Returns the run of tile number `tile`, and its first row, by counting them."""
    runs = tl.arange(0, RUNS)
    starts = tl.load(bounds + runs, runs < count, other=0)
    tiles = (tl.load(bounds + runs + 1, runs < count, other=0) - starts + TILE_ROWS - 1) // TILE_ROWS
    run = tl.sum((tl.cumsum(tiles, 0) <= tile).to(tl.int32), 0)
    tile_in_run = tile - tl.sum(tl.where(runs < run, tiles, 0), 0)
    return run, tl.sum(tl.where(runs == run, starts, 0), 0) + tile_in_run * TILE_ROWS


@triton.jit(do_not_specialize=["first", "count"])
def _grouped_matmul_kernel(
    x: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    bounds: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    matrix_stride: tl.tensor,
    inner_stride: tl.tensor,
    column_stride: tl.tensor,
    INNER: tl.constexpr,
    WIDTH: tl.constexpr,
    RUNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_INNER: tl.constexpr,
) -> None:
    column_tiles = (WIDTH + TILE_COLUMNS - 1) // TILE_COLUMNS
    run, first_row = _own_rows(bounds + first, count, tl.program_id(0) // column_tiles, RUNS, TILE_ROWS)
    if run < count:  # there may be fewer tiles than programs
        rows = (first_row + tl.arange(0, TILE_ROWS)).to(tl.int64)
        columns = tl.program_id(0) % column_tiles * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
        has_row, has_column = rows[:, None] < tl.load(bounds + first + run + 1), columns[None, :] < WIDTH
        matrix = right + run.to(tl.int64) * matrix_stride + columns[None, :] * column_stride
        total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
        for start in range(0, INNER, TILE_INNER):
            inner = start + tl.arange(0, TILE_INNER)
            left_tile = tl.load(x + rows[:, None] * INNER + inner[None, :], has_row & (inner[None, :] < INNER), other=0)
            right_tile = tl.load(matrix + inner[:, None] * inner_stride, has_column & (inner[:, None] < INNER), other=0)
            total = tl.dot(left_tile, right_tile, total, input_precision="ieee")
        tl.store(out + rows[:, None] * WIDTH + columns[None, :], total.to(out.dtype.element_ty), has_row & has_column)


@triton.jit
def _grouped_4_bit_matmul_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    scale_table: tl.tensor,
    outer: tl.tensor,
    offset: tl.tensor,
    out: tl.tensor,
    bounds: tl.tensor,
    count: tl.tensor,
    codes_stride: tl.tensor,
    scales_stride: tl.tensor,
    INNER: tl.constexpr,
    WIDTH: tl.constexpr,
    RUNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    SIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    HIGH_BITS_FIRST: tl.constexpr,
    IS_BACKWARD: tl.constexpr,
) -> None:
    column_tiles = (WIDTH + SIDE - 1) // SIDE
    run, first_row = _own_rows(bounds, count, tl.program_id(0) // column_tiles, RUNS, TILE_ROWS)
    if run < count:
        rows, side = (first_row + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None], tl.arange(0, SIDE)
        first_column, has_row = tl.program_id(0) % column_tiles * SIDE, rows < tl.load(bounds + run + 1)
        total = tl.zeros((TILE_ROWS, SIDE), tl.float32)
        for start in range(0, INNER, SIDE):
            left_tile = tl.load(
                x + rows * INNER + start + side[None, :], has_row & (start + side[None, :] < INNER), other=0
            )
            # A matrix is stored as [WIDTH, INNER] for the forward pass, and so as [INNER, WIDTH] for the backward pass.
            if IS_BACKWARD:
                height, stored_rows, stored_column = INNER, start + side[:, None], first_column
            else:
                height, stored_rows, stored_column = WIDTH, first_column + side[:, None], start
            in_stack, is_stored = run.to(tl.int64) * height + stored_rows, stored_rows < height
            blocks = in_stack * scales_stride + stored_column // BLOCK + tl.arange(0, SIDE // BLOCK)[None, :]
            factors = block_scales(scales, scale_table, outer, offset, blocks, is_stored)
            first_codes = codes + in_stack * codes_stride + stored_column // 2
            tile = decoded_tile(first_codes, factors, table, is_stored, SIDE, BLOCK, HIGH_BITS_FIRST).to(
                left_tile.dtype
            )
            if not IS_BACKWARD:
                tile = tl.trans(tile)
            total = tl.dot(left_tile, tile, total, input_precision="ieee")
        columns = first_column + side[None, :]
        tl.store(out + rows * WIDTH + columns, total.to(out.dtype.element_ty), has_row & (columns < WIDTH))


@triton.jit
def _grouped_outer_sums_kernel(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    bounds: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_HEIGHT: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    run = tl.program_id(2)
    down = tl.program_id(0) * TILE_HEIGHT + tl.arange(0, TILE_HEIGHT)[:, None]
    across = tl.program_id(1) * TILE_WIDTH + tl.arange(0, TILE_WIDTH)[None, :]
    stop = tl.load(bounds + run + 1)
    total = tl.zeros((TILE_HEIGHT, TILE_WIDTH), tl.float32)
    for start in range(tl.load(bounds + run), stop, TILE_ROWS):
        rows = (start + tl.arange(0, TILE_ROWS)).to(tl.int64)
        left_tile = tl.load(left + rows[None, :] * HEIGHT + down, (rows[None, :] < stop) & (down < HEIGHT), other=0)
        right_tile = tl.load(right + rows[:, None] * WIDTH + across, (rows[:, None] < stop) & (across < WIDTH), other=0)
        total = tl.dot(left_tile, right_tile, total, input_precision="ieee")
    place = out + (run.to(tl.int64) * HEIGHT + down) * WIDTH + across
    tl.store(place, total.to(out.dtype.element_ty), (down < HEIGHT) & (across < WIDTH))


def _tile(size: int, largest: int) -> int:
    """A tile's side: at least 16 for tensor cores, and at most `largest`, which fits the 99 KiB of consumer cards' shared memory."""
    return max(16, min(largest, triton.next_power_of_2(size)))


def _row_tiles(rows: int, runs: int, tallest: int) -> tuple[int, int]:
    """The height of a tile of rows, and how many are enough for any lengths of the runs. In decoding, runs have a few rows."""
    height = 16 if rows <= 8 * runs else tallest
    return height, triton.cdiv(rows, height) + min(rows, runs)


def grouped_matmul(x: torch.Tensor, right: torch.Tensor, bounds: torch.Tensor, first: int, out: torch.Tensor) -> None:
    """Fill the rows of `out` for the runs from `first` on, with one matrix of `right` [runs, inner, width] each."""
    count, inner, width = right.shape
    (rows, row_tiles), columns = _row_tiles(len(x), len(bounds) - 1, 64), _tile(width, 128)
    programs = row_tiles * triton.cdiv(width, columns)
    sizes = inner, width, triton.next_power_of_2(len(bounds) - 1), rows, columns, _tile(inner, 128 // x.itemsize)
    _grouped_matmul_kernel[programs,](x.contiguous(), right, out, bounds, first, count, *right.stride(), *sizes)


def grouped_4_bit_matmul(
    x: torch.Tensor, weights: FourBitCodes, bounds: torch.Tensor, is_backward: bool, out: torch.Tensor
) -> None:
    """Fill `out` with `x @ matrix.T` for each run, or `x @ matrix` if `is_backward`. Each tile is decoded as it is used."""
    (count, inner, width), side = (len(bounds) - 1, x.shape[1], out.shape[1]), 64
    rows, row_tiles = _row_tiles(len(x), count, 256 // x.itemsize)  # each tile decodes its expert's matrix again
    programs = row_tiles * triton.cdiv(width, side)
    codes, scales, table, block, high_bits_first, nested = weights
    tables = table, *(nested or [None] * 3)
    sizes = inner, width, triton.next_power_of_2(count), rows, side, block, high_bits_first, is_backward
    _grouped_4_bit_matmul_kernel[programs,](
        x.contiguous(), codes, scales, *tables, out, bounds, count, codes.stride(0), scales.stride(0), *sizes
    )


def grouped_outer_sums(left: torch.Tensor, right: torch.Tensor, bounds: torch.Tensor, out: torch.Tensor) -> None:
    """Fill `out` [runs, height, width] with `left.T @ right` for each run."""
    count, height, width = out.shape
    tile_height, tile_width = _tile(height, 64), _tile(width, 128)
    programs = triton.cdiv(height, tile_height), triton.cdiv(width, tile_width), count
    sizes = height, width, tile_height, tile_width, 128 // left.itemsize
    _grouped_outer_sums_kernel[programs](left.contiguous(), right.contiguous(), out, bounds, *sizes)
