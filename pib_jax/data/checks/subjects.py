"""Groups that nobody declared. Any clue may give them, if they are many and small.

Groups are inferred from a column whose values repeat within classes, a folder level, a part of the
file names, or a burst of similar photos. They must be many and small, so that a camera or a site is
not taken for a subject: at least eight values repeat, and a typical group has at most 30 images. A
word such as `patient` or `video` lifts the limit on size, and one such as `camera` rules the values
out.

Inferred groups never cost a run its test score. Where they would, the images are split anyway, and
a caution stands beside the score. An inferred group of over eight times the usual size always
trains, and is never scored. Declared groups and copies are never split, and with fewer than four
groups in each of two classes there is no test score.

In `data.group`, a column or a pattern replaces the inference. A pattern must match every image's
path below the data's folder. A CSV file with `path` and `group` adds to the inference, and `none`
keeps only copies together.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from pib_jax.data.checks.bursts import SMALL
from pib_jax.data.checks.clues import Clue, apart_by, clues_of
from pib_jax.data.checks.near_copies import joined
from pib_jax.data.dataset import Listing
from pib_jax.data.reading import caution
from pib_jax.data.splits import classes_tested
from pib_jax.data.table import with_columns

# The first of each pair holds for groups that keep to their classes. Cameras and days do not.
_LEAST_GROUPS = 8, 10  # That repeat within a class.
_LEAST_LARGE = 8, 20  # In the usual class, if they are not small.
_LEAST_IN_CLASS = 3
_LEAST_CLEAN = 0.1  # The share of a given split that must be left to score.
_BURST = "burst of similar photos"


def with_inferred_groups(listing: Listing, likeness: np.ndarray | None) -> Listing:
    """Widens `group`, and adds what did so to `inferred`. `likeness` is of `groups.search`."""
    table, names = listing.table, []
    nearest = None if likeness is None else likeness["nearest"]
    clues = [
        one._replace(keys=keys)
        for clue in clues_of(listing)
        for one in _readings(table, clue)
        if _repeats(table, keys := _without_catch_alls(table, one.keys)) >= min(_LEAST_GROUPS)
    ]
    clues.sort(key=lambda clue: not _keeps_to_classes(table, clue.keys))
    for clue in (*clues, *_bursts(table, likeness)):
        if np.array_equal(group := _widened(table, clue.keys), table["group"]):
            continue
        if clue.name == _BURST or _are_subjects(table, clue, group, nearest):
            if np.isin(("val", "test"), table["given_split"]).any():
                keys = _sparing_a_given_split(table, clue, group)
            else:
                keys = _sparing_a_drawn_split(table, clue, group, listing.classes)
            if not np.array_equal(group := _widened(table, keys), table["group"]):
                table = with_columns(table, group=group)
                names += [clue.name] * (clue.name not in names)
    return dataclasses.replace(listing, table=table, inferred=tuple(names))


def _readings(table: np.ndarray, clue: Clue) -> Iterator[Clue]:
    """Each class may count its own subjects from 1, but so it would its cameras. A few subjects
    are likelier if the classes have different numbers of them, or each has few photos."""
    if not 1 < len(values := np.unique(clue.keys)) < len(table):
        return
    yield clue
    if clue.counted:
        own, sizes = apart_by(table["label"], clue.keys), _sizes(clue.keys, table["label"])
        ragged = len(np.unique(own)) < 0.8 * len(values) * len(np.unique(table["label"]))
        likely = clue.says_subject or ragged or np.median(sizes) <= len(values)
        yield clue._replace(keys=own, needs_pixels=not likely)


def _bursts(table: np.ndarray, likeness: np.ndarray | None) -> Iterator[Clue]:
    """Between the splits that a user gave, only a tight cluster is sure enough to be a leak."""
    if likeness is not None:
        loose = _within_splits(table, likeness["loose"])
        for keys in (likeness["tight"], loose):
            yield Clue(_BURST, _without_catch_alls(table, keys))


def _widened(table: np.ndarray, keys: np.ndarray) -> np.ndarray:
    rows = np.flatnonzero(keys >= 0)
    _, first, same = np.unique(keys[rows], return_index=True, return_inverse=True)
    return joined(table["group"], np.stack([rows, rows[first][same]], axis=1))


def _within_splits(table: np.ndarray, keys: np.ndarray) -> np.ndarray:
    repeated = table["given_split"] == "trainval"  # Such a list would join training and validation.
    return np.where(repeated, -1, apart_by(table["given_split"], keys))


def _sizes(*columns: np.ndarray) -> np.ndarray:
    """For each row, how many rows agree with it in all of these."""
    keys = np.ravel_multi_index([c + 1 for c in columns], [c.max() + 2 for c in columns])
    _, same, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return counts[same]


def _without_catch_alls(table: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """`IMG`, `unknown` or a likeness that most of a large class has is no subject."""
    most = np.maximum(SMALL, _sizes(table["label"]) / 2)
    return np.where(np.isin(keys, keys[_sizes(keys, table["label"]) > most]), -1, keys)


def _repeats(table: np.ndarray, keys: np.ndarray) -> int:
    """How many values some different pictures of a class share, though not all of them."""
    labels, sizes = table["label"], _sizes(keys, table["label"])
    shared = (_sizes(keys, labels, table["copy"]) < sizes) & (sizes < _sizes(labels))
    return len(np.unique(keys[shared & (keys >= 0)]))


def _keeps_to_classes(table: np.ndarray, keys: np.ndarray) -> bool:
    """Whether a group's images share their label over halfway from chance to always."""
    labels, keys = table["label"][keys >= 0], keys[keys >= 0]
    chance = (_sizes(labels) / len(labels)).mean()
    mates = _sizes(keys) - 1
    return bool(((_sizes(keys, labels) - 1) / mates.clip(1))[mates > 0].mean() > (1 + chance) / 2)


