"""The JSON splits of VPT (Jia et al., 2022): `train.json` and its siblings map paths to classes."""

from pathlib import Path

from pib_jax import storage
from pib_jax.data.dataset import Listing
from pib_jax.data.readers.paths import PathFinder
from pib_jax.data.readers.rows import Row, listing_of
from pib_jax.data.readers.text import tidy
from pib_jax.errors import UserError


def read_vpt_json(files: dict[str, Path], folder: Path) -> Listing:
    """Classes are numbered across all files, so a split that lacks one keeps its labels."""
    find = PathFinder(folder)
    rows = []
    for split, path in files.items():
        mapping = storage.read_json(path)
        if not mapping:
            raise UserError(f"{path} lists no images. Fill it in, or remove it.")
        for image, label in mapping.items():
            if not isinstance(label, int | float | str):
                raise UserError(
                    f"{path}: {image!r} maps to {str(label)[:40]}. "
                    'Map each path to one class, as in {"a.jpg": 3}.'
                )
            rows.append(Row(find(image), tidy(str(label)), split, path, None))
    return listing_of(rows, folder.name, "vpt-json", folder)
