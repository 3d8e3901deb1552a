"""The linear probe that tuning has to beat, and that becomes the model if tuning does not."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from pib_jax.data.dataset import Dataset, Subset
from pib_jax.data.shots import ranked_in_class
from pib_jax.engine import hosts
from pib_jax.evaluation.probe import paired_test, run_probe
from pib_jax.evaluation.scores import Scores, score
from pib_jax.pipeline.clock import Clock
from pib_jax.store.result import Probe
from pib_jax.store.run_folder import RunFolder
from pib_jax.structs import Tree
from pib_jax.train.loop import Job, Outcome

logger = logging.getLogger(__name__)

_SURE = 0.05  # The p-value below which a lead in accuracy settles the matter.


class Baseline(NamedTuple):
    record: Probe
    head: Tree | None  # Only where it may become the model.


def fit(settings: Mapping[str, Any], job: Job, dataset: Dataset, clock: Clock) -> Baseline | None:
    """None unless the run asks for a probe and can judge it."""
    test = dataset.splits.get("test") if settings["train.test"] else None
    wanted = settings["train.probe"] and job.engine.model.adapts_backbone
    if not wanted or (test is None and job.val is None):
        return None
    train = job.feed.source
    if 0 < (most := settings["train.probe_images"]) < len(train):
        # Each class keeps its share, and at least one image.
        order, rank = ranked_in_class(train.labels, dataset.contents[settings["data.train_split"]])
        share = rank / np.bincount(train.labels)[train.labels[order]]
        train = Subset(train, np.sort(order[np.argsort(share, kind="stable")[:most]]))
    splits = train, job.val, test
    record, head = run_probe(job.engine, job.loading, *splits, job.start.balanced, clock.stopped)
    return Baseline(record, head if settings["train.keep_probe"] else None)


def recall(folder: RunFolder, with_head: bool) -> Baseline | None:
    """None unless every host finds it."""
    record, head = folder.probe(), folder.probe_head() if with_head else None
    found = record is not None and (head is not None or not with_head)
    return Baseline(record, head) if hosts.true_on_all_hosts(found) and record else None


def store(folder: RunFolder, baseline: Baseline) -> None:
    if baseline.head is not None:
        folder.save_probe_head(baseline.head)
    folder.write("probe.json", baseline.record)


def wins(baseline: Baseline, job: Job, outcome: Outcome, dataset: Dataset) -> bool:
    """On the validation images. A tie goes to tuning."""
    record, selected = baseline.record, outcome.progress.selected
    if baseline.head is None or job.val is None or record["val_accuracy"] is None:
        return False
    assert selected
    if record["val_accuracy"] <= selected["val_accuracy"]:
        return False
    against = f"{record['val_accuracy']:.1f}% against tuning's {selected['val_accuracy']:.1f}%"
    batches = job.loading.eval_loader(job.val)
    tuned = outcome.validation or score(job.engine, outcome.selected, batches)
    if leads_by_luck(record, tuned, dataset.groups("val")):
        logger.info(
            "The linear probe has %s, which is within chance. Keeping the tuned model, whose loss "
            "is lower: %.3f against %.3f.",
            *(against, tuned.calibrated_loss, record["val_loss"]),
        )
        return False
    logger.info("Keeping the linear probe: %s.", against)
    return True


def leads_by_luck(probe: Probe, tuned: Scores, groups: np.ndarray | None) -> bool:
    """A count of right answers turns on a few close calls, and the loss weighs every image."""
    if "val_loss" not in probe or not tuned.calibrated_loss < probe["val_loss"]:
        return False
    return paired_test(tuned, probe["val_wrong"], groups)[2] >= _SURE


def in_place_of_tuning(baseline: Baseline, job: Job, outcome: Outcome) -> tuple[Job, Outcome]:
    """As if the run had kept the probe as its epoch 0."""
    start = {"val_accuracy": baseline.record["val_accuracy"]}
    progress = dataclasses.replace(outcome.progress, selected_epoch=0, start=start)
    kept = Outcome({"head": baseline.head}, progress, outcome.resumed_from_step, None)
    return dataclasses.replace(job, engine=job.engine.bare()[0]), kept
