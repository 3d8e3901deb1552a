"""One of some ordered grades for each image. A near miss costs less than a far one."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from pib_jax.data.reading import GRADE
from pib_jax.store.headline import Measure, show
from pib_jax.structs import Tree
from pib_jax.targets import rates, resampling
from pib_jax.targets.base import Paired, Scores, Sections
from pib_jax.targets.classification import Classification, ClassScores
from pib_jax.targets.regression import ridge

_DISTANCE_WEIGHT = 16  # With five grades, a miss of one then costs 1.
_NEIGHBOURS = 0.25  # The likeness of two adjacent grades.
_CUTS_C = 10.0  # They are fitted to a single number, and need little penalty.


@dataclasses.dataclass(frozen=True)
class GradeScores(ClassScores):
    """Two adjacent grades are 1 apart, whatever their names."""

    @property
    def measure(self) -> Measure:
        return Ordinal.measure

    @property
    def errors(self) -> np.ndarray:
        return np.abs(self.predicted - self.labels) + super().errors / 2

    def weighted(self, weights: np.ndarray) -> np.ndarray:
        """Cohen's kappa with quadratic weights, from the grades' first two moments."""
        shares, said, true = weights / weights.sum(axis=1)[:, None], self.predicted, self.labels
        by_chance = shares @ (said**2 + true**2) - 2 * (shares @ said) * (shares @ true)
        found = shares @ (said - true) ** 2
        return np.where(by_chance > 1e-9, 1 - found / np.maximum(by_chance, 1e-9), 0)

    @property
    def value(self) -> float:
        return float(self.judged.weighted(np.ones((1, len(self.judged.labels))))[0])

    @functools.cached_property
    def interval(self) -> tuple[float, float]:  # type: ignore[override]
        size = rates.effective_size(len(self.judged.labels), self.judged.groups)
        most = 4 * size / rates.inflation(self.folds)  # A near miss costs a share of a far one.
        low, high = resampling.of_share((self.value + 1) / 2, self.spread() / 2, size, most)
        return 2 * low - 1, 2 * high - 1

    @property
    def chance(self) -> float:
        return 0.0

    @property
    def percent(self) -> float:
        return 100 * max(self.value, 0)

    @property
    def why_unscored(self) -> str:
        return "They all have one grade, and kappa needs two." * (not np.ptp(self.labels))

    def against(self, rival: Any) -> Paired:
        return Scores.against(self, rival)

    def gap_p_value(self, rival: Any) -> float:
        return self.against(rival).p_value

    def summary(self) -> dict[str, Any]:
        whole, gaps = dataclasses.replace(self, counted=None), np.abs(self.predicted - self.labels)
        return super().summary() | {
            "quadratic_kappa": whole.value,
            "kappa_interval": list(whole.interval),
            "mean_absolute_error": float(gaps.mean()),
            "within_one": self.rate(gaps <= 1),
        }

    def sections(self, names: Sequence[str]) -> Sections:
        found = super().sections(names)
        return found._replace(lead=f"{found.lead} {Ordinal.in_words(self.summary())[1]}.")


class Ordinal(Classification):
    """The head has an output for each grade, so all that serves classes serves grades."""

    name, form = "ordinal", GRADE
    measure: ClassVar[Measure] = "quadratic_kappa"
    predicts = "one of these grades, from the lowest up"

    def as_columns(self, truths: np.ndarray) -> np.ndarray:
        return 1.0 * truths[:, None]

    @staticmethod
    def loss(logits: Any, labels: Any, smoothing: Any) -> Any:
        """Cross-entropy, and the squared miss of the expected grade."""
        import jax

        top = logits.shape[-1] - 1
        misses = ((jax.nn.softmax(logits) * np.arange(top + 1)).sum(axis=-1) - labels) / top
        return (
            Classification.loss(logits, labels, smoothing) + _DISTANCE_WEIGHT * (misses**2).mean()
        )

    @staticmethod
    def likeness(labels: Any) -> Any:
        return _NEIGHBOURS ** (1.0 * (labels[:, None] - labels[None, :]) ** 2)

    def weights(self, truths: np.ndarray, balanced: bool) -> np.ndarray:
        return np.ones(len(truths))

    def score(
        self, logits: np.ndarray, labels: np.ndarray, groups: np.ndarray | None = None
    ) -> GradeScores:
        return GradeScores(logits, labels, groups=groups)

    def fit_head(self, features: np.ndarray, labels: np.ndarray, c: float, balanced: bool) -> Tree:
        """One direction for all grades, by ridge regression; then where along it each one lies."""
        line, left_out = ridge(features, 1.0 * labels, c)
        cuts = super().fit_head(left_out[:, None], labels, _CUTS_C, False)
        bias = line["bias"] @ cuts["kernel"] + cuts["bias"]
        return {"kernel": line["kernel"] @ cuts["kernel"], "bias": bias}

    @property
    def solved_c(self) -> float:
        return 0.05

    @staticmethod
    def in_words(found: Mapping[str, Any]) -> list[str]:
        measure, counts = Ordinal.measure, (found["groups"], found["images"])
        spread = rates.of_interval(found["kappa_interval"], *counts, measure)
        return [
            f"quadratic kappa {show(measure, found[measure], 2)}{spread}; "
            f"accuracy {found['accuracy']:.2f}%",
            f"It is off by {found['mean_absolute_error']:.2f} grades on average, and by at most "
            f"one for {rates.show(found['within_one'])} of the images",
        ]
