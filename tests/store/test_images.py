"""A run's table of images, and the tables that are made for runs without one."""

import hashlib
import json
import logging
import os
import shutil
import tarfile

import numpy as np
import pyarrow.parquet as pq
import pytest
import toys
from data import shots
from data.odd_folders import CASES
from data.pictures import names, pixels, write_classes, write_image

from pib_jax.config.build import flatten, nest
from pib_jax.data.readers import folders, layouts, text
from pib_jax.data.reading import Reading
from pib_jax.data.reopen import Growth
from pib_jax.errors import UserError
from pib_jax.main import main
from pib_jax.pipeline import data
from pib_jax.pipeline.request import run_config
from pib_jax.store.images import RunImages
from pib_jax.store.run_folder import RunFolder

RELEASED = toys.ROOT / "tests" / "released"


class Started:
    """As much of a run's folder as its data needs."""

    def __init__(self, path, source, **more):
        self.path, self.images, self.started = path, RunImages(path), False
        self.given = {"data.source": str(source)} | {f"data.{k}": v for k, v in more.items()}
        self.dataset = data.open_data(config := run_config(self.given))
        data.store_images(self, self.dataset, flatten(config))
        self.started = True

    def inputs(self):
        about = {"target": "classification", "classes": list(self.dataset.classes)}
        return about | {"data": data.describe_data(self.dataset)}

    def reopen(self, source=None, growth=Growth.NONE):
        moved = {"data.source": str(source)} if source else {}
        return data.recall_data(run_config(self.given | moved), self, growth=growth)

    def rows(self):
        return pq.read_table(self.path / "images.parquet").to_pylist()


def summary(dataset):
    groups = {split: dataset.groups(split) for split in dataset.splits}
    return dataset.classes, {
        split: (pixels(source), source.labels.tolist(), str(groups[split]))
        for split, source in dataset.splits.items()
    }


@pytest.fixture
def photos(tmp_path):
    return write_classes(tmp_path / "photos", {"a": 20, "b": 10})


def without_readers(monkeypatch):
    monkeypatch.setattr(layouts, "read_path", lambda *_: pytest.fail("A reader was asked."))


def test_the_table_names_each_image_with_its_label_split_and_group(tmp_path):
    run = Started(tmp_path / "run", photos := shots.write_bursts(tmp_path / "photos"))
    rows = run.rows()
    assert sorted(photos / row["path"] for row in rows) == sorted(photos.rglob("*.png"))
    assert all(row["path"].startswith(f"{row['label']}/") for row in rows)
    for split in ("train", "val", "test"):
        own = [str(photos / row["path"]) for row in rows if row["split"] == split]
        assert own == names(run.dataset.splits[split])
    scenes = {(row["path"].split("_")[0], row["group"], row["split"]) for row in rows}
    assert len(scenes) == len({row["group"] for row in rows}) == 24


@pytest.mark.parametrize(
    "case", ["doubled_splits", "bare_ids", "parquet", "one_hot", "patients", "imagefolder"]
)
def test_moved_data_is_opened_without_any_reader(tmp_path, monkeypatch, case):
    CASES[case](tmp_path / "birds")
    before = summary((run := Started(tmp_path / "run", tmp_path / "birds")).dataset)
    without_readers(monkeypatch)
    again = run.reopen((tmp_path / "birds").rename(tmp_path / "moved"))
    assert summary(again) == before and again.warnings == run.dataset.warnings


@pytest.mark.parametrize("more", [{"folds": 3}, {"shots": 2}, {"folds": 2, "shots": 3}])
def test_the_stored_fold_and_shots_are_not_drawn_again(photos, tmp_path, monkeypatch, more):
    run = Started(tmp_path / "run", photos, **more)
    other = run_config(run.given | {"seed": 1})
    assert summary(data.recall_data(other, run)) == summary(data.open_data(other))
    monkeypatch.setattr(data, "with_fold", None)
    monkeypatch.setattr(data, "with_shots", None)
    assert summary(run.reopen()) == summary(run.dataset)
    folds = {row["fold"] for row in run.rows() if row["split"] != "test"}
    assert folds == set(range(more["folds"]) if "folds" in more else [None])


def test_a_list_of_its_own_for_trainval_is_kept(own_data, tmp_path, monkeypatch):
    (own_data / "train800val200.txt").write_text((own_data / "val200.txt").read_text())
    run = Started(tmp_path / "run", own_data)
    without_readers(monkeypatch)
    assert names(run.reopen().splits["trainval"]) == names(run.dataset.splits["val"])


def test_a_container_is_searched_by_digest(tmp_path):
    run = Started(tmp_path / "run", "demo/digits")
    assert summary(run.reopen()) == summary(run.dataset) and run.rows()[0]["path"] == "digits[0]"


