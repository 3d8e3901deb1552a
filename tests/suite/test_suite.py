"""Suites: the plan, the protocols, resuming, and the executors."""

import csv
import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import toys

from pib_jax.config.files import read_config
from pib_jax.engine import gpus
from pib_jax.errors import UserError
from pib_jax.main import main
from pib_jax.pipeline import facts
from pib_jax.plan import cost
from pib_jax.store.run_folder import RunFolder
from pib_jax.suite import executors
from pib_jax.suite.planning import make_plan
from pib_jax.train.step import make_train_step

SMALL = {"suite.seeds": "0,1", "suite.learning_rates": "0.001,0.03", "train.epochs": 2}


def flags(settings, workdir):
    return ["suite", *toys.flags(SMALL | settings, workdir)]


def rows(workdir, name="results.csv"):
    return list(csv.DictReader((workdir / name).read_text(encoding="utf-8").splitlines()))


def tables(workdir):
    return {n: (workdir / n).read_text() for n in ("results.csv", "search.csv", "table.md")}


def stamps(workdir):
    return {path: path.stat().st_mtime_ns for path in workdir.rglob("result.json")}


def plan(spec, *overrides):
    return make_plan(read_config(spec, [f"--config.{flag}" for flag in overrides]))


def count(plan):
    cells = plan.cells()
    finals = [trial for cell in cells for trial in plan.finals(cell, plan.choices(cell)[0])]
    searches = [trial for cell in cells for trial in plan.search(cell)]
    assert len({trial.path for trial in finals + searches}) == len(finals + searches)
    return len(searches), len(finals)


@pytest.fixture(scope="module")
def settings(toy_settings):
    return toy_settings | SMALL


@pytest.fixture(scope="module")
def suite(settings, tmp_path_factory):
    """Do not change it; copy it first."""
    workdir = tmp_path_factory.mktemp("suite") / "suite"
    assert main(flags(settings, workdir)) == 0
    return workdir


@pytest.mark.parametrize(
    ("spec", "tasks", "columns"),
    [
        *(("vtab", 19, 2), ("vtab:dtd", 1, 2), ("fgvc", 5, 2), ("hta", 10, 2)),
        *(("ladder", 19, 5), ("path_weighting", 19, 4), ("depth", 19, 10), ("length", 19, 12)),
    ],
)
def test_the_number_of_runs_needs_no_data(spec, tasks, columns):
    assert count(plan(spec)) == (3 * tasks * columns, 3 * tasks * columns)


def test_the_dry_run_lists_all_19_tasks_and_writes_nothing(tmp_path, capsys):
    assert (
        main(["suite", "--config=vtab", f"--workdir={tmp_path}", "--dry_run", "--no_estimate"]) == 0
    )
    *lines, protocol, total = capsys.readouterr().out.splitlines()
    assert total == "228 runs to do: 114 search and 114 final." and "all 1,000" in protocol
    assert len({line.split(",")[0] for line in lines}) == 19 and not list(tmp_path.iterdir())


def test_the_dry_run_measures_what_is_left(suite, settings, capsys):
    more = {"suite.seeds": "0,1,2", "suite.methods": "vpt"}
    assert main([*flags(settings | more, suite), "--dry_run"]) == 0
    shown = capsys.readouterr().out
    assert "2 runs to do: 0 search and 2 final" in shown and "About 0.00 hours" in shown


def test_the_studies_differ_in_what_they_say():
    def configs(spec):
        whole = plan(f"{spec}:dtd")
        return [whole.finals(cell, whole.choices(cell)[0])[0].config() for cell in whole.cells()]

    both = ("compression", "sufficiency")
    assert [(c.loss.terms, c.loss.routing) for c in configs("ladder")] == [
        *(((), False), (both[:1], False), (both, False)),
        *(((*both, "path"), False), ((*both, "path"), True)),
    ]
    table = [
        ("path" in c.loss.terms, c.loss.routing, c.loss.weights.compression)
        for c in configs("path_weighting")
    ]
    flat, rising = (0.055,), (0.01, 0.1)
    assert table == [
        (False, False, flat),
        (True, False, flat),
        (False, True, rising),
        (True, True, rising),
    ]
    assert [c.model.prompt_depth for c in configs("depth")[::2]] == [1, 3, 6, 9, 12]
    assert [c.model.prompt_length for c in configs("length")[1::2]] == [1, 5, 10, 50, 100, 200]


def test_what_the_user_set_is_not_searched_over():
    assert plan("vtab", "recipe=release").grid == plan("vtab", "train.learning_rate=1").grid == {}
    assert list(plan("vtab", "method=lora").arms) == ["lora"]
    assert list(plan("vtab", "data.source=vtab/pets").tasks) == ["vtab/oxford_iiit_pet"]
    searched = plan(
        "vtab:dtd", "suite.search=train.weight_decay=0.1, 0; model.prompt_layers=(1,2),(3)"
    )
    assert searched.grid["train.weight_decay"] == (0, 0.1) and count(searched) == (24, 6)
    assert searched.grid["model.prompt_layers"] == ((1, 2), (3,))


