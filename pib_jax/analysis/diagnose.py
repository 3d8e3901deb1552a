"""Restores each run, measures it on the same images, and writes the report."""

import dataclasses
import functools
import logging
from pathlib import Path
from typing import Any

import numpy as np

from pib_jax.analysis import layers, report
from pib_jax.analysis.corruptions import CORRUPTIONS, Corrupted
from pib_jax.analysis.findings import Finding, grouped
from pib_jax.analysis.observe import observe, pictured_blocks
from pib_jax.analysis.options import Options
from pib_jax.analysis.subjects import Subject, with_labels
from pib_jax.data.dataset import Dataset, Source, Subset
from pib_jax.engine.model import Engine
from pib_jax.errors import UserError
from pib_jax.evaluation.scores import score
from pib_jax.models.swin import SwinSpec
from pib_jax.pipeline.data import fold_of, shots_of
from pib_jax.pipeline.restore import TrainedRun, pick_split, restore
from pib_jax.structs import Tree

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Sample:
    """The images that all runs of a task are measured on."""

    split: str
    held_out: Source  # Shuffled.
    train: Source


def diagnose(
    subjects: list[Subject], output: Path, options: Options, data: Dataset | None = None
) -> Path:
    """Returns the path of `report.html`. `data` is the runs' own, if the caller holds it."""
    options.check_output(output)
    subjects = with_labels(subjects, options.labels)
    histories = {subject.name: subject.history() for subject in subjects}
    # One run of each backbone and each task is opened first, so that what is missing shows early.
    on_backbone = grouped(
        subjects, lambda one: (one.result["backbone"]["fingerprint"], one.result.get("blocks"))
    )
    held = {key: _restore(runs[0], options) for key, runs in on_backbone.items()}
    for run in held.values():
        pictured_blocks(run.engine.model.architecture.depth, options.layers)
    by_images = grouped(subjects, _images_of)
    if data and len({fold for _, fold in by_images}) > 1:
        raise UserError("These runs have different folds of images in memory. Take one at a time.")
    samples = {images: _sample(runs, options, data) for images, runs in by_images.items()}

    findings, bare = [], dict[Any, layers.Measured]()
    for number, subject in enumerate(subjects, 1):
        logger.info("Measuring %s (%d of %d).", subject.name, number, len(subjects))
        run, sample = _restore(subject, options), samples[_images_of(subject)]
        transform, model = run.loading.transform, run.engine.model
        pixels = transform.crops, model.pixel_mean, model.pixel_std
        key = (_images_of(subject), subject.panel, pixels)
        measure = functools.partial(measure_layers, run, sample=sample, pictured=options.layers)
        if key not in bare:
            bare[key] = measure(*run.engine.bare(), label="Bare backbone")
        measured = bare[key]
        if model.adapts_backbone:
            measured = measure(run.engine, run.trainable, label="Layers")
        first = [sample.held_out[i] for i in range(min(layers.SHOWN_IMAGES, len(sample.held_out)))]
        texts = getattr(sample.held_out, "answers", None)
        findings.append(
            Finding(
                subject=subject,
                measured=measured,
                bare=bare[key],
                shown=np.stack([transform.evaluate(image) for image, _ in first]),
                shown_classes=[run.classes[k] for _, k in first]
                if texts is None
                else [*texts[: len(first)]],
                robustness=measure_robustness(run, sample.held_out, options),
                history=histories[subject.name],
                windowed=isinstance(model.architecture, SwinSpec),
            )
        )
    del held
    splits = " or ".join(dict.fromkeys(sample.split for sample in samples.values()))
    return report.write(findings, output, options, splits)


def measure_layers(
    run: TrainedRun,
    engine: Engine,
    trainable: Tree,
    sample: Sample,
    label: str,
    pictured: tuple[int, ...] = (),
) -> layers.Measured:
    def stream(source: Source) -> layers.Stream:
        return observe(engine, trainable, run.loading.batches(source, label), pictured)

    means = layers.class_means(
        stream(sample.train), max(sample.train.labels.max() + 1, len(run.classes))
    )
    return layers.measure(stream(sample.held_out), means)


def measure_robustness(
    run: TrainedRun, source: Source, options: Options
) -> dict[tuple[str, float], float]:
    """`Scores.percent` on the first images of `source`: clean, and under each corruption."""
    if not options.robustness_images:
        return {}
    clean = Subset(source, np.arange(min(options.robustness_images, len(source))))
    accuracies: dict[tuple[str, float], float] = {}
    damage = [(k, s) for k, (*_, strengths) in CORRUPTIONS.items() for s in strengths]
    for kind, strength in (("clean", 0), *damage):
        images = Corrupted(clean, kind, strength, options.seed)
        batches = run.loading.batches(images, kind.capitalize())
        scores = score(run.predictor.target, run.engine, run.trainable, batches, clean)
        accuracies[kind, strength] = scores.percent
    return accuracies


def _restore(subject: Subject, options: Options) -> TrainedRun:
    return restore(subject.folder.path, options.overrides())


def _images_of(subject: Subject) -> tuple[str, object]:
    """One fold's held-out images are another's training images, and shots differ by seed."""
    settings = subject.folder.settings()
    return subject.task, (fold_of(settings), shots_of(settings), settings["data.cross_validate"])


def _sample(subjects: list[Subject], options: Options, data: Dataset | None) -> Sample:
    dataset = data or _restore(subjects[0], options).dataset(options.data)
    for subject in subjects:
        stored = subject.result["data"]["fingerprint"]  # An imported run has none.
        if stored and stored != dataset.fingerprint:
            raise UserError(f"{dataset.name} is not the data that {subject.name} was trained on.")
    # A test split that a run was told to leave alone is not looked at unasked.
    tested = all(s.result["test_images"] or "imported_from" in s.result for s in subjects)
    split = options.split or ("test" if tested else "val")
    if not options.split and dataset.folds and split not in dataset.splits:
        logger.warning("Cross-validation holds no image out, so these are training images.")
        split = "train"
    trained_on = {subject.folder.settings()["data.train_split"] for subject in subjects}
    if split == "val" and "trainval" in trained_on:
        raise UserError("These runs trained on their validation images. Use --split=test.")

    def shuffled(name: str, count: int) -> Source:
        source = pick_split(dataset, name)
        order = np.random.default_rng(options.seed).permutation(len(source))
        return Subset(source, order[: count or None])

    return Sample(split, shuffled(split, options.images), shuffled("train", options.train_images))
