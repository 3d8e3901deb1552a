"""The pmapped forward pass that reduces every block to a few numbers per image.

G is the number of groups that attend within themselves, and n the real tokens in a group.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pib_jax.engine.devices import AXIS, Devices, first_copy
from pib_jax.engine.model import Engine
from pib_jax.errors import UserError
from pib_jax.inputs import InputSpec
from pib_jax.losses.terms import compression_per_image
from pib_jax.models.classifier import Classifier
from pib_jax.models.kernels.attention import reference_logits
from pib_jax.models.vit import prefix_tokens
from pib_jax.structs import Batch, Tree

LOGIT_IMAGES = 256
"""The mean attention logits are taken over this many images."""


class Block(NamedTuple):
    """One row per image. Attention is NaN for an architecture that does not record it."""

    pooled: Any  # [B, D]
    compression: Any  # [B]
    entropy: Any  # [B]
    prompt_share: Any  # [B]


class Picture(NamedTuple):
    """A block's attention, with the heads averaged."""

    logits: Any  # [n + M, n + M], summed over the images that count; Swin's windows are averaged.
    prompt_maps: Any  # [B, Y, X], averaged over the prompts; None without any.
    focus: Any  # [B, Y, X]: the class token's attention, or else what each token receives.
    by_prompt: Any  # [M, patches]: each prompt's attention, summed as the logits are; or None.


def pictured_blocks(depth: int, layers: tuple[int, ...] = ()) -> tuple[int, ...]:
    """From 0. Unless `layers` names them from 1: the first, and the last of each third."""
    if layers and max(layers) > depth:
        raise UserError(f"--layers names block {max(layers)}, but a backbone has only {depth}.")
    chosen = layers or (1, *(max(round(depth * third / 3), 1) for third in (1, 2, 3)))
    return tuple(number - 1 for number in sorted(set(chosen)))


def on_grid(
    values: Float[Array, "G ... n"], places: Array | None, prefix: int, input: InputSpec
) -> Float[Array, "B ... Y X"]:
    """A value per real token, laid out as the image's patches. The `prefix` ones are dropped."""
    if places is not None:
        windows = values.reshape(-1, len(places), *values.shape[1:])
        joined = jnp.moveaxis(windows, 1, -2).reshape(len(windows), *values.shape[1:-1], -1)
        values = joined[..., jnp.argsort(places.ravel())]
    grid = input.laid_out(jnp.moveaxis(values[..., prefix:], -1, 1))
    return jnp.moveaxis(grid, (1, 2), (-2, -1))


def prompt_maps(
    seen: Tree, real: int, input: InputSpec, prefix: int = 0
) -> Float[Array, "B M Y X"]:
    """How much each prompt attends to each patch: in Swin, within that patch's window."""
    weights = jax.nn.softmax(reference_logits(*seen["attention"])).mean(axis=1)
    return on_grid(weights[:, real:, :real], seen.get("places"), prefix, input)


def _reduce(
    tokens: Array, seen: Tree, counted: Array, model: Classifier
) -> tuple[Array, Array, Picture]:
    places, count, input = seen.get("places"), len(tokens), model.input
    prefix = prefix_tokens(model.architecture, in_tile := tokens.shape[1] // input.tile_count)
    real = in_tile if places is None else places.shape[1]
    query, key, bias = seen["attention"]
    logits = reference_logits(query, key, bias)
    logs = jax.nn.log_softmax(logits[:, :, :real])
    weights = jnp.exp(logs)
    entropy = -(weights * logs).sum(axis=-1).reshape(count, -1).mean(axis=1)
    share = weights[..., real:].sum(axis=-1).reshape(count, -1).mean(axis=1)

    # Swin's mask would swamp the picture, so its logits are shown without mask and bias.
    plain = logits if places is None else reference_logits(query, key, None)
    by_image = plain.reshape(count, -1, *plain.shape[2:]).mean(axis=1)
    among_real = weights[..., :real].mean(axis=1)

    def summed(rows: Array) -> Array:
        return jax.lax.psum((rows * counted[:, None, None]).sum(axis=0), AXIS)

    maps = prompt_maps(seen, real, input, prefix) if logits.shape[-1] > real else None
    picture = Picture(
        summed(by_image),
        None if maps is None else maps.mean(axis=1),
        on_grid(among_real[:, 0] if prefix else among_real.mean(axis=1), places, prefix, input),
        None if maps is None else summed(maps.reshape(*maps.shape[:2], -1)),
    )
    return entropy, share, picture


@functools.lru_cache(maxsize=8)
def _make_step(model: Classifier, devices: Devices, pictured: tuple[int, ...]) -> Any:
    def gather(tree: Tree) -> Tree:
        return jax.lax.all_gather(tree, AXIS, tiled=True)

    def step(frozen: Tree, trainable: Tree, pixels: Array, counted: Array) -> Tree:
        output, recorded = model.record(frozen, trainable, pixels)
        blocks, pictures = [], {}
        for index, (layer, seen) in enumerate(zip(output.layers, recorded, strict=True)):
            entropy = share = jnp.full(len(pixels), jnp.nan)
            if "attention" in seen:
                entropy, share, picture = _reduce(layer.tokens, seen, counted, model)
                if index in pictured:
                    maps, focus = gather((picture.prompt_maps, picture.focus))
                    pictures[index] = picture._replace(prompt_maps=maps, focus=focus)
            blocks.append(Block(layer.pooled, compression_per_image(layer.tokens), entropy, share))
        return gather(blocks), pictures

    return devices.pmap(step, in_axes=(None, None, 0, 0))


def observe(
    engine: Engine, trainable: Tree, batches: Iterable[Batch], layers: tuple[int, ...] = ()
) -> Iterator[tuple[list[Block], dict[int, Picture], np.ndarray]]:
    """For each batch: the blocks' rows, the pictures and the labels, without the padding."""
    pictured = pictured_blocks(engine.model.architecture.depth, layers)
    step, devices = _make_step(engine.model, engine.devices, pictured), engine.devices
    frozen, weights, done = engine.frozen, devices.place(trainable), 0
    for batch in batches:
        real = int(batch.mask.sum())
        counted = batch.mask & (done + np.arange(len(batch.mask)) < LOGIT_IMAGES)
        blocks, pictures = first_copy(step(frozen, weights, *devices.split((batch.image, counted))))
        done += real
        yield [Block(*(rows[:real] for rows in b)) for b in blocks], pictures, batch.label[:real]
