"""A suite's HTML page, with its plots."""

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pib_jax.pages import figures, html
from pib_jax.pages.cells import printable
from pib_jax.records.result import accuracy_on
from pib_jax.suite import tables
from pib_jax.suite.plan import RATE, Cell, describe, show
from pib_jax.suite.results import Results


def write_all(results: Results, folder: Path) -> None:
    tables.write_csvs(results, folder)
    tables.write_markdown(results, folder / "table.md")
    tables.write_latex(results, folder / "table.tex")
    parts: list[str] = []
    if warnings := results.warnings():
        parts.append(html.tag("div", html.bullets(warnings), kind="warning"))
    for table in tables.main_tables(results):
        parts += _section(table, left=1)
    if results.finished():
        parts += [html.tag("h2", "Plots"), *_plots(results)]
    parts += _section(tables.seed_table(results, html.link, str), left=2)
    if len(results.plan.choices) > 1:
        parts += _section(_search_table(results), left=2)
    if failures := [o for o in results.outcomes() if o.failure]:
        lines = (
            html.join([html.link(str(o.trial), o.trial.path), o.failure["message"][-400:]], ": ")
            for o in failures
            if o.failure
        )
        parts += [html.tag("h2", "Failures"), html.bullets(lines)]
    html.write_page(folder / "report.html", "Suite results", *parts)


def _section(table: tables.Table, left: int) -> list[Any]:
    body = html.table(table.header, *table.sections, left=left)
    return [html.tag("h2", table.title), body, html.tag("p", html.tag("small", table.caption))]


def _search_table(results: Results) -> tables.Table:
    plan, rows = results.plan, []
    for cell, outcomes in results.searches.items():
        row = [cell.task, cell.column.name]
        for choice in plan.choices:
            links = (
                html.link(f"{o.result['val_accuracy']:.1f}" if o.result else o.status, o.trial.path)
                for o in outcomes
                if o.trial.choice == choice
            )
            won = any(final.trial.choice == choice for final in results.finals[cell])
            row.append(html.tag("strong" if won else "span", html.join(links, ", ")))
        rows.append(row)
    caption = f"The winner is bold. No search run scores the test split. {plan.describe_protocol()}"
    header = ["Task", "Method", *map(describe, plan.choices)]
    return tables.Table("The search: validation accuracy, %", caption, header, [rows])


def _plots(results: Results) -> Iterator[str]:
    plan = results.plan
    rows = [*plan.tasks, *results.means]
    if plan.sweep:
        yield html.figure(
            _panels(rows, next(iter(plan.sweep)), _sweep_lines(results, rows)),
            "Accuracy against the swept key",
            "Lines join the means over seeds, and each small dot is one seed.",
        )
    else:
        yield html.figure(
            _dots(results, rows),
            "Each seed's accuracy, and the paired differences",
            "On the left, each mark is one seed. On the right are the differences from "
            f"{results.baseline}; where a bar crosses zero, these seeds cannot tell the two apart."
            if len(plan.arms) > 1
            else "Each mark is one seed.",
        )
    if len(plan.grid.get(RATE, ())) > 1 and not plan.sweep:
        yield html.figure(
            _panels(list(plan.tasks), RATE, _search_lines(results)),
            "Validation accuracy against the learning rate",
            "Validation accuracy in the search, at the best values of any other searched keys. "
            "A line that still rises at an end calls for a wider grid.",
        )


Lines = dict[str, dict[str, dict[Any, list[float]]]]
"""By panel, then line, then x."""


def _sweep_lines(results: Results, rows: list[str]) -> Lines:
    lines: Lines = {row: {arm: {} for arm in results.plan.arms} for row in rows}
    for row in rows:
        for column in results.plan.columns:
            lines[row][column.method][column.swept[0][1]] = [*results.scores(row, column).values()]
    return lines


def _search_lines(results: Results) -> Lines:
    plan = results.plan
    lines: Lines = {task: {} for task in plan.tasks}
    for cell, outcomes in results.searches.items():
        line = lines[cell.task][cell.column.name] = {rate: [] for rate in plan.grid[RATE]}
        for choice in plan.choices:
            got = [
                accuracy_on("val", o.result)
                for o in outcomes
                if o.result and o.trial.choice == choice
            ]
            line[choice[RATE]] = max(
                line[choice[RATE]], got, key=lambda v: statistics.fmean(v or [0])
            )
    return lines


def _panels(titles: list[str], key: str, lines: Lines) -> bytes:
    across = min(len(titles), 4)
    down = -(-len(titles) // across)
    with figures.new_figure(max(2.6 * across, 5), 2.3 * down + 0.5) as figure:
        for place, title in enumerate(titles, 1):
            axes = figure.add_subplot(down, across, place, title=printable(title), xlabel=key)
            for number, line in enumerate(lines[title].values()):
                style = figures.series_style(number)
                middles = [statistics.fmean(v or [float("nan")]) for v in line.values()]
                axes.plot(middles, **style)
                for x, values in enumerate(line.values()):
                    axes.plot([x] * len(values), values, ".", color=style["color"], alpha=0.5)
                axes.set_xticks(range(len(line)), [printable(show(x)) for x in line])
            axes.set_ylabel("Accuracy, %" if place % across == 1 or across == 1 else "")
        figures.legend(figure, list(lines[titles[0]]))
        return figures.render(figure)


def _dots(results: Results, rows: list[str]) -> bytes:
    columns = results.plan.columns
    with figures.new_figure(9, 1.2 + len(rows) * (0.15 + 0.11 * len(columns))) as figure:
        panels = figure.subplots(1, min(len(columns), 2), sharey=True, squeeze=False)[0]
        for number, column in enumerate(columns):
            style = figures.series_style(number)
            for place, row in enumerate(rows):
                y = place + 0.7 * ((number + 0.5) / len(columns) - 0.5)
                scores = list(results.scores(*Cell(row, column)).values())
                panels[0].plot(scores, [y] * len(scores), linestyle="", alpha=0.8, **style)
                if gap := results.difference(row, column):
                    reach = gap.interval and gap.interval[1] - gap.mean
                    panels[1].errorbar(gap.mean, y, xerr=reach, **style)
        panels[0].set(xlabel="Accuracy, %", ylim=(len(rows) - 0.5, -0.5))
        panels[0].set_yticks(range(len(rows)), map(printable, rows))
        for axes in panels:
            axes.grid(axis="x")
        for axes in panels[1:]:
            axes.axvline(0, color=figures.GREY, linewidth=1)
            axes.set_xlabel(f"Points above {printable(results.baseline)}, with the 95% interval")
        figures.legend(figure, [column.name for column in columns])
        return figures.render(figure)
