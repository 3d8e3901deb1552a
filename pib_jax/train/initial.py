"""The starting values of what trains."""

import functools
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from pib_jax.data.dataset import Source
from pib_jax.engine.loading import Loading
from pib_jax.engine.model import Engine
from pib_jax.models import prompt_init
from pib_jax.models.classifier import Classifier
from pib_jax.models.vit import prefix_tokens
from pib_jax.store.checkpoints import named
from pib_jax.structs import Tree

logger = logging.getLogger(__name__)

_SAMPLED_IMAGES = 32  # They hold far more patches than any layer has prompts.


class Start(NamedTuple):
    """How the weights begin."""

    seed: int
    gate_logits: tuple[float, ...] | None  # One for each regularised layer; None without gates.
    prompts: str  # A value of `model.prompt_init`.
    prompt_spread: float
    inherited: Mapping[str, np.ndarray] = {}  # From another run, by their names in a checkpoint.
    start_prompts: Any = None  # A rule's, in place of `prompts`.


class Parent(NamedTuple):
    """The run of `train.init_from`. This is stored with its weights, since it may be deleted."""

    is_probe: bool
    lacks: list[int]  # The classes that are new to it.
    learnt: list[int]  # The validation images that it has trained on, or on one of their group.


def blank_trainable(model: Classifier, start: Start) -> Tree:
    """The trainable tree before prompts and head get their values."""
    trainable = model.init(start.seed)
    if start.gate_logits is not None:
        trainable["gates"] = np.array(start.gate_logits, np.float32)
    return trainable


def initial_trainable(engine: Engine, loading: Loading, start: Start, train: Source) -> Tree:
    trainable = blank_trainable(engine.model, start)
    rng = prompt_rng(start.seed)
    if "pretrained" in trainable:
        trainable["pretrained"] = engine.params
    if prompts := engine.model.prompt_slots():
        sampled = start.start_prompts or start.prompts in ("patches", "blends")
        if tokens := sampled and _patch_tokens(engine, loading, train, rng):
            drawn = functools.partial(prompt_init.drawn, blend=start.prompts == "blends")
            prompts = prompt_init.from_tokens(prompts, rng, tokens, start.start_prompts or drawn)
            if start.prompt_spread:
                prompts = prompt_init.shrunk(prompts, start.prompt_spread)
        else:
            prompts = random_prompts(engine.model, prompts, start.prompts, rng)
        trainable = engine.model.with_prompts(trainable, prompts, start.seed)
    leaves = [start.inherited.get(name, leaf) for name, leaf in named(trainable).items()]
    return jax.tree.unflatten(jax.tree.structure(trainable), leaves)


def prompt_rng(seed: int) -> np.random.Generator:
    return np.random.default_rng([seed, *b"prompts"])


def random_prompts(model: Classifier, slots: Tree, rule: str, rng: np.random.Generator) -> Tree:
    if rule == "xavier":
        return prompt_init.xavier(slots, rng, model.architecture.patch)
    return prompt_init.normal(slots, rng)


def _patch_tokens(
    engine: Engine, loading: Loading, source: Source, rng: np.random.Generator
) -> list[np.ndarray]:
    """The patch tokens that enter each block of the bare backbone, from a few training images."""
    (bare, head), transform = engine.bare(), loading.transform
    chosen = rng.permutation(len(source))[:_SAMPLED_IMAGES]
    pixels = np.stack([transform.evaluate(source[int(index)][0]) for index in chosen])
    blocks = jax.device_get(_block_inputs(bare.model)(engine.frozen, head, pixels))
    if any(block is None for block in blocks):
        logger.warning("This architecture records no block inputs, so the prompts start at random.")
        return []
    return [x[:, prefix_tokens(engine.model.architecture, x.shape[1]) :] for x in blocks]


@functools.lru_cache(maxsize=1)  # Each fold starts anew.
def _block_inputs(model: Classifier) -> Any:
    return jax.jit(lambda *given: [block.get("input") for block in model.record(*given)[1]])
