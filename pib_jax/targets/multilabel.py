"""Any number of labels for each image: a sigmoid and a threshold for each, and average precision.

A right answer is a row of 0 and 1, with NaN where a label is unknown. Such a cell neither trains
nor counts in a score.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from pib_jax.data.readers import label_sets
from pib_jax.data.readers.text import ClassMatcher
from pib_jax.data.reading import SET
from pib_jax.store.headline import Measure, show
from pib_jax.structs import Tree
from pib_jax.targets import rates, resampling
from pib_jax.targets.base import Asking, Scores, Sections, Target
from pib_jax.targets.classification import TEMPERATURES, logistic

_USUAL_THRESHOLD = 0.5
_LEAST_POSITIVES = 5  # Of the held-out images, for a label's own threshold.
_CLOSE = 0.2  # A label with this chance of going the other way is in real doubt.
_LISTED, _CURVES = 6, 7


def _sigmoid(logits: Any) -> Any:
    xp = logits.__array_namespace__()
    return xp.exp(-xp.logaddexp(0, -logits))


def _losses(logits: Any, marks: Any) -> Any:
    """Binary cross-entropy, summed over each image's known labels."""
    xp = logits.__array_namespace__()
    each = xp.logaddexp(0, logits) - xp.nan_to_num(marks) * logits
    return xp.where(xp.isnan(marks), 0, each).sum(axis=1)


