"""What a table's columns mean: by the user's word, by their names, or else by their content.

```csv
path,label,split
images/1.jpg,cat,train
images/2.jpg,dog,test
```

- The image's column has a header such as `path`, `file`, `filename` or `image`, or is the one
  column whose cells name images. `data.path_column` names another.
- The label's column has a header such as `label`, `class`, `category` or `target`. There may also
  be a column of 0 and 1 for each class. `data.label_column` names another, and without a header
  `data.label_column=2` is the second column.
- The split's column has a header such as `split` or `is_valid`. Without one, the split is that in
  the table's name, its folder's name or the images' folders. `data.split_column` names another, or
  `none`.
- The group's column has a header such as `group`, `patient_id` or `video_id`, in any table of the
  folder. `data.group` names another, or `none`.

Columns may come in any order and letter case, and others are ignored. Bare `path,label` rows need
no header.
"""

import dataclasses
import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pib_jax.data.readers import label_sets, numbers
from pib_jax.data.readers.column_cells import is_binary, is_marked, sample, truth, values_of
from pib_jax.data.readers.column_names import called, is_label_header, named
from pib_jax.data.readers.delimited import Line, Table
from pib_jax.data.readers.group_columns import GROUP_NAMES, group_column
from pib_jax.data.readers.inventory import doubt
from pib_jax.data.readers.rows import NO_VALUE
from pib_jax.data.readers.text import bare_name, split_name
from pib_jax.data.reading import NONE, SET, Reading, remark
from pib_jax.data.table import UNSPLIT
from pib_jax.errors import UserError

# The header of a column of truth values that marks the rows of one split.
_FLAG = re.compile(r"(is)?(train(?:ing)?|val(?:id|idation)?|test(?:ing)?)(?:image|set|data)?")
_NOT_KNOWN = re.compile(rf"{NO_VALUE.pattern}|na|unknown|unsure|-1([.,]0+)?", re.IGNORECASE)
_BOOKKEEPING = re.compile(
    r"(image|img|row|file)?(id|index|no|number)|unnamed\d*|k?fold|width|height|(note|remark|comment)s?"
)


class Columns(NamedTuple):
    path: int
    label: int | None
    one_hot: tuple[int, ...]  # In place of `label`: a column for each class.
    split: int | None
    group: int | None
    # If any number of `one_hot` may be marked, what each of their cells means. None is unknown.
    meanings: dict[str, bool | None] | None = None

    @property
    def labelled(self) -> bool:
        return self.label is not None or bool(self.one_hot)


def find_columns(
    table: Table, reading: Reading, names_image: Callable[[str], bool], split: str
) -> Columns | None:
    """None if no column names images. `split` is the one that the table's own name gives."""
    embedded = len(table.pictures) == 1 and not reading.path_column
    path = table.pictures[0] if embedded else _one(table, "path", reading)
    if path is None and not reading.path_column:
        path = _column_of_images(table, names_image)
    if path is None:
        return None
    # A class may be called `target` or `person`, and that gives its column of marks no role.
    marks = [] if reading.label_column else _marks(table, path)
    aside = {*marks, *_legend(table, path)}
    header = ["" if column in aside else name for column, name in enumerate(table.header)]
    rest = dataclasses.replace(table, header=header)
    label = _one(rest, "label", reading)
    guessed = label is not None and not reading.label_column
    if guessed and reading.form == SET and _holds_marks(table, label or 0):
        label = None  # It is one of the labels.
    splits = _split_column(rest, reading, {path, label}, split)
    if label is None and reading.only_tables and not reading.label_column:
        label = _lone_numbers(table, reading, {path, splits})
    group = group_column(rest, reading, {path, label, splits}, label)
    others = [i for i, name in enumerate(table.header) if name and i not in (path, splits, group)]
    if label is None and (several := _several_marks(table, reading, others)):
        return Columns(path, None, several, splits, group, _meanings(table, several))
    one_hot = label is None and not reading.label_column and _are_one_hot(table, others)
    if marks and label is None and not one_hot:  # They were only one fact among others.
        label = _one(table, "label", reading)
    if label is not None and not reading.label_column:
        _remark_on_rival(rest, label)
    return Columns(path, label, tuple(others) if one_hot else (), splits, group)


