"""What training, selection and prediction ask of any kind of target."""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np

from pib_jax.store.thresholds import Rate
from pib_jax.structs import Tree
from pib_jax.targets import rates


class Paired(NamedTuple):
    """Two models on the same images."""

    wins: int  # The groups on which the first does better. An image without one is its own.
    losses: int
    p_value: float


@dataclasses.dataclass(frozen=True)
class Scores(abc.ABC):
    """A model's outputs on one split, and the scores that follow from them."""

    logits: np.ndarray  # What the head gave, [images, outputs].
    labels: np.ndarray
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
    def merit(self) -> float:
        """The score that chooses among epochs and candidates. Higher is better."""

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

    @abc.abstractmethod
    def against(self, rival: Self) -> Paired:
        """An exact paired test, in which a group counts once."""

    @abc.abstractmethod
    def summary(self) -> dict[str, Any]:
        """What `evaluate` reports."""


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
    metric: ClassVar[str]  # What the logs call `Scores.merit` under a plain `Criterion`.
    names: tuple[str, ...]  # Of the head's outputs.

    @property
    def outputs(self) -> int:
        return len(self.names)

    @staticmethod
    @abc.abstractmethod
    def loss(logits: Any, labels: Any, smoothing: Any) -> Any:
        """The mean task loss of a batch."""

    @staticmethod
    @abc.abstractmethod
    def batch_metric(logits: Any, labels: Any) -> Any:
        """The mean of `metric` over a training batch."""

    @abc.abstractmethod
    def score(self, logits: np.ndarray, labels: np.ndarray, groups: np.ndarray | None = None) -> S:
        """`groups` numbers the images, so that intervals count related ones once."""

    @abc.abstractmethod
    def fit_head(self, features: np.ndarray, labels: np.ndarray, c: float, balanced: bool) -> Tree:
        """A linear probe's `kernel` and `bias`. `c` is the inverse weight of its L2 penalty."""

    @abc.abstractmethod
    def calibrated(self, logits: np.ndarray, temperature: float) -> np.ndarray:
        """What a prediction reports for each output."""

    @abc.abstractmethod
    def columns(self, top_k: int) -> list[str]:
        """Those of `pib predict` that follow the path."""

    @abc.abstractmethod
    def cells(self, values: np.ndarray, decided: Any, top_k: int) -> Sequence[str | float]:
        """One image's, from its `calibrated` values and the answer that was decided on."""