def test_odd_names_survive(photos, tmp_path, monkeypatch):
    # pytest-xdist cannot send a captured log that holds such a name.
    monkeypatch.setattr(logging.getLogger("pib_jax"), "handlers", [logging.NullHandler()])
    monkeypatch.setattr(logging.getLogger("pib_jax"), "propagate", False)
    odd = [os.fsdecode(b"caf\xe9.png"), "caf\\udce9.png", 'a "b",\n#1 猫.png']
    for name in odd:
        write_image(photos / os.fsdecode(b"\xff") / name, ascii(name))
    run = Started(tmp_path / "run", photos)
    without_readers(monkeypatch)
    again = run.reopen()
    assert summary(again) == summary(run.dataset) and len(run.rows()) == 33
    assert set(odd) <= {name.rpartition("/")[2] for name in again.table["path"]}


def test_changes_to_the_files_are_told_apart(photos, tmp_path, caplog):
    run = Started(tmp_path / "run", photos)
    before = summary(run.dataset)
    (photos / "a/0.png").rename(photos / "a/renamed.png")
    assert summary(run.reopen()) == before and "Left out" not in caplog.text
    write_image(photos / "a/new.png")
    assert summary(run.reopen(growth=Growth.ANY)) == before and "Left out 1 image" in caplog.text
    (photos / "b/0.png").rename(photos / "a/was_b.png")
    with pytest.raises(UserError, match=r"1 image\(s\) are gone or unreadable, such as b/0\.png"):
        run.reopen()


@pytest.mark.parametrize("alone", [False, True])
def test_an_edited_label_is_refused(photos, tmp_path, alone):
    rows = (f"{path.relative_to(photos)},{path.parent.name * 3}\n" for path in photos.glob("*/*"))
    (table := photos / "labels.csv").write_text(original := f"path,label\n{''.join(rows)}")
    run = Started(tmp_path / "run", table if alone else photos)
    (edited := photos / "edited.txt").write_text(original.replace("a/3.png,aaa", "a/3.png,bbb"))
    refusal = r"labels have been replaced, such as a/3\.png"
    with pytest.raises(UserError, match=refusal):
        run.reopen(edited)
    edited.replace(table)
    with pytest.raises(UserError, match=refusal):
        run.reopen()


def test_another_label_column_is_not_the_runs_own_data(tmp_path):
    CASES["strange_label_column"](tmp_path / "birds")
    run = Started(tmp_path / "run", tmp_path / "birds", label_column="dx")
    run.given["data.label_column"] = "lesion_id"
    with pytest.raises(UserError, match="has gained the classes"):
        run.reopen()


def test_classes_that_have_swapped_names_are_refused(own_data, tmp_path):
    run, file = Started(tmp_path / "run", own_data), own_data / "classes.txt"
    file.write_text("\n".join(reversed(run.dataset.classes)))
    with pytest.raises(UserError, match="labels have been replaced"):
        run.reopen()


def test_a_damaged_or_foreign_table_is_refused_by_name(photos, tmp_path):
    run, other = (Started(tmp_path / str(seed), photos, split_seed=seed) for seed in (0, 1))
    path, whole = run.images.path, run.images.path.read_bytes()
    at = pq.read_metadata(path).row_group(0).column(0).data_page_offset - 2  # In the last path.
    flipped = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
    newer = pq.read_table(path).replace_schema_metadata({"pib_jax": '{"format_version": 99}'})
    for content in (whole[:150], flipped, other.images.path.read_bytes()):
        path.write_bytes(content)
        with pytest.raises(UserError, match=r"images\.parquet is damaged"):
            run.reopen()
    pq.write_table(newer, path)
    with pytest.raises(UserError, match="Upgrade"):
        run.reopen()
    path.unlink()
    with pytest.raises(UserError, match=r"has no images\.parquet"):
        run.reopen()
    pq.write_table(newer.replace_schema_metadata(), path)
    with pytest.raises(UserError, match="pib_jax did not write it"):
        Started(run.path, photos)
    assert pq.read_table(path).num_rows == 30


def test_a_stored_run_does_not_notice_a_new_reading_rule(toy_settings, tmp_path, monkeypatch):
    counts = dict.fromkeys(["train/ant", "train/bee", "holdout/ant", "holdout/bee"], 10)
    settings = toy_settings | {"data.source": write_classes(tmp_path / "photos", counts)}
    settings |= {"method": "linear", "train.epochs": 1}
    command = toys.flags(settings, run := tmp_path / "run")
    assert main(command) == 0
    before, table = toys.result(run), (run / "images.parquet").read_bytes()
    monkeypatch.setitem(text._SPLIT_NAMES, "holdout", "val")
    assert data.open_data(run_config(settings)).fingerprint != before["data"]["fingerprint"]
    assert main(command) == 0 and main(["evaluate", str(run), "--split=val"]) == 0
    (run / "result.json").unlink()
    assert main(command) == 0 and (run / "images.parquet").read_bytes() == table
    assert all(toys.result(run)[key] == before[key] for key in ("data", "val_accuracy"))


READINGS = json.loads((RELEASED / "fcf04bd" / "readings.json").read_text())


