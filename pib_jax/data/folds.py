"""Splits that are pooled: to be divided anew for cross-validation, or all trained on."""

import collections
import dataclasses
import functools

import numpy as np

from pib_jax.data.checks.scan import digest
from pib_jax.data.dataset import Dataset, Joined, Subset
from pib_jax.errors import UserError


def deal(
    labels: np.ndarray,
    contents: np.ndarray,
    folds: int,
    shuffle: int,
    groups: np.ndarray | None = None,
) -> np.ndarray:
    """Each image's fold. Classes are spread evenly, and a group, or else a file's copies, whole."""
    members = collections.defaultdict(list)
    for index, group in enumerate((contents if groups is None else groups).tolist()):
        members[group].append(index)
    lots = [digest(b"fold %d " % shuffle + content) for content in contents.tolist()]
    copies = {min(lots[index] for index in group): group for group in members.values()}
    fold = np.empty(len(labels), int)
    for turn, key in enumerate(sorted(copies, key=lambda key: (labels[copies[key][0]], key))):
        fold[copies[key]] = turn % folds
    return fold


def pooled(dataset: Dataset) -> Dataset:
    """Every image is a training image."""
    names = [name for name in ("train", "val", "test") if name in dataset.splits]
    return dataclasses.replace(
        dataset,
        splits={"train": functools.reduce(Joined, (dataset.splits[name] for name in names))},
        contents={"train": np.concatenate([dataset.contents[name] for name in names])},
        kin=dataset.kin and {"train": np.concatenate([dataset.kin[name] for name in names])},
        official=False,
    )


def with_fold(dataset: Dataset, folds: int, seed: int) -> Dataset:
    """Seeds 0 to `folds` − 1 validate on each image once; the next ones shuffle again."""
    pool, pooled = dataset.train_and_val(), [s for s in ("train", "val") if s in dataset.splits]
    digests = np.concatenate([dataset.contents[name] for name in pooled])
    kin = np.concatenate([dataset.kin[name] for name in pooled]) if dataset.kin else None
    shuffle, chosen = divmod(seed, folds)
    fold = deal(pool.labels, digests, folds, shuffle, None if kin is None else kin["group"])
    if (count := fold.max() + 1) < folds:
        kind = "images" if count == len(fold) else "groups of images"
        raise UserError(f"data.folds={folds} needs as many {kind}, and there are {count}.")
    parts = {"train": np.flatnonzero(fold != chosen), "val": np.flatnonzero(fold == chosen)}
    return dataclasses.replace(
        dataset,
        splits=dataset.splits | {name: Subset(pool, rows) for name, rows in parts.items()},
        contents=dataset.contents | {name: digests[rows] for name, rows in parts.items()},
        kin={} if kin is None else dataset.kin | {name: kin[rows] for name, rows in parts.items()},
        official=False,
    )
