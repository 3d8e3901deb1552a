"""The one image decoder, for training, evaluation, prediction and the exported script.

An export carries a copy of this file's code, so it imports nothing from pib_jax.
"""

import functools
import io
import re
import warnings
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageCms, ImageOps

COMMON_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM")
# EPS is a program for Ghostscript, and of the others Pillow reads only the header.
_UNREAD_FORMATS = ("EPS", "BUFR", "GRIB", "HDF5", "MPEG", "WMF")
_HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"hevx", b"heim", b"heis", b"mif1", b"msf1")
MAX_PIXELS = 300_000_000
"""Half as much again as a 200-megapixel phone camera gives."""
BACKGROUND = (255, 255, 255)
"""What shows through transparent pixels."""

SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM....\0\0\0\0|GIF8[79]a|P[1-6]\s+[#\d]",
    re.DOTALL,
)
_BITS_PER_SAMPLE, _PHOTOMETRIC, _SAMPLES, _EXTRA_SAMPLES = 258, 262, 277, 338  # TIFF tags.


class DecodeError(OSError, ValueError):
    """Says why the bytes or values are no usable image."""

    def __init__(self, cause: str, deep_values: tuple[float, float] | None = None) -> None:
        super().__init__(cause)
        self.deep_values = deep_values  # The least and greatest, if it only lacks a range.


def allow_large_images() -> None:
    """Pillow warns at 89 megapixels and refuses twice that, which real cameras exceed.

    Its limit belongs to the whole process, so only the command line lifts it.
    """
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@functools.cache
def formats() -> tuple[str, ...]:
    """Those that the installed Pillow reads."""
    Image.init()
    return tuple(dict.fromkeys(f for f in (*COMMON_FORMATS, *Image.ID) if f not in _UNREAD_FORMATS))


def decode_bytes(data: bytes, pixel_range: Sequence[float] = ()) -> Image.Image:
    """An image file as a viewer shows it: upright, 8-bit RGB, on white.

    `pixel_range` gives black and white for grey of more than 8 bits. The result's `info` tells
    the `format`, what was `dropped`, and the least and greatest of any `deep_values`.
    """
    if not data:
        raise DecodeError("the file is empty")
    limit = min(MAX_PIXELS, 2 * (Image.MAX_IMAGE_PIXELS or MAX_PIXELS))
    too_large = DecodeError(f"it has more than {limit:,} pixels; scale it down")
    try:
        image = _open(data)
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        about = {"format": image.format or "HEIF", "dropped": _dropped(image)}
        image.load()
        turn_upright(image)
        image = to_rgb(image, pixel_range)
        image.info.update(about)
        return image
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise DecodeError(_why_unidentified(data)) from None
    except (DecodeError, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers raise many kinds on damaged input.
        raise DecodeError(f"the file is damaged or cut short ({error})") from None


def _open(data: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data), formats=formats())
    except Image.UnidentifiedImageError:
        if data[4:8] != b"ftyp" or data[8:12] not in _HEIC_BRANDS:
            raise
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        cause = "it is a HEIC file; `pip install pillow-heif`, or convert it to JPEG"
        raise DecodeError(cause) from None
    return HeifImageFile(io.BytesIO(data))


def _dropped(image: Image.Image) -> str:
    """A phone's second picture in a JPEG is a preview or a depth map, and so no loss."""
    tags = getattr(image, "tag_v2", {})
    colours = 1 if tags.get(_PHOTOMETRIC) in (0, 1, 3) else 4 if image.mode == "CMYK" else 3
    if tags.get(_SAMPLES, 1) > colours and tags.get(_EXTRA_SAMPLES) not in ((1,), (2,)):
        return "bands"
    return "pages" if image.format != "MPO" and getattr(image, "is_animated", False) else ""


def _why_unidentified(data: bytes) -> str:
    if SIGNATURE.match(data):
        return "the file is damaged, or is a kind of its format that Pillow does not read"
    if data[4:8] == b"ftyp":
        return "it is a video, or an AVIF file that this Pillow does not read"
    if data.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; run `git lfs pull`"
    return "it is not a JPEG, a PNG or any other image that Pillow reads"


def turn_upright(image: Image.Image) -> None:
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except Exception:  # Viewers show a picture whose EXIF block is broken, and so do we.
        return


def to_rgb(image: Image.Image, pixel_range: Sequence[float] = ()) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_eight_bits(image, pixel_range)
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        return _apply_print_profile(image)
    if image.has_transparency_data:
        backdrop = Image.new("RGBA", image.size, BACKGROUND)
        image = Image.alpha_composite(backdrop, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image, pixel_range: Sequence[float]) -> Image.Image:
    """Scales deep grey by its bit depth, where Pillow's own conversion clips it to white."""
    tags = getattr(image, "tag_v2", {})
    values = np.asarray(image)
    top = 1 if image.mode == "F" else 4095 if tags.get(_BITS_PER_SAMPLE) == (12,) else 65535
    (black, white), least, most = pixel_range or (0, top), values.min(), values.max()
    if np.isnan(least):
        raise DecodeError("some of its values are NaN")
    if not pixel_range and (least < 0 or most > top):
        cause = f"its values run from {least:g} to {most:g}, outside 0 to {top}"
        cause += "; give black and white as data.pixel_range"
        raise DecodeError(cause, (float(least), float(most)))
    scaled = (values.astype(np.float32) - np.float32(black)) * np.float32(255 / (white - black))
    grey = np.rint(scaled.clip(0, 255)).astype(np.uint8)
    if tags.get(_PHOTOMETRIC) == 0:  # Zero is white.
        grey = 255 - grey
    if isinstance(clear := image.info.get("transparency"), int):
        grey[values == clear] = BACKGROUND[0]
    result = Image.fromarray(grey)
    result.info["deep_values"] = float(least), float(most)
    return result


def _apply_print_profile(image: Image.Image) -> Image.Image:
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
        screen = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, profile, screen, outputMode="RGB") or image
    except (OSError, ImageCms.PyCMSError):
        return image.convert("RGB")
