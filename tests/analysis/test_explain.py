"""Heat maps and nearest training images."""

import csv
import shutil

import jax
import numpy as np
import pytest
import toys
import viewers
from PIL import Image
from sklearn.metrics.pairwise import cosine_distances

import pib_jax
from pib_jax.engine.devices import Devices
from pib_jax.evaluation import heat
from pib_jax.main import main
from pib_jax.models.backbone import load_backbone
from pib_jax.pipeline.model import build_engine
from pib_jax.pipeline.request import run_config

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 16, 16, 3), np.uint8)


def engine_with(settings):
    config = run_config(settings)
    backbone = load_backbone(config.model.backbone)
    engine, rng = (
        build_engine(config, backbone, 3, Devices.choose(1)),
        np.random.default_rng(1),
    )
    return engine, jax.tree.map(
        lambda x: np.float32(rng.normal(0, 0.3, x.shape)), engine.model.init(0)
    )


def test_the_evidence_matches_finite_differences_of_a_plain_vit(toy_settings):
    """Each head's value at one patch is moved away from the patches' mean."""
    engine, trainable = engine_with(toy_settings | {"method": "linear"})
    weights, image = toys.vit_weights(), engine.model.normalise(PIXELS[:1])
    width, heads = engine.model.architecture.width, engine.model.architecture.heads

    def log_odds(at, patch, head, step):
        def edit(block, site, x, y):
            if (block, site) == (at, "qkv"):
                y = np.array(y)
                values = y[0, 1:, 2 * width :].reshape(-1, heads, width // heads).copy()
                values[patch, head] += step * (values[patch, head] - values[:, head].mean(axis=0))
                y[0, 1:, 2 * width :] = values.reshape(-1, width)
            return y

        features = np.float64(toys.plain_vit(weights, image, {}, edit=edit)[0][:, 0])
        logits = np.ravel(features @ trainable["head"]["kernel"] + trainable["head"]["bias"])
        return logits[1] - np.logaddexp(logits[0], logits[2])

    given = engine.model, engine.frozen, trainable, PIXELS[:1], np.array([1])
    (got,) = heat._evidence(heat.Classification.evidence, *given)
    slopes = np.zeros((toys.DEPTH, got.size, heads))
    for place in np.ndindex(slopes.shape):
        slopes[place] = (log_odds(*place, 0.02) - log_odds(*place, -0.02)) / 0.04
    evidence = slopes.clip(0).sum(axis=2)
    expected = (evidence / evidence.mean(axis=1, keepdims=True)).sum(axis=0)
    np.testing.assert_allclose(np.ravel(got), expected, rtol=0.03, atol=0.03)


@pytest.mark.parametrize(
    ("backbone", "changes"),
    [
        ("swin", {"method": "vpt_shallow"}),
        ("vit", {"method": "vpt_shallow", "model.mean_token": True}),
        ("vit", {"model.peft": "lora", "train.precision": "bfloat16", "train.layout": "gpu"}),
    ],
)
def test_a_map_belongs_to_its_image_and_class(toy_settings, request, backbone, changes):
    chosen = {"model.backbone": request.getfixturevalue(backbone)}
    engine, trainable = engine_with(toy_settings | chosen | changes)
    maps = np.stack(
        list(heat.heat_maps(engine, trainable, PIXELS[[0, 0, 1, 2, 0]], [0, 1, 0, 0, 0]))
    )
    assert maps.shape == (5, 16, 16) and maps.min() >= 0 and (maps.max(axis=(1, 2)) == 1).all()
    np.testing.assert_allclose(maps[4], maps[0], atol=1e-3)
    assert min(np.abs(maps[1] - maps[0]).max(), np.abs(maps[2] - maps[0]).max()) > 0.05


def test_the_nearest_training_images_and_the_files(finished_run, toy_settings, tmp_path, refused):
    model, output = pib_jax.load(finished_run), tmp_path / "why"
    train, labels = toys.listed(toy_settings["data.source"], "train800")
    paths = [toys.listed(toy_settings["data.source"], "test")[0][0], train[7]]
    found = model.explain(paths, toys.CLASSES[2], nearest=4, output=output)
    far = cosine_distances(model.embed(paths), model.embed(train))
    for one, row, chances in zip(found, far, model.predict_proba(paths), strict=True):
        np.testing.assert_allclose([n.distance for n in one.nearest], np.sort(row)[:4], atol=1e-3)
        assert (one.explained, one.probability) == (toys.CLASSES[2], pytest.approx(chances[2]))
    assert found[1].nearest[0][:2] == (str(train[7]), toys.CLASSES[labels[7]])
    assert len(list((output / "heat_maps").iterdir())) == 2

    (broken := tmp_path / "broken.png").write_text("no image")
    assert "1 of 2 files" in refused(
        "explain", finished_run, broken, paths[1], f"--output={output}"
    )
    (row,) = csv.DictReader((output / "explanations.csv").read_text().splitlines())
    assert row["path"] == row["nearest_1"] == train[7].name and row["explained"] == row["label"]
    assert list((output / "heat_maps").iterdir()) == [output / row["heat_map"]]
    assert Image.open(output / row["heat_map"]).size == (448, 448)

    command = ("explain", finished_run, paths[0], f"--output={output}")
    assert "class" in refused(*command, "--label=purple")
    assert "up to 500" in refused(*command[:2], *[paths[0]] * 501, command[3])
    (output / row["heat_map"]).write_bytes(b"with an arrow")
    assert "001.png was edited" in refused(*command)


def test_a_training_image_is_shown_only_if_it_is_still_the_same(toy_settings, own_data, tmp_path):
    assert main(toys.flags(toy_settings | {"data.source": own_data}, tmp_path / "run")) == 0
    run, (first, second, *_) = (
        pib_jax.load(tmp_path / "run")._run,
        toys.listed(own_data, "train800")[0],
    )
    pixels, data = np.asarray(Image.open(first)), run.dataset()
    moved = run.dataset(str(shutil.copytree(own_data, tmp_path / "moved")))
    assert moved.fingerprint == data.fingerprint
    shutil.copy(second, first)
    assert run.pictures()(str(first)) is None and run.pictures()(str(second)) is not None
    np.testing.assert_array_equal(run.pictures(moved)(str(first)), pixels)


def test_an_architecture_that_records_no_values_is_refused(finished_run, monkeypatch):
    model = pib_jax.load(finished_run)
    monkeypatch.setattr(type(model._run.engine.model), "built_in", False)
    assert model.explain(PIXELS[0])[0].path is None
    monkeypatch.setattr(type(model._run.engine.model), "record", lambda *_: (None, [{}]))
    with pytest.raises(pib_jax.UserError, match="ViT or a Swin"):
        model.explain(PIXELS[0])


@pytest.mark.heavy
def test_the_page_keeps_names_as_text(finished_run, tmp_path):
    Image.new("RGB", (20, 20)).save(path := tmp_path / "<script>alert(1).png")
    pib_jax.load(finished_run).explain(path, output=tmp_path / "why")
    with viewers.browse(tmp_path / "why" / "explanations.html") as page:
        assert "<script>alert(1)" in page.inner_text("h2") and page.locator("img").count() == 5
        assert "foreign" in page.inner_text(".warning")
