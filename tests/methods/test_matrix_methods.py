"""DoRA, FacT and Convpass, against peft and against their papers' formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
import scipy.special
import toys
from methods.test_methods import IMAGES, PIXELS, WEIGHTS, tuned

from pib_jax import extend
from pib_jax.inputs import InputSpec
from pib_jax.methods.convpass import Convpass
from pib_jax.methods.dora import DoRA
from pib_jax.methods.fact import FacT
from pib_jax.models.backbone import load_backbone
from pib_jax.models.classifier import Classifier

LAYERS = {"qkv": "attn.qkv", "proj": "attn.proj", "fc1": "mlp.fc1", "fc2": "mlp.fc2"}


@pytest.mark.heavy
def test_dora_has_pefts_values_and_gradients(vit):
    import peft
    import timm
    import torch

    backbone, rng = load_backbone(str(vit)), np.random.default_rng(0)
    tuning = extend.Tuning(peft=(("dora", DoRA(2, 1.5, tuple(LAYERS))),))
    model = Classifier(backbone.architecture, tuning, 3, InputSpec(16), *backbone.pixels)
    weights = jax.tree.map(lambda x: np.float32(rng.normal(0, 0.3, x.shape)), model.init(0))
    direction = np.float32(rng.normal(size=(len(PIXELS), toys.WIDTH)))

    def along(weights):
        features = model.apply(backbone.params, weights, PIXELS).features
        return (features * direction).sum(), features

    gradients, features = jax.jit(jax.grad(along, has_aux=True))(weights)

    theirs = timm.models.VisionTransformer(16, 8, num_classes=0, embed_dim=16, depth=2, num_heads=2)
    theirs.load_state_dict({name: torch.tensor(value) for name, value in WEIGHTS.items()})
    config = peft.LoraConfig(r=2, lora_alpha=3, use_dora=True, target_modules=[*LAYERS.values()])
    theirs, pairs = peft.inject_adapter_in_model(config, theirs), []
    for block, site in ((block, site) for block in (0, 1) for site in LAYERS):
        layer = theirs.get_submodule(f"blocks.{block}.{LAYERS[site]}")
        own, slopes = (t["peft"][f"block{block}"][f"{site}_dora"] for t in (weights, gradients))
        parts = layer.lora_A, layer.lora_B, layer.lora_magnitude_vector
        for name, part in zip(("down", "up", "stretch"), parts, strict=True):
            weight = part["default"].weight
            weight.data = torch.tensor(own[name].T.copy()) + weight.data * (name == "stretch")
            pairs.append((slopes[name].T, weight))
    expected = theirs(torch.tensor(IMAGES).permute(0, 3, 1, 2))
    (expected * torch.tensor(direction)).sum().backward()
    np.testing.assert_allclose(features, expected.detach(), atol=2e-5)
    for ours, weight in pairs:
        np.testing.assert_allclose(ours, weight.grad, rtol=1e-3, atol=1e-4)


def test_dora_is_a_length_times_a_direction(vit):
    features, weights = tuned(vit, peft=(("a", DoRA(2, 0.5, tuple(LAYERS))),))
    merged = dict(WEIGHTS)
    for block, site in ((block, site) for block in (0, 1) for site in LAYERS):
        own, name = weights["peft"][f"block{block}"][f"{site}_a"], f"blocks.{block}.{LAYERS[site]}"
        frozen = WEIGHTS[f"{name}.weight"]
        turned = frozen + 0.5 * (own["down"] @ own["up"]).T
        length = np.linalg.norm(frozen, axis=1) + own["stretch"]
        merged[f"{name}.weight"] = turned * (length / np.linalg.norm(turned, axis=1))[:, None]
    expected = toys.plain_vit(merged, IMAGES, {})[0][:, 0]
    np.testing.assert_allclose(features(None), expected, atol=2e-5)


def test_fact_is_a_tensor_train_of_twelve_squares_in_each_block(vit):
    features, weights = tuned(vit, peft=(("a", FacT(3, 0.5)),))
    shared, merged = weights["peft"]["shared16_a"], dict(WEIGHTS)
    for block, site in ((block, site) for block in (0, 1) for site in LAYERS):
        cores = weights["peft"][f"block{block}"][f"{site}_a"]["cores"]
        cores = cores.reshape(len(cores) // 3, 3, -1, 3)
        update = np.einsum("ir,arbs,so->aibo", shared["down"], cores, shared["up"])
        name = f"blocks.{block}.{LAYERS[site]}.weight"
        merged[name] = WEIGHTS[name] + 0.5 * update.reshape(WEIGHTS[name].T.shape).T
    expected = toys.plain_vit(merged, IMAGES, {})[0][:, 0]
    np.testing.assert_allclose(features(None), expected, atol=2e-5)
    count = sum(leaf.size for leaf in jax.tree.leaves(weights["peft"]))
    assert count == 2 * toys.WIDTH * 3 + 12 * toys.DEPTH * 3**2  # The paper's 2dr + 12Lr².


def test_convpass_convolves_the_patches_and_takes_the_class_token_alone(vit):
    features, weights = tuned(vit, peft=(("a", Convpass(3, 0.5)),))
    entering = {}

    def gelu(x):
        return x * scipy.special.expit(1.702 * x)

    def convolved(picture, kernel):
        planes = [
            [scipy.signal.correlate2d(picture[..., i], kernel[..., i, o], "same") for i in range(3)]
            for o in range(3)
        ]
        return np.sum(planes, axis=1).reshape(3, -1).T

    def edit(block, site, x, y):
        entering[site] = np.asarray(x)
        if site not in ("proj", "fc2"):
            return y
        branch, first = {"proj": ("attention", "qkv"), "fc2": ("mlp", "fc1")}[site]
        own = weights["peft"][f"block{block}"][f"{branch}_a"]
        hidden = gelu(entering[first] @ own["down"] + own["down_bias"])
        parts = ((rows[:1].reshape(1, 1, 3), rows[1:].reshape(2, 2, 3)) for rows in hidden)
        mixed = np.array([np.vstack([convolved(p, own["conv"]) for p in two]) for two in parts])
        return y + 0.5 * (gelu(mixed + own["conv_bias"]) @ own["up"] + own["up_bias"])

    expected = toys.plain_vit(WEIGHTS, IMAGES, {}, edit=edit)[0][:, 0]
    np.testing.assert_allclose(features(None), expected, atol=2e-5)


@pytest.mark.parametrize("method", [Convpass(4, 1, 0.25), FacT(4, 1, 0.25)], ids=type)
def test_dropout_varies_the_update_and_keeps_its_mean(method):
    rng, key = np.random.default_rng(0), jax.random.key(0)
    shapes = method.init(key, 8, 8), FacT(4).init_shared(key, 8), np.zeros((5, 8))
    weights, shared, x = jax.tree.map(lambda x: jnp.float32(rng.normal(0, 0.5, x.shape)), shapes)
    tokens = extend.Context._field_defaults["tokens"]._replace(total=5, prefix=1, grid=(2, 2))

    def update(key):
        context = extend.Context("", 0, 1, key, jnp.float32, tokens=tokens, shared=shared)
        return method.apply(weights, x, 0 * x, jnp.float32, context)

    draws = jax.jit(jax.vmap(update))(jax.random.split(key, 4000))
    assert (draws.std(axis=0) > 0).all()
    assert (abs(draws.mean(axis=0) - update(None)) < 0.08 * draws.std(axis=0)).all()
