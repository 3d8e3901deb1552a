"""What a checkpoint's other files say of it is followed, or refused by name."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import toys
from PIL import Image

import pib_jax
from pib_jax.errors import UserError
from pib_jax.models.backbone import load_backbone
from pib_jax.models.tuning import Tuning
from pib_jax.models.weights import convert

PIXELS = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
PREPROCESSORS = [
    {"do_rescale": False, "image_mean": [120, 110, 100], "image_std": [60, 50, 40]},
    {"do_rescale": False, "do_normalize": False},
    {"rescale_factor": 1 / 127.5, "image_mean": [1, 1, 1], "image_std": [1, 2, 1]},
    {"rescale_factor": 1 / 255, "image_mean": [0.1, 0.2, 0.3], "image_std": [0.7, 0.5, 0.3]},
]


def checkpoint(folder, weights=None, **config):
    """Of timm's, but without its pixel statistics."""
    file = toys.write_checkpoint(folder, weights or toys.vit_weights()) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"pretrained_cfg": {}} | config))
    return folder


def normalised(folder):
    mean, std = load_backbone(str(folder)).pixels
    return (PIXELS / 255 - mean) / std


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("stated", PREPROCESSORS)
def test_pixels_are_scaled_as_the_preprocessor_says(tmp_path, stated, nested):
    name = "processor_config.json" if nested else "preprocessor_config.json"
    (checkpoint(tmp_path) / name).write_text(
        json.dumps({"image_processor": stated} if nested else stated)
    )
    rescaled = PIXELS * stated.get("rescale_factor", 1.0)
    expected = (rescaled - stated.get("image_mean", 0)) / stated.get("image_std", 1)
    np.testing.assert_allclose(normalised(tmp_path), expected, atol=1e-9)
    if stated.get("rescale_factor") == 1 / 255:  # A run that resumes compares them exactly.
        assert load_backbone(str(tmp_path)).pixels[0] == tuple(stated["image_mean"])


@pytest.mark.heavy
@pytest.mark.parametrize("stated", PREPROCESSORS)
def test_pixels_are_scaled_as_transformers_does(tmp_path, stated):
    import transformers

    theirs = transformers.ViTImageProcessor(do_resize=False, **stated)
    theirs.save_pretrained(checkpoint(tmp_path))
    expected = np.asarray(theirs(Image.fromarray(PIXELS))["pixel_values"][0]).transpose(1, 2, 0)
    np.testing.assert_allclose(normalised(tmp_path), expected, atol=1e-4)


def test_fc_norm_is_the_final_norm_only_on_the_class_token(tmp_path, vit):
    weights = {f"fc_{k}" if k.startswith("norm.") else k: v for k, v in toys.vit_weights().items()}
    on_token = checkpoint(tmp_path / "token", weights, global_pool="token")
    assert load_backbone(str(on_token)).fingerprint == load_backbone(str(vit)).fingerprint
    for name, config in {"mean": {"global_pool": "avg"}, "unsaid": {}}.items():
        with pytest.raises(UserError, match=r"pooled patches \(fc_norm\)"):
            load_backbone(str(checkpoint(tmp_path / name, weights, **config)))


@pytest.mark.heavy
@pytest.mark.parametrize("pool", ["token", "avg"])
@pytest.mark.parametrize("fc_norm", [True, False])
def test_timms_final_norms_give_its_features_or_are_refused(tmp_path, pool, fc_norm):
    import timm
    import torch

    arguments = {"img_size": 32, "depth": 1, "global_pool": pool, "fc_norm": fc_norm}
    model = timm.create_model("vit_tiny_patch16_224", num_classes=0, **arguments).eval()
    torch.nn.init.normal_((model.fc_norm if fc_norm else model.norm).weight)
    timm.models._hub.save_for_hf(model, tmp_path, model_args=arguments, safe_serialization=True)
    if pool == "avg":
        with pytest.raises(UserError, match="fc_norm" if fc_norm else "global_pool='avg'"):
            pib_jax.pretrained(tmp_path, image_size=32)
        return
    backbone, images = load_backbone(str(tmp_path)), np.float32(PIXELS[None] / 255)
    apply = jax.jit(backbone.architecture.module(Tuning()).apply)
    expected = model(torch.from_numpy(images).permute(0, 3, 1, 2)).detach()
    np.testing.assert_allclose(apply({"params": backbone.params}, images)[0], expected, atol=1e-4)


def test_an_adapter_is_refused_for_a_new_model_and_changes_no_stored_one(tmp_path):
    before = load_backbone(str(checkpoint(tmp_path)))
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert load_backbone(str(tmp_path)).fingerprint == before.fingerprint
    with pytest.raises(UserError, match=r"adapter_config\.json.*merge_and_unload"):
        pib_jax.pretrained(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "adapter_model.safetensors")
    with pytest.raises(UserError, match="holds an adapter"):
        load_backbone(str(tmp_path))


def test_an_adapter_on_the_hub_is_refused_by_name(tmp_path, monkeypatch):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: tmp_path)
    with pytest.raises(UserError, match="someone/lora holds an adapter"):
        load_backbone("someone/lora")


def test_a_stored_run_keeps_its_answers_and_a_new_one_is_refused(
    finished_run, toy_settings, tmp_path, refused
):
    folder = checkpoint(tmp_path / "vit")
    (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSORS[1]))
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    models = pib_jax.load(finished_run), pib_jax.load(finished_run, backbone=folder)
    np.testing.assert_array_equal(*(model.predict_proba(PIXELS) for model in models))
    command = toys.flags(toy_settings | {"model.backbone": str(folder)}, tmp_path / "run")
    assert "holds an adapter" in refused(*command) and not (tmp_path / "run").exists()


def test_releases_that_convert_differently_share_no_entry(tmp_path, monkeypatch, vit):
    monkeypatch.setenv("PIB_CACHE_DIR", str(tmp_path))
    files = convert.CheckpointFiles.at(vit)
    convert.convert(files)
    later = dataclasses.make_dataclass(
        "ViTSpec", [("more", int, 0)], bases=(convert.ViTSpec,), frozen=True
    )
    monkeypatch.setitem(convert._SPECS, "ViTSpec", later)
    convert.convert(files)
    monkeypatch.setattr(convert, "CACHE_FORMAT", 99)
    convert.convert(files)
    formats = sorted(entry.name.split("-")[0] for entry in (tmp_path / "backbones").iterdir())
    assert formats == ["v2", "v2", "v99"]
