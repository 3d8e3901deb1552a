"""A quick probe for comparing features: ridge regression, with each image left out in turn."""

import numpy as np

_PENALTY = 0.5  # On features whose mean squared length is 1.


class Ridge:
    """Its answer for an image comes from all of the other images, in closed form."""

    def __init__(self, features: np.ndarray, labels: np.ndarray) -> None:
        self.classes, self._labels = np.unique(labels, return_inverse=True)
        spread = features.std(axis=0, dtype=np.float64)
        spread = np.maximum(spread, 0.1 * spread.mean() + 1e-12)  # Spares near-constant channels.
        self._mean, self._scale = features.mean(axis=0), spread * features.shape[1] ** 0.5
        self._rows = (features - self._mean) / self._scale
        self._targets = np.eye(len(self.classes))[self._labels]
        self._targets -= self._targets.mean(axis=0)
        self._inverse = np.linalg.inv(self._kernel(features) + _PENALTY * np.eye(len(labels)))
        self._own = self.answers(features)

    def answers(self, features: np.ndarray) -> np.ndarray:
        """[images, classes], for the same images in the same order, changed or not."""
        kernel, weights = self._kernel(features), self._inverse @ self._targets
        own_part = (kernel * self._inverse).sum(axis=1) / np.diag(self._inverse)
        return kernel @ weights - own_part[:, None] * weights

    def labels(self, features: np.ndarray) -> np.ndarray:
        return self.classes[self.answers(features).argmax(axis=1)]

    @property
    def explained(self) -> float:
        """The share of the labels' variance that it predicts. This is steadier than accuracy."""
        left = np.square(self._own - self._targets).sum()
        return float(1 - left / max(np.square(self._targets).sum(), 1e-12))

    def _kernel(self, features: np.ndarray) -> np.ndarray:
        return (features - self._mean) / self._scale @ self._rows.T + 1
