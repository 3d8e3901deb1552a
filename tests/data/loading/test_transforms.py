import json

import numpy as np
import pytest
from data.pictures import noise
from PIL import Image

from pib_jax.data.loading.transforms import Transform
from pib_jax.errors import UserError
from pib_jax.inputs import InputSpec
from pib_jax.pipeline.request import run_config

AUGMENTATIONS = ("none", "flip", "d4", "crop", "rrc")


def augmented(transform, image, seed):
    return transform.finish(transform.cut(transform.prepare(image), np.random.default_rng(seed)))


def outcomes(transform, image, draws=300):
    return {augmented(transform, image, n).tobytes() for n in range(draws)}


@pytest.mark.parametrize("augment", AUGMENTATIONS)
@pytest.mark.parametrize("size", [(1, 1), (40, 23), (23, 40), (1, 60_000), (5000, 3)])
def test_any_shape_becomes_a_square(augment, size):
    image, transform = Image.new("RGB", size, (9, 99, 199)), Transform(InputSpec(14), augment)
    for result in (transform.evaluate(image), augmented(transform, image, 0)):
        assert result.dtype == np.uint8
        np.testing.assert_array_equal(result, np.broadcast_to([9, 99, 199], (14, 14, 3)))


def test_square_augmentations_give_exactly_their_symmetries():
    a = noise(0)
    turned = [np.rot90(side, turns) for side in (a, a.transpose(1, 0, 2)) for turns in range(4)]
    for augment, expected in {"none": [a], "flip": [a, a[:, ::-1]], "d4": turned}.items():
        assert outcomes(Transform(InputSpec(8), augment), Image.fromarray(a)) == {
            e.tobytes() for e in expected
        }


def test_crop_gives_every_window_and_its_mirror():
    a = noise(0, 9, 8)  # The shorter side is already 7 * 256 / 224.
    windows = [a[y : y + 7, x : x + 7] for y in range(2) for x in range(3)]
    expected = {view.tobytes() for window in windows for view in (window, window[:, ::-1])}
    assert outcomes(Transform(InputSpec(7), "crop"), Image.fromarray(a)) == expected


def test_rrc_keeps_between_crop_scale_and_all_of_the_area():
    y, x = np.mgrid[:200, :200]
    image, transform = (
        Image.fromarray(np.uint8(np.dstack([x, y, x]))),
        Transform(InputSpec(50), "rrc", 0.5),
    )
    crops = [augmented(transform, image, seed) for seed in range(100)]
    spans = np.array([np.ptp(crop[..., :2], axis=(0, 1)) for crop in crops]) / 196
    areas, aspects = spans.prod(axis=1), spans[:, 0] / spans[:, 1]
    assert 0.48 < areas.min() < 0.55 and 0.9 < areas.max() < 1.02
    assert 0.73 < aspects.min() < 0.8 and 1.25 < aspects.max() < 1.37


@pytest.mark.parametrize("augment", ["none", "rrc"])
@pytest.mark.parametrize("size", [(61, 40), (33, 70)])
def test_the_description_is_enough_to_repeat_the_evaluation(augment, size):
    image, transform = Image.fromarray(noise(1, *size)), Transform(InputSpec(28), augment)
    card = json.loads(json.dumps(transform.describe()))
    resize, crop = card["resize"], card["crop"]
    method = Image.Resampling[resize["filter"].upper()]
    if resize["mode"] == "stretch":
        expected = image.resize((resize["width"], resize["height"]), method)
    else:
        sides = [int(resize["shorter_side"] * side / min(size)) for side in size]
        left, top = (round((side - crop["width"]) / 2) for side in sides)
        expected = np.asarray(image.resize(sides, method))[top : top + 28, left : left + 28]
    np.testing.assert_array_equal(transform.evaluate(image), expected)


@pytest.mark.heavy
@pytest.mark.parametrize("size", [(500, 375), (333, 500), (259, 256), (100, 90)])
def test_centre_crop_equals_torchvision(size):
    from torchvision import transforms

    image = Image.fromarray(noise(2, *size))
    resized = transforms.Resize(256, transforms.InterpolationMode.BICUBIC)(image)
    expected = transforms.CenterCrop(224)(resized)
    np.testing.assert_array_equal(Transform(InputSpec(224), "crop").evaluate(image), expected)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("data.augment", "flips", "Did you mean 'flip'"),
        ("data.image_size", 0, "image_size"),
        ("data.crop_scale", 0, "crop_scale"),
    ],
)
def test_bad_settings_are_refused(key, value, message):
    with pytest.raises(UserError, match=message):
        run_config({"data.source": "demo/digits", key: value})
