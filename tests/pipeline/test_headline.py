"""The score that leads, in real runs. The oracle is scikit-learn, on the model's own answers."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import toys
from PIL import Image
from sklearn.metrics import balanced_accuracy_score

import pib_jax
from pib_jax.config.build import nest
from pib_jax.config.files import Command
from pib_jax.evaluation.score_text import headline_text
from pib_jax.evaluation.summary import summarise
from pib_jax.main import main
from pib_jax.pipeline import assemble
from pib_jax.pipeline.data import open_data
from pib_jax.pipeline.request import open_request
from pib_jax.pipeline.run import train
from pib_jax.pipeline.scoring import evaluate
from pib_jax.store.migrations import migrate
from pib_jax.store.run_folder import RunFolder


def write(folder, sizes, seed):
    """Noisy enough that a toy model makes mistakes."""
    rng = np.random.default_rng(seed)
    for channel, (name, count) in enumerate(sizes.items()):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for _ in range(count):
            pixels = rng.integers(0, 200, (16, 16, 3), np.uint8)
            pixels[..., channel % 3] += np.uint8(rng.integers(10, 55))
            Image.fromarray(pixels).save(folder / name / f"{rng.bytes(5).hex()}.png")
    return sorted(folder.glob("*/*.png"))


def copy(paths, folder):
    for path in paths:
        (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / path.parent.name)


def fit(settings, data, workdir, **more):
    settings = {name: value for name, value in settings.items() if name != "data.source"}
    return pib_jax.fit(data, workdir=workdir, **settings | more)


def balanced(model, paths):
    return 100 * balanced_accuracy_score([p.parent.name for p in paths], model.predict(paths))


def accuracy(model, paths):
    return 100 * np.mean(np.array(model.predict(paths)) == [p.parent.name for p in paths])


@pytest.fixture(scope="module")
def leaky(tmp_path_factory, toy_settings):
    """Unbalanced classes in a given split, with copies from train and val in the later splits."""
    top = tmp_path_factory.mktemp("leaky")
    sizes = {"train": (48, 8, 8), "val": (12, 4, 4), "test": (20, 6, 6)}
    clean = {
        split: write(top / "photos" / split, dict(zip("abc", counts, strict=True)), seed)
        for seed, (split, counts) in enumerate(sizes.items())
    }
    copy(clean["train"][-6:], top / "photos/val")
    copy([*clean["train"][45:52], *clean["val"][:2]], top / "photos/test")
    return fit(toy_settings, top / "photos", top / "run", report=True, probe=True), clean


def test_the_clean_balanced_score_leads_and_the_documented_fields_keep_their_meaning(leaky):
    model, clean = leaky
    result, photos = model.result, model.workdir.with_name("photos")
    headline, (val, test) = (
        result["headline"],
        ([*photos.glob(f"{s}/*/*")] for s in ("val", "test")),
    )
    assert (headline["measure"], headline["images"], headline["left_out"]) == (
        "balanced_accuracy",
        32,
        9,
    )
    assert headline["value"] == pytest.approx(balanced(model, clean["test"]))
    assert headline["value_on_all"] == pytest.approx(balanced(model, test))
    assert result["test_accuracy"] == pytest.approx(accuracy(model, test))
    assert result["val_accuracy"] == pytest.approx(accuracy(model, val))
    assert [(one["split"], one["images"]) for one in result["overlaps"]] == [
        ("val", 6),
        ("test", 7),
        ("test", 2),
    ]
    sentence, page = headline_text(result), (model.workdir / "report.html").read_text()
    assert repr(model).splitlines()[0].endswith(sentence)
    assert f"</h1>\n<p><strong>{sentence}" in page and str(photos.parents[1]) not in page
    assert "about those 32 images" in page
    calibration = {name: pytest.approx(headline[name]) for name in headline if "calibrat" in name}
    assert model.evaluate()["headline"] == headline | calibration


def test_the_same_measure_selects_and_meets_the_probe(leaky, toy_settings, tmp_path):
    model, clean = leaky
    result, rows = model.result, toys.history(model.workdir)
    assert result["val_score"] == pytest.approx(balanced(model, clean["val"]))
    best = max(rows, key=lambda row: (row["val_score"], -row["val_score_loss"]))
    assert (result["selected_epoch"], result["val_score"]) == (best["epoch"], best["val_score"])
    probe = fit(
        toy_settings, model.workdir.with_name("photos"), tmp_path / "probe", probe_only=True
    )
    assert result["probe"]["score"] == pytest.approx(balanced(probe, clean["test"]))
    assert f"balanced accuracy on those test images is {result['probe']['score']:.2f}%" in repr(
        model
    )
    leads = probe.compare(model, output=tmp_path / "both")["headline"]
    for file in ("comparison.html", "changes.csv"):
        assert str(tmp_path.parent) not in (tmp_path / "both" / file).read_text()
    assert "</h1>\n<p>The balanced accuracy" in (tmp_path / "both/comparison.html").read_text()
    assert [leads[when]["value"] for when in ("before", "after")] == pytest.approx(
        [result["probe"]["score"], result["headline"]["value"]]
    )
    assert leads["p_value"] == pytest.approx(result["probe"]["balanced_p_value"])


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_other_data_counts_only_the_images_that_the_model_has_not_seen(leaky, tmp_path, capsys):
    model, clean = leaky
    new = write(tmp_path / "more", {"a": 9, "b": 5}, 7)
    copy([*clean["train"][-3:], clean["val"][0]], tmp_path / "more")
    headline = model.evaluate(tmp_path / "more")["headline"]
    assert (headline["images"], headline["left_out"], headline["classes"]) == (14, 4, ["a", "b"])
    assert headline["value"] == pytest.approx(balanced(model, new))
    assert main(["evaluate", str(model.workdir), "--split=train"]) == 0
    assert capsys.readouterr().out.startswith("No score, since none of the 64 training images")


def test_a_benchmark_and_a_stored_run_select_by_accuracy_on_all_images(leaky, tmp_path):
    run = leaky[0]._run
    dataset, config = run.dataset(), nest(run.settings)
    assert not assemble.build_criterion(config, dataset).plain
    assert assemble.build_criterion(config, dataclasses.replace(dataset, official=True)).plain
    headline = evaluate(run, dataclasses.replace(dataset, official=True), "test")["headline"]
    assert (headline["value"], headline["left_out"]) == (run.result["test_accuracy"], 0)
    stored = json.loads((run.folder.path / "config.json").read_text()) | {"format_version": 2}
    del stored["train"]["select_by"]
    (tmp_path / "config.json").write_text(json.dumps(stored))
    assert assemble.build_criterion(nest(RunFolder(tmp_path).settings()), dataset).plain


def test_a_stored_result_gets_the_best_headline_that_it_allows(leaky):
    result, path = leaky[0].result, leaky[0].workdir / "result.json"
    old = result | {"format_version": 2, "headline": {"commonest_share": 60.0}}

    def headline(path=path, **changes):
        found = migrate("result", path, old | changes)["headline"]
        return found["measure"], found["value"], found["images"]

    assert headline() == ("accuracy", result["overlaps"][-1]["rest_accuracy"], 32)
    for table in (path, path.parent / "elsewhere" / path.name):
        expected = "balanced_accuracy", result["test_balanced_accuracy"], 41
        assert headline(table, overlaps=[]) == expected
    other = {"accuracy": 50.0, "interval": [40, 60], "images": 90, "classes": 2, "seen": 3}
    (test,) = migrate("result", path, old | {"other_tests": {"x": other}})["other_tests"].values()
    assert test["headline"]["value"] == 50 and "3 test image(s)" in test["headline"]["cautions"][0]
    official = result["data"] | {"official": True}
    assert headline(data=official) == ("accuracy", result["test_accuracy"], 41)


def test_without_a_clean_image_there_is_no_score(toy_settings, tmp_path):
    copy(
        write(tmp_path / "photos/train", dict.fromkeys("abc", 10), 0)[::3], tmp_path / "photos/test"
    )
    model = fit(toy_settings, tmp_path / "photos", tmp_path / "run", probe_only=True, report=True)
    assert model.result["headline"]["value"] is None and model.result["test_accuracy"] is not None
    for shown in (repr(model), (model.workdir / "report.html").read_text()):
        assert "No score, since none of the 10 test images is new to the model" in shown
        assert "test image(s) are copies or near-copies of training images, and do not" in shown


def test_a_test_split_that_is_the_validation_split_counts_with_a_caution(toy_settings, tmp_path):
    write(tmp_path / "photos/train", dict.fromkeys("abc", 10), 0)
    copy(write(tmp_path / "photos/val", dict.fromkeys("abc", 3), 1), tmp_path / "photos/test")
    model = fit(toy_settings, tmp_path / "photos", tmp_path / "run", probe_only=True)
    assert model.result["headline"]["value"] == model.result["val_accuracy"]
    assert "among the validation images, which flatters the score" in repr(model)


def test_what_the_data_says_of_itself_stands_beside_the_score(toy_settings, tmp_path):
    """With no held-out images, as when declared groups are too few."""
    write(tmp_path / "photos", dict.fromkeys("abc", 6), 0)
    settings = toy_settings | {"data.source": tmp_path / "photos", "train.probe_only": True}
    for held_out in (0, 0.2):
        given = settings | {"data.val_fraction": held_out, "data.test_fraction": 0}
        request = open_request(Command(given | {"train.report": True}), tmp_path / str(held_out))
        about = {"cautions": ("Two cameras are too few.",), "grouping": "Each camera is a group."}
        result = train(request, dataclasses.replace(open_data(request.config), **about)).result
        shown = [summarise(result, request.folder.path)]
        assert shown[0].startswith("Score       Accuracy" if held_out else "Score       No score")
        shown += [page.read_text() for page in request.folder.path.glob("report.html")]
        assert len(shown) == 1 + bool(held_out) and result["grouping"] == about["grouping"]
        assert all(about["cautions"][0] in text and about["grouping"] in text for text in shown)


def test_a_long_tail_says_which_classes_it_covers(toy_settings, tmp_path):
    write(tmp_path / "photos", dict.fromkeys("abc", 20) | {f"rare{n}": 2 for n in range(40)}, 0)
    settings = {k: toy_settings[k] for k in ("model.backbone", "data.image_size", "train.devices")}
    model = fit(settings, tmp_path / "photos", tmp_path / "run", probe_only=True, cross_validate=0)
    assert "covering only 3 of the 43 classes (a, b, c)" in repr(model).splitlines()[0]


@pytest.mark.parametrize("probe_only", [False, True])
def test_a_probe_as_the_parent_is_a_candidate(toy_settings, own_data, tmp_path, probe_only):
    """The child's training labels are wrong, so nothing that it fits can win."""
    parent = fit(toy_settings, own_data, tmp_path / "parent", probe_only=True)
    lines = (line.split() for line in (own_data / "train800.txt").read_text().splitlines())
    (own_data / "train800.txt").write_text("".join(f"{p} {(int(n) + 1) % 3}\n" for p, n in lines))
    how = {"init_from": parent.workdir, "probe_only": probe_only}
    paths, _ = toys.listed(own_data, "val200")
    for _ in range(2):  # Then again, with the parent gone.
        child = fit(toy_settings, own_data, tmp_path / "child", **how)
        assert "the linear probe that it started from" in repr(child)
        stored = pib_jax.load(child.workdir)
        toys.assert_trees_close(stored.variables, parent.variables)
        assert stored.predict(paths) == parent.predict(paths)
        shutil.rmtree(parent.workdir, ignore_errors=True)
        (child.workdir / "result.json").unlink()


