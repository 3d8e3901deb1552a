"""Whether the classes differ so much in size that plain accuracy would hide the small ones."""

import numpy as np
from numpy.typing import ArrayLike

from pib_jax.data.benchmarks.tasks import TASKS
from pib_jax.data.dataset import Dataset, Listing


def is_benchmark(dataset: Dataset | Listing) -> bool:
    """Its score is compared with published ones, so it is plain accuracy on every image."""
    return dataset.official or dataset.name in TASKS or not dataset.is_own


def is_unbalanced(dataset: Dataset) -> bool:
    """By the training labels before any folds or shots, so that all of those agree."""
    labels = dataset.table["label"][dataset.table["base_split"] == "train"]
    return not is_benchmark(dataset) and uneven(np.bincount(labels))


def uneven(class_sizes: ArrayLike) -> bool:
    """The largest class is at least twice the smallest, and an even draw does not explain it."""
    sizes = np.asarray(class_sizes)[np.flatnonzero(class_sizes)]
    return bool(len(sizes) and sizes.max() >= 2 * sizes.min() and not even_but_for_chance(sizes))


def even_but_for_chance(sizes: np.ndarray) -> bool:
    """Whether a draw from equally common classes could give these sizes, by a chi-squared test."""
    from scipy import special

    chi_squared = len(sizes) * sizes.var() / sizes.mean()
    return bool(special.chdtrc(len(sizes) - 1, chi_squared) >= 0.05)
