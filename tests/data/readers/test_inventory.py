"""Every file is used or reported, whatever the folder holds."""

import collections
import os
import tempfile
from pathlib import Path

from data.pictures import names, splits_of, write_classes, write_image
from hypothesis import given, settings
from hypothesis import strategies as st

from pib_jax.data.catalog import open_dataset, read_listing
from pib_jax.data.reading import Reading
from pib_jax.errors import UserError

FOLDERS = ["cat", "dog", "train", "test", "val_set", "images", "masks", ".git", "__MACOSX", "é 1"]
FILES = ["a.png", "b.PNG", "c.jp2", "d.tif", "a_mask.png", "a.nef", "x.dcm", "Thumbs.db", ".a.png"]
FILES += ["README.md", "notes", "sizes.csv", "book.xlsx", "dangling.png", "up", "pipe"]
ENTRIES = st.tuples(st.lists(st.sampled_from(FOLDERS), max_size=3), st.sampled_from(FILES))


def write_entry(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    if os.path.lexists(path):
        return
    if path.name in ("dangling.png", "up"):
        path.symlink_to("nowhere" if path.suffix else ".")
    elif path.name == "pipe":
        os.mkfifo(path)
    elif path.suffix.lower() in (".png", ".jp2", ".tif"):
        write_image(path)
    else:
        path.write_text("width,height\n3,4\n")


def present(root):
    """By the standard library's own walk, in which a link to a folder is one entry."""
    for place, folders, files in os.walk(root):
        links = [name for name in folders if Path(place, name).is_symlink()]
        yield from (str(Path(place, name)) for name in (*files, *links))


@settings(max_examples=150)
@given(
    st.lists(ENTRIES, max_size=14),
    st.sampled_from(["classes", "splits", "wrapped", "table", "lists"]),
    st.sampled_from([(), ("masks",), ("*_mask.*", "images/cat")]),
)
def test_files_used_and_files_reported_are_the_files_present(entries, layout, exclude):
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "data")
        top = {"splits": "train/", "wrapped": "unzipped/"}.get(layout, "")
        write_classes(root, {f"{top}ant": 2, f"{top}bee": 2})
        if layout == "table":
            (root / "labels.csv").write_text("path,label\nant/0.png,x\nbee/0.png,y\n")
        if layout == "lists":
            (root / "train.txt").write_text("ant/0.png 0\nbee/0.png 1\n")
            exclude = ()
        for folders, name in entries:
            write_entry(root.joinpath(*folders, name))
        try:
            listing = read_listing(str(root), reading=Reading(exclude=exclude))
        except UserError as error:
            assert layout not in ("table", "lists") and str(root) in str(error)
            return
        inventory = listing.inventory
        reported = [path for paths in inventory.left_out.values() for path in paths]
        assert collections.Counter(inventory.used + reported) == collections.Counter(present(root))
        read = {name for source in splits_of(listing).values() for name in names(source)}
        assert set(inventory.used) == read | set(inventory.tables)


def test_a_run_starts_by_saying_how_it_read_the_folder(tmp_path, caplog):
    caplog.set_level("INFO")
    write_classes(tmp_path, {"Training/cat": 6, "Training/dog": 6, "val_set/cat": 1, "extra": 2})
    (tmp_path / ".DS_Store").touch()
    open_dataset(str(tmp_path))
    assert caplog.messages[:3] == [
        f"Read {tmp_path} as a folder for each class, in Training/ (train), val_set/ (val).",
        "Classes: cat, dog.",
        "Files: 16 present, 13 used, 3 left out; 1 hidden or system file.",
    ]
    assert f"Left out 2 unlabelled images in extra/: {tmp_path}/extra/0.png, ..." in caplog.text


def test_a_table_given_by_itself_accounts_for_the_folders_of_its_images(tmp_path):
    write_classes(tmp_path, {"images": 3, "holiday": 5})
    (tmp_path / "labels.csv").write_text("path,label\nimages/0.png,x\nimages/1.png,y\n")
    inventory = read_listing(str(tmp_path / "labels.csv")).inventory
    assert inventory.losses() == {"unlabelled image(s) in images/": [f"{tmp_path}/images/2.png"]}
