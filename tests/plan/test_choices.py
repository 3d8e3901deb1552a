"""The rules behind the automatic choices, and the one resolution that applies them."""

import collections

import numpy as np
import pytest
import toys

import pib_jax
import pib_jax.api  # Before a test replaces what it imports.
from pib_jax.data import catalog
from pib_jax.engine.devices import Devices
from pib_jax.main import main
from pib_jax.models.backbone import Backbone, published_architecture, random_backbone
from pib_jax.models.published import BACKBONES
from pib_jax.models.vit import ViTSpec
from pib_jax.pipeline import assemble, choices, cost, resolve, restore, sizing
from pib_jax.pipeline.request import run_config, with_choices
from pib_jax.store.run_folder import RunFolder

TUNED = {"data.source": "demo/digits", "recipe": "tuned", "recipe_edition": 3}


def chosen(given, splits, classes=10):
    config = run_config(TUNED | given)
    devices = Devices.choose(config.train.devices)
    return with_choices(config, choices.for_budget(config, splits, classes, devices))


def test_the_choices_follow_the_data_and_the_hardware(monkeypatch):
    def choice(train, rate, **given):
        monkeypatch.setattr(cost, "nominal_rate", lambda devices: rate)
        config = chosen(given, {"train": train, "val": train // 5, "test": 10**6})
        keys = "model.backbone", "data.image_size", "train.batch_size", "train.epochs"
        return [config[key] for key in keys]

    two_cores, gpu = 100e9, 30e12
    assert choice(6, two_cores)[:3] == ["dinov2_b14", 224, 8]
    assert choice(90, two_cores)[:3] == ["dinov2_s14", 224, 16]
    assert choice(700, two_cores) == ["dinov2_s14", 112, 16, 11]
    assert choice(700, two_cores, recipe_edition=1) == ["dinov2_s14", 112, 32, 11]
    assert choice(700, gpu) == ["dinov2_b14", 224, 16, 30]
    assert choice(10**5, two_cores) == ["dinov2_s14", 112, 64, 3]
    assert choice(700, two_cores, **{"train.minutes": 60})[1] == 224
    assert choice(700, two_cores, **{"model.backbone": "vit_b16_in21k"})[1] == 224
    mine = {"model.backbone": "dinov2_b14", "train.epochs": 2, "train.devices": 3}
    assert choice(700, two_cores, **mine) == ["dinov2_b14", 112, 18, 2]
    assert {BACKBONES[name].licence for name in ("dinov2_s14", "dinov2_b14")} == {"Apache-2.0"}


@pytest.mark.parametrize(
    ("edition", "epochs", "classes", "head"),
    [
        (3, 11, 100, ("zero", 0.1, "last")),
        (3, 2, 10, ("probe", 0.1, "best")),
        (1, 11, 10, ("zero", 1, "last")),
        (1, 11, 100, ("probe", 0.1, "best")),
    ],
)
def test_the_head_starts_from_a_probe_when_steps_are_few(edition, epochs, classes, head):
    config = chosen({"recipe_edition": edition, "train.epochs": epochs}, {"train": 700}, classes)
    config = with_choices(config, choices.for_backbone(config, final_norm(384, 3)))
    assert (config.model.head_init, config.train.rate_scale.head, config.train.select) == head


def final_norm(width, scale):
    params = {"norm": {"scale": np.full(width, scale) * np.resize([1, -1], width)}} if width else {}
    return Backbone(published_architecture("dinov2_s14"), params, None, fingerprint="toy")


@pytest.mark.parametrize(
    ("width", "scale", "given", "rate"),
    [
        (768, 2.02, {}, 0.1),  # The mean sizes in DINOv2-B, MAE and ViT-B/16.
        (768, 0.51, {}, 0.3),
        (768, 0.21, {}, 1),
        (768, 0.21, {"train.rate_scale.head": 0.5}, 0.5),
        (0, 0, {}, 0.1),  # An architecture without such a norm.
    ],
)
def test_smaller_features_get_a_faster_head(width, scale, given, rate):
    config = run_config(TUNED | given)
    made = choices.for_backbone(config, final_norm(width, scale))
    assert with_choices(config, made).train.rate_scale.head == rate


def test_only_what_auto_names_is_left_open():
    assert run_config(TUNED | {"auto": ()}).model.backbone == "vit_b16_in21k"
    assert run_config(TUNED).model.backbone is None


@pytest.mark.parametrize(
    ("given", "work"),
    [
        ({}, (8000, 5000 + 10 * 200)),
        ({"train.probe": True, "train.test": False}, (8000, 1000 + 10 * 200)),
        ({"data.train_split": "trainval", "model.head_init": "probe"}, (10_000, 5000 + 1000)),
        ({"train.select": "last", "train.validate": "end"}, (8000, 5000 + 200)),
        ({"method": "linear", "data.augment": "none"}, (0, 6000)),
        ({"method": "linear"}, (0, 8000 + 5200)),
        ({"train.probe_only": True}, (0, 6000)),
    ],
)
def test_the_workload_counts_each_pass_over_the_images(given, work):
    config = run_config({"data.source": "demo/digits", "train.epochs": 10} | given)
    sizes = cost.Sizes.in_use(config, {"train": 800, "val": 200, "test": 5000})
    bank = 0 if config.train.probe_only else 1000  # A probe's one pass serves its bank too.
    assert cost.workload(config, sizes) == (work[0], work[1] + bank)
    config.train.feature_bank = 0
    assert cost.workload(config, sizes) == work


@pytest.mark.parametrize("through", ["command", "fit"])
def test_a_run_with_no_settings_lists_loads_and_builds_once(tmp_path, monkeypatch, through):
    photos, calls = toys.write_folders(tmp_path / "photos", {"a": 5, "b": 5}), collections.Counter()
    tiny = random_backbone(ViTSpec(width=16, depth=1, heads=2, mlp_width=16, patch=112), 224)

    def count(owner, name, original):
        def counted(*arguments, **options):
            calls[name] += 1
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, counted)

    monkeypatch.setattr(sizing, "product_rate", lambda *_: 1e12)
    count(catalog, "read_listing", catalog.read_listing)
    for module in (resolve, restore, pib_jax.models.backbone):
        count(module, "load_backbone", lambda *_: tiny)
    count(assemble, "Engine", assemble.Engine)  # The probe's is a view of it, without the prompts.
    if through == "fit":
        assert len(pib_jax.fit(photos, workdir=tmp_path / "run").predict(photos)) == 10
    else:
        assert main([f"--config=folder:{photos}", f"--workdir={tmp_path / 'run'}"]) == 0
    assert calls == {"read_listing": 1, "load_backbone": 1, "Engine": 1}
    assert RunFolder(tmp_path / "run").settings()["model.backbone"] == "dinov2_b14"
