"""Linear layers for a few rows at a time, as in decoding, where reading a weight takes longer than multiplying by it.

All that does not depend on the input is done once: adapters are joined and cast, and a weight's parts are found.
"""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

from memtune.quant import nf4
from memtune.quant.formats import DENSE, NormalFloat4, row_tiles
from memtune.quant.linear import Linear
from memtune.quant.matmul import as_operands, restored
from memtune.quant.operators import linear
from memtune.quant.rounded import Rounding, Weight, rounded_weight
from memtune.runtime.compiler import runs_triton
from memtune.runtime.device import has_amx, has_gpu_kernels, has_native_bf16, has_packed_matmul, is_host
from memtune.runtime.fast_kernels import Kernel, may_use

# With more than 8 rows, bitsandbytes decodes many weights in full before it multiplies by them. See `four_bit_kernels.py`.
OWN_KERNEL_ROWS = range(9, 65)
_USUAL_ROWS = 32  # for which a CPU packs a weight. It then suits any number.
_FP16_HEADROOM = 2.0**10  # an operand in fp16 has values near the largest, and this kernel's sums come out in fp16 too


def fast_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    return dtype if has_native_bf16(device) else torch.float32


def reads_four_bits(layer: Linear, device: torch.device) -> bool:
    """Whether the layer's matmul goes to bitsandbytes' `gemm_4bit`, or to memtune's kernel for some more rows."""
    is_suited = isinstance(layer.weight_format.storage, NormalFloat4) and layer.in_features % nf4.BLOCK == 0
    return is_suited and has_gpu_kernels(device) and may_use(Kernel.NF4_MATMUL)


@torch.library.custom_op("memtune::nf4_matmul", mutates_args=())
def _nf4_matmul(
    x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, nested: Sequence[torch.Tensor]
) -> torch.Tensor:
    """`x @ weight.T` on a GPU. It is an operator so that one compiled graph serves whichever kernel the rows take."""
    weight = nf4.Parts(codes, scales, (nested[0], nested[1], nested[2]) if nested else None)
    if len(x) in OWN_KERNEL_ROWS and x.dtype == torch.bfloat16 and runs_triton(Kernel.BATCHED_NF4_MATMUL, x.device):
        from memtune.quant.four_bit_kernels import nf4_matmul

        return nf4_matmul(x, weight)
    return nf4.matmul(x, weight)


_nf4_matmul.register_fake(lambda x, codes, *_: x.new_empty(x.shape[0], codes.shape[0]))


class _InPlace:
    """Multiplies by a weight where it is, in the format that it has."""

    def __init__(self, layer: Linear, dtype: torch.dtype) -> None:
        device, weight_format = layer.weight.device, layer.weight_format
        self.weight, self.shape, self.format_name = layer.weight.detach(), layer.shape, weight_format.name
        self.is_plain = weight_format is DENSE and self.weight.dtype == dtype == fast_dtype(dtype, device)
        # In this order, those CPUs read the weight as it is. In the usual one, they would rearrange it for every token.
        self.goes_first = self.is_plain and is_host(device) and (dtype == torch.float32 or has_amx())
        self.four_bits = None
        if isinstance(weight_format, NormalFloat4) and reads_four_bits(layer, device):
            self.four_bits = nf4.parts(self.weight, layer.shape, weight_format.nested)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if self.goes_first:
            return (self.weight @ x.T).T.contiguous()
        if self.is_plain:
            return F.linear(x, self.weight)
        if self.four_bits is None:
            return linear(x, self.weight, self.shape[0], self.format_name)
        (operand,), factor = as_operands(x)
        weight = self.four_bits.codes, self.four_bits.scales, list(self.four_bits.nested or ())
        if factor is None:
            return _nf4_matmul(x, *weight)
        return restored(_nf4_matmul(operand / _FP16_HEADROOM, *weight), factor * _FP16_HEADROOM, x.dtype)


def _multiplier(layer: Linear, dtype: torch.dtype) -> Callable[[torch.Tensor], torch.Tensor]:
    """A weight that is rounded for an export has no rounded copy, so it is rounded again for each token."""
    if layer.rounding:
        return functools.partial(_rounded_matmul, layer.to_round(), layer.rounding)
    return _InPlace(layer, dtype)


