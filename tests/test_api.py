"""`pib_jax.fit`, `pib_jax.load` and the model."""

import subprocess
import sys

import jax
import numpy as np
import pytest
import toys
from PIL import Image

import pib_jax

SETTINGS = {"image_size": 16, "prompt_length": 3, "batch_size": 16, "epochs": 3, "devices": 1}


def colours(count, seed=0):
    labels = np.arange(count) % 3
    images = np.random.default_rng(seed).integers(0, 120, (count, 16, 16, 3), np.uint8)
    images[np.arange(count), :, :, labels] += 100
    return images, labels


def test_importing_is_light_and_using_it_changes_no_global_state(finished_run):
    code = f"""
import logging, os, sys, warnings
before = list(warnings.filters), dict(os.environ)
import pib_jax
assert not {{"jax", "numpy", "PIL"}} & set(sys.modules) and before == (warnings.filters, os.environ)
import jax, numpy, PIL.Image
def state():
    handlers, cache = logging.getLogger("pib_jax").handlers, jax.config.jax_compilation_cache_dir
    return PIL.Image.MAX_IMAGE_PIXELS, os.environ["XLA_FLAGS"], list(handlers), cache
before = state()
pib_jax.load({str(finished_run)!r}).predict(numpy.zeros((9, 9), "uint8"))
assert state() == before
"""
    subprocess.run([sys.executable, "-c", code], cwd=toys.ROOT, check=True)


def test_fit_on_arrays(vit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images, labels = colours(80)
    names = np.array(["red", "green", "blue"])[labels]
    model = pib_jax.fit(images, names, backbone=vit, **SETTINGS)
    assert model.classes == ("blue", "green", "red") and model.workdir.parent == tmp_path / "runs"
    fresh, truth = colours(9, seed=1)
    assert model.predict(fresh) == list(names[:9]) and "80 cross-validated images" in repr(model)
    score = model.evaluate(fresh, names[:9], report=tmp_path / "score.html")
    assert (score["accuracy"], score["recall"]["red"]) == (100, 100) and (
        tmp_path / "score.html"
    ).exists()
    assert pib_jax.fit((images, names), backbone=vit, **SETTINGS).result == model.result
    other = pib_jax.fit(list(map(Image.fromarray, images)), labels * 5, backbone=vit, **SETTINGS)
    assert other.workdir != model.workdir and other.classes == ("0", "5", "10")
    assert other.predict(fresh) == [str(5 * label) for label in truth]
    assert model.evaluate()["accuracy"] == model.result["test_accuracy"]
    with pytest.raises(pib_jax.UserError, match="did not keep them"):
        pib_jax.load(model.workdir).evaluate()
    with pytest.raises(pib_jax.UserError, match="differs in the data itself"):
        pib_jax.fit(images, names[::-1], backbone=vit, workdir=model.workdir, **SETTINGS)


def test_fit_on_a_path_is_the_command_lines_run(toy_settings, finished_run, tmp_path):
    settings = {key: value for key, value in toy_settings.items() if key != "data.source"}
    settings["train"] = {"epochs": settings.pop("train.epochs")}
    model = pib_jax.fit(toy_settings["data.source"], workdir=tmp_path, **settings)
    assert toys.history(model.workdir) == toys.history(finished_run)
    assert model.evaluate()["accuracy"] == model.result["test_accuracy"]
    report = model.diagnose(tmp_path / "out", images=20, robustness_images=0, devices=1)
    assert "bare backbone" in report.read_text()


def test_every_form_of_an_image_gives_the_textbook_models_answer(finished_run, tmp_path):
    model, (images, _) = pib_jax.load(finished_run), colours(3)
    paths = [tmp_path / f"{number}.png" for number in range(3)]
    for path, image in zip(paths, images, strict=True):
        Image.fromarray(image).save(path)
    prompts = {int(n[5:]): slot["tokens"] for n, slot in model._run.trainable["prompts"].items()}
    expected = jax.jit(toys.plain_vit)(toys.vit_weights(), np.float32(images / 127.5 - 1), prompts)[
        0
    ][:, 0]
    mixed = [str(paths[0]), Image.open(paths[1]), images[2]]
    for many in (
        images,
        tmp_path,
        paths,
        mixed,
        iter(paths),
        np.array(paths),
        jax.numpy.array(images),
    ):
        np.testing.assert_allclose(model.embed(many), expected, atol=1e-5)
    for one in (images[0], paths[0], str(paths[0]), Image.open(paths[0])):
        np.testing.assert_allclose(model.embed(one), expected[:1], atol=1e-5)
    assert model.predict([]) == [] and model.predict_proba(images[:2, ..., 0]).shape == (2, 3)
    assert len(model.predict([tmp_path, tmp_path])) == 6
    with pytest.raises(pib_jax.UserError, match="channels first"):
        model.predict(images[0].transpose(2, 0, 1))
    with pytest.raises(pib_jax.UserError, match=r"Image 1: .* convert it to uint8"):
        model.predict([images[0], images[1] / 255])


def test_models_share_one_backbone(finished_run, toy_settings, tmp_path):
    first = pib_jax.load(finished_run)._run.engine
    settings = {"backbone": toy_settings["model.backbone"], "precision": "float32", **SETTINGS}
    settings["devices"] = 1  # As `load` takes.
    second = pib_jax.fit(*colours(40), method="linear", workdir=tmp_path, **settings)._run.engine
    assert first.backbone is second.backbone and first.frozen is second.frozen


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        (("demo/digits",), {"epoch": 3}, "Did you mean 'epochs'"),
        (("demo/digits",), {"scale": 3}, "peft.lora.scale, peft.adapter.scale"),
        (("/no/such/folder",), {}, "does not exist"),
        ((colours(6)[0],), {}, "with their labels"),
        ((colours(6)[0], [0, 1]), {}, "one name or number per image"),
        ((colours(6)[0], [0, 1, 0, 1, 0, np.nan]), {}, "Label 5 is nan"),
        ((colours(6)[0] / 255, [0, 1] * 3), {}, "convert it to uint8"),
        ((colours(6)[0], ["a"] * 6), {}, "one class only"),
    ],
)
def test_bad_calls(tmp_path, arguments, settings, message):
    with pytest.raises(pib_jax.UserError, match=message):
        pib_jax.fit(*arguments, workdir=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()
