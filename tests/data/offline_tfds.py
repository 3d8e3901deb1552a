"""Runs the real TFDS builders without the network, by replacing only their download step."""

import contextlib
from unittest import mock

from PIL import Image

from pib_jax.data.benchmarks import transfer
from pib_jax.data.readers.tfds import offline_tfds

EUROSAT_SIZES = {
    **dict.fromkeys(["AnnualCrop", "Forest", "HerbaceousVegetation", "Residential"], 3000),
    **dict.fromkeys(["Highway", "Industrial", "PermanentCrop", "River"], 2500),
    "Pasture": 2000,
    "SeaLake": 3000,
}


def import_tfds():
    """For tests that call TFDS themselves. It stays away from Google's cloud for good."""
    with offline_tfds() as tfds:
        from tensorflow_datasets.core import visibility
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    visibility.set_availables([visibility.DatasetType.TFDS_PUBLIC])
    return tfds


@contextlib.contextmanager
def downloads(result, unextracted=None):
    """Makes every TFDS download return `result`, or raise it if it is an exception."""
    manager = import_tfds().download.DownloadManager
    how = "side_effect" if isinstance(result, Exception) else "return_value"
    with (
        mock.patch.object(transfer, "fetch"),
        mock.patch.object(manager, "download", **{how: unextracted or result}),
        mock.patch.object(manager, "download_and_extract", **{how: result}),
    ):
        yield


def full_eurosat(lists, target):
    """The official download's 27,000 names: real images where `lists` has them, else a filler."""
    target.mkdir(parents=True)
    filler = target / "filler.jpg"
    Image.new("RGB", (64, 64)).save(filler)
    blank = filler.read_bytes()
    filler.unlink()
    for name, count in EUROSAT_SIZES.items():
        (target / name).mkdir()
        for number in range(1, count + 1):
            real = lists / "images" / f"{name}_{number}.jpg"
            (target / name / real.name).write_bytes(real.read_bytes() if real.exists() else blank)
    return target
