"""Preparing a model's layers for decoding, for as long as its weights stay as they are."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from memtune.peft.experts import LoraExperts
from memtune.quant.few_rows import FewRows, fast_dtype
from memtune.quant.linear import Linear


def linear_groups(model: nn.Module) -> list[list[Linear]]:
    """The model's linear layers, with those that read the same input together."""
    groups: list[list[Linear]] = [
        module.layers_with_one_input()  # type: ignore[operator]
        for module in model.modules()
        if hasattr(module, "layers_with_one_input")
    ]
    grouped = {layer for group in groups for layer in group}
    return groups + [[layer] for layer in model.modules() if isinstance(layer, Linear) and layer not in grouped]


def copy_bytes(group: list[Linear], dtype: torch.dtype, device: torch.device) -> int:
    """What a CPU's copy of these layers' weights takes."""
    return sum(layer.in_features * layer.out_features for layer in group) * fast_dtype(dtype, device).itemsize


class PreparedLayers:
    """The layers in `model`, ready for a few rows at a time. A CPU copies their weights as far as `room_for_copies` goes."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, device: torch.device, room_for_copies: int) -> None:
        self._prepared: dict[nn.Module, Any] = {}
        for group in linear_groups(model):
            size = copy_bytes(group, dtype, device)
            self._prepared[group[0]] = FewRows(group, dtype, copies=size <= room_for_copies)
            if size <= room_for_copies:
                room_for_copies -= size
        for experts in model.modules():
            if isinstance(experts, LoraExperts):
                self._prepared[experts] = experts.adapters_for_decoding(dtype)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Outside this context the layers run as in training, which suits a prompt's many tokens and is compiled already."""
        for module, prepared in self._prepared.items():
            vars(module)["prepared"] = prepared  # a module's own `setattr` is too slow to call for each token
        try:
            yield
        finally:
            for module in self._prepared:
                del vars(module)["prepared"]

    def close(self) -> None:
        self._prepared.clear()
