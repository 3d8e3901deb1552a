"""Which images are not independent: those that share a group, and copies of one picture."""

import csv
import dataclasses
import functools
import io
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from pib_jax.data.checks import near_copies
from pib_jax.data.checks.scan import digest, recall, remember
from pib_jax.data.dataset import Dataset, Joined, Listing, Source, Subset
from pib_jax.data.readers.columns import LEAST_GROUPS, called
from pib_jax.data.readers.text import read_text
from pib_jax.data.reading import NONE, Reading, collecting_remarks, remark
from pib_jax.errors import UserError

KIN = np.dtype([("copy", "<i8"), ("group", "<i8")])
"""Numbers that an image shares with its near-copies, and with all that must stay with it."""

_LARGEST_BURST = 8  # Up to this size, copies stay together even if they are most of their class.


def with_groups(listing: Listing, reading: Reading) -> Listing:
    """Applies `data.group`, and judges a column that was taken for the group unasked."""
    listing, given = dataclasses.replace(listing, reading=reading), reading.group
    if not listing.account:
        reading.refuse_unused(listing.name, "group")
        return listing
    account, column = listing.account, listing.group_name
    if given not in ("", NONE) and not called([column], given):
        from_file = given.lower().endswith(".csv")
        groups = (_from_file if from_file else _by_pattern)(listing, reading)
        name = f"group in {Path(given).name}" if from_file else f"match of {given}"
        if from_file and column:  # The file adds to the column, and does not replace it.
            return _joined(listing, groups)
        return dataclasses.replace(listing, groups=groups, group_name=name)
    if column and not given:
        if _too_few(listing):
            account.remarks.append(
                f"The column {column!r} has too few values in each class to split by, so it was "
                f"not used, and the score may be too high. To confirm that, set data.group={NONE}."
            )
            return dataclasses.replace(listing, groups={}, group_name="")
        account.how.append(f"groups in {column!r}, unless you set data.group={NONE}")
    return listing


def _too_few(listing: Listing) -> bool:
    """As with a column `group` that says treated or control."""
    classes: dict[int, set[object]] = {}
    for split, source in listing.splits.items():
        for index, label in enumerate(source.labels.tolist()):
            classes.setdefault(label, set()).add(listing.groups[split][index] or (split, index))
    most = max(map(len, classes.values()))
    return most < LEAST_GROUPS


def _names(listing: Listing) -> dict[str, list[str]]:
    return {split: list(map(s.name, range(len(s)))) for split, s in listing.splits.items()}


def _by_pattern(listing: Listing, reading: Reading) -> dict[str, list[str]]:
    try:
        pattern = re.compile(reading.group)
    except re.error as error:
        raise UserError(f"data.group is neither a column nor a pattern ({error}).") from None

    def group_of(name: str) -> str:
        path = name.removeprefix(f"{listing.root}{os.sep}").replace(os.sep, "/")
        if match := pattern.search(path):
            return "\0".join(match.groups("")) or match[0]
        if reading.optional:
            return ""
        raise UserError(
            f"data.group={reading.group} is no column, and as a regular expression it does not "
            f"match {path}. For names such as part7_shot2.jpg, write '(part\\d+)_'."
        )

    return {split: list(map(group_of, names)) for split, names in _names(listing).items()}


def _from_file(listing: Listing, reading: Reading) -> dict[str, list[str]]:
    """The `duplicates.csv` of `pib check --deep`."""
    if reading.optional:
        return {}
    path, names = Path(reading.group).expanduser(), _names(listing)
    with collecting_remarks():
        rows = csv.DictReader(io.StringIO(read_text(path)), restval="")
    if not {"path", "group"} <= set(rows.fieldnames or ()):
        raise UserError(f"data.group: {path} must start with the row path,group.")
    known = {row["path"]: row["group"] for row in rows}
    if strangers := known.keys() - {name for split in names.values() for name in split}:
        raise UserError(f"data.group: {path} lists {min(strangers)}, which is not in the data.")
    return {split: [known.get(name, "") for name in names[split]] for split in names}


