"""What a table's spare columns, the folders and the file names say about who is in a photo."""

import collections
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pib_jax.data.dataset import Listing
from pib_jax.data.readers.columns import group_of_cell

_WORDS = 6  # Of a name, that are looked at.
# A word, but a short last one such as `p12a` ends in a counter. A hash has too many runs for that.
_WORD = re.compile(r"[^\W_]+")
_COUNTED = re.compile(r"((?:\D*\d+)?\D+)(\d+)|(\D*\d+)(\D+)")
_NUMBER = re.compile(r"[+-]?\d*[.,]?\d+(e[+-]?\d+)?")
_ID = re.compile(r"(id|no|nr|num|number)\W*$", re.IGNORECASE)
_SCATTERED = 2  # The usual step between the numbers of one stem. Shots are counted one by one.


class Clue(NamedTuple):
    """Values that may stand for subjects. How much more it takes to believe that depends on it."""

    name: str  # What the images of a group share.
    keys: np.ndarray  # A number for each value; -1 without one.
    needs_classes: bool = False  # That its groups keep to their classes, or else look alike.
    needs_pixels: bool = False  # That its groups look alike.


def numbered(values: Iterable[str]) -> np.ndarray:
    known = {"": -1}
    return np.array([known.setdefault(value, len(known) - 1) for value in values], np.int64)


def apart_by(column: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Keys that only rows with one value of `column` share."""
    values, numbers = np.unique(column, return_inverse=True)
    return np.where(keys < 0, -1, np.unique(keys * len(values) + numbers, return_inverse=True)[1])


def clues_of(listing: Listing) -> Iterator[Clue]:
    """From the most direct evidence to the least."""
    table = listing.table
    for name, cells in listing.inventory.cells.items() if listing.inventory else ():
        values = [group_of_cell(cells.get(path, "")) for path in table["path"]]
        measured = not _ID.search(name) and all(map(_NUMBER.fullmatch, set(values) - {""}))
        yield Clue(f"column {name!r}", numbered(values), needs_classes=measured)
    paths = [path.replace(os.sep, "/").split("/") for path in listing.relative_paths(table)]
    names = [_words(path[-1]) for path in paths]
    for clue in (*_folders(paths), *_stems(names), *_numbers(names, table["given_split"])):
        yield clue
        # Each class may count its own subjects from 1, but so it would its cameras.
        yield clue._replace(keys=apart_by(table["label"], clue.keys), needs_pixels=True)


def _folders(paths: Sequence[list[str]]) -> Iterator[Clue]:
    """Levels count from the image, so `train/cat/ana` and `cat/ana` agree."""
    for level in range(max(map(len, paths)), 1, -1):
        yield Clue("folder", numbered(path[-level] if len(path) >= level else "" for path in paths))


def _words(file: str) -> list[str]:
    words = _WORD.findall(os.path.splitext(file)[0].casefold())  # noqa: PTH122
    if words and (counted := _COUNTED.fullmatch(words[-1])):
        words[-1:] = filter(None, counted.groups())
    return words


def _stems(names: Sequence[list[str]]) -> Iterator[Clue]:
    """The names' first words, and all but their last."""
    last = _last_numbers(names)
    for count in _places(names):
        stems = _shared(["_".join(words[:count]) for words in names], names)
        keys = numbered(stems)
        # `oak_s_000410` is a kind of tree, with the number of a photo in some large collection.
        has_ids = 2 * sum(stem.replace("_", "").isalpha() for stem in stems) < sum(map(bool, stems))
        is_kind = not has_ids and _usual_step(keys, last) > _SCATTERED
        yield Clue("name's stem", keys, needs_pixels=is_kind)


def _numbers(names: Sequence[list[str]], splits: np.ndarray) -> Iterator[Clue]:
    """Each later word with a digit in it. In `train_7` and `test_7`, that is only a counter."""
    for place in _places(names):
        chosen = ("".join(words[place:][:1]) for words in names)
        keys = numbered(_shared(["" if word.isalpha() else word for word in chosen], names))
        if len(set(apart_by(splits, keys)[keys >= 0])) < (keys >= 0).sum():
            yield Clue("name's number", keys, needs_classes=True)


def _places(names: Sequence[list[str]]) -> list[int]:
    return [*range(1, min(_WORDS, max(map(len, names)))), -1]


def _shared(values: list[str], names: Sequence[list[str]]) -> list[str]:
    """Those that different names have. Equal names in two folders are two counters from 0."""
    pairs = set(zip(values, map(tuple, names), strict=True))
    counts = collections.Counter(value for value, _ in pairs)
    return [value if counts[value] > 1 else "" for value in values]


def _last_numbers(names: Sequence[list[str]]) -> np.ndarray:
    ends = ("".join(words[-1:])[-15:] for words in names)
    return np.array([int(end) if end.isdecimal() else 0 for end in ends])


def _usual_step(keys: np.ndarray, numbers: np.ndarray) -> float:
    same = keys[order := np.lexsort((numbers, keys))]
    steps = np.diff(numbers[order])[(same[1:] == same[:-1]) & (same[1:] >= 0)]
    return float(np.median(steps)) if len(steps) else 0.0
