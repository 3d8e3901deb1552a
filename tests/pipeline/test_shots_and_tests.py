"""Few-shot training, and further test sets."""

import csv
import shutil

import numpy as np
import pytest
import toys

import pib_jax
from pib_jax.main import main
from pib_jax.pipeline.data import open_data
from pib_jax.pipeline.request import run_config


def test_shots_are_drawn_by_the_seed_and_larger_draws_hold_smaller(toy_settings, caplog):
    def drawn(shots, seed, split="train", **more):
        data = open_data(run_config(toy_settings | {"data.shots": shots, "seed": seed} | more))
        source = data.splits[split]
        assert data.sizes["test"] == 203 and len(data.contents[split]) == len(source)
        return {source.name(i) for i in range(len(source))}, np.bincount(source.labels).tolist()

    assert drawn(2, 0) == drawn(2, 0) and drawn(2, 0)[1] == drawn(2, 0, "trainval")[1] == [2, 2, 2]
    assert drawn(2, 0)[0] < drawn(5, 0)[0] and drawn(2, 0)[0] != drawn(2, 1)[0]
    assert drawn(2, 1, **{"data.folds": 3})[1] == [2, 2, 2] and not caplog.text
    assert drawn(17, 0)[1] == [16] * 3 and "3 class(es) have fewer" in caplog.text


@pytest.fixture
def two_classes(toy_settings, tmp_path):
    for number in (1, 2):
        (folder := tmp_path / "shifted" / "colours0" / toys.CLASSES[number]).mkdir(parents=True)
        for image in range(number, 203, 3):
            shutil.copy(f"{toy_settings['data.source']}/images/test_{image}.png", folder)
    return folder.parent


def test_another_test_set_is_scored_among_its_own_classes(
    toy_settings, two_classes, tmp_path, capsys
):
    name = f"{tmp_path}/shifted/{{task}}"
    two_classes = two_classes.rename(
        two_classes.with_name(toy_settings["data.source"].split("/")[-1])
    )
    settings = toy_settings | {
        "data.other_tests": name,
        "data.shots": 6,
        "train.learning_rate": 0.001,
    }
    assert main(toys.flags(settings, tmp_path / "run")) == 0
    assert "among its 2 classes" in capsys.readouterr().out
    model = pib_jax.load(tmp_path / "run")
    right = [
        model.predict_proba(two_classes / toys.CLASSES[label])[:, 1:].argmax(axis=1) + 1 == label
        for label in (1, 2)
    ]
    expected = pytest.approx(100 * np.concatenate(right).mean())
    assert model.result["other_tests"][name]["accuracy"] == expected
    assert model.result["data"]["images"]["train"] == 18
    limited = model.evaluate(two_classes, present_classes=True, report=tmp_path / "page.html")
    assert limited["accuracy"] == expected and [*limited["recall"]] == [*toys.CLASSES[1:]]
    assert model.evaluate(two_classes)["accuracy"] < limited["accuracy"]


def test_another_test_set_is_checked_before_training(toy_settings, two_classes, tmp_path, refused):
    (two_classes / "blue").rename(two_classes / "mauve")
    for source, message in ((two_classes, "mauve"), (tmp_path / "none", "does not exist")):
        settings = toy_settings | {"data.other_tests": source}
        assert message in refused(*toys.flags(settings, tmp_path / "run"))
    assert not (tmp_path / "run").exists()


def test_a_suite_checks_its_other_test_sets_at_once_and_marks_seen_images(
    toy_settings, two_classes, tmp_path, refused, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    settings = toy_settings | {"suite.seeds": 0, "suite.methods": "pib_routed"}
    command = ["suite", *toys.flags(settings, tmp_path / "suite")]
    assert "does not exist" in refused(*command, "--dry_run", "--config.data.other_tests=typo")
    shutil.copy(f"{toy_settings['data.source']}/images/train800_2.png", two_classes / "blue")
    assert main([*command, "--config.data.other_tests=shifted/colours0"]) == 0
    paper = (tmp_path / "suite" / "paper.tex").read_text()
    assert "1 test image(s) are among the model's training" in paper and str(tmp_path) not in paper
    (run,) = (tmp_path / "suite").glob("runs/*/*/final*")
    (test,) = toys.result(run)["other_tests"].values()
    assert (test["images"], test["headline"]["images"]) == (136, 135)
    assert f"| {test['headline']['value']:.2f} |" in (tmp_path / "suite" / "table.md").read_text()
    (row,) = csv.DictReader((tmp_path / "suite/results.csv").read_text("utf-8-sig").splitlines())
    (score,) = (float(cell) for name, cell in row.items() if name.startswith("score on "))
    assert score == pytest.approx(test["headline"]["value"], abs=0.005)
