"""Intervals and tests for any score, by drawing new weights for the groups of images."""

import math
from collections.abc import Callable

import numpy as np

from pib_jax.targets import rates

_DRAWS, _LEAST_DRAWS = 400, 40
_WORK, _AT_ONCE = 2e8, 2e6  # In weighted outputs: in all, and in memory.


def standard_error(
    statistic: Callable[[np.ndarray], np.ndarray],
    shape: tuple[int, ...],
    groups: np.ndarray | None,
    folds: int,
) -> float:
    """By the Bayesian bootstrap (Rubin, 1981), in which no draw loses a rare label altogether.

    `shape` is that of the logits. The draws are the same every time.
    """
    members = np.arange(shape[0]) if groups is None else np.unique_inverse(groups)[1]
    rng, count = np.random.default_rng(0), int(members.max()) + 1
    draws = int(np.clip(_WORK / math.prod(shape), _LEAST_DRAWS, _DRAWS))
    turns = min(math.ceil(draws * shape[0] / _AT_ONCE), draws)
    parts = np.array_split(np.arange(draws), turns)
    values = [statistic(rng.exponential(size=(len(part), count))[:, members]) for part in parts]
    unbiased = (count + 1) / max(count - 1, 1)
    return float(np.concatenate(values).std() * math.sqrt(unbiased * rates.inflation(folds)))


def _quantile(size: int) -> float:
    from scipy import stats

    return float(stats.t.ppf(0.975, max(size - 1, 1)))


def p_value(gap: float, error: float, size: int) -> float:
    """Student's, for so many independent images."""
    from scipy import stats

    return float(2 * stats.t.sf(abs(gap) / max(error, 1e-300), size - 1)) if size > 1 else 1.0


def of_positive(value: float, error: float, size: int) -> tuple[float, float]:
    """For an error, whose logarithm is nearer to normal than it is itself."""
    factor = math.exp(min(_quantile(size) * error / value, 10)) if value else 1.0
    return value / factor, value * factor


def of_share(share: float, error: float, size: int, most: float) -> tuple[float, float]:
    """Wilson's interval, from 0 to 1, for as many trials as give this error, and at most `most`.

    No resampling changes a perfect score, so the limit is what keeps its interval open.
    """
    error *= _quantile(size) / rates.Z
    trials = min(share * (1 - share) / error**2, most) if error > 1e-9 else most
    low, high = rates.wilson_interval(trials * share, trials)
    return low / 100, high / 100
