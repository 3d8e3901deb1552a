"""Finds the near-copies in a data set: sketches propose pairs, and the pixels confirm them."""

import functools
import itertools
from collections.abc import Iterable, Iterator

import numpy as np
from tqdm import tqdm

from pib_jax.data.checks import similarity
from pib_jax.data.dataset import Source
from pib_jax.data.pool import map_ahead, one_thread_each
from pib_jax.data.table import members

REACH = 10_000
"""An image is compared with this many before it and after it, so the time grows linearly."""

_PROPOSED, _LEAST_LIKENESS = 3, 0.4  # Neighbours of each image, and their sketches' cosine.
_FIXED_VIEW = 0.25  # The usual correlation between the layouts of two images of such a class.
_ALL_ZOOMS = range(-12, 13, 4)
# Of plain images: the greatest distance, its share of the next one's, and the change in exposure.
_PLAIN_DISTANCE, _PLAIN_RATIO, _EXPOSURE = 3.5, 0.65, 1.1
_BLOCK, _SAMPLED, _KEPT_THUMBNAILS = 256, 4000, 20_000


def joined(least: np.ndarray, pairs: Iterable[tuple[int, int]]) -> np.ndarray:
    """`least` gives each image the least index in its set. The two sets of each pair become one."""
    least, edges = least.copy(), np.fromiter(pairs, (np.int64, 2))
    while np.ptp(ends := least[edges], axis=1).any():
        np.minimum.at(least, ends.max(axis=1), ends.min(axis=1))
        while not np.array_equal(least, onward := least[least]):
            least = onward
    return least


