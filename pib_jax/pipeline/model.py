"""From a config to a model on the devices."""

import dataclasses
import logging
from collections.abc import Callable

import jax.numpy as jnp
from ml_collections import ConfigDict

from pib_jax.config.build import longest_prompt
from pib_jax.data.loading.transforms import Transform
from pib_jax.engine.attention_check import cudnn_is_right, fused_shapes
from pib_jax.engine.devices import Devices
from pib_jax.engine.loading import Loading
from pib_jax.engine.model import Engine
from pib_jax.engine.runtime import triton_is_off
from pib_jax.errors import UserError
from pib_jax.inputs import InputSpec
from pib_jax.models.backbone import Backbone, BackboneSpec
from pib_jax.models.classifier import Classifier, Head
from pib_jax.models.kernels import Kernels
from pib_jax.models.kernels.attention import cudnn_takes
from pib_jax.models.peft import Peft
from pib_jax.models.prompt_transform import PromptTransform
from pib_jax.models.tuning import Tuning
from pib_jax.models.vit import ViTSpec
from pib_jax.pipeline.machine import nominal_machine
from pib_jax.plan import cost
from pib_jax.registry import HEADS, PEFT, PROMPT_TRANSFORMS

logger = logging.getLogger(__name__)

# A CPU's matrix products slow down by a third once their operands outgrow its cache.
CPU_CHUNK_PIXELS = 8 * 224**2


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
    wanted = fused = model.tuning.kernels.attention == "cudnn"
    if wanted and devices.present:
        shapes = fused_shapes(model, devices.round_up(batch_size) // devices.count)
        fused = cudnn_is_right(shapes, devices.local[0])
    if agreed(fused) != fused:
        logger.warning("Using XLA's slower attention, because another host does.")
        fused = False
    if wanted and not fused:
        model = model.using(dataclasses.replace(model.tuning.kernels, attention="padded"))
    return Engine(model, backbone, devices)


def build_model(
    config: ConfigDict, backbone: Backbone, classes: int, devices: Devices
) -> Classifier:
    settings, architecture = config.model, backbone.architecture
    backbone.spec.check_input(input_spec(config))
    tuning = Tuning(
        prompt_lengths=_prompt_lengths(config, architecture.depth),
        shallow_length=settings.prompt_length if settings.prompts == "shallow" else 0,
        prompt_dropout=settings.prompt_dropout,
        drop_path=settings.drop_path,
        peft=peft_methods(config),
        mean_token=settings.mean_token,
        prompt_transform=prompt_transform(config),
        train_backbone=settings.train_backbone,
        kernels=choose_kernels(config, backbone.spec, devices),
    )
    architecture.module(tuning)  # It raises for a setting that it cannot take.
    pixels = backbone.pixel_statistics(settings.pixel_mean, settings.pixel_std)
    head = own_head(config), settings.patch_head
    return Classifier(architecture, tuning, classes, input_spec(config), *pixels, *head)


def input_spec(config: ConfigDict) -> InputSpec:
    return InputSpec(config.data.image_size, config.data.tile_size or 0)


def choose_kernels(config: ConfigDict, backbone: BackboneSpec, devices: Devices) -> Kernels:
    train, architecture, on_cpu = config.train, backbone.architecture, devices.platform == "cpu"
    rehearsal = on_cpu and train.layout == "gpu"
    accelerated = rehearsal or (not on_cpu and train.layout != "cpu")
    fast = rehearsal or devices.fast_bfloat16
    half = train.precision == "bfloat16" or (train.precision == "auto" and fast)
    chunk = max(CPU_CHUNK_PIXELS // input_spec(config).tile.pixels, 1) if on_cpu else 0
    attention = "xla"
    tensor_cores = half and accelerated and (rehearsal or devices.has_cudnn_attention)
    if tensor_cores and isinstance(architecture, ViTSpec):
        wanted = train.attention == "auto" and not (train.deterministic or rehearsal)
        fits = cudnn_takes(architecture.width // architecture.heads)
        attention = "cudnn" if wanted and fits else "padded"
    # With AMX too, LoRA's passes over the activations cost more than one over the matrices.
    on_amx = half and devices.has_amx and train.layout == "auto" and "lora" in config.model.peft
    fused = on_amx or (half and accelerated)
    return Kernels(
        dtype=jnp.bfloat16 if half else jnp.float32,
        activation_dtype=jnp.bfloat16 if fused else jnp.float32,
        attention=attention,
        keep_attention=train.batch_size * input_spec(config).tile_count <= chunk,  # It is small.
        fuse_into_matmul=fused,
        store_merged=on_amx,
        cublas_epilogues=tensor_cores and not rehearsal and triton_is_off(),
        remat=cost.recomputes(config, backbone, nominal_machine(config, devices)),
        chunk=chunk,
    )


def build_loading(config: ConfigDict, devices: Devices) -> Loading:
    data = config.data
    transform = Transform(input_spec(config), data.augment, data.crop_scale, data.pixel_range)
    return Loading(
        transform, config.train.batch_size, devices, data.workers, data.cache_mb, data.resident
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


def peft_methods(config: ConfigDict) -> tuple[tuple[str, Peft], ...]:
    chosen = {name: PEFT[name](**config.peft.get(name, {})) for name in config.model.peft}
    for name, method in chosen.items():
        if {*method.sites} == {"prompts"} and config.model.prompts != "deep":
            raise UserError(
                f"{name} changes deep prompts, and model.prompts={config.model.prompts}."
            )
    return tuple((name, chosen[name]) for name in PEFT if name in chosen)


def own_head(config: ConfigDict) -> Head | None:
    name = config.model.head_type
    return HEADS[name](**config.peft.get(name, {})) if name else None


def prompt_transform(config: ConfigDict) -> PromptTransform | None:
    """A method without prompts ignores the key, so that one setting serves a whole suite."""
    name = config.model.prompt_transform
    kind = PROMPT_TRANSFORMS[name] if name else None
    return kind(**config.peft.get(name, {})) if kind and longest_prompt(config) else None
