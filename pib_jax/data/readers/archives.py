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
from pib_jax.data.table import SPLITS
from pib_jax.errors import UserError

Part: TypeAlias = tuple[list[tuple[Any, Any]], dict[Any, str]]
"""The image and class id of each member of one official split, and the name of each id."""
_MISFIT = "a split is empty, or a label has no class"


def _named_by_folder(rows: list[tuple[Path, Any]]) -> Part:
    return rows, {key: path.parent.name for path, key in rows}


def _numbered(*bounds: int) -> dict[int, str]:
    return {number: str(number) for number in range(*bounds)}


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


def _birds(folder: Path, split: str) -> Part:
    labels = _pairs(folder / "image_class_labels.txt")
    is_train = _pairs(folder / "train_test_split.txt")
    rows = [
        (folder / "images" / path, int(labels[key]))
        for key, path in _pairs(folder / "images.txt").items()
        if {"1": "train", "0": "test"}[is_train[key]] == split
    ]
    names = _pairs(folder / "classes.txt") if (folder / "classes.txt").is_file() else {}
    return rows, {int(key): names.get(key, key) for key in set(labels.values())}


def _flowers(folder: Path, split: str) -> Part:
    labels = _mat(folder / "imagelabels.mat")["labels"].ravel()
    ids = _mat(folder / "setid.mat")[{"train": "trnid", "val": "valid", "test": "tstid"}[split]]
    rows = [(folder / f"jpg/image_{i:05d}.jpg", int(labels[i - 1])) for i in np.ravel(ids)]
    return rows, _numbered(1, 103)


def _dogs(folder: Path, split: str) -> Part:
    mat = _mat(folder / f"{split}_list.mat")
    rows = zip(np.ravel(mat["file_list"]), np.ravel(mat["labels"]), strict=True)
    return _named_by_folder([(folder / "Images" / str(p).strip(), int(key)) for p, key in rows])


def _cars(folder: Path, split: str) -> Part:
    name = "cars_train_annos.mat" if split == "train" else "cars_test_annos_withlabels.mat"
    in_devkit, meta = folder / "devkit" / name, folder / "devkit/cars_meta.mat"
    notes = _mat(in_devkit if in_devkit.exists() else folder / name)["annotations"]
    rows = [(folder / f"cars_{split}" / str(note[5]), int(note[4])) for note in np.ravel(notes)]
    names = np.ravel(_mat(meta)["class_names"]) if meta.exists() else range(1, 197)
    return rows, dict(enumerate(map(str, names), 1))


def _dtd(folder: Path, split: str) -> Part:
    paths = read_text(folder / f"labels/{split}1.txt").split()
    return _named_by_folder([(folder / "images" / path, path.split("/")[0]) for path in paths])


def _food(folder: Path, split: str) -> Part:
    members = sorted(storage.read_json(folder / f"meta/{split}.json").items())
    return _named_by_folder(
        [(folder / f"images/{i}.jpg", key) for key, ids in members for i in ids]
    )


def _cifar(
    files: dict[str, list[str]], meta: str, prefix: str, count: int, folder: Path, split: str
) -> Part:
    batches = [read_pickled_dict(folder / name) for name in files[split]]
    pixels = np.concatenate([batch["data"] for batch in batches]).reshape(-1, 3, 32, 32)
    labels = [label for batch in batches for label in batch[f"{prefix}labels"]]
    names = _numbered(count)
    if (folder / meta).exists():
        names = dict(enumerate(read_pickled_dict(folder / meta)[f"{prefix}label_names"]))
    if not names.keys() >= set(labels):
        raise ValueError(_MISFIT)
    return list(zip(pixels.transpose(0, 2, 3, 1), labels, strict=True)), names


_BATCHES = {"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]}
_cifar10 = functools.partial(_cifar, _BATCHES, "batches.meta", "", 10)
_cifar100 = functools.partial(_cifar, {"train": ["train"], "test": ["test"]}, "meta", "fine_", 100)


def _svhn(folder: Path, split: str) -> Part:
    mat = _mat(folder / f"{split}_32x32.mat", squeeze=False)
    digits = mat["y"].ravel().astype(int) % 10  # The files call the digit 0 class 10.
    return list(zip(np.moveaxis(mat["X"], -1, 0), digits, strict=True)), _numbered(10)


def _gtsrb(folder: Path, split: str) -> Part:
    if split == "train":
        classes = Folder(folder / "Training").folders
        return [(Path(p), int(one.name)) for one in classes for p in one.images()], _numbered(43)
    truth = folder / "GT-final_test.csv"
    text = read_text(truth if truth.exists() else folder.parent / truth.name)
    rows = csv.DictReader(text.split("\n"), delimiter=";")
    return [(folder / "Final_Test/Images" / r["Filename"], int(r["ClassId"])) for r in rows], {}


class Layout(NamedTuple):
    read: Callable[[Path, str], Part]
    marker: str  # A pattern of files that tells this layout's folder.
    folders: str  # Names that the folder goes by, the archive's own first.
    contents: str  # For the message that says what to fetch.
    splits: tuple[str, ...] = ("train", "test")


_BIRD_FILES = "images/, images.txt, image_class_labels.txt and train_test_split.txt"
LAYOUTS: dict[str, Layout] = {
    "cub": Layout(_birds, "train_test_split.txt", "CUB_200_2011 cub cub200", _BIRD_FILES),
    "nabirds": Layout(_birds, "train_test_split.txt", "nabirds", _BIRD_FILES),
    "flowers": Layout(
        _flowers,
        "setid.mat",
        "flowers-102 flowers oxford_flowers102 oxford_flowers",
        "jpg/, imagelabels.mat and setid.mat",
        SPLITS,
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
    "dtd": Layout(_dtd, "labels/train1.txt", "dtd", "images/ and labels/", SPLITS),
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
    """Labels follow the sorted class ids."""
    layout, members = LAYOUTS[name], []
    names: dict[Any, str] = {}
    try:
        for split in layout.splits:
            rows, named = layout.read(folder, split)
            if not rows:
                raise ValueError(_MISFIT)
            members += [(image, key, split) for image, key in rows]
            names |= named
        images, keys, given = zip(*members, strict=True)
        labels = {key: label for label, key in enumerate(sorted(names))}
        source = ArraySource(images, [labels[key] for key in keys], name)
    except (KeyError, ValueError, IndexError, TypeError) as error:
        raise UserError(
            f"The files in {folder} do not fit together ({type(error).__name__}: {error}). "
            f"Unpack the official {layout.contents} there again."
        ) from None
    classes = distinct_names([names[key] for key in labels])
    return Listing(name, classes, "archive", source, source.table(given), folder, official=True)
