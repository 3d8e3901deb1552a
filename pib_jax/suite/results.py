"""What a suite's runs have scored so far, and what a reader should be warned of."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pib_jax.config.build import flatten
from pib_jax.config.keys import KEYS
from pib_jax.config.presets import Settings
from pib_jax.data.benchmarks.tasks import VTAB_GROUPS
from pib_jax.errors import UserError
from pib_jax.pages.names import shown_paths
from pib_jax.store.headline import Headline
from pib_jax.store.result import DataRecord, Result, first_blocks
from pib_jax.suite import means, measures, names, published
from pib_jax.suite.folder import SuiteFolder
from pib_jax.suite.plan import Cell, Column, Plan, Trial, show


@dataclasses.dataclass(frozen=True)
class Outcome:
    trial: Trial
    result: Result | None
    failure: dict[str, Any] | None

    @property
    def status(self) -> str:
        if self.failure:
            return "diverged" if self.failure["diverged"] else "failed"
        return "finished" if self.result else "waiting"


class Results:
    def __init__(self, folder: SuiteFolder, plan: Plan) -> None:
        def outcomes(trials: list[Trial]) -> list[Outcome]:
            return [Outcome(t, folder.result(t), folder.failure(t)) for t in trials]

        self.plan, self.means = plan, means.mean_rows(list(plan.tasks))
        self.settings = functools.cache(self._settings)
        self.searches = {cell: outcomes(folder.searches(plan, cell)) for cell in plan.cells()}
        self.finals = {cell: outcomes(folder.finals(plan, cell)) for cell in plan.cells()}
        data = [(o.trial.cell.task, o.result["data"]) for o in self.outcomes() if o.result]
        if problem := mixed_data(plan, data):
            raise UserError(f"{problem} Delete the runs that do not belong in {folder.path}.")
        if not self.unit().can_average:
            self.means = {}

    def unit(self, row: str = "") -> measures.Unit:
        """Of a task's scores, or else of all."""
        runs = ((o.trial.cell.task, o.result) for o in self.outcomes() if o.result)
        wanted = (result for task, result in runs if task == row or row not in self.plan.tasks)
        return measures.Unit.of(result["headline"] for result in wanted)

    def decimals(self, row: str, usual: int) -> int:
        scores = (one for column in self.plan.columns for one in self.scores(row, column).values())
        return self.unit(row).decimals(scores, usual)

    @property
    def baseline(self) -> str:
        arms = self.plan.arms
        return self.plan.baseline or ("vpt" if "vpt" in arms else next(iter(arms)))

    def outcomes(self) -> Iterator[Outcome]:
        for cell in self.plan.cells():
            yield from (*self.searches[cell], *self.finals[cell])

    def finished(self, cell: Cell | None = None) -> list[tuple[Trial, Result]]:
        """The final runs that have a result, of one cell or of all."""
        cells = [cell] if cell else self.finals
        return [(o.trial, o.result) for one in cells for o in self.finals[one] if o.result]

    def scores(self, row: str, column: Column, other_test: str = "") -> dict[int, float]:
        """By seed, for a task or a mean. A mean needs every seed of each of its tasks."""
        if row in self.plan.tasks:
            found = _headlines(self.finished(Cell(row, column)), other_test)
            return {trial.seed: one["value"] for trial, one in found if one["value"] is not None}
        tasks = {task: self.scores(task, column, other_test) for task in self.plan.tasks}
        whole = {task: got for task, got in tasks.items() if len(got) == len(self.plan.seeds)}
        by_seed = {
            seed: means.mean_of(self.means[row], {task: got[seed] for task, got in whole.items()})
            for seed in self.plan.seeds
        }
        return {seed: value for seed, value in by_seed.items() if value is not None}

    def headlines(self, other_test: str = "") -> dict[str, list[Headline]]:
        """Of each task's final runs."""
        found: dict[str, list[Headline]] = {task: [] for task in self.plan.tasks}
        for trial, headline in _headlines(self.finished(), other_test):
            found[trial.cell.task].append(headline)
        return found

    def measure(self, row: str = "", other_test: str = "") -> str:
        """The name of what `scores` gives for a task, for a mean, or for all of them."""
        groups = self.means.get(row, [[row] if row else [*self.plan.tasks]])
        found = self.headlines(other_test)
        return measures.name_of(one for tasks in groups for task in tasks for one in found[task])

    def search_measure(self) -> str:
        """The name of what ranks a search's runs."""
        found = [o.result for runs in self.searches.values() for o in runs if o.result]
        if all(result["val_score"] == result["val_accuracy"] for result in found):
            return "accuracy"
        name = measures.name_of(result["headline"] for result in found)
        return f"minus {name}" if self.unit().sign < 0 else name

    def describe_measures(self, other_test: str = "") -> str:
        return measures.describe(self.headlines(other_test))

    def without_paths(self, text: str) -> str:
        """With a short name for each absolute path among the runs' settings."""
        for path, short in self._paths:
            text = text.replace(path, short)
        return text

    @functools.cached_property
    def _paths(self) -> list[tuple[str, str]]:
        """The longest first, since one may begin with another."""
        values = [value for o in self.outcomes() for value in o.trial.settings.values()]
        values += [*self.other_tests, *(r["backbone"]["name"] for _, r in self.finished())]
        texts = {value for value in values if isinstance(value, str)}
        paths = sorted((text for text in texts if Path(text).is_absolute()), key=len, reverse=True)
        short = [*zip(paths, shown_paths(paths), strict=True)]
        return [(path, name) for path, name in short if name]

    @functools.cached_property
    def other_tests(self) -> list[str]:
        return [*dict.fromkeys(n for _, r in self.finished() for n in r.get("other_tests", {}))]

    def winner(self, cell: Cell) -> Settings | None:
        """The searched values of its final runs, once those are known."""
        return self.finals[cell][0].trial.choice if self.finals[cell] else None

    def _settings(self, cell: Cell) -> Settings:
        """Of its final runs, or nothing for a method whose extension file was not given."""
        finals = [o.trial for o in self.finals[cell]]
        trial = (finals or self.plan.finals(cell, self.plan.choices(cell)[0]))[0]
        try:
            return flatten(trial.config())
        except UserError:
            return {}

    def describe_trained(self) -> str:
        """What each method trains beside the head. A recipe may add parts on some tasks."""
        alike: dict[str, list[str]] = {}
        for column in {column.method: column for column in self.plan.columns}.values():
            places: dict[str, list[str]] = {}
            for task in self.plan.tasks:
                for part in _trained(self.settings(Cell(task, column))):
                    places.setdefault(part, []).append(self.plan.shown(task))
            parts = (
                part if len(tasks) == len(self.plan.tasks) else f"{part} (on {', '.join(tasks)})"
                for part, tasks in places.items()
            )
            methods = alike.setdefault(", ".join(parts) or "nothing", [])
            methods.append(self.plan.shown(column.method))
        if len(alike) == 1:
            return f"Beside the head, every method trains {next(iter(alike))}."
        clauses = (
            f"{' and '.join(methods)} train{'s' * (len(methods) == 1)} {parts}"
            for parts, methods in alike.items()
        )
        return f"Beside the head, {'; '.join(clauses)}."

    def difference(self, row: str, column: Column) -> means.Difference | None:
        if column.method == self.baseline:
            return None
        base = self.scores(row, column._replace(method=self.baseline))
        return means.paired_difference(self.scores(row, column), base)

    @functools.cached_property
    def published(self) -> dict[str, dict[str, float]]:
        """By method and row, where every run of the task had the published set-up."""
        unlike = {t.cell.task for t, result in self.finished() if not published.comparable(result)}
        unlike |= {t.cell.task for t, _ in self.finished() if t.settings.get("data.shots")}
        fits = {trial.cell.task for trial, _ in self.finished()} - unlike
        table = {}
        for method, figures in published.PUBLISHED.items():
            shown = {task: figure for task, figure in figures.items() if task in fits}
            rows = {row: means.mean_of(groups, shown) for row, groups in self.means.items()}
            if shown:
                table[method] = shown | {row: v for row, v in rows.items() if v is not None}
        return table

    def describe_protocol(self) -> str:
        return self.plan.describe_protocol(all(r["data"]["official"] for _, r in self.finished()))

    def describe_runs(self) -> str:
        """What every caption says."""
        parts = self.describe_protocol(), self.describe_inputs(), self.describe_trained()
        return " ".join([*parts, *self._mixed_code()])

    def _mixed_code(self) -> list[str]:
        """A suite of release 0.3.0 or earlier went on with an edited file."""
        versions: dict[str, set[str]] = {}
        for result in (outcome.result for outcome in self.outcomes() if outcome.result):
            for name, kept in result.get("extensions", {}).items():
                versions.setdefault(name, set()).add(kept["sha256"])
        mixed = {name: len(found) for name, found in versions.items() if len(found) > 1}
        return [f"The runs of {name} mix {n} versions of its file." for name, n in mixed.items()]

    def describe_inputs(self) -> str:
        results = [result for _, result in self.finished()]

        def each(values: Iterable[object]) -> str:
            return ", ".join(map(str, dict.fromkeys(values)))

        data = (
            f"{r['data']['variant']} ({'un' * (not r['data']['official'])}official split)"
            for r in results
        )
        cells = dict.fromkeys(trial.cell for trial, _ in self.finished())
        known = [one for one in map(self.settings, cells) if one]
        prompted = [one for one in known if one["model.prompts"] != "none"]
        lengths = each(
            show(s["model.prompt_lengths"] or s["model.prompt_length"]) for s in prompted
        )
        augments = each(one.get("data.augment", "auto") for one in known)
        varied = f"prompts: {lengths}; " * bool(lengths) + f"augmentation: {augments}; " * bool(
            known
        )
        return (
            f"Backbone: {each(r['backbone']['name'] + first_blocks(r) for r in results)} at "
            f"{each(r['image_size'] for r in results)} px. "
            f"Recipe: {each(r['recipe'] for r in results)}; {varied}"
            f"epochs: {each(r['epochs'] for r in results)}. Data: {each(data)}."
            if results
            else "No final run has finished."
        )

    def warnings(self) -> list[str]:
        notes, seeds = self._mixed_code(), len(self.plan.seeds)
        for column in self.plan.columns:
            counts = {task: len(self.scores(task, column)) for task in self.plan.tasks}
            missing = [f"{task} ({n} of {seeds} seeds)" for task, n in counts.items() if n < seeds]
            if missing:
                effect = "has no overall mean, as it lacks" if self.means else "lacks"
                notes.append(f"{column.name} {effect} {', '.join(missing)}.")
        for cell in self.plan.cells():
            place = f"{cell.task}, {cell.column.name}"
            if edges := self._edges(cell):
                notes.append(f"{place}: the winner lies at the edge of its grid ({edges}).")
            scores = self.scores(*cell)
            notes += [
                f"{place}: seed {seed} is an outlier at {scores[seed]:.2f}, and is kept."
                for seed in means.outliers(scores)
            ]
            for status in ("diverged", "failed"):
                lost = [o for o in (*self.searches[cell], *self.finals[cell]) if o.status == status]
                if lost:
                    stages = " and ".join(dict.fromkeys(o.trial.stage for o in lost))
                    notes.append(f"{place}: {len(lost)} {stages} run(s) {status}.")
        cautions = (note for test in ("", *self.other_tests) for note in self._cautions(test))
        return [*map(self.without_paths, (*cautions, *notes))]

    def _cautions(self, other_test: str) -> Iterator[str]:
        """One that all of a task's methods have is given once."""
        columns: dict[tuple[str, str], dict[str, None]] = {}
        for trial, headline in _headlines(self.finished(), other_test):
            for caution in headline["cautions"]:
                columns.setdefault((trial.cell.task, caution), {})[trial.cell.column.name] = None
        for (task, caution), some in columns.items():
            place = ", ".join([task, *[*some] * (len(some) < len(self.plan.columns))])
            yield f"{place}{f', on {other_test}' * bool(other_test)}: {caution}"

    def _edges(self, cell: Cell) -> str:
        found = []
        for key, value in (self.winner(cell) or {}).items():
            values, limits = self.plan.grid_of(cell.column.method)[key], KEYS.get(key)
            at_limit = limits is not None and value in (limits.least, limits.most)
            numeric = type(value) in (int, float) and len(values) > 1
            if numeric and value in (values[0], values[-1]) and not at_limit:
                end = "lowest" if value == values[0] else "highest"
                found.append(f"{key}={show(value)} is the {end}")
        return "; ".join(found)


