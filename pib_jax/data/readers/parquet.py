"""Parquet tables, which may hold the images themselves, as the Hugging Face Hub's do."""

import contextlib
import functools
import json
import threading
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pib_jax import storage
from pib_jax.data.cache import digest, file_stamp
from pib_jax.data.readers.delimited import Line, Table, as_text
from pib_jax.errors import UserError

_ROWS_AT_ONCE = 64


def read_parquet(path: Path) -> Table:
    try:
        file = pq.ParquetFile(path)
        cells, pictures = [], []
        for column, field in enumerate(file.schema_arrow):
            if _holds_files(field.type) and not _only_paths(file, field):
                cells.append([f"{path}#{row}" for row in range(file.metadata.num_rows)])
                pictures.append(column)
            else:
                cells.append(_as_cells(file, field))
    except (pa.ArrowException, OSError, OverflowError) as error:
        raise UserError(f"{path} is not a whole Parquet file ({error}). Fetch it again.") from None
    lines = [Line(0, list(row)) for row in zip(*cells, strict=True)]
    return Table(path, file.schema_arrow.names, lines, pictures=tuple(pictures))


def _holds_files(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _only_paths(file: pq.ParquetFile, field: pa.Field) -> bool:
    """The Hub's image column may name files and leave their bytes empty."""
    first = next(file.iter_batches(1, columns=[field.name]), None)
    value = first[0][0].as_py() if first else None
    return isinstance(value, dict) and value["bytes"] is None


def _as_cells(file: pq.ParquetFile, field: pa.Field) -> list[str]:
    values = file.read([field.name])[0].to_pylist()
    if _holds_files(field.type):
        values = [value and value.get("path") for value in values]
    names = dict(enumerate(_class_names(file, field.name)))
    names |= {-1: None} if names else {}  # The Hub's mark for no label.
    return [as_text(names.get(value, value) if type(value) is int else value) for value in values]


def _class_names(file: pq.ParquetFile, column: str) -> list[Any]:
    """Those that the Hub's library stores for a column of numbers."""
    with contextlib.suppress(KeyError, TypeError, ValueError):
        about = json.loads(file.schema_arrow.metadata[b"huggingface"])
        return list(about["info"]["features"][column]["names"])
    return []


class ImageColumn:
    """Parquet is read a block of rows at a time, and training wants single rows in any order. So
    the column is copied to the cache once, in Arrow's own form, which can be mapped into memory."""

    def __init__(self, path: Path, column: str) -> None:
        self._path, self._column = path, column
        self._copy = storage.cache_dir("parquet") / f"{digest(f'{path}|{column}').hex()}.arrow"
        self._lock = threading.Lock()

    def read(self, row: int) -> bytes:
        with self._lock:
            value = self._rows[row].as_py()
        return (value["bytes"] if isinstance(value, dict) else value) or b""

    @functools.cached_property
    def _rows(self) -> pa.ChunkedArray:
        stamp = {b"stamp": digest(file_stamp(self._path) or "").hex().encode()}
        with contextlib.suppress(pa.ArrowException, OSError):
            if (copy := self._open()).schema.metadata == stamp:
                return copy.read_all()[0]
        try:
            file = pq.ParquetFile(self._path)
            schema = pa.schema([file.schema_arrow.field(self._column)], stamp)
            with (
                storage.atomic_path(self._copy) as scratch,
                pa.ipc.new_file(scratch, schema) as out,
            ):
                for batch in file.iter_batches(_ROWS_AT_ONCE, columns=[self._column]):
                    out.write_batch(batch)
        except (pa.ArrowException, OSError) as error:
            raise UserError(
                f"Cannot copy the images of {self._path} to {self._copy.parent} ({error}). Fetch "
                "the file again, or set PIB_CACHE_DIR to a folder with room for it."
            ) from None
        return self._open().read_all()[0]

    def _open(self) -> pa.RecordBatchFileReader:
        return pa.ipc.open_file(pa.memory_map(str(self._copy)))
