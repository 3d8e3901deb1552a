"""What a run's folder says about its images. Imports no JAX."""

from pathlib import Path

import numpy as np

from pib_jax.data.dataset import Dataset
from pib_jax.errors import UserError
from pib_jax.storage import atomic_path, read_record, write_json
from pib_jax.store.result import ReadingRecord

_HELD_OUT = np.dtype([("content", "S16"), ("split", "S4")])


def _load(path: Path, kind: np.dtype) -> np.ndarray:
    try:
        return np.load(path).astype(kind, casting="equiv") if path.is_file() else np.array([], kind)
    except (ValueError, EOFError, TypeError):
        raise UserError(
            f"{path} is damaged. Copy it again; or delete it, and do without the check for images "
            "that the model has seen."
        ) from None


class RunImages:
    def __init__(self, run: Path) -> None:
        self.split, self._reading = run / "split.json", run / "reading.json"
        self._seen = run / "seen_images.npy"  # Digests of the training and validation images.
        self._held_out = run / "held_out_images.npy"

    def reading(self) -> ReadingRecord:
        """How the data was read. A run of release 0.1.0 has no such file."""
        if not self._reading.is_file():
            return ReadingRecord(edition=1, near_copies=None)
        return read_record(
            self._reading, ReadingRecord, 1, "Copy it again, or train in a new --workdir."
        )

    def seen(self) -> np.ndarray:
        """Digests of the training and validation images."""
        return _load(self._seen, np.dtype("S16"))

    def held_out(self) -> np.ndarray:
        """The `content` digest and `split` of each validation and test image, if they are known."""
        return _load(self._held_out, _HELD_OUT)

    def count_seen(self, digests: np.ndarray) -> int:
        return int(np.isin(digests, self.seen()).sum())

    def record(self, dataset: Dataset, trained: str, earlier: np.ndarray, new: bool) -> None:
        """`earlier` are the digests that the starting weights have seen."""
        if new:
            known = dataset.reading.known_copies
            copies = None if known is None else [[digest.hex() for digest in one] for one in known]
            reading = ReadingRecord(edition=dataset.reading.edition, near_copies=copies)
            write_json(self._reading, {"format_version": 1, **reading})
            if dataset.split_record is not None:
                write_json(self.split, dataset.split_record)
        seen = [digests for split, digests in dataset.contents.items() if split != "test"]
        apart = ("test",) if trained == "trainval" else ("val", "test")
        held = [(one, s) for s in apart for one in dataset.contents.get(s, ())]
        arrays = np.unique(np.concatenate([*seen, earlier])), np.array(held, _HELD_OUT)
        for path, array in zip((self._seen, self._held_out), arrays, strict=True):
            if not path.is_file():
                with atomic_path(path) as scratch, scratch.open("wb") as file:
                    np.save(file, array)
