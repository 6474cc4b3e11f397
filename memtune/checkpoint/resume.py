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


def _fill(leaves: states.Leaves, checkpoint: Checkpoint, saved: dict[str, Any]) -> dict[str, Any]:
    """Copy a saved piece's tensors in place, so that paged state stays paged. Returns the rest of its state."""
    files, prefix = checkpoint.open(saved["file"]), f"{saved['number']}/"
    if {prefix + name: tuple(leaf.shape) for name, leaf in leaves.items()} != {
        name: shape for name, shape in files.shapes.items() if name.startswith(prefix)
    }:
        raise UserError(f"The saved state of {saved['name']} has another form than this optimizer's. Undo the change.")
    for name, leaf in leaves.items():
        leaf.copy_(files.whole(prefix + name))
    return saved["values"]


def _tensors_of(state: dict[str, Any]) -> states.Leaves:
    return states.Husk().strip(state, every_tensor=True)


def _reslice(
    leaves: states.Leaves, bucket: Bucket, piece: Piece, checkpoint: Checkpoint, device: torch.device
) -> dict[str, Any]:
    """As `_fill`, for a piece that was saved in other slices."""

    def blank_state(start: int, stop: int) -> dict[str, Any]:
        scratch = Bucket("", [dataclasses.replace(piece, start=start, stop=stop)], bucket.kind.unpaged(), bucket.config)
        return scratch.blank_states(device)[0]

    parts: dict[str, list[torch.Tensor]] = {}
    for saved in checkpoint.pieces[piece.shard.name]:
        first, last = max(piece.start, saved["start"]), min(piece.stop, saved["stop"])
        if first < last:
            old = blank_state(saved["start"], saved["stop"])
            values = _fill(_tensors_of(old), checkpoint, saved)
            for name, moment in states.decode(old, saved["stop"] - saved["start"], bucket.kind.library).items():
                parts.setdefault(name, []).append(moment[..., first - saved["start"] : last - saved["start"]].cpu())
    new = blank_state(piece.start, piece.stop)
    states.encode(new, {name: torch.cat(some, -1) for name, some in parts.items()}, bucket.kind.library)
    counters = {name: leaf for name, leaf in _tensors_of(old).items() if leaf.dim() == 0}
    for name, leaf in (_tensors_of(new) | counters).items():
        leaves[name].copy_(leaf)
    if bucket.kind.low_bit and not piece.full_precision:
        notice("The number of devices changed, so the optimizer's low-bit state was quantised again.")
    return values


def _restore_piece(
    state: dict[str, Any], bucket: Bucket, piece: Piece, checkpoint: Checkpoint, device: torch.device
) -> dict[str, Any]:
    """Fill a blank state from the checkpoint."""
    by_span = {(saved["start"], saved["stop"]): saved for saved in checkpoint.pieces[piece.shard.name]}
    views = states.cut_apart(_tensors_of(state), piece.joins, bucket.kind.library)
    for part, leaves in zip(piece.parts(), views, strict=True):
        if saved := by_span.get((part.start, part.stop)):
            values = _fill(leaves, checkpoint, saved)
        else:
            values = _reslice(leaves, bucket, part, checkpoint, device)
    return state | values


def _never_stepped(checkpoint: Checkpoint, saved: dict[str, Any]) -> bool:
    return not saved["values"] and not any(
        name.startswith(f"{saved['number']}/") for name in checkpoint.open(saved["file"]).shapes
    )


def restore_optimizer(engine: Engine, checkpoint: Checkpoint) -> None:
    updates = engine.updates
    for bucket in updates:
        restored: list[dict[str, Any]] = []
        for piece, state in zip(bucket.pieces, bucket.blank_states(updates.device), strict=True):
            first = checkpoint.pieces[piece.shard.name][0]
            if _never_stepped(checkpoint, first):
                restored.append({})
            else:
                restored.append(_restore_piece(state, bucket, piece, checkpoint, updates.device))
            bucket.group_of(piece).update(first["group"])
        updates.store.put(bucket.key, bucket.leaves(restored))
    updates.store.flush()
    engine.steps_taken = checkpoint.progress.step
