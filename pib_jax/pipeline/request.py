"""What a user asked for: its config, its folder, and whether it is already done.

Imports no JAX, so that a mistake or a finished run is answered at once.
"""

import contextlib
import dataclasses
import hashlib
import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from pib_jax.config import files
from pib_jax.config.build import SETTLES, build_config, flatten, nest
from pib_jax.config.files import Command
from pib_jax.config.keys import KEYS, SUITE_KEYS, check_setting
from pib_jax.config.presets import Presets, Settings, own_settings
from pib_jax.data import catalog
from pib_jax.data.benchmarks import preparation
from pib_jax.data.benchmarks.tasks import TASKS, canonical_source
from pib_jax.data.dataset import Dataset, Listing
from pib_jax.data.reopen import DataChangedError, digest_of_listing
from pib_jax.errors import UserError
from pib_jax.models.weights import locate
from pib_jax.pipeline import parents, rules, stale
from pib_jax.pipeline.data import list_data, other_tests, reading_of, recall_data
from pib_jax.storage import local_path
from pib_jax.store import extensions
from pib_jax.store.result import Result
from pib_jax.store.run_folder import RunFolder
from pib_jax.store.settings import LOCATIONS, defining, stored_settings

logger = logging.getLogger(__name__)

_RUNS = Path("runs")


@dataclasses.dataclass(frozen=True)
class Request:
    """A run to start or resume."""

    given: Settings  # The keys that the user set.
    bundled: dict[str, Settings]  # Those that came from one of our configs, by its name.
    config: ConfigDict  # A started run's own. In a new run's, the keys to be chosen are None.
    folder: RunFolder
    moved: bool = False  # Whether a started run's data or backbone is now in another place.


def read_command(spec: str, overrides: Sequence[str] = ()) -> Command:
    """`spec` names a config file, or the config.json of a run whose plan is to be repeated."""
    if spec.endswith(".json") and ":" not in spec[2:]:
        settings = stored_settings(local_path(spec)) | {"auto": ()}
        del settings["train.devices"]
        return Command(files.parse_overrides(overrides), settings)
    return files.read_command(spec, overrides)


def open_request(
    command: Command, workdir: Path | str | None, presets: Presets | None = None
) -> Request:
    """A started run keeps its own config. A command that contradicts it is refused.

    Without a `workdir`, data that has changed since the command's last run gets a new folder.
    """
    if workdir is not None:
        return _open(command, workdir, presets)
    usual = default_workdir(_normalised(command.settings()))
    found = None if RunFolder(usual).started else _find(command, usual)
    request = found or _open(command, usual, presets)
    if request.folder.started and _has_other_data(request):
        logger.info("The data has changed since %s began, so that run stays.", request.folder.path)
        now = digest_of_listing(list_data(request.config), request.config.data.workers)
        return _open(command, f"{usual}-{now[:8]}", presets)
    return request


def _has_other_data(request: Request) -> bool:
    """Any other fault is reported later."""
    if preparation.missing([request.config.data.source], request.config.data.root):
        return False
    try:
        recall_data(request.config, request.folder)
    except UserError as error:
        return isinstance(error, DataChangedError)
    return False


def _open(command: Command, workdir: Path | str, presets: Presets | None) -> Request:
    folder = RunFolder(workdir)
    folder.require_usable()
    if folder.started:
        return _reopen(command, folder, presets)
    given = _normalised(command.settings())
    return Request(given, command.to_store(), run_config(given, presets), folder)


def run_config(given: Mapping[str, Any], presets: Presets | None = None) -> ConfigDict:
    """A new run's checked config."""
    config = build_config(parents.with_their_settings(_normalised(given)), presets)
    reading_of(config)  # It checks the keys.
    return config


def default_workdir(given: Settings) -> Path:
    own = {k: v for k, v in own_settings(given.get("method")).items() if v != KEYS[k].default}
    named = {name: KEYS[name].default for name in ("seed", "method")} | defining(own | given)
    digest = hashlib.sha256(json.dumps(named, sort_keys=True).encode()).hexdigest()[:8]
    parts = (Path(named.get(k, "")).stem for k in ("data.source", "method", "model.backbone"))
    name = "-".join(re.sub(r"[^\w.]+", "_", part)[:40] for part in parts if part)
    return _RUNS / f"{name}-seed{named['seed']}-{digest}"


