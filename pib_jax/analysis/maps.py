"""The pictures of attention: mean logits, and maps laid over real images."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pib_jax.analysis.findings import BARE, Panel, grouped
from pib_jax.analysis.layers import Measured
from pib_jax.analysis.observe import LOGIT_IMAGES, Picture
from pib_jax.pages import figures
from pib_jax.pages.figures import Chart


def attention_pictures(panel: Panel) -> Iterator[Chart]:
    """Of each series' first seed. Nothing for an architecture that records no attention."""
    found = {panel.label(series): runs[0] for series, runs in panel.first_task.items()}
    first = panel.findings[0]
    if not first.bare.pictures:
        return
    pictures = {BARE: first.bare.pictures} | {s: f.measured.pictures for s, f in found.items()}
    images = {BARE: first.shown} | {series: one.shown for series, one in found.items()}
    last, windowed = max(pictures[BARE]), first.windowed
    source = f"From each method's first seed, on {panel.tasks[0]}."
    yield from mean_logits(panel)

    subject = (
        "each patch draws from its own window" if windowed else "the class token pays to each patch"
    )
    yield _overlays(
        {(series, last): (images[series], p[last].focus) for series, p in pictures.items()},
        first.shown_classes,
        "focus",
        f"Where block {last + 1} looks",
        f"The attention that {subject}. {source}",
    )
    maps = {
        (series, block): (images[series], picture.prompt_maps)
        for series, by_block in pictures.items()
        for block, picture in by_block.items()
        if picture.prompt_maps is not None
    }
    if maps:
        yield _overlays(
            dict(sorted(maps.items(), key=lambda item: item[0][1])),
            first.shown_classes,
            "prompt_maps",
            "Where the prompts look",
            f"The prompts' attention to each patch{' within its window' * windowed}, averaged over "
            "prompts and heads. A deep prompt's own output is discarded, so its map shows what it "
            f"resembles, and has no effect on the prediction. {source}",
        )
        yield _by_prompt(pictures, min(first.measured.images, LOGIT_IMAGES), source)


def mean_logits(panel: Panel) -> Iterator[Chart]:
    """The paper's Figure S3, over the images of all the panel's tasks."""
    firsts = {
        panel.label(series): [runs[0] for runs in grouped(found, lambda f: f.subject.task).values()]
        for series, found in panel.series.items()
    }
    runs = next(iter(firsts.values()))
    if not runs[0].bare.pictures:
        return
    measured = {BARE: [f.bare for f in runs]}
    measured |= {series: [f.measured for f in found] for series, found in firsts.items()}
    images = sum(min(f.measured.images, LOGIT_IMAGES) for f in runs)
    tasks = panel.tasks[0] if len(panel.tasks) == 1 else f"{len(panel.tasks)} tasks, weighted alike"
    caption = (
        f"Means over heads and {images} images"
        + ", and over windows, without the position bias and the mask" * runs[0].windowed
        + ". Prompts lie beyond the white lines. A bright column is a key that every query "
        "favours, and a bright diagonal is a token that attends to itself. "
        f"From each method's first seed, on {tasks}."
    )
    yield _logits({series: _mean_logits(each) for series, each in measured.items()}, caption)


def _mean_logits(tasks: list[Measured]) -> dict[int, np.ndarray]:
    """By block. Where the tasks differ in their number of prompts, of those that all have."""
    means = {}
    for block in tasks[0].pictures:
        size = min(len(task.pictures[block].logits) for task in tasks)
        means[block] = np.mean([t.pictures[block].logits[:size, :size] for t in tasks], axis=0)
    return means


def _panels(figure: Any, rows: Mapping[str, Any], blocks: list[int]) -> Iterator[tuple[Any, ...]]:
    """Titled axes, with their series and block: a row for each series, and a column per block."""
    grid = figure.subplots(len(rows), len(blocks), squeeze=False)
    for axes, (series, block) in zip(grid.flat, itertools.product(rows, blocks), strict=True):
        axes.set_title(f"{figures.shorten(series, 20)}, block {block + 1}")
        axes.locator_params(integer=True, nbins=5, min_n_ticks=1)
        yield axes, series, block


