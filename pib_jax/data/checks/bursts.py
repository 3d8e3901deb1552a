"""Clusters of photos that show one thing, such as a part under several lights.

A test of one pair at a time misses many of a burst's photos, and each miss is a leak. So photos
that are very alike stay together. In a class where most are, so do those that resemble them.
"""

import numpy as np

from pib_jax.data.checks.near_copies import joined, whitened

# Cosines of sketches. Too coarse a cluster costs little, and too fine a one flatters the score.
_VERY_ALIKE, _ALIKE = 0.75, 0.3
_RIDGE = 2.0
SMALL = 30
"""Images in a group that needs no further proof of being one subject."""
_FEW = 0.02  # If no more photos have a twin that is not their copy, the copies say it all.
_LARGEST = 5  # In usual bursts.
_PAIRS = 10_000  # At a time, which bounds the memory.


def find(
    sketches: np.ndarray, labels: np.ndarray, copies: np.ndarray, nearest: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each image's tight cluster and its loose one, from the results of `near_copies.find`."""
    alone, (vectors,) = np.arange(len(copies)), whitened(sketches["spectra"], _RIDGE)
    pairs = np.stack([alone.repeat(nearest.shape[1]), nearest.ravel()], axis=1)
    pairs = pairs[~sketches["plain"][pairs].any(axis=1)]  # Those have no detail to go by.
    cosines = _products(vectors, pairs)
    missed = pairs[(cosines > _VERY_ALIKE) & (np.ptp(copies[pairs], axis=1) > 0)]
    tight = average_linkage(vectors, alone, pairs[cosines > _VERY_ALIKE], _VERY_ALIKE)
    twinned = np.bincount(tight)[tight] > 1
    in_bursts = 2 * np.bincount(labels, twinned) >= np.bincount(labels)
    if len(np.unique(missed)) <= _FEW * len(vectors) or not in_bursts[labels].any():
        return tight, tight
    wanted = (cosines > _ALIKE) & in_bursts[labels[pairs[:, 0]]] & (np.ptp(labels[pairs], 1) == 0)
    loose = average_linkage(vectors, tight, pairs[wanted], _ALIKE)
    sizes, is_burst = np.bincount(loose)[loose], np.isin(loose, loose[tight != alone])
    # A cluster far larger than the others is a kind of thing, and no single one.
    is_burst &= sizes <= max(SMALL, _LARGEST * np.median(sizes[is_burst]))
    return tight, np.where(is_burst, loose, tight)


def average_linkage(
    vectors: np.ndarray, numbers: np.ndarray, pairs: np.ndarray, least: float
) -> np.ndarray:
    """Merges the clusters that `pairs` connect, while their mean cosine is above `least`.

    That mean is the product of the two clusters' mean vectors. Clusters that are each other's
    nearest can all merge at once.
    """
    while True:
        sums = np.zeros_like(vectors)
        np.add.at(sums, numbers, vectors)
        sums /= np.bincount(numbers, minlength=len(numbers)).clip(1)[:, None]
        edges = np.unique(np.sort(numbers[pairs], axis=1), axis=0)
        edges = edges[edges[:, 0] != edges[:, 1]]
        cosines = _products(sums, edges)
        ranked = edges[np.argsort(-cosines, kind="stable")[: (cosines > least).sum()]]
        if not len(ranked):
            return numbers
        first_met = np.unique(ranked, return_index=True)[1] // 2
        numbers = joined(numbers, ranked[np.flatnonzero(np.bincount(first_met) == 2)])


def _products(vectors: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    parts = np.split(pairs, range(_PAIRS, len(pairs), _PAIRS))
    return np.concatenate([np.einsum("id,id->i", *vectors[part.T]) for part in parts])
