"""Splits that are pooled: to be divided anew for cross-validation, or all trained on."""

import numpy as np

from pib_jax.data.cache import digest
from pib_jax.data.dataset import Dataset
from pib_jax.data.table import members
from pib_jax.errors import UserError


def deal(table: np.ndarray, folds: int, shuffle: int) -> np.ndarray:
    """Each row's fold. Classes are spread evenly, and each group is kept whole."""
    lots = [digest(b"fold %d " % shuffle + content) for content in table["digest"].tolist()]
    labels, fold = table["label"], np.empty(len(table), int)
    groups = sorted(members(table["group"]), key=lambda g: (labels[g[0]], min(lots[i] for i in g)))
    for turn, group in enumerate(groups):
        fold[group] = turn % folds
    return fold


def pooled(dataset: Dataset) -> Dataset:
    """Every image is a training image."""
    used = dataset.table["split"] != ""
    return dataset.with_columns(split=np.where(used, "train", ""), trainval=False)


def with_fold(dataset: Dataset, folds: int, seed: int) -> Dataset:
    """Seeds 0 to `folds` − 1 validate on each image once; the next ones shuffle again."""
    split, fold = dataset.table["split"].copy(), dataset.table["fold"].copy()
    pool, (shuffle, chosen) = np.isin(split, ("train", "val")), divmod(seed, folds)
    fold[pool] = deal(dataset.table[pool], folds, shuffle)
    if (count := fold.max() + 1) < folds:
        kind = "images" if count == pool.sum() else "groups of images"
        raise UserError(f"data.folds={folds} needs as many {kind}, and there are {count}.")
    split[pool] = np.where(fold[pool] == chosen, "val", "train")
    return dataset.with_columns(split=split, fold=fold)
