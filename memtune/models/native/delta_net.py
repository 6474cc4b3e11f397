"""The gated delta net of Qwen3.5: a short convolution, and a state that each token reads and corrects."""

import torch
import torch.nn.functional as F
from torch import nn

from memtune.data.batch import PackedBatch
from memtune.models.delta_rule import DeltaInputs, chunked_delta_rule, delta_rule
from memtune.models.native.architecture import Architecture, DeltaNetShape
from memtune.models.native.mixer import Cache, Projected
from memtune.models.native.norm import RMSNorm
from memtune.quant.linear import Linear


class CausalConvolution(nn.Module):
    """Of each channel by itself. It starts afresh in each example."""

    def __init__(self, channels: int, kernel_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, kernel_size))

    def forward(self, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """`x` is [tokens, channels]."""
        weights, reach = self.weight[:, 0].float(), self.weight.shape[2] - 1
        padded, out = F.pad(x, (0, 0, reach, 0)), x * weights[:, reach]
        for tap in range(reach):
            in_example = positions[:, None] >= reach - tap
            out = out + torch.where(in_example, padded[tap : tap - reach], 0) * weights[:, tap]
        return out.to(x.dtype)


class DeltaNet(nn.Module):
    def __init__(self, architecture: Architecture, shape: DeltaNetShape) -> None:
        super().__init__()
        hidden_size, self.shape = architecture.hidden_size, shape
        key_size, value_size = shape.key_heads * shape.key_dim, shape.value_heads * shape.value_dim
        self.sizes = [key_size, key_size, value_size]
        self.dt_bias = nn.Parameter(torch.empty(shape.value_heads))
        self.A_log = nn.Parameter(torch.empty(shape.value_heads))
        self.conv1d = CausalConvolution(sum(self.sizes), shape.kernel_size)
        self.norm = RMSNorm(shape.value_dim, architecture, gain="weight")
        self.out_proj = Linear(value_size, hidden_size)
        self.in_proj_qkv = Linear(hidden_size, sum(self.sizes))
        self.in_proj_z = Linear(hidden_size, value_size)
        self.in_proj_b = Linear(hidden_size, shape.value_heads)
        self.in_proj_a = Linear(hidden_size, shape.value_heads)

    def _projected(self, x: torch.Tensor, convolved: torch.Tensor) -> Projected:
        shape = self.shape
        q, k, v = F.silu(convolved).split(self.sizes, dim=1)
        q, k = (part.unflatten(1, (-1, shape.key_dim)).contiguous() for part in (q, k))
        v, gate = (part.unflatten(1, (-1, shape.value_dim)).contiguous() for part in (v, self.in_proj_z(x)))
        log_decay = -self.A_log.float().exp() * F.softplus(self.in_proj_a(x).float() + self.dt_bias)
        return Projected((q, k, v, log_decay, self.in_proj_b(x).sigmoid()), gate)

    def before(self, x: torch.Tensor, place: torch.Tensor) -> Projected:
        return self._projected(x, self.conv1d(self.in_proj_qkv(x), place))

    def mix(self, inputs: tuple[torch.Tensor, ...], batch: PackedBatch, compile: bool) -> torch.Tensor:
        return delta_rule(DeltaInputs(*inputs), batch)

    def after(self, mixed: torch.Tensor, gate: torch.Tensor | None) -> torch.Tensor:
        assert gate is not None
        return self.out_proj((self.norm(mixed) * F.silu(gate.float())).to(mixed.dtype).flatten(1))

    def go_on(self, x: torch.Tensor, place: torch.Tensor, cache: Cache) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The cache has the last inputs of the convolution, and the state."""
        recent, state = self.in_proj_qkv(x), None
        if cache:
            earlier, state = cache
            recent = torch.cat([earlier, recent])
        convolved = self.conv1d(recent, torch.arange(len(recent), device=x.device))
        inputs, gate = self._projected(x, convolved[-len(x) :])
        mixed, state = chunked_delta_rule(DeltaInputs(*inputs), [len(x)], state)
        cache[:] = recent[-self.shape.kernel_size :], state
        return mixed, gate
