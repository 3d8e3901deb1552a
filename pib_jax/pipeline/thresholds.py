"""Sets a finished run's operating point and its limit for foreign images."""

import contextlib
import copy
import logging
from typing import cast

from pib_jax import outputs
from pib_jax.config.keys import KEYS
from pib_jax.data.dataset import Dataset
from pib_jax.errors import UserError
from pib_jax.evaluation import limits, operating_point, threshold_text
from pib_jax.pipeline import held_out, points, rules
from pib_jax.pipeline.held_out import HeldOut
from pib_jax.pipeline.restore import TrainedRun
from pib_jax.pipeline.scoring import write_page
from pib_jax.pipeline.threshold_request import ThresholdRequest
from pib_jax.storage import check_writable
from pib_jax.store.result import unscored_refit
from pib_jax.store.thresholds import LEAST_GROUPS, OperatingPoint, Thresholds
from pib_jax.targets.classification import ClassScores

logger = logging.getLogger(__name__)


def set_thresholds(
    run: TrainedRun, request: ThresholdRequest, data: str | None = None
) -> TrainedRun:
    """Changes only what is asked, in what is stored now. `data` is the run's, if it has moved."""
    folder = run.folder
    if not request.asks_anything:
        return _as_stored(run)
    check_writable(folder.path)
    _check_possible(run, request)
    with contextlib.ExitStack() as cleanup:
        folder.lock()
        cleanup.callback(folder.unlock)
        run = _with(_as_stored(run), trades=None)  # Any change outdates them.
        if request.clear or request.sets_point:
            run = _with(run, operating_point=None, group_point=None)
        dataset = scores = None
        if request.foreign or (request.names_class and _has_validation(run)):
            dataset = _own_data(run, data)
        if request.foreign or request.names_class:
            run, scores = _choose(run, dataset, request)
        folder.save_thresholds(run.predictor.thresholds, run.predictor.bank)
    if run.result["headline"]["split"] and (page := folder.path / "report.html").is_file():
        try:
            dataset = dataset or _own_data(run, data)
        except UserError as error:
            outputs.remove(folder.path, page.name)
            logger.warning("%s showed the old point, and cannot be made again. %s", page, error)
        else:
            split = _judged_on(run, dataset)
            write_page(run, page, dataset, split, scores or run.predictor.score(dataset, split))
    return run


def _own_data(run: TrainedRun, place: str | None) -> Dataset:
    if (dataset := run.dataset(place)).fingerprint != run.result["data"]["fingerprint"]:
        raise UserError(f"{place} is not the data that {run.folder.path} was trained on.")
    return dataset


def _as_stored(run: TrainedRun) -> TrainedRun:
    """Another command may have changed the folder since the run was opened."""
    weights = run.predictor.viewer.digest
    if run.folder.result()["model"]["sha256"] not in (None, weights):
        raise UserError(f"{run.folder.path} now holds another model. Load it again.")
    bank, thresholds = rules.stored(run.folder, weights)
    return run.with_predictor(bank=bank, thresholds=thresholds)


def _has_validation(run: TrainedRun) -> bool:
    return run.result["val_score"] is not None


def _check_possible(run: TrainedRun, request: ThresholdRequest) -> None:
    if request.names_class and not run.predictor.target.has_classes:
        raise UserError(
            f"An operating point is for a model that names one class, and this one's target is "
            f"{run.result['target']}. Only --foreign applies to it."
        )
    path, needs_images = run.folder.path, request.names_class and not request.calibration
    remedy = " Give other labelled images as --calibration." * needs_images
    if not unscored_refit(run.result):
        if (needs_images or request.foreign) and not _has_validation(run):
            raise UserError(f"{path} has no validation images to set a threshold on.{remedy}")
    elif needs_images or (request.foreign and run.engine.model.adapts_backbone):
        raise UserError(
            f"{path} is a refit without cross-validation: it has learnt from all of its images, so "
            "none is left to set a threshold on, and another run's would not hold for its weights. "
            f"Refit with folds, as `pib refit` does by default.{remedy.replace('Give', 'Or give')}"
        )


