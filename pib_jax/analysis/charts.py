"""The line plots: scores against depth, training against epochs, and accuracy under damage."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pib_jax.analysis.corruptions import CORRUPTIONS
from pib_jax.analysis.findings import BARE, Panel
from pib_jax.analysis.subjects import History
from pib_jax.pages import figures
from pib_jax.pages.figures import Chart
from pib_jax.store.headline import MEASURES, measure_name

TITLES = {
    "trajectory": "Trajectory",
    "redundancy": "Redundancy",
    "separability": "Separability",
    "path_score": "Path score",
    "cka": "CKA with the last block",
    "ncm_accuracy": "Nearest class mean, %",
    "attention_entropy": "Attention entropy, nats",
    "prompt_share": "Share of attention on prompts",
}
_LOSSES = {
    "task_loss": "Task loss",
    "regulariser_loss": "Regulariser",
    "path_loss": "Path penalty",
}
_BY_LAYER = {"gate": "Gate", "compression": "Raw compression", "sufficiency": "Raw sufficiency"}
_BARE_STYLE = {"color": figures.GREY, "linestyle": "--"}

RELATIVE = (
    "Over several tasks, separability and path score are relative: each task's is divided by its "
    "bare backbone's mean over the blocks, and the mean over the tasks is geometric."
)


def title_of(panel: Panel, score: str) -> str:
    return TITLES[score] + ", relative" * panel.is_relative(score)


def layer_curves(panel: Panel) -> Chart:
    return _against_depth(
        panel,
        list(TITLES)[:6],
        "layers",
        "What each block keeps",
        "Trajectory and CKA rise as a block's pooled vector comes to resemble the last block's. "
        "Redundancy is lower where its channels repeat each other less. Separability and the "
        "nearest class mean are higher where the classes lie further apart, and the path score "
        "is high where redundancy and class overlap are both low.",
    )


def attention_curves(panel: Panel) -> Chart:
    return _against_depth(
        panel,
        list(TITLES)[6:],
        "attention",
        "How attention is spread",
        "Higher entropy means that a token attends more evenly. Prompts add keys and so raise its "
        "ceiling, log(keys). The share is how much of the real tokens' attention the prompts draw.",
    )


def _against_depth(panel: Panel, scores: list[str], name: str, title: str, caption: str) -> Chart:
    across, rows = min(len(scores), 3), list[Any]()
    with figures.new_figure(9.5, 0.4 + 2.7 * len(scores) / across) as figure:
        grid = figure.subplots(len(scores) // across, across)
        for axes, score in zip(grid.flat, scores, strict=True):
            rows += _score_by_block(axes, panel, score)
            axes.set(title=title_of(panel, score), xlabel="Block")
        _legend(figure, panel, bare=True)
        if np.isnan(panel.curves("trajectory")[BARE]).any() and "trajectory" in scores:
            caption += " Trajectory is undefined for blocks of another width than the last."
        caption += f" {RELATIVE}" * any(map(panel.is_relative, scores))
        return Chart(figure, name, title, caption, "score series layer mean low high", rows)


def overview(groups: list[Panel]) -> Chart:
    """The paper's Figure S1: its four scores across, and a row for each panel."""
    scores, rows = list(TITLES)[:4], list[Any]()
    with figures.new_figure(10.5, 0.7 + 1.9 * len(groups)) as figure:
        grid = figure.subplots(len(groups), len(scores), squeeze=False)
        for line, panel in zip(grid, groups, strict=True):
            for axes, score in zip(line, scores, strict=True):
                rows += [(panel.name, *row) for row in _score_by_block(axes, panel, score)]
            line[0].set_ylabel(figures.wrap(panel.name, 26))
        for column, score in zip(grid.T, scores, strict=True):
            column[0].set_title(TITLES[score])
            column[-1].set_xlabel("Block")
        _legend(figure, *groups, bare=True)
        caption = "Each row has scales of its own, so compare the lines within a plot."
        caption += f" {RELATIVE}" * any(len(panel.tasks) > 1 for panel in groups)
        header = "panel score series layer mean low high"
        return Chart(figure, "overview", "The paper's four scores", caption, header, rows)


def name_of(panel: Panel, score: str) -> str:
    """In a CSV file."""
    return "relative_" * panel.is_relative(score) + score


def _score_by_block(axes: Any, panel: Panel, score: str) -> list[Any]:
    curves, rows, name = panel.curves(score), list[Any](), name_of(panel, score)
    blocks = np.arange(1, curves[BARE].shape[1] + 1)
    for series, values in curves.items():
        rows += [(name, series, *row) for row in _band(axes, panel, series, blocks, values)]
    axes.set_xlim(0.6, len(blocks) + 0.4)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return rows


def histories(panel: Panel) -> Iterator[Chart]:
    """Of the runs on the first task. An imported run has no log."""
    logs = {s: [f.history for f in found if f.history] for s, found in panel.first_task.items()}
    logs = {series: runs for series, runs in logs.items() if runs}
    if any(found.history for found in panel.findings):
        yield _losses(panel, logs)
    by_layer = {
        series: {k: _logged(runs, k).mean(axis=0) for k in _BY_LAYER if any(r[0][k] for r in runs)}
        for series, runs in logs.items()
    }
    if shown := {series: maps for series, maps in by_layer.items() if maps}:
        yield _gates(panel, logs, shown)


