"""Cross-validation: the training and validation images, pooled and divided anew."""

import collections
import dataclasses

import numpy as np

from pib_jax.data.dataset import Dataset, Subset
from pib_jax.data.scan import digest
from pib_jax.errors import UserError


def deal(labels: np.ndarray, contents: np.ndarray, folds: int, shuffle: int) -> np.ndarray:
    """Each image's fold. Classes are spread evenly, and copies of a file stay together."""
    copies = collections.defaultdict(list)
    for index, content in enumerate(contents.tolist()):
        copies[digest(b"fold %d " % shuffle + content)].append(index)
    fold = np.empty(len(labels), int)
    for turn, key in enumerate(sorted(copies, key=lambda key: (labels[copies[key][0]], key))):
        fold[copies[key]] = turn % folds
    return fold


def with_fold(dataset: Dataset, folds: int, seed: int) -> Dataset:
    """Seeds 0 to `folds` − 1 validate on each image once; the next ones shuffle again."""
    splits, contents = dataset.splits, dataset.contents
    pool = dataset.train_and_val()
    digests = np.concatenate([contents[name] for name in ("train", "val") if name in splits])
    shuffle, chosen = divmod(seed, folds)
    fold = deal(pool.labels, digests, folds, shuffle)
    if fold.max() < folds - 1:
        raise UserError(f"data.folds={folds} needs as many images, and there are {fold.max() + 1}.")
    parts = {"train": np.flatnonzero(fold != chosen), "val": np.flatnonzero(fold == chosen)}
    return dataclasses.replace(
        dataset,
        splits=splits | {name: Subset(pool, rows) for name, rows in parts.items()},
        contents=contents | {name: digests[rows] for name, rows in parts.items()},
        official=False,
    )
