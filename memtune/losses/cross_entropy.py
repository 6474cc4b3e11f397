"""The next-token loss, fused with the head."""

from typing import Any

import torch
from torch import nn

from memtune.config.schema import Config
from memtune.data.batch import PackedBatch
from memtune.losses.chunks import eager_elements, token_losses, trained_parameters
from memtune.losses.loss import Loss
from memtune.models.head import Head


class _Fused(torch.autograd.Function):
    """Gradients are found in the forward pass, so no matmul is done twice."""

    @staticmethod
    def forward(ctx: Any, hidden: Any, targets: Any, head: Head, chunk_tokens: Any, *trained: Any) -> torch.Tensor:
        ctx.scale = head.options.loss_scale
        if ctx.scale is None:
            ctx.scale = hidden.new_ones((), dtype=torch.float32)
        losses, ctx.gradients = token_losses(hidden, targets, head, chunk_tokens, ctx.scale)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # type: ignore[override]
        gradients, ctx.gradients = ctx.gradients, None  # with no other owner, autograd adopts them instead of copying
        # The engine's own tensor arrives here unless a recipe has weighted this loss, so no value has to be read back.
        if scale is not ctx.scale:
            for gradient in gradients:
                _rescale(gradient, scale / ctx.scale)
        return (gradients[0], None, None, None, *gradients[1:])


def _rescale(tensor: torch.Tensor, factor: torch.Tensor) -> None:
    """Multiply by an fp32 scalar that is not first rounded to the tensor's type, which would bias every element."""
    for part in tensor.view(-1).split(eager_elements(tensor.device)):
        part.copy_(part.float().mul_(factor))


class CrossEntropy(Loss):
    """The summed next-token loss of a batch's trained tokens."""

    def __init__(self, config: Config) -> None:
        self._config = config

    def __call__(self, hidden: torch.Tensor, head: nn.Module, batch: PackedBatch) -> torch.Tensor:
        assert isinstance(head, Head)
        chunk_tokens = self._config.loss.chunk_tokens
        if chunk_tokens == "auto":  # a memory budget may have chosen
            chunk_tokens = head.options.chunk_tokens
        rows = hidden.index_select(0, batch.trained_rows)
        if torch.is_grad_enabled():
            return _Fused.apply(rows, batch.targets, head, chunk_tokens, *trained_parameters(head))
        losses, _ = token_losses(rows, batch.targets, head, chunk_tokens, scale=None)
        return losses.sum()


def reads_only_trained_rows(loss: Loss) -> bool:
    """Whether it is known to. Any other loss, a subclass of this one too, is given a row for each token."""
    return type(loss) is CrossEntropy
