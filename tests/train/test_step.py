"""The pmapped step: what it changes, what it compiles, and what it copies."""

import re
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toys
from rig import Rig
from toys import assert_trees_close

from pib_jax.data.benchmarks.tasks import BENCHMARKS
from pib_jax.engine.devices import first_copy
from pib_jax.main import main
from pib_jax.pipeline.data import open_data
from pib_jax.pipeline.request import run_config
from pib_jax.structs import Batch
from pib_jax.train import optimiser
from pib_jax.train.step import make_train_step


@pytest.fixture
def half(toy_settings):
    return toy_settings | {"train.precision": "bfloat16", "train.devices": 4}


@pytest.fixture
def compilations():
    seen = []

    def listen(event, _, **__):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


def test_only_prompts_head_and_gates_change(half):
    rig = Rig(half)
    before = jax.tree.map(lambda x: np.array(x).tobytes(), rig.job.engine.frozen)
    rig.run(rig.batches(9))
    frozen, trained = rig.job.engine.frozen, rig.trainable()
    assert jax.tree.map(lambda x: np.array(x).tobytes(), frozen) == before
    assert frozen["block0"]["fc1"]["kernel"].dtype == jnp.bfloat16
    assert set(trained) == {"prompts", "head", "gates"}
    for old, new in zip(jax.tree.leaves(rig.start), jax.tree.leaves(trained), strict=True):
        assert new.dtype == np.float32 and (old != new).all()


def test_one_compilation_serves_every_step_and_trial_with_no_copies(half, compilations):
    make_train_step.cache_clear()
    other = {"seed": 5, "train.learning_rate": 0.1, "loss.strength": 0.3, "train.epochs": 7}
    rigs = Rig(half), Rig(half | other | {"train.clip_norm": 1.0, "loss.label_smoothing": 0.1})
    batches = rigs[0].batches(3)
    compilations.clear()
    rigs[0].run(batches[:1])
    assert len(compilations) == 1
    with jax.transfer_guard("disallow"):
        for rig in rigs:
            rig.run(batches)
    assert len(compilations) == 1


@pytest.mark.parametrize("resident", ["on", "off"])
def test_the_step_compiles_once_and_beside_the_probe(toy_settings, tmp_path, resident):
    threads = []

    def listen(event, _, fun_name="", **__):
        if event.endswith("backend_compile_duration") and "train_step" in fun_name:
            threads.append(threading.current_thread())

    make_train_step.cache_clear()
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        settings = toy_settings | {"train.probe": True, "data.resident": resident}
        assert main(toys.flags(settings, tmp_path)) == 0
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert len(threads) == 1 and threads[0] is not threading.main_thread()


def test_a_step_takes_and_gives_few_arrays_however_many_blocks(toy_settings, tmp_path):
    deep = toys.write_checkpoint(tmp_path, toys.vit_weights(depth=12))
    rig = Rig(toy_settings | {"recipe": "tuned", "model.backbone": str(deep)})
    arguments = rig.state, rig.constants, rig.batches(1)[0]
    matrices = 12 * 6 + 2  # With the patches' and the positions'.
    assert len(jax.tree.leaves(arguments)) < matrices + 45
    assert len(jax.tree.leaves(rig.step.eval_shape(*arguments))) < 35
    assert_trees_close(rig.trainable(), rig.start, rtol=0)


def test_bfloat16_follows_float32_and_survives_constant_images(half):
    rigs = Rig(half, random_head=True), Rig(half | {"train.precision": "float32"}, random_head=True)
    np.testing.assert_allclose(
        *(rig.losses(rig.batches(4), "train_loss") for rig in rigs), rtol=0.03
    )
    for labels in (np.zeros(16, np.int32), np.arange(16, dtype=np.int32) % 3):
        grey = Batch(np.full((16, 16, 16, 3), 128, np.uint8), labels, np.ones(16, bool))
        (report,) = rigs[0].run([rigs[0].devices.split(grey)])
        assert all(np.isfinite(value).all() for value in first_copy(report).totals.values())


