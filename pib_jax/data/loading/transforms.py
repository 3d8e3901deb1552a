"""Resizing, cropping and augmentation, on 8-bit pixels."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from pib_jax.data.images import ImageLike, as_image
from pib_jax.errors import UserError, unknown_choice

AUGMENTATIONS = ("none", "flip", "d4", "crop", "rrc")
_BICUBIC = Image.Resampling.BICUBIC
_ASPECTS = (3 / 4, 4 / 3)
_LOG_ASPECTS = tuple(map(math.log, _ASPECTS))
_LONGEST_RESIZE = 32  # In shorter sides. Beyond it, only the part that is kept gets resized.


class Cut(NamedTuple):
    """What chance chose of an image. It has yet to be resized, turned and then mirrored."""

    pixels: np.ndarray  # uint8 [height, width, 3], mostly a view of the prepared image.
    turns: int
    flip: bool


@dataclasses.dataclass(frozen=True)
class Transform:
    """From an RGB image to uint8 [size, size, 3].

    Training has two stages, so that the first can be cached: `prepare` involves no chance, and
    `randomise` finishes its result. Where a device finishes it, the host only makes the `cut`.
    """

    size: int
    augment: str = "none"
    crop_scale: float = 0.08  # The smallest share of the area that `rrc` keeps.
    pixel_range: tuple[float, ...] = ()  # For the decoder, where no source has applied it.

    def __post_init__(self) -> None:
        if self.augment not in AUGMENTATIONS:
            raise unknown_choice("data.augment", self.augment, AUGMENTATIONS)
        if self.size < 1:
            raise UserError(f"data.image_size must be at least 1, not {self.size}.")
        if not 0 < self.crop_scale <= 1:
            raise UserError(
                f"data.crop_scale must be above 0 and at most 1, not {self.crop_scale}."
            )

    @property
    def crops(self) -> bool:
        return self.augment in ("crop", "rrc")

    @property
    def shorter_side(self) -> int:
        return round(self.size * 256 / 224)

    def read(self, image: ImageLike) -> np.ndarray:
        return self.evaluate(as_image(image, self.pixel_range))

    def evaluate(self, image: Image.Image) -> np.ndarray:
        if not self.crops:
            return np.asarray(image.resize((self.size, self.size), _BICUBIC))
        width, height = self._resized(*image.size)
        return self._window(image, round((width - self.size) / 2), round((height - self.size) / 2))

    def train(self, image: Image.Image, rng: np.random.Generator) -> np.ndarray:
        return self.randomise(self.prepare(image), rng)

    def prepare(self, image: Image.Image) -> np.ndarray:
        if not self.crops:
            return self.evaluate(image)
        if self.augment == "crop" and not _is_sliver(image):
            image = image.resize(self._resized(*image.size), _BICUBIC)
        return np.asarray(image)

    def randomise(self, pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        pixels, turns, flip = self.cut(pixels, rng)
        pixels = np.rot90(self.resize(pixels) if self.augment == "rrc" else pixels, turns)
        return pixels[:, ::-1] if flip else pixels

    def cut(self, pixels: np.ndarray, rng: np.random.Generator) -> Cut:
        """Makes every random choice. Only `rrc` leaves a patch that is not of the final size."""
        turns, flip = self.draw_symmetry(rng)
        height, width, _ = pixels.shape
        if self.augment == "crop":
            resized = self._resized(width, height)
            left, top = (int(rng.integers(side - self.size + 1)) for side in resized)
            if resized == (width, height):
                pixels = pixels[top : top + self.size, left : left + self.size]
            else:
                pixels = self._window(Image.fromarray(pixels), left, top)
        elif self.augment == "rrc":
            left, top, width, height = self._draw_box(width, height, rng)
            pixels = pixels[top : top + height, left : left + width]
        return Cut(pixels, turns, flip)

    def resize(self, patch: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(patch).resize((self.size, self.size), _BICUBIC))

    def resizes_height_first(self, heights: np.ndarray, widths: np.ndarray) -> np.ndarray:
        """For which patches Pillow does so. It clips between its passes, so the order shows."""
        lost = heights - self.size
        return (lost > 0) & (lost > 2 * (widths - self.size)) & _pillow_chooses_its_order()

    def draw_symmetry(self, rng: np.random.Generator) -> tuple[int, bool]:
        """Quarter turns, then whether to mirror: the first thing that `cut` draws."""
        turns, flip = divmod(int(rng.integers(8)), 2)
        return turns if self.augment == "d4" else 0, bool(flip) and self.augment != "none"

    def describe(self) -> dict[str, Any]:
        """What `evaluate` does, for someone who must do the same elsewhere."""
        resize: dict[str, Any] = {"mode": "stretch", "width": self.size, "height": self.size}
        crop = None
        if self.crops:
            resize = {
                "mode": "shorter_side",
                "shorter_side": self.shorter_side,
                "longer_side": "floor(shorter_side * longer / shorter)",
            }
            crop = {
                "mode": "centre",
                "width": self.size,
                "height": self.size,
                "offset": "(side - size) / 2, rounded half to even",
            }
        return {
            "decode": "8-bit RGB, EXIF orientation applied, transparency on white",
            "pixel_range": list(self.pixel_range) or None,
            "resize": {**resize, "filter": "bicubic", "antialias": True, "library": "Pillow"},
            "crop": crop,
        }

    def _resized(self, width: int, height: int) -> tuple[int, int]:
        wanted, shorter = self.shorter_side, min(width, height)
        return wanted * width // shorter, wanted * height // shorter

    def _window(self, image: Image.Image, left: int, top: int) -> np.ndarray:
        """A square of the image, after its shorter side has been resized."""
        width, height = self._resized(*image.size)
        right, bottom = left + self.size, top + self.size
        if _is_sliver(image):
            x, y = image.width, image.height
            box = (left * x / width, top * y / height, right * x / width, bottom * y / height)
            return np.asarray(image.resize((self.size, self.size), _BICUBIC, box))
        return np.asarray(image.resize((width, height), _BICUBIC).crop((left, top, right, bottom)))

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


@functools.cache
def _pillow_chooses_its_order() -> bool:
    """Pillow 13 starts with the height if that shrinks far more. Older ones never do."""
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 6), np.uint8))
    width_first = image.resize((8, 12), _BICUBIC).resize((8, 8), _BICUBIC)
    return image.resize((8, 8), _BICUBIC).tobytes() != width_first.tobytes()


def _is_sliver(image: Image.Image) -> bool:
    return max(image.size) > _LONGEST_RESIZE * min(image.size)
