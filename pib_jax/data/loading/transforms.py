"""From an image to the model's input, with augmentation or without, on 8-bit pixels."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from pib_jax.data.images import ImageLike, as_image
from pib_jax.inputs import InputSpec

_ASPECTS = (3 / 4, 4 / 3)
_LOG_ASPECTS = tuple(map(math.log, _ASPECTS))


class Cut(NamedTuple):
    """What chance chose of an image. It has yet to be resized, turned and then mirrored."""

    pixels: np.ndarray  # uint8 [height, width, 3], mostly a view of the prepared image.
    turns: int
    flip: bool


@dataclasses.dataclass(frozen=True)
class Transform:
    """From an RGB image to uint8 pixels in the shape of `input`.

    Training has two stages, so that the first can be cached: `prepare` involves no chance, and
    `cut` makes every random choice. Then `finish`, or a device, carries those out.
    """

    input: InputSpec
    augment: str = "none"
    crop_scale: float = 0.08  # The smallest share of the area that `rrc` keeps.
    pixel_range: tuple[float, ...] = ()  # For the decoder, where no source has applied it.

    @property
    def crops(self) -> bool:
        return self.augment in ("crop", "rrc")

    def read(self, image: ImageLike) -> np.ndarray:
        return self.evaluate(as_image(image, self.pixel_range))

    def evaluate(self, image: Image.Image) -> np.ndarray:
        return self.input.crop(image) if self.crops else self.input.stretch(image)

    def prepare(self, image: Image.Image) -> np.ndarray:
        if not self.crops:
            return self.input.stretch(image)
        return np.asarray(self.input.cover(image) if self.augment == "crop" else image)

    def cut(self, pixels: np.ndarray, rng: np.random.Generator) -> Cut:
        """Only `rrc` leaves a patch that is not of the final size."""
        turns, flip = self.symmetry(int(rng.integers(8)))
        (height, width, _), (rows, columns, _) = pixels.shape, self.input.shape
        if self.augment == "crop":
            wide, high = self.input.covering(width, height)
            left, top = int(rng.integers(wide - columns + 1)), int(rng.integers(high - rows + 1))
            if (wide, high) == (width, height):
                pixels = pixels[top : top + rows, left : left + columns]
            else:
                pixels = self.input.crop(Image.fromarray(pixels), (left, top))
        elif self.augment == "rrc":
            left, top, width, height = self._draw_box(width, height, rng)
            pixels = pixels[top : top + height, left : left + width]
        return Cut(pixels, turns, flip)

    def finish(self, cut: Cut) -> np.ndarray:
        pixels, turns, flip = cut
        if self.augment == "rrc":
            pixels = self.input.stretch(Image.fromarray(pixels))
        return np.rot90(pixels, turns)[:, :: -1 if flip else 1]

    def symmetry(self, drawn: Any) -> tuple[Any, Any]:
        """Quarter turns and whether to mirror, from the number below 8 that `cut` draws first."""
        turns = drawn // 2 if self.input.is_square else drawn // 4 * 2
        return turns * (self.augment == "d4"), (drawn % 2 == 1) & (self.augment != "none")

    def describe(self) -> dict[str, Any]:
        """What `evaluate` does, for someone who must do the same elsewhere."""
        return {
            "decode": "8-bit sRGB, EXIF orientation and ICC profile applied, transparency on white",
            "pixel_range": list(self.pixel_range) or None,
            **self.input.describe(self.crops),
        }

    def _draw_box(
        self, width: int, height: int, rng: np.random.Generator
    ) -> tuple[int, int, int, int]:
        """Left, top, width and height of an Inception-style crop (Szegedy et al., 2015)."""
        for _ in range(10):
            area = width * height * _uniform(rng, self.crop_scale, 1)
            aspect = math.exp(_uniform(rng, *_LOG_ASPECTS))
            w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if 0 < w <= width and 0 < h <= height:
                return int(rng.integers(width - w + 1)), int(rng.integers(height - h + 1)), w, h
        w, h = min(width, round(height * _ASPECTS[1])), min(height, round(width / _ASPECTS[0]))
        return (width - w) // 2, (height - h) // 2, w, h


def _uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """What `rng.uniform` gives, without its slow checks of the arguments."""
    return low + (high - low) * rng.random()
