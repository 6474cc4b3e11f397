"""What generation needs of the engine's loaded model."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import nn

from memtune.data.batching.micro_batch import MicroBatch
from memtune.models.stages import StagedModel


class RunningModel(Protocol):
    """`LoadedModel` describes each of these."""

    decoder: StagedModel
    device: torch.device

    @property
    def is_sharded(self) -> bool: ...

    def run_forward(self, batches: Sequence[MicroBatch], function: Callable[..., Any]) -> list[Any]: ...

    def weights_fetched_on_use(self) -> AbstractContextManager: ...

    def room(self) -> int: ...

    def bytes_away(self) -> list[int]: ...

    def holding(self, count: int) -> AbstractContextManager[nn.Module]: ...
