"""Warning when rounding to nearest throws most of a step away."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from memtune.config.schema import Config
from memtune.errors import listing, notice
from memtune.optim.bucket import LARGEST_WIDENED
from memtune.optim.kinds import OptimizerKind
from memtune.optim.layout import Piece

_SAMPLE = 1 << 14


class LostUpdates:
    """Looks at one step, the first at nearly the full rate: at the start of each bf16 matrix that has a gradient."""

    def __init__(self, config: Config, kind: OptimizerKind, pieces: Sequence[Piece]) -> None:
        in_bf16 = config.dtype != "fp32"
        self.watching = in_bf16 and not (config.stochastic_rounding and kind.separable)
        self.fix = "use dtype=fp32" if config.stochastic_rounding else "set stochastic_rounding=true"
        self.tallies: list[torch.Tensor] = []
        huge = [piece.shard.name for piece in pieces if piece.size > LARGEST_WIDENED]
        if huge and in_bf16 and not self.watching:
            notice(f"{kind.component.__name__} needs whole tensors, so these round to nearest: {listing(huge)}.")

    @contextlib.contextmanager
    def around(
        self, pieces: Sequence[Piece], weights: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor], rate: float
    ) -> Iterator[None]:
        samples = [
            (weight[:_SAMPLE], weight[:_SAMPLE].clone(), gradient[:_SAMPLE] != 0)
            for piece, weight, gradient in zip(pieces, weights, gradients, strict=True)
            if self.watching and rate > 0.9 and weight.dtype == torch.bfloat16 and len(piece.shard.shape) > 1
        ]
        yield
        self.tallies += [torch.stack([(due & (now == before)).sum(), due.sum()]) for now, before, due in samples]

    def report(self) -> None:
        if self.tallies:
            lost, due = torch.stack(self.tallies).sum(0).tolist()
            self.watching, self.tallies = False, []
            if lost > due / 2:
                notice(
                    f"{lost / due:.0%} of this step's updates were lost in rounding to bf16. To keep them, {self.fix}."
                )
