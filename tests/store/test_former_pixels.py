"""Images that are decoded differently today keep, for a stored run, the digests that they had."""

import dataclasses

import numpy as np
import pytest
from data.pictures import encoded, noise
from data.test_colours import ADOBE, DEEP, PICTURE, profile, tiff

from pib_jax.data.checks.scan import scan_listing
from pib_jax.data.readers.arrays import read_arrays
from pib_jax.data.reading import Reading
from pib_jax.store.migrations.pixels import with_former_digests

FILES = {
    "wide gamut": encoded(PICTURE, icc_profile=profile(2.2, ADOBE)),
    "grey profile": encoded(PICTURE[..., 0], icc_profile=profile(1)),
    "no alpha": encoded(np.dstack([PICTURE, 0 * PICTURE[..., 0]])),
    "infrared": tiff(np.dstack([PICTURE, PICTURE[..., 0]])),
    "deep png": DEEP["png"],
    "deep ppm": DEEP["ppm"],
    "deep tiff": DEEP["rotated tiff"],
    "deep grey": encoded(PICTURE[..., 0] * np.uint16(16), "TIFF"),
}
# The starts of the digests that release 1bdde9c gives, but for the last file's.
FORMER = ["3717be71", "e9768dca", "1b692ceb", "5de55e63", "9eb2fe5d", "9ea378d1", "9eb2fe5d"]


def scanned(files, pixel_range=()):
    listing = read_arrays(list(files), [0] * len(files))
    return scan_listing(dataclasses.replace(listing, reading=Reading(pixel_range=pixel_range)), 1)[
        0
    ]


def starts(listing):
    return [digest[:4].hex() for digest in listing.table["digest"]]


@pytest.mark.parametrize(("pixel_range", "last"), [((), "b8c6c42a"), ((0, 4095), "e36e3112")])
def test_former_digests_are_those_of_the_earlier_release(pixel_range, last):
    listing = scanned(FILES.values(), pixel_range)
    former = with_former_digests(listing)
    assert starts(former) == [*FORMER, last]
    assert starts(listing)[:2] == FORMER[:2]  # A profile is no part of any digest.
    assert starts(listing)[2:4] == FORMER[:1] * 2  # Today they show the first file's pixels.
    for run in (listing, former):
        assert starts(with_former_digests(listing, run.table["digest"])) == starts(run)


def test_an_image_that_is_shrunk_today_was_known_by_all_of_its_pixels(monkeypatch):
    files = [encoded(noise(0, 40, 600))]
    whole = scanned(files)
    monkeypatch.setattr("pib_jax.data.colours.FULL_SIZE", 40 * 256)
    monkeypatch.setattr("pib_jax.store.migrations.pixels.FULL_SIZE", 40 * 256)
    assert starts(with_former_digests(shrunk := scanned(files))) == starts(whole) != starts(shrunk)