def _by_prompt(pictures: dict[str, dict[int, Picture]], images: int, source: str) -> Chart:
    """The paper's Figure S4."""
    blocks, rows = list(pictures[BARE]), list[Any]()
    prompted = {
        s: p for s, p in pictures.items() if any(b.by_prompt is not None for b in p.values())
    }
    with figures.new_figure(0.6 + 3 * len(blocks), 0.3 + 2 * len(prompted)) as figure:
        for axes, series, block in _panels(figure, prompted, blocks):
            if (weights := prompted[series][block].by_prompt) is None:
                axes.set_visible(False)
                continue
            extent = (0.5, weights.shape[1] + 0.5, len(weights) + 0.5, 0.5)
            image = axes.imshow(weights, aspect="auto", interpolation="nearest", extent=extent)
            axes.set(xlabel="Patch", ylabel="Prompt")
            figure.colorbar(image, format="%.2g")
            rows += [(series, block + 1, m + 1, n + 1, v) for (m, n), v in np.ndenumerate(weights)]
        caption = (
            f"A row for each prompt: its attention to each patch, in reading order, as a mean over "
            f"heads and {images} images. Rows that look alike are prompts that do alike. {source}"
        )
        header = "series layer prompt patch weight"
        return Chart(figure, "prompt_rows", "What each prompt attends to", caption, header, rows)


def _logits(pictures: dict[str, dict[int, np.ndarray]], caption: str) -> Chart:
    blocks, rows = list(pictures[BARE]), list[Any]()
    with figures.new_figure(0.6 + 3 * len(blocks), 0.3 + 2.4 * len(pictures)) as figure:
        for axes, series, block in _panels(figure, pictures, blocks):
            matrix, real = pictures[series][block], len(pictures[BARE][block])
            column = np.concatenate([by_block[block].ravel() for by_block in pictures.values()])
            low, high = np.percentile(column, (1, 99))
            image = axes.imshow(matrix, vmin=low, vmax=high, interpolation="nearest")
            if len(matrix) > real:
                axes.axhline(real - 0.5, color="white", linewidth=1)
                axes.axvline(real - 0.5, color="white", linewidth=1)
            axes.set(xlabel="Key", ylabel="Query")
            figure.colorbar(image, shrink=0.85)
            rows += [(series, block + 1, *place, v) for place, v in np.ndenumerate(matrix)]
        header = "series layer query key logit"
        return Chart(figure, "logits", "Mean attention logits", caption, header, rows)


def _overlays(
    maps: dict[tuple[str, int], tuple[np.ndarray, np.ndarray]],
    classes: list[str],
    name: str,
    title: str,
    caption: str,
) -> Chart:
    rows: list[Any] = []
    with figures.new_figure(1.7 + 1.25 * len(classes), 0.3 + 1.25 * (len(maps) + 1)) as figure:
        top, *grid = figure.subplots(len(maps) + 1, len(classes), squeeze=False)
        for axes, pixels, label in zip(top, next(iter(maps.values()))[0], classes, strict=True):
            axes.imshow(pixels)
            axes.set_title(figures.shorten(label, 18), size=8)
        for line, ((series, block), (images, weights)) in zip(grid, maps.items(), strict=True):
            side = f"{figures.shorten(series, 22)}\nblock {block + 1}"
            line[0].set_ylabel(side, rotation=0, ha="right", va="center")
            for axes, pixels, weight in zip(line, images, weights, strict=True):
                extent = 0, pixels.shape[1], 0, pixels.shape[0]
                axes.imshow(pixels.mean(axis=2), cmap="gray", vmin=0, vmax=255, extent=extent)
                axes.imshow(weight, alpha=0.6, vmin=0, extent=extent, interpolation="nearest")
            rows += [(series, block + 1, *place, float(v)) for place, v in np.ndenumerate(weights)]
        for axes in figure.axes:
            axes.set(xticks=[], yticks=[], frame_on=False)
        caption += " Each map runs from none (dark blue) to its own highest value (yellow)."
        return Chart(figure, name, title, caption, "series layer image row column weight", rows)
