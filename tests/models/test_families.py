"""Each ViT family against transformers, and its export against the model."""

import json

import jax
import numpy as np
import onnxruntime
import pytest
import toys

import pib_jax
from pib_jax import extend
from pib_jax.export import onnx_model
from pib_jax.export.fold import fold
from pib_jax.inputs import InputSpec
from pib_jax.main import main
from pib_jax.models.backbone import load_backbone, published_architecture
from pib_jax.models.classifier import Classifier
from pib_jax.models.kernels import Kernels
from pib_jax.models.published import BACKBONES
from pib_jax.models.weights import locate

SHAPE = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 4,
    "image_size": 20,
}
MLP = {"intermediate_size": 40}
TEXT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
BOTH = {"vision_config": SHAPE | MLP, "text_config": TEXT}
CASES = {  # The class in transformers, and its config.
    "dinov2 swiglu": ("Dinov2Model", SHAPE | {"use_swiglu_ffn": True}),
    "registers": ("Dinov2WithRegistersModel", SHAPE),
    "registers swiglu": ("Dinov2WithRegistersModel", SHAPE | {"use_swiglu_ffn": True}),
    "dinov3": ("DINOv3ViTModel", SHAPE | MLP),
    "dinov3 gated": (
        "DINOv3ViTModel",
        SHAPE
        | MLP
        | {"use_gated_mlp": True, "hidden_act": "silu", "num_register_tokens": 4}
        | {"key_bias": True, "query_bias": False, "mlp_bias": False, "rope_theta": 50.0},
    ),
    "clip": ("CLIPModel", BOTH),
    "clip tower": ("CLIPVisionModel", SHAPE | MLP),
    "siglip": ("SiglipModel", BOTH),
    "siglip tower": ("SiglipVisionModel", SHAPE | MLP),
}
SMALL = {"width": 32, "depth": 2, "heads": 2, "mlp_width": 24, "patch": 4}
SPECS = {
    "registers swiglu": {"registers": 3, "gated": True, "activation": "silu", "layer_scale": True},
    "dinov3": {"registers": 2, "rotary_base": 100.0},
    "clip": {"activation": "quick_gelu", "embedding_norm": True},
    "siglip": {"pooling": "attention", "gelu": "tanh"},
}


def assert_features_match(folder, theirs, size):
    import torch

    images = np.random.default_rng(0).normal(size=(2, *InputSpec(size).shape)).astype(np.float32)
    module, variables, _ = pib_jax.pretrained(
        folder, method="linear", image_size=size, precision="float32"
    )
    ours = jax.jit(module.apply)(variables, images)[0]
    more = {} if "dino" in theirs.config.model_type else {"interpolate_pos_encoding": True}
    with torch.no_grad():
        tower = getattr(theirs, "vision_model", theirs).eval()
        expected = tower(torch.tensor(images).permute(0, 3, 1, 2), **more).pooler_output.numpy()
    error = np.abs(ours - expected).max() / np.abs(expected).max()
    print(f"{folder} at {size} px: {error:.1e}")
    assert error < 1e-4


@pytest.mark.heavy
@pytest.mark.parametrize("case", CASES)
def test_random_weights_give_transformers_features(tmp_path, case):
    import torch
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, CASES[case][0])
    theirs = kind(kind.config_class(**CASES[case][1]))
    for weights in theirs.parameters():
        weights.data += 0.2 * torch.randn_like(weights)
    theirs.save_pretrained(tmp_path)
    for size in (8, 28, "12x32"):
        assert_features_match(tmp_path, theirs, size)


@pytest.mark.heavy
@pytest.mark.parametrize(("name", "size"), [("dinov2_reg_s14", "168x70"), ("siglip2_b16", 224)])
def test_real_weights_give_transformers_features(name, size):
    import transformers

    kind = transformers.SiglipVisionModel if "siglip" in name else transformers.AutoModel
    assert_features_match(name, kind.from_pretrained(locate.locate(name)), size)
    backbone = load_backbone(name)
    assert backbone.architecture == published_architecture(name) and not backbone.guesses


