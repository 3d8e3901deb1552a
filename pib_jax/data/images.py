"""Images in the forms that users give them, and the image files in a folder."""

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from pib_jax.data import decoder
from pib_jax.errors import UserError

ImageLike: TypeAlias = str | Path | bytes | Image.Image | np.ndarray

# HEIC, AVIF and JPEG XL are listed so that they are reported, not passed over.
IMAGE_SUFFIXES = tuple(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png webp tif tiff bmp gif ppm pgm pbm pnm "  # noqa: SIM905
    "heic heif avif jxl".split()
)
_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "$recycle.bin"}
DEEPEST_FOLDER = 64
_MOST_ROUTES = 16  # To one folder. Links that fork at each level would give millions.


class ImageError(UserError):
    """An image that cannot be read."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(name, cause)
        self.name, self.cause = name, cause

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


def decode(file: str | Path | bytes, name: str = "the image") -> Image.Image:
    """An image file as a viewer shows it. `name` is for errors."""
    if not isinstance(file, bytes):
        file, name = read_file(file), str(file)
    return _named(name, decoder.decode_bytes, file)


def _named(name: str, read: Callable[[Any], Image.Image], source: Any) -> Image.Image:
    try:
        return read(source)
    except decoder.DecodeError as error:
        raise ImageError(name, str(error)) from None


def as_image(image: ImageLike) -> Image.Image:
    """RGB from a file, a PIL image, or an integer array [H, W] or [H, W, 1 to 4]."""
    if isinstance(image, str | Path | bytes):
        return decode(image)
    if isinstance(image, Image.Image):
        try:
            image.load()
        except (OSError, ValueError) as error:
            raise ImageError("the image", f"it is damaged or closed ({error})") from None
        if image.getexif():
            image = image.copy()
            decoder.turn_upright(image)
        return _named("the image", decoder.to_rgb, image)
    pixels = np.asarray(image)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if pixels.ndim not in (2, 3) or not pixels.size or (pixels.ndim == 3 and pixels.shape[2] > 4):
        raise ImageError("the array", f"its shape is {pixels.shape}, not [height, width, channels]")
    if pixels.dtype != np.uint8 and (pixels.dtype != np.uint16 or pixels.ndim == 3):
        raise ImageError("the array", f"it holds {pixels.dtype}; convert it to uint8, 0 to 255")
    return _named("the array", decoder.to_rgb, Image.fromarray(pixels))


def is_litter(name: str) -> bool:
    """Whether a file or folder is one that operating systems and editors leave behind."""
    return name.startswith((".", "~$")) or name.lower() in _LITTER


def is_image_file(path: str | Path) -> bool:
    """Whether a file is named like an image or starts like one."""
    if str(path).lower().endswith(IMAGE_SUFFIXES):
        return True
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            return decoder.SIGNATURE.match(file.read(16)) is not None
    except OSError:
        return False


def list_folder(folder: str | Path) -> list[os.DirEntry[str]]:
    """A folder's entries without litter, sorted by name."""
    try:
        with os.scandir(folder) as entries:
            return sorted((e for e in entries if not is_litter(e.name)), key=lambda e: e.name)
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}.") from None


def images_under(folder: str | Path) -> Iterator[str]:
    """The image files in a folder and below. Links are followed, but not round in a circle."""
    visits = collections.Counter[Path]()

    def walk(place: str | Path, ancestors: tuple[Path, ...]) -> Iterator[str]:
        real = Path(place).resolve()
        if real in ancestors:
            return
        visits[real] += 1
        if len(ancestors) > DEEPEST_FOLDER:
            raise too_deep(folder)
        if visits[real] > _MOST_ROUTES:
            raise UserError(
                f"Links under {folder} lead to {real} in more than {_MOST_ROUTES} ways. "
                "Remove the links that repeat it."
            )
        for entry in list_folder(place):
            if entry.is_dir():
                yield from walk(entry.path, (*ancestors, real))
            elif (entry.is_file() or entry.is_symlink()) and is_image_file(entry.path):
                yield entry.path

    return walk(folder, ())


def too_deep(folder: str | Path) -> UserError:
    return UserError(
        f"{folder} has folders more than {DEEPEST_FOLDER} levels deep. Move the images further up."
    )


def find_images(paths: Iterable[Path]) -> Iterator[Path]:
    """Each named file, and the images under each named folder."""
    for path in map(Path, paths):
        if path.is_dir():
            yield from map(Path, images_under(path))
        elif path.exists():
            yield path
        else:
            raise UserError(f"{path} does not exist.")
