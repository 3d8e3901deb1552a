"""The tasks of VTAB-1k, FGVC and HTA: names, TFDS builders, slices and label rules."""

import bisect
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

Features: TypeAlias = Callable[[str], Sequence[Any]]
"""Gives the flat values of one of a TFDS record's features."""


def _feature(key: str, bin_width: float = 1) -> Callable[[Features], int]:
    return lambda record: int(record(key)[0] // bin_width)


def _object_count(record: Features) -> int:
    return len(record("objects/size")) - 3


def _closest_object(record: Features) -> int:
    return bisect.bisect_left((8.0, 8.5, 9.0, 9.5, 10.0), min(record("objects/pixel_coords")[2::3]))


def _closest_vehicle(record: Features) -> int:
    objects = zip(record("objects/type"), record("objects/location")[2::3], strict=True)
    depth = min((z for kind, z in objects if kind < 3), default=1000)  # Car, van or truck.
    return bisect.bisect_left((8, 20, 999), depth)


@dataclasses.dataclass(frozen=True)
class VtabTask:
    """One task, as google-research/task_adaptation defines it.

    The slices and label rules are those of Zhai et al. (2019). Each task has 800 training and 200
    validation images. Caltech101 can differ between machines, because its builder draws from
    unsorted directory listings, so compare the fingerprints. For `oxford_iiit_pet`, version 3 is
    accepted too.
    """

    group: str
    builder: str  # TFDS name, config and pinned version.
    num_classes: int
    test_size: int
    val: str = "validation[:200]"  # This and the next are slices of TFDS's splits.
    test: str = "test"
    rule: Callable[[Features], int] | None = None  # None takes the `label` feature and its names.
    binary_pixels: bool = False  # Stored as 0 and 1.
    other_test_sizes: tuple[int, ...] = ()  # That the official builder also gives.

    @property
    def slices(self) -> dict[str, str]:
        return {"train": "train[:800]", "val": self.val, "test": self.test}


# Its builder draws 30 files of each class for training, and only then drops one that is no image.
# When it draws that one, the splits have 3,059 and 6,085 images.
_CALTECH = VtabTask("natural", "caltech101:3.0.2", 102, 6_084, "train[2754:2954]")
_CLEVR = VtabTask("structured", "clevr:3.1.0", 8, 15_000, "train[63000:63200]", "validation")
_DSPRITES = VtabTask(
    "structured",
    "dsprites:2.0.0",
    16,
    73_728,
    "train[589824:590024]",
    "train[663552:]",
    binary_pixels=True,
)
_NORB = VtabTask("structured", "smallnorb:2.0.0", 18, 12_150, "test[:200]", "test[50%:]")

VTAB: dict[str, VtabTask] = {
    "cifar": VtabTask("natural", "cifar100:3.0.2", 100, 10_000, "train[45000:45200]"),
    "caltech101": dataclasses.replace(_CALTECH, other_test_sizes=(6_085,)),
    "dtd": VtabTask("natural", "dtd:3.0.1", 47, 1_880),
    "oxford_flowers102": VtabTask("natural", "oxford_flowers102:2.1.1", 102, 6_149),
    "oxford_iiit_pet": VtabTask("natural", "oxford_iiit_pet:4.0.0", 37, 3_669, "train[2944:3144]"),
    "svhn": VtabTask("natural", "svhn_cropped:3.1.0", 10, 26_032, "train[65931:66131]"),
    "sun397": VtabTask("natural", "sun397/tfds:4.0.0", 397, 21_750),
    "patch_camelyon": VtabTask("specialized", "patch_camelyon:2.0.0", 2, 32_768),
    "eurosat": VtabTask(
        "specialized", "eurosat/rgb:2.0.0", 10, 5_400, "train[16200:16400]", "train[21600:]"
    ),
    "resisc45": VtabTask(
        "specialized", "resisc45:3.0.0", 45, 6_300, "train[18900:19100]", "train[25200:]"
    ),
    "diabetic_retinopathy": VtabTask(
        "specialized", "diabetic_retinopathy_detection/btgraham-300:3.0.0", 5, 42_670
    ),
    "clevr_count": dataclasses.replace(_CLEVR, rule=_object_count),
    "clevr_dist": dataclasses.replace(_CLEVR, num_classes=6, rule=_closest_object),
    "dmlab": VtabTask("structured", "dmlab:2.0.1", 6, 22_735),
    "kitti": VtabTask("structured", "kitti:3.3.0", 4, 711, rule=_closest_vehicle),
    "dsprites_loc": dataclasses.replace(_DSPRITES, rule=_feature("label_x_position", 2)),
    "dsprites_ori": dataclasses.replace(_DSPRITES, rule=_feature("label_orientation", 2.5)),
    "smallnorb_azi": dataclasses.replace(_NORB, rule=_feature("label_azimuth")),
    "smallnorb_ele": dataclasses.replace(_NORB, num_classes=9, rule=_feature("label_elevation")),
}


@dataclasses.dataclass(frozen=True)
class FullTask:
    """A whole data set of FGVC or HTA, split as the PIB authors split it.

    Unpack the official archive under `data.root`, or let TFDS build the set. If the folder holds
    VPT's three JSON files, they decide the splits. The test set is always the official one.
    Validation sets are cut by the PIB authors' rules and seed, but have not been compared with
    their lists. Their transform is `data.augment=crop`.

    TFDS gives the same cut as the archive, with two exceptions. Food-101's records keep no order,
    so from TFDS it is marked unofficial. For Dogs, the cut agrees only if the archive numbers the
    breeds by folder name.
    """

    num_classes: int
    sizes: tuple[int, int]  # Of train and val together, and of test.
    carve: str | None  # How val is cut from train; None where the data set has its own.
    builder: str | None = None
    tfds_id: str = ""  # The feature that sorts TFDS's records back into the archive's order.
    tfds_test: str = "test"


FULL: dict[str, FullTask] = {
    "cub": FullTask(200, (5_994, 5_794), "per_class", "caltech_birds2011:0.2.0", "image/filename"),
    "nabirds": FullTask(555, (23_929, 24_633), "per_class"),
    "flowers": FullTask(102, (2_040, 6_149), None, "oxford_flowers102:2.1.1"),
    "dogs": FullTask(120, (12_000, 8_580), "per_class", "stanford_dogs:0.2.0", "image/filename"),
    "cars": FullTask(196, (8_144, 8_041), "per_class", "cars196:2.1.0", "id"),
    "dtd": FullTask(47, (3_760, 1_880), None, "dtd:3.0.1"),
    "food101": FullTask(101, (75_750, 25_250), "shuffled", "food101:2.0.0", tfds_test="validation"),
    "cifar100": FullTask(100, (50_000, 10_000), "tail", "cifar100:3.0.2", "id"),
    "cifar10": FullTask(10, (50_000, 10_000), "tail", "cifar10:3.0.2", "id"),
    "gtsrb": FullTask(43, (26_640, 12_630), "shuffled"),
    "svhn": FullTask(10, (73_257, 26_032), "tail", "svhn_cropped:3.1.0", "id"),
}

_HTA = "dtd cub nabirds dogs flowers food101 cifar100 cifar10 gtsrb svhn"
BENCHMARKS: dict[str, tuple[str, ...]] = {
    "vtab": tuple(f"vtab/{name}" for name in VTAB),
    "fgvc": tuple(f"fgvc/{name}" for name in ("cub", "nabirds", "flowers", "dogs", "cars")),
    "hta": tuple(f"hta/{name}" for name in _HTA.split()),
}
TASKS: tuple[str, ...] = tuple(task for tasks in BENCHMARKS.values() for task in tasks)
VTAB_GROUPS: dict[str, str] = {f"vtab/{name}": task.group for name, task in VTAB.items()}

VTAB_ALIASES = {
    "cifar100": "cifar",
    "flowers": "oxford_flowers102",
    "flowers102": "oxford_flowers102",
    "oxford_pet": "oxford_iiit_pet",
    "pets": "oxford_iiit_pet",
    "camelyon": "patch_camelyon",
    "retinopathy": "diabetic_retinopathy",
}
_FULL_ALIASES = {
    "cub200": "cub",
    "cub_200_2011": "cub",
    "flowers102": "flowers",
    "oxford_flowers102": "flowers",
    "stanford_dogs": "dogs",
    "stanford_cars": "cars",
    "food": "food101",
    "food_101": "food101",
    "cifar_10": "cifar10",
    "cifar_100": "cifar100",
}


def canonical_source(source: str) -> str:
    """A benchmark task under its usual name; any other source unchanged."""
    benchmark, _, name = source.lower().replace("-", "_").partition("/")
    aliases = VTAB_ALIASES if benchmark == "vtab" else _FULL_ALIASES
    task = f"{benchmark}/{aliases.get(name, name)}"
    return task if task in BENCHMARKS.get(benchmark, ()) else source


def task_named(name: str) -> str | None:
    """The first task that goes by this name without its benchmark, such as `dtd`."""
    candidates = (canonical_source(f"{benchmark}/{name}") for benchmark in BENCHMARKS)
    return next((task for task in candidates if task in TASKS), None)
