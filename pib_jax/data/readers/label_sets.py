"""Any number of labels for an image: from lists in a cell, or from a row for each label.

A table gives several labels in any of these forms:

- A column for each label. Marks are 1 and 0, true and false, yes and no, Y and N, or `x`. Beside
  other columns, name them, as in `data.label_column=miner,rust,phoma`.
- A list in a cell, with `;`, `|` or `,` between the names, or as `["miner", "rust"]`. Spaces work
  too, if many different lists share few words.
- A row for each label. If 2% of the images or fewer are repeated, the run takes that for a mistake
  and stops.

An image without a label is a row of zeros, or `(none)` in a list. An unknown label is `?`, `NA` or
`-1` in a column, or `?rust` in a list. An empty cell is unknown if the table has any zeros. If it
has none, then `-1`, a dash or else the empty cell means absent. In other data that you score, a
label without a column is unknown.

If all but 2% of the rows have exactly one mark, the columns are read as classes. Set
`data.target=multilabel` if they are not.
"""

import ast
import collections
import contextlib
import re
from collections.abc import Callable, Collection, Mapping, Sequence

from pib_jax.data.readers import numbers
from pib_jax.data.readers.delimited import unquoted
from pib_jax.data.readers.rows import Row, class_names
from pib_jax.data.readers.text import fold, natural_order, tidy
from pib_jax.errors import UserError

EMPTY, UNKNOWN, BETWEEN = "(none)", "?", "; "
_LEAST_SHARE = 0.02  # Of the images. Fewer with two labels are more likely slips.

_VECTOR = re.compile(r"[\[(]? *-?[01](\.0*)?([ ,;]+-?[01](\.0*)?){2,} *[\])]?")

Splitter = Callable[[str], list[str]]


def as_text(marks: Mapping[str, bool | None]) -> str:
    """None is unknown."""
    names = (UNKNOWN * (mark is None) + name for name, mark in marks.items() if mark is not False)
    return BETWEEN.join(natural_order(names)) or EMPTY


def from_text(text: str) -> dict[str, bool | None]:
    """Without the labels that the image is known to lack."""
    parts = () if text == EMPTY else text.split(BETWEEN)
    return {part.removeprefix(UNKNOWN): not part.startswith(UNKNOWN) or None for part in parts}


def check_name(name: str, place: str) -> str:
    if ";" in name or name.startswith(UNKNOWN) or name == EMPTY:
        raise UserError(
            f"{place}: among several labels, a name cannot be {EMPTY}, hold ';' or start with "
            f"'{UNKNOWN}'. Rename {name[:40]!r}."
        )
    return name


def are_many(unusual: int, images: int) -> bool:
    """Whether so many images without exactly one label are meant to be so."""
    return unusual > max(_LEAST_SHARE * images, 1)


def are_sets(rows: Sequence[Row], exported: bool) -> bool:
    """`exported` is whether a labelling tool wrote them, and so repeats no image by mistake."""
    labels = {row.label for row in rows}
    repeats = collections.Counter(path for path, _ in {(row.path, fold(row.label)) for row in rows})
    several = sum(count > 1 for count in repeats.values())
    if (several and exported) or are_many(several, len(repeats)):
        return not numbers.are_measurements(labels, len(rows))
    if EMPTY in labels or any(
        len(_literal(one) or ()) > 1 or _VECTOR.fullmatch(one) for one in labels
    ):
        return True
    sets = {frozenset(map(fold, names)) for names in map(_splitter(labels), labels - {""})}
    uses = collections.Counter(name for names in sets for name in names)
    recur = 2 * sum(count > 1 for count in uses.values()) > len(uses)
    joins = any(len(one) > 1 and all(frozenset([name]) in sets for name in one) for one in sets)
    lists = joins or (recur and len({len(names) for names in sets}) > 1)
    return lists and not _commas_are_in_numbers(rows)


def _commas_are_in_numbers(rows: Sequence[Row]) -> bool:
    """As in 6,1 and 3,000. A list of ids gives itself away by a cell such as 1,4,7."""
    listed = {row.label: row for row in rows if re.search(r"\d[;|, ]+\d", row.label)}
    if not listed or not all(map(numbers.is_number, listed)):
        return False
    pairs = (re.fullmatch(r"(0|[1-9]\d*),([1-9]\d*)", label) for label in listed)
    if all(pair and int(pair[1]) < int(pair[2]) for pair in pairs):
        row = next(iter(listed.values()))
        raise UserError(
            f"{row.place}: {row.label!r} could be a number, or two labels. Set data.target to "
            "regression or multilabel."
        )
    return True


