"""Folds a run's linear PEFT weights into the frozen ones, and its prompts into keys and values."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pib_jax.errors import UserError
from pib_jax.models.attention import QKV, split_qkv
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


def outputs_of(model: Classifier, params: Tree, trainable: Tree, pixels: Any) -> tuple[Any, Any]:
    """The probabilities and the features."""
    output = model.apply(params, trainable, pixels, pooled_only=True)
    return jax.nn.softmax(output.logits), output.features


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
            if not _fold_site(layers, renamed.get(site, site), edit):
                return None
    return params


def _fold_site(layers: Tree, name: str, edit: Edit) -> bool:
    """Changes `layers` in place. False if no weights of that layer's shape do what `edit` does.

    The new bias is read off a zero input, and the new kernel off the identity or the new scale off
    a row of ones. Then they are tried on random rows.
    """
    layer = fused(layers) if name == "qkv" else layers[name]
    rng, weight = np.random.default_rng(0), "kernel" if "kernel" in layer else "scale"
    width, times = len(layer[weight]), np.matmul if weight == "kernel" else np.multiply
    basis = np.eye(width) if weight == "kernel" else np.ones((1, width))
    trials = rng.standard_normal((4, width), np.float32)
    x = np.concatenate([np.zeros((1, width)), basis, trials], dtype=np.float32)
    if weight == "scale":  # Those rows are standardised, and the site's input can be anything.
        # Swin's `patch_embed` site spans a projection and a norm, and its input is the patches.
        inputs = len(layers["patch_embed"]["kernel"]) if name == "patch_norm" else width
        x = rng.standard_normal((len(x), inputs), np.float32)
    plain = np.vstack([0 * layer["bias"], layer[weight], times(trials, layer[weight])])
    y = np.asarray(edit(x, plain + layer["bias"]))
    changed = {weight: (y[1:-4] - y[0]).reshape(layer[weight].shape), "bias": y[0]}
    layers |= split_qkv(changed) if name == "qkv" else {name: changed}
    error = times(trials, changed[weight]) + y[0] - y[-4:]
    return bool(np.abs(error).max() <= 1e-3 * np.abs(y[-4:]).max())
