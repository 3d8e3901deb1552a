"""What `pib check --deep` writes: two CSV files, and a page with the pictures."""

from pathlib import Path
from typing import Any

import numpy as np

from pib_jax.analysis.suspects import Verdicts
from pib_jax.data.dataset import Dataset, Source
from pib_jax.data.table import members
from pib_jax.evaluation.explanation import gallery
from pib_jax.pages import html, names, text

PAGE, DUPLICATES, SUSPECTS = "report.html", "duplicates.csv", "suspects.csv"
_HEADERS = {
    DUPLICATES: ("path", "group", "split", "label"),
    SUSPECTS: ("path", "label", "suggested", "label_probability", "suggested_probability", "split"),
}
_SUSPECTS_SHOWN, _GROUPS_SHOWN, _COPIES_SHOWN = 60, 40, 5

Rows = list[dict[str, Any]]

_NO_CLASSES = "Only classes are judged here. A run's score page shows its worst mistakes."


def write(folder: Path, dataset: Dataset, table: np.ndarray, verdicts: Verdicts) -> None:
    source, ranking = dataset.source(table), np.argsort(-verdicts.doubt, kind="stable")
    doubted = ranking[(verdicts.suggested != table["label"])[ranking]].tolist()
    columns = {
        "path": table["path"],
        "split": table["split"],
        "label": np.array(dataset.answers(table)),
        "suggested": np.array(dataset.classes)[verdicts.suggested],
        "label_probability": verdicts.of_label.astype(float).round(4),
        "suggested_probability": verdicts.of_suggested.astype(float).round(4),
    }
    values = zip(*(column.tolist() for column in columns.values()), strict=True)
    rows = [dict(zip(columns, row, strict=True)) for row in values]
    # First the near-copies that span splits, and then those that span labels.
    copies = [same.tolist() for same in members(table["copy"]) if len(same) > 1]
    copies.sort(key=lambda same: [len(set(table[key][same])) < 2 for key in ("split", "label")])
    grouped = [rows[i] | {"group": n} for n, same in enumerate(copies, 1) for i in same]
    text.write_csv(folder / DUPLICATES, _HEADERS[DUPLICATES], grouped)
    text.write_csv(folder / SUSPECTS, _HEADERS[SUSPECTS], [rows[i] for i in ranking])
    disputed = int(verdicts.disputed.sum())
    html.write_page(
        folder / PAGE,
        f"A check of the {len(table):,} images of {names.shown(dataset.name)}",
        html.tag("h2", "Labels to look at"),
        *(
            [html.tag("p", _NO_CLASSES)]
            if dataset.outputs
            else _suspects(source, rows, doubted, disputed)
        ),
        html.tag("h2", "Near-copies"),
        *_near_copies(source, rows, copies),
    )


def _suspects(source: Source, rows: Rows, suspects: list[int], disputed: int) -> list[str]:
    lead = (
        f"A linear probe judged each image without having seen it. It disagrees with "
        f"{len(suspects):,} labels, and strongly with {disputed:,}. The likeliest mistakes come "
        "first, but some are only hard images. "
    )
    captions = "Labelled {label} ({split})", "Suggested {suggested}, {suggested_probability:.0%}"
    shown = {i: [line.format(**rows[i]) for line in captions] for i in suspects[:_SUSPECTS_SHOWN]}
    whole = html.link(SUSPECTS, SUSPECTS), " ranks every image."
    return [html.tag("p", lead, *whole), gallery(source, shown)]


def _near_copies(source: Source, rows: Rows, groups: list[list[int]]) -> list[str]:
    if not groups:
        return [html.tag("p", "None were found.")]
    lead = f"{sum(map(len, groups)):,} images form {len(groups):,} groups. "
    if spanning := sum(len({rows[i]["split"] for i in same}) > 1 for same in groups):
        lead += f"{spanning:,} of those span two splits, which flatters the score, and come first. "
    parts: list[str] = [html.tag("p", lead, html.link(DUPLICATES, DUPLICATES), " lists them all.")]
    for number, same in enumerate(groups[:_GROUPS_SHOWN], 1):
        shown = {i: ["{label} ({split})".format(**rows[i])] for i in same[:_COPIES_SHOWN]}
        parts += [html.tag("h3", f"Group {number}: {len(same):,} images"), gallery(source, shown)]
    return parts
