"""Identities that decide which arrays XLA stores. Each one's reference is to leave it out."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def materialise(x: Array, dtype: Any) -> Array:
    """The identity, but XLA must store the value, and its gradient in `dtype`.

    Otherwise it sums the whole residual stream again for each reader, and keeps every term alive.
    """
    return jax.lax.optimization_barrier(x)


materialise.defvjp(
    lambda x, dtype: (materialise(x, dtype), None),
    lambda dtype, _, grad: (jax.lax.optimization_barrier(grad.astype(dtype)).astype(grad.dtype),),
)


@jax.custom_jvp
def first_token(x: Float[Array, "B N D"]) -> Float[Array, "B D"]:
    """`x[:, 0]`. A slice's gradient is a pad, which stops XLA from vectorising what it joins."""
    return jax.lax.optimization_barrier(x[:, 0])  # Or the whole of `x` lives on for its readers.


@first_token.defjvp
def _first_token_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    is_first = (jnp.arange(primals[0].shape[1]) == 0).astype(jnp.float32)[:, None]
    return first_token(primals[0]), (tangents[0] * is_first).sum(axis=1)
