"""A finished run's scores on labelled images, as a record and as a page."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pib_jax import outputs
from pib_jax.data.dataset import Dataset, Subset
from pib_jax.data.reading import NONE
from pib_jax.data.regions import read_regions
from pib_jax.data.table import FOLDS
from pib_jax.errors import UserError
from pib_jax.evaluation import by_group, details, leaks, operating_point, pointing
from pib_jax.evaluation.headline import headline_of, measure_of, measure_on
from pib_jax.pipeline.inherit import own_leaks
from pib_jax.pipeline.restore import TrainedRun, pick_split
from pib_jax.store.headline import OF_VALIDATION, Headline
from pib_jax.targets import Scores

logger = logging.getLogger(__name__)


def evaluate(
    run: TrainedRun,
    dataset: Dataset,
    split: str,
    page: Path | None = None,
    present_only: bool = False,
    group: str | None = None,
    regions: str | None = None,
) -> dict[str, Any]:
    """The split's scores. With `page`, they are also written there as HTML.

    With `present_only`, the model chooses among the classes that the split has. `group`
    also scores one verdict for each group, as does any that the run knows of and that fits.
    `regions` names boxes or masks, against which the heat maps are scored.
    """
    if dataset.folds and split in {"val", "test"} - dataset.splits.keys():
        split = FOLDS
    pick_split(dataset, split)
    if group and group != NONE:
        by_group.numbers_in(dataset, group)  # A pattern that misses is refused at once.
    if page:
        outputs.check_file(page)
    if present_only and run.predictor.target.measure != "accuracy":
        raise UserError(f"There are no classes to leave out of a {run.result['target']} target.")
    marked = read_regions(regions, dataset, split) if regions else {}
    scores, classes = run.predictor.score(dataset, split), run.classes
    if present_only:
        classes = tuple(classes[label] for label in np.unique(scores.labels))
        scores = scores.among_present()
    headline, counted = _headline(run, dataset, split, scores, classes)
    clean = scores.among(counted) if counted.any() else scores
    extras: dict[str, Any] = {}
    if clean.foreign is not None:
        extras["foreign"] = clean.rate(clean.foreign)
    if not present_only and (point := run.predictor.thresholds["operating_point"]):
        extras["operating_point"] = operating_point.cost_at(clean, point, classes)
    if not present_only and (groups := _by_group(run, dataset, split, scores, counted, group)):
        extras["by_group"] = groups
    if marked:
        extras["regions"] = pointing.score(run.predictor, dataset, split, marked, counted)
    if headline["left_out"]:
        logger.warning(
            "%d of these %d images are not new to the model, so go by the main score.",
            *(headline["left_out"], len(scores.labels)),
        )
    if page:
        write_page(run, page, dataset, split, scores, classes)
    about = {"data": dataset.name, "split": split}
    return {
        "headline": headline,
        **about,
        **scores.summary(),
        **scores.by_output(classes),
        **extras,
    }


def _by_group(
    run: TrainedRun,
    dataset: Dataset,
    split: str,
    scores: Scores,
    counted: np.ndarray,
    asked: str | None,
) -> dict[str, Any] | None:
    thresholds = run.predictor.thresholds
    fitted_for = thresholds["group_point"]["group"] if "group_point" in thresholds else ""
    if (group := asked or fitted_for or run.settings["data.group"]) in ("", NONE):
        return None
    try:
        numbers, new = by_group.whole_and_new(dataset, split, group, counted)
    except UserError as error:
        if asked:
            logger.warning("%s", error)
        return None
    return by_group.summary(scores.among(new), numbers[new], thresholds, run.classes)


def write_page(
    run: TrainedRun,
    page: Path,
    dataset: Dataset,
    split: str,
    scores: Scores,
    classes: Sequence[str] = (),
) -> None:
    """`classes` are those of the scores, if they are not all of the model's."""
    from pib_jax.evaluation.score_page import write_score_page

    own, source = run.has_split_of(dataset), dataset.splits[split]
    classes = classes or run.classes
    title, notes = details.page_text(run.result, dataset.name, split, own)
    if own:
        notes += details.overlap_warnings(run.result.get("overlaps", []), split)
    headline, counted = _headline(run, dataset, split, scores, classes)
    if counted.any():
        scores, source = scores.among(counted), Subset(source, np.flatnonzero(counted))
    model = run.predictor, run.pictures(dataset if own else None)
    notes = [dataset.grouping, *notes]
    write_score_page(
        page, title, headline, notes, scores, classes, source, *model, details.of_run(run.result)
    )


def _headline(
    run: TrainedRun, dataset: Dataset, split: str, scores: Scores, classes: Sequence[str]
) -> tuple[Headline, np.ndarray]:
    """And the images that it counts."""
    cautions: list[str] = []
    if own := run.has_split_of(dataset):
        found = own_leaks(run.folder, dataset, split, run.settings["data.train_split"])
    else:
        seen, cautions = run.seen_in(dataset)
        found = leaks.in_other_data(dataset, split, seen)
    stored = run.result["headline"]["measure"]
    measure = measure_of(dataset) if own else measure_on(dataset, stored)
    headline = headline_of(scores, classes, split, measure, found)
    headline["model_classes"] = len(run.classes)
    cautions += [OF_VALIDATION] * (own and split == "val")
    headline["cautions"] += [*cautions, *dataset.cautions]
    return headline, found.counted
