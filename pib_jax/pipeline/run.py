"""One run from top to bottom: resolve it, fit the probe, train, score, and write the result."""

import contextlib
import dataclasses
import logging
import time

from ml_collections import ConfigDict

from pib_jax.data.dataset import Dataset, Listing
from pib_jax.engine import hosts, machine
from pib_jax.engine.model import Predictions
from pib_jax.evaluation import foreign, rates
from pib_jax.evaluation.inference import Predictor
from pib_jax.evaluation.probe import against_probe
from pib_jax.evaluation.scores import Scores, fit_temperature, overlaps_of, score
from pib_jax.models.backbone import Backbone
from pib_jax.models.classifier import count_parameters
from pib_jax.pipeline import baseline, cost, refit
from pib_jax.pipeline.clock import Clock
from pib_jax.pipeline.data import require_unchanged
from pib_jax.pipeline.resolve import Setup, resolve
from pib_jax.pipeline.restore import TrainedRun, restore
from pib_jax.store import tracking
from pib_jax.store.result import Headline, OtherTest, Result
from pib_jax.store.run_folder import RUN_FORMAT, RunFolder
from pib_jax.store.thresholds import Thresholds
from pib_jax.train import loop, study
from pib_jax.train.initial import blank_trainable

logger = logging.getLogger(__name__)

_COMPILING_MINUTES = 0.5


def train(
    config: ConfigDict,
    folder: RunFolder,
    data: Dataset | Listing | None = None,
    backbone: Backbone | None = None,
    callback: tracking.Callback | None = None,
    began: float | None = None,
) -> TrainedRun:
    """Starts or resumes the run. Ask `request.finished_result` first: that needs no JAX.

    `began` is the `time.perf_counter` from which `train.minutes` counts, if not now.
    """
    began = began or time.perf_counter()
    clock = Clock(config.train.minutes, began)
    with contextlib.ExitStack() as cleanup, machine.explain_out_of_memory():
        cleanup.callback(folder.unlock)  # `resolve` locks it.
        setup = resolve(config, folder, clock, data, backbone)
        # A finished run gets here if its data or backbone is in a new place, which `resolve` has
        # now checked, or if another process has just finished it.
        if folder.finished:
            return restore(folder.path)
        _introduce(setup, folder, clock)
        probe = _fit_probe(setup, folder, clock)
        callbacks = [*tracking.CALLBACKS.values(), *filter(None, [callback])]
        if setup.settings["train.wandb"] and hosts.is_primary():
            callbacks.append(cleanup.enter_context(tracking.wandb_callback(setup.settings, folder)))
        job, known = _with_divisors(setup), _view_once(setup)
        start = job.start._replace(features=tuple(seen.features for seen in known.values()))
        job = dataclasses.replace(job, start=start)
        outcome = tuned = loop.fit(job, folder, callbacks)
        if probe and baseline.wins(probe, job, tuned, setup.dataset):
            job, outcome = baseline.in_place_of_tuning(probe, job, tuned)
            setup = dataclasses.replace(setup, job=job)
        # A suite passes one data set to many runs, so its decoded images are worth keeping.
        keep = setup.dataset is data
        viewer = foreign.Viewer(job.engine, job.loading, outcome.selected, keep, known)
        predictor, scores = _finish(setup, outcome, viewer, folder.thresholds(), clock)
        with hosts.all_hosts_or_none():
            require_unchanged(setup.dataset)
        seconds = time.perf_counter() - began
        result = _result(setup, outcome, predictor.temperature, scores, probe, seconds)
        if outcome is not tuned and tuned.progress.selected:
            result["beaten_val_accuracy"] = tuned.progress.selected["val_accuracy"]
        if job.engine.backbone.whole:
            result["blocks"] = job.engine.model.architecture.depth
        if source := setup.settings["train.init_from"]:
            result["started_from"] = source
        if source := setup.settings["train.refit_of"]:
            result["refit_of"] = refit.describe(RunFolder(source))
        if setup.other_tests:
            with clock.stopped():
                result["other_tests"] = _score_other_tests(setup, outcome, folder)
        run = TrainedRun(folder, setup.settings, result, predictor)
        if hosts.is_primary():
            if predictor.bank or any(predictor.thresholds.values()):
                folder.save_thresholds(predictor.thresholds, predictor.bank)
            if setup.settings["train.report"] and scores:
                page = folder.path / "report.html"
                run.write_page(page, setup.dataset, _judged_on(setup), scores)
            if setup.timed:
                result["counted_seconds"] = round(clock.spent, 1)
            folder.write("result.json", result)  # Last: it marks the run as finished.
    return run


