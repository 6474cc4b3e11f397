"""The files of answers that `eval` and `generate` write."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from memtune.checkpoint.runs import belongs_to_a_run
from memtune.errors import UserError


def check_writable(path: Path, flag: str, inputs: Iterable[Path]) -> None:
    """Call this before the work whose answers the file is to hold."""
    if path.resolve() in {file.resolve() for file in inputs}:
        raise UserError(f"{flag} is {path}, which is being read. Name another file.")
    if belongs_to_a_run(path):
        raise UserError(f"{flag} is {path}, which belongs to a run. Name another file.")
    try:
        is_new = not path.exists()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("a").close()
        if is_new:
            path.unlink()
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Name another file with {flag}.") from error


def write_lines(path: Path, lines: Iterable[dict[str, Any]]) -> None:
    """A value that JSON has no form for, such as a date, is written as text."""
    text = "".join(json.dumps(line, ensure_ascii=False, default=str) + "\n" for line in lines)
    path.write_text(text, "utf-8", "backslashreplace")
