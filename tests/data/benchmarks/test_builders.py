"""The real TFDS builders, run offline, with TensorFlow's own reader as the oracle."""

import importlib
import shutil
import tarfile

import numpy as np
import pytest
from data import miniatures
from data.offline_tfds import downloads, full_eurosat, import_tfds
from data.pictures import pixels
from PIL import Image

from pib_jax.data.benchmarks.preparation import prepare
from pib_jax.data.benchmarks.tasks import VTAB
from pib_jax.data.catalog import open_dataset
from pib_jax.data.readers.tfds import read_info, vtab_source

pytestmark = pytest.mark.heavy

PARTS = ("train", "valid", "test")
NORB = {"training": "5x46789x9x18x6x2x96x96", "testing": "5x01235x9x18x6x2x96x96"}
# What each builder's download step returns, relative to its sample folder; by default the folder.
SAMPLE_FILES = {
    "oxford_flowers102": {"images": "images", "labels": "imagelabels.mat", "setid": "setid.mat"},
    "oxford_iiit_pet": {"images": "", "annotations": ""},
    "sun397": {"images": "SUN397.tar.gz", "partitions": "Partitions"},
    "svhn_cropped": {key: f"{key}_32x32.mat" for key in ("train", "test", "extra")},
    "patch_camelyon": {
        f"{s}_{axis}": f"camelyonpatch_level_2_split_{s}_{axis}.h5" for s in PARTS for axis in "xy"
    },
    "diabetic_retinopathy_detection": "retinopathy_solution.csv",
    "dsprites": "dsprites_ndarray_co1sh3sc6or40x32y32_64x64.hdf5",
    "kitti": {
        "images": "data_object_image_2.zip",
        "annotations": "data_object_label_2.zip",
        "devkit": "devkit_object.zip",
    },
    "smallnorb": {
        f"{split}_{kind}": f"smallnorb-{shape}-{split}-{kind}.mat"
        for split, shape in NORB.items()
        for kind in ("dat", "cat", "info")
    },
}


def closest_vehicle(record):
    objects = record["objects"]
    depth = np.append(objects["location"][objects["type"] < 3, 2], 1000).min()
    return np.argmax(depth <= np.array([8, 20, 999, np.inf]))


LABELS = {
    "clevr_count": lambda r: len(r["objects"]["size"]) - 3,
    "clevr_dist": lambda r: (
        r["objects"]["pixel_coords"][:, 2].min() > np.arange(8, 10.5, 0.5)
    ).sum(),
    "kitti": closest_vehicle,
    "dsprites_loc": lambda r: r["label_x_position"] * 16 // 32,
    "dsprites_ori": lambda r: r["label_orientation"] * 16 // 40,
    "smallnorb_azi": lambda r: r["label_azimuth"],
    "smallnorb_ele": lambda r: r["label_elevation"],
}


def located(folder, files):
    if isinstance(files, dict):
        return {key: located(folder, name) for key, name in files.items()}
    return import_tfds().core.Path(folder) / files


@pytest.mark.parametrize("name", sorted({task.builder for task in VTAB.values()}))
def test_each_builder_reads_back_through_its_tasks(name, shared_archive, tmp_path, monkeypatch):
    tfds, family = import_tfds(), name.split(":")[0].split("/")[0]
    samples, options = shared_archive("tfds-builder-samples") / family, {}
    if family == "caltech101":
        module = "tensorflow_datasets.datasets.caltech101.caltech101_dataset_builder"
        monkeypatch.setattr(importlib.import_module(module), "_TRAIN_POINTS_PER_CLASS", 1)
    if family == "oxford_iiit_pet":  # The sample has a class 0, but the real lists count from 1.
        samples = shutil.copytree(samples, tmp_path / "samples")
        for path in samples.glob("annotations/*.txt"):
            path.write_text(path.read_text().replace(" 0 0 0", " 37 0 0"))
    if family == "sun397":
        lists = {key: str(samples / f"sun397_tfds_{key}.txt") for key in ("tr", "te", "va")}
        options = {"tfds_split_files": lists}
    builder = tfds.builder(name, data_dir=tmp_path, **options)
    with downloads(located(samples, SAMPLE_FILES.get(family, ""))):
        config = tfds.download.DownloadConfig(try_download_gcs=False, manual_dir=samples)
        builder.download_and_prepare(download_config=config)

    info = read_info(builder.data_path)
    for task_name, task in ((n, t) for n, t in VTAB.items() if t.builder == name):
        for split in {text.split("[")[0] for text in task.slices.values()}:
            source = vtab_source(info, task_name, {split: split})
            records = list(tfds.as_numpy(builder.as_dataset(split=split)))
            assert len(source) == len(records) == info.splits[split].num_examples > 0
            for (image, label), record in zip(source, records, strict=True):
                assert label == LABELS.get(task_name, lambda r: r["label"])(record)
                assert 0 <= label < task.num_classes and image.mode == "RGB"
                expected = record["image"].astype(int)
                if family == "dsprites":
                    expected = np.minimum(expected, 1) * 255
                # TensorFlow decodes JPEG with a faster, rougher transform than Pillow's.
                assert np.abs(np.asarray(image) - expected).mean() < 2


