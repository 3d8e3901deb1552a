"""What `tuned` adds: Muon, shifts, fewer blocks, a solved head, and the probe as a candidate."""

import json
import shutil

import jax
import numpy as np
import onnxruntime
import optax
import pytest
import toys
from PIL import Image

import pib_jax
from pib_jax.engine.model import Engine, Predictions
from pib_jax.errors import DivergedError
from pib_jax.evaluation.foreign import Viewer
from pib_jax.main import main
from pib_jax.pipeline.request import run_config
from pib_jax.pipeline.restore import restore
from pib_jax.pipeline.scoring import evaluate
from pib_jax.train import crops, stacks
from pib_jax.train.muon import muon


def test_muon_matches_that_of_optax():
    rng, shapes = np.random.default_rng(0), [(12, 3), (3, 12), (3, 20), (12, 3), (6, 6), (5,)]

    def draw():
        return [rng.normal(size=shape).astype(np.float32) for shape in shapes]

    weights, gradients = draw(), [draw() for _ in range(3)]
    theirs = optax.contrib.muon(0.1, beta=0.0, weight_decay=0.01, consistent_rms=0.2)
    theirs = optax.chain(optax.trace(0.9, nesterov=True), theirs)

    def after(rule, part, form=list):
        now = form(weights[part])
        state, update = rule.init(now), jax.jit(rule.update)
        for one in gradients:
            updates, state = update(form(one[part]), state, now)
            now = optax.apply_updates(now, updates)
        return stacks.plain(now)

    expected = after(theirs, slice(5)) + after(optax.adamw(0.1, weight_decay=0.01), slice(5, 6))
    ours = after(muon(0.1, 0.9, 0.01), slice(6), lambda tree: stacks.Stacks.of(tree, np.stack))
    toys.assert_trees_close(ours, expected, atol=1e-5)


@pytest.mark.parametrize("size", [1e-7, 1.0, 1e7])
def test_muon_evens_out_a_gradient_of_very_unequal_directions(size):
    """The iteration acts on each singular value alone, so float64 gives the answer."""
    rng, values = np.random.default_rng(0), np.array([1, 0.3, 0.03, 3e-3, 1e-3, 1e-4, 1e-6, 0])
    left, right = (np.linalg.qr(rng.normal(size=(side, 8)))[0] for side in (8, 400))
    gradient, rule = [np.float32(size * left * values @ right.T)[None]], muon(1.0, 0.0, 0.0)
    (found,), _ = jax.jit(rule.update)(gradient, rule.init(gradient), gradient)
    values /= np.linalg.norm(values)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    expected = -0.2 * 400**0.5 * left * values @ right.T
    assert np.linalg.norm(found[0] - expected) < 0.01 * np.linalg.norm(expected)


def test_a_shift_is_a_crop_of_the_image_with_its_edges_repeated():
    image = np.random.default_rng(0).integers(0, 256, (9, 9, 3), np.uint8)
    padded = np.pad(image, ((2, 2), (2, 2), (0, 0)), "edge")
    wanted = {padded[y : y + 9, x : x + 9].tobytes() for y in range(5) for x in range(5)}
    keys = jax.random.split(jax.random.key(0), 300)
    moved = np.asarray(crops.shifted(np.stack([image] * 300), keys, 2))
    assert {one.tobytes() for one in moved} == wanted


def fit(settings, workdir, **more):
    settings = settings | more
    return pib_jax.fit(settings.pop("data.source"), workdir=workdir, **settings)


@pytest.mark.heavy
def test_shifts_reach_a_head_that_would_train_on_kept_features(toy_settings, tmp_path):
    plain = toy_settings | {"method": "linear", "data.augment": "none"}
    for name, shift in (("still", 0.0), ("moved", 0.2)):
        fit(plain, tmp_path / name, shift=shift)
    still, moved = (toys.history(tmp_path / name)[-1]["task_loss"] for name in ("still", "moved"))
    assert abs(still - moved) > 1e-3


def exported(model, folder, pixels):
    session = onnxruntime.InferenceSession(model.export(folder, "onnx") / "model.onnx")
    return session.run(None, {session.get_inputs()[0].name: pixels})[0]


