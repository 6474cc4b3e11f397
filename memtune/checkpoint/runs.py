"""What a run's folder says of itself: its format version, where it finished, and which checkpoints it has."""

import re
from pathlib import Path
from typing import Any

from memtune.errors import UserError
from memtune.hub.description import read_json_object

FORMAT_VERSION = 1
RUN_FILE = "run.json"


def check_version(path: Path) -> dict[str, Any]:
    values = read_json_object(path)
    if (found := values.get("format_version")) is None:
        raise UserError(f"{path} was not written by memtune. Name another folder.")
    if found != FORMAT_VERSION:
        raise UserError(f"{path} has format version {found}, and this memtune reads {FORMAT_VERSION}. Upgrade memtune.")
    return values


def finished_step(run_folder: Path) -> int:
    """The step at which the run last exported its result, or 0."""
    path = run_folder / RUN_FILE
    return int(check_version(path).get("finished_step", 0)) if path.is_file() else 0


def list_checkpoints(run_folder: Path) -> dict[int, Path]:
    """By step, oldest first. Each was whole when it took its name."""
    found = (re.fullmatch(r"step-(\d+)", path.name) for path in run_folder.glob("checkpoints/*") if path.is_dir())
    return {step: run_folder / "checkpoints" / f"step-{step}" for step in sorted(int(m[1]) for m in found if m)}
