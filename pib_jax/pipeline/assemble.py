"""Turns a config into the plain records that training takes, and refuses what does not fit."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from pib_jax.config.build import with_defaults
from pib_jax.data.dataset import Dataset, Part
from pib_jax.engine.devices import Devices
from pib_jax.engine.model import Engine
from pib_jax.errors import UserError, unknown_choice
from pib_jax.evaluation import leaks
from pib_jax.evaluation.headline import measure_of
from pib_jax.inputs import InputSpec, sides
from pib_jax.losses import Coefficients, depth_schedule
from pib_jax.losses.terms import OUTPUT_LOSSES, REGULARISERS
from pib_jax.methods.study import GATE_RULES, GATED, FixedNormaliser
from pib_jax.models.backbone import Backbone
from pib_jax.models.classifier import Classifier
from pib_jax.pipeline.facts import possible_backbones
from pib_jax.pipeline.model import (
    build_loading,
    build_model,
    own_head,
    peft_methods,
    prompt_transform,
    prompted_layers,
)
from pib_jax.plan import cost
from pib_jax.registry import RULES
from pib_jax.store.tracking import check_wandb
from pib_jax.targets import Criterion, Target
from pib_jax.targets.classification import Classification
from pib_jax.train.feed import TrainFeed
from pib_jax.train.initial import Start
from pib_jax.train.loop import Job, Schedule
from pib_jax.train.optimiser import Hyper, layer_rates
from pib_jax.train.rules import Rules
from pib_jax.train.step import StepSpec, needs_whole_last_block

logger = logging.getLogger(__name__)

_MOST_BATCH_PIXELS = 2**30  # 3 GB of images, or a batch of 21,000 at 224 px.
_MOST_STEPS = 2**31 - 1  # The step counter has 32 bits.
_LEAST_CENTRED_BATCH = 4  # A smaller one can be of one class, and centring cancels its gradient.


def check_early(config: ConfigDict, devices: Devices) -> None:
    """The checks that need neither the data nor the weights. An open key passes."""
    check_wandb(config.train.wandb)
    peft_methods(config)
    prompt_transform(config)
    own_head(config)
    build_rules(config)
    for name in config.loss.terms:
        if name not in (known := [*REGULARISERS, "path", *OUTPUT_LOSSES]):
            raise unknown_choice("loss term", name, known)
    size, count, rule = config.train.batch_size or 0, devices.count, _gate_rule(config)
    if rule != "published" and not set(GATED) <= set(config.loss.terms):
        raise UserError(f"loss.gate_rule={rule} needs both {' and '.join(GATED)} in loss.terms.")
    if rule == "held_out" and size % (2 * count):
        raise UserError(
            "loss.gate_rule=held_out halves each device's batch, so train.batch_size must be a "
            f"multiple of {2 * count}, not {size}."
        )
    if size % count:
        lower = max(size // count, 1) * count
        raise UserError(
            f"{count} devices cannot share train.batch_size={size}. Use {lower} or "
            f"{lower + count}, or fewer devices with train.devices."
        )
    input = InputSpec(config.data.image_size or 0)
    if config.data.augment in ("crop", "rrc") and not input.is_square:
        raise UserError(
            f"data.augment={config.data.augment} crops squares, and data.image_size={input.size} "
            "is not one. Set data.augment to none, flip or d4."
        )
    if size * input.pixels > _MOST_BATCH_PIXELS:
        raise UserError(
            f"A batch may hold {_MOST_BATCH_PIXELS:,} pixels. Lower train.batch_size={size} or "
            f"data.image_size={config.data.image_size}."
        )


def check_fit(config: ConfigDict, backbone: Backbone | None, devices: Devices) -> None:
    """The checks that need no data. `backbone` is None if it has yet to be chosen."""
    if backbone is not None:
        backbone.first(config.model.blocks or 0)
    sizes = config.train.probe_size, config.train.patch_probe, config.data.image_size
    for size in filter(None, sizes):
        for possible in [backbone.spec] if backbone else possible_backbones(config).values():
            possible.check_input(InputSpec(size, config.data.tile_size or 0))
    if backbone is None or not config.data.image_size:
        return
    trial = with_defaults(config)
    model = build_model(trial, backbone.first(trial.model.blocks), 2, devices)
    build_hyper(trial, build_step_spec(trial, model), 1)


def build_job(
    config: ConfigDict,
    engine: Engine,
    dataset: Dataset,
    target: Target[Any],
    rows: np.ndarray | None = None,
) -> Job:
    """`rows` are the training images to learn from, if not all."""
    split, train = config.data.train_split, config.train
    loading = build_loading(config, engine.devices)
    spec = build_step_spec(config, engine.model, type(target))
    source, balanced = dataset.splits[split], config.data.balanced
    source = source if rows is None else Part(source, rows)
    needs_pixels = bool(spec.output_losses or config.data.shift or spec.rules.change_batch)
    if spec.rules.change_the_task and not target.has_classes:
        raise UserError(f"Rules that change the batch or the loss need classes, not {target.name}.")
    truths = target.encoded(target.truths(source))
    feed = TrainFeed(engine, loading, source, config.seed, balanced, needs_pixels, truths)
    if (steps := cost.steps(config, len(source))) > _MOST_STEPS:
        raise UserError(
            f"train.epochs={train.epochs} makes {steps:,} steps, and the limit is {_MOST_STEPS:,}."
        )
    epochs = math.ceil(steps / feed.steps_per_epoch)
    schedule = Schedule(
        epochs=epochs,
        validated_epochs=epochs if cost.validates_each_epoch(config) else 1,
        keep_best=train.select == "best",
        save_seconds=train.save_seconds,
        solve_head=train.solve_head,
    )
    val = dataset.splits.get("val") if split == "train" else None
    hyper, start = build_hyper(config, spec, steps), build_start(config, spec)
    criterion = build_criterion(config, dataset)
    return Job(
        target, engine, loading, feed, val, spec, hyper, start, schedule, balanced, criterion
    )


def build_criterion(config: ConfigDict, dataset: Dataset, learnt: Sequence[int] = ()) -> Criterion:
    """`learnt` is as `Parent` has it. If every validation image leaks, they all have to select."""
    if config.train.select_by == "accuracy":
        return Criterion()
    balanced = measure_of(dataset) == "balanced_accuracy"
    if "val" not in dataset.splits:
        return Criterion(balanced)
    inherited = np.isin(range(dataset.sizes["val"]), learnt)
    counted = leaks.in_own_split(dataset, "val", "train", inherited).counted
    return Criterion(balanced, counted if 0 < counted.mean() < 1 else None)


def build_start(config: ConfigDict, spec: StepSpec) -> Start:
    return Start(
        seed=config.seed,
        gate_logits=(config.loss.gate_init,) * len(spec.layers) if config.loss.routing else None,
        prompts=config.model.prompt_init,
        prompt_spread=config.model.prompt_spread if config.model.prompts == "deep" else 0.0,
        start_prompts=spec.rules.start_prompts,
    )


def build_rules(config: ConfigDict) -> Rules:
    """The user's, and those that `loss.gate_rule` and `loss.normalization` stand for."""
    rules = {name: RULES[name](**config.peft.get(name, {})) for name in config.train.rules}
    if kind := GATE_RULES.get(_gate_rule(config)):
        rules["loss.gate_rule"] = kind()
    if config.loss.normalization == "fixed":
        rules["loss.normalization"] = FixedNormaliser()
    return Rules(tuple(rules.items()))