def finished_result(request: Request, data: Dataset | Listing | None = None) -> Result | None:
    """The result, if the run has finished. Changed data is refused.

    It is None if the data or the backbone has moved: `prepare` must look at that.
    """
    config, folder = request.config, request.folder
    if request.moved or not folder.finished:
        return None
    result, source = folder.result(), config.data.source
    folder.require_intact(result)
    if result["model"]["file"] != folder.checkpoints.name:  # Those take JAX to read.
        folder.model_weights()
    rules.require_present(folder)
    stale.require_same_backbone(config, folder, result)
    extensions.warn_if_edited(folder.path, result)
    if data is None and preparation.missing([source], config.data.root):
        logger.warning("%s is not here, so whether it has changed was not checked.", source)
    else:
        recall_data(config, folder, data)
    stale.require_same_other_tests(config, folder, result)
    return result


def _find(command: Command, usual: Path) -> Request | None:
    """A run of this command under another name, as when one of our configs has changed since."""
    data, seed = usual.name.partition("-")[0], usual.name.split("-")[-2]
    for path in sorted(_RUNS.glob(f"{data}-*-{seed}-*/config.json")):
        with contextlib.suppress(UserError):
            found = _reopen(command, RunFolder(path.parent), None)
            set_here = {name for name, value in found.given.items() if value != "auto"}
            if not (found.moved or set_here.intersection(found.config.auto)):
                return found
    return None


def _reopen(command: Command, folder: RunFolder, presets: Presets | None) -> Request:
    """A resume may change the free keys, and where the data and the backbone lie."""
    stored, inputs = folder.settings(), folder.inputs()
    folder.require_intact()
    folder.require_same_parent()
    given = _normalised(command.settings(inputs["bundled"]))
    if _absolute(given.get("data.source", "")) == stored["data.source"]:  # It may be gone.
        given["data.source"] = stored["data.source"]
    doubtful = _given_otherwise(given, inputs["given"], stored)
    may_change = {name for name in doubtful if name in LOCATIONS or KEYS[name].free}
    now = (
        given if set(doubtful) <= may_change & given.keys() else flatten(run_config(given, presets))
    )
    changes, differences = {}, []
    for name in doubtful:
        value = now.get(name, "auto")
        if value == stored[name] or (name not in now and name in stored["auto"]):
            continue
        if name in may_change and name in now:
            changes[name] = value
        elif not KEYS[name].free:
            differences.append(f"{name} ({stored[name]!r} there, {value!r} now)")
    if differences:
        raise folder.another_run("; ".join(differences))
    bundled, moved = command.to_store(inputs["bundled"]), bool(changes.keys() & LOCATIONS)
    return Request(given, bundled, nest(stored | changes), folder, moved)


def _given_otherwise(given: Settings, before: Settings, stored: Settings) -> list[str]:
    """The keys in which a command may differ from a run's first. No default of ours counts."""
    as_stored, own = json.loads(json.dumps(given)), own_settings(given.get("method"))
    names = {name for name in KEYS if as_stored.get(name) != before.get(name)}
    names |= {name for name in own.keys() - given.keys() if own[name] != stored[name]}
    names |= {SETTLES[name] for name in names & SETTLES.keys() if name in stored["auto"]}
    if "auto" in names:
        names = names - {"auto"} | set(KEYS["auto"].choices)
    return [k for k in KEYS if k in names and (k not in given or given[k] != stored[k])]


def _normalised(given: Mapping[str, Any]) -> Settings:
    """Checked, with task aliases replaced and local paths made absolute."""
    given = {name: check_setting(name, value) for name, value in given.items()}
    given = {name: value for name, value in given.items() if name not in SUITE_KEYS}
    if source := given.get("data.source"):
        given["data.source"] = source = canonical_source(source)
    if tests := given.get("data.other_tests"):
        sources = other_tests(tests, source or "").items()
        given["data.other_tests"] = tuple(_absolute(n) if _is_path(s) else n for n, s in sources)
    is_path = {
        "data.source": _is_path,
        "data.group": lambda group: group.lower().endswith(".csv"),
        "model.backbone": locate.is_path,
        **dict.fromkeys(("data.root", "train.init_from", "train.refit_of"), bool),
    }
    paths = [name for name, test in is_path.items() if given.get(name) and test(given[name])]
    return given | {name: _absolute(given[name]) for name in paths}


def _is_path(source: str) -> bool:
    named = source in catalog.BUILT_IN or source in TASKS
    return not named and os.path.exists(os.path.expanduser(source))  # noqa: PTH110, PTH111 (never raise)


def _absolute(path: str) -> str:
    return str(Path(os.path.expanduser(path)).absolute())  # noqa: PTH111 (never raises)
