"""`train.init_from`: the weights of a finished run, as the start of a new one."""

import dataclasses
import logging

import numpy as np
from ml_collections import ConfigDict

from pib_jax.data.benchmarks.tasks import TASKS
from pib_jax.data.dataset import Dataset, Listing
from pib_jax.data.readers.text import ClassMatcher, whole_number
from pib_jax.engine.model import Engine
from pib_jax.errors import UserError
from pib_jax.pipeline.data import warn_of_seen_images
from pib_jax.store.checkpoints import named
from pib_jax.store.run_folder import RunFolder
from pib_jax.structs import Tree
from pib_jax.train.initial import blank_trainable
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
    job: Job, config: ConfigDict, folder: RunFolder, dataset: Dataset
) -> Job:
    """A run that has stored its starting weights needs the other run no more."""
    wanted = config.train.init_from and not config.train.probe_only
    if not wanted or (folder.path / "start.safetensors").is_file():
        return job
    source, blank = RunFolder(config.train.init_from), blank_trainable(job.engine.model, job.start)
    weights = _inherited_weights(source, job.engine, blank, dataset)
    if source.thresholds()["operating_point"] and not config.train.refit_of:
        logger.warning("Its operating point is not inherited. Ask again with `pib threshold`.")
    return dataclasses.replace(job, start=job.start._replace(inherited=weights))


def _inherited_weights(
    source: RunFolder, engine: Engine, blank: Tree, dataset: Dataset
) -> dict[str, np.ndarray]:
    """By their names in a checkpoint. The new run may add parts, but must have all of the old."""
    result, wanted = source.result(), named(blank)
    if result["backbone"]["fingerprint"] != engine.backbone.fingerprint:
        raise UserError(
            f"train.init_from: {source.path} was trained on another backbone, "
            f"{result['backbone']['name']}. Leave model.backbone unset."
        )
    if (blocks := source.settings()["model.blocks"]) and blocks != engine.model.architecture.depth:
        raise UserError(
            f"train.init_from: {source.path} uses {blocks} blocks. Leave model.blocks unset."
        )
    weights = source.model_weights()
    if len(weights.get("gates", ())) != len(wanted.get("gates", ())):
        weights.pop("gates", None)  # They weigh the losses, and are no part of the model.
    names = dataset.classes
    if "imported_from" in result:
        names = as_numbers(dataset, dataset.name, len(result["classes"])) or names
    known = [*map(ClassMatcher(result["classes"]), names)]
    for name in ("head-kernel", "head-bias"):
        with_zeros = np.concatenate([weights[name], 0 * weights[name][..., :1]], axis=-1)
        weights[name] = with_zeros[..., [-1 if old is None else old for old in known]]
    for name, old in weights.items():
        if name not in wanted or wanted[name].shape != old.shape:
            here = f"the shape {wanted[name].shape}" if name in wanted else "no place for it"
            raise UserError(
                f"train.init_from: {source.path} has {name} of shape {old.shape}, and this run has "
                f"{here}. Leave the method and the model's sizes unset, and it takes that run's."
            )
    matched = sum(old is not None for old in known)
    say = logger.info if matched else logger.warning
    say("Starting from %s, which knows %d of these %d classes.", source.path, matched, len(known))
    warn_of_seen_images(source, dataset)
    return weights
