"""Runs that learn from every image. The oracles are scikit-learn, and plain runs on each fold."""

import csv
import json
import shlex
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import toys
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pib_jax
from pib_jax.main import main
from pib_jax.store import folds, weights
from pib_jax.store.folds import OutOfFold
from pib_jax.train.feed import TrainFeed

PART = r"(part\w+)_"


def add_parts(folder, sizes, seed):
    """Two photos of each part. A toy model makes some mistakes."""
    rng = np.random.default_rng(seed)
    for channel, (name, count) in enumerate(sizes.items()):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(2 * count):
            pixels = rng.integers(50, 150, (16, 16, 3), np.uint8)
            pixels[..., channel] += np.uint8(rng.integers(15, 45))
            Image.fromarray(pixels).save(
                folder / name / f"part{seed}x{channel}x{number // 2}_{number}.png"
            )
    return folder


def rows_of(run):
    return pq.read_table(run / "images.parquet").to_pylist()


def folds_of(run):
    return {row["path"]: row["fold"] for row in rows_of(run)}


@pytest.fixture(scope="module")
def week1(tmp_path_factory, toy_settings):
    """The default recipe decides on the folds, and the rest is as small as the toy run."""
    top = tmp_path_factory.mktemp("folded")
    kept = ("data.image_size", "model.backbone", "train.precision", "train.devices")
    settings = {name: toy_settings[name] for name in kept} | {
        "data.source": add_parts(top / "photos", {"ok": 60, "crack": 25}, 1),
        "data.group": PART,
        "data.augment": "none",
        "train.epochs": 2,
        "train.batch_size": 16,
        "train.keep_probe": False,
        "train.solve_head": True,
        "data.balanced": True,
    }
    assert main(toys.flags(settings, top / "week1")) == 0
    return top / "week1", settings


def fit(week1, workdir, **changes):
    assert main(toys.flags(week1[1] | changes, workdir)) == 0
    return pib_jax.load(workdir)


def test_every_image_trains_and_is_scored(week1, tmp_path):
    (run, settings), result = week1, toys.result(week1[0])
    assert result["data"]["images"] == {"train": 170} and result["folds"] == 5
    assert (result["test_images"], result["headline"]["groups"]) == (170, 85)
    assert result["test_accuracy"] == result["val_accuracy"] and result["temperature"] != 1
    assert len(toys.history(run)) == 2 and not list(run.glob("folds/*/checkpoints"))
    model = pib_jax.load(run)
    moved = shutil.copytree(settings["data.source"], tmp_path / "moved")
    for score in (model.evaluate(), model.evaluate(split="val"), model.evaluate(moved)):
        assert score["headline"] == result["headline"]
        assert score["accuracy"] == result["test_accuracy"] and score["by_group"]["count"] == 85
    assert model.evaluate(split="train")["headline"]["value"] is None
    assert model.evaluate(add_parts(moved, {"ok": 3, "crack": 2}, 2))["headline"]["images"] == 10

    assert (
        main(
            [
                "check",
                str(settings["data.source"]),
                f"--group={PART}",
                f"--output={tmp_path / 'out'}",
            ]
        )
        == 0
    )
    listed = csv.DictReader((tmp_path / "out/images.csv").read_text("utf-8-sig").splitlines())
    assert {row["path"]: int(row["fold"]) for row in listed} == folds_of(run)


def test_a_folds_answers_are_those_of_a_run_that_never_met_it(week1, tmp_path):
    (run, settings), rows = week1, rows_of(week1[0])
    held = [settings["data.source"] / row["path"] for row in rows if row["fold"] == 3]
    rest = [settings["data.source"] / row["path"] for row in rows if row["fold"] != 3]
    plain = {k: v for k, v in settings.items() if k not in ("data.source", "data.group")}
    plain |= {"val_fraction": 0, "test_fraction": 0}
    alone = pib_jax.fit(rest, [path.parent.name for path in rest], workdir=tmp_path, **plain)
    theirs = alone.apply(alone.variables, alone.preprocess(held)).logits
    ours = OutOfFold.load(run).logits[[row["fold"] == 3 for row in rows]]
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_folds_of_images_that_stay_on_the_device_give_the_same_answers(week1, tmp_path):
    fit(week1, tmp_path, **{"data.resident": "on"})
    toys.assert_trees_close(
        *(OutOfFold.load(run).logits for run in (tmp_path, week1[0])), atol=1e-4
    )


