"""A run's `folds.safetensors`: what cross-validation said of each image. Imports no JAX."""

import dataclasses
from pathlib import Path

import numpy as np

from pib_jax.errors import UserError
from pib_jax.store import seals, weights

FILE, FOLDER = "folds.safetensors", "folds"


@dataclasses.dataclass(frozen=True)
class OutOfFold:
    """A row for each image that has a fold, in the order of the run's table."""

    logits: np.ndarray  # From the candidate that the other folds chose.
    distances: np.ndarray  # From the other folds' images, as the winner sees them. NaN if too few.
    contrasts: np.ndarray
    models: list[tuple[str, str]]  # By fold, the file in `FOLDER` with the winner, and its digest.

    def save(self, run: Path) -> None:
        arrays = {name: value for name, value in vars(self).items() if name != "models"}
        weights.save(run / FILE, arrays, models=self.models)

    @classmethod
    def load(cls, run: Path) -> "OutOfFold":
        record = weights.load(run / FILE)
        return cls(**record["arrays"], models=record["models"])


def folder_of(run: Path, fold: int) -> Path:
    return run / FOLDER / str(fold)


def weights_without(run: Path, fold: int) -> seals.Named:
    """Of the run's model as it was fitted without this fold."""
    file, digest = OutOfFold.load(run).models[fold]
    found = weights.load(path := folder_of(run, fold) / Path(file).name)["arrays"]
    if seals.digest(found) != digest:
        raise UserError(f"{path} is another run's. {weights.FIT_AGAIN}")
    return found
