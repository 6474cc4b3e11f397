"""Sources of tensors that are not files: random weights, and other sources with some tensors replaced or grown."""

import math
from collections.abc import Collection, Mapping, Sequence

import torch

from memtune.models.stages import StagedModel
from memtune.runtime.seeds import derive_seed
from memtune.runtime.tensors import TensorSource


class Overlay:
    """Some tensors from one source, and the rest from another."""

    def __init__(self, top: TensorSource, names: Collection[str], below: TensorSource) -> None:
        self.top, self.names, self.below = top, names, below

    def read(self, name: str, rows: range, dtype: torch.dtype) -> torch.Tensor:
        return (self.top if name in self.names else self.below).read(name, rows, dtype)


class GrownVocabulary:
    """A source with rows added to its embedding and head. A new row starts as the mean of the old ones."""

    def __init__(self, source: TensorSource, stored: StagedModel) -> None:
        self.source, self.stored_rows = source, stored.vocab_size
        self.names = (stored.embedding_weight, stored.head_weight, f"{stored.head_path}.bias")

    def read(self, name: str, rows: range, dtype: torch.dtype) -> torch.Tensor:
        if name not in self.names or rows.stop <= self.stored_rows:
            return self.source.read(name, rows, dtype)
        stored = range(self.stored_rows)
        sums = [self.source.read(name, stored[at : at + 4096], torch.float32).sum(0) for at in stored[::4096]]
        old, mean = self.source.read(name, stored[rows.start :], dtype), torch.stack(sums).sum(0) / len(stored)
        return torch.cat([old, mean.to(dtype).expand(len(rows) - len(old), *mean.shape)])


class RandomTensors:
    """Weights for a model that is only a shape. A row's values depend on the seed and the name, not on the reader."""

    def __init__(self, shapes: Mapping[str, Sequence[int]], seed: int) -> None:
        self.shapes, self.seed = shapes, seed

    def read(self, name: str, rows: range, dtype: torch.dtype) -> torch.Tensor:
        if len(self.shapes[name]) == 1:
            return torch.full((len(rows),), 0.0 if name.endswith("bias") else 1.0, dtype=dtype)
        out = torch.empty(len(rows), *self.shapes[name][1:], dtype=dtype)
        step = 64 if math.prod(out.shape[1:]) <= 1 << 16 else 1
        for start in range(rows.start - rows.start % step, rows.stop, step):
            generator = torch.Generator().manual_seed(derive_seed(self.seed, name, start))
            # Uniform values with the usual deviation of 0.02: they are drawn several times faster than normal ones.
            values = torch.empty(step, *out.shape[1:]).uniform_(-0.0346, 0.0346, generator=generator)
            first, last = max(start, rows.start), min(start + step, rows.stop)
            out[first - rows.start : last - rows.start] = values[first - start : last - start]
        return out
