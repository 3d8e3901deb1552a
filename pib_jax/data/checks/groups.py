"""Which images are not independent: those that share a group, and copies of one picture."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping

import numpy as np

from pib_jax.data import cache
from pib_jax.data.checks import near_copies
from pib_jax.data.dataset import Dataset, Listing
from pib_jax.data.reading import remark
from pib_jax.data.table import with_columns

_LARGEST_BURST = 8  # Up to this size, copies stay together even if they are most of their class.


def clusters(count: int, *keys: Iterable[object]) -> np.ndarray:
    """Joins the images that agree in any one of the keys. An empty key joins none."""
    numbers = np.arange(count)
    for column in keys:
        first: dict[object, int] = {}
        pairs = ((first.setdefault(key, i), i) for i, key in enumerate(column) if key != "")
        numbers = near_copies.joined(numbers, pairs)
    return numbers


def search(listing: Listing, sketches: np.ndarray, workers: int) -> dict[bytes, int]:
    """For each digest, a number that it shares with those of its near-copies."""
    rows = _distinct(listing.table)
    rows = rows[np.argsort(rows["label"], kind="stable")]
    numbers = cache.cached(
        f"near-copies|{cache.digest(rows['digest'].tobytes() + rows['label'].tobytes()).hex()}",
        lambda: near_copies.find(sketches[rows["record"]], listing.source(rows), workers),
    )
    return dict(zip(rows["digest"].tolist(), numbers.tolist(), strict=True))


def with_groups(listing: Listing, near: Mapping[bytes, int]) -> Listing:
    """Fills in `copy` and `group`, from the pixels, the near-copies and the given groups."""
    table, too_large = listing.table, _too_large(listing, near)
    kept = {content: number for content, number in near.items() if number not in too_large}
    alike = (kept.get(content, "") for content in table["digest"].tolist())
    copy = clusters(len(table), table["pixels"].tolist(), alike)
    group = clusters(len(table), copy.tolist(), table["given_group"])
    return dataclasses.replace(listing, table=with_columns(table, copy=copy, group=group))


def _distinct(table: np.ndarray) -> np.ndarray:
    return table[np.sort(np.unique(table["digest"], return_index=True)[1])]


def _too_large(listing: Listing, near: Mapping[bytes, int]) -> set[int]:
    """Near-copies that are most of a class cannot be kept in one split."""
    rows, found = _distinct(listing.table), set()
    sizes, pairs = np.bincount(rows["label"]), rows[["digest", "label"]].tolist()
    counts = collections.Counter((near[one], label) for one, label in pairs if one in near)
    for (number, label), count in counts.items():
        if count > max(_LARGEST_BURST, sizes[label] / 2):
            found.add(number)
            remark(
                f"{count:,} of the {sizes[label]:,} images of {listing.classes[label]!r} look like "
                "near-copies of each other, too many to keep in one split. If they show one "
                "object or scene, the score says little about others."
            )
    return found


def overlaps(dataset: Dataset, split: str, trained: str = "train") -> dict[str, np.ndarray]:
    """Which images of a split have a copy or a group in training, by the end of a sentence."""
    rows = dataset.rows
    if split == trained or not (dataset.is_own and {split, trained} <= rows.keys()):
        return {}
    copied, grouped = (np.isin(rows[split][k], rows[trained][k]) for k in ("copy", "group"))
    kinds = {
        "are copies or near-copies of training images": copied,
        f"share their {dataset.group_name} with training images": grouped & ~copied,
    }
    return {what: shared for what, shared in kinds.items() if shared.any()}