def test_a_probes_answers_are_those_of_scikit_learn(week1, tmp_path, monkeypatch):
    monkeypatch.setattr("pib_jax.pipeline.probes.SEARCHED_C", [0.1])
    model, rows = fit(week1, tmp_path, **{"train.probe_only": True}), rows_of(tmp_path)
    paths = [week1[1]["data.source"] / row["path"] for row in rows]
    c, labels = 0.1, [row["label_id"] for row in rows]
    penalty = {"alpha": 1 / c} if "alpha" in LogisticRegression().get_params() else {"C": c}
    probe = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced", **penalty))
    cv, features = PredefinedSplit([row["fold"] for row in rows]), model.embed(paths)
    theirs = cross_val_predict(probe, features, labels, cv=cv, method="decision_function")
    np.testing.assert_allclose(OutOfFold.load(model.workdir).logits[:, 1], theirs, atol=0.02)
    assert model.result["test_accuracy"] == pytest.approx(100 * np.mean((theirs > 0) == labels))
    final = probe.fit(features, labels).predict(features)
    assert model.predict(paths) == [model.classes[label] for label in final]


def test_all_defects_choose_the_threshold_and_the_export_applies_it(week1, tmp_path, capsys):
    model = pib_jax.load(shutil.copytree(week1[0], tmp_path / "run"))
    found = model.threshold(0.8, of="crack", foreign=0.1)
    point, limit = found["operating_point"], found["foreign"]
    assert (point["chosen_on"], point["val_images"], found["group_point"]["val_images"]) == (
        "folds",
        50,
        25,
    )
    assert point["cost"] == model.evaluate()["operating_point"] and limit["val_images"] == 85
    fresh = add_parts(tmp_path / "fresh", {"ok": 100, "crack": 100}, 5)
    score = model.evaluate(fresh)
    assert score["operating_point"]["recall"]["percent"] >= 80 and score["foreign"]["percent"] < 15
    assert "It catches at least 80% of 'crack'" in repr(model)
    assert "cross-validated images" in (model.workdir / "report.html").read_text()
    card = (model.export(tmp_path / "model", "onnx") / "README.md").read_text()
    assert "split: cross-validation" in card and "not calibrated" not in card


def test_a_test_split_stays_and_only_the_rest_is_folded(week1, tmp_path):
    for seed, (split, count) in enumerate((("train", 20), ("val", 6), ("test", 10))):
        add_parts(tmp_path / "photos" / split, {"ok": count, "crack": count}, seed)
    changes = {"data.source": tmp_path / "photos", "train.probe_only": True}
    model = fit(week1, tmp_path / "run", **changes)
    assert model.result["data"]["images"] == {"train": 104, "test": 40}
    assert all(
        (fold is None) == path.startswith("test") for path, fold in folds_of(model.workdir).items()
    )
    assert [model.evaluate(split=split)["images"] for split in ("val", "test")] == [104, 40]
    assert model.evaluate(split="val")["accuracy"] == model.result["val_accuracy"]
    point = model.threshold(0.9, of="crack")["operating_point"]
    assert (point["chosen_on"], point["split"], point["val_images"]) == ("folds", "test", 52)
    assert (
        main(
            [
                f"--config={model.workdir / 'config.json'}",
                f"--workdir={tmp_path / 'again'}",
                "--config.train.devices=1",
            ]
        )
        == 0
    )
    again = pib_jax.load(tmp_path / "again")
    assert again.result["model"] == model.result["model"]


