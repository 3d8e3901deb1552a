"""What a suite consists of, worked out from its settings alone. Imports no JAX."""

import dataclasses
import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from pib_jax.config.keys import GRID_KEYS, KEYS, SUITE_KEYS
from pib_jax.config.presets import EARLIER_EDITIONS, LATEST_EDITION, METHODS, Settings
from pib_jax.data import catalog
from pib_jax.data.tasks import BENCHMARKS, TASKS
from pib_jax.errors import UserError, unknown_choice
from pib_jax.pipeline.request import run_config
from pib_jax.records.run_folder import LOCATIONS
from pib_jax.suite import names as usual_names

RATE, EDITION = "train.learning_rate", "recipe_edition"
Grid = dict[str, tuple[Any, ...]]
# Early stopping tries every point for a fifth of the epochs, and a quarter of them in full.
_SHORT_SHARE, _POINTS_PER_SURVIVOR, _LEAST_SURVIVORS = 0.2, 4, 2
_MOST_RUNS = 100_000  # The largest bundled suite has under 2,000.
_PER_TRIAL = {
    "seed": "suite.seeds",
    "data.source": "suite.tasks",
    "data.train_split": "suite.protocol",
}


class Column(NamedTuple):
    """One column of the tables: a method, at one value of the swept key if there is one."""

    method: str
    swept: tuple[tuple[str, Any], ...] = ()

    @property
    def name(self) -> str:
        return f"{self.method} ({describe(dict(self.swept))})" if self.swept else self.method


class Cell(NamedTuple):
    """The unit that has a search of its own."""

    task: str
    column: Column


@dataclasses.dataclass(frozen=True)
class Trial:
    cell: Cell
    stage: str  # "short", "search" or "final"
    seed: int
    choice: Settings  # The values of the searched keys.
    settings: Settings
    path: Path  # From the suite's folder.

    def config(self) -> ConfigDict:
        return run_config(self.settings)

    def __str__(self) -> str:
        parts = self.cell.task, self.cell.column.name, self.stage, describe(self.choice)
        return ", ".join(filter(None, (*parts, f"seed {self.seed}")))


