"""A run's data: read for a new run, and recalled for a stored one. Imports no JAX."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from pib_jax.config.build import WITH_FOLDS, flatten, updated
from pib_jax.config.keys import KEYS
from pib_jax.config.presets import Settings
from pib_jax.data import catalog, reading
from pib_jax.data.benchmarks.tasks import TASKS
from pib_jax.data.checks.scan import changed_images
from pib_jax.data.cross_validation import ONLY_TRAINS, with_folds, withdrawn
from pib_jax.data.dataset import Dataset, Listing
from pib_jax.data.folds import pooled, with_fold
from pib_jax.data.readers import forms
from pib_jax.data.readers.arrays import IN_MEMORY
from pib_jax.data.readers.given_groups import with_given_groups
from pib_jax.data.reopen import DataChangedError, Growth
from pib_jax.data.shots import with_shots
from pib_jax.data.splits import EarlierSplit, held_out_share
from pib_jax.data.table import in_splits
from pib_jax.errors import UserError
from pib_jax.pipeline.seen import seen_in
from pib_jax.store.result import DataRecord
from pib_jax.store.run_folder import RunFolder
from pib_jax.targets import form_of, kind_of

logger = logging.getLogger(__name__)

_DATA_KEYS = (
    *("source", "root", "split_seed", "val_fraction", "test_fraction", "skip_unreadable"),
    *("cross_validate", "target"),
    *reading.KEYS,
)


def other_tests(names: Sequence[str], task: str) -> dict[str, str]:
    """The source of each of `data.other_tests`, for this `data.source`."""
    return {name: name.replace("{task}", Path(task).name) for name in names}


def split_identity(config: ConfigDict) -> list[Any]:
    """Runs that agree in this have the same table, before any folds or shots."""
    return [*(config.data[name] for name in _DATA_KEYS), config.train.init_from]


def data_identity(config: ConfigDict) -> list[Any]:
    """Runs that agree in this have the same `Dataset`."""
    settings = flatten(config)
    return [*split_identity(config), fold_of(settings), shots_of(settings)]


def fold_of(settings: Settings) -> tuple[int, int] | None:
    return (settings["data.folds"], settings["seed"]) if settings["data.folds"] else None


def shots_of(settings: Settings) -> tuple[int, int] | None:
    return (settings["data.shots"], settings["seed"]) if settings["data.shots"] else None


def reading_of(config: ConfigDict) -> reading.Reading:
    keys = {name: config.data[name] for name in reading.KEYS}
    return reading.Reading(**keys, form=form_of(config.data.target))


def list_data(config: ConfigDict, given: Listing | None = None, other: bool = False) -> Listing:
    """`given` holds images in memory. The keys need not fit `other` data than they were set for."""
    how = dataclasses.replace(reading_of(config), optional=other)
    if given is None:
        return catalog.read_listing(config.data.source, config.data.root, reading=how)
    how.refuse_unused(given.name, *reading.COLUMN_KEYS, "exclude")
    return with_given_groups(forms.settled(dataclasses.replace(given, reading=how)))


def open_data(
    config: ConfigDict, given: Listing | None = None, classes: Sequence[str] | None = None
) -> Dataset:
    """The data of a new run. With `classes`, it is other data for a trained model."""
    data, own = config.data, classes is None
    listing = list_data(config, given, other=not own)
    share = usual_share(data.source, listing)
    dataset = catalog.open_dataset(
        listing.name if given and not own else data.source,
        root=data.root,
        split_seed=data.split_seed,
        val_fraction=share if data.val_fraction is None else data.val_fraction,
        test_fraction=share if data.test_fraction is None else data.test_fraction,
        skip_unreadable=data.skip_unreadable,
        classes=classes,
        workers=data.workers,
        listing=listing,
        earlier=_earlier_split(config) if own else None,
        folds=data.cross_validate if own else 0,
    )
    if own and config.train.init_from:
        cautions = seen_in(dataset, RunFolder(config.train.init_from)).cautions
        dataset = dataclasses.replace(dataset, cautions=(*dataset.cautions, *cautions))
    return _resampled(_new_to_parent(dataset, config), config) if own else dataset


def refit_data(config: ConfigDict, data: Dataset | Listing | None) -> Dataset:
    """All the images of the run that is repeated, in folds of their own."""
    dataset = recall_data(config, RunFolder(config.train.refit_of), data)
    table = dataset.table
    hard = table["path"][
        (table["fold"] < 0) & (table["base_split"] != "test") & bool(dataset.folds)
    ]
    dataset = dataclasses.replace(dataset.with_columns(fold=ONLY_TRAINS), folds=0)
    if not (folds := config.data.cross_validate):
        return dataset
    dealt = with_folds(
        dataset, folds, config.data.split_seed, _earlier_split(config), frozenset(hard)
    )
    return _new_to_parent(dealt, config)


def _new_to_parent(dataset: Dataset, config: ConfigDict) -> Dataset:
    """A fold holds nothing that its starting model has learnt, not even in a near-copy."""
    if not (dataset.folds and config.train.init_from):
        return dataset
    parent, table = RunFolder(config.train.init_from), dataset.table
    earlier, known = parent.images.split(), np.zeros(len(table), bool)
    theirs = np.array([earlier.fold_of.get(one, ONLY_TRAINS) for one in earlier.seen.tolist()])
    for fold in range(dataset.folds):
        learnt = earlier.seen[(theirs != fold) | (earlier.folds != dataset.folds)]
        kin = table["group"][np.isin(table["digest"], seen_in(dataset, parent, learnt).digests)]
        known |= (table["fold"] == fold) & np.isin(table["group"], kin)
    return withdrawn(dataset, known)


def usual_share(source: str, listing: Listing) -> float:
    """Of the images, for validation and again for the test."""
    return KEYS["data.val_fraction"].default if source in TASKS else held_out_share(listing.table)


def _resampled(dataset: Dataset, config: ConfigDict) -> Dataset:
    """In the config's fold and draw of shots. A stored table that already has them is kept."""
    folds, shots = config.data.folds, config.data.shots
    wanted = (folds, shots, config.seed) if folds or shots else ()
    if dataset.resampling != wanted:
        table = in_splits(dataset.table, dataset.table["base_split"])
        dataset = dataclasses.replace(dataset, table=table, resampling=wanted)
        dataset = with_fold(dataset, folds, config.seed) if folds else dataset
        dataset = with_shots(dataset, shots, config.seed) if shots else dataset
    return pooled(dataset) if config.train.refit_of else dataset


