"""What a run's folder says of itself: its format version, where it finished, its checkpoints and its other files."""

import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from memtune.errors import UserError
from memtune.hub.description import read_json_object
from memtune.metrics.log import FILE as METRICS_FILE
from memtune.metrics.log import ROLLOUTS_FILE, SAMPLES_FILE

FORMAT_VERSION = 1
RUN_FILE = "run.json"
REFERENCE_FILE = "reference_logprobs.safetensors"
RESULT_FOLDERS = ("model", "adapter")
# All that a run leaves in its folder.
_WRITTEN = (
    *RESULT_FOLDERS, "checkpoints/step-*", "tensorboard", "config.yaml", "report.html", "trace-step-*.json",
    METRICS_FILE, SAMPLES_FILE, ROLLOUTS_FILE, REFERENCE_FILE, RUN_FILE,
)  # fmt: skip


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


def written_paths(run_folder: Path) -> list[Path]:
    """The files and folders that the run has written."""
    return [path for pattern in _WRITTEN for path in run_folder.glob(pattern)]


def belongs_to_a_run(path: Path) -> bool:
    """Whether a run writes this file or a folder that holds it. The file need not exist yet."""
    path = path.resolve()
    names = [path.relative_to(folder).as_posix() for folder in path.parents if (folder / RUN_FILE).is_file()]
    return any(fnmatchcase(f"{name}/", f"{pattern}/*") for name in names for pattern in _WRITTEN)