def neighbours(vectors: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of unit vectors [zooms, images, size]: each image's nearest, their cosines and their zooms.

    The zoom is that of the image; it is negative if it is that of the neighbour.
    """
    zooms, total, _ = vectors.shape
    count, found = min(count, total - 1), []
    for start in range(0, total, _BLOCK):
        own = np.arange(start, min(start + _BLOCK, total))
        near = slice(first := max(start - REACH, 0), start + _BLOCK + REACH)
        cosines = vectors[0, own] @ vectors[0, near].T
        for zoom in range(1, zooms):
            np.maximum(cosines, vectors[zoom, own] @ vectors[0, near].T, out=cosines)
            np.maximum(cosines, vectors[0, own] @ vectors[zoom, near].T, out=cosines)
        cosines[own - start, own - first] = -2
        best = np.argpartition(cosines, -count, axis=1)[:, -count:] + first
        by_zoom = np.concatenate(
            [
                np.einsum("id,zikd->zik", vectors[0, own], vectors[:0:-1, best]),
                np.einsum("zid,ikd->zik", vectors[:, own], vectors[0, best]),
            ]
        )
        columns = best, by_zoom.max(axis=0), by_zoom.argmax(axis=0) - (zooms - 1)
        order = np.argsort(-columns[1], axis=1, kind="stable")
        found.append([np.take_along_axis(column, order, axis=1) for column in columns])
    nearest, cosines, zoom_steps = map(np.concatenate, zip(*found, strict=True))
    return nearest, cosines, zoom_steps


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + np.float32(1e-9))


def _whitened(sketches: np.ndarray) -> np.ndarray:
    """[zooms, images, size]. What the images have in common then counts for little."""
    sample = sketches[:: -(-len(sketches) // _SAMPLED)].astype(np.float32)
    mean, spread = sample.mean(axis=0), sample.std(axis=0) + np.float32(1e-3)
    rows = ((sample - mean) / spread).reshape(-1, sample.shape[-1])
    variances, axes = np.linalg.eigh(rows.T @ rows / len(rows))
    turn = axes / np.sqrt(variances + 0.5)
    return np.stack([unit((sketches[:, z] - mean[z]) / spread[z] @ turn) for z in range(len(mean))])


def _in_fixed_view(layouts: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Whether an image's class, or the whole set, is laid out alike, as on a production line."""
    vectors = unit(layouts - layouts.mean(axis=1, keepdims=True, dtype=np.float32))

    def alike(rows: np.ndarray) -> bool:
        sample = vectors[rows[:: -(-len(rows) // _BLOCK)]]
        correlations = (sample @ sample.T)[np.triu_indices(len(sample), 1)]
        return len(sample) > 1 and bool(np.median(correlations) > _FIXED_VIEW)

    fixed = np.full(len(labels), alike(np.argsort(labels, kind="stable")))
    for rows in members(labels):
        fixed[rows] |= alike(rows)
    return fixed


def find(sketches: np.ndarray, source: Source, workers: int = 0) -> np.ndarray:
    """For each image, the least index among it and its near-copies within `REACH`."""
    search = _Search(sketches, source, workers)
    if len(source) > 1:
        nearest, cosines, steps = neighbours(_whitened(sketches["spectra"]), _PROPOSED)
        for rank in range(cosines.shape[1]):
            likely = np.flatnonzero(cosines[:, rank] > _LEAST_LIKENESS).tolist()
            zooms = (steps[:, rank] * similarity.SKETCH_ZOOMS[1]).tolist()
            search.confirm((i, int(nearest[i, rank]), [zooms[i]]) for i in likely)
    numbers = search.numbers
    alone = np.flatnonzero(sketches["plain"] & (np.bincount(numbers)[numbers] == 1))
    for start in range(0, len(alone), REACH):
        some = alone[start : start + REACH]
        pairs = _plain_pairs(sketches["colour"][some], sketches["shading"][some])
        numbers = joined(numbers, ((some[first], some[second]) for first, second in pairs))
    return numbers


def _plain_pairs(colours: np.ndarray, shading: np.ndarray) -> Iterator[tuple[int, int]]:
    """Open water or bare metal has no detail to compare. Two such images are a pair if their tint
    and shading are far nearer to each other's than to those of any third."""
    from scipy.spatial import KDTree

    brightness = colours.mean(axis=1, keepdims=True, dtype=np.float32) + 1
    # Weighted so that a recompression moves an image by about 1.
    points = np.hstack([35 * colours / brightness, 0.09 * brightness, 0.75 * shading])
    distances, nearest = KDTree(points).query(points, 3)
    for first in np.flatnonzero(distances[:, 1] < _PLAIN_DISTANCE):
        second = nearest[first, int(nearest[first, 0] == first)]
        darker, brighter = sorted(brightness[[first, second], 0])
        third = distances[[first, second], 2].min()
        if distances[first, 1] < _PLAIN_RATIO * third and brighter < _EXPOSURE * darker:
            yield int(first), int(second)


def by_features(
    features: np.ndarray, sketches: np.ndarray, source: Source, workers: int
) -> np.ndarray:
    """As `find`, among the pairs that a backbone's features propose."""
    search, order = _Search(sketches, source, workers), np.argsort(source.labels, kind="stable")
    nearest = neighbours(unit(features - features.mean(axis=0))[None, order], 1)[0][:, 0]
    mutual = np.flatnonzero(nearest[nearest] == np.arange(len(nearest)))
    search.confirm((int(order[i]), int(order[nearest[i]]), _ALL_ZOOMS) for i in mutual)
    return search.numbers


_Pair = tuple[int, int, Iterable[int]]
"""Two images, and the zooms to start from."""


class _Search:
    def __init__(self, sketches: np.ndarray, source: Source, workers: int) -> None:
        self.numbers, self._workers = np.arange(len(source)), workers
        self._tried: set[frozenset[int]] = set()
        self._labels = source.labels
        self._fixed = _in_fixed_view(sketches["layout"], source.labels)
        self._thumbnail = functools.lru_cache(_KEPT_THUMBNAILS)(
            lambda index: similarity.thumbnail(source[index][0])
        )

    def confirm(self, proposed: Iterable[_Pair]) -> None:
        pairs = []
        for pair in proposed:
            both = frozenset(pair[:2])
            if self.numbers[pair[0]] != self.numbers[pair[1]] and both not in self._tried:
                self._tried.add(both)
                pairs.append(pair)
        verdicts = map_ahead(self._same, pairs, self._workers)
        bar = tqdm(verdicts, "Looking for near-copies", len(pairs), False, disable=None, delay=1)
        with one_thread_each():
            confirmed = itertools.compress(pairs, list(bar))
        self.numbers = joined(self.numbers, (pair[:2] for pair in confirmed))

    def _same(self, pair: _Pair) -> bool:
        first, second, zooms = pair
        # What tells two classes apart may be one small mark.
        strict = self._fixed[first] or self._labels[first] != self._labels[second]
        return similarity.same_picture(
            self._thumbnail(first), self._thumbnail(second), zooms, strict
        )
