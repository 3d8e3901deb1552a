"""A suite's figures."""

import math
import statistics
from collections.abc import Iterator
from typing import Any

from pib_jax.pages import figures
from pib_jax.pages.figures import Chart
from pib_jax.store.result import val_score
from pib_jax.suite.plan import RATE, show
from pib_jax.suite.results import Results

Lines = dict[str, dict[str, dict[Any, list[float]]]]
"""By panel, then arm, then x."""


def plots(results: Results) -> Iterator[Chart]:
    plan = results.plan
    rows = [*plan.tasks, *results.means]
    if plan.sweep:
        yield _sweep(results, rows)
        return
    yield _dots(results, rows)
    if any(len(plan.grid_of(arm).get(RATE, ())) > 1 for arm in plan.arms):
        title = f"Validation {(measure := results.search_measure())} against the learning rate"
        caption = (
            f"Validation {measure} in the search's first round, at the best values of any other "
            "searched keys. A line that still rises at an end calls for a wider grid."
        )
        yield _panels(results, RATE, search_lines(results), "search", title, caption, measure)


def _sweep(results: Results, rows: list[str]) -> Chart:
    lines: Lines = {row: {arm: {} for arm in results.plan.arms} for row in rows}
    for row in rows:
        for column in results.plan.columns:
            lines[row][column.method][column.swept[0][1]] = [*results.scores(row, column).values()]
    key, measure = next(iter(results.plan.sweep)), results.measure()
    title = f"{measure.capitalize()} against the swept key"
    caption = "Lines join the means over seeds, and each small dot is one seed."
    caption = f"{caption} {results.describe_measures()}".strip()
    return _panels(results, key, lines, "sweep", title, caption, measure)


def search_lines(results: Results) -> Lines:
    plan = results.plan
    lines: Lines = {task: {} for task in plan.tasks}
    for cell, outcomes in results.searches.items():
        rates = plan.grid_of(cell.column.method).get(RATE, ())
        line = lines[cell.task][cell.column.method] = {rate: [] for rate in rates}
        first_round = [o for o in outcomes if o.trial.stage == outcomes[0].trial.stage]
        for choice in plan.choices(cell) if rates else ():
            own = (o.result for o in first_round if o.trial.choice == choice)
            got = [val_score(result) for result in own if result]
            line[choice[RATE]] = max(
                line[choice[RATE]], got, key=lambda scores: statistics.fmean(scores or [-math.inf])
            )
    return lines


def _panels(
    results: Results, key: str, lines: Lines, name: str, title: str, caption: str, measure: str
) -> Chart:
    plan, across = results.plan, min(len(lines), 4)
    down, styles = -(-len(lines) // across), figures.styles(plan.arms)
    with figures.new_figure(max(2.6 * across, 5), 2.3 * down + 0.5) as figure:
        for place, (row, by_arm) in enumerate(lines.items(), 1):
            heading = figures.wrap(plan.shown(row), 56 if across == 1 else 26)
            axes = figure.add_subplot(down, across, place, title=heading, xlabel=key)
            ticks = [*dict.fromkeys(x for line in by_arm.values() for x in line)]
            ticks = sorted(ticks) if key == RATE else ticks
            for arm, line in by_arm.items():
                places = [*map(ticks.index, line)]
                middles = [statistics.fmean(v or [float("nan")]) for v in line.values()]
                axes.plot(places, middles, **styles[arm])
                for x, values in zip(places, line.values(), strict=True):
                    axes.plot([x] * len(values), values, ".", color=styles[arm]["color"], alpha=0.5)
            labels = [figures.shorten(results.without_paths(show(x)), 14) for x in ticks]
            crowded = sum(map(len, labels)) > 24 and across > 1
            axes.set_xticks(range(len(ticks)), labels, rotation=45 * crowded)
            axes.set_ylabel(
                measure.capitalize() + results.unit().suffix
                if place % across == 1 or across == 1
                else ""
            )
        figures.legend(figure, {plan.shown(arm): style for arm, style in styles.items()})
        return Chart(figure, name, title, caption)


def _dots(results: Results, rows: list[str]) -> Chart:
    plan, columns = results.plan, results.plan.columns
    styles, caption = figures.styles(plan.arms), "Each mark is one seed."
    with figures.new_figure(9, 1.2 + len(rows) * (0.15 + 0.11 * len(columns))) as figure:
        panels = figure.subplots(1, min(len(columns), 2), sharey=True, squeeze=False)[0]
        for number, column in enumerate(columns):
            style = styles[column.method]
            for place, row in enumerate(rows):
                y = place + 0.7 * ((number + 0.5) / len(columns) - 0.5)
                scores = list(results.scores(row, column).values())
                panels[0].plot(scores, [y] * len(scores), linestyle="", alpha=0.8, **style)
                if gap := results.difference(row, column):
                    reach = gap.interval and gap.interval[1] - gap.mean
                    panels[1].errorbar(gap.mean, y, xerr=reach, **style)
        panels[0].set(
            xlabel=results.measure().capitalize() + results.unit().suffix,
            ylim=(len(rows) - 0.5, -0.5),
        )
        panels[0].set_yticks(range(len(rows)), [figures.shorten(plan.shown(r), 40) for r in rows])
        for axes in panels:
            axes.grid(axis="x")
        for axes in panels[1:]:
            axes.axvline(0, color=figures.GREY, linewidth=1)
            base = figures.shorten(plan.shown(results.baseline), 20)
            way = "Points above" if results.unit().gaps else "Difference from"
            axes.set_xlabel(f"{way} {base}, with the 95% interval")
            caption = (
                "On the left, each mark is one seed. On the right are the differences from "
                f"{plan.shown(results.baseline)}; where a bar crosses zero, these seeds cannot "
                "tell the two apart."
            )
        figures.legend(figure, {plan.shown(arm): style for arm, style in styles.items()})
        title = f"Each seed's {results.measure()}, and the paired differences"
        return Chart(figure, "scores", title, f"{caption} {results.describe_measures()}".strip())
