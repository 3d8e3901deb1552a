"""The arithmetic of a block, with backward passes that keep and compute no more than needed.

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

QUICK_GELU_SLOPE = 1.702  # The sigmoid that comes nearest to the normal distribution function.


def product(equation: str, left: Array, right: Array, dtype: Any, out: Any = jnp.float32) -> Array:
    """An einsum with operands in `dtype`, accumulated in float32 and rounded to `out`. No TF32."""
    return jnp.einsum(
        equation,
        left.astype(dtype),
        right.astype(dtype),
        precision="highest" if dtype == jnp.float32 else None,
        preferred_element_type=out,
    )


def dense(
    x: Float[Array, "... I"],
    kernel: Float[Array, "I O"],
    bias: Float[Array, "O"] | None = None,
    out: Any = jnp.float32,
) -> Float[Array, "... O"]:
    """`x @ kernel + bias`, multiplied in the kernel's dtype.

    The backward pass keeps `x` only if the kernel is being differentiated.
    """
    return _dense(x, kernel, bias, x.dtype, out)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _dense(x: Array, kernel: Array, bias: Array | None, given: Any, out: Any) -> Array:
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


def _dense_forward(x: Any, kernel: Any, bias: Any, given: Any, out: Any) -> tuple[Array, Any]:
    """Each argument holds its `value`, and whether it is `perturbed`."""
    y = _dense(x.value, kernel.value, bias and bias.value, given, out)
    rows = x.value.astype(kernel.value.dtype) if kernel.perturbed else None
    return y, (kernel.value, rows, bias.value if bias and bias.perturbed else None)


def _dense_backward(given: Any, _: Any, saved: Any, grad: Array) -> tuple[Array | None, ...]:
    if isinstance(grad, jax.custom_derivatives.SymbolicZero):
        return None, None, None
    kernel, x, bias = saved
    rows = grad.reshape(-1, grad.shape[-1])
    if x is not None:
        x = product("ri,ro->io", x.reshape(len(rows), -1), rows, kernel.dtype).astype(kernel.dtype)
    if bias is not None:
        bias = rows.sum(axis=0, dtype=jnp.float32).astype(bias.dtype)
    return product("...o,io->...i", grad, kernel, kernel.dtype, given), x, bias


_dense.defvjp(_dense_forward, _dense_backward, symbolic_zeros=True)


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


@jax.custom_vjp
def with_low_rank_gradients(
    y: Float[Array, "R O"],
    x: Float[Array, "R I"],
    down: Float[Array, "I K"],
    up: Float[Array, "K O"],
) -> Float[Array, "R O"]:
    """`y`, whose kernel held `down @ up` as a constant. This gives the two their gradients."""
    return y


def _low_rank_backward(saved: tuple[Array, ...], grad: Array) -> tuple[Array | None, ...]:
    x, down, up = saved
    low = product("ri,ik->rk", x, down, x.dtype, x.dtype)
    pull = product("ro,ko->rk", grad, up, x.dtype, x.dtype)
    return (
        grad,
        None,
        product("ri,rk->ik", x, pull, x.dtype),
        product("rk,ro->ko", low, grad, x.dtype),
    )


with_low_rank_gradients.defvjp(lambda y, *saved: (y, saved), _low_rank_backward)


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


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    # jax.nn.gelu goes through erfc, which costs a CPU more than twice as much.
    "exact": lambda x: 0.5 * x * (1 + jax.lax.erf(x * math.sqrt(0.5))),
    "tanh": functools.partial(jax.nn.gelu, approximate=True),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(QUICK_GELU_SLOPE * x),
    "silu": jax.nn.silu,
}
"""The first two are GELU's forms."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def activate(x: Array, form: str, dtype: Any) -> Array:
    """One of `ACTIVATIONS`. The backward pass keeps one array, in `dtype`."""

    def exact() -> Array:
        return ACTIVATIONS[form](x.astype(jnp.float32)).astype(x.dtype)

    if x.dtype == jnp.float32 or form != "tanh":
        return exact()
    return _within_product(lambda: ACTIVATIONS[form](x), exact)


def _activate_backward(form: str, _: Any, x: Array, grad: Array) -> tuple[Array]:
    x, grad = jax.lax.optimization_barrier((x, grad))  # Or XLA keeps the forward erf as well.
    wide = (x.astype(jnp.float32),), (grad.astype(jnp.float32),)
    return (jax.jvp(ACTIVATIONS[form], *wide)[1].astype(grad.dtype),)


activate.defvjp(
    lambda x, form, dtype: (activate(x, form, dtype), x.astype(dtype)), _activate_backward
)
