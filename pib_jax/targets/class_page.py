"""The score page's parts on classes: which are confused, each one's recall, and the confidence."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pib_jax.pages import figures, html
from pib_jax.targets import rates
from pib_jax.targets.base import Sections

_MATRIX_CLASSES = 24
_THRESHOLDS = (0.5, 0.7, 0.8, 0.9, 0.95, 0.99)


def sections(scores: Any, classes: Sequence[str]) -> Sections:
    """Of `ClassScores`."""
    sizes = scores.confusion.sum(axis=1)
    lead = (
        f"Their accuracy is {scores.accuracy:.1f}%, where always naming the commonest class would "
        f"score {scores.commonest_share:.1f}%. Their balanced accuracy, which is the mean of the "
        f"classes' recalls, is {scores.balanced_accuracy:.1f}%, where that would score "
        f"{100 / np.count_nonzero(sizes):.1f}%."
    )
    before: list[str] = [html.tag("h2", "Which classes are confused"), _confusion(scores, classes)]
    if few := int(((sizes > 0) & (sizes < 5)).sum()):
        warning = (
            f"{few:,} of the {len(sizes):,} classes have fewer than 5 images here. Little is known "
            "about how they fare."
        )
        before.insert(0, html.tag("p", warning, kind="warning"))
    after = [
        html.tag("h2", "How far to trust the confidence"),
        *_confidence(scores),
        html.tag("h2", "Each class, weakest first"),
        _class_table(scores, classes),
    ]
    return Sections(lead, before, after)


def _share(scores: Any, chosen: np.ndarray) -> str:
    """The accuracy on some of the images, with its interval."""
    return rates.show(scores.rate(scores.right, chosen))


def _confusion(scores: Any, classes: Sequence[str]) -> str:
    counts = scores.confusion
    errors = counts.sum(axis=0) + counts.sum(axis=1) - 2 * counts.diagonal()
    shown = np.sort(np.argsort(-errors, kind="stable")[:_MATRIX_CLASSES])
    block = counts[np.ix_(shown, shown)]
    shares = block / np.maximum(counts.sum(axis=1)[shown, None], 1)
    names = [figures.shorten(classes[index]) for index in shown]
    side = 2.6 + 0.27 * len(shown)
    with figures.new_figure(side, side) as figure:
        axes = figure.add_subplot(xlabel="Predicted", ylabel="Labelled")
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        axes.set_xticks(range(len(shown)), names, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(shown)), names)
        for row, column in np.argwhere(block).tolist():
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column, row, block[row, column], ha="center", va="center", c=colour, size=7)
        image = figures.render(figure)
    caption = "Each row counts what one class's images were taken for; the diagonal is right."
    if len(shown) < len(counts):
        caption += f" These are the {len(shown)} classes with the most mistakes."
    return html.figure(image, "Confusion matrix", caption)


def _confidence(scores: Any) -> list[str]:
    raw = scores.at(1.0).calibration_error
    lead = f"Confidence is {raw:.1f} points from accuracy on average. It is not calibrated."
    if scores.temperature != 1:
        lead = (
            f"Confidence is scaled by a temperature of {scores.temperature:.2f}, fitted on the "
            f"held-out images. Here it is {scores.calibration_error:.1f} points from accuracy "
            f"on average, against {raw:.1f} without the scaling."
        )
    rows = []
    for threshold in _THRESHOLDS:
        sure = scores.confidence >= threshold
        rows.append(
            [f"--unsure={threshold}", f"{100 - 100 * sure.mean():.1f}%", _share(scores, sure)]
        )
    header = ["pib predict with", "Marked unsure", "Accuracy of the rest (95% interval)"]
    if round(scores.calibration_error, 1) > round(raw, 1):
        lead += " So here the scaling does not help. With few images, that is often chance."
    return [html.tag("p", lead), html.table(header, rows)]


def _class_table(scores: Any, classes: Sequence[str]) -> str:
    rows = []
    for index in np.argsort(scores.recall, kind="stable"):
        row, named = scores.confusion[index], int(scores.confusion[:, index].sum())
        right, total = int(row[index]), int(row.sum())
        rival = int(np.argmax(np.where(np.arange(len(row)) == index, -1, row)))
        rows.append(
            [
                classes[index],
                f"{classes[rival]} ({row[rival]})" if row[rival] else "",
                f"{total:,}",
                _share(scores, scores.labels == index),
                f"{100 * right / named:.1f}%" if named else "",
            ]
        )
    header = ["Class", "Most often taken for", "Images", "Recall (95% interval)", "Precision"]
    return html.table(header, rows, left=2)
