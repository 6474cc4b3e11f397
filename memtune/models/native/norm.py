"""Root-mean-square normalisation."""

import torch
from torch import nn

from memtune.models.native.architecture import Architecture


class RMSNorm(nn.Module):
    def __init__(self, size: int, architecture: Architecture) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(size))
        self.eps, self.gain_from_one = architecture.norm_eps, architecture.gemma

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x_fp32 = x.float()
        normed = x_fp32 * torch.rsqrt(x_fp32.pow(2).mean(-1, keepdim=True) + self.eps)
        if self.gain_from_one:
            return (normed * (1 + self.weight.float())).to(x.dtype)
        return self.weight.to(x.dtype) * normed.to(x.dtype)