@dataclasses.dataclass(frozen=True)
class Plan:
    settings: Settings  # What all runs share.
    protocol: str
    tasks: dict[str, str]  # Name to `data.source`.
    arms: dict[str, Settings]
    sweep: Grid
    grid: Grid  # Of the arms that have none of their own.
    seeds: tuple[int, ...]
    search_seeds: tuple[int, ...]
    baseline: str
    own_grids: dict[str, Grid] = dataclasses.field(default_factory=dict)  # By arm.
    early_stopping: bool = False
    names: dict[str, str] = dataclasses.field(default_factory=dict)  # For a paper.
    label: str = SUITE_KEYS["suite.label"].default

    @property
    def columns(self) -> list[Column]:
        points = [tuple(point.items()) for point in _product(self.sweep)]
        return [Column(arm, point) for point in points for arm in self.arms]

    @property
    def searched_keys(self) -> list[str]:
        return [*dict.fromkeys(key for arm in self.arms for key in self.grid_of(arm))]

    def grid_of(self, arm: str) -> Grid:
        return self.own_grids.get(arm, self.grid)

    def choices(self, cell: Cell) -> list[Settings]:
        return _product(self.grid_of(cell.column.method))

    def survivors(self, arm: str) -> int:
        """How many points of its grid get runs of full length."""
        points = _size(self.grid_of(arm))
        best = max(points // _POINTS_PER_SURVIVOR, _LEAST_SURVIVORS)
        return min(best, points) if self.early_stopping else points

    def shown(self, part: str | Column) -> str:
        """A task, an arm or a column, as a paper names it."""
        if isinstance(part, Column):
            return part._replace(method=self.shown(part.method)).name
        usual = usual_names.TASKS.get(part.rpartition("/")[2]) if part in TASKS else None
        return self.names.get(part) or usual or usual_names.METHODS.get(part, part)

    @property
    def scored_split(self) -> str:
        return "test" if self.settings.get("train.test", True) else "val"

    def cells(self, tasks: Iterable[str] | None = None) -> list[Cell]:
        tasks = self.tasks if tasks is None else tasks
        return [Cell(task, column) for task in tasks for column in self.columns]

    def short_runs(self, cell: Cell) -> list[Trial]:
        """Early stopping's first round. Empty where it would drop nothing."""
        choices = self.choices(cell)
        drops = self.survivors(cell.column.method) < len(choices)
        return [
            self._trial(cell, "short", c, s) for c in choices * drops for s in self.search_seeds
        ]

    def search(self, cell: Cell) -> list[Trial]:
        """Of the whole grid. Empty where there is nothing to choose between."""
        choices = self.choices(cell) if len(self.choices(cell)) > 1 else []
        return [self._trial(cell, "search", c, seed) for c in choices for seed in self.search_seeds]

    def finals(self, cell: Cell, choice: Settings) -> list[Trial]:
        return [self._trial(cell, "final", choice, seed) for seed in self.seeds]

    def describe_protocol(self) -> str:
        kept = "its last epoch"
        if self.protocol == "paper" and self.settings.get("train.select") != "last":
            kept = "its best validation epoch"
        name, split = {
            "paper": ("the paper's" + ", but for the kept epoch" * ("last" in kept), "training"),
            "vtab": ("VTAB's", "training and validation"),
        }[self.protocol]
        searches = {arm: self._describe_search(arm) for arm in self.arms}
        search = " ".join(f"{arm} {text}." for arm, text in searches.items())
        if len(set(searches.values())) == 1:
            grid = self.grid_of(arm := next(iter(self.arms)))
            search = f"Every method {searches[arm]}."
            if _size(grid) == 1:
                search = f"No search{f' ({describe(_product(grid)[0])})' if grid else ''}."
        return (
            f"Protocol: {name}. {search} Each final run (seeds {', '.join(map(str, self.seeds))}) "
            f"learns from the {split} images and keeps {kept}."
        )

    def _describe_search(self, arm: str) -> str:
        grid, seeds = self.grid_of(arm), len(self.search_seeds)
        if _size(grid) == 1:
            return f"has no search{f' ({describe(_product(grid)[0])})' if grid else ''}"
        runs = f"{self.survivors(arm) * seeds} runs"
        if self.survivors(arm) < _size(grid):
            runs = f"{_size(grid) * seeds} runs of a fifth of the epochs and then {runs}"
        values = "; ".join(f"{key} in {', '.join(map(show, v))}" for key, v in grid.items())
        return f"searches {values} on the validation split, with {runs} per task"

    def _trial(self, cell: Cell, stage: str, choice: Settings, seed: int) -> Trial:
        own = {**self.arms[cell.column.method], **dict(cell.column.swept), **choice, "seed": seed}
        if stage != "final":
            own["train.test"] = False
        if stage == "short":
            own["train.shorten_to"] = _SHORT_SHARE * (self.settings | own).get(
                "train.shorten_to", 1
            )
        if self.protocol == "vtab":
            own |= {"train.select": "last", "data.train_split": "train"}
            if stage == "final":
                own["data.train_split"] = "trainval"
        # Data and weights may move, so where they lie is no part of a trial's name.
        named = fixed(self.settings) | own
        if named.get("recipe") not in EARLIER_EDITIONS:
            named.pop(EDITION, None)
        identity = json.dumps(named, sort_keys=True)
        name = f"{stage}-seed{seed}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"
        extras = {"train.probe": False, "train.report": False, "train.select": "best", EDITION: 1}
        settings = extras | self.settings | own | {"data.source": self.tasks[cell.task]}
        path = Path("runs", _slug(cell.task), _slug(cell.column.name), name)
        return Trial(cell, stage, seed, choice, settings, path)


def fixed(settings: Settings) -> Settings:
    """The shared settings that may not change once a suite has begun."""
    return {
        name: value
        for name, value in settings.items()
        if name not in LOCATIONS and not (name in KEYS and KEYS[name].free)
    }


def show(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({','.join(map(show, value))})"
    return f"{value:g}" if isinstance(value, float) else str(value)


def describe(settings: Settings) -> str:
    return " ".join(f"{key.rsplit('.')[-1]}={show(value)}" for key, value in settings.items())


def in_order(values: Iterable[Any]) -> tuple[Any, ...]:
    """Without repeats, and numbers from low to high."""
    distinct = tuple(dict.fromkeys(values))
    return tuple(sorted(distinct)) if isinstance(distinct[0], int | float) else distinct


def make_plan(given: Settings) -> Plan:
    """From what a config file and the flags set."""
    suite = {name.removeprefix("suite."): given.get(name) for name in SUITE_KEYS}
    settings = {name: value for name, value in given.items() if name not in SUITE_KEYS}
    method, seed = settings.pop("method", None), settings.pop("seed", 0)
    source = settings.pop("data.source", "")
    if (edition := settings.pop(EDITION, LATEST_EDITION)) > 1:  # A plan of the first names none.
        settings[EDITION] = edition
    protocol = suite["protocol"] or SUITE_KEYS["suite.protocol"].default

    arms = _arms(suite["methods"], suite["arms"] or {}, method)
    own = {name: {k: arm.pop(k) for k in GRID_KEYS if k in arm} for name, arm in arms.items()}
    rates = suite["learning_rates"]
    if rates is None and RATE not in settings and settings.get("recipe") != "release":
        taken = any(RATE in t for t in (*arms.values(), suite["sweep"] or {}))
        rates = () if taken else SUITE_KEYS["suite.learning_rates"].default
    shared = {"suite.learning_rates": rates, "suite.search": suite["search"]}
    grid = _grid(shared)
    sweep = suite["sweep"] or {}
    if suite["seeds"] is None and seed:
        suite["seeds"] = (seed,)
    seeds: dict[str, Any] = {}
    for name in ("seeds", "search_seeds"):
        if suite[name] == ():
            raise UserError(f"suite.{name} is empty. Give one seed or more.")
        seeds[name] = in_order(suite[name] or SUITE_KEYS[f"suite.{name}"].default)
    tasks = _tasks(suite["tasks"] or (source,))
    where = run_config({**settings, "data.source": next(iter(tasks.values()))})
    for name in (*grid, *sweep):
        settings.pop(name, None)
    settings |= {name: where[name] for name in LOCATIONS if name in settings}  # Now absolute.
    plan = Plan(
        settings=settings,
        protocol=protocol,
        tasks=tasks,
        arms=arms,
        sweep={name: in_order(values) for name, values in sweep.items()},
        grid=grid,
        baseline=suite["baseline"] or "",
        own_grids={name: _grid(shared | keys) for name, keys in own.items() if keys},
        early_stopping=bool(suite["early_stopping"]),
        **presentation(given),
        **seeds,
    )
    _check(plan)
    return plan


def presentation(given: Settings) -> dict[str, Any]:
    """The fields of a plan that change only how its tables read, where they are given."""
    fields: dict[str, Any] = {}
    if (names := given.get("suite.names")) is not None:
        fields["names"] = {str(name): str(shown) for name, shown in names.items()}
    if (label := given.get("suite.label")) is not None:
        if not re.fullmatch(r"[A-Za-z0-9:._-]+", label):
            raise UserError(f"suite.label takes letters, digits and : . _ -, not {label!r}.")
        fields["label"] = label
    return fields


def grid_keys(grid: Grid) -> Settings:
    """The settings that give this grid."""
    others = {key: values for key, values in grid.items() if key != RATE}
    return {"suite.learning_rates": grid.get(RATE, ()), "suite.search": others}


def _grid(keys: Settings) -> Grid:
    rates = {RATE: keys["suite.learning_rates"]} if keys["suite.learning_rates"] else {}
    return {name: in_order(v) for name, v in (rates | (keys["suite.search"] or {})).items()}


def _size(grid: Grid) -> int:
    return math.prod(map(len, grid.values()))


def check_size(plan: Plan) -> None:
    """Counts the runs without listing them."""
    points = (_size(plan.grid_of(arm)) for arm in plan.arms)
    by_arm = (len(plan.seeds) + (count > 1) * count * len(plan.search_seeds) for count in points)
    if (runs := len(plan.tasks) * _size(plan.sweep) * sum(by_arm)) > _MOST_RUNS:
        raise UserError(
            f"This suite would have {runs:,} runs, and the limit is {_MOST_RUNS:,}. Give fewer "
            "values in suite.search, suite.sweep or the seeds."
        )


def _check(plan: Plan) -> None:
    check_size(plan)
    if len(plan.sweep) > 1:
        raise UserError(f"suite.sweep takes one key, not {', '.join(plan.sweep)}.")
    by_arm = [[*plan.grid_of(name), *plan.sweep, *arm] for name, arm in plan.arms.items()]
    varied = [name for names in by_arm for name in names]
    for name in (*plan.settings, *varied):
        if name in _PER_TRIAL and plan.settings.get(name) != KEYS[name].default:
            raise UserError(f"A suite sets {name} for each run. Use {_PER_TRIAL[name]}.")
    for name in varied:
        if name in ("train.test", "train.select"):
            raise UserError(f"{name} is part of the protocol, so it must be the same for all runs.")
        if any(names.count(name) > 1 for names in by_arm):
            raise UserError(
                f"{name} is set by more than one of the search, suite.sweep and the methods. "
                "Leave it to one of them."
            )
    if plan.protocol == "vtab" and (
        plan.settings.get("train.select") == "best" or plan.scored_split == "val"
    ):
        raise UserError(
            "suite.protocol=vtab trains on the validation images, so they can neither choose an "
            "epoch nor give a score. Leave out train.select and train.test."
        )


def _arms(
    names: tuple[str, ...] | None, defined: dict[str, Settings], method: str | None
) -> dict[str, Settings]:
    if names is None:
        alone = (method,) if method and method != KEYS["method"].default else ()
        names = tuple(defined) or alone or SUITE_KEYS["suite.methods"].default
    if not names:
        raise UserError("suite.methods is empty. Give one method or more.")
    for name in names:
        if name not in defined and name not in METHODS:
            raise unknown_choice("method", name, dict.fromkeys([*defined, *METHODS]))
    return {
        name: {"method": name if name in METHODS else method or KEYS["method"].default}
        | defined.get(name, {})
        for name in names
    }


def _tasks(given: tuple[str, ...]) -> dict[str, str]:
    """A path is named by its last part, and by as many more as tell it from the others."""
    expanded = (task for one in given for task in BENCHMARKS.get(one, (one,)))
    sources = dict.fromkeys(run_config({"data.source": task}).data.source for task in expanded)
    paths = [Path(source).parts for source in sources]
    tasks = {}
    for source, parts in zip(sources, paths, strict=True):
        name = source
        if source not in (*TASKS, *catalog.BUILT_IN) and Path(source).is_absolute():
            others = [other for other in paths if other != parts]
            count = next(n for n in itertools.count(1) if all(o[-n:] != parts[-n:] for o in others))
            name = "/".join(parts[-count:])
        tasks[name] = source
    return tasks


def _product(grid: Grid) -> list[Settings]:
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def _slug(name: str) -> str:
    """A folder name. One that had to be changed ends in a digest, so that no two coincide."""
    safe = re.sub(r"[^a-z0-9_]+", "-", name.lower()).strip("-")[:60]
    if safe == name or name in TASKS:
        return safe
    return f"{safe}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:6]}".lstrip("-")
