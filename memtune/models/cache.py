"""What a model keeps of the tokens so far during generation: attention's keys and values, and a delta net's state.

Each token's keys are in a *slot*, which may be anywhere in the cache. An answer is a list of slots, so it takes memory only
for the tokens that it has, and answers that start alike list the same slots. A state belongs to the answer's *row* in the batch.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from memtune.data.batching.batch import PackedBatch
from memtune.data.batching.prefixes import PrefixTree
from memtune.runtime.device import has_native_bf16, is_present, send
from memtune.runtime.tensors import Tensors

SPARE_SLOT = 0  # pads the lists of slots, and takes the keys of the rows that pad a batch
StateShape = tuple[tuple[int, ...], torch.dtype]


def key_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype of cached keys and values: the model's, or fp32 on a device that only emulates bf16."""
    return torch.float32 if is_present(device) and not has_native_bf16(device) else dtype


class Cache:
    """Layers are numbered in the order in which they run. Each one's tensors are allocated when it first does."""

    def __init__(self, slots: int, rows: int, device: torch.device) -> None:
        self.slots, self.rows, self.device = slots, rows, device
        self._keys: dict[int, list[torch.Tensor]] = {}
        self._states: dict[int, list[torch.Tensor]] = {}

    def store_keys(self, layer: int, slots: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> list[torch.Tensor]:
        """Put `k` and `v`, both [tokens, kv_heads, head_dim], in their slots. Returns all of the layer's keys and values."""
        if layer not in self._keys:
            shape, dtype = (self.slots, *k.shape[1:]), key_dtype(k.dtype, k.device)
            with torch.inference_mode(False):  # a prefill writes to them too
                self._keys[layer] = [torch.empty(shape, dtype=dtype, device=self.device) for _ in (k, v)]
            for tensor in self._keys[layer]:
                tensor[SPARE_SLOT].zero_()  # padding gets no weight, but must not be NaN
        for tensor, part in zip(self._keys[layer], (k, v), strict=True):
            tensor.index_copy_(0, slots, part if part.dtype == tensor.dtype else part.to(tensor.dtype))
        return self._keys[layer]

    def state(self, layer: int, shapes: Sequence[StateShape]) -> list[torch.Tensor]:
        """A tensor for each of `shapes`, with a row for each answer."""
        if layer not in self._states:
            with torch.inference_mode(False):
                self._states[layer] = [
                    torch.zeros(self.rows, *shape, dtype=dtype, device=self.device) for shape, dtype in shapes
                ]
        return self._states[layer]

    def close(self) -> None:
        self._keys.clear()
        self._states.clear()

    def clear_state(self, row: int) -> None:
        for tensor in itertools.chain(*self._states.values()):
            tensor[row].zero_()

    def move_state(self, source: int, target: int) -> None:
        for tensor in itertools.chain(*self._states.values()):
            tensor[target].copy_(tensor[source])


class Piece(NamedTuple):
    """A run of an answer's tokens that are not in the cache yet."""

    tokens: np.ndarray
    slots: np.ndarray  # of the answer's earlier tokens, and then of these
    row: int
    answer_length: int  # with its prompt
    images: Callable[[], Tensors] | None = None  # gives the vision tower's inputs, if these tokens have the images
    position_shift: int = 0  # if they come after the images


class Prefill:
    """The cache during a forward pass that fills it. A piece may follow tokens that an earlier piece of the same pass has."""

    def __init__(self, cache: Cache, pieces: Sequence[Piece], earlier_slots: np.ndarray) -> None:
        def sent(values: object) -> torch.Tensor:
            return send(torch.from_numpy(np.asarray(values, np.int64)), cache.device)

        self.cache, self._layers = cache, itertools.count()
        self._slots = sent(np.concatenate([piece.slots[-len(piece.tokens) :] for piece in pieces]))
        self._earlier_slots, self._rows = sent(earlier_slots), sent([piece.row for piece in pieces])
        lengths = [len(piece.tokens) for piece in pieces]
        self.answer_lengths = sent(np.repeat([piece.answer_length for piece in pieces], lengths))  # for each token

    def add_keys(self, k: torch.Tensor, v: torch.Tensor) -> Sequence[torch.Tensor]:
        """Store the next layer's keys and values. Returns them followed by those of the earlier tokens, as `key_rows` has them."""
        stored = self.cache.store_keys(next(self._layers), self._slots, k, v)
        if not len(self._earlier_slots):
            return k, v
        earlier = [tensor.index_select(0, self._earlier_slots).to(k.dtype) for tensor in stored]
        return [torch.cat(parts) for parts in zip((k, v), earlier, strict=True)]

    def store_state(self, shapes: Sequence[StateShape], *state: torch.Tensor) -> None:
        """Store the next layer's state. Each tensor has a row for each piece."""
        for tensor, part in zip(self.cache.state(next(self._layers), shapes), state, strict=True):
            tensor.index_copy_(0, self._rows, part)


def prefill_batch(cache: Cache, pieces: Sequence[Piece]) -> PackedBatch:
    """The batch, on the cache's device, whose forward pass puts the pieces in the cache. No token's logits are wanted."""
    lengths, key_lengths = tuple(len(piece.tokens) for piece in pieces), tuple(len(piece.slots) for piece in pieces)
    starts = [keys - length for keys, length in zip(key_lengths, lengths, strict=True)]
    ids = torch.from_numpy(np.concatenate([piece.tokens for piece in pieces]))
    positions = torch.from_numpy(
        np.concatenate([np.arange(*bounds) for bounds in zip(starts, key_lengths, strict=True)])
    )
    positions += torch.from_numpy(np.repeat([piece.position_shift for piece in pieces], lengths))
    earlier_slots = np.unique(
        np.concatenate([piece.slots[:start] for piece, start in zip(pieces, starts, strict=True)])
    )
    batch = PackedBatch(ids, positions, lengths, trained_rows=ids[:0], targets=ids[:0])
    if len(earlier_slots):
        own_rows = np.split(np.arange(len(ids)), np.cumsum(lengths)[:-1])
        key_rows = np.concatenate(
            [
                np.append(len(ids) + np.searchsorted(earlier_slots, piece.slots[:start]), own)
                for piece, start, own in zip(pieces, starts, own_rows, strict=True)
            ]
        )
        batch = PrefixTree(
            input_ids=ids,
            positions=positions,
            lengths=lengths,
            trained_rows=ids[:0],
            targets=ids[:0],
            key_lengths=key_lengths,
            cu_key_lengths=torch.tensor([0, *itertools.accumulate(key_lengths)], dtype=torch.int32),
            key_rows=torch.from_numpy(key_rows),
            run_rows=torch.from_numpy(np.flatnonzero(key_rows < len(ids))),
            rows=torch.arange(len(ids)),
        )
    if any(piece.images for piece in pieces):
        batch = batch.with_fields(images=tuple(piece.images() if piece.images else {} for piece in pieces))
    return batch.to(cache.device).with_fields(cache=Prefill(cache, pieces, earlier_slots))


class Decode:
    """The cache during a decoding step, which has the newest token of every answer.

    `table` [answers, width] lists each answer's slots, and `positions` [answers] says which of them is the newest token's.
    """

    def __init__(self, cache: Cache, table: torch.Tensor, positions: torch.Tensor) -> None:
        self.cache, self.table, self.positions = cache, table, positions
        self.answer_lengths = positions + 1
        self._slots, self._layers = table.gather(1, positions[:, None])[:, 0].long(), itertools.count()
        self.attentions: dict[Any, Any] = {}  # what attention works out once for the layers that are alike

    def add_keys(self, k: torch.Tensor, v: torch.Tensor) -> Sequence[torch.Tensor]:
        """Store the next layer's keys and values. Returns those of every slot."""
        return self.cache.store_keys(next(self._layers), self._slots, k, v)

    def state(self, shapes: Sequence[StateShape]) -> list[torch.Tensor]:
        """The next layer's state, for the mixer to change in place."""
        return [tensor[: len(self.table)] for tensor in self.cache.state(next(self._layers), shapes)]
