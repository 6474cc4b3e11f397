"""Writing a checkpoint, a unit or a bucket at a time, so that offloaded tensors never gather in memory."""

import dataclasses
import itertools
import shutil
from pathlib import Path
from typing import Any

import torch

from memtune.checkpoint.files import discard, finite, whole_folder, write_json, write_safetensors
from memtune.checkpoint.saved import FORMAT_VERSION, Progress, list_checkpoints
from memtune.config import to_yaml
from memtune.config.components import accepts
from memtune.engine.engine import Engine
from memtune.errors import RunFailed
from memtune.optim.bucket import Bucket
from memtune.optim.layout import Piece
from memtune.optim.state import Husk, cut_apart
from memtune.runtime import ranks
from memtune.runtime.device import read_back, synchronize


def _plain(values: dict[str, Any], bucket: Bucket) -> dict[str, Any]:
    for name, value in values.items():
        if not isinstance(value, int | float | str | None):
            optimizer = bucket.kind.component.__name__
            raise RunFailed(f"{optimizer} keeps '{name}' as a {type(value).__name__}, which a checkpoint cannot hold.")
    return values


def _group_counters(bucket: Bucket, piece: Piece) -> dict[str, Any]:
    """What an optimizer keeps in its parameter groups for itself, as some do with their step count."""
    own = {name: value for name, value in bucket.group_of(piece).items() if not accepts(bucket.kind.component, name)}
    numbers = {name: read_back(v) if isinstance(v, torch.Tensor) and not v.dim() else v for name, v in own.items()}
    return {name: value for name, value in numbers.items() if type(value) in (int, float)}


def _save_rank(engine: Engine, folder: Path) -> None:
    folder.mkdir()
    index: dict[str, Any] = {"weights": {}, "pieces": []}
    for unit in engine.units.all:
        if shards := [shard for shard in unit.shards(ranks.rank(), ranks.count()) if shard.rows]:
            local, file = engine.weights.local(unit), f"{unit.name}.safetensors"
            tensors = {shard.name: finite(shard.name, local[shard.name]) for shard in shards}
            write_safetensors(folder / file, tensors, tensors.values())
            index["weights"] |= {shard.name: [file, shard.rows.start, shard.rows.stop] for shard in shards}
            del local, tensors
            engine.weights.release(unit)
    synchronize(engine.device)  # the host reads paged state directly
    for bucket in engine.updates:
        file, tensors, numbers = f"state-{bucket.key}.safetensors", {}, itertools.count()
        leaves = engine.updates.store.peek(bucket.key)
        for piece, state in zip(bucket.pieces, bucket.states(leaves), strict=True):
            husk = Husk()
            parts = cut_apart(husk.strip(state, every_tensor=True), piece.joins, bucket.kind.library)
            counters = {"values": _plain(husk.kept, bucket), "group": _group_counters(bucket, piece)}
            for part, part_leaves in zip(piece.parts(), parts, strict=True):
                number = next(numbers)
                tensors |= {f"{number}/{name}": leaf for name, leaf in part_leaves.items()}
                place = {"name": part.shard.name, "start": part.start, "stop": part.stop}
                index["pieces"].append(place | {"file": file, "number": number} | counters)
        write_safetensors(folder / file, tensors, tensors.values())
    write_json(folder / "index.json", index)


def save_checkpoint(engine: Engine, progress: Progress, tokenizer: Any) -> Path:
    """Save, and only then remove the checkpoints that are no longer wanted."""
    config = engine.config
    folder = Path(config.output_dir) / "checkpoints" / f"step-{progress.step}"
    with whole_folder(folder) as partial:
        _save_rank(engine, partial / f"rank-{ranks.rank()}")
        if ranks.rank() == 0:
            (partial / "config.yaml").write_text(to_yaml(config), "utf-8")
            if tokenizer is not None:
                tokenizer.save_pretrained(partial / "tokenizer")
            about = {"format_version": FORMAT_VERSION, "ranks": ranks.count(), "progress": dataclasses.asdict(progress)}
            write_json(partial / "checkpoint.json", about)
    if ranks.rank() == 0:
        best = progress.best_step if config.validation and config.validation.keep_best else None
        for step, old in list(list_checkpoints(Path(config.output_dir)).items())[: -config.keep_last_n_checkpoints]:
            if step != best:
                discard(old)
        for pattern in ("step-*.partial", "step-*.stale"):  # what a killed run left of a save or a removal
            for leftover in folder.parent.glob(pattern):
                shutil.rmtree(leftover)
    return folder
