"""Which images are surely not independent: a declared group's, and copies of one picture."""

import dataclasses
from collections.abc import Iterable, Mapping

import numpy as np

from pib_jax.data import cache
from pib_jax.data.checks import bursts, near_copies
from pib_jax.data.dataset import Dataset, Listing
from pib_jax.data.table import members, with_columns

LIKENESS = np.dtype([(name, "<i8") for name in ("copy", "tight", "loose", "nearest")])
"""Numbers that an image shares with its near-copies and its two bursts; its nearest image's row."""


def clusters(count: int, *keys: Iterable[object]) -> np.ndarray:
    """Joins the images that agree in any one of the keys. An empty key joins none."""
    numbers = np.arange(count)
    for column in keys:
        first: dict[object, int] = {}
        pairs = ((first.setdefault(key, i), i) for i, key in enumerate(column) if key != "")
        numbers = near_copies.joined(numbers, pairs)
    return numbers


def search(listing: Listing, sketches: np.ndarray, workers: int) -> np.ndarray:
    """The `LIKENESS` of each row. `sketches` are by `record`."""
    table = listing.table
    if listing.outputs:  # A stratum holds unlike things, and classmates are judged less strictly.
        table = with_columns(table, label=np.unique_inverse(table["answer"].astype(str))[1])
    # In an order that follows from the images, so that renaming them changes nothing.
    _, first, place = np.unique(table["digest"], return_index=True, return_inverse=True)
    order = np.argsort(table["label"][first], kind="stable")
    rows = table[first[order]]

    def compare() -> np.ndarray:
        found, own = np.zeros(len(rows), LIKENESS), sketches[rows["record"]]
        if len(rows) > 1:
            copy, nearest = near_copies.find(own, listing.source(rows), workers)
            found["copy"], found["nearest"] = copy, nearest[:, 0]
            found["tight"], found["loose"] = bursts.find(own, rows["label"], copy, nearest)
        return found

    content = cache.digest(rows["digest"].tobytes() + rows["label"].tobytes())
    found = cache.cached(f"likeness|{content.hex()}", compare)[np.argsort(order)[place]]
    return with_columns(found, nearest=first[order][found["nearest"]])


def with_groups(listing: Listing, near: Mapping[bytes, int]) -> Listing:
    """Fills in `copy` and `group`. `near` has a number that near-copies share, by their digests."""
    table = listing.table
    alike = (near.get(content, "") for content in table["digest"].tolist())
    copy = clusters(len(table), table["pixels"].tolist(), alike)
    group = clusters(len(table), copy.tolist(), table["given_group"])
    return dataclasses.replace(listing, table=with_columns(table, copy=copy, group=group))


def conflicting(table: np.ndarray, same: str, differing: str) -> list[np.ndarray]:
    """The sets of rows in use that agree in one column, and differ in another."""
    table = table[table["split"] != ""]
    sets = sorted((rows for rows in members(table[same]) if len(rows) > 1), key=min)
    values = table[["label", "answer"] if differing == "label" else differing]
    return [table[rows] for rows in sets if len(set(values[rows].tolist())) > 1]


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
