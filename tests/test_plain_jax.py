"""Forward mode, NNX and Orbax, as docs/own_loop.md has them."""

import functools
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
import toys
from docs.manual import DOCS, blocks

import pib_jax

SNIPPETS = [one.text for one in blocks(DOCS / "own_loop.md") if one.language == "python"]
PIXELS = np.random.default_rng(1).integers(0, 256, (4, 16, 16, 3), np.uint8)


def block(word):
    return next(code for code in SNIPPETS if word in code)


@pytest.fixture(scope="module")
def scope(vit):
    """The page's loop, up to its first step, on the toy backbone."""
    code = block("load_digits").split("@jax.jit")[0].replace("7, 7, 3", "2, 2, 3")
    code = code.replace('"dinov2_s14", image_size=56', "vit, image_size=16, precision='float32'")
    exec(code, names := {"vit": vit})
    return names


def test_a_hessian_vector_product_is_a_textbook_vits(scope):
    head = np.float32(np.random.default_rng(0).normal(size=(toys.WIDTH, 10)))
    scope = scope | {"weights": scope["weights"] | {"head": head}}
    exec(block("hessian"), scope)
    labels = scope["digits"].target[:8]

    def plain(weights):
        prompts = {i: weights["prompts"][f"block{i}"]["tokens"] for i in (0, 1)}
        images = np.float32(scope["pixels"][:8] / 127.5 - 1)
        normed, layers = toys.plain_vit(toys.vit_weights(), images, prompts)
        states = [(x, x[:, 0]) for x in layers]
        logits = (normed[:, 0] - scope["centre"]) @ weights["head"]
        return scope["losses"].objective(logits, labels, states, scope["coefficients"]).total

    def along_gradient(function):  # A norm hides a direction of ones.
        point = (scope["weights"],), (scope["gradient"],)
        return jax.jit(lambda: jax.jvp(jax.grad(function), *point))()

    ours, theirs = (along_gradient(function) for function in (scope["objective"], plain))
    for found, expected in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        assert np.linalg.norm(found - expected) < 2e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("family", ["vit", "swin"])
def test_forward_mode_agrees_with_the_fast_kernels_gradient(request, family):
    backbone, rng = request.getfixturevalue(family), np.random.default_rng(0)
    settings = {"image_size": 16, "precision": "float32", "model.peft": "lora"}
    plain, variables, normalise = pib_jax.pretrained(backbone, **settings)
    fast = pib_jax.pretrained(backbone, fast_kernels=True, **settings).module
    direction = jax.tree.map(lambda x: np.float32(rng.normal(size=x.shape)), variables)

    def first(module, variables):
        return module.apply(variables, normalise(PIXELS))[0][:, 0].sum()

    slope = jax.jit(lambda v: jax.jvp(functools.partial(first, plain), (v,), (direction,))[1])
    gradient = jax.jit(jax.grad(functools.partial(first, fast)))(variables)
    expected = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, direction)))
    assert slope(variables) == pytest.approx(expected, rel=1e-3)


def test_a_trained_model_has_a_forward_mode(finished_run):
    model, pixels = pib_jax.load(finished_run), np.float32(PIXELS)
    logits = jax.jit(lambda x: model.apply(model.variables, x).logits)
    slope = jax.jvp(logits, (pixels,), (np.ones_like(pixels),))[1]
    np.testing.assert_allclose(slope, logits(pixels + 0.5) - logits(pixels - 0.5), atol=1e-4)


def test_nnx_trains_the_prompts_and_not_the_backbone(scope):
    try:
        from flax import nnx  # noqa: F401
    except (ImportError, AttributeError):
        pytest.skip("this flax's NNX does not import beside this JAX")
    exec(block("nnx"), scope := dict(scope))
    assert set(scope["gradients"]) == {"head", "prompts"}
    assert all(leaf.any() for leaf in jax.tree.leaves(scope["gradients"]["prompts"]))


def test_orbax_alone_restores_a_checkpoint(finished_run, tmp_path):
    shutil.copytree(finished_run, tmp_path / "run")
    script = "import sys; sys.modules['pib_jax'] = None\n" + block("orbax")
    script += "import numpy; numpy.save('prompts', prompts)\n"
    script += "print(sorted(arrays), sorted(arrays['selected']), progress['step'])"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    tree = b"['latest', 'optimiser', 'selected'] ['gates', 'head', 'prompts'] 9"
    assert done.stdout.strip() == tree, done.stderr
    kept = pib_jax.load(finished_run).variables["prompts"]["block0"]["tokens"]
    np.testing.assert_array_equal(np.load(tmp_path / "prompts.npy"), kept)
