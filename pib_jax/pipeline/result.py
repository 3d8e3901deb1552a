"""Gathers a run's `result.json`."""

from collections.abc import Mapping
from typing import Any

from pib_jax.engine import machine
from pib_jax.evaluation.scores import overlaps_of
from pib_jax.models.classifier import count_parameters
from pib_jax.pipeline.candidates import Candidate
from pib_jax.pipeline.clock import Clock
from pib_jax.pipeline.prepare import Setup
from pib_jax.store.checkpoints import Progress, named
from pib_jax.store.migrations import RUN_FORMAT
from pib_jax.store.result import Headline, ModelRecord, OtherTest, ProbeComparison, Result
from pib_jax.store.weights import digest
from pib_jax.targets.classification import ClassScores


def result_of(
    setup: Setup,
    fitted: Mapping[str, Candidate],
    winner: Candidate,
    temperature: float,
    scores: ClassScores | None,
    clock: Clock,
) -> Result:
    """`scores` are the winner's on `setup.scored_split`."""
    config, dataset, engine = setup.config, setup.dataset, setup.job.engine
    split, tuned, weights = setup.scored_split, fitted.get("tuned"), winner.model.trainable
    outcome = tuned and tuned.outcome
    progress = outcome.progress if outcome else Progress()
    test = scores.summary() if scores and split == "test" else {}
    sizes, about = count_parameters(weights), machine.describe_machine(engine.devices)
    rate = progress.timed_images / progress.timed_seconds if progress.timed_images else None
    with clock.stopped():
        probe = fitted.get("probe") if tuned else None
        comparison = _compare(setup, probe, winner, scores) if probe and scores else None
        other_tests = _score_other_tests(setup, winner)
    result = Result(
        format_version=RUN_FORMAT,
        model=ModelRecord(candidate=winner.name, file=winner.file, sha256=digest(named(weights))),
        digests=setup.folder.digests(),
        val_accuracy=winner.merit,
        test_accuracy=test.get("accuracy"),
        test_interval=test.get("interval"),
        test_balanced_accuracy=test.get("balanced_accuracy"),
        test_images=test.get("images", 0),
        test_groups=test.get("groups", 0),
        overlaps=overlaps_of(dataset, config.data.train_split, split or "val", scores),
        data_warnings=dataset.warnings,
        headline=_headline(scores, split) if scores and split else None,
        selected_epoch=progress.selected_epoch if winner is tuned else 0,
        temperature=temperature,
        probe=comparison,
        method=method_name(setup),
        recipe=config.recipe,
        seed=config.seed,
        epochs=len(progress.history),
        learning_rate=config.train.learning_rate,
        image_size=config.data.image_size,
        trainable_parameters=sum(sizes.values()),
        parameters_by_partition=sizes,
        precision=engine.precision,
        attention=engine.model.tuning.attention,
        devices=engine.devices.count,
        resumed_from_step=outcome.resumed_from_step if outcome else 0,
        train_images_per_second=rate,
        seconds=round(clock.elapsed, 1),
        peak_memory_mb=machine.peak_memory_mb(engine.devices),
        versions=about["versions"],
        hardware=about["hardware"],
        **setup.inputs,
    )
    if winner.name == "probe" and tuned and tuned.validation:
        result["beaten_val_accuracy"] = tuned.validation.merit
    if engine.backbone.whole:
        result["blocks"] = engine.model.architecture.depth
    if config.train.init_from:
        result["started_from"] = config.train.init_from
    if other_tests:
        result["other_tests"] = other_tests
    return result


def method_name(setup: Setup) -> str:
    return "linear" if setup.config.train.probe_only else str(setup.config.method)


def _headline(scores: ClassScores, split: str) -> Headline:
    return Headline(
        split=split,
        interval=scores.summary()["interval"],
        commonest_share=scores.commonest_share,
        calibration_error=scores.calibration_error,
        uncalibrated_error=scores.at(1.0).calibration_error,
    )


def _compare(
    setup: Setup, probe: Candidate, winner: Candidate, scores: ClassScores
) -> ProbeComparison:
    theirs: Any = scores if probe is winner else probe.validation
    if setup.scored_split == "test" and probe is not winner:
        theirs = probe.model.score(setup.dataset, "test", "Linear probe, test")
    wins, losses, p_value = scores.against(theirs)
    return ProbeComparison(
        c=probe.c,
        val_accuracy=probe.merit,
        split=setup.scored_split or "val",
        accuracy=theirs.accuracy,
        balanced_accuracy=theirs.summary()["balanced_accuracy"],
        only_tuned_right=wins,
        only_probe_right=losses,
        p_value=p_value,
    )


def _score_other_tests(setup: Setup, winner: Candidate) -> dict[str, OtherTest]:
    tests = {}
    for name, dataset in setup.other_tests.items():
        scores = winner.model.score(dataset, "test", "Test").among_present()
        tests[name] = OtherTest(
            accuracy=scores.accuracy,
            interval=scores.summary()["interval"],
            images=len(scores.labels),
            classes=scores.logits.shape[1],
            seen=setup.folder.images.count_seen(dataset.contents["test"]),
            fingerprint=dataset.fingerprint,
        )
    return tests
