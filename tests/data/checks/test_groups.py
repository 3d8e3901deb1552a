"""Groups and near-copies stay in one split, and in one fold."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from data import shots
from data.pictures import names, table_of
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.sparse.csgraph import connected_components

from pib_jax.data.catalog import open_dataset, read_listing
from pib_jax.data.checks import near_copies
from pib_jax.data.checks.groups import clusters
from pib_jax.data.folds import deal, with_fold
from pib_jax.data.reading import Reading
from pib_jax.data.splits import SplitRule, stratify
from pib_jax.data.table import with_columns
from pib_jax.errors import UserError

SPLITS = ("train", "val", "test")


def opened(path, **keys):
    return open_dataset(str(path), listing=read_listing(str(path), reading=Reading(**keys)))


def scenes_apart(dataset):
    """Whether no scene, which is a name's part before `_`, is in two splits."""
    scenes = [{Path(n).name.split("_")[0] for n in names(dataset.splits[s])} for s in SPLITS]
    return sum(map(len, scenes)) == len(set().union(*scenes))


@pytest.fixture(scope="module")
def bursts(tmp_path_factory):
    return shots.write_bursts(tmp_path_factory.mktemp("bursts"))


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 15)), min_size=1), st.integers(0, 9))
def test_splits_and_folds_keep_every_group_whole(rows, seed):
    labels, groups = np.array(rows).T
    table = table_of(labels, groups)
    splits, fold = stratify(table, SplitRule(seed, 0.2, 0.2)), deal(table, 3, seed)
    assert set(splits) <= set(SPLITS)
    assert len(set(zip(groups, splits, strict=True))) == len(set(groups))
    assert len(set(zip(groups, fold, strict=True))) == len(set(groups))


@given(st.lists(st.tuples(*[st.sampled_from(["", *"abcdef"])] * 2), min_size=1))
def test_clusters_are_the_connected_components(rows):
    keys = np.array(rows)
    linked = ((keys[:, None] == keys) & (keys != "")).any(axis=2)
    expected, found = connected_components(linked)[1], clusters(len(rows), *keys.T.tolist())
    np.testing.assert_array_equal(found[:, None] == found, expected[:, None] == expected)


def test_bursts_stay_together_unasked(bursts):
    dataset = opened(bursts)
    assert scenes_apart(dataset) and len(set(dataset.groups("trainval"))) == 20
    assert all(scenes_apart(with_fold(dataset, 4, seed)) for seed in range(4))
    assert not scenes_apart(opened(bursts, near_copies=False, group="none"))
    assert scenes_apart(opened(bursts, group="none"))
    with pytest.raises(UserError, match="as many groups of images, and there are 20"):
        with_fold(dataset, 21, 0)


def test_a_pattern_on_the_path(bursts):
    assert scenes_apart(opened(bursts, near_copies=False, group=r"/(\d+)_"))
    for pattern, message in (
        ("part(", "neither a column nor a pattern"),
        ("patient", "does not match a/0_0.png"),
    ):
        with pytest.raises(UserError, match=message):
            opened(bursts, group=pattern)


def write_table(path, bursts, header, cells):
    rows = (f"{f},{f.parent.name},{cells(*f.stem.split('_'))}\n" for f in bursts.rglob("*.png"))
    path.write_text(f"path,label,{header}\n{''.join(rows)}")
    return path


@pytest.mark.parametrize(
    ("header", "group", "apart"),
    [
        ("Patient ID", "", True),
        ("tray", "tray", True),
        ("group", "none", False),
    ],
)
def test_a_column(bursts, tmp_path, header, group, apart):
    def cells(scene, shot):
        return f"{scene}.0" if shot == "1" else scene

    table = write_table(tmp_path / "a.csv", bursts, header, cells)
    assert scenes_apart(opened(table, near_copies=False, group=group)) == apart


def test_the_widest_column_wins_and_an_empty_cell_joins_nothing(bursts, tmp_path):
    def cells(scene, shot):
        return f"{scene}-{shot},{scene if int(scene) > 1 else 'N/A'}"

    table = write_table(tmp_path / "a.csv", bursts, "lesion_id,patient_id", cells)
    given = read_listing(str(table)).table["given_group"].tolist()
    assert len(set(clusters(72, given))) == 22 + 6


@pytest.mark.parametrize(
    ("header", "count", "splits"),
    [("group", 2, ["train"]), ("patient_id", 3, ["train", "val"]), ("part_id", 4, list(SPLITS))],
)
def test_a_few_declared_groups_are_never_split(bursts, tmp_path, header, count, splits):
    def cells(scene, _):
        return f"{int(scene) % 2}-{int(scene) // 2 % count}"

    dataset = opened(write_table(tmp_path / "a.csv", bursts, header, cells))
    assert [split for split in SPLITS if split in dataset.splits] == splits
    assert len(set(dataset.table[["given_group", "split"]].tolist())) == 2 * count
    why = f"test score. Images that share their {header}, or are copies"
    assert [why in caution for caution in dataset.cautions] == [True] * (count < 4)


