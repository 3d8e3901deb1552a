"""Folds a run's linear PEFT weights into the frozen ones, and its prompts into keys and values."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pib_jax.errors import UserError
from pib_jax.models.attention import QKV
from pib_jax.models.classifier import Classifier
from pib_jax.models.kernels import REFERENCE
from pib_jax.models.peft import Peft, apply_method
from pib_jax.models.swin import SwinSpec
from pib_jax.structs import Context, Tree

# Where a site's layer is not named after it.
_SWIN_LAYERS = {"patch_proj": "patch_embed", "patch_embed": "patch_norm", "merge_norm": "norm"}

Edit = Callable[[Any, Any], Any]
"""From a site's input and output to its new output."""


class Folded(NamedTuple):
    """The same function as the run's, in float32, with only the PEFT that no layer can hold."""

    model: Classifier
    params: Tree
    trainable: Tree

    def edits(self, scope: str, site: str) -> dict[str, Edit]:
        """By method and in order, what is left at a site. `scope` is a block, a merge or empty."""
        slots = self.trainable.get("peft", {})
        slots = slots.get(scope, {}) if scope else slots
        return {
            name: _edit(self.model, method, slots[f"{site}_{name}"], scope, site)
            for name, method in self.model.tuning.peft_at(site)
        }

    def prompt_keys_and_values(self, block: int, eps: float) -> list[np.ndarray]:
        """Two arrays of [M, D], or none for a block without prompts."""
        if not self.model.tuning.prompt_length(block):
            return []
        scope = f"block{block}"
        layers, tokens = self.params[scope], self.trainable["prompts"][scope]["tokens"]

        def edited(site: str, x: Any, y: Any) -> np.ndarray:
            for edit in self.edits(scope, site).values():
                y = edit(x, y)
            return np.asarray(y)

        norm = layers["norm1"]
        rows = REFERENCE.standardise(tokens, eps) * norm["scale"] + norm["bias"]
        rows, qkv = edited("norm1", tokens, rows), fused(layers)
        return np.split(edited("qkv", rows, rows @ qkv["kernel"] + qkv["bias"]), 3, axis=-1)[1:]


class CannotFoldError(UserError):
    """The run has a part of the user's own that ONNX cannot be built from."""

    def __init__(self, part: str) -> None:
        super().__init__(f"{part} cannot be written as ONNX. Export with --formats=stablehlo.")


def fused(layers: Tree) -> Tree:
    """A block's query, key and value layers as one."""
    return {k: np.concatenate([layers[n][k] for n in QKV], axis=-1) for k in ("kernel", "bias")}


def fold(model: Classifier, frozen: Tree, trainable: Tree) -> Folded:
    if not model.built_in:
        raise CannotFoldError("An architecture of your own")
    variables = jax.tree.map(np.asarray, model.variables(frozen, trainable))
    params, kept = variables.pop("params"), list[tuple[str, Peft]]()
    for name, method in model.tuning.peft:
        # A method cannot move into the layer past an earlier one that has stayed outside it.
        blocked = any(set(method.sites) & set(earlier.sites) for _, earlier in kept)
        changed = None if blocked else _fold_method(model, name, method, params, variables["peft"])
        if changed is None:
            kept.append((name, method))
        else:
            params = changed
    tuning = dataclasses.replace(
        model.tuning, peft=tuple(kept), prompt_transform=None, train_backbone=False
    )
    plain = dataclasses.replace(model, tuning=tuning)
    return Folded(plain, params, {**variables, "head": trainable["head"]})


def _edit(model: Classifier, method: Peft, weights: Tree, scope: str, site: str) -> Edit:
    architecture: Any = model.architecture
    if scope.startswith("block"):
        block = int(scope.removeprefix("block"))
    elif scope:
        block = sum(architecture.depths[: int(scope.removeprefix("merge"))])
    else:
        block = architecture.depth - 1 if site == "norm" else 0
    context = Context(site, block, architecture.depth, None, jnp.float32, REFERENCE.matmul)
    return functools.partial(apply_method, method, weights, context=context)


def _fold_method(
    model: Classifier, name: str, method: Peft, params: Tree, peft: Tree
) -> Tree | None:
    """The weights with this method inside them, or None if it is not linear at all its sites."""
    if {"mlp", "stream"} & set(method.sites):
        return None
    params = jax.tree.map(np.asarray, params)  # New dicts, around the same arrays.
    renamed = _SWIN_LAYERS if isinstance(model.architecture, SwinSpec) else {}
    for scope in ("", *(peft.keys() & params.keys())):
        layers, slots = (params[scope], peft[scope]) if scope else (params, peft)
        for site in (site for site in method.sites if f"{site}_{name}" in slots):
            edit = _edit(model, method, slots[f"{site}_{name}"], scope, site)
            if not _fold_site(layers, renamed.get(site, site), site, edit):
                return None
    return params


def _fold_site(layers: Tree, name: str, site: str, edit: Edit) -> bool:
    """Changes `layers` in place. False if no weights of that layer's shape do what `edit` does."""
    if site == "qkv":
        if (changed := _fold_dense(fused(layers), edit)) is None:
            return False
        for place, part in enumerate(QKV):
            layers[part] = {k: np.split(value, 3, axis=-1)[place] for k, value in changed.items()}
        return True
    layer = layers[name]
    if "kernel" in layer:
        changed = _fold_dense(layer, edit)
    else:  # Swin's `patch_embed` site spans a projection and a norm, and its input is the patches.
        inputs = (
            len(layers["patch_embed"]["kernel"]) if name == "patch_norm" else len(layer["bias"])
        )
        changed = _fold_norm(layer, edit, inputs)
    layers[name] = changed
    return changed is not None


def _fold_dense(layer: Tree, edit: Edit) -> Tree | None:
    """Reads the new bias off a zero input and the new kernel off the identity, then tries them."""
    inputs = len(layer["kernel"])
    x = np.concatenate([np.zeros((1, inputs)), np.eye(inputs), _samples(inputs)], dtype=np.float32)
    plain = np.concatenate(
        [0 * layer["bias"][None], layer["kernel"], x[inputs + 1 :] @ layer["kernel"]]
    )
    y = np.asarray(edit(x, plain + layer["bias"]))
    kernel, bias = y[1 : inputs + 1] - y[0], y[0]
    fits = _agree(x[inputs + 1 :] @ kernel + bias, y[inputs + 1 :])
    return {"kernel": kernel, "bias": bias} if fits else None


def _fold_norm(layer: Tree, edit: Edit, inputs: int) -> Tree | None:
    width = len(layer["bias"])
    unit = np.concatenate(
        [np.zeros((1, width)), np.ones((1, width)), _samples(width)], dtype=np.float32
    )
    x = np.random.default_rng(1).normal(size=(len(unit), inputs)).astype(np.float32)
    y = np.asarray(edit(x, unit * layer["scale"] + layer["bias"]))
    scale, bias = y[1] - y[0], y[0]
    return {"scale": scale, "bias": bias} if _agree(unit * scale + bias, y) else None


def _samples(width: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=(4, width))


def _agree(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return bool(np.abs(ours - theirs).max() <= 1e-3 * np.abs(theirs).max())
