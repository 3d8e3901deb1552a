"""What logits say about a model: accuracy with its interval, recall, and calibration."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from pib_jax.data.checks.groups import overlaps
from pib_jax.data.dataset import Dataset
from pib_jax.engine.model import Engine
from pib_jax.evaluation.rates import interval
from pib_jax.store.result import Overlap
from pib_jax.structs import Batch, Tree

_TEMPERATURES = (0.1, 10.0)  # The range that is searched. A few images could ask for anything.
_BINS = 10  # Of confidence, in the calibration error.


def probabilities(logits: np.ndarray, temperature: float = 1.0) -> np.ndarray:
    weights = np.exp((logits - logits.max(axis=-1, keepdims=True)) / temperature)
    return weights / weights.sum(axis=-1, keepdims=True)


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """Minimises cross-entropy on held-out images (Guo et al., 2017).

    As in Platt scaling, the targets stop at (n + 1) / (n + 2), and the rest goes to the closest
    rival. Otherwise a few images that are all right would drive every confidence to 1.
    """
    from scipy import optimize, special

    count, truth = len(labels), np.eye(logits.shape[1], dtype=bool)[labels]
    targets = truth * (count + 1) / (count + 2)
    targets[np.arange(count), np.where(truth, -np.inf, logits).argmax(axis=1)] = 1 / (count + 2)

    def loss(power: float) -> float:
        return -float((targets * special.log_softmax(logits * np.exp(-power), axis=1)).sum())

    best = optimize.minimize_scalar(loss, bounds=np.log(_TEMPERATURES), method="bounded")
    return round(math.exp(best.x), 4)


@dataclasses.dataclass(frozen=True)
class Scores:
    """Of one split. Accuracies are in percent."""

    logits: np.ndarray
    labels: np.ndarray
    temperature: float = 1.0
    groups: np.ndarray | None = None  # A number for each image.
    foreign: np.ndarray | None = None  # Whether each is marked so.

    @functools.cached_property
    def predicted(self) -> np.ndarray:
        return self.logits.argmax(axis=1)

    @functools.cached_property
    def confidence(self) -> np.ndarray:
        return probabilities(self.logits, self.temperature).max(axis=1)

    @property
    def right(self) -> np.ndarray:
        return self.predicted == self.labels

    @property
    def accuracy(self) -> float:
        return 100 * int(self.right.sum()) / len(self.labels)

    @functools.cached_property
    def confusion(self) -> np.ndarray:
        """Counts, by true class and then by predicted class."""
        counts = np.zeros(self.logits.shape[1:] * 2, np.int32)
        np.add.at(counts, (self.labels, self.predicted), 1)
        return counts

    @property
    def recall(self) -> np.ndarray:
        """NaN for a class without images."""
        with np.errstate(invalid="ignore"):
            return 100 * self.confusion.diagonal() / self.confusion.sum(axis=1)

    @property
    def commonest_share(self) -> float:
        """The accuracy of always naming one class."""
        return 100 * int(np.bincount(self.labels).max()) / len(self.labels)

    @property
    def calibration_error(self) -> float:
        """The mean gap between confidence and accuracy, over ten bins of confidence, in points."""
        bins = np.minimum((self.confidence * _BINS).astype(int), _BINS - 1)
        gaps = np.bincount(bins, self.confidence - self.right)
        return 100 * float(np.abs(gaps).sum()) / len(self.labels)

    @property
    def loss(self) -> float:
        """Mean cross-entropy, without the temperature."""
        logits, rows = self.logits.astype(np.float64), np.arange(len(self.labels))
        with np.errstate(invalid="ignore"):
            return float((np.logaddexp.reduce(logits, axis=1) - logits[rows, self.labels]).mean())

    @property
    def calibrated_loss(self) -> float:
        """The same at the temperature that suits these images."""
        return Scores(self.logits / fit_temperature(self.logits, self.labels), self.labels).loss

    def at(self, temperature: float) -> "Scores":
        return dataclasses.replace(self, temperature=temperature)

    def among_present(self) -> "Scores":
        """As if the model knew only the classes that these images have."""
        present, labels = np.unique(self.labels, return_inverse=True)
        return dataclasses.replace(self, logits=self.logits[:, present], labels=labels)

    def summary(self) -> dict[str, Any]:
        return {
            "accuracy": self.accuracy,
            "interval": list(interval(self.right, self.groups)),
            "balanced_accuracy": float(np.nanmean(self.recall)),
            "calibration_error": self.calibration_error,
            "loss": self.loss,
            "images": len(self.labels),
            "groups": len(self.labels if self.groups is None else np.unique(self.groups)),
        }


def score(
    engine: Engine, trainable: Tree, batches: Iterable[Batch], groups: np.ndarray | None = None
) -> Scores:
    """The features, which are far larger than the logits, are let go."""
    rows = [(logits, labels) for logits, _, labels in engine.predict(trainable, batches)]
    logits, labels = map(np.concatenate, zip(*rows, strict=True))
    return Scores(logits, labels, groups=groups)


def overlaps_of(
    dataset: Dataset, trained: str, scored: str, scores: Scores | None
) -> list[Overlap]:
    """`scores` are those of the split `scored`."""
    found = []
    for split in ("val", "test") if trained == "train" else ("test",):
        kinds = overlaps(dataset, split, trained)
        rest = ~np.any(list(kinds.values()), axis=0)
        known = kinds and scores and split == scored and rest.any()
        accuracy = 100 * float(scores.right[rest].mean()) if scores and known else None
        found += [
            Overlap(split=split, what=what, images=int(shared.sum()), rest_accuracy=accuracy)
            for what, shared in kinds.items()
        ]
    return found


def mcnemar(
    right: np.ndarray, rival_right: np.ndarray, groups: np.ndarray | None = None
) -> tuple[int, int, float]:
    """The images that only the first model gets right, only its rival, and the exact p-value.

    In that test, a group counts once, for the model that gets more of it right.
    """
    from scipy import stats

    gains = right.astype(int) - rival_right
    by_group = gains if groups is None else np.bincount(groups, gains)
    won, decided = int((by_group > 0).sum()), int((by_group != 0).sum())
    p_value = float(stats.binomtest(won, decided).pvalue) if decided else 1.0
    return int((gains > 0).sum()), int((gains < 0).sum()), p_value
