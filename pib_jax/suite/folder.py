"""A suite's folder: the stored plan, and how far each trial has come. Imports no JAX.

The runs' own files are the only state, so any process may be killed at any moment.
"""

import dataclasses
import itertools
import statistics
from pathlib import Path
from typing import Any

from pib_jax.config.keys import KEYS, check_setting
from pib_jax.config.presets import Settings
from pib_jax.errors import UserError, unknown_choice
from pib_jax.storage import local_path, read_json, require_plain_path, write_json
from pib_jax.store.migrations import SUITE_FORMAT, migrate
from pib_jax.store.result import Result, val_score
from pib_jax.store.run_folder import RunFolder
from pib_jax.suite.plan import Cell, Grid, Plan, Trial, fixed, grid_keys, in_order
from pib_jax.suite.planning import check_rows, check_size

_EXECUTOR_KEYS = ("suite.executor", "suite.jobs", "suite.slurm")
_SHELL_OPTIONS = {"setup", "teardown", "srun_args", "additional_parameters"}  # Of `suite.slurm`.

TABLES = (
    "results.csv",
    "search.csv",
    "summary.csv",
    "table.md",
    "table.tex",
    "paper.tex",
    "report.html",
)


class SuiteFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = local_path(path)
        self._record = self.path / "suite.json"

    @property
    def started(self) -> bool:
        return self._record.is_file()

    def plan(self) -> Plan:
        return Plan(**_with_tuples(self._read()["plan"]))

    def extended_by(self, new: Plan) -> Plan:
        """All that the suite holds and all that `new` adds. Any other change is refused."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"The work directory {self.path} is a file. Choose another --workdir.")
        if not self.started:
            if RunFolder(self.path).started:
                raise UserError(f"{self.path} holds a single run. Choose another --workdir.")
            for name in TABLES:
                if (self.path / name).exists() and not any(self.path.glob("runs/*/*/*-seed*")):
                    raise UserError(
                        f"{self.path} holds a {name} that belongs to no suite. "
                        "Choose another --workdir."
                    )
        plan = self._joined(self.plan(), new) if self.started else new
        check_size(plan)
        check_rows(plan)
        if plan.baseline and plan.baseline not in plan.arms:
            raise unknown_choice("suite.baseline", plan.baseline, plan.arms)
        for name in plan.names.keys() - {*plan.arms, *plan.tasks}:
            raise unknown_choice("name in suite.names", name, [*plan.arms, *plan.tasks])
        return plan

    def own_settings(self, given: Settings) -> Settings:
        """All that the suite's last command set, for one that names no config."""
        plan, executor = self.plan(), self._read().get("executor")
        if executor is None and (self.path / "jobs").is_dir() and "suite.executor" not in given:
            raise UserError("This suite ran as jobs, and does not say how. Give suite.executor.")
        executor = executor or {}
        options = {name.removeprefix("slurm_") for name in executor.get("suite.slurm", ())}
        if "suite.slurm" not in given and (commands := options & _SHELL_OPTIONS):
            raise UserError(
                f"This suite's jobs have `{min(commands)}`, and commands are never taken from a "
                "folder. Give --config.suite.slurm again."
            )
        stored = {
            name: check_setting(name, value)
            for name, value in executor.items()
            if name in _EXECUTOR_KEYS
        }
        tasks = {} if "data.source" in given else {"suite.tasks": tuple(plan.tasks.values())}
        return plan.settings | stored | tasks | given

    def with_own_defaults(self, given: Settings) -> Settings:
        """The `suite.*` keys stay, where a later command omits them."""
        if not self.started:
            return given
        plan = self.plan()
        known: Settings = {
            "suite.seeds": None if given.get("seed") else plan.seeds,
            "suite.search_seeds": plan.search_seeds,
            "suite.protocol": plan.protocol,
            **grid_keys(plan.grid),
            "suite.early_stopping": plan.early_stopping,
            "suite.names": plan.names,
            "suite.label": plan.label,
            "suite.sweep": plan.sweep,
        }
        named = {"suite.methods", "suite.arms"} & given.keys()
        if not named and given.get("method") in (None, KEYS["method"].default):
            own = plan.own_grids
            known["suite.arms"] = {name: arm | own.get(name, {}) for name, arm in plan.arms.items()}
        return known | given

    def to_run(self, plan: Plan, asked: Plan) -> list[Cell]:
        """The tasks that were asked for; or all, as a wider search reopens each one's choice."""
        old = self.plan() if self.started else plan
        grids = ([one.grid_of(arm) for arm in old.arms] for one in (old, plan))
        wider = next(grids) != next(grids) or old.search_seeds != plan.search_seeds
        return plan.cells(
            t for t, source in plan.tasks.items() if wider or source in asked.tasks.values()
        )

    def bundled(self) -> dict[str, Settings]:
        """What each of our configs set when a command of this suite first named it."""
        return self._read().get("bundled", {}) if self.started else {}

    def save(self, plan: Plan, given: Settings, bundled: dict[str, Settings] | None = None) -> None:
        require_plain_path(self.path)
        executor = {name: given[name] for name in _EXECUTOR_KEYS if name in given}
        record = {"plan": dataclasses.asdict(plan), "executor": executor, "bundled": bundled or {}}
        write_json(self._record, {"format_version": SUITE_FORMAT, **record})

    def run(self, trial: Trial) -> RunFolder:
        return RunFolder(self.path / trial.path)

    def result(self, trial: Trial) -> Result | None:
        run = self.run(trial)
        return run.result() if run.finished else None

    def failure(self, trial: Trial) -> dict[str, Any] | None:
        """`diverged` and `message`, of a trial that ended without a result."""
        path = self._failure(trial)
        return read_json(path) if path.is_file() and not self.run(trial).finished else None

    def diverged(self, trial: Trial) -> bool:
        return bool((self.failure(trial) or {}).get("diverged"))

    def record_failure(self, trial: Trial, message: str, diverged: bool) -> None:
        record = {"format_version": SUITE_FORMAT, "diverged": diverged, "message": message}
        write_json(self._failure(trial), record)

    def forget_failures(self, plan: Plan, cells: list[Cell]) -> None:
        """So that those trials are tried again. One that diverged would only do so again."""
        for cell in cells:
            for trial in possible_trials(plan, cell):
                if self.failure(trial) and not self.diverged(trial):
                    self._failure(trial).unlink()

    def ended(self, trial: Trial) -> bool:
        return self.run(trial).finished or self._failure(trial).is_file()

    def searches(self, plan: Plan, cell: Cell) -> list[Trial]:
        """With early stopping, the runs of full length follow once the short ones have ended."""
        short, full = plan.short_runs(cell), plan.search(cell)
        if not short:
            return full
        ranking = self.ranking(short) if all(map(self.ended, short)) else []
        kept, places = [], plan.survivors(cell.column.method)
        for choice in ranking:
            if places:  # One that diverges at full length gives its place to the next.
                kept.append(choice)
                places -= not any(self.diverged(t) for t in full if t.choice == choice)
        return short + [trial for trial in full if trial.choice in kept]

    def ranking(self, trials: list[Trial]) -> list[Settings]:
        """The choices that have all their results, the best first. A tie keeps the grid's order."""
        scored = []
        for choice, group in itertools.groupby(trials, lambda trial: trial.choice):
            if all(results := [self.result(trial) for trial in group]):
                mean = statistics.mean(val_score(r) for r in results if r)
                scored.append((round(mean, 9), choice))
        return [choice for _, choice in sorted(scored, key=lambda pair: -pair[0])]

    def choice(self, plan: Plan, cell: Cell) -> Settings | None:
        """The search's winner, once it has one."""
        if not (trials := self.searches(plan, cell)):
            return plan.choices(cell)[0]
        full = [trial for trial in trials if trial.stage == "search"]
        return next(iter(self.ranking(full)), None) if all(map(self.ended, trials)) else None

    def finals(self, plan: Plan, cell: Cell) -> list[Trial]:
        """Empty until the search has a winner."""
        choice = self.choice(plan, cell)
        return [] if choice is None else plan.finals(cell, choice)

    def trials(self, plan: Plan, cell: Cell) -> list[Trial]:
        return [*self.searches(plan, cell), *self.finals(plan, cell)]

    def first_finished(self, plan: Plan, cell: Cell) -> tuple[Trial, Result] | None:
        results = ((trial, self.result(trial)) for trial in self.trials(plan, cell))
        return next(((trial, result) for trial, result in results if result), None)

    def pending(self, plan: Plan, cell: Cell) -> list[Trial]:
        return [trial for trial in self.trials(plan, cell) if not self.ended(trial)]

    def _failure(self, trial: Trial) -> Path:
        return self.path / trial.path / "failure.json"

    def _read(self) -> dict[str, Any]:
        if not self.started:
            raise UserError(f"{self.path} is not a suite: it has no suite.json.")
        record = migrate("suite", self._record, read_json(self._record))
        try:
            Plan(**record["plan"])
        except (KeyError, TypeError):
            message = f"{self._record} is damaged. Delete it, and repeat the command."
            raise UserError(message) from None
        return record

    def _joined(self, old: Plan, new: Plan) -> Plan:
        regridded = [arm for arm in new.own_grids if arm in old.arms]
        new = dataclasses.replace(new, by_task=old.by_task | new.by_task)
        tabled = dataclasses.replace(old, by_task=new.by_task)

        def defining(plan: Plan) -> Settings:
            return {
                **fixed(plan.settings),
                "suite.protocol": plan.protocol,
                "model.backbone": "set" if "model.backbone" in plan.settings else "unset",
                "the searched keys": list(plan.grid),
                "suite.early_stopping": plan.early_stopping,
                **{f"the keys that {a} searches": list(plan.asked_grid(a)) for a in regridded},
                "the swept key": list(plan.sweep),
                **{f"the arm {a}": plan.arms[a] for a in old.arms if a in new.arms},
            }

        def widened(arm: str) -> Settings:
            both = grid_keys(_union(old.asked_grid(arm), new.asked_grid(arm)))
            return {key: both[key] for key in old.own_grids.get(arm, {}) | new.own_grids[arm]}

        def rows(plan: Plan) -> Settings:
            cells = itertools.product(old.arms, old.tasks)
            return {
                f"suite.by_task's {key} for {arm} on {task}": value
                for arm, task in cells
                for key, value in plan.row_of(arm, task).items()
            }

        there, now = defining(old) | rows(old), defining(new) | rows(tabled)
        changes = [
            f"{name} ({there.get(name, 'unset')} there, {now.get(name, 'unset')} now)"
            for name in there | now
            if there.get(name) != now.get(name)
        ]
        if changes:
            raise UserError(
                f"{self.path} holds a suite that differs in {'; '.join(changes[:8])}. "
                "Choose another --workdir, or repeat that suite's settings."
            )
        return dataclasses.replace(
            new,
            tasks=old.tasks | {t: s for t, s in new.tasks.items() if s not in old.tasks.values()},
            arms=old.arms | new.arms,
            sweep=_union(old.sweep, new.sweep),
            grid=_union(old.grid, new.grid),
            own_grids=old.own_grids | new.own_grids | {arm: widened(arm) for arm in regridded},
            seeds=in_order(old.seeds + new.seeds),
            search_seeds=in_order(old.search_seeds + new.search_seeds),
            baseline=new.baseline or old.baseline,
            presets=old.presets,
            own_presets=old.own_presets,
            name_parts=old.name_parts,
        )


def possible_trials(plan: Plan, cell: Cell) -> list[Trial]:
    """Whichever points survive or win."""
    finals = [trial for choice in plan.choices(cell) for trial in plan.finals(cell, choice)]
    return [*plan.short_runs(cell), *plan.search(cell), *finals]


def _union(old: Grid, new: Grid) -> Grid:
    return {key: in_order(values + new[key]) for key, values in old.items()}


def _with_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_tuples(inner) for key, inner in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