def test_the_papers_protocol(suite):
    searches, finals = rows(suite, "search.csv"), rows(suite)
    assert [(r["method"], r["seed"]) for r in finals] == [
        (m, s) for m in ("vpt", "pib_routed") for s in "01"
    ]
    assert len(searches) == 4
    for row in searches:
        result = toys.result(suite / row["run"])
        assert result["test_accuracy"] is None and result["val_accuracy"] == float(
            row["val_accuracy"]
        )
    for row in finals:
        own = [search for search in searches if search["method"] == row["method"]]
        assert (
            row["learning_rate"]
            == max(own, key=lambda r: float(r["val_accuracy"]))["learning_rate"]
        )
        assert toys.result(suite / row["run"])["test_accuracy"] == float(row["test_accuracy"])
        assert (
            json.loads((suite / row["run"] / "config.json").read_text())["train"]["select"]
            == "best"
        )
    assert "edge of its grid" in (suite / "table.md").read_text()


def test_a_final_run_is_the_run_that_train_would_make(suite, toy_settings, tmp_path):
    row = rows(suite)[-1]
    same = {"seed": row["seed"], "train.learning_rate": row["learning_rate"], "train.epochs": 2}
    assert main(toys.flags(toy_settings | same, tmp_path)) == 0
    assert toys.history(tmp_path) == toys.history(suite / row["run"])


def test_vtabs_protocol(settings, tmp_path):
    assert main(flags(settings | {"suite.protocol": "vtab", "suite.methods": "vpt"}, tmp_path)) == 0
    for name, split in (("search.csv", "train"), ("results.csv", "trainval")):
        for row in rows(tmp_path, name):
            config = json.loads((tmp_path / row["run"] / "config.json").read_text())
            assert (config["data"]["train_split"], config["train"]["select"]) == (split, "last")
    assert all("VTAB's" in (tmp_path / name).read_text() for name in ("table.md", "table.tex"))


def test_shuffled_test_labels_change_the_scores_and_no_choice(suite, settings, tmp_path):
    data = tmp_path / Path(settings["data.source"]).name
    shutil.copytree(settings["data.source"], data)
    paths, labels = zip(*map(str.split, (data / "test.txt").read_text().splitlines()), strict=True)
    shuffled = toys.np.random.default_rng(0).permutation(labels)
    (data / "test.txt").write_text(
        "".join(f"{p} {n}\n" for p, n in zip(paths, shuffled, strict=True))
    )
    misses = make_train_step.cache_info().misses
    assert main(flags(settings | {"data.source": data}, tmp_path / "suite")) == 0
    assert make_train_step.cache_info().misses <= misses + 2  # A step for each method, at most.
    assert rows(tmp_path / "suite", "search.csv") == rows(suite, "search.csv")
    for ours, theirs in zip(rows(tmp_path / "suite"), rows(suite), strict=True):
        assert ours.pop("test_accuracy") != theirs.pop("test_accuracy") and ours == theirs
        assert toys.history(tmp_path / "suite" / ours["run"]) == toys.history(suite / ours["run"])


def test_seeds_and_methods_are_added_without_redoing_a_run(suite, settings, tmp_path, refused):
    copy = shutil.copytree(suite, tmp_path / "moved")
    before = stamps(copy)
    assert main(flags(settings | {"suite.methods": "linear", "suite.seeds": 2}, copy)) == 0
    assert before.items() <= stamps(copy).items() and len(stamps(copy)) == 3 * (2 + 3)
    assert len(rows(copy)) == 9 and [row for row in rows(suite) if row not in rows(copy)] == []
    assert "train.epochs (2 there, 3 now)" in refused(*flags(settings | {"train.epochs": 3}, copy))
    other = toys.write_checkpoint(tmp_path / "other", toys.vit_weights(seed=1))
    assert "its backbone" in refused(*flags(settings | {"model.backbone": other}, copy))
    assert (
        main(["suite", f"--workdir={copy}", "--tables_only", "--config.suite.baseline=linear"]) == 0
    )
    assert "Difference from linear" in (copy / "table.md").read_text()


def test_tasks_keep_their_names_their_data_and_the_suites_grid(suite, settings, tmp_path, refused):
    copy, old = shutil.copytree(suite, tmp_path / "suite"), settings["data.source"]
    other = toys.write_lists(
        tmp_path / "b" / Path(old).name, (("train", 48), ("val", 9), ("test", 9))
    )
    plain = {key: value for key, value in settings.items() if not key.startswith("suite.")}
    message = refused("suite", *toys.flags(plain | {"data.source": other}, copy))
    assert "differs in the data itself" in message
    before = stamps(copy)
    assert main(["suite", *toys.flags(plain | {"suite.tasks": f"{old},{other}"}, copy)]) == 0
    assert rows(copy)[:4] == rows(suite) and len(stamps(copy)) == 2 * len(before)


