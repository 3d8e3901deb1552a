"""Labelled images with random access, and the data set that groups them into splits."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from pib_jax.data.images import ImageLike, as_image, decode, read_file
from pib_jax.data.readers.inventory import Inventory
from pib_jax.data.reading import Reading
from pib_jax.errors import UserError

UNSPLIT = "all"
"""The one split of a listing whose images have not been divided yet."""


class Source(Protocol):
    """Labelled images. The labels are at hand, so sampling decodes nothing."""

    labels: np.ndarray  # int32 [n]

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> tuple[Image.Image, int]: ...

    def name(self, index: int) -> str:
        """The image's path or record id."""


class StoredSource:
    """The base of the built-in sources, which can also hand out an image as it is stored."""

    def __init__(self, labels: ArrayLike) -> None:
        self.labels = np.asarray(labels, np.int32)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        stored = self.stored(index)
        image = decode(stored, self.name(index)) if isinstance(stored, bytes) else as_image(stored)
        return image, int(self.labels[index])

    def name(self, index: int) -> str:
        raise NotImplementedError

    def stored(self, index: int) -> ImageLike:
        """The bytes of the image file, or the pixels where there is no file."""
        raise NotImplementedError

    def stamp(self, index: int) -> str | None:
        """Cheap text that changes whenever the image may have; None if there is no such text."""
        return None


def file_stamp(path: str | Path) -> str | None:
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path per image would double the start-up time)
    except (OSError, ValueError):
        return None
    # The change time gives away an edit that kept the size and put the old date back.
    return f"{path}|{status.st_size}|{status.st_mtime_ns}|{status.st_ctime_ns}"


class FileSource(StoredSource):
    """One file per image."""

    def __init__(self, paths: Sequence[str | Path], labels: ArrayLike) -> None:
        super().__init__(labels)
        self.paths = [str(path) for path in paths]

    def name(self, index: int) -> str:
        return self.paths[index]

    def stored(self, index: int) -> bytes:
        return read_file(self.paths[index])

    def stamp(self, index: int) -> str | None:
        return file_stamp(self.paths[index])


class ArraySource(StoredSource):
    """Images in memory (uint8 arrays or PIL images), or their paths."""

    def __init__(
        self, images: Sequence[ImageLike] | np.ndarray, labels: ArrayLike, prefix: str = "image"
    ) -> None:
        numbers = np.asarray(labels)
        if numbers.shape != (len(images),):
            raise UserError(
                f"There are {len(images)} images and labels of shape {numbers.shape}. "
                "Give one label per image."
            )
        if numbers.size and (numbers.dtype.kind not in "iub" or numbers.min() < 0):
            raise UserError("Labels must be whole numbers, counted from 0.")
        super().__init__(numbers)
        self.images, self.prefix = images, prefix

    def name(self, index: int) -> str:
        image = self.images[index]
        return str(image) if isinstance(image, str | Path) else f"{self.prefix}[{index}]"

    def stored(self, index: int) -> ImageLike:
        image = self.images[index]
        return read_file(image) if isinstance(image, str | Path) else image

    def stamp(self, index: int) -> str | None:
        image = self.images[index]
        return file_stamp(image) if isinstance(image, str | Path) else None


class _View(StoredSource):
    """Images that other sources hold."""

    def origin(self, index: int) -> tuple[Source, int]:
        raise NotImplementedError

    def name(self, index: int) -> str:
        source, index = self.origin(index)
        return source.name(index)

    def stored(self, index: int) -> ImageLike:
        source, index = self.origin(index)
        return source.stored(index) if isinstance(source, StoredSource) else source[index][0]

    def stamp(self, index: int) -> str | None:
        source, index = self.origin(index)
        return source.stamp(index) if isinstance(source, StoredSource) else None


class Subset(_View):
    """Some images of a source, in the given order, with other labels if any are given."""

    def __init__(self, source: Source, indices: ArrayLike, labels: ArrayLike | None = None) -> None:
        self.source, self.indices = source, np.asarray(indices, np.int64)
        super().__init__(source.labels[self.indices] if labels is None else labels)

    def origin(self, index: int) -> tuple[Source, int]:
        return self.source, int(self.indices[index])


