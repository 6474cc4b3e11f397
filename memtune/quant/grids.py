"""The grids that quantised exports round weights to. Each group of a row has a scale, and a weight is its code times that.

Training on a GPU and an export on a CPU must agree to the bit. So each weight meets only operations that every device rounds
alike. Division is not one of them in compiled code, so it is done once for a group, in fp64.
"""

from typing import NamedTuple

import torch

_EXPONENT_BITS = 0x7F800000  # of an fp32 number


class Codes(NamedTuple):
    codes: torch.Tensor  # [..., groups, group], in fp32
    scales: torch.Tensor  # [..., groups, 1], in fp32

    def values(self) -> torch.Tensor:
        return (self.codes * self.scales).flatten(-2)


def _inverse(scales: torch.Tensor) -> torch.Tensor:
    return torch.where(scales == 0, 0, 1 / scales.double()).float()


def _symmetric_scales(groups: torch.Tensor, largest_code: float, dtype: torch.dtype) -> torch.Tensor:
    """As `compressed-tensors` chooses them. It stores them in the model's type."""
    scales = (groups.abs().amax(-1, keepdim=True).double() / largest_code).float().to(dtype).float()
    return torch.where(scales == 0, torch.finfo(dtype).eps, scales)


class Grid:
    name: str
    group: int | None  # None: a whole row

    def suits(self, out_features: int, in_features: int) -> bool:
        raise NotImplementedError

    def encode(self, groups: torch.Tensor, dtype: torch.dtype) -> Codes:
        """`groups` is [..., groups, group], in fp32. `dtype` is the model's."""
        raise NotImplementedError

    def codes_of(self, weight: torch.Tensor, dtype: torch.dtype) -> Codes:
        return self.encode(weight.float().unflatten(-1, (-1, self.group or weight.shape[-1])), dtype)


class Int4(Grid):
    """`W4A16` of `compressed-tensors`."""

    name, group = "int4", 128

    def suits(self, out_features: int, in_features: int) -> bool:
        return in_features % 128 == 0 and out_features % 64 == 0  # vLLM's kernel needs the second

    def encode(self, groups: torch.Tensor, dtype: torch.dtype) -> Codes:
        scales = _symmetric_scales(groups, 7.5, dtype)
        return Codes((groups * _inverse(scales)).round().clamp(-8, 7), scales)


class Fp8(Grid):
    """The weights of `FP8_DYNAMIC` of `compressed-tensors`."""

    name, group = "fp8", None

    def suits(self, out_features: int, in_features: int) -> bool:
        return in_features % 16 == 0 and out_features % 16 == 0  # as a card's fp8 matmul needs

    def encode(self, groups: torch.Tensor, dtype: torch.dtype) -> Codes:
        largest = torch.finfo(torch.float8_e4m3fn).max
        scales = _symmetric_scales(groups, largest, dtype)
        return Codes((groups / scales).clamp(-largest, largest).to(torch.float8_e4m3fn).float(), scales)


class Q4_0(Grid):
    """llama.cpp's. A group's first value of the largest size becomes the code -8."""

    name, group = "q4_0", 32

    def suits(self, out_features: int, in_features: int) -> bool:
        return in_features % 32 == 0

    def encode(self, groups: torch.Tensor, dtype: torch.dtype) -> Codes:
        sizes, places = groups.abs(), torch.arange(32, device=groups.device, dtype=torch.float32)
        first = torch.where(sizes == sizes.amax(-1, keepdim=True), places, 32).amin(-1, keepdim=True)
        scales = torch.where(places == first, groups, 0).sum(-1, keepdim=True) * -0.125
        return Codes((groups * _inverse(scales) + 8.5).trunc().clamp(0, 15) - 8, scales.half().float())


GRIDS = {grid.name: grid for grid in (Int4(), Fp8(), Q4_0())}


def _in_fixed_point(matrix: torch.Tensor, dim: int) -> torch.Tensor:
    """Each row or column as whole numbers of up to 256, times a power of two."""
    power = (matrix.abs().amax(dim, keepdim=True).view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    unit = power.clamp(min=2.0**-50) * 2.0**-7
    return (matrix / unit).round() * unit


def exact_factors(a: torch.Tensor, b: torch.Tensor, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    """An adapter's A and its scaled B, rounded so that `B @ A` is exact in fp32 up to a rank of 256.

    The order in which a device sums it then cannot move a merged weight to another code.
    """
    return _in_fixed_point(a.float(), -2), _in_fixed_point(b.float() * scale, -1)
