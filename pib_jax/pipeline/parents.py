"""The settings that a new run takes from a finished one: `train.init_from`, and a refit."""

import logging
import shutil

from pib_jax.config.keys import KEYS
from pib_jax.config.presets import Settings
from pib_jax.data.cross_validation import USUAL_FOLDS
from pib_jax.errors import UserError
from pib_jax.storage import atomic_path
from pib_jax.store import weights
from pib_jax.store.result import PROBE_FILE, Refit
from pib_jax.store.run_folder import RunFolder
from pib_jax.store.settings import LOCATIONS, defining

logger = logging.getLogger(__name__)

_SHAPING_KEYS = (
    *("data.image_size", "model.backbone", "model.heads", "model.pixel_mean", "model.pixel_std"),
    *("model.prompt_length", "model.prompt_lengths", "model.prompt_layers", "model.prompt_depth"),
    *("model.blocks", "model.mean_token", "model.head_type", "data.pixel_range"),
    *("model.patch_head", "data.tile_size", "data.target"),
)
_METHOD_KEYS = ("model.prompts", "model.peft", "model.prompt_transform", "model.train_backbone")


def with_their_settings(given: Settings) -> Settings:
    if path := given.get("train.refit_of"):
        repeated = _repeated(RunFolder(path)) | {"train.refit_of": path}
        for name in defining(given).keys() - {*LOCATIONS, "data.cross_validate"}:
            if given[name] != repeated[name]:  # Its score speaks only for the same training.
                raise UserError(
                    f"A refit repeats its run, but {name} differs. Use `pib refit RUN`, and leave "
                    "train.refit_of out."
                )
        return repeated | given
    if path := given.get("train.init_from"):
        return _inherited(RunFolder(path), given) | given
    return given


def copied_if_whole(source: RunFolder, place: RunFolder) -> bool:
    """A run that has learnt from every image is its own refit, so that is only a copy of it."""
    source.require_finished()
    if "folds" not in (result := source.result()) or "test" in result["data"]["images"]:
        return False
    source.require_intact(result)
    place.require_usable()
    if not (place.finished and place.result() == result):
        if place.started:
            raise place.another_run("what it has learnt")
        if place.path.resolve().is_relative_to(source.path.resolve()):
            raise UserError(f"{place.path} lies within {source.path}. Choose another --workdir.")
        if place.path.exists() and any(place.path.iterdir()):
            raise UserError(f"{place.path} is not empty. Choose another --workdir.")
        with atomic_path(place.path.resolve()) as scratch:
            shutil.copytree(source.path, scratch)
    logger.info("%s has already learnt from every image, so %s is a copy.", source.path, place.path)
    return True


def describe_refit(source: RunFolder) -> Refit:
    result = source.result()
    refit = Refit(
        run=str(source.path),
        test_accuracy=result["test_accuracy"],
        test_images=result["test_images"],
        headline=result["headline"],
        candidate=result["model"]["candidate"],
        images=result["data"]["images"],
    )
    if result["model"]["file"] == PROBE_FILE and (c := weights.load(source.path / PROBE_FILE)["c"]):
        refit["c"] = c
    return refit


def _inherited(source: RunFolder, given: Settings) -> Settings:
    """Those that shape the model."""
    source.require_finished()
    source.require_intact(source.result())
    old = source.model_settings()
    shaping = [name for name in old if name.startswith("peft.") or name in _SHAPING_KEYS]
    if given.get("data.target", old["data.target"]) == old["data.target"]:
        shaping.append("data.grades")
    if given.get("method", old["method"]) == old["method"]:
        shaping += ["method", *_METHOD_KEYS]
    return {name: old[name] for name in shaping} | {"model.head_init": "zero"}


def _repeated(source: RunFolder) -> Settings:
    """The source's own, and as many epochs as it kept."""
    source.require_finished()
    result, old = source.result(), source.model_settings()
    source.require_intact(result)
    if result["val_score"] is None:
        raise UserError(f"{source.path} had no validation images, so it has no choices to repeat.")
    if old["data.shots"]:
        raise UserError(f"{source.path} has data.shots, so its score would not speak for a refit.")
    inherits = old["train.init_from"] and old["model.head_init"] != "probe"
    if inherits and result["model"]["candidate"] == "start":
        raise UserError(
            f"{source.path} kept the model that it started from, since no epoch beat that, so a "
            "refit would learn nothing. Ship that run itself, or train without train.init_from."
        )
    settings = old | {"auto": (), "data.folds": 0, "train.select": "last", "train.probe": False}
    settings |= {"data.val_fraction": 0.0, "data.test_fraction": 0.0, "train.patch_probe": 0}
    settings["data.cross_validate"] = old["data.cross_validate"] or USUAL_FOLDS
    settings["train.devices"] = KEYS["train.devices"].default
    images = result["data"]["images"]  # As many passes over more images take more steps.
    more = sum(images.get(split, 0) for split in ("train", "val", "test")) / images["train"]
    settings["train.steps"] = round(old["train.steps"] * more)
    if result["model"]["candidate"] == "probe":
        settings["train.probe_only"] = True
    elif 0 < (kept := result["selected_epoch"]) < result["epochs"]:
        settings |= {"train.epochs": kept, "train.steps": 0, "train.shorten_to": 1.0}
        settings["train.solve_head"] = False  # That came after the epoch that it kept.
    return settings
