"""Which column of a table declares the groups."""

import collections
import functools
import re
from collections.abc import Sequence

from pib_jax.data.readers import numbers
from pib_jax.data.readers.column_cells import TRUTH, is_binary
from pib_jax.data.readers.column_names import called, is_label_header
from pib_jax.data.readers.delimited import Table
from pib_jax.data.readers.rows import NO_VALUE
from pib_jax.data.readers.text import bare_name, class_key, fold
from pib_jax.data.reading import NONE, NUMBER, Reading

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


def group_of_cell(cell: str) -> str:
    return "" if NO_VALUE.fullmatch(cell) else class_key(cell)


def most_groups(labels: Sequence[object], groups: Sequence[object]) -> int:
    """In any one class."""
    pairs = set(zip(labels, groups, strict=True))
    return max(collections.Counter(label for label, _ in pairs).values())


def _declares_groups(header: str, cells: list[str], labels: list[str]) -> bool:
    """Any other column is only a clue, from which groups may be inferred."""
    if all(fold(cell) in TRUTH and not cell.isdecimal() for cell in set(cells) - {""}):
        return False
    keys = [cell or row for row, cell in enumerate(cells)]
    vague = _VAGUE_GROUPS.fullmatch(bare_name(header))
    return not vague or most_groups(labels, keys) >= LEAST_GROUPS


def group_column(
    table: Table, reading: Reading, taken: set[int | None], label: int | None
) -> int | None:
    if reading.group == NONE:
        return None
    if reading.group and (found := called(table.header, reading.group)):
        return found[0]

    keys = enumerate(map(bare_name, table.header))
    found = [i for i, key in keys if i not in taken and GROUP_NAMES.fullmatch(key)]
    found = [i for i in found if not is_binary(table, i) or label is not None]  # A class's marks.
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
