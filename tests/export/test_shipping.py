"""What an export decides, what it claims, and what it must not give away."""

import getpass
import json
import shutil
import sys

import jax
import numpy as np
import onnx
import pytest
import toys

import pib_jax
from pib_jax.export import classify, int8
from pib_jax.main import main

RED = toys.CLASSES[0]
PLAIN = np.stack([np.full((16, 16, 3), shade, np.uint8) for shade in (0, 255, (200, 0, 0))])


@pytest.fixture(scope="module")
def shipped(finished_run, tmp_path_factory):
    """A model for which red is good, and its export."""
    top = tmp_path_factory.mktemp("shipped")
    model = pib_jax.load(shutil.copytree(finished_run, top / "run"))
    model.threshold(0.7, all_but=RED, foreign=0.4)
    return model, model.export(top / "model", ["onnx", "onnx_int8", "stablehlo"], int8_tolerance=9)


def test_the_graph_only_casts_its_uint8_input_as_tensorrt_requires(shipped):
    nodes = onnx.load(shipped[1] / "model.onnx").graph.node
    assert [node.op_type for node in nodes if "image" in node.input] == ["Cast"]


def test_no_foreign_image_passes_as_good_by_any_route(shipped, toy_settings):
    model, folder = shipped
    own = model.preprocess(toys.listed(toy_settings["data.source"], "test")[0][:60])
    found = model.classify(pixels := np.concatenate([PLAIN, own]))
    looks_good = model.predict_proba(pixels).argmax(axis=1) == 0
    marked = np.array([one.foreign for one in found])
    assert marked[:3].all() and (marked & looks_good)[:3].any() and (marked & looks_good)[3:].any()
    assert {one.foreign for one in found if one.label == RED} == {False}
    program = jax.export.deserialize(bytearray((folder / "model.stablehlo").read_bytes()))
    for outputs in (classify.Classifier(folder).run(pixels), program.call(pixels)):
        assert [model.classes[label] for label in outputs["label"]] == [o.label for o in found]
        assert outputs["foreign"].tolist() == [one.foreign for one in found]
        np.testing.assert_allclose(outputs["distance"], [o.distance for o in found], atol=1e-5)
    small = classify.Classifier(folder, int8=True).run(PLAIN)
    assert small["foreign"].all() and small["label"].all()
    assert json.loads((folder / "model.json").read_text())["output"]["name"] == "label"


@pytest.mark.parametrize("flag", ["of", "all_but"])
def test_a_blank_frame_is_caught_even_without_a_limit(own_run, tmp_path, flag):
    (own_run / "features.npz").unlink()
    name = toys.CLASSES[1] if flag == "of" else RED
    (model := pib_jax.load(own_run)).threshold(0.5, confidence=0.5, **{flag: name})
    labels = classify.Classifier(model.export(tmp_path, "onnx")).run(PLAIN)["label"]
    assert [model.classes[label] for label in labels] == model.predict(PLAIN)
    assert [label == name for label in model.predict(PLAIN)] == [flag == "of"] * 3


def test_no_constant_of_a_graph_is_a_training_images_features(shipped, toy_settings):
    model, folder = shipped
    features = model.embed(toys.listed(toy_settings["data.source"], "train800")[0])
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    apart = np.median(np.sort(1 - features @ features.T)[:, 1])  # From its nearest.
    for file in ("model.onnx", "model.int8.onnx"):
        for constant in onnx.load(folder / file).graph.initializer:
            array = np.atleast_2d(onnx.numpy_helper.to_array(constant))
            for rows in (one for one in (array, array.T) if one.shape[1:] == features.shape[1:]):
                rows = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-9)
                assert (1 - features @ rows.T).min() > apart / 10


def test_no_file_names_a_path_a_user_or_an_image(shipped, tmp_path_factory):
    secrets = tmp_path_factory.getbasetemp(), toys.ROOT, sys.prefix, f"/{getpass.getuser()}/"
    for file in shipped[1].iterdir():
        content = file.read_bytes()
        assert not [one for one in (*secrets, "train800_") if str(one).encode() in content], file


def test_the_card_leads_with_the_score_on_new_images(toy_settings, own_data, tmp_path):
    for number in range(30):
        shutil.copy(*(own_data / f"images/{s}_{number}.png" for s in ("train800", "test")))
    settings = toy_settings | {"data.source": own_data, "train.probe_only": True}
    assert main(toys.flags(settings, tmp_path / "run")) == 0
    model, (paths, labels) = pib_jax.load(tmp_path / "run"), toys.listed(own_data, "test")
    fair = 100 * np.mean(model.predict_proba(paths[30:]).argmax(axis=1) == labels[30:])
    folder = model.export(tmp_path / "model", "onnx")
    headline = json.loads((folder / "model.json").read_text())["headline"]
    assert headline["value"] == pytest.approx(fair) and "copies" in headline["cautions"][0]
    scores = (folder / "README.md").read_text().split("## Scores\n\n")[1]
    assert scores.startswith(f"Accuracy {fair:.2f}% on 173 ") and "copies" in scores


@pytest.mark.parametrize("kind", ["label", "foreign", "probabilities"])
def test_int8_may_not_change_answers_even_if_the_score_stays(shipped, monkeypatch, kind):
    run = shipped[0]._run
    images = int8.sample(run, run.dataset())
    labels = images.source.labels
    before = {"label": labels + 1, "foreign": labels == 0, "probabilities": np.eye(3)[labels]}
    before["label"] %= 3  # Always wrong, so no change can cost accuracy.
    after = before | {kind: np.concatenate([before[kind][29::-1], before[kind][30:]])}
    monkeypatch.setattr(int8, "_answers", lambda *_: (before, after))
    with pytest.raises(pib_jax.RunError, match=r"of 216 [\w ]+ change"):
        int8.check(run, None, None, images, 2.0)


def test_a_point_that_is_no_better_than_guessing_needs_insisting(
    toy_settings, own_data, tmp_path, refused
):
    """The validation labels are wrong, and the test labels right: those must not decide."""
    names = (line.split()[0] for line in (own_data / "val200.txt").read_text().splitlines())
    lines = (f"{name} {(number + 1) % 3}\n" for number, name in enumerate(names))
    (own_data / "val200.txt").write_text("".join(lines))
    settings = toy_settings | {"data.source": own_data, "train.probe_only": True}
    run = tmp_path / "run"
    assert main(toys.flags(settings, run)) == 0
    command = ["threshold", str(run), "--recall=0.7", f"--all_but={RED}"]
    assert "takes 100% false alarms" in refused(*command)
    assert pib_jax.load(run).threshold()["operating_point"] is None
    assert main([*command, "--force"]) == 0 and pib_jax.load(run).threshold()["operating_point"]
