"""A suite's tables as CSV, Markdown and LaTeX."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pib_jax import outputs
from pib_jax.pages import text
from pib_jax.suite import means, measures, published
from pib_jax.suite.plan import RATE, Cell, Column, show
from pib_jax.suite.results import Outcome, Results

PAIRED = (
    "Paired by seed, with Student's 95% interval. The interval covers the chance in training, not "
    "in the choice of images or tasks."
)
_COPIED = ("learning_rate", "test_accuracy", "val_accuracy", "trainable_parameters")


class Table(NamedTuple):
    title: str
    caption: str
    header: list[str]
    sections: list[list[list[str]]]

    def without_paths(self, results: Results) -> "Table":
        """In its title, caption and header. The cells are made so by whoever makes them."""
        short = results.without_paths
        return Table(
            short(self.title), short(self.caption), [*map(short, self.header)], self.sections
        )


def main_tables(results: Results) -> list[Table]:
    """The headline scores, and the paired differences if there are any."""
    plan, columns = results.plan, results.plan.columns
    split = {"test": "Test", "val": "Validation"}[plan.scored_split]
    setting, unit = results.describe_runs(), results.unit()
    measured = f"{results.describe_measures()} {setting}".lstrip()

    def sections(cells: Callable[..., list[str]], *more: str) -> list[list[list[str]]]:
        groups = plan.tasks, results.means
        return [[[row, *cells(row, *more)] for row in rows] for rows in groups if rows]

    def spreads(row: str, other_test: str = "") -> list[str]:
        sizes = len(plan.seeds), results.decimals(row, 2)
        return [_spread(results.scores(row, c, other_test), *sizes) for c in columns]

    def accuracies(row: str) -> list[str]:
        theirs = [f"{got[row]:.2f}" if row in got else "" for got in results.published.values()]
        return spreads(row) + theirs

    blanks = [""] * len(results.published)
    footer = [["Trainable parameters", *(_parameters(results, c) for c in columns), *blanks]]
    if plan.own_grids or plan.by_task:
        footer.append(["Search runs per task", *(_budget(results, c) for c in columns), *blanks])
    header = ["Task", *(column.name for column in columns)]
    caption = (
        f"Mean ± standard deviation over {len(plan.seeds)} seed(s); † marks a cell with an "
        f"outlier. Trainable parameters include the head. {measured}"
    )
    caption += f" {published.describe(results.published, plan)}" * bool(results.published)
    whole = header + [f"{method} (published)" for method in results.published]
    tables = [
        Table(
            f"{split} {results.measure()}{unit.suffix}",
            caption,
            whole,
            [*sections(accuracies), footer],
        )
    ]
    for name in results.other_tests:
        about = f"{results.describe_measures(name)} {setting}".lstrip()
        caption = f"The same runs, each choosing among the classes that this set has. {about}"
        title = f"{results.measure('', name).capitalize()} on {name}{unit.suffix}"
        tables.append(Table(title, caption, header, sections(spreads, name)))
    if rivals := [column for column in columns if column.method != results.baseline]:
        tables.append(
            Table(
                f"Difference from {results.baseline}{unit.gaps}",
                f"{PAIRED} {measured}",
                ["Task", *(column.name for column in rivals)],
                sections(lambda row: [interval(results, row, c) for c in rivals]),
            )
        )
    return [table.without_paths(results) for table in tables]


def seed_table(
    results: Results, link: Callable[[str, Path], str], plain: Callable[..., str]
) -> Table:
    """Every final run. `link` and `plain` make the cells, in the format of the page."""
    plan, rows = results.plan, []
    for cell, outcomes in results.finals.items():
        scores, digits = results.scores(*cell), results.decimals(cell.task, 2)
        shown = [
            link(_seed_score(o, scores.get(o.trial.seed), digits), o.trial.path) for o in outcomes
        ]
        chosen = [show((results.winner(cell) or {}).get(key, "")) for key in plan.searched_keys]
        names = (plain(results.without_paths(n)) for n in (cell.task, cell.column.name, *chosen))
        rows.append([*names, *(shown or [""] * len(plan.seeds))])
    header = ["Task", "Method", *plan.searched_keys, *(f"Seed {seed}" for seed in plan.seeds)]
    caption = f"Each score leads to its run folder. {results.describe_protocol()}"
    return Table("Every seed", caption, header, [rows]).without_paths(results)


def _seed_score(outcome: Outcome, score: float | None, digits: int) -> str:
    if not outcome.result:
        return outcome.status
    return "no score" if score is None else f"{score:.{digits}f}"


def _spread(scores: dict[int, float], seeds: int, digits: int = 2) -> str:
    if not scores:
        return "missing"
    cell = f"{statistics.fmean(scores.values()):.{digits}f}"
    if len(scores) > 1:
        cell += f" ± {statistics.stdev(scores.values()):.{digits}f}"
    if len(scores) < seeds:
        cell += f" ({len(scores)} of {seeds} seeds)"
    return cell + " †" * bool(means.outliers(scores))


def interval(results: Results, row: str, column: Column) -> str:
    """Of the difference from the baseline."""
    if (difference := results.difference(row, column)) is None:
        return "missing"
    values = difference.mean, *(difference.interval or ())
    digits = results.decimals(row, 2)
    mean, *ends = (f"{value:+.{digits}f}" for value in values)
    return (mean + f" ({' to '.join(ends)})" * bool(ends)).replace("-", "−")


def _counts(results: Results, column: Column, tasks: Sequence[str]) -> list[int]:
    cells = (Cell(task, column) for task in tasks)
    return sorted({r["trainable_parameters"] for c in cells for _, r in results.finished(c)})


def _parameters(results: Results, column: Column) -> str:
    counts = _counts(results, column, list(results.plan.tasks))
    return " to ".join(f"{count:,}" for count in dict.fromkeys(counts[:1] + counts[-1:]))


def _budget(results: Results, column: Column) -> str:
    plan = results.plan
    cell = Cell(next(iter(plan.tasks)), column)
    if short := plan.short_runs(cell):
        return f"{len(short)} short, {plan.survivors(column.method) * len(plan.search_seeds)} full"
    return str(len(plan.search(cell)))


def as_text(results: Results) -> str:
    """For a terminal."""
    lines, tables = [], main_tables(results)
    for table in tables:
        rows = [table.header, *(row for section in table.sections for row in section)]
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines.append(table.title)
        lines += ["  ".join([r[0].ljust(first), *map(str.rjust, r[1:], widths)]) for r in rows]
        lines.append("")
    return text.printable("\n".join([*lines, tables[0].caption, *results.warnings()]))


def write_markdown(results: Results, path: Path) -> None:
    def block(table: Table, cell: Callable[[str], str]) -> list[str]:
        rule = ["---", *["---:"] * (len(table.header) - 1)]
        rows = [map(cell, row) for section in table.sections for row in section]
        grid = [f"| {' | '.join(row)} |" for row in (map(text.markdown, table.header), rule, *rows)]
        return [f"## {text.markdown(table.title)}", "", *grid, "", text.markdown(table.caption), ""]

    lines = [line for table in main_tables(results) for line in block(table, text.markdown)]
    seeds = seed_table(results, lambda label, run: f"[{label}]({run.as_posix()})", text.markdown)
    lines += block(seeds, str)
    if warnings := results.warnings():
        lines += ["## Warnings", "", *(f"- {text.markdown(warning)}" for warning in warnings), ""]
    outputs.write(path, "\n".join(lines))


def write_latex(results: Results, path: Path) -> None:
    lines = [r"% Needs \usepackage{booktabs}. results.csv names the run behind each number."]
    lines += map(text.latex_comment, results.warnings())
    for table in main_tables(results):
        lines += [
            rf"\begin{{table*}}\centering\small\caption{{{text.latex(table.title)}}}",
            text.latex_table(table.header, *table.sections),
            rf"\smallskip\raggedright\footnotesize {text.latex(table.caption)}",
            r"\end{table*}",
        ]
    outputs.write(path, "\n".join([*lines, ""]))


def write_csvs(results: Results, folder: Path) -> None:
    plan, leading = results.plan, ["task", "method", "seed"]
    keys = dict.fromkeys([*plan.sweep, *plan.searched_keys, *plan.tabled_keys])
    varied = [key for key in keys if key not in (RATE, "method")]

    def short(cell: object) -> object:
        return results.without_paths(cell) if isinstance(cell, str) else cell

    def write(name: str, header: list[str], rows: Iterable[dict[str, object]]) -> None:
        cells = ([short(row.get(column)) for column in header] for row in rows)
        text.write_csv(folder / name, [*map(results.without_paths, header)], cells)

    # The headline has columns of its own wherever `test_accuracy` alone would mislead.
    finals = [o for runs in results.finals.values() for o in runs if o.result]
    special = results.measure() != "accuracy" or bool(results.describe_measures())
    header = [
        *leading,
        *measures.COLUMNS * special,
        *_COPIED,
        *varied,
        "protocol",
        "variant",
        "run",
    ]
    for name in results.other_tests:
        header += [f"{column} on {name}" for column in (*measures.COLUMNS, "accuracy")]
    write("results.csv", header, (_record(results, o) for o in finals))

    rows = [_record(results, o) for runs in results.searches.values() for o in runs]
    header = [*leading, "learning_rate", *varied]
    header += ["val_score"] * any(row.get("val_score") != row.get("val_accuracy") for row in rows)
    header += ["val_accuracy", "chosen", "status", "run"]
    header += ["stage"] * any(row["stage"] == "short" for row in rows)
    rows = [row | {"learning_rate": row.get(RATE)} for row in rows]  # Even of an unfinished run.
    write("search.csv", header, rows)

    names = "task method split mean std seeds difference low high baseline trainable_parameters"
    header = [*names.split(), "protocol", "measure"]
    write("summary.csv", header, (dict(zip(header, row, strict=True)) for row in _summary(results)))


def _record(results: Results, outcome: Outcome) -> dict[str, object]:
    """All that a CSV file may say of one run."""
    trial, cell = outcome.trial, outcome.trial.cell
    row: dict[str, object] = {
        key: show(value) if isinstance(value, tuple) else value
        for key, value in trial.settings.items()
    }
    if result := outcome.result:
        row |= {key: result.get(key) for key in _COPIED} | {"variant": result["data"]["variant"]}
        row |= measures.cells(result["headline"]) | {"val_score": result["val_score"]}
        for name, test in result.get("other_tests", {}).items():
            cells = measures.cells(test["headline"]) | {"accuracy": test["accuracy"]}
            row |= {f"{column} on {name}": value for column, value in cells.items()}
    row |= {"task": cell.task, "method": cell.column.method, "seed": trial.seed}
    row |= {"protocol": results.plan.protocol, "run": trial.path.as_posix(), "stage": trial.stage}
    return row | {"status": outcome.status, "chosen": trial.choice == results.winner(cell)}


def _summary(results: Results) -> Iterator[list[object]]:
    plan = results.plan
    for row in (*plan.tasks, *results.means):
        for column in plan.columns:
            scores, gap = results.scores(row, column).values(), results.difference(row, column)
            counts = _counts(results, column, [row] if row in plan.tasks else [])
            yield [
                *(row, column.name, plan.scored_split),
                statistics.fmean(scores) if scores else None,
                statistics.stdev(scores) if len(scores) > 1 else None,
                *(len(scores), gap and gap.mean, *((gap and gap.interval) or (None, None))),
                *(results.baseline, counts[0] if counts else None, plan.protocol),
                results.measure(row).replace("score", "mixed").replace(" ", "_"),
            ]
        for method, figures in results.published.items():
            if row in figures:
                last = published.protocol_of(method, plan), "accuracy"
                yield [row, f"{method} (published)", "test", figures[row], *[None] * 7, *last]
