"""A run's data: read for a new run, and recalled for a stored one. Imports no JAX."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from pib_jax.config.build import flatten, updated
from pib_jax.config.keys import KEYS
from pib_jax.config.presets import Settings
from pib_jax.data import catalog, reading
from pib_jax.data.benchmarks import preparation
from pib_jax.data.benchmarks.tasks import TASKS
from pib_jax.data.checks.scan import changed_since
from pib_jax.data.dataset import Dataset, Listing
from pib_jax.data.folds import pooled, with_fold
from pib_jax.data.readers.arrays import IN_MEMORY
from pib_jax.data.shots import with_shots
from pib_jax.data.splits import EarlierSplit, held_out_share, read_record
from pib_jax.errors import UserError
from pib_jax.store.result import DataRecord, Inputs
from pib_jax.store.run_folder import RunFolder

logger = logging.getLogger(__name__)

_DATA_KEYS = (
    *("source", "root", "split_seed", "val_fraction", "test_fraction", "skip_unreadable"),
    *reading.KEYS,
)


_NAMED_CLASSES = 3  # How many of those that came or went a message names.


def other_tests(names: Sequence[str], task: str) -> dict[str, str]:
    """The source of each of `data.other_tests`, for this `data.source`."""
    return {name: name.replace("{task}", Path(task).name) for name in names}


def is_here(source: str, root: str) -> bool:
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
    record = folder.images.reading()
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
        split_file=folder.images.split if folder and folder.images.split.is_file() else None,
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
    held_out = run.images.held_out()
    # An image in memory is named for its place in a list, which says little the next time.
    named = run.images.split.is_file() and not (
        len(held_out) and config.data.source.startswith(IN_MEMORY)
    )
    places, old = read_record(run.images.split)[1] if named else {}, run.settings()
    learnt = {"val", "test"} if old["train.refit_of"] else set()
    learnt |= {"val"} if old["data.train_split"] == "trainval" or old["data.folds"] else set()
    places = {name: "train" if split in learnt else split for name, split in places.items()}
    return EarlierSplit(run.images.seen(), held_out, places)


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


def describe_data(dataset: Dataset) -> DataRecord:
    return DataRecord(
        name=dataset.name,
        variant=dataset.variant,
        official=dataset.official,
        fingerprint=dataset.fingerprint,
        images=dataset.sizes,
    )


def require_unchanged(dataset: Dataset) -> None:
    """A score must belong to the images whose fingerprint it is stored under."""
    if changed := [name for scanned in dataset.scanned for name in changed_since(*scanned)]:
        raise UserError(
            f"{len(changed):,} image(s) changed while the run was training, such as "
            f"{changed[0]}, so it has no result. Put them back and repeat the command, which "
            "only scores the saved weights; or train in a new --workdir."
        )


def warn_of_seen_images(source: RunFolder, dataset: Dataset) -> None:
    """Validating on the same images again is no leak."""
    held_out = source.images.held_out()["content"]
    for split in (split for split in ("val", "test") if split in dataset.contents):
        contents = dataset.contents[split]
        if count := source.images.count_seen(
            contents[~np.isin(contents, held_out) | (split == "test")]
        ):
            logger.warning(
                "%d of the %s images were among the training or validation images of %s, so their "
                "score may be too high.",
                *(count, split, source.path),
            )


def store_images(folder: RunFolder, dataset: Dataset, settings: Settings) -> None:
    """Call with the folder locked, at a run's start and at each resume."""
    source = settings["train.init_from"]
    earlier = RunFolder(source).images.seen() if source else np.array([], "S16")
    folder.images.record(dataset, settings["data.train_split"], earlier, new=not folder.started)


def split_shares(dataset: Dataset) -> Settings:
    """The shares that the split was made with. There are none if the data brought its own."""
    record = dataset.split_record or {}
    return {f"data.{name}": record[name] for name in ("val_fraction", "test_fraction") if record}
