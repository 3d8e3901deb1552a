"""A finished run, restored for inference on whatever devices are here."""

import contextlib
import dataclasses
import logging
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from pib_jax.config.build import flatten, nest
from pib_jax.config.keys import check_setting
from pib_jax.data import catalog
from pib_jax.data.dataset import Dataset, Source
from pib_jax.errors import UserError
from pib_jax.models.backbone import load_backbone
from pib_jax.structs import Tree
from pib_jax.train import assemble
from pib_jax.train.checkpoints import Checkpoints
from pib_jax.train.devices import Devices
from pib_jax.train.engine import Engine, Score
from pib_jax.train.feed import eval_loader, with_progress
from pib_jax.train.initial import blank_trainable
from pib_jax.train.inputs import open_data
from pib_jax.train.run_folder import RunFolder

logger = logging.getLogger(__name__)

# The loss terms may include a user's own, whose file inference should not need.
_FOR_INFERENCE = {"train.devices": 0, "train.remat": False, "loss.terms": ()}


@dataclasses.dataclass(frozen=True)
class TrainedRun:
    folder: RunFolder
    config: ConfigDict
    result: dict[str, Any]
    engine: Engine
    trainable: Tree  # The selected epoch's weights, in NumPy.

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.result["classes"])

    def dataset(self, other: str | None = None) -> Dataset:
        """The run's own data, wherever it now lies; or `other` data, labelled with its classes."""
        if other is not None:
            moved = nest(flatten(self.config) | {"data.source": other})
            if self.folder.split.is_file():
                with contextlib.suppress(UserError):  # Then these are other images.
                    dataset = open_data(moved, self.folder)
                    if dataset.fingerprint == self.result["data"]["fingerprint"]:
                        logger.info("%s is the run's own data, so its saved split applies.", other)
                        return dataset
            return open_data(moved, classes=self.classes)
        try:
            catalog.locate(self.config.data.source, self.config.data.root)
        except UserError as error:
            raise UserError(
                f"{error} If the run's data has moved, give its new place as --data or --root."
            ) from None
        dataset = open_data(self.config, self.folder)
        if dataset.fingerprint != self.result["data"]["fingerprint"]:
            raise UserError(
                f"{self.config.data.source} is not the data that {self.folder.path} was trained "
                "on: its fingerprint differs. To score it as other data, pass it as --data."
            )
        return dataset

    def score(self, source: Source) -> Score:
        loader = eval_loader(self.config, self.engine, source)
        return self.engine.score(self.trainable, with_progress(loader, "Scoring"))


def restore(path: Path | str, overrides: dict[str, Any] | None = None) -> TrainedRun:
    """`overrides` are config keys, for a backbone or data that moved, or another precision."""
    folder = RunFolder(path)
    folder.require_finished()
    changes = {name: check_setting(name, value) for name, value in (overrides or {}).items()}
    config = nest(flatten(folder.config()) | _FOR_INFERENCE | changes)
    result = folder.read("result.json")
    # A copy of the weights without its preprocessor file must not change the pixels' scaling.
    for name in ("pixel_mean", "pixel_std"):
        config.model[name] = tuple(result["backbone"][name])
    try:
        backbone = load_backbone(config.model.backbone, config.model.heads)
    except UserError as error:
        raise UserError(
            f"Cannot load the backbone of {folder.path}. {error} "
            "If it has moved, pass --backbone=PATH; if it is your own, --extension=FILE."
        ) from None
    if backbone.fingerprint != result["backbone"]["fingerprint"]:
        raise UserError(
            f"{config.model.backbone} is not the backbone that {folder.path} was trained on: its "
            f"fingerprint is {backbone.fingerprint}, not {result['backbone']['fingerprint']}. "
            "Pass the right one as --backbone."
        )
    devices = Devices.choose(config.train.devices)
    engine = assemble.build_engine(config, backbone, len(result["classes"]), devices)
    like = blank_trainable(config, assemble.build_step_spec(config, engine.model))
    if not folder.checkpoints.is_dir():
        raise UserError(f"{folder.checkpoints} is missing. Copy the whole run folder.")
    with Checkpoints(folder.checkpoints, read_only=True) as checkpoints:
        return TrainedRun(folder, config, result, engine, checkpoints.selected(like))


def pick_split(dataset: Dataset, name: str) -> Source:
    if name not in dataset.splits:
        raise UserError(f"{dataset.name} has no {name} split; it has {', '.join(dataset.splits)}.")
    return dataset.splits[name]
