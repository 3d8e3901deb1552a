"""The backbones against a plain ViT that concatenates its prompts, and against each other."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toys
from toys import WIDTH, assert_trees_close

from pib_jax.errors import UserError
from pib_jax.inputs import InputSpec
from pib_jax.losses import Coefficients, objective
from pib_jax.methods.adapter_plus import AdapterPlus
from pib_jax.models import layers, peft, prompt_init
from pib_jax.models.backbone import load_backbone
from pib_jax.models.classifier import Classifier
from pib_jax.models.kernels import REFERENCE, Kernels
from pib_jax.models.layers import patchify
from pib_jax.models.positions import resize_positions
from pib_jax.models.tuning import Tuning
from pib_jax.models.windows import Windows
from pib_jax.registry import PEFT

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 16, 16, 3), np.uint8)
METHODS = {
    "bias": peft.Bias(),
    "ssf": peft.ScaleShift(),
    "lora": peft.LoRA(2, 1.0, ("qkv", "fc2")),
    "adapter": peft.Adapter(3, 0.1),
}
EVERYWHERE = peft.LoRA(2, 0.7, ("qkv", "proj", "fc1", "fc2"))


GPU_FORM = {"attention": "padded", "fuse_into_matmul": True}


def build(folder, remat=False, **tuning):
    backbone, tuning = load_backbone(str(folder)), {"kernels": Kernels(remat=remat)} | tuning
    model = Classifier(backbone.architecture, Tuning(**tuning), 3, InputSpec(16), *backbone.pixels)
    return model, backbone.params


def randomised(model, seed=1):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: np.float32(rng.normal(size=x.shape)), model.init(0))


def value_and_gradient(outputs, trainable):
    """A fixed random mix of all the outputs makes every path count."""

    def mixed(trainable):
        values, rng = outputs(trainable), np.random.default_rng(2)
        return sum((x * rng.normal(size=x.shape)).sum() for x in jax.tree.leaves(values)), values

    return jax.jit(jax.grad(mixed, has_aux=True))(trainable)


@pytest.mark.parametrize(
    "tuning",
    [
        {"prompt_lengths": (4, 0, 1)},
        {"prompt_lengths": (0, 2, 3), "mean_token": True, "remat": True},
        {"shallow_length": 3},
    ],
    ids=["deep", "late", "shallow"],
)
def test_prompts_equal_concatenation(tmp_path, tuning):
    weights = toys.vit_weights(depth=3)
    model, frozen = build(toys.write_checkpoint(tmp_path, weights), **tuning)

    def ours(trainable):
        output = model.apply(frozen, trainable, PIXELS)
        return output.features, [layer.tokens for layer in output.layers], output.layers[1].pooled

    def plain(trainable):
        slots = trainable["prompts"]
        deep = {int(name[5:]): slot["tokens"] for name, slot in slots.items() if name != "tokens"}
        final, states = toys.plain_vit(
            weights, np.float32(PIXELS / 127.5 - 1), deep, slots.get("tokens")
        )
        pieces = [final[:, 0], final[:, 1:].mean(axis=1)][: 1 + model.tuning.mean_token]
        return jnp.concatenate(pieces, axis=1), states, states[1][:, 0]

    trainable = randomised(model)
    actual, expected = (value_and_gradient(form, trainable) for form in (ours, plain))
    assert_trees_close(actual, expected, rtol=1e-3, atol=5e-5)


def test_the_last_block_can_be_cut_to_its_class_token(vit):
    model, frozen = build(vit, prompt_lengths=(2, 2), peft=(("lora", METHODS["lora"]),))
    whole, cut = (
        value_and_gradient(
            lambda weights, only=only: model.apply(frozen, weights, PIXELS, None, only).logits,
            randomised(model),
        )
        for only in (False, True)
    )
    assert_trees_close(cut, whole, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", ["vit", "swin"])
@pytest.mark.parametrize("prompts", ["deep", "shallow"])
@pytest.mark.heavy
def test_jvp_goes_through_a_model_with_the_reference_kernels(request, kind, prompts):
    """Its derivative along a direction is what the fast kernels' gradient says."""
    lengths = (2, 1) if kind == "vit" else (2, 1, 3)
    tuning = {"prompt_lengths": lengths} if prompts == "deep" else {"shallow_length": 2}
    methods = (("lora", EVERYWHERE), ("adapter", METHODS["adapter"]), ("a", AdapterPlus(2)))
    fast, frozen = build(request.getfixturevalue(kind), peft=methods, drop_path=0.2, **tuning)
    point, direction = (jax.tree.map(lambda x: 0.3 * x, randomised(fast, n)) for n in (1, 2))
    noise, labels = jax.random.split(jax.random.key(0), len(PIXELS)), jnp.array([0, 0, 1])

    def loss(model, trainable):
        logits, _, states = model.apply(frozen, trainable, PIXELS, noise)
        return objective(logits, labels, states, Coefficients.create(len(states)), normalise=False)[
            0
        ]

    plain = functools.partial(loss, fast.using(REFERENCE))
    found = jax.jit(lambda *at: jax.jvp(plain, *at))((point,), (direction,))
    value, gradient = jax.jit(jax.value_and_grad(functools.partial(loss, fast)))(point)
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, direction)))
    np.testing.assert_allclose(found, (value, slope), rtol=1e-3)


