"""Each kind of target goes through every command, on images that are not square."""

import csv
import json
import os
import pickle
import shlex
import shutil
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pyarrow.parquet as pq
import pytest
import toys
import viewers
from huggingface_hub import ModelCard
from sklearn import metrics
from sklearn.base import clone
from targets import tasks

import pib_jax
from pib_jax.export import classify
from pib_jax.main import main

pytestmark = pytest.mark.heavy

GOOD = {"multilabel": 90, "regression": -35, "ordinal": 0.7}
PART = r"(part\d+)_"


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return tasks.write(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="module", params=GOOD)
def task(request, photos, toy_settings, tmp_path_factory):
    (paths, truths), kind = photos, request.param
    settings = toy_settings | {"data.source": str(paths[0].parents[1] / f"{kind}.csv")}
    settings |= {"data.image_size": "32x16", "train.epochs": 12, "data.balanced": False}
    settings |= {"train.report": True, "train.probe": True, "data.shift": 0.1, "train.devices": 2}
    settings |= {"data.target": kind} if kind == "ordinal" else {}
    run = tmp_path_factory.mktemp(kind) / "run"
    assert main(toys.flags(settings, run)) == 0
    tested = {"paths": paths[-tasks.TESTED :], "truths": truths[kind][-tasks.TESTED :]}
    return SimpleNamespace(kind=kind, settings=settings, run=run, model=pib_jax.load(run), **tested)


def fit(task, workdir, **changes):
    assert main(toys.flags(task.settings | changes, workdir)) == 0
    return pib_jax.load(workdir)


def probe(task, workdir, **changes):
    return fit(task, workdir, **{"train.probe_only": True, "train.report": False} | changes)


def oracle(kind, model, paths, truths):
    if kind == "multilabel":
        return 100 * metrics.average_precision_score(truths, model.predict_proba(paths))
    if kind == "regression":
        return metrics.mean_absolute_error(truths, model.predict(paths))
    said = np.int32(model.predict(paths))
    return metrics.cohen_kappa_score(truths[:, 0], said, weights="quadratic")


def rows_of(path):
    return [*csv.DictReader(path.read_text("utf-8-sig").splitlines())]


def test_it_learns_and_reports_scikit_learns_score(task, capsys):
    result = task.model.result
    expected = oracle(task.kind, task.model, task.paths, task.truths)
    assert result["target"] == task.kind and result["val_score"] > GOOD[task.kind]
    assert result["headline"]["value"] == pytest.approx(expected, rel=1e-4)
    assert result["headline"]["groups"] == tasks.TESTED // 2
    found = task.model.evaluate(group=PART)
    assert found["by_group"]["count"] == 30
    stored = result["scores"] | {"headline": result["headline"]}
    for pair in zip(*map(jax.tree.leaves, ({k: found[k] for k in stored}, stored)), strict=True):
        assert pair[0] == pair[1] or pair[0] == pytest.approx(pair[1], rel=1e-3)
    other = (
        task.model.evaluate(task.paths, np.squeeze(task.truths))
        if task.kind != "multilabel"
        else found
    )
    assert other["headline"]["value"] == pytest.approx(expected, rel=1e-4)
    assert main(["evaluate", str(task.run), f"--data={task.settings['data.source']}"]) == 0
    assert result["headline"]["measure"].replace("_", " ") in capsys.readouterr().out
    assert max(row["val_score"] for row in toys.history(task.run)) == pytest.approx(
        result["val_score"], rel=0.02
    )
    assert min(toys.history(task.run)[0]["sufficiency"]) > 0


def test_check_writes_a_table_that_reads_as_the_same_labels(task, tmp_path):
    told = ["--cross_validate=0", *[f"--target={task.kind}"] * (task.kind == "ordinal")]
    assert main(["check", task.settings["data.source"], f"--output={tmp_path}", *told]) == 0
    stored = pq.read_table(task.run / "images.parquet").to_pylist()
    listed = rows_of(tmp_path / "images.csv")
    assert [row["label"].removeprefix("'") for row in listed] == [row["label"] for row in stored]
    again = task.model.evaluate(tmp_path / "images.csv", split="val")
    assert again["loss"] == pytest.approx(task.model.evaluate(split="val")["loss"], rel=1e-4)


def test_a_stopped_run_resumes_to_the_same_model(task, tmp_path):
    def stop(row):
        if row["epoch"] == 5:
            raise KeyError

    settings = {k: v for k, v in task.settings.items() if k != "data.source"}
    with pytest.raises(KeyError):
        pib_jax.fit(task.settings["data.source"], workdir=tmp_path, callback=stop, **settings)
    result = pib_jax.fit(task.settings["data.source"], workdir=tmp_path, **settings).result
    assert result["resumed_from_step"] == 30
    assert all(
        result.get(k) == task.model.result.get(k) for k in ("model", "target_state", "scores")
    )


