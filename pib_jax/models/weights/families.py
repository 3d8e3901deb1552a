"""The ViT families that transformers writes: a row and a name map for each. Imports no JAX.

Any Hub model of these types loads: `vit`, `vit_mae`, `vit_msn`, `dinov2`, `dinov2_with_registers`,
`dinov3_vit`, `clip`, `siglip` (with SigLIP 2 at a fixed size) and `swin`. Any other is refused
before its weights download. CLIP gives its class token before the projection. DINOv3's random
rescaling of positions in training is left out.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pib_jax.errors import UserError

PixelStatistics = tuple[tuple[float, ...], tuple[float, ...]]
IMAGENET: PixelStatistics = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
SYMMETRIC: PixelStatistics = ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
_OPENAI: PixelStatistics = (
    (0.48145466, 0.4578275, 0.40821073),
    (0.26862954, 0.26130258, 0.27577711),
)

ACTIVATIONS = {
    **{name: {"gelu": "exact"} for name in ("gelu", "gelu_python")},
    **{name: {"gelu": "tanh"} for name in ("gelu_tanh", "gelu_new", "gelu_pytorch_tanh")},
    **{name: {"activation": "silu"} for name in ("silu", "swish")},
    "quick_gelu": {"activation": "quick_gelu"},
}
"""From a config's name for one to the fields of a `ViTSpec`."""


class BlockNames(NamedTuple):
    norm1: str
    qkv: tuple[str, ...]  # One fused layer, or three.
    proj: str
    norm2: str
    fc1: tuple[str, ...]  # A gated MLP has one fused layer, or the gate and then the value.
    fc2: str
    scales: tuple[str, ...] = ()
    gated: bool = False


class Names(NamedTuple):
    """An empty name is a part that the family lacks."""

    class_token: str
    positions: str
    patches: str
    blocks: str
    norm: str
    block: BlockNames
    registers: str = ""
    embedding_norm: str = ""
    pool: str = ""


class Family(NamedTuple):
    names: Names
    pixels: PixelStatistics  # For a checkpoint that states none.
    defaults: Mapping[str, Any] = {}  # Of its config, where they differ from `_DEFAULTS`.
    fields: Mapping[str, Any] = {}  # Of its `ViTSpec`, beyond what the names and the config imply.
    # Where one of these keys of the config is true, the MLP has these names and settings.
    variants: Mapping[str, tuple[Mapping[str, Any], Mapping[str, Any]]] = {}


def _projections(attention: str) -> tuple[str, ...]:
    return tuple(f"{attention}.{part}_proj" for part in "qkv")


_MLP = ("mlp.fc1",), "mlp.fc2"
_LAMBDAS = "layer_scale1.lambda1", "layer_scale2.lambda1"

_TIMM_BLOCK = BlockNames(
    "norm1", ("attn.qkv",), "attn.proj", "norm2", *_MLP, ("ls1.gamma", "ls2.gamma")
)
TIMM = Names("cls_token", "pos_embed", "patch_embed.proj", "blocks.{}.", "norm", _TIMM_BLOCK)

