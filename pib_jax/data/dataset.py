"""Labelled images with random access, and the data set that holds them with their table."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from pib_jax.data import table as tables
from pib_jax.data.cache import file_stamp
from pib_jax.data.images import ImageLike, as_image, read_file, unconverted
from pib_jax.data.readers.inventory import Inventory
from pib_jax.data.reading import CLASS, Reading
from pib_jax.data.splits import SplitRule
from pib_jax.errors import UserError


class Source(Protocol):
    """Labelled images. The labels are at hand, so sampling decodes nothing."""

    labels: np.ndarray  # int32 [n]

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> tuple[Image.Image, int]: ...

    def name(self, index: int) -> str:
        """The image's path or record id."""


class StoredSource:
    """The base of the built-in sources, which can also hand out an image as it is stored."""

    uses_profiles = True  # A benchmark's published scores are of its pixels without them.

    answers: np.ndarray | None = None  # The table's column, if `labels` are only strata.

    def __init__(self, labels: ArrayLike) -> None:
        self.labels = np.ascontiguousarray(labels, np.int32)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        image = as_image(self.stored(index), name=self.name(index))
        return image if self.uses_profiles else unconverted(image), int(self.labels[index])

    def name(self, index: int) -> str:
        raise NotImplementedError

    def stored(self, index: int) -> ImageLike:
        """The bytes of the image file, or the pixels where there is no file."""
        raise NotImplementedError

    def stamp(self, index: int) -> str | None:
        """Cheap text that changes whenever the image may have; None if there is no such text."""
        return None

    def table(self, splits: ArrayLike) -> np.ndarray:
        """A row for each image, with the split that it was given."""
        paths = [self.name(index) for index in range(len(self))]
        return tables.new_table(paths, label=self.labels, given_split=splits)


class ArraySource(StoredSource):
    """Image files by their paths, or images in memory (uint8 arrays or PIL images)."""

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


class Subset(StoredSource):
    """Some images of a source, in the given order, with other labels if any are given."""

    def __init__(self, source: Source, indices: ArrayLike, labels: ArrayLike | None = None) -> None:
        self.source, self.indices = source, np.array(indices, np.int64)
        super().__init__(source.labels[self.indices] if labels is None else labels)
        self.uses_profiles = not isinstance(source, StoredSource) or source.uses_profiles
        if isinstance(source, StoredSource) and source.answers is not None:
            self.answers = source.answers[self.indices]

    def name(self, index: int) -> str:
        return self.source.name(int(self.indices[index]))

    def stored(self, index: int) -> ImageLike:
        source, index = self.source, int(self.indices[index])
        return source.stored(index) if isinstance(source, StoredSource) else source[index][0]

    def stamp(self, index: int) -> str | None:
        source, index = self.source, int(self.indices[index])
        return source.stamp(index) if isinstance(source, StoredSource) else None


class Part(Subset):
    """Some images of a source, for which loaders use the pixels that they keep of the whole."""


class InRange(Subset):
    """A source whose images of more than 8 bits have a stated black and white."""

    def __init__(self, source: Source, pixel_range: Sequence[float]) -> None:
        super().__init__(source, np.arange(len(source)))
        self._range = tuple(pixel_range)

    def stored(self, index: int) -> Image.Image:
        return as_image(super().stored(index), self._range, self.name(index))

    def stamp(self, index: int) -> str | None:
        return (stamp := super().stamp(index)) and f"{stamp}|{self._range}"


@dataclasses.dataclass(frozen=True, eq=False)
class _Images:
    """A source of images, and a table with a row for each."""

    name: str
    classes: tuple[str, ...]
    variant: str  # The form that the images came in, such as `tfds` or `folders`.
    images: StoredSource
    table: np.ndarray  # Of `table.ROW`.
    root: Path | None = None  # A stored table names its images relative to this folder.
    official: bool = False  # Whether these are a benchmark's own splits.
    group_name: str = ""  # What the images of one given group share, such as a column.
    form: str = CLASS  # Of its labels.
    # The names in its sets, or the name of its number. `classes` are then strata: coarse kinds
    # of image, which splits keep in proportion and checks compare.
    outputs: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        """Of what a model of it predicts."""
        return self.outputs or self.classes

    def answers(self, rows: np.ndarray) -> list[str]:
        """Each row's label, as a table would give it."""
        return [text or self.classes[label] for text, label in rows[["answer", "label"]].tolist()]

    def source(self, rows: np.ndarray) -> StoredSource:
        """The images of some rows of the table."""
        source = Subset(self.images, rows["record"], rows["label"])
        source.answers = rows["answer"].copy() if self.outputs else None
        return source

    def relative_paths(self, rows: np.ndarray) -> list[str]:
        return [path.removeprefix(f"{self.root}{os.sep}") for path in rows["path"]]


