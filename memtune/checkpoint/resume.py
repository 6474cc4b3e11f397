"""Which changes to a run's settings and data a checkpoint can follow."""

import os
from typing import Any

from memtune.checkpoint.saved import Checkpoint
from memtune.config import Config
from memtune.config.fields import flatten
from memtune.errors import UserError, notice

# These decide what the saved tensors and the saved place in the data mean.
_FIXED = (
    "model.", "lora", "optimizer._component_", "optimizer.fp32_state", "optimizer.amsgrad", "optimizer.block_size",
    "full_precision_params", "min_size_for_low_bit", "stochastic_rounding", "seed", "shuffle", "dtype",
    "dataset.packed", "dataset.max_seq_len", "validation.share", "max_steps_per_epoch", "dataset.mix weights",
    "the optimizer of param_groups",
)  # fmt: skip
# These take effect, and change the result from here on.
_TELLING = ("optimizer.", "param_groups", "lr_scheduler", "clip_grad_norm", "epochs", "max_steps", "recipe")


def _unpaged(component: str) -> str:
    """Paging is a saver, so it may change."""
    return component.replace(".Paged", ".")


def _settings(config: Config, ranks: int) -> dict[str, Any]:
    values = flatten(config)
    values |= {f"optimizer.{name}": value for name, value in values.pop("optimizer").items()}
    values |= {f"recipe.{name}": value for name, value in values.pop("recipe").items()}
    values["optimizer._component_"] = _unpaged(values["optimizer._component_"])
    values["the optimizer of param_groups"] = {
        group["match"]: _unpaged(group["_component_"]) for group in config.param_groups if "_component_" in group
    }
    values["model.source"] = os.path.realpath(source) if os.path.isdir(source := config.model.source) else source
    values["dtype"] = "fp32" if config.dtype == "fp32" else "bf16"
    values["dataset.mix weights"] = [entry.get("weight") for entry in config.dataset.mix]
    values["rows in a step"] = config.batch_size * config.gradient_accumulation_steps * ranks
    values["max_steps_per_epoch, in rows,"] = (config.max_steps_per_epoch or 0) * values["rows in a step"]
    return values


def check_settings(checkpoint: Checkpoint, config: Config, ranks: int) -> None:
    """Refuse, by name, each change that the checkpoint cannot follow."""
    old, new = _settings(checkpoint.config, checkpoint.ranks), _settings(config, ranks)
    changed = {
        key: f"{key} was {old.get(key)} and is {new.get(key)}" for key in old | new if old.get(key) != new.get(key)
    }
    if fixed := [text for key, text in changed.items() if key.startswith(_FIXED)]:
        raise UserError(f"Cannot resume from {checkpoint.folder}: {'; '.join(fixed)}. Set it back, or start a new run.")
    telling = [text for key, text in changed.items() if key.startswith(_TELLING)]
    if (before := old["rows in a step"]) != (now := new["rows in a step"]):
        telling.append(f"a step (batch_size x gradient_accumulation_steps x devices) had {before} rows and has {now}")
    if telling:
        notice(f"From here on the new settings hold: {'; '.join(telling)}.")


def validation_changed(checkpoint: Checkpoint, config: Config) -> bool:
    old, new = flatten(checkpoint.config), flatten(config)
    return any(old.get(key) != new.get(key) for key in ("validation.source", "validation.split"))


def check_data(checkpoint: Checkpoint, config: Config, fingerprint: list[str]) -> None:
    if checkpoint.progress.data != fingerprint:
        old, new = flatten(checkpoint.config), flatten(config)
        keys = [key for key in new if key.startswith("dataset.") and old[key] != new[key]]
        cause = ", ".join(keys) or "the content of the data or the tokenizer"
        raise UserError(f"Cannot resume from {checkpoint.folder}: {cause} changed. Set it back, or start a new run.")
