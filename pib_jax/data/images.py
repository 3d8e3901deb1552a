"""Images in the forms that users give them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from pib_jax.data import decoder
from pib_jax.errors import UserError

ImageLike: TypeAlias = str | Path | bytes | Image.Image | np.ndarray

# HEIC and JPEG XL are listed so that they are reported where they cannot be read.
IMAGE_SUFFIXES = tuple(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png webp tif tiff bmp gif ppm pgm pbm pnm "  # noqa: SIM905
    "heic heif avif jxl".split()
)
RAW_SUFFIXES = (".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".rw2", ".srw")


class ImageError(UserError):
    """An image that cannot be read."""

    def __init__(
        self, name: str, cause: str, deep_values: tuple[float, float] | None = None
    ) -> None:
        super().__init__(name, cause, deep_values)
        self.name, self.cause = name, cause
        self.deep_values = deep_values  # The least and greatest, if it only lacks a range.

    def __str__(self) -> str:
        return f"Cannot read {self.name}: {self.cause}."


def read_file(path: str | Path) -> bytes:
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            return file.read()
    except OSError as error:
        raise ImageError(str(path), str(error.strerror).lower()) from None
    except ValueError:
        raise ImageError(repr(str(path)), "no file can have this name") from None


def decode(
    file: str | Path | bytes, name: str = "the image", pixel_range: Sequence[float] = ()
) -> Image.Image:
    """An image file as a viewer shows it. `name` is for errors."""
    if not isinstance(file, bytes):
        file, name = read_file(file), str(file)
    return _named(name, decoder.decode_bytes, file, pixel_range)


def _named(name: str, read: Callable[..., Image.Image], *arguments: Any) -> Image.Image:
    try:
        return read(*arguments)
    except decoder.DecodeError as error:
        raise ImageError(name, str(error), error.deep_values) from None


def as_image(
    image: ImageLike, pixel_range: Sequence[float] = (), name: str = "the image"
) -> Image.Image:
    """RGB from a file, a PIL image, or an integer array [H, W] or [H, W, 1 to 4]."""
    if isinstance(image, str | Path | bytes):
        return decode(image, name, pixel_range)
    if isinstance(image, Image.Image):
        try:
            image.load()
        except (OSError, ValueError) as error:
            raise ImageError("the image", f"it is damaged or closed ({error})") from None
        if image.getexif():
            image = image.copy()
            decoder.turn_upright(image)
        return _named("the image", decoder.to_rgb, image, pixel_range)
    pixels = np.asarray(image)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if pixels.ndim not in (2, 3) or not pixels.size or (pixels.ndim == 3 and pixels.shape[2] > 4):
        raise ImageError("the array", f"its shape is {pixels.shape}, not [height, width, channels]")
    if pixels.dtype != np.uint8 and (pixels.dtype != np.uint16 or pixels.ndim == 3):
        raise ImageError("the array", f"it holds {pixels.dtype}; convert it to uint8, 0 to 255")
    return _named("the array", decoder.to_rgb, Image.fromarray(pixels), pixel_range)


def is_common_image(path: str | Path) -> bool:
    """Whether a file is named like one of the usual formats, or starts like one."""
    if str(path).lower().endswith(IMAGE_SUFFIXES):
        return True
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            return decoder.SIGNATURE.match(file.read(16)) is not None
    except OSError:
        return False


def is_image_file(path: str | Path) -> bool:
    """A rarer format counts if both the name and the header say so, since .pcd or .fit may be
    anything. A RAW file starts like a TIFF, but Pillow would read only its thumbnail."""
    if str(path).lower().endswith(RAW_SUFFIXES):
        return False
    if is_common_image(path):
        return True
    if Image.registered_extensions().get(Path(path).suffix.lower()) not in decoder.formats():
        return False
    try:
        with Image.open(path, formats=decoder.formats()):
            return True
    except Exception:  # Pillow's parsers raise many kinds.
        return False
