"""Splits that a data set does not bring with it: the user's, and the benchmark authors'."""

import collections
import dataclasses
import random
from collections.abc import Sequence

import numpy as np

from pib_jax.data.cache import digest
from pib_jax.data.table import UNSPLIT, members
from pib_jax.errors import UserError

_KEPT = 2  # Groups that a class keeps for training.
_OUTSIZED = 8  # In usual groups of its class.


@dataclasses.dataclass(frozen=True)
class SplitRule:
    seed: int = 0
    val_fraction: float = 0.15
    test_fraction: float = 0.15

    def __post_init__(self) -> None:
        val, test = self.val_fraction, self.test_fraction
        if not (val >= 0 and test >= 0 and val + test < 1):
            raise UserError(
                f"data.val_fraction ({val}) and data.test_fraction ({test}) must be at least 0, "
                "and their sum below 1."
            )


@dataclasses.dataclass(frozen=True)
class EarlierSplit:
    """Where the images lay in a stored run."""

    seen: np.ndarray  # Digests of all that the run, or one before it, trained or validated on.
    held_out: np.ndarray  # Pairs of a digest and a split. Empty if the run did not record them.
    by_name: dict[str, str]  # The split that was drawn for each path.
    folds: int = 0  # Of its cross-validation.
    # By the digest and by the path of each image that it learnt from, its fold or else -1.
    fold_of: dict[bytes | str, int] = dataclasses.field(default_factory=dict)

    def places(self, names: Sequence[str], digests: np.ndarray) -> list[str]:
        """An image is known by its content, or else by its name. A new one's place is empty."""
        seen = set(self.seen.tolist())
        held = {content: split.decode() for content, split in self.held_out.tolist()}

        def place(name: str, content: bytes) -> str:
            named = self.by_name.get(name, "")
            if content not in seen:
                return held.get(content, named)
            return "val" if (held.get(content) if held else named) == "val" else "train"

        return list(map(place, names, digests.tolist()))


def divisible(table: np.ndarray) -> np.ndarray:
    """Which rows a missing split is drawn from."""
    return np.isin(table["given_split"], (UNSPLIT, "train"))


def held_out_share(table: np.ndarray) -> float:
    """For validation, and again for the test: a fifth of a small set, 1,500 of a large one."""
    count = int(divisible(table).sum())
    return 0.2 if count < 500 else min(0.15, round(1500 / count, 4))


def stratify(table: np.ndarray, rule: SplitRule) -> np.ndarray:
    """Each row's split, with each class in proportion and each group whole.

    The order within a class comes from the images and the seed, so renaming files changes nothing.
    A class keeps two groups for training before it gives any away, and then gives each split at
    least one while it can. A group with several labels counts for the rarest.
    """
    labels, digests, groups = table["label"], table["digest"].tolist(), table["group"]
    owners, by_class = owners_of(table), collections.defaultdict(list)
    for group in members(groups):
        rank = digest(b"%d " % rule.seed + min(digests[index] for index in group))
        by_class[owners[group[0]]].append((rank, group.tolist()))
    splits, dwarfs = np.full(len(table), "train"), outsized(table)
    for ranked in by_class.values():
        left = [group for _, group in sorted(ranked)]
        left.sort(key=lambda group: not dwarfs[group[0]])
        for split, fraction in (("val", rule.val_fraction), ("test", rule.test_fraction)):
            wanted = max(1, round(fraction * len(ranked))) if fraction else 0
            for _ in range(min(wanted, len(left) - _KEPT)):
                splits[left.pop()] = split
    for label in np.setdiff1d(labels, labels[splits == "train"]):  # All its groups were another's.
        splits[groups == groups[labels == label][table["digest"][labels == label].argmin()]] = (
            "train"
        )
    return splits


def outsized(table: np.ndarray) -> np.ndarray:
    """The rows of found groups that dwarf their class's others. One would be most of a score."""
    _, first, numbers, sizes = np.unique_all(table["group"])
    usual = np.zeros(len(sizes))
    for alike in members(owners_of(table)[first]):
        usual[alike] = np.median(sizes[alike])
    return ((sizes > _OUTSIZED * usual) & (table["given_group"][first] == ""))[numbers]


def owners_of(table: np.ndarray) -> np.ndarray:
    """For each row, the rarest class in its group."""
    by_size = np.argsort(np.bincount(table["label"]), kind="stable")
    rarest = np.full(table["group"].max(initial=0) + 1, len(by_size))
    np.minimum.at(rarest, table["group"], np.argsort(by_size)[table["label"]])
    return by_size[rarest[table["group"]]]


def classes_tested(table: np.ndarray, least: int = _KEPT + 2) -> np.ndarray:
    """Those that have so many groups: by default, enough for `stratify` to test them."""
    owners, first = owners_of(table), np.unique(table["group"], return_index=True)[1]
    return np.unique(table["label"][np.bincount(owners[first])[owners] >= least])


def extend(table: np.ndarray, places: Sequence[str], rule: SplitRule) -> np.ndarray:
    """Keeps the images that have a place, and divides the others as `stratify` does.

    A group goes to the first of train, val and test that holds any of its images. If the rule
    does without a split, its validation images train, and its test images count as new.
    """
    splits, groups = np.full(len(table), "", "U5"), table["group"]
    becomes = {"test": "test" if rule.test_fraction else ""}
    becomes |= {"val": "val" if rule.val_fraction else "train", "train": "train"}
    for place, split in becomes.items():
        splits[np.isin(groups, groups[np.array(places) == place])] = split
    splits[splits == ""] = stratify(table[splits == ""], rule)
    return splits


def carve(how: str, labels: np.ndarray, paths: Sequence[str]) -> tuple[list[int], list[int]]:
    """Train and val indices as the PIB authors cut them from an official training set.

    `per_class` takes a shuffled tenth of each class; `tail` the last fifth in the given order;
    `shuffled` the last fifth after one shuffle.
    """
    rng = random.Random(42)
    if how == "per_class":
        train: list[int] = []
        val: list[int] = []
        for rows in members(labels):
            rng.shuffle(order := sorted(rows.tolist(), key=paths.__getitem__))
            count = round(0.1 * len(order))
            val += order[:count]
            train += order[count:]
        return train, val
    order = list(range(len(labels)))
    if how == "shuffled":
        rng.shuffle(order)
    cut = len(order) * 4 // 5
    return order[:cut], order[cut:]
