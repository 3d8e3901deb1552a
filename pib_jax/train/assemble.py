"""Turns a resolved config into a model, a step and its numbers, and refuses what does not fit."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from pib_jax.config.build import flatten, nest
from pib_jax.errors import UserError, unknown_choice
from pib_jax.losses import Coefficients, depth_schedule
from pib_jax.losses.terms import REGULARISERS
from pib_jax.models.attention import cudnn_takes
from pib_jax.models.backbone import Backbone
from pib_jax.models.classifier import Classifier
from pib_jax.models.peft import PEFT, Peft
from pib_jax.models.tuning import Architecture, Tuning
from pib_jax.models.vit import ViTSpec
from pib_jax.train.attention_check import cudnn_is_right, fused_shapes
from pib_jax.train.devices import Devices
from pib_jax.train.engine import Engine
from pib_jax.train.gates import GATED
from pib_jax.train.optimiser import Hyper
from pib_jax.train.step import StepSpec, needs_whole_last_block

# A CPU's matrix products slow down by a third once their operands outgrow its cache.
_CPU_CHUNK_PIXELS = 8 * 224**2


def check_early(config: ConfigDict, devices: Devices) -> None:
    """The checks that need neither the data nor the weights."""
    _peft_methods(config)
    for name in config.loss.terms:
        if name not in (*REGULARISERS, "path"):
            raise unknown_choice("loss term", name, [*REGULARISERS, "path"])
    size, count = config.train.batch_size, devices.count
    rule = _gate_rule(config)
    if rule != "published" and not set(GATED) <= set(config.loss.terms):
        raise UserError(f"loss.gate_rule={rule} needs both {' and '.join(GATED)} in loss.terms.")
    if rule == "held_out" and size % (2 * count) and "train.batch_size" not in config.auto:
        raise UserError(
            "loss.gate_rule=held_out halves each device's batch, so train.batch_size must be a "
            f"multiple of {2 * count}, not {size}."
        )
    if size % count and "train.batch_size" not in config.auto:
        lower = max(size // count, 1) * count
        raise UserError(
            f"{count} devices cannot share train.batch_size={size}. Use {lower} or "
            f"{lower + count}, or fewer devices with train.devices."
        )


def check_fit(config: ConfigDict, backbone: Backbone, devices: Devices) -> None:
    """The checks that need the backbone, but not the data. An automatic size needs the data."""
    if "data.image_size" not in config.auto:
        model = build_model(config, backbone, 2, devices)
        build_hyper(config, build_step_spec(config, model), 1)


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
    """With cuDNN's attention only if it gives the right answers on this card."""
    model = build_model(config, backbone, classes, devices)
    if model.tuning.attention == "cudnn" and devices.present:
        shapes = fused_shapes(model, -(-config.train.batch_size // devices.count))
        if not cudnn_is_right(shapes, devices.local[0]):
            model = build_model(without_cudnn(config), backbone, classes, devices)
    return Engine(model, backbone, devices)


def without_cudnn(config: ConfigDict) -> ConfigDict:
    return nest(flatten(config) | {"train.attention": "xla"})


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
    chunk = max(_CPU_CHUNK_PIXELS // config.data.image_size**2, 1) if on_cpu else 0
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
    depth, terms = model.architecture.depth, config.loss.terms
    if terms and not model.tuning.adapts_backbone:
        raise UserError(
            f"loss.terms={','.join(terms)} has nothing to act on: there are no prompts and no "
            "model.peft. For a head alone, use method=linear."
        )
    layers = prompted_layers(config, depth) if model.tuning.adapts_backbone else ()
    monitor = ("compression", "sufficiency") if layers and config.train.layer_metrics else ()
    return StepSpec(
        model=model,
        layers=layers,
        terms=terms,
        monitor=monitor,
        normalise=config.loss.normalization == "mean",
        optimiser=config.train.optimizer,
        whole_last_block=needs_whole_last_block(depth, layers, (*terms, *monitor)),
        gate_rule=_gate_rule(config),
        # A smaller batch can be of one class, and centring then cancels its whole gradient.
        centre_head=config.train.centre_head and config.train.batch_size >= 4,
    )


def build_hyper(config: ConfigDict, spec: StepSpec, total_steps: int) -> Hyper:
    loss, train, number = config.loss, config.train, np.float32

    def by_depth(name: str) -> np.ndarray:
        try:
            return depth_schedule(config[name], len(spec.layers))
        except ValueError as error:
            raise UserError(f"{name} {error}: a constant, a pair, or one per layer.") from None

    strength = number(loss.strength)
    weighted = [name for name in spec.terms if name != "path"]
    coefficients = Coefficients(
        weights={name: strength * by_depth(f"loss.weights.{name}") for name in weighted},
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
