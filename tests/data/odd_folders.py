"""Data sets laid out as people have them. Each has 30 images of three birds, unless it says more.

`released/fcf04bd/readings.json` holds what release 0.1.0 made of these, so never change one.
"""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from data.pictures import encoded, noise, write_image
from PIL import Image

BIRDS = ("crow", "gull", "wren")
ROWS = [{"n": n, "bird": BIRDS[n % 3], "k": n % 3} for n in range(30)]
CASES = {}


def case(write):
    CASES[write.__name__] = write
    return write


def images(root, *patterns, **size):
    for pattern in patterns:
        for row in ROWS:
            write_image(root / pattern.format(**row), pattern.format(**row), **size)
    return root


def table(path, header, row):
    """`row` is a pattern, or a function of the row's fields."""
    make = row.format if isinstance(row, str) else row
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in (header, *(make(**one) for one in ROWS))))
    return path


@case
def wordy_splits(root):
    images(root, "training_set/{bird}/{n}.png", "test_set/{bird}/{n}.png")


@case
def doubled_splits(root):
    labelled = (f"seg_{split}/seg_{split}/{{bird}}/{{n}}.png" for split in ("train", "test"))
    images(root, *labelled, "seg_pred/seg_pred/{n}.png")


@case
def a_level_too_high(root):
    images(root, "day/{bird}/{n}.png", "night/{bird}/{n}.png")


@case
def bare_ids(root):
    images(root, "train_images/x{n}.png", "test_images/y{n}.png")
    table(root / "train_labels.csv", "id,label", "x{n},{bird}")


@case
def strange_label_column(root):
    for row in ROWS:
        write_image(root / f"images_part_{row['n'] // 15 + 1}/im{row['n']}.png")
    table(
        root / "metadata.csv",
        "lesion_id,image_id,dx",
        lambda n, bird, k: f"{bird}{n // 6},im{n},{bird}",
    )


@case
def unlabelled_test_table(root):
    images(root, "train/{n}.png", "test/q{n}.png")
    table(root / "train.csv", "filename,label", "{n}.png,{bird}")
    table(root / "test.csv", "filename", "q{n}.png")


@case
def placeholder_labels(root):
    images(root, "images/{n}.png", "images/q{n}.png")
    table(root / "train.csv", "filename,label", "{n}.png,{k}")
    table(root / "test.csv", "filename,label", "q{n}.png,-1")


@case
def imagefolder(root):
    for split in ("train", "test"):
        images(root, f"{split}/{{n}}.png")
        table(root / split / "metadata.csv", "file_name,label", "{n}.png,{bird}")


@case
def one_hot(root):
    def marks(n, bird, k):
        return ", ".join([f"{n}.png", *("01"[bird == other] for other in BIRDS)])

    for split in ("train", "valid"):
        images(root, f"{split}/{{n}}.png")
        table(root / split / "_classes.csv", ", ".join(["filename", *BIRDS]), marks)


@case
def parquet(root):
    pictures = [{"bytes": encoded(noise(row["n"])), "path": None} for row in ROWS]
    (root / "data").mkdir(parents=True)
    columns = pa.table({"image": pictures, "label": [row["k"] for row in ROWS]})
    pq.write_table(columns, root / "data/train-00000-of-00001.parquet")


@case
def is_valid(root):
    images(root, "images/{n}.png")
    table(
        root / "labels.csv", "fname,label,is_valid", lambda n, bird, k: f"{n}.png,{bird},{n > 17}"
    )


@case
def split_by_its_values(root):
    images(root, "images/{n}.png")
    table(
        root / "labels.csv",
        "path,label,rig",
        lambda n, bird, k: f"{n}.png,{bird},{'training' if n < 21 else 'test'}",
    )


@case
def lists_of_labels(root):
    tags = ("nest", "egg", "nest egg", "egg nest")
    images(root, "images/{n}.png")
    table(root / "train.csv", "image,labels", lambda n, **_: f"{n}.png,{tags[n % 4]}")


@case
def measurements(root):
    images(root, "images/{n}.png")
    table(root / "train.csv", "image,target", lambda n, **_: f"{n}.png,{12 + 0.7 * n:.1f}")


@case
def patients(root):
    images(root, "images/{n}.png")
    table(
        root / "labels.csv",
        "path,label,patient_id",
        lambda n, bird, k: f"{n}.png,{bird},{bird}{n // 6}",
    )


@case
def masks(root):
    images(root, "{bird}/images/{n}.png")
    for row in ROWS:
        (folder := root / row["bird"] / "masks").mkdir(exist_ok=True)
        Image.fromarray(noise(row["n"])[..., 0] > 127).save(folder / f"{row['n']}.png")


@case
def rare_formats(root):
    images(root, *(f"{{bird}}/{{n}}.{suffix}" for suffix in ("png", "jp2", "avif")))
    (root / "crow/x-ray.dcm").write_bytes(b"\0" * 128 + b"DICM")


@case
def dangling_class(root):
    images(root, "{bird}/{n}.png")
    (root / "swan").symlink_to("../elsewhere/swan")


@case
def link_upwards(root):
    images(root, "{bird}/{n}.png")
    (root / "crow/all").symlink_to("..")


@case
def ten_bits(root):
    for row in ROWS:
        (folder := root / row["bird"]).mkdir(parents=True, exist_ok=True)
        values = noise(row["n"])[..., 0].astype(np.uint16) * 4
        Image.fromarray(values).save(folder / f"{row['n']}.tif")


@case
def strips(root):
    images(root, "{bird}/{n}.png", width=120, height=20)
