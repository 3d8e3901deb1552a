import json

import pytest
from data.pictures import contents, write_classes, write_image

from pib_jax.data.catalog import open_dataset, read_listing
from pib_jax.data.reading import Reading
from pib_jax.errors import UserError

EXPECTED = [("images/a.png", "sea lake"), ("images/b 2.png", "forest")]


def lay_out(folder, files):
    for name in ("a", "b 2", "c", "d"):
        write_image(folder / f"images/{name}.png")
    for name, text in files.items():
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return str(folder)


@pytest.mark.parametrize(
    "text",
    [
        "images/a.png 1\nimages/b 2.png 0\n",
        "\ufeff\r\n images\\a.png\t1 \r\n\r\nimages\\b 2.png \u00a0 0",
        "images/a.png 1\nimages/b 2.png 0\n".encode("utf-16"),
        '# made by hand\npath label\n./images/a.png,1.0 # blue\n"images/b 2.png" 00\n',
        "images/a.png Sea Lake\nimages/b 2.png forest\n",
    ],
)
def test_typed_variants_read_the_same(tmp_path, text):
    source = lay_out(tmp_path, {"train800.txt": text, "classes.txt": "forest\r\nsea lake \n\n"})
    assert contents(read_listing(source), "train") == EXPECTED
    assert contents(read_listing(f"{source}/train800.txt"), "all") == EXPECTED


@pytest.mark.parametrize(
    ("text", "classes", "message"),
    [
        ("images/a.png 0\nimages/b 2.png\n", None, r"train\.txt, line 2.*no label"),
        ("images/a.png 0\nimages/c.png -1\n", None, "line 2: the label is '-1'"),
        ("images/a.png 0 5\nimages/c.png 1 6\n", None, "line 1: the label is '0 5'"),
        ("images/a.png 1\nimages/c.png 2\n", "x\ny", r"line 2.*classes\.txt has 2.*0 to 1"),
        ("images/a.png forrest\n", "forest", "line 1.*Did you mean 'forest'"),
        ("\n", None, "lists no images"),
        ("images/a.png 0\n", "x\ny\n\nz", r"classes\.txt, line 3: an empty line"),
        ("images/a.png 0\n", "x\ny\nx", r"classes\.txt, line 3.*also on line 1"),
        ("images/a.png 0\n", "# names\nx", r"classes\.txt, line 1.*comment"),
        ("images/a.png 0\nimages/z.png 1\n", None, r"no such file.*train\.txt, line 2"),
    ],
)
def test_mistakes_name_the_line(tmp_path, text, classes, message):
    files = {"train.txt": text} | ({"classes.txt": classes} if classes else {})
    with pytest.raises(UserError, match=message):
        open_dataset(lay_out(tmp_path, files))


def test_declared_classes_set_the_head_size_and_trainval_is_its_own_list(tmp_path):
    files = {
        "train800.txt": "images/a.png 0\nimages/b 2.png 1",
        "val200.txt": "images/c.png 98",
        "train800val200.txt": "images/c.png 98\nimages/a.png 0\nimages/b 2.png 1",
        "classes.txt": "\n".join(f"class {n}" for n in range(100)),
    }
    dataset = open_dataset(lay_out(tmp_path, files))
    assert len(dataset.classes) == 100 and dataset.drawn is None
    assert dataset.splits["trainval"].labels.tolist() == [98, 0, 1]


def test_without_names_the_classes_are_the_numbers_of_all_lists(tmp_path):
    files = {"TRAIN.txt": "images/a.png 10\nimages/c.png 1", "valid_list.txt": "images/d.png 2"}
    listing = read_listing(lay_out(tmp_path, files))
    assert listing.classes == ("1", "2", "10")
    assert contents(listing, "val") == [("images/d.png", "2")]


def test_vpt_json_keeps_labels_when_a_split_lacks_a_class(tmp_path):
    splits = {"train.json": {"a.png": 1, "c.png": 2}, "val.json": {"d.png": 2}}
    dataset = open_dataset(lay_out(tmp_path, {k: json.dumps(v) for k, v in splits.items()}))
    assert dataset.variant == "vpt-json" and dataset.splits["val"].labels.tolist() == [1]
    (tmp_path / "val.json").write_text('{"d.png": [1, 2]}')
    with pytest.raises(UserError, match=r"val\.json: 'd\.png' maps to \[1, 2\]"):
        open_dataset(str(tmp_path))


def write_release(folder, test_size, suffix="jpg"):
    """Links stand in for most files, which keeps an official-sized task quick to write."""
    first = [write_image(folder / f"{label}.{suffix}") for label in range(3)]
    for split, count in {"train800": 800, "val200": 200, "test": test_size}.items():
        (folder / "images" / split).mkdir(parents=True)
        paths = [f"images/{split}/{number:06d}.{suffix}" for number in range(count)]
        for number, path in enumerate(paths):
            (folder / path).hardlink_to(first[number % 3])
        lines = [f"{path} {number % 3}\n" for number, path in enumerate(paths)]
        (folder / f"{split}.txt").write_text("".join(lines))


def test_the_jpeg_release_is_recorded_and_warned_about(tmp_path, caplog):
    write_release(tmp_path / "vtab-1k/kitti", 711)
    for root in (tmp_path, tmp_path / "vtab-1k", tmp_path / "vtab-1k/kitti"):
        listing = read_listing("vtab/kitti", str(root))
        assert (listing.variant, listing.official, len(listing.classes)) == (
            "vtab-1k-jpeg",
            True,
            4,
        )
    assert read_listing(str(tmp_path / "vtab-1k/kitti")).variant == "vtab-1k-jpeg"
    assert caplog.text.count("saved every image again as JPEG") == 4


@pytest.mark.parametrize(("folder", "task"), [("cifar100", "cifar"), ("oxford_pet", "Oxford-Pet")])
def test_aliases_are_found_and_other_sizes_are_unofficial(tmp_path, caplog, folder, task):
    write_release(tmp_path / folder, 5, "png")
    listing = read_listing(f"vtab/{task}", str(tmp_path))
    assert (listing.variant, listing.official) == ("vtab-1k-lossless", False)
    assert "5 test images" in caplog.text and "JPEG" not in caplog.text


@pytest.mark.parametrize(
    "notes", [("val.txt", "dev.txt"), ("val.json", "dev.json"), ("test.json",)]
)
def test_an_excluded_file_with_a_splits_name_is_not_looked_at(tmp_path, notes):
    write_classes(tmp_path, {"ant": 2, "bee": 2})
    for name in notes:
        (tmp_path / name).write_bytes(b"PK\x03\x04")
    assert read_listing(str(tmp_path), reading=Reading(exclude=notes)).classes == ("ant", "bee")