def may_be_lists(labels: Collection[str]) -> str | None:
    """One that could be a list, although the rest do not show that it is."""
    parts = {label: set(re.findall(r"[^\s,;|+]+", label)) for label in labels}
    several = (label for label, own in parts.items() if len(own) > 1)
    return next((one for one in several if parts[one] <= set(labels) or "|" in one), None)


def merged(rows: Sequence[Row]) -> tuple[list[Row], tuple[str, ...]]:
    """A row for each image and split, with its set as text; and all of the names."""
    split = _splitter({row.label for row in rows}, told=True)
    parts = [
        [name for name in split(row.label) if fold(name) not in ("none", EMPTY)] for row in rows
    ]
    known_names = {name for names in parts for name in names}
    for row, names in zip(rows, parts, strict=True):
        _refuse_misfit(row, names, known_names)
    spelt = class_names(
        [
            row._replace(label=check_name(name.removeprefix(UNKNOWN), row.place))
            for row, names in zip(rows, parts, strict=True)
            for name in names
        ]
    )
    first: dict[tuple[str, str], Row] = {}
    marks: dict[str, dict[str, bool | None]] = collections.defaultdict(dict)
    for row, names in zip(rows, parts, strict=True):
        first.setdefault((row.path, row.split), row)
        for name in names:
            known = not name.startswith(UNKNOWN) or None
            own = spelt[name.removeprefix(UNKNOWN)]
            marks[row.path][own] = known or marks[row.path].get(own)
    joined = [row._replace(label=as_text(marks[row.path])) for row in first.values()]
    return joined, natural_order(spelt.values())


def _literal(cell: str) -> list[str] | None:
    """A list as Python or JSON writes it, or as Label Studio does."""
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        # NumPy prints a list without commas, and Python would join its names.
        listed = re.sub(r"""(?<=['"])\s+(?=['"])""", ",", cell)
        value = ast.literal_eval(listed) if cell[:1] in ("[", "{", "(") else None
        value = value.get("choices") if isinstance(value, dict) else value
        if isinstance(value, list | tuple | set):
            return [tidy(str(name)) for name in value]
    return None


def _splitter(cells: Collection[str], told: bool = False) -> Splitter:
    """The whole column has one mark between its names."""
    plain = [cell for cell in cells if _literal(cell) is None]
    mark = next((mark for mark in ";|," if any(mark in cell for cell in plain)), None)
    spaced = len(plain) == len(cells) and _are_spaced(plain, told)

    def split(cell: str) -> list[str]:
        if (names := _literal(cell)) is None:
            inner = cell[1:-1] if cell[:1] + cell[-1:] in ("[]", "{}") else cell
            names = inner.split(mark) if mark or spaced else [inner]
        return [*filter(None, (unquoted(tidy(name)) for name in names))]

    return split


def _refuse_misfit(row: Row, names: Sequence[str], known: Collection[str]) -> None:
    pieces = ([*map(tidy, re.split("[,|]", name))] for name in names)
    if _VECTOR.fullmatch(row.label):
        why = "is a row of marks. Give each label a column of its own, or list their names."
    elif UNKNOWN in names:
        why = f"does not say what is unknown. Write {UNKNOWN}NAME, or 'unlabelled'."
    elif any(len(parts) > 1 and all(part in known for part in parts) for parts in pieces):
        why = "has another mark between its names than the other rows."
    else:
        return
    raise UserError(f"{row.place}: the label {row.label[:60]!r} {why}")


def _are_spaced(cells: Sequence[str], told: bool) -> bool:
    """Many lists from few words, and of differing lengths, as the names of cards are not."""
    lists = [set(cell.split()) for cell in cells if cell]
    words = set().union(*lists)
    if len(lists) > 1.5 * len(words) and len({len(one) for one in lists}) > 2:
        return True
    return told and (words <= set(cells) or all(map(str.isdecimal, words)))
