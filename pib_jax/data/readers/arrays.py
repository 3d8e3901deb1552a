"""Images and labels that a Python program hands over."""

import dataclasses
import hashlib
import math
import os
import reprlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pib_jax.data.dataset import ArraySource, Listing
from pib_jax.data.images import ImageLike, as_image, unconverted
from pib_jax.data.readers import label_sets
from pib_jax.data.readers.text import natural_order
from pib_jax.data.reading import CLASS, NUMBER
from pib_jax.data.table import UNSPLIT
from pib_jax.errors import UserError

IN_MEMORY = "arrays/"
"""Starts the `data.source` of a run whose images were never files."""
_LONGEST_NAME = 1000


def read_arrays(
    images: Sequence[ImageLike] | np.ndarray, labels: Any, groups: Any = None
) -> Listing:
    """A label is a name or a number, a list of names, or a row with a 0 or a 1 for each name."""
    outputs: tuple[str, ...] = ()
    if by_columns := _is_matrix(labels):
        names, outputs = _rows_as_sets(labels, len(images))
    elif any(map(_is_list, given := _one_for_each("labels", labels, len(images)))):
        names, outputs = _lists_as_sets(given)
    else:
        names = [label_name(place, label) for place, label in enumerate(given)]
    numeric = all(name.removeprefix("-").isdecimal() for name in names)
    classes = sorted(set(names), key=lambda name: (int(name) if numeric else 0, name))
    numbers = {name: number for number, name in enumerate(classes)}
    source = ArraySource(images, np.array([numbers[name] for name in names], int))
    listing = Listing("the given images", tuple(classes), "arrays", source, source.table(UNSPLIT))
    fractions = any(isinstance(_plain(one), float) for one in (() if outputs else given))
    listing = dataclasses.replace(
        listing, outputs=outputs, by_columns=by_columns, form=NUMBER if fractions else CLASS
    )
    if groups is None:
        return listing
    given = _one_for_each("groups", groups, len(images))
    return listing.with_given_groups([_group_name(*one) for one in enumerate(given)], "group")


def _is_list(label: Any) -> bool:
    return isinstance(label, list | tuple | set | frozenset) or getattr(label, "ndim", 0) == 1


def _is_matrix(labels: Any) -> bool:
    """Of marks. Lists count if they are equally long and hold only 0, 1 and gaps."""
    if hasattr(labels, "shape"):
        return len(labels.shape) == 2 and labels.shape[1] > 1
    if not (isinstance(labels, list | tuple) and labels and all(map(_is_list, labels))):
        return False
    cells = (_plain(cell) for row in labels for cell in row)
    marks = all(cell is None or cell != cell or cell in (0, 1) for cell in cells)
    return marks and len({len(row) for row in labels}) == 1 and len(labels[0]) > 1


def _rows_as_sets(labels: Any, images: int) -> tuple[list[str], tuple[str, ...]]:
    """A data frame names its columns. Others are numbered."""
    try:
        marks = np.array(labels.toarray() if hasattr(labels, "toarray") else labels, float)
    except (TypeError, ValueError):
        marks = np.full((images, 1), -1.0)
    if len(marks) != images or not (np.isin(marks, (0, 1)) | np.isnan(marks)).all():
        raise UserError(
            f"There are {images} images and labels of shape {np.shape(labels)}. Give one label per "
            "image, or a row of 0, 1 and NaN."
        )
    columns = getattr(labels, "columns", range(marks.shape[1]))
    names = tuple(label_sets.check_name(label_name(0, name), "The columns") for name in columns)
    if len(set(names)) < len(names):
        raise UserError("Two columns of labels have the same name.")
    rows = ([None if math.isnan(mark) else bool(mark) for mark in row] for row in marks.tolist())
    return [label_sets.as_text(dict(zip(names, row, strict=True))) for row in rows], names


