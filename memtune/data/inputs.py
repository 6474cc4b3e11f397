"""A source's rows as they are to be tokenised, and a fingerprint of them for the token cache."""

import contextlib
import functools
import hashlib
import json
import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from memtune.config.schema import DatasetConfig
from memtune.data.editing import RowEditor, ToSample
from memtune.data.forms import detect_form, rename_columns
from memtune.data.readers.sources import Source
from memtune.data.readers.tables import Columns
from memtune.data.rows import BadRow, Row
from memtune.data.values import plain_name
from memtune.errors import UserError, first_line


class Inputs(NamedTuple):
    rows: Iterator[Row]
    fingerprint: str  # with the data set's settings, it changes whenever the rows would
    files: list[Path]
    column_names: list[str] | None  # those of the samples, or None if the rows are not samples


def _is_header(settings: DatasetConfig, editor: RowEditor, cells: list[str]) -> bool:
    row = {plain_name(cell): "" for cell in cells}
    if editor.template and editor.template.inputs:
        return bool(editor.template.inputs & row.keys())
    try:
        row |= dict.fromkeys(map(plain_name, settings.template or ()), "")
        return bool(detect_form(rename_columns(row, settings.columns), settings.form))
    except BadRow:
        return False


def _content_digest(value: Any) -> str:
    return hashlib.sha1(pickle.dumps(value)).hexdigest()


def _spool(rows: Iterator[Row], file: IO[bytes]) -> str:
    """Write the rows to a file, and return their digest."""
    digest = hashlib.sha1()
    for row in rows:
        try:
            pickle.dump(row, file)
            digest.update(json.dumps([row.value, str(row.folder)], default=_content_digest).encode())
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UserError(
                f"{row.where} holds a value that is not data ({first_line(error)}). Leave it out."
            ) from error
    return digest.hexdigest()


def _read_back(file: IO[bytes]) -> Iterator[Row]:
    file.seek(0)
    with contextlib.suppress(EOFError):
        while True:
            yield pickle.load(file)


@contextlib.contextmanager
def open_inputs(
    settings: DatasetConfig, python_rows: Any, to_sample: ToSample | None, folder: Path
) -> Iterator[Inputs]:
    """Files are known by their bytes. What the user's code returns can depend on anything, so it runs on every start,
    and its rows are known by their own digest. They wait in a nameless file in `folder`, and not in memory."""
    editor = RowEditor(settings, to_sample)
    source = Source(
        settings,
        Columns(functools.partial(_is_header, settings, editor), editor.runs_user_code, settings.columns),
        python_rows,
    )
    rows = editor.edit(source.rows())
    if source.python_rows is None and not editor.runs_user_code:
        yield Inputs(rows, source.fingerprint(), source.files, None)
        return
    with tempfile.TemporaryFile(dir=folder) as file:
        fingerprint = _spool(rows, file)
        yield Inputs(_read_back(file), fingerprint, source.files, editor.column_names)
