"""Prompts that depend on the image, after CoCoOp's meta-net (Zhou et al., arXiv 2203.05557).

pib --extension=image_prompts.py --config=vtab --config.method=image_prompts
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from pib_jax import extend


@dataclasses.dataclass(frozen=True)
class ImagePrompts:
    """In each block, a small network reads the image's mean patch, and shifts all the prompts."""

    hidden: int = 16
    sites = ("prompts",)
    draws_noise = False

    def init(self, key: jax.Array, inputs: int, outputs: int) -> dict[str, jax.Array]:
        down = jax.nn.initializers.lecun_normal()(key, (inputs, self.hidden))
        return {"down": down, "up": jnp.zeros((self.hidden, outputs))}

    def apply(
        self, weights: Any, x: jax.Array, y: jax.Array, dtype: Any, context: extend.Context
    ) -> jax.Array:
        mean = jax.nn.standardize(x[context.patches].mean(axis=0, keepdims=True))
        return y + context.matmul(jax.nn.relu(context.matmul(mean, weights["down"])), weights["up"])


extend.add_peft("image_prompts", ImagePrompts)
