"""Putting a checkpoint's optimizer state back, on the same number of ranks or another."""

import dataclasses
import os
from typing import Any

import torch

from memtune.checkpoint.saved import Checkpoint
from memtune.config import Config
from memtune.config.fields import flatten
from memtune.engine.engine import Engine
from memtune.errors import UserError, notice
from memtune.optim import state as states
from memtune.optim.bucket import Bucket
from memtune.optim.layout import Piece

# These decide what the saved tensors and the saved place in the data mean.
_FIXED = (
    "model.", "lora", "optimizer._component_", "optimizer.fp32_state", "optimizer.amsgrad", "optimizer.block_size",
    "full_precision_params", "min_size_for_low_bit", "stochastic_rounding", "seed", "shuffle", "dtype",
    "dataset.packed", "dataset.max_seq_len", "validation.share", "max_steps_per_epoch",
)  # fmt: skip
# These take effect, and change the result from here on.
_TELLING = ("optimizer.", "param_groups", "lr_scheduler", "clip_grad_norm", "epochs", "max_steps")


def _settings(config: Config, ranks: int) -> dict[str, Any]:
    values = flatten(config)
    values |= {f"optimizer.{name}": value for name, value in values.pop("optimizer").items()}
    values["optimizer._component_"] = values["optimizer._component_"].replace(".Paged", ".")  # paging is a saver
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
    if fixed := [text for key, text in changed.items() if key.startswith((*_FIXED, "dataset.mix weights"))]:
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


def _fill(state: dict[str, Any], checkpoint: Checkpoint, saved: dict[str, Any]) -> dict[str, Any]:
    """Copy in place, so that paged state stays paged."""
    files, prefix = checkpoint.open(saved["file"]), f"{saved['number']}/"
    leaves = states.Husk().strip(state, every_tensor=True)
    if {prefix + name: tuple(leaf.shape) for name, leaf in leaves.items()} != {
        name: shape for name, shape in files.shapes.items() if name.startswith(prefix)
    }:
        raise UserError(f"The saved state of {saved['name']} has another form than this optimizer's. Undo the change.")
    for name, leaf in leaves.items():
        leaf.copy_(files.whole(prefix + name))
    return state | saved["values"]


def _reslice(state: dict[str, Any], bucket: Bucket, piece: Piece, checkpoint: Checkpoint, device: torch.device) -> dict:
    """The state of a piece that was saved in other slices."""
    parts: dict[str, list[torch.Tensor]] = {}
    for saved in checkpoint.pieces[piece.shard.name]:
        first, last = max(piece.start, saved["start"]), min(piece.stop, saved["stop"])
        if first < last:
            old_piece = dataclasses.replace(piece, start=saved["start"], stop=saved["stop"])
            old = _fill(
                Bucket("", [old_piece], bucket.kind.unpaged(), bucket.config).blank_states(device)[0], checkpoint, saved
            )
            for name, moment in states.decode(old, old_piece.size, bucket.kind.library).items():
                parts.setdefault(name, []).append(moment[..., first - saved["start"] : last - saved["start"]].cpu())
    states.encode(state, {name: torch.cat(some, -1) for name, some in parts.items()}, bucket.kind.library)
    if bucket.kind.low_bit and not piece.full_precision:
        notice("The number of devices changed, so the optimizer's low-bit state was quantised again.")
    return state | {
        name: value for name, value in old.items() if not isinstance(value, torch.Tensor) or not value.dim()
    }


def _never_stepped(checkpoint: Checkpoint, saved: dict[str, Any]) -> bool:
    return not saved["values"] and not any(
        name.startswith(f"{saved['number']}/") for name in checkpoint.open(saved["file"]).shapes
    )


def restore_optimizer(engine: Engine, checkpoint: Checkpoint) -> None:
    updates = engine.updates
    for bucket in updates:
        restored: list[dict[str, Any]] = []
        for piece, state in zip(bucket.pieces, bucket.blank_states(updates.device), strict=True):
            candidates = checkpoint.pieces[piece.shard.name]
            same = [saved for saved in candidates if (saved["start"], saved["stop"]) == (piece.start, piece.stop)]
            if _never_stepped(checkpoint, candidates[0]):
                restored.append({})
            elif same:
                restored.append(_fill(state, checkpoint, same[0]))
            else:
                restored.append(_reslice(state, bucket, piece, checkpoint, updates.device))
            bucket.group_of(piece).update(candidates[0]["group"])
        updates.store.put(bucket.key, bucket.leaves(restored))
    updates.store.flush()
    engine.steps_taken = checkpoint.progress.step
