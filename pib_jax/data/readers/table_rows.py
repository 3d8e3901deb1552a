"""From a table's lines to rows of an image and its label.

- Titles above the header, empty rows, repeated headers and comments that start with `#` are
  skipped. So are totals and notes, with a warning. A repeated row counts once.
- A path is absolute, or relative to the table or to an `images` folder beside it. Backslashes and
  another letter case work. If most paths lead nowhere, the images are found by name anywhere under
  the folder, with or without the extension and leading zeros.
- A label is a name of up to 1,000 characters, or a number. `7`, `07` and `7.0` are one class. So
  are `Cat` and `cat`, except in names of one or two letters and in symbols.

These mistakes stop the run, and the error names the file and the line: an empty label, or a mark
such as `N/A` or `#REF!`; two labels for one image where nearly all others have one; a name that
fits two images; more cells than the header has; an unclosed quote; and a class that appears only
outside `train`.
"""

import collections
import itertools
import re
from collections.abc import Callable
from pathlib import Path

from pib_jax.data.images import IMAGE_SUFFIXES
from pib_jax.data.readers import label_sets
from pib_jax.data.readers.column_cells import is_marked
from pib_jax.data.readers.columns import Columns, split_of_cell
from pib_jax.data.readers.delimited import SPACES, Line, Table
from pib_jax.data.readers.group_columns import group_of_cell
from pib_jax.data.readers.inventory import doubt
from pib_jax.data.readers.rows import Row
from pib_jax.data.readers.text import bare_name, split_name, tidy, why_illegible
from pib_jax.data.reading import remark
from pib_jax.errors import UserError

NO_LABEL = "\0"
"""The label of a row that is meant to have none."""
_MOST_NOTES = 50
_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
_FILE = re.compile(rf"({_SUFFIX})$|^\S+({_SUFFIX})\b", re.IGNORECASE)
_TOTAL = re.compile(r"(\w+ )?((sub-?)?totals?|sum|count)\b\D*", re.IGNORECASE)


def without_totals(
    table: Table, columns: Columns, names_image: Callable[[str], bool]
) -> list[Line]:
    """Without sums, headings, and notes at the head or foot. A missing image's row stays."""
    lines = table.lines

    def is_no_file(line: Line) -> bool:
        cell = line.cell(columns.path)
        return not (_FILE.search(cell) or names_image(cell))

    if columns.path in table.pictures or all(map(is_no_file, lines)):
        return lines
    head, foot = (len(list(itertools.takewhile(is_no_file, way))) for way in (lines, lines[::-1]))
    width = min(2, len(table.header))
    body = [line for line in lines[head : len(lines) - foot] if len(line.cells) >= width]
    labels = collections.Counter(filter(None, (line.cell(columns.label) for line in body)))
    forms = {_form(line.cell(columns.path)) for line in body}

    def is_note(line: Line) -> bool:
        name, label = line.cell(columns.path), line.cell(columns.label)
        if (name and _form(name) in forms) or (len(line.cells) == 1 and split_name(name)):
            return False
        if label in labels:  # Only with the class's count.
            return str(labels[label]) in line.cells[(columns.label or 0) + 1 :]
        return bool(name) or not re.search(r"[^\W\d]", label)

    kept: list[Line] = []
    dropped: list[Line] = []
    for n, line in enumerate(lines):
        total = _TOTAL.fullmatch(next(filter(None, line.cells), "")) and is_no_file(line)
        outer = not head <= n < len(lines) - foot and head + foot <= _MOST_NOTES
        heading = len(line.cells) < width and line.cell(columns.path) and is_no_file(line)
        (dropped if total or ((outer or heading) and is_note(line)) else kept).append(line)
    if dropped:
        shown = " ".join(dropped[0].cells).strip()[:40]
        remark(
            f"{table.at(dropped[0].number)}: skipped {len(dropped):,} row(s) of totals or notes, "
            f"such as {shown!r}."
        )
    return kept


def _form(name: str) -> str:
    """Equal for ids of one series, be they numbers or hashes."""
    return re.sub(r"[0-9a-f]*\d[0-9a-f]*", "0", name.casefold())


def read_row(
    table: Table, columns: Columns, n: int, split: str, find: Callable[[Line], str]
) -> Row:
    line, header = table.lines[n], table.header
    place = table.at(line.number) if line.number else f"{table.path}, row {n + 1}"
    if table.delimiter:
        _check_width(table, line, max(len(header), 1 + (columns.split or 0)), place)
    if not (written := line.cell(columns.path)):
        raise UserError(f"{place}: the path is missing. Fill it in, or remove the row.")
    label = _marked_label(table, columns, line, place) or tidy(line.cell(columns.label))
    if not label and columns.label is not None and _has_gaps(table, columns):
        label = NO_LABEL
    elif columns.split is not None:
        value = line.cell(columns.split)
        if not (named_split := split_of_cell(Line(0, header).cell(columns.split), value)):
            raise UserError(f"{place}: the split is {value!r}. Write train, val or test.")
        split = named_split
    embedded = header[columns.path] if columns.path in table.pictures else ""
    path, group = written if embedded else find(line), group_of_cell(line.cell(columns.group))
    if table.guessed:  # A path that leads to a file was read rightly.
        unproven = "" if written.isascii() or Path(path).is_file() else written
        if problem := why_illegible(label) or why_illegible(unproven):
            doubt(f"{place}: {problem}")
    return Row(path, label, split, table.path, line.number or None, group, embedded, table.sheet)


def _check_width(table: Table, line: Line, width: int, place: str) -> None:
    """Between spaces, an empty cell would move those after it. A note may stand beyond a gap."""
    if line.cell(width) or (table.delimiter in SPACES and len(line.cells) < width):
        raise UserError(
            f"{place}: {len(line.cells)} cells, where the first row has {len(table.header)}. Name "
            f"every column, and put a value that contains {table.delimiter!r} in double quotes."
        )


def _has_gaps(table: Table, columns: Columns) -> bool:
    """Whether a program wrote the table, and left out the labels that it did not have: Label
    Studio, `pib check` or `pib suggest`. In a person's own table, an empty cell may mean "as
    above", or "no defect"."""
    is_choice = bare_name(table.header[columns.label or 0]) == "choice"
    return table.has_gaps or table.is_from_check or table.is_from_suggest or is_choice


def _marked_label(table: Table, columns: Columns, line: Line, place: str) -> str:
    header = table.header
    for column in columns.one_hot:
        cell = line.cell(column)
        if cell not in columns.meanings if columns.meanings else is_marked(cell) is None:
            raise UserError(
                f"{place}: {header[column]!r} is {line.cell(column)!r}. If each column is a class, "
                "write 0 or 1; if not, name the one with the labels as data.label_column."
            )
    if meanings := columns.meanings:
        names = (label_sets.check_name(tidy(header[c]), table.place) for c in columns.one_hot)
        marks = [meanings[line.cell(column)] for column in columns.one_hot]
        known = any(mark is not None for mark in marks)
        return label_sets.as_text(dict(zip(names, marks, strict=True))) if known else NO_LABEL
    marked = [tidy(header[column]) for column in columns.one_hot if is_marked(line.cell(column))]
    if len(marked) > 1:
        raise UserError(
            f"{place}: both {marked[0]!r} and {marked[1]!r} are marked. If an image may have "
            "several labels, set data.target=multilabel."
        )
    return marked[0] if marked else ""
