"""Folds a run's linear PEFT weights into the frozen ones, and its prompts into keys and values.

Deep prompts become constant keys and values. LoRA, DoRA, FacT, SSF, PACE, trained biases and any
method of yours that is one linear map of each token go into the weights, and add no operation.
Adapters and Convpass keep their small layers.

Any other method or head of yours is traced and written out. That covers products, convolutions,
sums, maxima, slices, joins, pads, reshapes and the usual elementwise functions. For anything else,
or for an architecture of your own, use `--formats=stablehlo`.
"""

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
from pib_jax.models.layers import patches_of
from pib_jax.models.peft import DENSE_SITES, SPANS, Peft, apply_method, shared_slot
from pib_jax.models.swin import SwinSpec
from pib_jax.structs import Context, Tokens, Tree

# Where a site's layer is not named after it.
_SWIN_LAYERS = {"patch_proj": "patch_embed", "patch_embed": "patch_norm", "merge_norm": "norm"}

Edit = Callable[[Any, Any], Any]
"""From a site's input and output to its new output."""


class Folded(NamedTuple):
    """The same function as the run's, in float32, with only the PEFT that no layer can hold."""

    model: Classifier
    params: Tree
    trainable: Tree

    def tokens(self, scope: str, site: str) -> Tokens:
        """An image's rows at a site. `scope` is a block, a merge or empty."""
        spec: Any = self.model.architecture
        size: Any
        size, shallow = self.model.input.tile.size, self.model.tuning.shallow_length * bool(scope)
        if isinstance(spec, SwinSpec):
            return spec.tokens(size, shallow, self._stage(self._block(scope, site)))
        tokens: Tokens = spec.tokens(size, shallow)
        return patches_of(tokens) if site == "patch_embed" else tokens

    def edits(self, scope: str, site: str, tokens: Tokens) -> dict[str, Edit]:
        """By method and in order, those at a site, for one image with these rows."""
        spec: Any = self.model.architecture
        peft, block = self.trainable.get("peft", {}), self._block(scope, site)
        found: dict[str, Edit] = {}
        width = spec.width << self._stage(block) if isinstance(spec, SwinSpec) else spec.width
        context = Context(site, block, spec.depth, None, jnp.float32, REFERENCE.matmul, tokens)
        for name, method in self.model.tuning.peft_at(site):
            own = context._replace(shared=peft.get(shared_slot(name, width)))
            if site in DENSE_SITES:
                own = own._replace(frozen=layer_at(self.params[scope], site))
            weights = (peft[scope] if scope else peft)[f"{site}_{name}"]
            found[name] = functools.partial(apply_method, method, weights, context=own)
        return found

    def prompt_keys_and_values(self, block: int, eps: float, entering: Any = None) -> Any:
        """[M, 2 D], side by side. A method at `prompts` reads the tokens `entering` the block."""
        scope = f"block{block}"
        layers, prompts = self.params[scope], self.trainable["prompts"][scope]["tokens"]

        def edited(site: str, x: Any, y: Any, tokens: Tokens) -> Any:
            for edit in self.edits(scope, site, tokens).values():
                y = edit(x, y)
            return y

        prompts = edited("prompts", entering, prompts, self.tokens(scope, "prompts"))
        norm, qkv, own = layers["norm1"], layer_at(layers, "qkv"), Tokens(len(prompts))
        rows = REFERENCE.standardise(prompts, eps) * norm["scale"] + norm["bias"]
        rows = edited("norm1", prompts, rows, own)
        projected = REFERENCE.matmul(rows, qkv["kernel"]) + qkv["bias"]
        return edited("qkv", rows, projected, own)[:, prompts.shape[1] :]

    def _block(self, scope: str, site: str) -> int:
        spec: Any = self.model.architecture
        if scope.startswith("block"):
            return int(scope.removeprefix("block"))
        if scope:
            return int(sum(spec.depths[: int(scope.removeprefix("merge"))]))
        return int(spec.depth - 1 if site == "norm" else 0)

    def _stage(self, block: int) -> int:
        spec: Any = self.model.architecture
        return int((np.cumsum(spec.depths) <= block).sum())


class CannotFoldError(UserError):
    """The run has a part of the user's own that ONNX cannot be built from."""

    def __init__(self, part: str) -> None:
        super().__init__(f"{part} cannot be written as ONNX. Export with --formats=stablehlo.")


