"""An engine for inference only."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from memtune.config import Config
from memtune.config.sizes import GiB, format_size
from memtune.errors import notice
from memtune.loading.model import ModelSpec
from memtune.plan.engine import Engine
from memtune.runtime.device import claim_device, is_host
from memtune.runtime.memory import free_memory, host_capacity


def weight_bytes(model: ModelSpec) -> int:
    return sum(shape.nbytes for shape in model.shapes.values())


def _fits(weights: int, device: torch.device) -> bool:
    return weights + min(weights, 0.15 * weights + 2 * GiB) < free_memory(device)


def with_weights_where_they_fit(config: Config, model: ModelSpec) -> Config:
    """Offload the weights only if they do not fit, since generation fetches them again for every token. The user's setting wins."""
    if config.offload_weights or config.memory_budget not in (None, "auto"):
        return config
    device, size = claim_device(config.device), weight_bytes(model)
    if _fits(size, device):
        return config
    tables = sum(model.shapes[name].nbytes for name in model.decoder.frozen_tables())
    if tables and config.offload_tables is None:
        config, size = dataclasses.replace(config, offload_tables=True), size - tables
        if _fits(size, device):
            return config
    place = "host" if not is_host(device) and 1.15 * size < host_capacity() else "disk"
    notice(
        f"The weights take {format_size(size)}, so they are streamed from the {place}. That is slow for few prompts."
    )
    return dataclasses.replace(config, offload_weights=place)


@contextlib.contextmanager
def with_output_dir(config: Config) -> Iterator[Config]:
    """Use a temporary `output_dir` if the config's does not exist, so that disk offload leaves no new folder behind."""
    with tempfile.TemporaryDirectory() as scratch:
        yield config if Path(config.output_dir).is_dir() else dataclasses.replace(config, output_dir=scratch)


@contextlib.contextmanager
def open_engine(model: ModelSpec, config: Config, stop_ids: list[int]) -> Iterator[Engine]:
    config = dataclasses.replace(config, memory_budget=None if config.memory_budget == "auto" else config.memory_budget)
    with with_output_dir(config) as config, contextlib.closing(Engine(model, config, stop_ids=stop_ids)) as engine:
        yield engine