def _headlines(
    runs: Iterable[tuple[Trial, Result]], other_test: str
) -> Iterator[tuple[Trial, Headline]]:
    for trial, result in runs:
        if not other_test:
            yield trial, result["headline"]
        elif test := result.get("other_tests", {}).get(other_test):
            yield trial, test["headline"]


def _trained(settings: Settings) -> list[str]:
    if not settings:
        return ["the parts of its extension file"]
    parts = [names.METHODS.get(name, name) for name in settings["model.peft"]]
    if settings["model.prompts"] != "none":
        parts.insert(0, f"{settings['model.prompts']} prompts")
    return parts + ["the backbone"] * settings["model.train_backbone"]


def mixed_data(plan: Plan, seen: list[tuple[str, DataRecord]]) -> str | None:
    """Why these tasks' `data` records cannot stand in one table, if they cannot."""
    tables = *plan.arms.values(), plan.searched_keys, plan.tabled_keys, plan.sweep
    varied = {key for table in tables for key in table}
    fingerprints: dict[str, str] = {}
    if not varied & {"data.split_seed", "data.val_fraction", "data.test_fraction"}:
        for task, data in seen:
            if fingerprints.setdefault(task, data["fingerprint"]) != data["fingerprint"]:
                return f"The data of {task} is not the same for all of the suite's runs."
    return mixed_pixels([(task, data["variant"]) for task, data in seen])


def mixed_pixels(variants: list[tuple[str, str]]) -> str | None:
    """The same, from tasks and their data's variants alone."""
    lossy = [task for task, variant in variants if variant == "vtab-1k-jpeg"]
    exact = [task for task, _ in variants if task in VTAB_GROUPS and task not in lossy]
    if lossy and exact:
        return (
            f"{lossy[0]} is from the JPEG folder release and {exact[0]} has the original pixels, "
            "and one table never mixes the two."
        )
    return None
