"""A lossless copy of one task in one ZIP file, for machines without a network."""

import io
import json
import threading
import zipfile
from pathlib import Path

from tqdm import tqdm

from pib_jax import storage
from pib_jax.data.cache import file_stamp
from pib_jax.data.dataset import Dataset, Listing, StoredSource
from pib_jax.data.images import as_image
from pib_jax.errors import UserError

FORMAT_VERSION = 1
SUFFIX = ".pib.zip"
_INDEX = "dataset.json"


def packed_path(folder: Path, source: str) -> Path:
    """FGVC and HTA share their data sets, and so their copies."""
    benchmark, _, name = source.partition("/")
    return folder / f"{'vtab-' if benchmark == 'vtab' else ''}{name}{SUFFIX}"


def write_packed(dataset: Dataset, path: Path) -> None:
    """Image files go in byte for byte, and bare pixels as PNG."""
    splits = {s: dataset.source(rows) for s, rows in dataset.rows.items() if s != "trainval"}
    index = {
        "format_version": FORMAT_VERSION,
        "name": dataset.name,
        "variant": dataset.variant,
        "official": dataset.official,
        "classes": dataset.classes,
        "labels": {split: source.labels.tolist() for split, source in splits.items()},
    }
    with storage.atomic_path(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        archive.writestr(_INDEX, json.dumps(index))
        for split, source in splits.items():
            for number in tqdm(range(len(source)), f"Copying {split}", disable=None, leave=False):
                stored = source.stored(number)
                if not isinstance(stored, bytes):
                    as_image(stored).save(buffer := io.BytesIO(), "PNG")
                    stored = buffer.getvalue()
                archive.writestr(f"{split}/{number}", stored)


class _PackedSource(StoredSource):
    def __init__(self, archive: zipfile.ZipFile, labels: dict[str, list[int]]) -> None:
        super().__init__([label for split in labels.values() for label in split])
        self.names = [f"{split}/{n}" for split in labels for n in range(len(labels[split]))]
        self._archive, self._lock = archive, threading.Lock()
        self._stamp = file_stamp(str(archive.filename))

    def name(self, index: int) -> str:
        return self.names[index]

    def stamp(self, index: int) -> str:
        return f"{self._stamp}|{self.name(index)}"

    def stored(self, index: int) -> bytes:
        try:
            with self._lock:
                return self._archive.read(self.name(index))
        except (zipfile.BadZipFile, KeyError, EOFError):
            raise _damaged(self._archive.filename) from None


def _damaged(path: object) -> UserError:
    return UserError(f"{path} is damaged or cut short. Copy it again.")


def read_packed(path: Path) -> Listing:
    try:
        archive = zipfile.ZipFile(path)
        index = json.loads(archive.read(_INDEX))
        storage.check_format(path, index, FORMAT_VERSION)
        images = _PackedSource(archive, index["labels"])
        splits = [name.partition("/")[0] for name in images.names]
        about = index["name"], tuple(index["classes"]), index["variant"]
        return Listing(*about, images, images.table(splits), path, official=index["official"])
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except (zipfile.BadZipFile, KeyError, ValueError):
        raise _damaged(path) from None
