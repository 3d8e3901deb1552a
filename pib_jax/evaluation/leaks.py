"""Finds the scored images that are not new to a model, since they would flatter its score."""

from typing import NamedTuple

import numpy as np

from pib_jax.data.balance import is_benchmark
from pib_jax.data.checks.groups import overlaps
from pib_jax.data.dataset import Dataset
from pib_jax.data.table import FOLDS
from pib_jax.store.result import Overlap
from pib_jax.targets import Scores

_OF_PARENT = "are known to the model that this one started from"
_OF_VALIDATION = "have a copy or a group among the validation images"
_SEEN = "are among the model's training or validation images, or share a group with one"


class Leaks(NamedTuple):
    """Of one split."""

    kinds: dict[str, np.ndarray]  # Which images, by the end of a sentence about them.
    counted: np.ndarray  # The images that the headline counts.

    def overlaps(self, split: str, scores: Scores | None) -> list[Overlap]:
        """`scores` are those of this split."""
        rest = ~np.any(list(self.kinds.values()), axis=0)
        known = scores and self.kinds and rest.any()
        accuracy = scores.among(rest).accuracy if scores and known else None
        return [
            Overlap(split=split, what=what, images=int(shared.sum()), rest_accuracy=accuracy)
            for what, shared in self.kinds.items()
        ]


def in_own_split(dataset: Dataset, split: str, trained: str, inherited: np.ndarray) -> Leaks:
    """`inherited` marks the split's images that the starting weights know."""
    if split == FOLDS:  # An image that any fold's model knows was given no fold.
        return Leaks({}, np.ones(len(dataset.rows[split]), bool))
    if split in ("train", "trainval") or (split, trained) == ("val", "trainval"):
        everything = np.ones(len(dataset.rows[split]), bool)
        return Leaks({"helped to choose the model": everything}, ~everything)
    kinds = overlaps(dataset, split, trained) | {_OF_PARENT: inherited}
    leaks = _gathered(dataset, split, kinds)
    if split != "test" or trained != "train" or not (close := overlaps(dataset, split, "val")):
        return leaks
    strict = _gathered(dataset, split, kinds | {_OF_VALIDATION: np.any([*close.values()], axis=0)})
    if leaks.kinds or strict.counted.any():
        return strict
    # The test split is a second validation split. Those only choose among models, so it counts.
    return strict._replace(counted=leaks.counted)


def in_other_data(dataset: Dataset, split: str, seen: np.ndarray) -> Leaks:
    """`seen` are the digests of all that the model has trained or validated on."""
    return _gathered(dataset, split, {_SEEN: kin_of(dataset, split, seen)})


def seen_before(dataset: Dataset, split: str, seen: np.ndarray) -> np.ndarray:
    """Which images only the runs before this one account for, of all that it has `seen`."""
    table = dataset.table
    own = np.isin(table["split"], ("train", "val")) | table["trainval"]
    return kin_of(dataset, split, np.setdiff1d(seen, table["digest"][own]))


def kin_of(dataset: Dataset, split: str, digests: np.ndarray) -> np.ndarray:
    """Which images of a split are among these, or in a group with one that is."""
    table, rows = dataset.table, dataset.rows[split]
    if not dataset.is_own:
        return np.isin(rows["digest"], digests)
    return np.isin(rows["group"], table["group"][np.isin(table["digest"], digests)])


def _gathered(dataset: Dataset, split: str, kinds: dict[str, np.ndarray]) -> Leaks:
    """An image is listed under the first kind that has it."""
    clean, found = np.ones(len(dataset.rows[split]), bool), {}
    for what, shared in kinds.items():
        if (shared := shared & clean).any():
            found[what], clean = shared, clean & ~shared
    return Leaks(found, clean | is_benchmark(dataset))
