"""The files in docs/examples, and what holds for them and for every shipped method."""

import ast
import csv
import functools

import jax
import numpy as np
import pytest
import scipy.special
import toys
from hypothesis import given, settings
from hypothesis import strategies as st
from methods.test_methods import IMAGES, WEIGHTS, tuned
from PIL import Image
from rig import Rig
from scipy.spatial import distance

import pib_jax
from pib_jax import extend
from pib_jax.config.presets import METHODS
from pib_jax.engine.devices import Devices, first_copy
from pib_jax.main import main
from pib_jax.models.backbone import load_backbone
from pib_jax.pipeline.model import build_model
from pib_jax.pipeline.request import run_config
from pib_jax.registry import PEFT, RULES
from pib_jax.train import stacks
from pib_jax.train.step import model_weights

EXAMPLES = sorted((toys.ROOT / "docs" / "examples").glob("*.py"))
EXAMPLES.remove(toys.ROOT / "docs" / "examples" / "hooks.py")  # It is no published method.
SEVEN = {
    **{name: {"method": name} for name in ("dora", "convpass", "fact", "image_prompts")},
    **{name: {"method": "pib_routed", "train.rules": name} for name in ("spt", "mixup", "ema")},
}


@pytest.fixture(autouse=True)
def loaded():
    for path in EXAMPLES:
        extend.load(path)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_is_short_and_uses_only_extend(path):
    text = path.read_text("utf-8")
    imports = (n for n in ast.walk(ast.parse(text)) if isinstance(n, ast.Import | ast.ImportFrom))
    ours = [line for line in map(ast.unparse, imports) if "pib_jax" in line]
    assert ours == ["from pib_jax import extend"] and len(text.splitlines()) < 50


@pytest.mark.parametrize(
    ("family", "method"),
    [
        *(("vit", method) for method in (*METHODS, "image_prompts") if "pib" not in method),
        *(("swin", method) for method in ("convpass", "image_prompts")),
    ],
)
def test_an_images_answer_never_depends_on_its_batch(toy_settings, request, family, method):
    """PIB and the training rules have `vpt`'s model."""
    backbone, rng = load_backbone(str(request.getfixturevalue(family))), np.random.default_rng(0)
    config = run_config(toy_settings | {"method": method})
    model = build_model(config, backbone, 3, Devices.choose(1))
    weights = jax.tree.map(lambda x: np.float32(rng.normal(0, 0.2, x.shape)), model.init(0))
    logits = jax.jit(lambda x: model.apply(backbone.params, weights, x, pooled_only=True).logits)
    pixels = rng.integers(0, 256, (6, 16, 16, 3), np.uint8)
    alone = np.concatenate([logits(image[None]) for image in pixels])
    assert distance.pdist(alone).min() > 1e-4

    @settings(max_examples=10)
    @given(st.lists(st.integers(0, 5), min_size=4, max_size=4))
    def in_any_company(rows):
        np.testing.assert_allclose(logits(pixels[rows]), alone[rows], atol=1e-5)

    in_any_company()


def test_a_method_that_mixes_tokens_is_evaluated_as_it_trains(vit):
    class Centred:
        sites = ("fc2",)

        def init(self, key, inputs, outputs):
            return {"gain": np.zeros(outputs, "f")}

        def apply(self, weights, x, y, dtype, context):
            return y - weights["gain"] * y.mean(axis=0)

    features, weights = tuned(vit, peft=(("a", Centred()),))

    def edit(block, site, x, y):
        gain = weights["peft"][f"block{block}"]["fc2_a"]["gain"]
        return y - gain * y.mean(axis=1, keepdims=True) if site == "fc2" else y

    expected = toys.plain_vit(WEIGHTS, IMAGES, {}, edit=edit)[0][:, 0]
    for keys in (None, jax.random.split(jax.random.key(0), len(IMAGES))):
        np.testing.assert_allclose(features(keys), expected, atol=2e-5)


def test_image_prompts_are_joined_to_each_images_own_tokens(vit):
    method = PEFT["image_prompts"](4)
    features, weights = tuned(vit, prompt_lengths=(0, 3), peft=(("a", method),))
    own, patches = weights["peft"]["block1"]["prompts_a"], toys.plain_vit(WEIGHTS, IMAGES, {})[1][0]
    mean = np.asarray(patches[:, 1:].mean(axis=1, keepdims=True))
    unit = (mean - mean.mean(-1, keepdims=True)) / np.sqrt(mean.var(-1, keepdims=True) + 1e-5)
    prompts = weights["prompts"]["block1"]["tokens"] + np.maximum(unit @ own["down"], 0) @ own["up"]
    expected = toys.plain_vit(WEIGHTS, IMAGES, {1: prompts})[0][:, 0]
    np.testing.assert_allclose(features(None), expected, atol=2e-5)