@pytest.mark.parametrize(
    "tuning",
    [
        {"prompt_lengths": (4, 1)},
        {"prompt_lengths": (12, 9)},  # More prompts than tokens are projected once for the batch.
        {"prompt_lengths": (3, 0), "mean_token": True, "remat": True},  # 8 keys need no mask.
        {"shallow_length": 2},
        {"shallow_length": 3},
        {"prompt_lengths": (2, 5), "peft": tuple(METHODS.items())},
        {"prompt_lengths": (2, 5), "prompt_dropout": 0.3, "drop_path": 0.5},
        {"prompt_lengths": (2, 12), "peft": (("lora", EVERYWHERE),), "remat": True},
        {"peft": (("lora", EVERYWHERE), ("adapter", METHODS["adapter"])), "drop_path": 0.5},
    ],
    ids=[
        *("even and odd", "long", "odd and none", "even shallow", "odd shallow", "peft", "noise"),
        *("merged lora", "merged lora beside an adapter"),
    ],
)
@pytest.mark.heavy
def test_a_gpus_padded_layout_equals_the_plain_one(tmp_path, tuning):
    """In float32, where only a mistake can tell them apart. Both use the tanh form of GELU."""
    weights = toys.vit_weights()
    for index, name in itertools.product(range(2), ("ls1", "ls2")):
        weights[f"blocks.{index}.{name}.gamma"] = np.linspace(0.2, 2, WIDTH, dtype=np.float32)
    plain, frozen = build(toys.write_checkpoint(tmp_path, weights), **tuning)
    assert plain.architecture.layer_scale
    plain = dataclasses.replace(
        plain, architecture=dataclasses.replace(plain.architecture, gelu="tanh")
    )
    padded = plain.using(dataclasses.replace(plain.tuning.kernels, **GPU_FORM))
    noise = jax.random.split(jax.random.key(0), len(PIXELS))

    def everything(model, trainable):
        pooled = model.apply(frozen, trainable, PIXELS, noise, pooled_only=True).logits
        recorded = model.record(frozen, trainable, PIXELS)[1]
        return model.apply(frozen, trainable, PIXELS, noise), pooled, recorded

    trainable = jax.tree.map(lambda x: 0.3 * x, randomised(plain))
    found, expected = (
        value_and_gradient(functools.partial(everything, m), trainable) for m in (padded, plain)
    )
    assert_trees_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("tuning", [{}, {"peft": (("lora", METHODS["lora"]),)}], ids=["", "lora"])
