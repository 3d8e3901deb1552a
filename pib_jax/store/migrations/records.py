"""Each step from a stored record of one version to the next.

Version 1 of a run stored only what its settings came to, and version 2 of a suite only what was
given. The other half follows from `presets_v1.json`, the defaults, recipes and methods of those
releases. Never change that file.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pib_jax.config.build import build_config, flatten
from pib_jax.config.presets import Presets
from pib_jax.errors import UserError
from pib_jax.storage import read_json

Record = dict[str, Any]
Step = Callable[[Path, Record], Record]

_EDITION = "recipe_edition"  # Of `tuned`, from 1 to 4.


@functools.cache
def _frozen() -> Record:
    return read_json(Path(__file__).with_name("presets_v1.json"))


def _presets(edition: int) -> Presets:
    frozen = _frozen()
    recipes = {name: frozen[name] for name in ("paper", "release")}
    recipes["tuned"] = {"": frozen["tuned"][str(edition)]}
    return Presets(defaults=frozen["defaults"], recipes=recipes, methods=frozen["methods"])


def config_v1(path: Path, record: Record) -> Record:
    """A key that came later has the value under which the run behaves as it did."""
    settings = flatten(record)
    if isinstance(settings.get("loss.weights.pace"), list):  # Of a user's own regulariser.
        del settings["loss.weights.pace"]
    settings = _frozen()["defaults"] | settings
    prompted = settings["model.prompts"] != "none"
    if not (prompted or settings["model.peft"] or settings["model.train_backbone"]):
        settings["train.solve_head"] = False  # A head alone ignored it.
    return settings


def inputs_v1(path: Path, record: Record) -> Record:
    """What was given is what differs from that release's own values."""
    config = path.with_name("config.json")
    settings = config_v1(config, read_json(config)) if config.is_file() else {}
    given = {name: settings[name] for name in ("data.source", "recipe", "method") if settings}
    if settings.get("train.refit_of"):
        given = {"train.refit_of": settings["train.refit_of"]}
    elif settings:
        try:
            usual = flatten(build_config(given, _presets(settings.get(_EDITION, 1))))
        except UserError:  # A method of the user's own, whose file was not given.
            usual = {}
        # A suite's later runs in fcf04bd stored the first one's choices, and an empty `auto`.
        chosen = settings["auto"] or usual.get("auto", ())
        unasked = {_EDITION, "format_version", "auto", *chosen}
        for name, value in settings.items():
            if name not in unasked and _listed(usual.get(name)) != value:
                given[name] = value
    bundled = {"demo": _frozen()["demo"]}
    return {**record, "target": "classification", "given": given, "bundled": bundled}


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def result_v1(path: Path, record: Record) -> Record:
    """Only a probe that beat tuning had a file of its own. No digests were taken."""
    model = {"candidate": "tuned", "file": "checkpoints", "sha256": None}
    if "beaten_val_accuracy" in record:
        model |= {"candidate": "probe", "file": "probe.safetensors"}
    elif record.get("selected_epoch") == 0:
        model["candidate"] = "start" if record.get("epochs") else "probe"
    record = {**record, "target": "classification", "model": model, "digests": {}}
    if isinstance(source := record.get("refit_of"), dict):
        record["refit_of"] = {**source, "candidate": model["candidate"], "images": {}}
    return record


def probe_v1(path: Path, record: Record) -> Record:
    """The penalty was in probe.json."""
    scores = path.with_name("probe.json")
    arrays = {f"head-{name}": array for name, array in record["arrays"].items()}
    return {"arrays": arrays, "c": read_json(scores).get("c") if scores.is_file() else None}


def checkpoint_v1(path: Path, record: Record) -> Record:
    """It was saved only between epochs, in a folder named for its step."""
    return {**record, "step": int(path.name)}


def checkpoint_v2(path: Path, record: Record) -> Record:
    """The starting model competed as epoch 0. If it led, the next epoch takes its place."""
    return {name: value for name, value in record.items() if name != "start"}


def suite_v2(path: Path, record: Record) -> Record:
    """Its runs' folders are named for their edition of `tuned` too."""
    try:
        plan = dict(record["plan"])
        plan["settings"], plan["arms"] = dict(plan["settings"]), dict(plan["arms"])
    except (KeyError, TypeError, ValueError):
        return record  # The caller says that it is damaged.
    shared = {_EDITION: plan["settings"].pop(_EDITION)} if _EDITION in plan["settings"] else {}
    plan |= {"presets": _presets(shared.get(_EDITION, 1)), "own_presets": {}, "name_parts": {}}
    for name, arm in plan["arms"].items():
        edition = shared | {key: arm[key] for key in arm.keys() & {_EDITION}}
        plan["arms"][name] = {key: value for key, value in arm.items() if key != _EDITION}
        if edition != shared:
            plan["own_presets"][name] = _presets(edition[_EDITION])
        if (plan["settings"] | arm).get("recipe") == "tuned":
            plan["name_parts"][name] = edition
    return {**record, "plan": plan, "bundled": {"demo": _frozen()["demo"]}}


def config_v3(path: Path, record: Record) -> Record:
    """It has a split, the linear head, no rules, and none of the methods that came later."""
    then: Record = {
        "data.cross_validate": 0,
        "model.head_type": "",
        "peft.dora.dora_rank": 8,
        "peft.dora.dora_scale": 1.0,
        "peft.dora.dora_sites": ("qkv",),
        "peft.convpass.channels": 8,
        "peft.convpass.bypass_scale": 1.0,
        "peft.convpass.bypass_dropout": 0.1,
        "peft.fact.fact_rank": 16,
        "peft.fact.fact_scale": 1.0,
        "peft.fact.fact_dropout": 0.1,
        "train.probe_size": 0,
        "train.rules": (),
    }
    return then | record


def config_v4(path: Path, record: Record) -> Record:
    """It has one class for each image, and a head on the whole of an uncut image."""
    then: Record = {
        "data.target": "auto",
        "data.grades": (),
        "data.tile_size": 0,
        "model.patch_head": False,
        "train.patch_probe": 0,
    }
    return then | record
