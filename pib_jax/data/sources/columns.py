"""What a table's columns mean: by the user's word, by their names, or else by their content."""

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from pib_jax.data.reading import FOLDERS, NONE, Reading, remark
from pib_jax.data.sources.delimited import Line
from pib_jax.data.sources.text import fold, split_name, whole_number
from pib_jax.errors import UserError

if TYPE_CHECKING:
    from pib_jax.data.sources.tables import Table

# Headers without case, spaces or punctuation. An earlier tier wins over a later one.
_HEADERS = {
    "path": (
        "path",
        "paths filepath filepaths imagepath imgpath relativepath",
        "file filename filenames fname image images img imagefile imagename imagefilename",
    ),
    "label": (
        "label",
        "labels class classes classname classlabel labelname category target",
        "classid labelid categoryid classindex species",
        "choice",
    ),
    "split": ("split", "splits subset partition"),
}
_FIRST_EDITION_TIERS = 3
# The widest first: a patient has lesions, and a video has frames.
_GROUPS = re.compile(
    r"(group|patient|subject|person|participant|specimen)(id|no|number)?"
    r"|(case|study|lesion|slide|part|video|sequence|session)(id|no|number)|serial(no|number)?"
)
_GROUP_ORDER = ("group", "patient", "subject", "person", "participant", "specimen", "case", "study")
# A column of truth values, and the splits of its true and false rows.
_FLAGS = {
    **dict.fromkeys(["isvalid", "isval", "isvalidation"], ("val", "train")),
    **dict.fromkeys(["istrain", "istraining"], ("train", "test")),
    "istest": ("test", "train"),
}
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_SAMPLE = 50


class Columns(NamedTuple):
    path: int
    label: int | None
    one_hot: tuple[int, ...]  # In place of `label`: a column for each class.
    split: int | None
    group: int | None

    @property
    def labelled(self) -> bool:
        return self.label is not None or bool(self.one_hot)


def header_key(cell: str) -> str:
    return re.sub(r"[\W_]", "", fold(cell))


def named(header: Sequence[str], role: str, reading: Reading) -> list[int]:
    """The columns whose names give them this role."""
    keys = list(map(header_key, header))
    if given := getattr(reading, f"{role}_column"):
        found = called(header, given)
        if found or not (reading.optional or given == FOLDERS):
            return found
    tiers = _HEADERS[role][: _FIRST_EDITION_TIERS if reading.first_edition else None]
    matches = ([i for i, key in enumerate(keys) if key in tier.split()] for tier in tiers)
    return next(filter(None, matches), [])


def called(header: Sequence[str], name: str) -> list[int]:
    """Case and spacing may differ, unless the name could be a regular expression."""
    exact = [i for i, cell in enumerate(header) if cell == name]
    if exact or not header_key(name) or re.search(r"[\\^$*+?\[{|]", name):
        return exact
    return [i for i, cell in enumerate(header) if header_key(cell) == header_key(name)]


def sample(lines: Sequence[Line]) -> Sequence[Line]:
    """Rows from all over the table."""
    return lines[:: max(1, len(lines) // _SAMPLE)]


def find_columns(
    table: "Table", reading: Reading, names_image: Callable[[str], bool], split: str
) -> Columns | None:
    """None if no column names images. `split` is the one that the table's own name gives."""
    path = _one(table, "path", reading)
    if path is None and not reading.path_column:
        path = _column_of_images(table, names_image)
    if path is None:
        return None
    label = _one(table, "label", reading)
    splits = _split_column(table, reading, {path, label}, split)
    group = _group_column(table, reading, {path, label, splits})
    others = [i for i, name in enumerate(table.header) if name and i not in (path, splits, group)]
    one_hot = label is None and not reading.label_column and _are_one_hot(table, others)
    return Columns(path, label, tuple(others) if one_hot else (), splits, group)


def _one(table: "Table", role: str, reading: Reading) -> int | None:
    found = named(table.header, role, reading)
    if len(found) > 1:
        raise _ambiguous(table, found, role)
    return found[0] if found else None


def _ambiguous(table: "Table", columns: list[int], role: str) -> UserError:
    names = " and ".join(repr(table.header[column]) for column in columns)
    return UserError(
        f"{table.place}: the columns {names} could each be the {role}. "
        f"Name one as data.{role}_column."
    )


def _column_of_images(table: "Table", names_image: Callable[[str], bool]) -> int | None:
    """Labels from 0 to 9 may also name the images 0.jpg to 9.jpg, but they repeat."""
    found, lines = list(table.pictures), sample(table.lines)
    for column in () if found else range(len(table.header)):
        values = {line.cell(column) for line in lines} - {""}
        # A column without a name is a data frame's index.
        if table.header[column] and 2 * sum(map(names_image, values)) > len(lines):
            found.append(column)
    if len(found) > 1:
        raise _ambiguous(table, found, "path")
    return found[0] if found else None


def _values(table: "Table", column: int) -> set[str]:
    return {line.cell(column) for line in table.lines}


def _are_one_hot(table: "Table", columns: list[int]) -> bool:
    """A 0 or a 1 in most cells of every column, and a 1 in most rows."""
    others = (sum(truth(line.cell(column)) is None for line in table.lines) for column in columns)
    if len(columns) < 2 or any(2 * count >= len(table.lines) for count in others):
        return False
    marked = sum(any(truth(line.cell(column)) for column in columns) for line in table.lines)
    return 2 * marked > len(table.lines)


def truth(cell: str) -> bool | None:
    number = whole_number(cell)
    return _TRUTH.get(fold(cell) if number is None else str(number))


def _split_column(
    table: "Table", reading: Reading, taken: set[int | None], split: str
) -> int | None:
    column = _one(table, "split", reading)
    if column is not None:
        return column if any(_values(table, column)) else None
    if reading.split_column == NONE:
        return None
    flags = [i for i, name in enumerate(table.header) if header_key(name) in _FLAGS]
    if flags and split not in ("val", "test") and not reading.first_edition:
        if len(flags) > 1:
            raise _ambiguous(table, flags, "split")
        return flags[0]
    column = column_of_splits(table.lines, taken)
    if column is not None:
        name = repr(table.header[column]) if column < len(table.header) else f"number {column + 1}"
        remark(
            f"{table.path}: the column {name} holds only names of splits, so it was taken for the "
            f"split. Confirm that with data.split_column, or set that key to {NONE}."
        )
    return column


def column_of_splits(lines: Sequence[Line], taken: set[int | None]) -> int | None:
    """The first other column that holds only split names, whatever its header says."""
    for column in range(max(len(line.cells) for line in lines)):
        values = {line.cell(column) for line in lines} - {""}
        if column not in taken and values and all(map(split_name, values)):
            return column
    return None


def split_of_cell(header: str, cell: str) -> str | None:
    if header_key(header) in _FLAGS and (flag := truth(cell)) is not None:
        return _FLAGS[header_key(header)][not flag]
    return split_name(cell)


def _group_column(table: "Table", reading: Reading, taken: set[int | None]) -> int | None:
    if reading.first_edition or reading.group == NONE:
        return None
    if reading.group and (found := called(table.header, reading.group)):
        return found[0]

    def rank(column: int) -> list[bool]:
        return [not header_key(table.header[column]).startswith(word) for word in _GROUP_ORDER]

    keys = enumerate(map(header_key, table.header))
    found = [i for i, key in keys if i not in taken and _GROUPS.fullmatch(key)]
    return min(found, key=rank, default=None)
