"""GRPO's clipped policy loss, with an optional KL term."""

import torch
from torch import nn

from memtune.config.schema import Config
from memtune.data.batching.batch import PackedBatch
from memtune.losses.logprobs import token_logprobs
from memtune.losses.loss import Loss, LossValue

MAX_CORRECTION = 2.0  # the most weight that a token gets for having been less likely in sampling than it is in training


def _episode_shares(batch: PackedBatch) -> torch.Tensor:
    """Each sequence's share of its episode's trained tokens. That is 1, unless the episode has several sequences."""
    return batch.sequence_columns.get("share", torch.ones(len(batch.lengths), device=batch.targets.device))


class GrpoLoss(Loss):
    """Reads the columns that `Rollouts` adds, each with a value for every sampled token.

    `advantage` is always there. The others are log-probabilities: `sampler` as generation found them, `sampled` as training
    did before the weights moved, if they have, and `reference` for the KL term.
    """

    _reads_only_trained_rows = True

    def __init__(self, config: Config) -> None:
        assert config.grpo is not None
        self.settings = config.grpo

    def denominator(self, batch: PackedBatch) -> float:
        if self.settings.loss == "dapo":
            return batch.trained_tokens
        return float(_episode_shares(batch).sum()) * (
            self.settings.max_new_tokens if self.settings.loss == "dr_grpo" else 1
        )

    def _sum(self, values: torch.Tensor, batch: PackedBatch) -> torch.Tensor:
        if self.settings.loss == "grpo":  # each answer counts the same, whatever its length
            return (batch.sum_by_sequence(values) / batch.cu_trained.diff() * _episode_shares(batch)).sum()
        return values.sum()

    def __call__(self, hidden: torch.Tensor, head: nn.Module, batch: PackedBatch) -> LossValue:
        settings, columns = self.settings, batch.token_columns
        logprobs = token_logprobs(hidden, head, batch, settings.temperature)
        old_logprobs = columns.get("sampled", logprobs.detach())
        ratio = (logprobs - old_logprobs).exp()
        clipped_ratio = ratio.clamp(1 - settings.epsilon, 1 + (settings.epsilon_high or settings.epsilon))
        gain, clipped_gain = ratio * columns["advantage"], clipped_ratio * columns["advantage"]
        # Generation rounds differently from training. Truncated importance sampling corrects for that (Yao and others, 2025).
        gap = old_logprobs - columns.get("sampler", old_logprobs)
        losses = -torch.minimum(gain, clipped_gain) * gap.exp().clamp(max=MAX_CORRECTION)
        metrics = {"sampler_gap": self._sum(gap.abs(), batch)}
        if settings.iterations > 1:
            metrics["clipped"] = self._sum((clipped_gain < gain).float(), batch)
        if settings.beta:
            log_ratio = columns["reference"] - logprobs
            kl = (log_ratio.exp() - log_ratio - 1) * ratio  # with the ratio, its gradient is that of the true KL
            losses, metrics["kl"] = losses + settings.beta * kl, self._sum(kl, batch)
        return self._sum(losses, batch), metrics
