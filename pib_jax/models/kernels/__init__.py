"""The arithmetic of a block. `Kernels` is the one interface through which a model computes.

Each fast kernel lies beside its reference: plain JAX, which `jax.jvp` also takes.

On a CPU the frozen products take two thirds of a step, at PyTorch's rate. These did not speed them
up: int8 with its rounding, transposed weights, oneDNN's kernels, and smaller blocks of rows.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from pib_jax.models.kernels import attention, barriers, dense, rowwise
from pib_jax.models.kernels.attention import Parts
from pib_jax.models.kernels.dense import Linear


@dataclasses.dataclass(frozen=True)
class Kernels:
    """How a model is computed. These choices change only speed, memory and rounding."""

    dtype: Any = jnp.float32  # Of the matrix products' operands.
    activation_dtype: Any = jnp.float32  # Between products. The residual stream stays float32.
    # "xla" keeps tokens' and prompts' keys apart, which suits a CPU. The other two join and pad
    # them for a ViT on tensor cores: "cudnn" for the fused kernel, and "padded" for XLA's own.
    attention: str = "xla"
    keep_attention: bool = False  # Keeps the attention weights for the backward pass.
    # Moves LoRA and LayerScale into the matrix beside them, and gives GELU its tanh form, which is
    # within 0.0005 of the exact one. It suits accelerators, whose time goes on moving activations.
    fuse_into_matmul: bool = False
    # Stores each sum of a matrix and its update. A CPU would compute it within the product, slowly.
    store_merged: bool = False
    # cuBLAS applies a bias or GELU in float32 before it rounds a product, but XLA hands them over
    # only if they are written in bfloat16. Any other kernel would take that literally.
    cublas_epilogues: bool = False
    remat: bool = False
    chunk: int = 0  # The most images that go through the backbone at once; 0 is the whole batch.
    reference: bool = False

    def dense(self, x: Array, layer: Linear, out: Any = jnp.float32) -> Array:
        return self.dense_each(x, [layer], out)[0]

    def dense_each(self, x: Array, layers: Sequence[Linear], out: Any) -> list[Array]:
        """Layers of one site, which share their input and LoRA's `down`."""
        if self.reference:
            return [dense.reference(x, layer, self.dtype) for layer in layers]
        if layers[0].down is None:
            return [dense.fast(x, one, self.dtype, out, self.cublas_epilogues) for one in layers]
        if self.fuse_into_matmul:
            choices = self.cublas_epilogues, self.store_merged
            return dense.with_update_merged(x, layers, self.dtype, out, *choices)
        return dense.with_update_beside(x, layers, self.dtype, out)

    def matmul(self, x: Array, kernel: Array) -> Array:
        return self.dense(x, Linear(kernel))

    def standardise(self, x: Array, eps: float) -> Array:
        """LayerNorm without its scale and shift."""
        return (rowwise.reference_standardise if self.reference else rowwise.standardise)(x, eps)

    def activate(self, x: Array, form: str) -> Array:
        if self.reference:
            return rowwise.ACTIVATIONS[form](x)
        form = "tanh" if self.fuse_into_matmul and form == "exact" else form
        return rowwise.activate(x, form, self.dtype, self.cublas_epilogues)

    def attend(
        self,
        query: Float[Array, "G N H E"],
        parts: Parts,
        bias: Float[Array, "W H N K"] | None = None,
        keys: int | None = None,
    ) -> Float[Array, "G N H E"]:
        """Softmax attention over all parts' keys, or over the first `keys` of a padded part."""
        if self.reference:
            return attention.reference(query, parts, bias, keys, self.dtype)
        if self.pads and bias is None and query.shape[1] > 1:
            mixed = attention.padded(query, parts, keys, self.dtype, self.attention == "cudnn")
        else:
            mixed = attention.split(query, parts, bias, self.dtype, self.keep_attention)
        return mixed.astype(self.activation_dtype)

    @property
    def pads(self) -> bool:
        """Whether `attend` wants an even number of queries, and one part with keys in eights."""
        return self.attention != "xla"

    # The rest compute nothing, and only steer XLA.

    def materialise(self, x: Array) -> Array:
        return x if self.reference else barriers.materialise(x, self.activation_dtype)

    def first_token(self, x: Array) -> Array:
        return x[:, 0] if self.reference else barriers.first_token(x)


REFERENCE = Kernels(reference=True)
