"""What the readers of files share: rows of a path and a label."""

import collections
import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pib_jax.data.cache import file_stamp
from pib_jax.data.dataset import ArraySource, Listing
from pib_jax.data.images import ImageError, ImageLike
from pib_jax.data.readers.delimited import place_in, unquoted
from pib_jax.data.readers.inventory import doubt
from pib_jax.data.readers.parquet import ImageColumn
from pib_jax.data.readers.text import class_key, natural_order, whole_number
from pib_jax.data.reading import remark
from pib_jax.data.table import new_table
from pib_jax.errors import UserError

NO_VALUE = re.compile(r"|[-–—?]+|n/a|nan|null|<na>|\\n|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)
_LONGEST_LABEL = 1000


class Row(NamedTuple):
    path: str
    label: str
    split: str
    file: Path
    line: int | None
    group: str = ""
    column: str = ""  # Of a Parquet file that holds the image itself. The path is then FILE#ROW.
    sheet: str = ""

    @property
    def place(self) -> str:
        return (
            place_in(self.file, self.line, self.sheet) if self.line else f"{self.file}, {self.path}"
        )


class TableImages(ArraySource):
    """The files that a table names, or the images inside Parquet files."""

    def __init__(self, table: np.ndarray, rows: Sequence[Row] = ()) -> None:
        super().__init__(table["path"], table["label"])
        self._rows = rows
        pairs = table[["path", "column"]].tolist()
        self._places = [column and (path.rpartition("#")[0], column) for path, column in pairs]
        self._columns = {at: ImageColumn(Path(at[0]), at[1]) for at in set(self._places) if at}

    def stored(self, index: int) -> ImageLike:
        if place := self._places[index]:
            return self._columns[place].read(int(self.name(index).rpartition("#")[2]))
        try:
            return super().stored(index)
        except ImageError as error:
            if not self._rows or (row := self._rows[index]).file.is_dir():
                raise
            listed = row.place if row.line else row.file
            raise ImageError(error.name, f"{error.cause} (listed in {listed})") from None

    def place(self, index: int) -> str:
        """Where the image is listed."""
        return self._rows[index].place

    def stamp(self, index: int) -> str | None:
        if place := self._places[index]:
            return f"{file_stamp(place[0])}|{place[1]}|{self.name(index)}"
        return super().stamp(index)


def numbered_listing(
    rows: Sequence[Row],
    numbers: Mapping[str, int],
    classes: Sequence[str],
    variant: str,
    root: Path,
) -> Listing:
    """`numbers` gives the class of each label as written."""
    seen: dict[str, Row] = {}
    for row in rows:
        first = seen.setdefault(row.path, row)
        if numbers[first.label] != numbers[row.label]:
            where = f" in {first.place}" * (first.place != row.place)
            raise UserError(
                f"{row.place if row.line else row.file}: {row.path} has the label {row.label!r}, "
                f"and {first.label!r}{where}. Give each image one label; or, if each row adds "
                "one to those it has, set data.target=multilabel."
            )
    table = new_table(
        [row.path for row in rows],
        label=[numbers[row.label] for row in rows],
        given_split=[row.split for row in rows],
        given_group=[row.group for row in rows],
        column=[row.column for row in rows],
    )
    return Listing(root.name, tuple(classes), variant, TableImages(table, rows), table, root)


def listing_of(rows: Sequence[Row], variant: str, root: Path) -> Listing:
    """A listing whose classes are the labels that occur."""
    names = class_names(rows)
    classes = natural_order(names.values())
    numbers = {name: number for number, name in enumerate(classes)}
    trained = {names[row.label] for row in rows if row.split == "train"}
    # A small training sample may well miss a numbered class; a missed name is likelier a slip.
    numbered = all(whole_number(name) is not None for name in classes)
    absent = {}
    if trained and not numbered:
        absent = {names[r.label]: r.place for r in reversed(rows) if names[r.label] not in trained}
    labels = {label: numbers[name] for label, name in names.items()}
    listing = numbered_listing(rows, labels, classes, variant, root)
    return dataclasses.replace(listing, not_in_train=absent)


def refuse_long_label(row: Row) -> None:
    if len(row.label) > _LONGEST_LABEL:
        raise UserError(
            f"{row.place}: the label has {len(row.label):,} characters, and the most is "
            f"{_LONGEST_LABEL:,}. Shorten it."
        )


def class_names(rows: Sequence[Row]) -> dict[str, str]:
    """The class of each label as written. Spellings that read the same are one class."""
    counts = collections.Counter(row.label for row in rows)
    first = {row.label: row for row in reversed(rows)}
    words = {label for label in counts if whole_number(label) is None}
    spellings = collections.defaultdict(list)
    # Among other signs, such as +, a dash is a name too.
    signs = any(re.fullmatch(r"\W+|\\\w+", w) and not NO_VALUE.fullmatch(w) for w in words)
    for label in sorted(counts, key=lambda label: (unquoted(label) != label, -counts[label])):
        refuse_long_label(first[label])
        gap = NO_VALUE.fullmatch(label) and not (signs and re.fullmatch(r"\W+", label))
        # NA is how R and pandas write a gap, and also a fair name among other codes.
        if gap or (label.lower() == "na" and words == {label}):
            found = f" ({label!r})" if label else ""
            raise UserError(
                f"{first[label].place}: the label is missing{found}. Fill it in, or remove the row."
            )
        spellings[class_key(label)].append(label)
    names: dict[str, str] = {}
    for usual, *others in spellings.values():
        # `007` keeps its zeros, and `7.0` becomes `7`.
        name = usual if usual in words or re.fullmatch("[0-9]+", usual) else class_key(usual)
        names |= dict.fromkeys([usual, *others], name)
        for other in others if usual in words else ():
            remark(f"{first[other].place}: reading the label {other!r} as {usual!r}.")
    if "NA" in names and any(len(word) > 3 for word in words):
        doubt(f"{first['NA'].place}: NA may mark a gap. Remove the row, or spell the class out.")
    if len(words) == 1 and len(spellings) > 2:
        (word,) = words
        remark(f"{first[word].place}: {word!r} is the only label that is not a number.")
    return names
