"""The one image decoder, for training, evaluation, prediction and the exported script.

An export carries a copy of this file's code, so it imports nothing from pib_jax.
"""

import io
import re
import warnings

import numpy as np
from PIL import Image, ImageCms, ImageOps

FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM")
MAX_PIXELS = 300_000_000
"""Half as much again as a 200-megapixel phone camera gives."""
BACKGROUND = (255, 255, 255)
"""What shows through transparent pixels."""

SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM....\0\0\0\0|GIF8[79]a|P[1-6]\s+[#\d]",
    re.DOTALL,
)
_BITS_PER_SAMPLE, _PHOTOMETRIC = 258, 262  # TIFF tags.


class DecodeError(OSError, ValueError):
    """Says why the bytes or values are no usable image."""


def allow_large_images() -> None:
    """Pillow warns at 89 megapixels and refuses twice that, which real cameras exceed.

    Its limit belongs to the whole process, so only the command line lifts it.
    """
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def decode_bytes(data: bytes) -> Image.Image:
    """An image file as a viewer shows it: upright, 8-bit RGB, on white."""
    if not data:
        raise DecodeError("the file is empty")
    limit = min(MAX_PIXELS, 2 * (Image.MAX_IMAGE_PIXELS or MAX_PIXELS))
    too_large = DecodeError(f"it has more than {limit:,} pixels; scale it down")
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        image.load()
        turn_upright(image)
        return to_rgb(image)
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise DecodeError(_why_unidentified(data)) from None
    except (DecodeError, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers raise many kinds on damaged input.
        raise DecodeError(f"the file is damaged or cut short ({error})") from None


def _why_unidentified(data: bytes) -> str:
    if SIGNATURE.match(data):
        return "the file is damaged, or is a kind of its format that Pillow does not read"
    if data[4:8] == b"ftyp":
        return "it is a HEIC or AVIF file; convert it to JPEG or PNG"
    if data.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; run `git lfs pull`"
    return "it is not a JPEG, PNG, WebP, TIFF, BMP, GIF or PPM image"


def turn_upright(image: Image.Image) -> None:
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except Exception:  # Viewers show a picture whose EXIF block is broken, and so do we.
        return


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_eight_bits(image)
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        return _apply_print_profile(image)
    if image.has_transparency_data:
        backdrop = Image.new("RGBA", image.size, BACKGROUND)
        image = Image.alpha_composite(backdrop, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scales deep grey by its bit depth, where Pillow's own conversion clips it to white."""
    tags = getattr(image, "tag_v2", {})
    values = np.asarray(image)
    top = 1 if image.mode == "F" else 4095 if tags.get(_BITS_PER_SAMPLE) == (12,) else 65535
    if not (values.min() >= 0 and values.max() <= top):
        cause = f"its values run from {values.min():g} to {values.max():g}, outside 0 to {top}"
        raise DecodeError(f"{cause}; save it with 8 or 16 bits")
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
