"""A run's `images.parquet`: the table of the images that it read. Imports no JAX.

It opens in pandas, Polars or DuckDB. Later commands take the labels, splits and groups from it, and
check each image against its digest, so files may be moved or renamed.

- `path`: the file, relative to the data's folder; or a record's name, such as `train[7]`.
  `path_bytes` has the exact path, and `column` the Parquet column that holds the image.
- `label`, `label_id`: the class's name and number. For other targets, the labels or the number as
  text, and the image's stratum.
- `split`: `train`, `val` or `test` in this run, or null if `data.shots` left the image out.
- `given_split`, `base_split`: the split that the source gave (`all` if none), and that before
  folds, shots or a refit pooled it.
- `trainval`: whether `data.train_split=trainval` trains on it.
- `group`, `copy`: numbers that it shares with its group, and with its near-copies.
- `fold`: the fold that scores it, or null.
- `digest`: half of a SHA-256, of a JPEG's bytes or of any other image's pixels.

The metadata under `pib_jax` has the `format_version`, the classes and the rule of a drawn split.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pib_jax.data import reopen
from pib_jax.data.balance import is_benchmark
from pib_jax.data.checks.scan import scan_listing
from pib_jax.data.dataset import ArraySource, Dataset, Listing
from pib_jax.data.reading import Reading
from pib_jax.data.splits import EarlierSplit, divisible
from pib_jax.data.table import FOLDS, new_table
from pib_jax.errors import UserError
from pib_jax.storage import atomic_path, check_format
from pib_jax.store.migrations.images import HELD_OUT, OlderImages
from pib_jax.store.migrations.pixels import with_former_digests
from pib_jax.store.result import Inputs

FORMAT_VERSION = 3  # Of the columns, and of the fields of `Dataset` in the metadata.
_AS_THEY_ARE = ("group", "copy", "base_split", "given_split", "trainval", "column")


class RunImages:
    def __init__(self, run: Path) -> None:
        self.path, self._older = run / "images.parquet", OlderImages(run)

    def split(self) -> EarlierSplit:
        if not self.path.is_file():
            return self._older.split()
        dataset, about = self._read()
        table, inherited = dataset.table, np.frombuffer(bytes.fromhex(about["seen_before"]), "S16")
        apart = ("test",) if about["train_split"] == "trainval" else ("val", "test")
        held_out = table[np.isin(table["split"], apart)][["digest", "split"]].tolist()
        drawn = table[divisible(table) & bool(dataset.drawn)][["path", "base_split"]].tolist()
        seen = np.union1d(_seen(dataset), inherited)
        learnt = table[np.isin(table["split"], ("train", "val"))]
        folds = learnt["fold"].tolist() if dataset.folds else [-1] * len(learnt)
        keys = [*learnt["digest"].tolist(), *learnt["path"]]
        fold_of = dict(zip(keys, folds * 2, strict=True))
        return EarlierSplit(seen, np.array(held_out, HELD_OUT), dict(drawn), dataset.folds, fold_of)

    def folded(self) -> np.ndarray:
        """The rows that cross-validation scored, in the order of its predictions."""
        return self._read()[0].rows[FOLDS]

    def exist(self) -> bool:
        """Whether the run has any record of its images."""
        return self.path.is_file() or bool(len(self.seen()))

    def seen(self) -> np.ndarray:
        """Digests of the images that the run, or one that it started from, learnt from."""
        return self.split().seen

    def held_out(self) -> np.ndarray:
        """The `content` digest and `split` of each validation and test image, if they are known."""
        return self.split().held_out

    def trained_on(self) -> np.ndarray:
        """Those of `seen` that did more than validate."""
        held = self.held_out()
        only_val = held["content"][held["split"] == b"val"]
        if self.path.is_file():
            only_val = np.setdiff1d(only_val, self._read()[0].contents["train"])
        return np.setdiff1d(self.seen(), only_val)

    def count_seen(self, digests: np.ndarray) -> int:
        return int(np.isin(digests, self.seen()).sum())

    def class_sizes(self, classes: int) -> np.ndarray:
        """In the training split. Without a table, the classes count as equal."""
        if not self.path.is_file():
            return np.ones(classes, int)
        return np.bincount(self._read()[0].rows["train"]["label"], minlength=classes)

    def are_own(self) -> bool:
        """Whether they are no benchmark's, as far as is known."""
        return not (self.path.is_file() and is_benchmark(self._read()[0]))

    def in_place(self, source: Path, workers: int) -> Dataset | None:
        """The files that still lie where the run had them, whether or not they have changed."""
        if not self.path.is_file():
            return None
        stored, _ = self._read()
        listing = reopen.at_stored_paths(stored, source, Reading(pixel_range=stored.pixel_range))
        listing = with_former_digests(scan_listing(listing, workers)[0], stored.table["digest"])
        return Dataset.of(listing, np.full(len(listing.table), "train"), None)

    def open(
        self,
        known: Inputs,
        source: Path,
        how: Reading,
        read: Callable[[], Listing],
        workers: int,
        growth: reopen.Growth = reopen.Growth.NONE,
        skips_unreadable: bool = False,
    ) -> Dataset:
        """The run's data. `read` is asked only for a container, or if the files have changed."""
        if not self.path.is_file():
            return self._older.rebuild(known, source, how, read, workers, growth)
        stored, _ = self._read()
        if stored.fingerprint != known["data"]["fingerprint"]:
            raise UserError(f"{self.path} is damaged, or is another run's. Copy it again.")

        def listing() -> Listing:
            return self._older.listing(known, source, how) or read()

        return reopen.find(
            stored, source, how, listing, workers, growth, skips_unreadable, with_former_digests
        )

    def write(self, dataset: Dataset, train_split: str, earlier: np.ndarray) -> None:
        """`earlier` are the digests that the starting weights have seen."""
        earlier = np.union1d(earlier, self._older.split().seen)
        if self.path.exists():
            self._read()  # A kill may have left our own. Any other file is refused.
        table, paths = dataset.table, dataset.relative_paths(dataset.table)
        columns = {
            "path": list(map(_printable, paths)),
            "label": list(map(_printable, dataset.answers(table))),
            "split": pa.array(table["split"], mask=table["split"] == ""),
            "fold": pa.array(table["fold"], mask=table["fold"] < 0),
            **{name: table[name].tolist() for name in _AS_THEY_ARE},
            "label_id": table["label"],
            "digest": [one.ljust(16, b"\0").hex() for one in table["digest"].tolist()],
            "path_bytes": [path.encode(errors="surrogatepass") for path in paths],
        }
        about = {
            "format_version": FORMAT_VERSION,
            "dataset": msgspec.to_builtins(dataset, enc_hook=lambda _: None),
            "train_split": train_split,
            "seen_before": np.setdiff1d(earlier, _seen(dataset)).tobytes().hex(),
        }
        file = pa.table(columns, metadata={"pib_jax": json.dumps(about)})
        with atomic_path(self.path) as scratch, scratch.open("wb") as output:
            pq.write_table(file, output, write_page_checksum=True)

    def _read(self) -> tuple[Dataset, dict[str, Any]]:
        """The data set without its images, and the file's metadata."""
        try:
            content = pa.BufferReader(self.path.read_bytes())
            file = pq.ParquetFile(content, page_checksum_verification=True).read()
            about, stored = json.loads(file.schema.metadata[b"pib_jax"]), file.to_pydict()
            check_format(self.path, about, FORMAT_VERSION)
            table = new_table(
                [path.decode(errors="surrogatepass") for path in stored["path_bytes"]],
                label=stored["label_id"],
                answer=stored["label"] if about["dataset"].get("outputs") else "",
                split=[split or "" for split in stored["split"]],
                fold=[-1 if fold is None else fold for fold in stored["fold"]],
                digest=list(map(bytes.fromhex, stored["digest"])),
                **{name: stored[name] for name in _AS_THEY_ARE},
            )
            fields = about["dataset"] | {"table": table, "images": ArraySource([], [])}
            return msgspec.convert(fields, Dataset), about
        except (pa.ArrowException, OSError, KeyError, TypeError, ValueError):
            raise UserError(
                f"{self.path} is damaged, or pib_jax did not write it. Copy it again, or train in "
                "a new --workdir."
            ) from None


def _seen(dataset: Dataset) -> np.ndarray:
    table = dataset.table
    return table["digest"][np.isin(table["split"], ("train", "val")) | table["trainval"]]


def _printable(text: str) -> str:
    """Parquet's text is UTF-8, which a file's name need not be."""
    return text.encode(errors="backslashreplace").decode()
