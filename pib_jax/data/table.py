"""The table of a data set: a NumPy record array with a row for each image.

A reader fills in the first columns and the scan adds `FACTS`. Groups, splits, folds, shots and
checks are then functions of the table.
"""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

SPLITS = ("train", "val", "test")
UNSPLIT = "all"
"""The one split of a source whose images have not been divided yet."""
FOLDS = "folds"
"""The training images that cross-validation scores, each by a model that lacked its fold."""

FACTS = np.dtype(
    [
        ("stamp", "S16"),  # Digests of `StoredSource.stamp`,
        ("digest", "S16"),  # of what the fingerprint covers,
        ("pixels", "S16"),  # and of the pixels.
        ("width", "<i4"),
        ("height", "<i4"),
        ("format", "S8"),  # This and the next two are the decoder's.
        ("dropped", "S8"),
        ("deep_values", "<f4", (2,)),  # Zeros for an image of 8 bits.
        ("darkest", "u1"),
        ("brightest", "u1"),
    ]
)
ROW = np.dtype(
    [
        ("path", "O"),  # Or the record's name in a container.
        ("record", "<i8"),  # Its index in the source that holds the images.
        ("column", "O"),  # Of the Parquet file that holds the image itself.
        ("label", "<i4"),  # Its class; or where it has an `answer`, its stratum.
        ("answer", "O"),  # A number or a set of names, as text. Empty for a class.
        ("given_group", "O"),  # By a column or a pattern. An empty one joins no group.
        ("given_split", "U8"),  # By the source: one of SPLITS, trainval or UNSPLIT.
        ("base_split", "U8"),  # Once the missing splits are drawn.
        ("split", "U8"),  # In this run, after folds and shots. Empty if it is in none of SPLITS.
        ("trainval", "?"),  # Whether `data.train_split=trainval` trains on it.
        ("fold", "<i4"),  # -1 without one.
        ("copy", "<i8"),  # A number that it shares with its copies and near-copies,
        ("group", "<i8"),  # and one that it shares with all that must stay in its split.
        *FACTS.descr,
    ]
)


def new_table(path: Sequence[str], **columns: Any) -> np.ndarray:
    blank = {"record": np.arange(len(path)), "column": "", "given_group": "", "fold": -1}
    blank["answer"] = ""
    return with_columns(np.zeros(len(path), ROW), path=path, **blank | columns)


def with_columns(table: np.ndarray, **columns: Any) -> np.ndarray:
    table = table.copy()
    for name, values in columns.items():
        table[name] = values
    return table


def by_split(table: np.ndarray) -> dict[str, np.ndarray]:
    """The rows of each split that has any."""
    masks = {split: table["split"] == split for split in SPLITS} | {"trainval": table["trainval"]}
    return {split: table[mask] for split, mask in masks.items() if mask.any()}


def in_splits(table: np.ndarray, splits: Any) -> np.ndarray:
    """The table with these base splits and in their order, before any folds or shots."""
    table = with_columns(table, base_split=splits, split=splits, trainval=False, fold=-1)
    parts = [table[table["split"] == split] for split in (*SPLITS, "trainval")]
    train, val, _, listed = parts
    if len(listed):  # The source's own list of them, which may hold other images.
        listed["split"], listed["trainval"] = "", True
    elif len(train) and len(val):
        train["trainval"] = val["trainval"] = True
    return np.concatenate(parts)


def fingerprint(classes: Sequence[str], table: np.ndarray) -> str:
    """Of the images, labels, base splits and class names. Stored runs depend on this formula."""
    total = hashlib.sha256(json.dumps(classes).encode())
    for split, rows in by_split(in_splits(table, table["base_split"])).items():
        total.update(f"{split} {len(rows)}".encode())
        total.update(rows["digest"].tobytes() + rows["label"].tobytes())
        total.update("\n".join(filter(None, rows["answer"])).encode(errors="surrogatepass"))
    return total.hexdigest()[:32]


def members(keys: np.ndarray) -> list[np.ndarray]:
    """For each distinct key, the indices that have it."""
    order = np.argsort(keys, kind="stable")
    edges = np.flatnonzero(keys[order][1:] != keys[order][:-1]) + 1
    return np.split(order, edges) if len(keys) else []


def distinct_within(keys: np.ndarray, values: np.ndarray, least_keys: int = 0) -> np.ndarray:
    """For each key from 0 on, how many different values go with it."""
    return np.bincount(np.unique([keys, values], axis=1)[0], minlength=least_keys)
