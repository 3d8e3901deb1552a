"""Two runs on the images that neither has learnt from."""

import dataclasses
import logging
from typing import Any

import numpy as np

from pib_jax.data.dataset import Dataset, Listing, Source
from pib_jax.data.readers.text import ClassMatcher, class_number
from pib_jax.errors import UserError
from pib_jax.evaluation import operating_point, threshold_text
from pib_jax.evaluation.headline import headline_of, measure_on
from pib_jax.evaluation.leaks import Leaks
from pib_jax.pipeline.restore import TrainedRun
from pib_jax.store.headline import Measure
from pib_jax.targets import rates
from pib_jax.targets.classification import ClassScores, mcnemar

logger = logging.getLogger(__name__)

CHANGES = ("broken", "mended", "still wrong")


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
        groups = None if after.groups is None else after.groups[among]
        mended, broken, p_value = mcnemar(after.right[among], before.right[among], groups)
        gained = int(after.right[among].sum()) - int(before.right[among].sum())
        return {
            "images": int(among.sum()),
            "accuracy": [rates.rate(one.right, among, one.groups) for one in self.scores],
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
    unseen, left_out = _unseen(dataset, np.concatenate(seen))
    known, scores = np.zeros((2, len(classes)), bool), []
    for run, its in zip(runs, known, strict=True):
        columns = np.array([*map(ClassMatcher(classes), run.classes)])
        its[columns] = True
        own = run.predictor.score(unseen, "test")
        logits = np.full((len(own.labels), len(classes)), -np.inf, np.float32)
        logits[:, columns] = own.logits
        scores.append(dataclasses.replace(own, logits=logits))
    pair = scores[0], scores[1]
    source = unseen.splits["test"]
    balanced = any(run.result["headline"]["measure"] != "accuracy" for run in runs)
    measure = measure_on(dataset, "balanced_accuracy" if balanced else "accuracy")
    about = left_out, measure, (*dataset.cautions, *(cautions[0] or cautions[1]))
    return Comparison(runs, dataset.name, classes, known, source, pair, *about)


def _unseen(dataset: Dataset, seen: np.ndarray) -> tuple[Dataset, int]:
    """The images that share neither content nor a group with those seen, as a test split."""
    table, used = dataset.table, dataset.table["split"] != ""
    fresh = used & ~np.isin(table["group"], table["group"][np.isin(table["digest"], seen)])
    if not fresh.any():
        raise UserError(
            f"One run or the other has learnt from every image of {dataset.name}, or from its "
            "near-copy or group. Give new images as --data."
        )
    unseen = dataset.with_columns(split=np.where(fresh, "test", ""), trainval=False)
    return unseen, int((used & ~fresh).sum())
