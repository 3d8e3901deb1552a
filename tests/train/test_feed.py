"""Augmentation on the device, against Pillow, and the routes that a run's images take."""

import dataclasses
import threading

import jax
import numpy as np
import pytest
import toys
from data.pictures import noise
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pib_jax.data.dataset import ArraySource
from pib_jax.data.images import ImageError
from pib_jax.data.loading import patches
from pib_jax.data.loading.cache import BASE_BYTES, GROWING
from pib_jax.data.loading.loader import Plan
from pib_jax.data.loading.transforms import Cut, Transform
from pib_jax.engine.devices import Devices
from pib_jax.evaluation.scores import score
from pib_jax.inputs import InputSpec
from pib_jax.main import main
from pib_jax.models.backbone import load_backbone
from pib_jax.pipeline.model import build_engine, build_loading
from pib_jax.pipeline.request import run_config
from pib_jax.targets.classification import Classification
from pib_jax.train import crops, feed

# Patches of 16 px are resized on the device up to 72 px, and by Pillow beyond.
SHAPES = [(40, 30), (30, 40), (9, 7), (1, 1), (70, 66), (150, 110), (700, 4), (18, 18)]
PHOTOS = ArraySource([noise(n, *SHAPES[n % 8]) for n in range(24)], np.arange(24) % 3)


@dataclasses.dataclass(frozen=True)
class SecondHost(Devices):
    shard = (1, 2)


@dataclasses.dataclass(frozen=True)
class Card:
    """What the feed asks of a GPU before it sends anything."""

    memory: int
    platform = "gpu"

    def memory_stats(self):
        return {"bytes_limit": self.memory}


@pytest.fixture
def build(toy_settings):
    def build(settings, kind=Devices):
        config = run_config(toy_settings | {"data.resident": "on"} | settings)
        devices = kind(Devices.choose(config.train.devices).local)
        engine = build_engine(config, load_backbone(config.model.backbone), 3, devices)
        return engine, build_loading(config, devices)

    return build


@pytest.fixture
def fed(build):
    """The images, labels and masks of steps `start` to 4."""

    def fed(settings, start=0, kind=Devices):
        batches = feed.TrainFeed(*build(settings, kind), PHOTOS, 0, True).batches({}, start, 4)
        fields = map(np.stack, zip(*jax.device_get(list(batches)), strict=True))
        return [field.reshape(len(field), -1, *field.shape[3:]) for field in fields]

    return fed


def finished(cuts, transform):
    devices = Devices.choose(1)
    packed, side = patches.pack(cuts, np.arange(len(cuts)), transform, 1)
    return np.array(
        crops.make_finish(devices, transform.input, side)(devices.split(packed)).image[0]
    )


def by_pillow(cut, size):
    image = Image.fromarray(cut.pixels).resize((size, size), Image.Resampling.BICUBIC)
    image = image.rotate(90 * cut.turns)
    return np.int32(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if cut.flip else image)


