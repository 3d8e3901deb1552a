"""Swin checkpoints: the official files, timm's and Hugging Face's."""

import math
from typing import NamedTuple

from pib_jax.models.swin import SwinSpec
from pib_jax.models.weights import torch_layouts as shared
from pib_jax.models.weights.checkpoint import CheckpointFiles, Tensors
from pib_jax.models.weights.families import IMAGENET, TIMM_BLOCK, BlockNames, hugging_face_block
from pib_jax.models.weights.torch_layouts import Imported


class _Names(NamedTuple):
    patches: str
    patch_norm: str
    stages: str
    table: str
    norm: str
    block: BlockNames


# The official files have these names too.
TIMM = _Names(
    "patch_embed.proj",
    "patch_embed.norm",
    "layers.{}.",
    "attn.relative_position_bias_table",
    "norm",
    TIMM_BLOCK,
)
HUGGING_FACE = _Names(
    "embeddings.patch_embeddings.projection",
    "embeddings.norm",
    "encoder.layers.{}.",
    "attention.self.relative_position_bias_table",
    "layernorm",
    hugging_face_block("self"),
)


def _describe(tensors: Tensors, files: CheckpointFiles, names: _Names) -> SwinSpec:
    settings = shared.settings(files)
    width, _, patch, _ = tensors.shape(f"{names.patches}.weight", 4)
    stages = [names.stages.format(stage) for stage in range(tensors.count(names.stages))]
    depths = tuple(settings.get("depths") or (tensors.count(f"{at}blocks.{{}}.") for at in stages))
    firsts = [f"{names.stages.format(stage)}blocks.0." for stage in range(len(depths))]
    tables = [tensors.shape(at + names.table, 2) for at in firsts]
    return SwinSpec(
        width=width,
        depths=depths,
        heads=tuple(heads for _, heads in tables),
        windows=tuple((math.isqrt(rows) + 1) // 2 for rows, _ in tables),
        patch=patch,
        mlp_ratio=tensors.shape(f"{firsts[0]}{names.block.fc1[0]}.weight", 2)[0] / width,
        eps=settings.get("layer_norm_eps", 1e-5),
        gelu=shared.gelu_form(files),
    )


def read_swin(names: _Names, tensors: Tensors, files: CheckpointFiles, heads: int) -> Imported:
    spec, settings = _describe(tensors, files, names), shared.settings(files)
    # timm files patch merging under the stage that it opens; the others, under the one it closes.
    merge_lag = int(f"{names.stages.format(0)}downsample.reduction.weight" in tensors)
    params = {
        "patch_embed": tensors.patches(names.patches, spec.patch, spec.width),
        "patch_norm": tensors.norm(names.patch_norm, spec.width),
        "norm": tensors.norm(names.norm, spec.width << (len(spec.depths) - 1)),
    }
    for stage, blocks in enumerate(spec.depths):
        width = spec.width << stage
        widths = width, round(width * spec.mlp_ratio)
        if stage:
            at = f"{names.stages.format(stage - merge_lag)}downsample."
            reduction = tensors.take(f"{at}reduction.weight", width, 2 * width).T
            norm = tensors.norm(f"{at}norm", 2 * width)
            params[f"merge{stage}"] = {"norm": norm, "reduction": {"kernel": reduction}}
        for place in range(blocks):
            at = f"{names.stages.format(stage)}blocks.{place}."
            block = shared.read_block(tensors, at, names.block, widths, settings)
            rows = (2 * spec.windows[stage] - 1) ** 2
            block["position_bias"] = tensors.take(at + names.table, rows, spec.heads[stage])
            params[f"block{sum(spec.depths[:stage]) + place}"] = block
    tensors.finish(shared.NOT_BACKBONE)
    return shared.with_pixel_statistics(Imported(spec, params, None), files, IMAGENET)
