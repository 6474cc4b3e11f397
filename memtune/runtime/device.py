"""Choosing the device, and asking what it is good at."""

import functools
import hashlib
import os

import torch

from memtune.errors import UserError

HOST = torch.device("cpu")


def parse_device(name: str) -> torch.device:
    """The device that a config means, whether or not this machine has it."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.device(name)
    except RuntimeError as error:
        raise UserError(f"device is '{name}'. Use auto, cpu, cuda or cuda:N.") from error


def is_present(device: torch.device) -> bool:
    return device.type != "cuda" or (device.index or 0) < torch.cuda.device_count()


def claim_device(name: str) -> torch.device:
    """The device for this process, made current."""
    device = parse_device(name)
    if device.type == "cpu":
        return HOST
    if "LOCAL_RANK" in os.environ and device.index is not None and int(os.environ["WORLD_SIZE"]) > 1:
        raise UserError(f"device={name} would put every rank on one card. Use device={device.type}.")
    device = torch.device(device.type, int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index)
    if device.type == "cuda":
        if device.index >= torch.cuda.device_count():
            found = torch.cuda.device_count()
            raise UserError(f"{device} was asked for, but torch {torch.__version__} sees {found} GPUs. Try device=cpu.")
        torch.cuda.set_device(device)
    elif device.type != torch._C._get_privateuse1_backend_name():
        raise UserError(f"device={name} is not supported. Use cuda or cpu.")
    return device


def weight_dtype(name: str) -> torch.dtype:
    return torch.float32 if name == "fp32" else torch.bfloat16


@functools.cache
def _native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.version.hip) or torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type != "cpu":
        return True
    try:
        with open("/proc/cpuinfo") as file:
            return bool({"avx512_bf16", "amx_bf16", "bf16"} & set(file.read(1 << 14).split()))
    except OSError:
        return False


@torch.compiler.assume_constant_result
def has_native_bf16(device: torch.device) -> bool:
    """Whether bf16 matrix products run in hardware. Emulated ones are 10 to 100 times slower than fp32."""
    return _native_bf16(device)


def has_fp8(device: torch.device) -> bool:
    """Whether compiled kernels can write fp8. A card that is only planned for is taken to be new enough."""
    if device.type != "cuda" or torch.version.hip or not is_present(device):
        return True
    return torch.cuda.get_device_capability(device) >= (8, 9)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def derive_seed(*parts: object) -> int:
    """A 31-bit seed that depends on nothing but `parts`."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest(), "little") >> 1


def reseed(device: torch.device, seed: int) -> None:
    """Seed the host's generator and this device's, and no other device's."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a small host tensor to the device without making the host wait."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
