"""Images and labels that a Python program hands over."""

import hashlib
import os
import reprlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pib_jax.data.dataset import ArraySource, Listing
from pib_jax.data.images import ImageLike, as_image, unconverted
from pib_jax.data.table import UNSPLIT
from pib_jax.errors import UserError

IN_MEMORY = "arrays/"
"""Starts the `data.source` of a run whose images were never files."""
_LONGEST_NAME = 1000


def read_arrays(
    images: Sequence[ImageLike] | np.ndarray, labels: Any, groups: Any = None
) -> Listing:
    """Labels are names or whole numbers. Either way, the classes are named by their text."""
    given = _one_for_each("labels", labels, len(images))
    names = [label_name(place, label) for place, label in enumerate(given)]
    numeric = all(name.removeprefix("-").isdecimal() for name in names)
    classes = sorted(set(names), key=lambda name: (int(name) if numeric else 0, name))
    numbers = {name: number for number, name in enumerate(classes)}
    source = ArraySource(images, np.array([numbers[name] for name in names], int))
    listing = Listing("the given images", tuple(classes), "arrays", source, source.table(UNSPLIT))
    if groups is None:
        return listing
    given = _one_for_each("groups", groups, len(images))
    return listing.with_given_groups([_group_name(*one) for one in enumerate(given)], "group")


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
    digest = hashlib.sha256(repr(listing.classes).encode() + source.labels.tobytes())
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
    if not isinstance(label, str | int) or not name.strip():
        raise UserError(
            f"Label {place} is {reprlib.repr(label)}. Labels are names or whole numbers."
        )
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