@pytest.mark.heavy
def test_all_runs_of_a_task_get_the_first_ones_automatic_choices(settings, tmp_path, monkeypatch):
    chosen = {k: v for k, v in (settings | {"recipe": "tuned"}).items() if k != "train.epochs"}
    for rate, method in ((1, "vpt"), (1e15, "pib_routed")):
        monkeypatch.setattr(facts, "machine_for", lambda *_, rate=rate: cost.Machine(rate))
        assert main(["suite", *toys.flags(chosen | {"suite.methods": method}, tmp_path)]) == 0
    assert [toys.result(tmp_path / row["run"])["epochs"] for row in rows(tmp_path)] == [7] * 4


@pytest.mark.heavy
def test_each_backbone_of_a_suite_gets_its_own_head_rate(settings, tmp_path):
    weights = toys.vit_weights()
    weights["norm.weight"] *= 99
    small, large = settings["model.backbone"], toys.write_checkpoint(tmp_path / "large", weights)
    left_open = ("model.backbone", "train.rate_scale.head")
    shared = {key: value for key, value in settings.items() if key not in left_open}
    more = {
        "recipe": "tuned",
        "suite.methods": "vpt",
        "suite.sweep": f"model.backbone={small},{large}",
    }
    more |= {"suite.seeds": 0, "suite.learning_rates": 0.01}
    assert main(flags(shared | more, tmp_path / "suite")) == 0
    configs = (
        RunFolder(tmp_path / "suite" / r["run"]).settings() for r in rows(tmp_path / "suite")
    )
    assert [config["train.rate_scale.head"] for config in configs] == [1, 0.1]


def test_failures_are_recorded_and_the_rest_go_on(settings, tmp_path, capsys):
    good, bad = (
        shutil.copytree(settings["data.source"], tmp_path / name) for name in ("good", "bad")
    )
    whole = (bad / "images" / "test_0.png").read_bytes()
    (bad / "images" / "test_0.png").write_bytes(whole[:50])
    more = {
        "suite.tasks": f"{bad},{good}",
        "suite.methods": "vpt",
        "suite.learning_rates": "0.03,1e12",
    }
    command = flags(settings | more, workdir := tmp_path / "suite")
    assert main(command) == 1
    shown = capsys.readouterr()
    assert (
        "test_0.png" in shown.err and "no overall mean, as it lacks bad (0 of 2 seeds)" in shown.out
    )
    assert [row["status"] for row in rows(workdir, "search.csv")] == ["failed"] * 2 + [
        "finished",
        "diverged",
    ]
    assert [row["task"] for row in rows(workdir)] == ["good"] * 2
    (bad / "images" / "test_0.png").write_bytes(whole)
    assert main(command) == 1 and len(rows(workdir)) == 4
    assert capsys.readouterr().err.count("Starting") == 4  # Nothing of `good` is tried again.

    (good / "test.txt").write_text("images/test_0.png 0\n")
    assert main([*command, "--config.suite.seeds=5"]) == 2
    assert "its test split has 1 images" in capsys.readouterr().err and len(rows(workdir)) == 4


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"suite.methods": "vpt,lorra"}, "Did you mean 'lora'"),
        ({"suite.methods": "()"}, "is empty"),
        ({"suite.seeds": "()"}, "is empty"),
        ({"suite.tasks": "/no/such/folder"}, "does not exist"),
        ({"suite.baseline": "linear"}, "vpt, pib_routed"),
        ({"suite.search": "train.weight_decai=1,2"}, "Did you mean 'train.weight_decay'"),
        ({"suite.search": "1,2"}, "KEY=VALUE"),
        ({"suite.search": "model.prompt_depth=1,3"}, "blocks 1 to 2"),
        ({"suite.search": "seed=1,2"}, "suite.seeds"),
        ({"suite.search": "train.test=True,False"}, "part of the protocol"),
        ({"suite.sweep": "train.learning_rate=1,2"}, "more than one"),
        ({"data.train_split": "trainval"}, "suite.protocol"),
        ({"suite.protocol": "vtab", "train.select": "best"}, "Leave out train.select"),
        ({"suite.executor": "slurm", "suite.slurm": "partiton=a"}, "Did you mean 'partition'"),
        ({"suite.executor": "slurm", "suite.slurm": "additional_parameters=x"}, "JSON object"),
        (
            {"suite.executor": "slurm", "suite.slurm": "gres=gpu", "train.devices": 2},
            "asks for 1 GPU",
        ),
    ],
)
def test_a_bad_suite_is_refused_before_anything_is_written(
    settings, tmp_path, refused, more, message
):
    assert message in refused(*flags(settings | more, tmp_path / "suite"))
    assert not (tmp_path / "suite").exists()


