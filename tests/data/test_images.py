import io
import pickle
import struct
import zlib

import numpy as np
import pytest
from data.pictures import encoded, noise, write_image
from PIL import Image

from pib_jax.data.decoder import MAX_PIXELS, allow_large_images
from pib_jax.data.images import ImageError, as_image, decode
from pib_jax.data.readers.tree import find_images
from pib_jax.errors import UserError

PICTURE = noise(0, 6, 4)
# What a viewer does to the stored pixels, by the EXIF standard's orientation value.
UPRIGHT = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.transpose(1, 0, 2),
    6: lambda a: np.rot90(a, -1),
    7: lambda a: np.rot90(a, 2).transpose(1, 0, 2),
    8: np.rot90,
}


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM"])
def test_formats_are_read_whatever_the_extension(tmp_path, format):
    (tmp_path / "a.jpg").write_bytes(encoded(PICTURE, format, lossless=True))
    np.testing.assert_array_equal(decode(tmp_path / "a.jpg"), PICTURE)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", UPRIGHT)
def test_exif_orientation_is_applied_once(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(PICTURE, format, exif=exif)
    expected = UPRIGHT[orientation](np.asarray(Image.open(io.BytesIO(encoded(PICTURE, format)))))
    np.testing.assert_array_equal(decode(data), expected)
    np.testing.assert_array_equal(as_image(decode(data)), expected)
    np.testing.assert_array_equal(as_image(Image.open(io.BytesIO(data))), expected)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_broken_exif_does_not_lose_the_picture():
    assert decode(encoded(PICTURE, "JPEG", exif=b"Exif\0\0II*\0\xff\xff\xff\xff")).size == (6, 4)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_sixteen_bit_grey_is_scaled_by_depth(format):
    deep = np.array([[0, 257 * 10, 257 * 128, 257 * 200]], np.uint16)
    expected = np.repeat([[[0], [10], [128], [200]]], 3, axis=2)
    np.testing.assert_array_equal(decode(encoded(deep, format)), expected)


def grey_tiff(bits, photometric, samples):
    """Two pixels, written by hand because Pillow cannot save these kinds."""
    tags = {256: 2, 257: 1, 258: bits, 262: photometric, 273: 86, 279: len(samples)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + samples


def test_twelve_bit_and_white_is_zero_tiffs():
    assert np.asarray(decode(grey_tiff(12, 1, b"\xff\xf3\x33")))[0, :, 0].tolist() == [255, 51]
    assert np.asarray(decode(grey_tiff(16, 0, b"\0\0\x33\x33")))[0, :, 0].tolist() == [255, 204]


def test_a_cmyk_profile_is_applied():
    """Under this profile cyan ink prints as a grey of L* = 50, which is 119 in sRGB."""
    lightness = {0: 255, 8: 128}  # Of paper and of cyan; the other mixes of inks are black.
    corners = b"".join(bytes([lightness.get(mix, 0), 128, 128]) for mix in range(16))
    identity = struct.pack(">9I", *(np.eye(3, dtype=int).ravel() << 16))
    ramp = bytes(range(256))
    table = b"mft1\0\0\0\0\4\3\2\0" + identity + ramp * 4 + corners + ramp * 3
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 2 << 24, b"prtrCMYKLab ", b"acsp")
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    image = decode(encoded(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG", icc_profile=profile))
    np.testing.assert_allclose(image.getpixel((0, 0)), 119, atol=2)


def test_float_images_must_lie_between_zero_and_one():
    assert decode(encoded(np.array([[0.2]], np.float32), "TIFF")).getpixel((0, 0)) == (51,) * 3
    with pytest.raises(ImageError, match="outside 0 to 1") as caught:
        decode(encoded(np.array([[300, -2]], np.float32), "TIFF"))
    assert pickle.loads(pickle.dumps(caught.value)).deep_values == (-2, 300)


def palette(**info):
    image = Image.new("P", (2, 2), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    return encoded(image, **info)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (encoded(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (encoded(Image.new("CMYK", (8, 8), (0, 0, 255, 0)), "TIFF"), (255, 255, 0)),
        (encoded(Image.new("CMYK", (8, 8)), "JPEG", icc_profile=b"junk"), (255, 255, 255)),
        (palette(), (10, 200, 30)),
        (palette(transparency=1), (255, 255, 255)),
        (encoded(Image.new("L", (2, 2), 77)), (77, 77, 77)),
        (encoded(Image.new("1", (2, 2), 1)), (255, 255, 255)),
        (encoded(Image.new("LA", (2, 2), (0, 51))), (204, 204, 204)),
        (encoded(Image.new("RGBA", (2, 2), (255, 0, 0, 51))), (255, 204, 204)),
        (encoded(Image.new("RGB", (2, 2), (1, 2, 3)), transparency=(1, 2, 3)), (255, 255, 255)),
    ],
    ids=lambda value: "file" if isinstance(value, bytes) else str(value),
)
def test_colours_are_those_that_a_viewer_shows(data, colour):
    image = decode(data)
    assert image.mode == "RGB"
    np.testing.assert_allclose(image.getpixel((0, 0)), colour, atol=1)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (encoded(noise(1, 64, 64), "JPEG")[:1500], "cut short"),
        (encoded(noise(1, 64, 64))[:1500], "cut short"),
        (b"<html>404</html>", "not a JPEG"),
        (b"\0\0\0\x18ftypheic", "damaged"),
        (b"\0\0\0\x18ftypmp42", "a video"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
    ids=lambda value: "file" if isinstance(value, bytes) else value,
)
def test_bad_files_are_named_with_their_cause(tmp_path, data, cause):
    (tmp_path / "bad.jpg").write_bytes(data)
    with pytest.raises(ImageError, match=f"bad.jpg.*{cause}") as caught:
        decode(tmp_path / "bad.jpg")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def png_claiming(width, height):
    data = encoded(PICTURE)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [17_400, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    allow_large_images()
    with pytest.raises(ImageError, match=f"more than {MAX_PIXELS:,} pixels"):
        decode(png_claiming(side, side))


def test_a_200_megapixel_photo_is_within_the_limit():
    allow_large_images()
    assert Image.open(io.BytesIO(png_claiming(16_320, 12_240))).size == (16_320, 12_240)
    assert MAX_PIXELS > 16_320 * 12_240


def test_arrays_become_rgb_and_ambiguous_ones_are_refused():
    np.testing.assert_array_equal(as_image(PICTURE), PICTURE)
    np.testing.assert_array_equal(as_image(PICTURE[..., :1]), PICTURE[..., [0, 0, 0]])
    with pytest.raises(ImageError, match="float64"):
        as_image(PICTURE / 255)
    with pytest.raises(ImageError, match="shape"):
        as_image(PICTURE.transpose(2, 0, 1))


def test_find_images_is_sorted_skips_litter_and_survives_a_loop(tmp_path):
    for name in ["b/2.PNG", "a.png", "._a.png", "__MACOSX/a.png", ".ipynb_checkpoints/a.png"]:
        write_image(tmp_path / name)
    (tmp_path / "b/no_extension").write_bytes(encoded(PICTURE))
    (tmp_path / "Thumbs.db").write_bytes(encoded(PICTURE))
    (tmp_path / "notes.txt").write_text("BMW photos, 2020")
    (tmp_path / "b/loop").symlink_to(tmp_path)
    found = [str(path.relative_to(tmp_path)) for path in find_images([tmp_path])]
    assert found == ["a.png", "b/2.PNG", "b/no_extension"]
    with pytest.raises(UserError, match="gone does not exist"):
        list(find_images([tmp_path / "gone"]))
