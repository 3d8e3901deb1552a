"""Chooses the distance beyond which an image is foreign. Imports no JAX."""

from typing import NamedTuple

import numpy as np

from pib_jax.evaluation import centres
from pib_jax.store.migrations import thresholds as former
from pib_jax.store.thresholds import (
    CONFIDENCE,
    LEAST_GROUPS,
    FeatureBank,
    ForeignLimit,
    promised_share,
)
from pib_jax.targets import rates

USUAL_SHARE = 0.05
_SLACK = 1e-4  # So that rounding does not mark the image that set the limit.


class Sample(NamedTuple):
    """The distances of some of the task's own images from a summary that lacks their groups."""

    far: np.ndarray
    groups: np.ndarray | None

    @property
    def size(self) -> int:
        return rates.effective_size(len(self.far), self.groups)

    def limit(self, share: float) -> float:
        """Wilks's tolerance limit. Too few images for this share give the farthest."""
        misses = rates.allowed_misses(len(self.far), share, CONFIDENCE, self.groups)
        return float(np.sort(self.far)[-1 - max(misses, 0)]) + _SLACK


def of_held_out(
    far: np.ndarray, blank: np.ndarray, groups: np.ndarray | None, counted: np.ndarray
) -> Sample:
    """A blank image is marked at any limit, so it counts as the farthest."""
    far = np.where(blank, far[counted].max(initial=0), far)
    return Sample(far[counted], None if groups is None else groups[counted])


def of_training(bank: FeatureBank, groups: np.ndarray) -> Sample:
    if len(np.unique(groups)) < 2:
        return Sample(np.zeros(0), None)
    return Sample(centres.held_out_distances(bank.features, bank.labels, groups), groups)


def choose(
    val: Sample | None, training: Sample, share: float, tuned: bool, weights: str | None
) -> ForeignLimit | None:
    """The larger limit of the two samples, so that lucky validation images cannot set it too low.

    Tuning draws the training images together, so then only the validation images make a promise.
    """
    if (size := (val or training).size) < LEAST_GROUPS:
        return None
    size = size if tuned else max(size, training.size)
    distance = max(one.limit(share) for one in (val, training) if one and one.size >= LEAST_GROUPS)
    return _limit(distance, share, size, weights)


def _limit(distance: float, share: float, size: int, weights: str | None) -> ForeignLimit:
    return ForeignLimit(
        distance=distance,
        share=share,
        at_most=promised_share(share, size),
        val_images=size,
        marked=None,
        weights=weights,
    )


def fitted_again(bank: FeatureBank, limit: ForeignLimit) -> tuple[FeatureBank, ForeignLimit | None]:
    """For a run that stored no summary, from its training images' features alone.

    Validation images set its former limit, on another distance. The training images give the
    ratio of the two distances at that quantile.
    """
    if len(bank.labels) < centres.LEAST_IMAGES:
        return bank, None
    groups = former.bursts(bank.features)
    bank, training = centres.summarised(bank, groups), of_training(bank, groups)
    if not (bank.summary and training.size):
        return bank, None
    share, size = limit["share"], limit["val_images"]
    if not (was := limit.get("former_distance")):
        distance = Sample(training.far, None).limit(share)  # The folds have kept bursts apart.
        return bank, _limit(distance, share, int(groups.max()) + 1, bank.weights)
    beyond = (max(rates.allowed_misses(size, share, CONFIDENCE, None), 0) + 1) / (size + 1)
    both = training.far, former.former_distances(bank.features, groups)
    ours, theirs = np.maximum(np.quantile(both, 1 - beyond, axis=1), _SLACK)
    return bank, _limit(float(was * ours / theirs), share, size, bank.weights)
