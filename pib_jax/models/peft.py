"""Small trainable edits to the output of a frozen layer. Each starts at or near the identity."""

import dataclasses
import inspect
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pib_jax.methods.adapter_plus import AdapterPlus
from pib_jax.methods.pace import NoisyLoRA
from pib_jax.models.ops import trained_matmul
from pib_jax.structs import Tree

BLOCK_SITES = ("norm1", "qkv", "proj", "norm2", "fc1", "fc2")
SITES = (*BLOCK_SITES, "mlp", "stream", "patch_embed", "norm", "patch_proj", "merge_norm")
"""`mlp` spans fc1 and fc2, and `stream` is the residual stream as it leaves a block.

Only Swin has `patch_proj` (before its first norm) and `merge_norm`.
"""


class Context(NamedTuple):
    """Where and when a method is applied. It gets this if its `apply` has a `context` argument."""

    site: str
    block: Any  # From 0, and maybe traced. A site outside the blocks counts with the nearest.
    blocks: int
    key: Any  # In training, a random key for this image, step, block and site. Otherwise None.
    dtype: Any

    @property
    def training(self) -> bool:
        return self.key is not None

    def matmul(self, x: Array, kernel: Array) -> Array:
        """float32 `x @ kernel`, multiplied in the run's precision in both directions."""
        return trained_matmul(x, kernel, self.dtype)


class Peft(Protocol):
    """A hashable description of one method; its fields are the config's `peft.NAME.*` keys."""

    @property
    def sites(self) -> tuple[str, ...]: ...

    def init(self, key: Array, inputs: int, outputs: int) -> Tree:
        """The float32 weights for one site, given its input and output widths."""

    def apply(self, weights: Tree, x: Array, y: Array, dtype: Any) -> Array:
        """The site's new output, given its input `x` and output `y`."""


def takes_context(method: Peft) -> bool:
    return "context" in inspect.signature(method.apply).parameters


def apply_method(method: Any, weights: Tree, x: Any, y: Any, context: Context) -> Array:
    more = {"context": context} if takes_context(method) else {}
    return method.apply(weights, x, y, context.dtype, **more)


def _fan_in_uniform(key: Array, inputs: int, outputs: int) -> Array:
    return jax.random.uniform(key, (inputs, outputs), minval=-1, maxval=1) * inputs**-0.5


@dataclasses.dataclass(frozen=True)
class Bias:
    """BitFit: an offset to every bias of the backbone."""

    sites = tuple(site for site in SITES if site not in ("mlp", "stream"))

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


PEFT: dict[str, type] = {
    "bias": Bias,
    "ssf": ScaleShift,
    "lora": LoRA,
    "adapter": Adapter,
    "pace": NoisyLoRA,
    "adapter_plus": AdapterPlus,
}
"""Methods that share a site apply in this order, so SSF does not rescale LoRA's update."""
