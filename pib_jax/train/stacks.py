"""Small arrays of one shape travel, and are updated, as one array.

A step of the default recipe reads some five hundred arrays. Each costs the host a few microseconds
in every call, and each that trains gets its own kernels. Checkpoints and models hold plain trees.
"""

import collections
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import optax

from pib_jax.models.classifier import BACKBONE_COLLECTIONS
from pib_jax.structs import Tree

Stack = Callable[[list[Any]], Any]
"""`np.stack` or `jnp.stack`."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stacks:
    arrays: list[Any]  # [members, *shape]. In an optimiser's state, one may be a `MaskedNode`.
    others: list[Any]  # The leaves that are in no stack.
    structure: Any = dataclasses.field(metadata={"static": True})  # Of the plain tree.
    members: tuple[tuple[int, ...], ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Tree, stack: Stack, most_axes: float = math.inf) -> "Stacks":
        """Leaves with more axes than `most_axes` are left as they are."""
        leaves, structure = jax.tree.flatten(tree)
        alike = collections.defaultdict(list)
        for index, leaf in enumerate(leaves):
            if leaf.ndim <= most_axes:
                alike[leaf.shape, leaf.dtype].append(index)
        return cls([], [], structure, tuple(map(tuple, alike.values()))).holding(tree, stack)

    def holding(self, tree: Tree, stack: Stack) -> "Stacks":
        """The same layout, for the values of another plain tree."""
        leaves = dict(enumerate(self.structure.flatten_up_to(tree)))
        groups = ([leaves.pop(index) for index in members] for members in self.members)
        arrays = [group[0] if _is_masked(group[0]) else stack(group) for group in groups]
        return dataclasses.replace(self, arrays=arrays, others=[*leaves.values()])

    def plain(self) -> Tree:
        leaves = {
            index: array if _is_masked(array) else array[row]
            for array, members in zip(self.arrays, self.members, strict=True)
            for row, index in enumerate(members)
        }
        others, indices = iter(self.others), range(self.structure.num_leaves)
        return self.structure.unflatten(leaves[i] if i in leaves else next(others) for i in indices)


def stacked(trainable: Tree, stack: Stack) -> Tree:
    """Its prompts and PEFT weights as `Stacks`. A backbone that trains is too large to copy."""
    parts = trainable.keys() & BACKBONE_COLLECTIONS
    return trainable | {part: Stacks.of(trainable[part], stack) for part in parts}


def stacked_like(like: Tree, tree: Tree, stack: Stack) -> Tree:
    """A plain tree with `Stacks` wherever `like` has them."""

    def convert(node: Any, values: Tree) -> Tree:
        return node.holding(values, stack) if _is_stacks(node) else values

    return jax.tree.map(convert, like, tree, is_leaf=_is_stacks)


def plain(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: x.plain() if _is_stacks(x) else x, tree, is_leaf=_is_stacks)


def _is_stacks(node: Any) -> bool:
    return isinstance(node, Stacks)


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)
