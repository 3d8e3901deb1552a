"""Scores heat maps against the regions that the user has marked: the pointing game."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from pib_jax.data.dataset import Dataset
from pib_jax.data.regions import Region
from pib_jax.data.table import FOLDS
from pib_jax.errors import UserError
from pib_jax.evaluation.inference import Predictor, refuse_unreadable
from pib_jax.targets import rates

_AT_ONCE, _MOST_AREA = 64, 0.9


def score(
    model: Predictor, dataset: Dataset, split: str, regions: Mapping[int, Region], new: np.ndarray
) -> dict[str, Any]:
    """Each heat map is for what its image truly shows. Of the split, only `new` images count."""
    if split == FOLDS:
        raise UserError("The model has learnt from these images. Give others as --data.")
    source, found = dataset.splits[split], {}
    truths, numbers = model.target.truths(source), [n for n in regions if new[n] or not new.any()]
    for start in range(0, len(numbers), _AT_ONCE):
        images = {number: source[number][0] for number in numbers[start : start + _AT_ONCE]}
        masks = {number: _as_seen(regions[number], one, model) for number, one in images.items()}
        pairs = [
            (n, one) for n in images if masks[n].any() for one in model.target.shown_in(truths[n])
        ]
        maps = model.explain(
            [images[n] for n, _ in pairs], refuse_unreadable, [k for _, k in pairs], 0
        )
        heats: dict[int, np.ndarray] = {}
        for (number, _), one in zip(pairs, maps, strict=True):
            heats[number] = np.maximum(heats.get(number, 0), one.heat)
        for number, heat in heats.items():
            mask = masks[number]
            found[number] = (
                mask.flat[heat.argmax()],
                mask.mean(),
                heat[mask].sum() / (heat.sum() or 1),
            )
    if not found:
        raise UserError("None of the images that are new to the model has a region in its view.")
    (inside, area, heat), groups = np.array([*found.values()], float).T, dataset.groups(split)
    if area.mean() > _MOST_AREA:
        raise UserError("The regions cover nearly everything. A mask is light on a black ground.")
    return {
        "peak_inside": rates.rate(inside > 0, None, None if groups is None else groups[[*found]]),
        "area": 100 * float(area.mean()),
        "heat_inside": 100 * float(heat.mean()),
    }


def _as_seen(region: Region, image: Image.Image, model: Predictor) -> np.ndarray:
    """The mask in the shape of the model's input, after any crop."""
    transform = model.loading.transform
    if not transform.crops:
        return region(*transform.input.shape[:2])
    width, height = transform.input.covering(*image.size)
    return transform.input.crop(Image.fromarray(np.uint8(255 * region(height, width)))) > 127
