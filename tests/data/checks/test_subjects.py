"""Groups that nobody declared: what is taken for a subject, and what is not."""

import csv
import hashlib
from pathlib import Path

import numpy as np
import pytest
from data import shots
from data.pictures import write_image
from PIL import Image, ImageEnhance
from scipy.cluster import hierarchy

from pib_jax.data.catalog import open_dataset, read_listing
from pib_jax.data.checks import bursts, near_copies, similarity
from pib_jax.data.checks.groups import LIKENESS, overlaps, with_groups
from pib_jax.data.checks.subjects import with_inferred_groups
from pib_jax.data.dataset import ArraySource, Listing
from pib_jax.data.inspection import inspect_listing
from pib_jax.data.readers.inventory import Inventory
from pib_jax.data.reading import Reading, collecting_remarks
from pib_jax.data.splits import SplitRule
from pib_jax.data.table import new_table

CLASSES = ("fir", "pine", "yew")
PEOPLE = ("ana", "bo", "cy", "di", "ed", "flo", "gus", "hal", "ivy", "jo", "kit", "lu")


def photos(subjects=12, each=5):
    """`own` counts the subjects within a class, `id` in all classes, and `n` the photos."""
    cells = [(k, own, shot) for k in range(3) for own in range(subjects) for shot in range(each)]
    lots = np.random.default_rng(0).permutation(20 * len(cells))
    return [
        {"label": CLASSES[k], "own": own, "id": k * subjects + own, "shot": shot, "n": n}
        | {"person": PEOPLE[own % 12], "lot": lots[n], "camera": n % 4, "k": k}
        | {"hash": hashlib.md5(b"%d" % n).hexdigest()}
        for n, (k, own, shot) in enumerate(cells)
    ]


def inferred(rows, path, nearest=None, split="all", **columns):
    """The groups, from a listing that has no files behind it."""
    paths = [f"/data/{path.format(**row)}" for row in rows]
    numbers, labels = [str(n) for n in range(len(rows))], [row["k"] for row in rows]
    table = new_table(paths, label=labels, digest=numbers, pixels=numbers, given_split=split)
    cells = {
        name: {path: cell.format(**row) for path, row in zip(paths, rows, strict=True)}
        for name, cell in columns.items()
    }
    about = "", CLASSES, "folders", ArraySource([], []), table, Path("/data")
    likeness = None if nearest is None else np.zeros(len(rows), LIKENESS)
    if nearest is not None:
        likeness["tight"] = likeness["loose"] = range(len(rows))
        likeness["nearest"] = nearest
    listing = with_groups(Listing(*about, inventory=Inventory(cells=cells)), {})
    return with_inferred_groups(listing, likeness).table["group"]


def same_sets(found, expected):
    return len(set(found)) == len(set(expected)) == len(set(zip(found, expected, strict=True)))


