"""Files written for the user: ours are replaced and known again, and theirs are never lost."""

import concurrent.futures
import os
import shutil
import threading
from pathlib import Path

import pytest

from pib_jax import outputs
from pib_jax.errors import UserError
from pib_jax.pages import html
from pib_jax.pages.names import shown, shown_paths, without_folders

PREDICTIONS = "path,label,confidence\na.png,cat,0.9\n"


def visible(folder):
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def explain_into(folder, maps=2):
    html.write_page(folder / "explanations.html", "Why")
    outputs.write(folder / "explanations.csv", PREDICTIONS)
    outputs.remove(folder, outputs.HEAT_MAPS)
    for number in range(1, maps + 1):
        outputs.write(folder / f"heat_maps/{number:03}.png", b"%d of %d" % (number, maps), folder)


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_an_unchanged_file_is_replaced_wherever_its_folder_went(tmp_path, carry):
    outputs.write(tmp_path / "a/labels.csv", "first")
    carry(tmp_path / "a", tmp_path / "b")
    outputs.check_file(tmp_path / "b/labels.csv")
    outputs.write(tmp_path / "b/labels.csv", "second")
    assert visible(tmp_path / "b") == {"labels.csv": "second"}


def test_an_edited_file_and_a_strangers_are_refused_by_name(tmp_path):
    explain_into(tmp_path)
    (tmp_path / "heat_maps/002.png").write_text("with an arrow")
    with pytest.raises(UserError, match=r"002\.png was edited after pib_jax wrote it"):
        outputs.check(tmp_path, "explanations.csv", outputs.HEAT_MAPS)
    (tmp_path / "[mine].csv").write_text("path,label\n")
    with pytest.raises(UserError, match=r"\[mine\].csv exists, and pib_jax did not write it"):
        outputs.check_file(tmp_path / "[mine].csv")
    outputs.remove(tmp_path, outputs.HEAT_MAPS)
    assert visible(tmp_path / "heat_maps") == {"002.png": "with an arrow"}


def test_a_file_edited_after_the_check_stays_and_ours_goes_beside_it(tmp_path, caplog):
    outputs.write(path := tmp_path / "paper.tex", "first")
    path.write_text("my caption")
    for text in ("second", "third"):
        outputs.write(path, text)
    assert visible(tmp_path) == {"paper.tex": "my caption", "paper.new.tex": "third"}
    assert "The new one is paper.new.tex" in caplog.text


@pytest.mark.parametrize("record", [None, "{", '{"format_version": 1, "files": []}'])
def test_our_files_without_their_record_are_set_aside(tmp_path, record):
    explain_into(tmp_path)
    outputs.write(tmp_path / "labels.csv", PREDICTIONS)
    (tmp_path / outputs.RECORD).unlink()
    if record:
        (tmp_path / outputs.RECORD).write_text(record)
    (tmp_path / "labels.csv").write_text(PREDICTIONS.replace("cat", "dog"))
    outputs.check(tmp_path, "*.csv", "*.html", outputs.HEAT_MAPS)
    for _ in range(2):
        explain_into(tmp_path, maps=1)
        outputs.write(tmp_path / "labels.csv", PREDICTIONS)
    assert visible(tmp_path / "heat_maps") == {"001.png": "1 of 1"}
    assert visible(tmp_path / outputs.KEPT) == {
        "labels.csv": PREDICTIONS.replace("cat", "dog"),
        "heat_maps/001.png": "1 of 2",
        "heat_maps/002.png": "2 of 2",
    }


def test_a_write_that_stops_at_any_point_can_be_repeated(tmp_path, monkeypatch):
    outputs.write(path := tmp_path / "labels.csv", "first")
    replace = Path.replace
    for stop_at in (outputs.RECORD, path.name):

        def stop(self, target, stop_at=stop_at):
            if target.name == stop_at:
                raise KeyboardInterrupt
            return replace(self, target)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Path, "replace", stop)
            outputs.write(path, "second")
        assert visible(tmp_path) == {"labels.csv": "first"}
        outputs.check_file(path)


