"""CSV, TSV and xlsx files. Every cell is text, exactly as written: `NA`, `None` and `007` stay what they are."""

import csv
import datetime
import itertools
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from memtune.data.rows import MAX_ROW_CHARACTERS, BadRow, Row
from memtune.errors import UserError, first_line, listing, notice

IsHeader = Callable[[list[str]], bool]
_HEADER_WITHIN = 30  # rows
_DELIMITERS = ",\t;|"


def _no_header(name: str, first: list[str]) -> UserError:
    if not first:
        return UserError(f"{name} is empty. Export it again.")
    return UserError(
        f"{name}: no row near the top names columns that memtune knows; the first has {listing(map(repr, first))}. "
        "Map yours, as in dataset.columns='{instruction: MY_QUESTION, output: MY_ANSWER}'."
    )


def _filled(cells: list[str]) -> int:
    return len([cell for cell in cells if cell.strip()])


def _any_names(top: Iterable[list[str]]) -> IsHeader:
    """For columns that only the user's code knows: the header is the first row that is more than a title."""
    needed = 2 if any(_filled(cells) > 1 for cells in itertools.islice(top, _HEADER_WITHIN)) else 1
    return lambda cells: _filled(cells) >= needed


def _likeliest_delimiter(top: list[str]) -> str | None:
    """The one that cuts the most rows, and at least half of them, into the same number of cells."""
    scores = {}
    for delimiter in _DELIMITERS:
        widths = [len(cells) for cells in csv.reader(top, delimiter=delimiter) if cells]
        for width, rows in Counter(widths).most_common(1):
            if width > 1 and 2 * rows >= len(widths):
                scores[delimiter] = rows / len(widths), width
    return max(scores, key=scores.__getitem__, default=None)


def _header_index(top: Iterable[list[str]], is_header: IsHeader) -> int | None:
    """A lone cell such as `text` may be data, so it makes no header under a row that is as full as its own."""
    fullest = 0
    for index, cells in enumerate(itertools.islice(top, _HEADER_WITHIN)):
        filled = _filled(cells)
        if is_header(cells) and not (1 < filled <= fullest and any(is_header([cell]) for cell in cells)):
            return index
        fullest = max(fullest, filled)
    return None


def _records(lines: Iterable[tuple[str, list[str]]], is_header: IsHeader) -> Iterator[Row]:
    """Rows under the header. Titles above it, empty rows and repeats of it are passed over."""
    header: list[str] | None = None
    for where, cells in lines:
        if header is None:
            if is_header(cells):
                header = cells
                names = [cell.strip().lower() for cell in cells if cell.strip()]
                if len(set(names)) < len(names):
                    raise UserError(f"{where}: two columns are named '{max(names, key=names.count)}'. Rename one.")
        elif cells == header or not any(cell.strip(" \t\x1a\ufeff") for cell in cells):
            continue
        elif any(cell.strip() for cell in cells[len(header) :]):
            problem = f"it has {len(cells)} cells under {len(header)} columns. Put quotes around text with a separator"
            yield Row(where, BadRow(problem))
        else:  # a short row lacks its last columns, which matters only if they are needed
            yield Row(where, {column: cell for column, cell in zip(header, cells, strict=False) if column.strip()})


def read_delimited(file: IO[str], name: str, is_header: IsHeader | None) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    top = [line for line in (file.readline(1 << 16) for _ in range(_HEADER_WITHIN)) if line]
    file.seek(0)
    delimiters = _DELIMITERS
    if is_header is None:
        delimiters = _likeliest_delimiter(top) or "\0"
        is_header = _any_names(csv.reader(top, delimiter=delimiters))
    for (skipped, line), delimiter in itertools.product(enumerate(top), delimiters):
        options: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}
        if not is_header(header := next(csv.reader([line], **options), [])):
            continue
        if _header_index((next(csv.reader([row], **options), []) for row in top), is_header) != skipped:
            continue
        if len(header) == 1:  # one column: the separator is unknown, and must not split the text
            if any(is_header(next(csv.reader([line], delimiter=other))) for other in delimiters if other in line):
                continue
            options["delimiter"] = "\0"
        # In a TSV file quotes are often just text. They are quoting only if the whole file reads that way.
        if delimiter == "\t" and not _reads_strictly(file, options):
            options["quoting"] = csv.QUOTE_NONE
        return _records(_cells(file, name, skipped, options), is_header)
    raise _no_header(name, next(csv.reader(line for line in top if line.strip()), []))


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


def _cell_text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, int | float):
        if set(cell.number_format) == {"0"} and value == int(value):  # shown with leading zeros
            return f"{int(value):0{len(cell.number_format)}d}"
        return f"{value * 100:.15g}%" if "%" in cell.number_format else f"{value:.15g}"
    return str(value).replace("_x000D_", "").replace("\r\n", "\n")


def read_workbook(path: Path, sheet_name: str | None, is_header: IsHeader | None) -> Iterator[Row]:
    import openpyxl

    def cells(sheet: Any) -> Iterator[tuple[str, list[str]]]:
        sheet.reset_dimensions()  # some programs write a wrong size
        for number, row in enumerate(sheet.iter_rows(), 1):
            texts = [_cell_text(cell) for cell in row]
            yield f"{path}, sheet {sheet.title}, row {number}", texts

    def full_rows(sheet: Any) -> Iterator[tuple[str, list[str]]]:
        """A workbook leaves out the empty cells at a row's end."""
        width = 0
        for where, texts in cells(sheet):
            width = max(width, len(texts))
            yield where, texts + [""] * (width - len(texts))

    try:
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, OSError, ValueError) as error:
        raise UserError(f"{path} is not an xlsx workbook ({first_line(error)}). Save it again as one.") from error
    try:
        if sheet_name and sheet_name not in book.sheetnames:
            raise UserError(
                f"{path} has no sheet '{sheet_name}'. Set dataset.name to one of: {listing(book.sheetnames)}."
            )
        sheets = [book[sheet_name]] if sheet_name else book.worksheets
        is_header = is_header or _any_names(row for sheet in sheets for _, row in cells(sheet))
        usable = [s for s in sheets if _header_index((row for _, row in cells(s)), is_header) is not None]
        usable = [sheet for sheet in usable if sheet.sheet_state == "visible"] or usable
        if not usable:
            raise _no_header(str(path), next((row for _, row in cells(sheets[0]) if any(row)), []))
        if len(usable) > 1:
            names = listing(sheet.title for sheet in usable)
            raise UserError(f"{path} has data on several sheets: {names}. Choose one with dataset.name.")
        if len(sheets) > 1:
            notice(f"{path}: reading the sheet '{usable[0].title}'.")
        yield from _records(full_rows(usable[0]), is_header)
    finally:
        book.close()
