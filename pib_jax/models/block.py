"""The pre-norm transformer block that ViT and Swin share."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pib_jax.models.attention import AttentionShape, self_attention
from pib_jax.models.kernels.attention import append
from pib_jax.models.layers import Norm, Place, Sites, drop, prompt_slot
from pib_jax.models.peft import draws_noise
from pib_jax.models.tuning import Tuning
from pib_jax.structs import Tokens

_SALTS = 3  # A block draws three masks: for its prompts, and for each branch.
BRANCHES = {"attention": ("proj", 1), "mlp": ("fc2", 2)}  # The last layer, and its number.


@dataclasses.dataclass(frozen=True)
class BlockShape:
    tokens: Tokens
    attention: AttentionShape
    mlp_width: int
    eps: float
    activation: str = "exact"  # One of `kernels.rowwise.ACTIVATIONS`.
    layer_scale: bool = False
    gated: bool = False  # fc1 is twice as wide, and its activated first half scales the second.


class Block(nn.Module):
    """Its prompts pass through the first norm and become keys and values.

    That equals joining them to the tokens and dropping them after the block, at less cost.
    Shallow prompts are ordinary tokens at the end of `x`.
    """

    shape: BlockShape
    tuning: Tuning
    prompt_length: int

    @nn.compact
    def __call__(
        self, x: Float[Array, "B N D"], place: Place, drop_path: Any
    ) -> Float[Array, "B N_or_1 D"]:
        shape, kernels, width = self.shape, self.tuning.kernels, x.shape[-1]
        sites = Sites(self, self.tuning, place, shape.tokens, shape.attention.padding)
        self.sow("intermediates", "input", x[:, : x.shape[1] - shape.attention.padding])

        norm1, prompts = Norm(shape.eps, kernels, name="norm1"), None
        if self.prompt_length:
            prompts = self._prompts(sites, x)
            prompts = sites.of_prompts(prompts).normed("norm1", norm1, prompts)
        normed = sites.normed("norm1", norm1, x)
        mixed = self_attention(sites, shape.attention, normed, prompts)
        # A row per token from here on.
        x, normed, rows = (y[:, : mixed.shape[1]].reshape(-1, width) for y in (x, normed, mixed))
        x = self._add_branch(sites, x, "attention", normed, rows, drop_path)

        normed = sites.normed("norm2", Norm(shape.eps, kernels, name="norm2"), x)
        (fc1,) = sites.weights("fc1", width, shape.mlp_width * (1 + shape.gated))
        hidden = sites.dense("fc1", normed, fc1, kernels.activation_dtype)
        if shape.gated:
            gate, value = jnp.split(hidden, 2, axis=-1)
            hidden = kernels.activate(gate, shape.activation) * value
        else:
            hidden = kernels.activate(hidden, shape.activation)
        x = self._add_branch(sites, x, "mlp", normed, hidden, drop_path)
        return sites.adapt("stream", x, x).reshape(mixed.shape)

    def _prompts(self, sites: Sites, x: Array) -> Array:
        """One set for the batch, or one for each image where they will differ."""
        tuning, place, shape = self.tuning, sites.place, (self.prompt_length, x.shape[-1])
        prompts = prompt_slot(self, *shape)[None]
        if sites.methods("prompts"):
            prompts = sites.adapt("prompts", x, jnp.broadcast_to(prompts, (len(x), *shape)))
        if place.keys is None:
            return prompts
        if tuning.prompt_dropout:
            return drop(prompts, tuning.prompt_dropout, place.keys, _SALTS * place.block, shape)
        if any(draws_noise(method) for _, method in tuning.peft_at("norm1", "qkv")):
            return jnp.broadcast_to(prompts, (len(place.keys), *shape))
        return prompts

    def _add_branch(
        self, sites: Sites, stream: Array, branch: str, normed: Array, x: Array, rate: Any
    ) -> Array:
        """A branch's last layer, its LayerScale and drop-path, and the residual connection."""
        kernels, place, width = self.tuning.kernels, sites.place, stream.shape[-1]
        (site, number), scale = BRANCHES[branch], None
        (layer,) = sites.weights(site, x.shape[-1], width)
        if self.shape.layer_scale:
            scale = self.param(f"scale{number}", nn.initializers.ones, (width,))
            adapted = sites.methods(site) or sites.methods(branch)
            if kernels.fuse_into_matmul and not adapted:  # Then cuBLAS also adds the stream.
                layer, scale = layer.scaled(scale), None
        update = sites.adapt(branch, normed, sites.dense(site, x, layer))
        update = update if scale is None else update * scale
        if place.keys is not None and self.tuning.drop_path:
            by_image, salt = update.reshape(len(place.keys), -1), _SALTS * place.block + number
            update = drop(by_image, rate, place.keys, salt, (1,)).reshape(update.shape)
        return kernels.materialise(stream + update)


def run_block(
    parent: nn.Module, shape: BlockShape, tuning: Tuning, place: Place, x: Float[Array, "B N D"]
) -> Float[Array, "B N_or_1 D"]:
    index, name = place.block, f"block{place.block}"
    fields = shape, tuning, tuning.prompt_length(index)
    drop_path = tuning.drop_path * index / max(place.blocks - 1, 1)
    if parent.is_mutable_collection("intermediates"):
        return Block(*fields, name=name)(x, place, drop_path)
    if parent.is_initializing():
        x, fresh = _init_block(fields, parent.make_rng("params"), x, place)
        for kind, values in fresh.items():
            parent.put_variable(kind, name, values)
        return x
    variables = {kind: own[name] for kind, own in parent.variables.items() if name in own}
    return _apply_block(fields, variables, x, place, drop_path)


# Under `jit`, blocks that are alike are traced, differentiated and lowered only once.


@functools.partial(jax.jit, static_argnums=0)
def _init_block(fields: tuple[Any, ...], key: Array, x: Array, place: Place) -> Any:
    return Block(*fields, parent=None).init_with_output(key, x, place, 0.0)


@functools.partial(jax.jit, static_argnums=0)
def _apply_block(
    fields: tuple[Any, ...], variables: Any, x: Array, place: Place, drop_path: Any
) -> Array:
    block = Block(*fields, parent=None)
    apply: Any = jax.checkpoint(block.apply) if block.tuning.kernels.remat else block.apply
    return apply(variables, x, place, drop_path)


def append_shallow_prompts(
    module: nn.Module, tuning: Tuning, x: Float[Array, "B N D"], rng_keys: Array | None, depth: int
) -> Float[Array, "B K D"]:
    if not tuning.shallow_length:
        return x
    prompts = prompt_slot(module, tuning.shallow_length, x.shape[-1])
    if rng_keys is None or not tuning.prompt_dropout:
        return append(x, prompts[None])
    rate, salt = tuning.prompt_dropout, _SALTS * depth
    return append(x, drop(prompts[None], rate, rng_keys, salt, prompts.shape))
