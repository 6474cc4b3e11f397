"""The gated delta net of Qwen3.5: a short convolution, and a state that each token reads and corrects."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from memtune.data.batching.batch import PackedBatch
from memtune.models.cache import Decode, StateShape
from memtune.models.kernels.delta_rule import DeltaInputs, delta_rule, delta_rule_with_states, delta_step
from memtune.models.native.architecture import Architecture, DeltaNetShape
from memtune.models.native.mixer import Projected
from memtune.models.native.norm import RMSNorm
from memtune.models.stages import BlockRunner
from memtune.quant.linear import Linear
from memtune.runtime.tensors import gather_rows


class CausalConvolution(nn.Module):
    """A depthwise causal convolution, which starts afresh in each example."""

    def __init__(self, channels: int, kernel_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, kernel_size))

    def forward(self, x: torch.Tensor, position_input: torch.Tensor) -> torch.Tensor:
        """`x` is [tokens, channels]. `position_input` has the tokens' positions, or for a prefix tree their `earlier_rows`."""
        weights, reach = self.weight[:, 0].float(), self.weight.shape[2] - 1
        padded, out = F.pad(x, (0, 0, reach, 0)), x * weights[:, reach]
        for tap in range(reach):
            if position_input.dim() == 1:
                in_example, earlier = position_input >= reach - tap, padded[tap : tap - reach]
            else:
                in_example, earlier = position_input[:, tap] >= 0, gather_rows(x, position_input[:, tap].clamp(min=0))
            out = out + torch.where(in_example[:, None], earlier, 0) * weights[:, tap]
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

    def layers_with_one_input(self) -> list[Linear]:
        return [self.in_proj_qkv, self.in_proj_z, self.in_proj_a, self.in_proj_b]

    def _project(self, x: torch.Tensor) -> list[torch.Tensor]:
        first, *others = self.layers_with_one_input()
        return first.beside(others, x)

    def _projected(self, convolved: torch.Tensor, z: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> Projected:
        shape = self.shape
        q, k, v = F.silu(convolved).split(self.sizes, dim=1)
        q, k = (part.unflatten(1, (-1, shape.key_dim)).contiguous() for part in (q, k))
        v, gate = (part.unflatten(1, (-1, shape.value_dim)).contiguous() for part in (v, z))
        log_decay = -self.A_log.float().exp() * F.softplus(a.float() + self.dt_bias)
        return Projected((q, k, v, log_decay, b.sigmoid()), gate)

    def before(self, x: torch.Tensor, position_input: torch.Tensor) -> Projected:
        qkv, *others = self._project(x)
        return self._projected(self.conv1d(qkv, position_input), *others)

    def mix(self, inputs: tuple[torch.Tensor, ...], batch: PackedBatch, runner: BlockRunner) -> torch.Tensor:
        return delta_rule(DeltaInputs(*inputs), batch)

    def after(self, mixed: torch.Tensor, gate: torch.Tensor | None) -> torch.Tensor:
        assert gate is not None
        return self.out_proj((self.norm(mixed) * F.silu(gate.float())).to(mixed.dtype).flatten(1))

    def with_cache(self, x: torch.Tensor, batch: PackedBatch) -> tuple[torch.Tensor, torch.Tensor | None]:
        """`before` and `mix` in generation. The cache has the convolution's last inputs, and the state."""
        (qkv, *others), shapes = self._project(x), state_shapes(self.shape, x.dtype)
        if isinstance(batch.cache, Decode):
            recent, state = batch.cache.state(shapes)
            recent.copy_(torch.cat([recent[:, 1:], qkv[:, None]], dim=1))
            convolved = (recent * self.conv1d.weight[:, 0].T.float()).sum(1).to(x.dtype)
            inputs, gate = self._projected(convolved, *others)
            return delta_step(DeltaInputs(*inputs), state), gate
        inputs, gate = self._projected(self.conv1d(qkv, batch.positions), *others)
        mixed, states = delta_rule_with_states(DeltaInputs(*inputs), batch)
        last_rows = batch.cu_seqlens[1:, None] + torch.arange(-self.shape.kernel_size, 0, device=x.device)
        is_in_prompt = last_rows >= batch.cu_seqlens[:-1, None]
        batch.cache.store_state(shapes, qkv[last_rows.clamp(min=0)] * is_in_prompt[..., None], states)
        return mixed, gate


def state_shapes(shape: DeltaNetShape, dtype: torch.dtype) -> list[StateShape]:
    """What a delta net keeps for each answer in generation."""
    channels = 2 * shape.key_heads * shape.key_dim + shape.value_heads * shape.value_dim
    return [
        ((shape.kernel_size, channels), dtype),
        ((shape.value_heads, shape.key_dim, shape.value_dim), torch.float32),
    ]


def state_bytes(shape: DeltaNetShape, dtype: torch.dtype) -> int:
    return sum(math.prod(size) * kind.itemsize for size, kind in state_shapes(shape, dtype))
