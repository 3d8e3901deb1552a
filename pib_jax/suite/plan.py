"""What a suite consists of: its cells, their searches and their trials. Imports no JAX."""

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

from pib_jax.config.keys import KEYS, SUITE_KEYS
from pib_jax.config.presets import Presets, Settings, presets_to_store
from pib_jax.data.benchmarks.tasks import TASKS, VTAB_GROUPS
from pib_jax.pipeline.request import run_config
from pib_jax.store.settings import LOCATIONS
from pib_jax.suite import names as usual_names
from pib_jax.suite.by_task import Rows, columns_of, row_for

RATE = "train.learning_rate"
Grid = dict[str, tuple[Any, ...]]
# Early stopping tries every point for a fifth of the epochs, and a quarter of them in full.
_SHORT_SHARE, _POINTS_PER_SURVIVOR, _LEAST_SURVIVORS = 0.2, 4, 2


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
    presets: Presets

    def config(self) -> ConfigDict:
        return run_config(self.settings, self.presets)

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
    grid: Grid
    seeds: tuple[int, ...]
    search_seeds: tuple[int, ...]
    baseline: str
    # By arm, its own values of `suite.learning_rates`, `suite.search` or both.
    own_grids: dict[str, Settings] = dataclasses.field(default_factory=dict)
    early_stopping: bool = False
    names: dict[str, str] = dataclasses.field(default_factory=dict)  # For a paper.
    label: str = SUITE_KEYS["suite.label"].default
    # The defaults, recipes and methods as they were when the suite began.
    presets: Presets = dataclasses.field(default_factory=presets_to_store)
    # By arm: other presets than the suite's, and more that its runs' folders are named for.
    own_presets: dict[str, Presets] = dataclasses.field(default_factory=dict)
    name_parts: dict[str, Settings] = dataclasses.field(default_factory=dict)
    # The rows of `suite.by_task`: by arm, and under "" for the arms without a table of their own.
    by_task: dict[str, Rows] = dataclasses.field(default_factory=dict)

    @property
    def columns(self) -> list[Column]:
        points = [tuple(point.items()) for point in _product(self.sweep)]
        return [Column(arm, point) for point in points for arm in self.arms]

    @property
    def searched_keys(self) -> list[str]:
        return [*dict.fromkeys(key for arm in self.arms for key in self.grid_of(arm))]

    @property
    def tabled_keys(self) -> list[str]:
        return [*dict.fromkeys(key for arm in self.arms for key in columns_of(self.table_of(arm)))]

    def table_of(self, arm: str) -> Rows:
        return self.by_task.get(arm) or self.by_task.get("", {})

    def row_of(self, arm: str, task: str) -> Settings:
        """What the arm's table sets on this task."""
        rows = self.table_of(arm)
        return row_for(rows, task, self.tasks[task]) if rows else {}

    def asked_grid(self, arm: str) -> Grid:
        own = self.own_grids.get(arm)
        return grid_from(grid_keys(self.grid) | own) if own else self.grid

    def grid_of(self, arm: str) -> Grid:
        """What its table sets is not searched."""
        tabled = columns_of(self.table_of(arm))
        return {key: values for key, values in self.asked_grid(arm).items() if key not in tabled}

    @property
    def on_vtab(self) -> bool:
        """Whether every run has a VTAB-1k task, with its own 800 and 200 images."""
        tables = self.settings, self.grid, self.sweep, *self.arms.values()
        cut = any(table.get(key) for table in tables for key in ("data.shots", "data.folds"))
        return self.tasks.keys() <= VTAB_GROUPS.keys() and not cut

    def choices(self, cell: Cell) -> list[Settings]:
        return _product(self.grid_of(cell.column.method))

    def survivors(self, arm: str) -> int:
        """How many points of its grid get runs of full length."""
        points = size_of(self.grid_of(arm))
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

    @property
    def keeps_last(self) -> bool:
        return self.protocol == "vtab" or self.settings.get("train.select") == "last"

    def describe_protocol(self, official: bool = True) -> str:
        """Only `official` data has VTAB-1k's numbers of images."""
        counted = official and self.on_vtab
        kept = "its last epoch" if self.keeps_last else "its best validation epoch"
        if self.protocol == "vtab":
            name = "VTAB's" + ", as in most published tables" * counted
            images = f"{'all 1,000' if counted else 'the'} training and validation images"
        else:
            name = "the PIB paper's" + ", but for the kept epoch" * self.keeps_last
            images = f"the {'800 ' * counted}training images"
        searches = {self.shown(arm): self._describe_search(arm) for arm in self.arms}
        search = " ".join(f"{arm} {text}." for arm, text in searches.items())
        if len(texts := set(searches.values())) == 1:
            search = f"Every method {texts.pop()}.".replace("Every method has no", "No")
        if any(size_of(self.grid_of(arm)) > 1 for arm in self.arms):
            search += (
                f" A search run learns from the {'800 ' * counted}training images, and is scored "
                f"on the {'200 ' * counted}validation images."
            )
        final = f"Each final run (seeds {', '.join(map(str, self.seeds))}) learns from {images}"
        unlike = " Most published tables train on all 1,000, which gives about two points more."
        return f"Protocol: {name}. {search} {final} and keeps {kept}." + unlike * (
            counted and self.protocol != "vtab"
        )

    def _describe_search(self, arm: str) -> str:
        grid, seeds = self.grid_of(arm), len(self.search_seeds)
        tabled = ", ".join(columns_of(self.table_of(arm)))
        table = f"takes {tabled} for each task from a table, and " * bool(tabled)
        if size_of(grid) == 1:
            return f"{table}has no search{f' ({describe(_product(grid)[0])})' if grid else ''}"
        runs = f"{self.survivors(arm) * seeds} runs"
        if self.survivors(arm) < size_of(grid):
            runs = f"{size_of(grid) * seeds} runs of a fifth of the epochs and then {runs}"
        values = "; ".join(f"{key} in {', '.join(map(show, v))}" for key, v in grid.items())
        return f"{table}searches {values}, with {runs} per task"

    def _trial(self, cell: Cell, stage: str, choice: Settings, seed: int) -> Trial:
        own = self.arms[cell.column.method] | self.row_of(cell.column.method, cell.task)
        own |= {**dict(cell.column.swept), **choice, "seed": seed}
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
        named = fixed(self.settings) | own | self.name_parts.get(cell.column.method, {})
        identity = json.dumps(named, sort_keys=True)
        name = f"{stage}-seed{seed}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"
        extras = {"train.probe": False, "train.report": False, "train.select": "best"}
        # A row must be its own method's, on the same model and for the same steps as the others.
        extras |= {"train.keep_probe": False, "train.use_clock": False}
        extras |= {} if (self.settings | own).get("train.init_from") else {"model.blocks": 0}
        extras |= {"train.feature_bank": 0, "data.cross_validate": 0}
        settings = extras | self.settings | own | {"data.source": self.tasks[cell.task]}
        path = Path("runs", _slug(cell.task), _slug(cell.column.name), name)
        presets = self.own_presets.get(cell.column.method, self.presets)
        return Trial(cell, stage, seed, choice, settings, path, presets)


