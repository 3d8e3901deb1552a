"""Finds the near-copies in a data set: sketches propose pairs, and the pixels confirm them.

Copies are found after recompression, a change of brightness, shifts of up to about a tenth of a
side, and crops that keep about three quarters. Quarter turns and mirrors are found within a class,
and turns by other angles are not. Each image is compared with the 10,000 before it and after it.
`data.near_copies=False` finds only exact copies.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from tqdm import tqdm

from pib_jax.data.checks import similarity
from pib_jax.data.dataset import Source
from pib_jax.data.pool import map_ahead, one_thread_each
from pib_jax.data.table import members

REACH = 10_000
"""An image is compared with this many before it and after it, so the time grows linearly."""

_NEIGHBOURS = 8  # Enough for all turns of a picture.
_PROPOSED, _LEAST_LIKENESS = 3, 0.4  # The nearest are tried above this cosine of their sketches,
_SURE_LIKENESS = 0.9  # and the others if they are turned and above this.
_FIXED_VIEW = 0.25  # The usual correlation between the layouts of two images of such a class.
_ALL_ZOOMS = range(-12, 13, 4)
# Of plain images: the greatest distance, its share of the next one's, and the change in exposure.
_PLAIN_DISTANCE, _PLAIN_RATIO, _EXPOSURE = 3.5, 0.65, 1.1
_BLOCK, _SAMPLED, _KEPT_THUMBNAILS = 256, 4000, 10_000

_ZOOMS, _TURNS = len(similarity.SKETCH_ZOOMS), len(similarity.TURNS)
_FORMS = [(zoom, 0) for zoom in range(_ZOOMS)] + [(0, turn) for turn in range(1, _TURNS)]
# A way to compare an image with a neighbour: the form of each one's sketch, the zoom and the turn.
_VIEWS = [
    *((form, 0, zoom, 0) for form, zoom in enumerate(similarity.SKETCH_ZOOMS)),
    *((0, form, -zoom, 0) for form, zoom in enumerate(similarity.SKETCH_ZOOMS) if form),
    *((_ZOOMS + turn - 1, 0, 0, turn) for turn in range(1, _TURNS)),
]


def joined(least: np.ndarray, pairs: Iterable[tuple[int, int]] | np.ndarray) -> np.ndarray:
    """`least` gives each image the least index in its set. The two sets of each pair become one."""
    least = least.copy()
    edges = pairs if isinstance(pairs, np.ndarray) else np.fromiter(pairs, (np.int64, 2))
    while np.ptp(ends := least[edges], axis=1).any():
        np.minimum.at(least, ends.max(axis=1), ends.min(axis=1))
        while not np.array_equal(least, onward := least[least]):
            least = onward
    return least


def neighbours(
    vectors: np.ndarray, count: int, views: Sequence[Sequence[int]] = ((0, 0),)
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of unit vectors [forms, images, size]: each image's nearest, their cosines and their views.

    A view starts with the form of the image, and that of its neighbour.
    """
    total = vectors.shape[1]
    count, found = min(count, total - 1), []
    for start in range(0, total, _BLOCK):
        own = np.arange(start, min(start + _BLOCK, total))
        near = slice(first := max(start - REACH, 0), start + _BLOCK + REACH)
        products = (vectors[a, own] @ vectors[b, near].T for a, b, *_ in views)
        cosines = functools.reduce(lambda most, more: np.maximum(most, more, out=most), products)
        cosines[own - start, own - first] = -2
        best = np.argpartition(cosines, -count, axis=1)[:, -count:] + first
        by_view = [np.einsum("id,ikd->ik", vectors[a, own], vectors[b, best]) for a, b, *_ in views]
        columns = best, np.max(by_view, axis=0), np.argmax(by_view, axis=0)
        order = np.argsort(-columns[1], axis=1, kind="stable")
        found.append([np.take_along_axis(column, order, axis=1) for column in columns])
    nearest, cosines, chosen = map(np.concatenate, zip(*found, strict=True))
    return nearest, cosines, chosen


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + np.float32(1e-9))


def whitened(
    sketches: np.ndarray, ridge: float, forms: Sequence[tuple[int, int]] = ((0, 0),)
) -> np.ndarray:
    """[forms, images, size]. What the images have in common counts for little.

    A form is the number of a zoom and that of a turn. A larger `ridge` heeds small changes less.
    """
    sample = sketches[:: -(-len(sketches) // _SAMPLED)].astype(np.float32)
    mean, spread = sample.mean(axis=0), sample.std(axis=0) + np.float32(1e-3)
    rows = ((sample - mean) / spread).reshape(-1, sample.shape[-1])
    variances, axes = np.linalg.eigh(rows.T @ rows / len(rows))
    axes /= np.sqrt(variances + ridge)
    vectors = np.empty((len(forms), len(sketches), len(axes)), np.float32)
    for form, (zoom, turn) in enumerate(forms):
        turned = sketches[:, zoom, similarity.turned_order(turn)]
        vectors[form] = unit((turned - mean[zoom]) / spread[zoom] @ axes)
    return vectors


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


def find(sketches: np.ndarray, source: Source, workers: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """For each of two or more images: the least index among it and its near-copies within `REACH`,
    and its nearest neighbours."""
    search = _Search(sketches, source, workers)
    nearest, cosines, views = neighbours(
        whitened(sketches["spectra"], 0.5, _FORMS), _NEIGHBOURS, _VIEWS
    )
    zooms, turns = np.array(_VIEWS).T[2:, views]
    likely = (cosines > _SURE_LIKENESS) & (turns > 0)
    likely[:, :_PROPOSED] = cosines[:, :_PROPOSED] > _LEAST_LIKENESS
    for rank in range(cosines.shape[1]):
        rows = np.flatnonzero(likely[:, rank])
        columns = rows, nearest[rows, rank], zooms[rows, rank, None], turns[rows, rank]
        search.confirm(zip(*(column.tolist() for column in columns), strict=True))
    numbers = search.numbers
    alone = np.flatnonzero(sketches["plain"] & (np.bincount(numbers)[numbers] == 1))
    for start in range(0, len(alone), REACH):
        some = alone[start : start + REACH]
        pairs = _plain_pairs(sketches["colour"][some], sketches["shading"][some])
        numbers = joined(numbers, ((int(some[one]), int(some[other])) for one, other in pairs))
    return numbers, nearest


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
    search.confirm((int(order[i]), int(order[nearest[i]]), _ALL_ZOOMS, 0) for i in mutual)
    return search.numbers


_Pair = tuple[int, int, Iterable[int], int]
"""Two images, the zooms to start from, and the turn of the first."""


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
        first, second, zooms, turn = pair
        # What tells two classes apart may be one small mark, or the way that a thing points.
        classmates = self._labels[first] == self._labels[second]
        if turn and not classmates:
            return False
        ours, theirs = similarity.TURNS[turn](self._thumbnail(first)), self._thumbnail(second)
        strict = self._fixed[first] or not (classmates or similarity.unmarked(ours, theirs))
        tries = [ours]
        if classmates and similarity.upside_down(ours, theirs):
            tries = [ours[::-1, ::-1], *tries * (not turn)]
        return any(similarity.same_picture(one, theirs, zooms, strict) for one in tries)
