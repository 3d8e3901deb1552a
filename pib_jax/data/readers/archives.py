"""The unpacked official archives of the FGVC and HTA data sets."""

import csv
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pib_jax import storage
from pib_jax.data.dataset import ArraySource, Listing
from pib_jax.data.readers.pickles import read_pickled_dict
from pib_jax.data.readers.text import distinct_names, read_text
from pib_jax.data.readers.tree import Folder
from pib_jax.errors import UserError

Contents: TypeAlias = tuple[tuple[str, ...], dict[str, list[tuple[Any, int]]]]
"""Class names, and the image and label of each member of the official splits."""


def _files(splits: dict[str, list[tuple[Path, Any]]], names: dict[Any, str]) -> Contents:
    """From (path, class id) pairs, and the name of each id. Labels follow the sorted ids."""
    labels = {key: label for label, key in enumerate(sorted(names))}
    numbered = {s: [(path, labels[key]) for path, key in rows] for s, rows in splits.items()}
    return distinct_names([names[key] for key in labels]), numbered


def _named_by_folder(splits: dict[str, list[tuple[Path, Any]]]) -> Contents:
    return _files(splits, {key: path.parent.name for rows in splits.values() for path, key in rows})


def _pairs(path: Path) -> dict[str, str]:
    pairs = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if len(fields := line.strip().split(maxsplit=1)) == 1:
            raise UserError(
                f"{path}, line {number}: the id has no value. Unpack the archive again."
            )
        if fields:
            pairs[fields[0]] = fields[1]
    return pairs


def _mat(path: Path, *, squeeze: bool = True) -> dict[str, Any]:
    from scipy.io import loadmat

    try:
        with path.open("rb") as file:
            return loadmat(file, squeeze_me=squeeze)
    except Exception as error:  # SciPy raises many kinds on damaged input.
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot read {path}: {cause}. Download it again.") from None


def _birds(folder: Path) -> Contents:
    labels = _pairs(folder / "image_class_labels.txt")
    is_train = _pairs(folder / "train_test_split.txt")
    splits: dict[str, list[tuple[Path, Any]]] = {"train": [], "test": []}
    for key, path in _pairs(folder / "images.txt").items():
        split = {"1": "train", "0": "test"}[is_train[key]]
        splits[split].append((folder / "images" / path, int(labels[key])))
    names = _pairs(folder / "classes.txt") if (folder / "classes.txt").is_file() else {}
    return _files(splits, {int(key): names.get(key, key) for key in set(labels.values())})


def _flowers(folder: Path) -> Contents:
    labels, ids = _mat(folder / "imagelabels.mat")["labels"].ravel(), _mat(folder / "setid.mat")
    splits = {
        split: [(folder / f"jpg/image_{i:05d}.jpg", int(labels[i - 1])) for i in np.ravel(ids[key])]
        for split, key in (("train", "trnid"), ("val", "valid"), ("test", "tstid"))
    }
    return _files(splits, {n: str(n) for n in range(1, 103)})


def _dogs(folder: Path) -> Contents:
    splits = {}
    for split in ("train", "test"):
        mat = _mat(folder / f"{split}_list.mat")
        rows = zip(np.ravel(mat["file_list"]), np.ravel(mat["labels"]), strict=True)
        splits[split] = [(folder / "Images" / str(path).strip(), int(key)) for path, key in rows]
    return _named_by_folder(splits)


def _cars(folder: Path) -> Contents:
    splits = {}
    for split, name in (("train", "cars_train_annos"), ("test", "cars_test_annos_withlabels")):
        in_devkit = folder / "devkit" / f"{name}.mat"
        rows = _mat(in_devkit if in_devkit.exists() else folder / in_devkit.name)["annotations"]
        splits[split] = [(folder / f"cars_{split}" / str(r[5]), int(r[4])) for r in np.ravel(rows)]
    meta = folder / "devkit/cars_meta.mat"
    names = np.ravel(_mat(meta)["class_names"]) if meta.exists() else range(1, 197)
    return _files(splits, dict(enumerate(map(str, names), 1)))


def _dtd(folder: Path) -> Contents:
    lines = {s: read_text(folder / f"labels/{s}1.txt").split() for s in ("train", "val", "test")}
    return _named_by_folder(
        {s: [(folder / "images" / path, path.split("/")[0]) for path in lines[s]] for s in lines}
    )


def _food(folder: Path) -> Contents:
    splits = {}
    for split in ("train", "test"):
        members = sorted(storage.read_json(folder / f"meta/{split}.json").items())
        splits[split] = [(folder / f"images/{i}.jpg", name) for name, ids in members for i in ids]
    return _named_by_folder(splits)


