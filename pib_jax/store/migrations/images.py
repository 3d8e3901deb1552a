"""Runs without `images.parquet`. Their table is made again from the data, and nothing is written.

They kept digests without labels, and the names in a drawn split. Release 1 has no `reading.json`
and no `held_out_images.npy`, and knew neither groups nor near-copies.
"""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, TypedDict

import msgspec
import numpy as np

from pib_jax.data import reopen
from pib_jax.data.checks import groups
from pib_jax.data.checks.scan import scan_listing
from pib_jax.data.dataset import Dataset, Listing
from pib_jax.data.decoder import COMMON_FORMATS
from pib_jax.data.reading import Reading, collecting_remarks
from pib_jax.data.splits import SplitRule, divisible
from pib_jax.data.table import UNSPLIT
from pib_jax.errors import UserError
from pib_jax.storage import read_record
from pib_jax.store.migrations import readers_v1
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
        self._run, self._split = run, run / "split.json"

    def exists(self) -> bool:
        return (self._run / "seen_images.npy").is_file()

    def seen(self) -> np.ndarray:
        return _load(self._run / "seen_images.npy", np.dtype("S16"))

    def held_out(self) -> np.ndarray:
        return _load(self._run / "held_out_images.npy", HELD_OUT)

    def drawn_split(self) -> dict[str, str]:
        if not self._split.is_file():
            return {}
        saved = read_record(self._split, _SplitRecord, 1, _REMEDY)["splits"]
        return {name: split for split, names in saved.items() for name in names}

    def rebuild(
        self, known: Inputs, source: Path, how: Reading, read: Callable[[], Listing], workers: int
    ) -> Dataset:
        record, places = _ReadingRecord(edition=1, near_copies=None), self.drawn_split()
        if (path := self._run / "reading.json").is_file():
            record = read_record(path, _ReadingRecord, 1, _REMEDY)
        first = record["edition"] == 1
        with collecting_remarks() as remarks:
            listing = readers_v1.read(source, known, places, how, first) or read()
            reopen.require_classes(known["classes"], listing.classes)
            files = reopen.source_files(source, listing)
            listing, _ = scan_listing(listing, workers)
            if first:  # What it could not decode, it went without.
                formats = np.array(["", "MPO", *COMMON_FORMATS], "S")
                table = listing.table[np.isin(listing.table["format"], formats)]
                listing = dataclasses.replace(listing, table=table)
            elif listing.is_own:
                copies = enumerate(record["near_copies"] or ())
                near = {bytes.fromhex(one): number for number, same in copies for one in same}
                listing = groups.with_groups(listing, near)
        dataset, about = self._divided(listing, places), known["data"]
        if dataset.fingerprint != about["fingerprint"]:
            # Folds, shots and a refit change the sizes of the other splits.
            if tested := about["images"].get("test"):
                reopen.require_sizes({"test": tested}, {"test": dataset.sizes.get("test", 0)})
            raise reopen.DataChangedError("some images or labels have been replaced")
        reopen.warn_of_added(len(listing.table) - len(dataset.table))
        own = dataset.is_own and not first
        return dataclasses.replace(
            dataset, official=about["official"], is_own=own, files=files, warnings=len(remarks)
        )

    def _divided(self, listing: Listing, places: dict[str, str]) -> Dataset:
        splits, pool = listing.table["given_split"].copy(), divisible(listing.table)
        if not places:
            if UNSPLIT in splits:
                raise UserError(f"{self._run} has no images.parquet. {_REMEDY}")
            return Dataset.of(listing, splits, None)
        names = listing.relative_paths(listing.table[pool])
        reopen.require_present(list(places), names)
        splits[pool] = [places.get(name, "") for name in names]
        saved = read_record(self._split, _SplitRecord, 1, _REMEDY)
        return Dataset.of(listing, splits, msgspec.convert(saved, SplitRule))


def _load(path: Path, kind: np.dtype) -> np.ndarray:
    try:
        return np.load(path).astype(kind, casting="equiv") if path.is_file() else np.array([], kind)
    except (ValueError, EOFError, TypeError):
        raise UserError(
            f"{path} is damaged. Copy it again; or delete it, and do without the check for images "
            "that the model has seen."
        ) from None
