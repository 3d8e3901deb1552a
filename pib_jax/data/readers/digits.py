"""The handwritten digits that scikit-learn ships (Alpaydin and Kaynak, UCI, 1998)."""

import numpy as np

from pib_jax.data.dataset import ArraySource, Listing, Subset


def read_digits() -> Listing:
    """1,797 images of 8 by 8 pixels. Each class is dealt out 3:1:1 to train, val and test."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    source = ArraySource(
        np.rint(digits.images * 255 / 16).astype(np.uint8), digits.target, "digits"
    )
    turn = np.empty(len(source), int)
    for label in range(10):
        members = source.labels == label
        turn[members] = np.arange(members.sum()) % 5
    masks = {"train": turn < 3, "val": turn == 3, "test": turn == 4}
    splits = {split: Subset(source, np.flatnonzero(mask)) for split, mask in masks.items()}
    return Listing.of_splits("demo/digits", list("0123456789"), "built-in", splits)
