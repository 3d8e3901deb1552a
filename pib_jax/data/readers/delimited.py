"""Tables of text, and CSV as spreadsheets save it: any delimiter, and titles above the header."""

import csv
import dataclasses
import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pib_jax.errors import UserError

_DELIMITERS = ",;\t|"
_TITLE_ROWS = 50  # How far down the header may be.


class Line(NamedTuple):
    number: int  # 0 in a file that has no lines to speak of.
    cells: list[str]  # Stripped. Empty ones at the end may be missing.

    def cell(self, column: int | None) -> str:
        return self.cells[column] if column is not None and column < len(self.cells) else ""


@dataclasses.dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    lines: list[Line]
    top: int = 0  # The number of the header's line.
    delimiter: str = ""
    pictures: tuple[int, ...] = ()  # The columns that hold the images themselves.

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.top}" if self.top else str(self.path)

    def lacks(self, column: str, otherwise: str = "") -> str:
        """A sentence about a column that the user named, or else one that was looked for."""
        shown = ", ".join(repr(name[:40]) for name in self.header[:12])
        wanted, more = f"is {column!r}" if column else otherwise, ", ..." * (len(self.header) > 12)
        return f"{self.place}: no header {wanted}; the columns are {shown}{more}."


def as_text(value: Any) -> str:
    """A list of one label is that label."""
    if isinstance(value, list) and len(value) < 2:
        value = value[0] if value else None
    return "" if value is None else str(value).strip()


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