def test_a_column_named_group_that_only_follows_the_labels_is_none(bursts, tmp_path):
    table = write_table(tmp_path / "a.csv", bursts, "group", lambda scene, _: int(scene) % 2 + 5)
    assert scenes_apart(dataset := opened(table)) and not dataset.cautions


def test_a_found_group_that_dwarfs_the_others_trains():
    table = table_of([0] * 50, [*range(20), *[20] * 30])
    declared = with_columns(table, given_group=table["group"])
    for rows, places in ((table, {"train"}), (declared, set(SPLITS))):
        assert {stratify(rows, SplitRule(seed, 0.3, 0.3))[-1] for seed in range(20)} == places


def test_every_class_trains_though_its_groups_count_for_another():
    labels, groups = [0] * 6 + [1] * 7, [*range(6), *[0] * 7]
    for seed in range(10):
        assert stratify(table_of(labels, groups), SplitRule(seed, 0.3, 0.3))[-1] == "train"


def test_a_file_of_groups_adds_to_the_column(bursts, tmp_path):
    table = write_table(tmp_path / "a.csv", bursts, "group", lambda scene, _: scene)
    more = tmp_path / "more.csv"
    more.write_text(f"path,group\n{bursts}/a/0_0.png,1\n{bursts}/a/2_1.png,1\nleft_out.png,\n")
    for source, count in ((table, 23), (bursts, 71)):
        given = read_listing(str(source), reading=Reading(group=str(more))).table["given_group"]
        assert len(set(given)) == count
    more.write_text("path,group\na/0_0.png,1\nb/1_0.png,1\n")
    assert "form 23 group(s)" in opened(bursts, group=str(more)).grouping
    for text, message in (("path,group\nx.png,1\n", "not in the data"), ("a,b\n", "path,group")):
        more.write_text(text)
        with pytest.raises(UserError, match=message):
            opened(bursts, group=str(more))


def test_a_given_split_that_separates_a_group_is_kept_and_reported(bursts, tmp_path, caplog):
    def cells(scene, shot):
        return f"{scene},{'test' if shot == '0' else 'train'}"

    table = write_table(tmp_path / "a.csv", bursts, "part_id,split", cells)
    for keys, what in (({}, "are copies or near-copies"), ({"near_copies": False}, "share their")):
        assert len(opened(table, **keys).splits["test"]) == 24
        assert f"20 of the 24 test images {what}" in caplog.text


def test_a_class_of_near_copies_is_never_split(bursts, tmp_path):
    shutil.copytree(bursts / "b", tmp_path / "b")
    (tmp_path / "still").mkdir()
    for number in range(20):
        shots.burst(shots.scene(99), np.random.default_rng(number)).save(
            tmp_path / f"still/{number}.png"
        )
    dataset = opened(tmp_path)
    assert list(dataset.splits) == ["train"]
    assert dataset.cautions[0].startswith("There is no validation or test score. Images that are")
    shutil.copytree(bursts / "a", tmp_path / "a")
    assert set(opened(tmp_path).splits["test"].labels) == {0, 1}


def test_plain_images_pair_by_tint_and_shading(tmp_path):
    """Twenty shades of water, and a recompression of each of the first five."""
    rng, ramp = np.random.default_rng(0), np.linspace(-1, 1, 64)[:, None, None]
    for number in range(20):
        water = rng.uniform(30, 90, 3) + rng.uniform(-4, 4) * ramp + rng.normal(0, 0.5, (64, 64, 3))
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        (image := Image.fromarray(water.astype(np.uint8))).save(folder / f"{number}_0.png")
        if number < 5:
            shots.recompressed(image, rng).save(folder / f"{number}_1.png")
    dataset = opened(tmp_path)
    assert len({group for split in SPLITS for group in dataset.groups(split)}) == 20
    assert scenes_apart(dataset)


def test_neighbours_match_a_full_search():
    vectors = near_copies.unit(np.random.default_rng(0).normal(size=(1, 600, 8)))
    cosines = vectors[0] @ vectors[0].T - 3 * np.eye(600)
    nearest, _, _ = near_copies.neighbours(vectors, 3)
    np.testing.assert_array_equal(nearest, np.argsort(-cosines, axis=1)[:, :3])


@pytest.mark.parametrize("archive", ["eurosat-vtab1k", "elpv-1k"])
@pytest.mark.heavy
def test_planted_copies_of_real_images_are_found(shared_archive, tmp_path, archive):
    source, rng = shared_archive(archive), np.random.default_rng(18)
    rows = [line.split() for line in (source / "test.txt").read_text().splitlines()[-1000:]]
    for number, (path, label) in enumerate(rows):
        (folder := tmp_path / label).mkdir(exist_ok=True)
        image = Image.open(source / path).convert("RGB")
        image.save(folder / f"{number}_0.png")
        if number < 200:
            shots.KINDS[number % 4](image, rng).save(folder / f"{number}_1.png")
    copies = opened(tmp_path).table[["path", "copy"]].tolist()
    group = {Path(path).stem: number for path, number in copies}
    assert np.mean([group[f"{n}_0"] == group[f"{n}_1"] for n in range(200)]) >= 0.9
    sizes = np.bincount(list(group.values()))
    assert np.mean([sizes[group[f"{n}_0"]] > 1 for n in range(200, 1000)]) < 0.03
