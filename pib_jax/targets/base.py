"""What training, selection and prediction ask of any kind of target."""

import abc
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np

from pib_jax.data.dataset import Dataset, Source
from pib_jax.store.headline import MEASURES, Measure, show, show_ends
from pib_jax.store.thresholds import Rate
from pib_jax.structs import Tree
from pib_jax.targets import rates, resampling
from pib_jax.targets.answers import ANSWERS, Answers


class Paired(NamedTuple):
    """Two models on the same images."""

    wins: int  # The groups on which the first does better. An image without one is its own.
    losses: int
    p_value: float


class Asking(NamedTuple):
    """How the page of `suggest` asks for a label."""

    how: str
    hint: str  # In its text field.
    buttons: int = 0  # Up to so many names all get one. Of more, only the likeliest do.
    nothing: str = ""  # The button for an image without a label, if it may have several.


class Sections(NamedTuple):
    """A kind of target's part of the score page, as HTML."""

    lead: str  # Plain text, after the headline.
    before: list[str]  # Before the worst mistakes,
    after: list[str]  # and after them.


@dataclasses.dataclass(frozen=True)
class Scores(abc.ABC):
    """A model's outputs on one split, and the scores that follow from them."""

    logits: np.ndarray  # What the head gave, [images, outputs].
    labels: np.ndarray  # The right answers, as `Target.truths` gives them.
    temperature: float = 1.0
    groups: np.ndarray | None = None  # A number for each image.
    foreign: np.ndarray | None = None  # Whether each is marked so.
    balanced: bool = False  # Whether `merit` and its losses weigh the classes equally,
    counted: np.ndarray | None = None  # and the images that they count, if not all.
    folds: int = 0  # If the outputs come from cross-validation, which widens the intervals.

    def at(self, temperature: float) -> Self:
        return dataclasses.replace(self, temperature=temperature)

    def among(self, chosen: np.ndarray) -> Self:
        """Of only the images of this mask."""
        names = "logits", "labels", "groups", "foreign"
        columns = ((name, getattr(self, name)) for name in names)
        kept: dict[str, Any] = {name: one[chosen] for name, one in columns if one is not None}
        return dataclasses.replace(self, counted=None, **kept)

    def only(self, some: Sequence[str], names: Sequence[str]) -> Self:
        """Of some of the outputs, where each has a score of its own."""
        return self

    def rate(self, hits: np.ndarray, among: np.ndarray | None = None) -> Rate | None:
        """The share of hits among some of the images, or all, with its interval."""
        return rates.rate(hits, among, self.groups, self.folds)

    @functools.cached_property
    def judged(self) -> Self:
        """Of the images that count."""
        return dataclasses.replace(self) if self.counted is None else self.among(self.counted)

    @property
    def group_count(self) -> int:
        return len(self.labels if self.groups is None else np.unique(self.groups))

    @property
    def unit(self) -> str:
        """What a paired test counts."""
        return "groups" if self.group_count < len(self.labels) else "images"

    @property
    @abc.abstractmethod
    def measure(self) -> Measure:
        """That of `value`."""

    @property
    @abc.abstractmethod
    def value(self) -> float:
        """The leading score, of the images that count."""

    @property
    @abc.abstractmethod
    def interval(self) -> tuple[float, float]:
        """Of `value`, at 95%."""

    @property
    @abc.abstractmethod
    def chance(self) -> float:
        """The `value` of the best guess."""

    @property
    def merit(self) -> float:
        """What chooses among epochs and candidates. Higher is better."""
        return MEASURES[self.measure].sign * self.value

    @property
    def shown(self) -> str:
        return show(self.measure, self.value)

    def brief(self, among: np.ndarray) -> str:
        """The score of some images with its interval, or nothing if they give none."""
        if not among.any() or (some := self.among(among)).why_unscored:
            return ""
        return f"{some.shown} ({show_ends(some.measure, some.interval)})"

    @property
    def why_unscored(self) -> str:
        """A sentence, if these images cannot give a `value`."""
        return ""

    @property
    def accuracy(self) -> float | None:
        """In percent, where an image has one class."""
        return None

    @property
    def calibration_error(self) -> float | None:
        """Likewise."""
        return None

    @property
    def percent(self) -> float:
        """A score of up to 100, of which damage to the images can take a share."""
        return self.value

    def about(self, names: Sequence[str]) -> dict[str, Any]:
        """More fields of the headline."""
        return {"classes": None}

    @property
    @abc.abstractmethod
    def errors(self) -> np.ndarray:
        """How badly wrong each image's answer is. It is 0 if that is right."""

    @abc.abstractmethod
    def mistake(self, index: int, names: Sequence[str]) -> tuple[str, str, int]:
        """An image's label and its prediction as text, and the output that is most at fault."""

    def weighted(self, weights: np.ndarray) -> np.ndarray:
        """The `value` under each row of weights, [draws, images], for resampling."""
        raise NotImplementedError

    def spread(self, rival: Self | None = None) -> float:
        """The standard error of `value`, or of its gap to the rival's."""
        ours, theirs = self.judged, rival and rival.judged

        def statistic(weights: np.ndarray) -> np.ndarray:
            return ours.weighted(weights) - (theirs.weighted(weights) if theirs else 0)

        folds = self.folds or (rival.folds if rival else 0)
        return resampling.standard_error(statistic, ours.logits.shape, ours.groups, folds)

    @property
    @abc.abstractmethod
    def loss(self) -> float:
        """The task loss on all of the images, without calibration."""

    @property
    @abc.abstractmethod
    def judged_loss(self) -> float:
        """The same, with the images and weights of `merit`. It breaks a tie in that."""

    @property
    @abc.abstractmethod
    def calibrated_loss(self) -> float:
        """The same at the temperature that suits these images."""

    @abc.abstractmethod
    def best_temperature(self) -> float:
        """That which calibrates the model on the images that count."""

    def against(self, rival: Self) -> Paired:
        """A paired test of the gap in `value`, in which a group counts once."""
        ours, theirs = self.judged, rival.judged
        gains = rates.by_group(theirs.errors - ours.errors, ours.groups)
        size = rates.effective_size(len(ours.labels), ours.groups)
        p_value = resampling.p_value(self.value - rival.value, self.spread(rival), size)
        return Paired(int((gains > 0).sum()), int((gains < 0).sum()), p_value)

    def gap_p_value(self, rival: Self) -> float:
        """Of the gap in `value`, where `against` tests another."""
        return self.against(rival).p_value

    @abc.abstractmethod
    def summary(self) -> dict[str, Any]:
        """What `evaluate` reports."""

    @abc.abstractmethod
    def by_output(self, names: Sequence[str]) -> dict[str, Any]:
        """What `evaluate` reports under the outputs' names."""

    @abc.abstractmethod
    def of_groups(self, rows: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """The logits and the right answer of each of these groups of images."""

    @abc.abstractmethod
    def sections(self, names: Sequence[str]) -> Sections: ...


S = TypeVar("S", bound=Scores)


class Criterion(NamedTuple):
    """How a run's validation images select. By default, all of them count alike."""

    balanced: bool = False
    counted: np.ndarray | None = None

    @property
    def plain(self) -> bool:
        return not self.balanced and self.counted is None

    def __call__(self, scores: S) -> S:
        return dataclasses.replace(scores, balanced=self.balanced, counted=self.counted)


@dataclasses.dataclass(frozen=True)
class Target(abc.ABC, Generic[S]):
    """Owns the head's width, the task loss, the scores and a prediction's columns.

    The static methods run inside the compiled step, which thus serves any names.
    """

    name: ClassVar[str]
    form: ClassVar[str]  # Of the labels that it learns from.
    measure: ClassVar[Measure]  # That leads, unless the classes' sizes ask for another.
    # Whether an image has one of the outputs as its class. Operating points need that.
    has_classes: ClassVar[bool] = False
    # Whether it says how much, where others say what. Frozen features mostly ignore sizes.
    is_amount: ClassVar[bool] = False
    asking: ClassVar[Asking]
    title: ClassVar[str]  # Of a model card,
    predicts: ClassVar[str]  # and the end of its "This model gives an image".

    names: tuple[str, ...]  # Of the head's outputs.

    @classmethod
    def of(cls, dataset: Dataset, earlier: "Target[Any] | None" = None) -> Self:
        """For a new run on this data. `earlier` is that of the weights which it starts from."""
        return cls(dataset.names)

    @property
    def outputs(self) -> int:
        return len(self.names)

    @property
    def state(self) -> dict[str, Any]:
        """What a run stores beside the names."""
        return {name: value for name, value in dataclasses.asdict(self).items() if name != "names"}

    def answers_like(self, other: "Target[Any]") -> bool:
        """Whether an output of the same name means the same in both. A grade is a class too."""
        return type(self) is type(other) or (self.has_classes and other.has_classes)

    def shared_with(self, other: Self) -> tuple[str, ...]:
        """The names of the outputs on which two models can be compared."""
        return tuple(name for name in self.names if name in other.names)

    def answers(self, thresholds: Mapping[str, Any]) -> Answers:
        return ANSWERS[self.name](self.names, self.state, thresholds)

    @abc.abstractmethod
    def truths(self, source: Source) -> np.ndarray:
        """The right answers, with a row for each image."""

    def encoded(self, truths: np.ndarray) -> np.ndarray:
        """As the static methods take them."""
        return truths

    def as_columns(self, truths: np.ndarray) -> np.ndarray | None:
        """Numbers for a quick ridge regression. None if only right or wrong counts."""
        return None

    @staticmethod
    @abc.abstractmethod
    def loss(logits: Any, labels: Any, smoothing: Any) -> Any:
        """The mean task loss of a batch."""

    @staticmethod
    def batch_metrics(logits: Any, labels: Any) -> dict[str, Any]:
        """Means over a training batch, by their names in the log."""
        return {}

    @staticmethod
    @abc.abstractmethod
    def likeness(labels: Any) -> Any:
        """[B, B], from 0 to 1: how far the sufficiency term counts two images as of one class."""

    @staticmethod
    def evidence(logits: Any, chosen: Any) -> Any:
        """What a heat map explains, summed over a batch. `chosen` marks an output in each row."""
        return logits.sum(where=chosen)

    def shown_in(self, truth: Any) -> list[int]:
        """The outputs that an image with this right answer has evidence for."""
        return [0]

    def weights(self, truths: np.ndarray, balanced: bool) -> np.ndarray:
        """Each image's in a probe's loss. Their mean is 1."""
        return np.ones(len(truths))

    @abc.abstractmethod
    def score(self, logits: np.ndarray, labels: np.ndarray, groups: np.ndarray | None = None) -> S:
        """`groups` numbers the images, so that intervals count related ones once."""

    @abc.abstractmethod
    def fit_head(self, features: np.ndarray, labels: np.ndarray, c: float, balanced: bool) -> Tree:
        """A linear probe's `kernel` and `bias`. `c` is the inverse weight of its L2 penalty."""

    @property
    def solved_c(self) -> float:
        """For a head that is solved on tuned features."""
        return 0.05

    def calibrated_on(self, scores: S) -> Self:
        """With what it takes from held-out images, beside the temperature that they have."""
        return self

    @abc.abstractmethod
    def calibrated(self, logits: np.ndarray, temperature: float) -> np.ndarray:
        """What a prediction reports. It takes NumPy's or JAX's arrays."""

    def logits_of(self, values: np.ndarray) -> np.ndarray:
        """Some that give these calibrated values."""
        return np.log(values.clip(1e-30))

    def changed(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """Which images' answers differ in a way that matters."""
        return (before != after).reshape(len(before), -1).any(axis=1)

    @abc.abstractmethod
    def write_values(self, graph: Any, logits: str) -> str:
        """`calibrated` at a temperature of 1, as operations of an ONNX graph."""

    @abc.abstractmethod
    def write_answer(self, graph: Any, values: str) -> tuple[str, Any, tuple[int, ...]]:
        """Likewise `Answers.decide` without an operating point; and its dtype and shape."""

    @abc.abstractmethod
    def doubts(self, values: np.ndarray) -> np.ndarray:
        """For `suggest`: each image's chances of the answers that it may turn out to have."""

    @abc.abstractmethod
    def why_ask(self, values: np.ndarray, sizes: np.ndarray) -> str:
        """The end of a sentence on why an image is worth a label, if its values tell."""

    @staticmethod
    @abc.abstractmethod
    def in_words(found: Mapping[str, Any]) -> list[str]:
        """Lines for a terminal, from `Scores.summary` and `Scores.by_output` together."""


def standardised(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the scale of each channel. A near-constant one is not blown up."""
    spread = features.std(axis=0)
    return features.mean(axis=0), np.maximum(spread, 0.1 * spread.mean() + 1e-12)
