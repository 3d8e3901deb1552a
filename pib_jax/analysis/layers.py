"""Every block's scores, accumulated in a stream so that memory does not grow with the images."""

import dataclasses
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from pib_jax.analysis.observe import LOGIT_IMAGES, Block, Picture
from pib_jax.losses.terms import EPS

GROUP = 256
"""Scatter is a sum, so separability and path score are averaged over groups of this size."""

SCORES = (
    *("trajectory", "redundancy", "separability", "path_score", "attention_entropy"),
    *("cka", "ncm_accuracy", "prompt_share"),
)
SHOWN_IMAGES = 6

Stream = Iterable[tuple[list[Block], dict[int, Picture], np.ndarray]]
Rows = tuple[list[Block], np.ndarray]  # With their labels.


@dataclasses.dataclass(frozen=True)
class Measured:
    scores: dict[str, np.ndarray]  # For each of SCORES, a value per block.
    pictures: dict[int, Picture]  # Mean logits, and the maps of the first SHOWN_IMAGES images.
    images: int


def class_means(stream: Stream, classes: int) -> list[np.ndarray]:
    """[classes, D] for each block; NaN for a class without images."""
    sums: list[np.ndarray] = []
    counts = np.zeros(classes)
    for blocks, _, labels in stream:
        sums = sums or [np.zeros((classes, block.pooled.shape[1])) for block in blocks]
        np.add.at(counts, labels, 1)
        for total, block in zip(sums, blocks, strict=True):
            np.add.at(total, labels, block.pooled)
    return [total / np.where(counts, counts, np.nan)[:, None] for total in sums]


def measure(stream: Stream, means: list[np.ndarray]) -> Measured:
    """`stream` is held-out data in a shuffled order, and `means` are the training split's."""
    pictures: dict[int, Picture] = {}
    layers = [_Layer(centres) for centres in means]
    for blocks, labels in _groups(_summing_pictures(stream, pictures)):
        for layer, block in zip(layers, blocks, strict=True):
            layer.add(block, blocks[-1].pooled, labels)
    rows = [layer.scores(layers[-1]) for layer in layers]
    scores = {name: np.array([row[name] for row in rows]) for name in SCORES}
    counted = min(layers[0].count, LOGIT_IMAGES)
    for index, (logits, maps, focus, by_prompt) in pictures.items():
        by_prompt = None if by_prompt is None else by_prompt / counted
        pictures[index] = Picture(logits / counted, maps, focus, by_prompt)
    return Measured(scores, pictures, layers[0].count)


def _groups(stream: Iterable[Rows]) -> Iterator[Rows]:
    """The same rows in float64, GROUP at a time; the last group may be smaller."""
    waiting: list[Rows] = []  # What is left of the batches so far, as one.
    for blocks, labels in stream:
        batch = jax.tree.map(lambda rows: rows.astype(float), blocks), labels
        waiting = [jax.tree.map(lambda *parts: np.concatenate(parts), *waiting, batch)]
        while len(waiting[0][1]) >= GROUP:
            yield jax.tree.map(lambda rows: rows[:GROUP], waiting[0])
            waiting = jax.tree.map(lambda rows: rows[GROUP:], waiting)
    yield from (rest for rest in waiting if len(rest[1]))


class _Layer:
    def __init__(self, class_means: np.ndarray) -> None:
        self.count, self._class_means = 0, class_means
        self._sums: dict[str, float] = {}
        self._by_group: list[tuple[float, float]] = []
        # For CKA: Σx, Σxxᵀ and Σxyᵀ, around a first estimate of the mean so that no digits cancel.
        self._origins: tuple[np.ndarray, np.ndarray] | None = None
        self._moments = [np.zeros(())] * 3

    def add(self, block: Block, last: np.ndarray, labels: np.ndarray) -> None:
        pooled, width = block.pooled, block.pooled.shape[1]
        cosine = np.nan
        if width == last.shape[1]:
            lengths = np.linalg.norm(pooled, axis=1) * np.linalg.norm(last, axis=1)
            cosine = (pooled * last).sum(axis=1) / np.maximum(lengths, EPS)
        self._origins = self._origins or (pooled.mean(axis=0), last.mean(axis=0))
        x, y = pooled - self._origins[0], last - self._origins[1]
        centres = self._class_means - self._origins[0]
        nearest = np.nanargmin(np.square(centres).sum(axis=1) - 2 * x @ centres.T, axis=1)
        per_image = {
            "trajectory": cosine,
            "redundancy": block.compression / (width * (width - 1)),
            "attention_entropy": block.entropy,
            "prompt_share": block.prompt_share,
            "ncm_accuracy": 100.0 * (nearest == labels),
        }
        self._sums = {k: self._sums.get(k, 0.0) + float(np.sum(v)) for k, v in per_image.items()}
        more = x.sum(axis=0), x.T @ x, x.T @ y
        self._moments = [old + new for old, new in zip(self._moments, more, strict=True)]
        if len(labels) == GROUP or not self.count:
            within, between = _scatter(x, labels)
            sufficiency = within / (between + EPS) if between else 0.0
            path = 1 / (block.compression.mean() + sufficiency + EPS)
            self._by_group.append((between / (within + EPS) if within else np.nan, path))
        self.count += len(labels)

    def scores(self, last: "_Layer") -> dict[str, float]:
        def norm(products: np.ndarray, left: "_Layer", right: "_Layer") -> float:
            centred = products - np.outer(left._moments[0], right._moments[0]) / self.count
            return float(np.linalg.norm(centred))

        scale = norm(self._moments[1], self, self) * norm(last._moments[1], last, last)
        separability, path = np.mean(self._by_group, axis=0)
        return {name: total / self.count for name, total in self._sums.items()} | {
            "separability": separability,
            "path_score": path,
            "cka": norm(self._moments[2], self, last) ** 2 / scale if scale else np.nan,
        }


def _scatter(pooled: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """`losses.terms.class_scatter` in float64, for a group of any size without compiling."""
    _, which, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    means = (which == np.arange(len(sizes))[:, None]) @ pooled / sizes[:, None]
    within = np.square(pooled - means[which]).sum() / max((sizes > 1).sum(), 1)
    return float(within), float(2 * len(sizes) * np.square(means - means.mean(axis=0)).sum())


def _summing_pictures(stream: Stream, totals: dict[int, Picture]) -> Iterator[Rows]:
    """The stream without its pictures, which go into `totals`."""
    for blocks, pictures, labels in stream:
        for index, new in pictures.items():
            old = totals.get(index, Picture(0.0, None, None, 0.0))
            totals[index] = Picture(
                old.logits + new.logits.astype(float),
                _first_maps(old.prompt_maps, new.prompt_maps, len(labels)),
                _first_maps(old.focus, new.focus, len(labels)),
                None if new.by_prompt is None else old.by_prompt + new.by_prompt.astype(float),
            )
        yield blocks, labels


def _first_maps(old: np.ndarray | None, new: np.ndarray | None, real: int) -> np.ndarray | None:
    if new is None:
        return None
    return np.concatenate([new[:0] if old is None else old, new[:real]])[:SHOWN_IMAGES]
