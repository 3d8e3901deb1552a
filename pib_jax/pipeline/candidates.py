"""The models that a run fits, and the one rule that selects among them."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from pib_jax.engine import hosts
from pib_jax.evaluation.foreign import Viewer
from pib_jax.evaluation.probe import USUAL_C
from pib_jax.pipeline import probes
from pib_jax.pipeline.fitted import Candidate, validate
from pib_jax.pipeline.prepare import Setup
from pib_jax.store import weights as stored
from pib_jax.store.checkpoints import fitted, named
from pib_jax.store.result import PARENT_FILE, PATCH_FILE, PROBE_FILE, START_FILE
from pib_jax.store.tracking import Callback
from pib_jax.targets import Scores
from pib_jax.train import loop, untuned
from pib_jax.train.initial import blank_trainable, initial_trainable

logger = logging.getLogger(__name__)

_SURE = 0.05  # The p-value below which a lead settles the matter.


def fit_all(setup: Setup, callbacks: Sequence[Callback]) -> dict[str, Candidate]:
    """By name, from the least tuned to the most. Each is stored, so a resume fits none twice."""
    found = fit_untuned(setup)
    return found | {"tuned": tune(setup, callbacks, found)} if tunes(setup) else found


def fit_untuned(setup: Setup) -> dict[str, Candidate]:
    train, job = setup.config.train, setup.job
    found = {}
    if job.parent and job.parent.is_probe and _parent_competes(setup):
        found["parent"] = parent_probe(setup)  # Fresh prompts would change its answers.
    if train.probe_only:
        return found | {"probe": probes.probe(setup, PROBE_FILE)} | _patch_probe(setup)
    if train.probe and job.engine.model.adapts_backbone and setup.scored_split:
        with loop.compiling(job) if _can_compile_ahead(setup) else contextlib.nullcontext():
            found["probe"] = dataclasses.replace(
                probes.probe(setup, PROBE_FILE), competes=train.keep_probe
            )
    found |= _patch_probe(setup)
    if train.init_from or setup.config.model.head_init == "probe":  # Then it is a model already.
        found["start"] = starting_model(setup)
    return found


def _patch_probe(setup: Setup) -> dict[str, Candidate]:
    """It is only ever a rival, so it needs images that can choose."""
    competes = PATCH_FILE in setup.probes and setup.validates
    return {"patches": probes.probe(setup, PATCH_FILE)} if competes else {}


def tunes(setup: Setup) -> bool:
    source = setup.inputs.get("refit_of")
    return not (setup.config.train.probe_only or (source and source["candidate"] == "start"))


def select(candidates: Sequence[Candidate], say: Callable[..., None] = logger.info) -> Candidate:
    """The most tuned one, unless a simpler one does better on the validation images."""
    *simpler, winner = (candidate for candidate in candidates if candidate.competes)
    for rival in reversed(simpler):
        ours, theirs = winner.validation, rival.validation
        if not (ours and theirs) or theirs.merit < ours.merit:
            continue
        lead = f"{theirs.shown} against {ours.shown}"
        if theirs.merit == ours.merit:  # The start is epoch 0, and such a tie goes by the loss.
            is_start = rival.name == "start" or rival.is_parent
            winner = rival if is_start and theirs.judged_loss <= ours.judged_loss else winner
        elif not rival.is_parent and leads_by_luck(theirs, ours):
            say(
                "The lead of %s, %s, could be chance. Keeping %s, whose loss is lower: %.3f "
                "against %.3f.",
                *(rival.title, lead, winner.title),
                *(ours.calibrated_loss, theirs.calibrated_loss),
            )
        else:
            say("Keeping %s: %s.", rival.title, lead)
            winner = rival
    return winner


def leads_by_luck(leader: Scores, other: Scores) -> bool:
    """A count of right answers turns on a few close calls, and the loss weighs every image.

    With small classes almost any lead is within chance, so a balanced score is taken as it stands,
    unless it leads by less than an average image is worth.
    """
    if leader.balanced and (leader.merit - other.merit) * len(leader.judged.labels) >= 100:
        return False
    return other.calibrated_loss < leader.calibrated_loss and other.against(leader).p_value >= _SURE


def _can_compile_ahead(setup: Setup) -> bool:
    """Whether the probe has yet to be fitted, and the step's arguments are already known."""
    stored_probe = (setup.folder.path / PROBE_FILE).is_file()
    alone = setup.job.engine.devices.shard == (0, 1)
    return alone and not stored_probe and not setup.job.spec.rules.divisors