@pytest.mark.parametrize(
    ("path", "columns", "subject"),
    [
        ("{label}/{label}{own}/{shot}.jpg", {}, "id"),
        ("{label}/{id}/day/Imgs/{hash}.jpg", {}, "id"),
        ("site{k}/p{id}/{label}/{shot}.jpg", {}, "id"),
        ("{label}/{label}{own}_frame_000{shot}.jpg", {}, "id"),
        ("{label}/VID {id} ({shot}).jpg", {}, "id"),
        ("{label}/clip-{id}-t{lot}.jpg", {}, "id"),
        ("{label}/p{id}s{shot}.jpg", {}, "id"),
        ("{label}/exp{shot}_part{id}.jpg", {}, "id"),
        ("{label}/cam{camera}_part{id}_{n}.jpg", {}, "id"),
        ("{label}/{label}{person}_{n}.jpg", {}, "id"),
        ("{n}.jpg", {"camera": "{camera}", "seq_id": "{label}{own}", "shot": "{shot}"}, "id"),
        ("{n}.jpg", {"animal": "{id}"}, "id"),
        ("{label}/{label}{own}S({shot}).jpg", {}, "id"),
        ("{label}/2024_05_01_hall_a_line_2_part{id}_shot_{shot}_raw.jpg", {}, "id"),
        ("{label}/{n:04d}_{label}{person}.jpg", {}, "id"),
        ("{label}/{label}{person}_{n}0.jpg", {}, "id"),  # Every tenth frame.
        # One person is in every class.
        ("{label}/{person}/{shot}.jpg", {}, "own"),
        ("{label}/{person}_{shot}.jpg", {}, "own"),
        ("{n}.jpg", {"actor": "{person}"}, "own"),
        ("{n}.jpg", {"actor_id": "{own}"}, "own"),
        # None of these is a subject.
        ("{n}.jpg", {"camera": "cam{camera}", "site": "{label}"}, "n"),
        ("{n}.jpg", {"age": "{own}", "note": "n/a"}, "n"),
        ("{n}.jpg", {"camera": "c{own}"}, "n"),
        ("{label}/exp{own}_num_{lot}.jpg", {}, "n"),
        ("{label}/e{camera}_{lot}.jpg", {}, "n"),
        ("{label}/Imgs/{n}.jpg", {}, "n"),
        ("{label}/camera{camera}/{n}.jpg", {}, "n"),
        ("{label}/exp{shot}_num_{lot}.jpg", {}, "n"),
        ("{label}/{label}_{n}.jpg", {}, "n"),
        ("{label}/IMG{n:04d}.jpg", {}, "n"),
        ("{label}/{hash}.jpg", {}, "n"),
        ("{label}/{label}{person}_s_{lot:06d}.png", {}, "n"),  # Kinds, as CIFAR-100 names them.
        ("{label}/batch{shot}/img_{id}.jpg", {}, "n"),  # Each folder counts its own.
    ],
)
def test_what_is_a_subject(path, columns, subject):
    rows = photos()
    assert same_sets(inferred(rows, path, **columns), [row[subject] for row in rows])


@pytest.mark.parametrize(
    ("path", "each", "columns"),
    [
        ("{label}/{own:03d}/{shot}.jpg", 5, {}),
        ("{label}/video{own}/{shot}.jpg", 40, {}),
        ("{n}.jpg", 9, {"seq_id": "{own}"}),
    ],
)
def test_each_class_may_count_its_few_subjects_from_one(path, each, columns):
    rows = photos(6, each)
    assert same_sets(inferred(rows, path, **columns), [row["id"] for row in rows])


def test_a_second_clue_cannot_join_everything():
    rows = photos(each=12)
    found = inferred(rows, "{label}/{id}/{shot}.jpg", day="day{shot}")
    assert same_sets(found, [row["id"] for row in rows])


@pytest.mark.parametrize("path", ["{label}/kind{id}/{n}.jpg", "{label}/{own}/{shot}.jpg"])
def test_a_few_large_folders_are_subjects_only_if_their_pixels_say_so(path):
    rows = photos(subjects=5, each=40)
    numbers = np.arange(len(rows))
    assert same_sets(inferred(rows, path, numbers ^ 1), [row["id"] for row in rows])
    assert same_sets(inferred(rows, path, (numbers + 40) % len(rows)), numbers)


def test_a_name_that_most_photos_have_does_not_hide_the_subjects():
    rows = photos(subjects=24)
    rows = [row | {"stem": f"p{row['id']}" if row["own"] < 8 else "IMG"} for row in rows]
    expected = [row["id"] if row["own"] < 8 else -row["n"] for row in rows]
    assert same_sets(inferred(rows, "{label}/{stem}_{n}.jpg"), expected)