def test_next_week_keeps_the_folds_and_each_starts_from_its_own(week1, tmp_path):
    first = shutil.copytree(week1[0], tmp_path / "week1")
    photos = shutil.copytree(week1[1]["data.source"], tmp_path / "photos")
    add_parts(photos, {"ok": 10, "crack": 10}, 2)
    second = fit(week1, tmp_path / "week2", **{"data.source": photos, "train.init_from": first})
    old, new = folds_of(first), folds_of(second.workdir)
    assert old.items() <= new.items() and None not in new.values() and len(new) == 210
    for fold in range(5):
        start = weights.load(folds.folder_of(second.workdir, fold) / "start.safetensors")["arrays"]
        toys.assert_trees_close(start, folds.weights_without(first, fold), atol=0)

    record, before = pib_jax.load(first).compare(second), pib_jax.load(first)
    added = sorted(photos / path for path in new.keys() - old.keys())
    right = sum(
        label == path.parent.name for label, path in zip(before.predict(added), added, strict=True)
    )
    expected = (1.7 * before.result["test_accuracy"] + right) / 2.1, second.result["test_accuracy"]
    assert [one["percent"] for one in record["all_classes"]["accuracy"]] == pytest.approx(expected)
    assert record["left_out"] == 0

    shutil.rmtree(first)
    result = second.result
    (second.workdir / "result.json").unlink()
    again = fit(week1, tmp_path / "week2", **{"data.source": photos, "train.init_from": first})
    assert (again.result["headline"], again.result["model"]) == (
        result["headline"],
        result["model"],
    )


@pytest.mark.heavy
def test_a_probe_that_it_started_from_competes_fold_by_fold(week1, tmp_path):
    first = fit(week1, tmp_path / "first", **{"train.probe_only": True})
    photos = shutil.copytree(week1[1]["data.source"], tmp_path / "photos")
    changes = {"data.source": photos, "train.init_from": first.workdir, "train.learning_rate": 0}
    second = fit(
        week1,
        tmp_path / "second",
        **changes,
        **{"train.solve_head": False, "model.prompt_spread": 0},
    )
    for fold in range(5):
        parent = weights.load(folds.folder_of(second.workdir, fold) / "parent.safetensors")
        toys.assert_trees_close(
            parent["arrays"], folds.weights_without(first.workdir, fold), atol=0
        )
    assert second.result["headline"]["value"] > first.result["headline"]["value"] - 10


def test_what_the_starting_model_has_learnt_is_not_scored(week1, tmp_path):
    split = fit(week1, tmp_path / "split", **{"data.cross_validate": 0, "train.probe_only": True})
    changes = {"train.init_from": split.workdir, "train.probe_only": True}
    assert "folds" not in fit(week1, tmp_path / "kept", **changes).result
    asked = fit(week1, tmp_path / "asked", **changes, **{"data.cross_validate": 3})
    scored = {path for path, fold in folds_of(asked.workdir).items() if fold is not None}
    assert scored == {row["path"] for row in rows_of(split.workdir) if row["split"] == "test"}


@pytest.mark.heavy
def test_a_copy_of_a_lost_image_is_scored_only_in_its_old_fold(week1, tmp_path):
    """Each photo comes back a little brighter and under another name, so it is dealt anew."""
    rng = np.random.default_rng(0)
    for number in range(30):
        picture = Image.fromarray(rng.integers(0, 200, (12, 12, 3), np.uint8)).resize((64, 64))
        for week, name, light in (("old", "a", 0), ("new", "b", 2)):
            (folder := tmp_path / week / "xy"[number % 2]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.asarray(picture) + light).save(folder / f"{name}{number}.png")
    add_parts(tmp_path / "new", {"x": 5, "y": 5}, 3)
    probe = {"data.group": "none", "train.probe_only": True}
    first = fit(week1, tmp_path / "first", **probe, **{"data.source": tmp_path / "old"})
    changes = {"data.source": tmp_path / "new", "train.init_from": first.workdir}
    new = folds_of(fit(week1, tmp_path / "second", **probe, **changes).workdir)
    pairs = [
        (fold, new[path.replace("/a", "/b")]) for path, fold in folds_of(first.workdir).items()
    ]
    assert (
        all(now in (was, None) for was, now in pairs) and sum(now is None for _, now in pairs) > 15
    )


