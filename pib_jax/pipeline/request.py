"""What a user asked for: its config, its folder, its data, and whether it is already done.

Imports no JAX, so that a mistake or a finished run is answered at once.
"""

import hashlib
import json
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from pib_jax.config.build import build_config, flatten, open_keys, updated
from pib_jax.config.keys import KEYS, check_setting
from pib_jax.config.presets import Settings
from pib_jax.data import catalog
from pib_jax.data.benchmarks.tasks import TASKS, canonical_source
from pib_jax.data.dataset import Dataset, Listing
from pib_jax.models.weights import locate
from pib_jax.pipeline.data import is_here, other_tests, reading_of, recall_data
from pib_jax.store.result import Result
from pib_jax.store.run_folder import RunFolder, defining

logger = logging.getLogger(__name__)

_SHAPING_KEYS = (
    *("data.image_size", "model.backbone", "model.heads", "model.pixel_mean", "model.pixel_std"),
    *("model.prompt_length", "model.prompt_lengths", "model.prompt_layers", "model.prompt_depth"),
    *("model.blocks", "model.mean_token", "data.pixel_range"),
)
_METHOD_KEYS = ("model.prompts", "model.peft", "model.prompt_transform", "model.train_backbone")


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
    if data is None and not is_here(source, config.data.root):
        logger.warning("%s is not here, so whether it has changed was not checked.", source)
    else:
        recall_data(with_choices(config, folder.settings()), folder, data)
    return result
