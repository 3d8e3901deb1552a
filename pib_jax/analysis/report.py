"""Writes the tables, the figures and `report.html`. Its sentences state numbers and no verdict."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pib_jax.analysis import charts, maps
from pib_jax.analysis.findings import THIRDS, Finding, Panel, panels, thirds, whole_backbones
from pib_jax.analysis.layers import GROUP, SCORES, Measured
from pib_jax.analysis.options import Options
from pib_jax.pages import html, text
from pib_jax.storage import write_text

_PAPERS = SCORES[:4]
_FIGURE_FILE = re.compile(r"\d+-[a-z_]+\.(png|pdf|csv)")


def write(findings: list[Finding], output: Path, options: Options, split: str) -> Path:
    groups = panels(findings)
    wholes = whole_backbones(groups)
    parts = [html.tag("h2", "What was compared"), *_compared(groups, options, split)]
    parts += [html.tag("h2", "The main differences"), *(p for g in groups for p in _differences(g))]
    files: dict[str, charts.Chart] = {}

    def show(number: int, drawn: Iterable[charts.Chart]) -> None:
        for chart in drawn:
            files[stem := f"{number}-{chart.name}"] = chart
            links = (
                html.link(kind.upper(), f"figures/{stem}.{kind}") for kind in ("pdf", "png", "csv")
            )
            caption = chart.caption, " (", html.join(links, ", "), ")"
            parts.extend(
                [html.tag("h3", chart.title), html.figure(chart.png, chart.title, *caption)]
            )

    parts.append(html.tag("h2", "Overview"))
    show(0, [charts.overview(wholes + groups)])
    for number, panel in enumerate(wholes, len(groups) + 1):
        parts.append(html.tag("h2", panel.name))
        show(number, [charts.attention_curves(panel), *maps.mean_logits(panel)])
    for number, panel in enumerate(groups, 1):
        parts.append(html.tag("h2", panel.name))
        show(number, _charts(panel))
        parts += [
            html.tag("h3", "By thirds of the depth"),
            html.table(*_thirds_table(panel, list(charts.TITLES)), left=2),
        ]

    # These two mark the folder as a diagnosis, which the next one may replace.
    html.write_page(output / "report.html", "Layer diagnostics", *parts)
    _write_layers(findings, output)
    _write_summaries(wholes + groups, output)
    (folder := output / "figures").mkdir(exist_ok=True)
    for stale in [path for path in folder.iterdir() if _FIGURE_FILE.fullmatch(path.name)]:
        stale.unlink()
    for stem, chart in files.items():
        (folder / f"{stem}.png").write_bytes(chart.png)
        (folder / f"{stem}.pdf").write_bytes(chart.pdf)
        _write_csv(folder / f"{stem}.csv", chart.header, chart.rows)
    return output / "report.html"


def _charts(panel: Panel) -> Iterator[charts.Chart]:
    yield charts.layer_curves(panel)
    yield charts.attention_curves(panel)
    yield from maps.attention_pictures(panel)
    if any(found.history for found in panel.findings):
        yield charts.training_curves(panel)
    yield from charts.layer_histories(panel)
    yield from charts.robustness_curves(panel)


def _compared(groups: list[Panel], options: Options, split: str) -> list[str]:
    rows = []
    for panel in groups:
        for series, runs in panel.series.items():
            scored = all(run.subject.result["test_accuracy"] is not None for run in runs)
            seeds = panel.by_seed(series, lambda f: f.subject.result["test_accuracy"] or 0)
            accuracy = ", ".join(f"{value:.2f}" for value in seeds) if scored else "not scored"
            names = [run.subject.name for run in runs]
            listed = ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
            tasks = ", ".join(dict.fromkeys(run.subject.task for run in runs))
            rows.append([panel.name, series, tasks, listed, accuracy])
    counts = sorted({found.measured.images for panel in groups for found in panel.findings})
    images = " to ".join(f"{count:,}" for count in dict.fromkeys((counts[0], counts[-1])))
    method = (
        f"Each run was measured on {images} {split} images, in {options.precision}. "
        "Separability and "
        f"path score are means over shuffled groups of {min(GROUP, counts[-1])} images. A line is "
        "the mean over seeds, and its band their range. Where a panel has several tasks, each "
        "seed is first averaged over them. The bare backbone has nothing trained."
    )
    if options.robustness_images:
        method += f" Robustness is scored on {min(options.robustness_images, counts[-1]):,} images."
    header = ["Backbone", "Method", "Data", "Runs", "Test accuracy by seed, %"]
    return [html.table(header, rows, left=4), html.tag("p", method)]


def _differences(panel: Panel) -> Iterator[str]:
    """Each series against the baseline, or a lone series against the bare backbone."""
    late = {
        f"{title}, late third": {s: thirds(c)[:, 2] for s, c in panel.curves(score).items()}
        for score, title in charts.TITLES.items()
    }
    if damage := [key for key in panel.findings[0].robustness if key[0] != "clean"]:
        late["Accuracy on damaged images, %"] = {
            series: panel.by_seed(series, lambda f: np.mean([f.robustness[k] for k in damage]))
            for series in panel.series
        }
    for series in panel.series:
        if (base := panel.baseline(series)) == series:
            continue
        rows = [
            [
                name,
                _number(by[series].mean()),
                _number(by[base].mean()),
                *_gap(by[series], by[base]),
            ]
            for name, by in late.items()
            if base in by and not np.isnan(by[series]).any()
        ]
        yield html.tag("h3", f"{series} against {base} ({panel.name})")
        yield html.table(["Score", series, base, "Relative change", "Ranges of the seeds"], rows)


def _gap(ours: np.ndarray, base: np.ndarray) -> tuple[str, str]:
    change = f"{ours.mean() / base.mean() - 1:+.1%}" if base.mean() else ""
    apart = ours.min() > base.max() or ours.max() < base.min()
    return change, "one seed" if min(len(ours), len(base)) < 2 else "apart" if apart else "overlap"


def _number(value: float) -> str:
    return (
        "n/a"
        if np.isnan(value)
        else f"{value:,.0f}"
        if abs(value) >= 1000
        else f"{value:#.3g}".rstrip(".")
    )


def _thirds_table(panel: Panel, scores: Sequence[str]) -> list[Any]:
    """The header, and a section of rows for each score."""
    sections = [
        [
            [
                charts.TITLES[score] if not place else "",
                panel.label(series),
                *map(_number, thirds(curves).mean(axis=0)),
            ]
            for place, (series, curves) in enumerate(panel.curves(score).items())
        ]
        for score in scores
    ]
    return [["Score", "Method", *map(str.capitalize, THIRDS)], *sections]


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    def cell(value: Any) -> Any:
        return (None if np.isnan(value) else float(value)) if isinstance(value, float) else value

    text.write_csv(path, header, ([*map(cell, row)] for row in rows))


def _write_layers(findings: list[Finding], output: Path) -> None:
    def layers(name: str, measured: Measured, *rest: object) -> Iterator[list[Any]]:
        for block, values in enumerate(zip(*(measured.scores[s] for s in SCORES), strict=True), 1):
            yield [name, block, *values, *rest, measured.images]

    subjects = [(found.subject, found) for found in findings]
    _write_csv(
        output / "layers.csv",
        ["run", "layer", *SCORES, "method", "seed", "panel", "task", "images"],
        (
            row
            for s, f in subjects
            for row in layers(s.name, f.measured, s.series, s.seed, s.panel, s.task)
        ),
    )
    bare = {(subject.panel, subject.task): found.bare for subject, found in subjects}
    _write_csv(
        output / "reference.csv",
        ["panel", "layer", *SCORES, "task", "images"],
        (row for (panel, task), measured in bare.items() for row in layers(panel, measured, task)),
    )
    _write_csv(
        output / "robustness.csv",
        ["run", "corruption", "strength", "accuracy"],
        ((s.name, *key, accuracy) for s, f in subjects for key, accuracy in f.robustness.items()),
    )


def _write_summaries(groups: list[Panel], output: Path) -> None:
    _write_csv(
        output / "thirds.csv",
        ["panel", "method", "score", *THIRDS],
        (
            (panel.name, series, score, *thirds(curves).mean(axis=0))
            for panel in groups
            for score in SCORES
            for series, curves in panel.curves(score).items()
        ),
    )
    write_text(output / "thirds.tex", "\n".join([*_thirds_for_a_paper(groups), ""]))


def _thirds_for_a_paper(groups: list[Panel]) -> list[str]:
    """The paper's Table S7: a row for each setting and method, and three columns for each score."""
    sections = []
    for panel in groups:
        curves = [panel.curves(score) for score in _PAPERS]
        rows = [
            [
                "" if place else panel.name,
                panel.label(series),
                *(_number(value) for by in curves for value in thirds(by[series]).mean(axis=0)),
            ]
            for place, series in enumerate(curves[0])
        ]
        sections.append([[*map(text.latex, row)] for row in rows])
    spans = [("", 2), *((charts.TITLES[score], len(THIRDS)) for score in _PAPERS)]
    header = ["Setting", "Method", *[third.capitalize() for third in THIRDS] * len(_PAPERS)]
    caption = "Layer diagnostics, as means over each third of the blocks."
    table = text.latex_float(caption, "diagnostics", spans, header, sections, left=2)
    return [r"% Needs \usepackage{booktabs,graphicx}.", *table]
