"""A number for each image: Huber's loss, the mean absolute error, and conformal intervals."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from pib_jax.data.dataset import Dataset
from pib_jax.data.pool import one_thread_each
from pib_jax.data.readers import numbers
from pib_jax.data.reading import NUMBER
from pib_jax.errors import UserError
from pib_jax.store.headline import Measure, show
from pib_jax.structs import Tree
from pib_jax.targets import rates, resampling
from pib_jax.targets.answers import COVERAGE
from pib_jax.targets.base import Asking, Scores, Sections, Target, standardised

_HUBER = 0.5  # In standard deviations. A larger miss counts as itself, not as its square.
_ALIKE = 0.25  # In standard deviations, the width of the likeness.
_RIDGE = 10  # A ridge regression's penalty is this over `c`, so the classes' values of `c` suit it.
_LEAST_SKEW = 0.3  # Values that lean less to the right are learnt as they are.
_LARGEST_POWER = 50.0  # Of e, so that a wild prediction stays finite.
_MOST_DOTS = 3000


def ridge(features: np.ndarray, values: np.ndarray, c: float) -> tuple[Tree, np.ndarray]:
    """A head with one output, and what it would say of each image if it lacked that image."""
    mean, spread = standardised(features)
    rows, centre = (features - mean) / np.float64(spread), values.mean()
    with one_thread_each():
        solved = np.linalg.solve(rows.T @ rows + _RIDGE / c * np.eye(len(mean)), rows.T)
    weights, leverage = solved @ (values - centre), (rows * solved.T).sum(axis=1) + 1 / len(rows)
    left_out = values - (values - centre - rows @ weights) / np.maximum(1 - leverage, 1e-9)
    kernel = (weights / spread)[:, None]
    return {"kernel": np.float32(kernel), "bias": np.float32(centre - mean @ kernel)}, left_out


def _powers(values: np.ndarray) -> tuple[float, ...]:
    """Those that can be taken of all of them."""
    return (1.0, 0.5, 0.0)[: 1 + int(values.min() >= 0) + int(values.min() > 0)]


def _huber(gaps: Any) -> Any:
    near = abs(gaps).clip(0, _HUBER)
    return near * (abs(gaps) - near / 2) / _HUBER


@dataclasses.dataclass(frozen=True)
class NumberScores(Scores):
    """In the labels' own unit."""

    target: "Regression" = dataclasses.field(kw_only=True)

    @functools.cached_property
    def estimates(self) -> np.ndarray:
        """[images, 3]: the value, and the ends of its interval."""
        return self.target.calibrated(self.logits, 1.0)

    @property
    def measure(self) -> Measure:
        return Regression.measure

    @property
    def errors(self) -> np.ndarray:
        return np.abs(self.estimates[:, 0] - self.labels)

    @property
    def value(self) -> float:
        return float(self.judged.errors.mean())

    def weighted(self, weights: np.ndarray) -> np.ndarray:
        return weights @ self.errors / weights.sum(axis=1)

    @property
    def _size(self) -> int:
        return rates.effective_size(len(self.judged.labels), self.judged.groups)

    @functools.cached_property
    def interval(self) -> tuple[float, float]:
        return resampling.of_positive(self.value, self.spread(), self._size)

    @property
    def chance(self) -> float:
        return float(np.abs(self.labels - np.median(self.labels)).mean())

    def _unexplained(self, weights: np.ndarray) -> np.ndarray:
        """1 − R²."""
        truths, total = self.labels - self.labels.mean(), weights.sum(axis=1)
        variance = weights @ truths**2 - (weights @ truths) ** 2 / total
        return weights @ self.errors**2 / np.maximum(variance, 1e-300)

    @property
    def r2(self) -> float | None:
        """None if the labels are all the same."""
        left = self._unexplained(np.ones((1, len(self.labels))))
        return 1 - float(left[0]) if np.ptp(self.labels) else None

    @property
    def percent(self) -> float:
        return 100 * max(self.r2 or 0, 0)

    def mistake(self, index: int, names: Sequence[str]) -> tuple[str, str, int]:
        return f"{self.labels[index]:g}", f"{self.estimates[index, 0]:.4g}", 0

    @property
    def misses(self) -> np.ndarray:
        """On the scale that the model learns on."""
        return self.logits[:, 0] - self.target.encoded(self.labels)

    @property
    def loss(self) -> float:
        return float(_huber(self.misses).mean())

    @property
    def judged_loss(self) -> float:
        return self.judged.loss

    @property
    def calibrated_loss(self) -> float:
        return self.judged.loss

    def best_temperature(self) -> float:
        return 1.0

    def summary(self) -> dict[str, Any]:
        whole, (_, low, high) = dataclasses.replace(self, counted=None), self.estimates.T
        found = {"mean_absolute_error": whole.value, "interval": list(whole.interval)}
        found |= {"r2": (r2 := self.r2), "r2_interval": None, "coverage": None, "width": None}
        if r2 is not None:
            shape, groups = self.logits.shape, self.groups
            error = resampling.standard_error(self._unexplained, shape, groups, self.folds)
            ends = resampling.of_positive(1 - r2, error, whole._size)
            found["r2_interval"] = [1 - end for end in reversed(ends)]
        if self.target.margin is not None:
            found["coverage"] = self.rate((low <= self.labels) & (self.labels <= high))
            found["width"] = float((high - low).mean())
        return found | {"loss": self.loss, "images": len(low), "groups": self.group_count}

    def by_output(self, names: Sequence[str]) -> dict[str, Any]:
        return {}

    def of_groups(self, rows: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        both = self.estimates[:, 0], self.labels
        said, true = (np.array([values[some].mean() for some in rows]) for values in both)
        return self.target.encoded(said)[:, None], true

    def sections(self, names: Sequence[str]) -> Sections:
        from pib_jax.pages import figures, html

        shown = np.linspace(0, len(self.labels) - 1, min(len(self.labels), _MOST_DOTS)).astype(int)
        said, low, high = self.estimates[shown].T
        with figures.new_figure(4.8, 4.6) as figure:
            name, order = figures.shorten(names[0]), np.argsort(said)
            axes = figure.add_subplot(xlabel=f"Predicted {name}", ylabel=f"Labelled {name}")
            axes.fill_between(said[order], low[order], high[order], color="#e4e8ed")
            axes.plot(said[order], said[order], ":", color=figures.GREY)
            axes.plot(said, self.labels[shown], ".", color=figures.COLOURS[0], alpha=0.6)
            image = figures.render(figure)
        caption = "Each dot is an image, and the dotted line is exactly right."
        if self.target.margin is not None:
            caption += f" The band is the predictions' {COVERAGE:.0%} interval."
        lead = (
            f"Always saying their median would be off by {show(self.measure, self.chance)}. The "
            f"model has a {'. '.join(Regression.in_words(self.summary()))}."
        )
        picture = html.figure(image, "Labels against predictions", caption)
        table = html.table(
            ["Predicted", "Images", "Mean absolute error", "Mean miss"], self._ranges()
        )
        after: list[str] = [html.tag("h2", "The error in each range"), table]
        return Sections(lead, [html.tag("h2", "Labels against predictions"), picture], after)

    def _ranges(self) -> list[list[str]]:
        said, rows = self.estimates[:, 0], []
        for some in np.array_split(np.argsort(said), min(5, len(said))):
            error, miss = self.errors[some].mean(), (said - self.labels)[some].mean()
            span = f"{said[some[0]]:.4g} to {said[some[-1]]:.4g}"
            rows.append([span, f"{len(some):,}", show(self.measure, error), f"{miss:+.3g}"])
        return rows


@dataclasses.dataclass(frozen=True)
class Regression(Target[NumberScores]):
    """The head gives `(value ** power - centre) / scale`. A power of 0 stands for the logarithm."""

    name: ClassVar[str] = "regression"
    form: ClassVar[str] = NUMBER
    measure: ClassVar[Measure] = "mean_absolute_error"
    is_amount: ClassVar[bool] = True
    asking: ClassVar[Asking] = Asking("Type each image's number, without its unit.", "Its number")
    title: ClassVar[str] = "Image regressor"
    predicts: ClassVar[str] = "a number"

    power: float = 1.0
    centre: float = 0.0
    scale: float = 1.0
    margin: float | None = None  # Half of an interval, on the head's scale. It takes held-out data.

    @classmethod
    def of(cls, dataset: Dataset, earlier: Target[Any] | None = None) -> Self:
        """Weights and counts err more where they are large. A root or logarithm evens that."""
        from scipy import stats

        values = dataset.train_and_val()["answer"].astype(float)
        if isinstance(earlier, cls):
            numbers.check_same_measure(earlier.names[0], dataset.names[0])
            if earlier.power not in _powers(values):
                raise UserError(
                    f"train.init_from: that model cannot give {values.min():g}, since it has "
                    "learnt a root or a logarithm. Leave it out."
                )
            return dataclasses.replace(earlier, names=dataset.names, margin=None)
        options = [cls(dataset.names, power) for power in _powers(values)]
        skews = [stats.skew(one._bent(values)) for one in options]
        chosen = options[int(np.abs(skews).argmin()) if skews[0] > _LEAST_SKEW else 0]
        bent = chosen._bent(values)
        return dataclasses.replace(chosen, centre=float(bent.mean()), scale=float(bent.std() or 1))

    def shared_with(self, other: Self) -> tuple[str, ...]:
        """A column may have been renamed."""
        return self.names

    def _bent(self, values: np.ndarray) -> np.ndarray:
        if self.power == 1:
            return values
        least = 0 if self.power else math.exp(self.centre - _LARGEST_POWER)
        return np.sqrt(values.clip(0)) if self.power else np.log(values.clip(least))

    def truths(self, source: Any) -> np.ndarray:
        return source.answers.astype(float)

    def encoded(self, truths: np.ndarray) -> np.ndarray:
        return ((self._bent(truths) - self.centre) / self.scale).astype(np.float32)

    def as_columns(self, truths: np.ndarray) -> np.ndarray:
        return self.encoded(truths)[:, None]

    @staticmethod
    def loss(logits: Any, labels: Any, smoothing: Any) -> Any:
        return _huber(logits[:, 0] - labels).mean()

    @staticmethod
    def likeness(labels: Any) -> Any:
        return math.e ** -(((labels[:, None] - labels[None, :]) / _ALIKE) ** 2 / 2)

    def score(
        self, logits: np.ndarray, labels: np.ndarray, groups: np.ndarray | None = None
    ) -> NumberScores:
        return NumberScores(logits, labels, groups=groups, target=self)

    def fit_head(self, features: np.ndarray, labels: np.ndarray, c: float, balanced: bool) -> Tree:
        return ridge(features, self.encoded(labels), c)[0]

    def calibrated_on(self, scores: NumberScores) -> Self:
        """Split conformal prediction. A group counts as one image in its correction for few."""
        size = rates.effective_size(len(scores.labels), scores.groups)
        level = min((size + 1) * COVERAGE / size - 1e-12, 1)
        margin = np.quantile(np.abs(scores.misses), level, method="inverted_cdf")
        return dataclasses.replace(self, margin=float(margin))

    @property
    def _offsets(self) -> np.ndarray:
        margin = math.nan if self.margin is None else self.margin
        return self.centre + self.scale * np.array([0, -margin, margin])

    def calibrated(self, logits: np.ndarray, temperature: float) -> np.ndarray:
        bent = self._offsets + self.scale * (logits + np.zeros(1))
        if self.power == 1:
            return bent
        return bent.clip(0) ** 2 if self.power else math.e ** bent.clip(max=_LARGEST_POWER)

    def logits_of(self, values: np.ndarray) -> np.ndarray:
        return self.encoded(values[:, :1])

    def changed(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """By half of the way to the interval's end."""
        moves = np.abs(self.encoded(before) - self.encoded(after))
        return moves > (_HUBER if self.margin is None else self.margin) / 2

    def write_values(self, graph: Any, logits: str) -> str:
        bent = graph.op("Add", graph.op("Mul", logits, self.scale), self._offsets)
        if self.power == 1:
            return str(bent)
        if self.power:  # Half of x + |x| clips at 0, and unlike Relu it keeps a NaN.
            return str(
                graph.op(
                    "Mul", graph.op("Mul", graph.op("Add", bent, graph.op("Abs", bent)), bent), 0.5
                )
            )
        return str(graph.op("Exp", bent))

    def write_answer(self, graph: Any, values: str) -> tuple[str, Any, tuple[int, ...]]:
        return graph.take(values, 0), np.float32, ()

    def doubts(self, values: np.ndarray) -> np.ndarray:
        """Every prediction is as unsure as any other, so only the features choose."""
        return np.full((len(values), 2), 0.5)

    def why_ask(self, values: np.ndarray, sizes: np.ndarray) -> str:
        return ""

    @staticmethod
    def in_words(found: Mapping[str, Any]) -> list[str]:
        measure = Regression.measure
        spread = rates.of_interval(found["interval"], found["groups"], found["images"], measure)
        lines = [f"mean absolute error {show(measure, found[measure], 2)}{spread}"]
        if found["r2"] is not None:
            lines[0] += "; R² {:.3f} ({:.2f} to {:.2f})".format(found["r2"], *found["r2_interval"])
        if coverage := found["coverage"]:
            lines.append(
                f"The {COVERAGE:.0%} intervals hold {rates.show(coverage)} of the labels, and are "
                f"{show(measure, found['width'])} wide on average"
            )
        return lines
