"""Fits a run's candidates again without each fold, and selects by what those predict."""

import dataclasses
import logging
import shutil
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pib_jax.config.build import updated
from pib_jax.config.keys import KEYS
from pib_jax.config.presets import AS_PROBE
from pib_jax.data.table import FOLDS
from pib_jax.engine import hosts
from pib_jax.engine.model import Predictions
from pib_jax.evaluation import centres
from pib_jax.evaluation.foreign import Viewer
from pib_jax.evaluation.out_of_fold import unflattered
from pib_jax.evaluation.probe import best_penalty
from pib_jax.pipeline import assemble, candidates
from pib_jax.pipeline.fitted import Candidate, judged
from pib_jax.pipeline.inherit import with_inherited_weights
from pib_jax.pipeline.prepare import Setup
from pib_jax.store import weights as stored
from pib_jax.store.checkpoints import fitted, named
from pib_jax.store.folds import OutOfFold, folder_of
from pib_jax.store.result import PROBE_FILE, TUNED_FILE
from pib_jax.store.run_folder import RunFolder
from pib_jax.store.tracking import Callback
from pib_jax.targets import Scores

logger = logging.getLogger(__name__)


class _Folded(NamedTuple):
    """One candidate, as it was fitted without each fold."""

    file: str  # In each fold's folder.
    models: list[Viewer]
    seen: Predictions  # Each image, by the model that lacked it.


def fit_and_select(
    setup: Setup, callbacks: Sequence[Callback]
) -> tuple[dict[str, Candidate], Candidate, OutOfFold]:
    """The candidates, which have learnt from all images; the winner; and its predictions."""
    with hosts.all_hosts_or_none():
        folds = [_without(setup, fold) for fold in range(setup.dataset.folds)]
    found = candidates.fit_untuned(setup)
    # All that `train.init_from` gives is stored before the long work, so that run may then go.
    makers = {"parent": candidates.parent_probe, "start": candidates.starting_model}
    twins = [{name: makers[name](one) for name in found if name in makers} for one in folds]
    if candidates.tunes(setup):
        found["tuned"] = candidates.tune(setup, callbacks, found)
        for one, others in zip(folds, twins, strict=True):
            others["tuned"] = _tuned(one, others, found["tuned"])
    folded = {name: _predicted(setup, found, name, twins) for name in found if found[name].competes}
    for name in folded.keys() - {"probe", "patches"}:
        validation = judged(setup, folded[name].seen.logits)
        found[name] = dataclasses.replace(found[name], validation=validation)
    best = candidates.select([*found.values()])
    name = next(name for name, one in found.items() if one is best)
    found[name] = dataclasses.replace(best, validation=(scores := _unflattered(setup, found, best)))
    if (lucky := best.validation) and scores.merit < lucky.merit and scores.shown != lucky.shown:
        logger.info(
            "Corrected for picking the best of several models, the score is %s.", scores.shown
        )
    return found, found[name], _record(setup, folded[name], scores)


def _without(setup: Setup, fold: int) -> Setup:
    """The same training, for as many passes over the images of the other folds."""
    config, dataset = setup.config, setup.dataset
    rows = np.flatnonzero(dataset.rows["train"]["fold"] != fold)
    if steps := config.train.steps:
        steps = max(round(steps * len(rows) / dataset.sizes["train"]), 1)
    config = updated(config, {"train.steps": steps} | (AS_PROBE if config.train.probe_only else {}))
    (folder := RunFolder(folder_of(setup.folder.path, fold))).path.mkdir(
        parents=True, exist_ok=True
    )
    job = assemble.build_job(config, setup.job.engine, dataset, setup.job.target, rows)
    job = with_inherited_weights(job, config, folder, dataset, fold)
    job = dataclasses.replace(job, title=f"Fold {fold + 1} of {dataset.folds}")
    return dataclasses.replace(setup, config=config, folder=folder, job=job)


def _tuned(fold: Setup, untuned: Mapping[str, Candidate], whole: Candidate) -> Candidate:
    """Once it has finished, only its weights are kept."""
    path = fold.folder.path / TUNED_FILE
    if hosts.true_on_all_hosts(path.is_file()):
        weights = fitted(stored.load(path)["arrays"], whole.model.trainable, path)
    else:
        weights = candidates.tune(fold, (), untuned).model.trainable
        with hosts.all_hosts_or_none():  # No host reads the checkpoint after this.
            if hosts.is_primary():
                stored.save(path, named(weights))
    if hosts.is_primary():
        shutil.rmtree(fold.folder.checkpoints, ignore_errors=True)
    return Candidate("tuned", path.name, dataclasses.replace(whole.model, trainable=weights), None)


def _predicted(
    setup: Setup,
    found: Mapping[str, Candidate],
    name: str,
    twins: Sequence[Mapping[str, Candidate]],
) -> _Folded:
    whole, fold = found[name], setup.dataset.rows["train"]["fold"]
    if whole.fold_heads:
        file, weights = whole.file, [{"head": head} for head in whole.fold_heads]
    else:
        file, weights = twins[0][name].file, [one[name].model.trainable for one in twins]
    model, probe = whole.model, found.get("probe", whole).model
    model = probe if probe.engine.model == model.engine.model else model  # It has the features.
    models = [dataclasses.replace(model, trainable=one) for one in weights]
    held = {number: np.flatnonzero(fold == number) for number in np.unique(fold[fold >= 0])}
    seen = Predictions.joined(
        models[number].view_all(setup.dataset, "train", "Cross-validation", rows)
        for number, rows in held.items()
    )
    order = np.argsort(np.concatenate([*held.values()]))
    return _Folded(file, models, Predictions(*(column[order] for column in seen)))


def _unflattered(setup: Setup, found: Mapping[str, Candidate], winner: Candidate) -> Scores:
    options = {name: one.validation for name, one in found.items() if one.competes}
    probes = found["probe"].by_penalty if "probe" in options else {}

    def choose(among: np.ndarray) -> Scores:
        chosen = options | ({"probe": probes[best_penalty(probes, among)]} if probes else {})
        rivals = [
            (dataclasses.replace(found[name], validation=scores.among(among)), scores)
            for name, scores in chosen.items()
            if scores
        ]
        best = candidates.select([rival for rival, _ in rivals], say=lambda *_: None)
        return next(scores for rival, scores in rivals if rival is best)

    assert winner.validation
    return unflattered(winner.validation, setup.dataset.rows[FOLDS]["fold"], choose)


def _record(setup: Setup, winner: _Folded, scores: Scores) -> OutOfFold:
    """Each fold's model also tells how far its held-out images lie from those that it learnt."""
    dataset, seen = setup.dataset, winner.seen
    most = setup.config.train.feature_bank or KEYS["train.feature_bank"].default
    far = np.full(len(seen.labels), np.nan, np.float32)
    for number, model in enumerate(winner.models):
        learnt = np.flatnonzero(dataset.rows["train"]["fold"] != number)
        held = dataset.rows[FOLDS]["fold"] == number
        if summary := model.build_bank(dataset, "train", most, learnt).summary:
            far[held] = np.maximum(centres.distances(summary, seen.features[held]), 0)
        if winner.file == PROBE_FILE and hosts.is_primary():  # The others are stored already.
            stored.save(folder_of(setup.folder.path, number) / PROBE_FILE, named(model.trainable))
    models = [(winner.file, model.digest) for model in winner.models]
    return OutOfFold(scores.logits, far, seen.labels, models)
