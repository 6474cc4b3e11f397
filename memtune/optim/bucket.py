"""Stepping one bucket with the real optimizer class.

Weights and state may be in other tensors at every step, having been streamed or gathered. So the bucket lends them to
its optimizer, through the public `param_groups` and `state`, for the length of one `step()`.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from memtune.config.schema import Config
from memtune.optim.kinds import OptimizerKind
from memtune.optim.layout import Piece
from memtune.optim.rounding import BLOCK, round_into
from memtune.optim.state import Husk, Leaves
from memtune.runtime.device import derive_seed, synchronize

# Only an optimizer that needs whole tensors meets this: fp32 copies of an 8B model's head would take 6 GiB.
LARGEST_WIDENED = 1 << 28


def is_widened(piece: Piece, kind: OptimizerKind, config: Config) -> bool:
    """Whether the optimizer gets fp32 copies of a bf16 piece, for memtune to round back."""
    wanted = config.stochastic_rounding or (piece.full_precision and kind.library != "bitsandbytes")
    possible = kind.separable and (piece.size <= LARGEST_WIDENED or piece.full_precision)
    return wanted and possible and piece.shard.dtype == torch.bfloat16 and kind.library != "memtune"


class Bucket:
    def __init__(self, key: str, pieces: Sequence[Piece], kind: OptimizerKind, config: Config) -> None:
        self.key, self.pieces, self.kind, self.config = key, pieces, kind, config
        self.husks = [Husk() for _ in pieces]
        self.optimizer: torch.optim.Optimizer | None = None
        self.rates: list[float | None] = []
        self.members: dict[Any, list[int]] = {}  # for each parameter group, its pieces
        for index, piece in enumerate(pieces):
            self.members.setdefault(piece.options, []).append(index)

    def states(self, leaves: Leaves) -> list[dict[str, Any]]:
        """Each piece's state, as its optimizer knows it."""
        own: list[Leaves] = [{} for _ in self.pieces]
        for key, leaf in leaves.items():
            index, _, name = key.partition("/")
            own[int(index)][name] = leaf
        return [husk.fill(some) for husk, some in zip(self.husks, own, strict=True)]

    def leaves(self, states: Sequence[dict[str, Any]]) -> Leaves:
        return {
            f"{index}/{name}": leaf
            for index, (husk, state) in enumerate(zip(self.husks, states, strict=True))
            for name, leaf in husk.strip(state).items()
        }

    def group_of(self, piece: Piece) -> dict[str, Any]:
        assert self.optimizer is not None, "the bucket has not been stepped"
        return self.optimizer.param_groups[list(self.members).index(piece.options)]

    def _lend(self, tensors: list[torch.Tensor], states: list[dict[str, Any]]) -> torch.optim.Optimizer:
        if self.optimizer is None:
            groups = [{"params": [tensors[i] for i in own], **dict(options)} for options, own in self.members.items()]
            for group, own in zip(groups, self.members.values(), strict=True) if self.kind.library == "memtune" else ():
                group["param_names"] = [self.pieces[i].shard.name for i in own]
                group["param_offsets"] = [self.pieces[i].start for i in own]
            self.optimizer = self.kind.create(groups, self.pieces[0].full_precision)
            self.rates = [None if g.get("lr") is None else float(g["lr"]) for g in self.optimizer.param_groups]
        for group, own in zip(self.optimizer.param_groups, self.members.values(), strict=True):
            group["params"] = [tensors[index] for index in own]
        self.optimizer.state.update({tensor: state for tensor, state in zip(tensors, states, strict=True) if state})
        return self.optimizer

    @torch.no_grad()
    def step(
        self,
        weights: Sequence[torch.Tensor],
        gradients: Sequence[torch.Tensor],
        leaves: Leaves,
        rate: float,
        step: int,
        unused: Collection[str] = (),
    ) -> Leaves:
        """Update flat `weights` in place, at `rate` times each group's own. Takes the state and returns the new one."""
        states, tensors = self.states(leaves), []
        for piece, weight, gradient, state in zip(self.pieces, weights, gradients, states, strict=True):
            dtype = torch.float32 if is_widened(piece, self.kind, self.config) else weight.dtype
            shape = (-1,) if self.kind.elementwise else piece.shard.shape
            tensors.append(weight.to(dtype).view(shape).detach())
            tensors[-1].grad = None if piece.shard.name in unused else gradient.to(dtype).view(shape).detach()
            state.update({name: state[name].float() for name in self._narrow_state(piece, state)})
        optimizer = self._lend(tensors, states)
        for group, base in zip(optimizer.param_groups, self.rates, strict=True):
            if isinstance(group.get("lr"), torch.Tensor):
                group["lr"].fill_(base * rate)  # type: ignore[operator]
            elif base is not None:
                group["lr"] = base * rate
        self.kind.step(optimizer)
        states = [optimizer.state.pop(tensor, {}) for tensor in tensors]
        for group in optimizer.param_groups:
            group["params"] = []
        for piece, weight, tensor, state in zip(self.pieces, weights, tensors, states, strict=True):
            if tensor.dtype != weight.dtype:
                self._round(weight, tensor, piece, step, "")
            for name in self._narrow_state(piece, state):
                wide, state[name] = state[name], torch.empty_like(state[name], dtype=weight.dtype)
                self._round(state[name], wide, piece, step, name)
        return self.leaves(states)

    def _narrow_state(self, piece: Piece, state: dict[str, Any]) -> list[str]:
        """Moments that the optimizer would have kept in bf16 by itself. They rest so, and are widened for a step."""
        if self.kind.bits or piece.full_precision or not is_widened(piece, self.kind, self.config):
            return []
        return [
            name
            for name, value in state.items()
            if isinstance(value, torch.Tensor)
            and value.dim()
            and value.is_floating_point()
            and value.numel() == piece.size
        ]

    def _round(self, target: torch.Tensor, wide: torch.Tensor, piece: Piece, step: int, part: str) -> None:
        if self.config.stochastic_rounding:
            key = derive_seed(self.config.seed, step, piece.shard.name + part) + piece.start // BLOCK
            round_into(target, wide, key, self.config.compile)
        else:
            target.copy_(wide.view(target.shape))

    def blank_states(self, device: torch.device) -> list[dict[str, Any]]:
        """States of the right form for a resume to fill: those that a step on scratch tensors leaves."""
        weights = [torch.ones(piece.size, dtype=piece.shard.dtype, device=device) for piece in self.pieces]
        leaves = self.step(weights, [torch.ones_like(weight) for weight in weights], {}, 1.0, 1)
        synchronize(device)  # the host writes to paged state directly
        return self.states(leaves)
