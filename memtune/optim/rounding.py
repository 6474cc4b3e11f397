"""Stochastic rounding whose noise depends only on the seed, the step, the parameter's name and the element's index.

So neither the order in which parameters are stepped nor a resume changes the weights, and no generator is consumed.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from memtune.runtime.compiler import Compiled
from memtune.runtime.device import send

BLOCK = 256  # kernels see every tensor as rows of this many elements
EAGER_ROWS = 1 << 12  # uncompiled code takes a temporary for each operation, so it gets a little at a time
COMPILED_ROWS = {"cpu": 1 << 12, "other": 1 << 16}
_PERIOD = 1 << 17
NOISE_BYTES = 2 * _PERIOD * 4 * 4
Noise = tuple[torch.Tensor, torch.Tensor]


def rows_for(elements: int) -> int:
    """At least two, since the compiler would build another kernel for one."""
    return max(2, -(-elements // BLOCK))


@functools.cache
def _noise_tables(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Fractions for each row and each column. Down the rows, every multiple of 2**-16 comes up equally often."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.stack([torch.randperm(_PERIOD, generator=generator) % 65536 for _ in range(4)], dim=1)
    columns = torch.randint(65536, (1, 4, BLOCK), generator=generator)
    return send(rows.repeat(2, 1) / 65536, device), send(columns / 65536, device)


def uniform(noise: Noise, stream: int) -> torch.Tensor:
    """[rows, BLOCK] values in [0, 1): a row's fraction plus a column's, for one addition an element.

    Each step starts at another place in the rows' table, so an element's noise is independent from step to step.
    """
    total = noise[0][:, stream, None] + noise[1][:, stream]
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


def _runs(rows: int, most: int) -> Iterator[slice]:
    starts = list(range(0, rows - 1, most))  # a last single row joins the run before it
    return map(slice, starts, [*starts[1:], rows])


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
    dense = target.detach().contiguous()
    flat = dense.view(-1), source.detach().reshape(-1)
    compile = compile and kernel.usable(target.device)
    function: Callable[..., Any] = kernel if compile else kernel.function
    most = COMPILED_ROWS.get(target.device.type, COMPILED_ROWS["other"]) if compile else EAGER_ROWS
    row_noise, column_noise = _noise_tables(target.device)
    for rows in _runs(rows_for(target.numel()), most):
        parts = [tensor[rows.start * BLOCK : rows.stop * BLOCK] for tensor in flat]
        missing = (rows.stop - rows.start) * BLOCK - len(parts[0])
        padded = [F.pad(part, (0, missing)) for part in parts] if missing else parts
        blocks = [tensor.detach() for tensor in (*(p.view(-1, BLOCK) for p in padded), *(s[rows] for s in state))]
        first = (key + rows.start) % _PERIOD
        function(*blocks, (row_noise[first : first + len(blocks[0])].detach(), column_noise), *arguments)
        if missing:
            parts[0].copy_(padded[0][:-missing])
    if not target.is_contiguous():
        target.copy_(dense)


@Compiled
def _round_into(target: torch.Tensor, source: torch.Tensor, noise: Noise) -> None:
    target.copy_(round_to(target.dtype, source, uniform(noise, 0)))


def round_into(target: torch.Tensor, source: torch.Tensor, key: int, compile: bool) -> None:
    """Copy fp32 values into a bf16 tensor without bias."""
    run_blockwise(_round_into, compile, target, source, (), key)