def _ranked(logits: np.ndarray, marks: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
    """For one label, at each logit from the highest: that logit, and under each row of weights
    the positives and all of the images that reach it."""
    order = np.flatnonzero(~np.isnan(marks))
    order = order[np.argsort(-logits[order], kind="stable")]
    last = np.flatnonzero(np.diff(logits[order], append=-np.inf))  # Ties go together.
    sums = (np.cumsum(weights[:, order] * one, axis=1)[:, last] for one in (marks[order], 1))
    return logits[order][last], *sums


def _average_precision(logits: np.ndarray, marks: np.ndarray, weights: np.ndarray) -> np.ndarray:
    _, hits, taken = _ranked(logits, marks, weights)
    return 100 * (np.diff(hits, prepend=0) * hits / taken).sum(axis=1) / hits[:, -1]


@dataclasses.dataclass(frozen=True)
class LabelScores(Scores):
    """In percent. A label that none of the images has is left out of the means."""

    thresholds: tuple[float, ...] = dataclasses.field(kw_only=True)

    @functools.cached_property
    def chances(self) -> np.ndarray:
        return _sigmoid(self.logits / np.float32(self.temperature))

    @property
    def predicted(self) -> np.ndarray:
        return self.chances >= np.array(self.thresholds, np.float32)

    @property
    def present(self) -> np.ndarray:
        return np.flatnonzero((self.labels == 1).any(axis=0))

    @property
    def measure(self) -> Measure:
        return MultiLabel.measure

    def weighted(self, weights: np.ndarray) -> np.ndarray:
        each = [
            _average_precision(self.logits[:, k], self.labels[:, k], weights) for k in self.present
        ]
        return np.mean(each, axis=0) if each else np.zeros(len(weights))

    @functools.cached_property
    def value(self) -> float:  # type: ignore[override]
        return float(self.judged.weighted(np.ones((1, len(self.judged.labels))))[0])

    @functools.cached_property
    def interval(self) -> tuple[float, float]:  # type: ignore[override]
        return self._ends(self.value, self.spread())

    def _ends(self, percent: float, error: float) -> tuple[float, float]:
        """A mean over the labels rests on about as many trials as they have positive images."""
        ours = self.judged
        size = rates.effective_size(len(ours.labels), ours.groups)
        positives = (ours.labels == 1).sum(axis=0)[ours.present] * size / len(ours.labels)
        most = len(positives) ** 2 / (1 / positives).sum() if len(positives) else 1
        most *= (1 + (percent < 99.995)) / rates.inflation(self.folds)
        low, high = resampling.of_share(min(percent / 100, 1), error / 100, size, most)
        return 100 * low, 100 * high

    @property
    def chance(self) -> float:
        return 100 * float(np.nanmean(self.labels[:, self.present], axis=0).mean())

    @property
    def why_unscored(self) -> str:
        return "None has a label, and average precision needs one." * (not len(self.present))

    def about(self, names: Sequence[str]) -> dict[str, Any]:
        return {"classes": [names[label] for label in self.present]}

    @functools.cached_property
    def _faults(self) -> np.ndarray:
        """How sure each wrong decision was."""
        wrong = (self.predicted != self.labels) & ~np.isnan(self.labels)
        return np.where(wrong, np.abs(self.chances - self.labels), 0)

    @property
    def errors(self) -> np.ndarray:
        return self._faults.sum(axis=1)

    def mistake(self, index: int, names: Sequence[str]) -> tuple[str, str, int]:
        true, said = (
            label_sets.as_text(dict(zip(names, (row == 1).tolist(), strict=True)))
            for row in (self.labels[index], self.predicted[index])
        )
        return true, said, int(self._faults[index].argmax())

    @property
    def loss(self) -> float:
        return float(_losses(np.float64(self.logits), self.labels).mean())

    @property
    def judged_loss(self) -> float:
        return self.judged.loss

    @property
    def calibrated_loss(self) -> float:
        return dataclasses.replace(self, logits=self.logits / self.best_temperature()).judged_loss

    def best_temperature(self) -> float:
        """As in Platt scaling, the marks stop short of 0 and 1."""
        from scipy import optimize

        logits, marks = np.float64(self.judged.logits), self.judged.labels
        soft = (marks * len(marks) + 1) / (len(marks) + 2)

        def loss(power: float) -> float:
            return float(_losses(logits * np.exp(-power), soft).sum())

        best = optimize.minimize_scalar(loss, bounds=np.log(TEMPERATURES), method="bounded")
        return round(math.exp(best.x), 4)

    def _f1(self, weights: np.ndarray) -> np.ndarray:
        """The mean over the labels."""
        true = self.labels[:, self.present] == 1
        said = (self.predicted & ~np.isnan(self.labels))[:, self.present]
        each = 200 * (weights @ (true & said)) / (weights @ true + weights @ said)
        return each.mean(axis=1) if len(self.present) else np.zeros(len(weights))

    def summary(self) -> dict[str, Any]:
        whole, count = dataclasses.replace(self, counted=None), len(self.labels)
        f1 = float(self._f1(np.ones((1, count)))[0])
        error = resampling.standard_error(self._f1, self.logits.shape, self.groups, self.folds)
        return {
            "mean_average_precision": whole.value,
            "interval": list(whole.interval),
            "f1": f1,
            "f1_interval": list(whole._ends(f1, error)),
            "exact": self.rate(self.errors == 0),
            "loss": self.loss,
            "images": count,
            "groups": self.group_count,
        }

    def only(self, some: Sequence[str], names: Sequence[str]) -> Self:
        kept = [*map(names.index, some)]
        columns: Any = {name: getattr(self, name)[:, kept] for name in ("logits", "labels")}
        return dataclasses.replace(
            self, **columns, thresholds=tuple(self.thresholds[k] for k in kept)
        )

    def by_output(self, names: Sequence[str]) -> dict[str, Any]:
        """`labels` has None for one that no image has."""
        found: dict[str, Any] = dict.fromkeys(names)
        for label in self.present:
            one = self.only([names[label]], names)
            said, true, known = one.predicted[:, 0], one.labels[:, 0], ~np.isnan(one.labels[:, 0])
            found[names[label]] = {
                "average_precision": one.value,
                "interval": list(one.interval),
                "f1": float(one._f1(np.ones((1, len(true))))[0]),
                "threshold": self.thresholds[label],
                "recall": self.rate(said, true == 1),
                "precision": self.rate(true == 1, said & known),
            }
        return {"labels": found}

    def of_groups(self, rows: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """A group has each label that any of its images has."""
        marks = np.nan_to_num(self.labels, nan=0.5)
        logits, marks = (
            np.array([one[r].max(axis=0) for r in rows]) for one in (self.logits, marks)
        )
        return logits / self.temperature, np.where(marks == 0.5, np.nan, marks)

    def sections(self, names: Sequence[str]) -> Sections:
        from pib_jax.pages import figures, html

        ranked = _weakest_first(self.by_output(names))
        with figures.new_figure(5.6, 4.2) as figure:
            axes = figure.add_subplot(
                xlabel="Recall", ylabel="Precision", xlim=(0, 1.03), ylim=(0, 1.03)
            )
            styles = {name: figures.series_style(n) for n, name in enumerate([*ranked][:_CURVES])}
            for name, style in styles.items():
                label, ones = names.index(name), np.ones((1, len(self.labels)))
                _, (hits,), (taken,) = _ranked(self.logits[:, label], self.labels[:, label], ones)
                axes.step(hits / hits[-1], hits / taken, where="pre", color=style["color"])
                if precision := ranked[name]["precision"]:
                    axes.plot(
                        ranked[name]["recall"]["percent"] / 100, precision["percent"] / 100, **style
                    )
            if styles:
                figures.legend(figure, styles)
            image = figures.render(figure)
        caption = "Each curve moves one label's threshold, and its mark is where that stands."
        caption += " These are the weakest labels." * (len(ranked) > _CURVES)
        header = ["Label", "Images", "Average precision", "F1", "Threshold", "Recall", "Precision"]
        rows = (
            [
                *(name, f"{one['recall']['images']:,}", _with_ends(one), f"{one['f1']:.1f}%"),
                *(
                    f"{one['threshold']:.3f}",
                    rates.show(one["recall"]),
                    rates.show(one["precision"]),
                ),
            ]
            for name, one in ranked.items()
        )
        before: list[str] = [
            html.tag("h2", "Each label, weakest first"),
            html.table(header, rows),
            html.figure(image, "Precision-recall curves", caption),
        ]
        return Sections(
            f"The model has a {'. '.join(MultiLabel.in_words(self.summary()))}.", before, []
        )


def _weakest_first(found: Mapping[str, Any]) -> dict[str, Any]:
    scored = (item for item in found.get("labels", {}).items() if item[1])
    return dict(sorted(scored, key=lambda item: item[1]["average_precision"]))


def _with_ends(label: Mapping[str, Any]) -> str:
    return "{:.1f}% ({:.1f} to {:.1f})".format(label["average_precision"], *label["interval"])


@dataclasses.dataclass(frozen=True)
class MultiLabel(Target[LabelScores]):
    name: ClassVar[str] = "multilabel"
    form: ClassVar[str] = SET
    measure: ClassVar[Measure] = "mean_average_precision"
    asking: ClassVar[Asking] = Asking(
        "Click all of each image's labels, or type them with ; between.",
        *("Other labels", 20, label_sets.EMPTY),
    )
    title: ClassVar[str] = "Image tagger"
    predicts: ClassVar[str] = "any number of these labels"

    thresholds: tuple[float, ...] = ()  # The probability from which each label is given.

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "thresholds", self.thresholds or (_USUAL_THRESHOLD,) * self.outputs
        )

    def truths(self, source: Any) -> np.ndarray:
        texts, rows = np.unique(source.answers, return_inverse=True)
        marks, match = np.zeros((len(texts), self.outputs), np.float32), ClassMatcher(self.names)
        for row, text in zip(marks, texts, strict=True):
            for name, mark in label_sets.from_text(text).items():
                if (label := match(name)) is not None:
                    row[label] = mark or np.nan
        return marks[rows]

    def as_columns(self, truths: np.ndarray) -> np.ndarray:
        usual = np.nansum(truths, axis=0) / (~np.isnan(truths)).sum(axis=0).clip(1)
        return np.where(np.isnan(truths), usual, truths)

    @staticmethod
    def loss(logits: Any, labels: Any, smoothing: Any) -> Any:
        return _losses(logits, labels * (1 - smoothing) + smoothing / 2).mean()

    @staticmethod
    def likeness(labels: Any) -> Any:
        """Jaccard's index over the labels that are known of both. Two without any are alike."""
        true, false = labels == 1, labels == 0
        both = (true[:, None] & true[None]).sum(axis=-1)
        one = (true[:, None] & false[None]).sum(axis=-1)
        either = both + one + one.T
        return (both + (either == 0)) / either.clip(1)

    def shown_in(self, truth: Any) -> list[int]:
        return [int(label) for label in np.flatnonzero(truth == 1)]

    def score(
        self, logits: np.ndarray, labels: np.ndarray, groups: np.ndarray | None = None
    ) -> LabelScores:
        return LabelScores(logits, labels, groups=groups, thresholds=self.thresholds)

    def fit_head(self, features: np.ndarray, labels: np.ndarray, c: float, balanced: bool) -> Tree:
        """A logistic regression for each label. One that never varies only gets its odds."""
        kernel = np.zeros((features.shape[1], self.outputs), np.float32)
        yes, no = ((labels == mark).sum(axis=0) for mark in (1, 0))
        bias = (np.log((yes + 0.5) / (no + 0.5)) - (yes + no == 0)).astype(np.float32)
        for label in np.flatnonzero(yes * no):
            known = ~np.isnan(labels[:, label])
            one = logistic(features[known], labels[known, label], c, False)
            kernel[:, label], bias[label] = one["kernel"][:, 0], one["bias"][0]
        return {"kernel": kernel, "bias": bias}

    def calibrated_on(self, scores: LabelScores) -> Self:
        """Each label's threshold is that of its best F1, halfway to the next image below."""
        thresholds, ones = list(self.thresholds), np.ones((1, len(scores.labels)))
        for label in np.flatnonzero((scores.labels == 1).sum(axis=0) >= _LEAST_POSITIVES):
            logits, (hits,), (taken,) = _ranked(
                scores.logits[:, label], scores.labels[:, label], ones
            )
            best = int((hits / (taken + hits[-1])).argmax())
            edge = np.append(logits, logits[-1] - 1)[best : best + 2].mean()
            thresholds[label] = float(_sigmoid(np.array(edge / scores.temperature)))
        return dataclasses.replace(self, thresholds=tuple(thresholds))

    def calibrated(self, logits: np.ndarray, temperature: float) -> np.ndarray:
        return _sigmoid(logits / np.float32(temperature))

    def logits_of(self, values: np.ndarray) -> np.ndarray:
        return super().logits_of(values) - super().logits_of(1 - values)

    def write_values(self, graph: Any, logits: str) -> str:
        # onnxruntime's own Sigmoid is too coarse for small probabilities.
        odds_against = graph.op("Exp", graph.op("Neg", logits))
        return str(graph.op("Reciprocal", graph.op("Add", odds_against, 1.0)))

    def write_answer(self, graph: Any, values: str) -> tuple[str, Any, tuple[int, ...]]:
        return graph.op("GreaterOrEqual", values, self.thresholds), np.bool_, (self.outputs,)

    def doubts(self, values: np.ndarray) -> np.ndarray:
        """Whether its least sure label goes as expected."""
        doubt = np.minimum(values, 1 - values).max(axis=1)
        return np.stack([1 - doubt, doubt], axis=1)

    def why_ask(self, values: np.ndarray, sizes: np.ndarray) -> str:
        doubt = np.minimum(values, 1 - values)
        return f"may or may not show {self.names[doubt.argmax()]}" * bool(doubt.max() >= _CLOSE)

    @staticmethod
    def in_words(found: Mapping[str, Any]) -> list[str]:
        measure, ranked = MultiLabel.measure, _weakest_first(found)
        spread = rates.of_interval(found["interval"], found["groups"], found["images"])
        f1 = "{:.1f}% ({:.1f} to {:.1f})".format(found["f1"], *found["f1_interval"])
        lines = [
            f"mean average precision {show(measure, found[measure], 2)}{spread}; mean F1 {f1}",
            f"Every label is right for {rates.show(found['exact'])} of the images",
        ]
        for name, one in [*ranked.items()][:_LISTED]:
            lines.append(
                f"{name!r}: average precision {_with_ends(one)}, F1 {one['f1']:.1f}% from a "
                f"probability of {one['threshold']:.2f}"
            )
        return lines + [f"{len(ranked) - _LISTED:,} more labels do better"] * (
            len(ranked) > _LISTED
        )
