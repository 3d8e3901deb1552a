"""Writes the tables, the figures and `report.html`. Its sentences state numbers and no verdict.

- `layers.csv`, `reference.csv`: the scores, in a row for each run and block; and the bare
  backbone's.
- `thirds.csv`, `thirds.tex`: their means over the early, middle and late third of the blocks, as in
  the paper's Table S7.
- `robustness.csv`: accuracy by run, corruption and strength, and its `share_of_clean` in percent.
- `figures/`: each figure as PDF and PNG, with its data as CSV. `0-overview`, `N-attention`,
  `N-logits` and `N-prompt_rows` match the paper's Figures S1 to S4, where N numbers the backbones
  and task groups.
"""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pib_jax import outputs
from pib_jax.analysis import charts, differences, maps
from pib_jax.analysis.findings import BARE, THIRDS, Finding, Panel, panels, whole_backbones
from pib_jax.analysis.layers import GROUP, SCORES, Measured
from pib_jax.analysis.options import Options
from pib_jax.pages import html, text
from pib_jax.pages.figures import Chart
from pib_jax.store.headline import measure_name

_PAPERS = SCORES[:4]


def write(findings: list[Finding], output: Path, options: Options, split: str) -> Path:
    groups = panels(findings)
    wholes = whole_backbones(groups)
    parts: list[str] = [html.tag("h2", "What was compared"), *_compared(groups, options, split)]
    parts += [html.tag("h2", "The main differences"), html.tag("p", differences.METHOD)]
    parts += (part for panel in groups for part in _differences(panel))
    drawn: list[Chart] = []

    def section(title: str, number: int, figures: Iterable[Chart]) -> None:
        parts.append(html.tag("h2", title))
        for chart in figures:
            chart.name = f"{number}-{chart.name}"
            drawn.append(chart)
            parts.extend([html.tag("h3", chart.title), chart.embed("pdf", "png", "csv")])

    section("Overview", 0, [charts.overview(wholes + groups)])
    for number, panel in enumerate(wholes, len(groups) + 1):
        section(panel.name, number, [charts.attention_curves(panel), *maps.mean_logits(panel)])
    for number, panel in enumerate(groups, 1):
        section(panel.name, number, _charts(panel))
        parts += [html.tag("h3", "By thirds of the depth"), _thirds_table(panel)]

    html.write_page(output / "report.html", "Layer diagnostics", *parts)
    _write_runs(findings, output)
    _write_thirds(wholes + groups, output)
    outputs.remove(output, outputs.FIGURES)
    for chart in drawn:
        chart.save(output)
    return output / "report.html"


def _charts(panel: Panel) -> Iterator[Chart]:
    yield charts.layer_curves(panel)
    yield charts.attention_curves(panel)
    yield from maps.attention_pictures(panel)
    yield from charts.histories(panel)
    yield from charts.robustness_curves(panel)


def _compared(groups: list[Panel], options: Options, split: str) -> list[str]:
    rows = []
    for panel in groups:
        for series, runs in panel.series.items():
            heads = [run.subject.result["headline"] for run in runs]
            scored = all(
                one["split"] in ("test", "folds") and one["value"] is not None for one in heads
            )
            seeds = panel.by_seed(series, lambda f: f.subject.result["headline"]["value"] or 0)
            measures = " or ".join(sorted({measure_name(one["measure"]) for one in heads}))
            values = ", ".join(f"{value:.2f}" for value in seeds)
            accuracy = f"{values} ({measures})" if scored else "not scored"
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
        "the mean over seeds, and its band their range. Where a plot has several tasks, each "
        "seed is first averaged over them. The bare backbone has nothing trained."
    )
    method += f" {charts.RELATIVE}" * any(
        len(p.tasks) > 1 for p in groups + whole_backbones(groups)
    )
    if options.robustness_images:
        method += f" Robustness is scored on {min(options.robustness_images, counts[-1]):,} images."
    header = ["Backbone", "Method", "Data", "Runs", "Test score by seed, %"]
    return [html.table(header, rows, left=4), html.tag("p", method)]


