"""Each fast kernel's values and gradients against its reference, in every form that it takes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pib_jax.models.kernels import REFERENCE, Kernels, Linear
from pib_jax.models.kernels.rowwise import ACTIVATIONS

HALF = jnp.bfloat16
GPU = Kernels(HALF, HALF, "padded", fuse_into_matmul=True)
FORMS = {
    "float32": Kernels(),
    "float32, kept": Kernels(keep_attention=True),
    "float32, as on a GPU": Kernels(attention="padded", fuse_into_matmul=True),
    "bfloat16": Kernels(HALF),
    "bfloat16, kept": Kernels(HALF, keep_attention=True),
    "AMX": Kernels(HALF, HALF, fuse_into_matmul=True, store_merged=True),
    "GPU": GPU,
    "GPU with cuBLAS": dataclasses.replace(GPU, cublas_epilogues=True),
}
every_form = pytest.mark.parametrize("kernels", FORMS.values(), ids=FORMS)


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [jnp.float32(rng.normal(size=shape)) for shape in shapes]


def assert_matches_reference(kernels, call, *inputs, float32_limit=1e-5):
    """Each array within a share of its norm. The reference's forward mode must agree too."""

    def results(kernels):
        y, pull_back = jax.vjp(lambda *x: call(kernels, *x).astype(jnp.float32), *inputs)
        return y, pull_back(jnp.cos(jnp.arange(y.size)).reshape(y.shape))

    found, (y, gradients) = jax.jit(lambda: (results(kernels), results(REFERENCE)))()
    limit = float32_limit if kernels.dtype == jnp.float32 else 0.03
    for ours, true in zip(*map(jax.tree.leaves, (found, (y, gradients))), strict=True):
        assert ours.shape == true.shape
        assert np.linalg.norm(ours - true) <= limit * np.linalg.norm(true)
    slope = jax.jit(lambda: jax.jvp(lambda *x: call(REFERENCE, *x), inputs, inputs)[1])()
    backward = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradients, inputs)))
    assert np.vdot(slope, np.cos(np.arange(y.size))) == pytest.approx(backward, rel=1e-3, abs=1e-3)


@every_form
@pytest.mark.parametrize("weights", [1, 2, 4], ids=["kernel", "bias", "low rank"])
def test_dense(kernels, weights):
    x, scale, *layer = normal((9, 6), (5,), (6, 5), (5,), (6, 2), (2, 5))

    def call(kernels, x, layer, scale):
        return kernels.dense(x, layer.scaled(scale), kernels.activation_dtype)

    assert_matches_reference(kernels, call, x, Linear(*layer[:weights]), scale)


@every_form
@pytest.mark.parametrize("rank", [2, 17])
def test_layers_that_share_the_first_half_of_their_update(kernels, rank):
    def call(kernels, x, down, *layers):
        shared = [Linear(kernel, None, down, up) for kernel, up in layers]
        return jnp.hstack(kernels.dense_each(x, shared, kernels.activation_dtype))

    x, down, *rest = normal((9, 6), (6, rank), (6, 5), (rank, 5), (6, 3), (rank, 3))
    assert_matches_reference(kernels, call, x, down, rest[:2], rest[2:])


def test_a_frozen_dense_layer_keeps_no_input():
    x, kernel = normal((9, 6), (6, 5))
    _, pull_back = jax.vjp(lambda x: Kernels().matmul(x, kernel), x)
    assert x.shape not in [kept.shape for kept in jax.tree.leaves(pull_back)]


def test_standardise():
    (x,) = normal((3, 4, 8))
    assert_matches_reference(Kernels(), lambda kernels, x: kernels.standardise(x + 2, 0.1), x)


@every_form
@pytest.mark.parametrize("form", ACTIVATIONS)
def test_activate(kernels, form):
    def call(kernels, x):
        return kernels.activate(x.astype(kernels.activation_dtype), form)

    limit = 1e-3 if kernels.fuse_into_matmul and form == "exact" else 1e-5  # Then it is tanh's.
    assert_matches_reference(kernels, call, *normal((5, 16)), float32_limit=limit)


@every_form
@pytest.mark.parametrize(
    ("queries", "sets", "biased"),
    [(4, 0, False), (4, 1, False), (4, 2, False), (1, 1, False), (4, 1, True), (4, 2, True)],
)
def test_attend(kernels, queries, sets, biased):
    """With no prompts, with shared ones, and with a set for each of two images."""
    query, bias, *arrays = normal(
        (6, queries, 2, 8), (3, 2, 4, 4), *[(6, 4, 2, 8)] * 2, *[(sets, 5, 2, 8)] * 2
    )
    parts = (tuple(arrays[:2]), tuple(arrays[2:]))[: 1 + bool(sets)]
    assert_matches_reference(kernels, Kernels.attend, query, parts, bias if biased else None)


@pytest.mark.parametrize("kernels", [form for form in FORMS.values() if form.pads])
def test_attend_ignores_padded_keys(kernels):
    query, *part = normal((3, 4, 2, 8), *[(3, 8, 2, 8)] * 2)
    assert_matches_reference(kernels, lambda k, *x: k.attend(*x, keys=5), query, (tuple(part),))


@pytest.mark.parametrize("sets", [1, 2], ids=["shared prompts", "prompts per image"])
def test_the_reference_attention_is_jaxs_own(sets):
    query, bias, *arrays = normal(
        (6, 4, 2, 8), (3, 2, 4, 4), *[(6, 4, 2, 8)] * 2, *[(sets, 5, 2, 8)] * 2
    )
    key, value = (
        jnp.concatenate([own, jnp.repeat(extra, 6 // sets, axis=0)], axis=1)
        for own, extra in zip(arrays[:2], arrays[2:], strict=True)
    )
    whole_bias = np.tile(np.pad(bias, ((0, 0), (0, 0), (0, 0), (0, 5))), (2, 1, 1, 1))
    np.testing.assert_allclose(
        REFERENCE.attend(query, (arrays[:2], arrays[2:]), bias),
        jax.nn.dot_product_attention(query, key, value, whole_bias),
        atol=1e-5,
    )


@pytest.mark.parametrize("kernels", [FORMS["float32, as on a GPU"], GPU])
def test_the_barriers_change_nothing(kernels):
    def call(kernels, x):
        return kernels.first_token(x * kernels.materialise(x))

    assert_matches_reference(kernels, call, *normal((3, 4, 8)))