def test_inferred_groups_mark_a_leak_but_leave_a_given_split_its_score():
    rows, path = photos(), "{label}/p{id}_{shot}.jpg"
    some = ["test" if row["own"] < 2 or row["n"] % 60 == 10 else "train" for row in rows]
    assert same_sets(inferred(rows, path, split=some), [row["id"] for row in rows])
    every = ["train" if row["shot"] else "test" for row in rows]
    with collecting_remarks() as remarks:
        found = inferred(rows, path, split=every)
    assert same_sets(found, [(row["id"], row["shot"] == 0) for row in rows])
    assert remarks[0].startswith("36 of the 36 test images share their name's stem with training")


def test_a_counter_that_starts_again_in_each_split_is_no_subject():
    rows = [row | {"split": ("train", "val", "test")[row["shot"]]} for row in photos(each=3)]
    with collecting_remarks() as remarks:
        found = inferred(rows, "{split}_{id}.jpg", split=[row["split"] for row in rows])
    assert len(set(found)) == len(rows) and not remarks


def in_one_split(dataset, subject_of):
    pairs = {(subject_of(Path(path)), split) for path, split in dataset.table[["path", "split"]]}
    return len(pairs) == len(dict(pairs)) and len(set(dict(pairs).values())) == 3


def test_a_column_by_any_name_is_found_and_can_be_overruled(tmp_path):
    lines = ["{n}.png,{label},{camera},x{id}".format(**row) for row in photos(subjects=4, each=3)]
    for line in lines:
        write_image(tmp_path / line.partition(",")[0])
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,camera,seq", *lines]))
    dataset = open_dataset(source := str(tmp_path))
    assert in_one_split(dataset, lambda path: int(path.stem) // 3) and not dataset.warnings
    assert "12 group(s), which share their column 'seq' (inferred)" in dataset.grouping
    listing = read_listing(source, reading=Reading(group="none"))
    assert not open_dataset(source, listing=listing).grouping


def test_every_turn_and_mirror_of_a_picture_is_one_group(tmp_path):
    rng, names = np.random.default_rng(0), iter(np.random.default_rng(1).permutation(999))
    scenes = {}
    for number in range(12):
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        for turn in (None, *Image.Transpose):
            image = shots.scene(number).resize((80, 60))
            image = image if turn is None else image.transpose(turn)
            scenes[path := folder / f"{next(names)}.jpg"] = number
            ImageEnhance.Brightness(image).enhance(rng.uniform(0.5, 1.2)).save(path)
    table = open_dataset(str(tmp_path)).table
    assert same_sets(table["copy"], [scenes[Path(path)] for path in table["path"]])
    assert same_sets(table["group"], table["copy"])


@pytest.mark.parametrize("turn", range(4))
def test_a_turn_only_reorders_a_sketch(turn):
    pixels = similarity.thumbnail(shots.scene(0))
    plain, turned = (
        similarity.sketch(Image.fromarray(one))[0]
        for one in (pixels, similarity.TURNS[turn](pixels))
    )
    np.testing.assert_allclose(plain[:, similarity.turned_order(turn)], turned, atol=1e-3)


def write_parts(root, parts, each=5):
    """Every photo of a part has a speck of its own, which the test of a pair takes for a flaw."""
    rng, part_of = np.random.default_rng(0), {}
    for part in range(sum(parts)):
        (folder := root / "ab"[part >= parts[0]]).mkdir(exist_ok=True)
        for _ in range(each):
            pixels = np.asarray(shots.scene(part, 96), float) * rng.uniform(0.5, 1)
            pixels *= np.linspace(0.3, 1.2, 96)[:, None, None]  # All are lit alike.
            y, x = rng.integers(12, 80, 2)
            pixels[y : y + 3, x : x + 3] += 40
            part_of[path := folder / f"{len(part_of)}.png"] = part
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)
    return part_of


def test_exposures_of_a_part_stay_together_where_pairs_miss_them(tmp_path):
    part_of = write_parts(tmp_path, (10, 10))
    dataset = open_dataset(str(tmp_path))
    assert len(set(dataset.table["copy"])) > 40 and "burst of similar photos" in dataset.grouping
    assert in_one_split(dataset, part_of.get) and len(set(dataset.table["group"])) == 20