def _lone_numbers(table: Table, reading: Reading, taken: set[int | None]) -> int | None:
    """The only column that is left, such as `grams` or `severity`, if it holds numbers."""
    left = [
        column
        for column, key in enumerate(map(bare_name, table.header))
        if key and column not in {*taken, *called(table.header, reading.group)}
        if not GROUP_NAMES.fullmatch(key) or is_binary(table, column)
    ]
    left = [column for column in left if not _is_bookkeeping(table, column, len(left))]
    if len(left) != 1 or reading.form == SET:
        return None
    cells = [cell for line in table.lines if not _NOT_KNOWN.fullmatch(cell := line.cell(left[0]))]
    return left[0] if numbers.are_numbers(cells) else None


def _is_bookkeeping(table: Table, column: int, columns: int) -> bool:
    """By itself, a `height` is a measurement of what the image shows."""
    key = bare_name(table.header[column])
    return bool(_BOOKKEEPING.fullmatch(key)) and (columns > 1 or key not in ("width", "height"))


def _several_marks(table: Table, reading: Reading, others: list[int]) -> tuple[int, ...]:
    """The columns of marks, if an image may have any number of those.

    Unasked, it takes a table that has nothing else, since another column could be the label.
    """
    if given := reading.label_column:
        listed = [called(table.header, name.strip()) for name in given.split(",")]
        if len(listed) > 1 and all(listed):
            return tuple(found[0] for found in listed)
        if not reading.optional:
            return ()
    found = [column for column in others if _holds_marks(table, column)]
    others = [
        column
        for column in others
        if column in found
        or (any(values_of(table, column)) and not _is_bookkeeping(table, column, 2))
    ]
    if reading.form == SET:
        if found and (rest := [repr(table.header[i]) for i in others if i not in found]):
            remark(
                f"{table.place}: {', '.join(rest)} holds no marks, and is not taken for a label."
            )
        return tuple(found)
    if reading.form or not reading.only_tables or found != others or len(found) < 2:
        return ()
    meanings = _meanings(table, found)
    rows = ([meanings.get(line.cell(column)) for column in found] for line in table.lines)
    unusual = sum(row.count(True) != 1 or None in row for row in rows)
    return tuple(found) if label_sets.are_many(unusual, len(table.lines)) else ()


def _holds_marks(table: Table, column: int) -> bool:
    """In most of its filled cells, so that a slip is reported and does not lose the column."""
    cells = [cell for line in table.lines if (cell := line.cell(column))]
    slips = sum(is_marked(cell) is None and not _NOT_KNOWN.fullmatch(cell) for cell in cells)
    return slips < min(0.1 * len(table.lines), 0.5 * len(cells))


def _meanings(table: Table, columns: Sequence[int]) -> dict[str, bool | None]:
    """A table says "absent" in one way: by a 0 if it has any, or else by -1, a dash or nothing."""
    cells = set().union(*(values_of(table, column) for column in columns))
    meanings = {cell: is_marked(cell) for cell in cells if cell and is_marked(cell) is not None}
    gaps = {cell for cell in cells if _NOT_KNOWN.fullmatch(cell)}
    absent = set()
    if False not in meanings.values():
        absent = {cell for cell in gaps if re.fullmatch(r"-1\S*|[-–—]", cell)} or {""}
    return meanings | {cell: False if cell in absent else None for cell in gaps}


def _marks(table: Table, path: int) -> list[int]:
    """The columns of 0 and 1, if there are three or more and nearly every row has a 1 in one."""
    found = [
        column
        for column, name in enumerate(table.header)
        if name and column != path and not _flag(name, prefixed=True) and is_binary(table, column)
    ]
    lines = sample(table.lines)
    single = sum(sum(bool(truth(line.cell(c))) for c in found) == 1 for line in lines)
    return found if len(found) > 2 and single >= max(0.9 * len(lines), 2 * len(found)) else []


