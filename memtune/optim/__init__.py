"""memtune's own optimizers, and the wrapper that makes any optimizer class work with every saver."""

from memtune.optim.adamw import AdamW, AdamW8bit

__all__ = ["AdamW", "AdamW8bit"]
