"""What `pib check --deep` writes: two CSV files, and a page with the pictures."""

import dataclasses
import functools
from pathlib import Path

import numpy as np

from pib_jax.data.dataset import Source
from pib_jax.data.table import members
from pib_jax.errors import UserError
from pib_jax.evaluation.score_page import tile
from pib_jax.pages import html, text

PAGE, DUPLICATES, SUSPECTS = "report.html", "duplicates.csv", "suspects.csv"
_HEADERS = {
    DUPLICATES: ("path", "group", "split", "label"),
    SUSPECTS: ("path", "label", "suggested", "label_probability", "suggested_probability", "split"),
}
_LIKELY_WRONG = 0.5  # How far another class's probability is above the label's.
_SUSPECTS_SHOWN, _GROUPS_SHOWN, _COPIES_SHOWN = 60, 40, 5


@dataclasses.dataclass(frozen=True)
class Audited:
    """All the images of a data set, with a row of each array for each."""

    name: str
    classes: tuple[str, ...]
    source: Source
    table: np.ndarray
    chances: np.ndarray  # [images, classes]

    @functools.cached_property
    def margins(self) -> np.ndarray:
        """How far the likeliest other class is above the label."""
        rows, others = np.arange(len(self.chances)), self.chances.copy()
        others[rows, self.source.labels] = 0
        return others.max(axis=1) - self.chances[rows, self.source.labels]

    @functools.cached_property
    def ranking(self) -> np.ndarray:
        return np.argsort(-self.margins, kind="stable")

    @property
    def disputed(self) -> np.ndarray:
        return self.ranking[self.margins[self.ranking] > _LIKELY_WRONG]

    @functools.cached_property
    def groups(self) -> list[np.ndarray]:
        """The sets of near-copies: first those that span splits, then those that span labels."""
        sets = [rows for rows in members(self.table["copy"]) if len(rows) > 1]
        return sorted(
            sets, key=lambda m: [len(set(self.table[k][m])) < 2 for k in ("split", "label")]
        )

    def split(self, index: int) -> str:
        return str(self.table["split"][index])

    def label(self, index: int) -> str:
        return self.classes[self.source.labels[index]]

    def suggested(self, index: int) -> str:
        return self.classes[self.chances[index].argmax()]


def check_output(folder: Path) -> None:
    """Only the files of an earlier check are replaced."""
    html.check_page_path(folder / PAGE)
    for name, header in _HEADERS.items():
        path = folder / name
        if path.exists() and not path.read_bytes().startswith(",".join(header).encode()):
            raise UserError(
                f"{path} exists, and pib_jax did not write it. Choose another --output."
            )
    if (folder / PAGE).exists() and not (folder / SUSPECTS).exists():
        raise UserError(f"{folder} holds another report. Choose another --output.")


def write(folder: Path, found: Audited) -> None:
    name, labels = found.source.name, found.source.labels
    suspects = (
        [
            *(name(i), found.label(i), found.suggested(i)),
            *(round(float(p), 4) for p in (found.chances[i, labels[i]], found.chances[i].max())),
            found.split(i),
        ]
        for i in found.ranking.tolist()
    )
    text.write_csv(folder / SUSPECTS, _HEADERS[SUSPECTS], suspects)
    duplicates = (
        [name(i), number, found.split(i), found.label(i)]
        for number, rows in enumerate(found.groups, 1)
        for i in rows.tolist()
    )
    text.write_csv(folder / DUPLICATES, _HEADERS[DUPLICATES], duplicates)
    html.write_page(
        folder / PAGE,
        f"A check of the {len(labels):,} images of {found.name}",
        html.tag("h2", "Labels to look at"),
        *_suspects(found),
        html.tag("h2", "Near-copies"),
        *_near_copies(found),
    )


def _suspects(found: Audited) -> list[str]:
    unlikely = found.ranking[found.margins[found.ranking] > 0]
    lead = (
        f"A linear probe judged each image without having seen it. It disagrees with "
        f"{len(unlikely):,} labels, and strongly with {len(found.disputed):,}. The likeliest "
        "mistakes come first, but some are only hard images. "
    )
    tiles = (
        tile(
            found.source,
            i,
            f"Labelled {found.label(i)} ({found.split(i)})",
            f"Suggested {found.suggested(i)}, {found.chances[i].max():.0%}",
        )
        for i in unlikely[:_SUSPECTS_SHOWN].tolist()
    )
    whole = html.link(SUSPECTS, SUSPECTS), " ranks every image."
    return [html.tag("p", lead, *whole), html.tag("div", *tiles, kind="gallery")]


def _near_copies(found: Audited) -> list[str]:
    if not (groups := found.groups):
        return [html.tag("p", "None were found.")]
    spanning = sum(len(set(found.table["split"][rows])) > 1 for rows in groups)
    lead = f"{sum(map(len, groups)):,} images form {len(groups):,} groups. "
    if spanning:
        lead += f"{spanning:,} of those span two splits, which flatters the score, and come first. "
    parts: list[str] = [html.tag("p", lead, html.link(DUPLICATES, DUPLICATES), " lists them all.")]
    for number, rows in enumerate(groups[:_GROUPS_SHOWN], 1):
        tiles = (
            tile(found.source, i, f"{found.label(i)} ({found.split(i)})")
            for i in rows[:_COPIES_SHOWN].tolist()
        )
        parts.append(html.tag("h3", f"Group {number}: {len(rows):,} images"))
        parts.append(html.tag("div", *tiles, kind="gallery"))
    return parts
