"""Joins the terms: depth schedules, normalisation, gates, the path penalty and the total."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Shaped

from pib_jax.losses.terms import EPS, Regulariser, compression_in, cross_entropy, path_penalty
from pib_jax.registry import REGULARISERS
from pib_jax.structs import LayerState

Schedule = float | Sequence[float]
PIB_TERMS = ("compression", "sufficiency", "path")


def depth_schedule(values: Schedule, layers: int) -> np.ndarray:
    """One value per layer, from a constant, a (first, last) pair, or a full list."""
    given = np.atleast_1d(np.asarray(values, np.float64))
    if len(given) == layers:
        return given.astype(np.float32)
    if len(given) in (1, 2):
        return np.linspace(given[0], given[-1], layers).astype(np.float32)
    raise ValueError(f"needs 1, 2 or {layers} values, not {len(given)}")


class Coefficients(NamedTuple):
    """The objective's numbers. They may be traced, so one compiled step serves a whole search."""

    weights: Mapping[str, Any]  # [L] for each regulariser: λ for compression, γ for sufficiency.
    alpha: Any  # [L]
    delta: Any  # [L]
    path_weight: Any
    label_smoothing: Any

    @classmethod
    def create(
        cls,
        layers: int,
        *,
        alpha: Schedule = 1.0,
        delta: Schedule = 0.05,
        path_weight: float = 0.1,
        label_smoothing: float = 0.0,
        **weights: Schedule,
    ) -> "Coefficients":
        """The paper's values unless given. Further keywords name a regulariser's weights."""
        weights = {"compression": (0.01, 0.1), "sufficiency": (0.1, 0.01), **weights}
        return cls(
            {name: depth_schedule(values, layers) for name, values in weights.items()},
            depth_schedule(alpha, layers),
            depth_schedule(delta, layers),
            np.float32(path_weight),
            np.float32(label_smoothing),
        )


class Losses(NamedTuple):
    total: Array  # task + ramp × (regulariser + path_weight × path)
    task: Array
    regulariser: Array
    path: Array  # Before its weight.
    raw: dict[str, Array]  # [L] for each measured regulariser, before normalisation.
    quality: Array | None  # [L], when the path term is on.


def objective(
    logits: Float[Array, "B C"],
    labels: Shaped[Array, "B ..."],
    layers: Sequence[LayerState],
    coefficients: Coefficients,
    *,
    gate_logits: Float[Array, "L"] | None = None,
    ramp: ArrayLike = 1.0,
    terms: Sequence[str] = PIB_TERMS,
    monitor: Sequence[str] = (),
    normalise: bool = True,
    divisors: Mapping[str, ArrayLike] | None = None,
    axis_name: str | None = None,
    gram_dtype: Any = jnp.float32,
    task_loss: Callable[[Array, Array, Any], Array] = cross_entropy,
    likeness: Callable[[Array], Array] | None = None,
) -> Losses:
    """The whole PIB loss of one batch: its `total`, `task`, `regulariser`, `path` and `raw` terms.

    Args:
        logits: `[batch, classes]`.
        labels: One for each image.
        layers: The outputs of the prompted blocks, as `(tokens, pooled)` pairs.
        coefficients: From `Coefficients.create`.
        gate_logits: Routes between compression and sufficiency; None for unrouted PIB.
        ramp: Scales everything but the task loss.
        terms: The regularisers that count, and "path".
        monitor: Further regularisers to report in `raw`, with no gradient.
        normalise: Divides each regulariser by its mean size over the layers, held constant.
        divisors: A fixed number for each regulariser, in place of that mean.
        axis_name: The `pmap` axis. Statistics then span all devices, every device gets the same
            loss, and `pmean` of the gradients equals the gradient on one device.
        gram_dtype: Of the operands of compression's matrix products. bfloat16 puts them on a
            GPU's tensor cores; they still accumulate in float32.
        task_loss: Of the logits, the labels and the label smoothing.
        likeness: For labels other than classes: from those of the whole batch to a square matrix
            of how alike each pair is, from 0 to 1. Sufficiency takes it in their place.
    """
    task = task_loss(logits, labels, coefficients.label_smoothing)
    if axis_name is not None:
        task = jax.lax.pmean(task, axis_name)
        labels = jax.lax.all_gather(labels, axis_name, tiled=True)
    layers = [LayerState(*layer) for layer in layers]
    weighted = [name for name in terms if name != "path"]
    table = REGULARISERS | {"compression": compression_in(gram_dtype)}
    if likeness:
        alike, plain = likeness(labels), table["sufficiency"]
        table["sufficiency"] = plain._replace(reduce=lambda rows, _: plain.reduce(rows, alike))
    raw = {name: _per_layer(table[name], layers, labels, axis_name) for name in measured_by(terms)}
    scaled = {name: normalised(values) if normalise else values for name, values in raw.items()}
    if divisors is not None:
        scaled = {name: values / divisors[name] for name, values in raw.items()}
    scaled |= {name: values for name, values in raw.items() if not table[name].normalise}
    for name in monitor:
        if name not in raw:
            raw[name] = _per_layer(table[name], jax.lax.stop_gradient(layers), labels, axis_name)

    shares = {}
    if gate_logits is not None:
        gates = jax.nn.sigmoid(gate_logits.astype(jnp.float32))
        shares = {"compression": gates, "sufficiency": 1 - gates}
    regulariser = path = jnp.zeros((), jnp.float32)
    for name in weighted:
        regulariser += (shares.get(name, 1.0) * coefficients.weights[name] * scaled[name]).sum()
    quality = None
    if "path" in terms:
        quality = scaled["compression"] + coefficients.alpha * scaled["sufficiency"]
        path = path_penalty(quality, coefficients.delta)
    total = task + ramp * (regulariser + coefficients.path_weight * path)
    return Losses(total, task, regulariser, path, raw, quality)


def measured_by(terms: Sequence[str]) -> tuple[str, ...]:
    """The regularisers that these terms are made of."""
    weighted = [name for name in terms if name != "path"]
    return tuple(dict.fromkeys([*weighted, *(PIB_TERMS[:2] if "path" in terms else ())]))


def normalised(values: Float[Array, "L"]) -> Float[Array, "L"]:
    return values / jnp.maximum(jax.lax.stop_gradient(jnp.abs(values).mean()), EPS)


def _per_layer(
    regulariser: Regulariser, layers: Sequence[LayerState], labels: Array, axis_name: str | None
) -> Float[Array, "L"]:
    measure, reduce = regulariser.measure, regulariser.reduce
    rows = [measure(layer) for layer in layers]
    # Neighbours of one shape go together: one collective and one small kernel for a whole ViT.
    starts = [i for i, row in enumerate(rows) if i == 0 or row.shape != rows[i - 1].shape]
    values = []
    for start, stop in zip(starts, [*starts[1:], len(rows)], strict=True):
        group = jnp.stack(rows[start:stop]).astype(jnp.float32)  # [layers, B, ...]
        if axis_name is not None:
            group = jax.lax.all_gather(group, axis_name, axis=1, tiled=True)
        values.append(jax.vmap(reduce, in_axes=(0, None))(group, labels))
    return jnp.concatenate(values)
