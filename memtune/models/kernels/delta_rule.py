"""The gated delta rule, over packed examples. For each head, with a state that is zero at an example's start:

    state = state * exp(log_decay)
    state = state + outer(k, strength * (v - k @ state))
    out = q @ state

The chunked form (Yang, Kautz and Hatamizadeh, 2024) finds a whole chunk's corrections at once, with one triangular solve.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from memtune.config.libraries import import_library
from memtune.data.batching.batch import PackedBatch
from memtune.data.batching.prefixes import PrefixTree, levels_of
from memtune.runtime.compiler import runs_triton
from memtune.runtime.device import for_device, send
from memtune.runtime.fast_kernels import Kernel
from memtune.runtime.tensors import gather_rows

# A GPU wants few launches. On a CPU a smaller chunk has less arithmetic, and less padding at the end of an example.
CHUNK_TOKENS = {"cpu": 32, "other": 64}
# A segment is a run of chunks with about this many values. The backward pass recomputes one segment at a time.
SEGMENT_ELEMENTS = {"cpu": 1 << 19, "other": 1 << 22}
_SEGMENT_TENSORS = 22  # fp32 tensors of a segment's size, at the peak of that recompute
_LEAST_LOG_DECAY = -20.0
_KERNEL_CHUNK_TOKENS = 64  # flash-linear-attention's


class DeltaInputs(NamedTuple):
    q: torch.Tensor  # [tokens, key heads, key_dim], as `k` is; neither is normed yet
    k: torch.Tensor
    v: torch.Tensor  # [tokens, heads, value_dim]
    log_decay: torch.Tensor  # [tokens, heads], as `strength` is
    strength: torch.Tensor


def workspace(tokens: int, value_size: int, device: torch.device) -> int:
    """The bytes that the backward pass of the chunked form takes, besides its inputs and their gradients."""
    return 4 * _SEGMENT_TENSORS * min(tokens * value_size, for_device(device, SEGMENT_ELEMENTS))


def _unit_length(x: torch.Tensor, heads: int) -> torch.Tensor:
    x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], dim=1)


def _decay(log_decay: torch.Tensor) -> torch.Tensor:
    """`exp(log_decay)`, with zero for values far below fp32's precision, which would lead to subnormals that are slow on a CPU."""
    return log_decay.clamp(min=_LEAST_LOG_DECAY).exp() * (log_decay > _LEAST_LOG_DECAY)


def _segment(
    inputs: DeltaInputs,
    slots: torch.Tensor,
    starts: Sequence[bool],
    size: int,
    state: torch.Tensor,
    initial_states: torch.Tensor | None,
    gives_states: bool,
) -> tuple[torch.Tensor, ...]:
    """The output for a run of chunks of `size` tokens, and then the state [heads, key_dim, value_dim] after them.

    `slots` says where each token is in the chunks, and `starts` which chunks start an example. Empty slots hold zeros,
    which leave the state as it is. `initial_states` has one for each example that starts here, unless those are zero. With
    `gives_states`, the result goes on with the state that was reached before each of those starts.
    """

    def in_chunks(x: torch.Tensor) -> torch.Tensor:
        """Scatter [tokens, heads, ...] into [chunks, heads, size, ...], in fp32."""
        padded = x.new_zeros(len(starts) * size, *x.shape[1:]).index_copy_(0, slots, x)
        return padded.unflatten(0, (-1, size)).transpose(1, 2).contiguous().float()

    q, k, v, log_decay, strength = map(in_chunks, inputs)
    q, k, strength = _unit_length(q, v.shape[1]), _unit_length(k, v.shape[1]), strength[..., None]
    since_start = log_decay.cumsum(-1)[..., None]
    identity = torch.eye(size, device=q.device)
    is_later = torch.ones_like(identity, dtype=torch.bool).triu(1)
    between = _decay((since_start - since_start.mT).masked_fill(is_later, -torch.inf))  # from one token to another
    # A token's correction depends on those before it in the chunk. This matrix resolves that. Decay factors out of it.
    resolve = torch.linalg.solve_triangular((k @ k.mT) * strength, identity, upper=False, unitriangular=True)
    resolve, scores = resolve * (between * strength.mT), (q @ k.mT) * between
    decay, to_end = _decay(since_start), _decay(since_start[:, :, -1:] - since_start)
    by_chunk = (q * decay, k * decay, (k * to_end).mT, v, resolve, scores, decay[:, :, -1:])

    outputs, earlier_states = [], []
    given = iter(() if initial_states is None else initial_states.unbind())
    for starts_example, *chunk in zip(starts, *(tensor.unbind() for tensor in by_chunk), strict=True):
        queries, keys, keys_at_end, values, resolve, scores, whole_decay = chunk
        if starts_example:
            earlier_states.append(state)
            state = next(given, state)
        if starts_example and initial_states is None:
            corrections = resolve @ values
            outputs.append(scores @ corrections)
            state = keys_at_end @ corrections
        else:
            corrections = resolve @ torch.baddbmm(values, keys, state, alpha=-1)
            outputs.append(torch.baddbmm(queries @ state, scores, corrections))
            state = torch.baddbmm(state * whole_decay, keys_at_end, corrections)
    out = torch.cat([output.transpose(0, 1) for output in outputs]).index_select(0, slots)
    return (out * q.shape[-1] ** -0.5).to(inputs.v.dtype), state, *(earlier_states if gives_states else ())


