"""Decodes every image once, to learn its size and identity, and remembers what it learnt."""

import dataclasses
import hashlib
import logging
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from pib_jax import storage
from pib_jax.data.checks import similarity
from pib_jax.data.dataset import StoredSource
from pib_jax.data.images import ImageError, as_image
from pib_jax.data.pool import map_ahead, one_thread_each

_FORMAT_VERSION = 2  # Raise it whenever the decoder's pixels or the facts change.
_CHUNK = 32
_MASK_COLOURS = 4
FACTS = np.dtype(
    [
        ("stamp", "S16"),  # Digests of `StoredSource.stamp`,
        ("content", "S16"),  # of what the fingerprint covers,
        ("pixels", "S16"),  # and of the pixels.
        ("width", "<i4"),
        ("height", "<i4"),
        ("format", "S8"),  # This and the next two are the decoder's.
        ("dropped", "S8"),
        ("deep_values", "<f4", (2,)),  # Zeros for an image of 8 bits.
        ("darkest", "u1"),
        ("brightest", "u1"),
        ("few_colours", "?"),
    ]
)
"""Per image."""
SKETCHED_FACTS = np.dtype([*FACTS.descr, *similarity.SKETCH])


@dataclasses.dataclass(frozen=True)
class Scan:
    facts: np.ndarray  # FACTS [n]; zero for an unreadable image.
    errors: dict[int, str]  # The cause, for each unreadable image.


def digest(data: bytes | str) -> bytes:
    data = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    return hashlib.sha256(data).digest()[:16]


def recall(key: str) -> np.ndarray | None:
    """The array last remembered under this key, if it is still there."""
    try:
        with np.load(_memory_path(key), allow_pickle=False) as memory:
            return memory["array"] if memory["format_version"] == _FORMAT_VERSION else None
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return None


def remember(key: str, array: np.ndarray) -> None:
    try:
        with storage.atomic_path(_memory_path(key)) as scratch, scratch.open("wb") as file:
            np.savez(file, format_version=_FORMAT_VERSION, array=array)
    except OSError as error:
        logging.getLogger(__name__).warning(
            "The data checks will run again next time, because their outcome cannot be saved "
            "(%s). Set PIB_CACHE_DIR to a folder that you can write to.",
            error,
        )


def _memory_path(key: str) -> Path:
    return storage.cache_dir("checks") / f"{digest(key).hex()}.npz"


def scan(
    source: StoredSource, key: str, workers: int = 0, *, fresh: bool = False, sketches: bool = False
) -> Scan:
    """Checks a source. Unless `fresh`, it skips images unchanged since the last scan of `key`."""
    facts = np.zeros(len(source), SKETCHED_FACTS if sketches else FACTS)
    key += "|sketched" * sketches
    facts["stamp"] = _stamps(source)
    if not fresh and (known := recall(key)) is not None and len(known):
        rows = known[np.searchsorted(known["stamp"], facts["stamp"]) % len(known)]
        facts = np.where(rows["stamp"] == facts["stamp"], rows, facts)
    todo = np.flatnonzero(facts["width"] == 0)
    errors: dict[int, str] = {}

    def check(indices: np.ndarray) -> int:
        for index in indices.tolist():
            try:
                facts[index] = (facts["stamp"][index], *_measure(source, index, sketches))
            except ImageError as error:
                errors[index] = error.cause
        return len(indices)

    chunks = (todo[start : start + _CHUNK] for start in range(0, len(todo), _CHUNK))
    bar = tqdm(desc="Checking images", total=len(todo), disable=None, leave=False, delay=1)
    try:
        with one_thread_each():
            for count in map_ahead(check, chunks, workers):
                bar.update(count)
    finally:  # An interrupted scan keeps what it has done.
        bar.close()
        keep = (facts["stamp"] != b"") & (facts["width"] > 0)
        if keep[todo].any():
            remember(key, facts[keep][np.argsort(facts["stamp"][keep])])
    return Scan(facts, dict(sorted(errors.items())))


def changed_since(source: StoredSource, facts: np.ndarray) -> Iterator[str]:
    """The images that are no longer what a scan found. Only a file that was touched is read."""
    touched = (_stamps(source) != facts["stamp"]) & (facts["width"] > 0)
    for index in np.flatnonzero(touched).tolist():
        if content_of(source, index) != facts["content"][index]:
            yield source.name(index)


def content_of(source: StoredSource, index: int) -> bytes:
    """An image's digest, as an array of them gives it back; empty if it cannot be read."""
    try:
        return bytes(np.array(_measure(source, index)[0], FACTS["content"]).item())
    except ImageError:
        return b""


def _stamps(source: StoredSource) -> np.ndarray:
    stamps = map(source.stamp, range(len(source)))
    return np.array([digest(stamp) if stamp else b"" for stamp in stamps], FACTS["stamp"])


def _measure(source: StoredSource, index: int, sketch: bool = False) -> tuple[Any, ...]:
    """The facts that follow the stamp."""
    stored = source.stored(index)
    image = as_image(stored)
    pixels = digest(b"%d %d " % image.size + digest(image.tobytes()))
    # JPEG libraries differ in the last bit of a pixel, so a JPEG is known by its bytes. Any other
    # image is known by its pixels, whichever lossless form holds them.
    content = digest(stored) if isinstance(stored, bytes) and stored[:2] == b"\xff\xd8" else pixels
    about, small = image.info, image.reduce(max(1, min(image.size) // similarity.SIDE))
    values = np.asarray(small)
    return (
        *(content, pixels, image.width, image.height),
        *(about.get("format", ""), about.get("dropped", ""), about.get("deep_values", (0, 0))),
        *(values.min(), values.max(), image.getcolors(_MASK_COLOURS) is not None),
        *(similarity.sketch(image) if sketch else ()),
    )
