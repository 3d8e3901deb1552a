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
_CONTRAST = 64  # Levels. Open water is as smooth as a mask, but has less.
_PLATEAUS = 0.6  # The share of the pixels off the ground that equal their neighbours, in a map.
_PAPER = 200  # The level from which a ground is that of a drawing.


class Look(NamedTuple):
    flat: bool
    grain: float  # The share of the pixels at which a row turns from rising to falling, or back.
    shape: float  # Width over height.
    thumbnail: np.ndarray
    has_ground: bool = False

    @property
    def is_pale(self) -> bool:
        """As drawings are, and few masks."""
        return bool(np.median(self.thumbnail) >= _PAPER)

    def could_mask(self, other: "Look") -> bool:
        """Whether this is flat, far smoother, and neither a copy nor a drawing of another shape."""
        difference = np.abs(self.thumbnail.astype(int) - other.thumbnail).mean()
        return bool(
            self.flat
            and (abs(self.shape / other.shape - 1) < 0.03 or not self.is_pale)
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
    levels = np.asarray(grey)
    has_edges = np.ptp(levels) >= _CONTRAST
    plain = few or bool(has_edges and _plateaus(colours, levels) >= _PLATEAUS)
    grain = 0.0 if plain else _grain(levels, _RINGING * has_ground)
    stark = levels.min() < _NEARLY or levels.max() > 255 - _NEARLY
    drawn = (stark or has_edges) if has_ground else stark and not np.ptp(colours, axis=2).any()
    flat = plain or bool(drawn and grain <= _MOST_GRAIN)
    thumbnail = np.asarray(grey.resize((_THUMBNAIL, _THUMBNAIL), Image.Resampling.BOX))
    return Look(flat, grain, image.width / image.height, thumbnail, has_ground)


def _plateaus(colours: np.ndarray, grey: np.ndarray) -> float:
    """The ground does not count, since a photo may have been cut out of its own."""
    own = colours[1:, 1:]
    equal = ((own == colours[:-1, 1:]) & (own == colours[1:, :-1])).all(axis=2)
    figure = grey[1:, 1:] != np.bincount(grey.ravel()).argmax()
    return float(equal[figure].sum() / max(1, figure.sum()))


def _grain(grey: np.ndarray, margin: float) -> float:
    """However soft a mask's edges are, its rows hardly ever turn between black and white."""
    values = grey.ravel().astype(int)
    changes = np.flatnonzero(steps := np.diff(values))
    turns = values[changes[1:][np.diff(steps[changes] > 0)]]
    slack = margin * np.ptp(values)
    return float(
        ((turns > values.min() + slack) & (turns < values.max() - slack)).sum() / grey.size
    )
