"""`paper.tex`: the results in the field's convention, with methods as rows and the best in bold."""

import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pib_jax import outputs
from pib_jax.data.benchmarks.tasks import VTAB_GROUPS
from pib_jax.pages import text
from pib_jax.suite import published, tables
from pib_jax.suite.plan import Cell, Column
from pib_jax.suite.results import Results

_PARTS = {"Comp.": "compression", "Suff.": "sufficiency", "Path": "path", "Routing": "routing"}
_MOST_UPRIGHT = 6  # With more columns of scores, their headings are turned.

_Section = list[list[str]]


class _Heading(NamedTuple):
    group: str
    label: str
    row: str  # A task or a mean, as `Results.scores` takes it.


def write(results: Results, path: Path) -> None:
    lines = [r"% Needs \usepackage{booktabs,graphicx}. results.csv names each number's run."]
    lines += map(text.latex_comment, results.warnings())
    lines += _by_task(results)
    if results.means:
        lines += _by_group(results)
    lines += _differences(results)
    for number, name in enumerate(results.other_tests, 1):
        lines += _by_task(results, name, f"-test{number}")
    outputs.write(path, "\n".join([*lines, ""]))


def _headings(results: Results) -> list[_Heading]:
    plan, headings = results.plan, list[_Heading]()
    order = {task: place for place, task in enumerate(VTAB_GROUPS)}
    tasks = sorted(plan.tasks, key=lambda task: order.get(task, len(order)))
    for group, members in itertools.groupby(tasks, lambda t: VTAB_GROUPS.get(t, "").capitalize()):
        headings += [_Heading(group, plan.shown(task), task) for task in members]
        headings += [_Heading(group, "Mean", group)] * (group in results.means)
    return headings + _overall(results)


def _by_task(results: Results, other_test: str = "", suffix: str = "") -> list[str]:
    """As the paper's Tables S1 to S3."""
    headings, leading = _headings(results), ["Method", "Params (M)"]
    scores = _cells(results, headings, 1, len(headings) <= _MOST_UPRIGHT, other_test)
    rows = [[_name(results, c), _millions(results, c), *scores[c]] for c in results.plan.columns]
    note = "Parameters are in millions, with the head, and averaged over the tasks."
    return _table(results, suffix, leading, headings, rows, 1, note, other_test)


def _by_group(results: Results) -> list[str]:
    """As the paper's Table S6. Where the rows differ in PIB's parts, dots say which each has."""
    columns = results.plan.columns
    groups = [_Heading("", name, name) for name in results.means if not name.startswith("Mean")]
    headings, parts = groups + _overall(results), {c: _parts(results, c) for c in columns}
    marked = _PARTS if len({frozenset(used) for used in parts.values()}) > 2 else {}
    scores = _cells(results, headings, usual=2, spread=True)
    dots = {c: [r"$\bullet$" * (part in parts[c]) for part in marked.values()] for c in columns}
    rows = [[_name(results, c), *dots[c], *scores[c]] for c in columns]
    return _table(results, "-means", ["Method", *marked], headings, rows, 2)


def _differences(results: Results) -> list[str]:
    """Intervals are too wide for a column each, so here the tasks are rows."""
    plan = results.plan
    if not (rivals := [column for column in plan.columns if column.method != results.baseline]):
        return []

    def row(name: str, label: str) -> list[str]:
        gaps = (tables.interval(results, name, column) for column in rivals)
        return [*map(text.latex, (label, *gaps))]

    tasks = [row(h.row, h.label) for h in _headings(results) if h.row in plan.tasks]
    sections = [tasks, [row(name, name) for name in results.means]]
    header = ["Task", *(_name(results, column) for column in rivals)]
    caption = (
        f"Difference from {plan.shown(results.baseline)}{results.unit().gaps}. {tables.PAIRED}"
    )
    notes = results.without_paths(f"{results.describe_measures()} {results.describe_runs()}")
    label, spans = f"{plan.label}-differences", [("", len(header))]
    return text.latex_float(caption, label, spans, header, sections, notes=notes)


def _overall(results: Results) -> list[_Heading]:
    means = (name for name in results.means if name.startswith("Mean"))
    return [_Heading("", name.replace(" the ", " "), name) for name in means]


