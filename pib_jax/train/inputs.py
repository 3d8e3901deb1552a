"""Resolves a run's settings, and opens the data that they name. Imports no JAX."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from pib_jax.config.build import resolve
from pib_jax.config.keys import check_setting
from pib_jax.data import catalog
from pib_jax.data.dataset import Dataset, Listing
from pib_jax.data.folds import with_fold
from pib_jax.data.tasks import TASKS, canonical_source
from pib_jax.models.weights import locate
from pib_jax.train.run_folder import RunFolder, default_workdir

_DATA_KEYS = ("source", "root", "split_seed", "val_fraction", "test_fraction", "skip_unreadable")


def data_identity(config: ConfigDict) -> list[Any]:
    """Runs that agree in this have the same `Dataset`."""
    return [*(config.data[name] for name in _DATA_KEYS), fold_of(config)]


def fold_of(config: ConfigDict) -> tuple[int, int] | None:
    return (config.data.folds, config.seed) if config.data.folds else None


def run_config(given: Mapping[str, Any]) -> ConfigDict:
    """The resolved config, with task aliases replaced and local paths made absolute."""
    given = {name: check_setting(name, value) for name, value in given.items()}
    if source := given.get("data.source"):
        given["data.source"] = canonical_source(source)
    config = resolve(given)
    if config.data.root:
        config.data.root = _absolute(config.data.root)
    source = config.data.source
    named = source in catalog.BUILT_IN or source in TASKS
    if not named and os.path.exists(os.path.expanduser(source)):  # noqa: PTH110, PTH111 (never raise)
        config.data.source = _absolute(source)
    if locate.is_path(config.model.backbone):
        config.model.backbone = _absolute(config.model.backbone)
    return config


def locate_run(
    given: Mapping[str, Any], workdir: Path | str | None
) -> tuple[ConfigDict, RunFolder]:
    """A run's config and folder. One that has started keeps its edition of the recipe."""
    config = run_config(given)
    earlier = () if "recipe_edition" in given else range(config.recipe_edition - 1, 0, -1)
    for edition in (config, *(run_config({**given, "recipe_edition": n}) for n in earlier)):
        folder = RunFolder(default_workdir(edition) if workdir is None else workdir)
        if folder.started and folder.config().recipe_edition == edition.recipe_edition:
            return edition, folder
    return config, RunFolder(default_workdir(config) if workdir is None else workdir)


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def open_data(
    config: ConfigDict,
    folder: RunFolder | None = None,
    classes: Sequence[str] | None = None,
    listing: Listing | None = None,
) -> Dataset:
    """The config's data, divided as `folder` records if it has a split of its own."""
    data = config.data
    saved = folder is not None and folder.started and folder.split.is_file()
    dataset = catalog.open_dataset(
        data.source,
        root=data.root,
        split_seed=data.split_seed,
        val_fraction=data.val_fraction,
        test_fraction=data.test_fraction,
        skip_unreadable=data.skip_unreadable,
        split_file=folder.split if folder and saved else None,
        classes=classes,
        workers=data.workers,
        listing=listing,
    )
    folded = data.folds and classes is None
    return with_fold(dataset, data.folds, config.seed) if folded else dataset
