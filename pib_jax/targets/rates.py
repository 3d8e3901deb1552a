"""Shares of images with their intervals, and thresholds that bound a share. Imports no JAX."""

import math
import statistics

import numpy as np

from pib_jax.data.table import members
from pib_jax.store.headline import show_ends
from pib_jax.store.thresholds import Rate

Z = statistics.NormalDist().inv_cdf(0.975)


def wilson_interval(right: float, total: float) -> tuple[float, float]:
    """At 95%, in percent. Effective counts need not be whole, which SciPy's must."""
    centre, room = right + Z**2 / 2, Z * math.sqrt(right * (total - right) / total + Z**2 / 4)
    low, high = (100 * (centre + side * room) / (total + Z**2) for side in (-1, 1))
    return (low if right > 0 else 0.0), (high if right < total else 100.0)


def effective_size(count: int, groups: np.ndarray | None) -> int:
    """A group counts as one image, and unequal groups as fewer (Kish), as if the images of a group
    were all right or all wrong together."""
    if groups is None or not count:
        return count
    return round(count**2 / int((np.unique(groups, return_counts=True)[1] ** 2).sum()))


def inflation(folds: int) -> float:
    """How much more a score varies in so many folds than on as many independent images.

    The folds' models share most of their training images (Nadeau and Bengio, 2003).
    """
    return 1 + folds / (folds - 1) if folds else 1.0


def corrected(p_value: float, folds: int) -> float:
    """A paired test's, for that inflation."""
    from scipy import stats

    return (
        float(2 * stats.norm.sf(stats.norm.isf(p_value / 2) / inflation(folds) ** 0.5))
        if folds
        else p_value
    )


def interval(right: np.ndarray, groups: np.ndarray | None, folds: int = 0) -> tuple[float, float]:
    """Of the share that is right."""
    count = effective_size(len(right), groups) / inflation(folds)
    return wilson_interval(count * float(right.mean()), count)


def class_weights(labels: np.ndarray) -> np.ndarray:
    """Each image's weight in a mean over the classes."""
    sizes = np.bincount(labels)
    return 1 / (sizes[labels] * np.count_nonzero(sizes))


def balanced_interval(
    right: np.ndarray, labels: np.ndarray, groups: np.ndarray | None, folds: int = 0
) -> tuple[float, float]:
    """Of the mean of the classes' recalls: the wider, at each end, of two intervals.

    One adds up each recall's own (Zou and Donner's MOVER), and so sees a small class that fares
    badly. The other is Wilson's at the weights' effective size, which holds for classes of a few
    images, and for groups that span classes.
    """
    classes = members(labels)
    recalls = 100 * np.array([right[rows].mean() for rows in classes])
    ends = [
        interval(right[rows], None if groups is None else groups[rows], folds) for rows in classes
    ]
    below, above = np.linalg.norm(np.array(ends) - recalls[:, None], axis=0) / len(classes)
    weights, mean = class_weights(labels), float(recalls.mean())
    size = 1 / float(np.square(by_group(weights, groups)).sum()) / inflation(folds)
    low, high = wilson_interval(size * (mean / 100), size)
    return min(low, mean - float(below)), max(high, mean + float(above))


def by_group(values: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """The sum over each group's images."""
    return values if groups is None else np.bincount(np.unique_inverse(groups)[1], values)


def rate(
    hits: np.ndarray, among: np.ndarray | None, groups: np.ndarray | None, folds: int = 0
) -> Rate | None:
    """The share of hits among some of the images, or all. None if there are no such images."""
    chosen = slice(None) if among is None else among
    if not len(hits := hits[chosen]):
        return None
    bounds = interval(hits, None if groups is None else groups[chosen], folds)
    return Rate(percent=100 * float(hits.mean()), interval=list(bounds), images=len(hits))


def show(rate: Rate | None) -> str:
    if rate is None:
        return ""
    return "{:.1f}% ({:.1f} to {:.1f})".format(rate["percent"], *rate["interval"])


def of_interval(
    interval: list[float] | None, groups: int, images: int, measure: str = "accuracy"
) -> str:
    if not interval:
        return ""
    counting = f", counting {groups:,} groups" * (groups < images)
    return f" (95% interval {show_ends(measure, interval)}{counting})"


def allowed_misses(count: int, share: float, confidence: float, groups: np.ndarray | None) -> int:
    """How many of these held-out images may lie beyond a threshold, if with this confidence at most
    `share` of new ones are to (Wilks's tolerance limit). It is -1 if even none is too many.

    Groups count as single images, so some of a group's images make a fraction of a miss. The beta
    distribution extends the binomial one to that.
    """
    from scipy import stats

    size = effective_size(count, groups)
    misses = np.arange(count) * size / max(count, 1)
    return int((stats.beta.cdf(1 - share, size - misses, misses + 1) <= 1 - confidence).sum()) - 1
