"""Finds a benchmark task or a TFDS data set under `data.root`, in whichever form it lies there.

Benchmark data lies under `data.root`, by default `$TFDS_DATA_DIR` or `~/tensorflow_datasets`. A
task that is not there is built on first use. Existing TFDS builds are read as they are, as TFRecord
or ArrayRecord, if they have the same major version. A split is marked official if the data is named
as a benchmark task and has the official sizes.

A VTAB task may also be a folder of list files under `data.root`, named for the task, as in the
`vtab-1k` folder release. That release saved every image again as JPEG, and its users report
CIFAR-100 about ten points lower. pib_jax cannot tell those files from original JPEGs, so any task
with JPEG files gets a warning and the variant `vtab-1k-jpeg`. A suite never mixes that variant with
others.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from pib_jax.data.benchmarks import download
from pib_jax.data.benchmarks.tasks import FULL, TASKS, VTAB, VTAB_ALIASES
from pib_jax.data.dataset import Listing
from pib_jax.data.readers import archives, lists, packed, tfds
from pib_jax.data.readers.text import bare_name, split_files
from pib_jax.data.readers.tree import Folder
from pib_jax.data.splits import carve
from pib_jax.data.table import SPLITS, with_columns
from pib_jax.errors import UserError


def builder_of(source: str) -> str | None:
    """The TFDS builder that can make a task, or the one that `tfds:NAME` names."""
    if source not in TASKS:
        return source.partition(":")[2]
    benchmark, _, name = source.partition("/")
    return VTAB[name].builder if benchmark == "vtab" else FULL[name].builder


def archive_advice(source: str, folder: Path) -> str:
    layout = archives.LAYOUTS[source.partition("/")[2]]
    target = folder / layout.folders.split()[0]
    return f"Unpack the official archives so that {target} holds {layout.contents}."


def find_task(source: str, folder: Path) -> Callable[[], Listing] | None:
    """The reader of the best form of a task in this folder, if there is any."""
    benchmark, _, name = source.partition("/")
    builder = builder_of(source)
    built = tfds.find_built(folder, builder, exact=source not in TASKS) if builder else None
    if builder and source not in TASKS:
        if not built and (made := download.make_builder(builder, folder)).is_prepared():
            built = Path(made.data_dir)  # Under its default config.
        return functools.partial(tfds.read_any, built, source) if built else None
    if (copy := packed.packed_path(folder, source)).is_file():
        return functools.partial(packed.read_packed, copy)
    if benchmark == "vtab":
        return functools.partial(tfds.read_vtab, built, name) if built else _release(name, folder)
    from_tfds = functools.partial(_from_tfds, name, built) if built else None
    return _unpacked(name, folder) or from_tfds


def variant_of(source: str, folder: Path) -> str:
    """Of a VTAB-1k task, without opening an image. Empty if it is missing or cannot be read."""
    try:
        read = find_task(source, folder)
        if getattr(read, "func", None) is tfds.read_vtab:  # Its listing takes minutes.
            return "tfds"
        return read().variant if read else ""
    except UserError:
        return ""


def read_task(source: str, folder: Path, manual_dir: Path | None = None) -> Listing:
    """Reads a task, after building it if it is not there."""
    if (read := find_task(source, folder)) is None:
        _build(source, folder, manual_dir)
        read = find_task(source, folder)
        assert read is not None
    return _judged(source, read()) if source in TASKS else read()


def _judged(source: str, listing: Listing) -> Listing:
    """A task is official only with the official sizes."""
    table = listing.table
    for row in table[(table["label"] < 0) | (table["label"] >= len(listing.classes))][:1]:
        raise UserError(
            f"{listing.root}: {row['path']} has the label {row['label']}, which {source} does not "
            f"have. Delete that data and run `pib prepare {source}`."
        )
    benchmark, _, name = source.partition("/")
    train, val, test = (int((table["given_split"] == split).sum()) for split in SPLITS)
    if benchmark == "vtab":
        task = VTAB[name]
        complete = (train, val, len(listing.classes)) == (800, 200, task.num_classes)
        complete &= test in (task.test_size, *task.other_test_sizes)
    else:
        complete = (train + val, test) == FULL[name].sizes
    if not complete:
        logging.getLogger(__name__).warning(
            "%s has %d classes and %d train, %d val and %d test images, unlike the official %s. "
            "Its results are marked unofficial.",
            *(listing.root, len(listing.classes), train, val, test, source),
        )
    return dataclasses.replace(listing, name=source, official=listing.official and complete)


def _build(source: str, folder: Path, manual_dir: Path | None) -> None:
    builder = builder_of(source)
    if builder is None:
        raise UserError(f"{source} is not in {folder} or in TFDS. {archive_advice(source, folder)}")
    if source not in TASKS:
        tfds.classification_keys(download.make_builder(builder, folder).info, source)
    try:
        download.build(builder, folder, source, manual_dir)
    except UserError as error:
        if source.startswith(("vtab/", "tfds:")):
            raise
        raise UserError(f"{error}\nOr do without TFDS: {archive_advice(source, folder)}") from None


def _is_named(folder: Path, names: Sequence[str]) -> bool:
    return folder.is_dir() and bare_name(folder.name) in map(bare_name, names)


def _named(folder: Path, names: Sequence[str], depth: int = 2) -> Iterator[Path]:
    """The folders with one of these names: in `folder`, and nested as archives unpack."""
    for child in Folder(folder).folders if folder.is_dir() and depth else ():
        if _is_named(child.path, names):
            yield child.path
            yield from _named(child.path, names, depth - 1)


def _release(name: str, folder: Path) -> Callable[[], Listing] | None:
    names = [name, *(alias for alias, task in VTAB_ALIASES.items() if task == name)]
    places = [folder] if _is_named(folder, names) else []
    for parent in (folder, *_named(folder, ["vtab-1k", "vtab"])):
        places += _named(parent, names)
    for place in places:
        if "train" in (files := lists.find_lists(Folder(place).files)):
            return lambda: lists.read_lists(files, place, VTAB[name].num_classes)
    return None


def _unpacked(name: str, folder: Path) -> Callable[[], Listing] | None:
    layout = archives.LAYOUTS[name]
    names = layout.folders.split()
    places = list(_named(folder, names))
    owners = [
        n for n, other in archives.LAYOUTS.items() if _is_named(folder, other.folders.split())
    ]
    if folder.is_dir() and owners in ([], [name]):
        places.append(folder)
    for place in places:
        marked = any(path.is_file() for path in place.glob(layout.marker))
        files = split_files(Folder(place).files, ".json")
        if set(SPLITS) <= files.keys() and (marked or _is_named(place, names)):
            return lambda: dataclasses.replace(lists.read_vpt_json(files, place), official=True)
        if marked:
            return lambda: _carved(archives.read_archive(name, place))
    return None


def _from_tfds(name: str, directory: Path) -> Listing:
    task, info = FULL[name], tfds.read_info(directory)
    slices = {"train": "train", "test": task.tfds_test}
    images = tfds.RecordSource(info, slices if task.carve else slices | {"val": "validation"})
    about = name, tuple(info.features["label"].names), "tfds", images, images.table(images.splits)
    listing = Listing(*about, directory, official=not task.carve or bool(task.tfds_id))
    if not task.tfds_id:
        return _carved(listing)
    # TFDS shuffles; the ids give back the order that the authors cut from.
    ids = images.column(task.tfds_id, lambda record: record(task.tfds_id)[0])
    return _carved(listing, ids[: images.splits.count("train")])


def _carved(listing: Listing, ids: np.ndarray | None = None) -> Listing:
    """With the authors' validation split, from a table that starts with the training images."""
    if (how := FULL[listing.name].carve) is None:
        return listing
    table, pool = listing.table, listing.table["given_split"] == "train"
    rows = table[pool] if ids is None else table[np.argsort(ids)]
    keys = rows["path"] if ids is None else np.sort(ids).astype(str)
    train, val = carve(how, rows["label"], keys.tolist())
    parts = rows[train], with_columns(rows[val], given_split="val"), table[~pool]
    return dataclasses.replace(listing, table=np.concatenate(parts))
