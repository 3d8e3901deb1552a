"""PACE (Ni, Zhang and Koniusz, arXiv 2409.17137), on the paper's additive LoRA."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from pib_jax.structs import Context, ForwardPass


@dataclasses.dataclass(frozen=True)
class NoisyLoRA:
    """A low-rank update and a bias. In training, noise from N(1, σ²) multiplies each channel.

    An image's tokens share the noise, and σ falls linearly from `sigma` in the first block.
    """

    lora_rank: int = 4
    sigma: float = 1.2
    sites = ("qkv", "proj", "fc1", "fc2")
    tokenwise = True

    def init(self, key: jax.Array, inputs: int, outputs: int) -> dict[str, jax.Array]:
        return {
            "down": jax.nn.initializers.glorot_uniform()(key, (inputs, self.lora_rank)),
            "up": jnp.zeros((self.lora_rank, outputs)),
            "bias": jnp.zeros(outputs),
        }

    def apply(
        self, weights: Any, x: jax.Array, y: jax.Array, dtype: Any, context: Context
    ) -> jax.Array:
        update = context.matmul(context.matmul(x, weights["down"]), weights["up"]) + weights["bias"]
        if context.training:
            sigma = self.sigma * (1 - context.block / context.blocks)
            update *= 1 + sigma * jax.random.normal(context.key, update.shape[-1:])
        return y + update


def consistency(first: ForwardPass) -> jax.Array:
    """The squared distance between an image's logits under two draws of the noise."""
    return jnp.square(first.logits - first.again().logits).sum(axis=-1)
