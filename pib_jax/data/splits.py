"""Splits that a data set does not bring with it: the user's, and the benchmark authors'."""

import collections
import dataclasses
import logging
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pib_jax import storage
from pib_jax.data.checks.scan import digest
from pib_jax.data.dataset import UNSPLIT, Listing
from pib_jax.errors import UserError

FORMAT_VERSION = 1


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
    """Where the images lay in the run that a new one starts from."""

    seen: np.ndarray  # Digests of all that the run, or one before it, trained or validated on.
    held_out: np.ndarray  # A `content` digest and a `split`. Runs of release 0.1.0 have none.
    by_name: dict[str, str]

    def places(self, names: Sequence[str], contents: np.ndarray) -> list[str]:
        """An image is known by its content, or else by its name. A new one's place is empty."""
        seen = set(self.seen.tolist())
        held = {content: split.decode() for content, split in self.held_out.tolist()}

        def place(name: str, content: bytes) -> str:
            named = self.by_name.get(name, "")
            if content not in seen:
                return held.get(content, named)
            return "val" if (held.get(content) if held else named) == "val" else "train"

        return list(map(place, names, contents.tolist()))


def held_out_share(listing: Listing) -> float:
    """For validation, and again for the test: a fifth of a small set, 1,500 of a large one."""
    count = len(listing.splits.get(UNSPLIT, listing.splits.get("train", ())))
    return 0.2 if count < 500 else min(0.15, round(1500 / count, 4))


def stratify(
    labels: np.ndarray, contents: np.ndarray, groups: np.ndarray, rule: SplitRule
) -> dict[str, np.ndarray]:
    """Indices of train, val and test, with each class in proportion and each group whole.

    The order within a class comes from the images and the seed, so renaming files changes nothing.
    A class keeps two groups for training before it gives any away, and then gives each split at
    least one while it can. A group with several labels counts for the rarest.
    """
    members = collections.defaultdict(list)
    for index, number in enumerate(groups.tolist()):
        members[number].append(index)
    digests, sizes = contents.tolist(), np.bincount(labels)
    by_class = collections.defaultdict(list)
    for group in members.values():
        rank = digest(b"%d " % rule.seed + min(digests[index] for index in group))
        by_class[min((sizes[labels[i]], labels[i]) for i in group)].append((rank, group))

    chosen: dict[str, list[int]] = {"train": [], "val": [], "test": []}
    for ranked in by_class.values():
        left = [group for _, group in sorted(ranked)]
        for split, fraction in (("val", rule.val_fraction), ("test", rule.test_fraction)):
            wanted = max(1, round(fraction * len(ranked))) if fraction else 0
            for _ in range(min(wanted, len(left) - 2)):
                chosen[split] += left.pop()
        chosen["train"] += [index for group in left for index in group]
    return {split: np.sort(indices) for split, indices in chosen.items() if indices}


def extend(
    places: Sequence[str],
    labels: np.ndarray,
    contents: np.ndarray,
    groups: np.ndarray,
    rule: SplitRule,
) -> dict[str, np.ndarray]:
    """Keeps the images that have a place, and divides the others as `stratify` does.

    A group goes to the first of train, val and test that holds any of its images. If the rule
    does without a split, its validation images train, and its test images count as new.
    """
    shares = {"train": 1, "val": rule.val_fraction, "test": rule.test_fraction}
    places = ["train" if place == "val" and not rule.val_fraction else place for place in places]
    chosen, new = {}, np.ones(len(labels), bool)
    for split in filter(shares.get, shares):
        members = new & np.isin(groups, groups[np.array(places) == split])
        chosen[split], new = np.flatnonzero(members), new & ~members
    rows = np.flatnonzero(new)
    for split, added in stratify(labels[rows], contents[rows], groups[rows], rule).items():
        chosen[split] = np.union1d(chosen[split], rows[added])
    return {split: indices for split, indices in chosen.items() if len(indices)}


def make_record(
    names: Sequence[str], parts: dict[str, np.ndarray], rule: SplitRule
) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        **dataclasses.asdict(rule),
        "splits": {split: [names[i] for i in indices] for split, indices in parts.items()},
    }


def read_record(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """A saved split, and the split of each image that it names."""
    record = storage.read_json(path)
    storage.check_format(path, record, FORMAT_VERSION)
    saved = record.get("splits")
    if not isinstance(saved, dict) or not all(
        split in ("train", "val", "test")
        and isinstance(members, list)
        and all(isinstance(member, str) for member in members)
        for split, members in saved.items()
    ):
        raise UserError(f'{path} must list the images of train, val and test under "splits".')
    return record, {name: split for split, members in saved.items() for name in members}


def replay(path: Path, names: Sequence[str]) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The indices that a saved split gives to these images, and its record."""
    record, place = read_record(path)
    saved = record["splits"]
    if missing := sorted(place.keys() - set(names)):
        raise UserError(
            f"{path} names {len(missing)} image(s) that are gone or unreadable, such as "
            f"{missing[0]}. Put them back, or start a new run."
        )
    places = np.array([place.get(name, "") for name in names])
    if new := int((places == "").sum()):
        logging.getLogger(__name__).warning(
            "Left out %d image(s) that %s does not list. To use them, train in a new --workdir.",
            *(new, path),
        )
    return {s: np.flatnonzero(places == s) for s in saved if saved[s]}, record


def carve(how: str, labels: np.ndarray, paths: Sequence[str]) -> tuple[list[int], list[int]]:
    """Train and val indices as the PIB authors cut them from an official training set.

    `per_class` takes a shuffled tenth of each class; `tail` the last fifth in the given order;
    `shuffled` the last fifth after one shuffle.
    """
    rng = random.Random(42)
    if how == "per_class":
        train: list[int] = []
        val: list[int] = []
        for label in np.unique(labels):
            members = sorted(np.flatnonzero(labels == label).tolist(), key=paths.__getitem__)
            rng.shuffle(members)
            count = round(0.1 * len(members))
            val += members[:count]
            train += members[count:]
        return train, val
    order = list(range(len(labels)))
    if how == "shuffled":
        rng.shuffle(order)
    cut = len(order) * 4 // 5
    return order[:cut], order[cut:]
