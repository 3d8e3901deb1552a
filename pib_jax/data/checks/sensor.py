"""Black and white in images of more than 8 bits, whose values seldom fill their type."""

import numpy as np

from pib_jax.errors import UserError

_FULL = 65535
_FLAT = 4  # Grey levels, of 255.


def deep(facts: np.ndarray) -> np.ndarray:
    return np.any(facts["deep_values"] != 0, axis=-1)


def find_range(facts: np.ndarray) -> tuple[float, ...]:
    """Empty if these images need none."""
    values = facts["deep_values"][deep(facts) & np.isfinite(facts["deep_values"]).all(1)].astype(
        float
    )
    if not len(values) or (least := values.min()) == (most := values.max()):
        return ()
    if least < 0 or most - least < most / 4:  # Such as temperatures.
        step = 2.0 ** np.floor(np.log2((most - least) / 16))
        return float(step * np.floor(least / step)), float(step * np.ceil(most / step))
    # All of a sensor's bits, so that brighter images will fit too.
    whole = most > 1 and not (values % 1).any()
    white = 2.0 ** np.ceil(np.log2(most + whole)) - whole
    return () if white in (1, _FULL) and (facts["width"] > 0).all() else (0.0, float(white))


def refuse_flat(table: np.ndarray) -> None:
    """Stuck pixels, or two sensors in one set, make the range that was found far too wide."""
    rows = table[deep(table)]
    flat = (rows["brightest"] - rows["darkest"] <= _FLAT) & (np.ptp(rows["deep_values"], 1) > _FLAT)
    if len(rows) and flat.mean() > 0.25:
        (least, most), values = rows["deep_values"][flat.argmax()], rows["deep_values"]
        raise UserError(
            f"The images' values run from {values.min():g} to {values.max():g}, but those of "
            f"{flat.sum():,} fill almost none of that, such as {rows['path'][flat.argmax()]} "
            f"({least:g} to {most:g}). Scale them alike, or give black and white as "
            "data.pixel_range."
        )
