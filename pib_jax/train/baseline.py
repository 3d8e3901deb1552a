"""What comes before tuning: a forecast of its time, and the linear probe that it has to beat."""

import logging
import time
from typing import Any

import numpy as np

from pib_jax.data.dataset import Dataset
from pib_jax.structs import Batch, Tree
from pib_jax.train import scores
from pib_jax.train.auto import TRAINING_COST
from pib_jax.train.engine import Predictions
from pib_jax.train.feed import eval_loader, features_are_fixed, with_progress
from pib_jax.train.loop import Job, validations
from pib_jax.train.probe import fit_probe

logger = logging.getLogger(__name__)

_STRENGTHS = (0.1, 1.0, 0.01)  # Of the probe's C; the first wins a tie.


def judged_on(job: Job, dataset: Dataset) -> str | None:
    """The split whose score is the run's headline."""
    if job.config.train.test and "test" in dataset.splits:
        return "test"
    return None if job.val is None else "val"


def wants_probe(job: Job, dataset: Dataset) -> bool:
    tuned = job.engine.model.tuning.adapts_backbone
    return job.config.train.probe and tuned and judged_on(job, dataset) is not None


def forecast(job: Job, dataset: Dataset) -> str:
    """From one timed batch of the bare backbone."""
    config, (engine, head) = job.config, job.engine.bare()
    size, side = engine.batch_size(config.train.batch_size), config.data.image_size
    rows = size // engine.devices.shard[1]
    batch = Batch(
        np.zeros((rows, side, side, 3), np.uint8), np.zeros(rows, np.int32), np.ones(rows, bool)
    )
    for _ in range(2):  # The first compiles.
        began = time.perf_counter()
        engine.predict_all(head, [batch])
    per_image = (time.perf_counter() - began) / size
    learnt, checked = len(job.train), len(job.val or ())
    tested = config.train.test * len(dataset.splits.get("test", ()))
    passes = config.train.epochs * TRAINING_COST * job.feed.steps_per_epoch * size
    passes += validations(config) * checked
    if features_are_fixed(config, job.engine):
        passes = learnt + checked
    passes += tested + wants_probe(job, dataset) * (learnt + checked + tested)
    passes += (config.model.head_init == "probe") * learnt
    minutes = max(round(passes * per_image / 60 + 0.5), 1)  # Half a minute is for compiling.
    length = (
        f"{minutes / 60:.1f} hours" if minutes > 90 else f"{minutes} minute{'s' * (minutes > 1)}"
    )
    return f"This should take about {length}."


def run_probe(job: Job, dataset: Dataset) -> dict[str, Any]:
    """Logistic regression on the untouched backbone. The validation split chooses its strength."""
    engine, head = job.engine.bare()

    def embed(split: str) -> Predictions:
        loader = eval_loader(job.config, engine, dataset.splits[split], keep=split != "test")
        return engine.predict_all(head, with_progress(loader, f"Linear probe, {split}"))

    def judge(probe: Tree, images: Predictions) -> scores.Scores:
        return scores.Scores(images.features @ probe["kernel"] + probe["bias"], images.labels)

    train, val = embed(job.config.data.train_split), None if job.val is None else embed("val")
    probes = {
        c: fit_probe(
            train.features, train.labels, engine.model.classes, c, job.config.data.balanced
        )
        for c in (_STRENGTHS if val else _STRENGTHS[:1])
    }
    accuracy = {c: val and judge(probe, val).accuracy for c, probe in probes.items()}
    best = max(probes, key=lambda c: accuracy[c] or 0)
    if val:
        logger.info("A linear probe scores %.1f%% on the validation images.", accuracy[best])
    split = str(judged_on(job, dataset))
    final = judge(probes[best], val if val and split == "val" else embed(split))
    return {
        "c": best,
        "val_accuracy": accuracy[best],
        "split": split,
        "accuracy": final.accuracy,
        "balanced_accuracy": final.summary()["balanced_accuracy"],
        "wrong": np.flatnonzero(~final.right).tolist(),
    }


def against_probe(probe: dict[str, Any], tuned: scores.Scores) -> dict[str, Any]:
    """What `result.json` says of the probe."""
    right = np.ones(len(tuned.labels), bool)
    right[probe["wrong"]] = False
    kept = {name: value for name, value in probe.items() if name not in ("wrong", "format_version")}
    return kept | scores.compare(tuned.right, right)
