"""Recurrent and convolutional mixers in a packed block. Each is given the examples apart, and the rest of the block stays packed.

`transformers` can mark the examples' boundaries for some of them, but only optional kernels heed the marks.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

_NAMES = ("Mixer", "DeltaNet", "ShortConv", "MambaLayer")


class Groups(NamedTuple):
    """Packed examples, arranged in groups of like length."""

    rows: Sequence[torch.Tensor]  # for each group, [examples, tokens]: packed rows. Padding is the batch's first.
    places: torch.Tensor  # of each packed row, among those of all the groups


def recurrent_mixers(model: nn.Module) -> list[nn.Module]:
    """The outermost modules that are named as such mixers are."""
    if type(model).__name__.endswith(_NAMES):
        return [model]
    return [mixer for child in model.children() for mixer in recurrent_mixers(child)]


class MixersApart:
    """Stands before the `forward` of each of a model's mixers. Outside `arranged`, they run as they are."""

    def __init__(self, model: nn.Module) -> None:
        self.mixers = recurrent_mixers(model)
        self._groups: Groups | None = None
        for mixer in self.mixers:
            mixer.forward = torch.compiler.disable(functools.partial(self._run, mixer.forward))  # type: ignore[method-assign]

    @contextlib.contextmanager
    def arranged(self, groups: Groups | None) -> Iterator[None]:
        self._groups = groups
        try:
            yield
        finally:
            self._groups = None

    def _run(self, forward: Any, *arguments: Any, **options: Any) -> Any:
        if not (groups := self._groups):
            return forward(*arguments, **options)
        x = arguments[0] if arguments else options.pop("hidden_states")
        outputs = [forward(x[0, rows], *arguments[1:], **options).flatten(0, 1) for rows in groups.rows]
        return torch.cat(outputs).index_select(0, groups.places)[None]
