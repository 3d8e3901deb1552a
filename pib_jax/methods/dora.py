"""DoRA (Liu et al., arXiv 2402.09353)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from pib_jax.structs import Context


@dataclasses.dataclass(frozen=True)
class DoRA:
    """LoRA turns each output's column of the matrix, and its length trains by itself.

    `stretch` is that length less the frozen one, so weight decay pulls toward the frozen matrix.
    """

    dora_rank: int = 8
    dora_scale: float = 1.0
    dora_sites: tuple[str, ...] = ("qkv",)
    tokenwise, draws_noise = True, False

    @property
    def sites(self) -> tuple[str, ...]:
        return self.dora_sites

    def init(self, key: jax.Array, inputs: int, outputs: int) -> dict[str, jax.Array]:
        bound = inputs**-0.5
        return {
            "down": jax.random.uniform(key, (inputs, self.dora_rank), minval=-bound, maxval=bound),
            "up": jnp.zeros((self.dora_rank, outputs)),
            "stretch": jnp.zeros(outputs),
        }

    def apply(
        self, weights: Any, x: jax.Array, y: jax.Array, dtype: Any, context: Context
    ) -> jax.Array:
        kernel, bias = context.frozen["kernel"], context.frozen["bias"]
        down, up = weights["down"], self.dora_scale * weights["up"]
        turned = jnp.linalg.norm(kernel + jnp.matmul(down, up, precision="highest"), axis=0)
        length = jnp.linalg.norm(kernel, axis=0) + weights["stretch"]
        gain = length / jnp.maximum(jax.lax.stop_gradient(turned), 1e-12)  # As in its section 4.3.
        return (y - bias + context.matmul(context.matmul(x, down), up)) * gain + bias
