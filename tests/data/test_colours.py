"""The decoder gives what a viewer shows, by every route, in bounded memory."""

import io
import itertools
import struct
import subprocess
import sys
import tracemalloc
import zlib

import numpy as np
import pytest
from data.pictures import encoded, noise
from PIL import Image, ImageCms

from pib_jax.data import catalog, colours
from pib_jax.data.images import ImageError, as_image, decode, snapshot, unconverted

PICTURE = noise(0, 6, 4)
TWELVE_BITS = np.random.default_rng(0).integers(0, 4096, (4, 6, 3), np.uint16)
# The primaries in XYZ under D50, as Adobe's specification and IEC 61966-2-1 give them.
ADOBE = np.array(
    [[0.60974, 0.20528, 0.14919], [0.31111, 0.62567, 0.06322], [0.01947, 0.06087, 0.74457]]
)
SRGB = np.array(
    [[0.43607, 0.38515, 0.14307], [0.22249, 0.71687, 0.06061], [0.01392, 0.09708, 0.7141]]
)


def routes(data, folder):
    """A file by its path and its bytes, and as a PIL image in each state."""
    (path := folder / "image").write_bytes(data)
    with Image.open(path) as fresh, Image.open(path) as loaded:
        loaded.load()
        yield from (path, data, fresh, fresh, loaded, Image.open(io.BytesIO(data)))
        kept = [snapshot(fresh), snapshot(loaded)]
    yield from kept


def profile(gamma, primaries=None):
    def xyz(values):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(v * 65536) for v in values))

    curve, white = b"curv" + struct.pack(">4xIH2x", 1, round(gamma * 256)), xyz((0.9642, 1, 0.8249))
    tags = {b"wtpt": white, b"kTRC": curve}
    if primaries is not None:
        tags = {b"wtpt": white, b"rTRC": curve, b"gTRC": curve, b"bTRC": curve}
        tags |= dict(zip((b"rXYZ", b"gXYZ", b"bXYZ"), map(xyz, primaries.T), strict=True))
    place, table = 132 + 12 * len(tags), struct.pack(">I", len(tags))
    for name, body in tags.items():
        table, place = table + struct.pack(">4sII", name, place, len(body)), place + len(body)
    kind = b"mntr" + (b"GRAY" if primaries is None else b"RGB ") + b"XYZ "
    header = struct.pack(">I4xI12s12x4s28x12s48x", place, 2 << 24, kind, b"acsp", white[8:])
    return header + table + b"".join(tags.values())


def to_srgb(linear):
    linear = linear.clip(0, 1)
    return 255 * np.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