def outputs_of(model: Classifier, params: Tree, trainable: Tree, pixels: Any) -> dict[str, Any]:
    """The `logits`, the `embedding`, and under a patch head its `patch_scores`."""
    output = model.apply(params, trainable, pixels, pooled_only=True)
    found = {"logits": output.logits, "embedding": output.features}
    if model.by_patch:
        found["patch_scores"] = model.patch_scores(trainable, output.layers[-1])
    return found


def layer_at(layers: Tree, name: str) -> Tree:
    """For `qkv`, a block's query, key and value layers as one."""
    if name != "qkv":
        return layers[name]
    return {k: np.concatenate([layers[n][k] for n in QKV], axis=-1) for k in ("kernel", "bias")}


def fold(model: Classifier, frozen: Tree, trainable: Tree) -> Folded:
    if not model.built_in:
        raise CannotFoldError("An architecture of your own")
    variables = jax.tree.map(np.asarray, model.variables(frozen, trainable))
    tuning = dataclasses.replace(model.tuning, prompt_transform=None, train_backbone=False)
    whole = Folded(
        dataclasses.replace(model, tuning=tuning),
        variables.pop("params"),
        {**variables, "head": trainable["head"]},
    )
    # A method that stays outside its layer may read that layer's weights, so those must not change.
    closed: set[str] = set(SPANS)
    while True:
        kept = tuple((name, one) for name, one in tuning.peft if closed & {*one.sites})
        params = jax.tree.map(np.asarray, whole.params)  # New dicts, around the same arrays.
        stuck = {site for _, one in kept for site in one.sites} - closed
        for name, one in (pair for pair in tuning.peft if pair not in kept):
            if not stuck and not _fold_method(whole, name, one, params):
                stuck = {*one.sites}
        if not stuck:
            plain = dataclasses.replace(model, tuning=dataclasses.replace(tuning, peft=kept))
            return Folded(plain, params, whole.trainable)
        closed |= stuck


def _fold_method(whole: Folded, name: str, method: Peft, params: Tree) -> bool:
    """Changes `params` in place. False if the method is not linear at all of its sites."""
    peft = whole.trainable["peft"]
    renamed = _SWIN_LAYERS if isinstance(whole.model.architecture, SwinSpec) else {}
    for scope in ("", *(peft.keys() & params.keys())):
        layers, slots = (params[scope], peft[scope]) if scope else (params, peft)
        for site in (site for site in method.sites if f"{site}_{name}" in slots):
            tokens = whole.tokens(scope, site)
            edit = whole.edits(scope, site, tokens)[name]
            if not _fold_site(layers, renamed.get(site, site), edit, tokens.total):
                return False
    return True


def _fold_site(layers: Tree, name: str, edit: Edit, tokens: int) -> bool:
    """Changes `layers` in place. False if no weights of that layer's shape do what `edit` does.

    The new bias is read off a zero input, and the new kernel off the identity or the new scale off
    a row of ones. Then they are tried on an image or more of random `tokens`.
    """
    layer = layer_at(layers, name)
    rng, weight = np.random.default_rng(0), "kernel" if "kernel" in layer else "scale"
    width, times = len(layer[weight]), np.matmul if weight == "kernel" else np.multiply
    basis = np.eye(width) if weight == "kernel" else np.ones((1, width))
    known = 1 + len(basis)
    trials = rng.standard_normal((-known % tokens + tokens, width), np.float32)
    x = np.concatenate([np.zeros((1, width)), basis, trials], dtype=np.float32)
    if weight == "scale":  # Those rows are standardised, and the site's input can be anything.
        # Swin's `patch_embed` site spans a projection and a norm, and its input is the patches.
        inputs = len(layers["patch_embed"]["kernel"]) if name == "patch_norm" else width
        x = rng.standard_normal((len(x), inputs), np.float32)
    plain = np.vstack([0 * layer["bias"], layer[weight], times(trials, layer[weight])])
    images = (rows.reshape(-1, tokens, rows.shape[1]) for rows in (x, plain + layer["bias"]))
    y = np.asarray(jax.vmap(edit)(*images)).reshape(plain.shape)
    changed = {weight: (y[1:known] - y[0]).reshape(layer[weight].shape), "bias": y[0]}
    layers |= split_qkv(changed) if name == "qkv" else {name: changed}
    error = times(trials, changed[weight]) + y[0] - y[known:]
    return bool(np.abs(error).max() <= 1e-3 * np.abs(y[known:]).max())
