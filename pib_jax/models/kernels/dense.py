"""A linear layer, whose backward pass keeps and computes no more than is needed.

Left to autodiff, a bf16 product with a float32 result has a float32 cotangent, and its backward
product runs in float32. The rules here round the cotangent first.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_MOST_SUMMED_RANK = 16  # Above it, LoRA's update is a matrix product.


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


def reference(x: Float[Array, "... I"], layer: Linear, dtype: Any) -> Float[Array, "... O"]:
    matmul = functools.partial(product, "...i,io->...o", dtype=dtype)
    y = matmul(x, layer.kernel) if layer.bias is None else matmul(x, layer.kernel) + layer.bias
    return y if layer.down is None else y + matmul(matmul(x, layer.down), layer.up)


def fast(x: Float[Array, "... I"], layer: Linear, dtype: Any, out: Any, in_cublas: bool) -> Array:
    """Multiplied in `dtype`. The backward pass keeps `x` only for weights that are trained."""
    # The bias must be added before the product is rounded, since the two often nearly cancel.
    summed = out if layer.bias is None or in_cublas else jnp.float32
    dtypes = _Dtypes(x.dtype, layer.kernel.dtype, dtype, summed, out)
    return _dense(x, layer.kernel, layer.bias, dtypes)


def with_update_beside(x: Array, layers: Sequence[Linear], dtype: Any, out: Any) -> list[Array]:
    """Layers that share one `down`. The update is added to each output, in float32."""
    wide = functools.partial(fast, dtype=dtype, out=jnp.float32, in_cublas=False)
    low = wide(x, Linear(layers[0].down))
    return [(wide(x, layer) + wide(low, Linear(layer.up))).astype(out) for layer in layers]


def with_update_merged(
    x: Array, layers: Sequence[Linear], dtype: Any, out: Any, in_cublas: bool, stored: bool
) -> list[Array]:
    """The same, with the update added to each matrix."""
    merged = (Linear(_merged(one, stored), one.bias) for one in layers)
    outputs = [fast(x, layer, dtype, out, in_cublas) for layer in merged]
    ups = [layer.up for layer in layers]
    return _with_low_rank_gradients(outputs, x.astype(dtype), layers[0].down, ups)


def _merged(layer: Linear, stored: bool) -> Array:
    """`kernel + down @ up`, with the update as a constant."""
    down, up = jax.lax.stop_gradient((layer.down, layer.up))
    if stored:
        update = jax.lax.optimization_barrier(jnp.matmul(down, up, precision="highest"))
        return jax.lax.optimization_barrier((layer.kernel + update).astype(layer.kernel.dtype))
    if len(up) > _MOST_SUMMED_RANK:
        return layer.kernel + jnp.matmul(down, up, precision="highest")
    # XLA makes this one pass over the matrix. A product would store it twice more, in float32.
    return layer.kernel + (down[:, :, None] * up).sum(axis=1)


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
def _with_low_rank_gradients(ys: list[Array], x: Array, down: Array, ups: list[Array]) -> Any:
    """`ys`, whose kernels held `down @ up` as a constant. This gives the two their gradients."""
    return ys


def _low_rank_backward(saved: tuple[Any, ...], grads: list[Array]) -> tuple[Any, ...]:
    x, down, ups = saved
    low = product("ri,ik->rk", x, down, x.dtype, x.dtype)
    pairs = zip(grads, ups, strict=True)
    pull = functools.reduce(
        jnp.add, (product("ro,ko->rk", *pair, x.dtype, x.dtype) for pair in pairs)
    )
    grad_ups = [product("rk,ro->ko", low, grad, x.dtype) for grad in grads]
    return grads, None, product("ri,rk->ik", x, pull, x.dtype), grad_ups


_with_low_rank_gradients.defvjp(lambda y, *saved: (y, saved), _low_rank_backward)
