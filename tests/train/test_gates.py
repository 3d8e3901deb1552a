"""The rules for the gates, and the fixed normaliser."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toys
from rig import Rig

from pib_jax.losses import Coefficients, Losses, objective
from pib_jax.main import main
from pib_jax.methods import study
from pib_jax.structs import Batch, GateStep
from pib_jax.train import untuned


def descend(loss, logits):
    rule = optax.adam(optax.cosine_decay_schedule(0.3, 300))

    def step(carry, _):
        updates, state = rule.update(jax.grad(loss)(carry[0]), carry[1])
        return (carry[0] + updates, state), None

    return jax.nn.sigmoid(jax.lax.scan(step, (logits, rule.init(logits)), length=300)[0][0])


@pytest.fixture(scope="module")
def layers():
    rng = np.random.default_rng(0)
    labels = np.arange(12) % 3
    states = [
        (rng.normal(shift, 1, (12, 5, 8)), rng.normal(0, 1, (12, 8)) + apart * labels[:, None])
        for shift, apart in ((0, 0.2), (1, 1), (3, 0.5))
    ]
    return np.zeros((12, 3)), labels, states, Coefficients.create(3)


def test_published_gates_switch_off_the_larger_penalty(layers):
    raw, weights = objective(*layers).raw, layers[3].weights
    c, s = (weights[name] * raw[name] / raw[name].mean() for name in study.GATED)
    found = descend(lambda a: objective(*layers, gate_logits=a).total, jnp.zeros(3))
    assert set(np.asarray(c < s)) == {True, False}
    np.testing.assert_allclose(found, c < s, atol=0.01)


def test_relative_gates_settle_between_the_ends():
    raw = {"compression": jnp.array([1.0, 2, 3]), "sufficiency": jnp.array([300.0, 200, 100])}
    rule = study.RelativeGates()
    found = descend(
        lambda a: rule.gate_loss(GateStep({"gates": a}, None, raw, *[None] * 4)), jnp.zeros(3)
    )
    np.testing.assert_allclose(found, [0.25, 0.5, 0.75], atol=1e-3)


def test_held_out_gates_follow_the_gradient_through_a_real_step():
    rng = np.random.default_rng(1)
    batch = Batch(np.float32(rng.normal(size=(8, 4))), np.float32(rng.normal(size=8)), np.ones(8))
    start = {"prompts": jnp.array(rng.normal(size=4)), "gates": jnp.array([0.3, -0.5])}
    weights = {"compression": np.float32([1, 2]), "sufficiency": np.float32([3, 1])}
    divisors = {"compression": 2.0, "sufficiency": 0.5}

    def losses_of(trainable, half):
        out = half.image @ trainable["prompts"]
        c = jnp.stack([(out**2).mean(), jnp.sin(out).mean()])
        raw = {"compression": c, "sufficiency": jnp.stack([jnp.tanh(out).mean(), out.var()])}
        return Losses(0, ((out - half.label) ** 2).mean(), 0, 0, raw, None)

    def after_a_step(logits):
        def penalty(prompts):
            raw = losses_of({"prompts": prompts}, Batch(*(x[0::2] for x in batch))).raw
            c, s = (weights[name] * raw[name] / divisors[name] for name in study.GATED)
            return (jax.nn.sigmoid(logits) * c + jax.nn.sigmoid(-logits) * s).sum()

        moved = start["prompts"] - 1e-4 * jax.grad(penalty)(start["prompts"])
        return losses_of({"prompts": moved}, Batch(*(x[1::2] for x in batch))).task

    def ours(trainable):
        step = GateStep(trainable, batch, None, losses_of, weights, divisors, lambda same: same)
        return study.HeldOutGates().gate_loss(step)

    found, exact = jax.grad(ours)(start), jax.grad(after_a_step)(start["gates"])
    ours_unit, exact_unit = (g / np.linalg.norm(g) for g in (found["gates"], exact))
    np.testing.assert_allclose(ours_unit, exact_unit, atol=5e-3)
    assert not found["prompts"].any()


@pytest.mark.parametrize("rule", ["relative", "held_out"])
@pytest.mark.heavy
def test_a_rule_moves_only_the_gates_and_alike_on_any_devices(toy_settings, rule):
    def after(steps, **changes):
        settings = toy_settings | {"train.optimizer": "sgd", "loss.ramp_fraction": 0} | changes
        rig = Rig(settings, random_head=True)
        rig.run(rig.batches(steps))
        return rig.trainable()

    published, ruled = after(1), after(1, **{"loss.gate_rule": rule})
    toys.assert_trees_close(ruled["prompts"], published["prompts"], atol=1e-6)
    assert ruled["gates"].all() and not np.allclose(ruled["gates"], published["gates"], rtol=0.1)
    shared = after(1, **{"loss.gate_rule": rule, "train.devices": 4})
    np.testing.assert_allclose(shared["gates"], ruled["gates"], rtol=0.02, atol=1e-8)


def test_fixed_divisors_let_a_penalty_fade(layers):
    divisors = {"compression": 2.0, "sufficiency": 8.0}
    losses = objective(*layers, terms=study.GATED, divisors=divisors)
    expected = sum(layers[3].weights[n] @ losses.raw[n] / divisors[n] for n in study.GATED)
    np.testing.assert_allclose(losses.regulariser, expected, rtol=1e-6)


def test_fixed_divisors_are_the_bare_backbones_means(toy_settings):
    job = Rig(toy_settings | {"loss.normalization": "fixed"}).job
    bare, head = job.engine.bare()
    raws = []
    for batch in job.feed.batches(head, 0, 4):
        pixels, labels = np.asarray(batch.image)[0], np.asarray(batch.label)[0]
        output = jax.jit(bare.model.apply)(bare.frozen, head, pixels)
        raws.append(objective(output.logits, labels, output.layers, Coefficients.create(2)).raw)
    spec = dataclasses.replace(job.spec, terms=("path",))
    for name, found in untuned.divisors(spec, job.hyper, job.engine, job.feed).items():
        assert found == pytest.approx(np.mean([raw[name] for raw in raws]), rel=1e-4)


def test_a_run_with_the_fixed_normaliser_resumes_exactly(toy_settings, tmp_path, monkeypatch):
    settings = toy_settings | {"loss.normalization": "fixed", "train.select": "last"}
    assert main(toys.flags(settings, tmp_path / "whole")) == 0

    def stop_after_one(row, *_):
        if row["epoch"] == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("pib_jax.train.loop._announce", stop_after_one)
        assert main(toys.flags(settings, tmp_path / "parts")) != 0
    assert main(toys.flags(settings, tmp_path / "parts")) == 0
    assert toys.result(tmp_path / "parts")["resumed_from_step"] == 3
    assert toys.history(tmp_path / "parts") == toys.history(tmp_path / "whole")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss.gate_rule": "relative", "loss.terms": "compression"}, "needs both"),
        ({"loss.gate_rule": "held_out", "train.batch_size": 15}, "multiple of 2"),
    ],
)
def test_a_rule_that_cannot_work_is_refused(toy_settings, tmp_path, refused, changes, message):
    assert message in refused(*toys.flags(toy_settings | changes, tmp_path / "run"))
