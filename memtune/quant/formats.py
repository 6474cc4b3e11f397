"""The ways in which a linear layer's weight can be held. Storage is always one plain tensor, so that it is offloaded,
sharded and saved like any other.

A weight that cannot be multiplied as it is stored is converted a tile of rows at a time, and no converted copy is kept.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from memtune.quant import eight_bit, mxfp4, nf4
from memtune.quant.matmul import (
    LowRank,
    adapted_matmul,
    add_matmul,
    is_emulated,
    is_narrow,
    matmul,
    result_dtype,
    unread_result,
    upcast,
)
from memtune.runtime.device import for_device, has_gpu_kernels
from memtune.runtime.fast_kernels import Kernel, may_use

Shape = tuple[int, int]  # out_features, in_features

# A CPU is at full speed on a small tile. A GPU wants few, large launches.
TILE_ELEMENTS = {"cpu": 1 << 22, "other": 1 << 26}


def tile_elements(device: torch.device) -> int:
    return for_device(device, TILE_ELEMENTS)


def row_tiles(shape: Shape, device: torch.device) -> list[slice]:
    """Slices of a weight's rows to convert at a time. Each starts where a group of NF4's scales does."""
    rows, columns = shape
    multiple = nf4.GROUP // math.gcd(columns, nf4.GROUP)
    step = max(1, tile_elements(device) // columns // multiple) * multiple
    return [slice(start, start + step) for start in range(0, rows, step)]


class FourBitCodes(NamedTuple):
    """A 4-bit weight as a kernel reads it. A value is its code's entry in `table`, times its block's scale."""

    codes: torch.Tensor  # [rows, columns / 2], two to a byte
    scales: torch.Tensor  # [rows, columns / block]: in fp32, or bytes that are `nested` codes or biased exponents
    table: torch.Tensor
    block: int
    high_bits_first: bool
    nested: tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None = None  # as in `nf4.Parts`


class WeightFormat:
    """A format says how a weight is stored. Its matmuls follow from that, unless it has kernels of its own."""

    name: str
    is_quantized: bool
    is_exported = True  # whether a merged export takes the stored values, and not those of the model's files
    is_traced = False  # whether the compiler should see into its matmuls, which are otherwise operators

    def empty(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        """The storage for a weight, on the meta device."""
        raise NotImplementedError

    def encode(self, weight: torch.Tensor, device: torch.device) -> torch.Tensor:
        """The storage for these values. `device` may do the work, on a part at a time."""
        raise NotImplementedError

    def decode(self, stored: torch.Tensor, shape: Shape, dtype: torch.dtype, rows: slice | None = None) -> torch.Tensor:
        """The weight's values: all of them, or those in one of `row_tiles`."""
        raise NotImplementedError

    def four_bit_codes(self, stored: torch.Tensor, shape: Shape) -> FourBitCodes:
        """For a format that has them, and a width that is a multiple of 64."""
        raise NotImplementedError

    def suits_torch(self, x: torch.Tensor, stored: torch.Tensor) -> bool:
        """Whether torch's own matmul and autograd serve as well as the methods below."""
        return False

    def decode_traced(
        self, stored: torch.Tensor, shape: Shape, dtype: torch.dtype, after: torch.Tensor
    ) -> torch.Tensor:
        """Decode the whole weight, in code that may be compiled. The values are not needed before `after` exists."""
        return self.decode(stored, shape, dtype)

    @property
    def storage(self) -> "WeightFormat":
        """The format with the same storage and exact matmuls."""
        return self

    def workspace(self, elements: int, itemsize: int, device: torch.device) -> int:
        """The bytes that decoding takes during a matmul with a weight of this size."""
        return 0

    def tiles(self, stored: torch.Tensor, shape: Shape, x: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
        for rows in row_tiles(shape, stored.device):
            yield rows, self.decode(stored, shape, x.dtype, rows)

    def forward(
        self,
        x: torch.Tensor,
        stored: torch.Tensor,
        out_features: int,
        extra: LowRank | None,
        skip_output: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`x @ weight.T`, plus the product of `extra`. `x` is [tokens, in_features].

        If `skip_output` holds True, the matmul is left out, and only the result's shape and type are of use.
        """
        dtype = result_dtype(x)
        if skip_output is not None and skip_output.item():
            return unread_result(x, out_features, dtype)
        out, operand = None, upcast(x)
        for rows, tile in self.tiles(stored, (out_features, x.shape[1]), x):
            part = adapted_matmul(operand, tile.T, extra and (extra[0], extra[1][:, rows]))
            if len(tile) == out_features:
                return part.to(dtype)
            if out is None:
                out = x.new_empty(len(x), out_features, dtype=dtype)
            out[:, rows] = part
            del part
        assert out is not None
        return out

    def input_gradient(
        self,
        gradients: Sequence[torch.Tensor],
        weights: Sequence[torch.Tensor],
        in_features: int,
        extra: LowRank | None,
    ) -> torch.Tensor:
        """The sum of `gradient @ weight` over layers that have one input, plus the product of `extra`.

        Each gradient is [tokens, out_features].
        """
        total = None
        for gradient, stored in zip(gradients, weights, strict=True):
            for rows, tile in self.tiles(stored, (gradient.shape[1], in_features), gradient):
                if total is None:
                    total = adapted_matmul(gradient[:, rows], tile, extra)
                else:
                    total = total.float() if rows.start else total  # many tiles would each round the sum
                    add_matmul(total, gradient[:, rows], tile)
                del tile
        assert total is not None
        return total.to(result_dtype(gradients[0]))

    def weight_gradient(self, gradient: torch.Tensor, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """`gradient.T @ x`, for a format whose weights can train."""
        raise NotImplementedError(f"{self.name} weights are frozen")


class Dense(WeightFormat):
    """A matrix of floats. It is converted only if its type is not the input's, or if the hardware lacks that type."""

    name, is_quantized = "dense", False

    def empty(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    def encode(self, weight: torch.Tensor, device: torch.device) -> torch.Tensor:
        return weight

    def decode(self, stored: torch.Tensor, shape: Shape, dtype: torch.dtype, rows: slice | None = None) -> torch.Tensor:
        return stored[rows or slice(None)].to(dtype)

    def suits_torch(self, x: torch.Tensor, stored: torch.Tensor) -> bool:
        return x.dtype != torch.float16 and not is_emulated(x) and not is_narrow(x, min(stored.shape))

    def tiles(self, stored: torch.Tensor, shape: Shape, x: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
        # An adapter's matrix may be tiny, so `matmul` scales it.
        is_an_adapters = stored.dtype == torch.float32 and x.dtype == torch.float16
        if is_an_adapters or (stored.dtype == x.dtype and not is_emulated(x)):
            yield slice(None), stored
        else:
            yield from super().tiles(stored, shape, x)

    def weight_gradient(
        self, gradient: torch.Tensor, x: torch.Tensor, dtype: torch.dtype, factor: torch.Tensor | None = None
    ) -> torch.Tensor:
        shape, operand = (gradient.shape[1], x.shape[1]), upcast(x)
        out = x.new_empty(shape, dtype=dtype)
        for rows in row_tiles(shape, x.device):
            if factor is None:
                out[rows] = matmul(gradient[:, rows].T, operand)
            else:
                torch.mul(matmul(gradient[:, rows].T, operand), factor, out=out[rows])
        return out

    def add_weight_gradient(self, total: torch.Tensor, gradient: torch.Tensor, x: torch.Tensor) -> None:
        """`total += gradient.T @ x`, with no temporary the size of the weight."""
        operand = upcast(x)
        for rows in row_tiles((len(total), x.shape[1]), x.device):
            add_matmul(total[rows], gradient[:, rows].T, operand)


class NormalFloat4(WeightFormat):
    """QLoRA's four bits a weight. `nf4.py` has the layout."""

    is_quantized = True

    def __init__(self, nested: bool) -> None:
        self.name, self.nested = "nf4" if nested else "nf4 with fp32 scales", nested

    def empty(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(nf4.packed_size(math.prod(shape), self.nested), dtype=torch.uint8, device="meta")

    def encode(self, weight: torch.Tensor, device: torch.device) -> torch.Tensor:
        return nf4.quantize(weight, device, self.nested)

    def decode(self, stored: torch.Tensor, shape: Shape, dtype: torch.dtype, rows: slice | None = None) -> torch.Tensor:
        return nf4.dequantize(stored, shape, rows or slice(0, shape[0]), dtype, self.nested)

    def four_bit_codes(self, stored: torch.Tensor, shape: Shape) -> FourBitCodes:
        codes, scales, nested = nf4.parts(stored, shape, self.nested)
        return FourBitCodes(
            codes, scales, nf4.code_table(stored.device), nf4.BLOCK, high_bits_first=True, nested=nested
        )

    def decode_traced(
        self, stored: torch.Tensor, shape: Shape, dtype: torch.dtype, after: torch.Tensor
    ) -> torch.Tensor:
        return nf4.dequantize_whole(stored, *shape, dtype, self.nested, after)

    def workspace(self, elements: int, itemsize: int, device: torch.device) -> int:
        tile = itemsize * min(elements, tile_elements(device))
        if has_gpu_kernels(device) and may_use(Kernel.NF4):
            return tile
        return 2 * tile  # a CPU's kernel takes as much again as its result, and so does the lookup in plain PyTorch


class MicroscaledFloat4(WeightFormat):
    """MXFP4, for weights that were released in that format. `mxfp4.py` has the layout."""

    name, is_quantized = "mxfp4", True

    def empty(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape[0], mxfp4.row_bytes(shape[1]), dtype=torch.uint8, device="meta")

    def encode(self, weight: torch.Tensor, device: torch.device) -> torch.Tensor:
        return mxfp4.quantize(weight.cpu())

    def decode(self, stored: torch.Tensor, shape: Shape, dtype: torch.dtype, rows: slice | None = None) -> torch.Tensor:
        return mxfp4.dequantize(stored[rows or slice(None)], shape[1], dtype)

    def four_bit_codes(self, stored: torch.Tensor, shape: Shape) -> FourBitCodes:
        codes, exponents = mxfp4.codes_and_exponents(stored, shape[1])
        return FourBitCodes(codes, exponents, mxfp4.code_table(stored.device), mxfp4.BLOCK, high_bits_first=False)

    def workspace(self, elements: int, itemsize: int, device: torch.device) -> int:
        return (itemsize + 2) * min(elements, tile_elements(device))  # the values, and an index for each two


class EightBitRows(WeightFormat):
    """A frozen weight that is rounded once for 8-bit matmuls: its codes, and then an fp32 scale for each row."""

    is_quantized, is_exported = True, False

    def __init__(self, matmul_dtype: str) -> None:
        self.name, self.dtype = matmul_dtype, eight_bit.DTYPES[matmul_dtype]

    def empty(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape[0] * (shape[1] + 4), dtype=torch.uint8, device="meta")

    def encode(self, weight: torch.Tensor, device: torch.device) -> torch.Tensor:
        parts = [eight_bit.rounded_weight(rows.to(device), self.dtype) for rows in weight.split(1024)]
        return torch.cat([part.view(torch.uint8).flatten() for kind in zip(*parts, strict=True) for part in kind])

    def rounded(self, stored: torch.Tensor, shape: Shape) -> eight_bit.Quantized:
        codes, scales = stored[: math.prod(shape)], stored[math.prod(shape) :]
        return eight_bit.Quantized(codes.view(self.dtype).view(shape), scales.view(torch.float32)[:, None])

    def decode(self, stored: torch.Tensor, shape: Shape, dtype: torch.dtype, rows: slice | None = None) -> torch.Tensor:
        codes, scales = (part[rows or slice(None)] for part in self.rounded(stored, shape))
        # The rotation is its own inverse.
        return eight_bit.spread_outliers(codes.float() * scales, self.dtype).to(dtype)


class EightBitMatmuls(WeightFormat):
    """A weight that is stored in another format, and whose three matmuls run in fp8 or int8. An adapter's do not."""

    is_traced = True

    def __init__(self, storage: WeightFormat, matmul_dtype: str) -> None:
        self._storage, self.matmul_dtype, self.dtype = storage, matmul_dtype, eight_bit.DTYPES[matmul_dtype]
        self.name = f"{storage.name} in {matmul_dtype}"
        self.is_quantized, self.is_exported = storage.is_quantized, storage.is_exported

    @property
    def storage(self) -> WeightFormat:
        return self._storage

    def empty(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        return self._storage.empty(shape, dtype)

    def encode(self, weight: torch.Tensor, device: torch.device) -> torch.Tensor:
        return self._storage.encode(weight, device)

    def decode(self, stored: torch.Tensor, shape: Shape, dtype: torch.dtype, rows: slice | None = None) -> torch.Tensor:
        return self._storage.decode(stored, shape, dtype, rows)

    def workspace(self, elements: int, itemsize: int, device: torch.device) -> int:
        """The weight's codes or their transpose, and the whole weight if that must be decoded first."""
        if isinstance(self._storage, EightBitRows) or not self.is_quantized:
            return elements
        return elements + max(self._storage.workspace(elements, itemsize, device), itemsize * elements)

    def forward(
        self,
        x: torch.Tensor,
        stored: torch.Tensor,
        out_features: int,
        extra: LowRank | None,
        skip_output: torch.Tensor | None = None,
    ) -> torch.Tensor:
        left = eight_bit.quantize_rows(eight_bit.spread_outliers(x, self.dtype), self.dtype)
        shape = out_features, x.shape[1]
        if isinstance(self._storage, EightBitRows):
            right = self._storage.rounded(stored, shape)
        else:
            right = eight_bit.rounded_weight(
                self._storage.decode_traced(stored, shape, x.dtype, left.scales), self.dtype
            )
        return eight_bit.scaled_product(left, right, skip_output, extra).to(x.dtype)

    def _input_gradient(self, gradient: torch.Tensor, stored: torch.Tensor, shape: Shape) -> torch.Tensor:
        if isinstance(self._storage, EightBitRows):
            return eight_bit.product_with_rows(gradient, self._storage.rounded(stored, shape))
        left = eight_bit.quantize_rows(gradient, self.dtype)
        weight = self._storage.decode_traced(stored, shape, gradient.dtype, left.scales)
        return eight_bit.scaled_product(left, eight_bit.quantize_rows(weight.T, self.dtype))

    def input_gradient(
        self,
        gradients: Sequence[torch.Tensor],
        weights: Sequence[torch.Tensor],
        in_features: int,
        extra: LowRank | None,
    ) -> torch.Tensor:
        first, *others = [
            self._input_gradient(gradient, stored, (gradient.shape[1], in_features))
            for gradient, stored in zip(gradients, weights, strict=True)
        ]
        return sum([*others, matmul(*extra)] if extra else others, first).to(gradients[0].dtype)

    def weight_gradient(self, gradient: torch.Tensor, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        left, right = eight_bit.quantize_rows(gradient.T, self.dtype), eight_bit.quantize_rows(x.T, self.dtype)
        return eight_bit.scaled_product(left, right).to(dtype)


DENSE, MXFP4 = Dense(), MicroscaledFloat4()
NF4, NF4_FP32_SCALES = NormalFloat4(nested=True), NormalFloat4(nested=False)
_OF_LINEAR_LAYERS = (DENSE, NF4, NF4_FP32_SCALES)
EIGHT_BIT_ROWS = {name: EightBitRows(name) for name in eight_bit.DTYPES}
IN_EIGHT_BITS: dict[tuple[WeightFormat, str], WeightFormat] = {
    (storage, name): EightBitMatmuls(storage, name)
    for name in eight_bit.DTYPES
    for storage in (*_OF_LINEAR_LAYERS, EIGHT_BIT_ROWS[name])
}
_ALL = (*_OF_LINEAR_LAYERS, MXFP4, *EIGHT_BIT_ROWS.values(), *IN_EIGHT_BITS.values())
FORMATS = {weight_format.name: weight_format for weight_format in _ALL}