def _are_subjects(
    table: np.ndarray, clue: Clue, group: np.ndarray, nearest: np.ndarray | None
) -> bool:
    """`group` is what the clue would make of the groups so far."""
    keys, labels = clue.keys, table["label"]
    in_classes = _keeps_to_classes(table, keys)
    share = _sizes(group, labels) / _sizes(labels)  # Of its class, that an image's group holds.
    in_class = 1 / (np.bincount(labels, share) / np.bincount(labels).clip(1))[labels]
    look_alike = False
    if nearest is not None:
        judged = (keys >= 0) & (_sizes(keys) > 1)
        look_alike = (keys[nearest] == keys)[judged].mean() > (1 + share[judged].mean()) / 2
    usual, crossing = np.median(in_class), int(not (in_classes or clue.says_subject))
    many = _repeats(table, keys) >= _LEAST_GROUPS[crossing] and usual >= _LEAST_IN_CLASS
    small = np.median(_sizes(group)) <= SMALL or usual >= _LEAST_LARGE[crossing]
    small |= clue.says_subject
    believed = not clue.needs_pixels and (in_classes or not clue.needs_classes)
    return bool(many and (look_alike or (small and believed)))


def _sparing_a_given_split(table: np.ndarray, clue: Clue, group: np.ndarray) -> np.ndarray:
    """The clue's keys, but apart by split if they would mark nearly all its images as leaks."""
    given = table["given_split"]
    held = given == (split := "test" if "test" in given else "val")
    learnt = ~held & (given != "trainval")
    before, after = (held & ~np.isin(one, one[learnt]) for one in (table["group"], group))
    had, has = (len(set(table["label"][clean])) for clean in (before, after))
    if after.sum() >= _LEAST_CLEAN * before.sum() and has >= min(2, had):
        return clue.keys
    caution(
        f"{held.sum() - after.sum():,} of the {held.sum():,} {split} images share their "
        f"{clue.name} with training images. If that means the same subject, the score is too high; "
        "pool the images, and let pib_jax split them."
    )
    return _within_splits(table, clue.keys)


def _sparing_a_drawn_split(
    table: np.ndarray, clue: Clue, group: np.ndarray, classes: Sequence[str]
) -> np.ndarray:
    """The clue's keys, but none in the classes that a test split cannot do without."""
    labels, tested = table["label"], classes_tested(with_columns(table, group=group))
    # A class that is mostly copies of one picture has no score to spare.
    copied = labels[2 * _sizes(table["copy"], labels) > _sizes(labels)]
    spared = np.setdiff1d(classes_tested(table), copied)
    if len(tested) >= 2 or len(spared) < 2:
        return clue.keys
    short = np.setdiff1d(spared, tested)
    caution(
        f"By their {clue.name}, the images of {classes[short[0]]!r} show too few subjects to hold "
        "any out. They were split all the same, so the score may be too high for new subjects."
    )
    return np.where(np.isin(labels, short), -1, clue.keys)
