"""Turns a config into the plain records that training takes, and refuses what does not fit."""

import dataclasses
import logging
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from pib_jax.config.build import open_keys
from pib_jax.config.keys import KEYS
from pib_jax.data.dataset import Dataset
from pib_jax.data.transforms import Transform
from pib_jax.engine.attention_check import cudnn_is_right, fused_shapes
from pib_jax.engine.devices import Devices
from pib_jax.engine.loading import Loading
from pib_jax.engine.model import Engine
from pib_jax.errors import UserError, unknown_choice
from pib_jax.evaluation.probe import SEARCHED_C, USUAL_C
from pib_jax.losses import Coefficients, depth_schedule
from pib_jax.losses.terms import OUTPUT_LOSSES, REGULARISERS
from pib_jax.models.attention import cudnn_takes
from pib_jax.models.backbone import Backbone, outline_of
from pib_jax.models.classifier import Classifier
from pib_jax.models.peft import PEFT, Peft
from pib_jax.models.prompt_transform import PROMPT_TRANSFORMS, PromptTransform
from pib_jax.models.tuning import Architecture, Tuning
from pib_jax.models.vit import ViTSpec
from pib_jax.pipeline import choices, cost
from pib_jax.pipeline.request import with_choices
from pib_jax.records.tracking import check_wandb
from pib_jax.train.feed import TrainFeed
from pib_jax.train.initial import Start
from pib_jax.train.loop import Job, Schedule
from pib_jax.train.optimiser import Hyper, layer_rates
from pib_jax.train.step import StepSpec, needs_whole_last_block
from pib_jax.train.study import GATE_LOSSES, GATED

logger = logging.getLogger(__name__)

# A CPU's matrix products slow down by a third once their operands outgrow its cache.
CPU_CHUNK_PIXELS = 8 * 224**2
_MOST_BATCH_PIXELS = 2**30  # 3 GB of images, or a batch of 21,000 at 224 px.
_MOST_STEPS = 2**31 - 1  # The step counter has 32 bits.
_LEAST_CENTRED_BATCH = 4  # A smaller one can be of one class, and centring cancels its gradient.


def check_early(config: ConfigDict, devices: Devices) -> None:
    """The checks that need neither the data nor the weights. An open key passes."""
    check_wandb(config.train.wandb)
    _peft_methods(config)
    _prompt_transform(config)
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
    if size * (config.data.image_size or 0) ** 2 > _MOST_BATCH_PIXELS:
        raise UserError(
            f"A batch may hold {_MOST_BATCH_PIXELS:,} pixels. Lower train.batch_size={size} or "
            f"data.image_size={config.data.image_size}."
        )


def check_fit(config: ConfigDict, backbone: Backbone | None, devices: Devices) -> None:
    """The checks that need no data. `backbone` is None if it has yet to be chosen."""
    if backbone is not None:
        backbone.first(config.model.blocks or 0)
    if not config.data.image_size:
        return
    if backbone is None:
        for name in choices.possible_backbones(config):
            outline_of(name).architecture.check_image_size(config.data.image_size)
        return
    trial = with_choices(config, {name: KEYS[name].default for name in open_keys(config)})
    model = build_model(trial, backbone.first(trial.model.blocks), 2, devices)
    build_hyper(trial, build_step_spec(trial, model), 1)


