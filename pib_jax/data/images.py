"""The one image decoder, for training, evaluation and prediction alike."""

import io
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

import numpy as np
from PIL import Image, ImageCms, ImageOps

from pib_jax.errors import UserError

ImageLike: TypeAlias = str | Path | Image.Image | np.ndarray

FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM")
MAX_PIXELS = 300_000_000
"""Half as much again as a 200-megapixel phone camera gives."""
BACKGROUND = (255, 255, 255)
"""What shows through transparent pixels."""

# HEIC, AVIF and JPEG XL are listed so that they are reported, not passed over.
IMAGE_SUFFIXES = tuple(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png webp tif tiff bmp gif ppm pgm pbm pnm "  # noqa: SIM905
    "heic heif avif jxl".split()
)
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM....\0\0\0\0|GIF8[79]a|P[1-6]\s+[#\d]",
    re.DOTALL,
)
_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "$recycle.bin"}
_BITS_PER_SAMPLE, _PHOTOMETRIC = 258, 262  # TIFF tags.


def allow_large_images() -> None:
    """Pillow warns at 89 megapixels and refuses twice that, which real cameras exceed.

    Its limit belongs to the whole process, so only the command line lifts it.
    """
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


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
    """An image file as a viewer shows it: upright, 8-bit RGB, on white. `name` is for errors."""
    if not isinstance(file, bytes):
        file, name = read_file(file), str(file)
    if not file:
        raise ImageError(name, "the file is empty")
    limit = min(MAX_PIXELS, 2 * (Image.MAX_IMAGE_PIXELS or MAX_PIXELS))
    too_large = ImageError(name, f"it has more than {limit:,} pixels; scale it down")
    try:
        image = Image.open(io.BytesIO(file), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        image.load()
        _turn_upright(image)
        return _to_rgb(image, name)
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise ImageError(name, _why_unidentified(file)) from None
    except (ImageError, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers raise many kinds on damaged input.
        raise ImageError(name, f"the file is damaged or cut short ({error})") from None


def as_image(image: ImageLike | bytes) -> Image.Image:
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
            _turn_upright(image)
        return _to_rgb(image, "the image")
    pixels = np.asarray(image)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if pixels.ndim not in (2, 3) or not pixels.size or (pixels.ndim == 3 and pixels.shape[2] > 4):
        raise ImageError("the array", f"its shape is {pixels.shape}, not [height, width, channels]")
    if pixels.dtype != np.uint8 and (pixels.dtype != np.uint16 or pixels.ndim == 3):
        raise ImageError("the array", f"it holds {pixels.dtype}; convert it to uint8, 0 to 255")
    return _to_rgb(Image.fromarray(pixels), "the array")


def _why_unidentified(data: bytes) -> str:
    if _SIGNATURE.match(data):
        return "the file is damaged, or is a kind of its format that Pillow does not read"
    if data[4:8] == b"ftyp":
        return "it is a HEIC or AVIF file; convert it to JPEG or PNG"
    if data.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; run `git lfs pull`"
    return "it is not a JPEG, PNG, WebP, TIFF, BMP, GIF or PPM image"


def _turn_upright(image: Image.Image) -> None:
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except Exception:  # Viewers show a picture whose EXIF block is broken, and so do we.
        return


def _to_rgb(image: Image.Image, name: str) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_eight_bits(image, name)
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        return _apply_print_profile(image)
    if image.has_transparency_data:
        backdrop = Image.new("RGBA", image.size, BACKGROUND)
        image = Image.alpha_composite(backdrop, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image, name: str) -> Image.Image:
    """Scales deep grey by its bit depth, where Pillow's own conversion clips it to white."""
    tags = getattr(image, "tag_v2", {})
    values = np.asarray(image)
    top = 1 if image.mode == "F" else 4095 if tags.get(_BITS_PER_SAMPLE) == (12,) else 65535
    if not (values.min() >= 0 and values.max() <= top):
        cause = f"its values run from {values.min():g} to {values.max():g}, outside 0 to {top}"
        raise ImageError(name, f"{cause}; save it with 8 or 16 bits")
    grey = np.rint(values.astype(np.float32) * np.float32(255 / top)).astype(np.uint8)
    if tags.get(_PHOTOMETRIC) == 0:  # Zero is white.
        grey = 255 - grey
    if isinstance(clear := image.info.get("transparency"), int):
        grey[values == clear] = BACKGROUND[0]
    return Image.fromarray(grey)


def _apply_print_profile(image: Image.Image) -> Image.Image:
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
        screen = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, profile, screen, outputMode="RGB") or image
    except (OSError, ImageCms.PyCMSError):
        return image.convert("RGB")


def is_litter(name: str) -> bool:
    """Whether a file or folder is one that operating systems and editors leave behind."""
    return name.startswith((".", "~$")) or name.lower() in _LITTER


def is_image_file(path: str | Path) -> bool:
    """Whether a file is named like an image or starts like one."""
    if str(path).lower().endswith(IMAGE_SUFFIXES):
        return True
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            return _SIGNATURE.match(file.read(16)) is not None
    except OSError:
        return False


def list_folder(folder: str | Path) -> list[os.DirEntry[str]]:
    """A folder's entries without litter, sorted by name."""
    try:
        with os.scandir(folder) as entries:
            return sorted((e for e in entries if not is_litter(e.name)), key=lambda e: e.name)
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}.") from None


def images_under(folder: str | Path, ancestors: tuple[Path, ...] = ()) -> Iterator[str]:
    """The image files in a folder and below. Links are followed, but not round in a circle."""
    real = Path(folder).resolve()
    if real in ancestors:
        return
    for entry in list_folder(folder):
        if entry.is_dir():
            yield from images_under(entry.path, (*ancestors, real))
        elif (entry.is_file() or entry.is_symlink()) and is_image_file(entry.path):
            yield entry.path


def find_images(paths: Iterable[Path]) -> Iterator[Path]:
    """Each named file, and the images under each named folder."""
    for path in map(Path, paths):
        if path.is_dir():
            yield from map(Path, images_under(path))
        elif path.exists():
            yield path
        else:
            raise UserError(f"{path} does not exist.")
