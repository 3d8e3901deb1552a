"""The digests that earlier releases gave to the few images that are decoded differently today.

They took a further band, or an alpha of zero, for transparency; they kept the high bytes of deep
colour under any `data.pixel_range`; and they did not shrink a very large image.
"""

import contextlib
import dataclasses
import hashlib
import io
from collections import Counter

import numpy as np
from PIL import Image, ImageOps

from pib_jax.data.cache import digest
from pib_jax.data.colours import BACKGROUND, FULL_SIZE, to_rgb
from pib_jax.data.dataset import InRange, Listing, Subset
from pib_jax.data.table import with_columns

_ROWS = 256


def with_former_digests(listing: Listing, known: np.ndarray | None = None) -> Listing:
    """Of a scanned listing. Given the digests that a run has `known`, it only fills their gaps."""
    table, pixel_range = listing.table, listing.reading.pixel_range
    today = Counter(table["digest"].tolist())
    if known is not None and not (gaps := Counter(known.tolist()) - today):
        return listing
    differs = table["deep_values"].any(1) | (
        table["width"].astype(int) * table["height"] > FULL_SIZE
    )
    differs |= np.isin(table["dropped"], (b"alpha", b"bands"))
    files = listing.images
    if isinstance(files, InRange):
        files = Subset(files.source, files.indices)
    digests = table["digest"].copy()
    for row in np.flatnonzero(differs):
        stored = files.stored(table["record"][row])
        if isinstance(stored, bytes) and (pixel_range or stored[:2] != b"\xff\xd8"):
            with contextlib.suppress(OSError):  # No earlier release read it, then.
                digests[row] = _former_digest(stored, pixel_range)
    if known is not None:
        digests = np.where(np.isin(digests, list(gaps)), digests, table["digest"])
    return dataclasses.replace(listing, table=with_columns(table, digest=digests))


def _former_digest(file: bytes, pixel_range: tuple[float, ...]) -> bytes:
    image = Image.open(io.BytesIO(file))
    with contextlib.suppress(Exception):  # A broken EXIF block.
        ImageOps.exif_transpose(image, in_place=True)
    pixels = hashlib.sha256()
    for top in range(0, image.height, _ROWS):
        strip = image.crop((0, top, image.width, min(top + _ROWS, image.height)))
        if strip.mode in ("RGBA", "LA"):
            backdrop = Image.new("RGBA", strip.size, BACKGROUND)
            strip = Image.alpha_composite(backdrop, strip.convert("RGBA"))
        vars(strip)["tag_v2"] = getattr(image, "tag_v2", {})  # Which tell deep grey's depth.
        pixels.update(to_rgb(strip, pixel_range).tobytes())
    return digest(b"%d %d " % image.size + pixels.digest()[:16])
