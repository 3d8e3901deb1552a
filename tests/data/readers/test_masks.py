"""Masks are left out wherever they lie, and photos and drawings never are."""

import tarfile

import pytest
import toys
from data.pictures import noise
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from pib_jax.data.catalog import read_listing
from pib_jax.data.readers import masks
from pib_jax.data.reading import Reading
from pib_jax.errors import UserError

SIZE = (48, 40)
ROWS = [{"n": n, "kind": ("dent", "rust")[n % 2]} for n in range(8)]


def photo(n):
    return Image.fromarray(noise(n, *SIZE)).filter(ImageFilter.GaussianBlur(0.7))


def other_photo(n):
    return photo(n + 100)


def blob(n, colour=255, mode="L"):
    ImageDraw.Draw(image := Image.new(mode, SIZE)).ellipse((n, 5, n + 22, 22 + n), colour)
    return image


def mask(n):
    """Black, hard, soft, of class numbers, and in colour, by turns."""
    soft = blob(n).filter(ImageFilter.GaussianBlur(3))
    return (blob(n, 0), blob(n), soft, blob(n, 2), blob(n, "red", "RGB"))[n % 5]


def drawing(n):
    corners = (noise(n)[:3, :2, 0].ravel() % 40).tolist()
    ImageDraw.Draw(image := Image.new("L", SIZE, 255)).line(corners, 0)
    return image


def write(root, pattern, make=photo):
    paths = [root / pattern.format(**row) for row in ROWS]
    for n, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        make(n).save(path)
    return set(map(str, paths))


def read(source, **keys):
    listing = read_listing(str(source), reading=Reading(**keys))
    return set(listing.table["path"]), set(listing.inventory.left_out.get("mask(s)", ()))


@pytest.mark.parametrize(
    ("photos", "theirs"),
    [
        ("{kind}/Imgs/{n}.jpg", "{kind}/Imgs/{n}.png"),
        ("{kind}/{n}.png", "{kind}/{n}_mask.png"),
        ("{kind}/{n}.png", "{kind}/{n}_mask_1.png"),
        ("{kind}/{n}.jpg", "{kind}/{n}_mask.jpg"),
        ("{kind}/label{n}.png", "{kind}/label{n}_mask.png"),
        ("{kind}/{n}.bmp", "{kind}/{n}_lesion.bmp"),
        ("{kind}/img_{n}.jpg", "{kind}/GT{n}.tif"),
        ("{kind}/img_{n}.jpg", "{kind}/lbl_{n}.png"),
        ("{kind}/{n}_img.png", "{kind}/{n}_ann.png"),
        ("{kind}/{n}.jpg", "{kind}/{n}m.png"),
        ("{kind}/{n}.jpg", "{kind}/{n}_defect_map.png"),
        ("{kind}/{n}_scan.jpg", "{kind}/{n}_manual1.gif"),
        ("{kind}/images/{n}.png", "{kind}/labels/{n}.png"),
        ("{kind}/{n}.png", "masks/{n}.png"),
        ("label_{kind}/{n}.jpg", "label_{kind}/{n}.png"),
        ("images/{kind}/{n}.jpg", "SegmentationClass/{kind}/{n}.png"),
        ("train/{kind}/{n}.png", "ground_truth/{kind}/{n}_mask.png"),
        ("train/images/{kind}/{n}.jpg", "train/masks/{kind}/{n}.png"),
    ],
)
def test_masks_are_left_out_and_counted(tmp_path, photos, theirs):
    assert (write(tmp_path, photos), write(tmp_path, theirs, mask)) == read(tmp_path)
    assert len(read_listing(str(tmp_path)).classes) == 2


@pytest.mark.parametrize(
    "series",
    [
        {"{kind}/{n}.jpg": photo, "{kind}/{n}.png": other_photo},
        {"{kind}/{n}.jpg": photo, "{kind}/{n}.png": photo},
        {"{kind}/{n}.jpg": drawing, "{kind}/{n}.png": drawing},
        {"{kind}/{n}.jpg": blob, "{kind}/{n}.png": lambda n: blob(n + 9)},
        {"{kind}/{n}.jpg": photo, "{kind}/{n}.png": lambda n: drawing(n).resize((90, 30))},
        {"photo/{n}.jpg": photo, "sketch/{n}.png": drawing},
        {"face/{n}.png": drawing, "mask/{n}.png": blob},
        {"faces/bare/{n}.jpg": photo, "faces/mask/{n}.jpg": other_photo},
    ],
)
def test_photos_and_drawings_are_never_lost(tmp_path, series):
    written = set().union(*(write(tmp_path, *one) for one in series.items()))
    assert read(tmp_path) == (written, set())