@pytest.fixture
def pixels(toy_settings):
    return np.stack(
        [Image.open(p) for p in toys.listed(toy_settings["data.source"], "test")[0][:8]]
    )


def test_the_first_blocks_are_a_backbone_that_has_only_those(toy_settings, tmp_path, pixels):
    weights = {k: v for k, v in toys.vit_weights().items() if not k.startswith("blocks.1")}
    short = str(toys.write_checkpoint(tmp_path / "short", weights))
    fit(toy_settings | {"model.backbone": short}, tmp_path / "theirs")
    fit(toy_settings, tmp_path / "ours", blocks=1)
    assert toys.history(tmp_path / "ours") == toys.history(tmp_path / "theirs")
    ours, theirs = pib_jax.load(tmp_path / "ours"), pib_jax.load(tmp_path / "theirs")
    expected = theirs.predict_proba(pixels)
    np.testing.assert_allclose(exported(ours, tmp_path / "out", pixels), expected, atol=1e-4)
    assert "first 1 blocks" in (tmp_path / "out" / "README.md").read_text()
    assert fit(toy_settings, tmp_path / "next", init_from=str(ours.workdir)).result["blocks"] == 1
    with pytest.raises(pib_jax.UserError, match="uses 1 blocks"):
        fit(toy_settings, tmp_path / "other", init_from=str(ours.workdir), blocks=0)
    assert (
        "block1"
        not in pib_jax.pretrained(
            toy_settings["model.backbone"], blocks=1, image_size=16
        ).variables["params"]
    )


SOLVED = {"train.solve_head": True, "train.select": "last"}


def test_a_solved_head_is_a_probe_on_the_tuned_features(toy_settings, tmp_path):
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    for name, solve in (("plain", False), ("solved", True)):
        fit(toy_settings | SOLVED, tmp_path / name, solve_head=solve)
    plain, solved = restore(tmp_path / "plain"), restore(tmp_path / "solved")
    toys.assert_trees_close(plain.trainable["prompts"], solved.trainable["prompts"], atol=0)
    train = plain.dataset().splits["train"]
    batches = solved.loading.batches(train, "")
    found, features, labels = solved.engine.predict_all(solved.trainable, batches)
    rows = StandardScaler().fit_transform(features)
    penalty = {"alpha": 1 / 0.006} if "alpha" in LogisticRegression().get_params() else {"C": 0.006}
    probe = LogisticRegression(**penalty).fit(rows, labels).decision_function(rows)
    np.testing.assert_allclose(found, probe, atol=0.002)
    assert solved.result["val_accuracy"] == toys.history(tmp_path / "solved")[-1]["val_accuracy"]
    assert evaluate(solved, solved.dataset(), "val")["accuracy"] == solved.result["val_accuracy"]


def test_features_that_cannot_be_solved_for_end_as_divergence(toy_settings, tmp_path, monkeypatch):
    spoilt = Predictions(np.zeros((2, 3)), np.full((2, 4), np.inf), np.arange(2))
    monkeypatch.setattr(Engine, "predict", lambda *_: iter([spoilt]))
    with pytest.raises(DivergedError, match="the features stopped being finite"):
        fit(toy_settings | SOLVED, tmp_path, validate="end")


@pytest.mark.parametrize(
    ("settings", "rate"),
    [
        ({}, 0.2),
        ({"model.peft": ()}, 1.0),
        ({"method": "vpt_shallow"}, 1.0),
        ({"model.peft": (), "train.rate_scale.prompts": 0.5}, 0.5),
    ],
)
def test_prompts_are_slowed_only_beside_other_modules(settings, rate):
    config = run_config({"data.source": "demo/digits", "recipe": "tuned"} | settings)
    assert config.train.rate_scale.prompts == rate


def test_blocks_that_cannot_be_had_are_refused(toy_settings, swin, tmp_path, refused):
    assert "has 2 blocks" in refused(*toys.flags(toy_settings | {"model.blocks": 3}, tmp_path))
    other = toy_settings | {"model.blocks": 1, "model.backbone": swin}
    assert "only a ViT" in refused(*toys.flags(other, tmp_path))


CANDIDATE = {"train.probe": True, "train.keep_probe": True, "train.select": "last"}


