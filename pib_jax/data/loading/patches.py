"""A batch's cut-out pixels, packed for devices that will resize, turn and mirror them."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from pib_jax.data.loading.transforms import Cut, Transform
from pib_jax.inputs import InputSpec

# A device compiles once for each pair of these that it meets, so 16 times at most.
_SIDES = (1, 2, 3, 4)  # Of the square that holds any patch of a batch, in `shorter_side`s.
_FILLS = (8, 4, 2, 1)  # The buffer has room for one part in so many of those squares.


class Patches(NamedTuple):
    """The arrays are the devices' shares, one after another."""

    pixels: np.ndarray  # uint8 [pixels, 3]: each patch row by row, then unused room.
    # int32 [B, 6]: the first pixel in its share, height, width, whether the height is resized
    # first, quarter turns, and whether to mirror.
    table: np.ndarray
    labels: np.ndarray


def limit(cut: Cut, image: np.ndarray, transform: Transform) -> Cut:
    """Bounds the memory that a patch takes: Pillow resizes one that is too large for a device."""
    largest = _SIDES[-1] * transform.input.shorter_side
    if max(cut.pixels.shape[:2]) > largest:
        return cut._replace(pixels=transform.input.stretch(Image.fromarray(cut.pixels)))
    if image.size > 3 * largest**2:  # A view would keep all of a large photo alive while it waits.
        return cut._replace(pixels=cut.pixels.copy())
    return cut


def pack(
    cuts: Sequence[Cut], labels: np.ndarray, transform: Transform, devices: int
) -> tuple[Patches, int]:
    """The patches, and the side of a square that holds any of them; 0 if none needs resizing."""
    drawn = [(*cut.pixels.shape[:2], cut.turns, cut.flip) for cut in cuts]
    heights, widths, turns, flips = np.array(drawn).T
    areas = (heights * widths).reshape(devices, -1)
    starts = (areas.cumsum(axis=1) - areas).ravel()
    # Pillow clips between its two passes, so their order shows.
    lost = heights - transform.input.shape[0]
    tall = (lost > 0) & (lost > 2 * (widths - transform.input.shape[1])) & pillow_chooses_order()
    table = np.stack([starts, heights, widths, tall, turns, flips], axis=1, dtype=np.int32)
    rows, used = areas.shape[1], areas.sum(axis=1)
    side, length = 0, rows * transform.input.pixels
    if transform.augment == "rrc":
        sides = (count * transform.input.shorter_side for count in _SIDES)
        side = next(side for side in sides if side >= max(heights.max(), widths.max()))
        lengths = (rows * side**2 // parts for parts in _FILLS)
        # The device reads `side` pixels from the start of every row, also of the last.
        length = next(length for length in lengths if length >= used.max()) + side
    pixels = np.empty((devices, length * 3), np.uint8)
    for device, share in enumerate(pixels):
        patches = [cut.pixels for cut in cuts[device * rows :][:rows]]
        np.concatenate(patches, axis=None, out=share[: used[device] * 3])
    return Patches(pixels.reshape(-1, 3), table, labels), side


@functools.cache
def pillow_chooses_order() -> bool:
    """Pillow 13 starts with the height if that shrinks far more. Older ones never do."""
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 6), np.uint8))
    width_first, square = image.resize((8, 12), Image.Resampling.BICUBIC), InputSpec(8)
    return not np.array_equal(square.stretch(image), square.stretch(width_first))
