"""Runs and suites of fcf04bd open, resume and grow, and its commands give the same losses.

`digits.tar.xz` holds what that commit wrote for the commands below. Those in `stopped/` were killed
after the first epoch of a run, or of a suite's final run. Those in `whole/` ran to their end.
"""

import csv
import json
import tarfile

import pytest
import toys
from flax.traverse_util import flatten_dict

from pib_jax.main import main

RELEASE = toys.ROOT / "tests" / "released" / "fcf04bd"
SETTINGS = {
    "data.source": "demo/digits",
    "model.backbone": "tiny",
    "data.image_size": 16,
    "train.epochs": 3,
    "train.precision": "float32",
    "train.devices": 1,
    "train.report": False,
}
SUITE = {"suite.methods": "pib_routed", "suite.seeds": 0, "suite.learning_rates": "0.01,0.03"}
RUNS = {
    "paper": "runs/digits-pib_routed-tiny-seed0-54024e26",
    "tuned": "runs/digits-pib_routed-tiny-seed0-31d387ac",
}
EXTENSION = f"--extension={RELEASE / 'tiny.py'}"

pytestmark = pytest.mark.parametrize("recipe", RUNS)


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(RELEASE / "digits.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.fixture
def pib(recipe, monkeypatch):
    def run(where, command="train", workdir=None, more=None):
        where.mkdir(exist_ok=True)
        monkeypatch.chdir(where)
        settings = SETTINGS | {"recipe": recipe} | (more or {})
        assert main([command, EXTENSION, *toys.flags(settings, workdir)]) == 0

    return run


def assert_same_run(ours, theirs):
    for new, old in zip(toys.history(ours), toys.history(theirs), strict=True):
        for name in ("train_loss", "task_loss"):
            assert new[name] == pytest.approx(old[name], rel=1e-3)
    new, old = toys.result(ours), toys.result(theirs)
    assert new["test_accuracy"] == pytest.approx(old["test_accuracy"], abs=0.3)  # One image.
    assert old.keys() <= new.keys() and new["data"] == old["data"]


def test_a_finished_run_is_found_and_scores_as_it_did(stored, recipe, pib, capsys):
    run = stored / "whole" / RUNS[recipe]
    before = toys.result(run)
    pib(stored / "whole")
    assert f"{before['test_accuracy']:.2f}" in capsys.readouterr().out
    assert toys.result(run) == before and len(list(run.parent.iterdir())) == len(RUNS)
    assert main(["evaluate", str(run), EXTENSION, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["accuracy"] == pytest.approx(before["test_accuracy"])


def test_a_stopped_run_resumes_to_the_same_end(stored, recipe, pib):
    pib(stored / "stopped")
    assert toys.result(stored / "stopped" / RUNS[recipe])["resumed_from_step"] > 0
    assert_same_run(*(stored / part / RUNS[recipe] for part in ("stopped", "whole")))


def test_a_new_run_has_the_same_name_choices_and_losses(stored, recipe, pib):
    pib(stored / "new", more={"recipe_edition": 3})
    new, old = (stored / part / RUNS[recipe] for part in ("new", "whole"))
    assert_same_run(new, old)
    ours, theirs = (json.loads((run / "config.json").read_text()) for run in (new, old))
    del theirs["data"]["cache_mb"]  # Its default is now at least 2048, and changes no result.
    for section in ("data", "model", "loss", "train"):
        new, old = (flatten_dict(config[section]) for config in (ours, theirs))
        assert {key: new[key] for key in old} == old


def test_a_stopped_suite_resumes_and_grows(stored, recipe, pib):
    new, old = (stored / part / f"suite-{recipe}" for part in ("stopped", "whole"))
    searched = {path: path.read_bytes() for path in new.glob("runs/*/*/*/result.json")}
    pib(stored / "stopped", "suite", new, SUITE | {"suite.seeds": "0,1"})
    (first, second), (expected,) = (
        csv.DictReader((suite / "results.csv").read_text().splitlines()) for suite in (new, old)
    )
    assert (first["run"], second["seed"]) == (expected["run"], "1")
    assert toys.result(new / first["run"])["resumed_from_step"] > 0
    assert_same_run(new / first["run"], old / first["run"])
    assert {
        path: path.read_bytes() for path in new.glob("runs/*/*/search*/result.json")
    } == searched


def test_a_finished_suite_is_left_as_it_was(stored, recipe, pib):
    suite = stored / "whole" / f"suite-{recipe}"
    files = [suite / "results.csv", suite / "search.csv", *suite.glob("runs/*/*/*/result.json")]
    before = [path.read_bytes() for path in files]
    pib(stored / "whole", "suite", suite, SUITE)
    assert [path.read_bytes() for path in files] == before
