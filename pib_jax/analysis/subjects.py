"""Which runs are compared, and how they are grouped. Imports no JAX."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pib_jax.config.build import build_config, flatten
from pib_jax.config.presets import AS_PROBE, Settings
from pib_jax.data.benchmarks.tasks import VTAB_GROUPS
from pib_jax.errors import UserError, unknown_choice
from pib_jax.pages.names import shown, shown_paths
from pib_jax.store.result import Result, first_blocks, method_of
from pib_jax.store.run_folder import RunFolder
from pib_jax.store.settings import LOCATIONS, defining

# They change neither the model nor what it learns, or the panels show them already.
_UNLABELLED = {*LOCATIONS, "seed", "method", "recipe", "data.image_size", "train.minutes"}
_UNLABELLED |= {"train.test", "train.probe", "train.layer_metrics"}
_UNLABELLED |= {"data.val_fraction", "data.test_fraction"}  # The runs have the same split.

History = list[dict[str, Any]]  # A run's log, with a row for each epoch.


@dataclasses.dataclass(frozen=True)
class Subject:
    """One run. Those of a series differ only in seed or task, and a panel has axes of its own."""

    folder: RunFolder
    name: str
    series: str
    panel: str
    task: str
    result: Result
    baseline: str = ""  # The series to set it against, where a suite says.
    backbone: str = ""  # With the image size, where the panel is only some of its tasks.
    label: str = ""  # For the series, if the user chose one.

    @property
    def seed(self) -> int:
        return int(self.result["seed"])

    def history(self) -> History:
        try:
            lines = self.folder.metrics.read_text(encoding="utf-8-sig").splitlines()
            return [json.loads(line) for line in lines if line.strip()]
        except (OSError, ValueError):
            raise UserError(
                f"{self.folder.metrics} is missing or damaged. Copy the whole run folder."
            ) from None


def from_runs(paths: Sequence[Path]) -> list[Subject]:
    """Runs on the same data. Each series is named by its method, and by what else sets it apart."""
    folders = list({RunFolder(p).path.resolve(): RunFolder(p) for p in paths}.values())
    for folder in folders:
        folder.require_finished()
    results = [folder.result() for folder in folders]
    for folder, result in zip(folders, results, strict=True):
        first, data = results[0]["data"], result["data"]
        # An imported run knows its data only by name.
        told_by = "fingerprint" if data["fingerprint"] and first["fingerprint"] else "name"
        same = dict(data)[told_by] == dict(first)[told_by]
        if not same or len(result["classes"]) != len(results[0]["classes"]):
            raise UserError(
                f"{folders[0].path} ({first['name']}) and {folder.path} ({data['name']}) were "
                "trained on different data or splits, so their layers cannot be compared. "
                "Diagnose them separately, or give a suite's folder."
            )
    settings = [defining(folder.settings()) for folder in folders]
    for own, result in zip(settings, results, strict=True):
        if method_of(result) != own["method"]:
            own |= AS_PROBE | {"method": "linear"}
    names, panels = shown_paths([folder.path for folder in folders]), _backbones(results)
    runs = zip(folders, names, settings, panels, results, strict=True)
    return [
        Subject(folder, name, _series(own, settings), panel, shown(first["name"]), result)
        for folder, name, own, panel, result in runs
    ]


def from_suite(runs: Sequence[tuple[Path, str, str, str]]) -> list[Subject]:
    """From each final run's folder, task, method and baseline. VTAB's tasks are joined by group."""
    results = [RunFolder(path).result() for path, *_ in runs]
    subjects, tasks, backbones = [], {task for _, task, *_ in runs}, _backbones(results)
    names = shown_paths([path for path, *_ in runs])
    for run, name, result, backbone in zip(runs, names, results, backbones, strict=True):
        path, task, method, base = run
        folder, panel = RunFolder(path), f"{backbone}, {_group(task, tasks)}"
        subjects.append(Subject(folder, name, method, panel, task, result, base, backbone))
    return subjects


def with_labels(subjects: list[Subject], labels: Mapping[str, str]) -> list[Subject]:
    known = dict.fromkeys(subject.series for subject in subjects)
    for name in labels.keys() - known.keys():
        raise unknown_choice("name in --labels", name, known)
    return [dataclasses.replace(s, label=labels.get(s.series, "")) for s in subjects]


def _group(task: str, tasks: set[str]) -> str:
    """A part of one of VTAB's groups says that it is a part, and a lone task has its own name."""
    members = {other for other, group in VTAB_GROUPS.items() if group == VTAB_GROUPS.get(task)}
    if len(here := members & tasks) < 2:
        return task
    share = f" ({len(here)} of {len(members)} tasks)" * (here != members)
    return VTAB_GROUPS[task].capitalize() + share


def _backbones(results: list[Result]) -> list[str]:
    """A name for each run's backbone and image size, the same only where the weights are."""
    names: dict[str, str] = {}
    for backbone in (result["backbone"] for result in results):
        name = Path(backbone["name"]).name
        taken = f" ({backbone['fingerprint'][:6]})" * (name in names.values())
        names.setdefault(backbone["fingerprint"], name + taken)
    return [
        f"{names[r['backbone']['fingerprint']]}{first_blocks(r)} at {r['image_size']} px"
        for r in results
    ]


def _series(own: Settings, everyone: list[Settings]) -> str:
    def departures(settings: Settings) -> Settings:
        """From what the method would have set anyway."""
        try:
            usual = flatten(build_config({"method": settings["method"], "data.source": "any"}))
        except UserError:  # A method of the user's own, whose file was not given.
            usual = {}
        return {k: v for k, v in settings.items() if k not in _UNLABELLED and usual.get(k) != v}

    keys = dict.fromkeys(key for settings in everyone for key in departures(settings))
    telling = [key for key in keys if any(other[key] != own[key] for other in everyone)]

    def text(key: str) -> str:
        """The runs' paths are told apart, without the folders above them."""
        values = [v if isinstance(v := other[key], tuple) else (v,) for other in (own, *everyone)]
        return ",".join(shown_paths([str(one) for row in values for one in row])[: len(values[0])])

    extra = " ".join(f"{key.split('.', 1)[-1]}={text(key)}" for key in telling)
    return f"{own['method']} ({extra})" if extra else str(own["method"])
