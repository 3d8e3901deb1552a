"""Reading TFDS directories, on toy data sets that TFDS can write without TensorFlow."""

import io
import json
import os
import shutil
import struct
import subprocess
import sys
import uuid

import numpy as np
import pytest
from data.offline_tfds import downloads, import_tfds
from data.pictures import encoded, names, noise, pixels

from pib_jax.data.catalog import open_dataset, read_listing
from pib_jax.data.readers.tfds import find_built, read_info, vtab_source
from pib_jax.errors import UserError


def build_toy(target, features, splits, shards=1):
    """Writes ArrayRecord files into `target`. `splits` maps names to lists of records."""
    tfds = import_tfds()
    members = {
        "__module__": __name__,
        "VERSION": tfds.core.Version(target.name),
        "code_path": tfds.core.Path(__file__),
        "url_infos": {},
        "_info": lambda self: tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(features)
        ),
        "_split_generators": lambda self, _: {s: enumerate(rows) for s, rows in splits.items()},
        "_generate_examples": lambda self: None,
    }
    toy = type(f"Toy{uuid.uuid4().int}", (tfds.core.GeneratorBasedBuilder,), members)
    builder = toy(data_dir=target.parent / "work", file_format="array_record")
    config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=shards)
    builder.download_and_prepare(download_config=config)
    return shutil.move(builder.data_dir, target)


def picture(seed):
    return io.BytesIO(encoded(noise(seed, 2, 2)))


@pytest.fixture(scope="module")
def norb(tmp_path_factory):
    """A data directory with a stand-in for smallNORB, in three shards per split."""
    root, kinds = tmp_path_factory.mktemp("norb"), import_tfds().features
    splits = {
        split: [{"image": picture((split, n)), "label_elevation": n % 9} for n in range(count)]
        for split, count in (("train", 810), ("test", 410))
    }
    features = {"image": kinds.Image(), "label_elevation": kinds.ClassLabel(num_classes=9)}
    build_toy(root / "smallnorb/2.0.0", features, splits, shards=3)
    return root


def as_tfrecord(root, target):
    from array_record.python.array_record_module import ArrayRecordReader

    directory = shutil.copytree(root, target) / "smallnorb/2.0.0"
    for shard in list(directory.glob("*.array_record-*")):
        records = ArrayRecordReader(str(shard)).read_all()
        framed = b"".join(struct.pack("<Q4x", len(r)) + r + bytes(4) for r in records)
        shard.with_name(shard.name.replace("array_record", "tfrecord")).write_bytes(framed)
        shard.unlink()
    info = json.loads((directory / "dataset_info.json").read_text())
    (directory / "dataset_info.json").write_text(json.dumps(info | {"fileFormat": "tfrecord"}))
    return directory


def test_slices_across_shards_equal_tfds_own_reader(norb):
    dataset = open_dataset("vtab/smallnorb_ele", root=str(norb))
    builder = import_tfds().builder_from_directory(norb / "smallnorb/2.0.0")
    slices = {"trainval": "train[:800]+test[:200]", "val": "test[:200]", "test": "test[205:]"}
    for split, expression in slices.items():
        records = builder.as_data_source(split=expression)
        records = [records[index] for index in range(len(records))]
        assert pixels(dataset.splits[split]) == [r["image"].tobytes() for r in records]
        assert dataset.splits[split].labels.tolist() == [r["label_elevation"] for r in records]
    assert names(dataset.splits["test"]) == [f"test[{n}]" for n in range(205, 410)]
    assert (dataset.variant, dataset.official, len(dataset.classes)) == ("tfds", False, 9)


def test_both_formats_read_the_same_without_tensorflow(norb, tmp_path):
    as_tfrecord(norb, tmp_path / "root")
    code = (
        "import sys; from pib_jax.data.catalog import open_dataset as o;"
        "print(len({o('vtab/smallnorb_ele', root=r).fingerprint for r in sys.argv[1:]}),"
        "'tensorflow' in sys.modules, 'jax' in sys.modules)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", code, norb, tmp_path / "root"]
    assert subprocess.check_output(command, env=environment).split() == [b"1", b"False", b"False"]