def build_job(config: ConfigDict, engine: Engine, dataset: Dataset) -> Job:
    split, train = config.data.train_split, config.train
    loading, spec = build_loading(config, engine.devices), build_step_spec(config, engine.model)
    source, balanced = dataset.splits[split], config.data.balanced
    needs_pixels = bool(spec.output_losses or config.data.shift)
    feed = TrainFeed(engine, loading, source, config.seed, balanced, needs_pixels)
    steps = 0 if train.probe_only else cost.steps(config, len(source))
    epochs = math.ceil(steps / feed.steps_per_epoch)
    schedule = Schedule(
        epochs=epochs,
        validated_epochs=epochs if cost.validates_each_epoch(config) else 1,
        keep_best=train.probe_only or train.select == "best",
        save_seconds=train.save_seconds,
        solve_head=train.solve_head and engine.model.adapts_backbone,
    )
    if steps > _MOST_STEPS:
        raise UserError(
            f"train.epochs={train.epochs} makes {steps:,} steps, and the limit is {_MOST_STEPS:,}."
        )
    val = dataset.splits.get("val") if split == "train" else None
    hyper, start = build_hyper(config, spec, steps), build_start(config, spec)
    return Job(engine, loading, feed, val, spec, hyper, start, schedule)


def build_loading(config: ConfigDict, devices: Devices) -> Loading:
    data = config.data
    transform = Transform(data.image_size, data.augment, data.crop_scale, data.pixel_range)
    return Loading(
        transform, config.train.batch_size, devices, data.workers, data.cache_mb, data.resident
    )


def build_start(config: ConfigDict, spec: StepSpec) -> Start:
    probe_c = (USUAL_C,) if config.model.head_init == "probe" else ()
    return Start(
        seed=config.seed,
        gate_logits=(config.loss.gate_init,) * len(spec.layers) if config.loss.routing else None,
        prompts=config.model.prompt_init,
        prompt_spread=config.model.prompt_spread if config.model.prompts == "deep" else 0.0,
        probe_c=SEARCHED_C if config.train.probe_only else probe_c,
        balanced=config.data.balanced,
    )


def prompted_layers(config: ConfigDict, depth: int) -> tuple[int, ...]:
    """The blocks that get prompts and regularisers, from 0."""
    numbers = config.model.prompt_layers or range(1, (config.model.prompt_depth or depth) + 1)
    if max(numbers) > depth:
        key = "prompt_layers" if config.model.prompt_layers else "prompt_depth"
        raise UserError(
            f"model.{key} names block {max(numbers)}, but the backbone has blocks 1 to {depth}."
        )
    return tuple(number - 1 for number in numbers)


def build_engine(config: ConfigDict, backbone: Backbone, classes: int, devices: Devices) -> Engine:
    backbone = backbone.first(config.model.blocks)
    model = build_model(config, backbone, classes, devices)
    return place(model, backbone, devices, config.train.batch_size)


