"""Choosing the device, and asking what it is good at."""

import functools
import os
import platform
import re
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch

from memtune.errors import UserError, first_line, notice
from memtune.runtime.allocator import CUDA_SETTINGS
from memtune.runtime.pinning import pinned

HOST = torch.device("cpu")
Size = TypeVar("Size")
# AMD's architectures with matrix units for bf16: CDNA, and RDNA from 3 on. The MI300's fp8 is not the standard one.
_AMD_WITH_BF16, _AMD_WITH_FP8 = r"gfx(908|90a|9[4-9]|1[1-9])", r"gfx(9[5-9]|1[2-9])"


def _gpu_count() -> int:
    """The number of GPUs that torch can use. torch's own count includes those whose driver is too old for it."""
    with warnings.catch_warnings(action="ignore"):  # `why_no_gpu` says it better
        return torch.cuda.device_count() if torch.cuda.is_available() else 0


def why_no_gpu() -> str | None:
    """If this machine has an NVIDIA GPU and torch can use none: the cause, and what to install."""
    if _gpu_count() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    where_to_choose = "Choose one at https://pytorch.org/get-started/locally/."
    if not torch.backends.cuda.is_built():
        if not shutil.which("nvidia-smi"):
            return None
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch. {where_to_choose}"
    if not torch.cuda.device_count():
        return None
    try:
        torch.cuda.init()
    except RuntimeError as error:
        match = re.search(r"too old \(found version (\d+)\)", str(error))
        if not match:
            return f"CUDA did not start ({first_line(error)}). Check the driver with nvidia-smi."
        major, rest = divmod(int(match[1]), 1000)
        return (
            f"The NVIDIA driver supports CUDA {major}.{rest // 10}, and torch {torch.__version__} needs CUDA "
            f"{torch.version.cuda}. Install a newer driver, or a build of torch for CUDA {major}. {where_to_choose}"
        )
    return None


def parse_device(name: str) -> torch.device:
    """The device that a config means, whether or not this machine has it."""
    if name == "auto":
        if reason := why_no_gpu():
            notice(f"This machine's GPU cannot be used, so device=auto takes the CPU, which is far slower. {reason}")
        name = "cuda" if _gpu_count() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise UserError(f"device is '{name}'. Use auto, cpu, cuda or cuda:N.") from error
    if device.type not in ("cpu", "cuda", torch._C._get_privateuse1_backend_name()):
        raise UserError(f"device={name} is not supported. Use cuda or cpu.")
    return device


def is_present(device: torch.device) -> bool:
    return device.type != "cuda" or (device.index or 0) < _gpu_count()


def _choose_math_kernels() -> None:
    """MKL chooses a function's kernel at its first call. If two threads make that call together, one of them may get a
    kernel that is good to four digits, and the run would not repeat. One element is computed on one thread."""
    for function in (torch.cos, torch.sin, torch.exp, torch.log, torch.sqrt, torch.tanh):
        function(torch.ones(1, dtype=torch.float32, device=HOST))


@functools.cache
def _try_expandable_segments(device: torch.device) -> None:
    """Use them if an allocation works. Some virtual GPUs refuse the driver's calls that they rest on."""
    # A library that was imported before memtune may have started CUDA before the variable was set.
    torch._C._accelerator_setAllocatorSettings(CUDA_SETTINGS)
    try:
        torch.empty(1, device=device)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        del os.environ["PYTORCH_ALLOC_CONF"]
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
        notice(f"This GPU refuses expandable segments ({first_line(error)}), so its memory may fragment more.")


def claim_device(name: str) -> torch.device:
    """The device for this process, made current."""
    _choose_math_kernels()
    device = parse_device(name)
    if device.type == "cpu":
        return HOST
    if "LOCAL_RANK" in os.environ and device.index is not None and int(os.environ["WORLD_SIZE"]) > 1:
        raise UserError(f"device={name} would put every rank on one card. Use device={device.type}.")
    device = torch.device(device.type, int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index)
    if device.type == "cuda":
        if not is_present(device):
            advice = why_no_gpu() or "Try device=cpu."
            raise UserError(f"{device} was asked for, but torch {torch.__version__} sees {_gpu_count()} GPUs. {advice}")
        torch.cuda.set_device(device)
        if os.environ.get("PYTORCH_ALLOC_CONF") == CUDA_SETTINGS:
            _try_expandable_segments(device)
        # torch prefers cuDNN's attention on Hopper and newer. That plans anew for every length, and examples have many.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return device


