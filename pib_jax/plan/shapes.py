"""The input's height and width, for a budget of patches and the photos' own proportions."""

import math
from typing import NamedTuple

import numpy as np

from pib_jax.inputs import InputSpec, Size, size_of

TILE_PATCHES = 32  # Along a side. Attention over more costs much, and few backbones have met more.
_NOTABLE = 1.2  # Photos that are nearer to a square are taken as one.
_ALIKE, _MOST = 1.5, 0.8  # So many must have proportions within this factor of the usual ones.
_LONGEST = 4096


class Photos(NamedTuple):
    """The usual training image."""

    side: float = 0.0  # Of a square with as many pixels.
    tallness: float = 1.0  # Height over width.

    @classmethod
    def of(cls, heights: np.ndarray, widths: np.ndarray) -> "Photos":
        """Among both upright and lying photos, a square does the least harm."""
        logs = np.log(heights / widths)
        usual = float(np.median(logs))
        alike = (np.abs(logs - usual) < min(abs(usual), math.log(_ALIKE))).mean() >= _MOST
        tallness = math.exp(usual) if alike and abs(usual) >= math.log(_NOTABLE) else 1.0
        return cls(float(np.median(np.sqrt(1.0 * heights * widths))), tallness)


def side_of(size: Size) -> float:
    """Of a square with as many pixels."""
    return math.sqrt(InputSpec(size).pixels)


def shaped(side: int, tallness: float, patch: int, tile_size: int) -> Size:
    """With at most the patches of that square, and with whole patches in each tile."""
    count, ratio = (side // patch) ** 2, max(tallness, 1 / tallness)
    short = max(round(math.sqrt(count / ratio)), 1)
    long = min(count // short, round(short * ratio), _LONGEST // patch)
    sides = []
    for patches in (long, short) if tallness > 1 else (short, long):
        while patches > 1 and patches % -(-patches * patch // (tile_size or _LONGEST)):
            patches -= 1
        sides.append(patches * patch)
    return size_of(*sides)
