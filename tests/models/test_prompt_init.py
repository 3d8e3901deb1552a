"""Prompts that start from the task's own tokens."""

from functools import partial

import numpy as np

from pib_jax.config.presets import RECIPES
from pib_jax.models import prompt_init


def test_a_blend_is_a_mean_of_alike_tokens_and_no_images_own():
    rng, slots = np.random.default_rng(0), {"block0": {"tokens": np.zeros((6, 64))}}
    kinds = 3 * rng.normal(size=(4, 64))
    tokens = kinds + rng.normal(size=(32, 4, 64))  # Each image has one patch of each kind.

    def gaps(blend, rows):
        prompts = prompt_init.from_tokens(
            slots, rng, [tokens], partial(prompt_init.drawn, blend=blend)
        )["block0"]["tokens"]
        return np.linalg.norm(prompts[:, None] - rows.reshape(-1, 64), axis=2).min(axis=1)

    assert gaps(False, tokens).max() < 1e-4
    assert gaps(True, kinds).max() < 4 < 5 < gaps(True, tokens).min()
    assert RECIPES["tuned"][""]["model.prompt_init"] == "blends"
