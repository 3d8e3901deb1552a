"""Few-shot learning: a given number of training images for each class."""

import dataclasses
import logging

import numpy as np

from pib_jax.data.checks.scan import digest
from pib_jax.data.dataset import Dataset, Subset

logger = logging.getLogger(__name__)


def ranked_in_class(labels: np.ndarray, lots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The images in the order of class and then lot, and each one's place in its class."""
    order = np.lexsort((lots, labels))
    return order, np.arange(len(order)) - np.searchsorted(labels[order], labels[order])


def with_shots(dataset: Dataset, shots: int, seed: int) -> Dataset:
    """The draw follows from the images themselves, and a seed's larger draws hold its smaller."""
    splits, contents, kin = dict(dataset.splits), dict(dataset.contents), dict(dataset.kin)
    for name in splits.keys() & {"train", "trainval"}:
        labels = splits[name].labels
        lots = [digest(b"shots %d " % seed + content) for content in contents[name].tolist()]
        order, rank = ranked_in_class(labels, np.array(lots))
        rows = np.sort(order[rank < shots])
        splits[name], contents[name] = Subset(splits[name], rows), contents[name][rows]
        if kin:
            kin[name] = kin[name][rows]
    counts = np.bincount(splits["train"].labels, minlength=len(dataset.classes))
    if short := int((counts < shots).sum()):
        logger.warning(
            "%d class(es) have fewer than data.shots=%d training images; %r has %d.",
            *(short, shots, dataset.classes[counts.argmin()], counts.min()),
        )
    return dataclasses.replace(dataset, splits=splits, contents=contents, kin=kin, official=False)
