"""Which changes to a run's settings and data a checkpoint can follow."""

import dataclasses
import os
from typing import Any

from memtune.checkpoint.runs import list_checkpoints
from memtune.checkpoint.saved import Checkpoint, Progress
from memtune.config import Config
from memtune.config.fields import flatten
from memtune.config.methods import method_of, validation_figures
from memtune.data.loader import Data
from memtune.errors import UserError, notice
from memtune.hub.description import can_see, read_settings
from memtune.hub.download import is_hub_id
from memtune.loading.model import Model

# These decide what the saved tensors and the saved place in the data mean.
_FIXED = (
    "model.", "lora", "optimizer._component_", "optimizer.fp32_state", "optimizer.amsgrad", "optimizer.block_size",
    "full_precision_params", "min_size_for_low_bit", "stochastic_rounding", "seed", "shuffle", "dtype",
    "dataset.packed", "dataset.max_seq_len", "validation.share", "max_steps_per_epoch", "dataset.mix weights",
    "the optimizer of param_groups", "the method", "classification.", "preference.reference", "grpo.iterations",
)  # fmt: skip
# These take effect, and change the result from here on.
_CHANGES_RESULT = (
    "optimizer.",
    "param_groups",
    "lr_scheduler",
    "clip_grad_norm",
    "epochs",
    "max_steps",
    "recipe",
    "matmul_dtype",
    "preference.",
    "distillation.",
    "grpo.",
)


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
    # A model with weights is known by them, in `check_base`.
    values["model.source"] = _place(config.model.source) if config.model.random_weights else None
    del values["model.revision"]
    values["the method"] = method_of(config) or "supervised training"
    values.pop("distillation.offload_teacher", None)
    values["model.vision"] = bool(config.model.vision)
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
    changes = [text for key, text in changed.items() if key.startswith(_CHANGES_RESULT)]
    if (before := old["rows in a step"]) != (now := new["rows in a step"]):
        changes.append(f"a step (batch_size x gradient_accumulation_steps x devices) had {before} rows and has {now}")
    if changes:
        notice(f"From here on the new settings hold: {'; '.join(changes)}.")


def ignored_images(checkpoint: Checkpoint, config: Config) -> bool:
    """Whether the run trained on text alone, whatever its data held."""
    if checkpoint.progress.data_origins is not None:
        return checkpoint.config.model.vision is False
    family = read_settings(config.model).get("model_type")  # the first release showed images to only one
    return can_see(family) and family != "mllama"


def _place(source: str) -> str:
    return os.path.realpath(source) if os.path.exists(source) else source


def check_base(checkpoint: Checkpoint, model: Model) -> None:
    """The base model may have moved, and must be the same."""
    old, new, recorded = checkpoint.config.model.source, model.config.model.source, checkpoint.progress.base
    has_moved = _place(old) != _place(new)
    if recorded and (has_moved or model.needs_base_weights) and (difference := model.base.difference_from(recorded)):
        raise UserError(
            f"Cannot resume from {checkpoint.folder}: {difference}. Name that model with model.source (and "
            "model.revision, on the hub), or start a new run."
        )
    if has_moved and not recorded:
        if os.path.isdir(old) or is_hub_id(old):
            raise UserError(
                f"Cannot resume from {checkpoint.folder}: model.source was {old} and is {new}. Set it back, or start a new run."
            )
        notice(f"{old} is gone, and this checkpoint has no record of its content. {new} is taken to be the same model.")


def _check_changed_data(checkpoint: Checkpoint, config: Config, data: Data) -> None:
    goes_on = (
        "The run goes on from the same place in the data, so a few examples may be repeated or missed in this epoch."
    )
    if checkpoint.progress.data_origins == data.origins:
        notice(
            f"The data and its settings are the same, and this version of memtune has corrected their tokens. {goes_on}"
        )
        return
    if config.resume_with_changed_data:
        notice(f"The data's tokens are not those that the run began with. {goes_on}")
        return
    old, new = flatten(checkpoint.config), flatten(config)
    keys = [key for key in new if key.startswith("dataset.") and _place(str(old[key])) != _place(str(new[key]))]
    cause = f"{', '.join(keys) or 'the content of the data or the tokenizer'} changed"
    if checkpoint.progress.data_origins is None:
        cause = f"either {cause}, or this version of memtune has corrected the tokens since the checkpoint was written"
    raise UserError(
        f"Cannot resume from {checkpoint.folder}: {cause}. Undo any change, or add resume_with_changed_data=true to go on "
        "from the same place in the data."
    )


def best_by(config: Config) -> str:
    """What chooses the best step: `loss`, or the name of a metric."""
    return (config.validation and config.validation.best_by) or validation_figures(config)[0]


def _why_best_is_lost(checkpoint: Checkpoint, config: Config, data: Data) -> str | None:
    progress, old, new = checkpoint.progress, flatten(checkpoint.config), flatten(config)
    if progress.validation_data is None:
        is_same = progress.data == data.fingerprint
        is_same = is_same and all(old.get(key) == new.get(key) for key in ("validation.source", "validation.split"))
    else:
        is_same = progress.validation_data == data.validation_fingerprint
    if not is_same:
        return "The validation data changed"
    if any(
        old.get(key) != new.get(key)
        for key in new
        if key.startswith(("preference.", "distillation.", "grpo.reward")) and "offload" not in key
    ):
        return "The loss or the reward changed"
    if progress.best_by != best_by(config):
        return f"The best step was chosen by {progress.best_by}, and is now chosen by {best_by(config)}"
    if (
        config.validation
        and config.validation.keep_best
        and progress.best_step not in list_checkpoints(checkpoint.folder.parents[1])
    ):
        return f"Step {progress.best_step} was the best in validation, and its checkpoint was not kept"
    return None


def progress_to_go_on_from(checkpoint: Checkpoint, config: Config, data: Data) -> Progress:
    """The checkpoint's own, less what no longer holds. Refuses data that has changed."""
    progress = checkpoint.progress
    if progress.data != data.fingerprint:
        _check_changed_data(checkpoint, config, data)
        if progress.rows_per_epoch:  # the same share of the same epoch
            rows_done = progress.rows_done * data.rows_per_epoch // progress.rows_per_epoch
            progress = dataclasses.replace(progress, rows_done=rows_done)
    if progress.best_step and (reason := _why_best_is_lost(checkpoint, config, data)):
        notice(f"{reason}, so the search for the best step starts again.")
        progress = dataclasses.replace(
            progress, best_step=None, best_val_loss=None, best_score=None, validations_since_best=0
        )
    return progress
