"""The arithmetic of a frozen block, with backward passes that keep and compute no more than needed.

Left to autodiff, a bf16 product with a float32 result has a float32 cotangent, and its backward
product runs in float32. The rules here round the cotangent first.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def product(equation: str, left: Array, right: Array, dtype: Any) -> Array:
    """An einsum with operands in `dtype`, accumulated in float32. Never TF32."""
    return jnp.einsum(
        equation,
        left.astype(dtype),
        right.astype(dtype),
        precision="highest" if dtype == jnp.float32 else None,
        preferred_element_type=jnp.float32,
    )


@jax.custom_vjp
def frozen_matmul(x: Float[Array, "... I"], kernel: Float[Array, "I O"]) -> Float[Array, "... O"]:
    """float32 `x @ kernel`, multiplied in the kernel's dtype. The kernel gets no gradient."""
    return product("...i,io->...o", x, kernel, kernel.dtype)


frozen_matmul.defvjp(
    lambda x, kernel: (frozen_matmul(x, kernel), kernel),
    lambda kernel, grad: (product("...o,io->...i", grad, kernel, kernel.dtype), None),
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def trained_matmul(x: Float[Array, "... I"], kernel: Float[Array, "I O"], dtype: Any) -> Array:
    """float32 `x @ kernel` for a kernel that trains, multiplied in `dtype`."""
    return product("...i,io->...o", x, kernel, dtype)


def _trained_forward(x: Array, kernel: Array, dtype: Any) -> tuple[Array, tuple[Array, Array]]:
    return trained_matmul(x, kernel, dtype), (x.astype(dtype), kernel)


def _trained_backward(dtype: Any, saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    x, kernel = saved
    rows, grad_rows = x.reshape(-1, x.shape[-1]), grad.reshape(-1, grad.shape[-1])
    return product("...o,io->...i", grad, kernel, dtype), product(
        "ri,ro->io", rows, grad_rows, dtype
    )


trained_matmul.defvjp(_trained_forward, _trained_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def standardise(x: Float[Array, "... D"], eps: float) -> Float[Array, "... D"]:
    """LayerNorm without its scale and shift."""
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


@jax.custom_vjp
def settle(x: Array) -> Array:
    """The identity, but XLA must store the value and its gradient.

    Otherwise it sums the whole residual stream again for each reader, and keeps every term alive.
    """
    return jax.lax.optimization_barrier(x)


settle.defvjp(lambda x: (settle(x), None), lambda _, grad: (settle(grad),))


@jax.custom_jvp
def first_token(x: Float[Array, "B N D"]) -> Float[Array, "B D"]:
    """`x[:, 0]`. A slice's gradient is a pad, which stops XLA from vectorising what it joins."""
    return x[:, 0]


@first_token.defjvp
def _first_token_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    is_first = (jnp.arange(primals[0].shape[1]) == 0).astype(jnp.float32)[:, None]
    return primals[0][:, 0], (tangents[0] * is_first).sum(axis=1)


def _gelu(x: Array, form: str) -> Array:
    if form == "tanh":
        return jax.nn.gelu(x, approximate=True)
    # jax.nn.gelu goes through erfc, which costs a CPU more than twice as much.
    return 0.5 * x * (1 + jax.lax.erf(x * math.sqrt(0.5)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def gelu(x: Array, form: str, dtype: Any) -> Array:
    """GELU in its "exact" or "tanh" form. The backward pass keeps one array, in `dtype`."""
    return _gelu(x, form)


def _gelu_backward(form: str, _: Any, x: Array, grad: Array) -> tuple[Array]:
    x, grad = jax.lax.optimization_barrier((x, grad))  # Or XLA keeps the forward erf as well.
    return (jax.jvp(lambda value: _gelu(value, form), (x.astype(jnp.float32),), (grad,))[1],)


gelu.defvjp(lambda x, form, dtype: (_gelu(x, form), x.astype(dtype)), _gelu_backward)
