"""Gathers a run's `result.json`."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from pib_jax.engine import machine
from pib_jax.engine.model import Engine
from pib_jax.evaluation import leaks
from pib_jax.evaluation.headline import headline_of, measure_of, measure_on
from pib_jax.evaluation.inference import Predictor
from pib_jax.models.classifier import count_parameters
from pib_jax.pipeline.clock import Clock
from pib_jax.pipeline.fitted import Candidate
from pib_jax.pipeline.inherit import own_leaks
from pib_jax.pipeline.prepare import Setup
from pib_jax.pipeline.seen import seen_in
from pib_jax.store.checkpoints import named
from pib_jax.store.headline import OF_VALIDATION, Headline, unscored
from pib_jax.store.migrations import RUN_FORMAT
from pib_jax.store.result import Inputs, ModelRecord, OtherTest, ProbeComparison, Result
from pib_jax.store.seals import digest
from pib_jax.structs import Tree
from pib_jax.targets import Criterion, Scores


def unscored_result(
    config: ConfigDict, engine: Engine, inputs: Inputs, candidate: str, file: str, weights: Tree
) -> Result:
    """Of a model, before anything is known of its training or its scores."""
    sizes, about = count_parameters(weights), machine.describe_machine(engine.devices)
    return Result(
        format_version=RUN_FORMAT,
        model=ModelRecord(candidate=candidate, file=file, sha256=digest(named(weights))),
        digests={},
        headline=unscored("accuracy", len(inputs["classes"])),
        val_score=None,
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
        image_size=engine.model.input.size,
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
    predictor: Predictor,
    scores: Scores | None,
    clock: Clock,
) -> Result:
    """`scores` are the winner's on `setup.scored_split`."""
    config, dataset, engine = setup.config, setup.dataset, winner.model.engine
    split, found = setup.scored_split, _leaks(setup)
    result = unscored_result(
        config, engine, setup.inputs, winner.name, winner.file, winner.model.trainable
    )
    result["digests"], result["data_warnings"] = setup.folder.digests(), dataset.warnings
    result["val_accuracy"], result["val_score"] = _accuracy(winner), winner.merit
    result["temperature"], result["grouping"] = predictor.temperature, dataset.grouping
    if state := predictor.target.state:
        result["target_state"] = json.loads(json.dumps(state))
    result["headline"] = _headline(setup, scores, found)
    if winner.is_parent and (parent := setup.job.parent) and parent.lacks:
        lacked = ", ".join(dataset.names[label] for label in parent.lacks)
        result["headline"]["cautions"].append(
            f"This model has not learnt the new classes: {lacked}."
        )
    if scores and split and (counted := found[split].counted).any():
        clean, names = scores.among(counted), dataset.names
        if predictor.target.has_classes:
            recalls = (clean.rate(clean.errors == 0, clean.labels == n) for n in range(len(names)))
            result["class_recall"] = {k: one for k, one in zip(names, recalls, strict=True) if one}
        if predictor.target.measure != "accuracy" and not clean.why_unscored:
            result["scores"] = clean.summary() | clean.by_output(names)
    result["overlaps"] = [
        overlap
        for name, one in found.items()
        for overlap in one.overlaps(name, scores if name == split else None)
    ]
    test = scores.summary() if scores and split != "val" else {"images": 0, "groups": 0}
    test = {name: value for name, value in test.items() if name != "interval" or "accuracy" in test}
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
        if winner.name == "probe" and (beaten := tuned.validation):
            result["beaten_val_score"] = beaten.merit
            if (accuracy := beaten.accuracy) is not None:
                result["beaten_val_accuracy"] = accuracy
    with clock.stopped():
        if tuned and scores and split and "probe" in fitted:
            result["probe"] = _compare(setup, fitted["probe"], winner, scores, found[split])
        if setup.other_tests:
            result["other_tests"] = _score_other_tests(setup, winner)
    if dataset.folds:
        result["folds"] = dataset.folds
    if engine.model.by_patch:
        result["patch_head"] = True
    if engine.backbone.whole:
        result["blocks"] = engine.model.architecture.depth
    if config.train.init_from:
        result["started_from"] = config.train.init_from
    result["seconds"] = round(clock.elapsed, 1)
    return result


def method_name(config: ConfigDict) -> str:
    return "linear" if config.train.probe_only else str(config.method)


def _accuracy(candidate: Candidate) -> float | None:
    """On all of the validation images, whatever selects."""
    return candidate.validation.accuracy if candidate.validation else None


def _leaks(setup: Setup) -> dict[str, leaks.Leaks]:
    """Of each held-out split."""
    dataset, trained = setup.dataset, setup.config.data.train_split
    splits = [dataset.validation] * setup.validates
    splits += ["test"] * ("test" in dataset.splits)
    return {split: own_leaks(setup.folder, dataset, split, trained) for split in splits}


def _headline(setup: Setup, scores: Scores | None, found: Mapping[str, leaks.Leaks]) -> Headline:
    dataset, split, measure = setup.dataset, setup.scored_split, measure_of(setup.dataset)
    if not (scores and split):
        return unscored(measure, len(dataset.names), *dataset.cautions)
    headline = headline_of(scores, dataset.names, split, measure, found[split])
    headline["cautions"] += [*[OF_VALIDATION] * (split == "val"), *dataset.cautions]
    return headline


def _compare(
    setup: Setup, probe: Candidate, winner: Candidate, scores: Scores, found: leaks.Leaks
) -> ProbeComparison:
    """On the headline's images, and in its measure."""
    theirs: Any = scores if probe is winner else probe.validation
    if setup.scored_split == "test" and probe is not winner:
        theirs = probe.model.score(setup.dataset, "test", "Linear probe, test")
    counted = found.counted if found.counted.any() else None
    criterion = Criterion(measure_of(setup.dataset) == "balanced_accuracy", counted)
    scores, theirs = criterion(scores), criterion(theirs)
    wins, losses, p_value = scores.against(theirs)
    comparison = ProbeComparison(
        c=probe.c,
        val_accuracy=_accuracy(probe),
        split=setup.scored_split or "val",
        accuracy=theirs.accuracy,
        balanced_accuracy=getattr(theirs, "balanced_accuracy", None),
        score=None if counted is None else theirs.value,
        only_tuned_right=wins,
        only_probe_right=losses,
        unit=scores.judged.unit,
        p_value=p_value,
    )
    if criterion.balanced:
        comparison["balanced_p_value"] = scores.gap_p_value(theirs)
    return comparison


def _score_other_tests(setup: Setup, winner: Candidate) -> dict[str, OtherTest]:
    tests = {}
    for name, dataset in setup.other_tests.items():
        scores = winner.model.score(dataset, "test", "Test")
        present, measure = dataset.names, measure_on(dataset, measure_of(setup.dataset))
        if measure.endswith("accuracy"):
            present = tuple(dataset.classes[label] for label in np.unique(scores.labels))
            scores = scores.among_present()
        seen = seen_in(dataset, setup.folder, own=setup.dataset)
        found = leaks.in_other_data(dataset, "test", seen.digests)
        headline = headline_of(scores, present, "test", measure, found)
        headline["cautions"] += [*seen.cautions, *dataset.cautions]
        tests[name] = OtherTest(
            headline=headline,
            accuracy=scores.accuracy,
            interval=scores.summary()["interval"],
            images=len(scores.labels),
            classes=scores.logits.shape[1],
            seen=setup.folder.images.count_seen(dataset.contents["test"]),
            fingerprint=dataset.fingerprint,
        )
    return tests
