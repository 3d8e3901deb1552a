"""Finds the copies and near-copies that one data set has of another's images."""

import numpy as np

from pib_jax.data.checks import groups
from pib_jax.data.checks.scan import scan
from pib_jax.data.dataset import Dataset, Listing, StoredSource
from pib_jax.data.images import ImageLike
from pib_jax.data.readers.text import ClassMatcher
from pib_jax.data.table import with_columns


class _Joined(StoredSource):
    def __init__(self, first: StoredSource, second: StoredSource) -> None:
        super().__init__(np.concatenate([first.labels, second.labels]))
        self._first, self._second = first, second

    def name(self, index: int) -> str:
        later = index - len(self._first)
        return self._first.name(index) if later < 0 else self._second.name(later)

    def stored(self, index: int) -> ImageLike:
        later = index - len(self._first)
        return self._first.stored(index) if later < 0 else self._second.stored(later)


def copies_in(dataset: Dataset, known: Dataset, digests: np.ndarray, workers: int) -> np.ndarray:
    """The digests of the images of `dataset` that show the same picture as these of `known`."""
    matched = map(ClassMatcher(dataset.classes), known.classes)
    numbers = [len(dataset.classes) + i if n is None else n for i, n in enumerate(matched)]
    theirs = known.table[~np.isin(known.table["digest"], dataset.table["digest"])]
    labels, records = np.array(numbers)[theirs["label"]], theirs["record"] + len(dataset.images)
    table = np.concatenate([dataset.table, with_columns(theirs, label=labels, record=records)])
    images = _Joined(dataset.images, known.images)
    joint = Listing(dataset.name, (), "", images, table, outputs=dataset.outputs)
    sketches = np.concatenate([_sketches(dataset, workers), _sketches(known, workers)])
    near = groups.search(joint, sketches, workers)["copy"]
    copy = groups.clusters(len(table), table["pixels"].tolist(), near.tolist())
    is_copy = np.isin(copy, copy[np.isin(table["digest"], digests)])
    return dataset.table["digest"][is_copy[: len(dataset.table)]]


def _sketches(dataset: Dataset, workers: int) -> np.ndarray:
    """By `record`. The key is that of the data's first scan, which has usually made them."""
    key = f"{dataset.root}|{dataset.name}|{dataset.pixel_range}"
    return scan(dataset.images, key, workers, sketches=True).facts
