"""Settles the form of a listing's labels, and gives sets and numbers strata for the splits."""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Sequence

import numpy as np

from pib_jax.data.dataset import Dataset, Listing
from pib_jax.data.readers import label_sets, numbers
from pib_jax.data.readers.column_names import is_label_header
from pib_jax.data.readers.rows import TableImages
from pib_jax.data.readers.text import ClassMatcher
from pib_jax.data.reading import CLASS, GRADE, NUMBER, SET
from pib_jax.data.table import with_columns
from pib_jax.errors import UserError, unknown_choice

_STRATA, _LEAST_IN_STRATUM = 5, 20
_NAMED = 12
_FIRST_NUMBER = re.compile(
    r"(?P<number>((?<!\w)[-\u2212]?\.?)?\d+([.,]\d+)*)(?P<fraction>/\d)?( ?(?P<word>[^\W\d_]+))?"
)


def settled(listing: Listing) -> Listing:
    """A reader gives each different label as a class. It names the `outputs` if those are sets."""
    reading = listing.reading
    form = reading.form or (GRADE if reading.grades else _form_of(listing))
    if reading.grades and form != GRADE and not reading.optional:
        raise UserError("data.grades needs data.target=ordinal. Set that, or leave it out.")
    if listing.outputs and form != SET:
        raise UserError(f"{listing.name} has several labels to an image. Leave data.target unset.")
    convert = {GRADE: _as_grades, SET: _as_sets, NUMBER: _as_numbers}.get(form)
    return dataclasses.replace(convert(listing) if convert else listing, form=form)


def _form_of(listing: Listing) -> str:
    if listing.outputs or listing.form != CLASS:
        return SET if listing.outputs else listing.form
    header = listing.label_column
    telling = "" if listing.reading.label_column or is_label_header(header) else header
    measured = numbers.are_measurements(listing.classes, len(listing.table), telling)
    return NUMBER if measured and listing.variant == "manifest" else CLASS


def _as_grades(listing: Listing) -> Listing:
    classes, given = listing.classes, listing.reading.grades
    if listing.reading.optional:  # A model brings its own order.
        return listing
    if given:
        if len(set(given)) < len(given):
            raise UserError(f"data.grades names a grade twice: {', '.join(given)}.")
        ranks = [*map(ClassMatcher(given), classes)]
        for name in (name for name, rank in zip(classes, ranks, strict=True) if rank is None):
            raise UserError(f"data.grades lacks one. {unknown_choice('grade', name, given)}")
        ordered = given
    else:
        values = _numbers_in(classes)
        ordered = tuple(classes[index] for index in np.argsort(values))
        ranks = [*map(ordered.index, classes)]
    table = with_columns(listing.table, label=np.array(ranks)[listing.table["label"]])
    return dataclasses.replace(listing, classes=ordered, table=table)


def _numbers_in(names: Sequence[str]) -> list[float]:
    """The first in each. Before different words, such as units, they must count up by one."""
    found = [one for name in names if (one := _FIRST_NUMBER.search(name))]
    values = []
    with contextlib.suppress(UserError):
        read = numbers.read_numbers([one["number"] for one in found], str)
        values = [read[one["number"]] for one in found if not one["fraction"]]
    words = {(one["word"] or "").casefold().removesuffix("s") for one in found} - {""}
    steps = set(np.diff(sorted(values)).tolist())
    if len(set(values)) < len(names) or (len(words) > 1 and steps != {1}):
        raise UserError(
            f"No numbers tell the order of {_some(names)}. List them from the lowest up, as in "
            "data.grades=low,medium,high."
        )
    return values


def _as_sets(listing: Listing) -> Listing:
    """An image's stratum is its rarest label."""
    names = listing.outputs or tuple(
        label_sets.check_name(name, listing.name)
        for name in listing.classes
        if name != label_sets.EMPTY
    )
    answers = np.array(listing.classes, object)[listing.table["label"]]
    sizes = _label_counts(answers[_choosing(listing)])
    if not (listing.reading.optional or sizes.keys() - {label_sets.EMPTY}):
        raise UserError(f"No training image of {listing.name} has a label.")

    def rarest(text: str) -> str:
        present = (name for name, mark in label_sets.from_text(text).items() if mark)
        return min(present, key=lambda name: (sizes[name], name), default=label_sets.EMPTY)

    strata, labels = np.unique([*map(rarest, listing.classes)], return_inverse=True)
    return _stratified(listing, names, answers, strata.tolist(), labels)


