"""The Vision Transformer, as in supervised ViT, MAE, MoCo v3 and DINOv2."""

import dataclasses
import math

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pib_jax.errors import UserError
from pib_jax.models.block import BlockShape, append_shallow_prompts, run_block
from pib_jax.models.layers import Norm, PatchEmbedding, adapt, patchify
from pib_jax.models.operations import BlockOperations, Operations
from pib_jax.models.ops import first_token, materialise
from pib_jax.models.tuning import Tuning
from pib_jax.structs import LayerState, Tree


@dataclasses.dataclass(frozen=True)
class ViTSpec:
    width: int
    depth: int
    heads: int
    mlp_width: int
    patch: int
    eps: float = 1e-6
    gelu: str = "exact"
    layer_scale: bool = False

    def module(self, tuning: Tuning) -> nn.Module:
        return ViT(self, tuning)

    def check_image_size(self, size: int) -> None:
        if size % self.patch:
            lower = max(size // self.patch, 1) * self.patch
            raise UserError(
                f"data.image_size={size} is not a multiple of the backbone's {self.patch} px "
                f"patches. Use {lower} or {lower + self.patch}."
            )

    def operations(self, size: int, prompts: int = 0) -> Operations:
        patches = (size // self.patch) ** 2
        block = BlockOperations.of(patches + 1, patches + 1 + prompts, self.width, self.mlp_width)
        embedding = 2 * patches * 3 * self.patch**2 * self.width
        return Operations(embedding, (block,) * self.depth, class_token=True)

    def fit_image_size(self, params: Tree, size: int) -> Tree:
        return {**params, "positions": resize_positions(params["positions"], size // self.patch)}


def resize_positions(positions: np.ndarray, grid: int) -> np.ndarray:
    """Resizes a [1 + n², D] table as PyTorch's bicubic filter does; the class row stays."""
    old = math.isqrt(len(positions) - 1)
    if old == grid:
        return positions
    centres = (np.arange(grid) + 0.5) * old / grid - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)  # [grid, 4]
    t, a = np.abs(taps - centres[:, None]), -0.75
    cubic = np.where(t <= 1, ((a + 2) * t - (a + 3)) * t**2 + 1, a * (((t - 5) * t + 8) * t - 4))
    mix = np.zeros((grid, old))
    np.add.at(mix, (np.arange(grid)[:, None], np.clip(taps, 0, old - 1).astype(int)), cubic)
    plane = positions[1:].reshape(old, old, -1)
    resized = np.einsum("yr,xc,rcd->yxd", mix, mix, plane, optimize=True).reshape(grid**2, -1)
    return np.concatenate([positions[:1], resized.astype(positions.dtype)])


class ViT(nn.Module):
    spec: ViTSpec
    tuning: Tuning

    @nn.compact
    def __call__(
        self,
        images: Float[Array, "B Y X 3"],
        rng_keys: Array | None = None,
        pooled_only: bool = False,
    ) -> tuple[Float[Array, "B D"], tuple[LayerState, ...]]:
        spec, tuning = self.spec, self.tuning
        patches = patchify(images, spec.patch)
        x = PatchEmbedding(spec.width, tuning.dtype, name="patch_embed")(patches)
        x = adapt(self, tuning, "patch_embed", patches, x)
        token = self.param("class_token", nn.initializers.normal(0.02), (spec.width,))
        x = jnp.concatenate([jnp.broadcast_to(token, (len(x), 1, spec.width)), x], axis=1)
        x += self.param("positions", nn.initializers.normal(0.02), x.shape[1:])
        count = x.shape[1]
        x = append_shallow_prompts(self, tuning, x, rng_keys, spec.depth)
        # cuDNN wants an even number of queries. One row more here spares a copy in every block.
        padding = x.shape[1] % 2 if tuning.attention != "xla" else 0
        x = jnp.pad(x, ((0, 0), (0, padding), (0, 0))) if padding else x

        shape = BlockShape(spec.heads, spec.mlp_width, spec.eps, spec.gelu, spec.layer_scale)
        layers = []
        for index in range(spec.depth):
            class_only = pooled_only and index == spec.depth - 1 and not tuning.mean_token
            x = run_block(
                self, shape, tuning, (index, spec.depth), x, rng_keys, class_only, padding
            )
            layers.append(LayerState(materialise(x, tuning.stored)[:, :count], first_token(x)))

        x = x[:, :count] if tuning.mean_token else layers[-1].pooled[:, None]
        x = adapt(self, tuning, "norm", x, Norm(spec.eps, name="norm")(x))
        if tuning.mean_token:
            return jnp.concatenate([x[:, 0], x[:, 1:].mean(axis=1)], axis=-1), tuple(layers)
        return x[:, 0], tuple(layers)
