"""Muon (Jordan et al., 2024): momentum whose singular values are evened out before each update.

A gradient is mostly one or two directions. Muon moves along the weaker ones just as far, so a
low-rank update uses all of its rank from the first steps.
"""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from pib_jax.structs import Tree

_ITERATIONS, _QUINTIC = 5, (3.4445, -4.775, 2.0315)
_ENTRY_SIZE = 0.2  # Of an update, as in AdamW's usual one (Liu et al., 2025). So the rates agree.


def muon(rate: Any, momentum: Any, weight_decay: Any) -> optax.GradientTransformation:
    """For the matrices of a tree. Its other arrays get AdamW."""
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
        rules, lambda tree: jax.tree.map(lambda x: "matrix" if x.ndim == 2 else "other", tree)
    )


def _even_out(updates: Tree) -> Tree:
    """Matrices of one shape go together. `optax.contrib.muon` would compile a loop for each."""
    leaves, structure = jax.tree.flatten(updates)
    by_shape = collections.defaultdict(list)
    for index, leaf in enumerate(leaves):
        by_shape[min(leaf.shape), max(leaf.shape)].append(index)
    for shape, members in by_shape.items():
        wide = jnp.stack([leaves[i] if leaves[i].shape == shape else leaves[i].T for i in members])
        evened = _ENTRY_SIZE * shape[1] ** 0.5 * _newton_schulz(wide)
        for index, matrix in zip(members, evened, strict=True):
            leaves[index] = matrix if leaves[index].shape == shape else matrix.T
    return jax.tree.unflatten(structure, leaves)


def _newton_schulz(wide: Float[Array, "K R D"]) -> Float[Array, "K R D"]:
    """Keeps each matrix's singular vectors, and brings its singular values near to 1."""
    first, third, fifth = _QUINTIC

    def iterate(_: int, x: Array) -> Array:
        gram = x @ x.mT
        return first * x + (third * gram + fifth * gram @ gram) @ x

    unit = wide / (jnp.linalg.norm(wide, axis=(1, 2), keepdims=True) + 1e-12)
    return jax.lax.fori_loop(0, _ITERATIONS, iterate, unit)
