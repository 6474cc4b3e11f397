"""One piece's optimizer state as plain tensors, whatever library made it, and as plain values for re-slicing."""

from collections.abc import Callable
from typing import Any

import torch

from memtune.config.libraries import import_library
from memtune.optim import eight_bit
from memtune.optim.adamw import BYTE_STATE, FLOAT_STATE
from memtune.optim.rounding import BLOCK

Leaves = dict[str, torch.Tensor]
_BITSANDBYTES_BLOCK = 256


class Husk:
    """What is left of a state when its tensors have been taken out: counters, and how to put the tensors back."""

    def __init__(self) -> None:
        self.kept: dict[str, Any] = {}
        self.builders: dict[str, Callable[[Leaves], torch.Tensor]] = {}

    def strip(self, state: dict[str, Any], every_tensor: bool = False) -> Leaves:
        """Scalars stay behind, and so does paged state, which moves by itself, unless `every_tensor` is set."""
        self.kept, self.builders = {}, {}
        leaves: Leaves = {}
        for name, value in state.items():
            if not isinstance(value, torch.Tensor):
                self.kept[name] = value
            elif hasattr(value, "__tensor_flatten__"):  # torchao's types ignore pinning and `non_blocking`
                inner, context = value.__tensor_flatten__()
                leaves |= {f"{name}.{part}": getattr(value, part) for part in inner}
                self.builders[name] = _builder(name, type(value), inner, context, value.shape, value.stride())
            elif every_tensor or (value.dim() and not getattr(value, "is_paged", False)):
                leaves[name] = value
            else:
                self.kept[name] = value
        return leaves

    def fill(self, leaves: Leaves) -> dict[str, Any]:
        plain = {name: leaf for name, leaf in leaves.items() if name.partition(".")[0] not in self.builders}
        return self.kept | plain | {name: build(leaves) for name, build in self.builders.items()}


def _builder(name: str, kind: Any, inner: list[str], *description: Any) -> Callable[[Leaves], torch.Tensor]:
    return lambda leaves: kind.__tensor_unflatten__({part: leaves[f"{name}.{part}"] for part in inner}, *description)


def cut_apart(leaves: Leaves, count: int, library: str) -> list[Leaves]:
    """The state of a joined piece, as views that are the states of its `count` parts."""
    parts: list[Leaves] = [{} for _ in range(count)]
    for name, leaf in leaves.items():
        if count == 1 or leaf.dim() == 0 or "qmap" in name:  # a counter, or a table of codes, is the same for all
            views = [leaf] * count
        else:
            views = list(leaf.chunk(count, dim=0 if library == "memtune" else -1))
        for part, view in zip(parts, views, strict=True):
            part[name] = view
    return parts


def decode(state: dict[str, Any], size: int, library: str) -> Leaves:
    """The state's moments in fp32, each [..., size]."""
    if library == "memtune":
        codes: Any = tuple(state.get(name) for name in BYTE_STATE)
        moments = eight_bit.decode(codes) if "root" in state else [state[name] for name in FLOAT_STATE]
        return {name: moment.flatten()[:size].float() for name, moment in zip(FLOAT_STATE, moments, strict=True)}
    found = {}
    for name, value in state.items():
        if library == "bitsandbytes" and name.startswith("state") and value.dtype == torch.uint8:
            kernels, table = import_library("bitsandbytes.functional"), state[f"qmap{name[-1]}"]
            rows = zip(value.view(-1, size), state[f"absmax{name[-1]}"].view(value.numel() // size, -1), strict=True)
            parts = [
                kernels.dequantize_blockwise(r, absmax=s, code=table, blocksize=_BITSANDBYTES_BLOCK) for r, s in rows
            ]
            found[name] = torch.stack(parts).view(value.shape)
        elif hasattr(value, "__tensor_flatten__"):
            found[name] = value.dequantize().float()
        elif isinstance(value, torch.Tensor) and value.shape[-1:] == (size,) and not name.startswith("qmap"):
            found[name] = value.float()
    return found


def encode(state: dict[str, Any], moments: Leaves, library: str) -> None:
    """Write moments, as `decode` gives them, into a state's own tensors."""
    if library == "memtune":
        rows = len(next(value for value in state.values() if isinstance(value, torch.Tensor)))
        mean, square = (
            torch.nn.functional.pad(moments[name], (0, rows * BLOCK - len(moments[name]))).view(rows, BLOCK)
            for name in FLOAT_STATE
        )
        names, values = (
            (BYTE_STATE, eight_bit.encode(mean, square.sqrt().sqrt(), 0.5))
            if "root" in state
            else (FLOAT_STATE, (mean, square))
        )
        for name, value in zip(names, values, strict=True):
            state[name].copy_(value)
        return
    for name, moment in moments.items():
        if library == "bitsandbytes" and state[name].dtype == torch.uint8:
            kernels, table = import_library("bitsandbytes.functional"), state[f"qmap{name[-1]}"].cpu()
            parts = [
                kernels.quantize_blockwise(row, code=table, blocksize=_BITSANDBYTES_BLOCK)
                for row in moment.view(-1, moment.shape[-1])
            ]
            scales = state[f"absmax{name[-1]}"]
            state[name].copy_(torch.stack([codes for codes, _ in parts]).view(moment.shape))
            scales.copy_(torch.stack([found.absmax for _, found in parts]).view(scales.shape))
        else:
            state[name].copy_(moment.to(state[name].device))
