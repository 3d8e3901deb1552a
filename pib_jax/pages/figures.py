"""The look of every plot. Nothing here touches pyplot or leaves matplotlib's settings changed."""

import contextlib
import io
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from pib_jax.pages.cells import printable

# Okabe and Ito's palette, without its yellow. Markers repeat on another cycle, so no two are alike.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
MARKERS = "os^Dv<>P"
GREY = "#737b87"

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


def shorten(text: str, limit: int = 28) -> str:
    text = " ".join(printable(text).split())
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[1 - limit // 2 :]}"


def legend(figure: Figure, names: Sequence[str], *more: tuple[str, dict[str, Any]]) -> None:
    """Above the panels: the series in their order, and then lines of other styles."""
    entries = [*((name, series_style(number)) for number, name in enumerate(names)), *more]
    labels = [shorten(name, 70) for name, _ in entries]
    across = max(int(figure.get_figwidth() / (0.7 + 0.07 * max(map(len, labels)))), 1)
    lines = [Line2D([], [], **style) for _, style in entries]
    # matplotlib leaves out a label that starts with an underscore.
    figure.legend(
        lines, [f" {label}" for label in labels], loc="outside upper center", ncols=across
    )


def render(figure: Figure, kind: str = "png") -> bytes:
    """The bytes of a PNG or PDF file."""
    buffer = io.BytesIO()
    metadata = {"CreationDate": None} if kind == "pdf" else None
    figure.savefig(buffer, format=kind, dpi=120, metadata=metadata)
    return buffer.getvalue()
