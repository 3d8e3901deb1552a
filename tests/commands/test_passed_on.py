"""What the commands write for the user: it holds no folder of this machine, and loses no edit."""

import shutil
import sys

import pytest
import toys

from pib_jax.main import main

QUICK = "--images=8", "--train_images=8", "--robustness_images=0", "--devices=1"


def run(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


def leaks(folder, *places):
    """The files there that name one of the places."""
    marks = [str(place).lstrip("/").encode() for place in places]
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    return [path.name for path in files if any(mark in path.read_bytes() for mark in marks)]


@pytest.fixture
def new_photos(tmp_path):
    return toys.write_folders(tmp_path / "new", {"monday": 2, "tuesday": 1})


@pytest.mark.parametrize("command", ["predict", "explain"])
def test_a_command_repeats_until_its_file_is_edited(finished_run, new_photos, refused, command):
    """The output lies among the photos, and is never taken for one."""
    table = new_photos / ("labels.csv" if command == "predict" else "explanations.csv")
    arguments = command, finished_run, new_photos
    arguments += (f"--output={table if command == 'predict' else new_photos}",)
    run("explain", finished_run, new_photos, f"--output={new_photos / 'why'}")
    for _ in range(2):
        run(*arguments)
        assert table.read_text().count("\n") == 4
    table.write_text(edited := table.read_text() + "checked by me\n")
    assert f"{table} was edited" in refused(*arguments) and table.read_text() == edited


def test_explanations_name_no_folder(finished_run, new_photos, tmp_path, tmp_path_factory):
    run("explain", finished_run, new_photos, f"--output={tmp_path / 'why'}")
    assert not leaks(tmp_path / "why", tmp_path_factory.getbasetemp())
    rows = (tmp_path / "why/explanations.csv").read_text().splitlines()[1:]
    assert [row.split(",")[0] for row in rows] == ["monday/0.png", "monday/1.png", "tuesday/0.png"]


@pytest.mark.heavy
def test_no_output_names_a_folder(toy_settings, tmp_path, tmp_path_factory, refused):
    photos = toys.write_folders(tmp_path / "photos", dict.fromkeys(["ant", "bee", "cat"], 14))
    settings = toy_settings | {"data.source": photos, "train.report": True}
    first, second, suite, out = (tmp_path / name for name in ("first", "second", "suite", "out"))
    run(*toys.flags(settings, first))
    run(*toys.flags(settings | {"train.init_from": first}, second))
    run("refit", second, f"--workdir={tmp_path / 'final'}")
    one = {"suite.seeds": 0, "suite.methods": "pib_routed"}
    run("suite", *toys.flags(settings | one, suite))
    backbone = f"--backbone={settings['model.backbone']}", f"--image_size={toys.SIZE}"
    commands = {
        "explain/explanations.csv": ["explain", second, photos / "ant/0.png"],
        "diagnose/layers.csv": ["diagnose", first, second, *QUICK],
        "compare/changes.csv": ["compare", first, second],
        "export/model.json": ["export", tmp_path / "final"],
        "check/report.html": ["check", photos, "--deep", *backbone],
    }
    for file, arguments in commands.items():
        run(*arguments, f"--output={(out / file).parent}")
    run("evaluate", second, f"--data={photos}", f"--report={out / 'score.html'}")
    one_case = "--train_prompts=", "--eval_prompts=1", "--rounds=1", "--batch_size=2"
    run("speed", *backbone, *one_case, f"--output={out / 'speed.json'}")
    shutil.copy(second / "report.html", out)
    shutil.copytree(suite, out / "suite", ignore=shutil.ignore_patterns("runs", "suite.json"))
    found = leaks(out, tmp_path_factory.getbasetemp(), toys.ROOT, sys.prefix)
    assert set(found) <= {"suspects.csv", "duplicates.csv", "images.csv"}  # They train.

    for file, arguments in commands.items():
        (out / file).write_text(edited := (out / file).read_text() + "\n")
        assert "was edited" in refused(*arguments, f"--output={(out / file).parent}")
        assert (out / file).read_text() == edited
    (suite / "paper.tex").write_text("my caption")
    run("suite", f"--workdir={suite}", "--tables_only")
    assert (suite / "paper.tex").read_text() == "my caption" and (suite / "paper.new.tex").exists()