def test_a_run_that_is_stopped_within_a_fold_ends_as_an_unbroken_one(week1, tmp_path, monkeypatch):
    begun, batches = [], TrainFeed.batches

    def failing(feed, trainable, start, stop):
        begun.append(start)
        for step, batch in enumerate(batches(feed, trainable, start, stop)):
            if len(begun) == 3 and step == feed.steps_per_epoch + 1:
                raise pib_jax.UserError("The second fold stops.")
            yield batch

    monkeypatch.setattr(TrainFeed, "batches", failing)
    assert [main(toys.flags(week1[1], tmp_path)) for _ in range(2)] == [2, 0]
    assert begun == [0, 0, 0, 8, 0, 0, 0]
    toys.assert_trees_close(*(OutOfFold.load(run).logits for run in (tmp_path, week1[0])), atol=0)


@pytest.mark.heavy
def test_a_probe_on_larger_images_is_kept_with_its_size(week1, tmp_path):
    changes = {"train.keep_probe": True, "train.probe_size": 32, "model.blocks": 1}
    changes |= {"train.learning_rate": 0, "train.solve_head": False}
    model = fit(week1, tmp_path / "run", **changes)
    alone = fit(week1, tmp_path / "alone", **{"train.probe_only": True, "data.image_size": 32})
    assert model.result["image_size"] == 32 and "blocks" not in model.result
    assert model.result["headline"] == alone.result["headline"]
    photos = week1[1]["data.source"] / "crack"
    for one in (model, model.refit(tmp_path / "refit", cross_validate=0)):
        np.testing.assert_allclose(one.embed(photos), alone.embed(photos), atol=1e-5)
    card = json.loads((model.export(tmp_path / "model", "onnx") / "model.json").read_text())
    assert card["image_size"] == 32
    child = pib_jax.fit(
        photos.parent, workdir=tmp_path / "on", init_from=model.workdir, probe_only=True, group=PART
    )
    assert child.result["image_size"] == 32


@pytest.mark.heavy
def test_suggested_images_only_train_round_after_round(week1, tmp_path):
    model, hard = pib_jax.load(week1[0]), set()
    for turn in (7, 8):
        pool, folder = (
            add_parts(tmp_path / f"pool{turn}", {"ok": 4, "crack": 4}, turn),
            tmp_path / f"next{turn}",
        )
        hard |= (found := {one.path for one in model.suggest(pool, 6, output=folder)})
        lines = (f"{path},{path.split('/')[-2]}\n" for path in found)
        (folder / "to_label.csv").write_text("path,label\n" + "".join(lines))
        model = fit(
            week1, tmp_path / f"run{turn}", **{"data.source": folder, "train.probe_only": True}
        )
        assert {path for path, fold in folds_of(model.workdir).items() if fold is None} == hard


def test_suggested_images_stay_out_of_a_validation_split(week1, tmp_path):
    pool, folder = add_parts(tmp_path / "pool", {"ok": 15, "crack": 15}, 7), tmp_path / "next"
    found = {one.path for one in pib_jax.load(week1[0]).suggest(pool, 40, output=folder)}
    lines = (f"{path},{path.split('/')[-2]}\n" for path in found)
    (folder / "to_label.csv").write_text("path,label\n" + "".join(lines))
    changes = {"data.source": folder, "train.probe_only": True, "data.cross_validate": 0}
    rows = rows_of(fit(week1, tmp_path / "run", **changes).workdir)
    assert (
        {row["split"] for row in rows if row["path"] in found}
        == {"train"}
        < {row["split"] for row in rows}
    )


def test_a_drawn_test_split_outlasts_the_week(week1, tmp_path):
    probe = {"train.probe_only": True}
    first = fit(
        week1, tmp_path / "first", **probe, **{"data.cross_validate": 3, "data.test_fraction": 0.2}
    )
    second = fit(week1, tmp_path / "second", **probe, **{"train.init_from": first.workdir})
    assert (
        folds_of(second.workdir) == folds_of(first.workdir) and second.result["test_images"] == 34
    )
    assert second.refit(tmp_path / "all").result["data"]["images"] == {"train": 170}


