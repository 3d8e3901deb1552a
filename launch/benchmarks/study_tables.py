"""Rebuilds the tables and plots of docs/study/README.md from runs.csv beside it.

python launch/benchmarks/study_tables.py [SUITE ...]

The final runs of any suite folders that are named first join those rows.
"""

import argparse
import csv
import json
import re
import statistics
from pathlib import Path
from typing import NamedTuple

from pib_jax.config.files import read_config
from pib_jax.pages import figures, text
from pib_jax.suite.folder import SuiteFolder
from pib_jax.suite.means import Difference, paired_difference
from pib_jax.suite.results import Results

STUDY = Path(__file__).resolve().parents[2] / "docs" / "study"
LEAST_SEEDS = 3  # For an interval. Two seeds say almost nothing about their own spread.
COLUMNS = ["task", "arm", "seed", "split", "accuracy", "val_loss", "trainable_parameters", "gates"]
TASKS = {
    "cifar100": "CIFAR-100",
    "eurosat": "EuroSAT",
    "synthetic/count": "Synthetic count",
    "synthetic/angle": "Synthetic angle",
    "dsprites_ori": "dSprites orientation",
}
MEAN = "Mean of the tasks"
# A table in the page lies between `<!-- STAGE on TASK,... against ARM -->` and `<!-- end -->`.
BLOCK = re.compile(r"(<!-- (\w+) on (\S+) against (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)

Rows = dict[tuple[str, str, int], dict[str, str]]
"""By task, arm and seed."""


class Table(NamedTuple):
    """Accuracy by arm, column and seed."""

    scores: dict[str, dict[str, dict[int, float]]]
    baseline: str

    @classmethod
    def of(cls, rows: Rows, stage: str, tasks: list[str], baseline: str) -> "Table":
        scores, plan = {}, read_config(f"study:{stage}")
        rows = {key: row for key, row in rows.items() if key[2] in plan["suite.seeds"]}
        for arm in plan["suite.arms"]:
            cells = {TASKS[task]: seeds_of(rows, task, arm, "accuracy") for task in tasks}
            if len(tasks) > 1:
                shared = set.intersection(*(set(cell) for cell in cells.values()))
                cells[MEAN] = {s: statistics.fmean(c[s] for c in cells.values()) for s in shared}
            scores[arm] = cells
        return cls(scores, baseline)

    def difference(self, arm: str, column: str) -> Difference | None:
        if arm == self.baseline:
            return None
        return paired_difference(self.scores[arm][column], self.scores[self.baseline][column])

    def markdown(self) -> str:
        columns = list(self.scores[self.baseline])
        lines = [["Arm", "Seeds", *columns], ["---", "---", *["---:"] * len(columns)]]
        for arm, cells in self.scores.items():
            counts = sorted({len(cell) for cell in cells.values() if cell})
            shown = (self._cell(arm, column) for column in columns)
            lines.append([f"`{arm}`", " to ".join(map(str, counts)) or "0", *shown])
        return markdown_table(lines)

    def _cell(self, arm: str, column: str) -> str:
        if not (scores := self.scores[arm][column]):
            return "Not run"
        cell = f"{statistics.fmean(scores.values()):.1f}"
        if gap := self.difference(arm, column):
            cell += f"<br>{gap.mean:+.1f}"
            if gap.interval and len(scores) >= LEAST_SEEDS:
                cell += " ({:+.1f} to {:+.1f})".format(*gap.interval)
        return cell.replace("-", "−")


def markdown_table(lines: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def seeds_of(rows: Rows, task: str, arm: str, column: str) -> dict[int, float]:
    return {key[2]: float(row[column]) for key, row in rows.items() if key[:2] == (task, arm)}


def read_rows(path: Path) -> Rows:
    with path.open(encoding="utf-8", newline="") as file:
        return {(row["task"], row["arm"], int(row["seed"])): row for row in csv.DictReader(file)}


def collect(path: Path) -> Rows:
    folder, rows = SuiteFolder(path), {}
    plan = folder.plan()
    for trial, result in Results(folder, plan).finished():
        last = json.loads(folder.run(trial).metrics.read_text().splitlines()[-1])
        key = trial.cell.task, trial.cell.column.method, trial.seed
        values = (
            *(*key, plan.scored_split, f"{result[f'{plan.scored_split}_accuracy']:.3f}"),
            *(f"{last['val_loss']:.4f}", result["trainable_parameters"]),
            " ".join(f"{gate:.3f}" for gate in last["gate"]),
        )
        rows[key] = dict(zip(COLUMNS, map(str, values), strict=True))
    return rows


def fill(page: str, rows: Rows) -> str:
    def table(block: re.Match[str]) -> str:
        opening, stage, tasks, baseline, closing = block.groups()
        return (
            f"{opening}\n{Table.of(rows, stage, tasks.split(','), baseline).markdown()}\n{closing}"
        )

    return BLOCK.sub(table, page)


def plot_differences(table: Table) -> bytes:
    """Each seed's difference from the baseline, and their mean."""
    columns = list(table.scores[table.baseline])
    arms = [a for a, cells in table.scores.items() if a != table.baseline and any(cells.values())]
    with figures.new_figure(2.1 * len(columns) + 1, 0.28 * len(arms) + 1) as figure:
        panels = figure.subplots(1, len(columns), sharey=True, squeeze=False)[0]
        for axes, column in zip(panels, columns, strict=True):
            base = table.scores[table.baseline][column]
            axes.axvline(0, color=figures.GREY, linewidth=0.8)
            for place, arm in enumerate(arms):
                scores = table.scores[arm][column]
                if gaps := [scores[seed] - base[seed] for seed in scores if seed in base]:
                    axes.barh(place, statistics.fmean(gaps), 0.6, color=figures.COLOURS[5])
                    axes.plot(gaps, [place] * len(gaps), ".", color=figures.COLOURS[6])
            axes.set_title(column)
        panels[0].set_yticks(range(len(arms)), arms)
        panels[0].invert_yaxis()
        figure.supxlabel(f"Points against {table.baseline}: each seed, and the mean", size=9)
        return figures.render(figure)


def plot_gates(rows: Rows) -> bytes:
    """Each run's last gates."""
    arms = list(read_config("study:gates")["suite.arms"])
    with figures.new_figure(6.5, 3) as figure:
        axes = figure.add_subplot(xlabel="Block", ylabel="Gate (1 is compression)", ylim=(0, 1))
        for (task, arm, _), row in rows.items():
            if task == "cifar100" and arm in arms:
                gates = list(map(float, row["gates"].split()))
                style = figures.series_style(arms.index(arm))
                axes.plot(range(1, len(gates) + 1), gates, linewidth=0.8, alpha=0.7, **style)
        figures.legend(figure, {arm: figures.series_style(n) for n, arm in enumerate(arms)})
        return figures.render(figure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", type=Path, metavar="SUITE")
    stored, page = STUDY / "runs.csv", STUDY / "README.md"
    rows = read_rows(stored) if stored.exists() else {}
    for suite in parser.parse_args().suites:
        rows |= collect(suite)
    text.write_csv(stored, COLUMNS, (list(rows[key].values()) for key in sorted(rows)))
    page.write_text(fill(page.read_text("utf-8"), rows), "utf-8")
    methods = Table.of(rows, "methods", list(TASKS)[:3], "vpt")
    (STUDY / "methods.png").write_bytes(plot_differences(methods))
    (STUDY / "gates.png").write_bytes(plot_gates(rows))


if __name__ == "__main__":
    main()
