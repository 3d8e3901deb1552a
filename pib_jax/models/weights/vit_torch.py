"""ViT checkpoints with PyTorch names: timm, official MAE, MoCo v3 and DINOv2, and Hugging Face."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from pib_jax.errors import UserError
from pib_jax.models.attention import split_qkv
from pib_jax.models.vit import ViTSpec
from pib_jax.models.weights import families
from pib_jax.models.weights import torch_layouts as shared
from pib_jax.models.weights.checkpoint import CheckpointFiles, Tensors
from pib_jax.models.weights.families import TIMM, Names
from pib_jax.models.weights.torch_layouts import Imported
from pib_jax.structs import Tree

# The number of heads leaves no trace in PyTorch weights.
_HEADS_BY_NAME = {"tiny": 3, "small": 6, "medium": 8, "base": 12, "large": 16, "huge": 16}
_HEADS_BY_WIDTH = {1280: 16}  # Otherwise a head is 64 wide.


def from_timm(tensors: Tensors, files: CheckpointFiles, heads: int) -> Imported:
    width = tensors.shape(TIMM.class_token, 3)[-1]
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
        if moco and width == 384 and not tensors.peek(TIMM.positions, 3)[0, 0].any():
            usual_heads = 12
        if usual_heads and not heads:
            guesses["model.heads"] = (
                f"{tensors.path} does not state its attention heads, so {usual_heads} are assumed "
                "(model.heads)."
            )
    settings = shared.settings(files)
    heads = heads or settings.get("num_heads") or usual_heads
    fields = {"heads": heads, "depth": settings.get("depth"), "gelu": shared.gelu_form(files)}
    names = TIMM
    if "fc_norm.weight" in tensors:
        if shared.timm_pooling(files) != "token":
            raise UserError(about_pooling(tensors.path, "fc_norm"))
        names = TIMM._replace(norm="fc_norm")  # On the class token, it is the usual final norm.
    spec, params = _read(tensors, names, fields, settings)
    usual = families.IMAGENET if moco or mae or dinov2 else None
    return shared.with_pixel_statistics(Imported(spec, params, None, guesses), files, usual)


def about_pooling(where: object, sign: str) -> str:
    return (
        f"{where} was trained on the pooled patches ({sign}), and pib_jax reads such a ViT's "
        "class token, whose features would differ. Use a checkpoint with global_pool='token', "
        "such as the one that it was fine-tuned from."
    )


def from_hugging_face(tensors: Tensors, files: CheckpointFiles, heads: int) -> Imported:
    family = families.family_of(files.config)
    if family is None:
        raise UserError(f"{files.weights[0]} has no Hugging Face config.json beside it.")
    names, settings = families.described(family, files.config)
    fields = {
        "heads": heads or settings["num_attention_heads"],
        "depth": settings.get("num_hidden_layers"),
        "eps": settings["layer_norm_eps"],
        "rotary_base": 0.0 if names.positions else float(settings["rope_theta"]),
        **families.ACTIVATIONS[settings["hidden_act"]],
        **family.fields,
    }
    spec, params = _read(tensors, names, fields, settings)
    return shared.with_pixel_statistics(Imported(spec, params, None), files, family.pixels)


def _read(
    tensors: Tensors, names: Names, fields: dict[str, Any], settings: Mapping[str, Any]
) -> tuple[ViTSpec, Tree]:
    """`fields` are those of the `ViTSpec` that leave no trace in the tensors."""
    width, _, patch, _ = tensors.shape(f"{names.patches}.weight", 4)
    if not fields["heads"] or width % fields["heads"]:
        raise UserError(
            f"{tensors.path} does not say how its width of {width} is split into attention heads. "
            "Set model.heads."
        )
    first, block = names.blocks.format(0), names.block
    fc1_width = tensors.shape(f"{first}{block.fc1[0]}.weight", 2)[0] * len(block.fc1)
    fields["depth"] = fields["depth"] or tensors.count(names.blocks)
    spec = ViTSpec(
        **fields,
        width=width,
        mlp_width=fc1_width // 2 if block.gated else fc1_width,
        patch=patch,
        layer_scale=any(first + name in tensors for name in block.scales),
        gated=block.gated,
        pooling="attention" if names.pool else "class_token",
        registers=tensors.rows(names.registers) if names.registers else 0,
        embedding_norm=bool(names.embedding_norm),
    )
    params = _read_embedding(tensors, names, spec, settings.get("patch_bias", True))
    for index in range(spec.depth):
        at, widths = names.blocks.format(index), (width, spec.mlp_width)
        params[f"block{index}"] = shared.read_block(tensors, at, block, widths, settings)
        for number, name in enumerate(block.scales if spec.layer_scale else (), start=1):
            params[f"block{index}"][f"scale{number}"] = tensors.take(at + name, width)
    params["norm"] = tensors.norm(names.norm, width)
    if names.pool:
        params["pool"] = _read_pool(tensors, f"{names.pool}.", spec)
    tensors.finish(shared.NOT_BACKBONE)
    return spec, params


def _read_embedding(tensors: Tensors, names: Names, spec: ViTSpec, patch_bias: bool) -> Tree:
    width = spec.width
    params = {"patch_embed": tensors.patches(names.patches, spec.patch, width, patch_bias)}
    if names.class_token:
        params["class_token"] = tensors.squeezed(names.class_token, width)
    if names.positions:
        params["positions"] = read_positions(tensors, names.positions, width, spec.class_token)
    if names.registers:  # A checkpoint may hold an empty table of them.
        registers = tensors.squeezed(names.registers, spec.registers, width)
        params |= {"registers": registers} if spec.registers else {}
    if names.embedding_norm:
        params["embedding_norm"] = tensors.norm(names.embedding_norm, width)
    return params


def _read_pool(tensors: Tensors, at: str, spec: ViTSpec) -> Tree:
    width = spec.width
    fused = tensors.take(f"{at}attention.in_proj_weight", 3 * width, width).T
    qkv = {"kernel": fused, "bias": tensors.take(f"{at}attention.in_proj_bias", 3 * width)}
    return {
        "probe": tensors.squeezed(f"{at}probe", width),
        **split_qkv(qkv),
        "proj": tensors.linear(f"{at}attention.out_proj", width, width),
        "norm": tensors.norm(f"{at}layernorm", width),
        "fc1": tensors.linear(f"{at}mlp.fc1", width, spec.mlp_width),
        "fc2": tensors.linear(f"{at}mlp.fc2", spec.mlp_width, width),
    }


def read_positions(tensors: Tensors, name: str, width: int, class_row: bool = True) -> np.ndarray:
    cells = tensors.rows(name) - class_row
    if cells < 1 or math.isqrt(cells) ** 2 != cells:
        expected = "a row for the class token and" if class_row else "a row"
        raise tensors.misshapen(name, f"{expected} for each cell of a square grid")
    return tensors.squeezed(name, cells + class_row, width)
