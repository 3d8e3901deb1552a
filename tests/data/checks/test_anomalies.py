"""Warnings about pixels and labels, and the data that must not draw them."""

import numpy as np
import pytest
from data.pictures import noise, write_classes, write_image
from PIL import Image

from pib_jax.data.catalog import open_dataset, read_listing
from pib_jax.data.images import decode
from pib_jax.data.reading import Reading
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


def test_labels_that_may_be_lists_do_not_train_until_the_target_is_named(tmp_path):
    write_classes(tmp_path, {"images": 6})
    rows = (f"images/{n}.png,{('hot', 'dog', 'hot dog')[n % 3]}\n" for n in range(6))
    (source := tmp_path / "a.csv").write_text("path,label\n" + "".join(rows))
    with pytest.raises(UserError, match=r"several labels per image.*data\.target=multilabel"):
        open_dataset(str(source))
    for told, names in (
        ({"label_column": "label"}, 3),
        ({"form": "class"}, 3),
        ({"form": "set"}, 2),
    ):
        listing = read_listing(str(source), reading=Reading(**told))
        assert len(open_dataset(str(source), listing=listing).names) == names


def test_only_images_of_odd_proportions_draw_a_warning(tmp_path, caplog):
    for number in range(12):
        write_image(tmp_path / f"{'ab'[number % 2]}/{number}.png", width=64)
    open_dataset(str(tmp_path))
    assert "proportions" not in caplog.text
    write_image(tmp_path / "a/upright.png", height=64)
    open_dataset(str(tmp_path))
    assert "upright.png, differ from the others' proportions" in caplog.text


def test_one_label_for_every_test_image(tmp_path, caplog):
    open_dataset(str(write_classes(tmp_path, {"train/0": 9, "train/1": 9, "test/0": 10})))
    assert "Every test image has the label '0'" in caplog.text
