"""Small trainable edits to the output of a frozen layer. Each is the identity at first."""

import dataclasses
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pib_jax.models.ops import trained_matmul
from pib_jax.structs import Tree

BLOCK_SITES = ("norm1", "qkv", "proj", "norm2", "fc1", "fc2")
SITES = (*BLOCK_SITES, "mlp", "patch_embed", "norm", "patch_proj", "merge_norm")
"""`mlp` spans fc1 and fc2. Only Swin has `patch_proj` (before its first norm) and `merge_norm`."""


class Peft(Protocol):
    """A hashable description of one method; its fields are the config's `peft.NAME.*` keys."""

    @property
    def sites(self) -> tuple[str, ...]: ...

    def init(self, key: Array, inputs: int, outputs: int) -> Tree:
        """The float32 weights for one site, given its input and output widths."""

    def apply(self, weights: Tree, x: Array, y: Array, dtype: Any) -> Array:
        """The site's new output, given its input `x` and output `y`."""


def _fan_in_uniform(key: Array, inputs: int, outputs: int) -> Array:
    return jax.random.uniform(key, (inputs, outputs), minval=-1, maxval=1) * inputs**-0.5


@dataclasses.dataclass(frozen=True)
class Bias:
    """BitFit: an offset to every bias of the backbone."""

    sites = tuple(site for site in SITES if site != "mlp")

    def init(self, key: Array, inputs: int, outputs: int) -> Tree:
        return {"shift": jnp.zeros(outputs)}

    def apply(self, weights: Tree, x: Array, y: Array, dtype: Any) -> Array:
        return y + weights["shift"]


@dataclasses.dataclass(frozen=True)
class ScaleShift:
    """SSF: a scale and shift per channel."""

    sites = (*BLOCK_SITES, "patch_embed", "norm")

    def init(self, key: Array, inputs: int, outputs: int) -> Tree:
        return {"scale": jnp.ones(outputs), "shift": jnp.zeros(outputs)}

    def apply(self, weights: Tree, x: Array, y: Array, dtype: Any) -> Array:
        return y * weights["scale"] + weights["shift"]


@dataclasses.dataclass(frozen=True)
class LoRA:
    """A low-rank update; the fused qkv layer takes one pair."""

    rank: int
    scale: float
    sites: tuple[str, ...]

    def init(self, key: Array, inputs: int, outputs: int) -> Tree:
        down = _fan_in_uniform(key, inputs, self.rank)
        return {"down": down, "up": jnp.zeros((self.rank, outputs))}

    def apply(self, weights: Tree, x: Array, y: Array, dtype: Any) -> Array:
        low = trained_matmul(x, weights["down"], dtype)
        return y + trained_matmul(self.scale * low, weights["up"], dtype)


@dataclasses.dataclass(frozen=True)
class Adapter:
    """A ReLU bottleneck beside the MLP."""

    width: int
    scale: float
    sites = ("mlp",)

    def init(self, key: Array, inputs: int, outputs: int) -> Tree:
        return {
            "down": _fan_in_uniform(key, inputs, self.width),
            "down_bias": jnp.zeros(self.width),
            "up": jnp.zeros((self.width, outputs)),
            "up_bias": jnp.zeros(outputs),
        }

    def apply(self, weights: Tree, x: Array, y: Array, dtype: Any) -> Array:
        hidden = jax.nn.relu(trained_matmul(x, weights["down"], dtype) + weights["down_bias"])
        return y + self.scale * (trained_matmul(hidden, weights["up"], dtype) + weights["up_bias"])


PEFT: dict[str, type] = {"bias": Bias, "ssf": ScaleShift, "lora": LoRA, "adapter": Adapter}
"""Methods that share a site apply in this order, so SSF does not rescale LoRA's update."""
