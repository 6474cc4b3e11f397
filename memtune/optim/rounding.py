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


def rows_for(elements: int) -> int:
    """At least two, since the compiler would build another kernel for one."""
    return max(2, -(-elements // BLOCK))


@functools.cache
def _column_noise(device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return send(torch.randint(1 << 16, (1, 3, BLOCK), generator=generator, dtype=torch.int32), device)


def draw_noise(rows: int, columns: torch.Tensor, key: torch.Tensor) -> list[torch.Tensor]:
    """Three [rows, BLOCK] tensors of integers uniform below 2**16: a hash of each row, plus a constant per column.

    Each element's noise is independent between steps and rows, for one addition an element.
    """
    mixed = torch.arange(rows, device=columns.device)[:, None] + key
    for _ in range(2):
        mixed = ((mixed ^ (mixed >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    mixed = mixed ^ (mixed >> 16)
    return [(columns[:, i] + ((mixed >> (8 * i)) & 0xFFFF).int()) & 0xFFFF for i in range(3)]


def round_to(dtype: torch.dtype, value: torch.Tensor, noise: torch.Tensor | None) -> torch.Tensor:
    """Round an fp32 tensor: into bf16 without bias when there is noise, else to nearest."""
    if dtype == torch.bfloat16 and noise is not None:
        value = ((value.view(torch.int32) + noise) & -65536).view(torch.float32)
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
    """Call `kernel(target, source, *state, columns, key, *arguments)` on runs of rows. It changes target and state.

    `target` and `source` have any one shape and any strides. The state is already in `rows_for(numel)` rows.
    """
    dense = target.detach().contiguous()
    flat = dense.view(-1), source.detach().reshape(-1)
    compile = compile and kernel.usable(target.device)
    function: Callable[..., Any] = kernel if compile else kernel.function
    most = COMPILED_ROWS.get(target.device.type, COMPILED_ROWS["other"]) if compile else EAGER_ROWS
    for rows in _runs(rows_for(target.numel()), most):
        parts = [tensor[rows.start * BLOCK : rows.stop * BLOCK] for tensor in flat]
        missing = (rows.stop - rows.start) * BLOCK - len(parts[0])
        padded = [F.pad(part, (0, missing)) for part in parts] if missing else parts
        blocks = [tensor.detach() for tensor in (*(p.view(-1, BLOCK) for p in padded), *(s[rows] for s in state))]
        function(*blocks, _column_noise(target.device), torch.tensor(key + rows.start), *arguments)
        if missing:
            parts[0].copy_(padded[0][:-missing])
    if not target.is_contiguous():
        target.copy_(dense)


@Compiled
def _round_into(target: torch.Tensor, source: torch.Tensor, columns: torch.Tensor, key: torch.Tensor) -> None:
    target.copy_(round_to(target.dtype, source, draw_noise(len(source), columns, key)[0]))


def round_into(target: torch.Tensor, source: torch.Tensor, key: int, compile: bool) -> None:
    """Copy fp32 values into a bf16 tensor without bias."""
    run_blockwise(_round_into, compile, target, source, (), key)
