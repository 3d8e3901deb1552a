"""What a table's spare columns, the folders and the file names say about who is in a photo."""

import collections
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pib_jax.data.dataset import Listing
from pib_jax.data.readers.group_columns import group_of_cell
from pib_jax.data.readers.text import words_of

_SUBJECT = re.compile(
    "patient|subject|subj|person|participant|specimen|sample|case|lesion|slide|part|piece|item"
    "|object|animal|plant|video|vid|clip|seq|sequence|scene|track|burst"
)
_SET_UP = re.compile(
    "cam|camera|device|sensor|scanner|machine|station|line|site|operator|annotator"
    "|exp|exposure|light|lighting|view|angle|channel|shot|frame|aug"
)
_ID = {"id", "no", "nr", "num", "number"}
_NUMBER = re.compile(r"[+-]?\d*[.,]?\d+(e[+-]?\d+)?")
_TOKEN, _RUN = re.compile(r"[^\W_]+"), re.compile(r"[^\W\d_]+|\d+")
_WORDS = 16  # Of a name, that are looked at.
_USUAL_FORM = 0.3  # The share of the names that have one pattern of letters and digits.
_SCATTERED = 2  # A step between two numbers of one stem, beyond those of counted shots.

Names = Sequence[tuple[str, ...]]


class Clue(NamedTuple):
    """Values that may stand for subjects. Pixels that agree make up for any of its needs."""

    name: str  # What the images of a group share.
    keys: np.ndarray  # A number for each value; -1 without one.
    counted: bool = False  # Whether they are numbered ids, which each class may count from 1.
    says_subject: bool = False  # As `patient7` does.
    needs_classes: bool = False  # That its groups keep to their classes.
    needs_pixels: bool = False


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
        clue = _clue(f"column {name!r}", values, header := words_of(name))
        is_id = clue.says_subject or bool(_ID.intersection(header))
        measured = not is_id and all(map(_NUMBER.fullmatch, set(values) - {""}))
        yield clue._replace(counted=clue.counted and is_id, needs_classes=measured)
    paths = [path.replace(os.sep, "/").split("/") for path in listing.relative_paths(table)]
    for level in range(max(map(len, paths)), 1, -1):  # From the image, as splits add a level.
        yield _clue("folder", [path[-level] if len(path) >= level else "" for path in paths])
    yield from _in_names(_words([path[-1] for path in paths]), table["given_split"])


def _clue(name: str, values: Sequence[str], header: Sequence[str] = ()) -> Clue:
    """The header, or the word before the values' last number, may say what they are."""
    sample = list(filter(None, dict.fromkeys(values)))[:100]
    ends = [re.findall(r"([^\W\d_]*)[\W_]*\d+", value.casefold())[-1:] for value in sample]
    usual = collections.Counter(word for end in ends for word in end).most_common(1)
    words = [*header, *(word for word, count in usual if 2 * count > len(sample))]
    says_subject = any(map(_SUBJECT.fullmatch, words))
    set_up = not says_subject and any(map(_SET_UP.fullmatch, words))
    counted = 2 * sum(map(len, ends)) > len(sample) and not set_up
    return Clue(name, numbered(values), counted, says_subject, needs_pixels=set_up)


def _words(files: Sequence[str]) -> Names:
    """`apple7top` has three, if many names are built so. A hash is one word."""
    stems = [os.path.splitext(file)[0].casefold() for file in files]  # noqa: PTH122
    runs = [_RUN.findall(stem) for stem in stems]
    forms = [tuple(map(str.isdecimal, one)) for one in runs]
    usual = {form for form, n in collections.Counter(forms).items() if n >= _USUAL_FORM * len(runs)}
    return [
        tuple(one if form in usual else _TOKEN.findall(stem))
        for stem, one, form in zip(stems, runs, forms, strict=True)
    ]


def _in_names(names: Names, splits: np.ndarray) -> Iterator[Clue]:
    """The names' first words, and all but their last. Then each later word, which is less sure."""
    places = [*range(1, min(_WORDS, max(map(len, names)))), -1]
    numbers = np.array([int(next(filter(str.isdecimal, one[::-1]), "0")[-15:]) for one in names])

    def clue_of(name: str, values: list[str]) -> Clue:
        # Equal names in two folders are only two counters that both start from 0.
        counts = collections.Counter(value for value, _ in set(zip(values, names, strict=True)))
        clue = _clue(name, [value if counts[value] > 1 else "" for value in values])
        is_kind = not clue.counted and _are_scattered(clue.keys, numbers)
        return clue._replace(needs_pixels=clue.needs_pixels or is_kind)

    for place in places:
        yield clue_of("name's stem", ["_".join(words[:place]) for words in names])
    for place in places:
        clue = clue_of("word in the name", [_word_at(words, place) for words in names])
        # In `train_7` and `test_7`, the number is only a counter too.
        if len(set(apart_by(splits, clue.keys)[clue.keys >= 0])) < (clue.keys >= 0).sum():
            says_subject = clue.says_subject
            yield clue._replace(counted=says_subject, needs_classes=not says_subject)


def _word_at(words: tuple[str, ...], place: int) -> str:
    """A number keeps the word before it if that tells what it counts, as in `part7`."""
    word, before = "".join(words[place:][:1]), "".join(words[:place][-1:])
    if not word.isdecimal():
        return word
    # Otherwise only names that are built alike count the same thing.
    telling = _SUBJECT.fullmatch(before) or _SET_UP.fullmatch(before)
    return f"{before if telling else len(words)} {word}"


def _are_scattered(keys: np.ndarray, numbers: np.ndarray) -> bool:
    """`oak_s_000410` is a kind of tree, and a photo's number in some large collection."""
    values, sizes = np.unique(keys[keys >= 0], return_counts=True)
    if len(values) > 1:  # Where names differ in length, the commonest word is only their `s`.
        keys = np.where(keys == values[sizes.argmax()], -1, keys)
    same = keys[order := np.lexsort((numbers, keys))]
    steps = np.diff(numbers[order])[(same[1:] == same[:-1]) & (same[1:] >= 0)]
    usual = np.median(steps) if len(steps) else 0
    return bool(usual > _SCATTERED and np.mean(np.abs(steps - usual) < usual / 10) < 0.5)
