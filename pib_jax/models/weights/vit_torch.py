"""ViT checkpoints with PyTorch names: timm, official MAE, MoCo v3 and DINOv2, and Hugging Face."""

import math
from typing import NamedTuple

import numpy as np

from pib_jax.errors import UserError
from pib_jax.models.vit import ViTSpec
from pib_jax.models.weights import torch_layouts as shared
from pib_jax.models.weights.checkpoint import CheckpointFiles, Tensors
from pib_jax.models.weights.torch_layouts import BlockNames, Imported
from pib_jax.structs import Tree


class _Names(NamedTuple):
    class_token: str
    positions: str
    patches: str
    blocks: str
    norm: str
    block: BlockNames


_TIMM = _Names(
    "cls_token", "pos_embed", "patch_embed.proj", "blocks.{}.", "norm", shared.TIMM_BLOCK
)
_HUGGING_FACE = _Names(
    "embeddings.cls_token",
    "embeddings.position_embeddings",
    "embeddings.patch_embeddings.projection",
    "encoder.layer.{}.",
    "layernorm",
    shared.hugging_face_block("attention"),
)
_HUGGING_FACE_DINOV2 = _HUGGING_FACE._replace(
    block=shared.TIMM_BLOCK._replace(
        qkv=_HUGGING_FACE.block.qkv,
        proj=_HUGGING_FACE.block.proj,
        scales=("layer_scale1.lambda1", "layer_scale2.lambda1"),
    )
)
# The number of heads leaves no trace in PyTorch weights.
_HEADS_BY_NAME = {"tiny": 3, "small": 6, "medium": 8, "base": 12, "large": 16, "huge": 16}
_HEADS_BY_WIDTH = {1280: 16}  # Otherwise a head is 64 wide.


def from_timm(tensors: Tensors, files: CheckpointFiles, heads: int) -> Imported:
    width = tensors.shape(_TIMM.class_token, 3)[-1]
    moco = tensors.prefix.startswith("state_dict.module.")
    mae = tensors.prefix == "model." and files.weights[0].suffix == ".pth"
    dinov2 = "mask_token" in tensors and "blocks.0.ls1.gamma" in tensors
    guesses = {}
    if "architecture" in files.config:
        size = [word for word in files.config["architecture"].split("_") if word in _HEADS_BY_NAME]
        usual_heads = _HEADS_BY_NAME[size[0]] if size else 0
    else:
        usual_heads = _HEADS_BY_WIDTH.get(width, 0 if width % 64 else width // 64)
        # MoCo v3's small ViT has twelve heads. Its fixed position table gives it away.
        if moco and width == 384 and not tensors.peek(_TIMM.positions, 3)[0, 0].any():
            usual_heads = 12
        if usual_heads and not heads:
            guesses["model.heads"] = (
                f"{tensors.path} does not state its attention heads, so {usual_heads} are assumed "
                "(model.heads)."
            )
    settings = shared.settings(files)
    heads = heads or settings.get("num_heads") or usual_heads
    spec, params = _read(tensors, files, _TIMM, heads, 1e-6, settings.get("depth"))
    usual = shared.IMAGENET if moco or mae or dinov2 else None
    return shared.with_pixel_statistics(Imported(spec, params, None, guesses), files, usual)


def from_hugging_face(tensors: Tensors, files: CheckpointFiles, heads: int) -> Imported:
    config = files.config
    kind = config.get("model_type")
    if kind not in ("vit", "vit_mae", "vit_msn", "dinov2"):
        problem = f"is a {kind!r} model" if kind else "has no Hugging Face config.json beside it"
        raise UserError(f"{files.weights[0]} {problem}; expected ViT, MAE or DINOv2.")
    if config.get("use_swiglu_ffn"):
        raise UserError(f"{files.weights[0]} has SwiGLU blocks. DINOv2 works from small to large.")
    spec, params = _read(
        tensors,
        files,
        _HUGGING_FACE_DINOV2 if kind == "dinov2" else _HUGGING_FACE,
        heads or config.get("num_attention_heads", 12),
        config.get("layer_norm_eps", 1e-12 if kind in ("vit", "vit_mae") else 1e-6),
        config.get("num_hidden_layers"),
    )
    usual = shared.SYMMETRIC if kind == "vit" else shared.IMAGENET
    return shared.with_pixel_statistics(Imported(spec, params, None), files, usual)


def _read(
    tensors: Tensors,
    files: CheckpointFiles,
    names: _Names,
    heads: int,
    eps: float,
    depth: int | None,
) -> tuple[ViTSpec, Tree]:
    width, _, patch, _ = tensors.shape(f"{names.patches}.weight", 4)
    if not heads or width % heads:
        raise UserError(
            f"{tensors.path} does not say how its width of {width} is split into attention heads. "
            "Set model.heads."
        )
    first = names.blocks.format(0)
    spec = ViTSpec(
        width=width,
        depth=depth or tensors.count(names.blocks),
        heads=heads,
        mlp_width=tensors.shape(f"{first}{names.block.fc1}.weight", 2)[0],
        patch=patch,
        eps=eps,
        gelu=shared.gelu_form(files),
        layer_scale=any(first + name in tensors for name in names.block.scales),
    )
    settings = shared.settings(files)
    params = {
        "patch_embed": tensors.patches(names.patches, patch, width),
        "class_token": tensors.take(names.class_token, 1, 1, width)[0, 0],
        "positions": read_positions(tensors, names.positions, width),
        "norm": tensors.norm(names.norm, width),
    }
    for index in range(spec.depth):
        at = names.blocks.format(index)
        block = shared.read_block(
            tensors, at, names.block, width, spec.mlp_width, settings.get("qkv_bias", True)
        )
        for number, name in enumerate(names.block.scales if spec.layer_scale else (), start=1):
            block[f"scale{number}"] = tensors.take(at + name, width)
        params[f"block{index}"] = block
    tensors.finish(shared.NOT_BACKBONE)
    return spec, params


def read_positions(tensors: Tensors, name: str, width: int) -> np.ndarray:
    rows = tensors.shape(name, 3)[1]
    if rows < 2 or math.isqrt(rows - 1) ** 2 != rows - 1:
        raise tensors.misshapen(
            name, "a row for the class token and for each cell of a square grid"
        )
    return tensors.take(name, 1, rows, width)[0]
