"""The ways to choose a threshold: from the table, by hand, by cost, and on other images."""

import json
import shutil

import numpy as np
import pytest
import toys
import viewers
from evaluation.test_operating_point import NAMES, RED, drawn
from PIL import Image
from scipy import stats

import pib_jax
from pib_jax.evaluation import operating_point
from pib_jax.evaluation.operating_point import Positives
from pib_jax.main import main
from pib_jax.targets.classification import ClassScores


def test_the_table_says_what_each_promise_costs_or_lacks():
    scores, target = drawn(np.random.default_rng(0), 90), Positives(0, False)
    count, rows = (scores.labels == 0).sum(), operating_point.promises(scores, target, 0.9, NAMES)
    assert [row["lacks"] for row in rows] == [0, 0, 0, 0, 45 - count, 230 - count]
    for row in rows[:4]:
        flagged = target.evidence(scores) >= row["log_odds"]
        missed = int((~flagged[scores.labels == 0]).sum())
        chances = stats.binom.cdf([missed, missed + 1], count, 1 - row["recall"])
        assert chances[0] <= 0.1 < chances[1]
        alarms = 100 * flagged[scores.labels != 0].mean()
        assert row["cost"]["false_alarms"]["percent"] == pytest.approx(alarms)


@pytest.mark.parametrize("target", [Positives(1, False), Positives(0, True)])
def test_a_cost_finds_bayess_threshold_though_the_model_is_miscalibrated(target):
    """Two unit normals that lie 2 apart, and a tenth of the images to catch."""
    rng = np.random.default_rng(0)
    labels = np.int32(rng.random(40_000) < 0.1)
    x = rng.normal(2 * labels)
    scores = ClassScores(np.stack([0 * x, 3 * x + 1], axis=1), labels)
    best = 1 + np.log(0.9 / (0.1 * 20)) / 2
    found = operating_point.cheapest(scores, target, 20) * (-1 if target.all_but else 1)
    assert (found - 1) / 3 == pytest.approx(best, abs=0.04)


def test_the_recall_of_any_threshold_is_clopper_and_pearsons_bound():
    scores, target = ClassScores(np.zeros((30, 2)), np.ones(30, int)), Positives(1, False)
    bound = stats.binomtest(27, 30, alternative="greater").proportion_ci(0.9).low
    found = operating_point.sure_recall(scores, target, np.int32(np.arange(30) < 27), 0.9)
    assert bound - 0.001 < found <= bound
    assert operating_point.sure_recall(scores, target, np.zeros(30, int), 0.9) == 0


def test_a_class_alone_shows_the_table_whose_rows_can_be_set_by_hand(own_run, toy_settings, capsys):
    paths, model = toys.listed(toy_settings["data.source"], "test")[0], pib_jax.load(own_run)
    before = model.predict(paths)
    assert main(["threshold", str(own_run), f"--all_but={RED}"]) == 0
    rows = {line[:3]: line.split() for line in capsys.readouterr().out.splitlines()}
    assert " ".join(rows["90%"]) == "90% needs 14 more examples"
    assert pib_jax.load(own_run).predict(paths) == before
    promised = model.threshold(0.7, all_but=RED)["operating_point"]
    by_hand = model.threshold(at=rows["70%"][1], all_but=RED)["operating_point"]
    assert by_hand["log_odds"] == pytest.approx(promised["log_odds"], abs=0.02)
    model.threshold(at=0.6, all_but=RED)
    found = model.classify(paths)
    expected = [one.foreign or 1 - one.probabilities[RED] >= 0.6 for one in found]
    assert [one.label != RED for one in found] == expected and "By hand" in repr(model)


def test_a_dearer_miss_catches_more(own_run):
    model = pib_jax.load(own_run)
    cheap = model.threshold(of=RED, miss_cost=5, alarm_cost=50)["operating_point"]
    dear = model.threshold(of=RED, miss_cost=10)["operating_point"]
    assert dear["log_odds"] < cheap["log_odds"] and cheap["miss_cost"] == 0.1
    assert dear["cost"]["recall"]["percent"] > cheap["cost"]["recall"]["percent"]
    assert "a miss costs as much as 10 false" in repr(model)


def class_folders(top, count):
    """Of images that are new to the toy run."""
    rng = np.random.default_rng(7)
    for number in range(count):
        (folder := top / toys.CLASSES[number % 3]).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 200, (toys.SIZE, toys.SIZE, 3), np.uint8)
        pixels[..., number % 3] += np.uint8(rng.integers(10, 55))
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return top


def test_calibration_images_allow_a_stricter_promise(
    own_run, toy_settings, tmp_path, capsys, refused
):
    ask = ["threshold", str(own_run), "--recall=0.9", f"--of={RED}"]
    assert "17 too few. Give enough as --calibration" in refused(*ask)
    (old := tmp_path / "old" / RED).mkdir(parents=True)
    for split in ("train800", "test"):
        for path, label in zip(*toys.listed(toy_settings["data.source"], split), strict=True):
            if label == 0:
                shutil.copy(path, old)
    assert "only the run's training and test" in refused(*ask, f"--calibration={old.parent}")
    assert main([*ask, f"--calibration={class_folders(old.parent, 75)}", "--json"]) == 0
    point = json.loads(capsys.readouterr().out)["operating_point"]
    assert (point["val_images"], point["chosen_on"], point["split"]) == (25, "calibration", "test")


@pytest.mark.heavy
def test_calibration_images_give_a_refit_a_threshold(own_run, tmp_path):
    refit = pib_jax.load(own_run).refit(tmp_path / "refit", cross_validate=0)
    with pytest.raises(pib_jax.UserError, match="Or give other labelled images"):
        refit.threshold(0.9, of=RED)
    photos = class_folders(tmp_path / "more", 75)
    point = refit.threshold(0.9, of=RED, calibration=photos)["operating_point"]
    assert point["split"] == "calibration" and set(refit.predict(photos / RED)) == {RED}
    card = refit.export(tmp_path / "model", "onnx") / "README.md"
    assert "On the calibration images" in card.read_text("utf-8")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--of=0 --recall=0.5 --at=0.5", "in one way"),
        ("--of=0 --alarm_cost=2", "together with `miss_cost`"),
        ("--of=0 --at=1", "below 1"),
        ("--of=0 --miss_cost=0", "at least"),
        ("--group=x", "one class"),
        ("--of=0 --calibration=nowhere", "nowhere"),
    ],
)
def test_requests_that_contradict_themselves(finished_run, refused, flags, message):
    assert message in refused("threshold", finished_run, *flags.split())


@pytest.mark.heavy
def test_the_page_shows_the_table(own_run):
    model = pib_jax.load(own_run)
    model.evaluate(report=own_run / "report.html")
    first = model.threshold(all_but=RED)["trades"][0]["promises"][0]
    with viewers.browse(own_run / "report.html") as page:
        assert page.get_by_alt_text("Recall against false alarms").count() == 1
        rows = page.locator("table", has_text="Promise").locator("tr").all_inner_texts()
    assert f"{first['cost']['recall']['percent']:.1f}% (" in rows[1] and "more examples" in rows[-1]
