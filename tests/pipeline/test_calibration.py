"""A run's temperature and thresholds are its own, come from enough images, and are not lost."""

import json
import shutil
import tarfile

import numpy as np
import pytest
import toys

import pib_jax
from pib_jax.export.description import describe
from pib_jax.main import main
from pib_jax.pipeline.restore import restore
from pib_jax.store.run_folder import RunFolder

RED = toys.CLASSES[0]
BLACK = np.zeros((1, 16, 16, 3), np.uint8)
PROBE = {"train.probe_only": True}


@pytest.fixture(scope="module")
def probe_run(toy_settings, tmp_path_factory):
    run = tmp_path_factory.mktemp("probe")
    assert main(toys.flags(toy_settings | PROBE, run)) == 0
    return run


@pytest.fixture
def released(tmp_path):
    with tarfile.open(toys.ROOT / "tests/released/9d0f3a7/stored.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    pib_jax.extend.load(toys.ROOT / "tests/released/fcf04bd/tiny.py")
    return tmp_path / "whole"


@pytest.mark.parametrize("trouble", ["two images", "copies of training images"])
def test_too_few_new_validation_images_set_nothing(toy_settings, own_data, tmp_path, trouble):
    lines = (own_data / "val200.txt").read_text().splitlines(keepends=True)
    if trouble == "two images":
        (own_data / "val200.txt").write_text("".join(lines[:2]))
    for number in range(2, len(lines) * (trouble != "two images")):
        shutil.copy(*(own_data / f"images/{s}_{number}.png" for s in ("train800", "val200")))
    assert main(toys.flags(toy_settings | PROBE | {"data.source": own_data}, tmp_path / "run")) == 0
    model = pib_jax.load(tmp_path / "run")
    assert model.result["temperature"] == 1 and model.classify(BLACK)[0].foreign is None
    with pytest.raises(pib_jax.UserError, match="takes 10 training images and as many"):
        model.threshold(foreign=0.05)
    with pytest.raises(pib_jax.UserError, match="and there are 1"):
        model.threshold(0.6, of=RED)


def test_a_tuned_refit_without_folds_has_nothing_of_its_sources(own_run, tmp_path, refused):
    (source := pib_jax.load(own_run)).threshold(0.7, all_but=RED)
    model, nothing = (
        source.refit(tmp_path / "final", cross_validate=0),
        {"foreign": None, "operating_point": None},
    )
    assert model.result["temperature"] == 1 != source.result["temperature"]
    assert model.threshold() == nothing and "is not calibrated" in repr(model)
    assert "it is a refit" in model._run.lacks()
    for flags in (["--foreign=0.1"], ["--recall=0.5", f"--of={RED}"]):
        assert "none is left to set a threshold on" in refused("threshold", model.workdir, *flags)
    folder = model.export(tmp_path / "model", "onnx")
    card = json.loads((folder / "model.json").read_text())
    assert (card["temperature"], card["thresholds"]) == (1, nothing)
    assert "not calibrated" in (folder / "README.md").read_text()


def test_a_refit_of_a_probe_sets_its_own_limit(probe_run, tmp_path, refused):
    source = pib_jax.load(probe_run)
    model = source.refit(tmp_path / "final", cross_validate=0)
    limit = model.threshold()["foreign"]
    assert limit["distance"] != source.threshold()["foreign"]["distance"]
    assert (limit["val_images"], limit["weights"]) == (264, model.result["model"]["sha256"])
    assert model.threshold(foreign=0.3)["foreign"]["distance"] < limit["distance"]
    assert "is a refit" in refused("threshold", model.workdir, "--recall=0.5", f"--of={RED}")


def test_what_was_set_since_a_model_was_opened_is_kept(own_run):
    first, second, third = (pib_jax.load(own_run) for _ in range(3))
    point = first.threshold(0.7, all_but=RED)["operating_point"]
    both = second.threshold(foreign=0.4)
    assert both["operating_point"]["log_odds"] == point["log_odds"]
    alarms = [one["cost"]["false_alarms"]["percent"] for one in (point, both["operating_point"])]
    assert alarms[0] < alarms[1]  # More images are foreign now, and those are caught.
    assert third.threshold() == both
    assert first.threshold(clear=True) == both | {"operating_point": None}


@pytest.mark.parametrize("bank", [5000, 0])
def test_a_run_that_lost_its_result_keeps_its_thresholds(toy_settings, tmp_path, bank):
    command = toys.flags(toy_settings | PROBE | {"train.feature_bank": bank}, tmp_path)
    assert main(command) == 0
    before = pib_jax.load(tmp_path).threshold(0.7, all_but=RED, foreign=0.4)
    (tmp_path / "result.json").unlink()
    assert main(command) == 0
    assert (model := pib_jax.load(tmp_path)).threshold() == before
    assert model.classify(BLACK)[0].foreign


def test_another_runs_files_are_refused_by_name(own_run, probe_run, released, refused):
    model = pib_jax.load(own_run)
    for name, other in (
        ("features.npz", probe_run),
        ("features.npz", released / "tuned"),
        ("thresholds.json", probe_run),
    ):
        own = (own_run / name).read_bytes()
        shutil.copy(other / name, own_run)
        for command in (["evaluate", own_run], ["threshold", own_run]):
            assert name in (message := refused(*command)) and "another run's" in message
        (own_run / name).write_bytes(own)
    shutil.copy(released / "refit" / "features.npz", released / "tuned")
    assert "features.npz is another run's" in refused("threshold", released / "tuned")
    shutil.copytree(probe_run, own_run, dirs_exist_ok=True)
    with pytest.raises(pib_jax.UserError, match="now holds another model"):
        model.threshold(clear=True)


def test_thresholds_do_not_outlive_their_weights(probe_run, toy_settings, tmp_path, capsys):
    folder = RunFolder(shutil.copytree(probe_run, tmp_path / "run"))
    thresholds = pib_jax.load(folder.path).threshold(0.7, all_but=RED)
    thresholds["operating_point"]["weights"] = "those of an earlier try"
    folder.save_thresholds(thresholds)
    (folder.path / "result.json").unlink()
    assert main(toys.flags(toy_settings | PROBE, folder.path)) == 0
    assert "no longer hold" in capsys.readouterr().err
    assert folder.thresholds() == RunFolder(probe_run).thresholds()


@pytest.mark.parametrize("value", [0, -1, float("nan"), float("inf")])
def test_an_impossible_temperature_is_refused(released, value):
    path = released / "tuned" / "result.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"temperature": value}))
    with pytest.raises(pib_jax.UserError, match=f"result.json is damaged.*temperature is {value}"):
        pib_jax.load(path.parent)


def test_a_stored_runs_mark_is_fitted_again_and_can_be_stored(released):
    photos, model = released.parent / "photos", pib_jax.load(run := released / "tuned")
    noise = (np.arange(16 * 16 * 3) * 7 % 251).astype(np.uint8).reshape(16, 16, 3)
    assert all(one.foreign for one in model.classify([noise, BLACK[0]]))
    assert model.evaluate(photos)["foreign"]["percent"] <= 100 / 12  # What it promised.
    before = model.threshold()
    assert before["operating_point"]["name"] == "dent"
    assert main(["threshold", str(run), "--clear"]) == 0
    assert pib_jax.load(run).threshold() == before | {"operating_point": None}
    assert RunFolder(run).bank().summary


def test_a_stored_refit_applies_nothing_that_it_borrowed(released):
    tuned, probe = (pib_jax.load(released / name) for name in ("refit", "refit_of_probe"))
    assert tuned.threshold() == {"foreign": None, "operating_point": None}
    assert tuned._run.temperature == probe._run.temperature == 1
    limit = probe.threshold()["foreign"]
    assert limit["weights"] == probe._run.predictor.viewer.digest and limit["val_images"] > 11


def test_weights_without_a_digest_must_earn_their_score_again(released, tmp_path):
    run = restore(released / "kept_probe", {"data.source": str(tmp_path / "photos")})
    assert "no digest" not in str(describe(run))
    head = {name: 0 * array for name, array in run.trainable["head"].items()}
    with pytest.raises(pib_jax.UserError, match=r"probe\.safetensors is damaged: the model scores"):
        describe(run.with_predictor(trainable={"head": head}))
    shutil.rmtree(tmp_path / "photos")
    assert "no digest" in describe(run)["headline"]["cautions"][-1]
