"""pib_jax as a guest in someone else's program."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import toys
from data.offline_tfds import import_tfds
from data.readers.test_tfds import build_toy, picture
from safetensors.numpy import save_file

import pib_jax
from pib_jax import extend

UNCHANGED = """
import logging, os
import jax, absl.logging, pib_jax.api
def state():
    loggers = map(logging.getLogger, ("", "absl", "pib_jax", "urllib3.connectionpool"))
    return dict(os.environ), [(log.level, log.handlers[:], log.filters[:]) for log in loggers]
jax.devices()
before = state()
{}
assert state() == before, (state()[1], before[1], state()[0].items() ^ before[0].items())
"""


def quietly(code):
    script = [sys.executable, "-c", UNCHANGED.format(code)]
    done = subprocess.run(script, cwd=toys.ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_load_says_nothing_and_changes_nothing(finished_run):
    quietly(f"pib_jax.load({str(finished_run)!r})")


@pytest.mark.heavy
def test_fit_on_tfds_data_says_nothing_and_changes_nothing(vit, tmp_path):
    kinds = import_tfds().features
    rows = [{"image": picture(n), "label": n % 2} for n in range(40)]
    features = {"image": kinds.Image(), "label": kinds.ClassLabel(num_classes=2)}
    build_toy(tmp_path / "toy" / "1.0.0", features, {"train": rows})
    settings = {"root": str(tmp_path), "workdir": str(tmp_path / "run"), "backbone": str(vit)}
    settings |= {"recipe": "paper", "image_size": 16, "epochs": 1, "batch_size": 8, "devices": 1}
    quietly(f"pib_jax.fit('tfds:toy', **{settings!r})")


def fit(toy_settings, workdir, **more):
    settings = toy_settings | {"train.epochs": 1} | more
    return pib_jax.fit(settings.pop("data.source"), workdir=workdir, **settings)


def test_a_registered_backbone_is_built_once_and_shared(toy_settings, tmp_path):
    built = []

    def build():
        built.append(extend.random_backbone(extend.ViTSpec(16, 1, 2, 16, 8), 16))
        return built[-1]

    extend.add_backbone("counted", build)
    fit(toy_settings, tmp_path, **{"model.backbone": "counted", "recipe": "tuned"})
    assert pib_jax.load(tmp_path).classes == toys.CLASSES and len(built) == 1


def test_each_run_warns_of_what_was_guessed(toy_settings, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(toys, "WIDTH", 64)
    weights = toys.vit_weights(depth=1) | {"mask_token": np.zeros((1, 64), "f")}
    weights |= {f"blocks.0.ls{n}.gamma": np.ones(64, "f") for n in (1, 2)}  # As in DINOv2's file.
    save_file(weights, file := tmp_path / "bare.safetensors")
    stated = {"model.heads": 1, "model.pixel_mean": 0.5, "model.pixel_std": 0.5}
    for number, given in enumerate(({}, {}, stated)):
        caplog.clear()
        fit(
            toy_settings,
            tmp_path / str(number),
            **{"model.backbone": file, "method": "linear"},
            **given,
        )
        warned = ["attention heads" in caplog.text, "states no pixel statistics" in caplog.text]
        assert warned == [not given] * 2


def test_the_forms_that_an_image_may_take(finished_run, toy_settings):
    model, path = pib_jax.load(finished_run), Path(toy_settings["data.source"], "images/test_0.png")
    np.testing.assert_array_equal(model.embed(path.read_bytes()), model.embed(path))
    np.testing.assert_array_equal(model.embed([path.read_bytes()] * 2), model.embed([path] * 2))
    assert len(model.predict(np.zeros((4, 64, 64), np.uint8))) == 4  # As the reference says.
    with pytest.raises(pib_jax.UserError, match="flattened"):
        model.predict(flat := np.zeros((10, 784), np.uint8))
    assert len(model.predict([flat])) == 1
