"""From a reader's listing to a data set: checks, class matching, splits and the fingerprint."""

import collections
import dataclasses
import functools
import hashlib
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pib_jax.data import splits
from pib_jax.data.checks import anomalies, groups
from pib_jax.data.checks.scan import Scan, scan
from pib_jax.data.dataset import (
    UNSPLIT,
    Dataset,
    InRange,
    Joined,
    Listing,
    Source,
    StoredSource,
    Subset,
)
from pib_jax.data.decoder import COMMON_FORMATS
from pib_jax.data.readers.inventory import Inventory
from pib_jax.data.readers.text import ClassMatcher
from pib_jax.data.reading import collecting_remarks, remark
from pib_jax.errors import UserError, unknown_choice

logger = logging.getLogger(__name__)

SPLITS = ("train", "val", "test")
TINY = 5
"""A class with fewer training images than this is reported."""


class _Part(NamedTuple):
    source: Source
    facts: np.ndarray
    kin: np.ndarray  # `groups.KIN`

    def take(self, indices: np.ndarray) -> "_Part":
        return _Part(Subset(self.source, indices), self.facts[indices], self.kin[indices])


@dataclasses.dataclass(frozen=True)
class Inspection:
    """A data set without its unreadable images, and what is wrong with it."""

    dataset: Dataset
    facts: dict[str, np.ndarray]  # `scan.FACTS` of each split.
    unreadable: dict[str, str]  # Name to cause.
    account: Inventory | None
    remarks: list[str]  # Guesses and doubts.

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
    earlier: splits.EarlierSplit | None = None,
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
    named: dict[str, list[str]] = {}
    scanned, reading, record = [], listing.reading, None
    for split, source in listing.splits.items():
        if reading.pixel_range:
            source = InRange(source, reading.pixel_range)
        result = _scan(listing, split, source, workers, fresh)
        unreadable |= {source.name(index): cause for index, cause in result.errors.items()}
        scanned.append((source, result.facts))
        part = _Part(source, result.facts, np.zeros(len(source), groups.KIN))
        readable = np.flatnonzero(result.facts["width"])
        if len(readable):
            parts[split] = part.take(readable) if result.errors else part
            names = listing.groups.get(split) or [""] * len(source)
            named[split] = [names[index] for index in readable]

    own = listing.is_own and bool(parts)
    with collecting_remarks() as remarks:
        if own:
            sources = {split: (part.source, part.facts) for split, part in parts.items()}
            kin, reading = groups.relate(sources, named, listing, workers)
            parts = {split: part._replace(kin=kin[split]) for split, part in parts.items()}
            anomalies.about_pixels([sources[s] for s in sources if s != "trainval"], reading)
            anomalies.about_labels(listing.classes, {s: p.source.labels for s, p in parts.items()})
        if split_file is not None or classes is None:
            record = _divide(parts, listing, rule, split_file, earlier)
    if UNSPLIT in parts:
        parts["test"] = parts.pop(UNSPLIT)
    if "train" in parts and "val" in parts and "trainval" not in parts:
        train, val = parts["train"], parts["val"]
        rows = np.concatenate([train.facts, val.facts]), np.concatenate([train.kin, val.kin])
        parts["trainval"] = _Part(Joined(train.source, val.source), *rows)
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
        kin={split: part.kin for split, part in parts.items()} if own else {},
        group_name=listing.group_name,
        reading=reading,
    )
    facts, account = {split: part.facts for split, part in parts.items()}, listing.account
    return Inspection(
        dataset, facts, unreadable, account, (account.remarks if account else []) + remarks
    )


def _scan(listing: Listing, split: str, source: StoredSource, workers: int, fresh: bool) -> Scan:
    reading, key = listing.reading, f"{listing.root}|{listing.name}|{listing.variant}|{split}"
    sketches = listing.is_own and reading.near_copies and reading.known_copies is None
    result = scan(source, key, workers, fresh=fresh, sketches=sketches)
    if reading.first_edition:  # What it could not read, it went without.
        common = np.array(["", "MPO", *COMMON_FORMATS], "S")
        for index in np.flatnonzero(~np.isin(result.facts["format"], common)).tolist():
            result.errors[index] = "this run began before pib_jax could read its format"
            result.facts["width"][index] = 0
    return result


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
    parts: dict[str, _Part],
    listing: Listing,
    rule: splits.SplitRule,
    split_file: Path | None,
    earlier: splits.EarlierSplit | None,
) -> dict[str, Any] | None:
    """Divides unsplit images, or cuts val from train, in place. Returns the record of it."""
    pool = UNSPLIT if UNSPLIT in parts else "train"
    complete = pool == "train" and ("val" in parts or not rule.val_fraction)
    if pool not in parts or (complete and split_file is None):
        return None
    part = parts.pop(pool)
    prefix = f"{listing.root}{os.sep}"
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
        together = part.kin["group"] if listing.is_own else part.facts["pixels"]
        images = part.source.labels, part.facts["content"], together
        if earlier:
            places = earlier.places(names, part.facts["content"])
            chosen = splits.extend(places, *images, rule)
            known = sum(map(bool, places))
            logger.info(
                "Kept the split of %d earlier images; %d are new.", known, len(names) - known
            )
        else:
            chosen = splits.stratify(*images, rule)
        _check_held_out(listing, part, chosen, rule)
        record = splits.make_record(names, chosen, rule)
    parts.update({split: part.take(indices) for split, indices in chosen.items()})
    return record


def _check_held_out(
    listing: Listing, part: _Part, chosen: dict[str, np.ndarray], rule: splits.SplitRule
) -> None:
    """Large groups can leave nothing to hold out."""
    labels, judged = part.source.labels, "test" if rule.test_fraction else "val"
    if not listing.is_own or not (rule.test_fraction or rule.val_fraction):
        return
    if judged not in chosen and listing.group_name and listing.reading.group:
        raise UserError(
            f"data.group={listing.reading.group} makes {len(np.unique(part.kin['group']))} "
            f"group(s), which leaves none for the {judged} split. A class needs four."
        )
    sizes = np.bincount(labels)
    absent = np.setdiff1d(np.flatnonzero(sizes >= 2 * TINY), labels[chosen.get(judged, [])])
    if len(absent):
        names = ", ".join(listing.classes[label] for label in absent[:5])
        remark(
            f"{len(absent)} class(es) have too few groups to give the {judged} split any, so the "
            f"score says nothing about them: {names}."
        )


def _fingerprint(classes: tuple[str, ...], parts: dict[str, _Part]) -> str:
    total = hashlib.sha256(json.dumps(classes).encode())
    for split, (source, facts, _) in parts.items():
        total.update(f"{split} {len(source)}".encode())
        total.update(facts["content"].tobytes())
        total.update(source.labels.astype("<i4").tobytes())
    return total.hexdigest()[:32]
