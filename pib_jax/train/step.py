"""The pmapped training step: one forward pass, every layer's losses, one update."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from pib_jax.engine.devices import AXIS, Devices
from pib_jax.engine.model import Engine
from pib_jax.losses import Losses, objective
from pib_jax.models.classifier import Classifier
from pib_jax.structs import Batch, ForwardPass, GateStep, Output, TrainState, Tree
from pib_jax.targets import Target
from pib_jax.train import crops, optimiser, stacks
from pib_jax.train.metrics import StepMeans
from pib_jax.train.optimiser import Hyper
from pib_jax.train.rules import Rules
from pib_jax.train.stacks import Stacks

_FIRST_PASS_SALT = 2**30  # Far above the numbers that the blocks fold into the same keys.
_SHIFT_SALT, _TASK_SALT = _FIRST_PASS_SALT - 1, _FIRST_PASS_SALT - 2


@dataclasses.dataclass(frozen=True)
class StepSpec:
    """What a compiled step depends on. The numbers of a search are in `Hyper` instead."""

    model: Classifier
    target: type[Target[Any]]
    layers: tuple[int, ...]  # The blocks that the regularisers read, from 0.
    terms: tuple[str, ...]
    monitor: tuple[str, ...]
    normalise: bool
    optimiser: str
    whole_last_block: bool  # False computes only its class token.
    rules: Rules = Rules()  # noqa: RUF009 (it is frozen)
    centre_head: bool = False
    output_losses: tuple[tuple[str, Callable[[ForwardPass], Any]], ...] = ()  # By name.


def needs_whole_last_block(depth: int, layers: Sequence[int], measured: Sequence[str]) -> bool:
    return depth - 1 in layers and any(name != "sufficiency" for name in measured)


def batch_losses(
    spec: StepSpec, frozen: Tree, trainable: Tree, hyper: Hyper, step: Any, batch: Batch
) -> tuple[Losses, Output]:
    """The losses of the global batch and this device's outputs. Runs under `pmap`."""
    key = jax.random.fold_in(jax.random.key(hyper.seed), step)
    places = jax.lax.axis_index(AXIS) * len(batch.label) + jnp.arange(len(batch.label))
    rng_keys = jax.vmap(jax.random.fold_in, in_axes=(None, 0))(key, places)
    if hyper.shift is not None:
        keys = jax.vmap(jax.random.fold_in, in_axes=(0, None))(rng_keys, _SHIFT_SALT)
        batch = batch._replace(image=crops.shifted(batch.image, keys, hyper.shift))
    task_loss = spec.target.loss
    if spec.rules.change_the_task:
        task_key = jax.random.fold_in(key, _TASK_SALT)
        batch, task_loss = spec.rules.task(task_key, batch, places, spec.model.classes, hyper)
    output = spec.model.apply(frozen, trainable, batch.image, rng_keys, not spec.whole_last_block)
    gate_logits = trainable.get("gates")
    if spec.rules.gate_loss:
        gate_logits = jax.lax.stop_gradient(gate_logits)
    losses = objective(
        output.logits,
        batch.label,
        [output.layers[index] for index in spec.layers],
        hyper.coefficients,
        gate_logits=gate_logits,
        ramp=optimiser.ramp(hyper, step),
        terms=spec.terms,
        monitor=spec.monitor,
        normalise=spec.normalise,
        divisors=hyper.divisors,
        axis_name=AXIS,
        task_loss=task_loss,
        likeness=spec.target.likeness,
        gram_dtype=spec.model.tuning.dtype,
    )
    passes = itertools.count(_FIRST_PASS_SALT)

    def again(images: jax.Array | None = None, training: bool = True) -> Output:
        keys = jax.vmap(jax.random.fold_in, in_axes=(0, None))(rng_keys, next(passes))
        images = batch.image if images is None else images
        more = spec.model.apply(frozen, trainable, images, keys if training else None, True)
        return more._replace(layers=())

    seen = ForwardPass(output.logits, output.features, batch.label, batch.image, again)
    for name, loss in spec.output_losses:
        value = jax.lax.pmean(jnp.mean(loss(seen), dtype=jnp.float32), AXIS)
        weighted = hyper.coefficients.weights[name] * value
        losses = losses._replace(
            total=losses.total + optimiser.ramp(hyper, step) * weighted,
            regulariser=losses.regulariser + weighted,
            raw=losses.raw | {name: value},
        )
    return losses, output._replace(layers=())