def png(values):
    """Of 16 bits a band, which Pillow cannot write."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    kind = {2: 4, 3: 2, 4: 6}[values.shape[2]]
    header = struct.pack(">IIBB3x", *values.shape[1::-1], 16, kind)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (b"IHDR" + header, b"IDAT" + rows, b"IEND")))


def tiff(values, order="<", deflate=False, planar=False, more=None):
    strips = list(values.transpose(2, 0, 1)) if planar else [values]
    strips = [strip.astype(values.dtype.newbyteorder(order)).tobytes() for strip in strips]
    strips = list(map(zlib.compress, strips)) if deflate else strips
    body = b"".join(strips)
    height, width, bands = values.shape
    tags = {256: [width], 257: [height], 258: [8 * values.itemsize] * bands, 259: [1 + 7 * deflate]}
    tags |= {262: [2], 277: [bands], 278: [height], 279: [*map(len, strips)], 284: [1 + planar]}
    tags |= {273: [8 + sum(map(len, strips[:n])) for n in range(len(strips))]} | (more or {})
    entries = b""
    for tag, numbers in sorted(tags.items()):
        packed = struct.pack(f"{order}{len(numbers)}H", *numbers).ljust(4, b"\0")
        if len(packed) > 4:
            packed, body = struct.pack(f"{order}I", 8 + len(body)), body + packed
        entries += struct.pack(f"{order}HHI", tag, 3, len(numbers)) + packed
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return start + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("mode", ["L", "I;16", "RGBA", "RGB"])
@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_a_rotated_tiff_is_upright_by_every_route(tmp_path, mode, compression):
    grey = PICTURE[..., 0]
    image = (
        Image.fromarray(grey * np.uint16(257))
        if ";" in mode
        else Image.fromarray(grey).convert(mode)
    )
    for given in routes(
        encoded(image, "TIFF", tiffinfo={274: 6}, compression=compression), tmp_path
    ):
        np.testing.assert_array_equal(as_image(given).getchannel(0), np.rot90(grey, -1))


def test_an_edited_pil_image_is_not_read_from_its_file(tmp_path):
    Image.fromarray(PICTURE).save(tmp_path / "a.tif")
    with Image.open(tmp_path / "a.tif") as image:
        image.putpixel((0, 0), (1, 2, 3))
        assert as_image(image).getpixel((0, 0)) == (1, 2, 3)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_wide_gamut_profile_is_applied_once(tmp_path, format):
    data = encoded(PICTURE, format, icc_profile=profile(563 / 256, ADOBE), lossless=True)
    stored = np.asarray(Image.open(io.BytesIO(data)))
    expected = to_srgb((stored / 255) ** (563 / 256) @ ADOBE.T @ np.linalg.inv(SRGB).T)
    assert np.abs(expected - stored).max() > 15
    for given in itertools.chain(routes(data, tmp_path), [decode(data)]):
        np.testing.assert_allclose(as_image(given), expected, atol=2)
        np.testing.assert_array_equal(unconverted(as_image(given)), stored)


def test_a_benchmark_ignores_profiles(tmp_path):
    (task := tmp_path / "eurosat").mkdir()
    for label in range(2):
        (task / f"{label}.png").write_bytes(encoded(PICTURE, icc_profile=profile(2.2, ADOBE)))
    (task / "train800.txt").write_text("0.png 0\n1.png 1\n")
    for source, as_stored in (("vtab/eurosat", True), (str(task), False)):
        image, _ = catalog.open_dataset(source, root=str(tmp_path)).splits["train"][0]
        assert np.array_equal(image, PICTURE) == as_stored


def test_a_grey_profile_is_applied_to_grey_only(tmp_path):
    data = encoded(PICTURE[..., 0], icc_profile=profile(1))
    for given in itertools.chain(
        routes(data, tmp_path), [Image.open(io.BytesIO(data)).convert("RGB")]
    ):
        np.testing.assert_allclose(as_image(given), to_srgb(PICTURE[..., [0] * 3] / 255), atol=1)
    np.testing.assert_array_equal(decode(encoded(PICTURE, icc_profile=profile(1))), PICTURE)


def test_srgb_and_broken_profiles_change_nothing_and_each_profile_is_built_once():
    colours._to_screen.cache_clear()
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for one in (srgb, b"junk") * 3:
        image = decode(encoded(PICTURE, icc_profile=one))
        assert unconverted(image) is image
        np.testing.assert_array_equal(image, PICTURE)
    assert colours._to_screen.cache_info().misses == 2


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_an_alpha_of_zero_hides_no_picture_and_a_blank_stays_white(tmp_path, mode):
    (image := Image.fromarray(PICTURE).convert(mode)).putalpha(0)
    for given in routes(encoded(image), tmp_path):
        np.testing.assert_array_equal(as_image(given), image.convert("RGB"))
    assert decode(encoded(Image.new(image.mode, (2, 2)))).getpixel((0, 0)) == (255,) * 3


@pytest.mark.parametrize("more", [{}, {338: [0]}])
def test_a_further_band_is_no_transparency(tmp_path, more):
    data = tiff(np.dstack([PICTURE, noise(1, 6, 4)[..., 0]]), more=more)
    for given in routes(data, tmp_path):
        np.testing.assert_array_equal(as_image(given), PICTURE)
    assert decode(data).info["dropped"] == "bands"


OPAQUE = np.full((4, 6), 65535, np.uint16)
DEEP = {
    "png": png(TWELVE_BITS),
    "png with alpha": png(np.dstack([TWELVE_BITS, OPAQUE])),
    "tiff": tiff(TWELVE_BITS),
    "big-endian tiff": tiff(TWELVE_BITS, ">"),
    "compressed tiff": tiff(TWELVE_BITS, ">", deflate=True),
    "tiff with infrared": tiff(np.dstack([TWELVE_BITS, OPAQUE // 3])),
    "rotated tiff": tiff(np.rot90(TWELVE_BITS), more={274: [6]}),
    "ppm": b"P6 6 4 65535\n" + TWELVE_BITS.astype(">u2").tobytes(),
}


@pytest.mark.parametrize("kind", DEEP)
def test_deep_colour_tells_its_values_and_takes_a_range(tmp_path, kind):
    for given in routes(DEEP[kind], tmp_path):
        np.testing.assert_allclose(as_image(given, (0, 4095)), TWELVE_BITS / 4095 * 255, atol=0.51)
        np.testing.assert_array_equal(plain := as_image(given), TWELVE_BITS >> 8)
        assert plain.info["deep_values"] == (TWELVE_BITS.min(), TWELVE_BITS.max())


def test_a_colour_sensors_range_is_found(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(24):
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        (folder / f"{number}.png").write_bytes(png(rng.integers(0, 4096, (16, 16, 3))))
    image, _ = catalog.open_dataset(str(tmp_path)).splits["train"][0]
    assert 110 < np.mean(image) < 145


def test_deep_grey_with_alpha_takes_a_range():
    (alpha := OPAQUE.copy())[0] = 0
    expected = np.where(alpha, TWELVE_BITS[..., 0] / 4095 * 255, 255)
    image = decode(png(np.dstack([TWELVE_BITS[..., 0], alpha])), pixel_range=(0, 4095))
    np.testing.assert_allclose(image.getchannel(1), expected, atol=0.51)


def test_deep_planes_are_read_where_pillow_can_and_else_refused():
    bright = TWELVE_BITS << 4
    np.testing.assert_array_equal(decode(tiff(bright, deflate=True, planar=True)), bright >> 8)
    for data in (tiff(bright, planar=True), tiff(TWELVE_BITS, deflate=True, planar=True)):
        with pytest.raises(ImageError, match="separate planes"):
            decode(data)


@pytest.mark.parametrize("kind", ["RGBA", "deep", "P"])
def test_a_very_large_image_is_the_same_picture_shrunk(monkeypatch, kind):
    image = Image.fromarray(np.dstack([noise(2, 31, 20), noise(3, 31, 20)[..., 0]]))
    data = png(noise(2, 31, 20) * np.uint16(9)) if kind == "deep" else encoded(image.convert(kind))
    whole = decode(data, pixel_range=(0, 2295))
    monkeypatch.setattr(colours, "FULL_SIZE", 100)
    monkeypatch.setattr(colours, "_STRIP", 120)
    shrunk = decode(data, pixel_range=(0, 2295))
    np.testing.assert_array_equal(shrunk, whole.reduce(3))
    assert shrunk.info == whole.info | {"full_size": (31, 20)}
    (exif := Image.Exif())[274] = 6
    turned = decode(encoded(image, exif=exif))
    assert (turned.size, turned.info["full_size"]) == ((7, 11), (20, 31))


@pytest.mark.parametrize(
    ("start", "size", "cause"),
    [
        (b"", 3 << 30, "not a JPEG"),
        (b"\xff\xd8\xff", 1 << 30, "damaged"),
        (encoded(PICTURE, "JPEG"), 1 << 30, "1.1 GB"),
        (b"", 1 << 30, "not a JPEG"),
        (b"\xff\xd8\xff", 3 << 30, "3.2 GB"),
    ],
    ids=["3 GB of zeros", "a false JPEG", "a padded JPEG", "1 GB of zeros", "3 GB as a JPEG"],
)
def test_a_huge_file_is_refused_from_its_start(tmp_path, start, size, cause):
    with (tmp_path / "a.jpg").open("wb") as file:
        file.write(start)
        file.truncate(size)
    tracemalloc.start()
    try:
        with pytest.raises(ImageError, match=f"a.jpg.*{cause}"):
            decode(tmp_path / "a.jpg")
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_a_large_file_that_is_an_image_is_read(tmp_path):
    for format in ("JPEG", "TIFF"):
        with (tmp_path / format).open("wb") as file:
            file.write(data := encoded(PICTURE, format))
            file.truncate(40 << 20)
        np.testing.assert_array_equal(decode(tmp_path / format), decode(data))


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_two_threads_decode_144_megapixels_of_rgba_in_the_memory_of_one_copy(tmp_path):
    data, side = encoded(Image.new("RGBA", (1, 1))), 12_000
    squeeze, row = zlib.compressobj(1), b"\0" + b"\xff\0\0\x33" * side
    rows = b"".join(squeeze.compress(row) for _ in range(side)) + squeeze.flush()
    with (tmp_path / "a.png").open("wb") as file:
        file.write(data[:8])
        for body in (
            b"IHDR" + struct.pack(">II", side, side) + data[24:29],
            b"IDAT" + rows,
            b"IEND",
        ):
            file.write(
                struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
            )
    program = """
import sys
from concurrent.futures import ThreadPoolExecutor
from pib_jax.data import decoder, images
decoder.allow_large_images()
for image in ThreadPoolExecutor(2).map(images.decode, sys.argv[1:] * 2):
    assert image.getpixel((5, 5)) == (255, 204, 204)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    peak = subprocess.check_output([sys.executable, "-c", program, tmp_path / "a.png"])
    assert int(peak) * 1024 < 1.9 * 4 * side**2
