"""Changed data never gets the old model, and the old run still opens on its own images."""

import json
import re
import shutil

import pytest
import toys
from data.pictures import write_classes, write_image
from store.test_images import Started, summary

from pib_jax import outputs
from pib_jax.data.readers import layouts
from pib_jax.data.reopen import DataChangedError, Growth
from pib_jax.main import main
from pib_jax.pages import html
from pib_jax.store.run_folder import RunFolder


@pytest.fixture
def photos(tmp_path):
    return write_classes(tmp_path / "photos", {"a": 20, "b": 20})


def write_groups(path, photos, size, column="group", relative=True):
    names = sorted(photos.glob("*/*.png"))
    names = [name.relative_to(photos) if relative else name for name in names]
    path.write_text(
        f"path,{column}\n" + "".join(f"{name},g{n // size}\n" for n, name in enumerate(names))
    )


@pytest.mark.parametrize(
    ("change", "message", "still_opens"),
    [
        (lambda top: write_image(top / "a/new.png"), "gained 1 image", True),
        (lambda top: shutil.copy(top / "a/0.png", top / "a/copy.png"), "gained 1 image", True),
        (lambda top: write_image(top / "c/0.png"), "gained the class 'c'", True),
        (lambda top: write_groups(top / "parts.csv", top, 2, "part"), "groups have changed", True),
        (lambda top: (top / "a/0.png").unlink(), "are gone", False),
        (lambda top: (top / "a/0.png").rename(top / "b/was_a.png"), "are gone", False),
        (lambda top: write_image(top / "a/0.png", "another"), "have been replaced", False),
    ],
)
def test_training_refuses_any_change(photos, tmp_path, change, message, still_opens):
    before = summary((run := Started(tmp_path / "run", photos)).dataset)
    change(photos)
    with pytest.raises(DataChangedError, match=f"{message}.*new --workdir.*train.init_from"):
        run.reopen()
    if still_opens:
        assert summary(run.reopen(growth=Growth.ANY)) == before
    else:
        with pytest.raises(DataChangedError):
            run.reopen(growth=Growth.ANY)


def test_our_output_and_a_readme_are_no_change(photos, tmp_path, finished_run):
    before = summary((run := Started(tmp_path / "run", photos)).dataset)
    (photos / "README.md").write_text("Taken on Monday.")
    shutil.copytree(finished_run, photos / "run")
    html.write_page(photos / "explanations.html", "Why")
    outputs.write(photos / "heat_maps/001.png", (photos / "a/0.png").read_bytes(), photos)
    outputs.write(photos / "labels.csv", "path,label,confidence\na/0.png,b,0.6\n")
    assert summary(run.reopen()) == before


@pytest.mark.parametrize("inside", [True, False])
def test_a_changed_file_of_groups_is_other_data(photos, tmp_path, inside):
    file = (photos if inside else tmp_path) / "parts.csv"
    write_groups(file, photos, 4, relative=inside)
    run = Started(tmp_path / "run", photos, **{} if inside else {"group": file})
    file.write_text(re.sub(r",g(\d)", r",part \1", file.read_text()))
    assert summary(run.reopen()) == summary(run.dataset)
    write_groups(file, photos, 2, relative=inside)
    with pytest.raises(DataChangedError, match="groups have changed"):
        run.reopen()


def test_moved_data_needs_its_file_of_groups_no_more(photos, tmp_path):
    write_groups(file := tmp_path / "parts.csv", photos, 4, relative=False)
    before = summary((run := Started(tmp_path / "run", photos, group=file)).dataset)
    (moved := tmp_path / "elsewhere").mkdir()
    assert summary(run.reopen(photos.rename(moved / "photos"))) == before
    file.unlink()
    assert summary(run.reopen(moved / "photos")) == before


def test_a_repaired_image_is_a_new_one(photos, tmp_path):
    (photos / "a/cut.png").write_bytes(b"cut short")
    run = Started(tmp_path / "run", photos, skip_unreadable=True)
    assert summary(run.reopen()) == summary(run.dataset)
    write_image(photos / "a/cut.png")
    with pytest.raises(DataChangedError, match="gained 1 image"):
        run.reopen()


