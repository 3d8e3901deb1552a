"""The pre-norm transformer block that ViT and Swin share."""

import dataclasses
import functools

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from pib_jax.models import ops
from pib_jax.models.attention import AttentionInputs, attend
from pib_jax.models.layers import Dense, Norm, adapt, drop, prompt_slot
from pib_jax.models.tuning import Tuning
from pib_jax.models.windows import Windows


@dataclasses.dataclass(frozen=True)
class BlockShape:
    heads: int
    mlp_width: int
    eps: float
    gelu: str = "exact"
    layer_scale: bool = False
    windows: Windows | None = None


class Block(nn.Module):
    """Its prompts pass through the first norm and become keys and values.

    That equals joining them to the tokens and dropping them after the block, at less cost.
    Shallow prompts are ordinary tokens at the end of `x`.
    """

    shape: BlockShape
    tuning: Tuning
    index: int
    depth: int
    class_only: bool = False  # Returns the first token alone, and spares the others' work.

    @nn.compact
    def __call__(self, x: Float[Array, "B N D"], noise: Array | None) -> Float[Array, "B N D"]:
        shape, tuning, width = self.shape, self.tuning, x.shape[-1]
        dense = functools.partial(Dense, dtype=tuning.dtype)
        norm1, qkv = Norm(shape.eps, name="norm1"), dense(3 * width, name="qkv")
        recording = self.is_mutable_collection("intermediates")
        if recording:
            self.sow("intermediates", "input", x)

        def project(tokens: Array, first: int = 0) -> Array:
            tokens = self._site(norm1, tokens)
            if any("qkv" in method.sites for _, method in tuning.peft):
                return self._site(qkv, tokens)[..., first:]
            return qkv(tokens, first)

        prompts = None
        if length := tuning.prompt_length(self.index):
            prompts = prompt_slot(self, length, width)[None]
            prompts = drop(prompts, tuning.prompt_dropout, noise, self._salt(0), (length, width))
            prompts = project(prompts, first=0 if recording else width)
        mixed = self._mix(project(x), prompts, recording)
        if self.class_only:
            x = x[:, :1]
        x += self._branch(self._site(dense(width, name="proj"), mixed), noise, 1)

        normed = self._site(Norm(shape.eps, name="norm2"), x)
        hidden = self._site(dense(shape.mlp_width, name="fc1"), normed)
        update = self._site(dense(width, name="fc2"), ops.gelu(hidden, shape.gelu, tuning.dtype))
        return x + self._branch(adapt(self, tuning, "mlp", normed, update), noise, 2)

    def _site(self, layer: nn.Module, x: Array) -> Array:
        return adapt(self, self.tuning, str(layer.name), x, layer(x))

    def _salt(self, use: int) -> int:
        return 3 * self.index + use

    def _branch(self, update: Array, noise: Array | None, number: int) -> Array:
        if self.shape.layer_scale:
            update *= self.param(f"scale{number}", nn.initializers.ones, update.shape[-1:])
        rate = self.tuning.drop_path * self.index / max(self.depth - 1, 1)
        return drop(update, rate, noise, self._salt(number), (1, 1))

    def _mix(self, qkv: Float[Array, "B N 3D"], prompts: Array | None, recording: bool) -> Array:
        windows, carried = self.shape.windows, self.tuning.shallow_length
        if windows is None:
            return self._attend(qkv, prompts, None, recording)
        table_shape = ((2 * windows.table_size - 1) ** 2, self.shape.heads)
        bias = windows.bias(self.param("position_bias", nn.initializers.zeros, table_shape))
        count = windows.grid**2
        groups = windows.split(qkv[:, :count])
        if not carried:
            return windows.join(self._attend(groups, prompts, bias, recording))
        # As in VPT, shallow prompts visit every window, and take the mean of what they gather.
        groups = _join(groups, qkv[:, count:])
        bias = jnp.pad(bias, ((0, 0), (0, 0), (0, carried), (0, carried)))
        mixed = self._attend(groups, prompts, bias, recording)
        gathered = mixed[:, -carried:].reshape(len(qkv), windows.count, carried, -1).mean(axis=1)
        return jnp.concatenate([windows.join(mixed[:, :-carried]), gathered], axis=1)

    def _attend(
        self, qkv: Array, prompts: Array | None, bias: Array | None, recording: bool
    ) -> Array:
        width = qkv.shape[-1] // 3
        query, key, value = jnp.split(qkv, 3, axis=-1)
        if prompts is not None:
            key = _join(key, prompts[..., -2 * width : -width])
            value = _join(value, prompts[..., -width:])
            if bias is not None:
                bias = jnp.pad(bias, ((0, 0), (0, 0), (0, 0), (0, prompts.shape[1])))

        def heads(tokens: Array) -> Array:
            return tokens.reshape(*tokens.shape[:2], self.shape.heads, -1)

        if recording:
            queries = query if prompts is None else _join(query, prompts[..., :width])
            real = query.shape[1] - self.tuning.shallow_length
            seen = AttentionInputs(
                heads(queries), heads(key), None if bias is None else bias[:, :, :real]
            )
            self.sow("intermediates", "attention", seen)
        if self.class_only:
            query = query[:, :1]
        tuning = self.tuning
        mixed = attend(heads(query), heads(key), heads(value), bias, tuning.dtype, tuning.attention)
        return mixed.reshape(query.shape)


def _join(groups: Float[Array, "G N D"], extra: Float[Array, "B M D"]) -> Float[Array, "G K D"]:
    """Appends `extra`, which is shared (B = 1) or per image, to each of an image's groups."""
    copies = (len(extra), len(groups) // len(extra), *extra.shape[1:])
    extra = jnp.broadcast_to(extra[:, None], copies).reshape(-1, *extra.shape[1:])
    return jnp.concatenate([groups, extra], axis=1)


def make_block(
    shape: BlockShape, tuning: Tuning, index: int, depth: int, class_only: bool = False
) -> Block:
    kind = nn.remat(Block) if tuning.remat else Block
    return kind(shape, tuning, index, depth, class_only, name=f"block{index}")


def append_shallow_prompts(
    module: nn.Module, tuning: Tuning, x: Float[Array, "B N D"], noise: Array | None, depth: int
) -> Float[Array, "B K D"]:
    if not tuning.shallow_length:
        return x
    prompts = prompt_slot(module, tuning.shallow_length, x.shape[-1])
    return _join(x, drop(prompts[None], tuning.prompt_dropout, noise, 3 * depth, prompts.shape))
