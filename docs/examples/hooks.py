"""The smallest use of each hook of `pib_jax.extend`. The comments name the key that turns it on.

pib --extension=hooks.py --config=demo --config.model.head_type=mlp_head
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from pib_jax import extend

Weights = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class Jitter:
    """A shift of the residual stream, with noise in training."""

    sites = ("stream",)

    def init(self, key: jax.Array, inputs: int, outputs: int) -> Weights:
        return {"shift": jnp.zeros(outputs)}

    def apply(
        self, weights: Weights, x: jax.Array, y: jax.Array, dtype: Any, context: extend.Context
    ) -> jax.Array:
        noise = jax.random.normal(context.key, y.shape[-1:]) if context.training else 0
        return y + weights["shift"] * (1 + noise)


@dataclasses.dataclass(frozen=True)
class Tied:
    """All blocks share one set of prompts."""

    blocks: int = 2  # As many as have prompts.

    def init(self, key: jax.Array, prompts: list[jax.Array]) -> Weights:
        return {"tokens": prompts[0]}

    def apply(self, weights: Weights) -> list[jax.Array]:
        return [weights["tokens"]] * self.blocks


def mirror(forward: extend.ForwardPass) -> jax.Array:
    """How far a mirror moves each image's logits."""
    mirrored = forward.again(forward.images[:, :, ::-1])
    return jnp.square(forward.logits - mirrored.logits).sum(axis=1)


@dataclasses.dataclass(frozen=True)
class MlpHead:
    hidden: int = 64

    def init(self, key: jax.Array, features: int, outputs: int) -> Weights:
        first = jax.nn.initializers.lecun_normal()(key, (features, self.hidden))
        return {"first": first, "last": jnp.zeros((self.hidden, outputs))}

    def apply(self, weights: Weights, features: jax.Array) -> jax.Array:
        return jax.nn.gelu(features @ weights["first"]) @ weights["last"]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The focal loss, Lion, and a linear schedule."""

    focus: float = 2.0

    def task_loss(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        log_p = jax.nn.log_softmax(logits)
        return -(targets * (1 - jnp.exp(log_p)) ** self.focus * log_p).sum(axis=1)

    def optimiser(self, rate: jax.Array, weight_decay: Any) -> optax.GradientTransformation:
        return optax.lion(rate, weight_decay=weight_decay)

    def schedule(self, step: jax.Array, steps: jax.Array) -> jax.Array:
        return 1 - step / steps


def random_vit() -> extend.Backbone:
    shape = extend.ViTSpec(width=32, depth=2, heads=2, mlp_width=64, patch=8)
    return extend.random_backbone(shape, image_size=32)


extend.add_peft("jitter", Jitter)  # model.peft
extend.add_prompt_transform("tied", Tied)  # model.prompt_transform
extend.add_loss("mirror", mirror, weight=0.1)  # loss.terms
extend.add_head("mlp_head", MlpHead)  # model.head_type
extend.add_rule("my_recipe", Recipe)  # train.rules
extend.add_backbone("random_vit", random_vit)  # model.backbone
