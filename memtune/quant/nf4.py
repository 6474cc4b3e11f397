"""NF4 weights with double quantisation, on bitsandbytes' kernels.

A weight is one run of bytes, so that it is stored, streamed and sharded like any other tensor:

    [4-bit codes][8-bit scale of each 64 weights][padding][fp32 scale of each 256 scales][fp32 offset of the scales]

A model that was saved without double quantisation keeps its scales as they are, and is not `nested`:

    [4-bit codes][padding][fp32 scale of each 64 weights]
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from memtune.config.libraries import import_library
from memtune.runtime.device import HOST, is_host, read_back
from memtune.runtime.fast_kernels import Kernel, may_use

BLOCK, SCALE_BLOCK = 64, 256
GROUP = BLOCK * SCALE_BLOCK  # the weights that share an fp32 scale


@functools.cache
def _kernels() -> Any:
    return import_library("bitsandbytes.functional")


@functools.cache
def _scale_table(device: torch.device) -> torch.Tensor:
    return _kernels().create_dynamic_map().to(device)


@functools.cache
def code_table(device: torch.device) -> torch.Tensor:
    return _kernels().get_4bit_type("nf4", "cpu").to(device)


def tables() -> tuple[torch.Tensor, torch.Tensor]:
    """The values of the 4-bit codes, and of the scales' 8-bit codes."""
    return code_table(HOST), _scale_table(HOST)


