"""A linear layer, whose backward pass keeps and computes no more than is needed.

Left to autodiff, a bf16 product with a float32 result has a float32 cotangent, and its backward
product runs in float32. The rules here round the cotangent first.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


class Linear(NamedTuple):
    """`x @ (kernel + down @ up) + bias`."""

    kernel: Array
    bias: Any = None
    down: Any = None
    up: Any = None

    def scaled(self, scale: Float[Array, "O"]) -> "Linear":
        """With its output multiplied by `scale`."""
        scaled = jax.tree.map(lambda weights: weights * scale, self._replace(down=None))
        return scaled._replace(down=self.down)


def product(equation: str, left: Array, right: Array, dtype: Any, out: Any = jnp.float32) -> Array:
    """An einsum with operands in `dtype`, accumulated in float32 and rounded to `out`. No TF32."""
    return jnp.einsum(
        equation,
        left.astype(dtype),
        right.astype(dtype),
        precision="highest" if dtype == jnp.float32 else None,
        preferred_element_type=out,
    )


def reference(x: Float[Array, "... I"], layer: Linear) -> Float[Array, "... O"]:
    matmul = functools.partial(jnp.matmul, precision="highest")
    y = matmul(x, layer.kernel) if layer.bias is None else matmul(x, layer.kernel) + layer.bias
    return y if layer.down is None else y + matmul(matmul(x, layer.down), layer.up)


def fast(
    x: Float[Array, "... I"], layer: Linear, dtype: Any, out: Any, in_cublas: bool
) -> Float[Array, "... O"]:
    """Multiplied in `dtype`. The backward pass keeps `x` only for weights that are trained."""
    kernel, bias, down, up = layer
    if down is not None:
        kernel += jax.lax.stop_gradient(product("ik,ko->io", down, up, dtype))
    # The bias must be added before the product is rounded, since the two often nearly cancel.
    summed = out if bias is None or in_cublas else jnp.float32
    y = _dense(x, kernel, bias, _Dtypes(x.dtype, kernel.dtype, dtype, summed, out))
    return y if down is None else _with_low_rank_gradients(y, x.astype(dtype), down, up)


class _Dtypes(NamedTuple):
    x: Any
    kernel: Any
    operands: Any
    summed: Any
    out: Any


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _dense(x: Array, kernel: Array, bias: Array | None, dtypes: _Dtypes) -> Array:
    y = product("...i,io->...o", x, kernel, dtypes.operands, dtypes.summed)
    return (y if bias is None else y + bias.astype(dtypes.out)).astype(dtypes.out)


def _dense_forward(x: Any, kernel: Any, bias: Any, dtypes: _Dtypes) -> tuple[Array, Any]:
    """Each argument holds its `value`, and whether it is `perturbed`."""
    rows, matrix = x.value.astype(dtypes.operands), kernel.value.astype(dtypes.operands)
    trained = rows if kernel.perturbed else None, bias.value if bias and bias.perturbed else None
    return _dense(rows, matrix, bias and bias.value, dtypes), (matrix, *trained)


def _dense_backward(dtypes: _Dtypes, saved: Any, grad: Array) -> tuple[Array | None, ...]:
    if isinstance(grad, jax.custom_derivatives.SymbolicZero):
        return None, None, None
    kernel, x, bias = saved
    rows = grad.reshape(-1, grad.shape[-1])
    if x is not None:
        x = product("ri,ro->io", x.reshape(len(rows), -1), rows, x.dtype).astype(dtypes.kernel)
    if bias is not None:
        bias = rows.sum(axis=0, dtype=jnp.float32).astype(bias.dtype)
    return product("...o,io->...i", grad, kernel, dtypes.operands, dtypes.x), x, bias


_dense.defvjp(_dense_forward, _dense_backward, symbolic_zeros=True)


@jax.custom_vjp
def _with_low_rank_gradients(y: Array, x: Array, down: Array, up: Array) -> Array:
    """`y`, whose kernel held `down @ up` as a constant. This gives the two their gradients."""
    return y


def _low_rank_backward(saved: tuple[Array, ...], grad: Array) -> tuple[Array | None, ...]:
    x, down, up = saved
    low = product("ri,ik->rk", x, down, x.dtype, x.dtype)
    pull = product("ro,ko->rk", grad, up, x.dtype, x.dtype)
    grad_down = product("ri,rk->ik", x, pull, x.dtype)
    return grad, None, grad_down, product("rk,ro->ko", low, grad, x.dtype)


_with_low_rank_gradients.defvjp(lambda y, *saved: (y, saved), _low_rank_backward)