def _rounded_matmul(weight: Weight, rounding: Rounding, x: torch.Tensor) -> torch.Tensor:
    return linear(x, rounded_weight(weight, rounding, x), weight.shape[0])


def _joined_weights(layers: Sequence[Linear], dtype: torch.dtype, wider_dtype: torch.dtype) -> torch.Tensor:
    """The layers' weights, each below the one before, with the values that they have in `dtype`."""
    if len(layers) == 1 and layers[0].weight.dtype == dtype == wider_dtype and not layers[0].rounding:
        return layers[0].weight.detach()
    sizes = [layer.out_features for layer in layers]
    joined = torch.empty(sum(sizes), layers[0].in_features, dtype=wider_dtype)
    for layer, target in zip(layers, joined.split(sizes), strict=True):
        if layer.rounding:
            target.copy_(rounded_weight(layer.to_round(), layer.rounding, torch.empty(0, dtype=dtype)))
            continue
        for rows in row_tiles(layer.shape, joined.device):
            target[rows] = layer.weight_format.decode(layer.weight, layer.shape, dtype, rows)
    return joined


class _HostCopy:
    """A CPU's copy of some layers' weights: decoded, in a type that the hardware has, and packed for its matmul."""

    def __init__(self, layers: Sequence[Linear], dtype: torch.dtype) -> None:
        device, self.sizes = layers[0].weight.device, [layer.out_features for layer in layers]
        self.dtype = fast_dtype(dtype, device)
        self.weight = _joined_weights(layers, dtype, self.dtype)
        self.is_packed = has_packed_matmul(self.dtype)
        if self.is_packed:
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, _USUAL_ROWS)

    def __call__(self, x: torch.Tensor) -> Sequence[torch.Tensor]:
        if x.dtype != self.dtype:
            x = x.to(self.dtype)
        if self.is_packed:
            out = torch.ops.mkldnn._linear_pointwise.default(x, self.weight, None, "none", [], "")
        else:
            out = F.linear(x, self.weight)
        return out.split_with_sizes(self.sizes, 1) if len(self.sizes) > 1 else [out]


class FewRows:
    """Gives the outputs of layers that read the same input, with their adapters and biases, and with no gradients.

    It is valid until their weights change or move. With `copies`, it holds a copy of the weights, which is for a CPU.
    """

    def __init__(self, layers: Sequence[Linear], dtype: torch.dtype, copies: bool) -> None:
        self.copy = _HostCopy(layers, dtype) if copies else None
        self.matmuls = [] if copies else [_multiplier(layer, dtype) for layer in layers]
        self.dtype = fast_dtype(dtype, layers[0].weight.device)
        self.biases = [None if layer.bias is None else layer.bias.to(dtype) for layer in layers]
        updates = {index: update for index, layer in enumerate(layers) if (update := layer.update(dtype))}
        self.a = torch.cat([update.a for update in updates.values()]).to(self.dtype) if updates else None
        self.ranks = [len(update.a) for update in updates.values()]
        self.updates = [
            (index, update.b.to(self.dtype).T, update.scale, update.extra_gain) for index, update in updates.items()
        ]

    def __call__(self, x: torch.Tensor) -> list[torch.Tensor]:
        if x.dim() != 2:
            return [out.reshape(*x.shape[:-1], -1).contiguous() for out in self(x.reshape(-1, x.shape[-1]))]
        outputs = list(self.copy(x)) if self.copy else [matmul(x) for matmul in self.matmuls]
        if self.a is not None:
            low_ranks = F.linear(x.to(self.dtype), self.a).split_with_sizes(self.ranks, 1)
            for (index, b, scale, extra_gain), low_rank in zip(self.updates, low_ranks, strict=True):
                out = outputs[index].to(self.dtype).addmm_(low_rank, b, alpha=scale)
                outputs[index] = out if extra_gain is None else out + extra_gain * out
        if self.dtype != x.dtype:
            outputs = [out.to(x.dtype) for out in outputs]
        return [out if bias is None else out + bias for out, bias in zip(outputs, self.biases, strict=True)]