def float32_products(text):
    """The left operand's shape in each matrix product that is not bfloat16 x bfloat16."""
    products = re.findall(r"dot_general.*\(tensor<(\S+)>, tensor<(\S+)>\) -> tensor<(\S+)>", text)
    assert len(products) > 30 and all(result.endswith("f32") for *_, result in products)
    return [pair for *pair, _ in products if not all(side.endswith("bf16") for side in pair)]


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", ["vit", "swin"])
def test_the_backbones_products_are_bfloat16_in_both_directions(request, half, platform, kind):
    settings = {"method": "vpt", "model.peft": "lora,adapter", "train.layer_metrics": False}
    settings["model.backbone"] = str(request.getfixturevalue(kind))
    remaining = float32_products(Rig(half | settings).lowered(platform))
    # The patch embedding stays in float32. So does the head: its product and its two gradients.
    patches, *head = remaining
    assert patches[1] == ("192x16xf32" if kind == "vit" else "48x8xf32")
    assert len(head) == 3 and all("3" in re.split("x| ", " ".join(p)) for p in head)


def test_vpt_logs_the_regularisers_without_their_gradients(half):
    counts = {
        name: Rig(half | settings).lowered("cpu").count("dot_general")
        for name, settings in {
            "bare": {"method": "vpt", "train.layer_metrics": False},
            "vpt": {"method": "vpt"},
            "pib": {"method": "pib"},
        }.items()
    }
    assert counts["bare"] < counts["vpt"] < counts["pib"]


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_the_optimiser_against_its_formula(toy_settings, name):
    settings = {"train.weight_decay": 0.1, "train.clip_norm": 2.0, "train.rate_scale.head": 0.5}
    hyper = Rig(toy_settings | settings | {"train.rate_scale.gates": 0}).job.hyper
    rule, rng = optimiser.make_optimiser(name, hyper, 0.2), np.random.default_rng(0)
    weights = dict(zip(("prompts", "head", "gates"), np.float32([1, -2, 3]), strict=True))
    state, expected, first, second = rule.init(weights), np.array([1.0, -2, 3]), 0, 0
    for count in (1, 2, 3):
        gradient = rng.normal(0, 3, 3)
        updates, state = rule.update(
            dict(zip(("prompts", "head", "gates"), np.float32(gradient), strict=True)),
            state,
            weights,
        )
        weights = optax.apply_updates(weights, updates)
        gradient *= min(1, 2 / np.linalg.norm(gradient))
        if name == "sgd":
            move = first = 0.9 * first + gradient + 0.1 * expected
        else:
            first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
            move = first / (1 - 0.9**count) / np.sqrt(second / (1 - 0.999**count)) + 0.1 * expected
        expected = expected - 0.2 * move * [1, 0.5, 0]
    np.testing.assert_allclose(
        [weights[p] for p in ("prompts", "head", "gates")], expected, rtol=1e-4
    )


def test_warm_up_cosine_and_ramp(toy_settings):
    hyper = Rig(toy_settings | {"train.epochs": 10, "train.learning_rate": 1.0}).job.hyper
    steps = np.arange(30)
    cosine = optax.cosine_decay_schedule(1.0, 27)(steps[:27])
    np.testing.assert_allclose(
        optimiser.learning_rate(hyper, steps), [1 / 3, 2 / 3, 1, *cosine], atol=1e-6
    )
    np.testing.assert_allclose(optimiser.ramp(hyper, steps)[:5], [0, 1 / 3, 2 / 3, 1, 1], atol=1e-6)
    instant = hyper._replace(warmup_steps=0, ramp_steps=0, total_steps=1)
    assert optimiser.learning_rate(instant, 0) == optimiser.ramp(instant, 0) == 1


def test_resident_images_give_the_streamed_batches(half):
    streamed, resident = (Rig(half | {"data.resident": mode}).batches(4) for mode in ("off", "on"))
    assert_trees_close(jax.device_get(resident), jax.device_get(streamed), rtol=0)


def test_cached_features_give_the_linear_probes_own_losses(toy_settings):
    settings = toy_settings | {"method": "linear", "data.augment": "none"}
    cached, direct = Rig(settings), Rig(settings)
    batches = cached.batches(5)
    assert batches[0].image.shape == (1, 16, 16)
    pixels = Rig(toy_settings | {"data.augment": "none"}).batches(5)
    np.testing.assert_allclose(cached.losses(batches), direct.losses(pixels), rtol=1e-4)


def test_patch_prompts_are_tokens_that_enter_their_block(toy_settings):
    rig = Rig(toy_settings | {"model.prompt_init": "patches", "model.prompt_layers": 2})
    images = np.stack([np.array(rig.job.feed.source[index][0]) for index in range(48)])
    _, layers = jax.jit(toys.plain_vit)(toys.vit_weights(), np.float32(images / 127.5 - 1), {})
    patches = np.array(layers[0])[:, 1:].reshape(-1, 1, toys.WIDTH)
    distances = np.abs(patches - rig.start["prompts"]["block1"]["tokens"]).max(axis=2)
    assert distances.min(axis=0).max() < 1e-4 and len(set(distances.argmin(axis=0))) == 3


def test_shrunk_prompts_give_the_same_loss(toy_settings):
    settings = toy_settings | {"model.prompt_init": "patches"}
    plain, small, roomy = (
        Rig(settings | {"model.prompt_spread": spread}, random_head=True) for spread in (0, 0.1, 99)
    )
    spreads = [tokens.std() for tokens in jax.tree.leaves(small.start["prompts"])]
    assert np.median(spreads) == pytest.approx(0.1, rel=1e-4)
    assert_trees_close(roomy.start, plain.start, atol=0)
    assert small.losses(small.batches(1)) == pytest.approx(plain.losses(plain.batches(1)), rel=1e-3)


@pytest.mark.parametrize("kind", ["vit", "swin"])
@pytest.mark.parametrize("method", ["bias", "lora", "adapter", "ssf"])
@pytest.mark.heavy
def test_peft_alone_lowers_the_loss_on_real_digits(request, toy_settings, digits, method, kind):
    settings = {"method": method, "model.backbone": str(request.getfixturevalue(kind))}
    settings |= {"train.rate_scale.head": 0, "train.layer_metrics": False, "train.epochs": 1}
    rig = Rig(toy_settings | settings | {"data.augment": "none"}, digits, random_head=True)
    losses = rig.losses(rig.batches(1) * 20)
    assert losses[-1] < 0.9 * losses[0]
    assert set(rig.trainable()) == {"peft", "head"}
    assert_trees_close(rig.trainable()["head"], rig.start["head"], rtol=0)


@pytest.fixture(scope="module")
def digits():
    return open_data(run_config({"data.source": "demo/digits"}))


