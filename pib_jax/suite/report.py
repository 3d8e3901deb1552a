"""Writes all that a suite shows: its tables, its figures and the HTML page.

- `report.html`: the tables, plots, search and any failures. Each score links to its run.
- `table.md`, `table.tex`: mean ± standard deviation, group and overall means, trainable parameters,
  and the differences from `suite.baseline`. The LaTeX needs `booktabs`.
- `paper.tex`: tables for a paper, with methods as rows and the best in bold; the means alone; the
  paired differences; and each other test set. It needs `booktabs` and `graphicx`.
- `figures/`: each plot as PDF and PNG.
- `results.csv`: a row for each final run, with `task`, `method`, `seed`, `learning_rate`,
  `test_accuracy`, the other varied keys, its `run` folder, and its scores on any other test sets.
  If a main score is not plain accuracy, `score`, `measure`, `score_low`, `score_high`,
  `scored_images` and `scored_classes` follow `seed`.
- `search.csv`, `summary.csv`: a row for each search run; and the tables' numbers, unrounded.
- `suite.json`, `runs/`: the plan, and an ordinary folder for each run.

Each number is a mean of the runs' main scores, and a mean over tasks appears only once all of their
seeds have finished. Errors of numbers have their task's own unit, so they are never averaged over
tasks. Warnings mark a winner at the edge of its grid, and a seed that lies over 3 points from the
others and fails Grubbs's test; such a seed is kept. Published figures appear, marked, only for
official splits with `vit_b16_in21k` at 224 px.
"""

from pathlib import Path
from typing import Any

from pib_jax.pages import html
from pib_jax.pages.names import without_folders
from pib_jax.store.headline import show
from pib_jax.store.result import Result, val_score
from pib_jax.suite import paper, tables
from pib_jax.suite.plan import describe
from pib_jax.suite.plots import plots
from pib_jax.suite.results import Outcome, Results


def write_all(results: Results, folder: Path) -> None:
    tables.write_csvs(results, folder)
    tables.write_markdown(results, folder / "table.md")
    tables.write_latex(results, folder / "table.tex")
    paper.write(results, folder / "paper.tex")
    parts: list[str] = []
    if warnings := results.warnings():
        parts.append(html.tag("div", html.bullets(warnings), kind="warning"))
    for table in tables.main_tables(results):
        parts += _section(table, left=1)
    if results.finished():
        parts.append(html.tag("h2", "Plots"))
        for chart in plots(results):
            chart.save(folder)
            parts.append(chart.embed("pdf"))
    parts += _section(tables.seed_table(results, html.link, str), left=2)
    if any(results.searches.values()):
        parts += _section(_search_table(results), left=2)
    short = results.without_paths
    failures = [
        html.join(
            [
                html.link(short(str(o.trial)), o.trial.path),
                without_folders(short(o.failure["message"]))[-400:],
            ],
            ": ",
        )
        for o in results.outcomes()
        if o.failure
    ]
    if failures:
        parts += [html.tag("h2", "Failures"), html.bullets(failures)]
    html.write_page(folder / "report.html", "Suite results", *parts)


def _section(table: tables.Table, left: int) -> list[Any]:
    body = html.table(table.header, *table.sections, left=left)
    return [html.tag("h2", table.title), body, html.tag("p", html.tag("small", table.caption))]


def _search_table(results: Results) -> tables.Table:
    plan, rows = results.plan, []
    points = {
        describe(c): c for cell in results.searches for c in plan.choices(cell) if plan.search(cell)
    }
    for cell, outcomes in results.searches.items():
        row = [cell.task, results.without_paths(cell.column.name)]
        for choice in points.values():
            links = (_search_link(o) for o in outcomes if o.trial.choice == choice)
            won = choice == results.winner(cell)
            row.append(html.tag("strong" if won else "span", html.join(links, ", ")))
        rows.append(row)
    caption = "The winner is bold. No search run scores the test split. "
    caption += results.describe_protocol()
    caption += " The short runs are in brackets." * plan.early_stopping
    title = f"The search: validation {results.search_measure()}, %"
    return tables.Table(title, caption, ["Task", "Method", *points], [rows]).without_paths(results)


def _search_link(outcome: Outcome) -> str:
    label = _shown(outcome.result) if outcome.result else outcome.status
    return html.link(f"({label})" if outcome.trial.stage == "short" else label, outcome.trial.path)


def _shown(result: Result) -> str:
    return show(result["headline"]["measure"], val_score(result)).removesuffix("%")
