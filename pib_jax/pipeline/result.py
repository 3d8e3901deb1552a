"""Gathers a run's `result.json`."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from pib_jax.engine import machine
from pib_jax.engine.model import Engine
from pib_jax.evaluation.scores import overlaps_of
from pib_jax.models.classifier import count_parameters
from pib_jax.pipeline.candidates import Candidate
from pib_jax.pipeline.clock import Clock
from pib_jax.pipeline.prepare import Setup
from pib_jax.store.checkpoints import named
from pib_jax.store.migrations import RUN_FORMAT
from pib_jax.store.result import Headline, Inputs, ModelRecord, OtherTest, ProbeComparison, Result
from pib_jax.store.weights import digest
from pib_jax.structs import Tree
from pib_jax.targets.classification import ClassScores


def unscored_result(
    config: ConfigDict, engine: Engine, inputs: Inputs, candidate: str, file: str, weights: Tree
) -> Result:
    """Of a model, before anything is known of its training or its scores."""
    sizes, about = count_parameters(weights), machine.describe_machine(engine.devices)
    return Result(
        format_version=RUN_FORMAT,
        model=ModelRecord(candidate=candidate, file=file, sha256=digest(named(weights))),
        digests={},
        val_accuracy=None,
        test_accuracy=None,
        test_interval=None,
        test_balanced_accuracy=None,
        test_images=0,
        selected_epoch=0,
        temperature=1.0,
        probe=None,
        method=method_name(config),
        recipe=config.recipe,
        seed=config.seed,
        epochs=0,
        learning_rate=config.train.learning_rate,
        image_size=config.data.image_size,
        trainable_parameters=sum(sizes.values()),
        parameters_by_partition=sizes,
        precision=engine.precision,
        attention=engine.attention,
        devices=engine.devices.count,
        resumed_from_step=0,
        train_images_per_second=None,
        seconds=0.0,
        peak_memory_mb=machine.peak_memory_mb(engine.devices),
        versions=about["versions"],
        hardware=about["hardware"],
        **inputs,
    )


def result_of(
    setup: Setup,
    fitted: Mapping[str, Candidate],
    winner: Candidate,
    temperature: float,
    scores: ClassScores | None,
    clock: Clock,
) -> Result:
    """`scores` are the winner's on `setup.scored_split`."""
    config, dataset, engine, split = (
        setup.config,
        setup.dataset,
        setup.job.engine,
        setup.scored_split,
    )
    result = unscored_result(
        config, engine, setup.inputs, winner.name, winner.file, winner.model.trainable
    )
    result["digests"], result["data_warnings"] = setup.folder.digests(), dataset.warnings
    result["val_accuracy"], result["temperature"] = winner.merit, temperature
    result["overlaps"] = overlaps_of(dataset, config.data.train_split, split or "val", scores)
    result["headline"] = _headline(scores, split) if scores and split else None
    test = scores.summary() if scores and split == "test" else {"images": 0, "groups": 0}
    for name in test.keys() & {"accuracy", "interval", "balanced_accuracy", "images", "groups"}:
        result[f"test_{name}"] = test[name]  # type: ignore[literal-required]
    if (tuned := fitted.get("tuned")) and (outcome := tuned.outcome):
        progress = outcome.progress
        result["epochs"], result["resumed_from_step"] = (
            len(progress.history),
            outcome.resumed_from_step,
        )
        result["selected_epoch"] = progress.selected_epoch if winner is tuned else 0
        if progress.timed_images:
            result["train_images_per_second"] = progress.timed_images / progress.timed_seconds
        if winner.name == "probe" and tuned.merit is not None:
            result["beaten_val_accuracy"] = tuned.merit
    with clock.stopped():
        if tuned and scores and "probe" in fitted:
            result["probe"] = _compare(setup, fitted["probe"], winner, scores)
        if setup.other_tests:
            result["other_tests"] = _score_other_tests(setup, winner)
    if engine.backbone.whole:
        result["blocks"] = engine.model.architecture.depth
    if config.train.init_from:
        result["started_from"] = config.train.init_from
    result["seconds"] = round(clock.elapsed, 1)
    return result


def method_name(config: ConfigDict) -> str:
    return "linear" if config.train.probe_only else str(config.method)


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
