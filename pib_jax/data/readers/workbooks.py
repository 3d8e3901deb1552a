"""The sheets of an Excel or OpenDocument workbook, as lines of text."""

from pathlib import Path
from typing import Any

import python_calamine as calamine

from pib_jax.data.readers.delimited import Line
from pib_jax.errors import UserError


def is_workbook(path: Path) -> bool:
    """By its start, since a text file may be named .xls, and a workbook .csv."""
    try:
        with path.open("rb") as file:
            return file.read(4) in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
    except OSError:
        return False


def read_sheets(path: Path) -> dict[str, list[Line]]:
    """The visible sheets that are not empty. A formula gives the value that was saved with it."""
    try:
        with path.open("rb") as file, calamine.CalamineWorkbook.from_filelike(file) as book:
            sheets = {
                sheet.name: _lines(book, sheet.name, merges=path.suffix.lower() != ".ods")
                for sheet in book.sheets_metadata
                if sheet.visible == calamine.SheetVisibleEnum.Visible
                and sheet.typ == calamine.SheetTypeEnum.WorkSheet
            }
    except calamine.PasswordError:
        raise UserError(f"{path} has a password. Save it without one.") from None
    except (calamine.CalamineError, OSError) as error:
        raise UserError(
            f"{path} is damaged, or is not a workbook ({error}). Save it again."
        ) from None
    if not any(sheets.values()):
        raise UserError(f"{path} is empty.")
    return {name: lines for name, lines in sheets.items() if lines}


def _lines(book: calamine.CalamineWorkbook, name: str, merges: bool) -> list[Line]:
    sheet = book.get_sheet_by_name(name, load_merged_cells=merges)
    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    # A cell that is merged downwards speaks for each of its rows.
    for (top, left), (bottom, _) in (sheet.merged_cell_ranges or ()) if merges else ():
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    margin = sheet.start[1] if sheet.start else 0
    lines = (Line.of(number, map(_text, row[margin:])) for number, row in enumerate(rows, 1))
    return [line for line in lines if line.cells]


def _text(value: object) -> str:
    """Every number is a float, of which a spreadsheet shows fifteen digits."""
    if isinstance(value, calamine.CellError):
        return value.value
    return f"{value:.15g}" if isinstance(value, float) else str(value).strip()
