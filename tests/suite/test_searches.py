"""A suite's budgets: a grid per method, early stopping, reuse, and going on from its folder."""

import csv
import json
import shutil

import pytest
import toys

from pib_jax.config.build import flatten
from pib_jax.config.files import parse_overrides, read_config
from pib_jax.main import main
from pib_jax.store.run_folder import RunFolder
from pib_jax.suite.folder import SuiteFolder
from pib_jax.suite.planning import make_plan
from pib_jax.suite.reuse import identity

ONE = {
    "suite.seeds": 0,
    "suite.methods": "vpt",
    "suite.learning_rates": "0.001,0.03",
    "train.epochs": 2,
}


def suite(settings, workdir, *flags):
    settings = {key: value for key, value in settings.items() if key != "train.learning_rate"}
    return main(["suite", *toys.flags(settings, workdir), *flags])


def rows(workdir, name="results.csv"):
    return list(csv.DictReader((workdir / name).read_text(encoding="utf-8").splitlines()))


@pytest.fixture(scope="module")
def first(toy_settings, tmp_path_factory):
    """Do not change it; copy it first."""
    workdir = tmp_path_factory.mktemp("suites") / "first"
    assert suite(toy_settings | ONE, workdir) == 0
    return workdir


def test_an_arm_searches_its_own_grid_and_the_folder_remembers_it(toy_settings, tmp_path, refused):
    arms = {
        "vpt": {},
        "own": {
            "method": "vpt",
            "suite.learning_rates": [0.01],
            "suite.search": {"train.weight_decay": [0, 0.1, 0.2]},
        },
        "fixed": {"method": "vpt", "suite.learning_rates": [], "train.learning_rate": 0.02},
    }
    settings = (
        toy_settings | ONE | {"suite.methods": "vpt,own,fixed", "suite.arms": json.dumps(arms)}
    )
    assert suite(settings, tmp_path) == 0
    searched = [
        (row["method"], row["learning_rate"], row["train.weight_decay"])
        for row in rows(tmp_path, "search.csv")
    ]
    assert searched == [
        ("vpt", "0.001", ""),
        ("vpt", "0.03", ""),
        *(("own", "0.01", decay) for decay in ("0.0", "0.1", "0.2")),
    ]
    assert [row["learning_rate"] for row in rows(tmp_path)] == ["0.03", "0.01", "0.02"]
    assert "| Search runs per task | 2 | 3 | 0 |" in (tmp_path / "table.md").read_text(
        encoding="utf-8"
    )

    assert main(["suite", f"--workdir={tmp_path}", "--config.suite.seeds=1"]) == 0
    assert len(rows(tmp_path)) == 6 and len(rows(tmp_path, "search.csv")) == 5
    arms["own"]["suite.learning_rates"] = [0.02]
    wider = make_plan(
        SuiteFolder(tmp_path).own_settings(
            parse_overrides(
                [
                    "--config.suite.learning_rates=0.001,0.03",
                    f"--config.suite.arms={json.dumps(arms)}",
                ]
            )
        )
    )
    assert SuiteFolder(tmp_path).extended_by(wider).grid_of("own")["train.learning_rate"] == (
        0.01,
        0.02,
    )
    again = ["suite", f"--workdir={tmp_path}", "--dry_run", "--no_estimate"]
    del arms["own"]["suite.search"]
    assert "the keys that own searches" in refused(
        *again, f"--config.suite.arms={json.dumps(arms)}"
    )


def test_early_stopping_runs_only_the_best_of_the_short_runs_in_full(
    toy_settings, tmp_path, capsys
):
    rates = "0,1e-7,1e-6,0.01,0.03,1e12"
    settings = (
        toy_settings
        | ONE
        | {"suite.learning_rates": rates, "suite.early_stopping": True, "train.epochs": 10}
    )
    assert suite(settings, tmp_path, "--dry_run", "--no_estimate") == 0
    assert "9 runs to do: 8 search and 1 final" in capsys.readouterr().out
    assert suite(settings, tmp_path) == 1  # The last rate diverges.
    searched = rows(tmp_path, "search.csv")
    assert [row["stage"] for row in searched] == ["short"] * 6 + ["search"] * 2
    finished = [row for row in searched if row["status"] == "finished"]
    assert [len(toys.history(tmp_path / row["run"])) for row in finished] == [2] * 5 + [10] * 2
    best = sorted(finished[:5], key=lambda row: -float(row["val_accuracy"]))[:2]
    assert {row["learning_rate"] for row in searched[6:]} == {row["learning_rate"] for row in best}
    winner = max(searched[6:], key=lambda row: float(row["val_accuracy"]))
    assert rows(tmp_path)[0]["learning_rate"] == winner["learning_rate"]


def test_an_arm_with_only_its_own_search_follows_the_shared_rates(tmp_path):
    arms = {"lora": {"suite.search": {"peft.lora.rank": (4, 16)}}}
    folder = SuiteFolder(tmp_path)
    folder.save(make_plan({"data.source": "demo/digits", "suite.arms": arms}), {})
    given = folder.with_own_defaults(folder.own_settings({"suite.learning_rates": (0.1,)}))
    grid = folder.extended_by(make_plan(given)).grid_of("lora")
    assert grid == {"train.learning_rate": (0.001, 0.003, 0.01, 0.1), "peft.lora.rank": (4, 16)}


