"""From a reader's listing to a data set: the scan, the groups and the missing splits."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np

from pib_jax.data import splits
from pib_jax.data.checks import anomalies, groups
from pib_jax.data.checks.report import Inspection
from pib_jax.data.checks.scan import scan_listing
from pib_jax.data.dataset import Dataset, Listing
from pib_jax.data.readers.text import ClassMatcher
from pib_jax.data.reading import collecting_remarks
from pib_jax.data.table import UNSPLIT, with_columns
from pib_jax.errors import UserError, unknown_choice

logger = logging.getLogger(__name__)


def inspect_listing(
    listing: Listing,
    rule: splits.SplitRule,
    *,
    classes: Sequence[str] | None = None,
    workers: int = 0,
    fresh: bool = False,
    earlier: splits.EarlierSplit | None = None,
) -> Inspection:
    """Checks every image, and draws the splits that are missing. See `catalog.open_dataset`."""
    if classes is not None:
        listing = _match_classes(listing, tuple(classes))
    elif listing.not_in_train:
        name, place = next(iter(listing.not_in_train.items()))
        known = (other for other in listing.classes if other not in listing.not_in_train)
        raise UserError(
            f"{place}: the training split has no such class. {unknown_choice('class', name, known)}"
            " Rename it, remove it, or give it training images."
        )
    search = listing.is_own and listing.reading.near_copies
    listing, scan = scan_listing(listing, workers, fresh=fresh, sketches=search)
    with collecting_remarks() as remarks:
        if listing.is_own and len(listing.table):
            near = groups.search(listing, scan.facts, workers) if search else {}
            listing = groups.with_groups(listing, near)
            anomalies.about_pixels(listing.table, listing.reading)
            anomalies.about_labels(listing.table, listing.classes)
        given = listing.table["given_split"]
        chosen = np.where(given == UNSPLIT, "test", given)
        if drawn := None if classes is not None else _missing_splits(given, rule):
            chosen[splits.divisible(listing.table)] = _draw(listing, drawn, earlier)
            anomalies.about_split(listing, chosen, drawn)
    unreadable = [f"{listing.images.name(index)}: {why}" for index, why in scan.errors.items()]
    listing = dataclasses.replace(listing, official=listing.official and not unreadable)
    dataset = Dataset.of(listing, chosen, drawn)
    return Inspection(dataset, unreadable, listing.inventory, remarks, scan.facts)


def _match_classes(listing: Listing, classes: tuple[str, ...]) -> Listing:
    """Renumbers the labels to follow another list of class names."""
    match = ClassMatcher(classes)
    numbers = np.array([-1 if (n := match(name)) is None else n for name in listing.classes])
    labels = numbers[listing.table["label"]]
    for row in listing.table[labels < 0][:1]:
        error = unknown_choice("class", listing.classes[row["label"]], classes)
        raise UserError(f"{row['path']} has a class that the model lacks. {error}")
    table = with_columns(listing.table, label=labels)
    return dataclasses.replace(listing, classes=classes, table=table)


def _missing_splits(given: np.ndarray, rule: splits.SplitRule) -> splits.SplitRule | None:
    """The rule that divides unsplit images, or cuts val from train. None if neither is needed."""
    if UNSPLIT in given:
        return rule
    if "train" in given and "val" not in given and rule.val_fraction:
        return dataclasses.replace(rule, test_fraction=0.0)
    return None


def _draw(
    listing: Listing, rule: splits.SplitRule, earlier: splits.EarlierSplit | None
) -> np.ndarray:
    pool = listing.table[splits.divisible(listing.table)]
    if earlier is None:
        return splits.stratify(pool, rule)
    places = earlier.places(listing.relative_paths(pool), pool["digest"])
    new = places.count("")
    logger.info("Kept the split of %d earlier images; %d are new.", len(pool) - new, new)
    return splits.extend(pool, places, rule)
