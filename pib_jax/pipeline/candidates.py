"""The models that a run fits, and the one rule that selects among them."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from pib_jax.data.shots import ranked_in_class
from pib_jax.engine import hosts
from pib_jax.evaluation.foreign import Viewer
from pib_jax.evaluation.out_of_fold import FoldedProbe, folded_probe
from pib_jax.evaluation.probe import SEARCHED_C, USUAL_C, best_penalty, choose_probe
from pib_jax.pipeline.prepare import Setup
from pib_jax.store import weights as stored
from pib_jax.store.checkpoints import fitted, named
from pib_jax.store.headline import SPLIT_NAMES
from pib_jax.store.result import PARENT_FILE, PROBE_FILE, START_FILE
from pib_jax.store.tracking import Callback
from pib_jax.structs import Tree
from pib_jax.targets import Scores
from pib_jax.train import loop, untuned
from pib_jax.train.initial import blank_trainable, initial_trainable

logger = logging.getLogger(__name__)

_SURE = 0.05  # The p-value below which a lead settles the matter.
_TITLES = {"probe": "the linear probe", "start": "the starting model", "tuned": "the tuned model"}


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A model that the run may keep. It has not met the test split."""

    name: str  # A key of `_TITLES`.
    file: str  # In the run's folder, with its weights.
    model: Viewer
    validation: Scores | None
    competes: bool = True  # Or else it is only there to compare with.
    c: float | None = None  # A probe's inverse L2 weight.
    # Under cross-validation, a probe's head without each fold, and its scores for each `c`.
    fold_heads: Sequence[Tree] = ()
    by_penalty: Mapping[float, Scores] = dataclasses.field(default_factory=dict)
    outcome: loop.Outcome | None = None  # Of tuning.
    is_parent: bool = False  # Whether these are the weights of `train.init_from`.

    @property
    def merit(self) -> float | None:
        return self.validation.merit if self.validation else None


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
        return found | {"probe": _probe(setup)}
    if train.probe and job.engine.model.adapts_backbone and setup.scored_split:
        with loop.compiling(job) if _can_compile_ahead(setup) else contextlib.nullcontext():
            found["probe"] = dataclasses.replace(_probe(setup), competes=train.keep_probe)
    if train.init_from or setup.config.model.head_init == "probe":  # Then it is a model already.
        found["start"] = starting_model(setup)
    return found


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
        lead = f"{theirs.merit:.1f}% against {ours.merit:.1f}%"
        if theirs.merit == ours.merit:  # The start is epoch 0, and such a tie goes by the loss.
            is_start = rival.name == "start" or rival.is_parent
            winner = rival if is_start and theirs.judged_loss <= ours.judged_loss else winner
        elif not rival.is_parent and leads_by_luck(theirs, ours):
            say(
                "The lead of %s, %s, could be luck. Keeping %s, whose loss is lower: %.3f "
                "against %.3f.",
                *(_TITLES[rival.name], lead, _TITLES[winner.name]),
                *(ours.calibrated_loss, theirs.calibrated_loss),
            )
        else:
            say("Keeping %s: %s.", _TITLES["start" if rival.is_parent else rival.name], lead)
            winner = rival
    return winner


def leads_by_luck(leader: Scores, other: Scores) -> bool:
    """A count of right answers turns on a few close calls, and the loss weighs every image.

    With small classes almost any lead is within chance, so a balanced score is taken as it stands.
    """
    if leader.balanced:
        return False
    return other.calibrated_loss < leader.calibrated_loss and other.against(leader).p_value >= _SURE


def _can_compile_ahead(setup: Setup) -> bool:
    """Whether the probe has yet to be fitted, and the step's arguments are already known."""
    stored_probe = (setup.folder.path / PROBE_FILE).is_file()
    alone = setup.job.engine.devices.shard == (0, 1)
    return alone and not stored_probe and not setup.job.spec.rules.divisors


