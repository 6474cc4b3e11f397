"""Writing a checkpoint, a unit or a bucket at a time, so that offloaded tensors never gather in memory."""

import dataclasses
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from memtune.checkpoint.runs import FORMAT_VERSION, list_checkpoints
from memtune.checkpoint.saved import Progress
from memtune.config import Config, to_yaml
from memtune.engine.engine import Engine, StatePart
from memtune.hub.tensor_files import write_safetensors
from memtune.runtime import ranks
from memtune.runtime.checksums import write_checksums
from memtune.runtime.files import discard, whole_folder, write_files, write_json
from memtune.runtime.tensors import check_finite


def _write_part(part: StatePart, folder: Path, index: dict[str, Any]) -> None:
    file, tensors = f"{part.name}.safetensors", {}
    for name, rows, values in part.weights:
        tensors[name] = check_finite(name, values)
        index["weights"][name] = [file, rows.start, rows.stop]
    for number, piece in enumerate(part.pieces):
        tensors |= {f"{number}/{name}": tensor for name, tensor in piece.tensors.items()}
        place = {"name": piece.name, "start": piece.start, "stop": piece.stop, "file": file, "number": number}
        index["pieces"].append(place | {"values": piece.values, "group": piece.group})
    write_safetensors(folder / file, tensors, tensors.values())


def _save_rank(engine: Engine, folder: Path) -> None:
    folder.mkdir()
    index: dict[str, Any] = {"weights": {}, "pieces": []}
    for part in engine.state_parts():
        _write_part(part, folder, index)
        del part  # or it would still be on the device when the next one arrives
    write_json(folder / "index.json", index)
    write_checksums(folder, folder.iterdir())


def save_checkpoint(engine: Engine, config: Config, progress: Progress, tokenizer: Mapping[str, bytes]) -> Path:
    """Save, and only then remove the checkpoints that are no longer wanted. `tokenizer` is its files."""
    folder = Path(config.output_dir) / "checkpoints" / f"step-{progress.step}"
    with whole_folder(folder) as partial:
        _save_rank(engine, partial / f"rank-{ranks.rank()}")
        if ranks.rank() == 0:
            (partial / "config.yaml").write_text(to_yaml(config), "utf-8")
            write_files(partial / "tokenizer", tokenizer)
            about = {
                "format_version": FORMAT_VERSION,
                "has_checksums": True,
                "ranks": ranks.world_size(),
                "progress": dataclasses.asdict(progress),
            }
            write_json(partial / "checkpoint.json", about)
            write_checksums(partial, [*partial.iterdir(), *partial.glob("tokenizer/**/*")])
    if ranks.rank() == 0:
        best = progress.best_step if config.validation and config.validation.keep_best else None
        for step, old in list(list_checkpoints(Path(config.output_dir)).items())[: -config.keep_last_n_checkpoints]:
            if step != best:
                discard(old)
        for pattern in ("step-*.partial", "step-*.stale"):  # what a killed run left of a save or a removal
            for leftover in folder.parent.glob(pattern):
                shutil.rmtree(leftover)
    return folder
