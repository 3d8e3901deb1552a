"""Random access to the shard files of TFDS, in ArrayRecord or TFRecord form, without TensorFlow."""

import functools
import struct
import threading
from pathlib import Path
from typing import Any

from pib_jax.data.cache import file_stamp
from pib_jax.errors import UserError

_HEADER, _FOOTER = 12, 4  # A TFRecord is a length and its checksum, the data, and its checksum.


class Shard:
    """One file of records. It is opened or indexed on first use, and threads may share it."""

    def __init__(self, path: Path, count: int) -> None:
        self.path, self.count = path, count
        self.stamp = file_stamp(path)
        if self.stamp is None:
            raise self.damaged("is missing")
        self._lock = threading.Lock()

    def read(self, index: int) -> bytes:
        if ".array_record" in self.path.name:
            return self._read_array_record(index)
        with self._lock:
            start, stop = self._offsets[index : index + 2]
        with self.path.open("rb", buffering=0) as file:
            file.seek(start + _HEADER)
            return file.read(stop - start - _HEADER - _FOOTER)

    def damaged(self, cause: str = "is damaged or cut short") -> UserError:
        return UserError(
            f"{self.path} {cause}. Copy it again, or delete its folder and run `pib prepare`."
        )

    @functools.cached_property
    def _offsets(self) -> list[int]:
        offsets, size = [0], self.path.stat().st_size
        with self.path.open("rb", buffering=0) as file:
            while offsets[-1] + _HEADER <= size and len(offsets) <= self.count:
                file.seek(offsets[-1])
                (length,) = struct.unpack("<Q", file.read(8))
                offsets.append(offsets[-1] + _HEADER + length + _FOOTER)
        if offsets[-1] != size or len(offsets) != self.count + 1:
            raise self.damaged()
        return offsets

    def _read_array_record(self, index: int) -> bytes:
        try:
            with self._lock:
                return self._reader.read([index])[0]
        except (RuntimeError, IndexError):
            raise self.damaged() from None

    @functools.cached_property
    def _reader(self) -> Any:
        try:
            from array_record.python.array_record_module import ArrayRecordReader
        except ImportError:
            raise UserError(f"Reading {self.path} needs `pip install array_record`.") from None
        options = "readahead_buffer_size:0,max_parallelism:0"
        return ArrayRecordReader(str(self.path), options, file_reader_buffer_size=1 << 15)
