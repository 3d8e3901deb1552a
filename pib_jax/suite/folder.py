"""A suite's folder: the stored plan, and how far each trial has come. Imports no JAX.

The runs' own files are the only state, so any process may be killed at any moment.
"""

import dataclasses
import statistics
from pathlib import Path
from typing import Any

from pib_jax.config.keys import KEYS
from pib_jax.config.presets import Settings
from pib_jax.errors import UserError, unknown_choice
from pib_jax.records.result import Result, accuracy_on
from pib_jax.records.run_folder import RunFolder
from pib_jax.storage import check_format, local_path, read_json, require_utf8, write_json
from pib_jax.suite.plan import EDITION, RATE, Cell, Plan, Trial, check_size, fixed, in_order

SUITE_FORMAT = 1
"""Of suite.json, failure.json and the names of the run folders."""

TABLES = ("results.csv", "search.csv", "summary.csv", "table.md", "table.tex", "report.html")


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
        if plan.baseline and plan.baseline not in plan.arms:
            raise unknown_choice("suite.baseline", plan.baseline, plan.arms)
        return plan

    def with_own_defaults(self, given: Settings) -> Settings:
        """The recipe's edition and the `suite.*` keys stay, where a later command omits them."""
        if not self.started:
            return given
        plan = self.plan()
        known: Settings = {
            "suite.seeds": None if given.get("seed") else plan.seeds,
            "suite.search_seeds": plan.search_seeds,
            "suite.protocol": plan.protocol,
            "suite.learning_rates": plan.grid.get(RATE, ()),
            "suite.search": {key: values for key, values in plan.grid.items() if key != RATE},
            "suite.sweep": plan.sweep,
            EDITION: plan.settings.get(EDITION, 1),
        }
        named = {"suite.methods", "suite.arms"} & given.keys()
        if not named and given.get("method") in (None, KEYS["method"].default):
            known["suite.arms"] = plan.arms
        return known | given

    def to_run(self, plan: Plan, asked: Plan) -> list[Cell]:
        """The tasks that were asked for; or all, as a wider search reopens each one's choice."""
        old = self.plan() if self.started else plan
        wider = (old.grid, old.search_seeds) != (plan.grid, plan.search_seeds)
        return plan.cells(
            t for t, source in plan.tasks.items() if wider or source in asked.tasks.values()
        )

    def save(self, plan: Plan) -> None:
        require_utf8(self.path)
        write_json(self._record, {"format_version": SUITE_FORMAT, "plan": dataclasses.asdict(plan)})

    def run(self, trial: Trial) -> RunFolder:
        return RunFolder(self.path / trial.path)

    def result(self, trial: Trial) -> Result | None:
        run = self.run(trial)
        return run.result() if run.finished else None

    def failure(self, trial: Trial) -> dict[str, Any] | None:
        """`diverged` and `message`, of a trial that ended without a result."""
        path = self._failure(trial)
        return read_json(path) if path.is_file() and not self.run(trial).finished else None

    def record_failure(self, trial: Trial, message: str, diverged: bool) -> None:
        record = {"format_version": SUITE_FORMAT, "diverged": diverged, "message": message}
        write_json(self._failure(trial), record)

    def forget_failures(self, plan: Plan, cells: list[Cell]) -> None:
        """So that those trials are tried again. One that diverged would only do so again."""
        for cell in cells:
            finals = (trial for choice in plan.choices for trial in plan.finals(cell, choice))
            for trial in (*plan.search(cell), *finals):
                if (failure := self.failure(trial)) and not failure["diverged"]:
                    self._failure(trial).unlink()

    def ended(self, trial: Trial) -> bool:
        return self.run(trial).finished or self._failure(trial).is_file()

    def choice(self, plan: Plan, cell: Cell) -> Settings | None:
        """The search's winner, once it has one. A tie goes to the lower learning rate."""
        trials = plan.search(cell)
        if not trials:
            return plan.choices[0]
        if not all(map(self.ended, trials)):
            return None
        scores = {}
        for number, choice in enumerate(plan.choices):
            results = [self.result(trial) for trial in trials if trial.choice == choice]
            if all(results):
                scores[number] = round(
                    statistics.mean(accuracy_on("val", r) for r in results if r), 9
                )
        return plan.choices[max(scores, key=scores.__getitem__)] if scores else None

    def finals(self, plan: Plan, cell: Cell) -> list[Trial]:
        """Empty until the search has a winner."""
        choice = self.choice(plan, cell)
        return [] if choice is None else plan.finals(cell, choice)

    def trials(self, plan: Plan, cell: Cell) -> list[Trial]:
        return [*plan.search(cell), *self.finals(plan, cell)]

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
        record = read_json(self._record)
        check_format(self._record, record, SUITE_FORMAT)
        fields = {field.name for field in dataclasses.fields(Plan)}
        if set(record.get("plan", ())) != fields:
            raise UserError(f"{self._record} is damaged. Delete it, and repeat the command.")
        return record

    def _joined(self, old: Plan, new: Plan) -> Plan:
        def defining(plan: Plan) -> Settings:
            return {
                **fixed(plan.settings),
                "suite.protocol": plan.protocol,
                "model.backbone": "set" if "model.backbone" in plan.settings else "unset",
                "the searched keys": list(plan.grid),
                "the swept key": list(plan.sweep),
                **{f"the arm {a}": plan.arms[a] for a in old.arms if a in new.arms},
            }

        there, now = defining(old), defining(new)
        changes = [
            f"{name} ({there.get(name, 'unset')} there, {now.get(name, 'unset')} now)"
            for name in there | now
            if there.get(name) != now.get(name)
        ]
        if changes:
            raise UserError(
                f"{self.path} holds a suite that differs in {'; '.join(changes)}. "
                "Choose another --workdir, or repeat that suite's settings."
            )
        return dataclasses.replace(
            new,
            tasks=old.tasks | {t: s for t, s in new.tasks.items() if s not in old.tasks.values()},
            arms=old.arms | new.arms,
            sweep={key: in_order(old.sweep[key] + new.sweep[key]) for key in old.sweep},
            grid={key: in_order(old.grid[key] + new.grid[key]) for key in old.grid},
            seeds=in_order(old.seeds + new.seeds),
            search_seeds=in_order(old.search_seeds + new.search_seeds),
            baseline=new.baseline or old.baseline,
        )


def _with_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_tuples(inner) for key, inner in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
