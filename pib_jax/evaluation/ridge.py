"""A quick probe for comparing features: ridge regression, with each group left out in turn."""

from typing import NamedTuple

import numpy as np

from pib_jax.data.table import members
from pib_jax.targets.base import standardised

_PENALTY = 0.5  # On features whose mean squared length is 1.


class Labels(NamedTuple):
    """Of a sample's images."""

    classes: np.ndarray  # Or strata.
    groups: np.ndarray | None = None
    columns: np.ndarray | None = (
        None  # From `Target.as_columns`, to predict instead of the classes.
    )


class Ridge:
    """Its answer for an image comes from the images of all other groups, in closed form."""

    def __init__(self, features: np.ndarray, labels: Labels) -> None:
        self.classes, numbers = np.unique(labels.classes, return_inverse=True)
        self._mean, spread = standardised(features.astype(float))
        self._scale = spread * features.shape[1] ** 0.5
        self._rows = (features - self._mean) / self._scale
        targets = np.eye(len(self.classes))[numbers] if labels.columns is None else labels.columns
        self._targets = targets - targets.mean(axis=0)
        self._groups = members(np.arange(len(numbers)) if labels.groups is None else labels.groups)
        self._inverse = np.linalg.inv(self._kernel(features) + _PENALTY * np.eye(len(numbers)))
        self.explained = self.explains(features)

    def answers(self, features: np.ndarray) -> np.ndarray:
        """[images, classes], for the same images in the same order, changed or not."""
        kernel, weights = self._kernel(features), self._inverse @ self._targets
        answers = kernel @ weights
        for rows in self._groups:
            own = np.linalg.solve(self._inverse[np.ix_(rows, rows)], weights[rows])
            answers[rows] -= kernel[rows] @ self._inverse[:, rows] @ own
        return answers

    def labels(self, features: np.ndarray) -> np.ndarray:
        return self.classes[self.answers(features).argmax(axis=1)]

    def explains(self, features: np.ndarray) -> float:
        """The share of the labels' variance that it predicts. This is steadier than accuracy."""
        left = np.square(self.answers(features) - self._targets).sum()
        return float(1 - left / max(np.square(self._targets).sum(), 1e-12))

    def _kernel(self, features: np.ndarray) -> np.ndarray:
        return (features - self._mean) / self._scale @ self._rows.T + 1
