"""The score that leads: on the images that are new to the model, in a measure that suits them."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from pib_jax.data.balance import is_benchmark, is_unbalanced
from pib_jax.data.dataset import Dataset
from pib_jax.evaluation.leaks import Leaks
from pib_jax.store.headline import SPLIT_NAMES, Headline, Measure, about_chance, unscored
from pib_jax.targets.classification import ClassScores


def measure_of(dataset: Dataset) -> Measure:
    return "balanced_accuracy" if is_unbalanced(dataset) else "accuracy"


def measure_on(other: Dataset, own: Measure) -> Measure:
    """For other data than a model's own, whose labels decide nothing."""
    return "accuracy" if is_benchmark(other) else own


def headline_of(
    scores: ClassScores, classes: Sequence[str], split: str, measure: Measure, leaks: Leaks
) -> Headline:
    """`scores` are those of the whole split, and `classes` name their logits."""
    scores = dataclasses.replace(scores, balanced=measure == "balanced_accuracy", counted=None)
    headline = unscored(measure, len(classes), *_about_leaks(leaks, split))
    headline["split"], headline["left_out"] = split, int((~leaks.counted).sum())
    headline["value_on_all"] = scores.merit
    headline["calibration_error"] = scores.calibration_error
    headline["uncalibrated_error"] = scores.at(1.0).calibration_error
    if not leaks.counted.any():
        return headline
    clean = scores.among(leaks.counted)
    covered = [classes[label] for label in np.unique(clean.labels)]
    headline["value"], headline["interval"] = clean.merit, list(clean.merit_interval)
    headline["images"], headline["groups"] = len(clean.labels), clean.group_count
    headline["classes"], headline["commonest_share"] = covered, clean.commonest_share
    headline["chance"] = 100 / len(covered) if clean.balanced else clean.commonest_share
    headline["cautions"] += about_chance(headline)
    return headline


def _about_leaks(leaks: Leaks, split: str) -> Iterator[str]:
    for what, shared in leaks.kinds.items():
        effect = "which flatters the score" if leaks.counted[shared].any() else "and do not count"
        yield f"{int(shared.sum()):,} {SPLIT_NAMES[split]} image(s) {what}, {effect}."
