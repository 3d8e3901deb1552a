"""The arithmetic of a frozen block, with backward passes that keep and compute no more than needed.

Left to autodiff, a bf16 product with a float32 result has a float32 cotangent, and its backward
product runs in float32. The rules here round the cotangent first.
"""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def product(equation: str, left: Array, right: Array, dtype: Any, out: Any = jnp.float32) -> Array:
    """An einsum with operands in `dtype`, accumulated in float32 and rounded to `out`. No TF32."""
    return jnp.einsum(
        equation,
        left.astype(dtype),
        right.astype(dtype),
        precision="highest" if dtype == jnp.float32 else None,
        preferred_element_type=out,
    )


def frozen_matmul(
    x: Float[Array, "... I"],
    kernel: Float[Array, "I O"],
    bias: Float[Array, "O"] | None = None,
    out: Any = jnp.float32,
) -> Float[Array, "... O"]:
    """`x @ kernel + bias`, multiplied in the kernel's dtype. Only `x` gets a gradient."""
    return _frozen_matmul(x, kernel, bias, x.dtype, out)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _frozen_matmul(x: Array, kernel: Array, bias: Array | None, given: Any, out: Any) -> Array:
    def summed_in(dtype: Any) -> Array:
        y = product("...i,io->...o", x, kernel, kernel.dtype, dtype)
        return (y if bias is None else y + bias.astype(out)).astype(out)

    if bias is None or out == jnp.float32:
        return summed_in(out)
    # The bias must be added before the product is rounded, since the two often nearly cancel.
    return _within_product(lambda: summed_in(out), lambda: summed_in(jnp.float32))


def _within_product(rounded: Callable[[], Array], exact: Callable[[], Array]) -> Array:
    """A bias or GELU, which cuBLAS applies in float32 before it rounds a product.

    XLA hands them to cuBLAS only if they are written in bfloat16. Any other kernel would take that
    literally, and so gets the exact form.
    """
    if "--xla_gpu_enable_triton_gemm=false" not in os.environ.get("XLA_FLAGS", "").split():
        return exact()
    return jax.lax.platform_dependent(cuda=rounded, default=exact)


def _frozen_backward(given: Any, _: Any, kernel: Array, grad: Array) -> tuple[Array, None, None]:
    return product("...o,io->...i", grad, kernel, kernel.dtype, given), None, None


_frozen_matmul.defvjp(
    lambda x, kernel, *rest: (_frozen_matmul(x, kernel, *rest), kernel), _frozen_backward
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


@jax.custom_vjp
def apart(x: Array) -> tuple[Array, Array, Array]:
    """`x` three times, for the query, key and value, as what XLA takes for different arrays.

    On a GPU it would join three products of one input, and then copy the result apart for cuDNN.
    """
    return jax.lax.optimization_barrier((x, x, x))


apart.defvjp(lambda x: (apart(x), None), lambda _, grads: (grads[0] + grads[1] + grads[2],))


@jax.custom_jvp
def first_token(x: Float[Array, "B N D"]) -> Float[Array, "B D"]:
    """`x[:, 0]`. A slice's gradient is a pad, which stops XLA from vectorising what it joins."""
    return jax.lax.optimization_barrier(x[:, 0])  # Or the whole of `x` lives on for its readers.


@first_token.defjvp
def _first_token_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    is_first = (jnp.arange(primals[0].shape[1]) == 0).astype(jnp.float32)[:, None]
    return first_token(primals[0]), (tangents[0] * is_first).sum(axis=1)


def _gelu(x: Array, form: str) -> Array:
    if form == "tanh":
        return jax.nn.gelu(x, approximate=True)
    # jax.nn.gelu goes through erfc, which costs a CPU more than twice as much.
    return 0.5 * x * (1 + jax.lax.erf(x * math.sqrt(0.5)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def gelu(x: Array, form: str, dtype: Any) -> Array:
    """GELU in its "exact" or "tanh" form. The backward pass keeps one array, in `dtype`."""
    if x.dtype == jnp.float32:
        return _gelu(x, form)
    return _within_product(
        lambda: _gelu(x, form), lambda: _gelu(x.astype(jnp.float32), form).astype(x.dtype)
    )


def _gelu_backward(form: str, _: Any, x: Array, grad: Array) -> tuple[Array]:
    x, grad = jax.lax.optimization_barrier((x, grad))  # Or XLA keeps the forward erf as well.
    wide = (x.astype(jnp.float32),), (grad.astype(jnp.float32),)
    return (jax.jvp(lambda value: _gelu(value, form), *wide)[1].astype(grad.dtype),)


gelu.defvjp(lambda x, form, dtype: (gelu(x, form, dtype), x.astype(dtype)), _gelu_backward)
