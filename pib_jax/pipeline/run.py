"""One run from top to bottom: read, plan, fit the candidates, select, calibrate, score, store."""

import contextlib
import logging
from typing import Any

from pib_jax.config.build import flatten
from pib_jax.data.dataset import Dataset, Listing
from pib_jax.engine import hosts, machine
from pib_jax.evaluation import foreign
from pib_jax.evaluation.inference import Predictor
from pib_jax.pipeline import candidates
from pib_jax.pipeline.candidates import Candidate
from pib_jax.pipeline.clock import Clock
from pib_jax.pipeline.data import require_unchanged
from pib_jax.pipeline.prepare import Setup, prepare
from pib_jax.pipeline.request import Request
from pib_jax.pipeline.restore import TrainedRun, restore
from pib_jax.pipeline.result import method_name, result_of
from pib_jax.store import tracking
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
        fitted = candidates.fit_all(setup, _callbacks(setup, callback, cleanup))
        winner = candidates.select([*fitted.values()])
        predictor = _calibrate(setup, winner)
        with clock.stopped():
            scores = _score(setup, winner, predictor)
        result = result_of(setup, fitted, winner, predictor.temperature, scores, clock)
        run = TrainedRun(folder, flatten(setup.config), result, predictor)
        with hosts.all_hosts_or_none():
            require_unchanged(setup.dataset)
        if hosts.is_primary():
            _store(setup, run, scores, clock)
    return run


def _introduce(setup: Setup) -> None:
    config, dataset, engine = setup.config, setup.dataset, setup.job.engine
    logger.info(
        "%s on %s: %d training images, %d classes, %s at %d px, %s on %d x %s. Writing to %s.",
        *(method_name(config), dataset.name, len(setup.job.feed.source), len(dataset.classes)),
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


def _calibrate(setup: Setup, winner: Candidate) -> Predictor:
    """The temperature and the limit for foreign images. A refit has those of its source."""
    config, dataset, model = setup.config, setup.dataset, winner.model
    temperature, bank, thresholds = 1.0, None, setup.folder.thresholds()
    if config.train.feature_bank:
        bank = model.build_bank(dataset, config.data.train_split, config.train.feature_bank)
    if winner.validation:
        temperature = winner.validation.best_temperature()
        if bank:
            thresholds["foreign"] = model.choose_limit(bank, dataset, foreign.USUAL_SHARE)
    elif "refit_of" in setup.inputs:
        temperature = setup.inputs["refit_of"]["temperature"]
    parts = model.target, model.engine, model.loading, model.trainable
    return Predictor(*parts, temperature, bank, thresholds)


def _score(setup: Setup, winner: Candidate, predictor: Predictor) -> Any:
    """On the test split, which the model meets only here; or else on the validation split."""
    scores = winner.validation
    if setup.scored_split == "test":
        logger.info("Scoring %d test images.", len(setup.dataset.splits["test"]))
        scores = winner.model.score(setup.dataset, "test", "Test", predictor.detector)
        if (limit := predictor.thresholds["foreign"]) and scores.foreign is not None:
            limit["marked"] = rates.rate(scores.foreign, None, scores.groups)
    return scores and scores.at(predictor.temperature)


def _store(setup: Setup, run: TrainedRun, scores: Any, clock: Clock) -> None:
    folder, predictor = setup.folder, run.predictor
    folder.metrics.touch()
    if predictor.bank or any(predictor.thresholds.values()):
        folder.save_thresholds(predictor.thresholds, predictor.bank)
    if run.result["probe"]:
        folder.write("probe.json", run.result["probe"])
    if setup.config.train.report and setup.scored_split:
        run.write_page(folder.path / "report.html", setup.dataset, setup.scored_split, scores)
    if setup.config.train.use_clock:
        run.result["counted_seconds"] = round(clock.counted, 1)
    folder.write("result.json", run.result)  # Last: it marks the run as finished.
