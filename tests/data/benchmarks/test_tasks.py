import collections

import pytest
from data.offline_tfds import import_tfds

from pib_jax.data.benchmarks import download
from pib_jax.data.benchmarks.tasks import BENCHMARKS, FULL, VTAB, VTAB_GROUPS, canonical_source
from pib_jax.data.readers.tfds import classification_keys

# The sizes of the whole TFDS splits, and how task_adaptation divides those that lack val or test.
TRAIN_SIZES = {
    "cifar": (50_000, 90),
    "caltech101": (3_060, 90),
    "oxford_iiit_pet": (3_680, 80),
    "svhn": (73_257, 90),
    "eurosat": (27_000, 60, 80),
    "resisc45": (31_500, 60, 80),
    "clevr_count": (70_000, 90),
    "clevr_dist": (70_000, 90),
    "dsprites_loc": (737_280, 80, 90),
    "dsprites_ori": (737_280, 80, 90),
}


def label(task, **features):
    return VTAB[task].rule(lambda key: features[key.removeprefix("objects/")])


def test_the_benchmarks_have_their_tasks():
    assert {name: len(tasks) for name, tasks in BENCHMARKS.items()} == {
        "vtab": 19,
        "fgvc": 5,
        "hta": 10,
    }
    groups = collections.Counter(VTAB_GROUPS.values())
    assert groups == {"natural": 7, "specialized": 4, "structured": 8}
    assert canonical_source("VTAB/CIFAR100") == "vtab/cifar"
    assert canonical_source("hta/CIFAR-100") == "hta/cifar100"
    assert canonical_source("My-Photos/cifar100") == "My-Photos/cifar100"


@pytest.mark.parametrize("name", VTAB)
def test_slices_follow_from_the_split_sizes(name):
    task = VTAB[name]
    assert task.slices["train"] == "train[:800]"
    if name not in TRAIN_SIZES:
        own = ("test[:200]", "test[50%:]") if "norb" in name else ("validation[:200]", "test")
        assert (task.slices["val"], task.slices["test"]) == own
        return
    size, *percents = TRAIN_SIZES[name]
    val, *test = (size * percent // 100 for percent in percents)
    assert task.slices["val"] == f"train[{val}:{val + 200}]"
    if test:
        assert (task.slices["test"], task.test_size) == (f"train[{test[0]}:]", size - test[0])
    else:
        assert task.slices["test"] == ("validation" if "clevr" in name else "test")


def test_clevr_count_runs_from_three_objects_to_ten():
    assert [label("clevr_count", size=[0] * count) for count in range(3, 11)] == list(range(8))


def test_clevr_distance_puts_an_edge_in_the_nearer_bin():
    for below, edge in enumerate([8.0, 8.5, 9.0, 9.5, 10.0]):
        for depth, expected in ((edge - 1e-5, below), (edge, below), (edge + 1e-5, below + 1)):
            assert label("clevr_dist", pixel_coords=[1, 2, 14, 3, 4, depth]) == expected


@pytest.mark.parametrize(
    ("depth", "expected"),
    [(-30, 0), (8, 0), (8.001, 1), (20, 1), (20.001, 2), (999, 2), (999.1, 3)],
)
def test_kitti_bins_the_closest_vehicle_and_ignores_the_rest(depth, expected):
    location = [0, 0, 1, 0, 0, depth, 0, 0, 2000]
    assert label("kitti", type=[3, 2, 0], location=location) == expected


def test_kitti_without_a_vehicle_is_the_last_class():
    assert label("kitti", type=[], location=[]) == label("kitti", type=[3], location=[0, 0, 5]) == 3


def test_dsprites_and_smallnorb_fill_their_classes():
    def labels(task, key, count):
        return [label(task, **{key: [value]}) for value in range(count)]

    assert labels("dsprites_loc", "label_x_position", 32) == sorted([*range(16)] * 2)
    widths = [3, 2] * 8
    expected = [number for number, width in enumerate(widths) for _ in range(width)]
    assert labels("dsprites_ori", "label_orientation", 40) == expected
    assert labels("smallnorb_azi", "label_azimuth", 18) == list(range(18))
    assert labels("smallnorb_ele", "label_elevation", 9) == list(range(9))


@pytest.mark.parametrize(
    "task",
    [task for task in (*VTAB.values(), *FULL.values()) if task.builder],
    ids=lambda task: task.builder,
)
def test_tfds_can_build_the_pinned_version_and_agrees_on_the_classes(tmp_path, task):
    builder = download.make_builder(task.builder, tmp_path)
    assert task.builder.endswith(f":{builder.canonical_version}")
    if getattr(task, "rule", None) is None:
        assert classification_keys(builder.info, task.builder) == ("image", "label")
        assert builder.info.features["label"].num_classes == task.num_classes
    if getattr(task, "tfds_id", ""):
        assert task.tfds_id in builder.info.features


def test_sun397_sizes_match_the_split_lists_that_tfds_ships():
    def count(split):
        path = import_tfds().core.tfds_path(f"image_classification/sun397_tfds_{split}.txt")
        return len(path.read_text().split())

    assert count("te") == VTAB["sun397"].test_size
    assert count("tr") >= 800 and count("va") >= 200


@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [("eurosat", 0.094), ("caltech101", 0.14), ("sun397", 39), ("clevr_dist", 19), ("kitti", 12.6)],
)
def test_download_sizes_are_those_of_the_files_used(tmp_path, name, gigabytes):
    builder = download.make_builder(VTAB[name].builder, tmp_path)
    assert download.download_bytes(builder) / 1e9 == pytest.approx(gigabytes, rel=0.02)
