"""Reads data sets that TensorFlow Datasets (TFDS) has built, without TensorFlow."""

import contextlib
import functools
import io
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from pib_jax.data.benchmarks.tasks import VTAB, Features, VtabTask
from pib_jax.data.cache import cached
from pib_jax.data.dataset import Listing, StoredSource, Subset
from pib_jax.data.images import decode
from pib_jax.data.readers.records import Shard, open_shard
from pib_jax.data.readers.text import split_name
from pib_jax.data.table import UNSPLIT
from pib_jax.errors import UserError
from pib_jax.quiet import muted
from pib_jax.storage import local_path

_RULES_VERSION = 1  # Raise it when a label rule changes, because labels are remembered.
# Older builds that published results used; TFDS can read them but no longer make them.
_OLDER = {"oxford_iiit_pet": "3"}


def data_dir(root: str) -> Path:
    """`root`, or the folder that TFDS itself uses."""
    chosen = root or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    return local_path(chosen, "data.root" if root else "$TFDS_DATA_DIR").absolute()


def is_build(folder: Path) -> bool:
    return (folder / "dataset_info.json").is_file() and (folder / "features.json").is_file()


def find_built(folder: Path, builder: str, *, exact: bool = False) -> Path | None:
    """The pinned version's directory, or unless `exact` the newest that holds the same records."""
    name, _, pinned = builder.partition(":")
    built = {
        tuple(map(int, path.parent.name.split("."))): path.parent
        for path in (folder / name).glob("*/dataset_info.json")
        if re.fullmatch(r"\d+\.\d+\.\d+", path.parent.name)
    }
    if exact and pinned:
        return next((path for path in built.values() if path.name == pinned), None)
    # TFDS raises the major version whenever records or their order change.
    majors = (pinned.partition(".")[0], _OLDER.get(name))
    usable = [p for v, p in sorted(built.items()) if not pinned or str(v[0]) in majors]
    return next((path for path in usable if path.name == pinned), usable[-1] if usable else None)


@contextlib.contextmanager
def offline_tfds() -> Iterator[Any]:
    """TFDS, kept quiet and away from Google's cloud and community registries within the block."""
    wanted = {"NO_GCE_CHECK": "true", "TF_CPP_MIN_LOG_LEVEL": "2"}
    with contextlib.ExitStack() as undo:
        for name in (*wanted, "LD_LIBRARY_PATH"):  # TFDS imports OpenCV, which changes the last.
            if name in os.environ:
                undo.callback(os.environ.update, {name: os.environ[name]})
            else:
                undo.callback(os.environ.pop, name, None)
        os.environ.update({name: os.environ.get(name, value) for name, value in wanted.items()})
        undo.enter_context(muted("urllib3.connectionpool"))  # It logs a line per retry.
        import tensorflow_datasets as tfds
        from tensorflow_datasets.core import visibility
        from tensorflow_datasets.core.utils import gcs_utils

        undo.enter_context(
            tfds.core.utils.temporary_assignment(gcs_utils, "_is_gcs_disabled", True)
        )
        undo.enter_context(visibility.set_availables_tmp([visibility.DatasetType.TFDS_PUBLIC]))
        yield tfds


def read_info(directory: Path) -> Any:
    """The `DatasetInfo` of a built data set."""
    with offline_tfds() as tfds:
        try:
            return tfds.builder_from_directory(directory).info
        except Exception as error:  # TFDS raises many kinds for incomplete metadata.
            raise UserError(
                f"TFDS cannot read {directory} ({str(error).strip().splitlines()[0]}). "
                "Copy it again, or delete it and run `pib prepare`."
            ) from None


class RecordSource(StoredSource):
    """A slice of a built data set, such as `train[:800]`, in TFDS's stored order."""

    def __init__(
        self,
        info: Any,
        expression: str,
        rule: Callable[[Features], int],
        rule_name: str,
        image_key: str = "image",
        binary_pixels: bool = False,
    ) -> None:
        self._image_key, self._binary_pixels = image_key, binary_pixels
        self._split = expression.partition("[")[0]
        self._rows = _locate_records(info, expression)
        stamps = dict.fromkeys(str(shard.stamp) for shard, _, _ in self._rows)
        self._identity = "|".join([str(_RULES_VERSION), expression, *stamps])
        super().__init__(self.column(rule_name, rule))

    def column(self, name: str, rule: Callable[[Features], Any]) -> np.ndarray:
        """One value per record. It takes a pass over the slice, so it is remembered by name."""

        def read() -> np.ndarray:
            rows = tqdm(
                range(len(self._rows)), "Reading records", disable=None, leave=False, delay=1
            )
            return np.array([rule(functools.partial(_values, self._record(i))) for i in rows])

        try:
            return cached(f"{name}|{self._identity}", read)
        except (IndexError, ValueError):
            raise self._rows[0][0].damaged(f"has a record without {name}") from None

    def name(self, index: int) -> str:
        return f"{self._split}[{self._rows[index][2]}]"

    def stamp(self, index: int) -> str:
        shard, row, _ = self._rows[index]
        return f"{shard.stamp}|{row}|{self._image_key}|{self._binary_pixels}"

    def stored(self, index: int) -> bytes:
        data = b"".join(_values(self._record(index), self._image_key))
        if not self._binary_pixels:
            return data
        buffer = io.BytesIO()
        ones = np.asarray(decode(data, self.name(index)))[..., 0] > 0
        Image.fromarray(ones).save(buffer, "PNG")
        return buffer.getvalue()

    def _record(self, index: int) -> Any:
        from google.protobuf.message import DecodeError
        from tensorflow_datasets.proto import tf_example_generated_pb2 as examples

        shard, row, _ = self._rows[index]
        try:
            return examples.Example.FromString(shard.read(row)).features.feature
        except DecodeError:
            raise shard.damaged() from None


