"""Images in the forms that users give them.

One decoder serves training, prediction and the exported script. It reads what Pillow reads, apart
from EPS, and finds JPEG, PNG, WebP, TIFF, BMP, GIF and PPM whatever the extension says. HEIC needs
the `heic` extra. Camera RAW files are left out. Every resize is Pillow's antialiased bicubic.

- EXIF rotation and colour profiles are applied. Benchmarks ignore RGB and grey profiles, as
  published scores do.
- Transparency is composited on white. Of several frames or pages, the first is used.
- Images of more than 8 bits are scaled to the sensor's range, which is found from the training
  images and stored as `data.pixel_range`. A 16-bit colour TIFF in separate planes is refused,
  unless it is compressed and fills its range.
- An image of over 67 megapixels is shrunk as it is decoded. One of over 300 megapixels, or 2 GB, is
  refused.
- Unreadable files are listed before training starts. `data.skip_unreadable=True` trains without
  them.
"""

import io
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from PIL import Image, ImageFile

from pib_jax.data import decoder
from pib_jax.data.colours import DecodeError
from pib_jax.errors import UserError

ImageLike: TypeAlias = str | Path | bytes | Image.Image | np.ndarray

# HEIC and JPEG XL are listed so that they are reported where they cannot be read.
IMAGE_SUFFIXES = tuple(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png webp tif tiff bmp gif ppm pgm pbm pnm "  # noqa: SIM905
    "heic heif avif jxl".split()
)
RAW_SUFFIXES = (".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".rw2", ".srw")
_SHARED_FILES = threading.Lock()  # A list may hold one open image twice.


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
        return decoder.read_bytes(path)
    except DecodeError as error:
        raise ImageError(str(path), str(error)) from None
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
    except DecodeError as error:
        raise ImageError(name, str(error), error.deep_values) from None


def as_image(
    image: ImageLike, pixel_range: Sequence[float] = (), name: str = "the image"
) -> Image.Image:
    """RGB from a file, a PIL image, or an integer array [H, W] or [H, W, 1 to 4]."""
    if isinstance(image, str | Path | bytes):
        return decode(image, name, pixel_range)
    if isinstance(image, Image.Image):
        if file := _file_behind(image):
            return decode(file, name, pixel_range)
        return _named(name, decoder.as_shown, _loaded(image), pixel_range)
    pixels = _as_array(image)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if pixels.ndim not in (2, 3) or not pixels.size or (pixels.ndim == 3 and pixels.shape[2] > 4):
        raise ImageError("the array", f"its shape is {pixels.shape}, not [height, width, channels]")
    if pixels.dtype != np.uint8 and (pixels.dtype != np.uint16 or pixels.ndim == 3):
        raise ImageError("the array", f"it holds {pixels.dtype}; convert it to uint8, 0 to 255")
    return _named("the array", decoder.as_shown, Image.fromarray(pixels), pixel_range)


def snapshot(image: ImageLike) -> ImageLike:
    """What an image is now, whatever becomes of its buffer or its open file."""
    if isinstance(image, str | Path | bytes):
        return image
    if isinstance(image, Image.Image):
        return _file_behind(image) or _loaded(image).copy()
    return _as_array(image).copy()


def _as_array(image: Any) -> np.ndarray:
    try:
        return np.asarray(image)
    except ValueError:  # Such as an image paired with its label.
        raise ImageError(f"the {type(image).__name__}", "it is no array of pixels") from None


def unconverted(image: Image.Image) -> Image.Image:
    """A decoded image before its colour profile, which libraries apply with their own rounding."""
    return image.info.get("unconverted", image)


def _loaded(image: Image.Image) -> Image.Image:
    try:
        image.load()
    except (OSError, ValueError, AssertionError, AttributeError) as error:
        raise ImageError("the image", f"it is damaged or closed ({error})") from None
    return image


def _file_behind(image: Image.Image) -> bytes | None:
    """The file of a PIL image that is still as it was opened, where the file says more.

    Pillow scrambles a rotated TIFF that it maps into memory, and cuts deep colour to 8 bits.
    """
    if not isinstance(image, ImageFile.ImageFile) or image.format not in ("TIFF", "PNG", "PPM"):
        return None
    try:
        if image.tile and image.fp:
            with _SHARED_FILES:
                image.fp.seek(0)
                data = image.fp.read()
            twin = Image.open(io.BytesIO(data))
            wanted = image.format == "TIFF" or decoder.is_deep_colour(twin)
            return data if wanted and not image.tell() else None
        with Image.open(image.filename) as twin:
            wanted = image.format == "TIFF" or decoder.is_deep_colour(twin)
            same = wanted and (twin.tobytes(), twin.size) == (_loaded(image).tobytes(), image.size)
        return read_file(os.fsdecode(image.filename)) if same else None
    except (OSError, ValueError):  # Its file is gone or closed, so its pixels are all there is.
        return None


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
