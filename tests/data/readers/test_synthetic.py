"""The labels of the synthetic tasks, read back from their pixels."""

import hashlib

import numpy as np
import pytest
from data.pictures import splits_of
from scipy import ndimage

from pib_jax.data.catalog import read_listing


def triangles(image):
    """The pixels, as x and y with y up, of each shape that is long rather than round."""
    bright = np.asarray(image).min(axis=2) > 85
    blobs, count = ndimage.label(bright, np.ones((3, 3)))
    for number in range(1, count + 1):
        rows, columns = np.nonzero(blobs == number)
        if len(rows) > 10:
            points = np.stack([columns + 0.5, 63.5 - rows], axis=1)
            narrow, long = np.linalg.eigvalsh(np.cov(points.T))
            if long > 3 * narrow:
                yield points


def angle(found):
    centred = found[0] - found[0].mean(axis=0)
    x, y = centred[np.linalg.norm(centred, axis=1).argmax()]  # The tip lies farthest out.
    return round(np.degrees(np.arctan2(y, x)) / 45) % 8


def position(found):
    x, y = (found[0].min(axis=0) + found[0].max(axis=0)) / 128
    column, row = (int(np.clip((value - 0.14) // 0.24, 0, 2)) for value in (x, 1 - y))
    return 3 * row + column


@pytest.mark.parametrize(
    ("task", "read", "digest"),
    [
        ("angle", angle, "83d00dded388"),
        ("position", position, "1a16f1e41955"),
        ("count", lambda found: len(found) - 1, "86ad7e81de07"),
    ],
)
@pytest.mark.heavy
def test_the_pixels_show_the_label_and_never_change(task, read, digest):
    listing = read_listing(f"synthetic/{task}")
    assert {name: len(split) for name, split in splits_of(listing).items()} == {
        "train": 800,
        "val": 200,
        "test": 2000,
    }
    examples = [splits_of(listing)["val"][index] for index in range(200)]
    right = [read(list(triangles(image))) == label for image, label in examples]
    assert np.mean(right) > 0.95
    # Stored runs hold a fingerprint of these pixels.
    pixels = b"".join(image.tobytes() for image, _ in examples)
    assert hashlib.sha256(pixels).hexdigest()[:12] == digest
