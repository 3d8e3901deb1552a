"""A threshold that buys a recall: how it is chosen, what it costs, and who applies it."""

import dataclasses
import json

import numpy as np
import pytest
import toys
import viewers
from sklearn import metrics

import pib_jax
from pib_jax.evaluation import curves, operating_point
from pib_jax.evaluation.operating_point import Positives
from pib_jax.export import classify, int8
from pib_jax.main import main
from pib_jax.store.migrations import RUN_FORMAT
from pib_jax.targets import answers
from pib_jax.targets.classification import ClassScores, probabilities

RED, NAMES = toys.CLASSES[0], ("a", "b", "c")


def drawn(rng, count, spread=1.0):
    labels = rng.integers(3, size=count)
    return ClassScores(
        spread * (rng.normal(size=(count, 3)) + 1.5 * np.eye(3)[labels]), labels, 1.3
    )


@pytest.mark.parametrize("spread", [1.0, 15.0], ids=["unsure", "saturated"])
@pytest.mark.parametrize("all_but", [False, True])
def test_the_recall_holds_on_new_images_nine_times_in_ten(all_but, spread):
    rng, target, kept = np.random.default_rng(0), Positives(1, all_but), []
    new = drawn(rng, 20_000, spread)
    chances = np.float32(probabilities(new.logits, new.temperature))
    for _ in range(200):
        val = drawn(rng, 300, spread)
        misses = operating_point.check_enough(val.labels, None, target, 0.95, 0.9, NAMES)
        point = {
            "name": "b",
            "all_but": all_but,
            "log_odds": operating_point.choose(val, target, misses),
        }
        labels = answers.decide(chances, point, NAMES)
        kept.append(metrics.recall_score((new.labels == 1) != all_but, (labels == 1) != all_but))
    assert 0.87 <= np.mean(np.array(kept) >= 0.95) < 1 and np.mean(kept) < 0.985


def test_a_threshold_goes_to_the_middle_of_a_wide_gap():
    scores = ClassScores(np.array([[0, 5.0], [0, 7], [0, -1], [0, -3]]), np.array([1, 1, 0, 0]))
    assert operating_point.choose(scores, Positives(1, False), 0) == pytest.approx(2, abs=0.01)
    assert operating_point.choose(scores, Positives(0, True), 0) == pytest.approx(-2, abs=0.01)


def test_the_curve_matches_scikit_learn():
    scores = drawn(np.random.default_rng(1), 500)
    chances = probabilities(scores.logits, scores.temperature)[:, 2]
    expected = metrics.average_precision_score(scores.labels != 2, 1 - chances)
    assert curves.curve(scores, Positives(2, True))[2] == pytest.approx(expected)


@pytest.mark.parametrize("flag", ["of", "all_but"])
def test_predict_python_and_the_export_apply_it(
    own_run, toy_settings, tmp_path, table, capsys, flag
):
    paths, truth = toys.listed(toy_settings["data.source"], "test")
    plain = pib_jax.load(own_run).predict(paths)
    ask = ["threshold", str(own_run), "--recall=0.5", "--confidence=0.5", f"--{flag}={RED.upper()}"]
    assert main([*ask, "--json"]) == 0
    point, model = json.loads(capsys.readouterr().out)["operating_point"], pib_jax.load(own_run)
    labels, chances = np.array(model.predict(paths)), model.predict_proba(paths)
    assert labels.tolist() != plain
    reached = chances[:, 0] >= 1 / (1 + np.exp(-point["log_odds"]))
    marked = [one.foreign for one in model.classify(paths)]
    assert np.array_equal(labels == RED, np.where(marked, flag == "of", reached))
    wanted, flagged = (truth == 0) == (flag == "of"), (labels == RED) == (flag == "of")
    cost = {name: rate["percent"] / 100 for name, rate in point["cost"].items()}
    assert cost == pytest.approx(
        {
            "recall": metrics.recall_score(wanted, flagged),
            "precision": metrics.precision_score(wanted, flagged),
            "false_alarms": 1 - metrics.recall_score(~wanted, ~flagged),
            "accuracy": np.mean(labels == np.array(toys.CLASSES)[truth]),
        }
    )
    assert model.evaluate()["operating_point"] == point["cost"]

    rows = table("predict", own_run, *paths)
    assert [row["label"] for row in rows] == labels.tolist()
    for row, found in zip(rows, chances, strict=True):
        assert {row["label"], row["label_2"], row["label_3"]} == set(toys.CLASSES)
        assert float(row["confidence"]) == pytest.approx(
            found[toys.CLASSES.index(row["label"])], abs=1e-5
        )
    exported = classify.Classifier(model.export(tmp_path / "model", "onnx"))
    numbers = exported.run(model.preprocess(paths))["label"]
    assert [toys.CLASSES[number] for number in numbers] == labels.tolist()
    assert main(["threshold", str(own_run)]) == 0 == main(["evaluate", str(own_run)])
    shown = capsys.readouterr().out
    assert "False alarms" in shown and "At the operating point: recall" in shown
    assert model.threshold(clear=True)["operating_point"] is None
    assert model.predict(paths) == plain == pib_jax.load(own_run).predict(paths)


