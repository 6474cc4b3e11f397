"""CSV and TSV files."""

import csv
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

from memtune.data.readers.tables import HEADER_WITHIN, Columns, IsHeader, any_names, header_index, no_header, records
from memtune.data.rows import MAX_ROW_CHARACTERS, Row
from memtune.errors import UserError

_DELIMITERS, _SAMPLE_LINES = ",\t;|", 500


def _guess_layout(lines: list[str]) -> tuple[str, IsHeader]:
    """For a table with unknown names. Its separator cuts most rows into one number of cells, and its header is the first
    of those rows. If several separators do, the one whose header comes first wins."""
    layouts = {}
    for delimiter in _DELIMITERS:
        widths = [len(cells) for cells in csv.reader(lines, delimiter=delimiter) if cells]
        for width, rows in Counter(widths).most_common(1):
            if width > 1 and 2 * rows >= len(widths):
                layouts[delimiter, width] = widths.index(width), -rows / len(widths), -width
    if not layouts:
        return "\0", any_names([])
    delimiter, width = min(layouts, key=layouts.__getitem__)
    is_more_than_a_title = any_names(csv.reader(lines, delimiter=delimiter))
    return delimiter, lambda cells: len(cells) >= width and is_more_than_a_title(cells)


def read_delimited(file: IO[str], name: str, columns: Columns) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = [line for line in (file.readline(1 << 16) for _ in range(_SAMPLE_LINES)) if line]
    file.seek(0)
    top = lines[:HEADER_WITHIN]
    rows = _under_header(file, name, top, _DELIMITERS, columns.are_known)
    if rows is None and columns.may_be_any:
        rows = _under_header(file, name, top, *_guess_layout(lines))
    if rows is None:
        raise no_header(name, next(csv.reader(line for line in top if line.strip()), []))
    return rows


def _under_header(
    file: IO[str], name: str, top: list[str], delimiters: str, is_header: IsHeader
) -> Iterator[Row] | None:
    for (skipped, line), delimiter in itertools.product(enumerate(top), delimiters):
        options: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}
        if not is_header(header := next(csv.reader([line], **options), [])):
            continue
        if header_index((next(csv.reader([row], **options), []) for row in top), is_header) != skipped:
            continue
        if len(header) == 1:  # one column: the separator is unknown, and must not split the text
            if any(is_header(next(csv.reader([line], delimiter=other))) for other in delimiters if other in line):
                continue
            options["delimiter"] = "\0"
        # In a TSV file quotes are often just text. They are quoting only if the whole file reads that way.
        if delimiter == "\t" and not _reads_strictly(file, options):
            options["quoting"] = csv.QUOTE_NONE
        return records(_cells(file, name, skipped, options), is_header)
    return None


def _reads_strictly(file: IO[str], options: dict[str, Any]) -> bool:
    try:
        return all(True for _ in csv.reader(file, strict=True, **options))
    except csv.Error:
        return False
    finally:
        file.seek(0)


def _cells(file: IO[str], name: str, skipped: int, options: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    reader, line = csv.reader(itertools.islice(file, skipped, None), strict=True, **options), skipped + 1
    try:
        for cells in reader:
            yield f"{name}, line {line}", cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{name}, line {line}: {error}. Check the quotes in the row that starts there.") from error