def test_eurosat_is_the_same_in_every_form(shared_archive, tmp_path):
    lists = shared_archive("eurosat-vtab1k")
    with downloads(located(full_eurosat(lists, tmp_path / "download/2750").parent, "")):
        from_tfds = open_dataset("vtab/eurosat", root=str(tmp_path))  # Builds it on first use.
    assert from_tfds.official and len(from_tfds.splits["test"]) == 5400

    classes, manifest = (lists / "classes.txt").read_text().split(), ["path,label,split"]
    for split, name in {"train": "train800", "val": "val200", "test": "test"}.items():
        rows = [line.split() for line in (lists / f"{name}.txt").read_text().splitlines()]
        assert pixels(from_tfds.splits[split]) == [Image.open(lists / p).tobytes() for p, _ in rows]
        assert from_tfds.splits[split].labels.tolist() == [int(label) for _, label in rows]
        for path, label in rows:
            folder = tmp_path / "folders" / split / classes[int(label)]
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(lists / path, folder)
            manifest.append(f"{lists / path},{classes[int(label)]},{split}")
    (tmp_path / "manifest.csv").write_text("\n".join(manifest))

    def content(dataset):
        splits = {split: dataset.splits[split] for split in ("train", "val", "test")}
        return {s: sorted((im.tobytes(), label) for im, label in v) for s, v in splits.items()}

    expected = content(from_tfds)
    prepare("vtab/eurosat", tmp_path, None, copy_to=tmp_path / "travel")
    copy = tmp_path / "travel/vtab-eurosat.pib.zip"
    for path in (lists, tmp_path / "manifest.csv", tmp_path / "folders", copy):
        dataset = open_dataset(str(path))
        assert dataset.classes == from_tfds.classes == tuple(classes)
        assert content(dataset) == expected
        assert path.name == "folders" or dataset.fingerprint == from_tfds.fingerprint


def tarred(folder):
    with tarfile.open(folder.parent / "archive.tar", "w") as archive:
        archive.add(folder, folder.name)
    return folder.parent / "archive.tar"


def cub_download(folder):
    masks = folder.parent / "masks"
    masks.mkdir()
    for path in folder.glob("images/*/*.jpg"):
        Image.new("L", (8, 8)).save(masks / f"{path.stem}.png")
    return [folder.parent, masks], [tarred(folder)]


def dogs_download(folder):
    lists, boxes = folder.parent / "lists", folder.parent / "boxes"
    shutil.copytree(folder, lists, ignore=shutil.ignore_patterns("Images"))
    boxes.mkdir()
    for path in folder.glob("Images/*/*.jpg"):
        (boxes / path.stem).write_text("<annotation/>")
    return [lists, boxes], tarred(folder / "Images")


def cifar_download(folder, name, labels_per_image, lists, files):
    """The binary edition that TFDS fetches, with the miniature's images."""
    (binary := folder.parent / "download" / name).mkdir(parents=True)
    for file, count in lists.items():
        miniatures.write_lines(binary / file, [f"thing {n}" for n in range(count)])
    for file in files:
        batch = np.load(folder / file, allow_pickle=True)
        labels = np.uint8(batch.get(b"labels") or batch[b"fine_labels"])[:, None]
        coarse = np.zeros((len(labels), labels_per_image - 1), np.uint8)
        (binary / f"{file}.bin").write_bytes(np.hstack([coarse, labels, batch[b"data"]]).tobytes())
    return (binary.parent,)


CIFAR10_FILES = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
CIFAR100_LISTS = {"fine_label_names.txt": 100, "coarse_label_names.txt": 20}
MINIATURE_DOWNLOADS = {
    "cub": cub_download,
    "dogs": dogs_download,
    "dtd": lambda f: (f.parent,),
    "food101": lambda f: (f.parent,),
    "flowers": lambda f: (located(f, SAMPLE_FILES["oxford_flowers102"] | {"images": ""}),),
    "svhn": lambda f: (located(f, SAMPLE_FILES["svhn_cropped"] | {"extra": "test_32x32.mat"}),),
    "cars": lambda f: (
        {"train": f, "test": f, "extra": f, "test_annos": f / "cars_test_annos_withlabels.mat"},
    ),
    "cifar10": lambda f: cifar_download(
        f, "cifar-10-batches-bin", 1, {"batches.meta.txt": 10}, CIFAR10_FILES
    ),
    "cifar100": lambda f: cifar_download(
        f, "cifar-100-binary", 2, CIFAR100_LISTS, ["train", "test"]
    ),
}


@pytest.mark.parametrize("name", MINIATURE_DOWNLOADS)
def test_tfds_and_the_archive_give_the_same_splits(tmp_path, monkeypatch, name):
    if name == "dogs":  # Its builder insists on 120 breeds.
        monkeypatch.setattr(miniatures, "BREEDS", {n: f"n{n:03d}-Breed" for n in range(1, 121)})
    source, folder, _ = miniatures.write(name, tmp_path / "archives")
    unpacked = open_dataset(source, root=str(tmp_path / "archives"))
    (tmp_path / "tfds").mkdir()
    with downloads(*MINIATURE_DOWNLOADS[name](folder)):
        built = open_dataset(source, root=str(tmp_path / "tfds"))
    assert (built.variant, unpacked.variant) == ("tfds", "archive")
    # Food-101's records do not keep the order that val is cut from.
    for split in ("trainval", "test") if name == "food101" else ("train", "val", "test"):
        ours, theirs = ({im.tobytes(): y for im, y in d.splits[split]} for d in (built, unpacked))
        assert ours.keys() == theirs.keys()
        pairs = {(ours[image], theirs[image]) for image in ours}
        assert len(pairs) == len(set(ours.values())) == len(set(theirs.values()))