def fixed(settings: Settings) -> Settings:
    """The shared settings that may not change once a suite has begun."""
    return {
        name: value
        for name, value in settings.items()
        if name not in LOCATIONS and not (name in KEYS and KEYS[name].free)
    }


def shared_choices(config: ConfigDict) -> tuple[object, ...]:
    """On one task, runs that agree in this get the same model and steps."""
    given = (config[name] for name in KEYS["auto"].choices if name != "train.rate_scale.head")
    return config.train.minutes, config.model.heads, config.data.shots, *given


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


def grid_keys(grid: Grid) -> Settings:
    """The settings that give this grid."""
    others = {key: values for key, values in grid.items() if key != RATE}
    return {"suite.learning_rates": grid.get(RATE, ()), "suite.search": others}


def grid_from(keys: Settings) -> Grid:
    rates = {RATE: keys["suite.learning_rates"]} if keys["suite.learning_rates"] else {}
    return {name: in_order(v) for name, v in (rates | (keys["suite.search"] or {})).items()}


def size_of(grid: Grid) -> int:
    return math.prod(map(len, grid.values()))


def _product(grid: Grid) -> list[Settings]:
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def _slug(name: str) -> str:
    """A folder name. One that had to be changed ends in a digest, so that no two coincide."""
    safe = re.sub(r"[^a-z0-9_]+", "-", name.lower()).strip("-")[:60]
    if safe == name or name in TASKS:
        return safe
    return f"{safe}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:6]}".lstrip("-")
