"""A run's folder. Nothing in it is overwritten unless the config says so."""

import contextlib
import datetime
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

from memtune.checkpoint.damage import open_checkpoint
from memtune.checkpoint.runs import (
    FORMAT_VERSION,
    RESULT_FOLDERS,
    RUN_FILE,
    check_version,
    finished_step,
    list_checkpoints,
    written_paths,
)
from memtune.checkpoint.saved import Checkpoint, Progress
from memtune.config import Config, to_yaml
from memtune.config.paths import input_paths
from memtune.errors import UserError, notice
from memtune.metrics.log import ROLLOUTS_FILE, SAMPLES_FILE, read_metrics, training_steps
from memtune.runtime.files import discard, replace_text

_ASIDE = ".replaced"


def _refuse_to_write_over_inputs(config: Config, folder: Path) -> None:
    models = [config.model.source, config.lora.init_from if config.lora else None]
    models += [config.preference.reference] if config.preference else []
    models += [config.distillation.teacher] if config.distillation else []
    for source in (Path(name).resolve() for name in models if name and Path(name).is_dir()):
        if source in (folder.resolve(), *((folder / name).resolve() for name in RESULT_FOLDERS)):
            raise UserError(f"output_dir {folder} is where one of the run's models is read from. Choose another.")
    if config.overwrite:
        for name in input_paths(config):
            if any(Path(name).resolve().is_relative_to(path.resolve()) for path in written_paths(folder)):
                raise UserError(f"overwrite=true would remove {name}, which this run reads. Choose another output_dir.")


def find_start(config: Config) -> Checkpoint | None:
    """The checkpoint to resume from, or None for a fresh start. Refuses a folder that holds something to lose."""
    folder = Path(config.output_dir)
    _refuse_to_write_over_inputs(config, folder)
    if folder.exists() and not folder.is_dir():
        raise UserError(f"output_dir {folder} is a file. Choose a folder.")
    is_a_run = (folder / RUN_FILE).is_file()
    needed = ("config.yaml", "metrics.jsonl", SAMPLES_FILE, ROLLOUTS_FILE, "checkpoints")
    if is_a_run:
        check_version(folder / RUN_FILE)
    elif foreign := [name for name in needed if (folder / name).exists()]:
        raise UserError(f"output_dir {folder} already holds a {foreign[0]} that a run would overwrite. Choose another.")
    checkpoints = list_checkpoints(folder)
    if config.overwrite and is_a_run and not (config.resume_from_checkpoint and checkpoints):
        return None
    has_result = any((folder / name).exists() for name in RESULT_FOLDERS)
    ways_out = (
        "Choose another output_dir, or replace it with overwrite=true" if is_a_run else "Choose another output_dir"
    )
    if has_result and finished_step(folder) > max(checkpoints, default=0):
        raise UserError(
            f"output_dir {folder} holds another run, which finished at step {finished_step(folder)} with no checkpoint "
            f"there to resume from. {ways_out}."
        )
    if config.resume_from_checkpoint and checkpoints:
        if config.overwrite:
            notice("overwrite does nothing here: resume_from_checkpoint=true has a checkpoint to go on from.")
        return open_checkpoint(checkpoints[max(checkpoints)])
    if has_result or checkpoints or (training_steps(read_metrics(folder)) and not config.resume_from_checkpoint):
        resumable = ", or continue it with resume_from_checkpoint=true" if checkpoints else ""
        raise UserError(f"output_dir {folder} holds another run. {ways_out}{resumable}.")
    if config.resume_from_checkpoint:
        notice(f"{folder} has no checkpoint yet, so the run starts from the beginning.")
    return None


@contextlib.contextmanager
def claim(config: Config) -> Iterator[None]:
    """Create the folder, and keep other runs out of it until the end, or until the process dies."""
    folder = Path(config.output_dir)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / ".lock").touch()
    except OSError as error:
        raise UserError(f"Cannot write to output_dir {folder}: {error.strerror}. Choose another.") from error
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(folder / ".lock", blocking=False, thread_local=False))
        except filelock.Timeout as error:
            raise UserError(f"Another run is using output_dir {folder} right now. Choose another.") from error
        except OSError:
            pass  # some network file systems have no locks
        yield


def _move(paths: list[Path], source: Path, target: Path) -> None:
    for path in paths:
        os.renames(path, target / path.relative_to(source))


def set_run_aside(folder: Path) -> None:
    """Make room for a new run. The old one stays until `discard_old_run`, and `put_run_back` restores it."""
    if (folder / RUN_FILE).is_file():
        discard_old_run(folder)
        _move(written_paths(folder), folder, folder / _ASIDE)
        notice(f"overwrite=true: the run that was in {folder} is replaced.")


def discard_old_run(folder: Path) -> None:
    discard(folder / _ASIDE)


def put_run_back(folder: Path) -> None:
    if (folder / _ASIDE).is_dir():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            _move(written_paths(folder), folder, Path(scratch))
        _move(written_paths(folder / _ASIDE), folder / _ASIDE, folder)


def record(config: Config) -> str:
    """Write the run's description. Returns the time of its first start, which is the same after a resume."""
    folder = Path(config.output_dir)
    if not (folder / RUN_FILE).is_file():
        started = datetime.datetime.now(datetime.UTC).isoformat()
        replace_text(folder / RUN_FILE, json.dumps({"format_version": FORMAT_VERSION, "started": started}) + "\n")
    replace_text(folder / "config.yaml", to_yaml(config))
    return check_version(folder / RUN_FILE)["started"]


def record_finish(config: Config, progress: Progress) -> None:
    path = Path(config.output_dir) / RUN_FILE
    finish = {"finished_step": progress.step, "trained_on_chat": progress.trained_on_chat}
    replace_text(path, json.dumps(check_version(path) | finish) + "\n")