def chunked_delta_rule(
    inputs: DeltaInputs, lengths: Sequence[int], gives_states: bool = False, initial_states: torch.Tensor | None = None
) -> tuple[Any, Any]:
    """The output, in the shape of `v`, and each example's last state or None."""
    device, (_, heads, value_dim) = inputs.v.device, inputs.v.shape
    size = min(for_device(device, CHUNK_TOKENS), max(lengths))
    counts = [min(size, length - at) for length in lengths for at in range(0, length, size)]  # tokens in each chunk
    starts = [at == 0 for length in lengths for at in range(0, length, size)]
    state = torch.zeros(heads, inputs.k.shape[2], value_dim, device=device)
    step = max(1, for_device(device, SEGMENT_ELEMENTS) // (size * heads * value_dim))
    segments = [slice(at, at + step) for at in range(0, len(counts), step)]
    tokens = [sum(counts[segment]) for segment in segments]
    all_slots = np.concatenate([index % step * size + np.arange(count) for index, count in enumerate(counts)])
    by_token = send(torch.from_numpy(all_slots), device), *inputs

    examples = [sum(starts[segment]) for segment in segments]
    initial: Sequence[Any] = [None] * len(segments) if initial_states is None else initial_states.split(examples)

    outputs, states = [], list[torch.Tensor]()
    for segment, given, slots, *parts in zip(segments, initial, *(one.split(tokens) for one in by_token), strict=True):
        arguments = DeltaInputs(*parts), slots, starts[segment], size, state, given, gives_states
        if torch.is_grad_enabled():
            out, state, *earlier = checkpoint(_segment, *arguments, use_reentrant=False, preserve_rng_state=False)
        else:
            out, state, *earlier = _segment(*arguments)
        outputs.append(out)
        states += earlier
    return torch.cat(outputs), torch.stack([*states[1:], state]) if gives_states else None


def delta_step(inputs: DeltaInputs, state: torch.Tensor) -> torch.Tensor:
    """The output for one token of each example. It updates their `state`, [examples, heads, key_dim, value_dim]."""
    q, k, v, log_decay, strength = (part.float() for part in inputs)
    q, k = (_unit_length(part, v.shape[1])[:, :, None] for part in (q, k))
    state.mul_(log_decay.exp()[..., None, None])
    state.addcmul_(k.mT, strength[..., None, None] * (v[:, :, None] - k @ state))
    return ((q @ state)[:, :, 0] * q.shape[-1] ** -0.5).to(inputs.v.dtype)


def takes_library_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the rule runs in the kernels of flash-linear-attention, which is installed with memtune on Linux."""
    return dtype == torch.bfloat16 and runs_triton(Kernel.DELTA_RULE, device)


def _rule(
    inputs: DeltaInputs,
    lengths: Sequence[int],
    bounds: torch.Tensor,
    gives_states: bool,
    initial_states: torch.Tensor | None = None,
) -> tuple[Any, Any]:
    """`bounds` is the running sum of `lengths`, on the device."""
    q, k, v, log_decay, strength = inputs
    if not takes_library_kernel(v.device, v.dtype):
        return chunked_delta_rule(inputs, lengths, gives_states, initial_states)
    kernel = import_library("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    q, k = (part.repeat_interleave(v.shape[1] // part.shape[1], dim=1) for part in (q, k))
    # Each chunk's example, and its index in that example. The library would wait for the device to find or to send these.
    starts = (range(0, length, _KERNEL_CHUNK_TOKENS) for length in lengths)
    chunks = [(example, index) for example, chunk_starts in enumerate(starts) for index in range(len(chunk_starts))]
    out, states = kernel(
        *(part[None] for part in (q, k, v)),
        g=log_decay[None],
        beta=strength[None],
        initial_state=initial_states,
        output_final_state=gives_states,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=bounds,
        chunk_indices=send(torch.tensor(chunks, dtype=bounds.dtype), v.device),
        chunk_size=_KERNEL_CHUNK_TOKENS,
    )
    return out[0], states


def _on_a_tree(inputs: DeltaInputs, tree: PrefixTree) -> torch.Tensor:
    """The state forks where the examples part. Autograd sums the gradients of the branches there."""
    levels, device = levels_of(tree), inputs.v.device
    order = np.concatenate([np.arange(rows.start, rows.stop) for level in levels for rows in level.rows])
    sizes = [sum(map(len, level.rows)) for level in levels]
    in_order, back = (send(torch.from_numpy(indices), device) for indices in (order, order.argsort()))
    by_level = [part.index_select(0, in_order).split(sizes) for part in inputs]
    outputs, states = [], None
    for level, *parts in zip(levels, *by_level, strict=True):
        lengths = list(map(len, level.rows))
        bounds = send(torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32), device)
        initial: Any = None if states is None else gather_rows(states, send(torch.tensor(level.parents), device))
        out, states = _rule(DeltaInputs(*parts), lengths, bounds, level is not levels[-1], initial)
        outputs.append(out)
    return torch.cat(outputs).index_select(0, back)


def delta_rule(inputs: DeltaInputs, batch: PackedBatch) -> torch.Tensor:
    if isinstance(batch, PrefixTree):
        return _on_a_tree(inputs, batch)
    out, _ = _rule(inputs, batch.lengths, batch.cu_seqlens, gives_states=False)
    return out


def delta_rule_with_states(inputs: DeltaInputs, batch: PackedBatch) -> tuple[torch.Tensor, torch.Tensor]:
    """The output, and the state after each example, [examples, heads, key_dim, value_dim] in fp32."""
    return _rule(inputs, batch.lengths, batch.cu_seqlens, gives_states=True)