def _cifar(
    files: dict[str, list[str]], meta: str, prefix: str, count: int, folder: Path
) -> Contents:
    splits = {}
    for split, names in files.items():
        batches = [read_pickled_dict(folder / name) for name in names]
        pixels = np.concatenate([batch["data"] for batch in batches]).reshape(-1, 3, 32, 32)
        labels = [label for batch in batches for label in batch[f"{prefix}labels"]]
        splits[split] = list(zip(pixels.transpose(0, 2, 3, 1), labels, strict=True))
    if not (folder / meta).exists():
        return tuple(map(str, range(count))), splits
    return tuple(read_pickled_dict(folder / meta)[f"{prefix}label_names"]), splits


_BATCHES = {"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]}
_cifar10 = functools.partial(_cifar, _BATCHES, "batches.meta", "", 10)
_cifar100 = functools.partial(_cifar, {"train": ["train"], "test": ["test"]}, "meta", "fine_", 100)


def _svhn(folder: Path) -> Contents:
    splits = {}
    for split in ("train", "test"):
        mat = _mat(folder / f"{split}_32x32.mat", squeeze=False)
        digits = mat["y"].ravel().astype(int) % 10  # The files call the digit 0 class 10.
        splits[split] = list(zip(np.moveaxis(mat["X"], -1, 0), digits, strict=True))
    return tuple(map(str, range(10))), splits


def _gtsrb(folder: Path) -> Contents:
    classes = Folder(folder / "Training").folders
    train = [(Path(path), int(group.name)) for group in classes for path in group.images()]
    truth = folder / "GT-final_test.csv"
    text = read_text(truth if truth.exists() else folder.parent / truth.name)
    rows = csv.DictReader(text.split("\n"), delimiter=";")
    test = [(folder / "Final_Test/Images" / row["Filename"], int(row["ClassId"])) for row in rows]
    return _files({"train": train, "test": test}, {n: str(n) for n in range(43)})


class Layout(NamedTuple):
    read: Callable[[Path], Contents]
    marker: str  # A pattern of files that tells this layout's folder.
    folders: str  # Names that the folder goes by, the archive's own first.
    contents: str  # For the message that says what to fetch.

    def is_in(self, folder: Path) -> bool:
        return any(path.is_file() for path in folder.glob(self.marker))


_BIRD_FILES = "images/, images.txt, image_class_labels.txt and train_test_split.txt"
LAYOUTS: dict[str, Layout] = {
    "cub": Layout(_birds, "train_test_split.txt", "CUB_200_2011 cub cub200", _BIRD_FILES),
    "nabirds": Layout(_birds, "train_test_split.txt", "nabirds", _BIRD_FILES),
    "flowers": Layout(
        _flowers,
        "setid.mat",
        "flowers-102 flowers oxford_flowers102 oxford_flowers",
        "jpg/, imagelabels.mat and setid.mat",
    ),
    "dogs": Layout(
        _dogs,
        "train_list.mat",
        "stanford_dogs dogs",
        "Images/, train_list.mat and test_list.mat",
    ),
    "cars": Layout(
        _cars,
        "cars_train/*",
        "stanford_cars cars cars196",
        "cars_train/, cars_test/, devkit/ and cars_test_annos_withlabels.mat",
    ),
    "dtd": Layout(_dtd, "labels/train1.txt", "dtd", "images/ and labels/"),
    "food101": Layout(_food, "meta/train.json", "food-101", "images/ and meta/"),
    "cifar100": Layout(_cifar100, "train", "cifar-100-python cifar100", "train, test and meta"),
    "cifar10": Layout(
        _cifar10, "data_batch_1", "cifar-10-batches-py cifar10", "data_batch_1 to 5 and test_batch"
    ),
    "gtsrb": Layout(
        _gtsrb, "Final_Test/Images/*", "GTSRB", "Training/, Final_Test/ and GT-final_test.csv"
    ),
    "svhn": Layout(_svhn, "train_32x32.mat", "svhn", "train_32x32.mat and test_32x32.mat"),
}


def read_archive(name: str, folder: Path) -> Listing:
    layout = LAYOUTS[name]
    try:
        classes, splits = layout.read(folder)
        rows = [row for split in splits.values() for row in split]
        images = ArraySource([image for image, _ in rows], [label for _, label in rows], name)
        if not all(splits.values()) or images.labels.max() >= len(classes):
            raise ValueError("a split is empty, or a label has no class")
    except (KeyError, ValueError, IndexError, TypeError) as error:
        raise UserError(
            f"The files in {folder} do not fit together ({type(error).__name__}: {error}). "
            f"Unpack the official {layout.contents} there again."
        ) from None
    given = [split for split in splits for _ in splits[split]]
    return Listing.of(name, classes, "archive", images, given, root=folder, official=True)
