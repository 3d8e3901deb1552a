"""Which labels are likely wrong, by confident learning."""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from pib_jax.data.folds import deal
from pib_jax.errors import UserError
from pib_jax.targets.classification import fit_temperature

_FOLDS = 5
_SHRINKAGE = 1.0  # In mean variances. It keeps the probe from learning the wrong labels too.
_LOGITS = 2_000_000  # At a time, so that many classes take no more memory than few.
_FAR_BELOW, _NEARLY = 0.1, 0.9  # Of what a class usually gets.
_TINY = 1e-6


class Verdicts(NamedTuple):
    """For each image, from a probe that saw neither it nor its group."""

    suggested: np.ndarray
    of_label: np.ndarray  # Probabilities.
    of_suggested: np.ndarray
    doubt: np.ndarray  # How many times more usual it is for another class than for its own.
    disputed: np.ndarray


def none(table: np.ndarray) -> Verdicts:
    sure = np.ones(len(table))
    return Verdicts(table["label"], sure, sure, 0 * sure, sure < 0)


def judge(features: np.ndarray, table: np.ndarray) -> Verdicts:
    """A probability is held against what its class usually gets, so that the images of a rare or
    hard class do not all look wrong."""
    labels, fold = table["label"], deal(table, _FOLDS, 0)
    if not fold.any():
        raise UserError("All the images are one group, so no label can be judged by the others.")
    sizes = np.bincount(labels)
    heads = [_discriminant(features[fold != n], labels[fold != n], len(sizes)) for n in set(fold)]

    def logits(rows: np.ndarray) -> np.ndarray:
        found = np.empty((len(rows), len(sizes)), np.float32)
        for number, (kernel, bias) in enumerate(heads):
            found[fold[rows] == number] = features[rows[fold[rows] == number]] @ kernel + bias
        return found

    count = -(-len(labels) * len(sizes) // _LOGITS)
    parts = [np.arange(start, len(labels), count) for start in range(count)]
    temperature = fit_temperature(logits(parts[0]), labels[parts[0]])
    (own, best), rival = np.empty((2, len(labels))), np.empty_like(labels)
    for rows in parts:
        chances, at = softmax(logits(rows) / temperature, axis=1), np.arange(len(rows))
        own[rows], chances[at, labels[rows]] = chances[at, labels[rows]], -1
        best[rows], rival[rows] = chances.max(axis=1), chances.argmax(axis=1)
    usual = np.bincount(labels, own) / sizes.clip(1)
    of_own, of_rival = ((p + _TINY) / (usual[k] + _TINY) for p, k in ((own, labels), (best, rival)))
    suggested = np.where(best > own, rival, labels)
    disputed = (best > own) & (of_own < _FAR_BELOW) & (of_rival > _NEARLY)
    return Verdicts(suggested, own, np.maximum(own, best), of_rival / of_own, disputed)


def _discriminant(
    features: np.ndarray, labels: np.ndarray, classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """Linear discriminant analysis with equal priors. Its cost hardly grows with the classes."""
    centre, sizes = features.mean(axis=0), np.bincount(labels, minlength=classes)
    means = np.zeros((classes, features.shape[1]), np.float32)
    np.add.at(means, labels, features - centre)
    means /= sizes.clip(1)[:, None]
    within = features - centre - means[labels]
    covariance = within.T @ within / len(within)
    ridge = _SHRINKAGE * (covariance.diagonal().mean() or features.var()) + 1e-12
    kernel = np.linalg.solve(covariance + ridge * np.eye(len(covariance)), means.T)
    bias = -np.einsum("cd,dc->c", means / 2 + centre, kernel)
    return kernel.astype(np.float32), np.where(sizes > 0, bias, -1e4)