def test_every_route_of_the_images_gives_the_same_training(task, tmp_path):
    short = {"train.epochs": 2, "train.probe": False, "train.report": False}
    routes = (
        {"data.resident": "off"},
        {"data.resident": "on"},
        {"data.resident": "on", "data.cache_mb": 0},
    )
    found = [
        fit(task, tmp_path / str(n), **short, **one).result["model"] for n, one in enumerate(routes)
    ]
    assert found[0] == found[1] == found[2]


def test_a_changed_label_is_noticed(task, tmp_path, refused):
    data = shutil.copytree(task.paths[0].parents[1], tmp_path / "data") / f"{task.kind}.csv"
    probe(task, tmp_path / "run", **{"data.source": data})
    header, first, *rest = csv.reader(data.read_text().splitlines())
    first[1] = (
        f"{float(first[1]) + 0.01}" if task.kind == "regression" else str(int(first[1] == "0"))
    )
    with data.open("w", newline="") as file:
        csv.writer(file).writerows([header, first, *rest])
    changes = {"train.probe_only": True, "data.source": data}
    assert "labels have been replaced" in refused(
        *toys.flags(task.settings | changes, tmp_path / "run")
    )


def test_folds_score_and_calibrate_a_model_of_all_images(task, tmp_path):
    changes = {
        "data.cross_validate": 3,
        "train.epochs": 4,
        "train.keep_probe": True,
        "train.test": False,
    }
    result = fit(task, tmp_path / "run", **changes).result
    assert (result["headline"]["split"], result["headline"]["images"]) == ("folds", 140)
    assert result["val_score"] > GOOD[task.kind]
    assert result.get("target_state", {}).get("margin", 1) > 0
    found = pib_jax.load(tmp_path / "run").evaluate(split="val")
    assert found["headline"]["value"] == pytest.approx(result["headline"]["value"])


def test_a_refit_and_next_weeks_run_keep_the_target(task, tmp_path):
    first = probe(task, tmp_path / "first")
    refit = first.refit(tmp_path / "refit").result
    assert (refit["target"], refit["headline"]["images"]) == (task.kind, tasks.COUNT)
    frozen = {"train.init_from": task.run, "train.epochs": 1, "train.learning_rate": 0.0}
    later = fit(task, tmp_path / "later", **frozen | {"train.probe": False})
    assert later.result["val_score"] == pytest.approx(task.model.result["val_score"], rel=1e-4)


def test_predict_python_and_every_export_agree(task, table, tmp_path):
    paths, model = task.paths[:8], task.model
    folder = model.export(tmp_path / "model", ["onnx", "onnx_int8", "stablehlo"], int8_tolerance=20)
    for flags in ([], [f"--group={PART}"]):
        ours = table(
            "predict",
            task.run,
            *paths,
            "--top_k=1",
            *flags,
            *["--per_class"] * (task.kind == "ordinal"),
        )
        script = [sys.executable, "-I", folder / "classify.py", *paths, *flags]
        printed = subprocess.run(script, capture_output=True, text=True, check=True).stdout
        theirs = [*csv.DictReader(printed.splitlines())]
        assert len(ours) == 8 // (1 + len(flags)) and set(ours[0]) == set(theirs[0])
        for own, other in zip(ours, theirs, strict=True):
            for name, cell in own.items():
                numeric = cell.replace(".", "").isdecimal()
                assert (
                    float(cell) == pytest.approx(float(other[name]), abs=2e-3)
                    if numeric
                    else cell == other[name].removeprefix("'")
                )
        python = model.classify_groups(paths, PART) if flags else model.classify(paths)
        for row, one in zip(ours, python, strict=True):
            if task.kind == "regression":
                assert [float(row[k]) for k in ("label", "low", "high")] == pytest.approx(
                    [one.label, *one.interval]
                )
            else:
                assert row["label"] == (
                    one.label if task.kind == "ordinal" else "; ".join(one.label) or "(none)"
                )
    card, pixels = json.loads((folder / "model.json").read_text()), model.preprocess(paths)
    outputs = classify.Classifier(folder).run(pixels)
    program = jax.export.deserialize(bytearray((folder / "model.stablehlo").read_bytes())).call(
        pixels
    )
    decided = card["output"]["name"]
    np.testing.assert_allclose(
        program[decided] if isinstance(program, dict) else program, outputs[decided], 1e-3, 1e-5
    )
    assert (outputs[decided].dtype.name, card["input"]["shape"]) == (
        card["output"]["dtype"],
        ["batch", 32, 16, 3],
    )
    scores = card["int8"][measure := card["headline"]["measure"]]
    assert scores["int8"] == pytest.approx(scores["float"], rel=0.2)
    assert ModelCard.load(folder / "README.md").data.eval_results[0].metric_type == measure
    assert subprocess.run([sys.executable, folder / "classify.py", "--check"]).returncode == 0


