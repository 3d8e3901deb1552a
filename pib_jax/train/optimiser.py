"""The optimiser and its schedules. Every number may be traced, so none causes a recompilation."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from pib_jax.losses import Coefficients
from pib_jax.structs import Tree
from pib_jax.train import stacks
from pib_jax.train.muon import muon

PARTITIONS = ("prompts", "peft", "head", "gates")


class Hyper(NamedTuple):
    """The settings that enter the step as arrays."""

    coefficients: Coefficients
    learning_rate: Any
    rate_scale: Mapping[str, Any]  # For each of PARTITIONS, and for "pretrained".
    weight_decay: Any
    momentum: Any
    clip_norm: Any  # Infinite when clipping is off.
    total_steps: Any
    warmup_steps: Any
    ramp_steps: Any
    seed: Any
    divisors: Mapping[str, Any] | None = None  # Of the regularisers, where they are fixed.
    # Where the backbone trains, the share of the rate that each of its top-level layers gets.
    layer_rates: Mapping[str, Any] | None = None
    shift: Any = None  # The most pixels that a training image moves down and across, if any.


def learning_rate(hyper: Hyper, step: Array, schedule: Any = None) -> Array:
    """A rule's schedule; or linear warm-up, whose first step already moves, then a cosine to 0."""
    if schedule:
        return hyper.learning_rate * schedule(step, hyper.total_steps)
    after = (step - hyper.warmup_steps) / jnp.maximum(hyper.total_steps - hyper.warmup_steps, 1)
    rising = (step + 1) / jnp.maximum(hyper.warmup_steps, 1)
    share = jnp.where(step < hyper.warmup_steps, rising, (1 + jnp.cos(jnp.pi * after)) / 2)
    return hyper.learning_rate * share


def ramp(hyper: Hyper, step: Array) -> Array:
    return jnp.where(step < hyper.ramp_steps, step / jnp.maximum(hyper.ramp_steps, 1), 1.0)


def make_optimiser(name: Any, hyper: Hyper, rate: Any) -> optax.GradientTransformation:
    """One transformation per partition of the trainable tree. A frozen backbone is in none.

    `name` is a value of `train.optimizer`, or a rule's `optimiser`.
    """

    def update_rule(rate: Any) -> optax.GradientTransformation:
        if callable(name):
            return name(rate, hyper.weight_decay)
        if name == "sgd":
            decay = optax.add_decayed_weights(hyper.weight_decay)
            return optax.chain(decay, optax.sgd(rate, hyper.momentum))
        return optax.adamw(rate, weight_decay=hyper.weight_decay)

    rules = {part: update_rule(rate * hyper.rate_scale[part]) for part in PARTITIONS}
    if name == "muon":
        rules["peft"] = muon(rate * hyper.rate_scale["peft"], hyper.momentum, hyper.weight_decay)
    if hyper.layer_rates is not None:  # Only then, since checkpoints hold a state for each rule.
        rule = update_rule(rate * hyper.rate_scale["pretrained"])
        rules["pretrained"] = optax.chain(rule, _scale_layers(hyper.layer_rates))
    whole = optax.chain(
        optax.clip_by_global_norm(hyper.clip_norm),
        optax.partition(rules, lambda trainable: {part: part for part in trainable}),
    )
    return _on_plain_trees(whole) if callable(name) else whole


def _on_plain_trees(rule: optax.GradientTransformation) -> optax.GradientTransformation:
    """An optimiser may go by each array's shape or norm, so it must not meet stacks."""

    def update(gradients: Tree, state: Tree, weights: Tree = None) -> tuple[Tree, Tree]:
        updates, state = rule.update(stacks.plain(gradients), state, stacks.plain(weights))
        return stacks.stacked_like(gradients, updates, jnp.stack), state

    return optax.GradientTransformation(lambda weights: rule.init(stacks.plain(weights)), update)


def averaged(
    rule: optax.GradientTransformation, average: Callable[..., Tree], step: Any
) -> optax.GradientTransformation:
    """Also keeps an `average` of the weights, which starts as the weights do."""

    def update(gradients: Tree, state: Tree, weights: Tree = None) -> tuple[Tree, Tree]:
        updates, inner = rule.update(gradients, state["rule"], weights)
        both = stacks.plain((state["average"], optax.apply_updates(weights, updates)))
        mean = stacks.stacked_like(weights, average(*both, step), jnp.stack)
        return updates, {"rule": inner, "average": mean}

    return optax.GradientTransformation(lambda w: {"rule": rule.init(w), "average": w}, update)


def _scale_layers(shares: Mapping[str, Any]) -> optax.GradientTransformation:
    def scale(updates: Tree, _: Tree) -> Tree:
        layers = updates["pretrained"].items()
        scaled = {name: optax.tree.scale(shares[name], layer) for name, layer in layers}
        return updates | {"pretrained": scaled}

    return optax.stateless(scale)


def layer_rates(architecture: Any, layers: Iterable[str], decay: float) -> dict[str, np.float32]:
    """Layer-wise decay, as in BEiT: 1 above the last block, and times `decay` for each one down."""

    def height(name: str) -> int:
        if match := re.fullmatch(r"block(\d+)", name):
            return int(match[1]) + 1
        if match := re.fullmatch(r"merge(\d+)", name):  # Swin's, with the block after it.
            return sum(architecture.depths[: int(match[1])]) + 1
        return architecture.depth + 1 if name in ("norm", "pool") else 0

    return {name: np.float32(decay ** (architecture.depth + 1 - height(name))) for name in layers}


def centred(rule: optax.GradientTransformation, mean: Array) -> optax.GradientTransformation:
    """Updates the head as if it read the features less their `mean`.

    A backbone's features share a large common part. Through it, one step on a plain head shifts a
    class's logit for every image at once. Here the bias takes that shift back.
    """

    def update(gradients: Tree, state: Tree, weights: Tree = None) -> tuple[Tree, Tree]:
        head = gradients["head"]
        head = head | {"kernel": head["kernel"] - jnp.outer(mean, head["bias"])}
        updates: Tree
        updates, state = rule.update(gradients | {"head": head}, state, weights)
        head = updates["head"]
        shift = jnp.matmul(mean, head["kernel"], precision="highest")
        return updates | {"head": head | {"bias": head["bias"] - shift}}, state

    return optax.GradientTransformation(rule.init, update)
