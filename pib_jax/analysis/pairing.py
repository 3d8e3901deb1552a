"""Two runs' scores on the images that neither has learnt from."""

import dataclasses
import logging
from typing import Any, NamedTuple

import numpy as np

from pib_jax.data.dataset import Dataset, Listing, Source
from pib_jax.data.readers.text import ClassMatcher
from pib_jax.data.table import FOLDS, distinct_within
from pib_jax.errors import UserError
from pib_jax.pipeline.restore import TrainedRun
from pib_jax.targets import Scores

logger = logging.getLogger(__name__)

_OF_FOLDS = "For an image that a run trained on, its cross-validated prediction is used."


class Pair(NamedTuple):
    runs: tuple[TrainedRun, TrainedRun]
    dataset: Dataset
    names: tuple[str, ...]  # As the second run has them, and then those that only the first has.
    source: Source
    scores: list[Any]  # Each has its own run's outputs.
    left_out: int  # Images that either run has learnt from, and the rest of their groups.
    cautions: tuple[str, ...]  # About the data.


def pair(
    first: TrainedRun, second: TrainedRun, data: str | None = None, listing: Listing | None = None
) -> Pair:
    """On the second run's data, or on other data."""
    runs, match = (first, second), ClassMatcher(second.classes)
    names = (*second.classes, *(name for name in first.classes if match(name) is None))
    ours, theirs = (run.predictor.target for run in runs)
    if not ours.answers_like(theirs):
        raise UserError(f"One run's target is {ours.name}, and the other's is {theirs.name}.")
    if first.settings["data.pixel_range"] != second.settings["data.pixel_range"]:
        raise UserError("These runs differ in data.pixel_range, so they cannot share images.")
    dataset = second.dataset(data, listing, names)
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
    scores = [answer.scores(dataset, chosen) for answer in answers]
    notes = [_OF_FOLDS] * any((answer.stored[chosen] >= 0).any() for answer in answers)
    about = int((used & ~chosen).sum()), (*dataset.cautions, *(cautions[0] or cautions[1]), *notes)
    return Pair(runs, dataset, names, _as_test(dataset, chosen).splits["test"], scores, *about)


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

    def scores(self, dataset: Dataset, chosen: np.ndarray) -> Scores:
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
        unseen, target = _as_test(dataset, chosen), predictor.target
        scores = target.score(logits, target.truths(unseen.splits["test"]), unseen.groups("test"))
        scores = scores.at(predictor.temperature)
        folds = 0 if new.all() else self.run.result["folds"]
        return dataclasses.replace(
            scores, foreign=marks if predictor.detector else None, folds=folds
        )


def _as_test(dataset: Dataset, chosen: np.ndarray) -> Dataset:
    return dataset.with_columns(split=np.where(chosen, "test", ""), trainval=False)
