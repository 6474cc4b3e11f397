"""A micro-batch on the device: as the model computes it, and as the loss is given it."""

import torch

from memtune.data.batching.batch import PackedBatch
from memtune.data.batching.prefixes import prefix_tree
from memtune.runtime.device import send
from memtune.runtime.tensors import gather_rows


class MicroBatch:
    """`for_model` and `for_loss` differ if prefixes are shared. `only_trained_rows` then gives the loss just the trained positions."""

    def __init__(
        self, batch: PackedBatch, device: torch.device, shares_prefixes: bool, only_trained_rows: bool
    ) -> None:
        tree = prefix_tree(batch) if shares_prefixes else None
        self._loss_index: torch.Tensor | None = None
        if tree:
            self._loss_index = send(tree.trained_rows if only_trained_rows else tree.rows, device)
            if only_trained_rows:
                batch = batch.with_fields(trained_rows=torch.arange(batch.trained_tokens, device=batch.targets.device))
        self.for_loss = batch.to(device)
        self.for_model = tree.to(device) if tree else self.for_loss

    @classmethod
    def on_device(cls, batch: PackedBatch) -> "MicroBatch":
        """For a batch that is on its device already, and is to be computed as it is."""
        return cls(batch, batch.input_ids.device, shares_prefixes=False, only_trained_rows=False)

    def hidden_for_loss(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden if self._loss_index is None else gather_rows(hidden, self._loss_index)
