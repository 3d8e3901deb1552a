"""Images and labels that a Python program hands over."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from pib_jax.data.dataset import ArraySource, Listing
from pib_jax.data.images import ImageLike, as_image
from pib_jax.data.table import UNSPLIT
from pib_jax.errors import UserError

IN_MEMORY = "arrays/"
"""Starts the `data.source` of a run whose images were never files."""


def read_arrays(images: Sequence[ImageLike] | np.ndarray, labels: Any) -> Listing:
    """Labels are names or whole numbers. Either way, the classes are named by their text."""
    given = np.asarray(labels if hasattr(labels, "shape") else list(labels), object)
    if given.shape != (len(images),):
        raise UserError(
            f"There are {len(images)} images and labels of shape {given.shape}. "
            "Give one name or number per image."
        )
    names = [label_name(place, label) for place, label in enumerate(given.tolist())]
    numeric = all(name.removeprefix("-").isdecimal() for name in names)
    classes = sorted(set(names), key=lambda name: (int(name) if numeric else 0, name))
    numbers = {name: number for number, name in enumerate(classes)}
    source = ArraySource(images, np.array([numbers[name] for name in names], int))
    return Listing("the given images", tuple(classes), "arrays", source, source.table(UNSPLIT))


def source_name(listing: Listing) -> str:
    """A `data.source` that changes with any image or label."""
    source = listing.images
    digest = hashlib.sha256(repr(listing.classes).encode() + source.labels.tobytes())
    for image in map(source.stored, range(len(source))):
        digest.update(image if isinstance(image, bytes) else as_image(image).tobytes())
    return IN_MEMORY + digest.hexdigest()[:12]


def label_name(place: int, label: Any) -> str:
    if isinstance(label, float | np.floating) and float(label).is_integer():
        label = int(label)
    if not isinstance(label, str | int | np.integer | np.bool_) or not str(label).strip():
        raise UserError(f"Label {place} is {label!r}. Labels are names or whole numbers.")
    return str(label)
