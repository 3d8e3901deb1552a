"""The range of images with more than 8 bits is found from the training images."""

import numpy as np
import pytest
from data.pictures import noise
from PIL import Image

from pib_jax.data.catalog import open_dataset, read_listing
from pib_jax.data.reading import Reading
from pib_jax.errors import UserError


def write(root, values_of, folders=("a", "b")):
    """`values_of` turns a grey image, which spans 0 to 255, into what the sensor gives."""
    for number in range(10 * len(folders)):
        (folder := root / folders[number % len(folders)]).mkdir(parents=True, exist_ok=True)
        (grey := noise(number)[..., 0].astype(float))[0, :2] = 0, 255
        Image.fromarray(values_of(grey, folder)).save(folder / f"{number}.tif")
    return str(root)


@pytest.mark.parametrize(
    ("kind", "scale", "offset", "expected"),
    [
        (np.uint16, 4, 0, (0, 1023)),
        (np.uint16, 12, 90, (0, 4095)),
        (np.uint16, 1, 0, (0, 255)),
        (np.uint16, 257, 0, ()),
        (np.uint16, 1, 30_000, (30_000, 30_256)),
        (np.int32, 8, -1024, (-1024, 1024)),
        (np.int32, 1000, 0, (0, 2**18 - 1)),
        (np.float32, 1 / 255, 0, ()),
        (np.float32, 0.1, 290.5, (290, 316)),
        (np.float32, 1e-4, 0, (0, 1 / 32)),
    ],
)
def test_the_range_is_found_and_used(tmp_path, kind, scale, offset, expected):
    dataset = open_dataset(write(tmp_path, lambda grey, _: (grey * scale + offset).astype(kind)))
    assert dataset.pixel_range == expected and not dataset.warnings
    black, white = expected or (0, 255 * scale)
    values = np.asarray(Image.open(dataset.splits["test"].name(0)), float)
    seen = np.asarray(dataset.splits["test"][0][0])[..., 0]
    np.testing.assert_allclose(seen, 255 * (values - black) / (white - black), atol=0.51)


def test_given_test_images_do_not_set_it(tmp_path):
    def values(grey, folder):
        return (grey * (16 if folder.parent.name == "test" else 4)).astype(np.uint16)

    source = write(tmp_path, values, ("train/a", "train/b", "test/a", "test/b"))
    assert open_dataset(source).pixel_range == (0, 1023)


def test_drawn_test_images_do_not_set_it(tmp_path):
    source = write(tmp_path, lambda grey, _: (grey * 4).astype(np.uint16))
    Image.fromarray(noise("bright")[..., 0].astype(np.uint16) * 8).save(tmp_path / "a/bright.tif")
    found = set()
    for seed in range(8):
        dataset = open_dataset(source, split_seed=seed)
        trains = str(tmp_path / "a/bright.tif") in dataset.rows["train"]["path"]
        found.add((trains, dataset.pixel_range, int(np.median(dataset.table["brightest"]))))
    assert found == {(True, (0, 2047), 127), (False, (0, 1023), 254)}


def test_two_sensors_in_one_set_are_refused_until_a_range_is_given(tmp_path):
    source = write(tmp_path, lambda grey, to: (grey * (4 if to.name == "a" else 257)).astype("u2"))
    with pytest.raises(UserError, match=r"those of 10 fill almost none of that, such as .*a/0.tif"):
        open_dataset(source)
    listing = read_listing(source, reading=Reading(pixel_range=(0, 65535)))
    assert open_dataset(source, listing=listing).pixel_range == (0, 65535)


def test_a_given_range_that_is_far_too_wide_is_remarked_on(tmp_path, caplog):
    source = write(tmp_path, lambda grey, _: (grey * 4).astype(np.uint16))
    open_dataset(source, listing=read_listing(source, reading=Reading(pixel_range=(0, 9999))))
    assert "Leave it out, and pib_jax finds the range, 0,1023." in caplog.text


def test_other_data_is_read_in_the_range_of_its_model(tmp_path):
    source = write(tmp_path, lambda grey, _: (grey * 4).astype(np.uint16))
    assert open_dataset(source, classes=("a", "b")).pixel_range == ()


@pytest.mark.parametrize(
    ("kind", "offset", "stray", "expected"),
    [
        (np.uint16, 0, 65535, (0, 1023)),
        (np.uint16, 29_024, 0, (29_024, 30_048)),
        (np.float32, 0, -9999, (0, 1023)),
        (np.float32, 0, np.inf, (0, 1023)),
    ],
)
def test_a_stuck_pixel_or_a_border_without_data_does_not_set_it(
    tmp_path, kind, offset, stray, expected
):
    def values(grey, _):
        return np.pad(grey * 4 + offset, (0, 1), constant_values=stray).astype(kind)

    assert open_dataset(write(tmp_path, values)).pixel_range == expected