def test_foreign_images_are_marked_and_explained(task, tmp_path):
    blank, own = task.model.classify([np.full((32, 16, 3), 255, np.uint8), task.paths[0]])
    assert blank.foreign and not own.foreign
    (one,) = task.model.explain(task.paths[:1], output=tmp_path)
    stored = {
        row["path"]: row["label"] for row in pq.read_table(task.run / "images.parquet").to_pylist()
    }
    assert all(stored[near.path[near.path.index("images") :]] == near.label for near in one.nearest)
    assert one.heat.shape == (32, 16) and one.heat.max() == 1 and one.picture().size == (224, 448)
    assert (
        one.label == pytest.approx(own.label) and len(rows_of(tmp_path / "explanations.csv")) == 1
    )


def test_compare_gives_each_runs_own_score(task, tmp_path, capsys):
    poor = fit(
        task,
        tmp_path / "poor",
        **{"train.epochs": 1, "train.learning_rate": 0.0, "train.probe": False},
    )
    record = poor.compare(task.model, output=tmp_path / "page")
    for when, model in (("before", poor), ("after", task.model)):
        assert record["headline"][when]["value"] == pytest.approx(
            model.result["headline"]["value"], 1e-4
        )
    assert len(rows_of(tmp_path / "page" / "changes.csv")) == len(record["changed"]) > 0
    assert main(["compare", str(poor.workdir), str(task.run)]) == 0
    assert "The second run is better" in capsys.readouterr().out


def test_suggested_images_train_once_they_are_labelled(task, tmp_path, capsys):
    pool = toys.write_folders(tmp_path / "pool", {"new": 9})
    assert (
        main(["suggest", str(task.run), str(pool), "--count=4", f"--output={tmp_path / 'next'}"])
        == 0
    )
    command = shlex.split(capsys.readouterr().out.rpartition(": pib ")[2])
    rows = rows_of(table := tmp_path / "next" / "to_label.csv")
    given = {
        "multilabel": ["blue; =red", "(none)"],
        "regression": ["77.5", "12"],
        "ordinal": ["0", "3"],
    }
    with table.open("w", newline="") as file:
        (writer := csv.DictWriter(file, rows[0])).writeheader()
        writer.writerows(
            row | {"label": label}
            for row, label in zip(rows, [*given[task.kind], "", ""], strict=True)
        )
    flags = toys.flags(task.settings | {"train.probe_only": True}, tmp_path / "run")[1:]
    assert main([*command, *flags]) == 0
    result = toys.result(tmp_path / "run")
    assert (result["target"], result["data"]["images"]["train"]) == (task.kind, 102)
    assert task.model.compare(tmp_path / "run")["headline"]["after"]["images"] == tasks.TESTED


def test_diagnose_measures_its_layers(task, tmp_path):
    task.model.diagnose(tmp_path, robustness_images=tasks.TESTED)
    assert all(float(row["separability"]) > 0 for row in rows_of(tmp_path / "layers.csv"))
    scores = task.model.result["scores"]
    clean = scores.get("mean_average_precision") or 100 * (
        scores.get("r2") or scores["quadratic_kappa"]
    )
    assert float(rows_of(tmp_path / "robustness.csv")[0]["accuracy"]) == pytest.approx(clean, 1e-3)


def test_a_suite_chooses_and_marks_the_best(task, tmp_path):
    settings = task.settings | {"train.probe": False, "train.report": False, "train.epochs": 6}
    settings |= {
        "suite.methods": "linear,pib_routed",
        "suite.seeds": 0,
        "suite.learning_rates": "1e-5,0.03",
    }
    del settings["train.learning_rate"]
    assert main(["suite", *toys.flags(settings, tmp_path)]) == 0
    rows = rows_of(tmp_path / "results.csv")
    assert {(row["measure"], row["learning_rate"]) for row in rows} == {
        (task.model.result["headline"]["measure"], "0.03")
    }
    best = (min if task.kind == "regression" else max)(float(row["score"]) for row in rows)
    paper = (tmp_path / "paper.tex").read_text()
    assert float(paper.split(r"\textbf{")[1].partition("}")[0]) == pytest.approx(best, rel=0.01)
    assert ("%" in (tmp_path / "table.md").read_text().splitlines()[0]) == (
        task.kind == "multilabel"
    )