def weight_dtype(name: str) -> torch.dtype:
    return torch.float32 if name == "fp32" else torch.bfloat16


@functools.cache
def _cpu_flags() -> set[str]:
    try:
        with open("/proc/cpuinfo") as file:
            return set(file.read(1 << 14).split())
    except OSError:
        return set()


@functools.cache
def _native_bf16(device: torch.device) -> bool:
    if device.type == "cuda" and torch.version.hip:
        return bool(re.match(_AMD_WITH_BF16, torch.cuda.get_device_properties(device).gcnArchName))
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type != "cpu":
        return True
    return bool({"avx512_bf16", "amx_bf16", "bf16"} & _cpu_flags())


@torch.compiler.assume_constant_result
def has_native_bf16(device: torch.device) -> bool:
    """Whether bf16 matmuls run in hardware. Emulated ones are 10 to 100 times slower than fp32."""
    return _native_bf16(device)


def has_packed_matmul(dtype: torch.dtype) -> bool:
    """Whether the CPU can multiply by a weight of this type that oneDNN has packed beforehand."""
    if platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def has_amx() -> bool:
    """Whether the CPU has Intel's matrix units for bf16."""
    return "amx_bf16" in _cpu_flags()


@torch.compiler.assume_constant_result
def has_small_shared_memory(device: torch.device) -> bool:
    """Whether a kernel gets under the 163 KiB of an A100. Consumer cards give it 99."""
    if device.type != "cuda":
        return False
    return getattr(torch.cuda.get_device_properties(device), "shared_memory_per_block_optin", 0) < 160 << 10


def has_fp8(device: torch.device) -> bool:
    """Whether compiled kernels can write fp8. A card that is only planned for is taken to be new enough."""
    if device.type != "cuda" or not is_present(device):
        return True
    if torch.version.hip:
        return bool(re.match(_AMD_WITH_FP8, torch.cuda.get_device_properties(device).gcnArchName))
    return torch.cuda.get_device_capability(device) >= (8, 9)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def driver_version() -> str:
    """The version of the GPU's driver, as Linux gives it. Under WSL2 it has none, and the kernel's own stands for it."""
    files = [Path("/sys/module", module, "version") for module in ("nvidia", "amdgpu")]
    return " ".join(file.read_text() for file in files if file.is_file()) or platform.release()


def synchronize(device: torch.device) -> None:
    """Block the host until the device has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def read_back(scalar: torch.Tensor) -> Any:
    """A tensor's one value. On CUDA, `item` needs pinned memory, and the system may have no more to give."""
    return scalar.cpu().item()


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a small host tensor to the device without making the host wait."""
    if device.type == "cpu":
        return tensor.to(device)
    if device.type == "cuda" and tensor.device.type == "cpu":
        tensor = pinned(tensor)
    return tensor.to(device, non_blocking=True)


def send_into(target: torch.Tensor, tensor: torch.Tensor) -> None:
    """As `send`, but into a tensor that is on the device already."""
    target.copy_(pinned(tensor) if target.device.type == "cuda" else tensor, non_blocking=True)


def is_host(device: torch.device) -> bool:
    """Whether the device computes in the host's memory, so that nothing is copied to it and nobody waits for it."""
    return device.type == "cpu"


def has_gpu_kernels(device: torch.device) -> bool:
    """Whether the device runs Triton's kernels, FlashAttention, cuBLAS and the GPU kernels of bitsandbytes."""
    return device.type == "cuda"


def has_streams(device: torch.device) -> bool:
    """Whether the device has streams, and with them pinned and paged memory, and collectives that run beside its arithmetic."""
    return device.type == "cuda"


def for_device(device: torch.device, sizes: Mapping[str, Size]) -> Size:
    """The device's entry in a table with the keys `cpu` and `other`."""
    return sizes["cpu" if is_host(device) else "other"]
