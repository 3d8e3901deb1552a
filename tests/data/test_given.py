"""What a Python caller gives as images, labels and groups."""

import numpy as np
import pytest
import toys
from data.pictures import encoded, noise
from PIL import Image

import pib_jax
from pib_jax.data.given import each_image, source_or_listing
from pib_jax.data.images import as_image
from pib_jax.data.readers.arrays import source_name
from pib_jax.errors import UserError

FRAMES = np.stack([noise(number, 16, 16) for number in range(4)])
LABELS = ["a", "b", "a", "b"]


def camera(kind, frames=FRAMES):
    """Yields every frame in the same buffer."""
    array, image = np.zeros_like(frames[0]), Image.new("RGB", frames.shape[2:0:-1])
    file = bytearray(encoded(array, "BMP"))
    for frame in frames:
        array[:], file[:] = frame, encoded(frame, "BMP")
        image.paste(Image.fromarray(frame))
        yield {
            "array": array,
            "view": array[::-1][::-1],
            "memory": memoryview(array),
            "image": image,
            "bytearray": file,
            "flat memory": memoryview(file),
        }[kind]


@pytest.mark.parametrize("kind", ["array", "view", "memory", "image", "bytearray", "flat memory"])
def test_each_frame_in_a_reused_buffer_is_its_own(kind):
    np.testing.assert_array_equal([*map(as_image, each_image(camera(kind)))], FRAMES)
    _, listing = source_or_listing(camera(kind), iter(LABELS))
    np.testing.assert_array_equal([listing.images[row][0] for row in range(4)], FRAMES)
    for one in (next(camera(kind)), [next(camera(kind))]):
        np.testing.assert_array_equal([*map(as_image, each_image(one))], FRAMES[:1])


def test_a_generator_may_close_its_files_but_not_write_one_again(tmp_path):
    def frames(opened):
        for number, frame in enumerate(FRAMES):
            (tmp_path / "frame").write_bytes(encoded(frame) + bytes(number))
            with Image.open(tmp_path / "frame") as image:
                yield image if opened else tmp_path / "frame"

    np.testing.assert_array_equal([*map(as_image, each_image(frames(True)))], FRAMES)
    with pytest.raises(UserError, match="frame was written again"):
        each_image(frames(False))


def test_a_model_answers_for_each_frame_of_a_camera(finished_run, toy_settings):
    model, (paths, numbers) = (
        pib_jax.load(finished_run),
        toys.listed(toy_settings["data.source"], "test"),
    )
    frames, labels = model.preprocess(paths[:12]), np.array(model.classes)[numbers[:12]]
    assert len(set(model.predict(frames))) > 1
    assert model.predict(camera("array", frames)) == model.predict(frames)
    np.testing.assert_array_equal(model.embed(camera("image", frames)), model.embed(frames))
    assert model.evaluate(camera("bytearray", frames), labels) == model.evaluate(frames, labels)
    for call in (model.predict, model.evaluate, model.export, pib_jax.load, pib_jax.fit):
        with pytest.raises(UserError, match="path is empty"):
            call("")
    for images, message in (
        ([""], "path is empty"),
        (Image.new("RGB", (0, 0)), "0 by 0"),
        ([Image.new("L", (5, 0))], "5 by 0"),
        (np.zeros((2, 0, 0, 3), np.uint8), "shape"),
        (zip(frames, labels, strict=True), "no array of pixels"),
    ):
        with pytest.raises(UserError, match=message):
            model.predict(images)
    with pytest.raises(UserError, match="over 1,000 characters"):
        model.explain(frames[0], 10**5000)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (dict(enumerate(LABELS)), "are a dict"),
        (set("abcd"), "are a set"),
        ("abab", "are one str"),
        (b"abab", "are one bytes"),
        (4, "are one int"),
        ([1, 2, 1, 10**5000], "Label 3 is over 1,000 characters"),
        ([1, 2, 1, "9" * 5000], "Label 3 is over 1,000 characters"),
        ([1, 2, None, 2], "Label 2 is None"),
        ([["a"], "b", ["a"], []], "Label 1 is not a list"),
        ([1.5, 2.5, float("nan"), 1.5], "Label 2 is nan"),
        (np.full((4, 2), 2), "a row of 0, 1 and NaN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_labels_that_are_not_one_for_each_image_are_refused(labels, message):
    with pytest.raises(UserError, match=message):
        pib_jax.fit(FRAMES, labels)


@pytest.mark.parametrize(
    ("data", "more", "message"),
    [
        ((FRAMES, LABELS), {"groups": [1, 2, 3]}, "4 images and groups of shape"),
        ((FRAMES, LABELS), {"group": dict.fromkeys(range(4), 1)}, "groups are a dict"),
        ((FRAMES, LABELS), {"groups": [[1], [2], [3], [4]]}, "Group 0 is a list"),
        ((FRAMES, LABELS), {"groups": LABELS, "group": LABELS}, "Give one of them"),
        ((FRAMES, LABELS), {"group": r"\d"}, "some of these have none"),
        (({"a.png", "b.png"}, ["a", "b"]), {}, "images are a set"),
        ("demo/digits", {"groups": [1, 2]}, "goes with images and their labels"),
    ],
)
def test_groups_that_fit_no_images_are_refused(data, more, message):
    with pytest.raises(UserError, match=message):
        pib_jax.fit(data, **more)


def listed(groups):
    return source_or_listing(FRAMES, LABELS, groups)[1]


@pytest.mark.parametrize(
    "groups",
    [
        [0, 0.0, None, float("nan")],
        np.array([0, 0, np.nan, np.nan]),
        np.ma.masked_equal([0, 0, 7, 7], 7),
        np.array(["2020", "2020", "NaT", "NaT"], "datetime64[D]"),
        [("x", 1), ("x", 1), "", ""],
    ],
)
def test_zero_is_a_group_and_a_missing_value_is_none(groups):
    first, second, *rest = listed(groups).table["given_group"]
    assert first == second != "" and rest == ["", ""]
    assert source_name(listed(groups)) == source_name(listed(["p", "p", "q", "r"]))
    assert source_name(listed(groups)) != source_name(listed(["p", "q", "p", "r"]))
    assert source_name(listed([None] * 4)) == source_name(listed(None))
