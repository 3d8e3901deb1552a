"""Runs that learnt from what today's readers leave out, merge or refuse."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from data.pictures import write_classes
from PIL import Image

from pib_jax.data import catalog, reopen
from pib_jax.data.checks.scan import scan_listing
from pib_jax.data.dataset import Dataset
from pib_jax.data.readers.rows import Row, listing_of, numbered_listing
from pib_jax.data.reading import Reading
from pib_jax.pipeline.data import describe_data
from pib_jax.store.images import RunImages
from pib_jax.store.migrations.images import OlderImages

CLASSES = ["Oak", "ash", "oak", "unlabeled"]


def write_trees(root):
    write_classes(root, dict.fromkeys(CLASSES, 4))
    for number in range(4):
        Image.new("L", (8, 8), 60 * number).save(root / f"ash/{number}_mask.png")
    return [Row(str(p), p.parent.name, "all", root, None) for p in sorted(root.glob("*/*"))]


def reopened(run, source, listing, edition):
    """With the files that a run without a table kept, for a split of every other row."""
    listing, _ = scan_listing(listing, 0)
    paths = listing.relative_paths(listing.table)
    places = {path: ("train", "test")[n % 2] for n, path in enumerate(paths)}
    then = Dataset.of(listing, [places[path] for path in paths], None)
    splits = {s: [p for p in places if places[p] == s] for s in ("train", "test")}
    rule = {"format_version": 1, "seed": 0, "val_fraction": 0, "test_fraction": 0.5}
    (run / "split.json").write_text(json.dumps(rule | {"splits": splits}))
    record = {"format_version": 1, "edition": edition, "near_copies": None}
    (run / "reading.json").write_text(json.dumps(record))
    about = {"name": source.stem, "variant": listing.variant, "official": False, "images": {}}
    known = {"classes": list(listing.classes), "data": about | {"fingerprint": then.fingerprint}}
    now = OlderImages(run).rebuild(known, source, Reading(), pytest.fail, 0, reopen.Growth.NONE)
    assert now.table["path"].tolist() == then.table["path"].tolist()
    assert catalog.read_listing(str(source)).classes != now.classes == listing.classes
    return now


@pytest.mark.parametrize("edition", [1, 2])
def test_class_folders_keep_their_masks_and_classes(tmp_path, edition):
    rows = write_trees(root := tmp_path / "trees")
    numbers = {name: number for number, name in enumerate(CLASSES)}
    listing = numbered_listing(rows, numbers, CLASSES, "folders", root)
    assert len(reopened(tmp_path, root, listing, edition).table) == 20


@pytest.mark.parametrize("edition", [1, 2])
def test_a_table_keeps_its_masks_and_repeats_and_ignores_a_column_of_few_groups(tmp_path, edition):
    rows = write_trees(root := tmp_path / "trees")
    rows.append(rows[0])
    lines = "".join(f"{row.path},{row.label},{n % 2}\n" for n, row in enumerate(rows))
    (file := root / "a.csv").write_text(f"path,label,patient_id\n{lines}")
    now = reopened(tmp_path, file, listing_of(rows, "manifest", root), edition)
    assert len(now.table) == 21 and len(set(now.table["group"])) == 20


def test_a_run_with_a_table_keeps_every_row_when_another_file_is_added(tmp_path):
    rows = write_trees(root := tmp_path / "trees")
    lines = "".join(f"{row.path},{row.label}\n" for row in rows)
    (root / "a.csv").write_text(f"path,label\n{lines}")
    literal = catalog.read_listing(
        str(root), reading=Reading(exclude=("!*",), label_column="label")
    )
    then = catalog.open_dataset(str(root), listing=literal)
    (run := RunImages(tmp_path)).write(then, "train", np.array([], "S16"))
    table = pq.read_table(run.path)
    about = json.loads(table.schema.metadata[b"pib_jax"])
    del about["dataset"]["files"]["groups"]
    pq.write_table(table.replace_schema_metadata({"pib_jax": json.dumps(about)}), run.path)
    (root / "README.md").touch()
    known = {"classes": list(then.classes), "data": describe_data(then)}
    now = run.open(known, root, Reading(label_column="label"), pytest.fail, 0)
    assert now.fingerprint == then.fingerprint and len(now.table) == 20
