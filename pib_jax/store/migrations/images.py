"""Runs without `images.parquet`. Their table is made again from the data, and nothing is written.

They kept digests without labels, and the names in a drawn split. Release 1 has no `reading.json`
and no `held_out_images.npy`, and knew neither groups nor near-copies.
"""

import collections
import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, TypedDict

import msgspec
import numpy as np
import pyarrow.parquet as pq

from pib_jax.data import reopen
from pib_jax.data.checks import groups
from pib_jax.data.checks.scan import scan_listing
from pib_jax.data.dataset import Dataset, Listing
from pib_jax.data.decoder import COMMON_FORMATS
from pib_jax.data.reading import Reading, collecting_remarks
from pib_jax.data.splits import EarlierSplit, SplitRule, divisible
from pib_jax.data.table import UNSPLIT
from pib_jax.errors import UserError
from pib_jax.storage import Record, read_record
from pib_jax.store.migrations import readers_v1
from pib_jax.store.migrations.pixels import with_former_digests
from pib_jax.store.result import Inputs

HELD_OUT = np.dtype([("content", "S16"), ("split", "S4")])
_REMEDY = "Copy it again, or train in a new --workdir."


class _SplitRecord(TypedDict):
    seed: int
    val_fraction: float
    test_fraction: float
    splits: dict[Literal["train", "val", "test"], list[str]]


class _ReadingRecord(TypedDict):
    edition: int
    near_copies: list[list[Annotated[str, msgspec.Meta(pattern="^([0-9a-f]{2})*$")]]] | None


class OlderImages:
    def __init__(self, run: Path) -> None:
        self._run, self._seen = run, run / "seen_images.npy"

    def split(self) -> EarlierSplit:
        saved = self._record("split.json", _SplitRecord)
        places = {n: s for s, names in saved["splits"].items() for n in names} if saved else {}
        held_out = _load(self._run / "held_out_images.npy", HELD_OUT)
        return EarlierSplit(_load(self._seen, np.dtype("S16")), held_out, {**places})

    def listing(self, known: Inputs, source: Path, how: Reading) -> Listing | None:
        """As the run's own release read its data, if today's readers might not."""
        if (table := self._run / "images.parquet").exists() and not self._seen.exists():
            # Until the groups had a digest, a manifest's every row was used. The images of class
            # folders are found by their paths.
            files = json.loads(pq.read_schema(table).metadata[b"pib_jax"])["dataset"]["files"]
            if known["data"]["variant"] != "manifest" or not files or "groups" in files:
                return None
            return readers_v1.read(source, known, (), how, first=False)
        return readers_v1.read(source, known, self.split().by_name, how, self._is_first())

    def rebuild(
        self,
        known: Inputs,
        source: Path,
        how: Reading,
        read: Callable[[], Listing],
        workers: int,
        growth: reopen.Growth = reopen.Growth.UNSPLIT,
    ) -> Dataset:
        with collecting_remarks() as remarks:
            listing = self.listing(known, source, how) or read()
            reopen.require_classes(known["classes"], listing.classes)
            files = reopen.source_files(source, listing)
            listing = with_former_digests(scan_listing(listing, workers)[0])
            if own := listing.is_own and not self._is_first():
                listing = groups.with_groups(listing, _small_sets(listing, self._near_copies()))
        dataset, about = self._divided(listing), known["data"]
        if dataset.fingerprint != about["fingerprint"]:
            # Folds, shots and a refit change the sizes of the other splits.
            if tested := about["images"].get("test"):
                reopen.require_sizes({"test": tested}, {"test": dataset.sizes.get("test", 0)})
            raise reopen.DataChangedError("some images or labels have been replaced")
        paths = listing.table["path"][self._decodable(listing)]
        growth.admit(sorted(set(paths) - set(dataset.table["path"])))
        return dataclasses.replace(
            dataset, official=about["official"], is_own=own, files=files, warnings=len(remarks)
        )

    def _divided(self, listing: Listing) -> Dataset:
        splits, pool = listing.table["given_split"].copy(), divisible(listing.table)
        if saved := self._record("split.json", _SplitRecord):
            places, names = self.split().by_name, listing.relative_paths(listing.table[pool])
            reopen.require_present(list(places), names)
            splits[pool] = [places.get(name, "") for name in names]
        elif UNSPLIT in splits:
            raise UserError(f"{self._run} has no images.parquet. {_REMEDY}")
        splits[~self._decodable(listing)] = ""
        return Dataset.of(listing, splits, msgspec.convert(saved, SplitRule | None))

    def _decodable(self, listing: Listing) -> np.ndarray:
        """What release 1 could not decode, it went without."""
        formats = np.array(["", "MPO", *COMMON_FORMATS], "S")
        return np.isin(listing.table["format"], formats) | (not self._is_first())

    def _is_first(self) -> bool:
        record = self._record("reading.json", _ReadingRecord)
        return record is None or record["edition"] == 1

    def _near_copies(self) -> dict[bytes, int]:
        record = self._record("reading.json", _ReadingRecord)
        copies = enumerate((record and record["near_copies"]) or ())
        return {bytes.fromhex(one): number for number, same in copies for one in same}

    def _record(self, name: str, kind: type[Record]) -> Record | None:
        path = self._run / name
        return read_record(path, kind, 1, _REMEDY) if path.is_file() else None


def _small_sets(listing: Listing, near: dict[bytes, int]) -> dict[bytes, int]:
    """Near-copies that made up most of a class were not kept together."""
    labels = dict(listing.table[["digest", "label"]][::-1].tolist())
    sizes = collections.Counter(labels.values())
    counts = collections.Counter((near[one], labels[one]) for one in near.keys() & labels.keys())
    large = {key[0] for key, count in counts.items() if count > max(8, sizes[key[1]] / 2)}
    return {one: number for one, number in near.items() if number not in large}


def _load(path: Path, kind: np.dtype) -> np.ndarray:
    try:
        return np.load(path).astype(kind, casting="equiv") if path.is_file() else np.array([], kind)
    except (ValueError, EOFError, TypeError):
        raise UserError(
            f"{path} is damaged. Copy it again; or delete it, and do without the check for images "
            "that the model has seen."
        ) from None
