import json
import pickle
import random

import numpy as np
import pytest
from data import miniatures
from data.pictures import names, pixels

from pib_jax.data.benchmarks.tasks import FULL
from pib_jax.data.catalog import open_dataset
from pib_jax.data.readers.pickles import read_pickled_dict
from pib_jax.data.splits import carve
from pib_jax.errors import UserError


def truth_of(dataset, split):
    return {image.tobytes(): dataset.classes[label] for image, label in dataset.splits[split]}


@pytest.mark.parametrize("name", FULL)
def test_each_layout_loads_with_the_right_labels_and_disjoint_splits(tmp_path, name):
    source, folder, truth = miniatures.write(name, tmp_path)
    dataset = open_dataset(source, root=str(tmp_path))
    train, val, test = (truth_of(dataset, split) for split in ("train", "val", "test"))
    assert test == truth["test"] and train | val == truth["train"] | truth["val"]
    assert len(train | val | test) == len(train) + len(val) + len(test)
    assert len(val) == {"per_class": 3, "tail": 6, "shuffled": 6, None: 6}[FULL[name].carve]
    assert not truth["val"] or val == truth["val"]
    assert (dataset.name, dataset.variant, dataset.official) == (source, "archive", False)
    assert open_dataset(source, root=str(folder)).fingerprint == dataset.fingerprint


def test_val_is_cut_as_the_authors_describe(tmp_path):
    def val_of(name):
        source, folder, truth = miniatures.write(name, tmp_path)
        return open_dataset(source, root=str(tmp_path)).splits["val"], folder, list(truth["train"])

    val, _, train = val_of("cifar10")
    assert pixels(val) == train[24:]

    val, folder, _ = val_of("gtsrb")
    paths = sorted(map(str, folder.glob("Training/*/*.ppm")))
    random.Random(42).shuffle(paths)
    assert names(val) == paths[24:]

    val, folder, _ = val_of("nabirds")
    rng, expected = random.Random(42), []
    for name in ("Eider (Adult)", "Scoter", "Junco"):  # Class ids 295, 313 and 1010.
        paths = sorted(map(str, (folder / "images" / name).iterdir()))[:10]
        rng.shuffle(paths)
        expected.append(paths[0])
    assert names(val) == expected and val.labels.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "val"), [("food101", 15_150), ("cifar10", 10_000), ("svhn", 14_652), ("gtsrb", 5_328)]
)
def test_val_has_the_published_size(name, val):
    assert len(carve(FULL[name].carve, np.zeros(FULL[name].sizes[0]), [])[1]) == val


def test_vpt_json_splits_win_over_the_carved_ones(tmp_path):
    source, folder, _ = miniatures.write("dogs", tmp_path)
    for number, split in enumerate(("train", "val", "test")):
        paths = {f"n01-Chihuahua/n01_{3 * number + 1}.jpg": 1}
        paths[f"n02-Maltese_dog/n02_{3 * number + 2}.jpg"] = 2
        (folder / f"{split}.json").write_text(json.dumps(paths))
    dataset = open_dataset(source, root=str(tmp_path))
    assert dataset.variant == "vpt-json"
    assert names(dataset.splits["val"])[0] == str(folder / "Images/n01-Chihuahua/n01_4.jpg")


def test_cub_is_not_taken_for_nabirds_and_the_message_gives_the_layout(tmp_path):
    _, folder, _ = miniatures.write("cub", tmp_path)
    with pytest.raises(UserError, match=r"nabirds holds images/, images\.txt"):
        open_dataset("fgvc/nabirds", root=str(folder))


@pytest.mark.parametrize(
    ("name", "file", "message"),
    [
        ("cub", "image_class_labels.txt", "image_class_labels.txt, line|do not fit"),
        ("svhn", "test_32x32.mat", "test_32x32.mat"),
        ("cifar10", "data_batch_3", "data_batch_3"),
        ("food101", "meta/test.json", "test.json"),
    ],
)
def test_a_cut_or_missing_file_is_a_message(tmp_path, name, file, message):
    source, folder, _ = miniatures.write(name, tmp_path)
    (folder / file).write_bytes((folder / file).read_bytes()[:40])
    with pytest.raises(UserError, match=message):
        open_dataset(source, root=str(tmp_path))
    (folder / file).unlink()
    with pytest.raises(UserError, match=file):
        open_dataset(source, root=str(tmp_path))


# {"data": np.uint8([[1, 200]])} in the opcodes of Python 2, in which the official files were made.
PYTHON_2 = (
    b"\x80\x02}U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
    b"(K\x01K\x01K\x02\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
    b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89U\x02\x01\xc8tbs."
)


def test_pickled_arrays_are_read_in_every_protocol(tmp_path):
    array = np.asfortranarray(np.arange(250, 256, dtype=np.uint8).reshape(2, 3))
    for protocol in range(2, 6):
        (tmp_path / "batch").write_bytes(pickle.dumps({"data": array}, protocol))
        np.testing.assert_array_equal(read_pickled_dict(tmp_path / "batch")["data"], array)
    (tmp_path / "batch").write_bytes(PYTHON_2)
    assert read_pickled_dict(tmp_path / "batch")["data"].tolist() == [[1, 200]]


def test_a_pickle_cannot_run_code(tmp_path):
    class Intruder:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    for payload, message in ((Intruder(), "asks to run"), (np.array([None]), "not uint8")):
        (tmp_path / "batch").write_bytes(pickle.dumps({"data": payload}))
        with pytest.raises(UserError, match=message):
            read_pickled_dict(tmp_path / "batch")
    assert not (tmp_path / "ran").exists()
