"""`paper.tex`: the results in the field's convention, with methods as rows and the best in bold."""

import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pib_jax import outputs
from pib_jax.data.benchmarks.tasks import VTAB_GROUPS
from pib_jax.pages import text
from pib_jax.suite.plan import Cell, Column
from pib_jax.suite.results import Results

_PARTS = {"Comp.": "compression", "Suff.": "sufficiency", "Path": "path", "Routing": "routing"}
_MOST_UPRIGHT = 6  # With more columns of scores, their headings are turned.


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
    outputs.write(path, "\n".join([*lines, ""]))


def _by_task(results: Results) -> list[str]:
    """As the paper's Tables S1 to S3."""
    plan, headings = results.plan, list[_Heading]()
    order = {task: place for place, task in enumerate(VTAB_GROUPS)}
    tasks = sorted(plan.tasks, key=lambda task: order.get(task, len(order)))
    for group, members in itertools.groupby(tasks, lambda t: VTAB_GROUPS.get(t, "").capitalize()):
        headings += [_Heading(group, plan.shown(task), task) for task in members]
        headings += [_Heading(group, "Mean", group)] * (group in results.means)
    headings += _overall(results)
    scores = _cells(results, headings, decimals=1, spread=len(headings) <= _MOST_UPRIGHT)
    rows = [[_name(results, c), _millions(results, c), *scores[c]] for c in plan.columns]
    theirs = []
    for method, figures in results.published.items():
        cells = (f"{figures[h.row]:.1f}" if h.row in figures else "--" for h in headings)
        theirs.append([text.latex(f"{method} (published)"), "", *cells])
    caption = "Parameters are in millions, with the head, and averaged over the tasks."
    caption += " Published figures were not measured here, and are never bold." * bool(theirs)
    return _table(results, "", ["Method", "Params (M)"], headings, [theirs, rows], caption)


def _by_group(results: Results) -> list[str]:
    """As the paper's Table S6. Where the rows differ in PIB's parts, dots say which each has."""
    columns = results.plan.columns
    groups = [_Heading("", name, name) for name in results.means if not name.startswith("Mean")]
    headings, parts = groups + _overall(results), {c: _parts(results, c) for c in columns}
    marked = _PARTS if len({frozenset(used) for used in parts.values()}) > 2 else {}
    scores = _cells(results, headings, decimals=2, spread=True)
    dots = {c: [r"$\bullet$" * (part in parts[c]) for part in marked.values()] for c in columns}
    rows = [[_name(results, c), *dots[c], *scores[c]] for c in columns]
    return _table(results, "-means", ["Method", *marked], headings, [rows], "")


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
    results: Results, headings: Sequence[_Heading], decimals: int, spread: bool
) -> dict[Column, list[str]]:
    """A score that lacks a seed is left out, and scores that print alike are all bold."""
    columns, cells = results.plan.columns, dict[Column, list[str]]()
    for heading in headings:
        seeds = {column: [*results.scores(heading.row, column).values()] for column in columns}
        whole = {c: got for c, got in seeds.items() if len(got) == len(results.plan.seeds)}
        means = {column: round(statistics.fmean(got), decimals) for column, got in whole.items()}
        for column in columns:
            cell = f"{means[column]:.{decimals}f}" if column in means else "--"
            if len(means) > 1 and means.get(column) == max(means.values()):
                cell = rf"\textbf{{{cell}}}"
            if spread and len(whole.get(column, ())) > 1:
                cell += rf"{{\scriptsize$\pm${statistics.stdev(whole[column]):.{decimals}f}}}"
            cells.setdefault(column, []).append(cell)
    return cells


def _table(
    results: Results,
    suffix: str,
    leading: Sequence[str],
    headings: Sequence[_Heading],
    sections: Sequence[Sequence[Sequence[str]]],
    note: str,
) -> list[str]:
    plan = results.plan
    labels = [*map(text.latex, (*leading, *(heading.label for heading in headings)))]
    if len(headings) > _MOST_UPRIGHT:
        labels[1:] = (rf"\rotatebox{{90}}{{{label}}}" for label in labels[1:])
    spans = [("", len(leading))]
    spans += [(group, len([*same])) for group, same in itertools.groupby(h.group for h in headings)]
    seeds = f"the mean of {len(plan.seeds)} seeds" if len(plan.seeds) > 1 else "from one seed"
    if any(r"\pm" in cell for section in sections for row in section for cell in row):
        seeds += " ± their standard deviation"
    split = "Test" if plan.scored_split == "test" else "Validation"
    note = f"{results.describe_measures()} {note}".lstrip()
    caption = (
        f"{split} {results.measure()} (%), {seeds}, with the best in bold. "
        f"{note} {results.describe_trained()}"
    )
    return text.latex_float(caption, f"{plan.label}{suffix}", spans, labels, sections)