def _joined(listing: Listing, more: dict[str, list[str]]) -> Listing:
    first, second = ([g for split in more for g in one[split]] for one in (listing.groups, more))
    numbers = iter(clusters(len(first), first, second).tolist())
    groups = {split: [str(next(numbers)) for _ in more[split]] for split in more}
    return dataclasses.replace(listing, groups=groups or listing.groups)


def clusters(count: int, *keys: Iterable[object]) -> np.ndarray:
    """Joins the images that agree in any one of the keys. An empty key joins none."""
    joined = near_copies.Clusters(count)
    for column in keys:
        first: dict[object, int] = {}
        for index, key in enumerate(column):
            if key != "":
                joined.join(first.setdefault(key, index), index)
    return joined.numbers()


def relate(
    parts: dict[str, tuple[Source, np.ndarray]],
    named: dict[str, list[str]],
    listing: Listing,
    workers: int,
) -> tuple[dict[str, np.ndarray], Reading]:
    """Each split's `KIN`, and the reading with the near-copies that were found."""
    source = functools.reduce(Joined, (source for source, _ in parts.values()))
    facts, reading = np.concatenate([facts for _, facts in parts.values()]), listing.reading
    distinct = np.sort(np.unique(facts["content"], return_index=True)[1])
    if reading.known_copies is None and reading.near_copies:
        order = distinct[np.argsort(source.labels[distinct], kind="stable")]
        found = _search(Subset(source, order), facts[order], workers)
        reading = dataclasses.replace(reading, known_copies=found)
    known = {
        content: n for n, copies in enumerate(reading.known_copies or ()) for content in copies
    }
    near = [known.get(content, "") for content in facts["content"].tolist()]
    for number in _too_large([near[i] for i in distinct], source.labels[distinct], listing.classes):
        near = ["" if other == number else other for other in near]
    kin = np.empty(len(facts), KIN)
    kin["copy"] = clusters(len(kin), facts["pixels"].tolist(), near)
    kin["group"] = clusters(len(kin), kin["copy"].tolist(), (g for s in parts for g in named[s]))
    ends = np.cumsum([len(source) for source, _ in parts.values()])
    return dict(zip(parts, np.split(kin, ends[:-1]), strict=True)), reading


def _search(source: Source, facts: np.ndarray, workers: int) -> tuple[tuple[bytes, ...], ...]:
    contents = facts["content"]
    key = f"near-copies|{digest(contents.tobytes() + source.labels.tobytes()).hex()}"
    if (numbers := recall(key)) is None:
        remember(key, numbers := near_copies.find(facts, source, workers))
    copies: dict[int, list[bytes]] = {}
    for index in np.flatnonzero(np.bincount(numbers)[numbers] > 1):
        copies.setdefault(numbers[index], []).append(contents[index].item())
    return tuple(map(tuple, copies.values()))


def _too_large(near: Sequence[object], labels: np.ndarray, classes: Sequence[str]) -> set[object]:
    """Near-copies that are most of a class cannot be kept in one split."""
    counts: dict[tuple[object, int], int] = {}
    for pair in zip(near, labels.tolist(), strict=True):
        counts[pair] = counts.get(pair, 0) + 1
    sizes, found = np.bincount(labels), set()
    for (number, label), count in counts.items():
        if number != "" and count > max(_LARGEST_BURST, sizes[label] / 2):
            found.add(number)
            remark(
                f"{count:,} of the {sizes[label]:,} images of {classes[label]!r} look like "
                "near-copies of each other, too many to keep in one split. If they show one "
                "object or scene, the score says little about others."
            )
    return found


def overlaps(dataset: Dataset, split: str, trained: str = "train") -> dict[str, np.ndarray]:
    """Which images of a split have kin among the training images, by the end of a sentence."""
    if split == trained or not {split, trained} <= dataset.kin.keys():
        return {}
    copied, grouped = (
        np.isin(dataset.kin[split][k], dataset.kin[trained][k]) for k in KIN.names or ()
    )
    kinds = {
        "are copies or near-copies of training images": copied,
        f"share their {dataset.group_name} with training images": grouped & ~copied,
    }
    return {what: shared for what, shared in kinds.items() if shared.any()}
