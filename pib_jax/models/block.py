"""The pre-norm transformer block that ViT and Swin share."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pib_jax.models import ops
from pib_jax.models.attention import AttentionInputs, append, attend, attend_padded, in_eights
from pib_jax.models.layers import Dense, Norm, Place, adapt, drop, prompt_slot
from pib_jax.models.peft import LoRA, takes_context
from pib_jax.models.positions import Rotary
from pib_jax.models.tuning import Tuning
from pib_jax.models.windows import Windows

_QKV = ("query", "key", "value")
_SALTS = 3  # A block draws three masks: for its prompts, and for each branch.


@dataclasses.dataclass(frozen=True)
class BlockShape:
    heads: int
    mlp_width: int
    eps: float
    activation: str = "exact"  # One of `ops.ACTIVATIONS`.
    layer_scale: bool = False
    windows: Windows | None = None
    gated: bool = False  # fc1 is twice as wide, and its activated first half scales the second.
    rotary: Rotary | None = None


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
        self, x: Float[Array, "B N D"], place: Place, drop_path: Any
    ) -> Float[Array, "B N_or_1 D"]:
        shape, tuning, width = self.shape, self.tuning, x.shape[-1]
        norm1 = Norm(shape.eps, name="norm1")
        projections = [self._dense(width, name, "qkv") for name in _QKV]
        recording = self.is_mutable_collection("intermediates")
        key_bias = recording or shape.rotary is not None  # A turned bias differs between keys.
        if recording:
            self.sow("intermediates", "input", x[:, : x.shape[1] - self.padding])

        def normalise(tokens: Array) -> Array:
            return self._site(norm1, tokens.reshape(-1, width), place).astype(tuning.stored)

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
                fused = adapt(self, tuning, "qkv", rows, fused + jnp.concatenate(biases), place)
                query, key, value = (part.reshape(tokens.shape) for part in jnp.split(fused, 3, -1))
                parts = query[:, :queries], key if key_bias else key - biases[1], value
                return [part.astype(tuning.stored) for part in parts]
            inputs = ops.apart(rows) if tuning.narrow else (rows,) * 3
            key, value = projections[1](inputs[1], add_bias=key_bias), projections[2](inputs[2])
            querying = inputs[0].reshape(tokens.shape)[:, :queries]
            query = projections[0](querying.reshape(-1, width)).reshape(querying.shape)
            return [query, key.reshape(tokens.shape), value.reshape(tokens.shape)]

        length = self.prompt_length
        prompts: Any = self._prompts(width, place) if length else None
        if self._joins_before_projecting(x.shape[1]) and not recording:
            extra = normalise(prompts).reshape(prompts.shape) if length else None
            rows = ops.materialise(normalise(x), tuning.stored)
            mixed = self._mix_joined(projections, rows.reshape(x.shape), extra)
        else:
            prompts = project(prompts, None if recording else 0) if length else None
            mixed = self._mix(project(x, 1 if self.class_only else None), prompts, recording)

        # A row per token from here on: XLA's CPU code does not vectorise across a reshape.
        rows = x[:, : mixed.shape[1]].reshape(-1, width)
        rows = self._add_branch(rows, "proj", mixed.reshape(-1, width), place, drop_path)
        normed = self._site(Norm(shape.eps, name="norm2"), rows, place).astype(tuning.stored)
        fc1 = self._dense(shape.mlp_width * (1 + shape.gated), "fc1", "fc1")
        hidden = self._activate(self._site(fc1, normed, place))
        rows = self._add_branch(rows, "fc2", hidden, place, drop_path, normed)
        return adapt(self, tuning, "stream", rows, rows, place).reshape(mixed.shape)

    def _activate(self, hidden: Array) -> Array:
        # cuBLAS computes the tanh form inside fc1's product. It is within 0.0005 of the exact one.
        form, dtype = self.shape.activation, self.tuning.dtype
        form = "tanh" if self.tuning.narrow and form == "exact" else form
        if not self.shape.gated:
            return ops.activate(hidden, form, dtype)
        gate, value = jnp.split(hidden, 2, axis=-1)
        return ops.activate(gate, form, dtype) * value

    def _prompts(self, width: int, place: Place) -> Array:
        """One set for the batch, or one for each image where noise will make them differ."""
        tuning, shape = self.tuning, (self.prompt_length, width)
        prompts = prompt_slot(self, *shape)[None]
        if place.keys is None:
            return prompts
        if tuning.prompt_dropout:
            return drop(prompts, tuning.prompt_dropout, place.keys, _SALTS * place.block, shape)
        if any(takes_context(m) and {"norm1", "qkv"} & {*m.sites} for _, m in tuning.peft):
            return jnp.broadcast_to(prompts, (len(place.keys), *shape))
        return prompts

    def _dense(self, width: int, name: str, site: str) -> Dense:
        """A PEFT method adds to a site's output, so that must not be rounded first."""
        out = jnp.float32 if self._adapted(site) else self.tuning.stored
        factors = self._low_rank(site)
        if factors and site == "qkv":
            factors = factors[0], jnp.split(factors[1], 3, axis=1)[_QKV.index(name)]
        return Dense(width, self.tuning.dtype, out=out, low_rank=factors, name=name)

    def _low_rank(self, site: str) -> tuple[Array, Array] | None:
        """On a GPU, a site's lone LoRA goes into its matrix, which is smaller than its output."""
        methods = [pair for pair in self.tuning.peft if site in pair[1].sites]
        dense = site in ("qkv", "proj", "fc1", "fc2")
        if not (self.tuning.narrow and dense and len(methods) == 1) or self.is_initializing():
            return None
        name, method = methods[0]
        if type(method) is not LoRA:  # A subclass may compute something else.
            return None
        weights: Any = self.get_variable("peft", f"{site}_{name}")
        return weights["down"], method.scale * weights["up"]

    def _adapted(self, *sites: str) -> bool:
        """Whether a PEFT method works on the output of any of them."""
        named = {site for _, method in self.tuning.peft for site in method.sites}
        return any(site in named and not self._low_rank(site) for site in sites)

    def _site(self, layer: nn.Module, x: Array, place: Place) -> Array:
        site, y = str(layer.name), layer(x)
        return adapt(self, self.tuning, site, x, y, place) if self._adapted(site) else y

    def _add_branch(
        self,
        rows: Array,
        name: str,
        x: Array,
        place: Place,
        drop_path: Any,
        mlp_input: Array | None = None,
    ) -> Array:
        """Adds a branch's last layer, `proj` or `fc2`, to the residual stream."""
        tuning, width = self.tuning, rows.shape[-1]
        number, sites = (1, [name]) if mlp_input is None else (2, [name, "mlp"])
        layer, scale = Dense(width, tuning.dtype, low_rank=self._low_rank(name), name=name), None
        if self.shape.layer_scale:
            scale = self.param(f"scale{number}", nn.initializers.ones, (width,))
        if tuning.narrow and not self._adapted(*sites):
            update = layer(x, scale)  # With nothing after it, cuBLAS adds it to the stream itself.
        else:
            update = self._site(layer, x, place)
            if mlp_input is not None:
                update = adapt(self, tuning, "mlp", mlp_input, update, place)
            update = update if scale is None else update * scale
        if place.keys is not None and tuning.drop_path:
            by_image, salt = update.reshape(len(place.keys), -1), _SALTS * place.block + number
            update = drop(by_image, drop_path, place.keys, salt, (1,)).reshape(update.shape)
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
        biased = True, self.shape.rotary is not None, True
        query, key, value = (
            self._heads(layer(rows, add_bias=bias).reshape(images, -1, width))
            for layer, rows, bias in zip(projections, inputs, biased, strict=True)
        )
        if rotary := self.shape.rotary:
            query, key = rotary(query), rotary(key)
        mixed = attend_padded(query, key, value, real.shape[1], self.tuning)
        return mixed.reshape(tokens.shape)

    def _heads(self, x: Array) -> Array:
        return x.reshape(*x.shape[:2], self.shape.heads, x.shape[2] // self.shape.heads)

    def _mix(self, qkv: list[Array], prompts: list[Array] | None, recording: bool) -> Array:
        windows, carried = self.shape.windows, self.tuning.shallow_length
        if recording:
            count = qkv[2].shape[1] - self.padding
            self.sow("intermediates", "values", self._heads(qkv[2][:, :count]))
            nudge: Any = self.get_variable("nudges", "values")
            qkv = qkv if nudge is None else [*qkv[:2], qkv[2] + nudge.reshape(qkv[2].shape)]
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
        if rotary := self.shape.rotary:
            query, key = rotary(query), rotary(key)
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
    place: Place,
    x: Float[Array, "B N D"],
    class_only: bool = False,
    padding: int = 0,
) -> Float[Array, "B N_or_1 D"]:
    index, name = place.block, f"block{place.block}"
    fields = shape, tuning, tuning.prompt_length(index), class_only, padding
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
    apply: Any = jax.checkpoint(block.apply) if block.tuning.remat else block.apply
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