def _introduce(setup: Setup, folder: RunFolder, clock: Clock) -> None:
    settings, dataset, engine = setup.settings, setup.dataset, setup.job.engine
    logger.info(
        "%s on %s: %d training images, %d classes, %s at %d px, %s on %d x %s. Writing to %s.",
        *(_method(setup), dataset.name, len(setup.job.feed.source), len(dataset.classes)),
        *(settings["model.backbone"], settings["data.image_size"], engine.precision),
        *(engine.devices.count, engine.devices.name, folder.path),
    )
    if setup.chose and not folder.checkpoints.exists():
        rate = cost.measured_rate(engine, setup.job.loading.batch_size)
        expected = setup.operations / rate / 60 + _COMPILING_MINUTES
        minutes = max(round(min(expected, clock.left / 60) if setup.timed else expected), 1)
        length = f"{minutes} minute{'s' * (minutes > 1)}"
        logger.info(
            "This should take about %s.", length if minutes <= 90 else f"{minutes / 60:.1f} hours"
        )


def _fit_probe(setup: Setup, folder: RunFolder, clock: Clock) -> baseline.Baseline | None:
    if not setup.probe and (stored := baseline.recall(folder, setup.settings["train.keep_probe"])):
        return stored
    probe = setup.probe or baseline.fit(setup.settings, setup.job, setup.dataset, clock)
    if probe and hosts.is_primary():
        baseline.store(folder, probe)
    return probe


def _with_divisors(setup: Setup) -> loop.Job:
    """`loss.normalization=fixed` divides each term by its size before training."""
    job = setup.job
    if not (job.spec.terms and setup.settings["loss.normalization"] == "fixed"):
        return job
    divisors = study.fixed_divisors(job.spec, job.hyper, job.engine, job.feed)
    return dataclasses.replace(job, hyper=job.hyper._replace(divisors=divisors))


def _view_once(setup: Setup) -> dict[str, Predictions]:
    """Where a probe is the model, one pass serves its head, its scores and its feature bank."""
    job = setup.job
    if not setup.settings["train.probe_only"] or job.start.inherited:
        return {}
    viewer = foreign.Viewer(job.engine, job.loading, blank_trainable(job.engine.model, job.start))
    splits = [setup.settings["data.train_split"], *(["val"] if job.val is not None else [])]
    return {split: viewer.view_all(setup.dataset, split, "Linear probe") for split in splits}


def _finish(
    setup: Setup,
    outcome: loop.Outcome,
    viewer: foreign.Viewer,
    thresholds: Thresholds,
    clock: Clock,
) -> tuple[Predictor, Scores | None]:
    """The calibrated model, and its scores on the test split, or else on the validation split.

    This is the one time that the test split meets the model.
    """
    job, dataset, settings, temperature = setup.job, setup.dataset, setup.settings, 1.0
    bank, scores = None, outcome.validation
    if size := settings["train.feature_bank"]:
        bank = viewer.build_bank(dataset, settings["data.train_split"], size)
    if job.val is not None:
        scores = scores or viewer.score(dataset, "val", "Calibration", None)
        temperature = fit_temperature(scores.logits, scores.labels)
        if bank:
            thresholds["foreign"] = viewer.choose_limit(bank, dataset, foreign.USUAL_SHARE)
    elif source := settings["train.refit_of"]:
        temperature = RunFolder(source).result()["temperature"]
        thresholds = RunFolder(source).thresholds()
    model = job.engine, job.loading, outcome.selected, dataset.classes
    predictor = Predictor(*model, temperature, bank, thresholds)
    if setup.test is not None:
        logger.info("Scoring %d test images.", len(setup.test))
        with clock.stopped():
            scores = viewer.score(dataset, "test", "Test", predictor.detector)
        if (limit := thresholds["foreign"]) and scores.foreign is not None:
            limit["marked"] = rates.rate(scores.foreign, None, scores.groups)
    groups = dataset.groups(_judged_on(setup)) if scores else None
    return predictor, scores and dataclasses.replace(scores, temperature=temperature, groups=groups)