def test_a_survivor_that_diverges_gives_its_place_to_the_next(finished_run, tmp_path):
    given = {"suite.learning_rates": (1.0, 2.0, 3.0, 4.0), "suite.early_stopping": True}
    plan, folder = make_plan({"data.source": "demo/digits"} | given), SuiteFolder(tmp_path)
    cell = plan.cells()[0]
    for score, trial in enumerate(plan.short_runs(cell)):
        folder.run(trial).write("result.json", toys.result(finished_run) | {"val_score": score})
    assert folder.pending(plan, cell) == plan.search(cell)[2:]
    folder.record_failure(plan.search(cell)[3], "", diverged=True)
    assert folder.pending(plan, cell) == plan.search(cell)[1:3]


def test_a_wider_grids_dry_run_counts_only_the_new_points(first, capsys):
    flags = ["--config.suite.learning_rates=0.0001", "--dry_run", "--no_estimate"]
    assert main(["suite", f"--workdir={first}", *flags]) == 0
    assert "1 runs to do: 1 search and 0 final.\nThat is if" in capsys.readouterr().out


def test_a_folder_keeps_its_executor_but_gives_no_commands(first, tmp_path, refused):
    assert "needs --config" in refused("suite", f"--workdir={tmp_path / 'new'}")
    copy = shutil.copytree(first, tmp_path / "suite")
    record = json.loads((copy / "suite.json").read_text())
    record["executor"] = {"suite.executor": "slurm", "suite.slurm": {"setup": ["touch x"]}}
    (copy / "suite.json").write_text(json.dumps(record))
    assert "never taken from a folder" in refused("suite", f"--workdir={copy}")
    record["executor"]["suite.slurm"] = {"partitoin": "gpu"}
    (copy / "suite.json").write_text(json.dumps(record))
    assert "partitoin" in refused("suite", f"--workdir={copy}", "--config.suite.seeds=7")
    del record["executor"]
    (copy / "suite.json").write_text(json.dumps(record | {"format_version": 1}))
    (copy / "jobs").mkdir()
    assert "Give suite.executor" in refused("suite", f"--workdir={copy}")


def test_the_bundled_studies_share_798_runs():
    runs = []
    for name in ("vtab", "ladder", "path_weighting", "depth", "length"):
        plan = make_plan(read_config(f"{name}:dtd"))
        for cell in plan.cells():
            trials = plan.search(cell) + plan.finals(cell, plan.choices(cell)[0])
            runs += [identity(flatten(trial.config())) for trial in trials]
    assert (19 * len(runs), 19 * (len(runs) - len(set(runs)))) == (3762, 798)


def test_another_suites_runs_are_copied_and_only_the_rest_trained(
    first, toy_settings, tmp_path, capsys
):
    arms = json.dumps({"renamed": {"method": "vpt", "model.prompt_dropout": 0}})
    settings = toy_settings | ONE | {"suite.methods": "renamed", "suite.arms": arms}
    settings |= {"suite.seeds": "0,1", "suite.reuse": first.parent}
    assert suite(settings, tmp_path, "--dry_run", "--no_estimate") == 0
    assert "runs to do: 0 search" in capsys.readouterr().out
    assert suite(settings, tmp_path) == 0
    assert capsys.readouterr().err.count("Starting") == 1
    (old,), (copied, new) = rows(first), rows(tmp_path)
    assert toys.result(tmp_path / copied["run"]) == toys.result(first / old["run"]) | {
        "reused_from": str(first / old["run"])
    }
    assert "reused_from" not in toys.result(tmp_path / new["run"])
    assert main(["suite", f"--workdir={tmp_path}"]) == 0


@pytest.mark.parametrize("changed", ["data", "backbone"])
def test_no_run_is_reused_once_its_inputs_have_changed(
    toy_settings, own_data, tmp_path, capsys, refused, changed
):
    vit = toys.write_checkpoint(tmp_path / "vit", toys.vit_weights())
    settings = (
        toy_settings
        | ONE
        | {"data.source": own_data, "model.backbone": vit, "suite.learning_rates": 0.03}
    )
    assert suite(settings, tmp_path / "a") == 0
    if changed == "data":
        (own_data / "test.txt").write_text("images/test_0.png 0\n")
    else:
        toys.write_checkpoint(vit, toys.vit_weights(seed=1))
    capsys.readouterr()
    assert suite(settings | {"suite.reuse": tmp_path / "a"}, tmp_path / "b") == 0
    assert "Starting" in capsys.readouterr().err
    assert "holds none" in refused(
        "suite", f"--workdir={tmp_path / 'b'}", f"--config.suite.reuse={vit}"
    )


def test_shots_and_other_test_sets_in_a_suite(toy_settings, tmp_path):
    other = toys.write_lists(tmp_path / "other", (("test", 9),))
    settings = toy_settings | ONE | {"suite.learning_rates": 0.03, "suite.seeds": "0,1"}
    assert suite(settings | {"data.shots": 6, "data.other_tests": other}, tmp_path / "suite") == 0
    results = [toys.result(tmp_path / "suite" / row["run"]) for row in rows(tmp_path / "suite")]
    assert [float(row["accuracy on other"]) for row in rows(tmp_path / "suite")] == [
        result["other_tests"][str(other)]["accuracy"] for result in results
    ]
    assert "Accuracy on " in (tmp_path / "suite" / "table.md").read_text(encoding="utf-8")
    seen = {
        RunFolder(tmp_path / "suite" / row["run"]).images.seen().tobytes()
        for row in rows(tmp_path / "suite")
    }
    assert len(seen) == 2 and results[0]["data"]["images"]["train"] == 18