def _probe(setup: Setup) -> Candidate:
    """A linear probe on the untouched backbone. Its features also serve its scores and its bank."""
    job, dataset, split = setup.job, setup.dataset, setup.config.data.train_split
    engine, loading = setup.for_probe
    bare, blank = engine.bare()
    model = Viewer(job.target, bare, loading, blank, setup.keeps_images)
    wanted = [split] if dataset.folds else ["val"] * (job.val is not None)
    known = {name: model.view_all(dataset, name, "Linear probe") for name in wanted}
    model, path = dataclasses.replace(model, known=known), setup.folder.path / PROBE_FILE
    folded = _folded_probes(setup, known[split].features) if dataset.folds else {}
    scores = {c: judged(setup, one.logits) for c, one in folded.items()}
    if hosts.true_on_all_hosts(path.is_file()):
        record = stored.load(path)
        c, weights = record["c"], fitted(record["arrays"], blank, path)
    else:
        rows = _probe_rows(setup)
        seen = model.view_all(dataset, split, "Linear probe", rows)
        known = known | ({split: seen} if len(rows) == len(job.feed.source) else {})
        train = seen.features, job.feed.source.labels[rows]
        if job.val is not None:
            val = known["val"].features, job.val.labels
            c, head = choose_probe(job.target, train, val, job.balanced, job.criterion)
        else:
            c = best_penalty(scores) if scores else _penalties(setup)[0]
            head = job.target.fit_head(*train, c, job.balanced)
        weights = {"head": head}
        if hosts.is_primary():
            stored.save(path, named(weights), c=c)
    model = dataclasses.replace(model, trainable=weights, known=known)
    validation = scores[c] if scores else _validate(setup, model)
    if validation:
        where = SPLIT_NAMES[dataset.validation]
        logger.info("A linear probe scores %.1f%% on the %s images.", validation.merit, where)
    heads = folded[c].heads if folded else ()
    return Candidate(
        "probe", path.name, model, validation, c=c, fold_heads=heads, by_penalty=scores
    )


def _penalties(setup: Setup) -> Sequence[float]:
    """Those to choose from. A refit without folds repeats its source's."""
    source = setup.inputs.get("refit_of")
    return [source.get("c", USUAL_C)] if source and not setup.dataset.folds else SEARCHED_C


def _folded_probes(setup: Setup, features: np.ndarray) -> dict[float, FoldedProbe]:
    job, dataset = setup.job, setup.dataset
    train, fold = (features, job.feed.source.labels), dataset.rows["train"]["fold"]
    return {
        c: folded_probe(job.target, train, fold, dataset.folds, c, job.balanced)
        for c in _penalties(setup)
    }


def judged(setup: Setup, logits: np.ndarray) -> Scores:
    """Of the images that choose the model."""
    dataset, split = setup.dataset, setup.dataset.validation
    scores = setup.job.target.score(logits, dataset.splits[split].labels, dataset.groups(split))
    return setup.job.criterion(dataclasses.replace(scores, folds=dataset.folds))


def _probe_rows(setup: Setup) -> np.ndarray:
    """Of more than `train.probe_images`, each class keeps its share, and at least one image."""
    train, labels = setup.config.train, setup.job.feed.source.labels
    if train.probe_only or setup.dataset.folds or not 0 < train.probe_images < len(labels):
        return np.arange(len(labels))
    order, rank = ranked_in_class(labels, setup.dataset.contents[setup.config.data.train_split])
    share = rank / np.bincount(labels)[labels[order]]
    return np.sort(order[np.argsort(share, kind="stable")[: train.probe_images]])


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
    return Candidate("probe", path.name, model, _validate(setup, model), is_parent=True)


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
    validation = _validate(setup, model) if competes else None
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
    validation = _validate(setup, model, outcome.validation)
    return Candidate("tuned", setup.folder.checkpoints.name, model, validation, outcome=outcome)


def _validate(setup: Setup, model: Viewer, known: Scores | None = None) -> Scores | None:
    if setup.job.val is None:
        return None
    return judged(setup, (known or model.score(setup.dataset, "val", "Validation")).logits)
