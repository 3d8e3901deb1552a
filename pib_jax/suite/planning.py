"""From what a user set to a checked `Plan`. Imports no JAX."""

import dataclasses
import itertools
import re
from pathlib import Path
from typing import Any

from pib_jax.config.keys import GRID_KEYS, KEYS, SUITE_KEYS
from pib_jax.config.presets import BASELINES, METHODS, Settings
from pib_jax.data import catalog
from pib_jax.data.benchmarks.tasks import BENCHMARKS, TASKS
from pib_jax.errors import UserError, unknown_choice
from pib_jax.pipeline.request import run_config
from pib_jax.store.settings import LOCATIONS
from pib_jax.suite import by_task
from pib_jax.suite.plan import RATE, Plan, grid_from, in_order, size_of

_MOST_RUNS = 100_000  # The largest bundled suite has under 2,000.
_PATHS = (*LOCATIONS, "train.init_from", "data.other_tests")
_PER_TRIAL = {
    "seed": "suite.seeds",
    "data.source": "suite.tasks",
    "data.train_split": "suite.protocol",
}


def make_plan(given: Settings) -> Plan:
    """From what a config file and the flags set."""
    suite = {name.removeprefix("suite."): given.get(name) for name in SUITE_KEYS}
    settings = {name: value for name, value in given.items() if name not in SUITE_KEYS}
    method, seed = settings.pop("method", None), settings.pop("seed", 0)
    source = settings.pop("data.source", "")

    arms = _arms(suite["methods"], suite["arms"] or {}, method)
    own = {name: {k: arm.pop(k) for k in GRID_KEYS if k in arm} for name, arm in arms.items()}
    tables = {name: arm.pop("suite.by_task", "") for name, arm in arms.items()}
    rates = suite["learning_rates"]
    if rates is None and RATE not in settings and settings.get("recipe") != "release":
        taken = any(RATE in t for t in (*arms.values(), suite["sweep"] or {}))
        rates = () if taken else SUITE_KEYS["suite.learning_rates"].default
        if rates and settings.get("recipe") == "vpt":  # SGD needs far higher ones.
            rates = BASELINES["vpt_published"]["suite.learning_rates"]
    grid = grid_from({"suite.learning_rates": rates, "suite.search": suite["search"]})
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
    settings |= {name: where[name] for name in _PATHS if name in settings}  # Now absolute.
    plan = Plan(
        settings=settings,
        protocol=suite["protocol"] or "auto",
        tasks=tasks,
        arms=arms,
        sweep={name: in_order(values) for name, values in sweep.items()},
        grid=grid,
        baseline=suite["baseline"] or "",
        own_grids={name: keys for name, keys in own.items() if keys},
        early_stopping=bool(suite["early_stopping"]),
        by_task={
            arm: by_task.read(path)
            for arm, path in (tables | {"": suite["by_task"]}).items()
            if path
        },
        **presentation(given),
        **seeds,
    )
    if plan.protocol == "auto":
        as_published = plan.on_vtab and not _needs_validation(plan)
        plan = dataclasses.replace(plan, protocol="vtab" if as_published else "paper")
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


def check_size(plan: Plan) -> None:
    """Counts the runs without listing them."""
    points = (size_of(plan.grid_of(arm)) for arm in plan.arms)
    by_arm = (len(plan.seeds) + (count > 1) * count * len(plan.search_seeds) for count in points)
    if (runs := len(plan.tasks) * size_of(plan.sweep) * sum(by_arm)) > _MOST_RUNS:
        raise UserError(
            f"This suite would have {runs:,} runs, and the limit is {_MOST_RUNS:,}. Give fewer "
            "values in suite.search, suite.sweep or the seeds."
        )


def check_rows(plan: Plan) -> None:
    """No task may fall back on a default that its table was to replace."""
    for arm, task in itertools.product(plan.arms, plan.tasks):
        row = plan.row_of(arm, task)
        for key in plan.asked_grid(arm).keys() - plan.grid_of(arm).keys() - row.keys():
            raise UserError(
                f"The table of suite.by_task gives {key} in place of a search, but not for {task}."
            )


def _needs_validation(plan: Plan) -> bool:
    return plan.settings.get("train.select") == "best" or plan.scored_split == "val"


def _check(plan: Plan) -> None:
    check_size(plan)
    check_rows(plan)
    if len(plan.sweep) > 1:
        raise UserError(f"suite.sweep takes one key, not {', '.join(plan.sweep)}.")
    by_arm = [
        [*plan.grid_of(name), *plan.sweep, *{*arm, *by_task.columns_of(plan.table_of(name))}]
        for name, arm in plan.arms.items()
    ]
    varied = [name for names in by_arm for name in names]
    if plan.settings.get("data.cross_validate") or "data.cross_validate" in varied:
        raise UserError(
            "A suite chooses on a validation split, which data.cross_validate takes away. For "
            "folds, use data.folds, with a seed for each."
        )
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
    if plan.protocol == "vtab" and _needs_validation(plan):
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
    baselines = {name: arm for name, arm in BASELINES.items() if name not in METHODS}
    defined = defined | {name: arm | defined.get(name, {}) for name, arm in baselines.items()}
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
