"""Runs and suites of fcf04bd open, resume and grow. Never regenerate `released/`; add to it.

`digits.tar.xz` holds what that commit wrote for the commands below. Those in `stopped/` were killed
after the first epoch of a run, or of a suite's final run. Those in `whole/` ran to their end.
"""

import csv
import json
import shutil
import tarfile

import numpy as np
import pytest
import toys

import pib_jax
from pib_jax.config.files import Command
from pib_jax.main import main
from pib_jax.pipeline.data import describe_data, open_data
from pib_jax.pipeline.request import open_request
from pib_jax.suite.folder import SuiteFolder
from pib_jax.suite.planning import make_plan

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
TUNED = {"data.source": "demo/digits", "recipe": "tuned"}

each_recipe = pytest.mark.parametrize("recipe", RUNS)


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(RELEASE / "digits.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return shutil.copytree(RELEASE, tmp_path, dirs_exist_ok=True)


@pytest.fixture
def pib(recipe, monkeypatch):
    def run(where, command="train", workdir=None, more=None):
        monkeypatch.chdir(where)
        settings = SETTINGS | {"recipe": recipe} | (more or {})
        assert main([command, EXTENSION, *toys.flags(settings, workdir)]) == 0

    return run


def test_a_run_gives_the_probabilities_that_it_gave(stored, vit):
    model = pib_jax.load(stored / "run", backbone=vit)
    images = (np.arange(2 * 16 * 16 * 3) * 7 % 251).astype(np.uint8).reshape(2, 16, 16, 3)
    expected = json.loads((stored / "probabilities.json").read_text())
    np.testing.assert_allclose(model.predict_proba(images), expected, atol=1e-5)
    assert model.classes == toys.CLASSES and "pib_routed" in repr(model)
    assert (model.export(stored / "model", ["onnx"]) / "model.onnx").exists()


def test_a_run_is_diagnosed_and_scored_again(stored, vit, toy_settings):
    run, before = stored / "run", toys.result(stored / "run")
    moved = [f"--data={toy_settings['data.source']}", f"--backbone={vit}", "--devices=1"]
    output = [f"--output={stored / 'out'}", "--robustness_images=0"]
    assert main(["diagnose", str(run), *output, *moved]) == 0
    (run / "result.json").unlink()
    assert main(toys.flags(toy_settings | {"model.peft": "lora", "train.probe": True}, run)) == 0
    after = toys.result(run)
    probe = before["probe"] | {"score": before["probe"]["accuracy"], "unit": "images"}
    assert (after["resumed_from_step"], after["probe"]) == (9, probe)
    assert after["test_accuracy"] == before["test_accuracy"]


def test_a_suite_gives_the_results_that_it_gave(stored):
    expected = (stored / "suite" / "results.csv").read_text()
    (stored / "suite" / "results.csv").unlink()
    assert main(["suite", f"--workdir={stored / 'suite'}", "--tables_only"]) == 0
    assert (stored / "suite" / "results.csv").read_text() == expected and expected.count("\n") == 2


def test_a_run_of_the_first_tuned_recipe_is_found_and_keeps_it(stored, monkeypatch):
    monkeypatch.chdir(stored)
    fresh = open_request(Command(TUNED), None)
    (run,) = shutil.copytree(stored / "tuned", stored / "runs").glob("digits-*")
    digits, inputs = open_data(fresh.config), json.loads((stored / "run/inputs.json").read_text())
    inputs |= {"classes": digits.classes, "data": describe_data(digits)}
    (run / "inputs.json").write_text(json.dumps(inputs))
    found = open_request(Command(TUNED), None)
    assert found.folder.path.name == run.name != fresh.folder.path.name
    assert (found.config.train.centre_head, fresh.config.train.centre_head) == (False, True)


def test_a_suite_of_the_first_tuned_recipe_stays_under_it():
    folder = SuiteFolder(RELEASE / "tuned" / "suite")
    old = folder.extended_by(make_plan(folder.with_own_defaults(TUNED | {"suite.seeds": (0, 1)})))
    new = make_plan(TUNED | {"suite.methods": ("vpt",), "suite.learning_rates": (0.01,)})
    before, now = (
        plan.finals(plan.cells()[0], plan.choices(plan.cells()[0])[0]) for plan in (old, new)
    )
    assert before[0].path.name == "final-seed0-647570cb"
    assert [t.config().train.optimizer for t in (*before, now[0])] == ["adamw", "adamw", "muon"]


@each_recipe
def test_a_finished_run_is_found_and_scores_as_it_did(stored, recipe, pib, capsys):
    run = stored / "whole" / RUNS[recipe]
    before = toys.result(run)
    pib(stored / "whole")
    assert f"{before['test_accuracy']:.2f}" in capsys.readouterr().out
    assert toys.result(run) == before and len(list(run.parent.iterdir())) == len(RUNS)
    assert main(["evaluate", str(run), EXTENSION, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["accuracy"] == pytest.approx(before["test_accuracy"])


@each_recipe
def test_a_stopped_run_resumes_to_the_same_end(stored, recipe, pib):
    pib(stored / "stopped")
    toys.assert_resumed_to(*(stored / part / RUNS[recipe] for part in ("stopped", "whole")))


@each_recipe
def test_a_stopped_suite_resumes_and_grows(stored, recipe, pib):
    new, old = (stored / part / f"suite-{recipe}" for part in ("stopped", "whole"))
    searched = {path: path.read_bytes() for path in new.glob("runs/*/*/*/result.json")}
    pib(stored / "stopped", "suite", new, SUITE | {"suite.seeds": "0,1"})
    (first, second), (expected,) = (
        csv.DictReader((suite / "results.csv").read_text().splitlines()) for suite in (new, old)
    )
    assert (first["run"], second["seed"]) == (expected["run"], "1")
    toys.assert_resumed_to(new / first["run"], old / first["run"])
    toys.assert_same_but_for_the_seed(new / first["run"], new / second["run"])
    assert {p: p.read_bytes() for p in new.glob("runs/*/*/search*/result.json")} == searched


@each_recipe
def test_a_finished_suite_is_left_as_it_was(stored, recipe, pib):
    suite = stored / "whole" / f"suite-{recipe}"
    files = [suite / "results.csv", suite / "search.csv", *suite.glob("runs/*/*/*/result.json")]
    before = [path.read_bytes() for path in files]
    pib(stored / "whole", "suite", suite, SUITE)
    assert [path.read_bytes() for path in files] == before