def build_step_spec(
    config: ConfigDict, model: Classifier, target: type[Target[Any]] = Classification
) -> StepSpec:
    depth = model.architecture.depth
    terms = tuple(name for name in config.loss.terms if name not in OUTPUT_LOSSES)
    if terms and not model.adapts_backbone:
        raise UserError(
            f"loss.terms={','.join(terms)} has nothing to act on: there are no prompts and no "
            "model.peft. For a head alone, use method=linear."
        )
    layers = prompted_layers(config, depth) if model.adapts_backbone else ()
    monitor = ("compression", "sufficiency") if layers and config.train.layer_metrics else ()
    return StepSpec(
        model=model,
        target=target,
        layers=layers,
        terms=terms,
        monitor=monitor,
        normalise=config.loss.normalization == "mean",
        optimiser=config.train.optimizer,
        whole_last_block=needs_whole_last_block(depth, layers, (*terms, *monitor)),
        rules=build_rules(config),
        centre_head=config.train.centre_head and config.train.batch_size >= _LEAST_CENTRED_BATCH,
        output_losses=tuple((n, OUTPUT_LOSSES[n]) for n in config.loss.terms if n not in terms),
    )


def build_hyper(config: ConfigDict, spec: StepSpec, total_steps: int) -> Hyper:
    loss, train, shift, number = config.loss, config.train, config.data.shift, np.float32

    def by_depth(name: str) -> np.ndarray:
        try:
            return depth_schedule(config[name], len(spec.layers))
        except ValueError as error:
            raise UserError(f"{name} {error}: a constant, a pair, or one per layer.") from None

    strength = number(loss.strength)
    weighted = [name for name in spec.terms if name != "path"]
    weights: dict[str, Any] = {name: by_depth(f"loss.weights.{name}") for name in weighted}
    weights |= {name: number(loss.weights[name]) for name, _ in spec.output_losses}
    rates = None
    if layers := spec.model.pretrained_layers():
        rates = layer_rates(spec.model.architecture, layers, train.layer_decay)
    coefficients = Coefficients(
        weights={name: strength * weight for name, weight in weights.items()},
        alpha=by_depth("loss.alpha") if "path" in spec.terms else number(0),
        delta=by_depth("loss.delta") if "path" in spec.terms else number(0),
        path_weight=strength * number(loss.path_weight),
        label_smoothing=number(loss.label_smoothing),
    )
    return Hyper(
        coefficients=coefficients,
        learning_rate=number(train.learning_rate),
        rate_scale={part: number(scale) for part, scale in train.rate_scale.items()},
        weight_decay=number(train.weight_decay),
        momentum=number(train.momentum),
        clip_norm=number(train.clip_norm or np.inf),
        total_steps=np.int32(total_steps),
        warmup_steps=np.int32(round(train.warmup_fraction * total_steps)),
        ramp_steps=np.int32(round(loss.ramp_fraction * total_steps)),
        seed=np.int32(config.seed),
        layer_rates=rates,
        shift=np.int32(np.rint(shift * np.array(sides(config.data.image_size)))) if shift else None,
    )


def _gate_rule(config: ConfigDict) -> str:
    """A method without gates ignores the key, so that one setting serves a whole suite."""
    return str(config.loss.gate_rule) if config.loss.routing else "published"
