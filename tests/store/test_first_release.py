"""What a release stored must open in every later one. Never regenerate `released/`; add to it."""

import json
import shutil

import numpy as np
import pytest
import toys

import pib_jax
from pib_jax.config.build import flatten
from pib_jax.main import main
from pib_jax.pipeline.request import locate_run
from pib_jax.suite.folder import SuiteFolder
from pib_jax.suite.planning import make_plan

RELEASES = [toys.ROOT / "tests" / "released" / "fcf04bd"]


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def test_a_run_gives_the_probabilities_that_it_gave(stored, vit):
    model = pib_jax.load(stored / "run", backbone=vit)
    images = (np.arange(2 * 16 * 16 * 3) * 7 % 251).astype(np.uint8).reshape(2, 16, 16, 3)
    expected = json.loads((stored / "probabilities.json").read_text())
    np.testing.assert_allclose(model.predict_proba(images), expected, atol=1e-5)
    assert model.classes == toys.CLASSES and "pib_routed" in repr(model)
    assert (model.export(stored / "model", ["onnx"]) / "model.onnx").exists()


def test_a_run_is_diagnosed_and_resumed(stored, vit, toy_settings):
    run, before = stored / "run", toys.result(stored / "run")
    moved = [f"--data={toy_settings['data.source']}", f"--backbone={vit}", "--devices=1"]
    assert (
        main(["diagnose", str(run), f"--output={stored / 'out'}", "--robustness_images=0", *moved])
        == 0
    )
    (run / "result.json").unlink()
    assert main(toys.flags(toy_settings | {"model.peft": "lora", "train.probe": True}, run)) == 0
    after = toys.result(run)
    assert (after["resumed_from_step"], after["probe"]) == (9, before["probe"])
    assert after["test_accuracy"] == before["test_accuracy"]


def test_a_suite_gives_the_results_that_it_gave(stored):
    expected = (stored / "suite" / "results.csv").read_text()
    (stored / "suite" / "results.csv").unlink()
    assert main(["suite", f"--workdir={stored / 'suite'}", "--tables_only"]) == 0
    assert (stored / "suite" / "results.csv").read_text() == expected and expected.count("\n") == 2


FIRST_TUNED = toys.ROOT / "tests" / "released" / "fcf04bd" / "tuned"
TUNED = {"data.source": "demo/digits", "recipe": "tuned"}


def test_a_run_begun_under_the_first_tuned_recipe_is_found_and_continued(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    latest, fresh = locate_run(TUNED, None)
    shutil.copytree(FIRST_TUNED, tmp_path / "runs")
    config, folder = locate_run(TUNED, None)
    assert folder.started and folder.path != fresh.path
    assert folder.moved_inputs(flatten(config)) == []
    assert flatten(locate_run(TUNED, folder.path)[0]) == flatten(config)
    assert (config.recipe_edition, config.train.centre_head) == (1, False)
    assert (latest.recipe_edition, latest.train.centre_head) == (4, True)


def test_a_run_begun_under_the_second_tuned_recipe_is_found(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    begun, folder = locate_run(TUNED | {"recipe_edition": 2}, None)
    assert folder.path.name == "digits-pib_routed-auto-seed0-70eb7124"  # As 193389b named it.
    folder.path.mkdir(parents=True)
    folder.write("config.json", begun.to_dict())
    config, found = locate_run(TUNED, None)
    assert found.path == folder.path and found.moved_inputs(flatten(config)) == []
    assert config.train.rate_scale.head == 0.1 and "train.rate_scale.head" not in config.auto


def test_a_suite_begun_under_the_first_tuned_recipe_stays_under_it():
    folder = SuiteFolder(FIRST_TUNED / "suite")
    old = folder.extended_by(make_plan(folder.with_own_defaults(TUNED | {"suite.seeds": (0, 1)})))
    new = make_plan(TUNED | {"suite.methods": ("vpt",), "suite.learning_rates": (0.01,)})
    before, now = (
        plan.finals(plan.cells()[0], plan.choices(plan.cells()[0])[0]) for plan in (old, new)
    )
    assert before[0].path.name == "final-seed0-647570cb" != now[0].path.name
    assert [trial.config().recipe_edition for trial in (*before, now[0])] == [1, 1, 4]
