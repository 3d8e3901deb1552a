"""Which unlabelled images would teach a model most, judged from its features and probabilities."""

import numpy as np

from pib_jax.evaluation.centres import unit

MOST_CHOSEN = 1000
_SHORTLIST = 3000  # Their covariance is held as a square table.
_NOISE = 0.3  # A label's variance, where that of an image's prediction starts at 1.


def choose(
    features: np.ndarray, chances: np.ndarray, known: np.ndarray, sizes: np.ndarray, count: int
) -> list[int]:
    """Rows of `features`, the best first, by greedy transductive design (Yu et al., 2006).

    In a Bayesian linear model, each label lowers the variance of the predictions for images like
    it. A pick lowers it most where the model may be wrong, and the class may be rare. So a
    lone oddity counts for little, and so does a second photo of one thing.

    Args:
        chances: Each image's probability of each class.
        known: The features of labelled images. There may be none.
        sizes: How many labelled images each class has.
    """
    rarity = 1 / (sizes + 1.0)
    rows = _shortlist(_need(chances, rarity))
    chances, shared, chosen = chances[rows], _covariance(features[rows], known), list[int]()
    for _ in range(min(count, len(rows))):
        gains = _need(chances, rarity) @ np.square(shared) / (shared.diagonal() + _NOISE)
        gains *= _doubt(chances, rarity)
        gains[chosen] = -1
        chosen.append(best := int(gains.argmax()))
        rarity = 1 / (1 / rarity + chances[best])
        shared -= np.outer(shared[best], shared[best] / (shared[best, best] + _NOISE))
    return [int(row) for row in rows[chosen]]


def _covariance(features: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Of the predictions for these images, given the labelled ones. It scales as a probe does."""
    both = unit(np.concatenate([features, known], dtype=np.float32))
    spread = both.std(axis=0)
    both = unit((both - both.mean(axis=0)) / np.maximum(spread, 0.1 * spread.mean() + 1e-12))
    new, old = np.split(both, [len(features)])
    precision = np.eye(both.shape[1], dtype=np.float32) + old.T @ old / _NOISE
    return new @ np.linalg.solve(precision, new.T)


def _need(chances: np.ndarray, rarity: np.ndarray) -> np.ndarray:
    """The chance that the model is wrong, times the expected rarity of the image's class."""
    return ((1 - chances.max(axis=1)).clip(1e-6) * (chances @ rarity)).astype(np.float32)


def _doubt(chances: np.ndarray, rarity: np.ndarray) -> np.ndarray:
    """A model of few images is too sure, and too seldom names a rare class. So its probabilities
    are softened, and taken as if the classes were equally common."""
    even = np.sqrt(chances) * rarity
    return (1 - even.max(axis=1) / even.sum(axis=1)).clip(1e-6)


def _shortlist(worth: np.ndarray) -> np.ndarray:
    """A draw by worth. The very worthiest could all be frames of one clip."""
    if len(worth) <= _SHORTLIST:
        return np.arange(len(worth))
    shares = np.float64(worth) / worth.sum(dtype=np.float64)
    return np.random.default_rng(0).choice(len(worth), _SHORTLIST, replace=False, p=shares)
