"""What `pib check` makes of the layouts that people have."""

import re

import pytest
from data.odd_folders import BIRDS, CASES, ROWS, images
from data.pictures import contents, names, noise, pixels, splits_of

from pib_jax.data.catalog import open_dataset, read_listing
from pib_jax.data.reading import Reading
from pib_jax.main import main

FINE = "No problems found"


@pytest.fixture
def root(tmp_path):
    return tmp_path / "birds"


@pytest.fixture
def check(root, capsys):
    """Writes a case, if one is named, and returns the report on it."""

    def run(case=None, *flags):
        if case and not root.exists():
            CASES[case](root)
        capsys.readouterr()
        assert main(["check", str(root), *flags]) == 0
        return capsys.readouterr().out

    return run


def labelled(root, split, **keys):
    """Each image's number and class."""
    rows = contents(read_listing(str(root), reading=Reading(**keys)), split)
    return sorted((int(re.findall(r"\d+", path.removesuffix("2"))[-1]), c) for path, c in rows)


EVERY_BIRD = [(row["n"], row["bird"]) for row in ROWS]


@pytest.mark.parametrize(
    ("case", "held_out"), [("wordy_splits", "test"), ("imagefolder", "test"), ("one_hot", "val")]
)
def test_given_splits_are_found(check, root, case, held_out):
    report = check(case)
    assert "60 images in 3 classes" in report and FINE in report and "0 left out" in report
    assert labelled(root, "train") == labelled(root, held_out) == EVERY_BIRD


def test_a_split_folder_inside_its_namesake(check, root):
    report = check("doubled_splits")
    assert labelled(root, "train") == labelled(root, "test") == EVERY_BIRD
    assert "30 unlabelled images in seg_pred/" in report and FINE not in report


def test_a_level_too_high_gets_the_path_to_try(root, refused):
    CASES["a_level_too_high"](root)
    advice = f"same subfolders (crow, gull, wren). If those are the classes, try {root}/day"
    assert advice in refused("check", root)


def test_ids_are_found_in_a_sibling_folder(check, root):
    report = check("bare_ids")
    assert labelled(root, "train") == EVERY_BIRD
    assert "paths in 'id', labels in 'label', images found by name in train_images/" in report
    assert "30 unlabelled images in test_images/" in report


def test_an_unknown_label_column_must_be_named(check, root, refused):
    CASES["strange_label_column"](root)
    message = refused("check", root)
    assert "'lesion_id', 'image_id', 'dx'" in message and "data.label_column" in message
    assert "30 images in 3 classes" in check(None, "--label_column=dx")
    assert labelled(root, "all", label_column="dx") == EVERY_BIRD
    assert "'lesion_id', 'image_id', 'dx'" in refused("check", root, "--label_column=dy")


@pytest.mark.parametrize(
    ("case", "classes"), [("unlabelled_test_table", BIRDS), ("placeholder_labels", ("0", "1", "2"))]
)
def test_withheld_test_labels_are_reported(check, root, case, classes):
    report = check(case)
    assert "30 unlabelled images that test.csv lists" in report and FINE not in report
    listing = read_listing(str(root))
    assert listing.classes == classes and list(splits_of(listing)) == ["train"]


def test_parquet_with_the_images_inside(check, root):
    assert "30 images in 3 classes" in check("parquet")
    source = splits_of(read_listing(str(root)))["train"]
    assert source.labels.tolist() == [row["k"] for row in ROWS]
    assert pixels(source) == [noise(row["n"]).tobytes() for row in ROWS]


def test_is_valid_gives_the_split(check, root):
    assert FINE in check("is_valid")
    assert (labelled(root, "train"), labelled(root, "val")) == (EVERY_BIRD[:18], EVERY_BIRD[18:])


def test_a_guessed_split_column_is_named_until_it_is_confirmed(check, root):
    report = check("split_by_its_values")
    assert "'rig'" in report and "data.split_column" in report and FINE not in report
    assert FINE in check(None, "--split_column=rig")
    assert labelled(root, "test", split_column="rig") == EVERY_BIRD[21:]
    assert labelled(root, "all", split_column="none") == EVERY_BIRD


def test_labels_that_are_no_classes_are_not_read_as_such(check):
    report = check("lists_of_labels")
    assert "look like several labels per image" in report and FINE not in report


def test_measurements_are_read_as_a_number(check):
    assert "A number, 'value', from" in check("measurements")


def test_no_patient_is_in_two_splits(check, root):
    assert "groups in 'patient_id'" in check("patients")
    for seed in range(5):
        splits = open_dataset(str(root), split_seed=seed).splits
        numbers = [
            [int(re.findall(r"\d+", name)[-1]) for name in names(splits[split])]
            for split in ("train", "val", "test")
        ]
        patients = [{(n % 3, n // 6) for n in split} for split in numbers]
        assert all(patients) and sum(map(len, patients)) == 15


def test_masks_are_left_out_and_counted(check):
    report = check("masks")
    assert "30 images in 3 classes" in report and "30 masks: " in report
    assert "60 images in 3 classes" in check(None, "--exclude=!*")


def test_rare_formats_are_read_and_other_files_counted(check):
    report = check("rare_formats")
    assert "90 images in 3 classes" in report and "1 .dcm file" in report and FINE not in report


def test_a_class_whose_link_dangles_is_an_error(root, refused):
    CASES["dangling_class"](root)
    assert f"{root}/swan is a link that leads nowhere" in refused("check", root)


def test_a_link_upwards_is_not_followed(check, root):
    report = check("link_upwards")
    assert f"{root}/crow/all" in report and "not followed" in report
    assert labelled(root, "all") == EVERY_BIRD


def test_the_range_of_dark_sensor_data_is_found(check):
    report = check("ten_bits")
    assert "Black is 0, and white is 1023." in report and FINE in report
    assert FINE in check(None, "--pixel_range=0,1023")
    assert "decode white" in check(None, "--pixel_range=-2,-1")


def test_raw_twins_and_unused_tables_are_named(check, root):
    images(root, "{bird}/{n}.png")
    (root / "crow/0.NEF").write_bytes(b"II*\0")
    (root / "gull/lone.cr2").write_bytes(b"II*\0")
    (root / "weather.csv").write_text("day,rain\n1,0\n")
    (root / "README.md").write_text("Birds.")
    report = check()
    assert "34 present, 30 used, 4 left out; 1 document" in report
    for reason, file in (("twin", "0.NEF"), ("JPEG", "lone.cr2"), ("not used", "weather.csv")):
        assert re.search(f"{reason}.*{file}", report)


def test_classes_that_only_sound_like_splits(check, root):
    for name in ("freight_train", "test_tube", "bus"):
        images(root, name + "/{n}.png")
    assert "90 images in 3 classes" in check()


def test_a_key_that_does_not_apply_is_refused(root, refused):
    images(root, "{bird}/{n}.png")
    assert "data.label_column does not apply" in refused("check", root, "--label_column=dx")
    assert "data.group does not apply" in refused("check", "demo/digits", "--group=x")
    assert "such as 0,1023" in refused("check", root, "--pixel_range=9,1")