def _earlier_split(config: ConfigDict) -> EarlierSplit | None:
    if not config.train.init_from:
        return None
    run = RunFolder(config.train.init_from)
    earlier, old = run.images.split(), run.settings()
    # An image in memory is named for its place in a list, which says little the next time.
    if (len(earlier.held_out) or earlier.folds) and config.data.source.startswith(IN_MEMORY):
        by_content = {key: fold for key, fold in earlier.fold_of.items() if type(key) is not str}
        return dataclasses.replace(earlier, by_name={}, fold_of=by_content)
    learnt = {"val", "test"} if old["train.refit_of"] else set()
    learnt |= {"val"} if old["data.train_split"] == "trainval" or old["data.folds"] else set()
    places = {name: "train" if s in learnt else s for name, s in earlier.by_name.items()}
    return dataclasses.replace(earlier, by_name=places)


def open_other_tests(config: ConfigDict, own: Dataset) -> dict[str, Dataset]:
    """Labelled with the run's classes. A run that must not look at test images has none."""
    tests = {}
    wanted = config.data.other_tests if config.train.test else ()
    for name, source in other_tests(wanted, config.data.source).items():
        other = updated(config, {"data.source": source, "data.target": kind_of(own).name})
        tests[name] = open_data(other, classes=own.names)
        if "test" not in tests[name].splits:
            raise UserError(f"data.other_tests: {source} has splits, but none for testing.")
    return tests


def recall_data(
    config: ConfigDict,
    folder: RunFolder,
    data: Dataset | Listing | None = None,
    growth: Growth = Growth.NONE,
) -> Dataset:
    """A started run's data, in the run's own split. If it has changed, the error says how."""
    known = folder.inputs()
    how = reading_of(config := updated(config, {"data.target": known["target"]}))
    if isinstance(data, Dataset) and data.fingerprint == known["data"]["fingerprint"]:
        return data
    if (given := data if isinstance(data, Listing) else None) is None:
        catalog.locate(config.data.source, config.data.root)
    read = functools.partial(list_data, config, given)
    source = catalog.source_path(config.data.source)
    try:
        dataset = folder.images.open(
            known, source, how, read, config.data.workers, growth, config.data.skip_unreadable
        )
    except DataChangedError as change:
        raise DataChangedError(
            f"{folder.path} holds a run that differs in the data itself: {change}. Train on it in "
            "a new --workdir, with train.init_from to start from this model; or put it back as it "
            "was. To score the model on it, give it to `pib evaluate` as --data."
        ) from None
    return _resampled(dataset, config)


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
    if changed := list(changed_images(dataset)):
        raise UserError(
            f"{len(changed):,} image(s) changed while the run was training, such as "
            f"{changed[0]}, so it has no result. Put them back and repeat the command, which "
            "only scores the saved weights; or train in a new --workdir."
        )


def store_images(folder: RunFolder, dataset: Dataset, settings: Settings) -> None:
    """Call with the folder locked, at a run's start and at each resume. It is written once."""
    if not (folder.started and folder.images.path.exists()):
        source = settings["train.init_from"]
        inherits = source and not folder.started
        earlier = seen_in(dataset, RunFolder(source)).digests if inherits else np.array([], "S16")
        folder.images.write(dataset, settings["data.train_split"], earlier)


def fold_choices(dataset: Dataset) -> Settings:
    """What reading the data has settled, before any plan."""
    no_splits = WITH_FOLDS | {"data.test_fraction": 0.0} | split_shares(dataset)
    return {"data.cross_validate": dataset.folds} | (no_splits if dataset.folds else {})


def split_shares(dataset: Dataset) -> Settings:
    """The shares that the split was drawn with. There are none if the data brought its own."""
    if not (rule := dataset.drawn):
        return {}
    return {"data.val_fraction": rule.val_fraction, "data.test_fraction": rule.test_fraction}
