"""Seeded damage to images. It is a small check of pib_jax's own, and no published benchmark."""

import io
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from pib_jax.data.dataset import Source

_LARGEST_SIDE = 256  # Of the shorter one. On a larger image, resizing would undo the damage.


def _noise(image: Image.Image, spread: float, rng: np.random.Generator) -> Image.Image:
    pixels = np.asarray(image) + rng.normal(0, 255 * spread, (image.height, image.width, 3))
    return Image.fromarray(np.rint(pixels).clip(0, 255).astype(np.uint8))


def _blur(image: Image.Image, radius: float, _: np.random.Generator) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(radius * min(image.size)))


def _jpeg(image: Image.Image, quality: float, _: np.random.Generator) -> Image.Image:
    image.save(buffer := io.BytesIO(), "JPEG", quality=int(quality))
    return Image.open(buffer).convert("RGB")


def _contrast(image: Image.Image, kept: float, _: np.random.Generator) -> Image.Image:
    return ImageEnhance.Contrast(image).enhance(kept)


def _occlusion(image: Image.Image, area: float, rng: np.random.Generator) -> Image.Image:
    width, height = (round(side * area**0.5) for side in image.size)
    left = int(rng.integers(image.width - width + 1))
    top = int(rng.integers(image.height - height + 1))
    covered = image.copy()
    covered.paste((128, 128, 128), (left, top, left + width, top + height))
    return covered


Damage = Callable[[Image.Image, float, np.random.Generator], Image.Image]
CORRUPTIONS: dict[str, tuple[Damage, str, tuple[float, ...]]] = {
    "noise": (_noise, "standard deviation, of the range", (0.02, 0.05, 0.1)),
    "blur": (_blur, "radius, of the shorter side", (0.01, 0.02, 0.04)),
    "jpeg": (_jpeg, "quality", (50, 25, 10)),
    "contrast": (_contrast, "share kept", (0.6, 0.4, 0.2)),
    "occlusion": (_occlusion, "share covered", (0.1, 0.25, 0.5)),
}
"""Each one's function, what its strength means, and the strengths from mild to severe."""


class Corrupted:
    """A source whose images depend on their place in it and the seed, and never on the run."""

    def __init__(self, source: Source, kind: str, strength: float, seed: int) -> None:
        self.labels, self.name = source.labels, source.name
        self._source, self._kind, self._strength, self._seed = source, kind, strength, seed

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        image, label = self._source[index]
        if (scale := _LARGEST_SIDE / min(image.size)) < 1:
            size = round(image.width * scale), round(image.height * scale)
            image = image.resize(size, Image.Resampling.BICUBIC)
        if self._kind == "clean":
            return image, label
        rng = np.random.default_rng([self._seed, index, *self._kind.encode()])
        return CORRUPTIONS[self._kind][0](image, self._strength, rng), label
