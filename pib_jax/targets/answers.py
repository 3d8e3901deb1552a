"""From a model's calibrated values to its answer, for an image or a group, in each kind of target.

An export carries a copy of this file's code, so it imports nothing from pib_jax.
"""

import abc
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

COVERAGE = 0.9
"""The share of the true numbers that their predictions' intervals are to hold."""

NO_GROUP_POINT = (
    "The operating point was fitted for single images, so a group is caught if any of its images "
    "is. For fewer false alarms, repeat `pib threshold` with --group."
)


class Verdict(NamedTuple):
    label: Any
    probabilities: np.ndarray  # Its images' calibrated values, combined.
    foreign: bool | None  # Whether any of them is.


def decide(
    chances: Any, point: Mapping[str, Any] | None, classes: Sequence[str], foreign: Any = None
) -> Any:
    """Each image's label: the point's class if it reaches its odds, or else the likeliest other.

    An image that is marked `foreign` is always caught. It takes NumPy's or JAX's arrays.
    """
    if point is None:
        return chances.argmax(axis=1)
    label = list(classes).index(point["name"])
    where = np.where if isinstance(chances, np.ndarray) else chances.__array_namespace__().where
    others = where(np.arange(len(classes)) == label, -1, chances)
    reached = chances[:, label] >= math.exp(point["log_odds"]) * others.clip(0).sum(axis=1)
    if foreign is not None:
        reached = where(foreign, not point["all_but"], reached)
    return where(reached, label, others.argmax(axis=1))


def verdict(
    chances: np.ndarray,
    labels: np.ndarray,
    foreign: np.ndarray | None,
    thresholds: Mapping[str, Any],
    classes: Sequence[str],
) -> Verdict:
    """For the images of one group, from what each of them got."""
    mean, point = chances.mean(axis=0, dtype=np.float64), thresholds["operating_point"]
    marked = _any(foreign)
    if not point:
        return Verdict(int(mean.argmax()), mean, marked)
    name = list(classes).index(point["name"])
    if own := thresholds.get("group_point"):
        # A label that its odds do not explain is that of a blank image.
        forced = bool(marked or (labels != decide(chances, point, classes)).any())
        return Verdict(int(decide(mean[None], own, classes, np.array([forced]))[0]), mean, marked)
    # A mean would water down the one photo that shows the flaw.
    caught = ((labels == name) != point["all_but"]).any()
    other = int(np.where(np.arange(len(mean)) == name, -1, mean).argmax())
    return Verdict(name if caught != point["all_but"] else other, mean, marked)


@dataclasses.dataclass(frozen=True)
class Answers(abc.ABC):
    """Its fields are those of model.json: `classes`, `target_state` and `thresholds`."""

    outputs: ClassVar[tuple[str, str]]  # An export's names for the values, and for the answer.
    has_probabilities: ClassVar[bool] = True
    lists_all: ClassVar[bool] = False  # Whether a row always has each name's.

    names: Sequence[str]
    state: Mapping[str, Any]
    thresholds: Mapping[str, Any]

    @abc.abstractmethod
    def decide(self, values: Any, caught: Any = None) -> Any:
        """For a batch, of which `caught` marks the foreign images. It takes JAX's arrays too."""

    @abc.abstractmethod
    def verdict(self, values: np.ndarray, answers: np.ndarray, foreign: Any) -> Verdict:
        """For the images of one group, from what each of them got."""

    @abc.abstractmethod
    def label(self, answer: Any) -> Any:
        """As Python gives it."""

    def text(self, answer: Any) -> str:
        return str(self.label(answer))

    @abc.abstractmethod
    def confidence(self, values: np.ndarray, answer: Any) -> float: ...

    def probabilities(self, values: np.ndarray) -> dict[str, float]:
        return dict(zip(self.names, values.tolist(), strict=True)) if self.has_probabilities else {}

    def details(self, values: np.ndarray) -> dict[str, Any]:
        """The last field of a prediction in Python."""
        return {"probabilities": self.probabilities(values)}

    def explained(self, values: np.ndarray, answer: Any) -> int:
        """The output that a heat map is for, unless another is asked for."""
        return int(values.argmax())

    def more(self, values: np.ndarray, answer: Any, top_k: int) -> dict[str, str | float]:
        """A row's further cells, by column."""
        return {}

    def columns(self, top_k: int) -> list[str]:
        """Those of `more`."""
        values = np.zeros(self.width)
        return [*self.more(values, self.decide(values[None])[0], top_k)]

    @property
    def width(self) -> int:
        """Of an image's values."""
        return len(self.names)


