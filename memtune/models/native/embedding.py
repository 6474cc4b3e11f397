"""The token embedding."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from memtune.data.batching.batch import PackedBatch
from memtune.models.tables import RowReader
from memtune.runtime.device import send
from memtune.runtime.tensors import host_copy


class _Lookup(torch.autograd.Function):
    """An embedding lookup whose gradient is added to the table's own, in the rows that were used.

    Autograd would build a second table-sized gradient for each micro-batch: 1 GiB for Llama 3 8B.
    """

    @staticmethod
    def forward(ctx: Any, table: torch.Tensor, batch: PackedBatch, padding_id: int | None) -> torch.Tensor:
        ctx.table, ctx.batch, ctx.padding_id = table, batch, padding_id
        return F.embedding(batch.input_ids, table)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, ...]:  # type: ignore[override]
        table, batch = ctx.table, ctx.batch
        # Repeats of a token are summed in fp32 first, so each row is rounded once.
        sums = torch.ops.aten.embedding_dense_backward(
            gradient.float(), batch.distinct_index, len(batch.distinct_ids), -1, False
        )
        if ctx.padding_id is not None:
            sums *= (batch.distinct_ids != ctx.padding_id)[:, None]
        if table.grad is None:
            table.grad = torch.zeros_like(table)
        table.grad.index_add_(0, batch.distinct_ids, sums.to(table.dtype))
        return None, None, None


class Embedding(nn.Module):
    read_rows: RowReader | None = None  # if the table stays on the host

    def __init__(self, vocab_size: int, size: int, padding_id: int | None, scale: float | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(vocab_size, size))
        self.padding_id, self.scale = padding_id, scale

    def forward(self, batch: PackedBatch) -> torch.Tensor:
        if self.read_rows:
            x = send(self.read_rows(host_copy(batch.input_ids)), batch.input_ids.device)
        else:
            x = _Lookup.apply(self.weight, batch, self.padding_id)
        if self.scale:  # the factor is rounded to the weights' type, as it was in pre-training
            return x * torch.tensor(self.scale, dtype=x.dtype).item()
        return x