def _lists_as_sets(labels: Sequence[Any]) -> tuple[list[str], tuple[str, ...]]:
    for place, label in enumerate(labels):
        values = [*map(_plain, label)] if _is_list(label) else []
        ids = [value for value in values if isinstance(value, int)]
        if len(set(ids)) < len(ids) or any(isinstance(value, float) for value in values):
            raise UserError(
                f"Label {place} is {reprlib.repr(values)}. Give a single number, a list of names, "
                "or a row of 0, 1 and NaN."
            )
    sets = [
        [label_sets.check_name(label_name(place, name), f"Label {place}") for name in label]
        if _is_list(label)
        else None
        for place, label in enumerate(labels)
    ]
    if None in sets:
        raise UserError(
            f"Label {sets.index(None)} is not a list, and others are. Give each a list."
        )
    if not (names := natural_order(name for one in sets for name in one or ())):
        raise UserError("Every list of labels is empty.")
    return [label_sets.as_text(dict.fromkeys(one or (), True)) for one in sets], names


def require_order(what: str, values: Any) -> None:
    """Labels and groups belong to the images by their places."""
    if isinstance(values, Mapping | set | frozenset):
        raise UserError(
            f"The {what} are a {type(values).__name__}, but images and labels are matched by "
            "their places. Give a list."
        )


def _one_for_each(what: str, values: Any, images: int) -> list[Any]:
    require_order(what, values)
    if isinstance(values, str | bytes | os.PathLike) or not isinstance(values, Iterable):
        raise UserError(
            f"The {what} are one {type(values).__name__}. Give a list, with one per image."
        )
    array = np.asanyarray(values) if hasattr(values, "shape") else np.fromiter(values, object)
    if array.shape != (images,):
        raise UserError(
            f"There are {images} images and {what} of shape {array.shape}. "
            "Give one name or number per image."
        )
    return array.tolist()


def source_name(listing: Listing) -> str:
    """A `data.source` that changes with any image or label, and after a hyphen with the groups."""
    source = listing.images
    digest = hashlib.sha256(
        repr(listing.classes + listing.outputs).encode() + source.labels.tobytes()
    )
    for index in range(len(source)):
        digest.update(_content(source.stored(index), source.name(index)))
    name = IN_MEMORY + digest.hexdigest()[:12]
    if not any(groups := listing.table["given_group"].tolist()):
        return name
    first: dict[str, int] = {}  # What counts is which images share a group, whatever its name.
    places = [first.setdefault(group, row) if group else row for row, group in enumerate(groups)]
    return f"{name}-{hashlib.sha256(repr(places).encode()).hexdigest()[:8]}"


def _content(image: ImageLike, name: str) -> bytes:
    return image if isinstance(image, bytes) else unconverted(as_image(image, name=name)).tobytes()


def same_groups(source: str, other: str) -> bool:
    """Of two names from `source_name`."""
    return source.partition("-")[2] == other.partition("-")[2]


def label_name(place: int, label: Any) -> str:
    name = _text(f"Label {place}", label := _plain(label))
    finite = isinstance(label, float) and math.isfinite(label)
    if not (isinstance(label, str | int) or finite) or not name.strip():
        raise UserError(f"Label {place} is {reprlib.repr(label)}. Labels are names or numbers.")
    return name


def _group_name(place: int, group: Any) -> str:
    """Empty for a missing value, which joins no group."""
    if not isinstance(group := _plain(group), Hashable):
        raise UserError(f"Group {place} is a {type(group).__name__}. Groups are names or numbers.")
    # NaN and NaT do not equal themselves, and of pandas' NA it is not known.
    missing = group is None or (group == group) is not True
    return "" if missing else _text(f"Group {place}", group)


def _plain(value: Any) -> Any:
    """Python's own form of a scalar, in which 3.0 is 3."""
    value = value.item() if getattr(value, "shape", None) == () else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _text(what: str, value: Any) -> str:
    # Python refuses to write a number of thousands of digits.
    if (isinstance(value, int) and abs(value) >= 10**_LONGEST_NAME) or len(
        str(value)
    ) > _LONGEST_NAME:
        raise UserError(f"{what} is over {_LONGEST_NAME:,} characters long. Give a shorter name.")
    return str(value)
