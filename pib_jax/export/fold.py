"""Folds a run's PEFT weights into the frozen ones, and its prompts into keys and values."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pib_jax.errors import UserError
from pib_jax.models.classifier import Classifier
from pib_jax.models.ops import standardise
from pib_jax.models.peft import Adapter
from pib_jax.models.swin import SwinSpec
from pib_jax.models.vit import ViTSpec
from pib_jax.structs import Tree

_QKV = ("query", "key", "value")
# Where a site's layer is not named after it.
_SWIN_LAYERS = {"patch_proj": "patch_embed", "patch_embed": "patch_norm", "merge_norm": "norm"}

Edit = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From a site's input and output to its new output."""


class Folded(NamedTuple):
    """The same function as the run's, in float32, with no PEFT left but adapters."""

    model: Classifier
    params: Tree
    trainable: Tree

    def prompt_keys_and_values(self, block: int, eps: float) -> list[np.ndarray]:
        """Two arrays of [M, D], or none for a block without prompts."""
        if not self.model.tuning.prompt_length(block):
            return []
        layers, slot = self.params[f"block{block}"], self.trainable["prompts"][f"block{block}"]
        rows = np.asarray(standardise(slot["tokens"], eps))
        rows = rows * layers["norm1"]["scale"] + layers["norm1"]["bias"]
        return [rows @ layers[name]["kernel"] + layers[name]["bias"] for name in _QKV[1:]]


class CannotFoldError(UserError):
    """The run has a part of the user's own that ONNX cannot be built from."""

    def __init__(self, part: str) -> None:
        super().__init__(f"{part} cannot be written as ONNX. Export with --formats=stablehlo.")


def fold(model: Classifier, frozen: Tree, trainable: Tree) -> Folded:
    if not isinstance(model.architecture, ViTSpec | SwinSpec):
        raise CannotFoldError("An architecture of your own")
    params = jax.tree.map(np.asarray, frozen)  # New dicts, around the same arrays.
    peft, adapters = trainable.get("peft", {}), dict[str, Tree]()
    scopes = {"": {k: v for k, v in peft.items() if k not in params}}
    scopes |= {name: slots for name, slots in peft.items() if name in params}
    renamed = _SWIN_LAYERS if isinstance(model.architecture, SwinSpec) else {}
    for name, method in model.tuning.peft:
        for scope, slots in scopes.items():
            for site in (site for site in method.sites if f"{site}_{name}" in slots):
                weights = slots[f"{site}_{name}"]
                if isinstance(method, Adapter):
                    adapters[scope] = {f"{site}_{name}": weights}
                    continue

                def edit(
                    x: np.ndarray, y: np.ndarray, method: Tree = method, weights: Tree = weights
                ) -> np.ndarray:
                    return np.asarray(method.apply(weights, x, y, jnp.float32))

                layers = params[scope] if scope else params
                if site == "mlp" or not _fold_site(layers, renamed.get(site, site), site, edit):
                    raise CannotFoldError(f"{name}, which is not linear at {site},")
    kept = tuple(pair for pair in model.tuning.peft if isinstance(pair[1], Adapter))
    plain = dataclasses.replace(model, tuning=dataclasses.replace(model.tuning, peft=kept))
    return Folded(plain, params, {**trainable, "peft": adapters})


def _fold_site(layers: Tree, name: str, site: str, edit: Edit) -> bool:
    """Changes `layers` in place. False if no weights of that layer's shape do what `edit` does."""
    if site == "qkv":
        fused = {
            k: np.concatenate([layers[n][k] for n in _QKV], axis=-1) for k in ("kernel", "bias")
        }
        if (changed := _fold_dense(fused, edit)) is None:
            return False
        for place, part in enumerate(_QKV):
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
    y = edit(x, plain + layer["bias"])
    kernel, bias = y[1 : inputs + 1] - y[0], y[0]
    fits = _agree(x[inputs + 1 :] @ kernel + bias, y[inputs + 1 :])
    return {"kernel": kernel, "bias": bias} if fits else None


def _fold_norm(layer: Tree, edit: Edit, inputs: int) -> Tree | None:
    width = len(layer["bias"])
    unit = np.concatenate(
        [np.zeros((1, width)), np.ones((1, width)), _samples(width)], dtype=np.float32
    )
    x = np.random.default_rng(1).normal(size=(len(unit), inputs)).astype(np.float32)
    y = edit(x, unit * layer["scale"] + layer["bias"])
    scale, bias = y[1] - y[0], y[0]
    return {"scale": scale, "bias": bias} if _agree(unit * scale + bias, y) else None


def _samples(width: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=(4, width))


def _agree(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return bool(np.abs(ours - theirs).max() <= 1e-3 * np.abs(theirs).max())
