"""The starting values of what trains, and of the regularisers."""

import contextlib
import dataclasses
import logging

import jax
import numpy as np
from ml_collections import ConfigDict

from pib_jax.data.dataset import Source
from pib_jax.losses.total import measured_by
from pib_jax.models import prompt_init
from pib_jax.structs import Batch, Tree
from pib_jax.train.devices import first_copy
from pib_jax.train.engine import Engine
from pib_jax.train.feed import TrainFeed, eval_loader, transform_of, with_progress
from pib_jax.train.optimiser import Hyper
from pib_jax.train.probe import fit_probe
from pib_jax.train.step import StepSpec, batch_losses

logger = logging.getLogger(__name__)

_SAMPLED_IMAGES = 32
_SAMPLED_BATCHES = 4


def blank_trainable(config: ConfigDict, spec: StepSpec) -> Tree:
    """The trainable tree before prompts and head get their values."""
    trainable = spec.model.init(config.seed)
    if config.loss.routing:
        trainable["gates"] = np.full(len(spec.layers), config.loss.gate_init, np.float32)
    return trainable


def initial_trainable(config: ConfigDict, spec: StepSpec, engine: Engine, source: Source) -> Tree:
    trainable, how = blank_trainable(config, spec), config.model.prompt_init
    rng = np.random.default_rng([config.seed, *b"prompts"])
    if prompts := trainable.get("prompts"):
        tokens = _patch_tokens(config, engine, source, rng) if how == "patches" else None
        if tokens:
            prompts = prompt_init.from_tokens(prompts, rng, tokens)
            if config.model.prompt_spread and config.model.prompts == "deep":
                prompts = prompt_init.shrunk(prompts, config.model.prompt_spread)
        elif how == "xavier":
            prompts = prompt_init.xavier(prompts, rng, spec.model.architecture.patch)
        else:
            prompts = prompt_init.normal(prompts, rng)
        trainable["prompts"] = prompts
    if config.model.head_init == "probe":
        batches = with_progress(eval_loader(config, engine, source), "Linear probe")
        _, features, labels = engine.predict_all(trainable, batches)
        trainable["head"] = fit_probe(
            features, labels, spec.model.classes, balanced=config.data.balanced
        )
    return trainable


def fixed_divisors(spec: StepSpec, hyper: Hyper, engine: Engine, feed: TrainFeed) -> Tree:
    """Each regulariser's mean over the layers of the bare backbone, on the run's first batches.

    No trained weight enters, so a resumed run finds the same numbers.
    """
    (bare, head), names = engine.bare(), measured_by(spec.terms)
    watching = dataclasses.replace(spec, model=bare.model, terms=(), monitor=names)

    def measure(frozen: Tree, batch: Batch) -> Tree:
        return batch_losses(watching, frozen, head, hyper, 0, batch)[0].raw

    step = engine.devices.pmap(measure, in_axes=(None, 0))
    with contextlib.closing(feed.batches(head, 0, _SAMPLED_BATCHES)) as batches:
        seen = [first_copy(step(engine.frozen, batch)) for batch in batches]
    # Sufficiency is 0 where no class repeats in a batch.
    return {name: np.float32(np.mean([raw[name] for raw in seen]) or 1) for name in names}


def _patch_tokens(
    config: ConfigDict, engine: Engine, source: Source, rng: np.random.Generator
) -> list[np.ndarray]:
    """The patch tokens that enter each block of the bare backbone, from a few training images."""
    (bare, head), transform = engine.bare(), transform_of(config)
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
