"""Miniatures of the official FGVC and HTA archives.

Each writer takes the folder that the archive unpacks to, and returns the pixels of the official
splits as {split: {pixels: class name}}.
"""

import collections
import json
import pickle

import numpy as np
from data.pictures import noise, write_image
from PIL import Image
from scipy.io import savemat

SIZES = {"train": 10, "test": 2}  # Images per class.
WITH_VAL = {"train": 3, "val": 2, "test": 2}
BREEDS = {1: "n01-Chihuahua", 2: "n02-Maltese_dog", 3: "n03-Shih-Tzu"}


class Truth(collections.defaultdict):
    def __init__(self):
        super().__init__(dict)

    def add(self, path, split, name):
        with Image.open(write_image(path)) as image:
            self[split][image.tobytes()] = name


def members(classes, sizes=SIZES):
    """(number from 1, split, class), with the classes interleaved."""
    rows = [(split, key) for split, n in sizes.items() for _ in range(n) for key in classes]
    return [(number, *row) for number, row in enumerate(rows, 1)]


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))


def birds(folder, classes, make_id):
    truth, files = Truth(), collections.defaultdict(list)
    for number, split, key in members(classes):
        path, image_id = f"{classes[key]}/Bird_{number:04d}.jpg", make_id(number)
        truth.add(folder / "images" / path, split, classes[key])
        files["images.txt"].append(f"{image_id} {path}")
        files["image_class_labels.txt"].insert(0, f"{image_id} {key}")
        files["train_test_split.txt"].append(f"{image_id} {int(split == 'train')}")
        files["bounding_boxes.txt"].append(f"{image_id} 1 1 2 2")
    files["classes.txt"] = [f"{key} {name}" for key, name in classes.items()]
    for name, lines in files.items():
        write_lines(folder / name, lines)
    return truth


def cub(folder):
    return birds(folder, {1: "001.Albatross", 2: "002.Auklet", 3: "003.Blackbird"}, str)


def nabirds(folder):
    return birds(folder, {295: "Eider (Adult)", 1010: "Junco", 313: "Scoter"}, "0a-{:x}".format)


def flowers(folder):
    truth, rows = Truth(), members([1, 2, 102], WITH_VAL)
    for number, split, key in rows:
        truth.add(folder / f"jpg/image_{number:05d}.jpg", split, str(key))
    savemat(folder / "imagelabels.mat", {"labels": np.uint8([key for _, _, key in rows])})
    keys = {"trnid": "train", "valid": "val", "tstid": "test"}
    ids = {key: np.uint16([n for n, s, _ in rows if s == split]) for key, split in keys.items()}
    savemat(folder / "setid.mat", ids)
    return truth


def dogs(folder):
    truth, classes = Truth(), BREEDS
    for wanted in SIZES:
        rows = [(f"{classes[k]}/n0{k}_{n}.jpg", k) for n, s, k in members(classes) if s == wanted]
        for path, key in rows:
            truth.add(folder / "Images" / path, wanted, classes[key])
        paths, keys = np.array(rows, object).T[:, :, None]
        savemat(folder / f"{wanted}_list.mat", {"file_list": paths, "labels": np.uint8(keys)})
    return truth


def cars(folder):
    truth, names = Truth(), [f"Car {number} Coupe" for number in range(1, 197)]
    fields = [(f, object) for f in ("bbox_x1", "bbox_y1", "bbox_x2", "bbox_y2", "class", "fname")]
    (folder / "devkit").mkdir(parents=True)
    savemat(folder / "devkit/cars_meta.mat", {"class_names": np.array(names, object)})
    files = {"train": "devkit/cars_train_annos.mat", "test": "cars_test_annos_withlabels.mat"}
    for wanted, file in files.items():
        rows = [(1, 1, 5, 5, k, f"{n:05d}.jpg") for n, s, k in members([196, 1, 7]) if s == wanted]
        for *_, key, name in rows:
            truth.add(folder / f"cars_{wanted}" / name, wanted, names[key - 1])
        savemat(folder / file, {"annotations": np.array(rows, fields)})
    return truth


