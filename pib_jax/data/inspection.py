"""From a reader's listing to a data set: checks, class matching, splits and the fingerprint."""

import collections
import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pib_jax.data import splits
from pib_jax.data.dataset import UNSPLIT, Dataset, Joined, Listing, Source, Subset
from pib_jax.data.scan import scan
from pib_jax.data.sources.text import ClassMatcher
from pib_jax.errors import UserError, unknown_choice

SPLITS = ("train", "val", "test")
TINY = 5
"""A class with fewer training images than this is reported."""


class _Part(NamedTuple):
    source: Source
    facts: np.ndarray

    def take(self, indices: np.ndarray) -> "_Part":
        return _Part(Subset(self.source, indices), self.facts[indices])


@dataclasses.dataclass(frozen=True)
class Inspection:
    """A data set without its unreadable images, and what is wrong with it."""

    dataset: Dataset
    facts: dict[str, np.ndarray]  # `scan.FACTS` of each split.
    unreadable: dict[str, str]  # Name to cause.

    @functools.cached_property
    def copies(self) -> list[list[tuple[str, int]]]:
        """Groups of (split, index) that show the same pixels."""
        groups = collections.defaultdict(list)
        for split in SPLITS:
            if split in self.facts:
                for index, pixels in enumerate(self.facts[split]["pixels"].tolist()):
                    groups[pixels].append((split, index))
        return [group for group in groups.values() if len(group) > 1]

    def leaks(self) -> list[list[tuple[str, int]]]:
        """Copies that lie in more than one split."""
        return [group for group in self.copies if len({split for split, _ in group}) > 1]

    def conflicts(self) -> list[list[tuple[str, int]]]:
        """Copies that have more than one label."""
        sources = self.dataset.splits
        return [g for g in self.copies if len({sources[s].labels[i] for s, i in g}) > 1]

    def counts(self, split: str) -> np.ndarray:
        return np.bincount(self.dataset.splits[split].labels, minlength=len(self.dataset.classes))

    def tiny_classes(self) -> dict[str, int]:
        if "train" not in self.dataset.splits:
            return {}
        sizes = zip(self.dataset.classes, self.counts("train").tolist(), strict=True)
        return {name: size for name, size in sizes if size < TINY}


def inspect_listing(
    listing: Listing,
    rule: splits.SplitRule,
    *,
    split_file: Path | None = None,
    classes: Sequence[str] | None = None,
    workers: int = 0,
    fresh: bool = False,
) -> Inspection:
    """Checks every image, and makes the splits that are missing."""
    if classes is not None:
        listing = _match_classes(listing, tuple(classes))
    elif listing.strays:
        name, place = next(iter(listing.strays.items()))
        known = (other for other in listing.classes if other not in listing.strays)
        raise UserError(
            f"{place}: the training split has no such class. {unknown_choice('class', name, known)}"
            " Rename it, remove it, or give it training images."
        )
    parts: dict[str, _Part] = {}
    unreadable: dict[str, str] = {}
    scanned = []
    for split, source in listing.splits.items():
        key = f"{listing.root}|{listing.name}|{listing.variant}|{split}"
        result = scan(source, key, workers, fresh=fresh)
        unreadable |= {source.name(index): cause for index, cause in result.errors.items()}
        scanned.append((source, result.facts))
        part = _Part(source, result.facts)
        if result.errors:
            part = part.take(np.flatnonzero(result.facts["width"]))
        if len(part.source):
            parts[split] = part

    record = None
    if split_file is not None or classes is None:
        record = _divide(parts, listing.root, rule, split_file)
    if UNSPLIT in parts:
        parts["test"] = parts.pop(UNSPLIT)
    if "train" in parts and "val" in parts and "trainval" not in parts:
        train, val = parts["train"], parts["val"]
        facts = np.concatenate([train.facts, val.facts])
        parts["trainval"] = _Part(Joined(train.source, val.source), facts)
    parts = {split: parts[split] for split in (*SPLITS, "trainval") if split in parts}
    dataset = Dataset(
        name=listing.name,
        classes=listing.classes,
        splits={split: part.source for split, part in parts.items()},
        variant=listing.variant,
        official=listing.official and not unreadable and record is None,
        fingerprint=_fingerprint(listing.classes, parts),
        split_record=record,
        contents={split: part.facts["content"] for split, part in parts.items()},
        scanned=tuple(scanned),
    )
    return Inspection(dataset, {split: part.facts for split, part in parts.items()}, unreadable)


def _match_classes(listing: Listing, classes: tuple[str, ...]) -> Listing:
    """Renumbers the labels to follow another list of class names."""
    if listing.classes == classes:
        return listing
    match = ClassMatcher(classes)
    numbers = np.array([-1 if (n := match(name)) is None else n for name in listing.classes])
    matched = {}
    for split, source in listing.splits.items():
        labels = numbers[source.labels]
        if (labels < 0).any():
            index = int(np.argmin(labels))
            error = unknown_choice("class", listing.classes[source.labels[index]], classes)
            raise UserError(f"{source.name(index)} has a class that the model lacks. {error}")
        matched[split] = Subset(source, np.arange(len(source)), labels)
    return dataclasses.replace(listing, classes=classes, splits={**matched})


def _divide(
    parts: dict[str, _Part], root: Path | None, rule: splits.SplitRule, split_file: Path | None
) -> dict[str, Any] | None:
    """Divides unsplit images, or cuts val from train, in place. Returns the record of it."""
    pool = UNSPLIT if UNSPLIT in parts else "train"
    complete = pool == "train" and ("val" in parts or not rule.val_fraction)
    if pool not in parts or (complete and split_file is None):
        return None
    part = parts.pop(pool)
    prefix = f"{root}{os.sep}"
    names = [part.source.name(i).removeprefix(prefix) for i in range(len(part.source))]
    if split_file is not None:
        chosen, record = splits.replay(split_file, names)
        if clash := sorted(chosen.keys() & parts.keys()):
            raise UserError(
                f"{split_file} makes a {clash[0]} split, and the data now has one of its own. "
                "Remove it, or start a new run."
            )
    else:
        if pool == "train":
            rule = dataclasses.replace(rule, test_fraction=0.0)
        chosen = splits.stratify(part.source.labels, part.facts, rule)
        record = splits.make_record(names, chosen, rule)
    parts.update({split: part.take(indices) for split, indices in chosen.items()})
    return record


def _fingerprint(classes: tuple[str, ...], parts: dict[str, _Part]) -> str:
    total = hashlib.sha256(json.dumps(classes).encode())
    for split, (source, facts) in parts.items():
        total.update(f"{split} {len(source)}".encode())
        total.update(facts["content"].tobytes())
        total.update(source.labels.astype("<i4").tobytes())
    return total.hexdigest()[:32]
