"""Sums up the training images' features, so that a distance from them needs no single one.

The summary has the classes' means, and the subspace in which images vary most about them. The
distance is Mahalanobis's, for a shared covariance that has only two eigenvalues.
"""

import dataclasses
from typing import Any

import numpy as np

from pib_jax.data.pool import one_thread_each
from pib_jax.data.table import distinct_within
from pib_jax.store.thresholds import FeatureBank, Summary

LEAST_IMAGES, _LEAST_GROUPS = 10, 3  # Behind a class's own centre.
DISCOUNT = 0.8  # Of the squared distance within the subspace.
_IMAGES_PER_AXIS, _MOST_AXES = 15, 64
_MOST_LEVERAGE = 0.2  # One image's share of the spread along any direction of the subspace.
_FOLDS = 10


def unit(features: Any) -> Any:
    return features / ((features**2).sum(axis=-1, keepdims=True) ** 0.5).clip(1e-12)


def distances(summary: Summary, features: Any) -> Any:
    """Half the squared distance to the nearest centre. It takes NumPy's or JAX's arrays."""
    rows = unit(features)
    along, (towards, offsets) = rows @ summary.axes, linear_part(summary)
    own = 1 - DISCOUNT * (along**2).sum(axis=-1)
    return own / 2 + (offsets - rows @ towards).min(axis=-1)


def linear_part(summary: Summary) -> tuple[np.ndarray, np.ndarray]:
    """[D, centres] and [centres]: with these, all centres take one product."""
    centres, axes = summary
    towards = centres - DISCOUNT * (centres @ axes) @ axes.T
    return towards.T, (towards * centres).sum(axis=1) / 2


def summarised(bank: FeatureBank, groups: np.ndarray) -> FeatureBank:
    """A mean of too few images would be a record of them, so they get no summary."""
    if len(_distinct(bank.features)) < LEAST_IMAGES:
        return bank
    with one_thread_each():
        return dataclasses.replace(bank, summary=summarise(bank.features, bank.labels, groups))


def summarise(features: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> Summary:
    """Copies count once. Small classes share one centre, or if that is small too, have none."""
    rows = _distinct(features)
    features, labels, groups = features[rows].astype(np.float32), labels[rows], groups[rows]
    parts = np.where(_is_broad(labels, groups), labels, -1)
    kept = _is_broad(parts, groups)
    features, parts = (features[kept], parts[kept]) if kept.any() else (features, 0 * parts)
    names, parts = np.unique_inverse(parts)
    centres = np.stack([features[parts == part].mean(axis=0) for part in range(len(names))])
    return Summary(centres, _axes(unit(features - centres[parts])))


def held_out_distances(features: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each image's distance from a summary that lacks its group. It takes two groups."""
    _, first, numbers = np.unique(groups, return_index=True, return_inverse=True)
    turns = np.argsort(np.argsort(labels[first], kind="stable"))  # So that classes are spread.
    folds, far = turns[numbers] % _FOLDS, np.empty(len(labels))
    with one_thread_each():
        for fold in np.unique(folds):
            rest = folds != fold
            summary = summarise(features[rest], labels[rest], groups[rest])
            far[~rest] = distances(summary, features[~rest].astype(np.float32))
    return far


def _distinct(features: np.ndarray) -> list[int]:
    return sorted({row.tobytes(): number for number, row in enumerate(features)}.values())


def _is_broad(parts: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """For each image, whether its part has enough images and groups to hide them in a mean."""
    parts = np.unique_inverse(parts)[1]
    different = distinct_within(parts, groups)
    return ((np.bincount(parts) >= LEAST_IMAGES) & (different >= _LEAST_GROUPS))[parts]


def _axes(deviations: np.ndarray) -> np.ndarray:
    """The principal subspace, without the images that would stand out in it."""
    from sklearn.utils.extmath import randomized_svd

    width = deviations.shape[1]
    while count := min(len(deviations) // _IMAGES_PER_AXIS, _MOST_AXES, width // 2):
        shares, _, axes = randomized_svd(deviations, count, n_iter=3, random_state=0)
        if (hidden := (shares**2).sum(axis=1) <= _MOST_LEVERAGE).all():
            # This basis follows from the subspace alone, so it does not tell the principal axes.
            fixed = np.random.default_rng(0).standard_normal((width, count), np.float32)
            return np.linalg.qr(axes.T @ (axes @ fixed))[0]
        deviations = deviations[hidden]
    return np.zeros((width, 1), np.float32)