def _as_numbers(listing: Listing) -> Listing:
    """The strata are up to five ranges, with about as many images in each."""

    def place_of(text: str) -> str:
        row = listing.table[listing.table["label"] == listing.classes.index(text)][0]
        images = listing.images
        return images.place(row["record"]) if isinstance(images, TableImages) else row["path"]

    values = np.array([*numbers.read_numbers(listing.classes, place_of).values()])
    known = values[listing.table["label"][_choosing(listing)]]
    if len(distinct := np.unique(known)) < 2 and not listing.reading.optional:
        raise UserError(f"Every training image of {listing.name} has the value {known[0]:g}.")
    count = np.clip(len(known) // _LEAST_IN_STRATUM, 2, _STRATA)
    tops = np.quantile(known, np.arange(1, count) / count, method="lower")
    tops = np.unique(tops.clip(max=distinct[-2:][0]))
    strata = [*(f"up to {top:.12g}" for top in tops), f"over {tops[-1]:.12g}"]
    answers = np.array([f"{value:.15g}" for value in values], object)[listing.table["label"]]
    name = listing.label_column * (not is_label_header(listing.label_column)) or numbers.UNNAMED
    if (unit := numbers.unit_of(listing.classes[0])) and name[-1] not in ")]":
        name += f" ({unit})"
    return _stratified(listing, (name,), answers, strata, np.searchsorted(tops, values))


def _choosing(listing: Listing) -> np.ndarray:
    """The rows outside a given test split, if there are any."""
    rest = listing.table["given_split"] != "test"
    return rest | (not rest.any())


def _stratified(
    listing: Listing, names: Sequence[str], answers: np.ndarray, strata: list[str], of: np.ndarray
) -> Listing:
    """`of` has the stratum of each of the listing's classes."""
    table = with_columns(listing.table, answer=answers, label=of[listing.table["label"]])
    return dataclasses.replace(
        listing, outputs=tuple(names), classes=tuple(strata), table=table, not_in_train={}
    )


def _label_counts(answers: np.ndarray) -> collections.Counter[str]:
    counts = collections.Counter[str]()
    for text, images in collections.Counter(answers).items():
        present = [name for name, mark in label_sets.from_text(text).items() if mark]
        counts.update(dict.fromkeys(present or [label_sets.EMPTY], images))
    return counts


def for_model(listing: Listing, names: tuple[str, ...]) -> Listing:
    """With a model's names for its sets or its number. A label that has no column is unknown."""
    if listing.form == NUMBER:
        numbers.check_same_measure(names[0], listing.outputs[0])
        return dataclasses.replace(listing, outputs=names)
    match = ClassMatcher(names)
    for name in (name for name in listing.outputs if match(name) is None):
        error = unknown_choice("label", name, names)
        raise UserError(f"{listing.name} has a label that the model lacks. {error}")
    theirs = {name: names[match(name) or 0] for name in listing.outputs}
    lacking = set(names) - set(theirs.values()) if listing.by_columns else ()
    unknown: dict[str, bool | None] = dict.fromkeys(lacking)

    def renamed(text: str) -> str:
        marks = {theirs[name]: mark for name, mark in label_sets.from_text(text).items()}
        return label_sets.as_text(unknown | marks)

    table = with_columns(listing.table, answer=[*map(renamed, listing.table["answer"])])
    return dataclasses.replace(listing, outputs=names, table=table)


def counts(dataset: Dataset, split: str) -> dict[str, int]:
    """How many of a split's images have each class or label, or lie in each range."""
    rows = dataset.rows[split]
    if dataset.form == SET:
        found = _label_counts(rows["answer"])
        return {name: found[name] for name in dataset.outputs}
    sizes = np.bincount(rows["label"], minlength=len(dataset.classes)).tolist()
    return dict(zip(dataset.classes, sizes, strict=True))


def describe(data: Listing | Dataset, told: bool = False) -> str:
    """How the labels were read. Unless the user `told`, also how else they could be."""
    if data.form == SET:
        texts = data.table["answer"]
        bare = sum(text == label_sets.EMPTY for text in texts)
        unsure = sum(None in label_sets.from_text(text).values() for text in texts)
        notes = [f" {bare:,} image(s) have none."] * bool(bare)
        notes += [f" {unsure:,} have unknown ones, which do not count."] * bool(unsure)
        notes += [" For one class each, set data.target=classification."] * (not told)
        return f"Any number of these labels for each image: {_some(data.outputs)}.{''.join(notes)}"
    if data.form == NUMBER:
        values = data.table["answer"].astype(float)
        text = f"A number, {data.outputs[0]!r}, from {values.min():g} to {values.max():g}."
        doubt = " If those name classes or grades, set data.target=classification or ordinal."
        return text + doubt * (not told)
    if data.form == GRADE:
        return f"Grades, from the lowest up: {_some(data.classes)}."
    numbered = (
        data.variant != "lists" and len(data.classes) > 2 and numbers.are_numbers(data.classes)
    )
    doubt = (
        " These numbers were read as names without an order. For grades, set data.target=ordinal; "
        "for counts or measurements, data.target=regression."
    )
    return f"Classes: {_some(data.classes)}." + doubt * (numbered and not told)


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + f" and {len(names) - _NAMED:,} more" * (len(names) > _NAMED)
