"""What a run stores for use in the field: `features.npz` and `thresholds.json`. Imports no JAX."""

import dataclasses
import functools
import zipfile
import zlib
from pathlib import Path
from typing import Annotated, TypedDict

import msgspec
import numpy as np

from pib_jax.errors import UserError
from pib_jax.storage import atomic_path, check_format

BANK_FORMAT = 1
LARGEST_LOG_ODDS = 80.0  # Larger odds overflow float32.


class Rate(TypedDict):
    """A share of some images, in percent."""

    percent: float
    interval: list[float]
    images: int


class ForeignLimit(TypedDict):
    distance: float  # An image that is farther from the training images is foreign.
    share: float  # Of the task's own images, the most that it was asked to mark.
    val_images: int  # That set it. A group counts as one.
    promised: bool  # Whether they were enough for that share.
    expected_share: float
    marked: Rate | None  # Of the test images.


class Cost(TypedDict):
    """What an operating point does to some labelled images. None where none of them count."""

    recall: Rate | None
    false_alarms: Rate | None
    precision: Rate | None
    accuracy: Rate | None


class OperatingPoint(TypedDict):
    name: str  # Of a class.
    all_but: bool  # Whether it is all the other classes that must be caught.
    recall: float  # As asked for, from 0 to 1.
    confidence: float  # The chance that the recall on new images is at least that.
    # The class is named exactly when its own log odds reach this.
    log_odds: Annotated[float, msgspec.Meta(ge=-LARGEST_LOG_ODDS, le=LARGEST_LOG_ODDS)]
    val_images: int  # That were to be caught.
    split: str  # Of the next two.
    cost: Cost
    plain: Cost  # Of always naming the likeliest class.


class Thresholds(TypedDict):
    foreign: ForeignLimit | None
    operating_point: OperatingPoint | None


@dataclasses.dataclass(frozen=True)
class FeatureBank:
    """Training images as the finished model sees them."""

    features: np.ndarray  # float16 [n, D], each of length 1.
    labels: np.ndarray
    names: np.ndarray
    contents: np.ndarray  # A digest of each image.
    least_contrast: float  # A flatter image is blank.

    @functools.cached_property
    def columns(self) -> np.ndarray:
        """float32 [D, n]."""
        return np.ascontiguousarray(self.features.T, np.float32)

    def save(self, path: Path) -> None:
        with atomic_path(path) as scratch, scratch.open("wb") as file:
            np.savez_compressed(file, format_version=BANK_FORMAT, **dataclasses.asdict(self))

    @classmethod
    def load(cls, path: Path) -> "FeatureBank | None":
        if not path.is_file():
            return None
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
                check_format(path, {"format_version": stored["format_version"].item()}, BANK_FORMAT)
                arrays = (stored[name] for name in ("features", "labels", "names", "contents"))
                return cls(*arrays, least_contrast=float(stored["least_contrast"]))  # type: ignore[misc]
        except (ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile, zlib.error):
            raise UserError(
                f"{path} is damaged. Copy it again; or delete it, and make it anew with "
                "`pib threshold RUN --foreign=0.05`."
            ) from None