def test_a_large_key_bias_costs_bfloat16_no_digits(tmp_path, tuning):
    """DINOv2-B has one. It changes no attention weight, so the features must not notice it."""
    weights = toys.vit_weights()
    model, plain = build(
        toys.write_checkpoint(tmp_path / "plain", weights),
        prompt_lengths=(2, 2),
        **tuning,
    )
    weights["blocks.0.attn.qkv.bias"][WIDTH : 2 * WIDTH] = 800
    _, biased = build(toys.write_checkpoint(tmp_path / "biased", weights))
    trainable = jax.tree.map(lambda x: 0.1 * x, randomised(model))
    for kernels in (Kernels(jnp.bfloat16), Kernels(jnp.bfloat16, jnp.bfloat16, **GPU_FORM)):
        apply = jax.jit(model.using(kernels).apply)
        found, expected = (apply(frozen, trainable, PIXELS).features for frozen in (biased, plain))
        np.testing.assert_allclose(found, expected, atol=0.03)


@pytest.mark.parametrize("kind", ["vit", "swin"])
@pytest.mark.heavy
def test_peft_starts_as_the_identity_with_the_parameters_of_its_formula(request, kind):
    folder = request.getfixturevalue(kind)
    widths = [WIDTH] * 2 if kind == "vit" else [8, 8, 16]
    ends = 2 * WIDTH if kind == "vit" else 8 + 16  # The patch embedding and the final norm.
    stored = toys.vit_weights() if kind == "vit" else toys.swin_weights()
    formulas = {
        "bias": sum(array.size for name, array in stored.items() if name.endswith(".bias")),
        "ssf": 2 * (11 * sum(widths) + ends),
        "lora": 2 * (4 + 5) * sum(widths),
        "adapter": sum(2 * 3 * width + 3 + width for width in widths),
    }
    elsewhere = {"adapter_plus", "pace", "dora", "convpass", "fact"}  # In tests/methods.
    assert set(PEFT) - set(formulas) == elsewhere
    for name, method in METHODS.items():
        shapes = build(folder, peft=((name, method),))[0].init(0)
        assert sum(leaf.size for leaf in jax.tree.leaves(shapes["peft"])) == formulas[name], name
    tuned, frozen = build(folder, peft=tuple(METHODS.items()))
    bare = dataclasses.replace(tuned, tuning=Tuning())
    with_peft, without = (
        jax.jit(m.apply)(frozen, m.init(0), PIXELS).features for m in (tuned, bare)
    )
    np.testing.assert_allclose(with_peft, without, atol=1e-5)


@pytest.mark.parametrize("tuning", [{"prompt_lengths": (2, 1, 3)}, {"shallow_length": 2}])
def test_every_swin_prompt_has_its_stages_width_and_a_gradient(swin, tuning):
    model, frozen = build(swin, **tuning)
    gradient, _ = value_and_gradient(
        lambda weights: model.apply(frozen, weights, PIXELS).logits, randomised(model)
    )
    slots = jax.tree.leaves(gradient["prompts"])
    expected = [(2, 8), (1, 8), (3, 16)] if "prompt_lengths" in tuning else [(2, 8)]
    assert [slot.shape for slot in slots] == expected
    assert all(np.abs(slot).min() > 0 for slot in slots)


def test_shifted_windows_join_only_neighbours():
    windows = Windows(grid=8, size=4, shift=2, table_size=4)
    tokens = np.arange(64.0).reshape(1, 64, 1)
    groups = np.array(windows.split(tokens))
    np.testing.assert_array_equal(windows.join(groups), tokens)
    row, column = np.divmod(groups[..., 0], 8)
    cell = (row + 2) // 4 * 3 + (column + 2) // 4  # The shifted partition, without wrapping.
    unmasked = np.array(windows.bias(np.zeros((49, 1))))[:, 0] == 0
    np.testing.assert_array_equal(unmasked, cell[:, :, None] == cell[:, None, :])


def test_recorded_attention_gives_the_blocks_own_weights(vit):
    model, frozen = build(vit, prompt_lengths=(3, 0))
    trainable, weights = randomised(model), toys.vit_weights()
    _, seen = jax.jit(model.record)(frozen, trainable, PIXELS)
    x = np.concatenate([seen[0]["input"][0], trainable["prompts"]["block0"]["tokens"]])
    x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)
    x = x * weights["blocks.0.norm1.weight"] + weights["blocks.0.norm1.bias"]
    qkv = x @ weights["blocks.0.attn.qkv.weight"].T + weights["blocks.0.attn.qkv.bias"]
    query, key, _ = seen[0]["attention"]
    np.testing.assert_allclose(query[0].reshape(8, -1), qkv[:, :WIDTH], atol=1e-5)
    np.testing.assert_allclose(key[0].reshape(8, -1), qkv[:, WIDTH : 2 * WIDTH], atol=1e-5)


def test_prompts_of_the_wrong_length_are_refused(vit):
    model, frozen = build(vit, prompt_lengths=(2, 2))
    with pytest.raises(ValueError, match=r"takes \(2, 16\) prompts, not \(5, 16\)"):
        jax.eval_shape(
            model.apply, frozen, randomised(build(vit, prompt_lengths=(5, 5))[0]), PIXELS
        )


def test_dropout_keeps_the_mean_and_drops_at_its_rate():
    noise = jax.random.split(jax.random.key(0), 4000)
    dropped = np.array(layers.drop(np.ones((4000, 3)), 0.25, noise, 0, (1,)))
    assert (dropped == dropped[:, :1]).all()
    assert (dropped == 0).mean() == pytest.approx(0.25, abs=0.02)
    assert dropped.mean() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("lever", ["drop_path", "prompt_dropout"])
def test_noise_differs_between_images_and_only_in_training(vit, lever):
    model, frozen = build(vit, prompt_lengths=(2, 2), **{lever: 0.5})
    copies, apply = np.repeat(PIXELS[:1], 8, axis=0), jax.jit(model.apply)
    noisy = apply(frozen, randomised(model), copies, jax.random.split(jax.random.key(0), 8))
    assert np.ptp(noisy.features, axis=0).max() > 1e-2
    assert np.ptp(apply(frozen, randomised(model), copies).features, axis=0).max() < 1e-5


def test_prompt_initialisers():
    blank, rng = {"block1": {"tokens": np.zeros((200, 768))}}, np.random.default_rng(0)
    assert prompt_init.normal(blank, rng)["block1"]["tokens"].std() == pytest.approx(0.02, rel=0.02)
    uniform = prompt_init.xavier(blank, rng, 16)["block1"]["tokens"]
    assert np.abs(uniform).max() == pytest.approx(0.0625, rel=1e-3)


def test_position_resizing_keeps_a_ramp_and_the_class_row():
    rows, columns = np.divmod(np.arange(64.0), 8)
    table = np.concatenate([[[7.0, 7.0]], np.stack([rows, columns], axis=1)])
    resized = resize_positions(table, (4, 4))
    assert resized[0].tolist() == [7, 7]
    np.testing.assert_allclose(resized[1:].reshape(4, 4, 2)[1, 2], [2.5, 4.5])


def test_image_sizes_that_do_not_fit_name_ones_that_do(vit, swin):
    for folder, size, remedy in ((vit, 20, "16 or 24"), (swin, 24, "8, 16, 32")):
        backbone = load_backbone(str(folder))
        with pytest.raises(UserError, match=remedy):
            backbone.architecture.check_image_size(size)


def test_the_shape_annotations_are_checked():
    with pytest.raises(TypeError, match="patchify"):
        patchify(jnp.zeros((2, 8, 8, 4)), 4)