def _score_other_tests(
    setup: Setup, outcome: loop.Outcome, folder: RunFolder
) -> dict[str, OtherTest]:
    job, tests = setup.job, {}
    for name, dataset in setup.other_tests.items():
        batches = job.loading.batches(dataset.splits["test"], "Test")
        scores = score(job.engine, outcome.selected, batches, dataset.groups("test"))
        scores = scores.among_present()
        tests[name] = OtherTest(
            accuracy=scores.accuracy,
            interval=scores.summary()["interval"],
            images=len(scores.labels),
            classes=scores.logits.shape[1],
            seen=folder.images.count_seen(dataset.contents["test"]),
            fingerprint=dataset.fingerprint,
        )
    return tests


def _result(
    setup: Setup,
    outcome: loop.Outcome,
    temperature: float,
    scores: Scores | None,
    probe: baseline.Baseline | None,
    seconds: float,
) -> Result:
    settings, engine, progress = setup.settings, setup.job.engine, outcome.progress
    test = scores.summary() if scores and setup.test is not None else {}
    sizes = count_parameters(outcome.selected)
    rate = progress.timed_images / progress.timed_seconds if progress.timed_images else None
    about = machine.describe_machine(engine.devices)
    return Result(
        format_version=RUN_FORMAT,
        val_accuracy=progress.selected["val_accuracy"] if progress.selected else None,
        test_accuracy=test.get("accuracy"),
        test_interval=test.get("interval"),
        test_balanced_accuracy=test.get("balanced_accuracy"),
        test_images=test.get("images", 0),
        test_groups=test.get("groups", 0),
        overlaps=overlaps_of(
            setup.dataset, settings["data.train_split"], _judged_on(setup), scores
        ),
        data_warnings=setup.dataset.warnings,
        headline=_headline(scores, _judged_on(setup)) if scores else None,
        selected_epoch=progress.selected_epoch,
        temperature=temperature,
        probe=against_probe(probe.record, scores) if probe and scores else None,
        method=_method(setup),
        recipe=settings["recipe"],
        seed=settings["seed"],
        epochs=setup.job.schedule.epochs,
        learning_rate=settings["train.learning_rate"],
        image_size=settings["data.image_size"],
        trainable_parameters=sum(sizes.values()),
        parameters_by_partition=sizes,
        precision=engine.precision,
        attention=engine.model.tuning.attention,
        devices=engine.devices.count,
        resumed_from_step=outcome.resumed_from_step,
        train_images_per_second=rate,
        seconds=round(seconds, 1),
        peak_memory_mb=machine.peak_memory_mb(engine.devices),
        versions=about["versions"],
        hardware=about["hardware"],
        **setup.inputs,
    )


def _method(setup: Setup) -> str:
    return "linear" if setup.settings["train.probe_only"] else str(setup.settings["method"])


def _judged_on(setup: Setup) -> str:
    return "val" if setup.test is None else "test"


def _headline(scores: Scores, split: str) -> Headline:
    return Headline(
        split=split,
        interval=scores.summary()["interval"],
        commonest_share=scores.commonest_share,
        calibration_error=scores.calibration_error,
        uncalibrated_error=scores.at(1.0).calibration_error,
    )
