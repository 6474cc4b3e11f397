"""Choosing each answer's next token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
import torch

from memtune.errors import UserError
from memtune.runtime.device import is_host


@dataclass(frozen=True)
class Sampling:
    """Sampling settings. Each answer has its own random numbers, drawn on the host, so it does not depend on the others
    in its batch, and torch's generators are left alone."""

    max_new_tokens: int = 256
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None
    seed: int | Sequence[int] = 0  # or one for each prompt
    batch_size: int | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.max_new_tokens, Integral) and self.max_new_tokens >= 1):
            raise UserError(f"max_new_tokens is {self.max_new_tokens!r}. Use a whole number of at least 1.")
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature < math.inf):
            raise UserError(f"temperature is {self.temperature!r}. Use 0 for the likeliest token, or a number above 0.")
        if not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            raise UserError(f"top_p is {self.top_p!r}. Use a number above 0, and at most 1.")
        if not (self.top_k is None or (isinstance(self.top_k, Integral) and self.top_k >= 1)):
            raise UserError(f"top_k is {self.top_k!r}. Use a whole number of at least 1, or leave it out.")
        if not (self.batch_size is None or (isinstance(self.batch_size, Integral) and self.batch_size >= 1)):
            raise UserError(f"batch_size is {self.batch_size!r}. Use a whole number of at least 1, or leave it out.")
        for seed in self.seed if isinstance(self.seed, Sequence) else [self.seed]:
            if not (isinstance(seed, Integral) and seed >= 0):
                raise UserError(f"seed is {seed!r}. Use a whole number of at least 0.")

    @property
    def truncates(self) -> bool:
        return self.top_p < 1 or self.top_k is not None

    def bytes_per_logit(self) -> int:
        """The most bytes that `choose` takes for each logit, the logit itself included."""
        if not self.temperature:
            return 10
        return 44 if self.truncates else 16

    def draws(self, rank: int, prompt: int) -> np.random.Generator:
        """The source of the random numbers for that prompt's answer."""
        entropy = self.seed[prompt : prompt + 1] if isinstance(self.seed, Sequence) else [self.seed, rank, prompt]
        return np.random.default_rng(entropy)

    def choose(self, logits: torch.Tensor, draws: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each answer's next token and its log-probability, from `logits` [answers, vocab_size] and a number from 0 to 1 each."""
        if not self.temperature:
            logprobs = logits.log_softmax(-1, dtype=torch.float32)
            # On a CPU, numpy's is ten times as fast as torch's.
            best = torch.from_numpy(logprobs.numpy().argmax(-1)) if is_host(logits.device) else logprobs.argmax(-1)
            return best, logprobs.gather(1, best[:, None])[:, 0]
        # With the largest logit at 0, a tiny temperature cannot overflow.
        scaled = (logits - logits.amax(-1, keepdim=True).float()).div_(max(self.temperature, 1e-30))
        kept, tokens = scaled, None
        if self.truncates:
            kept, tokens = scaled.topk(min(self.top_k or scaled.shape[1], scaled.shape[1]))
        cumulative = kept.exp().cumsum(-1)
        last = torch.full_like(cumulative[:, :1], cumulative.shape[1] - 1, dtype=torch.int64)
        if self.top_p < 1:  # the token that reaches that share is the last to be kept
            last = torch.searchsorted(cumulative, self.top_p * cumulative[:, -1:]).minimum(last)
        chosen = torch.searchsorted(cumulative, draws[:, None] * cumulative.gather(1, last), right=True).minimum(last)
        total = scaled.exp().sum(-1) if self.top_k else cumulative[:, -1]
        logprobs = kept.gather(1, chosen)[:, 0] - total.log()
        return (chosen if tokens is None else tokens.gather(1, chosen))[:, 0], logprobs
