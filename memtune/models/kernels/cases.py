"""Which fast kernels a model will use on a device, and at which sizes."""

from collections.abc import Iterator

import torch

from memtune.models.kernels.attention import takes_capped_kernel
from memtune.models.kernels.cached_attention import reads_keys_in_place
from memtune.models.kernels.delta_rule import takes_library_kernel
from memtune.models.kernels.experts import Experts
from memtune.models.kernels.twins import Case
from memtune.models.stages import DeltaNetSize, StagedModel
from memtune.quant.formats import DENSE, EightBitMatmuls, NormalFloat4
from memtune.quant.grouped import Stack, decodes_in_matmul
from memtune.quant.linear import Linear
from memtune.runtime.compiler import runs_triton, why_cannot_compile, why_no_compiler
from memtune.runtime.device import has_native_bf16
from memtune.runtime.fast_kernels import Kernel, may_use


def _for_mixers(decoder: StagedModel, device: torch.device, compile: bool) -> Iterator[Case]:
    dtype = decoder.dtype
    for mixer in decoder.mixers():
        if isinstance(mixer, DeltaNetSize):
            if takes_library_kernel(device, dtype):
                yield Case(Kernel.DELTA_RULE, tuple(mixer))
            continue
        sizes = mixer.head_dim, mixer.window is not None, mixer.cap, mixer.has_sinks
        if reads_keys_in_place(device):
            yield Case(Kernel.CACHED_ATTENTION, sizes, dtype)
        if mixer.cap is not None:
            if takes_capped_kernel(device, compile) and not why_cannot_compile(device):
                yield Case(Kernel.CAPPED_ATTENTION, sizes, dtype)
        elif dtype == torch.bfloat16 and has_native_bf16(device):
            yield Case(Kernel.FLASH_ATTENTION, sizes)  # heads too wide for it take another of torch's kernels
        elif dtype == torch.bfloat16 and not mixer.has_sinks:
            yield Case(Kernel.FP16_ATTENTION, sizes)


def _for_linear_layers(decoder: StagedModel, device: torch.device) -> Iterator[Case]:
    for layer in (module for module in decoder.modules() if isinstance(module, Linear)):
        if isinstance(layer.weight_format, EightBitMatmuls):
            yield Case(Kernel.EIGHT_BIT_MATMUL, (layer.weight_format.matmul_dtype,))
        elif decoder.dtype == torch.bfloat16 and not has_native_bf16(device):
            yield Case(Kernel.FP16_MATMUL)
        elif decoder.dtype == torch.bfloat16 and layer.rank and runs_triton(Kernel.ADAPTER_MATMUL, device):
            yield Case(Kernel.ADAPTER_MATMUL, (decoder.hidden_size, layer.rank))


def _for_experts(decoder: StagedModel, device: torch.device) -> Iterator[Case]:
    for experts in (module for module in decoder.modules() if isinstance(module, Experts)):
        shape, name = experts.shapes["gate_up_proj"], experts.weight_format.name
        if runs_triton(Kernel.EXPERTS, device):
            yield Case(Kernel.EXPERTS, (DENSE.name, *shape), decoder.dtype)
        if decodes_in_matmul(Stack(experts.count, *shape, name), device):
            yield Case(Kernel.QUANTIZED_EXPERTS, (name, *shape), decoder.dtype)


def can_run(kernel: Kernel, device: torch.device) -> bool:
    """Whether this GPU would run the kernel at all. Where it would not, a check would compare the twin with itself."""
    if kernel in (Kernel.FP16_ATTENTION, Kernel.FP16_MATMUL):
        return not has_native_bf16(device)
    if kernel in (Kernel.FLASH_ATTENTION, Kernel.EIGHT_BIT_MATMUL):
        return has_native_bf16(device)
    return kernel in (Kernel.NF4, Kernel.NF4_MATMUL, Kernel.CUDA_GRAPH) or not why_no_compiler(device)


def without_compiler(decoder: StagedModel, device: torch.device) -> list[Kernel]:
    """The kernels that this model would need a compiler for, and that are many times as fast as their twins."""
    if not why_no_compiler(device):
        return []
    needed = [Kernel.EXPERTS] if any(isinstance(module, Experts) for module in decoder.modules()) else []
    if any(isinstance(mixer, DeltaNetSize) for mixer in decoder.mixers()):
        needed.append(Kernel.DELTA_RULE)
    return needed


def cases_for(decoder: StagedModel, device: torch.device, compile: bool) -> Iterator[Case]:
    """A case may come more than once. Each is found when it is asked for, so it follows the verdicts on those before it."""
    if compile and not why_cannot_compile(device):
        yield Case(Kernel.COMPILED_CODE, (), decoder.dtype)
    yield Case(Kernel.CUDA_GRAPH)
    for module in decoder.modules():
        if isinstance(module, Linear | Experts) and module.rounding and compile and not why_cannot_compile(device):
            yield Case(Kernel.ROUNDING, (module.rounding.grid,))
    formats = {module.weight_format.storage for module in decoder.modules() if isinstance(module, Linear | Experts)}
    if any(isinstance(weight_format, NormalFloat4) for weight_format in formats):
        yield Case(Kernel.NF4, (), decoder.dtype)
        yield Case(Kernel.NF4_MATMUL, (), decoder.dtype)
        if (
            decoder.dtype == torch.bfloat16
            and may_use(Kernel.NF4_MATMUL)
            and runs_triton(Kernel.BATCHED_NF4_MATMUL, device)
        ):
            yield Case(Kernel.BATCHED_NF4_MATMUL, (min(4096, -(-decoder.hidden_size // 256) * 256),))
    yield from _for_linear_layers(decoder, device)
    yield from _for_experts(decoder, device)
    yield from _for_mixers(decoder, device, compile)
