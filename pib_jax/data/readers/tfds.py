"""Reads data sets that TensorFlow Datasets (TFDS) has built, without TensorFlow."""

import collections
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
from pib_jax.data.dataset import Listing, StoredSource
from pib_jax.data.images import decode
from pib_jax.data.readers.records import Shard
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
    """A slice of a built data set for each split, such as `train[:800]`, in the stored order.

    Its labels are a feature, unless a `task` has a rule for them, which `label` then names.
    """

    def __init__(
        self,
        info: Any,
        slices: dict[str, str],
        image: str = "image",
        label: str = "label",
        task: VtabTask | None = None,
    ) -> None:
        self._image_key, self._binary_pixels = image, bool(task and task.binary_pixels)
        rows = {split: _locate_records(info, text) for split, text in slices.items()}
        self._rows = [row for split in rows for row in rows[split]]
        self.splits = [split for split in rows for _ in rows[split]]
        stamps = dict.fromkeys(str(shard.stamp) for shard, _, _ in self._rows)
        self._identity = "|".join([str(_RULES_VERSION), *slices.values(), *stamps])
        rule = task and task.rule
        super().__init__(self.column(label, rule or (lambda record: int(record(label)[0]))))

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
        return self._rows[index][2]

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


def _locate_records(info: Any, expression: str) -> list[tuple[Shard, int, str]]:
    """The shard, the row in it and a name such as `train[7]`, for each record of a slice."""
    split = expression.partition("[")[0]
    try:
        whole = info.splits[split].file_instructions
        pieces = info.splits[expression].file_instructions
    except (KeyError, ValueError, AssertionError):
        sizes = ", ".join(f"{name} {one.num_examples:,}" for name, one in info.splits.items())
        raise UserError(
            f"{info.data_dir} has no {expression}; it holds {sizes}. "
            "Delete it and run `pib prepare` on the whole download."
        ) from None
    offsets = np.cumsum([0] + [piece.examples_in_shard for piece in whole]).tolist()
    starts = {piece.filename: start for piece, start in zip(whole, offsets, strict=False)}
    rows = []
    for piece in pieces:
        shard = Shard(Path(piece.filename), piece.examples_in_shard)
        taken = range(piece.skip, piece.skip + piece.take)
        rows += [(shard, row, f"{split}[{starts[piece.filename] + row}]") for row in taken]
    return rows


def vtab_source(info: Any, name: str, slices: dict[str, str]) -> RecordSource:
    return RecordSource(info, slices, "image", name if VTAB[name].rule else "label", VTAB[name])


def read_vtab(directory: Path, name: str) -> Listing:
    task, info = VTAB[name], read_info(directory)
    if not task.builder.endswith(f":{directory.name}"):
        logging.getLogger(__name__).info("Using %s in place of %s.", directory, task.builder)
    images = vtab_source(info, name, task.slices)
    classes = map(str, range(task.num_classes)) if task.rule else info.features["label"].names
    table = images.table(images.splits)
    return Listing(name, tuple(classes), "tfds", images, table, directory, official=True)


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
    slices: dict[str, str] = {}
    for name in info.splits:
        split = split_name(name) if len(info.splits) > 1 else UNSPLIT
        if split is None or slices.setdefault(split, name) != name:
            logging.getLogger(__name__).info("Leaving out the %s split of %s.", name, source)
    images, classes = RecordSource(info, slices, image, label), tuple(info.features[label].names)
    table, withheld = images.table(images.splits), images.labels < 0  # TFDS marks them with -1.
    for split, count in collections.Counter(table["given_split"][withheld]).items():
        logging.getLogger(__name__).warning(
            "Leaving out %d %s images of %s that have no label.", count, slices[split], source
        )
    return Listing(source, classes, "tfds", images, table[~withheld], directory, official=True)
