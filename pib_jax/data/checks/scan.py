"""Decodes every image once, to learn its size and identity, and remembers what it learnt."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from pib_jax.data import cache
from pib_jax.data.cache import digest
from pib_jax.data.checks import similarity
from pib_jax.data.dataset import Dataset, InRange, Listing, StoredSource
from pib_jax.data.images import ImageError, as_image, unconverted
from pib_jax.data.pool import map_ahead, one_thread_each
from pib_jax.data.table import FACTS, with_columns

_CHUNK = 32
SKETCHED_FACTS = np.dtype([*FACTS.descr, *similarity.SKETCH])


class Scan(NamedTuple):
    facts: np.ndarray  # FACTS [n]; zero for an unreadable image, but for its `deep_values`.
    errors: dict[int, str]  # The cause, for each unreadable image.


def scan_listing(
    listing: Listing, workers: int, *, fresh: bool = False, sketches: bool = False
) -> tuple[Listing, Scan]:
    """The listing with the facts in its table, and without its unreadable images."""
    images, pixel_range = listing.source(listing.table), listing.reading.pixel_range
    images = InRange(images, pixel_range) if pixel_range else images
    key = f"{listing.root}|{listing.name}|{pixel_range}"
    found = scan(images, key, workers, fresh=fresh, sketches=sketches)
    facts = {name: found.facts[name] for name in FACTS.names or ()}
    table = with_columns(listing.table, record=np.arange(len(images)), **facts)
    table = table[table["width"] > 0]
    table["copy"] = table["group"] = np.unique(table["pixels"], return_inverse=True)[1]
    # A list of the training and validation images together usually only repeats theirs.
    train, val, both = (table[table["given_split"] == s] for s in ("train", "val", "trainval"))
    if np.array_equal(np.concatenate([train, val])[["digest", "label"]], both[["digest", "label"]]):
        table = table[table["given_split"] != "trainval"]
    return dataclasses.replace(listing, images=images, table=table), found


def scan(
    source: StoredSource, key: str, workers: int = 0, *, fresh: bool = False, sketches: bool = False
) -> Scan:
    """Checks a source. Unless `fresh`, it skips images unchanged since the last scan of `key`."""
    known = None if fresh else cache.load(key)
    sketches |= known is not None and known.dtype == SKETCHED_FACTS
    facts = np.zeros(len(source), SKETCHED_FACTS if sketches else FACTS)
    facts["stamp"] = _stamps(source)
    if known is not None and known.dtype == facts.dtype:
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
                facts["deep_values"][index] = error.deep_values or 0
        return len(indices)

    chunks = (todo[start : start + _CHUNK] for start in range(0, len(todo), _CHUNK))
    bar = tqdm(desc="Checking images", total=len(todo), disable=None, leave=False, delay=1)
    try:
        with bar, one_thread_each():
            for count in map_ahead(check, chunks, workers):
                bar.update(count)
    finally:  # An interrupted scan keeps what it has done.
        keep = (facts["stamp"] != b"") & (facts["width"] > 0)
        if keep[todo].any():
            cache.save(key, facts[keep][np.argsort(facts["stamp"][keep])])
    return Scan(facts, dict(sorted(errors.items())))


def changed_images(dataset: Dataset) -> Iterator[str]:
    """Those that are no longer what the table says. Only a file that was touched is read."""
    table = dataset.table
    for row in table[_stamps(dataset.source(table)) != table["stamp"]]:
        if content_of(dataset.images, row["record"]) != row["digest"]:
            yield row["path"]


def content_of(source: StoredSource, index: int) -> bytes:
    """An image's digest, as an array of them gives it back; empty if it cannot be read."""
    try:
        return bytes(np.array(_measure(source, index)[0], FACTS["digest"]).item())
    except ImageError:
        return b""


def _stamps(source: StoredSource) -> np.ndarray:
    stamps = map(source.stamp, range(len(source)))
    return np.array([digest(stamp) if stamp else b"" for stamp in stamps], FACTS["stamp"])


def _measure(source: StoredSource, index: int, sketch: bool = False) -> tuple[Any, ...]:
    """The facts that follow the stamp."""
    stored = source.stored(index)
    image = as_image(stored)
    pixels = digest(b"%d %d " % image.size + digest(unconverted(image).tobytes()))
    # JPEG libraries differ in the last bit of a pixel, so a JPEG is known by its bytes. Any other
    # image is known by its pixels before any colour profile, whichever lossless form holds them.
    content = digest(stored) if isinstance(stored, bytes) and stored[:2] == b"\xff\xd8" else pixels
    about, small = image.info, image.reduce(max(1, min(image.size) // similarity.SIDE))
    values = np.asarray(small)
    return (
        *(content, pixels, *about.get("full_size", image.size)),
        *(about.get("format", ""), about.get("dropped", ""), about.get("deep_values", (0, 0))),
        *(values.min(), values.max()),
        *(similarity.sketch(image) if sketch else ()),
    )