def regions(n):
    return Image.fromarray(noise(n, 6, 5) // 2 + 60).resize(SIZE, Image.Resampling.NEAREST)


def colour_map(n):
    soft = blob(n).filter(ImageFilter.GaussianBlur(1))
    return ImageOps.colorize(soft, (68, 1, 84), (253, 231, 37))


def speckled(n):
    """The first two are too rough to be known by themselves."""
    return Image.composite(photo(n), blob(n, 0, "RGB"), blob(n)) if n < 2 else mask(n)


@pytest.mark.parametrize(
    "make", [regions, colour_map, speckled, lambda n: mask(n).resize((32, 32))]
)
def test_masks_of_any_colours_or_size(tmp_path, make):
    both = write(tmp_path, "{kind}/{n}.jpg"), write(tmp_path, "{kind}/{n}.png", make)
    assert read(tmp_path) == both


def test_plain_images_that_only_share_a_number_may_be_a_class(tmp_path):
    write(tmp_path, "a/x/photo_{n}.jpg"), write(tmp_path, "a/x/sketch_{n}.png", drawing)
    write(tmp_path, "b/photo_{n}.png"), write(tmp_path, "b/disc_{n}.png", blob)
    rows = "".join(f"{kind}_{n}.png,{kind}\n" for kind in ("photo", "disc") for n in range(8))
    (tmp_path / "b/labels.csv").write_text(f"image,label\n{rows}")
    for source in ("a", "b/labels.csv"):
        with pytest.raises(UserError, match="may be masks"):
            read(tmp_path / source)
        assert len(read(tmp_path / source, exclude=("!*",))[0]) == 16


def test_a_note_among_the_masks_does_not_hide_the_classes(tmp_path):
    both = write(tmp_path, "images/{kind}/{n}.jpg"), write(tmp_path, "masks/{n}.png", mask)
    (tmp_path / "masks/README.md").touch()
    assert read(tmp_path) == both and read_listing(str(tmp_path)).classes == ("dent", "rust")


def test_each_twin_is_judged_by_itself(tmp_path):
    photos, theirs = write(tmp_path, "{kind}/{n}.jpg"), write(tmp_path, "{kind}/{n}.png", mask)
    blob(0, 0).save(tmp_path / "dent/0.jpg")
    assert read(tmp_path) == (photos, theirs)
    other_photo(1).save(real := str(tmp_path / "rust/1.png"))
    assert read(tmp_path) == (photos | {real}, theirs - {real})


@pytest.mark.parametrize(
    ("pattern", "make"),
    [
        ("{kind}/{n}_label.jpg", other_photo),
        ("{kind}/maps/{n}.png", mask),
        ("{kind}/maps/{n}_a.png", mask),
        ("{kind}_maps/{n}.png", mask),
        ("outlines/{n}.png", mask),
        ("white_label/w{n}.png", drawing),
    ],
)
def test_where_names_and_pixels_disagree_the_user_decides(tmp_path, pattern, make):
    photos, others = write(tmp_path, "{kind}/{n}.jpg"), write(tmp_path, pattern, make)
    with pytest.raises(UserError, match=r"8 image.*may be masks.*data\.exclude='!\*'"):
        read(tmp_path)
    assert read(tmp_path, exclude=("!*",)) == (photos | others, set())
    assert read(tmp_path, exclude=(pattern.format(kind="*", n="*"),)) == (photos, set())


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("cells", [["{n}"], ["images/{n}.jpg", "images/{n}.png"]])
def test_a_table_does_not_bring_masks_back(tmp_path, cells, alone):
    photos, _ = write(tmp_path, "images/{n}.jpg"), write(tmp_path, "images/{n}.png", mask)
    rows = "".join(f"{cell},{{kind}}\n".format(**row) for row in ROWS for cell in cells)
    (tmp_path / "a.csv").write_text(f"image,label\n{rows}")
    assert read(tmp_path / "a.csv" if alone else tmp_path)[0] == photos


def test_only_suspects_are_decoded_and_only_once(tmp_path, monkeypatch):
    looked, look_at = [], masks.look_at
    monkeypatch.setattr(masks, "look_at", lambda path: looked.append(path) or look_at(path))
    write(tmp_path, "dent/{n}.jpg"), write(tmp_path, "rust/{n}.jpg")
    assert len(read(tmp_path)[0]) == 16 and not looked
    write(tmp_path, "dent/{n}.png", mask)
    assert read(tmp_path) == read(tmp_path) and len(looked) == len(set(looked)) == 16


@pytest.mark.heavy
def test_no_mask_of_the_real_tiles_trains(require, tmp_path):
    with tarfile.open(require(toys.ROOT.parent / "shared/data/tiles.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    used, left_out = read(tmp_path / "tiles")
    assert len(used) == len(left_out) == 675 and {path[-4:] for path in used} == {".jpg"}
