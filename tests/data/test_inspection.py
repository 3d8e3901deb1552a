"""Home-made splits, fingerprints, and the checks before a run."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from data.pictures import encoded, names, noise, write_classes, write_image

from pib_jax.data.catalog import open_dataset
from pib_jax.data.checks.scan import scan
from pib_jax.data.dataset import ArraySource
from pib_jax.errors import UserError


@pytest.fixture
def photos(tmp_path):
    return write_classes(tmp_path / "photos", {"a": 40, "b": 20, "c": 3, "d": 1})


def counts(dataset):
    return {s: np.bincount(v.labels, minlength=4).tolist() for s, v in dataset.splits.items()}


def test_the_split_is_stratified_seeded_and_keeps_tiny_classes_trainable(photos, caplog):
    dataset = open_dataset(str(photos))
    assert counts(dataset) == {
        "train": [28, 14, 2, 1],
        "val": [6, 3, 1, 0],
        "test": [6, 3, 0, 0],
        "trainval": [34, 17, 3, 1],
    }
    assert len({*names(dataset.splits["trainval"]), *names(dataset.splits["test"])}) == 64
    assert not dataset.official and "fewer than 5 training images: c, d" in caplog.text
    assert open_dataset(str(photos)).fingerprint == dataset.fingerprint
    assert open_dataset(str(photos), split_seed=1).fingerprint != dataset.fingerprint


def test_copies_of_a_picture_stay_in_one_split(photos, caplog):
    for number in range(40):
        (photos / f"a/copy{number}.bmp").write_bytes(encoded(noise(f"a/{number}"), "BMP"))
    assert counts(open_dataset(str(photos)))["test"][0] == 12
    assert "more than one split" not in caplog.text


def test_val_is_cut_from_train_only_when_it_is_missing(tmp_path):
    source = str(write_classes(tmp_path, {"train/a": 20, "train/b": 2, "test/a": 5}))
    assert {s: n[:2] for s, n in counts(open_dataset(source)).items()} == {
        "train": [17, 2],
        "val": [3, 0],
        "test": [5, 0],
        "trainval": [20, 2],
    }
    assert list(open_dataset(source, val_fraction=0).splits) == ["train", "test"]
    assert len(open_dataset(source, classes=["a", "b"]).splits["train"]) == 22
    with pytest.raises(UserError, match="sum below 1"):
        open_dataset(source, val_fraction=0.9)


def test_the_fingerprint_follows_content_and_not_place(tmp_path):
    base = write_classes(tmp_path / "base", {"train/a": 2, "train/b": 2, "val/a": 2})
    changes = [
        lambda root: None,
        lambda root: write_image(root / "val/a/0.png", "another"),
        lambda root: (root / "train/a/1.png").rename(root / "train/b/-.png"),
        lambda root: (root / "val/a/0.png").rename(root / "train/a/9.png"),
        lambda root: (root / "train/b").rename(root / "train/c"),
    ]
    prints = []
    for number, change in enumerate(changes):
        root = shutil.copytree(base, tmp_path / str(number), copy_function=shutil.copyfile)
        change(root)
        prints.append(open_dataset(str(root)).fingerprint)
    assert prints[0] == open_dataset(str(base)).fingerprint
    assert len(set(prints)) == len(changes)


def test_all_bad_files_are_listed_and_skipped_only_on_request(photos, caplog):
    (photos / "a/empty.jpg").touch()
    (photos / "b/half.jpg").write_bytes(encoded(noise(0, 64, 64), "JPEG")[:1500])
    (photos / "b/link.jpg").symlink_to("nowhere.jpg")
    for _ in range(2):  # The second time, the good files are remembered.
        with pytest.raises(
            UserError, match=r"(?s)empty\.jpg.*half\.jpg.*link\.jpg.*skip_unreadable"
        ):
            open_dataset(str(photos))
    dataset = open_dataset(str(photos), skip_unreadable=True)
    assert len(dataset.splits["trainval"]) + len(dataset.splits["test"]) == 64
    assert "Skipping 3 unreadable" in caplog.text


def test_an_image_in_train_and_test_is_reported_whatever_its_format(tmp_path, caplog):
    write_classes(tmp_path, {"train/a": 5, "train/b": 5, "val/a": 1})
    write_image(tmp_path / "test/b/leak.bmp", "train/a/3")
    open_dataset(str(tmp_path))
    assert "1 image(s) appear in more than one split" in caplog.text
    assert "under more than one label" in caplog.text and "leak.bmp (test, b)" in caplog.text


class Watched(ArraySource):
    def __init__(self, paths):
        super().__init__(paths, [0] * len(paths))
        self.reads = []

    def stored(self, index):
        self.reads.append(index)
        return super().stored(index)


def test_only_changed_files_are_checked_again(tmp_path, monkeypatch):
    monkeypatch.setenv("PIB_CACHE_DIR", str(tmp_path / "cache"))
    paths = [write_image(tmp_path / f"{number}.bmp") for number in range(20)]
    first = scan(Watched(paths), "key")
    status = paths[4].stat()
    while paths[4].stat().st_ctime_ns == status.st_ctime_ns:  # The file system's clock is coarse.
        write_image(paths[4], "same size, old date")
        os.utime(paths[4], ns=(status.st_atime_ns, status.st_mtime_ns))
    second = scan(source := Watched(paths), "key")
    assert source.reads == [4]
    assert np.flatnonzero(first.facts != second.facts).tolist() == [4]

    (memory,) = (tmp_path / "cache/checks").iterdir()
    memory.write_bytes(memory.read_bytes()[:100])
    np.testing.assert_array_equal(scan(Watched(paths), "key").facts, second.facts)


def test_a_cache_that_cannot_be_written_does_not_stop_a_run(photos, monkeypatch, caplog):
    monkeypatch.setenv("PIB_CACHE_DIR", str(photos / "a/0.png"))
    assert len(open_dataset(str(photos)).classes) == 4
    assert "PIB_CACHE_DIR" in caplog.text


def test_reading_folders_imports_nothing_heavy(photos):
    code = (
        "import sys, pib_jax.data.loading.loader, pib_jax.data.catalog as c;"
        "c.open_dataset(sys.argv[1]);"
        "print(*{'jax', 'scipy', 'sklearn', 'tensorflow', 'tensorflow_datasets'} & {*sys.modules})"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output([sys.executable, "-c", code, photos], env=environment)
    assert output.strip() == b""
