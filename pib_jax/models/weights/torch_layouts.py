"""What timm's and Hugging Face's checkpoints share, for ViT and Swin alike."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pib_jax.errors import UserError
from pib_jax.models.tuning import Architecture
from pib_jax.models.weights.checkpoint import CheckpointFiles, Tensors
from pib_jax.structs import Tree

PixelStatistics = tuple[tuple[float, ...], tuple[float, ...]]
IMAGENET: PixelStatistics = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
SYMMETRIC: PixelStatistics = ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))

NOT_BACKBONE = (
    r"(^|\.)(head|classifier|pooler|pre_logits|predictor|momentum_encoder|decoder\w*|mask_token"
    r"|relative_position_index|attn_mask)(\.|$)"
)
_GELU_FORMS = {
    "gelu": "exact",
    "gelu_python": "exact",
    "gelu_tanh": "tanh",
    "gelu_new": "tanh",
    "gelu_pytorch_tanh": "tanh",
}


class Imported(NamedTuple):
    architecture: Architecture
    params: Tree
    pixels: PixelStatistics | None  # None where the checkpoint does not say.
    guesses: Mapping[str, str] = {}  # As in `Backbone`.


class BlockNames(NamedTuple):
    norm1: str
    qkv: tuple[str, ...]
    proj: str
    norm2: str
    fc1: str
    fc2: str
    scales: tuple[str, ...] = ()


TIMM_BLOCK = BlockNames(
    "norm1", ("attn.qkv",), "attn.proj", "norm2", "mlp.fc1", "mlp.fc2", ("ls1.gamma", "ls2.gamma")
)


def hugging_face_block(attention: str) -> BlockNames:
    return BlockNames(
        "layernorm_before",
        tuple(f"attention.{attention}.{part}" for part in ("query", "key", "value")),
        "attention.output.dense",
        "layernorm_after",
        "intermediate.dense",
        "output.dense",
    )


def read_block(
    tensors: Tensors, at: str, names: BlockNames, width: int, mlp_width: int, qkv_bias: bool
) -> Tree:
    return {
        "norm1": tensors.norm(at + names.norm1, width),
        **tensors.attention(tuple(at + name for name in names.qkv), width, qkv_bias),
        "proj": tensors.linear(at + names.proj, width, width),
        "norm2": tensors.norm(at + names.norm2, width),
        "fc1": tensors.linear(at + names.fc1, width, mlp_width),
        "fc2": tensors.linear(at + names.fc2, mlp_width, width),
    }


def settings(files: CheckpointFiles) -> dict[str, Any]:
    """The architecture's arguments: timm nests them, and Hugging Face does not."""
    return files.config.get("model_args", {}) if "architecture" in files.config else files.config


def gelu_form(files: CheckpointFiles) -> str:
    name = settings(files).get("hidden_act") or settings(files).get("act_layer") or "gelu"
    if name not in _GELU_FORMS or "quickgelu" in files.config.get("architecture", ""):
        raise UserError(f"{files.weights[0]} uses an activation other than GELU.")
    return _GELU_FORMS[name]


def with_pixel_statistics(
    imported: Imported, files: CheckpointFiles, usual: PixelStatistics | None
) -> Imported:
    """From the checkpoint's configs, or else the `usual` ones of its family."""
    if (stated := _stated_statistics(files)) or not usual:
        return imported._replace(pixels=stated)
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
        return _channels(0), _channels(1)
    if "image_mean" in files.preprocessor and "image_std" in files.preprocessor:
        stated = files.preprocessor
        return _channels(stated["image_mean"]), _channels(stated["image_std"])
    return None


def _channels(values: float | list[float]) -> tuple[float, ...]:
    return tuple(map(float, values if isinstance(values, list) else [values] * 3))
