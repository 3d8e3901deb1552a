"""Muon (Jordan et al., 2024): momentum whose singular values are evened out before each update.

A gradient is mostly one or two directions. Muon moves along the weaker ones just as far, so a
low-rank update uses all of its rank from the first steps.
"""

import collections
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from pib_jax.structs import Tree

_ITERATIONS, _QUINTIC = 5, (3.4445, -4.775, 2.0315)
_ENTRY_SIZE = 0.2  # Of an update, as in AdamW's usual one (Liu et al., 2025). So the rates agree.

_times = functools.partial(jnp.matmul, precision="highest")


def muon(rate: Any, momentum: Any, weight_decay: Any) -> optax.GradientTransformation:
    """For a tree of stacked arrays. Those that are no stacks of matrices get AdamW."""
    rules = {
        "matrix": optax.chain(
            optax.trace(momentum, nesterov=True),
            optax.stateless(lambda updates, _: _even_out(updates)),
            optax.add_decayed_weights(weight_decay),
            optax.scale_by_learning_rate(rate),
        ),
        "other": optax.adamw(rate, weight_decay=weight_decay),
    }
    return optax.partition(
        rules, lambda tree: jax.tree.map(lambda x: "matrix" if x.ndim == 3 else "other", tree)
    )


def _even_out(updates: Tree) -> Tree:
    """Matrices whose short sides are equal, as all of a LoRA's are, share one iteration."""
    stacks, structure = jax.tree.flatten(updates)
    wide = [x.mT if x.shape[1] > x.shape[2] else x for x in stacks]
    by_side = collections.defaultdict(list)
    for index, x in enumerate(wide):
        by_side[x.shape[1]].append(index)
    for members in by_side.values():
        factors = _newton_schulz(jnp.concatenate([_times(wide[i], wide[i].mT) for i in members]))
        ends = list(itertools.accumulate(len(wide[i]) for i in members))
        for i, factor in zip(members, jnp.split(factors, ends[:-1]), strict=True):
            evened = _ENTRY_SIZE * wide[i].shape[2] ** 0.5 * _times(factor, wide[i])
            stacks[i] = evened if stacks[i].shape == evened.shape else evened.mT
    return jax.tree.unflatten(structure, stacks)


def _newton_schulz(gram: Float[Array, "K R R"]) -> Float[Array, "K R R"]:
    """From `x @ x.mT`, the factor that brings the singular values of `factor @ x` near to 1.

    Each iteration multiplies x by a polynomial of its Gram matrix, so none needs x itself.
    """
    first, third, fifth = _QUINTIC
    identity = jnp.eye(gram.shape[1])
    size = jnp.trace(gram, axis1=1, axis2=2)[:, None, None] + 1e-24
    gram, factor = gram / size, identity * jax.lax.rsqrt(size)
    for _ in range(_ITERATIONS):
        step = first * identity + third * gram + fifth * _times(gram, gram)
        gram, factor = _times(step, _times(step, gram)), _times(step, factor)
    return factor