def _start_may_win(setup: Setup) -> bool:
    """A refit has no choice left to make."""
    return setup.job.schedule.keep_best or bool(
        setup.dataset.folds and "refit_of" not in setup.inputs
    )


def _parent_competes(setup: Setup) -> bool:
    """Not if it lacks a class that no validation image could show it to lack."""
    job, dataset = setup.job, setup.dataset
    if not (_start_may_win(setup) and setup.validates):
        return False
    if not job.target.has_classes:  # A label that it lacks shows in every image's score.
        return len(job.parent.lacks if job.parent else []) < job.target.outputs
    counted = slice(None) if job.criterion.counted is None else job.criterion.counted
    lacks = np.intersect1d(job.parent.lacks if job.parent else [], dataset.splits["train"].labels)
    return bool(np.isin(lacks, dataset.splits[dataset.validation].labels[counted]).all())


def parent_probe(setup: Setup) -> Candidate:
    job, path = setup.job, setup.folder.path / PARENT_FILE
    bare, blank = job.engine.bare()
    is_stored = hosts.true_on_all_hosts(path.is_file())
    weights = fitted(
        stored.load(path)["arrays"] if is_stored else dict(job.start.inherited), blank, path
    )
    if hosts.is_primary() and not is_stored:
        stored.save(path, named(weights), parent=job.parent)
    model = Viewer(job.target, bare, job.loading, weights, setup.keeps_images)
    return Candidate("probe", path.name, model, validate(setup, model), is_parent=True)


def starting_model(setup: Setup) -> Candidate:
    """The weights that tuning starts from: another run's, or a probe as the head, or both."""
    job, path = setup.job, setup.folder.path / START_FILE
    if hosts.true_on_all_hosts(path.is_file()):
        blank = blank_trainable(job.engine.model, job.start)
        weights = fitted(stored.load(path)["arrays"], blank, path)
    else:
        weights = initial_trainable(job.engine, job.loading, job.start, job.feed.source)
        if setup.config.model.head_init == "probe":
            images = job.loading.batches(job.feed.source, "Linear probe")
            weights = loop.with_solved_head(job, weights, USUAL_C, images)
        if hosts.is_primary():
            stored.save(path, named(weights), parent=job.parent)
    model = Viewer(job.target, job.engine, job.loading, weights, setup.keeps_images)
    is_parent = bool(job.parent) and setup.config.model.head_init != "probe"
    competes = not tunes(setup) or (_parent_competes(setup) if is_parent else _start_may_win(setup))
    validation = validate(setup, model) if competes else None
    return Candidate("start", path.name, model, validation, competes, is_parent=is_parent)


def tune(
    setup: Setup, callbacks: Sequence[Callback], untuned_ones: Mapping[str, Candidate]
) -> Candidate:
    job = setup.job
    start = untuned_ones["start"].model.trainable if "start" in untuned_ones else None
    if job.spec.terms and job.spec.rules.divisors:
        divisors = untuned.divisors(job.spec, job.hyper, job.engine, job.feed)
        job = dataclasses.replace(job, hyper=job.hyper._replace(divisors=divisors))
    outcome = loop.fit(job, setup.folder, callbacks, start)
    model = Viewer(job.target, job.engine, job.loading, outcome.selected, setup.keeps_images)
    validation = validate(setup, model, outcome.validation)
    return Candidate("tuned", setup.folder.checkpoints.name, model, validation, outcome=outcome)