def _legend(table: Table, path: int) -> list[int]:
    """A short list of classes, beyond an empty column to the right of the table."""
    width = len(table.header)
    gaps = (i for i in range(path, width) if not table.header[i] and values_of(table, i) == {""})
    return [
        column
        for column in range(next(gaps, width), width)
        if is_label_header(table.header[column])
        and not any(line.cell(column) for line in table.lines[len(table.lines) // 2 :])
    ]


def _remark_on_rival(table: Table, label: int) -> None:
    """A column that only numbers the same classes is no rival."""
    name = table.header[label]
    for column, rival in enumerate(table.header):
        if is_label_header(rival) and len(values := values_of(table, column)) > 1:
            pairs = {(line.cell(label), line.cell(column)) for line in table.lines}
            if len(pairs) > min(len(values), len(values_of(table, label))):
                remark(
                    f"{table.path}: the labels were taken from {name!r}, and {rival!r} differs. "
                    "Name the right one as data.label_column."
                )


def _one(table: Table, role: str, reading: Reading) -> int | None:
    return _only(table, role, named(table.header, role, reading))


def _only(table: Table, role: str, columns: list[int]) -> int | None:
    """Several columns with a claim to one role are refused."""
    if len(columns) > 1:
        names = " and ".join(repr(table.header[column]) for column in columns)
        raise UserError(
            f"{table.place}: the columns {names} could each be the {role}. "
            f"Name one as data.{role}_column."
        )
    return columns[0] if columns else None


def _column_of_images(table: Table, names_image: Callable[[str], bool]) -> int | None:
    """Labels from 0 to 9 may also name the images 0.jpg to 9.jpg, but they repeat."""
    found, lines = list(table.pictures), sample(table.lines)
    for column in () if found else range(len(table.header)):
        values = {line.cell(column) for line in lines} - {""}
        # A column without a name is a data frame's index.
        if table.header[column] and 2 * sum(map(names_image, values)) > len(lines):
            found.append(column)
    # Row numbers may happen to name images too.
    words = [i for i in found if not all(line.cell(i).isdecimal() for line in lines)]
    return _only(table, "path", words or found)


def _are_one_hot(table: Table, columns: list[int]) -> bool:
    """A 0 or a 1 in most cells of every column, and a 1 in most rows; or one tick in each row."""
    rows = (tuple(is_marked(line.cell(column)) for column in columns) for line in table.lines)
    ticks = list(itertools.takewhile(lambda row: None not in row and row.count(True) == 1, rows))
    if len(ticks) == len(table.lines) and len(set(ticks)) == len(columns) > 1:
        return True
    others = (sum(truth(line.cell(column)) is None for line in table.lines) for column in columns)
    if len(columns) < 2 or any(2 * count >= len(table.lines) for count in others):
        return False
    marked = sum(any(truth(line.cell(column)) for column in columns) for line in table.lines)
    return 2 * marked > len(table.lines)


def _split_column(table: Table, reading: Reading, taken: set[int | None], split: str) -> int | None:
    column = _one(table, "split", reading)
    if column is not None:
        return column if any(values_of(table, column)) else None
    if reading.split_column == NONE:
        return None
    flags = [i for i, name in enumerate(table.header) if _flag(name, prefixed=True)]
    if flags and split not in ("val", "test"):
        return _only(table, "split", flags)
    column = column_of_splits(table.lines, taken)
    if column is not None:
        name = repr(table.header[column]) if column < len(table.header) else f"number {column + 1}"
        remark(
            f"{table.path}: the column {name} holds only names of splits, so it was taken for the "
            f"split. Confirm that with data.split_column, or set that key to {NONE}."
        )
    elif split == UNSPLIT:
        for other, name in enumerate(table.header):
            if other not in taken and _hints_at_splits(table, other):
                doubt(
                    f"{table.path}: the column {name!r} may give the splits. Name it as "
                    f"data.split_column, or set that key to {NONE}."
                )
    return column


def _hints_at_splits(table: Table, column: int) -> bool:
    if _flag(table.header[column]):
        return is_binary(table, column)
    values = values_of(table, column)
    return len(values) < 6 and "train" in map(split_name, values)


def _flag(header: str, prefixed: bool = False) -> str | None:
    """The split that a header such as `is_valid` marks."""
    match = _FLAG.fullmatch(bare_name(header))
    return split_name(match[2]) if match and (match[1] or not prefixed) else None


def column_of_splits(lines: Sequence[Line], taken: set[int | None]) -> int | None:
    """The first other column that holds only split names, whatever its header says."""
    for column in range(max(len(line.cells) for line in lines)):
        values = {line.cell(column) for line in lines} - {""}
        if column not in taken and values and all(map(split_name, values)):
            return column
    return None


def split_of_cell(header: str, cell: str) -> str | None:
    if (marked := _flag(header)) and (mark := truth(cell)) is not None:
        return marked if mark else "test" if marked == "train" else "train"
    return split_name(cell)