class InRange(Subset):
    """A source whose images of more than 8 bits have a stated black and white."""

    def __init__(self, source: Source, pixel_range: Sequence[float]) -> None:
        super().__init__(source, np.arange(len(source)))
        self._range = tuple(pixel_range)

    def stored(self, index: int) -> Image.Image:
        stored = super().stored(index)
        if isinstance(stored, bytes):
            return decode(stored, self.name(index), self._range)
        return as_image(stored, self._range)

    def stamp(self, index: int) -> str | None:
        return (stamp := super().stamp(index)) and f"{stamp}|{self._range}"


class Joined(_View):
    """One source after another."""

    def __init__(self, first: Source, second: Source) -> None:
        self.first, self.second = first, second
        super().__init__(np.concatenate([first.labels, second.labels]))

    def origin(self, index: int) -> tuple[Source, int]:
        index = range(len(self))[index]
        if index < len(self.first):
            return self.first, index
        return self.second, index - len(self.first)


@dataclasses.dataclass(frozen=True)
class Listing:
    """What a reader found, before any image is checked or any split is made up."""

    name: str
    classes: tuple[str, ...]
    splits: dict[str, StoredSource]  # Of train, val, test and trainval; or UNSPLIT alone.
    variant: str
    root: Path | None = None  # Saved splits name their images relative to this folder.
    official: bool = False
    # Classes that the training split does not know, and where each first appears.
    strays: dict[str, str] = dataclasses.field(default_factory=dict)
    groups: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # "" is in no group.
    group_name: str = ""  # What the images of one group share, such as a column.
    account: Inventory | None = None  # Of the user's own files.
    reading: Reading = dataclasses.field(default_factory=Reading)

    @property
    def is_own(self) -> bool:
        """Whether these are the user's own images, whose splits nobody has vouched for."""
        given = self.variant == "arrays" and not self.reading.first_edition
        return given or self.account is not None


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Checked images in their splits."""

    name: str
    classes: tuple[str, ...]
    splits: dict[str, Source]  # "train", and where they exist "val", "trainval" and "test".
    variant: str  # The form that the images came in; see docs/data.md.
    official: bool  # Whether these are a benchmark's own splits.
    fingerprint: str  # Of images, labels, splits and class names; not of paths or dates.
    split_record: dict[str, Any] | None = None  # Repeats a home-made split; fit for JSON.
    # For each split, a digest of each image.
    contents: dict[str, np.ndarray] = dataclasses.field(default_factory=dict, compare=False)
    # Each source that the splits are drawn from, with the `scan.FACTS` of its images.
    scanned: tuple[tuple[StoredSource, np.ndarray], ...] = dataclasses.field(
        default=(), compare=False
    )
    # For each split, the `groups.KIN` of each image. Only the user's own data has any.
    kin: dict[str, np.ndarray] = dataclasses.field(default_factory=dict, compare=False)
    group_name: str = ""
    reading: Reading = dataclasses.field(default_factory=Reading)  # With the near-copies found.
    warnings: int = 0  # How many were given about the files, the pixels and the labels.

    @property
    def sizes(self) -> dict[str, int]:
        return {name: len(split) for name, split in self.splits.items()}

    @property
    def mean_pixels(self) -> float:
        """Of an image as it is stored, which sets the time that decoding takes."""
        areas = [1.0 * facts["width"] * facts["height"] for _, facts in self.scanned]
        return float(np.concatenate(areas).mean())

    def groups(self, split: str) -> np.ndarray | None:
        """A number for each image. Images that share one are not independent."""
        return self.kin[split]["group"] if self.kin else None

    def train_and_val(self) -> Source:
        """All that may choose a setting. A `trainval` list of the user's can hold other images."""
        train = self.splits["train"]
        return Joined(train, self.splits["val"]) if "val" in self.splits else train