def test_what_the_parent_trained_on_neither_selects_nor_scores(leaky, toy_settings, tmp_path):
    parent, clean = leaky
    write(tmp_path / "photos/train", dict.fromkeys("abc", 8), 10)
    new = {}
    for seed, split in enumerate(("val", "test"), 11):
        new[split] = write(tmp_path / "photos" / split, dict.fromkeys("abc", 4), seed)
        copy(
            clean["train"][10 - seed :: -2][:6], tmp_path / "photos" / split
        )  # Some also validated.
    child = fit(toy_settings, tmp_path / "photos", tmp_path / "run", init_from=parent.workdir)
    for split, score in (
        ("val", child.result["val_score"]),
        ("test", child.result["headline"]["value"]),
    ):
        headline = child.evaluate(split=split)["headline"]
        assert (headline["images"], headline["left_out"]) == (12, 6)
        assert score == headline["value"] == pytest.approx(accuracy(child, new[split]))


def test_a_new_class_changes_none_of_the_parents_answers(toy_settings, tmp_path):
    """A probe of two classes gives the first a logit of zero, and the new class sorts before it."""
    paths = write(tmp_path / "photos", {"b": 30, "c": 30}, 0)
    parent = fit(toy_settings, tmp_path / "photos", tmp_path / "parent", probe_only=True)
    write(tmp_path / "photos", {"a": 8}, 1)
    how = {"init_from": parent.workdir, "learning_rate": 0.0, "data.balanced": False}
    settings = {k: v for k, v in toy_settings.items() if k != "train.learning_rate"}
    child = fit(settings, tmp_path / "photos", tmp_path / "child", **how)
    assert child.predict(paths) == parent.predict(paths)
    assert "has not learnt the new classes: a." in repr(child)
