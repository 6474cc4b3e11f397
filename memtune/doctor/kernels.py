"""Compares single kernels on this device with the same arithmetic done another way on the CPU.

Training a tiny model cannot show their errors. Some of attention's gradients are too small a share of a step to be missed,
and a plain loop would step with the same optimizer kernel.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from memtune.config.components import load_component
from memtune.errors import RunFailed
from memtune.models.kernels.cases import can_run
from memtune.models.kernels.twins import TWINS, Case, distance, worst_error
from memtune.models.kernels.verdicts import PASSED, SLOWER, Verdicts
from memtune.optim import AdamW8bit
from memtune.runtime.device import HOST, has_gpu_kernels, has_native_bf16
from memtune.runtime.fast_kernels import Kernel
from memtune.runtime.tensors import random_values


class Check(NamedTuple):
    distance: Callable[[torch.device], float]
    tolerance: float


def _attention(head_dim: int, has_window: bool = False, has_sinks: bool = False) -> Case:
    return Case(Kernel.FLASH_ATTENTION, (head_dim, has_window, None, has_sinks))


# The whole table of twins, at the sizes of well-known models. Attention is checked with shared prefixes too.
CASES = {
    "attention in bf16": _attention(128),
    "attention in bf16, with a window": _attention(128, has_window=True),
    "attention with sinks": _attention(64, has_window=True, has_sinks=True),
    "attention with wide heads of 256": _attention(256),
    "attention with wide heads of 512": _attention(512),
    "attention to the cache": Case(Kernel.CACHED_ATTENTION, (128, False, None, False)),
    "attention to the cache, with a window, a cap and sinks": Case(Kernel.CACHED_ATTENTION, (256, True, 50.0, True)),
    "replaying a CUDA graph": Case(Kernel.CUDA_GRAPH),
    "matmuls in bf16": Case(Kernel.FP16_MATMUL),
    "matmul_dtype=fp8": Case(Kernel.EIGHT_BIT_MATMUL, ("fp8",)),
    "matmul_dtype=int8": Case(Kernel.EIGHT_BIT_MATMUL, ("int8",)),
    "a matmul with its adapter": Case(Kernel.ADAPTER_MATMUL, (4096, 8)),
    "bitsandbytes' NF4": Case(Kernel.NF4),
    "a few rows by bitsandbytes' NF4": Case(Kernel.NF4_MATMUL),
    "a batch of answers by NF4": Case(Kernel.BATCHED_NF4_MATMUL, (4096,)),
    "experts": Case(Kernel.EXPERTS, ("dense", 1536, 2048)),
    "experts in bitsandbytes' NF4": Case(Kernel.QUANTIZED_EXPERTS, ("nf4", 1536, 2048)),
    "experts in MXFP4": Case(Kernel.QUANTIZED_EXPERTS, ("mxfp4", 5760, 2880)),
    "a norm and a softmax, compile=true": Case(Kernel.COMPILED_CODE),
    "quantize_aware=int4, compile=true": Case(Kernel.ROUNDING, ("int4",)),
    "quantize_aware=q4_0, compile=true": Case(Kernel.ROUNDING, ("q4_0",)),
    "Gemma 2's capped attention in bf16, compile=true": Case(Kernel.CAPPED_ATTENTION, (256, True, 50.0, False)),
}
SLOW_CASES = {"the delta net": Case(Kernel.DELTA_RULE, (32, 128, 128))}  # its library first tunes its kernels


def _distance_with_verdict(case: Case, device: torch.device) -> float:
    """On a GPU, this replaces the verdict on the case, and has runs check again whatever else had failed."""
    if case.kernel == Kernel.FLASH_ATTENTION and not has_native_bf16(device):
        case = case._replace(kernel=Kernel.FP16_ATTENTION)
    if has_gpu_kernels(device) and can_run(case.kernel, device):
        verdicts = Verdicts(device)
        with verdicts.opened():
            verdicts.forget_failures(case.kernel)
            if (verdict := verdicts.check(case)) not in (PASSED, SLOWER):
                raise RunFailed(f"it {verdict}, so runs use {TWINS[case.kernel].twin}")
    return distance(case, device)


def checks_of(cases: dict[str, Case]) -> dict[str, Check]:
    return {
        f"kernel: {name}": Check(functools.partial(_distance_with_verdict, case), TWINS[case.kernel].tolerance)
        for name, case in cases.items()
    }


def _change(create: Callable[..., torch.optim.Optimizer], device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """The change that five optimizer steps make to a random matrix."""
    initial = random_values(512, 1024, seed=0).to(dtype) * 0.02
    weight = torch.nn.Parameter(initial.to(device, copy=True))
    optimizer = create([weight], lr=1e-3)
    for step in range(1, 6):
        weight.grad = (random_values(512, 1024, seed=step) + 0.5).to(device, dtype)
        optimizer.step()
    return weight.detach().cpu().float() - initial.float()


def _memtune_optimizer(device: torch.device) -> float:
    """The error of the compiled AdamW8bit against the uncompiled one on the CPU. Both draw the same rounding noise."""
    uncompiled = functools.partial(AdamW8bit, compile=False)
    return worst_error([_change(AdamW8bit, device, torch.bfloat16)], [_change(uncompiled, HOST, torch.bfloat16)])


def _library_optimizer(path: str, device: torch.device) -> float:
    ours = _change(load_component(path), device, torch.float32)
    return worst_error([ours], [_change(torch.optim.AdamW, HOST, torch.float32)])


CHECKS = checks_of(CASES) | {
    "kernel: bitsandbytes' AdamW8bit, against torch's AdamW": Check(
        functools.partial(_library_optimizer, "bitsandbytes.optim.AdamW8bit"), 0.05
    ),
    "kernel: memtune's AdamW8bit on bf16 weights, compile=true": Check(_memtune_optimizer, 0.02),
}