def test_other_folders_are_refused(settings, finished_run, tmp_path, refused):
    assert "a single run" in refused(*flags(settings, finished_run))
    (tmp_path / "results.csv").write_text("mine")
    assert "belongs to no suite" in refused(*flags(settings, tmp_path))
    assert "not a suite" in refused("suite", f"--workdir={tmp_path}", "--tables_only")


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("study", "columns"), [("ladder", 5), ("path_weighting", 4), ("depth", 5), ("length", 6)]
)
def test_a_study_runs_end_to_end(settings, tmp_path, study, columns):
    backbone = toys.write_checkpoint(
        tmp_path / "vit", toys.vit_weights(depth=12 if study == "depth" else 2)
    )
    short = {
        "model.backbone": backbone,
        "suite.seeds": 0,
        "suite.learning_rates": 0.03,
        "train.epochs": 1,
    }
    if study in ("depth", "length"):  # test_lowering has every column of these.
        short["suite.methods"] = "vpt" if study == "depth" else "pib_routed"
    overrides = [f"--config.{key}={value}" for key, value in (settings | short).items()]
    assert main(["suite", f"--config={study}", *overrides, f"--workdir={tmp_path / 'suite'}"]) == 0
    finals = rows(tmp_path / "suite")
    assert (
        len({toys.history(tmp_path / "suite" / r["run"])[0]["train_loss"] for r in finals})
        == columns
    )
    if study == "depth":
        sizes = [int(row["trainable_parameters"]) for row in finals if row["method"] == "vpt"]
        assert sizes == [depth * 3 * 16 + 17 * 3 for depth in (1, 3, 6, 9, 12)]


@pytest.mark.parametrize("benchmark", ["vtab", "fgvc", "hta"])
@pytest.mark.heavy
def test_a_benchmarks_config_runs_end_to_end(settings, swin, tmp_path, benchmark):
    short = {"suite.seeds": 0, "suite.methods": "vpt", "train.epochs": 1}
    short |= {"model.backbone": swin} if benchmark == "hta" else {}
    overrides = [f"--config.{key}={value}" for key, value in (settings | short).items()]
    assert main(["suite", f"--config={benchmark}", *overrides, f"--workdir={tmp_path}"]) == 0
    assert len(rows(tmp_path)) == 1 and len(rows(tmp_path, "search.csv")) == 2


def wait_for(condition, process):
    deadline = time.monotonic() + 240
    while not (found := condition()):
        assert process.poll() is None and time.monotonic() < deadline, process.communicate()[1]
        time.sleep(0.02)
    return found


@pytest.mark.heavy
def test_a_killed_suite_of_two_workers_ends_as_an_unbroken_one(suite, settings, tmp_path):
    process = toys.launch(flags(settings | {"suite.jobs": 2}, tmp_path))
    wait_for(lambda: len(list(tmp_path.glob("runs/*/*/*/result.json"))) >= 3, process)
    process.kill()
    toys.finish(process, -signal.SIGKILL)  # It returns once the workers have let go of the pipes.
    assert not (tmp_path / "results.csv").exists() and len(before := stamps(tmp_path)) < 8
    assert main(flags(settings, tmp_path)) == 0
    assert tables(tmp_path) == tables(suite) and before.items() <= stamps(tmp_path).items()


@pytest.mark.heavy
def test_submitit_requeues_a_preempted_job(suite, settings, tmp_path):
    process = toys.launch(flags(settings | {"suite.executor": "local"}, tmp_path))
    wait_for(lambda: list(tmp_path.glob("runs/*/*/*/result.json")), process)
    (log,) = (tmp_path / "jobs").glob("*_0_log.err")
    os.kill(int(log.read_text().split("Process ")[1].split()[0]), signal.SIGUSR2)
    toys.finish(process)
    assert log.read_text().count("is at work") == 2 and tables(tmp_path) == tables(suite)


def test_each_job_gets_its_own_gpus(monkeypatch):
    monkeypatch.setattr(gpus, "has_plugin", lambda: True)
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2, 5,7,0,1")
    executor = executors.Executor.from_settings({})
    assert (executor.jobs, executor.gpus) == (5, ["2", "5", "7", "0", "1"])
    assert executors.Executor.from_settings({"train.devices": 2}).jobs == 2
    assert executors.Executor.from_settings({"train.devices": 3}).in_this_process
    for too_many in ({"train.devices": 2, "suite.jobs": 3}, {"train.devices": 6}):
        with pytest.raises(UserError, match="need 6, but there are 5"):
            executors.Executor.from_settings(too_many)
