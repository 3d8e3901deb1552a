"""CSV and its kin, as spreadsheets save them: any delimiter, with title rows above the header."""

import csv
import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pib_jax.errors import UserError

_DELIMITERS = ",;\t|"
_TITLE_ROWS = 50  # How far down the header may be.


class Line(NamedTuple):
    number: int  # 0 in a file that has no lines to speak of.
    cells: list[str]  # Stripped. Empty ones at the end may be missing.

    def cell(self, column: int | None) -> str:
        return self.cells[column] if column is not None and column < len(self.cells) else ""


def lines_of(path: Path, text: str, delimiter: str, *, checked: bool = True) -> Iterator[Line]:
    """The rows that are not empty."""
    physical = io.StringIO(text).readlines()
    reader = csv.reader(physical, delimiter=delimiter, skipinitialspace=True)
    start = 0
    try:
        for row in reader:
            # A stray quote swallows the rows below it, and only strict parsing notices.
            if checked and reader.line_num > start + 1:
                spanned = physical[start : reader.line_num]
                list(csv.reader(spanned, delimiter=delimiter, skipinitialspace=True, strict=True))
            cells = [_unwrap(cell.strip()) for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Line(start + 1, cells)
            start = reader.line_num
    except csv.Error:
        if checked:
            raise UserError(
                f"{path}, line {start + 1}: a double quote is not closed. Close or remove it."
            ) from None


def top_lines(path: Path, text: str) -> dict[str, list[Line]]:
    """The rows among which the header must be, under each delimiter."""
    return {
        delimiter: list(
            itertools.islice(lines_of(path, text[:200_000], delimiter, checked=False), _TITLE_ROWS)
        )
        for delimiter in _DELIMITERS
    }


def _unwrap(cell: str) -> str:
    """`="007"` is how exports keep a spreadsheet from reading text as a number."""
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell
