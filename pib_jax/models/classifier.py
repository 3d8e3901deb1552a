"""A backbone with pixel scaling before it and a head after it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pib_jax.inputs import InputSpec
from pib_jax.models.kernels import REFERENCE, Kernels
from pib_jax.models.prompt_transform import listed, slotted
from pib_jax.models.swin import SwinSpec
from pib_jax.models.tuning import Architecture, Tuning
from pib_jax.models.vit import ViTSpec, prefix_tokens
from pib_jax.structs import LayerState, Output, Tree

BACKBONE_COLLECTIONS = ("prompts", "peft")
BELOW_HEAD = (*BACKBONE_COLLECTIONS, "pretrained")
PATCH_EPS = 1e-6
_PROMPT_SALT, _HEAD_SALT = 1, 2  # These keep their keys apart from the PEFT methods'.


class Head(Protocol):
    """A hashable description of a head. Its fields are the config's `peft.NAME.*` keys."""

    def init(self, key: Array, features: int, outputs: int) -> Tree: ...

    def apply(self, weights: Tree, features: Array) -> Array:
        """One image's logits."""


@dataclasses.dataclass(frozen=True)
class Classifier:
    """Holds no weights. `frozen` is the backbone's `params`; `trainable` has `head`, and where
    they exist the backbone's `prompts` and `peft` collections and the objective's `gates`.
    Where the backbone trains, its `params` are `trainable["pretrained"]`."""

    architecture: Architecture
    tuning: Tuning
    classes: int
    input: InputSpec
    pixel_mean: tuple[float, ...]
    pixel_std: tuple[float, ...]
    head: Head | None = None  # In place of the linear one.
    by_patch: bool = False  # Whether the linear head scores each patch, and pools by log-sum-exp.
    temperature: float = 1.0  # Divides the logits.

    def apply(
        self,
        frozen: Tree,
        trainable: Tree,
        inputs: Array,
        rng_keys: Array | None = None,
        pooled_only: bool = False,
    ) -> Output:
        """Takes pixels in 0 to 255, [B, Y, X, 3], or features that it returned before, [B, D]."""
        features, layers = inputs, ()
        if inputs.ndim == 4:
            module = self.architecture.module(self.tuning)
            backbone = functools.partial(module.apply, self.variables(frozen, trainable))
            tiles, pooled_only = self._tiled(inputs, rng_keys), pooled_only and not self.by_patch
            features, layers = _in_chunks(
                lambda pixels, keys: backbone(self.normalise(pixels), keys, pooled_only),
                tiles,
                self.tuning.kernels.chunk or len(tiles[0]),
            )
        return self._output(trainable, features, layers)

    def patches(self, layer: LayerState) -> Float[Array, "B Y X D"]:
        """What a patch head reads of a layer that `apply` gave: its standardised patch tokens."""
        count, width = layer.tokens.shape[1] // self.input.tile_count, layer.tokens.shape[2]
        tokens = layer.tokens.reshape(-1, count, width)[
            :, prefix_tokens(self.architecture, count) :
        ]
        return self.input.laid_out(REFERENCE.standardise(tokens.astype(jnp.float32), PATCH_EPS))

    def patch_scores(self, trainable: Tree, layer: LayerState) -> Float[Array, "B Y X C"]:
        head = trainable["head"]
        return jnp.matmul(self.patches(layer), head["kernel"], precision="highest") + head["bias"]

    def record(
        self, frozen: Tree, trainable: Tree, pixels: Array, nudges: Sequence[Array] = ()
    ) -> tuple[Output, list[Tree]]:
        """The output, and each block's `input`, `attention` inputs, `values` and window `places`.

        `nudges` are added to the blocks' values, so their gradient is that of the values. The
        blocks have a row for each tile.
        """
        added = {"nudges": {f"block{i}": {"values": nudge} for i, nudge in enumerate(nudges)}}
        (features, layers), state = self.architecture.module(self.tuning).apply(
            self.variables(frozen, trainable) | added,
            *(self.normalise(self._tiled(pixels, None)[0]), None, False),
            mutable=["intermediates"],
        )
        sown = state.get("intermediates", {})  # A user's own architecture may record nothing.
        blocks = [sown.get(f"block{i}", {}) for i in range(self.architecture.depth)]
        seen = [{name: value for name, (value,) in block.items()} for block in blocks]
        return self._output(trainable, features, layers), seen

    def init(self, seed: int) -> Tree:
        """Fresh trainable weights in NumPy: the PEFT methods' own, and zeros for all else."""
        fresh = jax.device_get(_fresh(self)(seed))
        return self.with_prompts(fresh, fresh["prompts"], seed) if "prompts" in fresh else fresh

    def prompt_slots(self) -> Tree:
        """The shapes of the `prompts` collection, which is empty without prompts."""
        return _shapes(self).get("prompts", {})

    def pretrained_layers(self) -> list[str]:
        """The top-level names in the backbone's `params`, if those train."""
        return [*_shapes(self)["pretrained"]] if self.tuning.train_backbone else []

    def with_prompts(self, trainable: Tree, slots: Tree, seed: int) -> Tree:
        """With the weights that start from these prompts."""
        if transform := self.tuning.prompt_transform:
            key = jax.random.fold_in(jax.random.key(seed), _PROMPT_SALT)
            slots = jax.device_get(transform.init(key, [*map(jnp.asarray, listed(slots))]))
        return {**trainable, "prompts": slots}

    def variables(self, frozen: Tree, trainable: Tree) -> Tree:
        """What the backbone's Flax module takes."""
        own = {name: trainable[name] for name in BACKBONE_COLLECTIONS if name in trainable}
        if transform := self.tuning.prompt_transform:
            own["prompts"] = slotted(transform.apply(own["prompts"]), self.prompt_slots())
        return {"params": trainable.get("pretrained", frozen), **own}

    @property
    def feature_width(self) -> int:
        return int(
            _shapes(dataclasses.replace(self, head=None, by_patch=False))["head"]["kernel"].shape[0]
        )

    @property
    def built_in(self) -> bool:
        """Another architecture may train weights and draw noise whatever `tuning` says."""
        return type(self.architecture) in (ViTSpec, SwinSpec)

    @property
    def adapts_backbone(self) -> bool:
        """Whether anything below the head trains."""
        return self.tuning.adapts_backbone or (not self.built_in and len(_shapes(self)) > 1)

    def using(self, kernels: Kernels) -> "Classifier":
        return dataclasses.replace(self, tuning=dataclasses.replace(self.tuning, kernels=kernels))

    def in_float32(self) -> "Classifier":
        """The same model, without the choices that were made for the hardware."""
        return self.using(Kernels())

    def normalise(self, pixels: Array) -> Array:
        mean, std = np.array(self.pixel_mean, np.float32), np.array(self.pixel_std, np.float32)
        return (pixels.astype(jnp.float32) / 255 - mean) / std

    def _tiled(self, pixels: Array, keys: Array | None) -> tuple[Array, Array | None]:
        if (count := self.input.tile_count) == 1:
            return pixels, keys
        if keys is not None:
            keys = jax.vmap(lambda key: jax.random.split(key, count))(keys)
            keys = keys.reshape(-1, *keys.shape[2:])
        return self.input.cut(pixels), keys

    def _output(self, trainable: Tree, features: Array, layers: Sequence[LayerState]) -> Output:
        """An image's features are the mean of its tiles', and its tokens are all of theirs."""
        if layers and (count := self.input.tile_count) > 1:

            def mean(rows: Array) -> Array:
                return rows.reshape(-1, count, rows.shape[1]).mean(axis=1)

            features = mean(features)
            layers = [
                LayerState(tokens.reshape(len(features), -1, tokens.shape[2]), mean(pooled))
                for tokens, pooled in layers
            ]
        if self.by_patch:
            logits = pool_scores(self.patch_scores(trainable, layers[-1]))
        else:
            logits = self._head(trainable, features)
        scaled = logits if self.temperature == 1 else logits / self.temperature
        return Output(scaled, features, tuple(layers))

    def _head(self, trainable: Tree, features: Float[Array, "B D"]) -> Float[Array, "B C"]:
        head = trainable["head"]
        if self.head:
            with jax.default_matmul_precision("highest"):
                return jax.vmap(self.head.apply, in_axes=(None, 0))(head, features)
        return jnp.matmul(features, head["kernel"], precision="highest") + head["bias"]