def _losses(panel: Panel, logs: dict[str, list[History]]) -> Chart:
    rows: list[Any] = []
    measure, shown = panel.measure, {"val_accuracy": "Validation accuracy, %"}
    if not measure.endswith("accuracy"):
        minus = "minus " * (MEASURES[measure].sign < 0)
        shown = {"val_score": f"Validation {minus}\n{measure_name(measure)}"}
    with figures.new_figure(9.5, 2.8) as figure:
        for axes, (key, title) in zip(
            figure.subplots(1, 4), (_LOSSES | shown).items(), strict=True
        ):
            for series, runs in logs.items():
                values = _logged(runs, key)
                epochs = np.arange(1, values.shape[1] + 1)
                rows += [(key, series, *row) for row in _band(axes, panel, series, epochs, values)]
            axes.set(title=title, xlabel="Epoch")
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        _legend(figure, panel)
        caption = (
            f"Each loss is an epoch's mean on {panel.tasks[0]}. The regulariser and the path "
            "penalty are zero for a method without them. The regulariser is normalised, so its "
            "level says little about the raw penalties in the next figure."
        )
        return Chart(
            figure, "training", "The losses", caption, "value series epoch mean low high", rows
        )


def _gates(panel: Panel, logs: dict[str, list[History]], shown: dict[str, dict[str, Any]]) -> Chart:
    """`shown` has [epochs, blocks] for each series and value that was logged."""
    rows: list[Any] = []
    with figures.new_figure(9.5, 0.2 + 2.3 * len(shown)) as figure:
        grid = figure.subplots(len(shown), len(_BY_LAYER), squeeze=False)
        for line, (series, maps) in zip(grid, shown.items(), strict=True):
            blocks, label = logs[series][0][0]["layers"], figures.shorten(panel.label(series))
            for axes, key in zip(line, _BY_LAYER, strict=True):
                if key not in maps:
                    axes.text(0.5, 0.5, f"{label}: no {key}", ha="center", c=figures.GREY)
                    axes.set_axis_off()
                    continue
                values = maps[key]
                scale: dict[str, Any] = {"cmap": "PuOr", "vmin": 0, "vmax": 1}
                if key != "gate":
                    every = np.concatenate([m[key].ravel() for m in shown.values() if key in m])
                    scale = {"vmin": every.min(), "vmax": every.max()}
                    scale["norm"] = "log" if every.min() > 0 else "linear"
                extent = (0.5, len(values) + 0.5, -0.5, len(blocks) - 0.5)
                image = axes.imshow(values.T, aspect="auto", origin="lower", extent=extent, **scale)
                ticks = image.norm.inverse(np.linspace(0, 1, 5))
                figure.colorbar(image, ticks=ticks, format="%.2g").minorticks_off()
                axes.set(title=f"{label}: {_BY_LAYER[key].lower()}", xlabel="Epoch", ylabel="Block")
                step = -(-len(blocks) // 8)
                axes.set_yticks(range(0, len(blocks), step), blocks[::step])
                axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
                rows += [(key, series, e + 1, blocks[b], v) for (e, b), v in np.ndenumerate(values)]
        caption = (
            f"Means over the seeds on {panel.tasks[0]}; read each row from left to right. A gate "
            "near 1 weighs compression alone, and one near 0 sufficiency alone. Lower is better "
            "for both penalties."
        )
        title = "Each block's gate and penalties"
        return Chart(figure, "gates", title, caption, "value series epoch layer mean", rows)


def robustness_curves(panel: Panel) -> Iterator[Chart]:
    if not panel.findings[0].robustness:
        return
    rows: list[Any] = []
    with figures.new_figure(9.5, 3) as figure:
        grid = figure.subplots(1, len(CORRUPTIONS), sharey=True)
        for axes, (kind, (_, unit, strengths)) in zip(grid, CORRUPTIONS.items(), strict=True):
            keys = [("clean", 0), *((kind, strength) for strength in strengths)]
            labels = ["clean", *(f"{strength:g}" for strength in strengths)]
            for series in panel.series:
                values = panel.by_seed(series, lambda f, keys=keys: [f.robustness[k] for k in keys])  # type: ignore[misc]
                drawn = _band(axes, panel, series, np.arange(len(keys)), values)
                rows += [(kind, series, labels[x], *rest) for x, *rest in drawn]
            axes.set(
                title="JPEG" if kind == "jpeg" else kind.capitalize(),
                xlabel=unit.replace(", ", ",\n"),
            )
            axes.set_xticks(range(len(keys)), labels)
        grid[0].set_ylabel(f"{panel.percent_name}, %")
        _legend(figure, panel)
        caption = (
            "The damage grows from left to right, and every run sees the same damaged images. A "
            "flatter line is more robust."
        )
        header = "corruption series strength mean low high"
        yield Chart(
            figure, "robustness", f"{panel.percent_name} on damaged images", caption, header, rows
        )


def _logged(runs: list[History], key: str) -> np.ndarray:
    """[seeds, epochs, ...]"""
    return np.array([[row[key] for row in run] for run in runs if run[0][key] != []], float)


def _band(axes: Any, panel: Panel, series: str, x: np.ndarray, values: np.ndarray) -> list[Any]:
    """Draws the mean and the range of the seeds, and returns them by row."""
    style = _BARE_STYLE if series == BARE else figures.styles(panel.all_series)[series]
    mean, low, high = values.mean(axis=0), values.min(axis=0), values.max(axis=0)
    axes.plot(x, mean, markevery=-(-len(x) // 24), linewidth=1.3, **style)
    axes.fill_between(x, low, high, color=style["color"], alpha=0.2, linewidth=0)
    axes.grid(True, axis="y")
    return list(zip(x.tolist(), mean, low, high, strict=True))


def _legend(figure: Figure, *groups: Panel, bare: bool = False) -> None:
    styles = figures.styles(groups[0].all_series)
    own = {panel.label(name): styles[name] for panel in groups for name in panel.series}
    figures.legend(figure, own | ({BARE: _BARE_STYLE} if bare else {}))
