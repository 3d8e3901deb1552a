"""What a user asked for: its config, its folder, its data, and whether it is already done.

Imports no JAX, so that a mistake or a finished run is answered at once.
"""

import dataclasses
import hashlib
import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from pib_jax.config.build import build_config, flatten, open_keys, updated
from pib_jax.config.keys import KEYS, check_setting
from pib_jax.config.presets import Settings
from pib_jax.data import catalog, preparation, reading
from pib_jax.data.dataset import Dataset, Listing
from pib_jax.data.folds import pooled, with_fold
from pib_jax.data.shots import with_shots
from pib_jax.data.sources.arrays import IN_MEMORY
from pib_jax.data.splits import EarlierSplit, held_out_share, read_record
from pib_jax.data.tasks import TASKS, canonical_source
from pib_jax.errors import UserError
from pib_jax.models.weights import locate
from pib_jax.records.result import Inputs, Result
from pib_jax.records.run_folder import RunFolder, defining

logger = logging.getLogger(__name__)

_DATA_KEYS = (
    *("source", "root", "split_seed", "val_fraction", "test_fraction", "skip_unreadable"),
    *reading.KEYS,
)
_SHAPING_KEYS = (
    *("data.image_size", "model.backbone", "model.heads", "model.pixel_mean", "model.pixel_std"),
    *("model.prompt_length", "model.prompt_lengths", "model.prompt_layers", "model.prompt_depth"),
    *("model.blocks", "model.mean_token", "data.pixel_range"),
)
_METHOD_KEYS = ("model.prompts", "model.peft", "model.prompt_transform", "model.train_backbone")
_NAMED_CLASSES = 3  # How many of those that came or went a message names.


def run_config(given: Mapping[str, Any]) -> ConfigDict:
    """The checked config, with task aliases replaced and local paths made absolute."""
    given = {name: check_setting(name, value) for name, value in given.items()}
    if source := given.get("data.source"):
        given["data.source"] = canonical_source(source)
    if source := given.get("train.init_from"):
        given = (
            _inherited(RunFolder(source), given) | given | {"train.init_from": _absolute(source)}
        )
    config = build_config(given)
    config.data.other_tests = tuple(
        _absolute(name) if _is_path(source) else name
        for name, source in other_tests(config.data.other_tests, config.data.source).items()
    )
    if config.data.root:
        config.data.root = _absolute(config.data.root)
    if config.data.group.lower().endswith(".csv"):
        config.data.group = _absolute(config.data.group)
    reading_of(config)  # It checks the keys.
    if _is_path(config.data.source):
        config.data.source = _absolute(config.data.source)
    if config.model.backbone and locate.is_path(config.model.backbone):
        config.model.backbone = _absolute(config.model.backbone)
    return config


def _is_path(source: str) -> bool:
    named = source in catalog.BUILT_IN or source in TASKS
    return not named and os.path.exists(os.path.expanduser(source))  # noqa: PTH110, PTH111 (never raise)


def other_tests(names: Sequence[str], task: str) -> dict[str, str]:
    """The source of each of `data.other_tests`, for this `data.source`."""
    return {name: name.replace("{task}", Path(task).name) for name in names}


def _inherited(source: RunFolder, given: Settings) -> Settings:
    """The settings that shape the model of the run that a new one starts from."""
    source.require_finished()
    old = source.settings()
    shaping = [name for name in old if name.startswith("peft.") or name in _SHAPING_KEYS]
    if given.get("method", old["method"]) == old["method"]:
        shaping += ["method", *_METHOD_KEYS]
    return {name: old[name] for name in shaping} | {"model.head_init": "zero"}


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def default_workdir(config: ConfigDict) -> Path:
    """Never change these names: the same command finds its run by them."""
    changed = {k: v for k, v in defining(flatten(config)).items() if v != KEYS[k].default}
    changed |= dict.fromkeys(config.auto, "auto")
    digest = hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()[:8]
    backbone = changed.get("model.backbone", config.model.backbone)
    parts = Path(config.data.source).stem, config.method, Path(backbone).stem
    name = "-".join(re.sub(r"[^\w.]+", "_", part)[:40] for part in parts)
    return Path("runs") / f"{name}-seed{config.seed}-{digest}"