def _values(record: Any, key: str) -> Sequence[Any]:
    kind = record[key].WhichOneof("kind")
    return getattr(record[key], kind).value if kind else ()


def _locate_records(info: Any, expression: str) -> list[tuple[Shard, int, int]]:
    """The shard, the row in it and the position in the split, for each record of a slice."""
    try:
        whole = info.splits[expression.partition("[")[0]].file_instructions
        pieces = info.splits[expression].file_instructions
    except (KeyError, ValueError, AssertionError):
        sizes = ", ".join(f"{name} {split.num_examples:,}" for name, split in info.splits.items())
        raise UserError(
            f"{info.data_dir} has no {expression}; it holds {sizes}. "
            "Delete it and run `pib prepare` on the whole download."
        ) from None
    offsets = np.cumsum([0] + [piece.examples_in_shard for piece in whole]).tolist()
    starts = {piece.filename: start for piece, start in zip(whole, offsets, strict=False)}
    rows = []
    for piece in pieces:
        shard = open_shard(Path(piece.filename), piece.examples_in_shard)
        taken = range(piece.skip, piece.skip + piece.take)
        rows += [(shard, row, starts[piece.filename] + row) for row in taken]
    return rows


def labelled(
    info: Any, expression: str, image: str = "image", label: str = "label"
) -> RecordSource:
    """A slice whose labels are one of its features."""
    return RecordSource(info, expression, lambda record: int(record(label)[0]), label, image)


def class_names(info: Any, label: str = "label") -> tuple[str, ...]:
    return tuple(info.features[label].names)


def vtab_source(info: Any, name: str, expression: str) -> RecordSource:
    """A slice under a VTAB task's label rule and pixel scale."""
    task: VtabTask = VTAB[name]
    if task.rule is None:
        return labelled(info, expression)
    return RecordSource(info, expression, task.rule, name, binary_pixels=task.binary_pixels)


def read_vtab(directory: Path, name: str) -> Listing:
    task, info = VTAB[name], read_info(directory)
    if not task.builder.endswith(f":{directory.name}"):
        logging.getLogger(__name__).info("Using %s in place of %s.", directory, task.builder)
    splits = {split: vtab_source(info, name, text) for split, text in task.slices.items()}
    classes = tuple(map(str, range(task.num_classes))) if task.rule else class_names(info)
    return Listing.of_splits(f"vtab/{name}", classes, "tfds", splits, root=directory, official=True)


def classification_keys(info: Any, source: str) -> tuple[str, str]:
    """The features that hold the image and its class."""
    with offline_tfds() as tfds:
        kinds = tfds.features
    features = dict(info.features.items()) if isinstance(info.features, kinds.FeaturesDict) else {}
    supervised = [key for key in info.supervised_keys or () if isinstance(key, str)]
    keys = []
    for kind, usual in ((kinds.Image, "image"), (kinds.ClassLabel, "label")):
        fit = [key for key, feature in features.items() if isinstance(feature, kind)]
        fit = [key for key in fit if key in supervised] or ([usual] if usual in fit else fit)
        if len(fit) != 1:
            raise UserError(
                f"{source} is not an image classification set with one image and one class label "
                f"per record. Its features are: {', '.join(features)}."
            )
        keys += fit
    return keys[0], keys[1]


def read_any(directory: Path, source: str) -> Listing:
    """Any image classification set. A lone split counts as unsplit."""
    info = read_info(directory)
    image, label = classification_keys(info, source)
    wanted = {name: split_name(name) for name in info.splits}
    if len(wanted) == 1:
        wanted = dict.fromkeys(wanted, UNSPLIT)
    splits: dict[str, StoredSource] = {}
    for name, split in wanted.items():
        if split is None or split in splits:
            logging.getLogger(__name__).info("Leaving out the %s split of %s.", name, source)
            continue
        records = labelled(info, name, image, label)
        known = np.flatnonzero(records.labels >= 0)  # TFDS marks a withheld label with -1.
        if len(known) < len(records):
            logging.getLogger(__name__).warning(
                "Leaving out %d %s images of %s that have no label.",
                *(len(records) - len(known), name, source),
            )
        splits[split] = Subset(records, known)
    classes = class_names(info, label)
    return Listing.of_splits(source, classes, "tfds", splits, root=directory, official=True)