def test_bad_requests_change_nothing(own_run, refused, tmp_path):
    before, command = (own_run / "thresholds.json").read_bytes(), ("threshold", own_run)
    message = refused(*command, "--recall=0.95", f"--of={RED}")
    assert (
        "needs 45 validation images of that kind, and there are 5" in message and "0.63" in message
    )
    assert "below 1, not 95" in refused(*command, "--recall=95", f"--of={RED}")
    assert "one class" in refused(*command, "--recall=0.5")
    assert "one class" in refused(*command, "--recall=0.5", f"--of={RED}", f"--all_but={RED}")
    assert "not both" in refused(*command, "--recall=0.5", f"--of={RED}", "--clear")
    assert "class" in refused(*command, "--recall=0.5", "--of=purple")
    other = toys.write_lists(tmp_path / "other", (("train800", 9), ("val200", 6), ("test", 3)))
    assert "is not the data" in refused(*command, "--foreign=0.1", f"--data={other}")
    assert (own_run / "thresholds.json").read_bytes() == before


def test_an_edited_point_is_refused_and_a_new_run_does_not_inherit_one(
    own_run, toy_settings, tmp_path, refused, capsys
):
    stored = {"format_version": RUN_FORMAT, **pib_jax.load(own_run).threshold(0.7, all_but=RED)}
    assert main(toys.flags(toy_settings | {"train.init_from": own_run}, tmp_path / "next")) == 0
    assert "operating point is not inherited" in capsys.readouterr().err
    assert pib_jax.load(tmp_path / "next").threshold()["operating_point"] is None
    for edit, message in (({"name": "purple"}, "another run"), ({"log_odds": 1e4}, "damaged")):
        edited = stored | {"operating_point": stored["operating_point"] | edit}
        (own_run / "thresholds.json").write_text(json.dumps(edited))
        assert message in refused("threshold", own_run)


def test_a_page_of_the_users_and_an_unscored_test_split_are_left_alone(own_run):
    (own_run / "report.html").write_text("my notes")
    model = pib_jax.load(own_run)
    settings = {**model._run.settings, "train.test": False}
    model._run = dataclasses.replace(model._run, settings=settings)
    assert model.threshold(0.7, all_but=RED)["operating_point"]["split"] == "val"
    assert (own_run / "report.html").read_text() == "my notes"
    assert len(int8.sample(model._run, model._run.dataset()).source) == 13


@pytest.mark.heavy
def test_the_report_gains_the_operating_point(own_run):
    model = pib_jax.load(own_run)
    model.evaluate(report=own_run / "report.html")
    cost = model.threshold(0.7, all_but=RED)["operating_point"]["cost"]
    with viewers.browse(own_run / "report.html") as page:
        assert page.get_by_alt_text("Precision-recall curves").count() == 1
        row = page.locator("tr", has_text="Operating point").inner_text()
        assert f"{cost['false_alarms']['percent']:.1f}%" in row
        assert "Images unlike the training images" in page.inner_text("body")
    model.threshold(clear=True)
    assert "Operating point" not in (own_run / "report.html").read_text("utf-8")
