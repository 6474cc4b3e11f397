"""The table that pairs each fast kernel with its twin in plain PyTorch, and the small problems on which they are compared.

A problem goes through the same function as training does. On a GPU that takes the fast kernel, and on the host the twin.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from memtune.data.batching.batch import PackedBatch
from memtune.data.batching.prefixes import prefix_tree
from memtune.errors import RunFailed
from memtune.models.kernels import decoding_problems
from memtune.models.kernels.attention import attend
from memtune.models.kernels.attention_options import AttentionOptions
from memtune.models.kernels.capped_attention import COMPILED_KERNEL
from memtune.models.kernels.delta_rule import DeltaInputs, delta_rule, delta_rule_with_states
from memtune.quant import nf4
from memtune.quant.formats import DENSE, EIGHT_BIT_ROWS, FORMATS, IN_EIGHT_BITS
from memtune.quant.grouped import grouped_linear
from memtune.quant.matmul import MANY_ROWS, adapted_matmul, as_operands, matmul, restored
from memtune.quant.operators import linear
from memtune.quant.rounded import COMPILED_ROUNDING, Rounding, Weight, rounded_weight
from memtune.runtime.compiler import Compiled
from memtune.runtime.device import HOST, is_host
from memtune.runtime.fast_kernels import Kernel
from memtune.runtime.tensors import random_values

_LENGTHS = (300, 1, 70, 141)
_RUNS = (0, 130, 130, 131, 200)  # the bounds of four experts' rows, of which the second has none
_TIMED_TOKENS, _TIMED_EXPERTS = 4096, 16
Results = Sequence[torch.Tensor]


class Pair(NamedTuple):
    twin: str  # what runs in the kernel's place, in words
    results: Callable[..., Results]  # of a device, a dtype and the case's sizes: the output, and the gradients
    tolerance: float  # on each result's error, as a share of its norm
    # For a hand-written matmul, which must also be the faster one: of the same arguments, a function to time.
    timed_work: Callable[..., Callable[[], object]] | None = None


class Case(NamedTuple):
    """A kernel at the sizes that decide which code it runs."""

    kernel: Kernel
    sizes: tuple[Any, ...] = ()
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        return " ".join(map(str, (self.kernel, str(self.dtype).removeprefix("torch."), *self.sizes)))


def _with_gradients(
    function: Callable[..., torch.Tensor], inputs: Results, device: torch.device, dtype: torch.dtype
) -> Results:
    leaves = [tensor.to(device, dtype, copy=True).requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        out = function(*leaves)
        gradient = random_values(*out.shape, seed=9) * 2**-24  # as small as those of training, which fp16 cannot hold
        return [out.detach(), *torch.autograd.grad(out, leaves, gradient.to(out))]


def _raise_if_uncompiled(function: Compiled) -> None:
    """Its fallback has run in its place, and would pass for it."""
    if function.failure:
        raise RunFailed(function.failure)


def _batch(shared: int = 0) -> PackedBatch:
    examples = [[0] * shared + [number] * length for number, length in enumerate(_LENGTHS, 1)]
    batch = PackedBatch.from_examples([(ids, ids) for ids in examples])
    return prefix_tree(batch) or batch


def _attention(
    device: torch.device, dtype: torch.dtype, head_dim: int, has_window: bool, cap: float | None, has_sinks: bool
) -> Results:
    """Of separate examples, of examples with a common start, and of examples whose forward pass was kept."""
    options, results = AttentionOptions(100 if has_window else None, head_dim**-0.5, cap), list[torch.Tensor]()

    def attention(batch: PackedBatch, is_kept: bool, q: Any, k: Any, v: Any, sinks: Any = None) -> torch.Tensor:
        kept = dict[str, torch.Tensor]() if is_kept else None
        if is_kept:
            attend(q, k, v, batch, options, True, sinks, kept)
        return attend(q, k, v, batch, options, True, sinks, kept)

    for batch, is_kept in ((_batch(), False), (_batch(shared=90), False), (_batch(), True)):
        inputs = [random_values(batch.tokens, heads, head_dim, seed=seed) for seed, heads in enumerate((4, 2, 2))]
        if cap:  # so that the scores reach it
            inputs[0] *= 16
        if has_sinks:
            inputs.append(random_values(4, seed=3) + 3)
        results += _with_gradients(functools.partial(attention, batch.to(device), is_kept), inputs, device, dtype)
    if cap and not is_host(device):
        _raise_if_uncompiled(COMPILED_KERNEL)
    return results


def _delta_rule(device: torch.device, dtype: torch.dtype, heads: int, key_dim: int, value_dim: int) -> Results:
    """Of separate examples, with the states that they end with, and of examples whose state forks after a common start."""
    shapes, results = ((heads, key_dim), (heads, key_dim), (heads, value_dim), (heads,), (heads,)), list[torch.Tensor]()

    def as_inputs(q: Any, k: Any, v: Any, decay: Any, strength: Any) -> DeltaInputs:
        return DeltaInputs(q, k, v, -0.1 * F.softplus(decay.float()), strength.sigmoid())

    def rule(batch: PackedBatch, *leaves: torch.Tensor) -> torch.Tensor:
        return delta_rule(as_inputs(*leaves), batch)

    for batch in (_batch(shared=90).to(device), _batch().to(device)):
        inputs = [random_values(batch.tokens, *shape, seed=seed) for seed, shape in enumerate(shapes)]
        results += _with_gradients(functools.partial(rule, batch), inputs, device, dtype)
    with torch.no_grad():
        _, states = delta_rule_with_states(as_inputs(*(tensor.to(device, dtype) for tensor in inputs)), batch)
    return [states, *results]


def _fp16_matmuls(device: torch.device, dtype: torch.dtype) -> Results:
    """Of a layer that trains, and of one with an adapter."""
    inputs = random_values(75, 512, seed=0), random_values(256, 512, seed=1)
    x, weight = (tensor.to(device, dtype) for tensor in inputs)
    (operand,), factor = as_operands(x)
    left = matmul(operand, weight[:8].T.to(operand.dtype))
    adapted = adapted_matmul(operand, weight.T.to(operand.dtype), (left, weight[:, :8].T.to(left.dtype) / 8))
    trained = _with_gradients(functools.partial(linear, out_features=256), inputs, device, dtype)
    return [restored(adapted, factor, dtype), *trained]


def _eight_bit_matmuls(device: torch.device, _: torch.dtype, matmul_dtype: str) -> Results:
    """Of a weight that trains and of one that is held in 8 bits, for a number of tokens that cuBLAS needs padded.

    The twin takes bf16 too, or it would round differently.
    """
    x, weight = random_values(75, 512, seed=0), random_values(256, 512, seed=1)
    dense, held = (IN_EIGHT_BITS[storage, matmul_dtype] for storage in (DENSE, EIGHT_BIT_ROWS[matmul_dtype]))
    stored = held.encode(weight, device).to(device)
    return [
        *_with_gradients(lambda x, weight: linear(x, weight, 256, dense.name), [x, weight], device, torch.bfloat16),
        *_with_gradients(lambda x: linear(x, stored, 256, held.name), [x], device, torch.bfloat16),
    ]


def _both_passes_with_adapter(x: Any, weight: Any, left: Any, right: Any) -> Results:
    """The forward pass reads a square weight and the adapter's matrix transposed, and the backward pass as they are."""
    return adapted_matmul(x, weight.T, (left, right.T.contiguous().T)), adapted_matmul(x, weight, (left, right))


