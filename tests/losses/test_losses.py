"""The objective against loops in float64 NumPy, written from its definition."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import assert_trees_close

from pib_jax import losses

LABELS = np.array([0, 1, 2, 3, 0, 1, 2, 5])  # On four devices, no class has a pair on one.


def plain_compression(tokens):
    values = []
    for image in np.float64(tokens):
        unit = image / (np.linalg.norm(image, axis=1, keepdims=True) + 1e-8)
        correlation = unit.T @ unit / len(unit)
        values.append(np.square(correlation - np.diag(np.diag(correlation))).sum())
    return np.mean(values)


def plain_sufficiency(pooled, labels):
    groups = [np.float64(pooled)[labels == label] for label in set(labels)]
    within = [len(group) * group.var(axis=0).sum() for group in groups if len(group) > 1]
    pairs = itertools.permutations([group.mean(axis=0) for group in groups], 2)
    between = sum(np.square(first - second).sum() for first, second in pairs)
    return np.mean(within) / (between + 1e-8) if within and len(groups) > 1 else 0.0


def sample(seed=0):
    rng = np.random.default_rng(seed)
    shapes = [(5, 12), (5, 12), (9, 4)]
    layers = [
        (np.float32(rng.normal(index, 1, (8, *shape))), np.float32(rng.normal(size=(8, shape[1]))))
        for index, shape in enumerate(shapes)
    ]
    return np.float32(rng.normal(size=(8, 6))), layers, np.float32(rng.normal(size=3))


@pytest.mark.parametrize("shape", [(3, 5, 12), (3, 12, 5), (2, 6, 6)])
def test_compression_and_its_gradient(shape):
    rng = np.random.default_rng(0)
    tokens, direction = rng.normal(0.3, 1, shape), rng.normal(size=shape)
    value, gradient = jax.jit(jax.value_and_grad(losses.compression))(np.float32(tokens))
    ahead, behind = (plain_compression(tokens + step * direction) for step in (1e-6, -1e-6))
    assert value == pytest.approx(plain_compression(tokens), rel=1e-5)
    assert np.vdot(gradient, direction) == pytest.approx((ahead - behind) / 2e-6, rel=1e-3)


@given(st.lists(st.integers(0, 5), min_size=7, max_size=7), st.integers(0, 99))
def test_sufficiency_for_any_labels(labels, seed):
    labels = np.array(labels)
    pooled = np.float32(np.random.default_rng(seed).normal(40, 1, (7, 3)))
    value = jax.jit(losses.sufficiency)(pooled, labels)
    assert value == pytest.approx(plain_sufficiency(pooled, labels), rel=1e-4)


@pytest.mark.parametrize(
    ("terms", "routed"),
    [
        (("compression", "sufficiency", "path"), True),
        (("compression", "sufficiency", "path"), False),
        (("sufficiency", "path"), True),
        (("compression", "path"), False),
        (("compression", "sufficiency"), True),
        ((), False),
    ],
)
def test_total_with_each_term_off(terms, routed):
    logits, layers, gate_logits = sample()
    c = np.array([plain_compression(tokens) for tokens, _ in layers])
    s = np.array([plain_sufficiency(pooled, LABELS) for _, pooled in layers])
    c, s = c / c.mean(), s / s.mean()
    gates = 1 / (1 + np.exp(-gate_logits))
    parts = {
        "compression": ((gates if routed else 1) * c * [0.01, 0.055, 0.1]).sum(),
        "sufficiency": ((1 - gates if routed else 1) * s * [0.1, 0.055, 0.01]).sum(),
        "path": 0.1 * np.maximum(np.diff(c + s) - 0.05, 0).sum(),
    }
    log_chances = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    task = -(0.9 * log_chances[np.arange(8), LABELS] + 0.1 * log_chances.mean(axis=1)).mean()
    coefficients = losses.Coefficients.create(3, label_smoothing=0.1)
    options = {"gate_logits": gate_logits if routed else None, "ramp": 0.3, "terms": terms}
    result = jax.jit(lambda: losses.objective(logits, LABELS, layers, coefficients, **options))()
    assert min(parts.values()) > 1e-3
    assert result.total == pytest.approx(task + 0.3 * sum(parts[t] for t in terms), rel=1e-5)


@jax.jit
@jax.value_and_grad
def total_and_gradient(inputs, labels):
    logits, layers, gates = inputs
    coefficients = losses.Coefficients.create(3)
    return losses.objective(logits, labels, layers, coefficients, gate_logits=gates).total


@pytest.mark.parametrize("labels", [np.arange(8), np.zeros(8, int), LABELS])
@pytest.mark.parametrize("fill", [None, 0.0, 300.0])
def test_degenerate_batches_stay_finite(labels, fill):
    inputs = jax.tree.map(lambda x: x if fill is None else np.full_like(x, fill), sample())
    inputs = jax.tree.map(lambda x: x.astype(jnp.bfloat16), inputs)
    for leaf in jax.tree.leaves(total_and_gradient(inputs, labels)):
        assert np.isfinite(np.float32(leaf)).all()


def test_a_zero_token_gets_no_gradient():
    tokens = sample()[1][0][0]
    tokens[0, 2] = 0
    gradient = np.array(jax.grad(losses.compression)(tokens))
    assert np.isfinite(gradient).all() and gradient[0, 1].any() and not gradient[0, 2].any()


def test_classes_split_over_devices_give_one_devices_gradient():
    logits, layers, gates = sample()

    def total(scales, logits, layers, labels, axis_name=None):
        layers = jax.tree.map(lambda x: x * scales["features"][: x.shape[-1]], layers)
        coefficients = losses.Coefficients.create(3)
        options = {"gate_logits": scales["gates"], "axis_name": axis_name}
        return losses.objective(logits * scales["logits"], labels, layers, coefficients, **options)[
            0
        ]

    def on_devices(scales, *batch):
        return jax.lax.pmean(jax.value_and_grad(total)(scales, *batch, "d"), "d")

    scales = {"features": np.linspace(1, 2, 12, dtype="f"), "gates": gates, "logits": 1.0}
    split = jax.tree.map(lambda x: x.reshape(4, 2, *x.shape[1:]), (logits, layers, LABELS))
    shared = jax.device_get(jax.pmap(on_devices, "d", in_axes=(None, 0, 0, 0))(scales, *split))
    alone = jax.jit(jax.value_and_grad(total))(scales, logits, layers, LABELS)
    assert_trees_close(jax.tree.map(lambda x: x[0], shared), alone, rtol=1e-4, atol=1e-7)


def test_monitored_terms_are_reported_and_pull_on_nothing():
    logits, layers, _ = sample()

    def summed(layers):
        coefficients = losses.Coefficients.create(3)
        result = losses.objective(
            logits, LABELS, layers, coefficients, terms=(), monitor=["compression"]
        )
        return result.total + result.raw["compression"].sum(), result.raw["compression"]

    gradient, raw = jax.jit(jax.grad(summed, has_aux=True))(layers)
    np.testing.assert_allclose(raw, [plain_compression(x) for x, _ in layers], rtol=1e-5)
    assert not any(leaf.any() for leaf in jax.tree.leaves(gradient))


def test_depth_schedules():
    assert losses.depth_schedule(2, 3).tolist() == [2, 2, 2]
    assert losses.depth_schedule((1, 3), 5).tolist() == [1, 1.5, 2, 2.5, 3]
    assert losses.depth_schedule((1, 3), 1).tolist() == [1]
    assert losses.depth_schedule((5, 1, 2), 3).tolist() == [5, 1, 2]
    with pytest.raises(ValueError, match="1, 2 or 4 values, not 3"):
        losses.depth_schedule((5, 1, 2), 4)
