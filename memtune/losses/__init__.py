"""Losses. A loss takes the final hidden states, the head and the batch, and returns a sum over trained tokens."""

from memtune.losses.cross_entropy import CrossEntropy

__all__ = ["CrossEntropy"]
