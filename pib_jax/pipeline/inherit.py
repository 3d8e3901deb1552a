"""`train.init_from`: the weights of a finished run, as the start of a new one."""

import dataclasses
import logging
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from pib_jax.data.benchmarks.tasks import TASKS
from pib_jax.data.dataset import Dataset, Listing
from pib_jax.data.readers.text import ClassMatcher, whole_number
from pib_jax.engine.model import Engine
from pib_jax.errors import UserError
from pib_jax.evaluation import leaks
from pib_jax.pipeline.assemble import build_criterion
from pib_jax.pipeline.seen import seen_in
from pib_jax.store import folds
from pib_jax.store import weights as stored
from pib_jax.store.checkpoints import named
from pib_jax.store.result import PARENT_FILE, PROBE_FILE, START_FILE
from pib_jax.store.run_folder import RunFolder
from pib_jax.structs import Tree
from pib_jax.targets import Target, stored_target
from pib_jax.train.initial import Parent, blank_trainable
from pib_jax.train.loop import Job

logger = logging.getLogger(__name__)


def as_numbers(data: Dataset | Listing, source: str, count: int) -> tuple[str, ...] | None:
    """The number of each class, among an imported model's `count`. None if it cannot be told."""
    if source not in TASKS and all(whole_number(name) is not None for name in data.classes):
        return data.classes
    if len(data.classes) != count:
        return None
    # The authors' code sorts folders as plain text: a10 before a2.
    order = sorted(data.classes) if data.variant == "folders" else list(data.classes)
    logger.info("Class 0 is taken to be %r, class 1 %r, and so on.", *order[:2])
    return tuple(str(order.index(name)) for name in data.classes)


def with_inherited_weights(
    job: Job, config: ConfigDict, folder: RunFolder, dataset: Dataset, fold: int | None = None
) -> Job:
    """A run that has stored its starting weights needs the other run no more.

    The job of a `fold` starts from the other run's model that lacked the same fold.
    """
    compares = job.val is not None or (dataset.folds and not config.train.refit_of)
    if not config.train.init_from or (config.train.probe_only and not compares):
        return job
    if (folder.path / (PARENT_FILE if config.train.probe_only else START_FILE)).is_file():
        parent = _stored_parent(folder)
    elif config.train.probe_only and (folder.path / PROBE_FILE).is_file():
        return job
    else:
        source = RunFolder(config.train.init_from)
        is_probe = source.result()["model"]["candidate"] == "probe"
        if config.train.probe_only and not is_probe:  # A probe has no place for tuned weights.
            return job
        blank = blank_trainable(job.engine.model, job.start)
        weights, lacks = _inherited_weights(source, job.engine, blank, dataset, job.target, fold)
        if fold is None:
            _announce(source, job.target, len(lacks), bool(config.train.refit_of))
        parent = Parent(is_probe, lacks, _learnt(source, dataset))
        job = dataclasses.replace(job, start=job.start._replace(inherited=weights))
    criterion = build_criterion(config, dataset, parent.learnt if parent else ())
    return dataclasses.replace(job, parent=parent, criterion=criterion)


def _announce(source: RunFolder, target: Target[Any], new: int, refit: bool) -> None:
    say, count = logger.info if new < target.outputs else logger.warning, target.outputs
    knows = f", which knows {count - new} of these {count} classes" * (not target.is_amount)
    say("Starting from %s%s.", source.path, knows)
    if source.thresholds()["operating_point"] and not refit:
        logger.warning("Its operating point is not inherited. Ask again with `pib threshold`.")


def own_leaks(folder: RunFolder, dataset: Dataset, split: str, trained: str) -> leaks.Leaks:
    """In a split of a run's own data, once it has fitted its candidates."""
    inherited = leaks.seen_before(dataset, split, folder.images.seen())
    if split == "val" and (parent := _stored_parent(folder)):
        inherited[parent.learnt] = True
    return leaks.in_own_split(dataset, split, trained, inherited)


def _stored_parent(folder: RunFolder) -> Parent | None:
    files = [path for name in (PARENT_FILE, START_FILE) if (path := folder.path / name).is_file()]
    notes = stored.load(files[0]).get("parent") if files else None
    return Parent(*notes) if notes else None


def _learnt(source: RunFolder, dataset: Dataset) -> list[int]:
    """Validating on the same images again is no leak."""
    if "val" not in dataset.splits:
        return []
    trained = seen_in(dataset, source, source.images.trained_on()).digests
    return np.flatnonzero(leaks.kin_of(dataset, "val", trained)).tolist()


def _inherited_weights(
    source: RunFolder,
    engine: Engine,
    blank: Tree,
    dataset: Dataset,
    target: Target[Any],
    fold: int | None,
) -> tuple[dict[str, np.ndarray], list[int]]:
    """By their names in a checkpoint; and the classes that are new to them.

    The new run may add parts, but must have all of the old.
    """
    result, wanted = source.result(), named(blank)
    if result["backbone"]["fingerprint"] != engine.backbone.fingerprint:
        raise UserError(
            f"train.init_from: {source.path} was trained on another backbone, "
            f"{result['backbone']['name']}. Leave model.backbone unset."
        )
    if (
        blocks := source.model_settings()["model.blocks"]
    ) and blocks != engine.model.architecture.depth:
        raise UserError(
            f"train.init_from: {source.path} uses {blocks} blocks. Leave model.blocks unset."
        )
    if fold is not None and result.get("folds") == dataset.folds:
        weights = folds.weights_without(source.path, fold)
    else:
        weights = source.model_weights()
    if len(weights.get("gates", ())) != len(wanted.get("gates", ())):
        weights.pop("gates", None)  # They weigh the losses, and are no part of the model.
    names, theirs = target.names, stored_target(result)
    if "imported_from" in result:
        names = as_numbers(dataset, dataset.name, len(result["classes"])) or names
    known = [*map(ClassMatcher(result["classes"]), names)]
    if not target.answers_like(theirs) or result.get("patch_head", False) != engine.model.by_patch:
        known = [None] * len(names)  # The old head's outputs mean something else.
    lacks = [label for label, old in enumerate(known) if old is None]
    matched = len(known) - len(lacks)
    is_linear = not (engine.model.head or source.settings()["model.head_type"])
    is_linear |= not engine.model.head and result["model"]["candidate"] == "probe"
    same = known == [*range(len(result["classes"]))] and result["model"]["candidate"] != "probe"
    if not (is_linear or same):
        raise UserError(
            f"train.init_from: with model.head_type, {source.path} must have kept the same head, "
            "for the same classes."
        )
    for name in ("head-kernel", "head-bias") * is_linear:
        # A new class starts at the mean logit, so that it changes none of the old answers.
        mean = bool(matched) * weights[name].mean(axis=-1, keepdims=True)
        columns = np.concatenate([weights[name], mean], axis=-1)
        weights[name] = columns[..., [-1 if old is None else old for old in known]]
    for name, old in weights.items():
        if name not in wanted or wanted[name].shape != old.shape:
            here = f"the shape {wanted[name].shape}" if name in wanted else "no place for it"
            raise UserError(
                f"train.init_from: {source.path} has {name} of shape {old.shape}, and this run has "
                f"{here}. Leave the method and the model's sizes unset, and it takes that run's."
            )
    return weights, lacks
