"""Prompts that are computed from trained weights, and so can share weights across blocks."""

from collections.abc import Sequence
from typing import Protocol

from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array

from pib_jax.methods.vfpt import FourierPrompts
from pib_jax.models.prompt_init import block_of
from pib_jax.registry import PROMPT_TRANSFORMS
from pib_jax.structs import Tree


class PromptTransform(Protocol):
    """A hashable description of one transform. Its fields are the config's `peft.NAME.*` keys."""

    def init(self, key: Array, prompts: list[Array]) -> Tree:
        """The float32 weights, given the [M, D] that each prompted block would start from."""

    def apply(self, weights: Tree) -> Sequence[Array]:
        """The prompts, in the shapes and order that `init` was given."""


PROMPT_TRANSFORMS.update(vfpt=FourierPrompts)


def listed(slots: Tree) -> list[Array]:
    """The arrays of a `prompts` collection, from the first block to the last."""
    return [flatten_dict(slots)[path] for path in sorted(flatten_dict(slots), key=block_of)]


def slotted(prompts: Sequence[Array], like: Tree) -> Tree:
    """The reverse of `listed`."""
    return unflatten_dict(dict(zip(sorted(flatten_dict(like), key=block_of), prompts, strict=True)))
