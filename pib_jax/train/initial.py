"""The starting values of what trains."""

import logging
from typing import NamedTuple

import jax
import numpy as np

from pib_jax.data.dataset import Source
from pib_jax.engine.loading import Loading
from pib_jax.engine.model import Engine, Predictions
from pib_jax.evaluation.probe import choose_probe
from pib_jax.models import prompt_init
from pib_jax.models.classifier import Classifier
from pib_jax.structs import Tree

logger = logging.getLogger(__name__)

_SAMPLED_IMAGES = 32  # They hold far more patches than any layer has prompts.


class Start(NamedTuple):
    """How the weights begin."""

    seed: int
    gate_logits: tuple[float, ...] | None  # One for each regularised layer; None without gates.
    prompts: str  # A value of `model.prompt_init`.
    prompt_spread: float
    probe_c: tuple[float, ...]  # A probe chooses among these and becomes the head; or it is zero.
    balanced: bool  # Whether that probe weighs the classes equally.


def blank_trainable(model: Classifier, start: Start) -> Tree:
    """The trainable tree before prompts and head get their values."""
    trainable = model.init(start.seed)
    if start.gate_logits is not None:
        trainable["gates"] = np.array(start.gate_logits, np.float32)
    return trainable


def initial_trainable(
    engine: Engine, loading: Loading, start: Start, train: Source, val: Source | None = None
) -> Tree:
    trainable = blank_trainable(engine.model, start)
    rng = np.random.default_rng([start.seed, *b"prompts"])
    if prompts := trainable.get("prompts"):
        tokens = _patch_tokens(engine, loading, train, rng) if start.prompts == "patches" else None
        if tokens:
            prompts = prompt_init.from_tokens(prompts, rng, tokens)
            if start.prompt_spread:
                prompts = prompt_init.shrunk(prompts, start.prompt_spread)
        elif start.prompts == "xavier":
            prompts = prompt_init.xavier(prompts, rng, engine.model.architecture.patch)
        else:
            prompts = prompt_init.normal(prompts, rng)
        trainable["prompts"] = prompts
    if start.probe_c:

        def embed(source: Source) -> Predictions:
            return engine.predict_all(trainable, loading.batches(source, "Linear probe"))

        validation = embed(val) if val is not None and len(start.probe_c) > 1 else None
        _, trainable["head"] = choose_probe(embed(train), validation, start.balanced, start.probe_c)
    return trainable


def _patch_tokens(
    engine: Engine, loading: Loading, source: Source, rng: np.random.Generator
) -> list[np.ndarray]:
    """The patch tokens that enter each block of the bare backbone, from a few training images."""
    (bare, head), transform = engine.bare(), loading.transform
    chosen = rng.permutation(len(source))[:_SAMPLED_IMAGES]
    pixels = np.stack([transform.evaluate(source[int(index)][0]) for index in chosen])

    def inputs(frozen: Tree, pixels: jax.Array) -> list[jax.Array]:
        return [block.get("input") for block in bare.model.record(frozen, head, pixels)[1]]

    blocks = jax.device_get(jax.jit(inputs)(engine.frozen, pixels))
    if any(block is None for block in blocks):
        logger.warning("This architecture records no block inputs, so the prompts start at random.")
        return []
    # Patches fill a square grid; what is left over is the class token, which comes first.
    patches = [x[:, -(int(np.sqrt(x.shape[1])) ** 2) :] for x in blocks]
    return [x.reshape(-1, x.shape[-1]) for x in patches]