def test_what_needs_classes_is_refused(task, finished_run, tmp_path, refused):
    assert "no classes to leave out" in refused("evaluate", task.run, "--present_classes")
    if task.kind == "ordinal":
        point = pib_jax.load(shutil.copytree(task.run, tmp_path / "run")).threshold(
            0.7, all_but="0"
        )
        assert point["operating_point"]["cost"]["recall"]["percent"] >= 70
        return
    assert "Only --foreign applies" in refused(
        "threshold", task.run, f"--of={task.model.classes[0]}"
    )
    assert "data.shots" in refused(*toys.flags(task.settings | {"data.shots": 2}, tmp_path))
    assert "One run's target is classification" in refused("compare", finished_run, task.run)
    if task.kind == "regression":
        assert "need probabilities" in refused("predict", task.run, task.paths[0], "--unsure=0.5")
        with pytest.raises(pib_jax.UserError, match="gives numbers"):
            task.model.predict_proba(task.paths[0])


def test_the_estimators_follow_scikit_learn(task, photos):
    paths, y = np.array(photos[0], object), np.squeeze(photos[1][task.kind])
    settings = {"probe_only": True, "precision": "float32"}
    settings |= {"target": "ordinal"} if task.kind == "ordinal" else {}
    kind = pib_jax.Regressor if task.kind == "regression" else pib_jax.Classifier
    estimator = kind(
        backbone=task.settings["model.backbone"], image_size="32x16", settings=settings
    )
    fitted = pickle.loads(
        pickle.dumps(clone(estimator).fit(paths[:140], y[:140], np.arange(140) // 2))
    )
    assert fitted.model_.result["target"] == task.kind and fitted.score(paths[140:], y[140:]) > 0.5
    assert fitted.predict(paths[140:]).shape == y[140:].shape
    if task.kind == "regression":
        low, high = fitted.predict_interval(paths[140:]).T
        assert np.mean((low <= y[140:]) & (y[140:] <= high)) > 0.75 and (low < high).all()


def test_lists_of_names_in_python(photos, toy_settings, tmp_path):
    names = [
        [name for name, mark in zip(tasks.LABELS, row, strict=True) if mark]
        for row in photos[1]["multilabel"]
    ]
    settings = {
        "backbone": toy_settings["model.backbone"],
        "image_size": (32, 16),
        "probe_only": True,
    }
    model = pib_jax.fit(photos[0], names, workdir=tmp_path, **settings)
    right = [
        set(said) == set(true) for said, true in zip(model.predict(photos[0]), names, strict=True)
    ]
    assert set(model.classes) == set(tasks.LABELS) and np.mean(right) > 0.8


def test_the_pages_work_in_a_browser(task, tmp_path, require):
    with viewers.browse(task.run / "report.html") as page:
        assert (
            task.model.result["headline"]["measure"].replace("_", " ")
            in page.inner_text("body").lower()
        )
    task.model.suggest(
        toys.write_folders(tmp_path / "pool", {"new": 2}), 2, output=tmp_path / "next"
    )
    with viewers.browse(tmp_path / "next" / "to_label.html", scripts=1) as page:
        card, clicks = (
            page.locator("figure").first,
            {"multilabel": ["blue", "(none)", "=red", "blue"]},
        )
        for name in clicks.get(task.kind, ["1", "2"] * (task.kind == "ordinal")):
            card.get_by_role("button", name=name, exact=True).click()
        expected = {"multilabel": "=red; blue", "ordinal": "2", "regression": ""}[task.kind]
        assert card.locator("input").input_value() == expected
    folder, paths = (
        task.model.export(tmp_path / "model", "onnx"),
        [*task.paths[:5], tmp_path / "pool/new/0.png"],
    )
    (folder / "node_modules").symlink_to(
        require(os.environ.get("PIB_WEB_RUNTIME", "onnxruntime-web"))
    )
    with viewers.served(folder) as page:
        page.locator("input").set_input_files(paths)
        page.locator("article").nth(5).wait_for()
        headings = page.locator("article h2").all_inner_texts()[::-1]
        pixels = np.uint8(page.evaluate(viewers.SEEN)).reshape(-1, 32, 16, 4)[..., :3]
    np.testing.assert_array_equal(pixels, task.model.preprocess(paths))
    for heading, said in zip(headings, task.model.predict(paths), strict=True):
        if task.kind == "regression":
            assert float(heading.removeprefix("grams: ")) == pytest.approx(said, rel=2e-3)
        else:
            assert heading == (said if task.kind == "ordinal" else "; ".join(said) or "(none)")