@pytest.mark.parametrize("convert", [True, False])
def test_a_cut_or_missing_shard_is_named(norb, tmp_path, convert):
    root = tmp_path / "root"
    (as_tfrecord if convert else shutil.copytree)(norb, root)
    (shard,) = root.glob("smallnorb/2.0.0/*-test.*-00001-*")
    shard.write_bytes(shard.read_bytes()[:2000])
    with pytest.raises(UserError, match=f"{shard.name} is damaged"):
        open_dataset("vtab/smallnorb_ele", root=str(root))
    shard.unlink()
    with pytest.raises(UserError, match=f"{shard.name} is missing"):
        open_dataset("vtab/smallnorb_ele", root=str(root))


def test_a_build_too_small_for_its_slices_is_refused(norb):
    with pytest.raises(UserError, match=r"has no train\[9000:9200\]; it holds train 810"):
        vtab_source(
            read_info(norb / "smallnorb/2.0.0"), "smallnorb_ele", {"val": "train[9000:9200]"}
        )
    with pytest.raises(UserError, match="record without dsprites_loc"):
        vtab_source(read_info(norb / "smallnorb/2.0.0"), "dsprites_loc", {"train": "train"})


def test_a_label_outside_the_task_is_refused(tmp_path):
    features = {"image": import_tfds().features.Image(), "label_elevation": np.int64}
    splits = {
        split: [{"image": picture(0), "label_elevation": n % 10} for n in range(count)]
        for split, count in (("train", 800), ("test", 200))
    }
    build_toy(tmp_path / "smallnorb/2.0.0", features, splits)
    with pytest.raises(UserError, match="has the label 9"):
        open_dataset("vtab/smallnorb_ele", root=str(tmp_path))


def test_dsprites_pixels_are_stretched_to_white(tmp_path):
    sprite = np.eye(4, dtype=np.uint8)
    features = {"image": import_tfds().features.Image(), "label_x_position": np.int64}
    record = {"image": io.BytesIO(encoded(sprite)), "label_x_position": 31}
    info = read_info(build_toy(tmp_path / "2.0.0", features, {"train": [record]}))
    image, label = vtab_source(info, "dsprites_loc", {"train": "train"})[0]
    np.testing.assert_array_equal(image, np.dstack([sprite * 255] * 3))
    assert label == 15


def test_any_classification_set_is_read_and_withheld_labels_are_left_out(tmp_path, caplog):
    kinds = import_tfds().features
    features = {"photo": kinds.Image(), "kind": kinds.ClassLabel(names=["wren", "owl", "crane"])}
    splits = {
        "train": [{"photo": picture(n), "kind": n % 3} for n in range(30)],
        "test": [{"photo": picture("test"), "kind": -1}],
    }
    directory = build_toy(tmp_path / "my_birds/1.2.0", features, splits)
    dataset = open_dataset("tfds:my_birds", root=str(tmp_path))
    assert dataset.classes == ("wren", "owl", "crane")
    assert {s: len(v) for s, v in dataset.splits.items()} == {"train": 24, "val": 6, "trainval": 30}
    assert not dataset.official and "1 test images" in caplog.text
    assert open_dataset(str(directory)).fingerprint == dataset.fingerprint


@pytest.mark.parametrize(
    ("name", "message"),
    [("eurosatt", "Did you mean 'eurosat'"), ("dsprites", "not an image classification set")],
)
def test_an_unfit_name_is_refused_before_any_download(tmp_path, name, message):
    with downloads(ConnectionError()), pytest.raises(UserError, match=message):
        read_listing(f"tfds:{name}", str(tmp_path))


def test_the_pinned_version_wins_and_only_compatible_ones_stand_in(tmp_path):
    def found(*versions):
        for version in versions:
            (tmp_path / "kitti" / version).mkdir(parents=True)
            (tmp_path / "kitti" / version / "dataset_info.json").touch()
        return getattr(find_built(tmp_path, "kitti:3.3.0"), "name", None)

    assert found("2.0.0", "4.0.0", "incomplete.ABC_3.3.0") is None
    assert found("3.1.0", "3.2.0") == "3.2.0"
    assert found("3.3.0", "3.10.0") == "3.3.0"
