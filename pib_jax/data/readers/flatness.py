"""Whether an image is made of plain areas, as a mask is, or has the grain of a photo."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from pib_jax.data.images import ImageError, decode

_SIDE, _THUMBNAIL = 128, 16
_FEW_COLOURS = 8
_NEARLY = 8  # Black or white, in levels.
_GROUND = 0.2  # The share of the commonest value, from which an image has a plain ground.
_RINGING = 0.2  # How far JPEG strays from black or white at an edge, as a share of the contrast.
_MOST_GRAIN = 0.03


class Look(NamedTuple):
    flat: bool
    grain: float  # The share of the pixels at which a row turns from rising to falling, or back.
    shape: float  # Width over height.
    thumbnail: np.ndarray

    def could_mask(self, other: "Look") -> bool:
        """Whether this is flat, of the other's shape, far smoother, and not just a copy of it."""
        difference = np.abs(self.thumbnail.astype(int) - other.thumbnail).mean()
        return bool(
            self.flat
            and abs(self.shape / other.shape - 1) < 0.03
            and other.grain > 4 * self.grain + _MOST_GRAIN / 3
            and difference >= 0.1 * self.thumbnail.std()
        )


def look_at(path: str) -> Look:
    """An unreadable image is not flat, and is left for the scan to report."""
    try:
        image = decode(path)
    except ImageError:
        return Look(False, 0.0, 1.0, np.zeros((_THUMBNAIL, _THUMBNAIL), np.uint8))
    # Picking pixels keeps a mask's values, where averaging would make new ones.
    size = min(image.width, _SIDE), min(image.height, _SIDE)
    small = image.resize(size, Image.Resampling.NEAREST)
    grey, colours = small.convert("L"), np.asarray(small)
    has_ground = max(grey.histogram()) >= _GROUND * grey.width * grey.height
    few = small.getcolors(min(_FEW_COLOURS, max(2, grey.width * grey.height // 8))) is not None
    grain = 0.0 if few else _grain(np.asarray(grey), _RINGING * has_ground)
    # Open water is as smooth, but it is neither black nor white anywhere.
    stark = (levels := np.asarray(grey)).min() < _NEARLY or levels.max() > 255 - _NEARLY
    drawn = stark and (has_ground or not np.ptp(colours, axis=2).any())
    flat = few or bool(drawn and grain <= _MOST_GRAIN)
    thumbnail = np.asarray(grey.resize((_THUMBNAIL, _THUMBNAIL), Image.Resampling.BOX))
    return Look(flat, grain, image.width / image.height, thumbnail)


def _grain(grey: np.ndarray, margin: float) -> float:
    """However soft a mask's edges are, its rows hardly ever turn between black and white."""
    values = grey.ravel().astype(int)
    changes = np.flatnonzero(steps := np.diff(values))
    turns = values[changes[1:][np.diff(steps[changes] > 0)]]
    slack = margin * np.ptp(values)
    return float(
        ((turns > values.min() + slack) & (turns < values.max() - slack)).sum() / grey.size
    )