def dtd(folder):
    truth, lines = Truth(), collections.defaultdict(list)
    for number, split, name in members(["woven", "banded", "dotted"], WITH_VAL):
        lines[split].append(f"{name}/{name}_{number:04d}.jpg")
        truth.add(folder / "images" / lines[split][-1], split, name)
    for split in lines:
        write_lines(folder / f"labels/{split}1.txt", lines[split])
    return truth


def food101(folder):
    truth, meta = Truth(), {split: collections.defaultdict(list) for split in SIZES}
    for number, split, name in members(["waffles", "apple_pie", "sushi"]):
        meta[split][name].append(f"{name}/{number}")
        truth.add(folder / f"images/{name}/{number}.jpg", split, name)
    for split in SIZES:
        write_lines(folder / f"meta/{split}.json", [json.dumps(meta[split])])
    return truth


def arrays(classes, name=str):
    """The truth, and the 32 px images and class ids of each split."""
    truth, splits = Truth(), {}
    for wanted in SIZES:
        rows = [(noise(n, 32, 32), key) for n, split, key in members(classes) if split == wanted]
        truth[wanted] = {image.tobytes(): name(key) for image, key in rows}
        splits[wanted] = np.array([image for image, _ in rows]), [key for _, key in rows]
    return truth, splits


def cifar(folder, count, prefix, files, meta):
    truth, splits = arrays([0, 4, count - 1], "thing {}".format)
    folder.mkdir(parents=True)
    for split, (images, labels) in splits.items():
        rows = images.transpose(0, 3, 1, 2).reshape(len(images), -1)
        for name, part in zip(
            files[split], np.split(np.arange(len(rows)), len(files[split])), strict=True
        ):
            batch = {b"data": rows[part], prefix + b"labels": [labels[i] for i in part]}
            (folder / name).write_bytes(pickle.dumps(batch, protocol=2))
    names = [b"thing %d" % number for number in range(count)]
    (folder / meta).write_bytes(pickle.dumps({prefix + b"label_names": names}, protocol=2))
    return truth


def cifar10(folder):
    files = {"train": [f"data_batch_{n}" for n in range(1, 6)], "test": ["test_batch"]}
    return cifar(folder, 10, b"", files, "batches.meta")


def cifar100(folder):
    return cifar(folder, 100, b"fine_", {"train": ["train"], "test": ["test"]}, "meta")


def svhn(folder):
    truth, splits = arrays([10, 1, 9], {10: "0", 1: "1", 9: "9"}.get)
    folder.mkdir(parents=True)
    for split, (images, labels) in splits.items():
        content = {"X": images.transpose(1, 2, 3, 0), "y": np.uint8(labels)[:, None]}
        savemat(folder / f"{split}_32x32.mat", content)
    return truth


def gtsrb(folder):
    truth, lines = Truth(), ["Filename;Width;Height;Roi.X1;Roi.Y1;Roi.X2;Roi.Y2;ClassId"]
    for number, split, key in members([0, 9, 42]):
        place = f"Training/{key:05d}" if split == "train" else "Final_Test/Images"
        truth.add(folder / place / f"{number:05d}.ppm", split, str(key))
        if split == "test":
            lines.append(f"{number:05d}.ppm;8;8;1;1;7;7;{key}")
    write_lines(folder / "Training/00000/GT-00000.csv", lines[:1])
    write_lines(folder.parent / "GT-final_test.csv", lines)
    return truth


WRITERS = {
    "cub": ("CUB_200_2011", cub),
    "nabirds": ("nabirds", nabirds),
    "flowers": ("flowers-102", flowers),
    "dogs": ("StanfordDogs", dogs),
    "cars": ("stanford_cars", cars),
    "dtd": ("dtd/dtd", dtd),
    "food101": ("food-101", food101),
    "cifar10": ("cifar-10-batches-py", cifar10),
    "cifar100": ("cifar-100-python", cifar100),
    "svhn": ("svhn", svhn),
    "gtsrb": ("gtsrb/GTSRB", gtsrb),
}


def write(name, root):
    """Returns the source's name, the miniature's folder and the truth."""
    folder, writer = WRITERS[name]
    return f"{'fgvc' if name == 'cars' else 'hta'}/{name}", root / folder, writer(root / folder)
