"""The pre-norm transformer block that ViT and Swin share."""

import dataclasses
import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pib_jax.models import ops
from pib_jax.models.attention import AttentionInputs, append, attend, attend_padded, in_eights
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


class Randomness(NamedTuple):
    """The random keys for one block's dropout and drop-path."""

    keys: Array  # One per image.
    salt: Any  # The first of three numbers that no other block uses.
    drop_path: Any


class Block(nn.Module):
    """Its prompts pass through the first norm and become keys and values.

    That equals joining them to the tokens and dropping them after the block, at less cost.
    Shallow prompts are ordinary tokens at the end of `x`.
    """

    shape: BlockShape
    tuning: Tuning
    prompt_length: int
    class_only: bool = False  # Returns the first token alone, and spares the others' work.
    padding: int = 0  # Rows at the end of `x` that are no tokens. Nothing attends to them.

    @nn.compact
    def __call__(
        self, x: Float[Array, "B N D"], randomness: Randomness | None
    ) -> Float[Array, "B N_or_1 D"]:
        shape, tuning, width = self.shape, self.tuning, x.shape[-1]
        norm1 = Norm(shape.eps, name="norm1")
        projections = [self._dense(width, name, "qkv") for name in ("query", "key", "value")]
        recording = self.is_mutable_collection("intermediates")
        if recording:
            self.sow("intermediates", "input", x[:, : x.shape[1] - self.padding])

        def normalise(tokens: Array) -> Array:
            return self._site(norm1, tokens.reshape(-1, width)).astype(tuning.stored)

        def project(tokens: Array, queries: int | None) -> list[Array]:
            """Queries for the first `queries` tokens, and keys and values for all.

            The key's bias adds the same to every logit of a row, so attention can do without it.
            DINOv2-B's reaches 80, which would leave bfloat16 no digits for the key itself.
            """
            rows = normalise(tokens)
            if self._adapted("qkv"):
                fused = jnp.concatenate([layer(rows, add_bias=False) for layer in projections], -1)
                biases: list[Array] = [
                    layer.get_variable("params", "bias") for layer in projections
                ]
                fused = adapt(self, tuning, "qkv", rows, fused + jnp.concatenate(biases))
                query, key, value = (part.reshape(tokens.shape) for part in jnp.split(fused, 3, -1))
                parts = query[:, :queries], key if recording else key - biases[1], value
                return [part.astype(tuning.stored) for part in parts]
            inputs = ops.apart(rows) if tuning.narrow else (rows,) * 3
            key, value = projections[1](inputs[1], add_bias=recording), projections[2](inputs[2])
            querying = inputs[0].reshape(tokens.shape)[:, :queries]
            query = projections[0](querying.reshape(-1, width)).reshape(querying.shape)
            return [query, key.reshape(tokens.shape), value.reshape(tokens.shape)]

        prompts: Any = None
        if length := self.prompt_length:
            prompts = prompt_slot(self, length, width)[None]
            if randomness and tuning.prompt_dropout:
                prompts = drop(prompts, tuning.prompt_dropout, *randomness[:2], (length, width))
        if self._joins_before_projecting(x.shape[1]) and not recording:
            extra = normalise(prompts).reshape(prompts.shape) if length else None
            rows = ops.materialise(normalise(x), tuning.stored)
            mixed = self._mix_joined(projections, rows.reshape(x.shape), extra)
        else:
            prompts = project(prompts, None if recording else 0) if length else None
            mixed = self._mix(project(x, 1 if self.class_only else None), prompts, recording)

        # A row per token from here on: XLA's CPU code does not vectorise across a reshape.
        rows = x[:, : mixed.shape[1]].reshape(-1, width)
        rows = self._add_branch(rows, "proj", mixed.reshape(-1, width), randomness)
        normed = self._site(Norm(shape.eps, name="norm2"), rows).astype(tuning.stored)
        hidden = self._site(self._dense(shape.mlp_width, "fc1", "fc1"), normed)
        # cuBLAS computes the tanh form inside fc1's product. It is within 0.0005 of the exact one.
        hidden = ops.gelu(hidden, "tanh" if tuning.narrow else shape.gelu, tuning.dtype)
        return self._add_branch(rows, "fc2", hidden, randomness, normed).reshape(mixed.shape)

    def _dense(self, width: int, name: str, site: str) -> Dense:
        """A PEFT method adds to a site's output, so that must not be rounded first."""
        out = jnp.float32 if self._adapted(site) else self.tuning.stored
        return Dense(width, self.tuning.dtype, out=out, name=name)

    def _adapted(self, *sites: str) -> bool:
        return any(site in method.sites for _, method in self.tuning.peft for site in sites)

    def _site(self, layer: nn.Module, x: Array) -> Array:
        return adapt(self, self.tuning, str(layer.name), x, layer(x))

    def _add_branch(
        self,
        rows: Array,
        name: str,
        x: Array,
        randomness: Randomness | None,
        mlp_input: Array | None = None,
    ) -> Array:
        """Adds a branch's last layer, `proj` or `fc2`, to the residual stream."""
        tuning, width = self.tuning, rows.shape[-1]
        number, sites = (1, [name]) if mlp_input is None else (2, [name, "mlp"])
        layer, scale = Dense(width, tuning.dtype, name=name), None
        if self.shape.layer_scale:
            scale = self.param(f"scale{number}", nn.initializers.ones, (width,))
        if tuning.narrow and not self._adapted(*sites):
            update = layer(x, scale)  # With nothing after it, cuBLAS adds it to the stream itself.
        else:
            update = self._site(layer, x)
            update = update if mlp_input is None else adapt(self, tuning, "mlp", mlp_input, update)
            update = update if scale is None else update * scale
        if randomness and tuning.drop_path:
            by_image = update.reshape(len(randomness.keys), -1)
            kept = drop(
                by_image, randomness.drop_path, randomness.keys, randomness.salt + number, (1,)
            )
            update = kept.reshape(update.shape)
        return ops.materialise(rows + update, tuning.stored)

    def _joins_before_projecting(self, tokens: int) -> bool:
        """On a GPU, projecting a few prompts for each image costs less than joining them twice."""
        plain = self.shape.windows is None and not (self.class_only or self._adapted("qkv"))
        return plain and self.tuning.attention != "xla" and self.prompt_length <= tokens

    def _mix_joined(self, projections: list[Dense], tokens: Array, prompts: Array | None) -> Array:
        """Attention whose keys and values leave their products as the fused kernel takes them."""
        real = tokens[:, : tokens.shape[1] - self.padding]
        real = real if prompts is None else append(real, prompts)
        images, _, width = tokens.shape
        joined = ops.materialise(in_eights(real).reshape(-1, width), self.tuning.stored)
        inputs = tokens.reshape(-1, width), *ops.apart(joined)[:2]
        query, key, value = (
            self._heads(layer(rows, add_bias=layer.name != "key").reshape(images, -1, width))
            for layer, rows in zip(projections, inputs, strict=True)
        )
        mixed = attend_padded(query, key, value, real.shape[1], self.tuning)
        return mixed.reshape(tokens.shape)

    def _heads(self, x: Array) -> Array:
        return x.reshape(*x.shape[:2], self.shape.heads, x.shape[2] // self.shape.heads)

    def _mix(self, qkv: list[Array], prompts: list[Array] | None, recording: bool) -> Array:
        windows, carried = self.shape.windows, self.tuning.shallow_length
        if windows is None:
            return self._attend(qkv, prompts, None, recording)
        table_shape = ((2 * windows.table_size - 1) ** 2, self.shape.heads)
        bias = windows.bias(self.param("position_bias", nn.initializers.zeros, table_shape))
        if recording:
            self.sow("intermediates", "places", windows.places())
        if not carried:
            return windows.join(self._attend([*map(windows.split, qkv)], prompts, bias, recording))
        # As in VPT, shallow prompts visit every window, and take the mean of what they gather.
        groups = [append(windows.split(x[:, :-carried]), x[:, -carried:]) for x in qkv]
        bias = jnp.pad(bias, ((0, 0), (0, 0), (0, carried), (0, carried)))
        mixed = self._attend(groups, prompts, bias, recording)
        gathered = mixed[:, -carried:].reshape(len(qkv[0]), windows.count, carried, -1).mean(axis=1)
        return jnp.concatenate([windows.join(mixed[:, :-carried]), gathered], axis=1)

    def _attend(
        self, qkv: list[Array], prompts: list[Array] | None, bias: Array | None, recording: bool
    ) -> Array:
        heads = self._heads
        query, key, value = map(heads, qkv)
        count = key.shape[1] - self.padding
        key, value = key[:, :count], value[:, :count]
        if recording:
            real, own = count - self.tuning.shallow_length, (query[:, :count], key)
            joined = map(append, own, map(heads, prompts[:2])) if prompts else own
            queries, keys = (part.astype(jnp.float32) for part in joined)
            among_real = None if bias is None else bias[:, :, :real, :real]
            self.sow("intermediates", "attention", AttentionInputs(queries, keys, among_real))
        extra = (heads(prompts[1]), heads(prompts[2])) if prompts else None
        return attend(query, (key, value), extra, bias, self.tuning).reshape(qkv[0].shape)


def run_block(
    parent: nn.Module,
    shape: BlockShape,
    tuning: Tuning,
    place: tuple[int, int],
    x: Float[Array, "B N D"],
    keys: Array | None,
    class_only: bool = False,
    padding: int = 0,
) -> Float[Array, "B N_or_1 D"]:
    """Applies the parent's block at `place`, which is its index and the depth."""
    (index, depth), name = place, f"block{place[0]}"
    fields = shape, tuning, tuning.prompt_length(index), class_only, padding
    rate = tuning.drop_path * index / max(depth - 1, 1)
    randomness = None if keys is None else Randomness(keys, 3 * index, rate)
    if parent.is_mutable_collection("intermediates"):
        return Block(*fields, name=name)(x, randomness)
    if parent.is_initializing():
        x, fresh = _init_block(fields, parent.make_rng("params"), x)
        for kind, values in fresh.items():
            parent.put_variable(kind, name, values)
        return x
    variables = {kind: own[name] for kind, own in parent.variables.items() if name in own}
    return _apply_block(fields, variables, x, randomness)


# Under `jit`, blocks that are alike are traced, differentiated and lowered only once.


@functools.partial(jax.jit, static_argnums=0)
def _init_block(fields: tuple[Any, ...], key: Array, x: Array) -> Any:
    return Block(*fields, parent=None).init_with_output(key, x, None)


@functools.partial(jax.jit, static_argnums=0)
def _apply_block(
    fields: tuple[Any, ...], variables: Any, x: Array, randomness: Randomness | None
) -> Array:
    block = Block(*fields, parent=None)
    apply: Any = jax.checkpoint(block.apply) if block.tuning.remat else block.apply
    return apply(variables, x, randomness)


def append_shallow_prompts(
    module: nn.Module, tuning: Tuning, x: Float[Array, "B N D"], rng_keys: Array | None, depth: int
) -> Float[Array, "B K D"]:
    if not tuning.shallow_length:
        return x
    prompts = prompt_slot(module, tuning.shallow_length, x.shape[-1])
    if rng_keys is None or not tuning.prompt_dropout:
        return append(x, prompts[None])
    return append(x, drop(prompts[None], tuning.prompt_dropout, rng_keys, 3 * depth, prompts.shape))
