"""What is a class and what is not: unlabelled images, spellings, signs and pib_jax's own files."""

import shutil

import pytest
from data.odd_folders import BIRDS, images, table
from data.pictures import contents, encoded, noise, write_classes

from pib_jax import outputs
from pib_jax.data.catalog import read_listing
from pib_jax.data.readers.text import natural_order
from pib_jax.data.reading import Reading
from pib_jax.errors import UserError
from pib_jax.pages.cells import csv_line


def read(root, **keys):
    return read_listing(str(root), reading=Reading(**keys))


def counts(listing):
    return {why: len(files) for why, files in listing.inventory.left_out.items()}


@pytest.mark.parametrize(
    "name",
    [
        "no_label",
        "_unlabeled",
        "Unsorted 2",
        "to-be-labelled",
        "uncategorised_photos",
        "TODO",
        "unlabelled_batch2",
        "raw_unlabeled",
    ],
)
@pytest.mark.parametrize("top", ["", "train/"])
def test_a_folder_of_unlabelled_images_is_left_out(tmp_path, name, top):
    write_classes(tmp_path, {top + folder: 2 for folder in ("cat", "unknown", "no_defect", name)})
    listing = read(tmp_path)
    assert listing.classes == ("cat", "no_defect", "unknown")
    assert counts(listing) == {f"unlabelled image(s) in {top or name + '/'}": 2}
    assert name in read(tmp_path, exclude=(f"!{name}",)).classes


def test_the_classes_may_lie_in_a_folder_beside_the_unlabelled(tmp_path):
    listing = read(write_classes(tmp_path, {"labeled/cat": 1, "labeled/dog": 1, "unlabeled": 3}))
    assert listing.classes == ("cat", "dog") and sum(counts(listing).values()) == 3


@pytest.mark.parametrize(
    "names", [("no_label", "torn_label"), ("missing_label", "missing_cap"), ("unsorted_waste",)]
)
def test_a_name_that_may_be_a_class_must_be_confirmed(tmp_path, names):
    write_classes(tmp_path, dict.fromkeys(("good", *names), 1))
    with pytest.raises(UserError, match=f"'{names[0]}' may be a class"):
        read(tmp_path)
    assert set(read(tmp_path, exclude=("!*",)).classes) == {"good", *names}


def test_unlabelled_images_within_a_class_are_left_out_unless_it_has_no_others(tmp_path):
    listing = read(write_classes(tmp_path, {"cat": 1, "cat/unlabeled": 3, "dog/unsorted": 2}))
    assert len(listing.table) == 3 and counts(listing) == {"unlabelled image(s) in cat/": 3}
    assert len(read(tmp_path, exclude=("!*",)).table) == 6


def test_folders_that_differ_in_case_are_one_class(tmp_path):
    listing = read(write_classes(tmp_path, {"Oak": 2, "oak": 2, "A": 1, "a": 1}))
    assert listing.classes == ("A", "a", "oak") and len(listing.table) == 6
    assert listing.inventory.remarks == [f"Reading {tmp_path}/Oak as the class 'oak'."]


def with_labels(root, *labels, header="path,label"):
    rows = "".join(f"x/{n}.png,{label}\n" for n, label in enumerate(labels))
    (write_classes(root, {"x": len(labels)}) / "a.csv").write_text(f"{header}\n{rows}")
    return root / "a.csv"


def test_signs_are_classes_among_other_signs(tmp_path):
    signs = ("+", "-", "\\Delta", "\\delta")
    assert read(with_labels(tmp_path, *signs)).classes == signs
    with pytest.raises(UserError, match="line 3: the label is missing"):
        read(with_labels(tmp_path, "cat", "-", "dog"))


def test_a_label_of_5000_digits_is_an_error(tmp_path):
    (tmp_path / "a.txt").write_text(f"x/0.png {(long := '7' * 5000)}\n")
    (tmp_path / "a.json").write_text(f'[{{"path": "x/0.png", "label": {long}}}]')
    for path in (with_labels(tmp_path, "1", long), tmp_path / "a.txt", tmp_path / "a.json"):
        with pytest.raises(UserError, match=r"a\.\w+.* 5,?000 (characters|digits)"):
            read(path)
    assert natural_order([long, "10", "09", "x"]) == ("09", "10", long, "x")


def test_rows_that_say_that_they_have_no_label(tmp_path):
    listing = read(with_labels(tmp_path, "cat", "Unlabelled", "dog"))
    assert listing.classes == ("cat", "dog")
    assert counts(listing) == {"unlabelled image(s) that a.csv lists": 1}


def test_the_table_of_a_check_is_read_when_it_is_named(tmp_path):
    rows = ("cat,train,0", ",,", "dog,train,1", "dog,test,2")
    text = with_labels(tmp_path, *rows, header="path,label,split,group").read_text()
    outputs.write(tmp_path / "images.csv", text)
    listing = read(tmp_path / "images.csv")
    assert contents(listing, "train") == [("x/0.png", "cat"), ("x/2.png", "dog")]
    assert counts(listing) == {"unlabelled image(s) that images.csv lists": 1}


def test_the_table_of_a_check_leads_to_its_data(tmp_path):
    write_classes(tmp_path / "photos", {"cat": 1, "dog": 1})
    rows = "".join(f"{pet}/0.png,{pet},train,0,../photos\n" for pet in ("cat", "dog"))
    (tmp_path / "audit").mkdir()
    for folder in ("audit", "photos"):
        (file := tmp_path / folder / "images.csv").write_text(
            f"path,label,split,group,root\n{rows}"
        )
        assert read(file).table["path"].tolist() == [
            f"{tmp_path}/photos/{p}/0.png" for p in ("cat", "dog")
        ]


def test_the_table_of_a_check_keeps_names_that_look_like_formulas_or_comments(tmp_path):
    names = ("# a", "+", "-", "-1", "=b")
    write_classes(tmp_path / "photos", dict.fromkeys(names, 1))
    rows = [(f"{name}/0.png", name, "train", 0, "photos") for name in names]
    header = ("path", "label", "split", "group", "root")
    (tmp_path / "images.csv").write_text("".join(map(csv_line, [header, *rows])))
    assert contents(read(tmp_path / "images.csv"), "train") == [
        (f"photos/{path}", name) for path, name, *_ in rows
    ]


def test_our_own_output_is_neither_a_class_nor_a_table(tmp_path, finished_run):
    before = contents(read(images(tmp_path, "{bird}/{n}.png")), "all")
    for folder in (tmp_path, tmp_path / "crow/why"):
        (folder / "heat_maps").mkdir(parents=True)
        outputs.write(folder / "heat_maps/000.png", encoded(noise(0)), folder)
    # An earlier release kept no record of its files.
    table(tmp_path / "old/suspects.csv", "path,label,suggested,split", "{bird}/{n}.png,x,y,test")
    shutil.copytree(finished_run, tmp_path / "run")
    listing = read(tmp_path)
    assert listing.classes == BIRDS and contents(listing, "all") == before
    assert not listing.inventory.losses() and not listing.inventory.remarks
    assert (
        f"{tmp_path}/old/suspects.csv" in listing.inventory.left_out["file(s) that pib_jax wrote"]
    )
