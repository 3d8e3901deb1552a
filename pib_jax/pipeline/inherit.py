"""`train.init_from`: the weights of a finished run, as the start of a new one."""

import logging

import numpy as np

from pib_jax.data.benchmarks.tasks import TASKS
from pib_jax.data.dataset import Dataset, Listing
from pib_jax.data.readers.text import ClassMatcher, whole_number
from pib_jax.engine.model import Engine
from pib_jax.errors import UserError
from pib_jax.pipeline.data import warn_of_seen_images
from pib_jax.store.checkpoints import Checkpoints, named
from pib_jax.store.run_folder import RunFolder
from pib_jax.structs import Tree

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


def kept_weights(run: RunFolder) -> dict[str, np.ndarray]:
    """A finished run's model, by the names in a checkpoint."""
    if head := run.kept_probe():
        return named({"head": head})
    if not run.checkpoints.is_dir():
        raise UserError(f"{run.checkpoints} is missing. Copy the whole run folder.")
    with Checkpoints(run.checkpoints, read_only=True) as checkpoints:
        return checkpoints.selected_by_name()


def inherited_weights(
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
    weights = kept_weights(source)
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
