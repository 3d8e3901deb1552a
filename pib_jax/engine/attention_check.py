"""Tries cuDNN's attention on this card before a run relies on it, and remembers the verdict."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import logging
import math
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.lib import cuda_versions

from pib_jax.errors import UserError
from pib_jax.models.classifier import Classifier
from pib_jax.models.kernels import REFERENCE, Kernels
from pib_jax.models.vit import ViTSpec
from pib_jax.storage import cache_dir, read_json, write_json

logger = logging.getLogger(__name__)

VERDICT_FORMAT = 2
LIMIT = 0.05
"""Of an array's error, relative to its norm. Rounding to bfloat16 alone gives about 0.01."""

_RESULTS = ("output", "output in training", "query gradient", "key gradient", "value gradient")
# What a busy or broken card says. Another time, or another node with this cache, may do better.
_PASSING_FAULT = re.compile("RESOURCE_EXHAUSTED|out.of.memory|alloc|initializ", re.IGNORECASE)


class Shape(NamedTuple):
    images: int  # On one device.
    queries: int
    keys: int
    heads: int
    head_width: int


def fused_shapes(model: Classifier, images: int) -> tuple[Shape, ...]:
    """What a ViT and its bare backbone ask of the fused kernel."""
    vit, tuning = model.architecture, model.tuning
    assert isinstance(vit, ViTSpec)
    bare = math.prod(model.input.tile.grid(vit.patch)) + vit.prefix_tokens
    tokens, images = bare + tuning.shallow_length, images * model.input.tile_count
    lengths = {
        (bare, bare),
        *((tokens, tokens + tuning.prompt_length(i)) for i in range(vit.depth)),
    }
    return tuple(
        Shape(images, queries + queries % 2, keys, vit.heads, vit.width // vit.heads)
        for queries, keys in sorted(lengths)
    )


@functools.cache
def cudnn_is_right(shapes: tuple[Shape, ...], device: Any) -> bool:
    """Whether it matches the reference on all these shapes. If not, one line says why."""
    about = {"format_version": VERDICT_FORMAT, **_identity(device), "shapes": shapes}
    digest = hashlib.sha256(json.dumps(about).encode()).hexdigest()[:16]
    path = cache_dir("attention") / f"{digest}.json"
    fault = None
    with contextlib.suppress(UserError):
        fault = read_json(path).get("fault")
    if not isinstance(fault, str):
        fault = _first_fault(shapes, device)
        if not _PASSING_FAULT.search(fault):
            with contextlib.suppress(OSError):  # A read-only cache only costs another check.
                write_json(path, about | {"fault": fault})
    if fault:
        logger.warning(
            "Using XLA's slower attention, because on this %s cuDNN's %s. To try it again, "
            "delete %s.",
            *(device.device_kind, fault, path),
        )
    return not fault


def _identity(device: Any) -> dict[str, Any]:
    """All that a verdict may depend on, beside the shapes."""
    identity = {"card": device.device_kind, "runtime": device.client.platform_version}
    if cuda_versions:  # Those in use, wherever they were installed from.
        identity["cudnn"] = cuda_versions.cudnn_get_version()
        identity["driver"] = cuda_versions.cuda_driver_get_version()
    return identity | {name: importlib.metadata.version(name) for name in ("jax", "jaxlib")}


def _first_fault(shapes: tuple[Shape, ...], device: Any) -> str:
    for shape in shapes:
        where = f"for {shape.queries} queries and {shape.keys} keys"
        try:
            errors = measure_errors(shape, device)
        except Exception as error:  # JAX, XLA and cuDNN each raise kinds of their own.
            cause = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
            return f"failed {where} ({cause.rstrip('.')})"
        for name, size in errors.items():
            if not np.isfinite(size):
                return f"{name} is not finite {where}"
            if size > LIMIT:
                return f"{name} is off by {size:.0%} {where}"
    return ""


def measure_errors(shape: Shape, device: Any, attention: str = "cudnn") -> dict[str, float]:
    """The fused path in bfloat16 against the reference, on random inputs."""

    def results(kernels: Kernels, weights: jax.Array, *qkv: jax.Array) -> list[jax.Array]:
        def mix(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
            return kernels.attend(query, ((key, value),), keys=shape.keys)

        trained, pull_back = jax.vjp(mix, *qkv)  # Training and inference are different kernels.
        return [mix(*qkv), trained, *pull_back(weights)]

    @jax.jit
    def errors(seed: jax.Array) -> jax.Array:
        # As in a block, the padding is a part of the keys, and so its gradient must be zero.
        lengths = shape.queries, shape.queries, *[shape.keys + -shape.keys % 8] * 2
        weights, query, key, value = (
            jax.random.normal(part, (shape.images, length, *shape[3:]), jnp.bfloat16)
            for part, length in zip(jax.random.split(jax.random.key(seed), 4), lengths, strict=True)
        )
        # This lowers every real logit by 8. The padding's stay, so a wrong mask will show.
        query, key = (
            query.at[..., 0].set(4),
            key.at[:, : shape.keys, :, 0].set(-2 * shape.head_width**0.5),
        )
        inputs = [x.astype(jnp.float32) for x in (weights, query, key, value)]
        fused = results(Kernels(jnp.bfloat16, attention=attention), *inputs)
        pairs = zip(fused, results(REFERENCE, *inputs), strict=True)
        return jnp.stack([jnp.linalg.norm(a - b) / jnp.linalg.norm(b) for a, b in pairs])

    found = np.asarray(errors(jax.device_put(np.int32(0), device)))
    return dict(zip(_RESULTS, found.tolist(), strict=True))