class OneClass(Answers):
    outputs = "probabilities", "label"

    def decide(self, values: Any, caught: Any = None) -> Any:
        return decide(values, self.thresholds["operating_point"], self.names, caught)

    def verdict(self, values: np.ndarray, answers: np.ndarray, foreign: Any) -> Verdict:
        return verdict(values, answers, foreign, self.thresholds, self.names)

    def label(self, answer: Any) -> str:
        return self.names[answer]

    def confidence(self, values: np.ndarray, answer: Any) -> float:
        return float(values[answer])

    def explained(self, values: np.ndarray, answer: Any) -> int:
        return int(answer)

    def more(self, values: np.ndarray, answer: Any, top_k: int) -> dict[str, str | float]:
        ranked, cells = (-values).argsort(kind="stable"), dict[str, str | float]()
        for rank, index in enumerate(ranked[ranked != answer][: top_k - 1], 2):
            cells |= {
                f"label_{rank}": self.names[index],
                f"confidence_{rank}": float(values[index]),
            }
        return cells


class SeveralLabels(Answers):
    outputs, lists_all = ("probabilities", "labels"), True

    def decide(self, values: Any, caught: Any = None) -> Any:
        return values >= np.array(self.state["thresholds"], np.float32)

    def verdict(self, values: np.ndarray, answers: np.ndarray, foreign: Any) -> Verdict:
        """A label may show in only one photo."""
        return Verdict(answers.any(axis=0), values.max(axis=0), _any(foreign))

    def label(self, answer: Any) -> list[str]:
        return [name for name, present in zip(self.names, answer, strict=True) if present]

    def text(self, answer: Any) -> str:
        return "; ".join(self.label(answer)) or "(none)"

    def confidence(self, values: np.ndarray, answer: Any) -> float:
        """In the least sure of its decisions."""
        return float(np.where(answer, values, 1 - values).min())


class Number(Answers):
    """An image's values are the number, and the ends of its interval."""

    outputs, has_probabilities = ("estimate", "value"), False

    @property
    def width(self) -> int:
        return 3

    def decide(self, values: Any, caught: Any = None) -> Any:
        return values[:, 0]

    def verdict(self, values: np.ndarray, answers: np.ndarray, foreign: Any) -> Verdict:
        """A group's photos err together, so their mean gets no narrower interval."""
        mean = values.mean(axis=0, dtype=np.float64)
        return Verdict(mean[0], mean, _any(foreign))

    def label(self, answer: Any) -> float:
        return float(answer)

    def text(self, answer: Any) -> str:
        return np.format_float_positional(answer, 7, fractional=False, trim="-")

    def confidence(self, values: np.ndarray, answer: Any) -> float:
        return math.nan if self.state["margin"] is None else COVERAGE

    def details(self, values: np.ndarray) -> dict[str, Any]:
        return {"interval": None if self.state["margin"] is None else (*values[1:].tolist(),)}

    def explained(self, values: np.ndarray, answer: Any) -> int:
        return 0

    def more(self, values: np.ndarray, answer: Any, top_k: int) -> dict[str, str | float]:
        low, high = ("" if math.isnan(end) else self.text(end) for end in values[1:])
        return {"low": low, "high": high}


def _any(foreign: Any) -> bool | None:
    return None if foreign is None else bool(np.any(foreign))


ANSWERS: dict[str, type[Answers]] = {
    **dict.fromkeys(("classification", "ordinal"), OneClass),
    **{"multilabel": SeveralLabels, "regression": Number},
}
