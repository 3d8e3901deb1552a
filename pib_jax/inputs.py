"""The shape of a model's input, and how an image is brought to it. An export copies this file."""

import dataclasses
from typing import Any

import numpy as np
from PIL import Image

_BICUBIC = Image.Resampling.BICUBIC
_LONGEST_RESIZE = 32  # In shorter sides. Beyond it, only the part that is kept gets resized.


@dataclasses.dataclass(frozen=True)
class InputSpec:
    size: int  # As `data.image_size`, an `Architecture` and model.json state it.

    @property
    def shape(self) -> tuple[int, int, int]:
        """Height, width and channels."""
        return self.size, self.size, 3

    @property
    def pixels(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def shorter_side(self) -> int:
        """Of an image that is about to be cropped."""
        return round(self.size * 256 / 224)

    def grid(self, patch: int) -> tuple[int, int]:
        """The rows and columns of its patches."""
        return self.shape[0] // patch, self.shape[1] // patch

    def stretch(self, image: Image.Image, box: Any = None) -> np.ndarray:
        return np.asarray(image.resize(self.shape[1::-1], _BICUBIC, box))

    def covering(self, width: int, height: int) -> tuple[int, int]:
        """The width and height that such an image is resized to before it is cropped."""
        wanted, shorter = self.shorter_side, min(width, height)
        return wanted * width // shorter, wanted * height // shorter

    def cover(self, image: Image.Image) -> Image.Image:
        """At that size. A sliver would be too large, and stays as it is."""
        sliver = max(image.size) > _LONGEST_RESIZE * min(image.size)
        return image if sliver else image.resize(self.covering(*image.size), _BICUBIC)

    def crop(self, image: Image.Image, corner: tuple[int, int] | None = None) -> np.ndarray:
        """A window of the covering image, by its left and top. The default is the centre."""
        (height, width, _), (wide, high) = self.shape, self.covering(*image.size)
        left, top = corner or (round((wide - width) / 2), round((high - height) / 2))
        right, bottom, (x, y) = left + width, top + height, image.size
        if (image := self.cover(image)).size == (wide, high):
            return np.asarray(image.crop((left, top, right, bottom)))
        box = left * x / wide, top * y / high, right * x / wide, bottom * y / high
        return self.stretch(image, box)

    def describe(self, crops: bool) -> dict[str, Any]:
        """What `crop`, or else `stretch`, does, for someone who must do the same elsewhere."""
        sides = {"width": self.shape[1], "height": self.shape[0]}
        how = {"filter": "bicubic", "antialias": True, "library": "Pillow"}
        if not crops:
            return {"resize": {"mode": "stretch", **sides, **how}, "crop": None}
        resize = {"mode": "shorter_side", "shorter_side": self.shorter_side}
        resize["longer_side"] = "floor(shorter_side * longer / shorter)"
        offset = "(side - size) / 2, rounded half to even"
        return {"resize": resize | how, "crop": {"mode": "centre", **sides, "offset": offset}}
