"""Every checkpoint layout, saved by its real library, gives that library's features."""

import argparse
import re

import jax
import numpy as np
import pytest

from pib_jax.models.backbone import load_backbone
from pib_jax.models.positions import resize_positions
from pib_jax.models.tuning import Tuning
from pib_jax.models.weights.families import IMAGENET, SYMMETRIC

pytestmark = pytest.mark.heavy

SMALL_SWIN = {
    "img_size": 64,
    "window_size": 4,
    "embed_dim": 16,
    "depths": (2, 2, 2),
    "num_heads": (1, 2, 4),
}
HUGGING_FACE = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "image_size": 32,
}


@pytest.fixture(scope="module")
def torch():
    import torch

    with torch.no_grad():
        yield torch


def stirred(torch, model):
    """Libraries start biases at 0 and scales at 1, which would hide a swapped tensor."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim == 1 or re.search("token|pos|table", name):
            weight += 0.2 * torch.randn_like(weight)
        else:
            weight.copy_(torch.randn_like(weight) * weight[0].numel() ** -0.5)
    return model.eval()


def timm_model(torch, name, **arguments):
    import timm

    return stirred(torch, timm.create_model(name, **arguments))


def timm_features(model):
    return lambda images: model.forward_head(model.forward_features(images), pre_logits=True)


def assert_same_features(torch, path, theirs, size):
    images = np.random.default_rng(0).normal(size=(1, size, size, 3)).astype(np.float32)
    expected = theirs(torch.from_numpy(images).permute(0, 3, 1, 2)).numpy()
    backbone = load_backbone(str(path))
    params = backbone.architecture.fit_image_size(backbone.params, size)
    features, _ = jax.jit(backbone.architecture.module(Tuning()).apply)({"params": params}, images)
    assert np.abs(features - expected).max() < 1e-4 * np.abs(expected).max()
    return backbone


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("vit_tiny_patch16_224", {"img_size": 32}),
        ("vit_large_patch16_224", {"img_size": 32, "depth": 1}),
        ("vit_small_patch14_dinov2", {"img_size": 28, "depth": 2}),
        (
            "vit_tiny_patch16_224",
            {"img_size": 32, "depth": 2, "qkv_bias": False, "act_layer": "gelu_tanh"},
        ),
        ("swin_tiny_patch4_window7_224", SMALL_SWIN | {"img_size": 32}),
        ("swin_base_patch4_window7_224", {"img_size": 224}),
    ],
)
def test_timm_hub_folders(torch, tmp_path, name, arguments):
    from timm.models._hub import save_for_hf

    model = timm_model(torch, name, **arguments)
    save_for_hf(model, tmp_path, model_args=arguments, safe_serialization=True)
    backbone = assert_same_features(torch, tmp_path, timm_features(model), arguments["img_size"])
    assert backbone.pixels == (model.pretrained_cfg["mean"], model.pretrained_cfg["std"])


@pytest.mark.parametrize(
    ("kind", "wrapper", "arguments", "size"),
    [
        ("ViT", "Model", {"intermediate_size": 48}, 32),
        ("ViT", "ForImageClassification", {"hidden_act": "gelu_new", "layer_norm_eps": 1e-2}, 32),
        ("ViTMAE", "ForPreTraining", {"mask_ratio": 0.0, "decoder_num_hidden_layers": 1}, 32),
        ("Dinov2", "Model", {"patch_size": 8}, 48),
    ],
)
def test_hugging_face_vits(torch, tmp_path, kind, wrapper, arguments, size):
    import transformers

    config = getattr(transformers, f"{kind}Config")(**HUGGING_FACE, **arguments)
    model = stirred(torch, getattr(transformers, kind + wrapper)(config))
    model.save_pretrained(tmp_path)
    assert_same_features(
        torch, tmp_path, lambda x: model.base_model(x).last_hidden_state[:, 0], size
    )


def test_hugging_face_swin(torch, tmp_path):
    import transformers

    shape = {key: value for key, value in SMALL_SWIN.items() if key != "img_size"}
    config = transformers.SwinConfig(image_size=64, **shape)
    model = stirred(torch, transformers.SwinForImageClassification(config))
    model.save_pretrained(tmp_path)
    assert_same_features(torch, tmp_path, lambda x: model.swin(x).pooler_output, 64)


@pytest.mark.parametrize("layout", ["mae", "mae legacy", "moco linear", "moco pre-training"])
def test_official_vit_pickles(torch, tmp_path, layout):
    import timm

    # MoCo v3's small ViT has twelve heads, unlike everyone else's.
    shape = {"img_size": 32, "depth": 1, "num_heads": 12 if "moco" in layout else 6}
    model = timm_model(torch, "vit_small_patch16_224", **shape)
    model.pos_embed[:, 0] = 0  # As in the fixed tables of MAE and MoCo v3.
    state = model.state_dict()
    if "mae" in layout:
        saved = {"model": {k: v for k, v in state.items() if not k.startswith("head")}}
    elif layout == "moco linear":
        saved = {"epoch": 90, "state_dict": {f"module.{k}": v for k, v in state.items()}}
    else:
        named = {f"module.momentum_encoder.{k}": v + 1 for k, v in state.items()}
        named |= {f"module.base_encoder.{k}": v for k, v in state.items() if "head" not in k}
        extras = ("base_encoder.head.0.weight", "predictor.0.weight", "predictor.1.running_mean")
        saved = {"state_dict": named | {f"module.{name}": torch.ones(2) for name in extras}}
    path = tmp_path / ("weights.pth" if "mae" in layout else "weights.pth.tar")
    extras = {"args": argparse.Namespace(lr=0.1), "best_acc1": np.float64(1)}
    torch.save(saved | extras, path, _use_new_zipfile_serialization=layout != "mae legacy")
    assert assert_same_features(torch, path, timm_features(model), 32).pixels == IMAGENET
    if layout in ("mae", "moco linear"):
        torch.save(saved, path)
        reloaded = timm.create_model("vit_small_patch16_224", **shape).eval()
        keys = timm.models.load_checkpoint(reloaded, str(path), strict=False)
        assert not keys.unexpected_keys
        assert_same_features(torch, path, timm_features(reloaded), 32)


def test_official_swin(torch, tmp_path):
    from timm.models.swin_transformer import checkpoint_filter_fn

    model, state = timm_model(torch, "swin_tiny_patch4_window7_224", **SMALL_SWIN), {}
    for name, tensor in model.state_dict().items():
        name = re.sub(r"(\d)\.downsample", lambda m: f"{int(m[1]) - 1}.downsample", name)
        state[name.replace("head.fc", "head")] = tensor
    state["layers.0.blocks.0.attn.relative_position_index"] = torch.zeros(16, 16, dtype=torch.long)
    state["layers.0.blocks.1.attn_mask"] = torch.zeros(16, 16, 16)
    torch.save({"model": state}, path := tmp_path / "swin.pth")
    model.load_state_dict(checkpoint_filter_fn(torch.load(path), model))
    assert assert_same_features(torch, path, timm_features(model), 64).pixels == IMAGENET


def test_googles_npz(torch, tmp_path):
    import timm

    shapes = {"cls": (1, 1, 24), "Transformer/posembed_input/pos_embedding": (1, 5, 24)}
    kernels = {
        "embedding": ((16, 16, 3), (24,)),
        "pre_logits": ((24,), (24,)),
        "head": ((24,), (7,)),
    }
    norms = ["Transformer/encoder_norm"]
    for at in ("Transformer/encoderblock_0", "Transformer/encoderblock_1"):
        norms += [f"{at}/LayerNorm_0", f"{at}/LayerNorm_2"]
        for name in ("query", "key", "value"):
            kernels[f"{at}/MultiHeadDotProductAttention_1/{name}"] = ((24,), (3, 8))
        kernels[f"{at}/MultiHeadDotProductAttention_1/out"] = ((3, 8), (24,))
        kernels[f"{at}/MlpBlock_3/Dense_0"] = ((24,), (96,))
        kernels[f"{at}/MlpBlock_3/Dense_1"] = ((96,), (24,))
    shapes |= {f"{name}/{part}": (24,) for name in norms for part in ("scale", "bias")}
    for name, (inputs, outputs) in kernels.items():
        shapes |= {f"{name}/kernel": inputs + outputs, f"{name}/bias": outputs}
    rng, path = np.random.default_rng(0), tmp_path / "ViT.npz"
    np.savez(
        path, **{name: np.float32(rng.normal(0, 0.4, shape)) for name, shape in shapes.items()}
    )
    model = timm.models.VisionTransformer(32, embed_dim=24, depth=2, num_heads=3, num_classes=0)
    model.load_pretrained(str(path))
    assert assert_same_features(torch, path, timm_features(model.eval()), 32).pixels == SYMMETRIC


@pytest.mark.parametrize(("old", "new"), [(37, 4), (14, 24), (3, 1)])
def test_position_resizing_is_pytorchs(torch, old, new):
    table = np.random.default_rng(0).normal(size=(1 + old**2, 5))
    plane = torch.from_numpy(table[1:]).T.reshape(1, 5, old, old)
    expected = torch.nn.functional.interpolate(plane, (new, new), mode="bicubic").reshape(5, -1).T
    np.testing.assert_allclose(resize_positions(table, (new, new))[1:], expected, atol=1e-9)
