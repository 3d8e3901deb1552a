"""Signs that the pixels or the labels are not what a classifier needs."""

from collections.abc import Sequence

import numpy as np

from pib_jax.data.checks import sensor
from pib_jax.data.dataset import Listing
from pib_jax.data.readers import label_sets
from pib_jax.data.reading import Reading, caution, remark

TINY = 5
"""A class with fewer training images than this is reported."""

_DARK, _NARROW = 32, 64  # Of 255. Fourteen bits in sixteen reach 64.
_ELONGATED = 3  # Of an image's height over its width, against the usual one's.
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
    tallness = table["height"] / table["width"]
    odd = np.abs(np.log(tallness / np.median(tallness))) >= np.log(_ELONGATED)
    if odd.mean() >= _NOTABLE:
        remark(
            f"{some(odd)} differ from the others' proportions by a factor of {_ELONGATED} or more. "
            "All are resized to one shape, which distorts these, so turn or cut them to match."
        )


def why_no_classes(classes: Sequence[str]) -> str:
    """A sentence, if the labels may be of another kind."""
    listed = label_sets.may_be_lists(classes)
    return f"Labels such as {listed!r} look like several labels per image." if listed else ""


def about_labels(listing: Listing) -> None:
    splits = listing.table["given_split"]
    tested = listing.answers(listing.table[splits == "test"])
    if "train" in splits and len(tested) >= 10 and len(set(tested)) == 1:
        caution(
            f"Every test image has the label {tested[0]!r}. If that is a placeholder, the test "
            "score means nothing."
        )
