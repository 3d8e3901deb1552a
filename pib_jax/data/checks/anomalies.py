"""Signs that the pixels or the labels are not what a classifier needs."""

import re
from collections.abc import Sequence

import numpy as np

from pib_jax.data.checks import sensor
from pib_jax.data.readers.text import whole_number
from pib_jax.data.reading import Reading, caution, remark

TINY = 5
"""A class with fewer training images than this is reported."""

_DARK, _NARROW = 32, 64  # Of 255. Fourteen bits in sixteen reach 64.
_ELONGATED = 3  # The long side, in short ones.
_NOTABLE = 0.05  # The share of the images from which a shape is worth a warning.


def about_pixels(table: np.ndarray, reading: Reading) -> None:
    table = table[table["given_split"] != "trainval"]

    def some(chosen: np.ndarray) -> str:
        return f"{int(chosen.sum()):,} image(s), such as {table['path'][chosen.argmax()]},"

    deep = sensor.deep(table)
    if reading.pixel_range and deep.any():
        span = np.median((table["brightest"] - table["darkest"])[deep])
        if span <= _NARROW and table["deep_values"].max() < reading.pixel_range[1] / 2:
            found = ",".join(f"{bound:g}" for bound in sensor.find_range(table))
            remark(
                f"{some(deep)} fill little of data.pixel_range. Leave it out, and pib_jax finds "
                f"the range{f', {found}' * bool(found)}."
            )
    if reading.pixel_range and (white := deep & (table["darkest"] == 255)).any():
        remark(f"{some(white)} lie wholly above data.pixel_range, and decode white.")
    if reading.pixel_range and not deep.any() and not reading.optional:
        remark("data.pixel_range changes nothing, since no image has more than 8 bits.")
    if (dark := ~deep & (table["brightest"] < _DARK)).mean() > 0.5:
        remark(f"{some(dark)} are nearly black. If they came from a deeper sensor, keep its bits.")
    if (pages := table["dropped"] == b"pages").any():
        remark(f"{some(pages)} have further pages or frames, which are dropped.")
    if (bands := table["dropped"] == b"bands").any():
        remark(
            f"{some(bands)} have further bands, and only what a viewer shows is used. "
            "Save the three that matter as RGB."
        )
    sides = np.sort([table["width"], table["height"]], axis=0)
    if (strips := sides[1] >= _ELONGATED * sides[0]).mean() >= _NOTABLE:
        remark(
            f"{some(strips)} are {_ELONGATED} or more times as long as they are wide. A square "
            "crop or resize loses most of such an image, so cut them into tiles."
        )


def why_no_classes(table: np.ndarray, classes: Sequence[str]) -> str:
    """A sentence, if the labels seem to be of another kind."""
    if listed := _list_among(classes):
        return (
            f"Labels such as {listed!r} look like several labels per image, which is not supported."
        )
    if _are_measurements(classes, len(table)):
        return (
            f"Labels such as {classes[0]} and {classes[-1]} look like measurements, and regression "
            "is not supported."
        )
    return ""


def about_labels(table: np.ndarray, classes: Sequence[str]) -> None:
    tested = table["label"][table["given_split"] == "test"]
    if "train" in table["given_split"] and len(tested) >= 10 and len(set(tested)) == 1:
        caution(
            f"Every test image has the label {classes[tested[0]]!r}. If that is a placeholder, the "
            "test score means nothing."
        )


def _list_among(classes: Sequence[str]) -> str | None:
    parts = {name: frozenset(re.findall(r"[^\s,;|+]+", name)) for name in classes}
    several = [name for name, own in parts.items() if len(own) > 1]
    # Many names from few words, as with a deck of cards, but of differing lengths.
    combined = len(classes) > 1.5 * len(set().union(*parts.values()))
    if combined and len({len(own) for own in parts.values()}) > 2:
        return several[0]
    alone = set(classes)
    marked = (name for name in several if parts[name] <= alone or re.search(r"^[\[{]|\|", name))
    return next(marked, None)


def _are_measurements(classes: Sequence[str], images: int) -> bool:
    if len(classes) < 10 or not all(
        re.fullmatch(r"[+-]?\d*[.,]?\d+(e[+-]?\d+)?", c) for c in classes
    ):
        return False
    numbers = [number for name in classes if (number := whole_number(name)) is not None]
    if len(numbers) < len(classes):
        return True
    return max(numbers) - min(numbers) > 1.2 * len(classes) and images < 3 * len(classes)
