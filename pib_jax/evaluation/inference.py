"""What a finished model says of unlabelled images: labels, marks and explanations."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pib_jax.data.dataset import Dataset
from pib_jax.data.images import ImageError, ImageLike
from pib_jax.data.pool import map_ahead
from pib_jax.data.table import FOLDS
from pib_jax.engine.loading import Loading
from pib_jax.engine.model import Engine
from pib_jax.errors import UserError
from pib_jax.evaluation import foreign, heat, verdicts
from pib_jax.evaluation.explanation import Explanation, Neighbour
from pib_jax.store.folds import OutOfFold
from pib_jax.store.thresholds import FeatureBank, Thresholds
from pib_jax.structs import Batch, Tree
from pib_jax.targets import Target
from pib_jax.targets.answers import NO_GROUP_POINT, Answers, Verdict

logger = logging.getLogger(__name__)

Images = Sequence[ImageLike] | np.ndarray
OnUnreadable = Callable[[int, ImageError], None]


class Classified(NamedTuple):
    number: int  # The image's place among those given.
    probabilities: np.ndarray  # As `Target.calibrated` gives them.
    features: np.ndarray
    label: Any  # As `Answers.decide` gives it.
    distance: float | None = None  # This and the next need a limit for foreign images.
    foreign: bool | None = None


@dataclasses.dataclass(frozen=True)
class Predictor:
    target: Target[Any]
    engine: Engine
    loading: Loading
    trainable: Tree
    temperature: float
    bank: FeatureBank | None
    thresholds: Thresholds
    out_of_fold: Callable[[], OutOfFold] | None = None  # Of a run that was cross-validated.

    @property
    def classes(self) -> tuple[str, ...]:
        return self.target.names

    @property
    def answers(self) -> Answers:
        return self.target.answers(self.thresholds)

    @property
    def detector(self) -> foreign.Detector | None:
        limit, bank = self.thresholds["foreign"], self.bank
        if not (bank and bank.summary and limit and limit["distance"]):
            return None
        return foreign.Detector(bank.summary, limit["distance"], bank.least_contrast)

    @property
    def least_contrast(self) -> float:
        return self.bank.least_contrast if self.bank else foreign.PLAIN

    @property
    def viewer(self) -> foreign.Viewer:
        return foreign.Viewer(self.target, self.engine, self.loading, self.trainable)

    def judge(self, chances: Any, features: Any, contrasts: Any) -> dict[str, Any]:
        """`label`, and with a limit `foreign` and `distance`. It takes NumPy's or JAX's arrays."""
        found, caught = {}, contrasts < self.least_contrast
        if detector := self.detector:
            far, caught = detector(features, contrasts)
            found = {"foreign": caught, "distance": far}
        return {"label": self.answers.decide(chances, caught), **found}

    def score(self, dataset: Dataset, split: str) -> Any:
        """For `FOLDS`, which only the run's own data has, these are the stored predictions."""
        if split != FOLDS:
            return self.viewer.score(dataset, split, "Scoring", self.detector).at(self.temperature)
        logits, marks = self.stored_answers()
        truths = self.target.truths(dataset.splits[split])
        scores = self.target.score(logits, truths, dataset.groups(split))
        return dataclasses.replace(scores, foreign=marks, folds=dataset.folds).at(self.temperature)

    def stored_answers(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The logits and foreign marks of cross-validation."""
        assert self.out_of_fold
        stored, detector = self.out_of_fold(), self.detector
        if not detector:
            return stored.logits, None
        blank = stored.contrasts < detector.least_contrast
        return stored.logits, blank | (stored.distances > detector.limit)

    def classify(self, images: Images, on_unreadable: OnUnreadable) -> Iterator[Classified]:
        """Each readable image, in order."""
        loading, contrasts = self.loading, np.zeros(len(images))
        # Powers of two keep the number of compiled shapes small, whatever a server is sent.
        fitting = 1 << max(len(images) - 1, 0).bit_length()
        size = self.engine.devices.round_up(min(loading.batch_size, fitting))

        def load(number: int) -> tuple[int, np.ndarray | ImageError]:
            try:
                pixels = loading.transform.read(images[number])
            except ImageError as error:
                return number, error
            contrasts[number] = foreign.contrast(pixels)
            return number, pixels

        def readable() -> Iterator[tuple[int, np.ndarray]]:
            for number, pixels in map_ahead(load, range(len(images)), loading.workers, size):
                if isinstance(pixels, ImageError):
                    on_unreadable(number, pixels)
                else:
                    yield number, pixels

        batches = _batches(readable(), size)
        for logits, features, numbers in self.engine.predict(self.trainable, batches):
            chances = self.target.calibrated(logits, self.temperature)
            found = self.judge(chances, features, contrasts[numbers])
            columns = (found[name].tolist() for name in Classified._fields if name in found)
            yield from map(Classified, numbers, chances, features, *columns)

    def combine(
        self, rows: Iterable[Classified], groups: Sequence[Any]
    ) -> Iterator[tuple[Any, int, Verdict]]:
        """Each group's name, size and verdict. One that lacks the row of an image has none."""
        if self.thresholds["operating_point"] and "group_point" not in self.thresholds:
            logger.warning("%s", NO_GROUP_POINT)
        known = {row.number: (row.probabilities, row.label, row.foreign) for row in rows}
        for name, numbers in verdicts.rows_by_group(groups).items():
            if known.keys() >= {*numbers}:
                chances, labels, marks = map(
                    np.array, zip(*(known[n] for n in numbers), strict=True)
                )
                found = chances, labels, marks if self.detector else None
                yield name, len(numbers), self.answers.verdict(*found)

    def explain(
        self,
        images: Images,
        on_unreadable: OnUnreadable,
        labels: Sequence[int] | None = None,
        nearest: int = 5,
    ) -> list[Explanation]:
        """For each image's own label, or for those given."""
        if not heat.has_heat_maps(self.engine, self.trainable):
            raise UserError("A heat map needs a ViT or a Swin, and this architecture is neither.")
        rows, answers = list(self.classify(images, on_unreadable)), self.answers
        pixels = [self.loading.transform.read(images[row.number]) for row in rows]
        own = (answers.explained(row.probabilities, row.label) for row in rows)
        chosen = [*own] if labels is None else [labels[row.number] for row in rows]
        maps = heat.heat_maps(self.engine, self.trainable, pixels, chosen, self.target.evidence)
        return [
            Explanation(
                path=path_of(images[row.number]),
                label=answers.label(row.label),
                text=answers.text(row.label),
                confidence=answers.confidence(row.probabilities, row.label),
                foreign=row.foreign,
                explained=self.classes[label],
                probability=answers.probabilities(row.probabilities).get(
                    self.classes[label], np.nan
                ),
                pixels=seen,
                heat=hot,
                nearest=self._nearest(row.features, nearest),
            )
            for row, label, seen, hot in zip(rows, chosen, pixels, maps, strict=True)
        ]

    def _nearest(self, features: np.ndarray, count: int) -> tuple[Neighbour, ...]:
        if not (bank := self.bank):
            return ()
        labels = (
            np.array(self.classes, object)[bank.labels] if bank.answers is None else bank.answers
        )
        return tuple(
            Neighbour(str(bank.names[row]), str(labels[row]), distance)
            for row, distance in foreign.nearest(bank, features, count)
        )


def refuse_unreadable(number: int, error: ImageError) -> None:
    raise UserError(f"Image {number}: {error}")


def path_of(image: ImageLike) -> str | None:
    return str(image) if isinstance(image, str | Path) else None


def _batches(images: Iterable[tuple[int, np.ndarray]], size: int) -> Iterator[Batch]:
    """An image's number travels in the label's place."""
    images = iter(images)
    while chunk := list(itertools.islice(images, size)):
        numbers, pixels = zip(*chunk, *chunk[:1] * (size - len(chunk)), strict=True)
        yield Batch(np.stack(pixels), np.array(numbers, np.int32), np.arange(size) < len(chunk))
