"""Google's original ViT checkpoints: `.npz` files with Flax names."""

from pib_jax.models.attention import QKV
from pib_jax.models.vit import ViTSpec
from pib_jax.models.weights.checkpoint import CheckpointFiles, Tensors
from pib_jax.models.weights.families import SYMMETRIC
from pib_jax.models.weights.torch_layouts import Imported
from pib_jax.models.weights.vit_torch import read_positions
from pib_jax.structs import Tree

_BLOCKS = "Transformer/encoderblock_{}/"
_ATTENTION = "MultiHeadDotProductAttention_1"


def from_google(tensors: Tensors, files: CheckpointFiles, heads: int) -> Imported:
    patch, _, _, width = tensors.shape("embedding/kernel", 4)
    first = _BLOCKS.format(0)
    # Google's own code uses the tanh form of GELU. timm, VPT and PIB run these weights with the
    # exact form, and matching their published numbers is what this file is wanted for.
    spec = ViTSpec(
        width=width,
        depth=tensors.count(_BLOCKS),
        heads=tensors.shape(f"{first}{_ATTENTION}/query/kernel", 3)[1],
        mlp_width=tensors.shape(f"{first}MlpBlock_3/Dense_0/kernel", 2)[1],
        patch=patch,
    )

    def dense(name: str, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> Tree:
        bias = tensors.take(f"{name}/bias", *outputs).ravel()
        kernel = tensors.take(f"{name}/kernel", *inputs, *outputs)
        return {"kernel": kernel.reshape(-1, len(bias)), "bias": bias}

    def norm(name: str) -> Tree:
        return {part: tensors.take(f"{name}/{part}", width) for part in ("scale", "bias")}

    params = {
        "patch_embed": dense("embedding", (patch, patch, 3), (width,)),
        "class_token": tensors.take("cls", 1, 1, width)[0, 0],
        "positions": read_positions(tensors, "Transformer/posembed_input/pos_embedding", width),
        "norm": norm("Transformer/encoder_norm"),
    }
    split = (spec.heads, width // spec.heads)
    for index in range(spec.depth):
        at = _BLOCKS.format(index)
        params[f"block{index}"] = {
            "norm1": norm(f"{at}LayerNorm_0"),
            **{n: dense(f"{at}{_ATTENTION}/{n}", (width,), split) for n in QKV},
            "proj": dense(f"{at}{_ATTENTION}/out", split, (width,)),
            "norm2": norm(f"{at}LayerNorm_2"),
            "fc1": dense(f"{at}MlpBlock_3/Dense_0", (width,), (spec.mlp_width,)),
            "fc2": dense(f"{at}MlpBlock_3/Dense_1", (spec.mlp_width,), (width,)),
        }
    tensors.finish(r"(^|/)(head|pre_logits)/")
    return Imported(spec, params, SYMMETRIC)
