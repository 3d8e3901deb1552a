"""Sets a finished run's operating point and its limit for foreign images."""

import contextlib
import dataclasses
import logging

import numpy as np

from pib_jax import outputs
from pib_jax.config.keys import KEYS
from pib_jax.config.values import Key
from pib_jax.data.dataset import Dataset
from pib_jax.data.readers.text import class_number
from pib_jax.errors import UserError
from pib_jax.evaluation import limits, operating_point
from pib_jax.evaluation.operating_point import Positives
from pib_jax.pipeline import rules
from pib_jax.pipeline.inherit import own_leaks
from pib_jax.pipeline.restore import TrainedRun
from pib_jax.storage import check_writable
from pib_jax.store.run_folder import RunFolder
from pib_jax.store.thresholds import LEAST_GROUPS, OperatingPoint
from pib_jax.targets import rates
from pib_jax.targets.classification import ClassScores

logger = logging.getLogger(__name__)

_SHARE = Key(0.0, "", least=0.001, below=1)


@dataclasses.dataclass(frozen=True)
class ThresholdRequest:
    """What to change. The fields are the flags of `pib threshold`."""

    recall: float | None = None
    of: str | int | None = None
    all_but: str | int | None = None
    confidence: float = operating_point.USUAL_CONFIDENCE
    foreign: float | None = None
    clear: bool = False
    force: bool = False

    def __post_init__(self) -> None:
        for name in ("recall", "confidence", "foreign"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, _SHARE.check(name, getattr(self, name)))
        if (self.of is not None) + (self.all_but is not None) != (self.recall is not None):
            raise UserError("Give a recall together with one class, as either `of` or `all_but`.")
        if self.clear and self.recall:
            raise UserError("Ask for a recall or clear the operating point, not both.")

    def target(self, classes: tuple[str, ...]) -> Positives:
        name = self.all_but if self.of is None else self.of
        return Positives(class_number(str(name), classes), self.of is None)


def set_thresholds(
    run: TrainedRun, request: ThresholdRequest, data: str | None = None
) -> TrainedRun:
    """Changes only what is asked, in what is stored now. `data` is the run's, if it has moved."""
    folder = run.folder
    if not (request.recall or request.foreign or request.clear):
        return _as_stored(run)
    check_writable(folder.path)
    _check_possible(run, request)
    with contextlib.ExitStack() as cleanup:
        folder.lock()
        cleanup.callback(folder.unlock)
        run = _as_stored(run)
        if request.clear:
            run = _with(run, operating_point=None)
        dataset = scores = None
        if request.foreign or request.recall:
            dataset = _own_data(run, data)
            run, scores = _choose(run, dataset, request)
        folder.save_thresholds(run.predictor.thresholds, run.predictor.bank)
    if "refit_of" not in run.result and (page := folder.path / "report.html").is_file():
        try:
            dataset = dataset or _own_data(run, data)
        except UserError as error:
            outputs.remove(folder.path, page.name)
            logger.warning("%s showed the old point, and cannot be made again. %s", page, error)
        else:
            split = _judged_on(run, dataset)
            run.write_page(page, dataset, split, scores or run.predictor.score(dataset, split))
    return run


def _own_data(run: TrainedRun, place: str | None) -> Dataset:
    if (dataset := run.dataset(place)).fingerprint != run.result["data"]["fingerprint"]:
        raise UserError(f"{place} is not the data that {run.folder.path} was trained on.")
    return dataset


def new_to_model(dataset: Dataset, split: str, folder: RunFolder) -> np.ndarray:
    """Which held-out images count. Kin of training images fare better than new ones will."""
    return own_leaks(folder, dataset, split, "train").counted


def _as_stored(run: TrainedRun) -> TrainedRun:
    """Another command may have changed the folder since the run was opened."""
    weights = run.predictor.viewer.digest
    if run.folder.result()["model"]["sha256"] not in (None, weights):
        raise UserError(f"{run.folder.path} now holds another model. Load it again.")
    bank, thresholds = rules.stored(run.folder, weights)
    return run.with_predictor(bank=bank, thresholds=thresholds)


