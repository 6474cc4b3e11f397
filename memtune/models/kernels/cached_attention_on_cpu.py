"""Attention to the cache on a CPU, where the host sees the answers' lengths and slots at no cost, and can fit its work to them.

Keys that all the answers share are read once for all the queries. Answers of like length go together for the rest, so that
little padding is read. Values are summed where they lie, as a bag of embeddings.
"""

from typing import NamedTuple

import torch

from memtune.models.cache import SPARE_SLOT, Decode

_KEYS_FOR_A_CALL = (
    1024  # reading this many takes as long as the operators of one more group, and half as long as for shared keys
)
_WIDTH_STEP = 16  # a CPU builds a kernel for each shape of matmul


class _Group(NamedTuple):
    """Indices are of vectors, in a layer's keys or values as [slots x kv_heads, head_dim]."""

    rows: slice  # of the sorted queries, as [answers x kv_heads, heads in a group, head_dim]
    key_indices: torch.Tensor  # [answers x kv_heads x columns]
    value_indices: torch.Tensor  # [answers x heads x columns]
    offsets: torch.Tensor  # [answers x heads]: where each head's values start among those
    bias: torch.Tensor  # [answers x kv_heads, 1, columns], to add to the scores


def _like_lengths(lengths: list[int]) -> list[slice]:
    """Divide lengths that are in falling order."""
    starts = [0]
    for row, length in enumerate(lengths):
        if (lengths[starts[-1]] - length) * (len(lengths) - row) > _KEYS_FOR_A_CALL:
            starts.append(row)
    return [slice(*bounds) for bounds in zip(starts, [*starts[1:], len(lengths)], strict=True)]


def _shared_length(step: Decode) -> int:
    table = step.table[step.table[:, 0] != SPARE_SLOT]  # without the rows that pad the batch
    length = int((table == table[0]).all(0).int().argmin())
    return length if length * (len(table) - 1) >= 2 * _KEYS_FOR_A_CALL else 0


def _by_head(tensor: torch.Tensor) -> torch.Tensor:
    """Reshape [answers, kv_heads, heads in a group, ...] to [kv_heads, answers x heads in a group, ...], for the shared keys."""
    return tensor.transpose(0, 1).flatten(1, 2)


def _by_answer(tensor: torch.Tensor, answers: int) -> torch.Tensor:
    return tensor.unflatten(1, (answers, -1)).transpose(0, 1)


class CpuAttention:
    """One step's attention, for all the layers that have this window and queries like `q`."""

    def __init__(self, step: Decode, window: int | None, q: torch.Tensor) -> None:
        lengths, (_, kv_heads, in_group, _) = step.answer_lengths, q.shape
        oldest = (lengths - window).clamp(min=0) if window else torch.zeros_like(lengths)
        shared = 0 if oldest.any() else _shared_length(step)
        self.shared_slots, oldest = step.table[0, :shared], oldest.clamp(min=shared).minimum(lengths - 1)
        counts, order = (lengths - oldest).sort(descending=True)
        self.groups, in_order = [], []
        for rows in _like_lengths(counts.tolist()):
            answers, width = order[rows].sort().values, -(-int(counts[rows.start]) // _WIDTH_STEP) * _WIDTH_STEP
            columns, newest = oldest[answers, None] + torch.arange(width), lengths[answers, None] - 1
            slots = step.table[answers].gather(1, columns.minimum(newest)).long()
            indices = (slots[:, None] * kv_heads + torch.arange(kv_heads)[:, None]).flatten(0, 1)
            bias = torch.where(columns > newest, -torch.inf, 0).to(q.dtype).repeat_interleave(kv_heads, 0)[:, None]
            value_indices = indices.repeat_interleave(in_group, 0).flatten()
            offsets = torch.arange(0, len(value_indices), width)
            query_rows = slice(rows.start * kv_heads, rows.stop * kv_heads)
            self.groups.append(_Group(query_rows, indices.flatten(), value_indices, offsets, bias))
            in_order.append(answers)
        self.order = torch.cat(in_order)
        self.inverse = self.order.argsort()

    def _in_order(self, q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float) -> torch.Tensor:
        (answers, kv_heads, _, size), shared = q.shape, len(self.shared_slots)
        if shared:
            shared_keys = keys.index_select(0, self.shared_slots).permute(1, 2, 0)
            shared_scores = _by_answer(torch.baddbmm(q.new_zeros(()), _by_head(q), shared_keys, alpha=scale), answers)
            shared_scores = shared_scores.flatten(0, 1)
        queries, own_keys, own_values = q.flatten(0, 1), keys.view(-1, size), values.view(-1, size)
        outputs, shared_weights = [], []
        for rows, key_indices, value_indices, offsets, bias in self.groups:
            gathered = own_keys.index_select(0, key_indices).view(len(bias), -1, size)
            scores = torch.baddbmm(bias, queries[rows], gathered.mT, alpha=scale)
            if shared:
                weights = torch.cat([shared_scores[rows], scores], -1).softmax(-1)
                shared_weights.append(weights[..., :shared])
                weights = weights[..., shared:]
            else:
                weights = scores.softmax(-1)
            out, *_ = torch.embedding_bag(own_values, value_indices, offsets, per_sample_weights=weights.flatten())
            outputs.append(out)
        out = (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).view(q.shape)
        if shared:
            weights = _by_head(torch.cat(shared_weights).unflatten(0, (answers, kv_heads)))
            out += _by_answer(weights @ values.index_select(0, self.shared_slots).transpose(0, 1), answers)
        return out

    def __call__(
        self, q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float, _: None
    ) -> torch.Tensor:
        if len(self.groups) == 1:
            return self._in_order(q, keys, values, scale)
        return self._in_order(q.index_select(0, self.order), keys, values, scale).index_select(0, self.inverse)
