"""Gathers what the planner must know of the data and the backbones, and asks it."""

import logging
import math
from collections.abc import Callable

import numpy as np
from ml_collections import ConfigDict

from pib_jax.config.build import flatten, nest, open_keys, updated, with_defaults
from pib_jax.config.keys import KEYS
from pib_jax.config.presets import AS_PROBE, Settings, patch_view
from pib_jax.data.dataset import Dataset
from pib_jax.engine.devices import Devices
from pib_jax.engine.loading import Loading
from pib_jax.engine.model import Engine
from pib_jax.evaluation import survey, symmetry
from pib_jax.models.backbone import Backbone, BackboneSpec, spec_of
from pib_jax.pipeline.data import split_shares
from pib_jax.pipeline.machine import machine_for
from pib_jax.pipeline.model import build_engine, build_loading
from pib_jax.plan import models
from pib_jax.plan.planner import Task, plan
from pib_jax.plan.shapes import Photos
from pib_jax.store.run_folder import RunFolder
from pib_jax.targets import kind_of

logger = logging.getLogger(__name__)

_TOLERANCE = 1.2  # Of `train.minutes`.
_SPLIT_KEYS = ("data.val_fraction", "data.test_fraction")
_QUIET = (  # Named only where they differ from their defaults.
    *("model.blocks", "model.mean_token", "train.rate_scale.head"),
    *("train.feature_bank", "train.probe_only", "train.probe_size", "train.solve_head"),
    *("data.tile_size", "train.patch_probe"),
)


def possible_backbones(config: ConfigDict) -> dict[str, BackboneSpec]:
    """The largest first. One with a short name need not have been fetched."""
    names = (config.model.backbone,) if config.model.backbone else models.BACKBONES
    return {name: spec_of(name, config.model.heads) for name in names}


def choose(
    config: ConfigDict, dataset: Dataset, devices: Devices, load: Callable[[str], Backbone]
) -> Settings:
    """A value for each open key. This uses no collective, so one host can do it alone."""
    counts = np.bincount(dataset.splits["train"].labels, minlength=len(dataset.classes))
    parent = config.train.init_from
    tuned = bool(parent) and RunFolder(parent).result()["model"]["candidate"] != "probe"
    photos = Photos.of(*(dataset.train_and_val()[side] for side in ("height", "width")))
    amount = kind_of(dataset).is_amount
    task = Task(dataset.sizes, tuple(counts.tolist()), dataset.mean_pixels, tuned, photos, amount)
    facts = task, machine_for(config, devices), possible_backbones(config)
    made = plan(flatten(config), *facts, _Survey(config, dataset, devices, load))
    shares = split_shares(dataset)
    choices = {name: shares.get(name, value) for name, value in made.choices.items()}
    shown = [name for name in choices if name in shares or name not in _SPLIT_KEYS]
    if shown := [n for n in shown if n not in _QUIET or choices[n] != KEYS[n].default]:
        sizes = (f"{size:,} {name}" for name, size in dataset.sizes.items() if name != "trainval")
        logger.info(
            "For %s images on this machine, chose %s. Set any of them with --config.KEY=VALUE.",
            *(", ".join(sizes), ", ".join(f"{name}={choices[name]}" for name in shown)),
        )
    if config.train.use_clock:
        _announce_time(config, made.seconds / 60)
    return choices


def _announce_time(config: ConfigDict, minutes: float) -> None:
    if "train.steps" in open_keys(config) and minutes > _TOLERANCE * config.train.minutes:
        logger.warning(
            "train.minutes=%g is too short here: the shortest possible run takes about %g minutes. "
            "This will be that run. For a better model, allow more.",
            *(config.train.minutes, math.ceil(10 * minutes) / 10),
        )
    elif minutes > 90:
        logger.info("This should take about %.1f hours.", minutes / 60)
    else:
        whole = max(round(minutes), 1)
        logger.info("This should take about %d minute%s.", whole, "s" * (whole > 1))


class _Survey:
    """Looks at the task through an untuned backbone."""

    def __init__(
        self, config: ConfigDict, data: Dataset, devices: Devices, load: Callable[[str], Backbone]
    ) -> None:
        self._config, self._dataset, self._devices, self._load = config, data, devices, load

    def late_blocks_help(self, backbone: str) -> bool:
        whole = {"model.backbone": backbone, "model.blocks": 0, "train.batch_size": survey.BATCH}
        view = {"data.image_size": survey.DEPTH_SIZE, "data.tile_size": 0, "data.augment": "none"}
        config = updated(with_defaults(self._config), whole | view)
        return survey.late_blocks_help(self._dataset, *self._bare(config))

    def patches_help(self, settings: Settings) -> bool:
        blocks = self._load(settings["model.backbone"]).spec.early_blocks
        view = {"data.augment": "none", "train.batch_size": survey.BATCH}
        config = updated(
            with_defaults(self._config), settings | patch_view(settings, blocks) | view
        )
        return survey.patches_help(self._dataset, *self._bare(config))

    def augmentation(self, settings: Settings, images: int, keys: set[str]) -> Settings:
        source, labels = survey.sample(self._dataset, images)
        embed = survey.embedder(*self._bare(nest(settings)), source, "Choosing the augmentation")
        seen = embed, embed(lambda same: same), labels
        judges = {"data.augment": symmetry.judge, "data.shift": symmetry.judge_shift}
        return {name: judge(*seen) for name, judge in judges.items() if name in keys}

    def feature_size(self, backbone: str) -> float:
        return float(np.abs(self._load(backbone).params.get("norm", {}).get("scale", np.inf)).sum())

    def _bare(self, config: ConfigDict) -> tuple[Engine, Loading]:
        config, backbone = updated(config, AS_PROBE), self._load(config.model.backbone)
        return build_engine(config, backbone, 2, self._devices), build_loading(
            config, self._devices
        )