@dataclasses.dataclass(frozen=True, eq=False)
class Listing(_Images):
    """What a reader found, before any image is checked or any split is drawn."""

    # Classes that the training split lacks, and where each first appears.
    not_in_train: dict[str, str] = dataclasses.field(default_factory=dict)
    inventory: Inventory | None = None  # Of the user's own files.
    reading: Reading = dataclasses.field(default_factory=Reading)
    inferred: tuple[str, ...] = ()  # What the images of the groups that nobody declared share.
    label_column: str = ""  # Its header.
    by_columns: bool = False  # Whether each of several labels has a column of its own.
    hard_cases: frozenset[str] = frozenset()  # Paths of images that would bias a score.

    @property
    def is_own(self) -> bool:
        """Whether these are the user's own images, whose splits nobody has vouched for."""
        return self.variant == "arrays" or self.inventory is not None

    def with_given_groups(self, groups: Any, name: str) -> "Listing":
        table = tables.with_columns(self.table, given_group=groups)
        return dataclasses.replace(self, table=table, group_name=name)


@dataclasses.dataclass(frozen=True)
class SourceFiles:
    """The user's files as a reader met them. Paths start from the source, or from its folder."""

    root: str
    label_files: list[str]
    digest: str  # Of the names of all files, what the label files hold, and the columns asked for.
    groups: str = ""  # A digest of which images share a group or a cell. Empty if it was not taken.
    unlisted: dict[str, int] | None = None  # By folder, how many images its tables left out.


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset(_Images):
    """Checked images in their splits. A run stores every field but `images` and `root`."""

    is_own: bool = False
    drawn: SplitRule | None = None  # If a split was missing.
    resampling: tuple[int, ...] = ()  # The folds, shots and seed that `split` follows from.
    folds: int = 0  # Of cross-validation. There is then no validation split.
    files: SourceFiles | None = None
    warnings: int = 0  # How many were given about the files, the pixels and the labels.
    grouping: str = ""  # A sentence: what was kept in one split, and why.
    cautions: tuple[str, ...] = ()  # Sentences that must stand beside any score on this data.
    pixel_range: tuple[float, ...] = ()  # As it was given or found.

    @staticmethod
    def of(listing: Listing, splits: np.ndarray, drawn: SplitRule | None) -> "Dataset":
        """From a scanned listing, and the split of each row."""
        shared = {field.name: getattr(listing, field.name) for field in dataclasses.fields(_Images)}
        shared["table"] = tables.in_splits(listing.table, splits)
        shared["official"] &= drawn is None
        shared["group_name"] = " or ".join(filter(None, [listing.group_name, *listing.inferred]))
        pixel_range = listing.reading.pixel_range
        return Dataset(**shared, is_own=listing.is_own, drawn=drawn, pixel_range=pixel_range)

    def with_columns(self, **columns: Any) -> "Dataset":
        table = tables.with_columns(self.table, **columns)
        return dataclasses.replace(self, table=table, official=False)

    @functools.cached_property
    def rows(self) -> dict[str, np.ndarray]:
        """Of "train", and where they exist of "val", "test", "trainval" and "folds"."""
        folded = {tables.FOLDS: self.table[self.table["fold"] >= 0]} if self.folds else {}
        return tables.by_split(self.table) | folded

    @property
    def validation(self) -> str:
        """The split that chooses the model and its thresholds, if the data set has it."""
        return tables.FOLDS if self.folds else "val"

    @functools.cached_property
    def splits(self) -> dict[str, Source]:
        return {split: self.source(rows) for split, rows in self.rows.items()}

    @functools.cached_property
    def fingerprint(self) -> str:
        return tables.fingerprint(self.classes, self.table)

    @property
    def sizes(self) -> dict[str, int]:
        return {split: len(rows) for split, rows in self.rows.items() if split != tables.FOLDS}

    @property
    def contents(self) -> dict[str, np.ndarray]:
        """For each split, the digest of each image."""
        return {split: rows["digest"].copy() for split, rows in self.rows.items()}

    @property
    def mean_pixels(self) -> float:
        """Of an image as it is stored, which sets the time that decoding takes."""
        return float(np.mean(1.0 * self.table["width"] * self.table["height"]))

    def groups(self, split: str) -> np.ndarray | None:
        """A number for each image. Images that share one are not independent."""
        return self.rows[split]["group"].copy() if self.is_own else None

    def train_and_val(self) -> np.ndarray:
        """The rows that may choose a setting. A `trainval` list can hold other images."""
        return np.concatenate(
            [self.rows[split] for split in ("train", "val") if split in self.rows]
        )
