"""Adapter+ (Steitz and Roth, arXiv 2406.06820)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from pib_jax.structs import Context

_SPREAD = 0.01  # Of the starting matrices, as in Houlsby et al. (2019).


@dataclasses.dataclass(frozen=True)
class AdapterPlus:
    """A GELU bottleneck on the residual stream after each block, with a scale per channel."""

    bottleneck: int = 8
    drop_rate: float = 0.1  # The chance that an image skips an adapter in a training step.
    sites = ("stream",)
    tokenwise = True

    def init(self, key: jax.Array, inputs: int, outputs: int) -> dict[str, jax.Array]:
        down, up = jax.random.split(key)
        return {
            "down": _SPREAD * jax.random.truncated_normal(down, -2, 2, (inputs, self.bottleneck)),
            "down_bias": jnp.zeros(self.bottleneck),
            "up": _SPREAD * jax.random.truncated_normal(up, -2, 2, (self.bottleneck, outputs)),
            "up_bias": jnp.zeros(outputs),
            "scale": jnp.ones(outputs),
        }

    def apply(
        self, weights: Any, x: jax.Array, y: jax.Array, dtype: Any, context: Context
    ) -> jax.Array:
        hidden = context.matmul(x, weights["down"]) + weights["down_bias"]
        hidden = jax.nn.gelu(hidden, approximate=False)
        update = (context.matmul(hidden, weights["up"]) + weights["up_bias"]) * weights["scale"]
        if context.training:
            update *= jax.random.bernoulli(context.key, 1 - self.drop_rate) / (1 - self.drop_rate)
        return y + update
