"""Runs and suites of 9d0f3a7 open, resume and grow. Never regenerate `released/`; add to it.

`stored.tar.xz` holds what that commit wrote for the commands below. The runs in `stopped/` got
Ctrl-C within an epoch, and those in `whole/` were then resumed to their end. `predictions.json` has
what each finished run said of four images.
"""

import csv
import dataclasses
import json
import shutil
import tarfile

import numpy as np
import pytest
import toys

import pib_jax
from pib_jax.config.keys import KEYS
from pib_jax.config.presets import RECIPES
from pib_jax.main import main
from pib_jax.store.migrations import migrate
from pib_jax.store.run_folder import RunFolder

RELEASED = toys.ROOT / "tests" / "released"
SMALL = {
    "model.backbone": "tiny",
    "data.image_size": 16,
    "train.precision": "float32",
    "train.devices": 1,
    "train.report": False,
}
DIGITS = SMALL | {"data.source": "demo/digits", "data.shots": 8}
PHOTOS = SMALL | {"data.source": "../photos", "data.group": r"(part\d+)_"}
UNTRAINED = {"train.learning_rate": 0, "train.solve_head": False, "model.head_init": "zero"}
COMMANDS = {
    "runs/digits-pib_routed-tiny-seed0-3e7aee54": [
        "--config=demo",
        *(f"--config.{key}={value}" for key, value in (SMALL | {"train.epochs": 2}).items()),
    ],
    "runs/digits-pib_routed-tiny-seed0-705e6845": toys.flags(DIGITS | {"train.minutes": 0.5}),
    "tuned": toys.flags(PHOTOS | {"train.epochs": 6}, "tuned"),
    "kept_probe": toys.flags(PHOTOS | UNTRAINED | {"train.steps": 21}, "kept_probe"),
}
SUITE = DIGITS | {"train.minutes": 0.33, "suite.methods": "pib_routed", "suite.seeds": 0}
SUITE["suite.learning_rates"] = "0.01,0.03"


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    """Every test here runs under other defaults than that release had."""
    with tarfile.open(RELEASED / "9d0f3a7" / "stored.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    pib_jax.extend.load(RELEASED / "fcf04bd" / "tiny.py")
    for name, value in {"model.prompt_length": 4, "train.weight_decay": 0.5}.items():
        monkeypatch.setitem(KEYS, name, dataclasses.replace(KEYS[name], default=value))
    monkeypatch.setitem(RECIPES, "tuned", {"": RECIPES["tuned"][""] | {"loss.strength": 3.0}})
    return tmp_path


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_predicts(run, name, stored, tolerance=1e-4):
    noise = (np.arange(2 * 16 * 16 * 3) * 7 % 251).astype(np.uint8).reshape(2, 16, 16, 3)
    photos = [stored / "photos" / path for path in ("dent/part000_0.png", "stain/part203_1.png")]
    found = pib_jax.load(run).classify([*noise, *photos])
    expected = json.loads((stored / "predictions.json").read_text())[name]
    point = RunFolder(run).thresholds()["operating_point"]  # It now catches foreign images too.
    # A refit has lost the temperature and the thresholds that it borrowed.
    power = toys.result(stored / "whole" / name)["temperature"] if "refit" in name else 1
    for ours, (probabilities, label, foreign) in zip(found, expected, strict=True):
        probabilities = np.power(probabilities, power) / np.power(probabilities, power).sum()
        np.testing.assert_allclose([*ours.probabilities.values()], probabilities, atol=tolerance)
        assert (ours.foreign is None) == (foreign is None or name == "refit")
        assert ours.label == (point["name"] if point and ours.foreign else label)


def test_every_finished_run_predicts_as_it_did_and_is_left_as_it_was(stored):
    before, names = files_in(stored), json.loads((stored / "predictions.json").read_text())
    for name in names:
        assert_predicts(stored / "whole" / name, name, stored)
        assert "\nModel " in repr(pib_jax.load(stored / "whole" / name))
    assert len(names) == 11 and files_in(stored) == before


@pytest.mark.parametrize("name", ["tuned", "kept_probe", "probe_only", "next"])
def test_a_run_scores_its_moved_data_as_it_did(stored, name):
    model = pib_jax.load(stored / "whole" / name)
    scores = model.evaluate(stored / "photos")
    assert scores["accuracy"] == pytest.approx(model.result["test_accuracy"])
    assert scores["groups"] == model.result["test_groups"]


@pytest.mark.parametrize("name", COMMANDS)
def test_the_old_command_resumes_a_stopped_run_to_the_same_end(stored, monkeypatch, name):
    monkeypatch.chdir(stored / "stopped")
    kept = {
        p: text for p, text in files_in(stored / "stopped" / name).items() if p.suffix == ".npy"
    }
    assert main(COMMANDS[name]) == 0
    toys.assert_resumed_to(stored / "stopped" / name, stored / "whole" / name)
    assert_predicts(stored / "stopped" / name, name, stored, tolerance=2e-3)
    assert kept.items() <= files_in(stored / "stopped" / name).items()
    assert main(COMMANDS[name]) == 0 and len(list((stored / "stopped" / "runs").iterdir())) == 2


def test_the_old_command_finds_a_finished_run_and_another_is_refused(stored, monkeypatch, refused):
    monkeypatch.chdir(stored / "whole")
    before = files_in(stored / "whole" / "runs")
    for name, command in COMMANDS.items():
        assert main(command) == 0
        assert "seed (0 there, 1 now)" in refused(*command, "--config.seed=1", f"--workdir={name}")
    assert files_in(stored / "whole" / "runs") == before
    assert "train.epochs (6 there, 'auto' now)" in refused(*toys.flags(PHOTOS, "tuned"))


@pytest.mark.parametrize(
    ("source", "refit"), [("tuned", "refit"), ("kept_probe", "refit_of_probe")]
)
def test_a_refit_of_an_old_run_is_the_one_that_it_made(stored, source, refit):
    command = ["refit", str(stored / "whole" / source), f"--data={stored / 'photos'}"]
    assert main([*command, f"--workdir={stored / 'again'}", "--cross_validate=0"]) == 0
    assert_predicts(stored / "again", refit, stored, tolerance=2e-3)


def test_a_stopped_suite_resumes_and_grows(stored):
    new, old = (stored / part / "suite" for part in ("stopped", "whole"))
    assert main(["suite", *toys.flags(SUITE | {"suite.seeds": "0,1"}, new)]) == 0
    (first, second), (expected,) = (
        csv.DictReader((suite / "results.csv").read_text().splitlines()) for suite in (new, old)
    )
    assert first["run"] == expected["run"]
    toys.assert_resumed_to(new / first["run"], old / first["run"])
    toys.assert_same_but_for_the_seed(new / first["run"], new / second["run"])


def test_a_run_whose_result_was_lost_scores_again_with_its_probe(stored, monkeypatch):
    monkeypatch.chdir(stored / "whole")
    shutil.move("kept_probe/result.json", stored)
    assert main(COMMANDS["kept_probe"]) == 0
    assert_predicts(stored / "whole" / "kept_probe", "kept_probe", stored)
    probe = toys.result(stored / "whole" / "kept_probe")["probe"]
    assert probe == toys.result(stored)["probe"] | {"score": probe["accuracy"], "unit": "groups"}


def test_an_arm_keeps_its_own_version_of_the_recipe(tmp_path):
    record = json.loads((tmp_path / "whole" / "suite" / "suite.json").read_text())
    record["plan"]["arms"]["third"] = {"method": "vpt", "recipe_edition": 3}
    plan = migrate("suite", tmp_path, record)["plan"]
    assert plan["arms"]["third"] == {"method": "vpt"}
    assert plan["name_parts"] == {
        "pib_routed": {"recipe_edition": 4},
        "third": {"recipe_edition": 3},
    }
    recipes = plan["presets"]["recipes"], plan["own_presets"]["third"]["recipes"]
    assert [one["tuned"][""].get("model.peft") for one in recipes] == [["lora"], None]


def test_every_key_has_a_value_for_the_runs_that_came_before_it(tmp_path):
    """A new key needs a step in `store/migrations`, or else old runs would follow its default."""
    old = migrate("config", tmp_path, {"format_version": 1})
    assert KEYS.keys() <= old.keys()
