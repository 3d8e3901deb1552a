"""Resizing, cropping and augmentation, on 8-bit pixels."""

import dataclasses
import math
from typing import Any

import numpy as np
from PIL import Image

from pib_jax.errors import UserError, unknown_choice

AUGMENTATIONS = ("none", "flip", "d4", "crop", "rrc")
_BICUBIC = Image.Resampling.BICUBIC
_ASPECTS = (3 / 4, 4 / 3)
_LONGEST_RESIZE = 32  # In shorter sides. Beyond it, only the part that is kept gets resized.


@dataclasses.dataclass(frozen=True)
class Transform:
    """From an RGB image to uint8 [size, size, 3].

    Training has two stages, so that the first can be cached: `prepare` involves no chance, and
    `randomise` finishes its result.
    """

    size: int
    augment: str = "none"
    crop_scale: float = 0.08  # The smallest share of the area that `rrc` keeps.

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

    def evaluate(self, image: Image.Image) -> np.ndarray:
        if not self.crops:
            return np.asarray(image.resize((self.size, self.size), _BICUBIC))
        width, height = self._resized(image)
        return self._window(image, round((width - self.size) / 2), round((height - self.size) / 2))

    def train(self, image: Image.Image, rng: np.random.Generator) -> np.ndarray:
        return self.randomise(self.prepare(image), rng)

    def prepare(self, image: Image.Image) -> np.ndarray:
        if not self.crops:
            return self.evaluate(image)
        if self.augment == "crop" and not _is_sliver(image):
            image = image.resize(self._resized(image), _BICUBIC)
        return np.asarray(image)

    def randomise(self, pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        turns, flip = self.draw_symmetry(rng)
        if self.augment == "crop":
            image = Image.fromarray(pixels)
            left, top = (int(rng.integers(side - self.size + 1)) for side in self._resized(image))
            pixels = self._window(image, left, top)
        elif self.augment == "rrc":
            left, top, width, height = self._draw_box(pixels.shape[1], pixels.shape[0], rng)
            patch = Image.fromarray(pixels[top : top + height, left : left + width])
            pixels = np.asarray(patch.resize((self.size, self.size), _BICUBIC))
        pixels = np.rot90(pixels, turns)
        return pixels[:, ::-1] if flip else pixels

    def draw_symmetry(self, rng: np.random.Generator) -> tuple[int, bool]:
        """Quarter turns, then whether to mirror: the first thing that `randomise` draws."""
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
            "resize": {**resize, "filter": "bicubic", "antialias": True, "library": "Pillow"},
            "crop": crop,
        }

    def _resized(self, image: Image.Image) -> tuple[int, int]:
        shorter = min(image.size)
        return (
            self.shorter_side * image.width // shorter,
            self.shorter_side * image.height // shorter,
        )

    def _window(self, image: Image.Image, left: int, top: int) -> np.ndarray:
        """A square of the image, after its shorter side has been resized."""
        width, height = self._resized(image)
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
            area = width * height * rng.uniform(self.crop_scale, 1)
            aspect = math.exp(rng.uniform(math.log(_ASPECTS[0]), math.log(_ASPECTS[1])))
            w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if 0 < w <= width and 0 < h <= height:
                return int(rng.integers(width - w + 1)), int(rng.integers(height - h + 1)), w, h
        w, h = min(width, round(height * _ASPECTS[1])), min(height, round(width / _ASPECTS[0]))
        return (width - w) // 2, (height - h) // 2, w, h


def _is_sliver(image: Image.Image) -> bool:
    return max(image.size) > _LONGEST_RESIZE * min(image.size)
