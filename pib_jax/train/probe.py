"""A linear probe: logistic regression on fixed features."""

import warnings

import numpy as np

from pib_jax.structs import Tree

_ABSENT_BIAS = -10.0  # Below the others, for a class that the training split lacks.


def fit_probe(
    features: np.ndarray, labels: np.ndarray, classes: int, c: float = 0.1, balanced: bool = False
) -> Tree:
    """A head's `kernel` and `bias`. `c` is the inverse L2 weight, on standardised features.

    With `balanced`, every class weighs the same, as it does in balanced batches.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    kernel = np.zeros((features.shape[1], classes), np.float32)
    bias = np.full(classes, _ABSENT_BIAS, np.float32)
    present = np.unique(labels)
    bias[present] = 0
    if len(present) > 1:
        mean, spread = features.mean(axis=0), features.std(axis=0)
        spread = np.maximum(spread, 0.1 * spread.mean() + 1e-12)  # Spares near-constant channels.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            warnings.filterwarnings("ignore", "The number of unique classes")
            fit = LogisticRegression(max_iter=300, class_weight="balanced" if balanced else None)
            # scikit-learn 1.10 replaced C with its inverse.
            fit.set_params(**{"alpha": 1 / c} if "alpha" in fit.get_params() else {"C": c})
            fit.fit((features - mean) / spread, labels)
        columns = present[-len(fit.coef_) :]  # Two classes get one row, for the second.
        kernel[:, columns] = (fit.coef_ / spread).T
        bias[columns] = fit.intercept_ - mean @ kernel[:, columns]
    return {"kernel": kernel, "bias": bias}
