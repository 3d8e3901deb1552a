"""Shares of images with their intervals, and thresholds that bound a share. Imports no JAX."""

import numpy as np

from pib_jax.store.thresholds import Rate


def wilson_interval(right: int, total: int) -> tuple[float, float]:
    """At 95%, in percent."""
    from scipy import stats

    low, high = stats.binomtest(right, total).proportion_ci(method="wilson")
    return 100 * float(low), 100 * float(high)


def effective_size(count: int, groups: np.ndarray | None) -> int:
    """A group counts as one image, and unequal groups as fewer (Kish), as if the images of a group
    were all right or all wrong together."""
    if groups is None or not count:
        return count
    return round(count**2 / int((np.unique(groups, return_counts=True)[1] ** 2).sum()))


def interval(right: np.ndarray, groups: np.ndarray | None) -> tuple[float, float]:
    """Of the share that is right."""
    count = effective_size(len(right), groups)
    return wilson_interval(round(count * right.mean()), count)


def rate(hits: np.ndarray, among: np.ndarray | None, groups: np.ndarray | None) -> Rate | None:
    """The share of hits among some of the images, or all. None if there are no such images."""
    chosen = slice(None) if among is None else among
    if not len(hits := hits[chosen]):
        return None
    bounds = interval(hits, None if groups is None else groups[chosen])
    return Rate(percent=100 * float(hits.mean()), interval=list(bounds), images=len(hits))


def show(rate: Rate | None) -> str:
    if rate is None:
        return ""
    return "{:.1f}% ({:.1f} to {:.1f})".format(rate["percent"], *rate["interval"])


def allowed_misses(count: int, share: float, confidence: float, groups: np.ndarray | None) -> int:
    """How many of these held-out images may lie beyond a threshold, if with this confidence at most
    `share` of new ones are to (Wilks's tolerance limit). It is -1 if even none is too many."""
    from scipy import stats

    size = effective_size(count, groups)
    misses = int((stats.binom.cdf(np.arange(size), size, share) <= 1 - confidence).sum()) - 1
    return misses if misses < 0 else misses * count // size