def test_writers_into_one_folder_do_not_lose_each_others_records(tmp_path):
    paths = [tmp_path / f"{number % 6}.csv" for number in range(24)]
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        list(pool.map(outputs.write, paths, map(str, range(24))))
    outputs.check(tmp_path, "*.csv")
    assert outputs.own_entries(tmp_path) == set(visible(tmp_path)) == {p.name for p in paths}


def test_a_pipe_a_descriptor_and_a_link_are_written_through(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    outputs.check_file(pipe)
    (writer := threading.Thread(target=outputs.write, args=(pipe, "through"))).start()
    assert pipe.read_text() == "through"
    writer.join()
    (log := tmp_path / "log").write_text("before, ")
    with log.open("a") as file:
        outputs.check_file(descriptor := Path(f"/dev/fd/{file.fileno()}"))
        outputs.write(descriptor, "after")
    assert log.read_text() == "before, after"
    (link := tmp_path / "latest.csv").symlink_to("day/1.csv")
    for text in ("first", "second"):
        outputs.check_file(link)
        outputs.write(link, text)
    assert link.is_symlink() and visible(tmp_path / "day") == {"1.csv": "second"}


def test_own_entries_are_our_files_and_the_folders_with_nothing_else(tmp_path, finished_run):
    for name in ("cat/001.png", "figures/1-a.png", "mixed/heat_maps/mine.png", "notes.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("the user's")
    (tmp_path / "empty").mkdir()
    for folder in (tmp_path, tmp_path / "why", tmp_path / "mixed"):
        explain_into(folder)
    shutil.copytree(finished_run, tmp_path / "runs/first")
    shutil.copytree(finished_run, tmp_path / "cat", dirs_exist_ok=True)
    outputs.write(tmp_path / "labels.csv", PREDICTIONS)
    ours = {"explanations.html", "explanations.csv", "heat_maps", "why", "runs"}
    assert outputs.own_entries(tmp_path) == {*ours, "labels.csv"}
    assert outputs.own_entries(tmp_path / "mixed/heat_maps") == {"001.png", "002.png"}
    assert outputs.own_entries(tmp_path / "cat") == {one.name for one in finished_run.glob("[!.]*")}
    for name in ("labels.csv", "explanations.csv"):
        (tmp_path / name).write_text(PREDICTIONS.replace("cat", "dog"))
    assert outputs.own_entries(tmp_path) == ours  # Corrected predictions are the user's labels.
    with pytest.raises(UserError, match=r"result\.json exists, and pib_jax did not write it"):
        outputs.check_file(tmp_path / "runs/first/result.json")


def test_a_path_is_shown_without_the_machines_folders():
    names = "/home/ann/my photos/", "../../ann/photos", "photos/2024", "vtab/dtd", "tfds:a/b", "."
    assert [*map(shown, names)] == ["my photos", "photos", *names[2:]]
    paths = ["/home/ann/new/cat/1.png", "/home/ann/new/dog/1.png", "/mnt/x/2.png", "new/3.png"]
    assert shown_paths(paths) == ["cat/1.png", "dog/1.png", "x/2.png", "new/3.png"]
    message = "Cannot read '/home/ann/a.png' (vtab/dtd, 3/4): see https://x.org/a/b or /tmp/log."
    plain = "Cannot read 'a.png' (vtab/dtd, 3/4): see https://x.org/a/b or log."
    assert without_folders(message) == plain


def test_nothing_of_an_earlier_export_stays_in_the_new_one(tmp_path):
    (export := tmp_path / "model").mkdir()
    (export / "model.json").write_text('{"pib_jax": "0.1.0"}')
    (export / "model.onnx").write_text("With features of training images.")
    for name in ("model.onnx", "model.json"):
        outputs.write(export / name, "New.")
    assert {path.name for path in export.glob("[!.]*")} == {"model.json", "model.onnx"}
    assert (tmp_path / outputs.KEPT / "model/model.onnx").read_text().startswith("With features")
