"""What manifests, list files and JSON splits share: rows of a path and a label."""

import collections
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from pib_jax.data.dataset import FileSource, Listing, StoredSource, file_stamp
from pib_jax.data.images import ImageError
from pib_jax.data.readers.text import class_key, natural_order, whole_number
from pib_jax.data.reading import remark
from pib_jax.errors import UserError

NO_VALUE = re.compile(r"|[-–—?]+|n/a|nan|null|<na>|\\n|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)


class Row(NamedTuple):
    path: str
    label: str
    split: str
    file: Path
    line: int | None
    group: str = ""
    content: Callable[[], bytes] | None = None  # Of an image that lies in the table itself.

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}" if self.line else f"{self.file}, {self.path}"


class _ListedSource(FileSource):
    """Files that can say which line asked for them."""

    def __init__(self, rows: list[Row], number: Callable[[Row], int]) -> None:
        super().__init__([row.path for row in rows], [number(row) for row in rows])
        self._rows = rows

    def stored(self, index: int) -> bytes:
        row = self._rows[index]
        try:
            return row.content() if row.content else super().stored(index)
        except ImageError as error:
            place = row.place if row.line else row.file
            raise ImageError(error.name, f"{error.cause} (listed in {place})") from None

    def stamp(self, index: int) -> str | None:
        row = self._rows[index]
        return f"{file_stamp(row.file)}|{row.path}" if row.content else super().stamp(index)


def sources_of(rows: Sequence[Row], number: Callable[[Row], int]) -> dict[str, StoredSource]:
    """The rows of each split, with `number` giving their labels."""
    splits = collections.defaultdict(list)
    seen: dict[str, Row] = {}
    for row in rows:
        first = seen.setdefault(row.path, row)
        if number(first) != number(row):
            raise UserError(
                f"{row.place}: {row.path} has the label {row.label!r}, but {first.label!r} in "
                f"{first.place}. Give each image one label."
            )
        splits[row.split].append(row)
    return {split: _ListedSource(members, number) for split, members in splits.items()}


def listing_of(rows: Sequence[Row], name: str, variant: str, root: Path) -> Listing:
    """A listing whose classes are the labels that occur."""
    names = _class_names(rows)
    classes = natural_order(names.values())
    numbers = {name: number for number, name in enumerate(classes)}
    trained = {names[row.label] for row in rows if row.split == "train"}
    # A small training sample may well miss a numbered class; a missed name is likelier a slip.
    numbered = all(whole_number(name) is not None for name in classes)
    strays = {}
    if trained and not numbered:
        strays = {names[r.label]: r.place for r in reversed(rows) if names[r.label] not in trained}
    splits = sources_of(rows, lambda row: numbers[names[row.label]])
    groups = {split: [row.group for row in rows if row.split == split] for split in splits}
    return Listing(name, classes, splits, variant, root, strays=strays, groups=groups)


def _class_names(rows: Sequence[Row]) -> dict[str, str]:
    """The class of each label as written. Spellings that read the same are one class."""
    counts = collections.Counter(row.label for row in rows)
    first = {row.label: row for row in reversed(rows)}
    words = {label for label in counts if whole_number(label) is None}
    spellings = collections.defaultdict(list)
    for label, _ in counts.most_common():
        # NA is how R and pandas write a gap, and also a fair name among other names.
        if NO_VALUE.fullmatch(label) or (label.lower() == "na" and words == {label}):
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
    if "NA" in names:
        remark(f"{first['NA'].place}: reading NA as a class. If it marks a gap, remove the row.")
    if len(words) == 1 and len(spellings) > 2:
        (word,) = words
        remark(f"{first[word].place}: {word!r} is the only label that is not a number.")
    return names