def test_a_table_that_grew_still_gives_the_runs_own_split(own_data, tmp_path):
    before = summary((run := Started(tmp_path / "run", own_data)).dataset)
    write_image(own_data / "images/new.png")
    with (own_data / "test.txt").open("a") as file:
        file.write("images/new.png 0\n")
    assert summary(run.reopen(growth=Growth.ANY)) == before
    for growth in (Growth.NONE, Growth.UNSPLIT):
        with pytest.raises(DataChangedError, match="test split has 204 images, and had 203"):
            run.reopen(growth=growth)


def test_a_table_may_lose_rows_but_not_change_labels_under_a_stored_run(own_data, tmp_path):
    before = summary((run := Started(tmp_path / "run", own_data)).dataset)
    first, *rest = (own_data / "test.txt").read_text().splitlines(keepends=True)
    (own_data / "test.txt").write_text("".join(rest))
    assert summary(run.reopen(growth=Growth.ANY)) == before
    path, label = first.split()
    (own_data / "test.txt").write_text("".join([f"{path} {(int(label) + 1) % 3}\n", *rest]))
    with pytest.raises(DataChangedError, match=f"labels have been replaced, such as {path}"):
        run.reopen(growth=Growth.ANY)


def test_images_that_todays_readers_leave_out_stay_the_runs(photos, tmp_path, monkeypatch):
    write_classes(photos, {"c": 10})
    before = summary((run := Started(tmp_path / "run", photos)).dataset)
    read = layouts.read_path
    monkeypatch.setattr(layouts, "read_path", lambda at, how: read(at, type(how)(exclude=("c",))))
    (photos / "README.md").write_text("Taken on Monday.")
    assert summary(run.reopen()) == before
    write_image(photos / "a/new.png")
    assert summary(run.reopen(growth=Growth.ANY)) == before


@pytest.fixture
def project(toy_settings, tmp_path, monkeypatch):
    """The current folder, with photos in it, and the settings of a quick run on them."""
    toys.write_folders(tmp_path / "project/photos", dict.fromkeys(["ant", "bee", "cat"], 14))
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project", toy_settings | {"data.source": "photos", "train.epochs": 1}


def test_without_a_workdir_new_photos_get_a_new_run(project, capsys):
    top, settings = project

    def folder_of_the_command():
        assert main(toys.flags(settings)) == 0
        said = capsys.readouterr().out
        return max((run for run in top.glob("runs/*") if run.name in said), key=str)

    first = folder_of_the_command()
    write_image(top / "photos/bee/new.png")
    second = folder_of_the_command()
    counts = [sum(toys.result(run)["data"]["images"].values()) for run in (first, second)]
    assert counts[1] > counts[0] and folder_of_the_command() == second
    assert main(["evaluate", str(first), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["accuracy"] == toys.result(first)["test_accuracy"]
    (first / "result.json").unlink()  # An interrupted run is left alone too.
    assert folder_of_the_command() == second and not (first / "result.json").exists()
    (top / "photos/bee/new.png").unlink()
    assert folder_of_the_command() == first and len(list(top.glob("runs/*"))) == 2


def test_a_project_that_moved_whole_repeats_its_commands(project, tmp_path, monkeypatch, refused):
    top, settings = project
    commands = [
        toys.flags(settings, "week1"),
        toys.flags(settings | {"train.init_from": "week1"}, "week2"),
        ["refit", "week2", "--workdir=final"],
    ]
    assert [*map(main, commands)] == [0, 0, 0]
    monkeypatch.chdir(moved := top.rename(tmp_path / "moved"))
    assert [*map(main, [*commands, ["evaluate", "week2"]])] == [0, 0, 0, 0]
    assert RunFolder("final").settings()["train.refit_of"] == str(moved / "week2")
    kept = (moved / "week1").rename(moved / "kept")
    assert main(toys.flags(settings | {"seed": 1}, "week1")) == 0
    assert "has been trained anew" in refused(*commands[1])
    shutil.rmtree("week1")
    kept.rename(moved / "week1")
    write_image(moved / "photos/bee/new.png")
    for command in (*commands, ["refit", "week2", "--workdir=later"]):
        assert "gained 1 image" in refused(*command)