def locate_run(
    given: Mapping[str, Any], workdir: Path | str | None
) -> tuple[ConfigDict, RunFolder]:
    """A run's config and folder. One that has started keeps its edition of the recipe."""
    config = run_config(given)
    earlier = () if "recipe_edition" in given else range(config.recipe_edition - 1, 0, -1)
    for edition in (config, *(run_config({**given, "recipe_edition": n}) for n in earlier)):
        folder = RunFolder(default_workdir(edition) if workdir is None else workdir)
        if folder.started and folder.settings()["recipe_edition"] == edition.recipe_edition:
            return edition, folder
    return config, RunFolder(default_workdir(config) if workdir is None else workdir)


def with_choices(config: ConfigDict, made: Settings) -> ConfigDict:
    """Takes from `made` the keys that are still open. What the user set is never replaced."""
    return updated(config, {name: made[name] for name in open_keys(config) if name in made})


def finished_result(
    config: ConfigDict, folder: RunFolder, data: Dataset | Listing | None = None
) -> Result | None:
    """The result, if the folder holds this very run, finished. Changed data is refused.

    It is None if the data or the backbone is now in another place: `resolve` must look at that.
    """
    if folder.moved_inputs(flatten(config)) or not folder.finished:
        return None
    result, source = folder.result(), config.data.source
    folder.warn_of_edited_extensions(result)
    if data is None and not _is_here(source, config.data.root):
        logger.warning("%s is not here, so whether it has changed was not checked.", source)
    else:
        recall_data(with_choices(config, folder.settings()), folder, data)
    return result


def _is_here(source: str, root: str) -> bool:
    try:
        catalog.locate(source, root)
    except UserError:
        return False
    return not preparation.missing([source], root)


def data_identity(config: ConfigDict) -> list[Any]:
    """Runs that agree in this have the same `Dataset`."""
    settings = flatten(config)
    divided = fold_of(settings), shots_of(settings)
    return [*(config.data[name] for name in _DATA_KEYS), *divided, config.train.init_from]


def fold_of(settings: Settings) -> tuple[int, int] | None:
    return (settings["data.folds"], settings["seed"]) if settings["data.folds"] else None


def shots_of(settings: Settings) -> tuple[int, int] | None:
    return (settings["data.shots"], settings["seed"]) if settings["data.shots"] else None


def reading_of(config: ConfigDict, folder: RunFolder | None = None) -> reading.Reading:
    """With a started run's folder, the data is read as it was for that run."""
    wanted = reading.Reading(**{name: config.data[name] for name in reading.KEYS})
    if not (folder and folder.started):
        return wanted
    record = folder.reading()
    copies = record["near_copies"]
    known = None if copies is None else tuple(tuple(map(bytes.fromhex, one)) for one in copies)
    return dataclasses.replace(wanted, edition=record["edition"], known_copies=known)


def list_data(config: ConfigDict, how: reading.Reading, given: Listing | None = None) -> Listing:
    """`given` holds images in memory."""
    if given is None:
        return catalog.read_listing(config.data.source, config.data.root, reading=how)
    how.refuse_unused(given.name, *reading.COLUMN_KEYS, "exclude", "group")
    return dataclasses.replace(given, reading=how)


def for_other_data(config: ConfigDict) -> reading.Reading:
    return dataclasses.replace(reading_of(config), optional=True)


