"""FacT in its tensor-train form (Jie and Deng, arXiv 2212.03145)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from pib_jax.structs import Context


@dataclasses.dataclass(frozen=True)
class FacT:
    """Each square part of each matrix gets `down @ core @ up`. All blocks share the two factors."""

    fact_rank: int = 16
    fact_scale: float = 1.0
    fact_dropout: float = 0.1
    sites = ("qkv", "proj", "fc1", "fc2")
    tokenwise = True

    def init_shared(self, key: jax.Array, width: int) -> dict[str, jax.Array]:
        down = _uniform(key, (width, self.fact_rank), width)
        return {"down": down, "up": jnp.zeros((self.fact_rank, width))}

    def init(self, key: jax.Array, inputs: int, outputs: int) -> dict[str, jax.Array]:
        """An MLP that is no whole number of squares wide has a part of one at its end."""
        width = min(inputs, outputs)
        rows, columns = (-(-side // width) * self.fact_rank for side in (inputs, outputs))
        return {"cores": _uniform(key, (rows, columns), rows)}

    def apply(
        self, weights: Any, x: jax.Array, y: jax.Array, dtype: Any, context: Context
    ) -> jax.Array:
        down, up, lead = context.shared["down"], context.shared["up"], x.shape[:-1]
        x = jnp.pad(x, [*[(0, 0)] * len(lead), (0, -x.shape[-1] % len(down))])
        low = context.matmul(x.reshape(-1, len(down)), down).reshape(*lead, -1)
        low = self.fact_scale * context.matmul(low, weights["cores"])
        if context.training:
            keep = 1 - self.fact_dropout
            low *= jax.random.bernoulli(context.key, keep, low.shape) / keep
        update = context.matmul(low.reshape(-1, self.fact_rank), up).reshape(*lead, -1)
        return y + update[..., : y.shape[-1]]


def _uniform(key: jax.Array, shape: tuple[int, int], inputs: int) -> jax.Array:
    return jax.random.uniform(key, shape, minval=-1, maxval=1) * inputs**-0.5
