"""Frozen embedding tables that stay off the device. Their rows are looked up on the host, and sent."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from memtune.runtime.device import send
from memtune.runtime.tensors import has_host_copy, host_copy

RowReader = Callable[[torch.Tensor], torch.Tensor]  # from indices on the host, [count], to those rows


def _with_parameters(module: nn.Module, tensors: dict[str, torch.Tensor], *arguments: Any, **options: Any) -> Any:
    """The module's own `forward`, with other tensors in the place of some of its parameters."""
    before = dict(module._parameters)
    module._parameters.update(tensors)  # type: ignore[arg-type]
    try:
        return type(module).forward(module, *arguments, **options)
    finally:
        module._parameters.update(before)


def _look_up(table: nn.Embedding, read_rows: RowReader, ids: torch.Tensor) -> torch.Tensor:
    """The table's class may scale what it finds, so it still runs, on a table of just the rows that are needed."""
    distinct, places = host_copy(ids).unique(return_inverse=True)
    return _with_parameters(table, {"weight": send(read_rows(distinct), ids.device)}, send(places, ids.device))


def _ahead_of_the_device(
    owner: nn.Module, constants: dict[str, torch.Tensor], ids: torch.Tensor, *others: Any, **options: Any
) -> Any:
    """Work out the indices on the host too, so that it need not wait for the device to give them."""
    is_plain = all(value is None or isinstance(value, int | str) for value in (*others, *options.values()))
    if not (is_plain and has_host_copy(ids)):
        return type(owner).forward(owner, ids, *others, **options)
    return send(_with_parameters(owner, constants, host_copy(ids), *others, **options), ids.device)


def look_up_on_host(
    model: nn.Module, name: str, read_rows: RowReader, read_whole: Callable[[str], torch.Tensor]
) -> None:
    """Have the module whose weight is `name` do without it. `read_whole` gives any other of the model's tensors."""
    path = name.removesuffix(".weight")
    table: Any = model.get_submodule(path)
    if not isinstance(table, nn.Embedding):
        table.read_rows = read_rows
        return
    table.padding_idx = None  # it only concerns the gradient
    table.forward = torch.compiler.disable(functools.partial(_look_up, table, read_rows))  # type: ignore[method-assign]
    owner_path = path.rpartition(".")[0]
    owner = model.get_submodule(owner_path)
    constants = dict(owner.named_parameters(recurse=False))
    # A module that has only this table and some integers works out indices from the tokens, as a table of n-grams does.
    if list(owner.children()) == [table] and not any(tensor.is_floating_point() for tensor in constants.values()):
        on_host = {key: read_whole(f"{owner_path}.{key}") for key in constants}
        owner.forward = torch.compiler.disable(functools.partial(_ahead_of_the_device, owner, on_host))  # type: ignore[method-assign]
