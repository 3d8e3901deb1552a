"""Swin checkpoints: the official files, timm's and Hugging Face's."""

import math

from pib_jax.models.attention import QKV
from pib_jax.models.swin import SwinSpec
from pib_jax.models.weights import torch_layouts as shared
from pib_jax.models.weights.checkpoint import CheckpointFiles, Tensors
from pib_jax.models.weights.families import IMAGENET, TIMM, VIT, Names
from pib_jax.models.weights.torch_layouts import Imported

# A Swin's parts are named as a ViT's. Its `blocks` are stages of blocks, and each of those blocks
# has a table of `positions`. The official files have timm's names too.
SWIN_TIMM = TIMM._replace(
    positions="attn.relative_position_bias_table",
    blocks="layers.{}.",
    embedding_norm="patch_embed.norm",
)
SWIN_HUGGING_FACE = VIT._replace(
    positions="attention.self.relative_position_bias_table",
    blocks="encoder.layers.{}.",
    embedding_norm="embeddings.norm",
    block=VIT.block._replace(qkv=tuple(f"attention.self.{part}" for part in QKV)),
)


def _describe(tensors: Tensors, files: CheckpointFiles, names: Names) -> SwinSpec:
    settings = shared.settings(files)
    width, _, patch, _ = tensors.shape(f"{names.patches}.weight", 4)
    stages = [names.blocks.format(stage) for stage in range(tensors.count(names.blocks))]
    depths = tuple(settings.get("depths") or (tensors.count(f"{at}blocks.{{}}.") for at in stages))
    firsts = [f"{names.blocks.format(stage)}blocks.0." for stage in range(len(depths))]
    tables = [tensors.shape(at + names.positions, 2) for at in firsts]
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


def read_swin(names: Names, tensors: Tensors, files: CheckpointFiles, heads: int) -> Imported:
    spec, settings = _describe(tensors, files, names), shared.settings(files)
    # timm files patch merging under the stage that it opens; the others, under the one it closes.
    merge_lag = int(f"{names.blocks.format(0)}downsample.reduction.weight" in tensors)
    params = {
        "patch_embed": tensors.patches(names.patches, spec.patch, spec.width),
        "patch_norm": tensors.norm(names.embedding_norm, spec.width),
        "norm": tensors.norm(names.norm, spec.width << (len(spec.depths) - 1)),
    }
    for stage, blocks in enumerate(spec.depths):
        width = spec.width << stage
        widths = width, round(width * spec.mlp_ratio)
        if stage:
            at = f"{names.blocks.format(stage - merge_lag)}downsample."
            reduction = tensors.take(f"{at}reduction.weight", width, 2 * width).T
            norm = tensors.norm(f"{at}norm", 2 * width)
            params[f"merge{stage}"] = {"norm": norm, "reduction": {"kernel": reduction}}
        for place in range(blocks):
            at = f"{names.blocks.format(stage)}blocks.{place}."
            block = shared.read_block(tensors, at, names.block, widths, settings)
            rows = (2 * spec.windows[stage] - 1) ** 2
            block["position_bias"] = tensors.take(at + names.positions, rows, spec.heads[stage])
            params[f"block{sum(spec.depths[:stage]) + place}"] = block
    tensors.finish(shared.NOT_BACKBONE)
    return shared.with_pixel_statistics(Imported(spec, params, None), files, IMAGENET)
