"""xlsx workbooks."""

import datetime
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from memtune.data.readers.tables import Columns, any_names, header_index, no_header, records
from memtune.data.rows import Row
from memtune.errors import UserError, first_line, listing, notice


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


def read_workbook(path: Path, sheet_name: str | None, columns: Columns) -> Iterator[Row]:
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
        is_header = columns.are_known
        if columns.may_be_any and all(header_index((row for _, row in cells(s)), is_header) is None for s in sheets):
            is_header = any_names(row for sheet in sheets for _, row in cells(sheet))
        usable = [s for s in sheets if header_index((row for _, row in cells(s)), is_header) is not None]
        usable = [sheet for sheet in usable if sheet.sheet_state == "visible"] or usable
        if not usable:
            raise no_header(str(path), next((row for _, row in cells(sheets[0]) if any(row)), []))
        if len(usable) > 1:
            names = listing(sheet.title for sheet in usable)
            raise UserError(f"{path} has data on several sheets: {names}. Choose one with dataset.name.")
        if len(sheets) > 1:
            notice(f"{path}: reading the sheet '{usable[0].title}'.")
        yield from records(full_rows(usable[0]), is_header)
    finally:
        book.close()
