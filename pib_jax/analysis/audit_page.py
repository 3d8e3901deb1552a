"""What `pib check --deep` writes: two CSV files, and a page with the pictures."""

import dataclasses
import functools
from pathlib import Path

import numpy as np

from pib_jax.data.dataset import Source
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
    splits: np.ndarray
    copies: np.ndarray  # Near-copies share a number.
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
    def doubted(self) -> np.ndarray:
        return self.ranking[self.margins[self.ranking] > _LIKELY_WRONG]

    @functools.cached_property
    def groups(self) -> list[np.ndarray]:
        """The sets of near-copies: first those that span splits, then those that span labels."""
        order = np.argsort(self.copies, kind="stable")
        sets = np.split(order, np.flatnonzero(np.diff(self.copies[order])) + 1)
        return sorted(
            (members for members in sets if len(members) > 1),
            key=lambda m: (len(set(self.splits[m])) < 2, len(set(self.source.labels[m])) < 2),
        )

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
            str(found.splits[i]),
        ]
        for i in found.ranking.tolist()
    )
    text.write_csv(folder / SUSPECTS, _HEADERS[SUSPECTS], suspects)
    duplicates = (
        [name(i), number, str(found.splits[i]), found.label(i)]
        for number, members in enumerate(found.groups, 1)
        for i in members.tolist()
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
    disputed = found.ranking[found.margins[found.ranking] > 0]
    lead = (
        f"A linear probe judged each image without having seen it. It disagrees with "
        f"{len(disputed):,} labels, and strongly with {len(found.doubted):,}. The likeliest "
        "mistakes come first, but some are only hard images. "
    )
    tiles = (
        tile(
            found.source,
            i,
            f"Labelled {found.label(i)} ({found.splits[i]})",
            f"Suggested {found.suggested(i)}, {found.chances[i].max():.0%}",
        )
        for i in disputed[:_SUSPECTS_SHOWN].tolist()
    )
    whole = html.link(SUSPECTS, SUSPECTS), " ranks every image."
    return [html.tag("p", lead, *whole), html.tag("div", *tiles, kind="gallery")]


def _near_copies(found: Audited) -> list[str]:
    if not (groups := found.groups):
        return [html.tag("p", "None were found.")]
    spanning = sum(len(set(found.splits[members])) > 1 for members in groups)
    lead = f"{sum(map(len, groups)):,} images form {len(groups):,} groups. "
    if spanning:
        lead += f"{spanning:,} of those span two splits, which flatters the score, and come first. "
    parts: list[str] = [html.tag("p", lead, html.link(DUPLICATES, DUPLICATES), " lists them all.")]
    for number, members in enumerate(groups[:_GROUPS_SHOWN], 1):
        tiles = (
            tile(found.source, i, f"{found.label(i)} ({found.splits[i]})")
            for i in members[:_COPIES_SHOWN].tolist()
        )
        parts.append(html.tag("h3", f"Group {number}: {len(members):,} images"))
        parts.append(html.tag("div", *tiles, kind="gallery"))
    return parts
