"""Few-shot learning: a given number of training images for each class."""

import logging

import numpy as np

from pib_jax.data.cache import digest
from pib_jax.data.dataset import Dataset
from pib_jax.errors import UserError

logger = logging.getLogger(__name__)


def ranked_in_class(labels: np.ndarray, lots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The images in the order of class and then lot, and each one's place in its class."""
    order = np.lexsort((lots, labels))
    return order, np.arange(len(order)) - np.searchsorted(labels[order], labels[order])


def with_shots(dataset: Dataset, shots: int, seed: int) -> Dataset:
    """The draw follows from the images themselves, and a seed's larger draws hold its smaller."""
    if dataset.outputs:
        raise UserError(f"data.shots counts images in each class, and {dataset.name} has none.")
    table = dataset.table
    lots = np.array([digest(b"shots %d " % seed + one) for one in table["digest"].tolist()])

    def drawn(among: np.ndarray) -> np.ndarray:
        order, rank = ranked_in_class(table["label"][among], lots[among])
        return np.isin(np.arange(len(table)), np.flatnonzero(among)[order[rank < shots]])

    train = table["split"] == "train"
    split = np.where(train & ~drawn(train), "", table["split"])
    counts = np.bincount(table["label"][train], minlength=len(dataset.classes))
    if short := int((counts < shots).sum()):
        logger.warning(
            "%d class(es) have fewer than data.shots=%d training images; %r has %d.",
            *(short, shots, dataset.classes[counts.argmin()], counts.min()),
        )
    return dataset.with_columns(split=split, trainval=drawn(table["trainval"]))
