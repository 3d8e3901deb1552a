"""One run from top to bottom: read, plan, fit the candidates, select, calibrate, score, store."""

import contextlib
import dataclasses
import logging
from typing import Any

from pib_jax.config.build import flatten
from pib_jax.data.dataset import Dataset, Listing
from pib_jax.data.table import FOLDS
from pib_jax.engine import hosts, machine
from pib_jax.evaluation import limits
from pib_jax.evaluation.inference import Predictor
from pib_jax.pipeline import candidates, cross_validation, rules, scoring
from pib_jax.pipeline.clock import Clock
from pib_jax.pipeline.data import require_unchanged
from pib_jax.pipeline.fitted import Candidate
from pib_jax.pipeline.held_out import new_to_model
from pib_jax.pipeline.prepare import Setup, prepare
from pib_jax.pipeline.request import Request
from pib_jax.pipeline.restore import TrainedRun, restore
from pib_jax.pipeline.result import method_name, result_of
from pib_jax.store import tracking
from pib_jax.store.folds import OutOfFold
from pib_jax.store.settings import of_winner
from pib_jax.store.thresholds import LEAST_GROUPS, FeatureBank, Thresholds
from pib_jax.targets import rates

logger = logging.getLogger(__name__)


def train(
    request: Request,
    data: Dataset | Listing | None = None,
    callback: tracking.Callback | None = None,
    began: float | None = None,
) -> TrainedRun:
    """Starts or resumes the run. Ask `finished_result` first: that needs no JAX.

    `began` is the `time.perf_counter` at which the command started, if not now.
    """
    folder, clock = request.folder, Clock(began)
    with contextlib.ExitStack() as cleanup, machine.explain_out_of_memory():
        cleanup.callback(folder.unlock)
        setup = prepare(request, clock, data)
        if folder.finished:  # Its data or backbone has only moved, or another process finished it.
            return restore(folder.path)
        _introduce(setup)
        callbacks, folded = _callbacks(setup, callback, cleanup), None
        if setup.dataset.folds:
            fitted, winner, folded = cross_validation.fit_and_select(setup, callbacks)
        else:
            fitted = candidates.fit_all(setup, callbacks)
            winner = candidates.select([*fitted.values()])
        predictor = _calibrate(setup, winner, folded)
        with clock.stopped():
            scores = _score(setup, winner, predictor)
        result = result_of(setup, fitted, winner, predictor, scores, clock)
        run = TrainedRun(folder, of_winner(flatten(setup.config), result), result, predictor)
        with hosts.all_hosts_or_none():
            require_unchanged(setup.dataset)
        if hosts.is_primary():
            _store(setup, run, scores, clock)
    return run


def _introduce(setup: Setup) -> None:
    config, dataset, engine = setup.config, setup.dataset, setup.job.engine
    outputs = setup.job.target.name if dataset.outputs else f"{len(dataset.classes)} classes"
    logger.info(
        "%s on %s: %d training images, %s, %s at %s px, %s on %d x %s. Writing to %s.",
        *(method_name(config), dataset.name, len(setup.job.feed.source), outputs),
        *(config.model.backbone, config.data.image_size, engine.precision),
        *(engine.devices.count, engine.devices.name, setup.folder.path),
    )


def _callbacks(
    setup: Setup, own: tracking.Callback | None, cleanup: contextlib.ExitStack
) -> list[tracking.Callback]:
    callbacks = [*tracking.CALLBACKS.values(), *filter(None, [own])]
    if setup.config.train.wandb and hosts.is_primary():
        wandb = tracking.wandb_callback(flatten(setup.config), setup.folder)
        callbacks.append(cleanup.enter_context(wandb))
    return callbacks


def _calibrate(setup: Setup, winner: Candidate, folded: OutOfFold | None) -> Predictor:
    """The temperature and the limit for foreign images, if enough images are new to the model."""
    config, dataset, model, target = setup.config, setup.dataset, winner.model, setup.job.target
    temperature, unseen, (bank, thresholds) = 1.0, None, _kept_rules(setup, model.digest)
    if val := winner.validation:
        val = val.among(unseen := new_to_model(dataset, dataset.validation, setup.folder))
        if rates.effective_size(len(val.labels), val.groups) >= LEAST_GROUPS:
            temperature = val.best_temperature()
            target = target.calibrated_on(val.at(temperature))
    if config.train.feature_bank:
        bank = model.build_bank(dataset, config.data.train_split, config.train.feature_bank)
        if val or "refit_of" in setup.inputs:
            share = limit["share"] if (limit := thresholds["foreign"]) else limits.USUAL_SHARE
            thresholds["foreign"] = model.choose_limit(bank, dataset, folded or unseen, share)
    parts = target, model.engine, model.loading, model.trainable
    return Predictor(*parts, temperature, bank, thresholds, (lambda: folded) if folded else None)


def _kept_rules(setup: Setup, weights: str) -> tuple[FeatureBank | None, Thresholds]:
    """What `pib threshold` set before the run lost its result, if the weights are the same."""
    folder = setup.folder
    if folder.lost_thresholds:
        logger.warning("thresholds.json is missing. Ask again for any operating point.")
    if rules.are_for_others(thresholds := folder.thresholds(), weights):
        logger.warning("The weights have changed, so the stored thresholds no longer hold.")
        return None, Thresholds(foreign=None, operating_point=None)
    if setup.config.train.feature_bank or not any(thresholds.values()):
        return None, thresholds
    return rules.stored(folder, weights)


def _score(setup: Setup, winner: Candidate, predictor: Predictor) -> Any:
    """On the test split, which the model meets only here; or else on what chose it."""
    if setup.scored_split == FOLDS:
        return predictor.score(setup.dataset, FOLDS)
    scores, model = winner.validation, dataclasses.replace(winner.model, target=predictor.target)
    if scores and setup.scored_split != "test":
        scores = setup.job.criterion(
            model.target.score(scores.logits, scores.labels, scores.groups)
        )
    if setup.scored_split == "test":
        logger.info("Scoring %d test images.", len(setup.dataset.splits["test"]))
        scores = model.score(setup.dataset, "test", "Test", predictor.detector)
        if (limit := predictor.thresholds["foreign"]) and scores.foreign is not None:
            unseen = new_to_model(setup.dataset, "test", setup.folder)
            limit["marked"] = scores.rate(scores.foreign, unseen)
    return scores and scores.at(predictor.temperature)


def _store(setup: Setup, run: TrainedRun, scores: Any, clock: Clock) -> None:
    folder, predictor = setup.folder, run.predictor
    folder.metrics.touch()
    if not predictor.bank:  # Any that is there was made for other weights.
        (folder.path / "features.npz").unlink(missing_ok=True)
    if predictor.bank or folder.lost_thresholds or (folder.path / "thresholds.json").exists():
        folder.save_thresholds(predictor.thresholds, predictor.bank)
    if predictor.out_of_fold:
        predictor.out_of_fold().save(folder.path)
    if run.result["probe"]:
        folder.write("probe.json", run.result["probe"])
    if setup.config.train.report and setup.scored_split:
        scoring.write_page(
            run, folder.path / "report.html", setup.dataset, setup.scored_split, scores
        )
    if setup.config.train.use_clock:
        run.result["counted_seconds"] = round(clock.counted, 1)
    folder.write("result.json", run.result)  # Last: it marks the run as finished.