def test_a_comparison_trusts_no_fold_that_cut_through_a_part(week1, tmp_path):
    careless = fit(week1, tmp_path, **{"train.probe_only": True, "data.group": "none"})
    by_part = {}
    for path, fold in folds_of(tmp_path).items():
        by_part.setdefault(path.rpartition("_")[0], set()).add(fold)
    cut = sum(len(found) > 1 for found in by_part.values())
    assert careless.compare(week1[0])["left_out"] == 2 * cut > 100


def test_its_refit_is_a_copy(week1, tmp_path, refused, finished_run):
    for _ in range(2):
        assert main(["refit", str(week1[0]), f"--workdir={tmp_path / 'final'}"]) == 0
    assert pib_jax.load(week1[0]).refit(tmp_path / "too").result == toys.result(tmp_path / "final")
    assert toys.result(tmp_path / "final") == toys.result(week1[0])
    assert "holds a run that differs" in refused("refit", week1[0], f"--workdir={finished_run}")
    assert "is not empty" in refused("refit", week1[0], f"--workdir={tmp_path}")
    assert "lies within" in refused("refit", week1[0], f"--workdir={week1[0] / 'final'}")


@pytest.mark.heavy
def test_the_folds_of_another_run_are_refused(week1, tmp_path, refused):
    run, other = shutil.copytree(week1[0], tmp_path / "run"), fit(week1, tmp_path / "other", seed=1)
    shutil.copy(other.workdir / "folds/2/tuned.safetensors", run / "folds/2")
    assert "another run's" in refused(
        *toys.flags(week1[1] | {"train.init_from": run}, tmp_path / "on")
    )
    shutil.copy(other.workdir / "folds.safetensors", run)
    assert "folds.safetensors is another run's" in refused("evaluate", run)


def test_the_summary_leads_with_trust_and_its_next_steps_run(week1, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    add_parts(tmp_path / "it's", {"-ok; x": 40, "crack": 12}, 1)
    fit(week1, "-a run", **{"data.source": "it's", "train.probe_only": True})
    lines = repr(pib_jax.load("-a run")).replace(str(tmp_path), ".").splitlines()
    titles = [line[:11].strip() for line in lines if line[0] != " "]
    assert titles == ["Score", "Classes", "Trust", "Model", "Saved in", "Next"]
    assert "of 24 images" in next(line for line in lines if "'crack'" in line)
    commands = [shlex.split(line.partition(": pib ")[2]) for line in lines if ": pib " in line]
    assert [words[0] for words in commands][-4:] == ["threshold", "suggest", "predict", "export"]
    for name in ("UNLABELLED", "PHOTOS"):
        add_parts(tmp_path / name, {"any": 2}, 9)
    assert [main(words) for words in commands] == [0] * len(commands)


@pytest.mark.heavy
def test_diagnose_says_that_it_has_only_training_images(week1, tmp_path, caplog):
    page = pib_jax.load(week1[0]).diagnose(tmp_path, images=16, robustness_images=0)
    assert "16 train images" in page.read_text() and "holds no image out" in caplog.text


def test_a_suite_keeps_its_split(week1, tmp_path, refused):
    flags = toys.flags(week1[1] | {"data.cross_validate": 5}, tmp_path)
    assert "use data.folds" in refused("suite", *flags)


@pytest.mark.heavy
def test_two_hosts_find_the_same_predictions(week1, tmp_path):
    primary, other = toys.two_hosts(toys.flags(week1[1] | {"train.devices": 0}, tmp_path))
    try:
        assert ["Score" in toys.finish(host)[0] for host in (primary, other)] == [True, False]
    finally:
        other.kill()
    toys.assert_trees_close(
        *(OutOfFold.load(run).logits for run in (tmp_path, week1[0])), atol=0.05
    )
