"""Where in its image a flaw lies, from the user's boxes or masks. It only scores heat maps.

`pib evaluate --regions` takes a table or a folder. A table has the columns
`path,left,top,right,bottom`, or `xmin,ymin,xmax,ymax` or `x1,y1,x2,y2` after the path. They are
pixels, or shares of the width and height if none is over 1.5. An image may have several rows.

A folder has a mask for each marked image, with that image's name apart from its suffix and a word
such as `mask`. Whatever is not black, or not transparent, is marked.
"""

import collections
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from pib_jax.data.dataset import Dataset
from pib_jax.data.images import IMAGE_SUFFIXES
from pib_jax.data.readers import numbers
from pib_jax.data.readers.column_names import named
from pib_jax.data.readers.delimited import Table
from pib_jax.data.readers.masks import mask_words
from pib_jax.data.readers.paths import path_parts
from pib_jax.data.readers.tables import read_tables
from pib_jax.data.readers.text import bare_name
from pib_jax.data.reading import Reading
from pib_jax.errors import UserError
from pib_jax.storage import local_path

_EDGES = (
    ("left", "top", "right", "bottom"),
    ("xmin", "ymin", "xmax", "ymax"),
    ("x1", "y1", "x2", "y2"),
)

Region = Callable[[int, int], np.ndarray]
"""Gives a mask of this height and width, which spans the whole image."""


def read_regions(place: str, dataset: Dataset, split: str) -> dict[int, Region]:
    """By an image's number in the split. `place` is a table of boxes, or a folder with masks."""
    path = local_path(place)
    found = (_masks if path.is_dir() else _boxes)(path, dataset)
    rows = enumerate(dataset.rows[split]["path"])
    if not (regions := {number: found[name] for number, name in rows if name in found}):
        raise UserError(f"{path} marks none of the {split} images of {dataset.name}.")
    return regions


def _boxes(path: Path, dataset: Dataset) -> dict[str, Region]:
    by_end = collections.defaultdict(list)
    for row, name in enumerate(dataset.table["path"]):
        parts = path_parts(name)
        for start in range(len(parts)):
            by_end[tuple(parts[start:])].append(row)

    def rows_of(cell: str) -> list[int]:
        """The images whose paths share the longest end with it, if one is all of the other."""
        parts = tuple(path_parts(cell))
        ends = (parts[start:] for start in range(len(parts)))
        for end in (end for end in ends if end in by_end):
            below = dataset.relative_paths(dataset.table[by_end[end]])
            pairs = zip(by_end[end], below, strict=True)
            return [row for row, one in pairs if end == parts or len(path_parts(one)) <= len(end)]
        return []

    table = read_tables(path, Reading(), lambda cell: bool(rows_of(cell)))[0]
    column, edges = _columns(table)
    lines = [line for line in table.lines if any(map(line.cell, edges))]
    places = {line.cell(edge): table.at(line.number) for line in lines for edge in edges}
    values = numbers.read_numbers(places, places.__getitem__, "coordinate")
    in_pixels, boxes = max(values.values(), default=0) > 1.5, collections.defaultdict(list)
    for line in lines:
        left, top, right, bottom = box = np.array([values[line.cell(edge)] for edge in edges])
        rows = dataset.table[rows_of(line.cell(column))]
        if len(set(rows["path"])) > 1:
            raise UserError(f"{table.at(line.number)} could mean {' or '.join(rows['path'][:2])}.")
        if right <= left or bottom <= top:
            raise UserError(f"{table.at(line.number)}: the box ends before it starts.")
        for name, width, height in rows[["path", "width", "height"]].tolist():
            boxes[name].append(box / ([width, height] * 2 if in_pixels else 1))
    return {name: _drawn(own) for name, own in boxes.items()}


def _columns(table: Table) -> tuple[int, list[int]]:
    keys, paths = [*map(bare_name, table.header)], named(table.header, "path", Reading())
    for names in _EDGES:
        if paths and set(names) <= set(keys):
            return paths[0], [keys.index(name) for name in names]
    raise UserError(f"{table.place}: a table of boxes has the columns path,left,top,right,bottom.")


def _drawn(boxes: list[np.ndarray]) -> Region:
    """A pixel counts if a box touches it, so that a thin box never vanishes."""

    def mask(height: int, width: int) -> np.ndarray:
        marked = np.zeros((height, width), bool)
        for box in boxes:
            scaled = (box * [width, height, width, height]).clip(0).round(6)
            left, top, right, bottom = map(int, (*np.floor(scaled[:2]), *np.ceil(scaled[2:])))
            marked[top:bottom, left:right] = True
        return marked

    return mask


def _masks(folder: Path, dataset: Dataset) -> dict[str, Region]:
    """A mask has its image's name, but for the suffix and a word such as `mask`. Of several
    namesakes, it is the one whose folders agree most with the image's."""
    photos, by_stem = set(dataset.table["path"]), collections.defaultdict(list)
    for file in sorted(folder.absolute().rglob("*")):
        if file.suffix.lower() in IMAGE_SUFFIXES and str(file) not in photos:
            by_stem[_stem(file)].append(file)
    sharing = collections.defaultdict(list)
    for photo in map(Path, sorted(photos)):
        sharing[_stem(photo)].append(photo)
    found = {}
    for stem in sharing.keys() & by_stem.keys():
        for mask in by_stem[stem]:
            shared = [len({*mask.parent.parts} & {*one.parent.parts}) for one in sharing[stem]]
            best = [one for one, n in zip(sharing[stem], shared, strict=True) if n == max(shared)]
            if len(best) > 1 or str(best[0]) in found:
                raise UserError(
                    f"It is not clear which image {mask} belongs to, or which mask {best[0]} has. "
                    "Lay the masks out in folders like the images'."
                )
            found[str(best[0])] = _from_file(mask)
    return found


def _stem(file: Path) -> str:
    words = re.findall(r"[^\W_]+", file.stem.casefold())
    return " ".join(word for word in words if not mask_words(word))


def _from_file(file: Path) -> Region:
    def mask(height: int, width: int) -> np.ndarray:
        marked = Image.fromarray(np.float32(_marked(file)))
        return np.asarray(marked.resize((width, height), Image.Resampling.BOX)) > 0

    return mask


def _marked(file: Path) -> np.ndarray:
    """What is not transparent; or in an opaque mask, what is not 0. A JPEG's black is noisy."""
    try:
        with Image.open(file) as opened:
            noisy, image = opened.format == "JPEG", ImageOps.exif_transpose(opened)
    except OSError as error:
        raise UserError(f"The mask {file} cannot be read: {error}") from None
    if (
        image.has_transparency_data
        and not (alpha := np.asarray(image.convert("RGBA"))[..., 3]).all()
    ):
        return alpha > 0
    is_deep = image.mode[0] in "IF"
    values = np.asarray(image) if is_deep else np.asarray(image.convert("RGB")).max(axis=2)
    return values > values.max() // 8 * noisy
