"""From a reader's listing to a data set: the scan, the groups and the missing splits."""

import dataclasses
import logging
from collections.abc import Callable, Sequence

import numpy as np

from pib_jax.data import cross_validation, splits
from pib_jax.data.checks import anomalies, groups, sensor, shortcuts, subjects
from pib_jax.data.checks.report import Inspection
from pib_jax.data.checks.scan import Scan, scan_listing
from pib_jax.data.dataset import Dataset, Listing
from pib_jax.data.readers import forms
from pib_jax.data.readers.text import ClassMatcher
from pib_jax.data.reading import CLASS, GRADE, NONE, Caution, caution, collecting_remarks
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
    folds: int | None = 0,
) -> Inspection:
    """Checks every image, and draws the splits that are missing. See `catalog.open_dataset`."""
    if classes is not None:
        listing = (_match_classes if listing.form in (CLASS, GRADE) else forms.for_model)(
            listing, tuple(classes)
        )
    elif listing.not_in_train:
        name, place = next(iter(listing.not_in_train.items()))
        known = (other for other in listing.classes if other not in listing.not_in_train)
        raise UserError(
            f"{place}: the training split has no such class. {unknown_choice('class', name, known)}"
            " Rename it, remove it, or give it training images."
        )
    sketches, given = listing.is_own and listing.reading.near_copies, listing.reading
    finds_range = listing.is_own and classes is None and not given.pixel_range

    def scan_in(pixel_range: tuple[float, ...]) -> tuple[Listing, Scan]:
        reading = dataclasses.replace(given, pixel_range=pixel_range)
        ranged = dataclasses.replace(listing, reading=reading)
        return scan_listing(ranged, workers, fresh=fresh, sketches=sketches)

    found, scan = scan_in(given.pixel_range)
    if finds_range and (bounds := sensor.find_range(scan.facts[splits.divisible(listing.table)])):
        found, scan = scan_in(bounds)
    with collecting_remarks() as remarks:
        if listing.is_own and len(found.table):
            found = _grouped(found, scan.facts if sketches else None, workers)
            anomalies.about_pixels(found.table, given)
            anomalies.about_labels(found)
            shortcuts.about_shortcuts(found.table, found.classes)
        chosen = np.where(found.table["given_split"] == UNSPLIT, "test", found.table["given_split"])
        usual = _missing_splits(found.table, rule)
        if folds is None and (folds := cross_validation.folds_for(found, usual, earlier)):
            tested = bool(earlier and earlier.folds and len(earlier.held_out))  # Beside its folds.
            rule = splits.SplitRule(rule.seed, 0.0, rule.test_fraction * tested)
        if drawn := None if classes is not None else _missing_splits(found.table, rule):
            chosen[splits.divisible(found.table)] = _draw(found, drawn, earlier)
    if finds_range:
        found = _in_training_range(found, chosen, scan_in)
    unreadable = {found.images.name(index): why for index, why in scan.errors.items()}
    found = dataclasses.replace(found, official=found.official and not unreadable)
    dataset = Dataset.of(found, chosen, drawn)
    if folds and "train" in dataset.rows:
        dataset = cross_validation.with_folds(dataset, folds, rule.seed, earlier, found.hard_cases)
    cautions = (*(str(one) for one in remarks if isinstance(one, Caution)), *_conflicts(dataset))
    dataset = dataclasses.replace(dataset, grouping=_grouping(found), cautions=cautions)
    guessed = listing.variant == "manifest" and not (given.label_column or given.form)
    doubt = anomalies.why_no_classes(found.classes) if guessed and not found.outputs else ""
    return Inspection(
        dataset, unreadable, found.inventory, remarks, scan.facts, doubt, bool(given.form)
    )


def _in_training_range(
    listing: Listing, chosen: np.ndarray, scan_in: Callable[..., tuple[Listing, Scan]]
) -> Listing:
    """The split needed a sensor's range already, but only the training images may set the last."""
    bounds = sensor.find_range(listing.table[chosen == "train"])
    if bounds and bounds != listing.reading.pixel_range:
        again, _ = scan_in(bounds)
        table = with_columns(again.table, **{k: listing.table[k] for k in ("copy", "group")})
        listing = dataclasses.replace(again, table=table, inferred=listing.inferred)
    sensor.refuse_flat(listing.table)
    return listing


def _grouped(listing: Listing, sketches: np.ndarray | None, workers: int) -> Listing:
    """What the user says of the groups ends the inference. Copies stay together even then."""
    likeness, near = None, {}
    if sketches is not None:
        likeness = groups.search(listing, sketches, workers)
        near = dict(zip(listing.table["digest"].tolist(), likeness["copy"].tolist(), strict=True))
    listing, told = groups.with_groups(listing, near), listing.reading.group
    in_python = listing.group_name and not listing.inventory
    # Strata cannot tell a subject from a kind of thing, so beside them a table's groups stand.
    if (
        in_python
        or (listing.outputs and listing.group_name)
        or (told and not told.lower().endswith(".csv"))
    ):
        return listing
    return subjects.with_inferred_groups(listing, likeness)


def _grouping(listing: Listing) -> str:
    table = listing.table[listing.table["given_split"] != "trainval"]
    if not listing.is_own or (count := len(np.unique(table["group"]))) == len(table):
        return ""
    kinds = [f"their {listing.group_name}"] * bool(listing.group_name)
    kinds += [f"their {name} (inferred)" for name in listing.inferred]
    sizes = np.unique(table["copy"], return_counts=True)[1]
    if copies := int(sizes[sizes > 1].sum()):
        kinds.append(f"one picture ({copies:,} have a copy or a near-copy)")
    return f"The {len(table):,} images form {count:,} group(s), which share {', or '.join(kinds)}."


def _conflicts(dataset: Dataset) -> list[str]:
    count = len(groups.conflicting(dataset.table, "copy", "label")) if dataset.is_own else 0
    return [f"{count:,} picture(s) appear under more than one label."] * bool(count)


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


def _missing_splits(table: np.ndarray, rule: splits.SplitRule) -> splits.SplitRule | None:
    """The rule that divides unsplit images, or cuts val from train. None if neither is needed."""
    given = table["given_split"]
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
        drawn = splits.stratify(pool, rule)
    else:
        places = earlier.places(listing.relative_paths(pool), pool["digest"])
        new = places.count("")
        logger.info("Kept the split of %d earlier images; %d are new.", len(pool) - new, new)
        drawn = splits.extend(pool, places, rule)
    hard = np.array([path in listing.hard_cases for path in pool["path"]], bool)
    drawn[np.isin(pool["group"], pool["group"][hard])] = "train"
    # A score on one class says nothing. With few images in each class, no group is to blame.
    alone = with_columns(pool, group=np.arange(len(pool)))
    wanted = {"val": rule.val_fraction, "test": rule.test_fraction}
    empty = [s for s, share in wanted.items() if share and len(set(pool["label"][drawn == s])) < 2]
    if empty and len(splits.classes_tested(pool)) < 2 <= len(splits.classes_tested(alone)):
        drawn[np.isin(drawn, empty)] = "train"
        kind = f"share their {listing.group_name}, or " * bool(listing.group_name)
        remedy = f" If those are no subjects, set data.group={NONE}." * bool(kind)
        caution(
            f"There is no {' or '.join(empty).replace('val', 'validation')} score. Images that "
            f"{kind}are copies of one picture stay in one split, and they form only "
            f"{len(set(pool['group'])):,} group(s). Two classes need four groups each.{remedy}"
        )
    return drawn
