"""The one image decoder, for training, evaluation, prediction and the exported script.

An export carries a copy of this file's code, and of the one module of pib_jax that it imports.
"""

import contextlib
import functools
import io
import os
import re
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import IO, Any

from PIL import ExifTags, Image, ImageFile

from pib_jax.data.colours import FULL_SIZE, DecodeError, has_further_bands, in_srgb, to_rgb

COMMON_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM")
# EPS is a program for Ghostscript, and of the others Pillow reads only the header.
_UNREAD_FORMATS = ("EPS", "BUFR", "GRIB", "HDF5", "MPEG", "WMF")
_HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"hevx", b"heim", b"heis", b"mif1", b"msf1")
MAX_PIXELS = 300_000_000
"""Half as much again as a 200-megapixel phone camera gives."""
_MAX_BYTES = 2 << 30  # That many pixels take less, even in 16-bit colour without compression.
_READ_UNSEEN = 32 << 20  # Bytes. A larger file must show by its header that it is an image.
_BESIDE_PIXELS = 256 << 20  # Bytes. A phone may append a video to a photo.
_ONE_LARGE_IMAGE = threading.Lock()  # However many threads decode.

SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM....\0\0\0\0|GIF8[79]a|P[1-6]\s+[#\d]",
    re.DOTALL,
)
_DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA);16([BLN])")  # Pillow's names for how pixels are stored.
_BITS, _PLANAR = 258, 284  # TIFF tags.
_NEARLY_BLACK = 64  # Of 255. Fourteen bits in sixteen stay below it.
_TURNS = {  # By EXIF's orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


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


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    """The bytes of an image file. A large file that is none is refused from its start."""
    with open(path, "rb") as file:  # noqa: PTH123
        if (size := os.fstat(file.fileno()).st_size) > _READ_UNSEEN:
            _check_large(file, size)
            file.seek(0)
        return file.read()


def _check_large(file: IO[bytes], size: int) -> None:
    start, room = file.read(1 << 18), _MAX_BYTES
    if size <= room or not SIGNATURE.match(start):
        # A JPEG's header has a marker every 64 kB. Pillow would search all of the file for one.
        ends = start.startswith(b"\xff\xd8") and b"\xff" not in start[1 << 17 :]
        with _causes(start):
            image = _open(io.BytesIO(start) if ends else file)
            if not getattr(image, "is_animated", False):
                room = min(room, _BESIDE_PIXELS + 16 * image.width * image.height)
    if size > room:
        raise DecodeError(f"it takes {size / 1e9:.1f} GB, which is too much for its picture")


def decode_bytes(data: bytes, pixel_range: Sequence[float] = ()) -> Image.Image:
    """An image file as a viewer shows it: upright, 8-bit sRGB, on white.

    `pixel_range` gives black and white for values of more than 8 bits. The result's `info` tells
    the `format`, what was `dropped`, the least and greatest of any `deep_values`, and the
    `full_size` of a very large image, which is shrunk.
    """
    if not data:
        raise DecodeError("the file is empty")
    with _causes(data):
        image = _open(io.BytesIO(data))
        image.info.update(format=image.format or "HEIF", dropped=_dropped(image))
        large = image.width * image.height > FULL_SIZE
        with _ONE_LARGE_IMAGE if large else contextlib.nullcontext():
            low = _low_bytes(image, _open(io.BytesIO(data))) if is_deep_colour(image) else None
            image.load()
            _check_planes(image)
            return as_shown(image, pixel_range, low)


def as_shown(
    image: Image.Image, pixel_range: Sequence[float] = (), low: Image.Image | None = None
) -> Image.Image:
    """A loaded image as a viewer shows it. The image itself stays as it is."""
    result = to_rgb(image, pixel_range, low)
    if (orientation := _orientation(image)) in _TURNS:
        result = result.transpose(_TURNS[orientation])
        result.info = {k: v for k, v in result.info.items() if not re.search("exif|xmp", str(k))}
        if orientation >= 5 and "full_size" in result.info:
            result.info["full_size"] = image.size[::-1]
    return in_srgb(result)


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show a picture whose EXIF block is broken, and so do we.
        return 1


@contextlib.contextmanager
def _causes(start: bytes) -> Iterator[None]:
    """Puts Pillow's failures on a file that starts so into words."""
    try:
        yield
    except Image.DecompressionBombError:
        limit = min(MAX_PIXELS, 2 * (Image.MAX_IMAGE_PIXELS or MAX_PIXELS))
        raise DecodeError(f"it has more than {limit:,} pixels; scale it down") from None
    except Image.UnidentifiedImageError:
        raise DecodeError(_why_unidentified(start)) from None
    except (DecodeError, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers raise many kinds on damaged input.
        raise DecodeError(f"the file is damaged or cut short ({error})") from None


def _open(file: IO[bytes]) -> ImageFile.ImageFile:
    try:
        image = Image.open(file, formats=formats())
    except Image.UnidentifiedImageError:
        file.seek(4)
        if file.read(4) != b"ftyp" or file.read(4) not in _HEIC_BRANDS:
            raise
        image = _open_heic(file)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


def _open_heic(file: IO[bytes]) -> ImageFile.ImageFile:
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        cause = "it is a HEIC file; `pip install pillow-heif`, or convert it to JPEG"
        raise DecodeError(cause) from None
    file.seek(0)
    return HeifImageFile(file)


def _dropped(image: Image.Image) -> str:
    """A phone's second picture in a JPEG is a preview or a depth map, and so no loss."""
    if has_further_bands(image):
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


def is_deep_colour(image: ImageFile.ImageFile) -> bool:
    """Whether an image that is not yet loaded has 16-bit colours, of which Pillow keeps 8."""
    layouts = map(_layout, _tiles(image)[:1])
    return any(map(_DEEP_COLOUR.fullmatch, layouts)) and not _has_deep_planes(image)


def _has_deep_planes(image: Image.Image) -> bool:
    tags = getattr(image, "tag_v2", {})
    return tags.get(_PLANAR) == 2 and 16 in tags.get(_BITS, ()) and len(image.getbands()) > 1


def _check_planes(image: Any) -> None:
    """Of such a TIFF, Pillow gives the high bytes if it is compressed, and otherwise noise."""
    if _has_deep_planes(image) and (
        not image.use_load_libtiff
        or max(most for _, most in image.getextrema()[:3]) < _NEARLY_BLACK
    ):
        raise DecodeError("its 16-bit colours lie in separate planes; save them interleaved")


def _tiles(image: ImageFile.ImageFile) -> list[Any]:
    """How Pillow is about to read the pixels. Its own reader of a 16-bit PPM rounds them."""
    deep_ppm: dict[str, Any] = {"codec_name": "raw", "args": "RGB;16B"}
    return [
        tile._replace(**deep_ppm) if (tile[0], tile[3]) == ("ppm", ("RGB", 65535)) else tile
        for tile in image.tile
    ]


def _layout(tile: Any) -> str:
    args = tile[3]
    return str(args[0] if isinstance(args, tuple) and args else args)


def _low_bytes(image: ImageFile.ImageFile, twin: ImageFile.ImageFile) -> Image.Image:
    """Reads the file again in the other byte order, so that Pillow keeps the other half."""
    image.tile = _tiles(image)
    bands, order = _layout(image.tile[0]).split(";16")
    little = order == "L" or (order == "N" and sys.byteorder == "little")
    # Grey with alpha has one order only, but its four bytes can be read as four bands.
    other = "RGBA" if bands == "LA" else f"{bands};16{'B' if little else 'L'}"
    twin.tile = [
        tile._replace(args=(other, *tile.args[1:]) if isinstance(tile.args, tuple) else other)
        for tile in image.tile
    ]
    twin.load()
    return twin.getchannel("G").convert("RGB") if bands == "LA" else twin
