"""The look of every plot. Nothing here touches pyplot or leaves matplotlib's settings changed."""

import contextlib
import io
import itertools
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from pib_jax import outputs
from pib_jax.pages import html
from pib_jax.pages.cells import printable
from pib_jax.pages.text import csv_text

# Okabe and Ito's palette, without its yellow. Markers repeat on another cycle, so no two are alike.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
MARKERS = "os^Dv<>P"
GREY = "#737b87"
_METHODS = (
    *("vpt", "pib_routed", "pib", "lora", "full", "adapter", "linear"),
    *("vpt_shallow", "ssf", "pace", "vfpt", "bias", "adapter_plus"),
)

_STYLE: Any = {
    "text.parse_math": False,  # A class may be called "$5 to $10".
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e8ed",
    "legend.frameon": False,
    "lines.markersize": 4,
    "image.cmap": "viridis",
    "pdf.fonttype": 42,
}


@contextlib.contextmanager
def new_figure(width: float, height: float) -> Iterator[Figure]:
    """In inches. Draw and `render` inside the block."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield Figure((width, height), layout="constrained")


def series_style(number: int) -> dict[str, Any]:
    return {"color": COLOURS[number % len(COLOURS)], "marker": MARKERS[number % len(MARKERS)]}


def styles(names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """A built-in method looks the same in every figure. Other names take the colours left over."""
    names = list(dict.fromkeys(names))
    numbers = {name: _METHODS.index(name) for name in names if name in _METHODS}
    taken = {number % len(COLOURS) for number in numbers.values()}
    spare = [number for number in range(len(COLOURS)) if number not in taken]
    free = itertools.chain(spare, itertools.count(len(_METHODS)))
    return {name: series_style(numbers[name] if name in numbers else next(free)) for name in names}


def wrap(text: str, width: int) -> str:
    """A title on as many lines as it needs, up to three."""
    return textwrap.fill(shorten(text, 3 * width - 10), width)


def shorten(text: str, limit: int = 28) -> str:
    text = " ".join(printable(text).split())
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[1 - limit // 2 :]}"


def legend(figure: Figure, series: Mapping[str, dict[str, Any]]) -> None:
    """Above the panels. `series` gives the style of each label."""
    # matplotlib leaves out a label that starts with an underscore.
    labels = [f" {shorten(name, 70)}" for name in series]
    across = max(int(figure.get_figwidth() / (0.7 + 0.07 * (max(map(len, labels)) - 1))), 1)
    lines = [Line2D([], [], **style) for style in series.values()]
    figure.legend(lines, labels, loc="outside upper center", ncols=across)


def render(figure: Figure, kind: str = "png") -> bytes:
    """The bytes of a PNG or PDF file."""
    buffer = io.BytesIO()
    metadata = {"CreationDate": None} if kind == "pdf" else None
    figure.savefig(buffer, format=kind, dpi=120, metadata=metadata)
    return buffer.getvalue()


class Chart:
    """A finished figure and how to read it. With a `header`, its data goes into a CSV file."""

    def __init__(
        self, figure: Figure, name: str, title: str, caption: str, header: str = "", rows: Any = ()
    ) -> None:
        self.name, self.title, self._caption = name, title, caption
        self._files = {kind: render(figure, kind) for kind in ("png", "pdf")}
        self._header, self._rows = header.split(), rows

    def save(self, folder: Path) -> None:
        """Under `figures` in the folder of its page."""
        for kind, content in self._files.items():
            outputs.write(folder / f"figures/{self.name}.{kind}", content, folder)
        if self._header:
            table = csv_text(self._header, self._rows)
            outputs.write(folder / f"figures/{self.name}.csv", table, folder)

    def embed(self, *kinds: str) -> str:
        """For a page, with links to the saved files of these kinds."""
        links = html.join((html.link(k.upper(), f"figures/{self.name}.{k}") for k in kinds), ", ")
        return html.figure(self._files["png"], self.title, self._caption, " (", links, ")")
