"""Sets a finished run's operating point and its limit for foreign images."""

import dataclasses
import logging

from pib_jax.config.keys import KEYS
from pib_jax.config.values import Key
from pib_jax.data.dataset import Dataset
from pib_jax.data.folds import pooled
from pib_jax.data.readers.text import class_number
from pib_jax.errors import UserError
from pib_jax.evaluation import operating_point
from pib_jax.evaluation.operating_point import Positives
from pib_jax.pipeline.restore import TrainedRun, restore
from pib_jax.storage import check_writable
from pib_jax.store.thresholds import OperatingPoint, Thresholds
from pib_jax.targets import rates
from pib_jax.targets.classification import ClassScores, probabilities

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
    """`data` is the run's own, if it has moved.

    A refit has learnt from its held-out images, so the run that it repeats chooses for it.
    """
    check_writable(run.folder.path)
    target, judge = request.target(run.classes) if request.recall else None, run
    if (refit := run.result.get("refit_of")) and (request.foreign or target):
        judge = _source_of(run, refit["run"])
    thresholds = run.predictor.thresholds.copy()
    if request.clear:
        thresholds["operating_point"] = None
    dataset = test = None
    if request.foreign or target:
        if judge.result["val_accuracy"] is None:
            raise UserError(f"{judge.folder.path} has no validation images to set a threshold on.")
        dataset = judge.dataset(data)
        if dataset.fingerprint != judge.result["data"]["fingerprint"]:
            raise UserError(f"{data} is not the data that {judge.folder.path} was trained on.")
        judge, test = _choose(judge, dataset, request, target, thresholds)
    bank = judge.predictor.bank if not refit else run.predictor.bank
    if refit and dataset and request.foreign and not bank:
        bank = run.predictor.viewer.build_bank(pooled(dataset), "train", _bank_size(run))
    run.folder.save_thresholds(thresholds, None if bank is run.predictor.bank else bank)
    run = run.with_predictor(bank=bank, thresholds=thresholds)
    if not refit and (page := run.folder.path / "report.html").is_file():
        if dataset and test:
            run.write_page(page, dataset, _judged_on(run, dataset), test)
        else:
            logger.warning("%s still shows the old point. `pib evaluate --report` renews it.", page)
    return run


def _source_of(refit: TrainedRun, path: str) -> TrainedRun:
    """Another run may have been trained in its place since."""
    source = restore(path, {"model.backbone": refit.settings["model.backbone"]})
    marks = [(r.classes, r.temperature, r.result["data"]["fingerprint"]) for r in (source, refit)]
    if marks[0] != marks[1]:
        raise UserError(f"{path} no longer holds the run that {refit.folder.path} repeats.")
    return dataclasses.replace(source, given=refit.given)


def _judged_on(run: TrainedRun, dataset: Dataset) -> str:
    return "test" if "test" in dataset.splits and run.settings["train.test"] else "val"


def _bank_size(run: TrainedRun) -> int:
    return int(run.settings["train.feature_bank"] or KEYS["train.feature_bank"].default)


def _choose(
    run: TrainedRun,
    dataset: Dataset,
    request: ThresholdRequest,
    target: Positives | None,
    into: Thresholds,
) -> tuple[TrainedRun, ClassScores]:
    """On the validation images. The test images then only report what it costs."""
    split, misses = _judged_on(run, dataset), 0
    if target and request.recall:
        val = dataset.splits["val"].labels, dataset.groups("val")
        promise = request.recall, request.confidence
        misses = operating_point.check_enough(*val, target, *promise, run.classes)
    if request.foreign:
        viewer = run.predictor.viewer
        bank = run.predictor.bank or viewer.build_bank(dataset, "train", _bank_size(run))
        into["foreign"] = viewer.choose_limit(bank, dataset, request.foreign)
        run = run.with_predictor(bank=bank, thresholds=into)
    scores = run.predictor.score(dataset, split)
    if request.foreign and into["foreign"] and scores.foreign is not None and split == "test":
        into["foreign"]["marked"] = rates.rate(scores.foreign, None, scores.groups)
    if target and request.recall:
        held_out = scores if split == "val" else run.predictor.score(dataset, "val")
        plain = operating_point.cost(scores, target, scores.predicted)
        into["operating_point"] = point = OperatingPoint(
            name=run.classes[target.label],
            all_but=target.all_but,
            recall=request.recall,
            confidence=request.confidence,
            log_odds=operating_point.choose(held_out, target, misses),
            val_images=int(target.among(held_out.labels).sum()),
            split=split,
            cost=plain,
            plain=plain,
        )
        chances = probabilities(scores.logits, scores.temperature)
        labels = operating_point.decide(chances, point, run.classes)
        point["cost"] = operating_point.cost(scores, target, labels)
    return run, scores