VIT = Names(
    "embeddings.cls_token",
    "embeddings.position_embeddings",
    "embeddings.patch_embeddings.projection",
    "encoder.layer.{}.",
    "layernorm",
    BlockNames(
        "layernorm_before",
        tuple(f"attention.attention.{part}" for part in ("query", "key", "value")),
        "attention.output.dense",
        "layernorm_after",
        ("intermediate.dense",),
        "output.dense",
    ),
)
_DINOV2 = VIT._replace(
    block=_TIMM_BLOCK._replace(qkv=VIT.block.qkv, proj=VIT.block.proj, scales=_LAMBDAS)
)
_DINOV2_SWIGLU = {
    "use_swiglu_ffn": (
        {"fc1": ("mlp.weights_in",), "fc2": "mlp.weights_out", "gated": True},
        {"hidden_act": "silu"},
    )
}
_REGISTERS = "embeddings.register_tokens"
_DINOV3 = Names(
    "embeddings.cls_token",
    "",
    "embeddings.patch_embeddings",
    "layer.{}.",
    "norm",
    BlockNames(
        "norm1",
        _projections("attention"),
        "attention.o_proj",
        "norm2",
        ("mlp.up_proj",),
        "mlp.down_proj",
        _LAMBDAS,
    ),
    _REGISTERS,
)
_CLIP = Names(
    "embeddings.class_embedding",
    "embeddings.position_embedding.weight",
    "embeddings.patch_embedding",
    "encoder.layers.{}.",
    "post_layernorm",
    BlockNames(
        "layer_norm1", _projections("self_attn"), "self_attn.out_proj", "layer_norm2", *_MLP
    ),
    embedding_norm="pre_layrnorm",  # So transformers spells it.
)
_SIGLIP = _CLIP._replace(class_token="", embedding_norm="", pool="head")

_DEFAULTS = {"num_attention_heads": 12, "layer_norm_eps": 1e-6, "hidden_act": "gelu"}

FAMILIES = {
    "vit": Family(VIT, SYMMETRIC, {"layer_norm_eps": 1e-12}),
    "vit_mae": Family(VIT, IMAGENET, {"layer_norm_eps": 1e-12}),
    "vit_msn": Family(VIT, IMAGENET),
    "dinov2": Family(_DINOV2, IMAGENET, variants=_DINOV2_SWIGLU),
    "dinov2_with_registers": Family(
        _DINOV2._replace(registers=_REGISTERS),
        IMAGENET,
        fields={"antialias": True},
        variants=_DINOV2_SWIGLU,
    ),
    "dinov3_vit": Family(
        _DINOV3,
        IMAGENET,
        {"num_attention_heads": 6, "layer_norm_eps": 1e-5, "rope_theta": 100.0, "key_bias": False},
        variants={"use_gated_mlp": ({"fc1": ("mlp.gate_proj", "mlp.up_proj"), "gated": True}, {})},
    ),
    "clip": Family(
        _CLIP, _OPENAI, {"layer_norm_eps": 1e-5, "hidden_act": "quick_gelu", "patch_bias": False}
    ),
    "siglip": Family(_SIGLIP, SYMMETRIC, {"hidden_act": "gelu_pytorch_tanh"}),
}
"""By `model_type`. SigLIP 2's models of a fixed size are of the type `siglip`."""


def family_of(config: Mapping[str, Any]) -> Family | None:
    return FAMILIES.get(str(config.get("model_type")).removesuffix("_vision_model"))


def described(family: Family, config: Mapping[str, Any]) -> tuple[Names, dict[str, Any]]:
    """The names of a checkpoint's tensors, and its image tower's config with the defaults."""
    block = family.names.block
    settings = {**_DEFAULTS, **family.defaults, **config.get("vision_config", config)}
    for key, (renamed, more) in family.variants.items():
        if settings.get(key):
            block, settings = block._replace(**renamed), {**settings, **more}
    return family.names._replace(block=block), settings


def check_config(config: Mapping[str, Any], where: object) -> None:
    """Refuses what a config.json alone shows to be unsupported."""
    if timm := config.get("architecture"):
        if not any(word in str(timm) for word in ("vit", "deit", "swin")):
            raise UserError(f"{where} is timm's {timm!r}, which is not a ViT or a Swin.")
    elif family := family_of(config):
        if (activation := described(family, config)[1]["hidden_act"]) not in ACTIVATIONS:
            raise UserError(f"{where} uses the activation {activation!r}, which pib_jax lacks.")
    elif (kind := config.get("model_type")) not in (None, "swin"):
        raise UserError(
            f"{where} is a {kind!r} model. pib_jax reads {', '.join(FAMILIES)} and swin."
        )
