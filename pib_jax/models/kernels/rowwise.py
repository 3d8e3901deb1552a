"""LayerNorm and the activations, with backward passes that keep one array each."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

QUICK_GELU_SLOPE = 1.702  # The sigmoid that comes nearest to the normal distribution function.

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    # jax.nn.gelu goes through erfc, which costs a CPU more than twice as much.
    "exact": lambda x: 0.5 * x * (1 + jax.lax.erf(x * math.sqrt(0.5))),
    "tanh": functools.partial(jax.nn.gelu, approximate=True),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(QUICK_GELU_SLOPE * x),
    "silu": jax.nn.silu,
}
"""The references of `activate`. The first two are GELU's forms."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def activate(x: Array, form: str, dtype: Any, in_cublas: bool) -> Array:
    """Computed in float32, by cuBLAS or else here. The backward pass keeps `x` in `dtype`."""
    wide = x if in_cublas and form == "tanh" else x.astype(jnp.float32)
    return ACTIVATIONS[form](wide).astype(x.dtype)


def _activate_forward(x: Array, form: str, dtype: Any, in_cublas: bool) -> tuple[Array, Array]:
    return activate(x, form, dtype, in_cublas), x.astype(dtype)


def _activate_backward(form: str, _: Any, __: bool, x: Array, grad: Array) -> tuple[Array]:
    x, grad = jax.lax.optimization_barrier((x, grad))  # Or XLA keeps the forward erf as well.
    wide = (x.astype(jnp.float32),), (grad.astype(jnp.float32),)
    return (jax.jvp(ACTIVATIONS[form], *wide)[1].astype(grad.dtype),)


activate.defvjp(_activate_forward, _activate_backward)


def reference_standardise(x: Array, eps: float) -> Array:
    return (x - x.mean(axis=-1, keepdims=True)) / jnp.sqrt(x.var(axis=-1, keepdims=True) + eps)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def standardise(x: Float[Array, "... D"], eps: float) -> Float[Array, "... D"]:
    return _standardise_forward(x, eps)[0]


def _standardise_forward(x: Array, eps: float) -> tuple[Array, tuple[Array, Array, Array]]:
    mean = x.mean(axis=-1, keepdims=True)
    inverse = jax.lax.rsqrt(jnp.square(x - mean).mean(axis=-1, keepdims=True) + eps)
    return (x - mean) * inverse, (x, mean, inverse)


def _standardise_backward(_: float, saved: tuple[Array, Array, Array], grad: Array) -> tuple[Array]:
    x, mean, inverse = saved
    unit = (x - mean) * inverse
    along = (grad * unit).mean(axis=-1, keepdims=True)
    return ((grad - grad.mean(axis=-1, keepdims=True) - unit * along) * inverse,)


standardise.defvjp(_standardise_forward, _standardise_backward)
