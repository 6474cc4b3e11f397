"""Claiming `output_dir` without overwriting anything."""

import datetime
import fcntl
import glob
import json
import os
from pathlib import Path
from typing import IO, Any

from memtune.checkpoint.files import replace_text
from memtune.checkpoint.saved import (
    FORMAT_VERSION,
    RUN_FILE,
    Checkpoint,
    check_version,
    finished_step,
    list_checkpoints,
)
from memtune.config import Config, to_yaml
from memtune.config.schema import SYNTHETIC
from memtune.errors import UserError, notice
from memtune.metrics.log import read_metrics


def anchor_paths(config: Config) -> None:
    """Make paths absolute, so that the saved config runs, resumes and exports from any folder."""

    def anchored(name: str) -> str:
        path = Path(name).expanduser()
        return (
            os.path.abspath(path)
            if name not in ("demo", SYNTHETIC) and (path.exists() or glob.has_magic(name))
            else name
        )

    def absolute(name: Any) -> Any:
        return name and os.path.abspath(Path(name).expanduser())

    if not config.output_dir:
        raise UserError("output_dir is not set. Make the config with load_config, which checks it and names a folder.")
    config.output_dir, config.offload_dir = absolute(config.output_dir), absolute(config.offload_dir)
    config.model.source = anchored(config.model.source)
    config.dataset.source = config.dataset.source and anchored(config.dataset.source)
    config.dataset.image_dir = absolute(config.dataset.image_dir)
    for entry in config.dataset.mix:
        entry["source"] = entry.get("source") and anchored(str(entry["source"]))
        if entry.get("image_dir"):
            entry["image_dir"] = absolute(str(entry["image_dir"]))
    if (template := config.dataset.chat_template) and os.path.exists(template):
        config.dataset.chat_template = os.path.abspath(template)
    if config.validation and config.validation.source:
        config.validation.source = anchored(config.validation.source)
    if config.lora and config.lora.init_from:
        config.lora.init_from = anchored(config.lora.init_from)


def find_start(config: Config) -> Checkpoint | None:
    """The checkpoint to resume from, or None for a fresh start. Refuses a folder that holds something to lose."""
    folder = Path(config.output_dir)
    inputs = [config.model.source, *([config.lora.init_from] if config.lora and config.lora.init_from else [])]
    for source in (Path(name) for name in inputs if Path(name).is_dir()):
        if source.resolve() in (folder.resolve(), (folder / "model").resolve(), (folder / "adapter").resolve()):
            raise UserError(f"output_dir {folder} is where the model being trained is read from. Choose another.")
    if folder.exists() and not folder.is_dir():
        raise UserError(f"output_dir {folder} is a file. Choose a folder.")
    if (folder / RUN_FILE).is_file():
        check_version(folder / RUN_FILE)
    elif foreign := [name for name in ("config.yaml", "metrics.jsonl", "checkpoints") if (folder / name).exists()]:
        raise UserError(f"output_dir {folder} already holds a {foreign[0]} that a run would overwrite. Choose another.")
    checkpoints = list_checkpoints(folder)
    finished = (folder / "model").exists() or (folder / "adapter").exists()
    if finished and finished_step(folder) > max(checkpoints, default=0):
        raise UserError(
            f"output_dir {folder} holds another run, which finished at step {finished_step(folder)} with no checkpoint "
            "there to resume from. Choose another output_dir or remove it."
        )
    if config.resume_from_checkpoint and checkpoints:
        return Checkpoint(checkpoints[max(checkpoints)])
    if finished or checkpoints or (read_metrics(folder) and not config.resume_from_checkpoint):
        resumable = ", or continue it with resume_from_checkpoint=true" if checkpoints else ""
        raise UserError(f"output_dir {folder} holds another run. Choose another output_dir or remove it{resumable}.")
    if config.resume_from_checkpoint:
        notice(f"{folder} has no checkpoint yet, so the run starts from the beginning.")
    return None


def claim(config: Config) -> IO[str]:
    """Create the folder and lock it. The lock lasts until the returned file is closed, or the process ends."""
    folder = Path(config.output_dir)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
    except OSError as error:
        raise UserError(f"Cannot write to output_dir {folder}: {error.strerror}. Choose another.") from error
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        lock.close()
        raise UserError(f"Another run is using output_dir {folder} right now. Choose another.") from error
    except OSError:
        pass  # some network file systems have no locks
    return lock


def record(config: Config) -> str:
    """Write the run's description. Returns the time of its first start, which is the same after a resume."""
    folder = Path(config.output_dir)
    if not (folder / RUN_FILE).is_file():
        started = datetime.datetime.now(datetime.UTC).isoformat()
        replace_text(folder / RUN_FILE, json.dumps({"format_version": FORMAT_VERSION, "started": started}) + "\n")
    replace_text(folder / "config.yaml", to_yaml(config))
    return check_version(folder / RUN_FILE)["started"]


def record_finish(config: Config, step: int) -> None:
    path = Path(config.output_dir) / RUN_FILE
    replace_text(path, json.dumps(check_version(path) | {"finished_step": step}) + "\n")
