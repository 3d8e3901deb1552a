"""The shape of a model's input, and how an image is brought to it. An export copies this file."""

import dataclasses
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

_BICUBIC = Image.Resampling.BICUBIC
_LONGEST_RESIZE = 32  # In shorter sides. Beyond it, only the part that is kept gets resized.


Size: TypeAlias = int | str
"""A square's side, or `HEIGHTxWIDTH`."""


def sides(size: Size) -> tuple[int, int]:
    """Height and width."""
    height, _, width = str(size).partition("x")
    return int(height), int(width or height)


def size_of(height: int, width: int) -> Size:
    return height if height == width else f"{height}x{width}"


@dataclasses.dataclass(frozen=True)
class InputSpec:
    size: Size  # As `data.image_size` and model.json state it.
    tile_size: int = 0  # The model cuts a longer side into equal parts. 0 is off.

    @property
    def shape(self) -> tuple[int, int, int]:
        """Height, width and channels."""
        return *sides(self.size), 3

    @property
    def is_square(self) -> bool:
        return self.shape[0] == self.shape[1]

    @property
    def tiles(self) -> tuple[int, int]:
        """Their rows and columns."""
        down, across = (-(-side // (self.tile_size or side)) for side in sides(self.size))
        return down, across

    @property
    def tile_count(self) -> int:
        return self.tiles[0] * self.tiles[1]

    @property
    def tile(self) -> "InputSpec":
        """What the backbone sees at a time."""
        return InputSpec(size_of(self.shape[0] // self.tiles[0], self.shape[1] // self.tiles[1]))

    def cut(self, images: Any) -> Any:
        """From [B, height, width, 3] to the tiles, image by image and row by row."""
        (down, across), (height, width, _) = self.tiles, self.tile.shape
        cells = images.reshape(-1, down, height, across, width, 3)
        return cells.swapaxes(2, 3).reshape(-1, height, width, 3)

    def laid_out(self, values: Any) -> Any:
        """From the tiles' patches, [B * tiles, N, ...], to [B, rows, columns, ...]."""
        (down, across), (height, width, _) = self.tiles, self.tile.shape
        rows, rest = round((values.shape[1] * height / width) ** 0.5), values.shape[2:]
        cells = values.reshape(-1, down, across, rows, values.shape[1] // rows, *rest)
        return cells.swapaxes(2, 3).reshape(len(cells), down * rows, -1, *rest)

    @property
    def pixels(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def shorter_side(self) -> int:
        """Of an image that is about to be cropped, which only a square input is."""
        return round(self.shape[0] * 256 / 224)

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
        box = {"width": self.shape[1], "height": self.shape[0]}
        tiles = {
            "rows": self.tiles[0],
            "columns": self.tiles[1],
            "cut_by": "the model, from the whole resized image",
        }
        cut = {"tiles": tiles if self.tile_count > 1 else None}
        how = {"filter": "bicubic", "antialias": True, "library": "Pillow"}
        if not crops:
            return {"resize": {"mode": "stretch", **box, **how}, "crop": None, **cut}
        resize = {"mode": "shorter_side", "shorter_side": self.shorter_side}
        resize["longer_side"] = "floor(shorter_side * longer / shorter)"
        offset = "(side - size) / 2, rounded half to even"
        return {"resize": resize | how, "crop": {"mode": "centre", **box, "offset": offset}, **cut}
