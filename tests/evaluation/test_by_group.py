"""One verdict for a part's photos, alike in every place that gives one."""

import csv
import io
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics

import pib_jax
from pib_jax.evaluation import by_group, operating_point
from pib_jax.evaluation.operating_point import Positives
from pib_jax.main import main
from pib_jax.targets import answers
from pib_jax.targets.classification import ClassScores, probabilities

PATTERN, NAMES = r"(part\d+)_", ("bad", "ok")


def test_a_recall_for_groups_holds_nine_times_in_ten():
    """A part has one to five photos. A flaw shows in the first, and in half of the others."""
    rng, target, held = np.random.default_rng(0), Positives(0, False), []

    def parts(count):
        numbers = np.repeat(np.arange(count), rng.integers(1, 6, count))
        shows = (rng.random(len(numbers)) < 0.5) | (np.diff(numbers, prepend=-1) > 0)
        flawed = (numbers % 2 == 0) & shows
        x = 2 * flawed + rng.normal(size=count)[numbers] + rng.normal(size=len(numbers))
        return ClassScores(np.stack([x, 0 * x], axis=1), np.int32(~flawed), groups=numbers), numbers

    new, numbers = parts(4000)
    means = np.bincount(numbers, probabilities(new.logits)[:, 0]) / np.bincount(numbers)
    for _ in range(200):
        val = by_group.combined(*parts(48), target)
        misses = operating_point.check_enough(val.labels, val.groups, target, 0.9, 0.9, NAMES)
        least = 1 / (1 + np.exp(-operating_point.choose(val, target, misses)))
        held.append((means[::2] >= least).mean() >= 0.9)
    assert 0.87 <= np.mean(held) < 1


@pytest.mark.parametrize("point", [("bad", False, 0), ("ok", True, 0)])
def test_one_photo_can_catch_its_group(point):
    point = dict(zip(("name", "all_but", "log_odds"), point, strict=True))
    chances, single = np.array([[0.9, 0.1], [0.1, 0.9], [0.1, 0.9]]), {"operating_point": point}
    both, labels = single | {"group_point": point}, np.array([0, 1, 1])

    def label(*given):
        return NAMES[answers.verdict(*given, NAMES).label]

    assert label(chances, labels, None, {"operating_point": None}) == "ok"
    assert label(chances, labels, None, both) == "ok"
    assert label(chances, labels, None, single) == "bad"  # No threshold was fitted for a mean.
    assert label(chances[1:], labels[1:], None, single) == "ok"
    assert label(chances, labels, np.array([True, False, False]), both) == "bad"
    assert label(chances, np.array([0, 0, 1]), None, both) == "bad"  # The second is blank.


def test_a_pattern_never_matches_the_folders_above(tmp_path):
    top = tmp_path / "part9_all"
    files = [top / f"part{n}" / f"part{n}_{shot}.png" for n in (1, 2) for shot in "ab"]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
    for given in ([top], files, [top / "part1", top / "part2"]):
        for pattern in (PATTERN, "^([^/]+)/"):
            assert by_group.of_files(pattern, given, files) == ["part1"] * 2 + ["part2"] * 2
    with pytest.raises(pib_jax.UserError, match=r"does not match stray\.png"):
        by_group.of_files(PATTERN, [top], [*files, top / "stray.png"])
    with pytest.raises(pib_jax.UserError, match="not a regular expression"):
        by_group.of_files("(", [top], files)


def write_parts(top, first, count):
    rng = np.random.default_rng(first)
    for part in range(first, first + count):
        (folder := top / NAMES[part % 2]).mkdir(parents=True, exist_ok=True)
        for shot in range(3):
            colour = 90 + rng.normal(0, 20, 3) + 30 * np.eye(3)[part % 2]
            pixels = (colour + rng.integers(0, 60, (16, 16, 3))).clip(0, 255)
            Image.fromarray(np.uint8(pixels)).save(folder / f"part{part}_{shot}.png")
    return top


@pytest.fixture(scope="module")
def line(tmp_path_factory, vit):
    top = tmp_path_factory.mktemp("line")
    settings = {"backbone": str(vit), "image_size": 16, "probe_only": True, "report": False}
    settings["precision"] = "float32"  # As the export computes.
    photos = write_parts(top / "photos", 0, 120)
    pib_jax.fit(photos, workdir=top / "run", group=PATTERN, **settings).threshold(0.8, of="bad")
    pib_jax.fit(photos, workdir=top / "ungrouped", group="none", **settings)
    write_parts(top / "new", 200, 30)
    return top


