"""Root-mean-square normalisation."""

import torch
from torch import nn

from memtune.models.native.architecture import Architecture
from memtune.runtime.device import has_gpu_kernels


def normalise(x: torch.Tensor, eps: float) -> torch.Tensor:
    """RMS-normalise the last dimension in fp32, with no gain."""
    x_fp32 = x.float()
    return x_fp32 * torch.rsqrt(x_fp32.pow(2).mean(-1, keepdim=True) + eps)


def takes_fused_kernel(gain: str, device: torch.device) -> bool:
    """Whether an uncompiled norm is one of torch's kernels. That rounds before the gain, as only this kind of norm does."""
    return gain == "weight" and has_gpu_kernels(device)


class RMSNorm(nn.Module):
    """`gain` takes the values of `Family.norm_gain`, and defaults to the family's."""

    def __init__(self, size: int, architecture: Architecture, gain: str | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(size))
        self.eps, self.gain = architecture.norm_eps, gain or architecture.family.norm_gain

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not torch.compiler.is_compiling() and (
            takes_fused_kernel(self.gain, x.device) or (self.gain == "weight" and torch.is_inference_mode_enabled())
        ):
            return self.weight.to(x.dtype) * torch.rms_norm(x, x.shape[-1:], eps=self.eps)
        normed = normalise(x, self.eps)
        if self.gain == "one plus weight":
            return (normed * (1 + self.weight.float())).to(x.dtype)
        if self.gain == "weight in fp32":
            return (normed * self.weight.float()).to(x.dtype)
        return self.weight.to(x.dtype) * normed.to(x.dtype)