def _adapter_matmul(device: torch.device, dtype: torch.dtype, _: int, rank: int) -> Results:
    shapes = (MANY_ROWS + 75, 208), (208, 208), (MANY_ROWS + 75, rank), (rank, 208)
    inputs = [random_values(*shape, seed=seed).to(device, dtype) for seed, shape in enumerate(shapes)]
    return _both_passes_with_adapter(*inputs)


def _timed_adapter_matmul(device: torch.device, dtype: torch.dtype, width: int, rank: int) -> Callable[[], object]:
    shapes = (_TIMED_TOKENS, width), (width, width), (_TIMED_TOKENS, rank), (rank, width)
    return functools.partial(_both_passes_with_adapter, *(_timed_values(shape, device, dtype) for shape in shapes))


def _timed_values(shape: Sequence[int], device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Random ones, since a card multiplies zeros faster."""
    generator = torch.Generator(device).manual_seed(0)
    return torch.randint(128, shape, device=device, dtype=dtype, generator=generator)


def _nf4(device: torch.device, dtype: torch.dtype) -> Results:
    """What the device quantises, the host decodes, and the other way round."""
    weight, decode = (
        random_values(64, 512, seed=0),
        functools.partial(nf4.dequantize, shape=(64, 512), rows=slice(0, 64)),
    )
    return decode(nf4.quantize(weight).to(device), dtype=dtype), decode(nf4.quantize(weight, device).cpu(), dtype=dtype)


def _experts(device: torch.device, dtype: torch.dtype, format_name: str, *_: int) -> Results:
    bounds, matrices = torch.tensor(_RUNS, dtype=torch.int32).to(device), random_values(4, 136, 192, seed=1)
    function = functools.partial(grouped_linear, bounds=bounds, out_features=136, format_name=format_name)
    x = random_values(_RUNS[-1], 192, seed=0)
    if format_name == DENSE.name:
        return _with_gradients(function, [x, matrices], device, dtype)
    stored = FORMATS[format_name].encode(matrices.flatten(0, 1), HOST).to(device)
    return _with_gradients(functools.partial(function, stored=stored), [x], device, dtype)


def _timed_experts(
    device: torch.device, dtype: torch.dtype, format_name: str, out_features: int, in_features: int
) -> Callable[[], object]:
    empty = FORMATS[format_name].empty((_TIMED_EXPERTS * out_features, in_features), dtype)
    stored, x = (
        _timed_values(empty.shape, device, empty.dtype),
        _timed_values((_TIMED_TOKENS, in_features), device, dtype),
    )
    if format_name == DENSE.name:
        stored = stored.unflatten(0, (_TIMED_EXPERTS, -1))
    bounds = torch.arange(0, _TIMED_TOKENS + 1, _TIMED_TOKENS // _TIMED_EXPERTS, dtype=torch.int32, device=device)

    # The verdict also holds for the adapters' thin matmuls, in which a loop over the experts loses the most.
    adapter = [
        _timed_values((_TIMED_EXPERTS, *shape), device, dtype) for shape in ((16, in_features), (out_features, 16))
    ]
    leaves = [tensor.requires_grad_() for tensor in (x, *adapter)]

    @torch.enable_grad()
    def both_passes() -> object:
        low_rank = grouped_linear(x, adapter[0], bounds, 16)
        out = grouped_linear(x, stored, bounds, out_features, format_name)
        out = out + grouped_linear(low_rank, adapter[1], bounds, out_features)
        return torch.autograd.grad(out, leaves, out.detach())

    return both_passes


def _norm_gate_and_softmax(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    """The kinds of arithmetic that a block and the loss are compiled for."""
    normed = x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)
    return (F.silu(normed) * gain).log_softmax(-1).to(x.dtype)


_compiled_sample = Compiled(_norm_gate_and_softmax)


def _compiled_code(device: torch.device, dtype: torch.dtype) -> Results:
    function = _norm_gate_and_softmax if is_host(device) else _compiled_sample
    results = _with_gradients(function, [random_values(75, 2048, seed=seed) for seed in range(2)], device, dtype)
    _raise_if_uncompiled(_compiled_sample)
    return results


def _rounding(device: torch.device, _: torch.dtype, grid: str) -> Results:
    """With and without an adapter. The host's result is that of an export, so the two must be equal to the bit."""
    stored, a, b = (random_values(*shape, seed=0).to(device) for shape in ((256, 512), (8, 512), (256, 8)))
    results = []
    for dtype, adapter in itertools.product((torch.bfloat16, torch.float32), (None, (a, b, 0.03))):
        weight = Weight(stored.to(dtype), DENSE.name, stored.shape, adapter)
        results.append(rounded_weight(weight, Rounding(grid, compiles=not is_host(device)), weight.stored))
    _raise_if_uncompiled(COMPILED_ROUNDING)
    return results


TWINS = {
    Kernel.COMPILED_CODE: Pair("uncompiled code", _compiled_code, 0.02),
    Kernel.FLASH_ATTENTION: Pair("attention in fp32", _attention, 0.02),
    Kernel.CAPPED_ATTENTION: Pair("attention on one example at a time", _attention, 0.05),
    Kernel.FP16_ATTENTION: Pair("attention in fp32", _attention, 0.02),
    Kernel.FP16_MATMUL: Pair("matmuls in fp32", _fp16_matmuls, 0.01),
    Kernel.EIGHT_BIT_MATMUL: Pair("matmuls of the same rounded values in fp32", _eight_bit_matmuls, 0.01),
    Kernel.ADAPTER_MATMUL: Pair("two of torch's matmuls", _adapter_matmul, 0.01, _timed_adapter_matmul),
    Kernel.NF4: Pair("a lookup in plain PyTorch", _nf4, 0.03),
    Kernel.EXPERTS: Pair("a matmul for each expert", _experts, 0.01, _timed_experts),
    Kernel.QUANTIZED_EXPERTS: Pair("decoding the experts before their matmul", _experts, 0.01, _timed_experts),
    Kernel.DELTA_RULE: Pair("the delta rule in plain PyTorch", _delta_rule, 0.05),
    Kernel.CACHED_ATTENTION: Pair("attention to a gathered copy of the keys", decoding_problems.cached_attention, 0.02),
    Kernel.NF4_MATMUL: Pair("decoding each weight before its matmul", decoding_problems.nf4_matmul, 0.02),
    Kernel.BATCHED_NF4_MATMUL: Pair(
        "bitsandbytes' matmul", decoding_problems.batched_nf4_matmul, 0.02, decoding_problems.timed_batched_nf4_matmul
    ),
    Kernel.ROUNDING: Pair("rounding in uncompiled code", _rounding, 0.0),
    Kernel.CUDA_GRAPH: Pair("a launch for each kernel", decoding_problems.replayed_steps, 0.01),
}


def worst_error(results: Results, expected: Results) -> float:
    """The largest error among the results, as a share of the expected norm. It is NaN if any value is."""
    pairs = zip(results, expected, strict=True)
    return torch.stack([(one.cpu().float() - right).norm() / right.float().norm() for one, right in pairs]).max().item()


def distance(case: Case, device: torch.device) -> float:
    """How far the case's results on the device are from its twin's, in fp32 on the host."""
    results = TWINS[case.kernel].results
    return worst_error(results(device, case.dtype, *case.sizes), results(HOST, torch.float32, *case.sizes))
