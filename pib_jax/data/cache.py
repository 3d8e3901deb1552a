"""Digests, and arrays that are kept on disk because they take long to work out."""

import hashlib
import logging
import os
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from pib_jax import storage

_FORMAT_VERSION = 4  # Raise it whenever the decoder's pixels or the scan's facts change.


def digest(data: bytes | str) -> bytes:
    data = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    return hashlib.sha256(data).digest()[:16]


def file_stamp(path: str | Path) -> str | None:
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path per image would double the start-up time)
    except (OSError, ValueError):
        return None
    # The change time gives away an edit that kept the size and put the old date back.
    return f"{path}|{status.st_size}|{status.st_mtime_ns}|{status.st_ctime_ns}"


def load(key: str) -> np.ndarray | None:
    """The array last saved under this key, if it is still there."""
    try:
        with np.load(_path(key), allow_pickle=False) as file:
            return file["array"] if file["format_version"] == _FORMAT_VERSION else None
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return None


def save(key: str, array: np.ndarray) -> None:
    try:
        with storage.atomic_path(_path(key)) as scratch, scratch.open("wb") as file:
            np.savez(file, format_version=_FORMAT_VERSION, array=array)
    except OSError as error:
        logging.getLogger(__name__).warning(
            "The data checks will run again next time, because their outcome cannot be saved "
            "(%s). Set PIB_CACHE_DIR to a folder that you can write to.",
            error,
        )


def cached(key: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    if (array := load(key)) is None:
        save(key, array := compute())
    return array


def _path(key: str) -> Path:
    return storage.cache_dir("checks") / f"{digest(key).hex()}.npz"