@pytest.mark.parametrize("case", READINGS)
def test_a_run_of_the_first_release_keeps_its_images(tmp_path, case):
    """The fingerprint covers the pixels, labels and order of each split."""
    CASES[case](root := tmp_path / "birds")
    then = READINGS[case]
    (tmp_path / "split.json").write_text(json.dumps(then["split"]))
    listed = next(iter(then["split"]["splits"]["train"])).startswith("images/")
    name = min(root.glob("*.csv")).stem if listed else root.name
    about = {"name": name, "variant": "manifest" if listed else "folders", "official": False}
    about |= {"fingerprint": then["fingerprint"], "images": {}}
    known = {"classes": then["classes"], "data": about}
    for source in [root, root.parent, *[root / f"{name}.csv"] * (listed and name != "test")]:
        dataset = RunImages(tmp_path).open(known, source, Reading(), pytest.fail, 0)
        assert (dataset.fingerprint, dataset.groups("train")) == (then["fingerprint"], None)


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(RELEASED / "9d0f3a7" / "stored.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def recall(run, source, growth=Growth.NONE):
    folder = RunFolder(run)
    return data.recall_data(
        nest(folder.settings() | {"data.source": str(source)}), folder, growth=growth
    )


def checksums(folder):
    return {p: hashlib.sha256(p.read_bytes()).digest() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize("name", ["tuned", "refit", "next"])
def test_a_run_of_the_second_release_needs_no_reader_of_today(stored, monkeypatch, name):
    run, before = stored / "whole" / name, checksums(stored)
    without_readers(monkeypatch)
    monkeypatch.setattr(folders, "read_folders", None)
    dataset, result = recall(run, stored / "photos"), toys.result(run)
    assert data.describe_data(dataset) == result["data"] and checksums(stored) == before
    if name != "refit":
        assert len(set(dataset.groups("test"))) == result["test_groups"]
    learnt = np.concatenate([one for split, one in dataset.contents.items() if split != "test"])
    shutil.rmtree(stored / "photos")
    assert set(RunFolder(run).images.seen()) == set(learnt)


def test_a_resumed_older_run_gains_the_table_and_loses_nothing(stored, caplog):
    run, photos = stored / "stopped" / "tuned", stored / "photos"
    folder, dataset, before = RunFolder(run), recall(run, photos), checksums(run)
    seen, held_out = folder.images.seen(), folder.images.held_out()
    data.store_images(folder, dataset, folder.settings())
    assert checksums(run).keys() - before.keys() == {run / "images.parquet"}
    assert checksums(run).items() >= before.items()
    assert summary(recall(run, photos)) == summary(dataset)
    assert np.array_equal(folder.images.seen(), seen)
    assert np.array_equal(folder.images.held_out(), held_out)
    write_image(photos / "dent/part999_0.png")
    assert (
        summary(recall(run, photos, Growth.ANY)) == summary(dataset)
        and "Left out 1 image" in caplog.text
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda top: write_image(top / "photos/dent/part999_0.png"), "gained 1 image"),
        (lambda top: write_image(top / "photos/rust/0.png"), "gained the class 'rust'"),
        (lambda top: write_image(top / "photos/dent/part000_0.png"), "have been replaced"),
        (lambda top: (top / "photos/dent/part000_0.png").unlink(), "gone or unreadable"),
        (lambda top: (top / "whole/tuned/split.json").write_text("{}"), "split.json has no"),
        (lambda top: (top / "whole/tuned/reading.json").write_text("["), "reading.json is not"),
    ],
)
def test_changes_to_an_older_run_or_its_data_are_named(stored, change, message):
    change(stored)
    with pytest.raises(UserError, match=message):
        recall(stored / "whole" / "tuned", stored / "photos")


def test_an_older_runs_damaged_digests_are_named(tmp_path):
    (tmp_path / "seen_images.npy").write_bytes(b"cut short")
    with pytest.raises(UserError, match=r"seen_images\.npy is damaged"):
        RunImages(tmp_path).seen()


@pytest.mark.parametrize("edition", [1, 2])
def test_an_older_run_on_folders_for_its_splits(tmp_path, edition):
    """Release 1 knew neither JPEG 2000 nor wordy names, so such files are no change to its data."""
    counts = {"zip/train/a": 6, "zip/train/b": 6, "zip/val/a": 2, "zip/val/b": 2}
    photos = write_classes(tmp_path / "photos", counts | {"zip/test_set/test_set/b": 3})
    keys = {"exclude": "test_set"} if edition == 1 else {}
    run = Started(tmp_path / "run", photos, **keys)
    before, run.given["data.exclude"] = run.dataset.fingerprint, ()
    run.images.path.unlink()
    record = {"format_version": 1, "edition": edition, "near_copies": None}
    (run.path / "reading.json").write_text(json.dumps(record))
    assert run.reopen().fingerprint == before
    write_image(photos / "zip/test_set/test_set/b/new.png")
    rare = write_image(photos / "zip/val/a/new.jp2")
    shutil.copy(rare, rare.with_suffix(".png"))
    if edition == 1:
        assert run.reopen().fingerprint == before
    else:
        with pytest.raises(UserError, match="test split has 4 images, and had 3"):
            run.reopen()
