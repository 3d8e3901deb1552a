"""From what a user set to a complete, checked config."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from pib_jax.config.keys import KEYS, SUITE_KEYS, check_setting
from pib_jax.config.presets import (
    AS_PROBE,
    WITHOUT_LINEAR_HEAD,
    Presets,
    Settings,
    own_keys,
    presets_in_force,
    recipe_for,
)
from pib_jax.errors import UserError, unknown_choice

SETTLES = {
    "train.epochs": "train.steps",
    "data.augment": "data.shift",
    "data.image_size": "data.tile_size",
}
"""Whoever sets the first key gets just that, so the second is not chosen for them either."""
WITH_FOLDS = {
    "data.val_fraction": 0.0,
    "data.folds": 0,
    "data.shots": 0,
    "data.train_split": "train",
    "train.select": "last",
}
"""Cross-validation has no validation split, which these keys draw, change or choose by."""


def default_config() -> ConfigDict:
    """The config that a config file fills in. It is locked, so a misspelt key raises.

    A key left at None takes its value from the method, the recipe or the default, in that order.
    """
    shown = {name: KEYS[name].default for name in ("seed", "method", "recipe")}
    return nest(dict.fromkeys(KEYS | SUITE_KEYS) | shown)


def nest(settings: Mapping[str, Any]) -> ConfigDict:
    config = ConfigDict(type_safe=False)
    for name, value in settings.items():
        *sections, last = name.split(".")
        place = config
        for section in sections:
            if section not in place:
                place[section] = ConfigDict(type_safe=False, convert_dict=False)
            place = place[section]
        place[last] = value
    return config.lock()


def flatten(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> Settings:
    """The keys that have a value, by dotted name."""
    settings: Settings = {}
    for name, value in config.items():
        if isinstance(value, ConfigDict | Mapping) and prefix + name not in SUITE_KEYS:
            settings |= flatten(value, f"{prefix}{name}.")
        elif value is not None:
            settings[prefix + name] = value
    return settings


def full_name(name: str) -> str:
    """The one key whose name ends so: `epochs` is `train.epochs`."""
    name = name.replace("__", ".")
    found = [name] if name in KEYS else [key for key in KEYS if key.endswith(f".{name}")]
    if len(found) > 1:
        raise UserError(f"{name} could be any of {', '.join(found)}. Give its full name.")
    if not found:
        raise unknown_choice("setting", name, [*KEYS, *(key.rsplit(".")[-1] for key in KEYS)])
    return found[0]


def updated(config: ConfigDict, settings: Mapping[str, Any]) -> ConfigDict:
    return nest(dict.fromkeys(KEYS) | flatten(config) | dict(settings))


def open_keys(config: ConfigDict) -> list[str]:
    """The keys of `auto` that have not been chosen yet."""
    return [name for name in config.auto if config[name] is None]


def with_choices(config: ConfigDict, made: Mapping[str, Any]) -> ConfigDict:
    """Takes from `made` the keys that are still open. What the user set is never replaced."""
    return updated(config, {name: made[name] for name in open_keys(config) if name in made})


def with_defaults(config: ConfigDict) -> ConfigDict:
    """For a check or a look that comes before the choices."""
    return with_choices(config, {name: KEYS[name].default for name in open_keys(config)})


def longest_prompt(config: Mapping[str, Any]) -> int:
    """The most prompts that a block has."""
    lengths = config["model.prompt_lengths"] or (config["model.prompt_length"],)
    return 0 if config["model.prompts"] == "none" else max(lengths)


def build_config(given: Mapping[str, Any], stored: Presets | None = None) -> ConfigDict:
    """One run's config: the defaults, then the recipe, then the method, then `given`.

    The keys that `auto` lists are None. They depend on the data, the backbone and the hardware.
    """
    given = {name: check_setting(name, value) for name, value in given.items()}
    given = {name: value for name, value in given.items() if name not in SUITE_KEYS}
    presets = presets_in_force(stored)
    settings = presets["defaults"] | given
    for what, table in (("method", presets["methods"]), ("recipe", presets["recipes"])):
        if settings[what] not in table:
            hint = " If it is your own, pass its file as --extension=FILE." * (what == "method")
            raise UserError(f"{unknown_choice(what, settings[what], table)}{hint}")
    if not settings["data.source"]:
        raise UserError("No data was named. Use --config=folder:PATH, or set data.source.")
    recipe = recipe_for(presets["recipes"][settings["recipe"]], settings["data.source"])
    ours = KEYS.keys() - own_keys()  # A user's own `lora` has keys of its own.
    recipe = {name: value for name, value in recipe.items() if name in ours}
    method = presets["methods"][settings["method"]]
    if not (recipe | method | given).get("model.peft"):
        recipe.pop("train.rate_scale.prompts", None)  # It slows them only beside LoRA or the like.
    settings |= recipe | method | given
    settings = {k: tuple(v) if isinstance(v, list) else v for k, v in settings.items()}  # JSON's.
    _reconcile(settings, given, method)
    return nest(settings | dict.fromkeys(settings["auto"]))


def _is_the_papers_setting(settings: Settings) -> bool:
    """Its backbone at any rate, or any backbone at its rate. The head then needs no slowing."""
    ours = (
        "model.backbone" not in settings["auto"] and settings["model.backbone"] == "vit_b16_in21k"
    )
    return ours or settings["train.learning_rate"] <= 0.001


def _settle_folds(settings: Settings, given: Settings) -> set[str]:
    """Whoever asks for a split gets it. Returns the keys that are no longer to be chosen."""
    clashes = [name for name, value in WITH_FOLDS.items() if given.get(name, value) != value]
    if not settings["data.cross_validate"]:
        drawn = given.keys() & {"data.val_fraction", "data.test_fraction"}
        return {"data.cross_validate"} if clashes or drawn or not settings["train.test"] else set()
    for name in clashes:
        raise UserError(
            f"{name}={given[name]} needs a validation split, and data.cross_validate leaves none. "
            "Set only one of them."
        )
    settings |= WITH_FOLDS | {"data.test_fraction": given.get("data.test_fraction", 0.0)}
    return {*WITH_FOLDS, "data.test_fraction"}


def _reconcile(settings: Settings, given: Settings, method: Settings) -> None:
    taken = {*given, *method}
    taken |= {SETTLES[name] for name in taken & SETTLES.keys() if settings[name] != "auto"}
    if settings["recipe"] == "paper" and _is_the_papers_setting(settings):
        taken.add("train.rate_scale.head")
    if settings["model.head_type"] and settings["model.patch_head"]:
        raise UserError("Set model.head_type or model.patch_head, not both.")
    for head in filter(settings.get, ("model.head_type", "model.patch_head")):
        offs = dict(WITHOUT_LINEAR_HEAD)
        if head == "model.patch_head":  # From zero, it may never find the one patch that matters.
            offs["model.head_init"] = given.get("model.head_init", "probe")
        for name, off in offs.items():
            if name in taken and settings[name] != off:
                raise UserError(f"{name} needs the linear head. Leave it or {head} unset.")
        settings |= offs
        taken |= offs.keys()
    taken |= _settle_folds(settings, given)
    settings["auto"] = tuple(name for name in settings["auto"] if name not in taken)
    if settings["data.augment"] == "auto":
        settings["auto"] = tuple(dict.fromkeys([*settings["auto"], "data.augment"]))
    if settings["train.probe_only"]:
        settings |= AS_PROBE | {"method": "linear"}
    if settings["model.prompt_depth"] and settings["model.prompt_layers"]:
        raise UserError("Set model.prompt_depth or model.prompt_layers, not both.")
    for name in ("data.folds", "data.cross_validate"):
        if settings[name] == 1:
            raise UserError(f"{name}=1 leaves nothing to train on. Use 2 or more, or 0 for none.")
    if settings["data.train_split"] == "trainval":
        if given.get("train.select") == "best":
            raise UserError(
                "train.select=best would choose by images that data.train_split=trainval trains "
                "on. Use train.select=last."
            )
        settings["train.select"] = "last"
    for name in ("model.pixel_mean", "model.pixel_std"):
        if len(settings[name]) not in (0, 1, 3):
            raise UserError(f"{name} takes one value or three, not {len(settings[name])}.")
    for name in ("model.prompt_layers", "model.peft", "loss.terms", "train.rules"):
        if len(set(settings[name])) < len(settings[name]):
            raise UserError(f"{name} names something twice: {settings[name]}.")
    if list(settings["model.prompt_layers"]) != sorted(settings["model.prompt_layers"]):
        raise UserError(
            f"List model.prompt_layers in order, not {settings['model.prompt_layers']}."
        )
    if not {"compression", "sufficiency"} & set(settings["loss.terms"]):
        settings["loss.routing"] = False  # The gates would have nothing to weigh.
