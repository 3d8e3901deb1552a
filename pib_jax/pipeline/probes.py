"""The candidates that are only a head on the untouched backbone."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pib_jax.data.shots import ranked_in_class
from pib_jax.engine import hosts
from pib_jax.evaluation import patch_probe
from pib_jax.evaluation.foreign import Viewer
from pib_jax.evaluation.out_of_fold import FoldedProbe, folded_probe
from pib_jax.evaluation.probe import SEARCHED_C, USUAL_C, best_penalty, choose_probe
from pib_jax.pipeline.fitted import Candidate, judged, validate
from pib_jax.pipeline.prepare import Setup
from pib_jax.store import weights as stored
from pib_jax.store.checkpoints import fitted, named
from pib_jax.store.folds import folder_of
from pib_jax.store.headline import MEASURES, SPLIT_NAMES

logger = logging.getLogger(__name__)


def probe(setup: Setup, file: str) -> Candidate:
    """The one that is stored in this file. Its features also serve its scores and its bank."""
    engine, loading = setup.probes[file]
    bare, blank = engine.bare()
    model = Viewer(setup.job.target, bare, loading, blank, setup.keeps_images)
    fit = _by_patch if bare.model.by_patch else _linear
    found = fit(setup, model, setup.folder.path / file)
    if scores := found.validation:
        title = "patch head" if bare.model.by_patch else "linear probe"
        where = SPLIT_NAMES[setup.dataset.validation]
        has = "scores" if MEASURES[scores.measure].sign > 0 else "has an error of"
        logger.info("A %s %s %s on the %s images.", title, has, scores.shown, where)
    return found


def _linear(setup: Setup, model: Viewer, path: Path) -> Candidate:
    job, dataset, split = setup.job, setup.dataset, setup.config.data.train_split
    wanted = [split] if dataset.folds else ["val"] * (job.val is not None)
    model, truths = (
        model.knowing(dataset, wanted, "Linear probe"),
        job.target.truths(job.feed.source),
    )
    known = dict(model.known)
    folded = _folded_probes(setup, known[split].features, truths) if dataset.folds else {}
    scores = {c: judged(setup, one.logits) for c, one in folded.items()}
    if hosts.true_on_all_hosts(path.is_file()):
        record = stored.load(path)
        c, weights = record["c"], fitted(record["arrays"], model.trainable, path)
    else:
        rows = _probe_rows(setup)
        seen = model.view_all(dataset, split, "Linear probe", rows)
        known |= {split: seen} if len(rows) == len(job.feed.source) else {}
        train = seen.features, truths[rows]
        if job.val is not None:
            val = (
                model.view_all(dataset, "val", "Linear probe").features,
                job.target.truths(job.val),
            )
            c, head = choose_probe(job.target, train, val, job.balanced, job.criterion)
        else:
            c = best_penalty(scores) if scores else _penalties(setup)[0]
            head = job.target.fit_head(*train, c, job.balanced)
        weights = {"head": head}
        if hosts.is_primary():
            stored.save(path, named(weights), c=c)
    model = dataclasses.replace(model, trainable=weights, known=known)
    validation = scores[c] if scores else validate(setup, model)
    heads = folded[c].heads if folded else ()
    return Candidate(
        "probe", path.name, model, validation, c=c, fold_heads=heads, by_penalty=scores
    )


def _by_patch(setup: Setup, model: Viewer, path: Path) -> Candidate:
    """Each fold's head is fitted with the whole one. A resume takes all from the file."""
    job, dataset, split = setup.job, setup.dataset, setup.config.data.train_split
    is_stored, fold = hosts.true_on_all_hosts(path.is_file()), dataset.rows[split]["fold"]
    if dataset.folds or not is_stored:
        model = model.knowing(dataset, [split], "Patch head")
    files = [path, *(folder_of(path.parent, n) / path.name for n in range(dataset.folds))]
    if is_stored:
        heads = [fitted(stored.load(one)["arrays"], model.trainable, one)["head"] for one in files]
    else:
        among = np.array([np.ones(len(fold), bool), *(fold != n for n in range(dataset.folds))])
        truths, even = job.target.truths(job.feed.source), job.balanced or job.criterion.balanced
        heads = patch_probe.fit_heads(job.target, model.known[split].logits, truths, among, even)
        for file, one in [*zip(files, heads, strict=True)][::-1] if hosts.is_primary() else ():
            stored.save(
                file, named({"head": one}), c=None
            )  # The whole one last: it marks them all.
    head, *others = heads
    model = dataclasses.replace(model, trainable={"head": head})
    if not dataset.folds:
        model = model.knowing(dataset, ["val"] * (job.val is not None), "Patch head")
        return Candidate("probe", path.name, model, validate(setup, model))
    logits = np.zeros((len(fold), job.target.outputs), np.float32)
    for number in np.unique(fold[fold >= 0]):
        patches = model.known[split].logits[fold == number]
        logits[fold == number] = patch_probe.pooled_logits(others[number], patches)
    return Candidate("probe", path.name, model, judged(setup, logits[fold >= 0]), fold_heads=others)


def _penalties(setup: Setup) -> Sequence[float]:
    """Those to choose from. A refit without folds repeats its source's."""
    source = setup.inputs.get("refit_of")
    return [source.get("c", USUAL_C)] if source and not setup.dataset.folds else SEARCHED_C


def _folded_probes(
    setup: Setup, features: np.ndarray, truths: np.ndarray
) -> dict[float, FoldedProbe]:
    job, dataset = setup.job, setup.dataset
    train, fold = (features, truths), dataset.rows["train"]["fold"]
    return {
        c: folded_probe(job.target, train, fold, dataset.folds, c, job.balanced)
        for c in _penalties(setup)
    }


def _probe_rows(setup: Setup) -> np.ndarray:
    """Of more than `train.probe_images`, each class keeps its share, and at least one image."""
    train, labels = setup.config.train, setup.job.feed.source.labels
    if train.probe_only or setup.dataset.folds or not 0 < train.probe_images < len(labels):
        return np.arange(len(labels))
    order, rank = ranked_in_class(labels, setup.dataset.contents[setup.config.data.train_split])
    share = rank / np.bincount(labels)[labels[order]]
    return np.sort(order[np.argsort(share, kind="stable")[: train.probe_images]])
