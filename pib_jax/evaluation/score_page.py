"""One HTML page on how well a model does: its scores, and its worst mistakes."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

import numpy as np

from pib_jax.data.dataset import Source
from pib_jax.data.table import FOLDS
from pib_jax.evaluation import curves, explanation, threshold_text
from pib_jax.evaluation.explanation import Pictures
from pib_jax.evaluation.heat import has_heat_maps
from pib_jax.evaluation.inference import Predictor, refuse_unreadable
from pib_jax.evaluation.score_text import describe_headline
from pib_jax.pages import html
from pib_jax.store.headline import Headline, measure_name
from pib_jax.targets import Scores, rates
from pib_jax.targets.classification import ClassScores

_MISTAKES, _EXPLAINED, _NEAREST = 24, 8, 3


def write_score_page(
    path: Path,
    title: str,
    headline: Headline,
    notes: Sequence[str],
    scores: Scores,
    classes: Sequence[str],
    source: Source,
    model: Predictor,
    pictures: Pictures,
    about_run: Mapping[str, str],
) -> None:
    """`notes` are sentences on the model and the data, and `about_run` figures by title."""
    lead, before, after = scores.sections(classes)
    if model.target.has_classes:
        point = model.thresholds["operating_point"] if tuple(classes) == model.classes else None
        before += [
            html.tag("h2", "Precision against recall"),
            *curves.trade_off(cast(ClassScores, scores), classes, point),
            *curves.promises(model.thresholds.get("trades", ())),
        ]
    html.write_page(
        path,
        title,
        html.tag("p", html.tag("strong", describe_headline(headline, model.classes))),
        *(html.tag("p", warning, kind="warning") for warning in headline["cautions"]),
        html.tag(
            "p",
            f"The rest of this page is about those {len(scores.labels):,} images. {lead} These "
            "figures hold for new images only as far as those are like these.",
        ),
        *(html.tag("p", note) for note in notes if note),
        *before,
        html.tag("h2", "The worst mistakes"),
        *_gallery(scores, classes, source, model, pictures, headline["split"] == FOLDS),
        *_foreign(scores, model),
        *after,
        html.tag("h2", "The run"),
        html.bullets(f"{title}: {text}" for title, text in about_run.items()),
    )


def _gallery(
    scores: Scores,
    classes: Sequence[str],
    source: Source,
    model: Predictor,
    pictures: Pictures,
    folded: bool,
) -> list[str]:
    if not (wrong := np.count_nonzero(errors := scores.errors)):
        return [html.tag("p", "There are none.")]
    worst = np.argsort(-errors, kind="stable")[: min(wrong, _MISTAKES)].tolist()
    mistakes = {index: scores.mistake(index, classes) for index in worst}
    captions = {
        i: (f"Labelled {true}", f"Predicted {said}") for i, (true, said, _) in mistakes.items()
    }
    lead = f"The {len(worst)} worst of {wrong:,} mistakes. Look for wrong labels first."
    # One host writes the page, and a model that spans several cannot run on it alone.
    alone = model.engine.devices.shard[1] == 1
    explained = worst[:_EXPLAINED] if alone and has_heat_maps(model.engine, model.trainable) else []
    rows = []
    if explained:
        lead += " The heat maps show the evidence for the prediction."
        lead += " They are of the final model, which has since learnt these images." * folded
        lead += " Beside them are the nearest training images." * bool(model.bank)
        labels = [model.classes.index(classes[mistakes[index][2]]) for index in explained]
        found = model.explain([source[index][0] for index in explained], refuse_unreadable, labels)
        for index, one in zip(explained, found, strict=True):
            caption = *captions.pop(index), explanation.short_name(source.name(index))
            others = (
                near for near in one.nearest if not (folded and near.path == source.name(index))
            )
            one = dataclasses.replace(one, nearest=tuple(others))
            rows.append(explanation.gallery_row(one, pictures, caption, _NEAREST))
    return [html.tag("p", lead), *rows, explanation.gallery(source, captions)]


def _foreign(scores: Scores, model: Predictor) -> list[str]:
    if scores.foreign is None or not (limit := model.thresholds["foreign"]):
        return []
    lead = (
        "An image is marked foreign if it is blank, or far from the training images. "
        + threshold_text.of_limit({**limit, "marked": None})
    )
    rows = (
        [name, rates.show(scores.rate(among)), scores.brief(among)]
        for name, among in (("Foreign", scores.foreign), ("The others", ~scores.foreign))
    )
    return [
        html.tag("h2", "Images unlike the training images"),
        html.tag("p", lead),
        html.table(
            [
                "With 95% intervals",
                "Share of these images",
                measure_name(scores.measure).capitalize(),
            ],
            rows,
        ),
    ]