def with_random_weights(spec, **tuning):
    model = Classifier(
        spec, extend.Tuning(**tuning), 5, InputSpec(12), (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)
    )
    rng = np.random.default_rng(0)
    weights = jax.tree.map(lambda x: np.float32(rng.normal(0, 0.3, x.shape)), model.init(0))
    return model, extend.random_backbone(spec, 12).params, weights


PIXELS = np.random.default_rng(1).integers(0, 256, (3, 12, 12, 3), np.uint8)


@pytest.mark.parametrize(
    "tuning",
    [{"prompt_lengths": (3, 2)}, {"shallow_length": 2, "mean_token": True}],
    ids=["deep", "shallow"],
)
@pytest.mark.parametrize("family", SPECS)
def test_onnx_and_a_gpus_layout_give_the_models_logits(family, tuning):
    spec = extend.ViTSpec(**SMALL, **SPECS[family])
    model, params, weights = with_random_weights(spec, **tuning)
    expected = jax.jit(model.apply)(params, weights, PIXELS).logits
    graph = onnx_model.build(fold(model, params, weights)).SerializeToString()
    got = onnxruntime.InferenceSession(graph).run(None, {"image": PIXELS})[0]
    np.testing.assert_allclose(got, jax.nn.softmax(expected), rtol=2e-4, atol=1e-7)
    padded = with_random_weights(spec, kernels=Kernels(attention="padded"), **tuning)[0]
    np.testing.assert_allclose(
        jax.jit(padded.apply)(params, weights, PIXELS).logits, expected, atol=2e-5
    )


@pytest.mark.parametrize("family", ["dinov3", "siglip"])
def test_a_deep_prompt_is_a_token_that_no_rotation_or_pooling_reads(family):
    """In one block, a shallow prompt is a deep one that has been joined to the tokens."""
    spec = extend.ViTSpec(**SMALL | {"depth": 1}, **SPECS[family])
    deep, params, weights = with_random_weights(spec, prompt_lengths=(3,))
    shallow = with_random_weights(spec, shallow_length=3)[0]
    joined = weights | {"prompts": weights["prompts"]["block0"]}
    logits = (
        jax.jit(m.apply)(params, w, PIXELS).logits for m, w in ((deep, weights), (shallow, joined))
    )
    np.testing.assert_allclose(*logits, atol=1e-5)


@pytest.mark.heavy
@pytest.mark.parametrize("family", ["dinov3", "siglip"])
def test_a_family_trains_in_a_gpus_form_and_is_diagnosed_and_exported(
    toy_settings, tmp_path, family
):
    fields = SMALL | SPECS[family] | {"patch": 8, "registers": 5 * (family == "dinov3")}
    extend.add_backbone("family", lambda: extend.random_backbone(extend.ViTSpec(**fields), 16))
    settings = {"model.backbone": "family", "model.prompt_init": "patches", "train.epochs": 10}
    settings |= {"train.precision": "bfloat16", "train.layout": "gpu"}
    assert main(toys.flags(toy_settings | settings, run := tmp_path / "run")) == 0
    assert toys.result(run)["test_accuracy"] > 60
    assert main(["export", str(run), f"--output={tmp_path / 'model'}"]) == 0
    flags = [f"--output={tmp_path / 'out'}", "--robustness_images=0", "--devices=1", "--images=16"]
    assert main(["diagnose", str(run), *flags]) == 0


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "resnet"}, "is a 'resnet' model. pib_jax reads vit, "),
        ({"model_type": "siglip2"}, "is a 'siglip2' model"),
        ({"model_type": "clip", "vision_config": {"hidden_act": "relu"}}, "activation 'relu'"),
        ({"architecture": "convnext_tiny"}, "not a ViT or a Swin"),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights_download(
    tmp_path, monkeypatch, config, message
):
    import huggingface_hub

    def snapshot(repo, allow_patterns, local_files_only=False, **_):
        if local_files_only:
            raise FileNotFoundError
        assert set(allow_patterns) == set(locate.CONFIG_FILES)
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    with pytest.raises(pib_jax.UserError, match=message):
        load_backbone("someone/model")


def test_each_short_name_describes_an_architecture():
    counts = {name: published_architecture(name).operations(224).evaluation for name in BACKBONES}
    assert counts["dinov2_reg_s14"] / counts["dinov2_s14"] == pytest.approx(261 / 257, rel=0.005)
