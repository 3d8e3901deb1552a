"""The folder that `pib suggest` writes: a run's own labels, and the tables of those to add."""

from pathlib import Path

from pib_jax.data.readers.inventory import TABLE_SUFFIXES
from pib_jax.data.readers.tree import entries
from pib_jax.data.table import UNSPLIT

PAGE, TO_LABEL, LABELLED = "to_label.html", "to_label.csv", "labelled.csv"
HARD_CASES = "hard_cases.csv"  # Those of the run's own images that no fold scored.
COLUMNS = ("path", "label", "model_guess", "why")


def is_to_label(path: Path) -> bool:
    """Also as a browser names a second download, or as a spreadsheet saves it."""
    return path.name.startswith(Path(TO_LABEL).stem) and path.suffix.lower() in TABLE_SUFFIXES


def tables_in(folder: Path) -> list[Path]:
    found = entries(folder) if folder.is_dir() else []
    return [path for path in map(Path, found) if is_to_label(path)]


def splits_of_tables(folder: Path) -> dict[Path, str]:
    """Empty for any other folder. Suggested images are the hard ones, and would bias a score."""
    if not (folder / PAGE).is_file():
        return {}
    new = tables_in(folder)
    if new and (folder / LABELLED).is_file():
        own = (path for name in (LABELLED, HARD_CASES) if (path := folder / name).is_file())
        return dict.fromkeys([*own, *new], "train")
    return dict.fromkeys(new, UNSPLIT)
