"""The handwritten digits that scikit-learn ships (Alpaydin and Kaynak, UCI, 1998)."""

import numpy as np

from pib_jax.data.dataset import ArraySource, Listing
from pib_jax.data.table import members


def read_digits() -> Listing:
    """1,797 images of 8 by 8 pixels. Each class is dealt out 3:1:1 to train, val and test."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    source = ArraySource(
        np.rint(digits.images * 255 / 16).astype(np.uint8), digits.target, "digits"
    )
    splits = np.empty(len(source), object)
    for rows in members(source.labels):
        splits[rows] = np.resize(["train", "train", "train", "val", "test"], len(rows))
    return Listing("demo/digits", tuple("0123456789"), "built-in", source, source.table(splits))
