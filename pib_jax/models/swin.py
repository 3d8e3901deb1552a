"""The Swin Transformer (version 1). Every window sees a block's prompts, unmasked and unbiased."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from pib_jax.errors import UserError
from pib_jax.models.attention import AttentionShape
from pib_jax.models.block import BlockShape, append_shallow_prompts, run_block
from pib_jax.models.layers import (
    LinearWeights,
    Norm,
    Place,
    Sites,
    embed_patches,
    patches_of,
    patchify,
    shared_weights,
)
from pib_jax.models.operations import BlockOperations, Operations
from pib_jax.models.tuning import Tuning
from pib_jax.models.windows import Windows
from pib_jax.structs import LayerState, Tokens, Tree


@dataclasses.dataclass(frozen=True)
class SwinSpec:
    width: int  # Of the first stage; each later one doubles it.
    depths: tuple[int, ...]
    heads: tuple[int, ...]
    windows: tuple[int, ...]  # Per stage. A grid smaller than its window is one window.
    patch: int = 4
    mlp_ratio: float = 4.0
    eps: float = 1e-5
    gelu: str = "exact"

    @property
    def depth(self) -> int:
        return sum(self.depths)

    def module(self, tuning: Tuning) -> nn.Module:
        if tuning.mean_token:
            raise UserError(
                "Swin has no class token, and its head already reads the token mean. "
                "Leave model.mean_token off."
            )
        return Swin(self, tuning)

    def check_image_size(self, size: int) -> None:
        if not self._serves(size):
            served = [side for side in range(1, 2 * size + 512) if self._serves(side)]
            nearest = sorted(sorted(served, key=lambda side: abs(side - size))[:3])
            raise UserError(
                f"This Swin cannot cut data.image_size={size} into whole windows at every stage. "
                f"The nearest sizes that it can are {', '.join(map(str, nearest))}."
            )

    def operations(self, size: int, prompts: int = 0) -> Operations:
        blocks = []
        for stage, count in enumerate(self.depths):
            grid, width = size // self.patch >> stage, self.width << stage
            keys = min(grid, self.windows[stage]) ** 2 + prompts
            block = BlockOperations.of(grid**2, keys, width, round(width * self.mlp_ratio))
            merge = 2 * block.projection if stage else 0
            blocks += [block._replace(mlp=block.mlp + merge), *[block] * (count - 1)]
        return Operations(2 * size**2 * 3 * self.width, tuple(blocks))

    def fit_image_size(self, params: Tree, size: int) -> Tree:
        return params

    def _serves(self, size: int) -> bool:
        if size % (self.patch << (len(self.depths) - 1)):
            return False
        grids = (size // self.patch >> stage for stage in range(len(self.depths)))
        return all(g <= w or g % w == 0 for g, w in zip(grids, self.windows, strict=True))

    def tokens(self, size: int, shallow: int = 0, stage: int = 0) -> Tokens:
        side = size // self.patch >> stage
        return Tokens(side**2 + shallow, 0, (side, side))

    def block_shape(self, stage: int, place: int, size: int, shallow: int) -> BlockShape:
        """The shape of a stage's block number `place`; every second one shifts its windows."""
        grid, trained = size // self.patch >> stage, self.windows[stage]
        shift = trained // 2 if place % 2 and grid > trained else 0
        windows = Windows(grid, min(grid, trained), shift, trained, shallow)
        mlp_width = round((self.width << stage) * self.mlp_ratio)
        attention = AttentionShape(self.heads[stage], windows)
        return BlockShape(
            self.tokens(size, shallow, stage), attention, mlp_width, self.eps, self.gelu
        )


class Merge(nn.Module):
    """Joins each 2 × 2 cell of tokens into one of twice the width."""

    eps: float
    tuning: Tuning

    @nn.compact
    def __call__(
        self, x: Float[Array, "B N D"], after: Tokens, place: Place
    ) -> Float[Array, "B n 2*D"]:
        (batch, _, width), kernels, grid = x.shape, self.tuning.kernels, 2 * after.grid[0]
        cells = x[:, : grid**2].reshape(batch, grid // 2, 2, grid // 2, 2, width)
        cells = cells.transpose(0, 1, 3, 4, 2, 5).reshape(batch, -1, 4 * width)  # Rows vary first.
        if self.tuning.shallow_length:  # As in VPT, a shallow prompt fills a cell by itself.
            cells = jnp.concatenate([cells, jnp.tile(x[:, grid**2 :], 4)], axis=1)
        normed = Norm(self.eps, kernels, name="norm")(cells)
        cells = Sites(self, self.tuning, place, after).adapt("merge_norm", cells, normed)
        return kernels.dense(cells, LinearWeights(name="reduction")(4 * width, 2 * width, False))


class Swin(nn.Module):
    spec: SwinSpec
    tuning: Tuning

    @nn.compact
    def __call__(
        self,
        images: Float[Array, "B Y X 3"],
        rng_keys: Array | None = None,
        pooled_only: bool = False,
    ) -> tuple[Float[Array, "B D"], tuple[LayerState, ...]]:
        spec, tuning, size = self.spec, self.tuning, images.shape[1]
        patches, kernels = patchify(images, spec.patch), tuning.kernels
        stages = range(len(spec.depths))
        shared = [shared_weights(self, tuning, spec.width << stage) for stage in stages]
        place = Place(0, spec.depth, rng_keys, shared[0])
        sites = Sites(self, tuning, place, spec.tokens(size))
        x = sites.adapt("patch_proj", patches, embed_patches(patches, spec.width, kernels))
        x = sites.adapt("patch_embed", patches, Norm(spec.eps, kernels, name="patch_norm")(x))
        x = append_shallow_prompts(self, tuning, x, rng_keys, spec.depth)

        layers: list[LayerState] = []
        for stage, blocks in enumerate(spec.depths):
            grid = size // spec.patch >> stage
            for number in range(blocks):
                place = place._replace(block=len(layers), shared=shared[stage])
                shape = spec.block_shape(stage, number, size, tuning.shallow_length)
                if stage and not number:
                    x = Merge(spec.eps, tuning, name=f"merge{stage}")(x, shape.tokens, place)
                x = run_block(self, shape, tuning, place, x)
                tokens = x[:, : grid**2]
                layers.append(LayerState(tokens, tokens.mean(axis=1)))

        x, sites = layers[-1].tokens, Sites(self, tuning, place, patches_of(shape.tokens))
        x = sites.adapt("norm", x, Norm(spec.eps, kernels, name="norm")(x))
        return x.mean(axis=1), tuple(layers)
