"""What timm's and Hugging Face's checkpoints share, for ViT and Swin alike."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from pib_jax.errors import UserError
from pib_jax.models.attention import QKV, split_qkv
from pib_jax.models.tuning import Architecture
from pib_jax.models.weights.checkpoint import CheckpointFiles, Tensors
from pib_jax.models.weights.families import ACTIVATIONS, BlockNames, PixelStatistics
from pib_jax.structs import Tree

NOT_BACKBONE = (
    r"(^|\.)(head|classifier|pooler|pre_logits|predictor|momentum_encoder|decoder\w*|mask_token"
    r"|relative_position_index|attn_mask|position_ids|text_model|\w+_projection"
    r"|logit_\w+)(\.|$)"
)


class Imported(NamedTuple):
    architecture: Architecture
    params: Tree
    pixels: PixelStatistics | None  # None where the checkpoint does not say.
    guesses: Mapping[str, str] = {}  # As in `Backbone`.


def read_block(
    tensors: Tensors, at: str, names: BlockNames, widths: tuple[int, int], config: Mapping[str, Any]
) -> Tree:
    """`widths` are those of the block and of its MLP."""
    width, mlp_width = widths
    qkv_width = 3 * width // len(names.qkv)
    fc1_width = mlp_width * (1 + names.gated) // len(names.fc1)

    def biased(part: str) -> bool:
        return bool(config.get(f"{part}_bias", True))

    qkv = [  # One fused layer, or three.
        tensors.linear(at + name, width, qkv_width, biased("qkv") and biased(part))
        for name, part in zip(names.qkv, QKV, strict=False)
    ]
    fc1 = [tensors.linear(at + name, width, fc1_width, biased("mlp")) for name in names.fc1]
    return {
        "norm1": tensors.norm(at + names.norm1, width),
        **(split_qkv(*qkv) if len(qkv) == 1 else dict(zip(QKV, qkv, strict=True))),
        "proj": tensors.linear(at + names.proj, width, width, biased("proj")),
        "norm2": tensors.norm(at + names.norm2, width),
        "fc1": {key: np.concatenate([part[key] for part in fc1], axis=-1) for key in fc1[0]},
        "fc2": tensors.linear(at + names.fc2, mlp_width, width, biased("mlp")),
    }


def settings(files: CheckpointFiles) -> dict[str, Any]:
    """The architecture's arguments: timm nests them, and Hugging Face does not."""
    return (
        (files.config.get("model_args") or {}) if "architecture" in files.config else files.config
    )


def timm_pooling(files: CheckpointFiles) -> str:
    """Empty where no config of timm's states it."""
    return str(settings(files).get("global_pool") or files.config.get("global_pool") or "")


def gelu_form(files: CheckpointFiles) -> str:
    name = settings(files).get("hidden_act") or settings(files).get("act_layer") or "gelu"
    quick = "quickgelu" in files.config.get("architecture", "")
    if quick or "gelu" not in ACTIVATIONS.get(name, ()):
        raise UserError(f"{files.weights[0]} uses an activation other than GELU.")
    return ACTIVATIONS[name]["gelu"]


def with_pixel_statistics(
    imported: Imported, files: CheckpointFiles, usual: PixelStatistics | None
) -> Imported:
    """From the checkpoint's configs, or else the `usual` ones of its family."""
    if (stated := _stated_statistics(files)) or not usual:
        return imported._replace(pixels=stated)
    usual = _rescaled(usual, files)
    guess = (
        f"{files.weights[0]} states no pixel statistics, so those of its layout's family are "
        f"assumed: mean {usual[0]}, std {usual[1]}. model.pixel_mean and model.pixel_std override "
        "them."
    )
    return imported._replace(pixels=usual, guesses={**imported.guesses, "model.pixel_std": guess})


def _stated_statistics(files: CheckpointFiles) -> PixelStatistics | None:
    stated = files.config.get("pretrained_cfg", files.config)
    if "mean" in stated and "std" in stated:
        return _channels(stated["mean"]), _channels(stated["std"])
    if files.preprocessor.get("do_normalize") is False:
        return _rescaled((_channels(0), _channels(1)), files)
    if "image_mean" in files.preprocessor and "image_std" in files.preprocessor:
        stated = files.preprocessor
        return _rescaled((_channels(stated["image_mean"]), _channels(stated["image_std"])), files)
    return None


def _rescaled(statistics: PixelStatistics, files: CheckpointFiles) -> PixelStatistics:
    """From the units of a Hugging Face preprocessor to those of pixels in 0 to 1."""
    stated = files.preprocessor
    factor = stated.get("rescale_factor") or 1 / 255
    white = 255 if stated.get("do_rescale") is False else round(255 * factor, 9)
    mean, std = (tuple(value / white for value in values) for values in statistics)
    return mean, std


def _channels(values: float | list[float]) -> tuple[float, ...]:
    return tuple(map(float, values if isinstance(values, list) else [values] * 3))
