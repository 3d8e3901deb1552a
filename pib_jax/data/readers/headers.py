"""Finds a table's header among its first lines, below any titles."""

import itertools
from collections.abc import Callable, Sequence

from pib_jax.data.images import IMAGE_SUFFIXES
from pib_jax.data.readers import column_names, columns
from pib_jax.data.readers.delimited import Line
from pib_jax.data.reading import Reading

Header = tuple[str, int, list[str]]
"""The delimiter, the header's line, and the columns' names."""
Tops = dict[str, list[Line]]
"""The first lines, under each delimiter that the file may have."""


def find_header(tops: Tops, reading: Reading, names_image: Callable[[str], bool]) -> Header:
    """`names_image` tells a row from a title or a header, if the columns have unknown names."""
    return named_header(tops, reading) or _no_header(tops) or _above_images(tops, names_image)


def named_header(tops: Tops, reading: Reading) -> Header | None:
    for delimiter, lines in tops.items():
        for line in lines:
            if all(column_names.named(line.cells, role, reading) for role in ("path", "label")):
                return delimiter, line.number, line.cells
    return None


def has_image_suffix(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES)


def _no_header(tops: Tops) -> Header | None:
    """Accepts bare rows if they leave no doubt: an image, one label, and perhaps a split."""
    for delimiter, lines in tops.items():
        if lines:
            images = [i for i, cell in enumerate(lines[0].cells) if has_image_suffix(cell)]
            if len(images) == 1 and (header := _bare_header(lines, images[0])):
                return delimiter, 0, header
    return None


def _bare_header(lines: list[Line], image: int) -> list[str] | None:
    width = len(lines[0].cells)
    split = columns.column_of_splits(lines, {image}) if width == 3 else None
    header = ["path" if i == image else "split" if i == split else "label" for i in range(width)]
    return header if header.count("label") == 1 else None


def _above_images(tops: Tops, names_image: Callable[[str], bool]) -> Header:
    """The row above those that name images; or, if none does, the widest first row."""
    found = []
    for delimiter, lines in tops.items():
        for index, line in enumerate(lines):
            if images := [i for i, cell in enumerate(line.cells) if names_image(cell)]:
                above = [other for other in lines[:index] if not other.cells[0].startswith("# ")]
                while above and _is_row(above[-1], images[0], lines[index:]):
                    line = above.pop()
                # A row of units has nothing over the images, where the header has a name.
                if len(above) > 1 and not above[-1].cell(images[0]):
                    above = above[:-1] if len(above[-2].cells) >= len(line.cells) else above
                if above:
                    found.append((delimiter, above[-1].number, above[-1].cells))
                else:
                    bare = len(images) == 1 and _bare_header(lines[index:], images[0])
                    numbers = [f"column {i + 1}" for i in range(len(line.cells))]
                    found.append((delimiter, line.number - 1, bare or numbers))
                break
    widest = [(d, line.number, line.cells) for d, lines in tops.items() for line in lines[:1]]
    return max(found or widest or [(",", 1, [])], key=lambda header: len(header[2]))


def _is_row(line: Line, image: int, below: Sequence[Line]) -> bool:
    """A row whose image is missing names a file all the same, or has the values of other rows."""
    others = [other.cells for other in below if other.cells != line.cells]
    values = {pair for cells in others for pair in enumerate(cells) if pair[1]}
    rest = [
        pair for pair in itertools.compress(enumerate(line.cells), line.cells) if pair[0] != image
    ]
    return has_image_suffix(line.cell(image)) or 2 * len(values.intersection(rest)) > len(rest)
