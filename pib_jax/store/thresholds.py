"""What a run stores for use in the field: `features.npz` and `thresholds.json`. Imports no JAX."""

import dataclasses
import functools
import math
import zipfile
import zlib
from pathlib import Path
from typing import Annotated, NamedTuple, NotRequired, TypedDict

import msgspec
import numpy as np

from pib_jax.errors import UserError
from pib_jax.storage import atomic_path, check_format

BANK_FORMAT = 3
LARGEST_LOG_ODDS = 80.0  # Larger odds overflow float32.
LEAST_GROUPS = 10  # Of held-out images. Fewer set no temperature and no limit.
CONFIDENCE = 0.9  # That a limit for foreign images keeps its promise.
SET_AGAIN = "Delete it, and set them again with `pib threshold`."
MAKE_ANEW = "Copy it again; or delete it, and make it anew with `pib threshold RUN --foreign=0.05`."
_COLUMNS = ("features", "labels", "names", "contents")
_OF_DAMAGE = ValueError, KeyError, EOFError, TypeError, RuntimeError, zipfile.BadZipFile, zlib.error


def promised_share(share: float, groups: int) -> float:
    """The share that was asked for, or the least that so many held-out groups can promise."""
    return max(share, math.ceil(1000 * (1 - (1 - CONFIDENCE) ** (1 / groups))) / 1000)


class Rate(TypedDict):
    """A share of some images, in percent."""

    percent: float
    interval: list[float]
    images: int


class ForeignLimit(TypedDict):
    # An image that is farther from the training images is foreign. None until it is fitted again.
    distance: Annotated[float, msgspec.Meta(gt=0)] | None
    share: float  # Of the task's own images, the most that it was asked to mark,
    at_most: float  # and the most that it is promised to.
    val_images: int  # The held-out images behind that promise. A group counts as one.
    marked: Rate | None  # Of the test images.
    weights: str | None  # The digest of those that it was made for.
    former_distance: NotRequired[float | None]  # See `migrations/thresholds.py`.


class Cost(TypedDict):
    """What an operating point does to some labelled images. None where none of them count."""

    recall: Rate | None
    false_alarms: Rate | None
    precision: Rate | None
    accuracy: Rate | None


class OperatingPoint(TypedDict):
    name: str  # Of a class.
    all_but: bool  # Whether it is all the other classes that must be caught.
    recall: float  # As asked for, or else as its images show it; from 0 to 1.
    confidence: float  # The chance that the recall on new images is at least that.
    # The class is named exactly when its own log odds reach this.
    log_odds: Annotated[float, msgspec.Meta(ge=-LARGEST_LOG_ODDS, le=LARGEST_LOG_ODDS)]
    val_images: int  # That were to be caught.
    split: str  # Of the next two: "test", "val", "folds" or "calibration".
    cost: Cost
    plain: Cost  # Of always naming the likeliest class.
    weights: str | None  # The digest of those that it was made for.
    chosen_on: NotRequired[str]  # "folds" or "calibration", if not on the validation images.
    by_hand: NotRequired[bool]
    miss_cost: NotRequired[float]  # In false alarms, if that chose it.
    group: NotRequired[str]  # What found the groups, if it is for those. It then counts groups.


class Promise(TypedDict):
    recall: float
    lacks: int  # How many more independent images to catch it takes. With any, the rest is None.
    log_odds: float | None
    cost: Cost | None


class Trade(TypedDict):
    """Recall against false alarms, on the images that choose a threshold."""

    name: str
    all_but: bool
    confidence: float
    chosen_on: str
    by_group: bool
    promises: list[Promise]


class Thresholds(TypedDict):
    foreign: ForeignLimit | None
    operating_point: OperatingPoint | None
    group_point: NotRequired[OperatingPoint]  # Its twin for a group's mean probabilities.
    trades: NotRequired[list[Trade]]  # For the class that was last asked about.


class Summary(NamedTuple):
    """Of many images' features. Unlike a `FeatureBank`, it may be passed on."""

    centres: np.ndarray  # float32 [centres, D].
    axes: np.ndarray  # float32 [D, k], orthonormal; or one column of zeros.


@dataclasses.dataclass(frozen=True)
class FeatureBank:
    """Training images as the finished model sees them."""

    features: np.ndarray  # float16 [n, D], each of length 1.
    labels: np.ndarray
    names: np.ndarray
    contents: np.ndarray  # A digest of each image.
    least_contrast: float  # A flatter image is blank.
    weights: str | None = None  # The digest of those that gave the features.
    summary: Summary | None = None
    answers: np.ndarray | None = None  # The labels as text, if `labels` are only strata.

    @functools.cached_property
    def columns(self) -> np.ndarray:
        """float32 [D, n]."""
        return np.ascontiguousarray(self.features.T, np.float32)

    def save(self, path: Path) -> None:
        arrays = {name: getattr(self, name) for name in (*_COLUMNS, "least_contrast")}
        arrays |= {"weights": self.weights or ""} | (self.summary._asdict() if self.summary else {})
        arrays |= {} if self.answers is None else {"answers": self.answers}
        with atomic_path(path) as scratch, scratch.open("wb") as file:
            np.savez_compressed(file, format_version=BANK_FORMAT, **arrays)

    @classmethod
    def load(cls, path: Path) -> "FeatureBank | None":
        if not path.is_file():
            return None
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
                check_format(path, {"format_version": stored["format_version"].item()}, BANK_FORMAT)
                summary = stored.keys() & Summary._fields
                return cls(
                    **{name: stored[name] for name in _COLUMNS},
                    least_contrast=float(stored["least_contrast"]),
                    weights=str(stored.get("weights", "")) or None,
                    summary=Summary(stored["centres"], stored["axes"]) if summary else None,
                    answers=stored.get("answers"),
                )
        except _OF_DAMAGE:
            raise UserError(f"{path} is damaged. {MAKE_ANEW}") from None
