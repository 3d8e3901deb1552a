"""Input past a limit is refused by name and at once; an odd name works, or is refused first."""

import json
import os
import shutil
import sys

import pytest
import toys

from pib_jax import UserError
from pib_jax.config.keys import KEYS, SUITE_KEYS, check_setting
from pib_jax.main import main

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
NOT_UTF8 = os.fsdecode(b"caf\xe9")


def numeric_keys():
    for name, key in (KEYS | SUITE_KEYS).items():
        sample = key.default[0] if isinstance(key.default, tuple) and key.default else key.default
        if (key.item or type(sample)) in (int, float):
            yield name


@pytest.mark.parametrize("name", list(numeric_keys()))
def test_every_number_has_a_bound(name):
    for value in ("1e13", "-1e13", "1e308"):
        with pytest.raises(UserError, match=f"{name} must be at least .* and (at most|below)"):
            check_setting(name, value)


@pytest.mark.parametrize(
    "setting",
    [
        "data.image_size=100000",
        "train.batch_size=10000000",
        "train.epochs=1000000000",
        "train.minutes=1e308",
        "model.prompt_depth=10000000000",
    ],
)
def test_an_absurd_size_is_refused_from_the_config(refused, setting):
    message = refused("--config=demo", f"--config.{setting}", "--show_config")
    assert f"{setting.split('=')[0]} must be" in message


def test_numbers_that_are_too_large_together(toy_settings, own_data, tmp_path, refused):
    large = {"data.image_size": 4096, "train.batch_size": 128, "model.backbone": "./absent"}
    assert "A batch may hold" in refused(*toys.flags(toy_settings | large, tmp_path / "run"))
    with (own_data / "train800.txt").open("a") as listing:
        for number in range(2200):
            shutil.copy(own_data / "images" / "test_0.png", own_data / f"{number}.png")
            listing.write(f"{number}.png 0\n")
    long = {"data.source": own_data, "train.epochs": 10**6, "train.batch_size": 1}
    long |= {"data.balanced": False}
    assert "2,248,000,000 steps" in refused(*toys.flags(toy_settings | long, tmp_path / "run"))


def test_a_huge_grid(tmp_path):
    keys = "loss.strength", "loss.path_weight", "train.weight_decay", "train.clip_norm"
    grid = "; ".join(f"{key}={','.join(map(str, range(100)))}" for key in keys)
    command = ["suite", "--config=demo", f"--config.suite.search={grid}", f"--workdir={tmp_path}"]
    limited = ["timeout", "20"]
    assert "the limit is 100,000" in toys.finish(toys.launch(command, prefix=limited), status=2)[1]


def test_a_huge_table(tmp_path, refused):
    with (tmp_path / "labels.csv").open("wb") as file:
        file.write(b"path,label")
        file.truncate(300 << 20)
    assert "over 256 MB" in refused("check", tmp_path / "labels.csv")


@pytest.mark.parametrize("classes", [["cat"], ["cat", "dog"]])
def test_folders_that_are_too_deep(tmp_path, refused, classes):
    toys.write_folders(tmp_path, dict.fromkeys(classes[1:], 1))
    toys.write_folders(tmp_path.joinpath("cat", *"a" * 100), {"x": 1, "y": 1})
    assert "more than 64 levels" in refused("check", tmp_path)


def test_links_that_double_at_each_level(tmp_path):
    toys.write_folders(tmp_path / "photos", {"cat": 1, "dog": 1})
    above = tmp_path / "photos" / "cat"
    for level in range(30):
        (below := tmp_path / str(level)).mkdir()
        for name in "ab":
            (above / name).symlink_to(below)
        above = below
    process = toys.launch(["check", tmp_path / "photos"], prefix=["timeout", "20"])
    assert "more than 16 ways" in toys.finish(process, status=2)[1]


def test_a_runs_damaged_files_are_named(finished_run, toy_settings, own_data, tmp_path, refused):
    run = shutil.copytree(finished_run, tmp_path / "run")
    (run / "images.parquet").write_bytes((run / "images.parquet").read_bytes()[:150])
    (own_data / "val200.txt").unlink()
    assert "images.parquet is damaged" in refused("evaluate", run, f"--data={own_data}")
    shutil.copy(finished_run / "images.parquet", run)
    result = toys.result(run)
    for key in ("classes", "temperature", "hardware"):
        (run / "result.json").write_text(json.dumps({k: result[k] for k in result.keys() - {key}}))
        for command in (["evaluate", run], toys.flags(toy_settings, run)):
            assert "result.json is damaged" in (message := refused(*command)) and key in message


@on_linux
@pytest.mark.parametrize("command", ["train", "suite"])
def test_a_work_directory_that_is_not_utf8(toy_settings, tmp_path, refused, command):
    assert "is not UTF-8" in refused(command, *toys.flags(toy_settings, tmp_path / NOT_UTF8))
    assert not any(tmp_path.iterdir())


@on_linux
@pytest.mark.heavy
def test_a_task_and_a_class_that_are_not_utf8(toy_settings, tmp_path):
    photos = toys.write_folders(tmp_path / NOT_UTF8, {NOT_UTF8: 14, "tea": 14})
    settings = toy_settings | {"data.source": photos, "train.epochs": 1, "train.report": True}
    one = {"suite.seeds": 0, "suite.learning_rates": 0.03, "suite.methods": "pib_routed"}
    assert main(["suite", *toys.flags(settings | one, tmp_path / "suite")]) == 0
    (run,) = tmp_path.glob("suite/runs/*/*/final-*")
    env = {"PYTHONIOENCODING": "utf-8:strict"}
    assert "caf\\" in toys.finish(toys.launch(toys.flags(settings, tmp_path / "run"), env=env))[0]
    assert main(["predict", str(run), str(photos), f"--output={tmp_path / 'labels.csv'}"]) == 0
    assert "caf\\xe9" in (tmp_path / "labels.csv").read_text()
    assert main(["export", str(run), f"--output={tmp_path / 'model'}", "--formats=onnx"]) == 0
    flags = [f"--output={tmp_path / 'out'}", "--robustness_images=0", "--devices=1"]
    assert main(["diagnose", str(run), *flags]) == 0


def test_a_long_name_for_the_output(finished_run, toy_settings, tmp_path, refused):
    command = ["predict", str(finished_run), f"{toy_settings['data.source']}/images/test_0.png"]
    assert main([*command, f"--output={tmp_path / ('a' * 250)}"]) == 0
    assert (tmp_path / ("a" * 250)).read_text().startswith("path,label")
    assert "Shorten it" in refused(*command, f"--output={tmp_path / ('a' * 256)}")
