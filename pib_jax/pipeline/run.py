"""One run from top to bottom: resolve it, fit the probe, train, score, and write the result."""

import contextlib
import dataclasses
import logging
import time

from ml_collections import ConfigDict

from pib_jax.data.dataset import Dataset, Listing
from pib_jax.data.scan import changed_since
from pib_jax.engine import hosts, machine
from pib_jax.errors import UserError
from pib_jax.evaluation import summary
from pib_jax.evaluation.probe import against_probe, run_probe
from pib_jax.evaluation.scores import Scores, fit_temperature, overlaps_of, score
from pib_jax.models.backbone import Backbone
from pib_jax.models.classifier import count_parameters
from pib_jax.pipeline import cost
from pib_jax.pipeline.resolve import Setup, resolve
from pib_jax.pipeline.restore import TrainedRun, restore
from pib_jax.records import tracking
from pib_jax.records.result import Headline, OtherTest, Probe, Result
from pib_jax.records.run_folder import RUN_FORMAT, RunFolder
from pib_jax.train import loop, study

logger = logging.getLogger(__name__)

_COMPILING_MINUTES = 0.5


def train(
    config: ConfigDict,
    folder: RunFolder,
    data: Dataset | Listing | None = None,
    backbone: Backbone | None = None,
    callback: tracking.Callback | None = None,
) -> TrainedRun:
    """Starts or resumes the run. Ask `request.finished_result` first: that needs no JAX."""
    began = time.perf_counter()
    with contextlib.ExitStack() as cleanup, machine.explain_out_of_memory():
        cleanup.callback(folder.unlock)  # `resolve` locks it.
        setup = resolve(config, folder, data, backbone)
        # A finished run gets here if its data or backbone is in a new place, which `resolve` has
        # now checked, or if another process has just finished it.
        if folder.finished:
            return restore(folder.path)
        _introduce(setup, folder)
        probe = _fit_probe(setup, folder)
        callbacks = [*tracking.CALLBACKS.values(), *filter(None, [callback])]
        if setup.settings["train.wandb"] and hosts.is_primary():
            callbacks.append(cleanup.enter_context(tracking.wandb_callback(setup.settings, folder)))
        outcome = loop.fit(_with_divisors(setup), folder, callbacks)
        # A suite passes one data set to many runs, so its decoded images are worth keeping.
        scores = _score(setup, outcome, keep=setup.dataset is data)
        _require_unchanged(setup.dataset)
        result = _result(setup, outcome, scores, probe, time.perf_counter() - began)
        if source := setup.settings["train.init_from"]:
            result["started_from"] = source
        if setup.other_tests:
            result["other_tests"] = _score_other_tests(setup, outcome, folder)
        if hosts.is_primary():
            if setup.settings["train.report"] and scores:
                _write_page(setup, folder, result, scores)
            folder.write("result.json", result)  # Last: it marks the run as finished.
    job = setup.job
    return TrainedRun(folder, setup.settings, result, job.engine, job.loading, outcome.selected)


def _introduce(setup: Setup, folder: RunFolder) -> None:
    settings, dataset, engine = setup.settings, setup.dataset, setup.job.engine
    logger.info(
        "%s on %s: %d training images, %d classes, %s at %d px, %s on %d x %s. Writing to %s.",
        *(settings["method"], dataset.name, len(setup.job.feed.source), len(dataset.classes)),
        *(settings["model.backbone"], settings["data.image_size"], engine.precision),
        *(engine.devices.count, engine.devices.name, folder.path),
    )
    if setup.chose and not folder.checkpoints.exists():
        rate = cost.measured_rate(engine, setup.job.loading.batch_size)
        minutes = max(round(setup.operations / rate / 60 + _COMPILING_MINUTES), 1)
        length = f"{minutes} minute{'s' * (minutes > 1)}"
        logger.info(
            "This should take about %s.", length if minutes <= 90 else f"{minutes / 60:.1f} hours"
        )


def _fit_probe(setup: Setup, folder: RunFolder) -> Probe | None:
    """The linear probe that tuning has to beat, if the run asks for one and can judge it."""
    job = setup.job
    wanted = setup.settings["train.probe"] and job.engine.model.adapts_backbone
    if not wanted or (setup.test is None and job.val is None):
        return None
    probe = folder.probe()
    if not hosts.true_on_all_hosts(probe is not None):
        splits = job.feed.source, job.val, setup.test
        probe = run_probe(job.engine, job.loading, *splits, job.start.balanced)
        if hosts.is_primary():
            folder.write("probe.json", probe)
    return probe


def _with_divisors(setup: Setup) -> loop.Job:
    """`loss.normalization=fixed` divides each term by its size before training."""
    job = setup.job
    if not (job.spec.terms and setup.settings["loss.normalization"] == "fixed"):
        return job
    divisors = study.fixed_divisors(job.spec, job.hyper, job.engine, job.feed)
    return dataclasses.replace(job, hyper=job.hyper._replace(divisors=divisors))


def _score(setup: Setup, outcome: loop.Outcome, keep: bool) -> Scores | None:
    """The calibrated scores on the test split, or else on the validation split.

    This is the one time that the test split meets the model.
    """
    job, weights, scores, temperature = setup.job, outcome.selected, outcome.validation, 1.0
    if job.val is not None:
        scores = scores or score(
            job.engine, weights, job.loading.batches(job.val, "Calibration", keep)
        )
        temperature = fit_temperature(scores.logits, scores.labels)
    if setup.test is not None:
        logger.info("Scoring %d test images.", len(setup.test))
        scores = score(job.engine, weights, job.loading.batches(setup.test, "Test", keep))
    groups = setup.dataset.groups(_judged_on(setup)) if scores else None
    return scores and dataclasses.replace(scores, temperature=temperature, groups=groups)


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
            seen=folder.count_seen(dataset.contents["test"]),
            fingerprint=dataset.fingerprint,
        )
    return tests


def _require_unchanged(dataset: Dataset) -> None:
    """A score must belong to the images whose fingerprint it is stored under."""
    with hosts.all_hosts_or_none():
        if changed := [name for scanned in dataset.scanned for name in changed_since(*scanned)]:
            raise UserError(
                f"{len(changed):,} image(s) changed while the run was training, such as "
                f"{changed[0]}, so it has no result. Put them back and repeat the command, which "
                "only scores the saved weights; or train in a new --workdir."
            )


def _result(
    setup: Setup, outcome: loop.Outcome, scores: Scores | None, probe: Probe | None, seconds: float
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
        temperature=scores.temperature if scores else 1.0,
        probe=against_probe(probe, scores) if probe and scores else None,
        method=settings["method"],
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


def _write_page(setup: Setup, folder: RunFolder, result: Result, scores: Scores) -> None:
    from pib_jax.evaluation.score_page import write_score_page

    dataset, split = setup.dataset, _judged_on(setup)
    title, notes = summary.page_text(result, dataset.name, split, own_data=True)
    page, notes = folder.path / "report.html", summary.overlap_warnings(result["overlaps"]) + notes
    write_score_page(page, title, notes, scores, dataset.classes, dataset.splits[split])
