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

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pib_jax.data.readers import label_sets, numbers
from pib_jax.data.readers.delimited import Line, Table
from pib_jax.data.readers.inventory import doubt
from pib_jax.data.readers.rows import NO_VALUE
from pib_jax.data.readers.text import bare_name, class_key, fold, split_name, whole_number
from pib_jax.data.reading import FOLDERS, NONE, NUMBER, SET, Reading, remark
from pib_jax.data.table import UNSPLIT
from pib_jax.errors import UserError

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
GROUP_NAMES = re.compile(
    r"(group|patient|subject|person|participant|specimen)(id|no|number)?"
    r"|(case|study|lesion|slide|part|video|sequence|session)(id|no|number)|serial(no|number)?"
)
# These may also name a motif, a kind of product or a whole campaign, of which there are few.
_VAGUE_GROUPS = re.compile(r"subject|person|(study|sequence|session)\w+|part(no|number)")
# Of several, the first of these is taken, or else a column whose groups hold its groups whole.
_GROUP_ORDER = ("group", "patient", "subject", "person", "participant", "specimen", "case", "study")
LEAST_GROUPS = 4
"""In a class: two for training, and one for each other split."""
# The header of a column of truth values that marks the rows of one split.
_FLAG = re.compile(r"(is)?(train(?:ing)?|val(?:id|idation)?|test(?:ing)?)(?:image|set|data)?")
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_TICKS = {"": False, "n": False, **dict.fromkeys("xy✓✔", True)}
_SAMPLE = 50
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


def named(header: Sequence[str], role: str, reading: Reading) -> list[int]:
    """The columns whose names give them this role."""
    keys = list(map(bare_name, header))
    if given := getattr(reading, f"{role}_column"):
        found = called(header, given)
        if found or not (reading.optional or given == FOLDERS):
            return found
    matches = ([i for i, key in enumerate(keys) if key in tier.split()] for tier in _HEADERS[role])
    return next(filter(None, matches), [])


def is_label_header(name: str) -> bool:
    return bare_name(name) in " ".join(_HEADERS["label"]).split()


def called(header: Sequence[str], name: str) -> list[int]:
    """Case and spacing may differ, unless the name could be a regular expression."""
    exact = [i for i, cell in enumerate(header) if cell in (name, f"column {name}")]
    if exact or not bare_name(name) or re.search(r"[\\^$*+?\[{|]", name):
        return exact
    return [i for i, cell in enumerate(header) if bare_name(cell) == bare_name(name)]


def sample(lines: Sequence[Line]) -> Sequence[Line]:
    """Rows from all over the table."""
    return lines[:: max(1, len(lines) // _SAMPLE)]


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
    group = _group_column(rest, reading, {path, label, splits}, label)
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
        if not GROUP_NAMES.fullmatch(key) or _is_binary(table, column)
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
        or (any(_values(table, column)) and not _is_bookkeeping(table, column, 2))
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
    cells = set().union(*(_values(table, column) for column in columns))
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
        if name and column != path and not _flag(name, prefixed=True) and _is_binary(table, column)
    ]
    lines = sample(table.lines)
    single = sum(sum(bool(truth(line.cell(c))) for c in found) == 1 for line in lines)
    return found if len(found) > 2 and single >= max(0.9 * len(lines), 2 * len(found)) else []


def _legend(table: Table, path: int) -> list[int]:
    """A short list of classes, beyond an empty column to the right of the table."""
    width = len(table.header)
    gaps = (i for i in range(path, width) if not table.header[i] and _values(table, i) == {""})
    return [
        column
        for column in range(next(gaps, width), width)
        if is_label_header(table.header[column])
        and not any(line.cell(column) for line in table.lines[len(table.lines) // 2 :])
    ]


def _is_binary(table: Table, column: int) -> bool:
    return all(truth(value) is not None for value in _values(table, column))


def _remark_on_rival(table: Table, label: int) -> None:
    """A column that only numbers the same classes is no rival."""
    name = table.header[label]
    for column, rival in enumerate(table.header):
        if is_label_header(rival) and len(values := _values(table, column)) > 1:
            pairs = {(line.cell(label), line.cell(column)) for line in table.lines}
            if len(pairs) > min(len(values), len(_values(table, label))):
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


def _values(table: Table, column: int) -> set[str]:
    return {line.cell(column) for line in table.lines}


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


def truth(cell: str) -> bool | None:
    number = whole_number(cell)
    return _TRUTH.get(fold(cell) if number is None else str(number))


def is_marked(cell: str) -> bool | None:
    """In a class's column."""
    return _TICKS.get(fold(cell), truth(cell))


def _split_column(table: Table, reading: Reading, taken: set[int | None], split: str) -> int | None:
    column = _one(table, "split", reading)
    if column is not None:
        return column if any(_values(table, column)) else None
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
        return _is_binary(table, column)
    values = _values(table, column)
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


def group_of_cell(cell: str) -> str:
    return "" if NO_VALUE.fullmatch(cell) else class_key(cell)


def most_groups(labels: Sequence[object], groups: Sequence[object]) -> int:
    """In any one class."""
    pairs = set(zip(labels, groups, strict=True))
    return max(collections.Counter(label for label, _ in pairs).values())


def _declares_groups(header: str, cells: list[str], labels: list[str]) -> bool:
    """Any other column is only a clue, from which groups may be inferred."""
    if all(fold(cell) in _TRUTH and not cell.isdecimal() for cell in set(cells) - {""}):
        return False
    keys = [cell or row for row, cell in enumerate(cells)]
    vague = _VAGUE_GROUPS.fullmatch(bare_name(header))
    return not vague or most_groups(labels, keys) >= LEAST_GROUPS


def _group_column(
    table: Table, reading: Reading, taken: set[int | None], label: int | None
) -> int | None:
    if reading.group == NONE:
        return None
    if reading.group and (found := called(table.header, reading.group)):
        return found[0]

    keys = enumerate(map(bare_name, table.header))
    found = [i for i, key in keys if i not in taken and GROUP_NAMES.fullmatch(key)]
    found = [i for i in found if not _is_binary(table, i) or label is not None]  # A class's marks.
    cells = {i: [group_of_cell(line.cell(i)) for line in table.lines] for i in found}
    labels = [line.cell(label) for line in table.lines]
    header = "" if label is None or is_label_header(table.header[label]) else table.header[label]
    if reading.form == NUMBER or numbers.are_measurements(set(labels), len(labels), header):
        labels = [""] * len(labels)  # Each subject may well have a value of its own.
    found = [i for i in found if _declares_groups(table.header[i], cells[i], labels)]
    few = {i for i in found if most_groups(labels, cells[i]) < LEAST_GROUPS}

    def rank(column: int) -> list[bool]:
        name = bare_name(table.header[column])
        idle = len(set(cells[column])) == 1 or (name == "group" and column in few)
        return [idle, *(not name.startswith(word) for word in _GROUP_ORDER), column in few]

    def encloses(outer: int, inner: int) -> bool:
        pairs = {pair for pair in zip(cells[inner], cells[outer], strict=True) if pair[0]}
        return len(pairs) == len(dict(pairs)) > len(set(dict(pairs).values()) - {""}) > 0

    def widest(inner: int, outer: int) -> int:
        return outer if outer not in few and all(cells[outer]) and encloses(outer, inner) else inner

    found = sorted((i for i in found if any(cells[i])), key=rank)
    return functools.reduce(widest, found) if found else None