def _differences(panel: Panel) -> Iterator[str]:
    """Each series against the baseline, or a lone series against the bare backbone."""
    scores = differences.summaries(panel)
    for series in panel.series:
        if (base := panel.baseline(series)) == series:
            continue
        paired = panel.seeds(series) == panel.seeds(base)
        rows = [
            [name, *_gap(by[series], by[base], paired, base == BARE)]
            for name, by in scores.items()
            if base in by and not np.isnan(by[series]).any()
        ]
        yield html.tag("h3", f"{series} against {base} ({panel.name})")
        yield html.table(["Score", series, base, "Difference", "95% interval"], rows)


def _gap(ours: np.ndarray, base: np.ndarray, paired: bool, exact: bool) -> list[str]:
    ends = differences.interval(ours, base, paired, exact)
    shown = " to ".join(map(_number, ends)) if ends else "needs three seeds"
    return [*map(_number, (ours.mean(), base.mean(), ours.mean() - base.mean())), shown]


def _number(value: float) -> str:
    if np.isnan(value):
        return "n/a"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:#.3g}".rstrip(".")


def _thirds_table(panel: Panel) -> str:
    """A section of rows for each score."""
    sections = [
        [
            [
                "" if place else charts.title_of(panel, score),
                panel.label(series),
                *map(_number, means),
            ]
            for place, (series, means) in enumerate(panel.thirds(score).items())
        ]
        for score in charts.TITLES
    ]
    return html.table(["Score", "Method", *map(str.capitalize, THIRDS)], *sections, left=2)


def _write_runs(findings: list[Finding], output: Path) -> None:
    def blocks(name: str, measured: Measured, *rest: object) -> Iterator[list[Any]]:
        for block, values in enumerate(zip(*(measured.scores[s] for s in SCORES), strict=True), 1):
            yield [name, block, *values, *rest, measured.images]

    layers, bare, damaged = list[Any](), {}, list[Any]()
    for found in findings:
        run = found.subject
        layers += blocks(run.name, found.measured, run.series, run.seed, run.panel, run.task)
        bare[run.panel, run.task] = blocks(run.panel, found.bare, run.task)
        for key, accuracy in found.robustness.items():
            damaged.append((run.name, *key, accuracy, differences.share_kept(found, accuracy)))
    header = ["run", "layer", *SCORES, "method", "seed", "panel", "task", "images"]
    text.write_csv(output / "layers.csv", header, layers)
    header = ["panel", "layer", *SCORES, "task", "images"]
    text.write_csv(output / "reference.csv", header, itertools.chain(*bare.values()))
    header = ["run", "corruption", "strength", "accuracy", "share_of_clean"]
    text.write_csv(output / "robustness.csv", header, damaged)


def _write_thirds(groups: list[Panel], output: Path) -> None:
    rows = (
        (panel.name, series, charts.name_of(panel, score), *means)
        for panel in groups
        for score in SCORES
        for series, means in panel.thirds(score).items()
    )
    text.write_csv(output / "thirds.csv", ["panel", "method", "score", *THIRDS], rows)
    outputs.write(output / "thirds.tex", "\n".join([*_thirds_for_a_paper(groups), ""]))


def _thirds_for_a_paper(groups: list[Panel]) -> list[str]:
    """The paper's Table S7: a row for each setting and method, and three columns for each score."""
    sections = []
    for panel in groups:
        by_score, rows = [panel.thirds(score) for score in _PAPERS], list[list[str]]()
        for series in by_score[0]:
            cells = (_number(mean) for means in by_score for mean in means[series])
            names = "" if rows else panel.name, panel.label(series)
            rows.append([*map(text.latex, (*names, *cells))])
        sections.append(rows)
    spans = [("", 2), *((charts.TITLES[score], len(THIRDS)) for score in _PAPERS)]
    header = ["Setting", "Method", *[third.capitalize() for third in THIRDS] * len(_PAPERS)]
    caption = (
        "Layer diagnostics, as means over each third of the blocks. The late trajectory leaves "
        "out the last block, whose cosine with itself is 1."
    )
    caption += f" {charts.RELATIVE}" * any(len(panel.tasks) > 1 for panel in groups)
    table = text.latex_float(caption, "diagnostics", spans, header, sections, left=2)
    return [r"% Needs \usepackage{booktabs,graphicx}.", *table]
