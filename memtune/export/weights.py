"""The values that an export holds: a model's tensors with any adapter merged in, and rounded as in training."""

from collections.abc import Callable
from typing import Any

import torch

from memtune.loading.adapted import AdaptedTensors
from memtune.loading.model import ModelSpec
from memtune.models.kernels.experts import MATRICES, Experts
from memtune.quant.grids import GRIDS, Codes, Grid
from memtune.quant.narrowing import narrowed
from memtune.runtime.tensors import Tensors

Reader = Callable[[str], torch.Tensor]


def _layer(model: ModelSpec, name: str) -> Any:
    """The module of which this is a matrix, if there is one."""
    path, _, attribute = name.rpartition(".")
    return model.decoder.get_submodule(path) if attribute in ("weight", *MATRICES) and name in model.shapes else None


def trained_grid(model: ModelSpec, name: str) -> Grid | None:
    """The grid that training rounded this tensor to."""
    rounding = getattr(_layer(model, name), "rounding", None)
    return GRIDS[rounding.grid] if rounding else None


class MergedTensors:
    """A reader of the model's tensors, in the dtypes of `shapes`."""

    def __init__(self, model: ModelSpec, shapes: Tensors) -> None:
        self.model, self.shapes, self.source = model, shapes, model.tensors()
        self._read_rows = self.source.merged if isinstance(self.source, AdaptedTensors) else self.source.read

    def _is_trained_finer_than_bf16(self, name: str) -> bool:
        """Whether a trained tensor has more precision than bf16. In a whole model's folder, every tensor counts as trained."""
        model = self.model
        if name not in model.shapes or not model.shapes[name].requires_grad:
            return False
        if model.trained:
            return model.shapes[name].dtype == torch.float32
        return bool(model.adapter or (model.base.files and model.base.files.is_finer_than_bf16(name)))

    def _is_transposed(self, name: str) -> bool:
        return isinstance(layer := _layer(self.model, name), Experts) and layer.transposed

    def _codes_in_training(self, name: str, grid: Grid) -> Codes:
        dtype = self.model.decoder.dtype
        if isinstance(self.source, AdaptedTensors):
            return grid.codes_of(self.source.before_rounding(name), dtype)
        weight = self.source.read(name, range(len(self.shapes[name])), dtype)
        return grid.codes_of(weight.mT if self._is_transposed(name) else weight, dtype)

    def codes(self, name: str, grid: Grid) -> Codes:
        """A matrix, or the experts' stack of them, on a grid."""
        if trained_grid(self.model, name) is grid:
            return self._codes_in_training(name, grid)
        return grid.codes_of(self._read(name, torch.float32), self.shapes[name].dtype)

    def _read(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        rows = range(len(self.shapes[name]))
        if grid := trained_grid(self.model, name):
            values = self._codes_in_training(name, grid).values().to(dtype)
            return values.mT if self._is_transposed(name) else values
        if self._is_trained_finer_than_bf16(name):
            return narrowed(self._read_rows(name, rows, torch.float32), dtype, name)
        if self.model.config.quantize_aware and not getattr(_layer(self.model, name), "rank", 0):
            # As training held it, even if the base model's files are finer.
            return self._read_rows(name, rows, self.model.decoder.dtype).to(dtype)
        return self._read_rows(name, rows, dtype)

    def __call__(self, name: str) -> torch.Tensor:
        return self._read(name, self.shapes[name].dtype)