@pytest.mark.parametrize("task", BENCHMARKS["vtab"])
@pytest.mark.heavy
def test_every_release_setting_gives_the_textbook_loss_and_trains(tmp_path, digits, task):
    weights = toys.vit_weights(depth=1)
    small = {"model.backbone": toys.write_checkpoint(tmp_path, weights), "data.image_size": 16}
    small |= {"train.batch_size": 8, "train.devices": 1, "train.precision": "float32"}
    rig = Rig({"data.source": task, "recipe": "release", **small}, digits, random_head=True)
    (batch,) = rig.batches(1)
    images, labels = np.float32(np.array(batch.image[0]) / 127.5 - 1), np.array(batch.label[0])
    # LoRA, adapters and SSF start as the identity, so the plain ViT stands for all of them.
    tokens, _ = toys.plain_vit(weights, images, {0: rig.start["prompts"]["block0"]["tokens"]})
    pooled = [tokens[:, 0], *[tokens[:, 1:].mean(axis=1)] * rig.config.model.mean_token]
    logits = np.concatenate(pooled, axis=1) @ rig.start["head"]["kernel"]
    targets = optax.smooth_labels(np.eye(10)[labels], rig.config.loss.label_smoothing)
    expected = float(optax.softmax_cross_entropy(logits, targets).mean())
    assert rig.losses([batch]) == [pytest.approx(expected, rel=1e-4)]
    trained = rig.trainable()
    for part in ("prompts", "head", *["peft"] * bool(rig.config.model.peft)):
        assert optax.tree.norm(optax.tree.sub(trained[part], rig.start[part])) > 0, part


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_a_centred_update_is_a_plain_one_on_centred_features(toy_settings, name):
    rng, hyper = np.random.default_rng(0), Rig(toy_settings | {"train.weight_decay": 0}).job.hyper
    features, labels = np.float32(rng.normal(5, 1, (12, 4))), np.arange(12) % 3
    mean, rule = features.mean(axis=0), optimiser.make_optimiser(name, hyper, 0.05)

    def trained_logits(rule, features):
        def logits(weights):
            return features @ weights["head"]["kernel"] + weights["head"]["bias"]

        def loss(weights):
            return optax.softmax_cross_entropy_with_integer_labels(logits(weights), labels).mean()

        weights = {"head": {"kernel": np.zeros((4, 3), "f"), "bias": np.float32([0.5, 0, -1])}}
        state = rule.init(weights)
        for _ in range(5):
            updates, state = rule.update(jax.grad(loss)(weights), state, weights)
            weights = optax.apply_updates(weights, updates)
        return logits(weights)

    ours = trained_logits(optimiser.centred(rule, mean), features)
    np.testing.assert_allclose(ours, trained_logits(rule, features - mean), atol=1e-4)
    assert not np.allclose(ours, trained_logits(rule, features), atol=0.05)


def test_the_head_is_centred_on_the_global_batch(toy_settings):
    def head(**changes):
        rig = Rig(toy_settings | {"train.optimizer": "sgd", "train.centre_head": True} | changes)
        rig.run(rig.batches(2))
        return rig.trainable()["head"]

    one = head()
    toys.assert_trees_close(head(**{"train.devices": 4}), one, atol=1e-5)
    assert not np.allclose(head(**{"train.centre_head": False})["bias"], one["bias"], atol=1e-4)


def test_a_batch_of_one_still_moves_the_head(toy_settings):
    settings = {"train.optimizer": "sgd", "train.centre_head": True, "train.batch_size": 1}
    rig = Rig(toy_settings | settings)
    rig.run(rig.batches(1))
    assert np.abs(rig.trainable()["head"]["kernel"]).max() > 1e-4


def test_with_amx_lora_joins_its_matrices_and_the_gradient_stays(toy_settings, monkeypatch):
    def run(flags):
        monkeypatch.setattr("pib_jax.engine.devices.cpu_info", lambda: {"flags": flags})
        settings = {"model.peft": "lora", "train.precision": "auto", "train.optimizer": "sgd"}
        rig = Rig(toy_settings | settings, random_head=True, random_peft=True)
        rig.run(rig.batches(1))
        moves = jax.tree.map(np.subtract, rig.trainable()["peft"], rig.start["peft"])
        return rig.job.engine.model.tuning.kernels, np.concatenate(jax.tree.leaves(moves), None)

    (plain, exact), (on_amx, rounded) = run("avx2"), run("avx512_bf16 amx_bf16")
    assert on_amx.store_merged and on_amx.fuse_into_matmul and not plain.fuse_into_matmul
    assert np.linalg.norm(rounded - exact) < 0.05 * np.linalg.norm(exact)
