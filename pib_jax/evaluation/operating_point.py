"""A threshold on one class's probability: the ways to choose it, and what it costs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pib_jax.errors import UserError
from pib_jax.store.thresholds import LARGEST_LOG_ODDS, Cost, OperatingPoint, Promise
from pib_jax.targets import rates
from pib_jax.targets.answers import decide
from pib_jax.targets.classification import ClassScores, probabilities

USUAL_CONFIDENCE = 0.9
_PROMISES = (0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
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

    def log_odds(self, evidence: float) -> float:
        """Of the class that is named, as a point stores them."""
        own = -evidence if self.all_but else evidence
        return float(np.clip(own, -LARGEST_LOG_ODDS, LARGEST_LOG_ODDS))

    def name(self, classes: Sequence[str]) -> str:
        return "anything but " * self.all_but + repr(classes[self.label])


def labels_at(scores: ClassScores, point: Mapping[str, Any], classes: Sequence[str]) -> np.ndarray:
    return decide(probabilities(scores.logits, scores.temperature), point, classes, scores.foreign)


def check_enough(
    labels: np.ndarray,
    groups: np.ndarray | None,
    target: Positives,
    recall: float,
    confidence: float,
    classes: Sequence[str],
    unit: str = "validation images",
) -> int:
    """How many of the images that are to be caught may be missed."""
    count, groups = _to_catch(labels, groups, target)
    if (misses := rates.allowed_misses(count, 1 - recall, confidence, groups)) >= 0:
        return misses
    size, needed = rates.effective_size(count, groups), _needed(recall, confidence)
    text = (
        f"A recall of {100 * recall:g}% for {target.name(classes)}, with {100 * confidence:g}% "
        f"confidence, needs {needed:,} {unit} of that kind, and there are {size:,}"
        f"{' (counting groups)' * (size < count)}: {needed - size:,} too few. Give enough as "
        "--calibration, or train with more."
    )
    text += " `pib refit` lets all of the run's images count." * unit.startswith("validation")
    if size:
        most = math.floor(1000 * (1 - confidence) ** (1 / size)) / 1000
        text += f" These can promise a recall of {most:g}."
    raise UserError(text)


def _to_catch(labels: np.ndarray, groups: np.ndarray | None, target: Positives) -> tuple[int, Any]:
    """How many images are, and their groups."""
    wanted = target.among(labels)
    return int(wanted.sum()), None if groups is None else groups[wanted]


def _needed(recall: float, confidence: float) -> int:
    return math.ceil(math.log(1 - confidence, recall))


def promises(
    scores: ClassScores, target: Positives, confidence: float, classes: Sequence[str]
) -> list[Promise]:
    """What each of the usual recalls would cost on these images, or how many more it takes."""
    count, groups = _to_catch(scores.labels, scores.groups, target)
    rows = []
    for recall in _PROMISES:
        if (misses := rates.allowed_misses(count, 1 - recall, confidence, groups)) < 0:
            lacks = max(_needed(recall, confidence) - rates.effective_size(count, groups), 1)
            rows.append(Promise(recall=recall, lacks=lacks, log_odds=None, cost=None))
            continue
        log_odds = choose(scores, target, misses)
        point = {"name": classes[target.label], "all_but": target.all_but, "log_odds": log_odds}
        found = cost(scores, target, labels_at(scores, point, classes))
        rows.append(Promise(recall=recall, lacks=0, log_odds=log_odds, cost=found))
    return rows


def cheapest(scores: ClassScores, target: Positives, miss_cost: float) -> float:
    """The class's log odds of least expected cost, where a false alarm costs 1.

    Bayes's rule wants true probabilities, and balanced training or a rare class shifts the model's.
    So they are fitted to these images first, by Platt's scaling.
    """
    from scipy import optimize, special

    evidence, wanted = target.evidence(scores), target.among(scores.labels)
    soft = np.where(wanted, 1 - 1 / (wanted.sum() + 2), 1 / ((~wanted).sum() + 2))

    def loss(line: np.ndarray) -> tuple[float, np.ndarray]:
        logits = line[0] * evidence + line[1]
        gaps, each = special.expit(logits) - soft, np.logaddexp(0, logits) - soft * logits
        return each.mean(), np.array([(gaps * evidence).mean(), gaps.mean()])

    slope, shift = optimize.minimize(loss, [1, 0], jac=True, bounds=[(1e-6, None), (None, None)]).x
    return target.log_odds((-math.log(miss_cost) - shift) / slope)


def sure_recall(
    scores: ClassScores, target: Positives, labels: np.ndarray, confidence: float
) -> float:
    """The recall that these labels show with this confidence, by Clopper and Pearson's bound."""
    from scipy import stats

    size = rates.effective_size(*_to_catch(scores.labels, scores.groups, target))
    if not (caught := target.among(labels)[target.among(scores.labels)]).any():
        return 0.0
    hits = size * caught.mean()
    return math.floor(1000 * stats.beta.ppf(1 - confidence, hits, size - hits + 1)) / 1000


def choose(val: ClassScores, target: Positives, misses: int) -> float:
    """The class's log odds at which at most this many of the target's images are missed."""
    evidence, wanted = target.evidence(val), target.among(val.labels)
    least = np.sort(evidence[wanted])[misses] - _SLACK
    below = evidence[~wanted & (evidence < least)]
    if len(below) and least - below.max() > _WIDE_GAP:  # More recall, and no more false alarms.
        least = (least + below.max()) / 2
    return target.log_odds(least)


def check_useful(on_val: Cost, unit: str = "validation images") -> None:
    recall, alarms = on_val["recall"], on_val["false_alarms"]
    if not (recall and alarms):
        why = f"The {unit} are all of one kind, so they cannot tell recall and false alarms"
    elif recall["percent"] - alarms["percent"] < _LEAST_LEAD:
        why = (
            f"To catch {recall['percent']:.0f}% on the {unit} takes "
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
    wanted, flagged = target.among(scores.labels), target.among(labels)
    return Cost(
        recall=scores.rate(flagged, wanted),
        false_alarms=scores.rate(flagged, ~wanted),
        precision=scores.rate(wanted, flagged),
        accuracy=scores.rate(labels == scores.labels),
    )
