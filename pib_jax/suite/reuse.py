"""`suite.reuse`: finished runs of other suites, copied in place of training them again.

A run is copied wherever the settings come to the same, whatever the arms are called, and its
`result.json` says where from. One that `tuned` sizes, or with `train.init_from` or
`data.other_tests`, is never copied.
"""

import json
import shutil
from collections.abc import Sequence

from ml_collections import ConfigDict

from pib_jax.config.build import flatten, with_choices
from pib_jax.config.extensions import sources_of
from pib_jax.config.presets import Settings
from pib_jax.data.benchmarks.tasks import TASKS
from pib_jax.errors import UserError
from pib_jax.models.published import BACKBONES
from pib_jax.pipeline.request import Request
from pib_jax.storage import local_path, scratch_folder
from pib_jax.store.run_folder import RunFolder
from pib_jax.store.settings import defining


def identity(settings: Settings) -> str:
    """Equal for settings that make the same run, however they came about."""
    shape = row.shape if (row := BACKBONES.get(settings["model.backbone"])) else {}
    if settings["model.prompt_depth"] == (shape.get("depth") or sum(shape.get("depths", ()))):
        settings = settings | {"model.prompt_depth": 0}
    if settings["data.source"] in TASKS:  # Either value selects alike there.
        settings = settings | {"train.select_by": "accuracy"}
    settings = settings | dict.fromkeys(settings["auto"])
    return json.dumps(defining(settings), sort_keys=True)


class FinishedRuns:
    def __init__(self, folders: Sequence[str]) -> None:
        """Each folder is a suite, or holds suites."""
        self._runs: dict[str, RunFolder] = {}
        for folder in map(local_path, folders):
            suites = [*folder.glob("suite.json"), *sorted(folder.glob("*/suite.json"))]
            if not suites:
                raise UserError(f"suite.reuse: {folder} is not a suite, and holds none.")
            for result in (
                r for s in suites for r in sorted(s.parent.glob("runs/*/*/*/result.json"))
            ):
                run = RunFolder(result.parent)
                self._runs.setdefault(identity(run.settings()), run)

    def find(self, config: ConfigDict) -> RunFolder | None:
        """None for a run with automatic choices, as one suite's runs must share their budget; or
        with further inputs, which may have changed."""
        budgeted = set(config.auto) - {"train.rate_scale.head"}
        unsure = budgeted or config.train.init_from or config.data.other_tests
        if unsure or not (run := self._runs.get(identity(settings := flatten(config)))):
            return None
        theirs = {name: kept["sha256"] for name, kept in run.inputs().get("extensions", {}).items()}
        ours = {name: source.sha256 for name, source in sources_of(settings).items()}
        return run if ours == theirs else None

    def __bool__(self) -> bool:
        return bool(self._runs)


def copy_run(source: RunFolder, request: Request) -> None:
    """It appears whole or not at all, with this suite's spelling of its settings."""
    target, settings = request.folder.path, flatten(with_choices(request.config, source.settings()))
    with scratch_folder(target.parent, ["run"]) as scratch:
        copy = RunFolder(shutil.copytree(source.path, scratch / "run"))
        copy.record(settings, {**source.inputs(), "given": request.given, "bundled": {}})
        copy.write("result.json", {**source.result(), "reused_from": str(source.path.absolute())})
        copy.path.replace(target)
