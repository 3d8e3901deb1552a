"""One set of tall images, with a table for each kind of target."""

import csv

import numpy as np
from PIL import Image

LABELS = ("=red", "green, dark", "blue")
COUNT, TESTED = 200, 60


def write(folder):
    """Each label brightens a channel. The number and the grade are the first channel's level."""
    rng = np.random.default_rng(0)
    (folder / "images").mkdir(parents=True)
    level = rng.uniform(0, 1, COUNT // 2).repeat(2)
    marks = np.c_[level > 0.5, (rng.random((COUNT // 2, 2)) < 0.4).repeat(2, axis=0)]
    paths = [folder / f"images/part{n // 2:03}_{n % 2}.png" for n in range(COUNT)]
    for path, own, row in zip(paths, level, marks, strict=True):
        tint = [150 * own, 120 * row[1], 120 * row[2]]
        Image.fromarray(np.uint8(rng.integers(0, 100, (32, 16, 3)) + tint)).save(path)
    truths = {
        "multilabel": (LABELS, np.int32(marks)),
        "regression": (["grams"], (20 + 300 * level**2).round(2)[:, None]),
        "ordinal": (["severity"], np.int32(4 * level)[:, None]),
    }
    splits = ["train"] * 100 + ["val"] * 40 + ["test"] * TESTED
    for kind, (header, values) in truths.items():
        rows = zip(paths, values.tolist(), splits, strict=True)
        with (folder / f"{kind}.csv").open("w", newline="") as file:
            lines = ([f"images/{p.name}", *row, p.name[:7], split] for p, row, split in rows)
            csv.writer(file).writerows([["path", *header, "group", "split"], *lines])
    return paths, {kind: values for kind, (_, values) in truths.items()}
