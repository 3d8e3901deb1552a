"""Two runs on the images that neither has learnt from."""

import dataclasses
import logging
from typing import Any, NamedTuple

import numpy as np

from pib_jax.data.dataset import Dataset, Listing, Source
from pib_jax.data.readers.text import ClassMatcher, class_number
from pib_jax.data.table import FOLDS, distinct_within
from pib_jax.errors import UserError
from pib_jax.evaluation import operating_point, threshold_text
from pib_jax.evaluation.headline import headline_of, measure_on
from pib_jax.evaluation.leaks import Leaks
from pib_jax.pipeline.restore import TrainedRun
from pib_jax.store.headline import Measure
from pib_jax.targets.classification import ClassScores

logger = logging.getLogger(__name__)

CHANGES = ("broken", "mended", "still wrong")
_OF_FOLDS = (
    "Where a run has learnt from an image, its answer is that of the model which lacked its fold."
)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Classes are numbered as the second run has them, and then those that only the first has."""

    runs: tuple[TrainedRun, TrainedRun]
    data: str
    classes: tuple[str, ...]
    known: np.ndarray  # bool [2, classes]
    source: Source
    scores: tuple[ClassScores, ClassScores]  # A class that a run lacks has no chance.
    left_out: int  # Images that either run has learnt from, and the rest of their groups.
    measure: Measure = "accuracy"
    cautions: tuple[str, ...] = ()  # About the data.

    @property
    def changed(self) -> dict[int, str]:
        """The images whose label changed and how, in the order of `CHANGES`."""
        before, after = self.scores
        rows = np.flatnonzero(before.predicted != after.predicted)
        kind = np.where(before.right, 0, np.where(after.right, 1, 2))
        ordered = rows[np.lexsort((-after.confidence[rows], kind[rows]))].tolist()
        return {row: CHANGES[kind[row]] for row in ordered}

    def record(self) -> dict[str, Any]:
        """The headline leaves out the classes that a run lacks, as it must get those wrong."""
        labels = self.source.labels
        shared = (self.known[0] & self.known[1])[labels]
        by_class = {
            self.classes[label]: self._paired(labels == label)
            | {"known": self.known[:, label].tolist()}
            for label in np.unique(labels)
        }
        return {
            "headline": self._headline(shared if shared.any() else ~shared),
            "runs": [str(run.folder.path) for run in self.runs],
            "data": self.data,
            "left_out": self.left_out,
            "shared_classes": self._paired(shared) if shared.any() else None,
            "shared_choices": self._among_shared()._paired(shared) if shared.any() else None,
            "all_classes": self._paired(np.ones(len(labels), bool)),
            "by_class": dict(sorted(by_class.items(), key=lambda item: item[1]["difference"])),
            "operating_points": [*map(self._at_operating_point, self.runs, self.scores)],
            "changed": [self._row(row, change) for row, change in self.changed.items()],
        }

    def _headline(self, among: np.ndarray) -> dict[str, Any]:
        """Each run's, and the test of the gap in that measure."""
        before, after = (one.among(among) for one in self.scores)
        clean = Leaks({}, np.ones(len(after.labels), bool))
        first, second = (
            headline_of(s, self.classes, "test", self.measure, clean) for s in (before, after)
        )
        balanced = self.measure == "balanced_accuracy"
        return {
            "before": first,
            "after": second,
            "p_value": after.balanced_p_value(before)
            if balanced
            else after.against(before).p_value,
            "classes": list(self.classes),
            "cautions": list(self.cautions),
        }

    def _among_shared(self) -> "Comparison":
        """A class more is also one more way to be wrong. Here neither run may name such a class."""
        before, after = (
            dataclasses.replace(one, logits=np.where(self.known.all(axis=0), one.logits, -np.inf))
            for one in self.scores
        )
        return dataclasses.replace(self, scores=(before, after))

    def _paired(self, among: np.ndarray) -> dict[str, Any]:
        before, after = self.scores
        mended, broken, p_value = after.among(among).against(before.among(among))
        gained = int(after.right[among].sum()) - int(before.right[among].sum())
        return {
            "images": int(among.sum()),
            "accuracy": [one.rate(one.right, among) for one in self.scores],
            "difference": 100 * gained / int(among.sum()),
            "mended": mended,
            "broken": broken,
            "unit": after.among(among).unit,  # Of those two, which are what the test counts.
            "p_value": p_value,
            "groups_won": mended - broken,
        }

    def _at_operating_point(self, run: TrainedRun, scores: ClassScores) -> dict[str, Any] | None:
        if not (point := run.predictor.thresholds["operating_point"]):
            return None
        name = self.classes[class_number(point["name"], self.classes)]
        point = {**point, "name": name}
        cost = operating_point.cost_at(scores, point, self.classes)
        return {"target": threshold_text.target_of(point), "cost": cost}

    def _row(self, row: int, change: str) -> dict[str, Any]:
        before, after = self.scores
        return {
            "path": self.source.name(row),
            "label": self.classes[self.source.labels[row]],
            "before": self.classes[before.predicted[row]],
            "after": self.classes[after.predicted[row]],
            "change": change,
            "confidence_before": round(float(before.confidence[row]), 6),
            "confidence_after": round(float(after.confidence[row]), 6),
        }


