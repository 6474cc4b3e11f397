"""The file of `eval --predictions`: JSON Lines, or a table if it is named .csv or .tsv."""

import contextlib
import csv
import io
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from memtune.inference.output_files import encoded_line, write_whole
from memtune.scoring.built_in import BUILT_IN

_FIRST_COLUMNS = ["row", "question", "reference", "answer"]
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def _cell(value: Any) -> Any:
    """A spreadsheet would run a text that starts as a formula does, so such a text gets an apostrophe before it."""
    if isinstance(value, list):  # an episode's messages
        return json.dumps(value, ensure_ascii=False)
    is_formula = isinstance(value, str) and _FORMULA.match(value) and not re.fullmatch(r"[-+]?[\d.]+", value)
    return f"'{value}" if is_formula else value


def write_predictions(path: Path, lines: list[dict[str, Any]]) -> None:
    if not (delimiter := _DELIMITERS.get(path.suffix.lower())):
        return write_whole(path, b"".join(map(encoded_line, lines)))
    rows = [line | {f"base_{name}": value for name, value in line.get("base", {}).items()} for line in lines]
    columns, text = [name for name in rows[0] if name != "base"] if rows else _FIRST_COLUMNS, io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(
        [columns, *([_cell(row[name]) for name in columns] for row in rows)]
    )
    write_whole(path, text.getvalue().encode("utf-8-sig", "backslashreplace"))  # Excel needs the byte order mark


def holds_predictions(metrics: Collection[str], path: Path) -> bool:
    """Whether a file holds earlier predictions, with no column that the user has added, such as grades of their own."""
    others = {*BUILT_IN, *metrics, "reward", "base", "messages"}
    others |= {f"base_{name}" for name in (*others, "answer")}
    with path.open(encoding="utf-8-sig", newline="\n") as file, contextlib.suppress(ValueError, TypeError):
        if delimiter := _DELIMITERS.get(path.suffix.lower()):
            columns = [file.readline().strip().split(delimiter)]
        else:
            columns = [list(json.loads(line)) for line in file]
        return all(names[:4] == _FIRST_COLUMNS and set(names[4:]) <= others for names in columns)
    return False