def test_too_few_bursts_leave_a_score_with_a_caution(tmp_path):
    write_parts(tmp_path, (10, 2))
    dataset = open_dataset(str(tmp_path))
    assert set(dataset.splits["test"].labels) == {0, 1}
    assert "the images of 'b' show too few subjects" in dataset.cautions[0]


def test_bursts_across_a_given_split_are_leaks(tmp_path):
    (train := tmp_path / "train").mkdir()
    part_of = write_parts(train, (10, 10))
    for path, part in part_of.items():
        if part % 10 == 0 or (part % 10 == 1 and int(path.stem) % 5 == 0):
            (folder := tmp_path / "test" / path.parent.name).mkdir(parents=True, exist_ok=True)
            path.rename(folder / path.name)
    dataset = inspect_listing(read_listing(str(tmp_path)), SplitRule(val_fraction=0)).dataset
    leaked = dataset.rows["test"]["path"][np.any([*overlaps(dataset, "test").values()], axis=0)]
    assert sorted(Path(path).stem for path in leaked) == ["5", "55"]


@pytest.mark.parametrize("seed", range(3))
def test_average_linkage_matches_scipy(seed):
    vectors = near_copies.unit(np.random.default_rng(seed).normal(size=(80, 6)))
    pairs = np.stack(np.triu_indices(80, 1), axis=1)
    tree = hierarchy.linkage(vectors, "average", "cosine")
    found = bursts.average_linkage(vectors, np.arange(80), pairs, 0.4)
    assert same_sets(found, hierarchy.fcluster(tree, 0.6, "distance"))


@pytest.mark.heavy
def test_held_out_magnetic_tiles_are_unseen_parts(shared_archive):
    tiles = shared_archive("tiles")
    with (tiles.parent / "tiles-parts.csv").open() as file:
        parts = {str(tiles / row["path"]): row["part"] for row in csv.DictReader(file)}
    leaked = []
    for seed in range(10):
        table = open_dataset(str(tiles), split_seed=seed).table
        assert sorted(table["path"]) == sorted(parts) and len(set(table["group"])) >= 60
        of, trains = np.array([parts[path] for path in table["path"]]), table["split"] == "train"
        leaked += np.isin(of[~trains], of[trains]).tolist()
    assert np.mean(leaked) < 0.15


def test_kinds_with_names_of_one_word_or_two_are_no_subjects():
    rows = photos(subjects=40)
    lots = np.random.default_rng(0).permutation(30 * len(rows))
    for row, lot in zip(rows, lots[: len(rows)], strict=True):
        word = "".join(chr(97 + digit) for digit in divmod(row["id"], 26))
        short = row["own"] >= 12  # The second word of these is `s`, and their numbers lie close.
        row["name"] = f"{word}_s_{row['n']:06d}" if short else f"red_{word}_s_{lot:06d}"
        row["name"] = (
            f"x{row['hash'].translate(str.maketrans('0123456789', 'ghijklmnop'))}" * short
            + row["name"]
        )
    assert len(set(inferred(rows, "{label}/{name}.png"))) == len(rows)


@pytest.mark.heavy
def test_cifars_own_lists_do_not_leak(shared_archive):
    dataset = open_dataset(str(shared_archive("cifar100-random1k")))
    assert len(set(dataset.table["group"])) > 2950


@pytest.mark.heavy
@pytest.mark.parametrize("archive", ["eurosat-vtab1k", "cifar100-random1k"])
def test_independent_photos_stay_apart_under_their_own_names(shared_archive, tmp_path, archive):
    source = shared_archive(archive)
    rows = [line.split() for line in (source / "test.txt").read_text().splitlines()[:2000]]
    lines = ["path,label", *(f"{source / path},{label}" for path, label in rows)]
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    dataset = open_dataset(str(tmp_path / "labels.csv"))
    assert len(set(dataset.table["group"])) > 1960 and not dataset.cautions
