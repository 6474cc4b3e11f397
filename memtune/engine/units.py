"""Units: the groups of parameters that are fetched, sharded, stepped and saved together."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from memtune.models.decoder import Decoder
from memtune.optim.layout import Shard
from memtune.runtime.ranks import shard_rows


class Unit(nn.Module):
    """Calling a unit runs a function that uses its modules, so that hooks on the unit (FSDP2's) surround that use."""

    def __init__(self, name: str, modules: dict[str, nn.Module]) -> None:
        super().__init__()
        self.name = name
        self.members = nn.ModuleList(modules.values())
        self.slots: dict[str, list[tuple[nn.Module, str]]] = {}  # a tied parameter has two
        self.shapes: dict[str, torch.Tensor] = {}  # each parameter as it is on the meta device
        self.aliases: dict[str, str] = {}
        first_names: dict[int, str] = {}
        for prefix, member in modules.items():
            for path, module in member.named_modules(prefix=prefix):
                for attribute, parameter in module.named_parameters(recurse=False):
                    first = first_names.setdefault(id(parameter), f"{path}.{attribute}")
                    self.slots.setdefault(first, []).append((module, attribute))
                    self.shapes[first] = parameter
                    if len(self.slots[first]) > 1:
                        self.aliases[first] = f"{path}.{attribute}"
        self.trained = [name for name, shape in self.shapes.items() if shape.requires_grad]

    def forward(self, function: Callable[..., torch.Tensor], *arguments: Any) -> torch.Tensor:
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

    def __init__(self, decoder: Decoder) -> None:
        start: dict[str, nn.Module] = {"model.embed_tokens": decoder.model.embed_tokens}
        end: dict[str, nn.Module] = {"model.norm": decoder.model.norm, "lm_head": decoder.lm_head}
        self.embedding = Unit("embedding", start | end if decoder.shape.tied else start)
        self.head = self.embedding if decoder.shape.tied else Unit("head", end)
        self.blocks = [Unit(f"block-{i}", {f"model.layers.{i}": block}) for i, block in enumerate(decoder.blocks)]
        self.embedding_trains = decoder.model.embed_tokens.weight.requires_grad
        self.all = list(dict.fromkeys([self.embedding, *self.blocks, self.head]))
