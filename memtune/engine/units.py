"""Units: the groups of parameters that are fetched, sharded, stepped and saved together."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from memtune.models.stages import StagedModel
from memtune.optim.pieces import Shard
from memtune.runtime.ranks import shard_rows


class Unit(nn.Module):
    """Calling a unit runs a function that uses its modules, so that hooks on the unit (FSDP2's) surround that use."""

    def __init__(self, label: str, modules: dict[str, nn.Module], left_out: Collection[str] = ()) -> None:
        super().__init__()
        self.name = label
        self.members = nn.ModuleList(modules.values())
        self.slots: dict[str, list[tuple[nn.Module, str]]] = {}  # (module, attribute); a tied parameter has two
        self.shapes: dict[str, torch.Tensor] = {}  # each parameter as it is on the meta device
        self.aliases: dict[str, str] = {}
        self.left_out: set[nn.Parameter] = set()  # tables that stay on the host
        first_names: dict[int, str] = {}
        for prefix, top_module in modules.items():
            for path, module in top_module.named_modules(prefix=prefix):
                for attribute, parameter in module.named_parameters(recurse=False):
                    name = f"{path}.{attribute}".lstrip(".")
                    if name in left_out:
                        self.left_out.add(parameter)
                        continue
                    first_name = first_names.setdefault(id(parameter), name)
                    self.slots.setdefault(first_name, []).append((module, attribute))
                    self.shapes[first_name] = parameter
                    if len(self.slots[first_name]) > 1:
                        self.aliases[first_name] = name
        self.trained = [name for name, shape in self.shapes.items() if shape.requires_grad]
        self.nbytes = sum(shape.nbytes for shape in self.shapes.values())

    def forward(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)

    def parameter(self, name: str) -> torch.Tensor:
        return getattr(*self.slots[name][0])

    def bind(self, tensors: dict[str, torch.Tensor]) -> None:
        """Make these tensors the modules' parameters."""
        for name, tensor in tensors.items():
            parameter = nn.Parameter(tensor, self.shapes[name].requires_grad)
            for module, attribute in self.slots[name]:
                setattr(module, attribute, parameter)

    def shards(self, rank: int, ranks: int) -> list[Shard]:
        shapes = {name: self.shapes[name] for name in self.trained}
        return [
            Shard(name, tuple(t.shape), t.dtype, shard_rows(len(t), rank, ranks), self.aliases.get(name, ""))
            for name, t in shapes.items()
        ]


class Units:
    """A decoder's units. With tied weights, `embedding` and `head` are the same one."""

    def __init__(self, decoder: StagedModel, offload_tables: bool | None = None) -> None:
        self.host_tables = decoder.frozen_tables() if offload_tables else []
        start, end = (
            {path: decoder.get_submodule(path) for path in paths} for paths in (decoder.start_paths, decoder.end_paths)
        )
        at_start, at_end = (
            {id(p): p for module in stage.values() for p in module.parameters()} for stage in (start, end)
        )
        tied = bool(at_start.keys() & at_end.keys())
        self.embedding = Unit("embedding", start | end if tied else start, self.host_tables)
        self.head = self.embedding if tied else Unit("head", end)
        self.blocks = [
            Unit(f"block-{i}", {path: decoder.get_submodule(path)}, self.host_tables)
            for i, path in enumerate(decoder.block_paths)
        ]
        self.embedding_trains = bool(self.blocks) and any(parameter.requires_grad for parameter in at_start.values())
        self.all = list(dict.fromkeys([self.embedding, *self.blocks, self.head]))
        self.backward_order = self.all[::-1]  # the order in which gradients complete: a tied head's comes last
        self.at_head = [self.head]  # the units that the head stage uses

    def run_as_one_stage(self) -> None:
        """For a model that failed verification after loading: its units stay, and the head stage uses them all."""
        self.blocks, self.embedding_trains, self.at_head = [], False, self.backward_order