def _check_possible(run: TrainedRun, request: ThresholdRequest) -> None:
    path = run.folder.path
    if "refit_of" not in run.result:
        if (request.recall or request.foreign) and run.result["val_accuracy"] is None:
            raise UserError(f"{path} has no validation images to set a threshold on.")
    elif request.recall or (request.foreign and run.engine.model.adapts_backbone):
        raise UserError(
            f"{path} is a refit: it has learnt from all of its images, so none is left to set a "
            "threshold on, and another run's would not hold for its weights. Set it on the run "
            "that it repeats, and ship that."
        )


def _with(run: TrainedRun, **thresholds: object) -> TrainedRun:
    return run.with_predictor(thresholds={**run.predictor.thresholds, **thresholds})


def _judged_on(run: TrainedRun, dataset: Dataset) -> str:
    return "test" if "test" in dataset.splits and run.settings["train.test"] else "val"


def _choose(
    run: TrainedRun, dataset: Dataset, request: ThresholdRequest
) -> tuple[TrainedRun, ClassScores | None]:
    """On the validation images. The test images then only report what it costs."""
    if "refit_of" in run.result:
        return _with_limit(run, dataset, None, request), None
    unseen, split, misses = new_to_model(dataset, "val", run.folder), _judged_on(run, dataset), 0
    if request.recall:  # Too few are refused before any long work.
        labels, groups = dataset.splits["val"].labels[unseen], dataset.groups("val")
        asked = request.target(run.classes), request.recall, request.confidence, run.classes
        groups = None if groups is None else groups[unseen]
        misses = operating_point.check_enough(labels, groups, *asked)
    run, val = _with_limit(run, dataset, unseen, request), None
    if request.recall:
        val = run.predictor.score(dataset, "val")
        run = _with(run, operating_point=_new_point(run, val.among(unseen), request, misses))
    if (point := run.predictor.thresholds["operating_point"]) and not request.force:
        val = val or run.predictor.score(dataset, "val")  # A new limit changes its false alarms.
        operating_point.check_useful(operating_point.cost_at(val.among(unseen), point, run.classes))
    scores = val if val and split == "val" else run.predictor.score(dataset, split)
    if (counted := new_to_model(dataset, split, run.folder)).any():
        _note_costs(run, scores.among(counted), split)
    else:
        _note_costs(run, (val or run.predictor.score(dataset, "val")).among(unseen), "val")
    return run, scores


def _note_costs(run: TrainedRun, scores: ClassScores, split: str) -> None:
    """Of both thresholds, since a point's cost also depends on the limit."""
    limit, point = run.predictor.thresholds["foreign"], run.predictor.thresholds["operating_point"]
    if limit and scores.foreign is not None and split == "test":
        limit["marked"] = rates.rate(scores.foreign, None, scores.groups)
    if point:
        target = Positives.of(point, run.classes)
        point["split"], point["cost"] = split, operating_point.cost_at(scores, point, run.classes)
        point["plain"] = operating_point.cost(scores, target, scores.predicted)


def _with_limit(
    run: TrainedRun, dataset: Dataset, unseen: np.ndarray | None, request: ThresholdRequest
) -> TrainedRun:
    """A point must catch foreign and blank images, so a run that cannot tell them learns to."""
    if not request.foreign and run.predictor.detector:
        return run
    before = run.predictor.thresholds["foreign"]
    share = request.foreign or (before["share"] if before else limits.USUAL_SHARE)
    viewer, bank = run.predictor.viewer, run.predictor.bank
    most = run.settings["train.feature_bank"] or KEYS["train.feature_bank"].default
    if not (bank and bank.summary):
        bank = viewer.build_bank(dataset, "train", most)
    if not (limit := viewer.choose_limit(bank, dataset, unseen, share)) and request.foreign:
        raise UserError(
            f"A limit for foreign images takes {LEAST_GROUPS} training images and as many "
            "validation images that are new to the model, where a group counts as one. Train with "
            "more, or a larger data.val_fraction."
        )
    return _with(run.with_predictor(bank=bank), foreign=limit)


def _new_point(
    run: TrainedRun, val: ClassScores, request: ThresholdRequest, misses: int
) -> OperatingPoint:
    assert request.recall
    target = request.target(run.classes)
    plain = operating_point.cost(val, target, val.predicted)
    return OperatingPoint(
        name=run.classes[target.label],
        all_but=target.all_but,
        recall=request.recall,
        confidence=request.confidence,
        log_odds=operating_point.choose(val, target, misses),
        val_images=int(target.among(val.labels).sum()),
        split="val",
        cost=plain,
        plain=plain,
        weights=run.predictor.viewer.digest,
    )
