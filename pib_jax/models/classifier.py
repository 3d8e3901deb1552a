"""A backbone with pixel scaling before it and a head after it."""

import dataclasses
import functools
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
from pib_jax.models.vit import ViTSpec
from pib_jax.structs import Output, Tree

BACKBONE_COLLECTIONS = ("prompts", "peft")
BELOW_HEAD = (*BACKBONE_COLLECTIONS, "pretrained")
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
            features, layers = _in_chunks(
                lambda pixels, keys: backbone(self.normalise(pixels), keys, pooled_only),
                (inputs, rng_keys),
                self.tuning.kernels.chunk or len(inputs),
            )
        return Output(self._head(trainable, features), features, layers)

    def record(
        self, frozen: Tree, trainable: Tree, pixels: Array, nudges: Sequence[Array] = ()
    ) -> tuple[Output, list[Tree]]:
        """The output, and each block's `input`, `attention` inputs, `values` and window `places`.

        `nudges` are added to the blocks' values, so their gradient is that of the values.
        """
        added = {"nudges": {f"block{i}": {"values": nudge} for i, nudge in enumerate(nudges)}}
        (features, layers), state = self.architecture.module(self.tuning).apply(
            self.variables(frozen, trainable) | added,
            *(self.normalise(pixels), None, False),
            mutable=["intermediates"],
        )
        sown = state.get("intermediates", {})  # A user's own architecture may record nothing.
        blocks = [sown.get(f"block{i}", {}) for i in range(self.architecture.depth)]
        seen = [{name: value for name, (value,) in block.items()} for block in blocks]
        return Output(self._head(trainable, features), features, layers), seen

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
        return int(_shapes(dataclasses.replace(self, head=None))["head"]["kernel"].shape[0])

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

    def _head(self, trainable: Tree, features: Float[Array, "B D"]) -> Float[Array, "B C"]:
        head = trainable["head"]
        if self.head:
            with jax.default_matmul_precision("highest"):
                return jax.vmap(self.head.apply, in_axes=(None, 0))(head, features)
        return jnp.matmul(features, head["kernel"], precision="highest") + head["bias"]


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
        images = jnp.zeros((1, *model.input.shape))
        module = model.architecture.module(model.using(REFERENCE).tuning)
        (features, _), variables = module.init_with_output(jax.random.key(seed), images)
        shape = (features.shape[-1], model.classes)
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
