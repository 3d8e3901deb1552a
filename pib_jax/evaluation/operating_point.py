"""A threshold on one class's probability that buys a recall, and what it costs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pib_jax.errors import UserError
from pib_jax.store.thresholds import LARGEST_LOG_ODDS, Cost, OperatingPoint
from pib_jax.targets import rates
from pib_jax.targets.classification import ClassScores, probabilities

USUAL_CONFIDENCE = 0.9
_LEAST_LEAD = 10  # In points, of the recall over the false alarms. Guessing has none.
_WIDE_GAP = 1.0  # In log odds. A threshold goes to the middle of a wider gap between classes.
_SLACK = 1e-3  # In log odds, so that rounding does not lose the image that set the threshold.


class Positives(NamedTuple):
    """What must be caught: one class, or with `all_but` every other."""

    label: int
    all_but: bool

    @classmethod
    def of(cls, point: OperatingPoint, classes: Sequence[str]) -> "Positives":
        return cls(list(classes).index(point["name"]), point["all_but"])

    def among(self, labels: np.ndarray) -> np.ndarray:
        return (labels == self.label) != self.all_but

    def evidence(self, scores: ClassScores) -> np.ndarray:
        """Its calibrated log odds. Unlike probabilities, they keep sure answers apart."""
        logits = scores.logits.astype(np.float64) / scores.temperature
        others = np.logaddexp.reduce(np.delete(logits, self.label, axis=1), axis=1)
        return (logits[:, self.label] - others) * (-1 if self.all_but else 1)

    def name(self, classes: Sequence[str]) -> str:
        return "anything but " * self.all_but + repr(classes[self.label])


def decide(
    chances: Any, point: OperatingPoint | None, classes: Sequence[str], foreign: Any = None
) -> Any:
    """Each image's label: the point's class if it reaches its odds, or else the likeliest other.

    An image that is marked `foreign` is always caught. It takes NumPy's or JAX's arrays.
    """
    if point is None:
        return chances.argmax(axis=1)
    label, where = Positives.of(point, classes).label, chances.__array_namespace__().where
    others = where(np.arange(len(classes)) == label, -1, chances)
    reached = chances[:, label] >= math.exp(point["log_odds"]) * others.clip(0).sum(axis=1)
    if foreign is not None:
        reached = where(foreign, not point["all_but"], reached)
    return where(reached, label, others.argmax(axis=1))


def labels_at(scores: ClassScores, point: OperatingPoint, classes: Sequence[str]) -> np.ndarray:
    return decide(probabilities(scores.logits, scores.temperature), point, classes, scores.foreign)


def check_enough(
    labels: np.ndarray,
    groups: np.ndarray | None,
    target: Positives,
    recall: float,
    confidence: float,
    classes: Sequence[str],
) -> int:
    """How many of the validation images that are to be caught may be missed."""
    wanted = target.among(labels)
    count, groups = int(wanted.sum()), None if groups is None else groups[wanted]
    if (misses := rates.allowed_misses(count, 1 - recall, confidence, groups)) >= 0:
        return misses
    size, needed = rates.effective_size(count, groups), math.log(1 - confidence, recall)
    text = (
        f"A recall of {100 * recall:g}% for {target.name(classes)}, with {100 * confidence:g}% "
        f"confidence, takes {math.ceil(needed):,} such validation images, and there are {size:,}"
        f"{' (counting groups)' * (size < count)}. Train with more, or a larger data.val_fraction."
    )
    if size:
        most = math.floor(1000 * (1 - confidence) ** (1 / size)) / 1000
        text += f" These can promise a recall of {most:g}."
    raise UserError(text)


def choose(val: ClassScores, target: Positives, misses: int) -> float:
    """The class's log odds at which at most this many of the target's images are missed."""
    evidence, wanted = target.evidence(val), target.among(val.labels)
    least = np.sort(evidence[wanted])[misses] - _SLACK
    below = evidence[~wanted & (evidence < least)]
    if len(below) and least - below.max() > _WIDE_GAP:  # More recall, and no more false alarms.
        least = (least + below.max()) / 2
    return float(np.clip(-least if target.all_but else least, -LARGEST_LOG_ODDS, LARGEST_LOG_ODDS))


def check_useful(on_val: Cost) -> None:
    recall, alarms = on_val["recall"], on_val["false_alarms"]
    if not (recall and alarms):
        why = "Every validation image is one to catch, so nothing tells the false alarms"
    elif recall["percent"] - alarms["percent"] < _LEAST_LEAD:
        why = (
            f"To catch {recall['percent']:.0f}% on the validation images takes "
            f"{alarms['percent']:.0f}% false alarms, which is hardly better than guessing"
        )
    else:
        return
    raise UserError(
        f"{why}. Nothing was changed. Ask for a lower recall or foreign share, or train on more "
        "images; or insist with --force (force=True in Python)."
    )


def cost_at(scores: ClassScores, point: OperatingPoint, classes: Sequence[str]) -> Cost:
    return cost(scores, Positives.of(point, classes), labels_at(scores, point, classes))


def cost(scores: ClassScores, target: Positives, labels: np.ndarray) -> Cost:
    """Of giving the images these labels."""
    wanted, flagged, groups = target.among(scores.labels), target.among(labels), scores.groups
    return Cost(
        recall=rates.rate(flagged, wanted, groups),
        false_alarms=rates.rate(flagged, ~wanted, groups),
        precision=rates.rate(wanted, flagged, groups),
        accuracy=rates.rate(labels == scores.labels, None, groups),
    )