def pool_scores(scores: Float[Array, "B Y X C"]) -> Float[Array, "B C"]:
    """The logarithm of their mean exponential, which one high score is enough to raise."""
    return jax.nn.logsumexp(scores, axis=(1, 2)) - math.log(scores.shape[1] * scores.shape[2])


def _in_chunks(backbone: Callable[..., Any], rows: tuple[Array, Array | None], most: int) -> Any:
    """Images do not meet in a backbone, so chunks change only its speed."""
    count = len(rows[0])
    size = max(size for size in range(1, most + 1) if count % size == 0)
    if size == count:
        return backbone(*rows)
    chunks = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), rows)
    outputs = jax.lax.map(lambda chunk: backbone(*chunk), chunks)
    return jax.tree.map(lambda x: x.reshape(count, *x.shape[2:]), outputs)


def count_parameters(trainable: Tree) -> dict[str, int]:
    """By partition."""
    return {part: sum(x.size for x in jax.tree.leaves(tree)) for part, tree in trainable.items()}


@functools.lru_cache(maxsize=16)
def _shapes(model: Classifier) -> Tree:
    return jax.eval_shape(_fresh(model), 0)


@functools.lru_cache(maxsize=16)
def _fresh(model: Classifier) -> Any:
    def init(seed: Array) -> Tree:
        images = jnp.zeros((1, *model.input.tile.shape))
        module = model.architecture.module(model.using(REFERENCE).tuning)
        (features, layers), variables = module.init_with_output(jax.random.key(seed), images)
        shape = ((layers[-1].tokens if model.by_patch else features).shape[-1], model.classes)
        head = {"kernel": jnp.zeros(shape), "bias": jnp.zeros(model.classes)}
        if model.head:
            head = model.head.init(jax.random.fold_in(jax.random.key(seed), _HEAD_SALT), *shape)
        kept = {name: variables[name] for name in BACKBONE_COLLECTIONS if name in variables}
        if "prompts" in kept:
            kept["prompts"] = jax.tree.map(jnp.zeros_like, kept["prompts"])
        if model.tuning.train_backbone:
            kept["pretrained"] = jax.tree.map(jnp.zeros_like, variables["params"])
        return {**kept, "head": head}

    return jax.jit(init)  # Under jit, the forward pass and the frozen weights are dead code.