def _gate_loss(
    spec: StepSpec, frozen: Tree, trainable: Tree, hyper: Hyper, step: Any, batch: Batch, raw: Tree
) -> Any:
    if not (spec.rules.gate_loss and "gates" in trainable):
        return 0.0

    def losses_of(weights: Tree, images: Batch) -> Losses:
        return batch_losses(spec, frozen, weights, hyper, step, images)[0]

    divisors = hyper.divisors or (None if spec.normalise else dict.fromkeys(raw, 1.0))
    terms = hyper.coefficients.weights, divisors
    mean = functools.partial(jax.lax.pmean, axis_name=AXIS)
    return spec.rules.gate_loss(GateStep(trainable, batch, raw, losses_of, *terms, mean))


def _update_rule(
    spec: StepSpec, hyper: Hyper, rate: Any, step: Any, mean_feature: Any = None
) -> optax.GradientTransformation:
    rule = optimiser.make_optimiser(spec.rules.optimiser or spec.optimiser, hyper, rate)
    if mean_feature is not None:
        rule = optimiser.centred(rule, mean_feature)
    return optimiser.averaged(rule, spec.rules.average, step) if spec.rules.average else rule


def model_weights(spec: StepSpec, state: TrainState) -> Tree:
    """Those that are validated and kept."""
    return state.opt_state["average"] if spec.rules.average else state.trainable


@functools.lru_cache(maxsize=8)
def make_train_step(spec: StepSpec, devices: Devices) -> Any:
    """`(state, constants, batch) -> (state, report)`.

    `state` is from `send_state`, and is donated. `batch` is split over the devices.
    """

    def train_step(
        state: TrainState, constants: Stacks, batch: Batch
    ) -> tuple[TrainState, StepMeans]:
        frozen, hyper = constants.plain()

        def total(trainable: Tree) -> tuple[jax.Array, tuple[Losses, Output]]:
            losses, output = batch_losses(spec, frozen, trainable, hyper, state.step, batch)
            own = _gate_loss(spec, frozen, trainable, hyper, state.step, batch, losses.raw)
            return losses.total + own, (losses, output)

        gradients, (losses, output) = jax.grad(total, has_aux=True)(stacks.plain(state.trainable))
        gradients = jax.lax.pmean(stacks.stacked(gradients, jnp.stack), AXIS)
        rate = optimiser.learning_rate(hyper, state.step, spec.rules.schedule)
        mean = jax.lax.pmean(output.features.mean(axis=0), AXIS) if spec.centre_head else None
        rule = _update_rule(spec, hyper, rate, state.step, mean)
        updates, opt_state = rule.update(gradients, state.opt_state, state.trainable)
        trainable = optax.apply_updates(state.trainable, updates)
        metrics = jax.lax.pmean(spec.target.batch_metrics(output.logits, batch.label), AXIS)
        report = StepMeans.from_model_output(
            train_loss=losses.total,
            task_loss=losses.task,
            regulariser_loss=losses.regulariser,
            path_loss=losses.path,
            learning_rate=rate,
            gradient_norm=optax.tree.norm(gradients),
            weight_norm=optax.tree.norm(trainable),
            **metrics,
            **losses.raw,
        )
        return TrainState(state.step + 1, trainable, opt_state), report

    return devices.pmap(train_step, in_axes=(0, None, 0), donated=(0,))


def initial_state(spec: StepSpec, hyper: Hyper, trainable: Tree) -> TrainState:
    """In NumPy, as a checkpoint holds it."""
    begin = functools.partial(_stacked_start, spec, hyper)
    if spec.rules.optimiser or spec.rules.average:
        opt_state = jax.device_get(jax.jit(begin)(trainable).opt_state)
    else:  # Our own optimisers start from zeros, which spares a compilation.
        shapes = jax.eval_shape(begin, trainable).opt_state
        opt_state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    return TrainState(np.int32(0), trainable, stacks.plain(opt_state))


def send_state(spec: StepSpec, hyper: Hyper, state: TrainState, devices: Devices) -> TrainState:
    """Stacked and replicated, as the step takes it. `stacks.plain` undoes the stacking."""
    like = jax.eval_shape(functools.partial(_stacked_start, spec, hyper), state.trainable)
    return devices.replicate(stacks.stacked_like(like, state, np.stack))


def send_constants(engine: Engine, hyper: Hyper) -> Stacks:
    """The frozen weights and the settings. The matrices are those that the engine has placed."""
    layout = Stacks.of((engine.params, hyper), np.stack, most_axes=1)
    matrices = [leaf for leaf in jax.tree.leaves(engine.frozen) if leaf.ndim > 1]
    return dataclasses.replace(layout, arrays=engine.devices.place(layout.arrays), others=matrices)


def _stacked_start(spec: StepSpec, hyper: Hyper, trainable: Tree) -> TrainState:
    weights = stacks.stacked(trainable, jnp.stack)
    return TrainState(0, weights, _update_rule(spec, hyper, 0.0, 0).init(weights))