@pytest.fixture(scope="module")
def beaten(toy_settings, tmp_path_factory):
    """A run that learns nothing."""
    settings = toy_settings | CANDIDATE | {"train.learning_rate": 0.0}
    workdir = tmp_path_factory.mktemp("beaten") / "run"
    assert main(toys.flags(settings, workdir)) == 0
    return settings, workdir


def test_a_run_that_trails_its_probe_becomes_that_probe(beaten, toy_settings, tmp_path, pixels):
    model, probe = pib_jax.load(beaten[1]), fit(toy_settings, tmp_path / "probe", probe_only=True)
    for name in ("val_accuracy", "test_accuracy", "temperature", "trainable_parameters"):
        assert model.result[name] == pytest.approx(probe.result[name], rel=1e-4)
    assert model.result["beaten_val_accuracy"] == toys.history(beaten[1])[-1]["val_accuracy"]
    expected = probe.predict_proba(pixels)
    np.testing.assert_allclose(model.predict_proba(pixels), expected, atol=1e-4)
    np.testing.assert_allclose(exported(model, tmp_path / "out", pixels), expected, atol=1e-4)
    assert json.loads((tmp_path / "out" / "model.json").read_text())["method"] == "linear"


@pytest.mark.heavy
def test_what_starts_from_such_a_run_gets_the_probe(beaten, toy_settings, tmp_path, capsys):
    settings, workdir = beaten
    assert main(toys.flags(settings, workdir)) == 0
    assert "the linear probe, because tuning scored less" in capsys.readouterr().out
    assert main(["refit", str(workdir), f"--workdir={tmp_path / 'refit'}"]) == 0
    assert toys.result(tmp_path / "refit")["method"] == "linear"
    frozen = {"method": "linear", "train.learning_rate": 0.0, "train.init_from": str(workdir)}
    again = fit(toy_settings | frozen, tmp_path / "next").result
    assert again["test_accuracy"] == toys.result(workdir)["test_accuracy"]
    model = pib_jax.load(workdir)
    model.diagnose(tmp_path / "seen", images=16, robustness_images=0)
    assert "pib_routed" not in (tmp_path / "seen" / "layers.csv").read_text()


@pytest.mark.parametrize("damage", ["missing", "damaged"])
def test_a_lost_probe_is_named_and_can_be_fitted_again(beaten, tmp_path, refused, damage):
    run = shutil.copytree(beaten[1], tmp_path / "run")
    file = run / "probe.safetensors"
    file.unlink() if damage == "missing" else file.write_bytes(b"?")
    assert f"probe.safetensors is {damage}" in refused("evaluate", run)
    for path in (file, run / "result.json"):
        path.unlink(missing_ok=True)
    assert fit(beaten[0], run).result["test_accuracy"] == toys.result(beaten[1])["test_accuracy"]


def test_a_probe_as_the_model_sees_each_image_once(toy_settings, tmp_path, monkeypatch):
    seen, predict = [], Engine.predict

    def counted(*given):
        for rows in predict(*given):
            seen.append(len(rows.labels))
            yield rows

    monkeypatch.setattr(Engine, "predict", counted)
    settings = toy_settings | {"train.probe_only": True, "train.feature_bank": 10}
    once = fit(settings, tmp_path / "once")
    assert sum(seen) == sum(once.result["data"]["images"][s] for s in ("train", "val", "test"))
    make = Viewer.__init__
    monkeypatch.setattr(Viewer, "__init__", lambda *a, **k: make(*a, **k | {"known": {}}))
    again = fit(settings, tmp_path / "again")
    for name in ("val_accuracy", "test_accuracy", "temperature"):
        assert once.result[name] == pytest.approx(again.result[name], rel=1e-3)
    ours, theirs = (restore(tmp_path / name).predictor for name in ("once", "again"))
    assert ours.detector.limit == pytest.approx(theirs.detector.limit, abs=1e-4)
    assert ours.bank.least_contrast == theirs.bank.least_contrast
    np.testing.assert_array_equal(ours.bank.names, theirs.bank.names)
    np.testing.assert_allclose(ours.bank.features, theirs.bank.features, atol=1e-3)
