"""Reading any rows of a frozen table, without holding it in memory where its files can be mapped."""

import functools
import itertools
from collections.abc import Sequence

import torch

from memtune.loading.model import ModelSpec
from memtune.models.tables import RowReader
from memtune.runtime.tensors import TensorSource

_MOST_RANDOM_ELEMENTS = 1 << 28


def _rows_of(parts: Sequence[torch.Tensor], dtype: torch.dtype, indices: torch.Tensor) -> torch.Tensor:
    """`parts` are the table's rows, each below the one before."""
    if len(parts) == 1:
        return parts[0][indices].to(dtype)
    starts = [0, *itertools.accumulate(map(len, parts))]
    in_order, order = indices.sort()
    by_part = in_order.tensor_split(torch.searchsorted(in_order, torch.tensor(starts[1:-1])))
    rows = torch.cat([part[own - start] for part, own, start in zip(parts, by_part, starts, strict=False)])
    return torch.empty_like(rows).index_copy_(0, order, rows).to(dtype)


def row_reader(model: ModelSpec, source: TensorSource, name: str) -> RowReader:
    like, files = model.shapes[name], model.base.files
    is_as_stored = not (model.adapter and name in model.adapter.frozen_tables(model.decoder))
    if files and is_as_stored and (parts := files.mapped_rows(name, like.shape)):
        return functools.partial(_rows_of, parts, like.dtype)
    count = len(like) if files else min(len(like), _MOST_RANDOM_ELEMENTS // like.shape[1])  # random rows may repeat
    table = source.read(name, range(count), like.dtype).cpu()
    return lambda indices: table[indices % count]
