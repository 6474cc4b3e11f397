"""Stochastic rounding whose noise depends only on the seed, the step, the parameter's name and the element's index.

So neither the order in which parameters are stepped nor a resume changes the weights, and no generator is consumed.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from memtune.runtime.compiler import Compiled
from memtune.runtime.device import send

BLOCK = 256  # kernels see every tensor as rows of this many elements
TUNING_ROWS = 1 << 14  # enough to fill any GPU
_PERIOD = 1 << 17
_REPEATS = 3  # of the period in the noise table, so that the longest run can start anywhere in the first
_STREAMS = 3  # of independent noise: for the weights and for two moments
NOISE_BYTES = _STREAMS * _REPEATS * _PERIOD * 4
Noise = tuple[Sequence[torch.Tensor], torch.Tensor]  # each stream's fractions for the rows, and those for the columns
_tuned: set[Hashable] = set()


def rows_at_once(device: torch.device, compiled: bool) -> int:
    """A CPU wants a run that stays in its cache. On a GPU a compiled kernel has no temporaries, so it takes a whole
    matrix. Uncompiled code has one for each operation, and gets just enough to hide the cost of launching them."""
    if device.type == "cpu":
        return 1 << 12
    return 2 * _PERIOD if compiled else 1 << 15


def rows_for(elements: int) -> int:
    """At least two, since the compiler would build another kernel for one."""
    return max(2, -(-elements // BLOCK))


@functools.cache
def _noise_tables(device: torch.device) -> Noise:
    """Down the rows, every multiple of 2**-16 comes up equally often.

    Each stream has a table of its own. Before torch 2.14, one strided read is enough to make Inductor build a kernel
    that passes its intermediate values through the GPU's memory.
    """
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randperm(_PERIOD, generator=generator) % 65536 for _ in range(4)]  # released runs drew four
    columns = torch.randint(65536, (1, 4, BLOCK), generator=generator)
    return [send(table.repeat(_REPEATS) / 65536, device) for table in rows[:_STREAMS]], send(columns / 65536, device)


def _noise(device: torch.device, first: int, count: int) -> Noise:
    row_tables, columns = _noise_tables(device)
    return [table[first : first + count].detach() for table in row_tables], columns


def uniform(noise: Noise, stream: int) -> torch.Tensor:
    """[rows, BLOCK] values in [0, 1): a row's fraction plus a column's, for one addition an element.

    Each step starts at another place in the rows' table, so an element's noise is independent from step to step.
    """
    rows, columns = noise
    total = rows[stream][:, None] + columns[:, stream]
    return total - total.floor()


def round_to(dtype: torch.dtype, value: torch.Tensor, noise: torch.Tensor | None) -> torch.Tensor:
    """Round an fp32 tensor: into bf16 without bias when there is noise, else to nearest."""
    if dtype == torch.bfloat16 and noise is not None:
        # The power of two below each value, by Rump's method, since compiled CPU code is slow at reinterpreting bits.
        # Both products are exact, so fusing them with the additions changes nothing.
        large = value * 2.0**23 + value
        spacing = ((large - (large - large * 2.0**-24)).abs() * 2.0**-7).clamp(min=2.0**-126)
        value = (value / spacing + noise).floor() * spacing
    return value.to(dtype)


def _runs(rows: int, max_rows: int) -> Iterator[slice]:
    starts = list(range(0, rows - 1, max_rows))  # a last single row joins the run before it
    return map(slice, starts, [*starts[1:], rows])


def _tune(
    kernel: Compiled, target: torch.Tensor, source: torch.Tensor, state: Sequence[torch.Tensor], arguments: Any
) -> None:
    """Make a kernel's first call on large scratch tensors.

    Inductor picks a kernel's launch settings at its first call, and keeps them for every size. The first real tensor
    is often a norm's 16 rows, and settings that suit those are slow for the matrices.
    """
    forms = ((BLOCK, target.dtype), (BLOCK, source.dtype), *((tensor.shape[1], tensor.dtype) for tensor in state))
    variant = (kernel, target.device, forms, *(flag for flag in arguments if isinstance(flag, bool)))
    if variant not in _tuned:
        scratch = [torch.zeros(TUNING_ROWS, width, dtype=dtype, device=target.device) for width, dtype in forms]
        # From an odd place in the tables, so that the kernel does not count on their alignment.
        kernel(*scratch, _noise(target.device, 1, TUNING_ROWS), *arguments)
        _tuned.add(variant)


def run_blockwise(
    kernel: Compiled,
    compile: bool,
    target: torch.Tensor,
    source: torch.Tensor,
    state: Sequence[torch.Tensor],
    key: int,
    *arguments: Any,
) -> None:
    """Call `kernel(target, source, *state, noise, *arguments)` on runs of rows. It changes target and state.

    `target` and `source` have any one shape and any strides. The state is already in `rows_for(numel)` rows.
    """
    dense, source = target.contiguous(), source.contiguous()
    compile = compile and kernel.usable(target.device)
    function: Callable[..., Any] = kernel if compile else kernel.function
    if compile and target.is_cuda:
        _tune(kernel, target, source, state, arguments)
    runs = list(_runs(rows_for(target.numel()), rows_at_once(target.device, compile)))
    for rows in runs:
        parts, moments, count = [dense, source], state, rows.stop - rows.start
        if len(runs) > 1:
            parts = [tensor.reshape(-1)[rows.start * BLOCK : rows.stop * BLOCK] for tensor in parts]
            moments = [tensor[rows].detach() for tensor in state]
        missing = count * BLOCK - parts[0].numel()
        padded = [F.pad(part.reshape(-1), (0, missing)) for part in parts] if missing else parts
        # Detached, since the compiler would also build its kernel around the tensor that a view is of.
        blocks = [tensor.reshape(-1, BLOCK).detach() for tensor in padded]
        function(*blocks, *moments, _noise(target.device, (key + rows.start) % _PERIOD, count), *arguments)
        if missing:
            parts[0].view(-1).copy_(padded[0][:-missing])
    if not target.is_contiguous():
        target.copy_(dense)


@Compiled
def _round_into(target: torch.Tensor, source: torch.Tensor, noise: Noise) -> None:
    target.copy_(round_to(target.dtype, source, uniform(noise, 0)))


def round_into(target: torch.Tensor, source: torch.Tensor, key: int, compile: bool) -> None:
    """Copy fp32 values into a bf16 tensor without bias."""
    run_blockwise(_round_into, compile, target, source, (), key)