def open_data(
    config: ConfigDict,
    folder: RunFolder | None = None,
    classes: Sequence[str] | None = None,
    listing: Listing | None = None,
) -> Dataset:
    """The config's data, divided as `folder` records if it has a split of its own.

    With `classes`, it is other data for a trained model. `listing` is one from `list_data`.
    """
    data = config.data
    how = reading_of(config, folder) if classes is None else for_other_data(config)
    listing = listing or list_data(config, how)
    share = KEYS["data.val_fraction"].default if data.source in TASKS else held_out_share(listing)
    dataset = catalog.open_dataset(
        data.source,
        root=data.root,
        split_seed=data.split_seed,
        val_fraction=share if data.val_fraction is None else data.val_fraction,
        test_fraction=share if data.test_fraction is None else data.test_fraction,
        skip_unreadable=data.skip_unreadable,
        split_file=folder.split if folder and folder.split.is_file() else None,
        classes=classes,
        workers=data.workers,
        listing=listing,
        earlier=_earlier_split(config)
        if classes is None and not (folder and folder.started)
        else None,
    )
    if config.train.refit_of and classes is None:
        return pooled(dataset)
    if data.folds and classes is None:
        dataset = with_fold(dataset, data.folds, config.seed)
    if data.shots and classes is None:
        dataset = with_shots(dataset, data.shots, config.seed)
    return dataset


def _earlier_split(config: ConfigDict) -> EarlierSplit | None:
    if not config.train.init_from:
        return None
    run = RunFolder(config.train.init_from)
    held_out = run.held_out_images()
    # An image in memory is named for its place in a list, which says little the next time.
    named = run.split.is_file() and not (len(held_out) and config.data.source.startswith(IN_MEMORY))
    places, old = read_record(run.split)[1] if named else {}, run.settings()
    learnt = {"val", "test"} if old["train.refit_of"] else set()
    learnt |= {"val"} if old["data.train_split"] == "trainval" or old["data.folds"] else set()
    places = {name: "train" if split in learnt else split for name, split in places.items()}
    return EarlierSplit(run.seen_images(), held_out, places)


def open_other_tests(config: ConfigDict, classes: Sequence[str]) -> dict[str, Dataset]:
    """Labelled with the run's classes. A run that must not look at test images has none."""
    tests = {}
    wanted = config.data.other_tests if config.train.test else ()
    for name, source in other_tests(wanted, config.data.source).items():
        tests[name] = open_data(updated(config, {"data.source": source}), classes=classes)
        if "test" not in tests[name].splits:
            raise UserError(f"data.other_tests: {source} has splits, but none for testing.")
    return tests


def recall_data(
    config: ConfigDict, folder: RunFolder, data: Dataset | Listing | None = None
) -> Dataset:
    """A started run's data, in the run's own split. If it has changed, the error says how."""
    known = folder.inputs()
    if not isinstance(data, Dataset):
        data = list_data(config, reading_of(config, folder), data)
    # The classes come first, since a saved split would only name one image that is gone.
    if not (change := _changed_classes(known["classes"], data.classes)):
        dataset = data if isinstance(data, Dataset) else open_data(config, folder, listing=data)
        if dataset.fingerprint == known["data"]["fingerprint"]:
            return dataset
        change = _changed_images(known, dataset)
    raise UserError(
        f"{folder.path} holds a run that differs in the data itself: {change}. Put the data back "
        "as it was, or train on it in a new --workdir. To score the model on it, give it to "
        "`pib evaluate` as --data."
    )


def _changed_classes(old: Sequence[str], new: Sequence[str]) -> str:
    changes = []
    for verb, names in (("has gained", set(new) - set(old)), ("has lost", set(old) - set(new))):
        if names:
            shown = ", ".join(map(repr, sorted(names)[:_NAMED_CLASSES]))
            more = f" and {len(names) - _NAMED_CLASSES} more" * (len(names) > _NAMED_CLASSES)
            changes.append(f"it {verb} the class{'es' * (len(names) > 1)} {shown}{more}")
    return ", and ".join(changes)


def _changed_images(known: Inputs, dataset: Dataset) -> str:
    old, new = known["data"]["images"], dataset.sizes
    changes = [
        f"its {split} split has {new.get(split, 0):,} images, and had {old.get(split, 0):,}"
        for split in ("train", "val", "test")
        if old.get(split) != new.get(split)
    ]
    return "; ".join(changes) or "some images or labels have been replaced"
