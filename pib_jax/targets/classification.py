"""One class for each image: cross-entropy, accuracy, recall, and a temperature."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, ClassVar

import numpy as np

from pib_jax.data.balance import even_but_for_chance
from pib_jax.data.dataset import Source
from pib_jax.data.pool import one_thread_each
from pib_jax.data.reading import CLASS
from pib_jax.store.headline import Measure
from pib_jax.structs import Tree
from pib_jax.targets import rates
from pib_jax.targets.base import Asking, Paired, Scores, Sections, Target, standardised

_WORTH_THREADS = 5_000_000  # With fewer values, BLAS's threads mostly wait for each other.
_ABSENT_BIAS = -10.0  # Below the others, for a class that the training split lacks.
TEMPERATURES = (0.1, 10.0)  # The range that is searched. A few images could ask for anything.
_BINS = 10  # Of confidence, in the calibration error.
_C_PER_CLASS = 0.002  # A solved head's inverse L2 weight. A few large classes want more penalty.
_RARE = 0.5  # Of the mean class's size.
_CLOSE = 0.25  # A runner-up with this share of the likeliest class's probability is a real rival.


def probabilities(logits: np.ndarray, temperature: float = 1.0) -> np.ndarray:
    weights = logits.__array_namespace__().exp(
        (logits - logits.max(axis=-1, keepdims=True)) / temperature
    )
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

    best = optimize.minimize_scalar(loss, bounds=np.log(TEMPERATURES), method="bounded")
    return round(math.exp(best.x), 4)


@dataclasses.dataclass(frozen=True)
class ClassScores(Scores):
    """Accuracies are in percent."""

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

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes that have images."""
        return float(np.nanmean(self.recall))

    @property
    def measure(self) -> Measure:
        return "balanced_accuracy" if self.balanced else "accuracy"

    @property
    def chance(self) -> float:
        return 100 / len(np.unique(self.labels)) if self.balanced else self.commonest_share

    @property
    def percent(self) -> float:
        return self.accuracy

    def about(self, names: Sequence[str]) -> dict[str, Any]:
        covered = [names[label] for label in np.unique(self.labels)]
        return {"classes": covered, "commonest_share": self.commonest_share}

    @property
    def errors(self) -> np.ndarray:
        return self.confidence * ~self.right

    def mistake(self, index: int, names: Sequence[str]) -> tuple[str, str, int]:
        said = int(self.predicted[index])
        return names[self.labels[index]], f"{names[said]}, {self.confidence[index]:.0%}", said

    @property
    def value(self) -> float:
        return self.judged.balanced_accuracy if self.balanced else self.judged.accuracy

    @property
    def interval(self) -> tuple[float, float]:
        right, labels, groups = self.judged.right, self.judged.labels, self.judged.groups
        if self.balanced:
            return rates.balanced_interval(right, labels, groups, self.folds)
        return rates.interval(right, groups, self.folds)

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
    def _losses(self) -> np.ndarray:
        logits, rows = self.logits.astype(np.float64), np.arange(len(self.labels))
        with np.errstate(invalid="ignore"):
            return np.logaddexp.reduce(logits, axis=1) - logits[rows, self.labels]

    @property
    def loss(self) -> float:
        return float(self._losses.mean())

    @property
    def judged_loss(self) -> float:
        weights = rates.class_weights(self.judged.labels) if self.balanced else None
        return float(np.average(self.judged._losses, weights=weights))

    @property
    def calibrated_loss(self) -> float:
        return dataclasses.replace(self, logits=self.logits / self.best_temperature()).judged_loss

    def best_temperature(self) -> float:
        return fit_temperature(self.judged.logits, self.judged.labels)

    def against(self, rival: "ClassScores") -> Paired:
        found = mcnemar(self.judged.right, rival.judged.right, self.judged.groups)
        return found._replace(p_value=rates.corrected(found.p_value, self.folds or rival.folds))

    def gap_p_value(self, rival: "ClassScores") -> float:
        return self.balanced_p_value(rival) if self.balanced else self.against(rival).p_value

    def balanced_p_value(self, rival: "ClassScores") -> float:
        """Of the gap in balanced accuracy: how often swapping the two models' answers, group by
        group, gives one as wide. With few groups that differ, it is exact."""
        from scipy import stats

        ours, weights = self.judged, rates.class_weights(self.judged.labels)
        gains = rates.by_group(weights * (1.0 * ours.right - rival.judged.right), ours.groups)
        if np.count_nonzero(gains) < 2:
            return 1.0
        how = {"permutation_type": "samples", "batch": 500, "random_state": 0}
        p_value = float(stats.permutation_test([gains[gains != 0]], np.sum, **how).pvalue)
        return rates.corrected(p_value, self.folds or rival.folds)

    def among_present(self) -> "ClassScores":
        """As if the model knew only the classes that these images have."""
        present, labels = np.unique(self.labels, return_inverse=True)
        return dataclasses.replace(self, logits=self.logits[:, present], labels=labels)

    def summary(self) -> dict[str, Any]:
        return {
            "accuracy": self.accuracy,
            "interval": list(rates.interval(self.right, self.groups, self.folds)),
            "balanced_accuracy": self.balanced_accuracy,
            "calibration_error": self.calibration_error,
            "loss": self.loss,
            "images": len(self.labels),
            "groups": self.group_count,
        }

    def by_output(self, names: Sequence[str]) -> dict[str, Any]:
        recall = zip(names, self.recall.tolist(), strict=True)
        return {"recall": {name: None if np.isnan(value) else value for name, value in recall}}

    def of_groups(
        self, rows: Sequence[np.ndarray], wanted: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Their mean probabilities. A flaw may show in only one photo, so a group has the label of
        any `wanted` image, and among several the rarest."""
        from scipy import special

        logs = special.log_softmax(self.logits.astype(np.float64) / self.temperature, axis=1)
        rank = np.bincount(self.labels)[self.labels]
        rank = rank if wanted is None else np.where(wanted, rank, rank + len(rank))
        return (
            np.array([special.logsumexp(logs[some], axis=0, b=1 / len(some)) for some in rows]),
            np.array([self.labels[some[rank[some].argmin()]] for some in rows]),
        )

    def sections(self, names: Sequence[str]) -> Sections:
        from pib_jax.targets import class_page

        return class_page.sections(self, names)


def mcnemar(right: np.ndarray, rival_right: np.ndarray, groups: np.ndarray | None = None) -> Paired:
    """McNemar's exact test. A group counts once, for the model that gets more of it right."""
    from scipy import stats

    gains = rates.by_group(right.astype(int) - rival_right, groups)
    won, lost = int((gains > 0).sum()), int((gains < 0).sum())
    return Paired(won, lost, float(stats.binomtest(won, won + lost).pvalue) if won + lost else 1.0)


class Classification(Target[ClassScores]):
    name, form, has_classes = "classification", CLASS, True
    measure: ClassVar[Measure] = "accuracy"
    asking = Asking(
        "Click each image's class, or type one; a new name adds a class.", "Another class", 6
    )
    title, predicts = "Image classifier", "one of these labels"

    def truths(self, source: Source) -> np.ndarray:
        return source.labels

    @staticmethod
    def loss(logits: Any, labels: Any, smoothing: Any) -> Any:
        from pib_jax.losses import cross_entropy  # The rest of this package needs no JAX.

        return cross_entropy(logits, labels, smoothing)

    @staticmethod
    def batch_metrics(logits: Any, labels: Any) -> dict[str, Any]:
        return {"train_accuracy": 100 * (logits.argmax(axis=-1) == labels).mean()}

    @staticmethod
    def likeness(labels: Any) -> Any:
        """The sufficiency term takes classes as they are."""
        return labels

    @staticmethod
    def evidence(logits: Any, chosen: Any) -> Any:
        """The class's log odds."""
        import jax

        return logits.sum(where=chosen) - jax.nn.logsumexp(logits, axis=1, where=~chosen).sum()

    def shown_in(self, truth: Any) -> list[int]:
        return [int(truth)]

    def weights(self, truths: np.ndarray, balanced: bool) -> np.ndarray:
        return len(truths) * rates.class_weights(truths) if balanced else np.ones(len(truths))

    def score(
        self, logits: np.ndarray, labels: np.ndarray, groups: np.ndarray | None = None
    ) -> ClassScores:
        return ClassScores(logits, labels, groups=groups)

    def fit_head(self, features: np.ndarray, labels: np.ndarray, c: float, balanced: bool) -> Tree:
        """Logistic regression on standardised features. `balanced` weighs the classes equally.

        So they are where their sizes differ only by chance, which the head should not learn.
        """
        kernel = np.zeros((features.shape[1], self.outputs), np.float32)
        bias = np.full(self.outputs, _ABSENT_BIAS, np.float32)
        present, sizes = np.unique(labels, return_counts=True)
        bias[present] = 0
        if len(present) > 1:
            found = logistic(features, labels, c, balanced or even_but_for_chance(sizes))
            columns = present[-len(found["bias"]) :]  # Two classes get one column, for the second.
            kernel[:, columns], bias[columns] = found["kernel"], found["bias"]
        return {"kernel": kernel, "bias": bias}

    @property
    def solved_c(self) -> float:
        return min(_C_PER_CLASS * self.outputs, 1.0)

    def calibrated(self, logits: np.ndarray, temperature: float) -> np.ndarray:
        return probabilities(logits, temperature)

    def write_values(self, graph: Any, logits: str) -> str:
        return str(graph.op("Softmax", logits))

    def write_answer(self, graph: Any, values: str) -> tuple[str, Any, tuple[int, ...]]:
        return graph.op("ArgMax", values, axis=1, keepdims=0), np.int64, ()

    def doubts(self, values: np.ndarray) -> np.ndarray:
        return values

    def why_ask(self, values: np.ndarray, sizes: np.ndarray) -> str:
        first, second = order = np.argsort(-values, kind="stable")[:2]
        close = values[second] >= _CLOSE * values[first]
        for label in order[: 1 + close]:
            if sizes[label] < _RARE * sizes.mean():
                return f"may be of the rare class {self.names[label]}"
        return f"could be {self.names[first]} or {self.names[second]}" if close else ""

    @staticmethod
    def in_words(found: Mapping[str, Any]) -> list[str]:
        spread = rates.of_interval(found["interval"], found["groups"], found["images"])
        return [
            f"accuracy {found['accuracy']:.2f}%{spread}; balanced {found['balanced_accuracy']:.2f}%"
        ]


def logistic(features: np.ndarray, labels: np.ndarray, c: float, balanced: bool) -> Tree:
    """Is fitted on standardised features, and takes them as they are."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    mean, spread = standardised(features)
    threads = one_thread_each() if features.size < _WORTH_THREADS else nullcontext()
    with threads, warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        fit = LogisticRegression(max_iter=300, class_weight="balanced" if balanced else None)
        # scikit-learn 1.10 replaced C with its inverse.
        fit.set_params(**{"alpha": 1 / c} if "alpha" in fit.get_params() else {"C": c})
        fit.fit((features - mean) / spread, labels)
    kernel = np.float32((fit.coef_ / spread).T)
    return {"kernel": kernel, "bias": fit.intercept_ - mean @ kernel}