def compare(
    first: TrainedRun, second: TrainedRun, data: str | None = None, listing: Listing | None = None
) -> Comparison:
    """On the second run's data, or on other data."""
    runs, match = (first, second), ClassMatcher(second.classes)
    classes = (*second.classes, *(name for name in first.classes if match(name) is None))
    if first.settings["data.pixel_range"] != second.settings["data.pixel_range"]:
        raise UserError("These runs differ in data.pixel_range, so they cannot share images.")
    dataset = second.dataset(data, listing, classes)
    seen, cautions = zip(*(run.seen_in(dataset) for run in runs), strict=True)
    for run, digests in zip(runs, seen, strict=True):
        if not len(digests):
            logger.warning("%s has no record of the images that it learnt from.", run.folder.path)
    answers = [_Answers.of(run, dataset, digests) for run, digests in zip(runs, seen, strict=True)]
    used = dataset.table["split"] != ""
    if not (chosen := used & answers[0].honest & answers[1].honest).any():
        raise UserError(
            f"One run or the other has learnt from every image of {dataset.name}, or from its "
            "near-copy or group. Give new images as --data."
        )
    unseen, left_out = _as_test(dataset, chosen), int((used & ~chosen).sum())
    known, scores = np.zeros((2, len(classes)), bool), []
    for run, its, answer in zip(runs, known, answers, strict=True):
        columns = np.array([*map(ClassMatcher(classes), run.classes)])
        its[columns] = True
        own = answer.scores(dataset, chosen)
        logits = np.full((len(own.labels), len(classes)), -np.inf, np.float32)
        logits[:, columns] = own.logits
        scores.append(dataclasses.replace(own, logits=logits))
    pair = scores[0], scores[1]
    source = unseen.splits["test"]
    balanced = any(run.result["headline"]["measure"] != "accuracy" for run in runs)
    measure = measure_on(dataset, "balanced_accuracy" if balanced else "accuracy")
    notes = [_OF_FOLDS] * any((answer.stored[chosen] >= 0).any() for answer in answers)
    about = left_out, measure, (*dataset.cautions, *(cautions[0] or cautions[1]), *notes)
    return Comparison(runs, dataset.name, classes, known, source, pair, *about)


class _Answers(NamedTuple):
    """For each row of a table, whether a run can answer without having learnt the answer."""

    run: TrainedRun
    fresh: np.ndarray  # It shares neither content nor a group with what the run has seen.
    stored: np.ndarray  # Its row among the run's cross-validated predictions, or -1.

    @classmethod
    def of(cls, run: TrainedRun, dataset: Dataset, seen: np.ndarray) -> "_Answers":
        table = dataset.table
        groups, learnt = table["group"], np.isin(table["digest"], seen)
        fresh, stored = ~np.isin(groups, groups[learnt]), np.full(len(table), -1)
        if run.result["headline"]["split"] == FOLDS:
            folded = run.folder.images.folded()
            rows = {content: row for row, content in enumerate(folded["digest"].tolist())}
            stored[:] = [rows.get(content, -1) for content in table["digest"].tolist()]
            # This data may know of groups that the run did not, and that span its folds.
            fold = np.where(stored < 0, -1, folded["fold"][stored])
            stored[distinct_within(groups[learnt], fold[learnt], groups.max() + 1)[groups] > 1] = -1
        return cls(run, fresh, stored)

    @property
    def honest(self) -> np.ndarray:
        return self.fresh | (self.stored >= 0)

    def scores(self, dataset: Dataset, chosen: np.ndarray) -> ClassScores:
        predictor, rows = self.run.predictor, self.stored[chosen]
        logits = np.zeros((len(rows), len(predictor.classes)), np.float32)
        marks, new = np.zeros(len(rows), bool), rows < 0
        if new.any():
            found = predictor.score(_as_test(dataset, chosen & (self.stored < 0)), "test")
            logits[new], marks[new] = found.logits, found.foreign
        if not new.all():
            stored, foreign = predictor.stored_answers()
            logits[~new], marks[~new] = (
                stored[rows[~new]],
                foreign is not None and foreign[rows[~new]],
            )
        labels, groups = dataset.table["label"][chosen], _as_test(dataset, chosen).groups("test")
        scores = ClassScores(logits, labels, predictor.temperature, groups)
        folds = 0 if new.all() else self.run.result["folds"]
        return dataclasses.replace(
            scores, foreign=marks if predictor.detector else None, folds=folds
        )


def _as_test(dataset: Dataset, chosen: np.ndarray) -> Dataset:
    return dataset.with_columns(split=np.where(chosen, "test", ""), trainval=False)
