"""Convpass (Jie and Deng, arXiv 2207.07039)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from pib_jax.structs import Context


def _quick_gelu(x: jax.Array) -> jax.Array:
    return x * jax.nn.sigmoid(1.702 * x)


@dataclasses.dataclass(frozen=True)
class Convpass:
    """A narrow 3 × 3 convolution beside attention and beside the MLP.

    A token that is no patch counts as an image of one pixel.
    """

    channels: int = 8
    bypass_scale: float = 1.0
    bypass_dropout: float = 0.1
    sites = ("attention", "mlp")

    def init(self, key: jax.Array, inputs: int, outputs: int) -> dict[str, jax.Array]:
        channels = self.channels
        return {
            "down": jax.nn.initializers.glorot_uniform()(key, (inputs, channels)),
            "down_bias": jnp.zeros(channels),
            "conv": jnp.zeros((3, 3, channels, channels)).at[1, 1].set(jnp.eye(channels)),
            "conv_bias": jnp.zeros(channels),
            "up": jnp.zeros((channels, outputs)),
            "up_bias": jnp.zeros(outputs),
        }

    def apply(
        self, weights: Any, x: jax.Array, y: jax.Array, dtype: Any, context: Context
    ) -> jax.Array:
        hidden = _quick_gelu(context.matmul(x, weights["down"]) + weights["down_bias"])
        alone, patches = context.matmul(hidden, weights["conv"][1, 1]), context.patches
        mixed = jax.lax.conv_general_dilated(
            *(hidden[patches].reshape(1, *context.grid, -1), weights["conv"], (1, 1), "SAME"),
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            precision="highest",
        )
        parts = alone[: patches.start], mixed.reshape(-1, self.channels), alone[patches.stop :]
        hidden = _quick_gelu(jnp.concatenate(parts) + weights["conv_bias"])
        if context.training:
            keep = 1 - self.bypass_dropout
            hidden *= jax.random.bernoulli(context.key, keep, hidden.shape) / keep
        return y + self.bypass_scale * (context.matmul(hidden, weights["up"]) + weights["up_bias"])
