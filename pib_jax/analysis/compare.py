"""Two runs that each name one class, compared class by class."""

import dataclasses
from typing import Any

import numpy as np

from pib_jax.analysis.pairing import Pair
from pib_jax.data.dataset import Source
from pib_jax.data.readers.text import ClassMatcher, class_number
from pib_jax.evaluation import operating_point, threshold_text
from pib_jax.evaluation.headline import headline_of, measure_on
from pib_jax.evaluation.leaks import Leaks
from pib_jax.pipeline.restore import TrainedRun
from pib_jax.store.headline import Measure
from pib_jax.targets import Criterion
from pib_jax.targets.classification import ClassScores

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
        criterion = Criterion(self.measure == "balanced_accuracy")
        return {
            "before": first,
            "after": second,
            "p_value": criterion(after).gap_p_value(criterion(before)),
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
        mended, broken, p_value = ClassScores.against(after.among(among), before.among(among))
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


def of_classes(pair: Pair) -> Comparison:
    """Grades count as such only if both runs have the same."""
    runs, classes = pair.runs, pair.names
    known, scores = np.zeros((2, len(classes)), bool), []
    targets = {run.predictor.target for run in runs}
    for run, its, own in zip(runs, known, pair.scores, strict=True):
        columns = np.array([*map(ClassMatcher(classes), run.classes)])
        its[columns] = True
        logits = np.full((len(own.labels), len(classes)), -np.inf, np.float32)
        logits[:, columns] = own.logits
        fields: Any = {field.name: getattr(own, field.name) for field in dataclasses.fields(own)}
        scores.append(
            (type(own) if len(targets) == 1 else ClassScores)(**fields | {"logits": logits})
        )
    balanced = any(run.result["headline"]["measure"] != "accuracy" for run in runs)
    measure = measure_on(pair.dataset, "balanced_accuracy" if balanced else "accuracy")
    measure = measure if scores[0].measure == "accuracy" else scores[0].measure
    about = (scores[0], scores[1]), pair.left_out, measure, pair.cautions
    return Comparison(runs, pair.dataset.name, classes, known, pair.source, *about)
