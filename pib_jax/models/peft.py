"""Small trainable edits to the output of a frozen layer. Each starts at or near the identity."""

import dataclasses
import inspect
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pib_jax.methods.adapter_plus import AdapterPlus
from pib_jax.methods.convpass import Convpass
from pib_jax.methods.dora import DoRA
from pib_jax.methods.fact import FacT
from pib_jax.methods.pace import NoisyLoRA
from pib_jax.registry import PEFT
from pib_jax.structs import Context, Tree

DENSE_SITES = ("qkv", "proj", "fc1", "fc2")
BLOCK_SITES = ("norm1", "norm2", *DENSE_SITES)
SPANS = ("attention", "mlp", "stream", "prompts")
"""The sites that are no layer's output.

`attention` spans qkv and proj, `mlp` spans fc1 and fc2, and `stream` is the residual stream as it
leaves a block. `prompts` goes from the tokens that enter a block to its deep prompts.
"""
SITES = (*BLOCK_SITES, *SPANS, "patch_embed", "norm", "patch_proj", "merge_norm")
"""Only Swin has `patch_proj` (before its first norm) and `merge_norm`."""


class Peft(Protocol):
    """A hashable description of one method; its fields are the config's `peft.NAME.*` keys.

    It may also have `init_shared(key, width)`, `draws_noise` and `tokenwise`.
    """

    @property
    def sites(self) -> tuple[str, ...]: ...

    def init(self, key: Array, inputs: int, outputs: int) -> Tree:
        """The float32 weights for one site, given its input and output widths."""

    def apply(self, weights: Tree, x: Array, y: Array, dtype: Any) -> Array:
        """The site's new output for one image, given its input `x` and output `y`."""


def is_tokenwise(method: Peft) -> bool:
    """Whether it says that it treats each token alone, so that it can take any rows at once."""
    return getattr(method, "tokenwise", False) and "prompts" not in method.sites


def shared_slot(name: str, width: int) -> str:
    return f"shared{width}_{name}"


def _takes_context(method: Peft) -> bool:
    return "context" in inspect.signature(method.apply).parameters


def draws_noise(method: Peft) -> bool:
    """Whether it needs a key for each image in training."""
    return _takes_context(method) and getattr(method, "draws_noise", True)


def apply_method(method: Any, weights: Tree, x: Any, y: Any, context: Context) -> Array:
    more = {"context": context} if _takes_context(method) else {}
    return method.apply(weights, x, y, context.dtype, **more)


def _fan_in_uniform(key: Array, inputs: int, outputs: int) -> Array:
    return jax.random.uniform(key, (inputs, outputs), minval=-1, maxval=1) * inputs**-0.5


@dataclasses.dataclass(frozen=True)
class Bias:
    """BitFit: an offset to every bias of the backbone."""

    sites = tuple(site for site in SITES if site not in SPANS)
    tokenwise = True

    def init(self, key: Array, inputs: int, outputs: int) -> Tree:
        return {"shift": jnp.zeros(outputs)}

    def apply(self, weights: Tree, x: Array, y: Array, dtype: Any) -> Array:
        return y + weights["shift"]


@dataclasses.dataclass(frozen=True)
class ScaleShift:
    """SSF: a scale and shift per channel."""

    sites = (*BLOCK_SITES, "patch_embed", "norm")
    tokenwise = True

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
    tokenwise, draws_noise = True, False

    def init(self, key: Array, inputs: int, outputs: int) -> Tree:
        down = _fan_in_uniform(key, inputs, self.rank)
        return {"down": down, "up": jnp.zeros((self.rank, outputs))}

    def apply(self, weights: Tree, x: Array, y: Array, dtype: Any, context: Context) -> Array:
        return y + context.matmul(self.scale * context.matmul(x, weights["down"]), weights["up"])


@dataclasses.dataclass(frozen=True)
class Adapter:
    """A ReLU bottleneck beside the MLP."""

    width: int
    scale: float
    sites = ("mlp",)
    tokenwise, draws_noise = True, False

    def init(self, key: Array, inputs: int, outputs: int) -> Tree:
        return {
            "down": _fan_in_uniform(key, inputs, self.width),
            "down_bias": jnp.zeros(self.width),
            "up": jnp.zeros((self.width, outputs)),
            "up_bias": jnp.zeros(outputs),
        }

    def apply(self, weights: Tree, x: Array, y: Array, dtype: Any, context: Context) -> Array:
        hidden = jax.nn.relu(context.matmul(x, weights["down"]) + weights["down_bias"])
        return y + self.scale * (context.matmul(hidden, weights["up"]) + weights["up_bias"])


# Methods that share a site apply in this order, so SSF does not rescale LoRA's update.
PEFT.update(bias=Bias, ssf=ScaleShift, lora=LoRA, adapter=Adapter)
PEFT.update(pace=NoisyLoRA, adapter_plus=AdapterPlus)
PEFT.update(dora=DoRA, convpass=Convpass, fact=FacT)