def _with(run: TrainedRun, **changes: object) -> TrainedRun:
    """None removes an entry that may be missing."""
    both = {**copy.deepcopy(run.predictor.thresholds), **changes}
    kept = {k: v for k, v in both.items() if v or k in Thresholds.__required_keys__}
    return run.with_predictor(thresholds=cast(Thresholds, kept))


def _judged_on(run: TrainedRun, dataset: Dataset) -> str:
    return "test" if "test" in dataset.splits and run.settings["train.test"] else dataset.validation


def _points(run: TrainedRun) -> list[OperatingPoint]:
    thresholds = run.predictor.thresholds
    return [
        point for point in (thresholds["operating_point"], thresholds.get("group_point")) if point
    ]


def _choose(
    run: TrainedRun, dataset: Dataset | None, request: ThresholdRequest
) -> tuple[TrainedRun, ClassScores | None]:
    """On the validation or calibration images. The test images then only report what it costs.

    Returns the scores for the run's page too, if they are at hand.
    """
    val = (
        held_out.own_split(run, dataset, dataset.validation)
        if dataset and _has_validation(run)
        else None
    )
    images = held_out.calibration(run, request.calibration) if request.calibration else val
    fits = []
    if images and request.names_class:  # Too few are refused before any long work.
        fits = points.fits_for(request, run.classes, images, run.settings["data.group"])
    if dataset and (request.foreign or (request.sets_point and not run.predictor.detector)):
        run = _with_limit(run, dataset, val, request.foreign)
    scores = None
    if images and (fits or _points(run)):
        scores = run.predictor.score(images.dataset, images.split)
        run = _with(run, trades=[fit.trade(scores) for fit in fits])
        if request.sets_point:
            found = [fit.point(scores, run.predictor.viewer.digest) for fit in fits]
            run = _with(run, **dict(zip(("operating_point", "group_point"), found, strict=False)))
        if request.sets_point or request.foreign:
            _note_costs(run, images, scores)  # A new limit changes the false alarms.
            _check_useful(run, request)
    if not (val and dataset) or _judged_on(run, dataset) != "test":
        return run, scores if images is val else None
    test, scores = held_out.own_split(run, dataset, "test"), run.predictor.score(dataset, "test")
    if test.counted.any():
        _note_costs(run, test, scores)
    return run, scores


def _check_useful(run: TrainedRun, request: ThresholdRequest) -> None:
    """A threshold by hand is the user's own choice, and so is one that their costs lead to."""
    if (found := _points(run)) and not request.force:
        point = found[-1] if request.group else found[0]
        if not (point.keys() & {"by_hand", "miss_cost"}):
            unit = threshold_text.unit(point["split"], "group" in point)
            operating_point.check_useful(point["cost"], unit)


def _note_costs(run: TrainedRun, images: HeldOut, scores: ClassScores) -> None:
    limit, seen = run.predictor.thresholds["foreign"], scores.among(images.counted)
    if limit and seen.foreign is not None and images.name == "test":
        limit["marked"] = seen.rate(seen.foreign)
    for point in _points(run):
        with contextlib.suppress(UserError):  # No group of these images counts.
            points.note_cost(point, images, scores, run.classes)


def _with_limit(
    run: TrainedRun, dataset: Dataset, val: HeldOut | None, asked: float | None
) -> TrainedRun:
    """A point must catch foreign and blank images, so a run that cannot tell them learns to."""
    before = run.predictor.thresholds["foreign"]
    share = asked or (before["share"] if before else limits.USUAL_SHARE)
    viewer, bank = run.predictor.viewer, run.predictor.bank
    most = run.settings["train.feature_bank"] or KEYS["train.feature_bank"].default
    if not (bank and bank.summary):
        bank = viewer.build_bank(dataset, "train", most)
    folded, counted = run.predictor.out_of_fold, val.counted if val else None
    limit = viewer.choose_limit(bank, dataset, folded() if folded else counted, share)
    if not limit and asked:
        raise UserError(
            f"A limit for foreign images takes {LEAST_GROUPS} training images and as many "
            "validation images that are new to the model, where a group counts as one. Train with "
            "more images."
        )
    return _with(run.with_predictor(bank=bank), foreign=limit)
