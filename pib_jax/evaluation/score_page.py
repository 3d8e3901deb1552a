"""One HTML page on how well a model does: accuracy, each class, and its worst mistakes."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from pib_jax.data.dataset import Source
from pib_jax.data.table import FOLDS
from pib_jax.evaluation import curves, explanation, threshold_text
from pib_jax.evaluation.explanation import Pictures
from pib_jax.evaluation.heat import has_heat_maps
from pib_jax.evaluation.inference import Predictor, refuse_unreadable
from pib_jax.evaluation.score_text import describe_headline
from pib_jax.pages import figures, html
from pib_jax.store.headline import Headline
from pib_jax.targets import rates
from pib_jax.targets.classification import ClassScores

_MATRIX_CLASSES, _MISTAKES, _EXPLAINED, _NEAREST = 24, 24, 8, 3
_THRESHOLDS = (0.5, 0.7, 0.8, 0.9, 0.95, 0.99)


def write_score_page(
    path: Path,
    title: str,
    headline: Headline,
    notes: Sequence[str],
    scores: ClassScores,
    classes: Sequence[str],
    source: Source,
    model: Predictor,
    pictures: Pictures,
    about_run: Mapping[str, str],
) -> None:
    """`notes` are sentences on the model and the data, and `about_run` figures by title."""
    point = model.thresholds["operating_point"] if tuple(classes) == model.classes else None
    html.write_page(
        path,
        title,
        *_headline(headline, scores, model.classes),
        *(html.tag("p", note) for note in notes if note),
        html.tag("h2", "Which classes are confused"),
        _confusion(scores, classes),
        html.tag("h2", "Precision against recall"),
        *curves.trade_off(scores, classes, point),
        *curves.promises(model.thresholds.get("trades", ())),
        html.tag("h2", "The worst mistakes"),
        *_gallery(scores, classes, source, model, pictures, headline["split"] == FOLDS),
        *_foreign(scores, model),
        html.tag("h2", "How far to trust the confidence"),
        *_confidence(scores),
        html.tag("h2", "Each class, weakest first"),
        _class_table(scores, classes),
        html.tag("h2", "The run"),
        html.bullets(f"{title}: {text}" for title, text in about_run.items()),
    )


def _share(scores: ClassScores, chosen: np.ndarray) -> str:
    """The accuracy on some of the images, with its interval."""
    return rates.show(scores.rate(scores.right, chosen))


def _headline(headline: Headline, scores: ClassScores, classes: Sequence[str]) -> list[str]:
    warnings, sizes = list(headline["cautions"]), scores.confusion.sum(axis=1)
    if few := int(((sizes > 0) & (sizes < 5)).sum()):
        warnings.append(
            f"{few:,} of the {len(sizes):,} classes have fewer than 5 images here. Little is known "
            "about how they fare."
        )
    return [
        html.tag("p", html.tag("strong", describe_headline(headline, classes))),
        *(html.tag("p", warning, kind="warning") for warning in warnings),
        html.tag(
            "p",
            f"The rest of this page is about those {len(scores.labels):,} images. Their accuracy "
            f"is {scores.accuracy:.1f}%, where always naming the commonest class would score "
            f"{scores.commonest_share:.1f}%. Their balanced accuracy, which is the mean of the "
            f"classes' recalls, is {scores.balanced_accuracy:.1f}%, where that would score "
            f"{100 / np.count_nonzero(sizes):.1f}%. These figures hold for new images only as far "
            "as those are like these.",
        ),
    ]


def _confusion(scores: ClassScores, classes: Sequence[str]) -> str:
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


def _gallery(
    scores: ClassScores,
    classes: Sequence[str],
    source: Source,
    model: Predictor,
    pictures: Pictures,
    folded: bool,
) -> list[str]:
    wrong = np.flatnonzero(~scores.right)
    if not len(wrong):
        return [html.tag("p", "There are none.")]
    worst = wrong[np.argsort(-scores.confidence[wrong], kind="stable")][:_MISTAKES].tolist()
    captions = {
        index: (
            f"Labelled {classes[scores.labels[index]]}",
            f"Predicted {classes[scores.predicted[index]]}, {scores.confidence[index]:.0%}",
        )
        for index in worst
    }
    lead = (
        f"The {len(worst)} most confident of {len(wrong):,} mistakes. Look for wrong labels first."
    )
    # One host writes the page, and a model that spans several cannot run on it alone.
    alone = model.engine.devices.shard[1] == 1
    explained = worst[:_EXPLAINED] if alone and has_heat_maps(model.engine, model.trainable) else []
    rows = []
    if explained:
        lead += " The heat maps show what spoke for the wrong class."
        lead += " They are of the final model, which has since learnt these images." * folded
        lead += " Beside them are the nearest training images." * bool(model.bank)
        labels = [model.classes.index(classes[scores.predicted[index]]) for index in explained]
        found = model.explain([source[index][0] for index in explained], refuse_unreadable, labels)
        for index, one in zip(explained, found, strict=True):
            caption = *captions.pop(index), explanation.short_name(source.name(index))
            others = (
                near for near in one.nearest if not (folded and near.path == source.name(index))
            )
            one = dataclasses.replace(one, nearest=tuple(others))
            rows.append(explanation.gallery_row(one, pictures, caption, _NEAREST))
    return [html.tag("p", lead), *rows, explanation.gallery(source, captions)]


def _foreign(scores: ClassScores, model: Predictor) -> list[str]:
    if scores.foreign is None or not (limit := model.thresholds["foreign"]):
        return []
    lead = (
        "An image is marked foreign if it is blank, or far from the training images. "
        + threshold_text.of_limit({**limit, "marked": None})
    )
    rows = (
        [name, rates.show(scores.rate(among)), _share(scores, among)]
        for name, among in (("Foreign", scores.foreign), ("The others", ~scores.foreign))
    )
    return [
        html.tag("h2", "Images unlike the training images"),
        html.tag("p", lead),
        html.table(["With 95% intervals", "Share of these images", "Accuracy"], rows),
    ]


def _confidence(scores: ClassScores) -> list[str]:
    raw = ClassScores(scores.logits, scores.labels).calibration_error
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


def _class_table(scores: ClassScores, classes: Sequence[str]) -> str:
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