def place(
    model: Classifier,
    backbone: Backbone,
    devices: Devices,
    batch_size: int,
    agreed: Callable[[bool], bool] = bool,
) -> Engine:
    """Keeps cuDNN's attention only if it gives the right answers on this card.

    All hosts must run the same program, so `agreed` may overrule this host's verdict.
    """
    wanted = fused = model.tuning.attention == "cudnn"
    if wanted and devices.present:
        shapes = fused_shapes(model, devices.round_up(batch_size) // devices.count)
        fused = cudnn_is_right(shapes, devices.local[0])
    if agreed(fused) != fused:
        logger.warning("Using XLA's slower attention, because another host does.")
        fused = False
    if wanted and not fused:
        model = dataclasses.replace(
            model, tuning=dataclasses.replace(model.tuning, attention="padded")
        )
    return Engine(model, backbone, devices)


def build_model(
    config: ConfigDict, backbone: Backbone, classes: int, devices: Devices
) -> Classifier:
    settings, architecture = config.model, backbone.architecture
    tuning = Tuning(
        prompt_lengths=_prompt_lengths(config, architecture.depth),
        shallow_length=settings.prompt_length if settings.prompts == "shallow" else 0,
        prompt_dropout=settings.prompt_dropout,
        drop_path=settings.drop_path,
        peft=_peft_methods(config),
        mean_token=settings.mean_token,
        remat=config.train.remat,
        prompt_transform=_prompt_transform(config),
        train_backbone=settings.train_backbone,
        **_hardware_choices(config, architecture, devices),
    )
    # Both raise for a setting that this architecture cannot take.
    architecture.module(tuning)
    architecture.check_image_size(config.data.image_size)
    pixels = backbone.pixel_statistics(settings.pixel_mean, settings.pixel_std)
    return Classifier(architecture, tuning, classes, config.data.image_size, *pixels)


def _hardware_choices(
    config: ConfigDict, architecture: Architecture, devices: Devices
) -> dict[str, Any]:
    """The fields of `Tuning` that depend on the devices. They change only speed and rounding."""
    train, on_cpu = config.train, devices.platform == "cpu"
    rehearsal = on_cpu and train.layout == "gpu"
    accelerated = rehearsal or (not on_cpu and train.layout != "cpu")
    fast = rehearsal or devices.fast_bfloat16
    half = train.precision == "bfloat16" or (train.precision == "auto" and fast)
    chunk = max(CPU_CHUNK_PIXELS // config.data.image_size**2, 1) if on_cpu else 0
    attention = "xla"
    tensor_cores = half and accelerated and (rehearsal or devices.has_cudnn_attention)
    if tensor_cores and isinstance(architecture, ViTSpec):
        wanted = train.attention == "auto" and not (train.deterministic or rehearsal)
        fits = cudnn_takes(architecture.width // architecture.heads)
        attention = "cudnn" if wanted and fits else "padded"
    return {
        "dtype": jnp.bfloat16 if half else jnp.float32,
        "narrow": half and accelerated,
        "attention": attention,
        "chunk": chunk,
        "keep_attention": train.batch_size <= chunk,  # Memory is no concern then.
    }


def build_step_spec(config: ConfigDict, model: Classifier) -> StepSpec:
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
        layers=layers,
        terms=terms,
        monitor=monitor,
        normalise=config.loss.normalization == "mean",
        optimiser=config.train.optimizer,
        whole_last_block=needs_whole_last_block(depth, layers, (*terms, *monitor)),
        gate_loss=GATE_LOSSES[_gate_rule(config)],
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
        shift=np.int32(round(shift * config.data.image_size)) if shift else None,
    )


def _gate_rule(config: ConfigDict) -> str:
    """A method without gates ignores the key, so that one setting serves a whole suite."""
    return str(config.loss.gate_rule) if config.loss.routing else "published"


def _prompt_lengths(config: ConfigDict, depth: int) -> tuple[int, ...]:
    if config.model.prompts != "deep":
        return ()
    layers = prompted_layers(config, depth)
    lengths = config.model.prompt_lengths or (config.model.prompt_length,) * len(layers)
    if len(lengths) != len(layers):
        raise UserError(
            f"model.prompt_lengths has {len(lengths)} values for {len(layers)} prompted layers."
        )
    by_block = dict(zip(layers, lengths, strict=True))
    return tuple(by_block.get(block, 0) for block in range(depth))


def _peft_methods(config: ConfigDict) -> tuple[tuple[str, Peft], ...]:
    for name in config.model.peft:
        if name not in PEFT:
            problem = unknown_choice("PEFT method", name, PEFT)
            raise UserError(f"{problem} If it is your own, pass its file as --extension=FILE.")
    chosen = [name for name in PEFT if name in config.model.peft]
    return tuple((name, PEFT[name](**config.peft.get(name, {}))) for name in chosen)


def _prompt_transform(config: ConfigDict) -> PromptTransform | None:
    """A method without prompts ignores the key, so that one setting serves a whole suite."""
    name = config.model.prompt_transform
    if name and name not in PROMPT_TRANSFORMS:
        problem = unknown_choice("model.prompt_transform", name, PROMPT_TRANSFORMS)
        raise UserError(f"{problem} If it is your own, pass its file as --extension=FILE.")
    wanted = name and cost.prompt_length(config)
    return PROMPT_TRANSFORMS[name](**config.peft.get(name, {})) if wanted else None
