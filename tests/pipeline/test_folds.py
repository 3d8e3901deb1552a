"""Cross-validation, and validating only at the end."""

import csv

import numpy as np
import pytest
import toys
from data.pictures import table_of

import pib_jax
from pib_jax.data.folds import deal
from pib_jax.main import main
from pib_jax.pipeline.data import open_data
from pib_jax.pipeline.request import run_config


def names(source):
    return {source.name(index) for index in range(len(source))}


def test_the_folds_of_one_shuffle_score_every_image_once(toy_settings):
    plain = open_data(run_config(toy_settings)).splits
    pool = names(plain["train"]) | names(plain["val"])
    runs = [open_data(run_config(toy_settings | {"data.folds": 3, "seed": s})) for s in range(4)]
    held = [names(run.splits["val"]) for run in runs]
    assert sorted(name for fold in held[:3] for name in fold) == sorted(pool)
    assert held[3] not in held[:3]
    for run, fold in zip(runs, held, strict=True):
        assert names(run.splits["train"]) == pool - fold
        assert names(run.splits["test"]) == names(plain["test"])
        assert len(run.contents["val"]) == len(fold) and not run.official
    counts = np.array([np.bincount(run.splits["val"].labels) for run in runs])
    assert np.ptp(counts, axis=0).max() <= 1


def test_copies_share_a_fold():
    fold = deal(table_of(np.arange(30) % 2, np.arange(30) % 10), 4, 0)
    assert (fold.reshape(3, 10) == fold[:10]).all() and len(set(fold)) == 4


@pytest.mark.heavy
def test_a_suite_gives_each_seed_its_fold(toy_settings, tmp_path):
    changes = {"data.folds": 2, "train.test": False, "train.select": "last"}
    changes |= {"train.validate": "end", "suite.seeds": "0,1", "suite.methods": "pib_routed"}
    assert main(["suite", *toys.flags(toy_settings | changes, tmp_path)]) == 0
    rows = list(csv.DictReader((tmp_path / "results.csv").read_text("utf-8-sig").splitlines()))
    runs = [tmp_path / row["run"] for row in rows]
    assert [toys.result(run)["data"]["images"]["val"] for run in runs] == [31, 30]
    assert [row["val_accuracy"] is None for row in toys.history(runs[0])] == [True, True, False]
    # Each is diagnosed and scored on its own fold, also when the data is named anew.
    options = [f"--output={tmp_path / 'diagnosis'}", "--robustness_images=99"]
    assert main(["diagnose", *map(str, runs), *options]) == 0
    table = (tmp_path / "diagnosis" / "robustness.csv").read_text("utf-8-sig").splitlines()
    clean = [float(row["accuracy"]) for row in csv.DictReader(table) if "clean" in row.values()]
    expected = [toys.result(run)["val_accuracy"] for run in runs]
    assert clean == pytest.approx(expected, abs=0.01)
    again = pib_jax.load(runs[1]).evaluate(toy_settings["data.source"], split="val")
    assert (again["images"], again["accuracy"]) == (30, pytest.approx(expected[1]))


def test_impossible_folds_are_refused(toy_settings, tmp_path, refused):
    for folds, message in ((1, "nothing to train on"), (500, "there are 61")):
        assert message in refused(*toys.flags(toy_settings | {"data.folds": folds}, tmp_path / "r"))