def test_predict_evaluate_python_and_the_export_agree(line, table, tmp_path):
    model, new = pib_jax.load(line / "run"), line / "new"
    point = model.threshold()["group_point"]
    assert point["group"] == PATTERN and point["val_images"] == 60
    rows = table("predict", line / "run", new, f"--group={PATTERN}", "--unsure=0.7")
    assert [*rows[0]][:5] == ["group", "label", "confidence", "images", "unsure"] and len(
        rows
    ) == 30
    for row in rows:
        photos = model.classify(sorted(new.glob(f"*/{row['group']}_*")))
        mean = np.mean([one.probabilities["bad"] for one in photos])
        caught = any(one.foreign for one in photos) or mean >= 1 / (1 + np.exp(-point["log_odds"]))
        assert (row["label"], row["images"]) == (NAMES[not caught], "3")
        assert float(row["confidence"]) == pytest.approx(mean if caught else 1 - mean, abs=1e-4)
    labels = {row["group"]: row["label"] for row in rows}
    assert {one.group: one.label for one in model.classify_groups(new, PATTERN)} == labels
    paths = sorted(new.glob("*/*"))
    in_memory = model.classify_groups(model.preprocess(paths), [p.stem[:-2] for p in paths])
    assert {one.group: one.label for one in in_memory} == labels and {*labels.values()} == {*NAMES}

    truth = [NAMES[int(name[4:]) % 2] for name in labels]
    cost = model.evaluate(new)["by_group"]["operating_point"]
    recall, passed = metrics.recall_score(truth, [*labels.values()], average=None)
    assert cost["recall"]["percent"] == pytest.approx(100 * recall)
    assert cost["false_alarms"]["percent"] == pytest.approx(100 - 100 * passed)
    assert model.evaluate()["by_group"]["operating_point"] == point["cost"]

    script = model.export(tmp_path / "model", "onnx") / "classify.py"
    shutil.copytree(new, copy := tmp_path / "copy")
    for name in ("ok/part201_9.png", "notes.txt", ".hidden.png"):
        (copy / name).write_text("no picture")
    command = [sys.executable, "-I", script, copy, f"--group={PATTERN}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and len(done.stderr.splitlines()) == 1, done.stderr
    del labels["part201"]
    assert {r["group"]: r["label"] for r in csv.DictReader(io.StringIO(done.stdout))} == labels
    output = tmp_path / "parts.csv"
    assert main(["predict", str(line / "run"), str(copy), command[-1], f"--output={output}"]) == 2
    assert [row["group"] for row in csv.DictReader(io.StringIO(output.read_text()))] == [*labels]


def test_a_threshold_for_single_images_still_holds_for_groups(line, tmp_path, caplog, capsys):
    model = pib_jax.load(run := shutil.copytree(line / "run", tmp_path / "run"))
    assert "group_point" not in model.threshold(0.8, of="bad", group="none")
    caught = {Path(p.path).stem[:-2] for p in model.classify(line / "new") if p.label == "bad"}
    found = model.classify_groups(line / "new", PATTERN)
    assert {one.group for one in found if one.label == "bad"} == caught and "--group" in caplog.text
    assert main(["threshold", str(run), "--of=bad", "--recall=0.8", "--group=own"]) == 0
    assert main(["evaluate", str(run)]) == 0
    said = capsys.readouterr().out
    assert "On the cross-validated groups" in said and "one verdict for each of 120 groups" in said
    assert model.threshold(clear=True).keys() == {"foreign", "operating_point"}


def test_a_group_that_the_model_has_trained_on_does_not_count(line, refused):
    run = line / "ungrouped"
    assert "--config.data.group" in refused("threshold", run, "--of=bad", "--group=_([0-9])")
    assert "does not match" in refused("evaluate", run, "--group=(lot[0-9]+)")
    model = pib_jax.load(run)
    assert "by_group" not in model.evaluate() and "by_group" not in model.evaluate(group="_([0-9])")
    pixels = np.zeros((2, 16, 16, 3), np.uint8)
    for group, message in ((PATTERN, "needs paths"), ([1], "one each"), ([1, None], "no group")):
        with pytest.raises(pib_jax.UserError, match=message):
            model.classify_groups(pixels, group)


def test_calibration_images_without_groups_set_only_the_single_point(line, tmp_path, caplog):
    model = pib_jax.load(shutil.copytree(line / "run", tmp_path / "run"))
    for number, path in enumerate(
        sorted(shutil.copytree(line / "new", tmp_path / "new").glob("*/*"))
    ):
        path.rename(path.with_stem(f"x{number**3:x}"))
    assert "group_point" not in model.threshold(0.7, of="bad", calibration=tmp_path / "new")
    assert "no threshold for groups" in caplog.text
