"""The score that leads: on the images that are new to the model, in a measure that suits them."""

import dataclasses
from collections.abc import Iterator, Sequence

from pib_jax.data.balance import is_benchmark, is_unbalanced
from pib_jax.data.dataset import Dataset
from pib_jax.evaluation.leaks import Leaks
from pib_jax.store.headline import SPLIT_NAMES, Headline, Measure, about_chance, unscored
from pib_jax.targets import Scores, kind_of


def measure_of(dataset: Dataset) -> Measure:
    usual = kind_of(dataset).measure
    return "balanced_accuracy" if usual == "accuracy" and is_unbalanced(dataset) else usual


def measure_on(other: Dataset, own: Measure) -> Measure:
    """For other data than a model's own, whose labels decide nothing."""
    return "accuracy" if own == "balanced_accuracy" and is_benchmark(other) else own


def headline_of(
    scores: Scores, classes: Sequence[str], split: str, measure: Measure, leaks: Leaks
) -> Headline:
    """`scores` are those of the whole split, and `classes` name their logits."""
    scores = dataclasses.replace(scores, balanced=measure == "balanced_accuracy", counted=None)
    headline = unscored(measure, len(classes), *_about_leaks(leaks, split))
    headline["split"], headline["left_out"] = split, int((~leaks.counted).sum())
    headline["value_on_all"] = scores.value
    headline["calibration_error"] = scores.calibration_error
    headline["uncalibrated_error"] = scores.at(1.0).calibration_error
    if not leaks.counted.any():
        return headline
    clean = scores.among(leaks.counted)
    headline["images"], headline["groups"] = len(clean.labels), clean.group_count
    if clean.why_unscored:
        headline["cautions"].append(clean.why_unscored)
        return headline
    headline["value"], headline["interval"] = clean.value, list(clean.interval)
    headline["chance"] = clean.chance
    headline.update(clean.about(classes))  # type: ignore[typeddict-item]
    headline["cautions"] += about_chance(headline)
    return headline


def _about_leaks(leaks: Leaks, split: str) -> Iterator[str]:
    for what, shared in leaks.kinds.items():
        effect = "which flatters the score" if leaks.counted[shared].any() else "and do not count"
        yield f"{int(shared.sum()):,} {SPLIT_NAMES[split]} image(s) {what}, {effect}."