def test_spt_starts_each_prompt_at_the_mean_of_its_nearest_tokens(toy_settings, tmp_path):
    data = toys.write_lists(tmp_path, (("train800", 18), ("val200", 3), ("test", 3)))
    rig = Rig(toy_settings | {"data.source": data, "train.rules": "spt"})
    paths = toys.listed(data, "train800")[0]
    images = np.float32(np.stack([Image.open(path) for path in paths]) / 127.5 - 1)
    tokens = np.reshape(toys.plain_vit(WEIGHTS, images, {})[1][0][:, 1:], (-1, toys.WIDTH))
    prompts = rig.start["prompts"]["block1"]["tokens"]
    nearest = distance.cdist(tokens, prompts).argmin(axis=1)
    np.testing.assert_allclose(prompts, [tokens[nearest == k].mean(0) for k in range(3)], atol=1e-4)


def test_mixup_mixes_images_and_targets_alike():
    own = jax.numpy.eye(8)
    mix = jax.vmap(lambda key: RULES["mixup"](1.0).change_batch(key, 255 * own, own))
    images, targets = jax.jit(mix)(jax.random.split(jax.random.key(0), 2000))
    np.testing.assert_allclose(images, 255 * targets, atol=1e-3)
    shares = np.diagonal(targets, axis1=1, axis2=2).min(axis=1)  # Uniform from a half to 1.
    assert np.quantile(shares, [0, 0.5, 0.9]) == pytest.approx([0.5, 0.75, 0.95], abs=0.02)


@pytest.mark.parametrize("devices", [1, 4])
def test_mixups_loss_is_the_papers_on_any_devices(toy_settings, devices):
    heard = []

    class Overheard(RULES["mixup"]):
        def change_batch(self, key, images, targets):
            mixed = super().change_batch(key, images, targets)
            jax.debug.callback(lambda *arrays: heard.append(jax.tree.map(np.array, arrays)), *mixed)
            return mixed

    extend.add_rule("mixup", Overheard)
    more = {"train.rules": "mixup", "peft.mixup.concentration": 9, "train.devices": devices}
    rig = Rig(toy_settings | more | {"method": "vpt"}, random_head=True)
    (loss,) = rig.losses(rig.batches(1))
    jax.effects_barrier()
    (pixels, targets), start = heard[0], rig.start
    prompts = {block: start["prompts"][f"block{block}"]["tokens"] for block in (0, 1)}
    logits = toys.plain_vit(WEIGHTS, pixels / 127.5 - 1, prompts)[0][:, 0] @ start["head"]["kernel"]
    assert len(targets) == 16 and 0.5 < targets.max(axis=1).min() < 0.9
    expected = -(targets * scipy.special.log_softmax(logits, axis=1)).sum(axis=1).mean()
    assert loss == pytest.approx(expected, rel=1e-4)


def test_ema_is_the_weighted_mean_of_the_steps_and_is_what_is_kept(toy_settings, tmp_path):
    settings = toy_settings | {"train.rules": "ema", "peft.ema.decay": 0.8, "train.select": "last"}
    rig, seen = Rig(settings), []
    for batch in rig.batches(9):
        rig.run([batch])
        seen.append(rig.trainable())
    weighed = functools.partial(np.average, axis=0, weights=0.8 ** np.arange(9)[::-1])
    expected = jax.tree.map(lambda *steps: weighed(steps), *seen)
    ours = model_weights(rig.job.spec, stacks.plain(first_copy(rig.state)))
    toys.assert_trees_close(ours, expected, atol=1e-6)
    assert main(toys.flags(settings, tmp_path)) == 0
    kept = pib_jax.load(tmp_path).variables["prompts"]
    toys.assert_trees_close(kept, expected["prompts"], atol=1e-6)


class Stop(Exception):
    pass


@pytest.mark.heavy
@pytest.mark.parametrize("name", SEVEN)
def test_each_runs_in_a_suite_resumes_and_exports(toy_settings, tmp_path, name):
    settings = toy_settings | SEVEN[name] | {"train.epochs": 8, "train.select": "last"}
    alone = {"suite.seeds": 0, "suite.methods": settings["method"]}
    assert main(["suite", *toys.flags(settings | alone, tmp_path / "suite")]) == 0
    (row,) = csv.DictReader((tmp_path / "suite/results.csv").read_text().splitlines())
    assert float(row["test_accuracy"]) > 50

    def stop(row):
        if row["epoch"] == 3:
            raise Stop

    source, run = settings.pop("data.source"), tmp_path / "run"
    with pytest.raises(Stop):
        pib_jax.fit(source, workdir=run, callback=stop, **settings)
    assert pib_jax.fit(source, workdir=run, **settings).result["resumed_from_step"] == 9
    assert [epoch["train_loss"] for epoch in toys.history(run)] == [
        epoch["train_loss"] for epoch in toys.history(tmp_path / "suite" / row["run"])
    ]
    assert main(["export", str(run), f"--output={tmp_path / 'model'}"]) == 0  # It checks itself.


@pytest.mark.heavy
def test_all_seven_together_learn_under_the_default_recipe(toy_settings, tmp_path):
    settings = {"model.peft": "dora,convpass,fact,image_prompts", "train.rules": "spt,mixup,ema"}
    settings |= {"backbone": toy_settings["model.backbone"], "image_size": 16, "epochs": 20}
    settings |= {"keep_probe": False, "report": False, "devices": 1, "layout": "gpu"}
    model = pib_jax.fit(toy_settings["data.source"], workdir=tmp_path, **settings)
    assert model.result["test_accuracy"] > 60 and model.result["precision"] == "bfloat16"