def _parts(results: Results, column: Column) -> set[str]:
    settings = results.settings(Cell(next(iter(results.plan.tasks)), column))
    return {*settings.get("loss.terms", ()), *["routing"] * settings.get("loss.routing", False)}


def _name(results: Results, column: Column) -> str:
    return text.latex(results.without_paths(results.plan.shown(column)))


def _millions(results: Results, column: Column) -> str:
    cells = (results.finished(Cell(task, column)) for task in results.plan.tasks)
    counts = [runs[0][1]["trainable_parameters"] / 1e6 for runs in cells if runs]
    if not counts:
        return "--"
    return f"{(mean := statistics.fmean(counts)):.{3 if mean < 0.1 else 2}f}"


def _cells(
    results: Results, headings: Sequence[_Heading], usual: int, spread: bool, test: str = ""
) -> dict[Column, list[str]]:
    """A score that lacks a seed is left out, and scores that print alike are all bold."""
    columns, cells = results.plan.columns, dict[Column, list[str]]()
    for heading in headings:
        decimals, best = (
            results.decimals(heading.row, usual),
            max if results.unit(heading.row).sign > 0 else min,
        )
        seeds = {c: [*results.scores(heading.row, c, test).values()] for c in columns}
        whole = {c: got for c, got in seeds.items() if len(got) == len(results.plan.seeds)}
        means = {column: round(statistics.fmean(got), decimals) for column, got in whole.items()}
        for column in columns:
            cell = f"{means[column]:.{decimals}f}" if column in means else "--"
            if len(means) > 1 and means.get(column) == best(means.values()):
                cell = rf"\textbf{{{cell}}}"
            if spread and len(whole.get(column, ())) > 1:
                cell += rf"{{\scriptsize$\pm${statistics.stdev(whole[column]):.{decimals}f}}}"
            cells.setdefault(column, []).append(cell)
    return cells


def _beside_published(
    results: Results, leading: int, headings: Sequence[_Heading], ours: _Section, decimals: int
) -> list[_Section]:
    """Each protocol under a heading of its own."""
    titles = {False: "Published, under another or an unchecked protocol"}
    titles[True] = "Published, under this table's protocol"
    sections: dict[str, _Section] = {title: [] for title in titles.values()}
    for method, figures in results.published.items():
        cells = (f"{figures[h.row]:.{decimals}f}" if h.row in figures else "--" for h in headings)
        row = [text.latex(f"{method} (published)"), *[""] * (leading - 1), *cells]
        sections[titles[published.shares_protocol(method, results.plan)]].append(row)
    return [
        [[rf"\multicolumn{{{leading + len(headings)}}}{{l}}{{\emph{{{title}}}}}"], *rows]
        for title, rows in (sections | {"Measured here": ours}).items()
        if rows
    ]


def _table(
    results: Results,
    suffix: str,
    leading: Sequence[str],
    headings: Sequence[_Heading],
    rows: _Section,
    decimals: int,
    note: str = "",
    other_test: str = "",
) -> list[str]:
    plan, sections, sources = results.plan, [rows], ""
    if results.published and not other_test:
        sections = _beside_published(results, len(leading), headings, rows, decimals)
        sources = published.describe(results.published, plan)
    labels = [*map(text.latex, (*leading, *(heading.label for heading in headings)))]
    if len(headings) > _MOST_UPRIGHT:
        labels[1:] = (rf"\rotatebox{{90}}{{{label}}}" for label in labels[1:])
    spans = [("", len(leading))]
    spans += [(group, len([*same])) for group, same in itertools.groupby(h.group for h in headings)]
    seeds = f"the mean of {len(plan.seeds)} seeds" if len(plan.seeds) > 1 else "from one seed"
    if any(r"\pm" in cell for row in rows for cell in row):
        seeds += " ± their standard deviation"
    score = f"{'Test' if plan.scored_split == 'test' else 'Validation'} {results.measure()}"
    if other_test:
        score = f"{results.measure('', other_test).capitalize()} on {other_test}"
    score += " (%)" * bool(results.unit().suffix)
    caption = f"{score}, {seeds}, with the best {'measured one ' * bool(sources)}in bold."
    notes = f"{results.describe_measures(other_test)} {note} {results.describe_runs()} {sources}"
    caption, notes = results.without_paths(caption), results.without_paths(notes)
    return text.latex_float(caption, f"{plan.label}{suffix}", spans, labels, sections, notes=notes)
