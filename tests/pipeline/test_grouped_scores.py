"""A run's score counts groups, and names what flatters it."""

import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import toys
from data import shots
from PIL import Image
from scipy import stats

import pib_jax
from pib_jax.data.catalog import open_dataset
from pib_jax.main import main
from pib_jax.store.run_folder import RunFolder
from pib_jax.targets import rates
from pib_jax.targets.classification import mcnemar


def wilson(right, total):
    return [100 * end for end in stats.binomtest(right, total).proportion_ci(method="wilson")]


def test_repeating_every_image_does_not_narrow_the_interval():
    right, groups = np.arange(40) < 30, np.arange(40)
    assert rates.interval(right.repeat(4), groups.repeat(4)) == pytest.approx(wilson(30, 40))
    assert rates.interval(right, groups) == rates.interval(right, None)
    rival = np.arange(40) < 24
    wins, losses, p_value = mcnemar(right.repeat(4), rival.repeat(4), groups.repeat(4))
    assert (wins, losses, p_value) == (6, 0, pytest.approx(2 / 2**6))


def test_the_interval_covers_the_truth_with_groups_of_unequal_size():
    rng = np.random.default_rng(0)
    groups = np.arange(60).repeat(rng.geometric(0.2, 60))
    ends = np.array([rates.interval((rng.random(60) < 0.7)[groups], groups) for _ in range(300)])
    assert ((ends[:, 0] < 70) & (ends[:, 1] > 70)).mean() > 0.92


def train(toy_settings, source, run, **more):
    settings = toy_settings | {"data.source": source, "train.report": True} | more
    assert main(toys.flags(settings, run)) == 0
    return toys.result(run)


def test_a_run_on_bursts(toy_settings, tmp_path, capsys):
    photos, run = shots.write_bursts(tmp_path / "photos"), tmp_path / "run"
    result = train(toy_settings, photos, run)
    assert (result["test_images"], result["test_groups"], result["overlaps"]) == (12, 4, [])
    assert result["test_interval"] == pytest.approx(wilson(round(result["test_accuracy"] / 25), 4))
    assert "counting 4 groups" in capsys.readouterr().out
    assert "counting 4 groups" in (run / "report.html").read_text()
    assert main(["evaluate", str(run), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["interval"] == result["test_interval"]


def test_a_given_split_that_leaks_is_reported_with_the_score(toy_settings, tmp_path, capsys):
    photos = shots.write_bursts(tmp_path / "photos/train", shots=2).parent
    for split, scenes in (("val", range(4)), ("test", range(4, 10))):
        for number in scenes:
            (folder := photos / split / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
            shutil.move(photos / "train" / folder.name / f"{number}_0.png", folder)
    shots.scene(99).save(photos / "test/a/new.png")
    result = train(toy_settings, photos, tmp_path / "run")
    assert [(one["split"], one["images"]) for one in result["overlaps"]] == [
        ("val", 4),
        ("test", 6),
    ]
    for shown in (capsys.readouterr().out, (tmp_path / "run/report.html").read_text()):
        shown = " ".join(shown.split())
        assert "4 validation image(s) are copies or near-copies of training images" in shown
        assert f"Accuracy {result['overlaps'][1]['rest_accuracy']:.2f}% on 1 test images" in shown
    assert main(["evaluate", str(tmp_path / "run")]) == 0
    assert "6 test image(s) are copies" in capsys.readouterr().out


def test_check_lists_the_images_as_a_run_would(toy_settings, tmp_path):
    photos = shots.write_bursts(tmp_path / "photos")
    (photos / "unlabelled").mkdir()
    shots.scene(99).save(photos / "unlabelled/new.png")
    for _ in range(2):  # Its own table is no table of labels.
        assert main(["check", str(photos), "--split_seed=3", f"--output={photos}"]) == 0
    train(
        toy_settings, photos, tmp_path / "run", **{"data.split_seed": 3, "data.cross_validate": 5}
    )
    with (photos / "images.csv").open(encoding="utf-8-sig") as file:
        *rows, left_out = csv.DictReader(file)
    names = ["path", "label", "split", "group", "fold"]
    stored = pq.read_table(tmp_path / "run/images.parquet", columns=names).to_pylist()
    assert rows == [
        row | {"group": str(row["group"]), "fold": str(row["fold"]), "left_out": "", "root": "."}
        for row in stored
    ]
    assert (left_out["path"], left_out["label"]) == ("unlabelled/new.png", "")
    assert "unlabelled" in left_out["left_out"]
    # It is a table that trains, from any folder, on the same split.
    assert main(["check", str(photos), "--split_seed=3", f"--output={tmp_path / 'out'}"]) == 0
    again = open_dataset(str(tmp_path / "out/images.csv"), val_fraction=0)
    assert again.fingerprint == toys.result(tmp_path / "run")["data"]["fingerprint"]


def test_a_run_with_too_few_groups_has_no_score_and_says_why(toy_settings, tmp_path, capsys):
    photos = shots.write_bursts(tmp_path / "photos")
    result = train(toy_settings, photos, tmp_path / "run", **{"data.group": "^."})
    assert (result["test_accuracy"], result["val_accuracy"]) == (None, None)
    assert "they form only 2 group(s)" in " ".join(capsys.readouterr().out.split())


def test_the_range_of_a_sensor_reaches_predictions_and_the_export(toy_settings, tmp_path):
    """The oracle is the same image, saved with eight bits."""
    photos = toys.write_folders(tmp_path / "photos", {"a": 20, "b": 20})
    eight_bits = shutil.copytree(photos, tmp_path / "eight_bits")
    for plain in list(eight_bits.rglob("*.png")):
        (grey := Image.open(plain).convert("L")).save(plain)
        path = photos / plain.relative_to(eight_bits)
        Image.fromarray(np.rint(np.asarray(grey) * (1023 / 255)).astype(np.uint16)).save(path)
    assert not train(toy_settings, photos, tmp_path / "run")["data_warnings"]
    assert RunFolder(tmp_path / "run").settings()["data.pixel_range"] == (0, 1023)
    assert (
        main(
            toys.flags(
                toy_settings | {"data.source": photos, "train.report": True}, tmp_path / "run"
            )
        )
        == 0
    )
    model = pib_jax.load(tmp_path / "run")
    expected = model.predict_proba([plain])[0]
    deep = [path, Image.open(path), np.asarray(Image.open(path))]
    np.testing.assert_allclose(model.predict_proba(deep), [expected] * 3, atol=1e-6)
    losses = (model.evaluate([image], ["b"])["loss"] for image in (plain, path))
    assert next(losses) == pytest.approx(next(losses))
    other = shutil.copytree(photos, tmp_path / "other")
    assert model.evaluate(other)["loss"] == pytest.approx(model.evaluate(eight_bits)["loss"])
    script = model.export(tmp_path / "model", ["onnx"]) / "classify.py"
    output = subprocess.run([sys.executable, script, path], capture_output=True, text=True).stdout
    _, row = csv.reader(output.splitlines())
    np.testing.assert_allclose(np.float32(row[3:5]), expected, atol=1e-4)
