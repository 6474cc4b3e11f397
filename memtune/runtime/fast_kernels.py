"""Which fast kernels this process may use. Each has a plain twin, which `models/kernels/twins.py` compares it with."""

import contextlib
import enum
from collections.abc import Iterator

import torch


class Kernel(enum.StrEnum):
    COMPILED_CODE = "compiled-code"
    FLASH_ATTENTION = "flash-attention"
    CAPPED_ATTENTION = "capped-attention"
    FP16_ATTENTION = "fp16-attention"
    FP16_MATMUL = "fp16-matmul"
    EIGHT_BIT_MATMUL = "8-bit-matmul"
    ADAPTER_MATMUL = "adapter-matmul"
    NF4 = "nf4"
    EXPERTS = "experts"
    QUANTIZED_EXPERTS = "quantized-experts"
    DELTA_RULE = "delta-rule"
    CACHED_ATTENTION = "cached-attention"
    NF4_MATMUL = "nf4-matmul"
    BATCHED_NF4_MATMUL = "batched-nf4-matmul"
    CUDA_GRAPH = "cuda-graph"
    ROUNDING = "rounding"


replaced: set[str] = set()  # the kernels whose twins run in their place


@torch.compiler.assume_constant_result
def may_use(kernel: str) -> bool:
    return kernel not in replaced


@contextlib.contextmanager
def using(kernel: Kernel, is_used: bool) -> Iterator[None]:
    """In this context the kernel runs, or its twin does, whatever its verdict."""
    before = set(replaced)
    if is_used:
        replaced.discard(kernel)
    else:
        replaced.add(kernel)
    try:
        yield
    finally:
        replaced.clear()
        replaced.update(before)
