"""A run's config.json, and which of its settings make the run what it is. Imports no JAX."""

import dataclasses
import json
import math
from pathlib import Path

from pib_jax.config.build import flatten
from pib_jax.config.keys import KEYS
from pib_jax.config.presets import Settings, own_keys, patch_view, probe_view
from pib_jax.errors import UserError
from pib_jax.storage import read_json
from pib_jax.store.migrations import migrate
from pib_jax.store.result import PATCH_FILE, PROBE_FILE, Result

# These say where something lies. It may move, as long as its fingerprint stays.
LOCATIONS = ("data.source", "data.root", "model.backbone")
PATHS = (*LOCATIONS, "data.group", "train.init_from", "train.refit_of")


def defining(settings: Settings) -> Settings:
    """The settings that make a run what it is."""
    return {name: value for name, value in settings.items() if not KEYS[name].free}


def what_is_learnt(settings: Settings) -> Settings:
    """The defining settings as JSON has them, without those that say where something lies."""
    learnt = {name: value for name, value in defining(settings).items() if name not in PATHS}
    return dict(json.loads(json.dumps(learnt)))


def of_winner(settings: Settings, result: Result) -> Settings:
    """With the image size and blocks of the candidate that won."""
    if result["model"]["file"] == PATCH_FILE:
        return settings | patch_view(settings, result.get("blocks", 0))
    return settings | (probe_view(settings) if result["model"]["file"] == PROBE_FILE else {})


def stored_settings(path: Path) -> Settings:
    """Of a run's config.json. Limits that came later do not apply."""
    stored = flatten(migrate("config", path, read_json(path)))
    settings = {}
    for name, key in KEYS.items():
        if isinstance(stored.get(name), float) or key.free:
            key = dataclasses.replace(key, least=-math.inf, most=math.inf)
        try:
            settings[name] = key.check(name, stored.get(name, key.default))
        except UserError as error:
            inputs = path.with_name("inputs.json")
            parts = read_json(inputs).get("extensions", {}) if inputs.is_file() else {}
            if name not in own_keys(parts):
                raise UserError(f"{path}: {error}") from None
            settings[name] = key.default  # The value is for the user's part, not ours of that name.
    return settings
