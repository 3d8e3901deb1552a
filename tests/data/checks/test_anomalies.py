"""Warnings about pixels and labels, and the data that must not draw them."""

import numpy as np
import pytest
from data.pictures import noise, write_classes
from PIL import Image

from pib_jax.data.catalog import open_dataset, read_listing
from pib_jax.data.checks import anomalies
from pib_jax.data.images import decode
from pib_jax.data.reading import Reading
from pib_jax.data.table import new_table
from pib_jax.errors import UserError


def pages(path, pixels):
    Image.fromarray(pixels).save(path, save_all=True, append_images=[Image.fromarray(~pixels)])


def four_bands(path, pixels):
    Image.frombytes("RGBX", (8, 8), np.dstack([pixels, pixels[..., 0]]).tobytes()).save(path)


def dark(path, pixels):
    Image.fromarray(pixels // 16).save(path)


@pytest.mark.parametrize(
    ("write", "warning"),
    [
        (pages, "further pages or frames, which are dropped"),
        (four_bands, "further bands"),
        (dark, "are nearly black"),
    ],
)
def test_pixels(tmp_path, caplog, write, warning):
    for number in range(20):
        (tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        write(tmp_path / "ab"[number % 2] / f"{number}.tif", noise(number))
    assert open_dataset(str(tmp_path)).warnings == 1
    assert warning in caplog.text


def test_a_range_maps_black_and_white_and_clips_the_rest(tmp_path):
    Image.fromarray(np.uint16([[50, 100, 202, 610, 900]])).save(tmp_path / "a.png")
    image = decode(tmp_path / "a.png", pixel_range=(100, 610))
    assert np.asarray(image)[0, :, 0].tolist() == [0, 0, 51, 255, 255]


def test_a_range_for_images_of_eight_bits_is_remarked_on(tmp_path, caplog):
    source = str(write_classes(tmp_path, {"a": 1, "b": 1}))
    open_dataset(source, listing=read_listing(source, reading=Reading(pixel_range=(0, 99))))
    assert "data.pixel_range changes nothing" in caplog.text


CARDS = [f"{rank} of {suit}" for rank in "23456789" for suit in ("clubs", "hearts", "spades")]
TAGS = ["a", "b", "a b c", "b c", "a c", "c b a", "c a"]


@pytest.mark.parametrize(
    ("classes", "images", "warning"),
    [
        (["['cat', 'dog']", "['cat']"], 99, "several labels"),
        (["0|4", "2"], 99, "several labels"),
        (TAGS, 99, "several labels"),
        ([str(7 * n) for n in range(30)], 40, "measurements"),
        (CARDS, 99, ""),
        (["hot dog", "dog", "Forest, mixed"], 99, ""),
        ([str(n) for n in range(100)], 200, ""),
        (["0.0", "0.33", "0.67", "1.0"], 99, ""),
    ],
)
def test_labels(classes, images, warning):
    why = anomalies.why_no_classes(new_table([""] * images), classes)
    assert warning in why and bool(why) == bool(warning)


def test_a_table_of_lists_does_not_train_until_its_column_is_named(tmp_path):
    write_classes(tmp_path, {"images": 6})
    rows = (f"images/{n}.png,{('rust', 'scab', 'rust|scab')[n % 3]}\n" for n in range(6))
    (source := tmp_path / "a.csv").write_text("path,label\n" + "".join(rows))
    with pytest.raises(UserError, match=r"several labels per image.*data\.label_column"):
        open_dataset(str(source))
    listing = read_listing(str(source), reading=Reading(label_column="label"))
    assert len(open_dataset(str(source), listing=listing).classes) == 3


def test_one_label_for_every_test_image(tmp_path, caplog):
    open_dataset(str(write_classes(tmp_path, {"train/0": 9, "train/1": 9, "test/0": 10})))
    assert "Every test image has the label '0'" in caplog.text
