"""Tables of text, and CSV as spreadsheets save it: any delimiter, and titles above the header."""

import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pib_jax.errors import UserError

_DELIMITERS = ",;\t|"
SPACES = ("  ", " ")
"""The delimiters of aligned columns: two spaces or more, and any number."""
_QUOTED = re.compile("['\u2018“„«](.+)['\u2019”“»]")
_AS_TEXT = re.compile(r"""="(.*)"|'(\d+|\s*[=+\-@\uff1d\uff0b\uff0d\uff20].*)""", re.DOTALL)
TITLE_ROWS = 50  # How far down the header may be.


class Line(NamedTuple):
    number: int  # 0 in a file that has no lines to speak of.
    cells: list[str]  # Stripped. Empty ones at the end may be missing.

    @classmethod
    def of(cls, number: int, values: Iterable[str]) -> "Line":
        cells = list(values)
        while cells and not cells[-1]:
            cells.pop()
        return cls(number, cells)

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
    sheet: str = ""
    guessed: bool = False  # Whether its encoding was.
    has_gaps: bool = False  # Whether an empty label marks an image that nobody has labelled.

    @property
    def place(self) -> str:
        return self.at(self.top)

    @property
    def is_from_check(self) -> bool:
        """Whether it has the columns of the `images.csv` that `pib check` writes."""
        return self.header[:4] == ["path", "label", "split", "group"]

    @property
    def is_from_suggest(self) -> bool:
        return "modelguess" in (re.sub(r"[\W_]", "", name.lower()) for name in self.header)

    def with_lines(self, lines: list[Line]) -> "Table":
        return dataclasses.replace(self, lines=lines)

    def at(self, line: int) -> str:
        return place_in(self.path, line, self.sheet)

    def lacks(self, column: str, otherwise: str = "") -> str:
        """A sentence about a column that the user named, or else one that was looked for."""
        shown = ", ".join(repr(name[:40]) for name in self.header[:12])
        wanted, more = f"is {column!r}" if column else otherwise, ", ..." * (len(self.header) > 12)
        return f"{self.place}: no header {wanted}; the columns are {shown}{more}."


def place_in(path: Path, line: int, sheet: str = "") -> str:
    file = f"{path}, sheet {sheet!r}" if sheet else str(path)
    return f"{file}, {'row' if sheet else 'line'} {line}" if line else file


def as_text(value: Any) -> str:
    """A list of one label is that label."""
    if isinstance(value, list) and len(value) < 2:
        value = value[0] if value else None
    return "" if value is None else str(value).strip()


def lines_of(path: Path, text: str, delimiter: str, *, checked: bool = True) -> Iterator[Line]:
    """The rows that are not empty."""
    if delimiter in SPACES:
        gaps = rf'("[^"\n]*")|{delimiter}+'
        text = re.sub(gaps, lambda gap: gap[1] or "\t", re.sub("(?m)^ +", "", text))
        delimiter = "\t"
    physical = io.StringIO(text).readlines()
    reader = csv.reader(physical, delimiter=delimiter, skipinitialspace=True)
    start = 0
    try:
        for row in reader:
            # A stray quote swallows the rows below it, and only strict parsing notices.
            if checked and reader.line_num > start + 1:
                spanned = physical[start : reader.line_num]
                list(csv.reader(spanned, delimiter=delimiter, skipinitialspace=True, strict=True))
            if (line := Line.of(start + 1, _unwrapped([cell.strip() for cell in row]))).cells:
                yield line
            start = reader.line_num
    except csv.Error:
        if checked:
            raise UserError(
                f"{path}, line {start + 1}: a double quote is not closed. Close or remove it."
            ) from None


def top_lines(
    path: Path, text: str, delimiters: Iterable[str] = _DELIMITERS
) -> dict[str, list[Line]]:
    """The rows among which the header must be, under each delimiter."""
    return {
        delimiter: list(
            itertools.islice(lines_of(path, text[:200_000], delimiter, checked=False), TITLE_ROWS)
        )
        for delimiter in delimiters
    }


def resplit(path: Path, line: Line, width: int, names_image: Callable[[str], bool]) -> Line:
    """A row that was typed with another delimiter, or into one cell."""
    if len(line.cells) == 1 < width and not names_image(line.cells[0]):
        for row, *_ in filter(None, top_lines(path, line.cells[0]).values()):
            if 1 < len(row.cells) <= width and any(map(names_image, row.cells)):
                return Line(line.number, row.cells)
    return line


def unquoted(name: str) -> str:
    """Without the single or curly quotes around it."""
    return match[1] if (match := _QUOTED.fullmatch(name)) else name


def _unwrapped(cells: list[str]) -> Iterator[str]:
    """`="007"` and `'007` keep a spreadsheet from reading text as a number or a formula."""
    quotes = bool(cells) and unquoted(cells[0]) != cells[0]
    for cell in map(unquoted, cells) if quotes else cells:
        yield match[2] or match[1] if (match := _AS_TEXT.fullmatch(cell)) else cell
