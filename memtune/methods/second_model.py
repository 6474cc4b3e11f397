"""Frozen models that a run uses beside the one that it trains: a teacher, or a reference."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from memtune.config.schema import Config, LoraConfig, ModelConfig
from memtune.errors import UserError
from memtune.hub.adapters import CONFIG_FILE
from memtune.hub.download import split_revision
from memtune.loading.task import Task

# The settings of a run that affect a forward pass.
_FOR_INFERENCE = (
    "dataset", "batch_size", "gradient_accumulation_steps", "device", "dtype", "compile", "seed", "share_prefixes",
    "loss", "output_dir", "mlp_tile_tokens", "data_parallel",
)  # fmt: skip


class SecondModel(NamedTuple):
    config: Config
    runs_first: bool = False  # It has the device to itself, and is gone before the model that trains is loaded.
    keeps_head: bool = False  # Its head, and a step's final hidden states, stay on the device for the loss.
    task: Task = Task()


def inference_config(config: Config, model: ModelConfig, lora: LoraConfig | None, place: str | None) -> Config:
    """The config of a frozen model that runs on the batches of this run. `place` is where its weights are kept."""
    kept = {name: getattr(config, name) for name in _FOR_INFERENCE}
    offload_dir = config.offload_dir if place == "disk" else None
    return Config(model=model, lora=lora, offload_weights=place, offload_dir=offload_dir, memory_budget=None, **kept)


def reference_config(config: Config, model: ModelConfig, lora: LoraConfig | None) -> Config:
    """Returns the config of a frozen model that is offloaded and rounded as the run's model is."""
    place = "host" if config.fsdp_cpu_offload else config.offload_weights
    return rounded_alike(inference_config(config, model, lora, place), config)


def rounded_alike(other: Config, config: Config) -> Config:
    return dataclasses.replace(other, matmul_dtype=config.matmul_dtype, quantize_aware=config.quantize_aware)


def other_model(config: Config, source: str) -> ModelConfig:
    if Path(source, "run.json").is_file() or Path(source, CONFIG_FILE).is_file():
        raise UserError(f"{source} is a run or an adapter, and a whole model is needed. `memtune export` writes one.")
    name, revision = split_revision(source)
    return ModelConfig(
        name, config.model.random_weights, trust_remote_code=config.model.trust_remote_code, revision=revision
    )