@given(st.integers(1, 64), st.integers(1, 64), st.integers(0, 3), st.booleans())
def test_a_device_resizes_any_patch_as_pillow_does(width, height, turns, flip):
    # Black and white noise overshoots most, so it shows the clipping between the two passes.
    cuts = [
        Cut(pixels, turns, flip)
        for pixels in (noise(0, 64, 64), noise(1, width, height) // 128 * 255)
    ]
    expected = [by_pillow(cut, 14) for cut in cuts]
    assert np.abs(finished(cuts, Transform(InputSpec(14), "rrc")) - expected).max() <= 2


def test_at_full_size_nearly_every_pixel_is_pillows():
    shapes = [(500, 375), (240, 310), (100, 120), (224, 224)]
    cuts = [Cut(noise(n, *shape), 0, False) for n, shape in enumerate(shapes)]
    errors = np.abs(
        finished(cuts, Transform(InputSpec(224), "rrc")) - [by_pillow(cut, 224) for cut in cuts]
    )
    assert errors.max() <= 2 and (errors == 0).mean() > 0.99 and not errors[-1].any()


@pytest.mark.parametrize("augment", ["rrc", "crop", "d4"])
def test_the_device_makes_the_hosts_batches(fed, augment):
    settings = {"data.augment": augment, "data.cache_mb": 0}  # So that `d4` cannot stay.
    (images, *rest), host = fed(settings), fed(settings | {"data.resident": "off"})
    assert np.abs(np.int32(images) - host[0]).max() <= (2 if augment == "rrc" else 0)
    np.testing.assert_equal(rest, host[1:])
    assert [field.dtype for field in (images, *rest)] == [field.dtype for field in host]


def test_device_crops_do_not_depend_on_devices_hosts_workers_cache_or_resume(fed):
    rrc = {"data.augment": "rrc"}
    whole = fed(rrc)
    other = {"train.devices": 4, "data.workers": 5, "data.cache_mb": 0}
    np.testing.assert_equal(fed(rrc | other, start=1), [field[1:] for field in whole])
    np.testing.assert_equal(fed(rrc, kind=SecondHost), [field[:, 8:] for field in whole])


def test_patches_of_any_size_give_few_shapes():
    transform, rng, shapes = Transform(InputSpec(7), "rrc"), np.random.default_rng(0), set()
    for largest in rng.integers(2, 50, 500):
        cuts = [
            Cut(np.zeros((*sides, 3), np.uint8), 0, False)
            for sides in rng.integers(rng.integers(1, largest), largest, (4, 2))
        ]
        cuts = [patches.limit(cut, cut.pixels, transform) for cut in cuts]
        packed, side = patches.pack(cuts, np.zeros(4, int), transform, 2)
        shapes.add((side, packed.pixels.shape))
    assert 8 < len(shapes) <= 16


def test_a_waiting_patch_does_not_hold_on_to_a_large_photo():
    for side, shared in ((32, True), (33, False)):
        photo = noise(0, side, side)
        kept = patches.limit(
            Cut(photo[:9, :9], 0, False), photo, Transform(InputSpec(7), "rrc")
        ).pixels
        assert np.shares_memory(kept, photo) == shared and (kept == photo[:9, :9]).all()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_device_functions_lower_without_collectives(platform):
    def lowered(function, *arguments):
        return function.trace(*arguments).lower(lowering_platforms=(platform,)).as_text()

    devices, cuts, texts = Devices.choose(2), [Cut(noise(0, 224, 224), 1, True)] * 4, {}
    for augment in ("rrc", "crop"):
        packed, side = patches.pack(cuts, np.arange(4), Transform(InputSpec(224), augment), 2)
        texts[augment] = lowered(
            crops.make_finish(devices, InputSpec(224), side), devices.split(packed)
        )
    plan = devices.split(crops.joined(Plan(*np.ones((3, 1, 4), int))))
    bank = devices.place((np.zeros((9, 224, 224, 3), np.uint8), np.arange(9)))
    texts["draw"] = lowered(crops.make_draw(devices), plan, *bank)
    for name, text in texts.items():
        products = [line for line in text.splitlines() if "dot_general" in line]
        assert len(products) == (4 if name == "rrc" else 0) and "stablehlo.all_" not in text
        assert all(line.count("xbf16>") == 2 and line.endswith("xf32>") for line in products)
        assert "tensor<2x2x224x224x3xui8>" in text


def test_an_unreadable_image_stops_the_feed_and_its_threads(build, tmp_path):
    before, source = set(threading.enumerate()), ArraySource([noise(0), tmp_path / "lost"], [0, 1])
    with pytest.raises(ImageError, match="lost"):
        next(feed.TrainFeed(*build({"data.augment": "rrc"}), source, 0, True).batches({}, 0, 10**9))
    assert set(threading.enumerate()) <= before


def test_validation_images_stay_on_the_devices(build):
    engine, loading = build({"train.devices": 4})
    weights = jax.tree.map(
        lambda x: x + np.float32(noise(0, x.size, 1)[..., 0].reshape(x.shape) / 255),
        engine.model.init(0),
    )
    expected = score(
        Classification(toys.CLASSES), engine, weights, loading.eval_loader(PHOTOS), PHOTOS
    )
    batches, weights = (
        feed.validation_batches(engine, loading, weights, PHOTOS),
        engine.devices.place(weights),
    )
    with jax.transfer_guard_host_to_device("disallow_explicit"):
        scores = score(Classification(toys.CLASSES), engine, weights, batches, PHOTOS)
    np.testing.assert_array_equal(scores.logits, expected.logits)
    np.testing.assert_array_equal(scores.labels, PHOTOS.labels)


def test_cards_get_more_threads_and_memory_than_a_cpu(build, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(48), raising=False)
    engine, loading = build({"data.resident": "auto"})

    def validation(*devices, **given):
        on_devices = dataclasses.replace(loading, devices=Devices(devices), **given)
        loader = feed.validation_batches(
            dataclasses.replace(engine, devices=on_devices.devices), on_devices, {}, PHOTOS
        )
        return loader.workers, loader.cache_bytes

    assert validation(*jax.devices()) == (16, BASE_BYTES)
    # These cards are too small to keep the images, so they get the loader.
    assert validation(*[Card(10_000)] * 2) == (32, GROWING)
    assert validation(*[Card(10_000)] * 4) == (48, GROWING)
    assert validation(Card(10_000), workers=3, cache_mb=5) == (3, 5 << 20)


def test_a_run_with_device_crops_follows_the_run_with_pillows(toy_settings, tmp_path):
    for mode in ("on", "off"):
        settings = toy_settings | {"data.augment": "rrc", "data.resident": mode}
        assert main(toys.flags(settings, tmp_path / mode)) == 0
    on, off = (toys.history(tmp_path / mode) for mode in ("on", "off"))
    for name in ("train_loss", "val_loss"):
        np.testing.assert_allclose([r[name] for r in on], [r[name] for r in off], rtol=5e-3)