def _layout(elements: int) -> tuple[int, int, int, int]:
    """Where the codes end, the 8-bit scales end, the fp32 part starts, and the whole ends."""
    codes, scales = (elements + 1) // 2, -(-elements // BLOCK)
    floats = -(-(codes + scales) // 4) * 4
    return codes, codes + scales, floats, floats + 4 * (-(-scales // SCALE_BLOCK) + 1)


def _plain_scales_start(elements: int) -> int:
    return -(-elements // 8) * 4


def packed_size(elements: int, nested: bool = True) -> int:
    return _layout(elements)[-1] if nested else _plain_scales_start(elements) + 4 * -(-elements // BLOCK)


def pack_with_plain_scales(elements: int, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    codes = codes.view(torch.uint8).flatten()
    return torch.cat([F.pad(codes, (0, _plain_scales_start(elements) - len(codes))), scales.float().view(torch.uint8)])


def pack(elements: int, codes: torch.Tensor, scales: torch.Tensor, outer: torch.Tensor, offset: float) -> torch.Tensor:
    _, scales_end, floats, _ = _layout(elements)
    tail = torch.cat([outer.float(), outer.new_full((1,), offset, dtype=torch.float32)]).view(torch.uint8)
    return torch.cat([codes.view(torch.uint8).flatten(), scales, scales.new_zeros(floats - scales_end), tail])


def quantize(weight: torch.Tensor, device: torch.device | None = None, nested: bool = True) -> torch.Tensor:
    """The same values as `bitsandbytes.functional.quantize_4bit` with `compress_statistics=nested`.

    The work is done on `device`, which never holds the whole weight in 16 bits.
    """
    codes, scales = [], []
    for part in weight.flatten().split(1 << 20):  # the CPU kernel takes some 20 bytes for each weight it is given
        part_codes, state = _kernels().quantize_4bit(part.to(device), blocksize=BLOCK, quant_type="nf4")
        codes.append(part_codes.flatten())
        scales.append(state.absmax)
    packer = compress_scales if nested else pack_with_plain_scales
    return packer(weight.numel(), torch.cat(codes), torch.cat(scales))


def compress_scales(elements: int, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    offset = scales.mean()
    small_scales, state = _kernels().quantize_blockwise(scales - offset, blocksize=SCALE_BLOCK)
    return pack(elements, codes, small_scales, state.absmax, read_back(offset))


def _scales(packed: torch.Tensor, elements: int, first: int, last: int, nested: bool) -> torch.Tensor:
    """The fp32 scales of the blocks that hold the weights from `first` to `last`."""
    if not nested:
        return packed[_plain_scales_start(elements) :].view(torch.float32)[first // BLOCK : -(-last // BLOCK)]
    codes_end, _, floats, _ = _layout(elements)
    outer = packed[floats:].view(torch.float32)
    small_scales = packed[codes_end + first // BLOCK : codes_end - (-last // BLOCK)]
    table, outer_scales = _scale_table(packed.device), outer[first // GROUP : -(-last // GROUP)]
    if is_host(packed.device) or may_use(Kernel.NF4):
        scales = _kernels().dequantize_blockwise(small_scales, absmax=outer_scales, code=table, blocksize=SCALE_BLOCK)
    else:
        scales = table[small_scales.int()] * outer_scales.repeat_interleave(SCALE_BLOCK)[: len(small_scales)]
    return scales + outer[-1]


class Parts(NamedTuple):
    """A weight's parts, as kernels read them. If its scales are nested, one is `table[code] * outer scale + offset`."""

    codes: torch.Tensor  # [rows, columns / 2]
    scales: torch.Tensor  # [rows, columns / BLOCK]: in fp32, or their codes
    nested: tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None  # the table, the outer scales and the offset


def parts(packed: torch.Tensor, shape: tuple[int, int], nested: bool) -> Parts:
    """Views of a weight whose width is a multiple of `BLOCK`. Nothing is decoded."""
    _kernels()  # importing the library registers the operator that `matmul` calls
    elements = shape[0] * shape[1]
    codes_end, scales_end, floats, _ = _layout(elements)
    codes = packed[:codes_end].view(shape[0], -1)
    if not nested:
        return Parts(codes, _scales(packed, elements, 0, elements, nested).view(shape[0], -1), None)
    outer = packed[floats:].view(torch.float32)
    return Parts(
        codes, packed[codes_end:scales_end].view(shape[0], -1), (_scale_table(packed.device), outer[:-1], outer[-1])
    )


def matmul(x: torch.Tensor, weight: Parts) -> torch.Tensor:
    """`x @ weight.T` on a GPU. bitsandbytes reads the codes directly for as many rows as that is faster on the card."""
    kernel, codes, scales = torch.ops.bitsandbytes.gemm_4bit.default, weight.codes.view(-1, 1), weight.scales.view(-1)
    shape = len(weight.codes), x.shape[1]
    if weight.nested is None:
        return kernel(x, codes, shape, scales, BLOCK, "nf4")
    table, outer, offset = weight.nested
    return kernel(x, codes, shape, outer, BLOCK, "nf4", None, scales, table, offset)


def _looked_up(codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The values of whole blocks, in plain PyTorch. The first of a byte's two codes is in its high bits."""
    table = code_table(codes.device)
    pairs = torch.cartesian_prod(table, table).to(dtype)
    values = F.embedding(F.pad(codes, (0, len(scales) * BLOCK // 2 - len(codes))).int(), pairs)
    return values.view(-1, BLOCK).mul_(scales[:, None]).flatten()


def dequantize(
    packed: torch.Tensor, shape: tuple[int, int], rows: slice, dtype: torch.dtype, nested: bool = True
) -> torch.Tensor:
    """Decode some rows of the weight. They must start at a multiple of `GROUP` weights."""
    first, last = (min(row, shape[0]) * shape[1] for row in (rows.start, rows.stop))
    scales = _scales(packed, shape[0] * shape[1], first, last, nested)
    codes, size = packed[first // 2 : (last + 1) // 2], ((last - first) // shape[1], shape[1])
    if not (is_host(packed.device) or may_use(Kernel.NF4)):
        return _looked_up(codes, scales, dtype)[: last - first].view(size)
    kernel_size = size
    if shape[1] % BLOCK:
        # On a CPU with AVX-512, bitsandbytes takes each row to start a block, and would give wrong values here.
        kernel_size = len(scales), BLOCK
        codes = F.pad(codes, (0, len(scales) * BLOCK // 2 - len(codes)))
    state = _kernels().QuantState(scales, torch.Size(kernel_size), blocksize=BLOCK, quant_type="nf4", dtype=dtype)
    return _kernels().dequantize_4bit(codes[:, None], state).view(-1)[: last - first].view(size)


@torch.library.custom_op("memtune::dequantize_nf4", mutates_args=())
def dequantize_whole(
    packed: torch.Tensor, rows: int, columns: int, dtype: torch.dtype, nested: bool, after: torch.Tensor
) -> torch.Tensor:
    """Decode the whole weight, as an operator for compiled code. `after` is not read, but differs between the two passes,
    so that the compiler does not merge their calls and keep the result in between."""
    return dequantize(packed, (rows, columns), slice(0, rows), dtype, nested)


dequantize_whole.register_fake(lambda packed, rows, columns, dtype, *_: packed.new_empty(rows, columns, dtype=dtype))
