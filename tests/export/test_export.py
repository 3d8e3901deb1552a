"""Exports, run by onnxruntime and by their own script, against the run that they came from."""

import csv
import dataclasses
import importlib.util
import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
import toys
from PIL import Image
from safetensors.numpy import load_file

import pib_jax
from pib_jax import extend
from pib_jax.config.presets import METHODS
from pib_jax.data.images import decode
from pib_jax.engine.devices import Devices
from pib_jax.errors import RunError
from pib_jax.export import classify, onnx_model
from pib_jax.export.fold import CannotFoldError, Folded, fold
from pib_jax.inputs import InputSpec
from pib_jax.main import main
from pib_jax.methods.convpass import Convpass
from pib_jax.methods.dora import DoRA
from pib_jax.models.backbone import random_backbone
from pib_jax.models.classifier import Classifier
from pib_jax.models.peft import SITES, LoRA, ScaleShift
from pib_jax.models.tuning import Tuning
from pib_jax.pipeline.model import build_engine, peft_methods
from pib_jax.pipeline.request import run_config

VIT = extend.ViTSpec(width=16, depth=2, heads=2, mlp_width=24, patch=8, layer_scale=True)
SWIN = extend.SwinSpec(width=8, depths=(2, 1), heads=(2, 4), windows=(2, 2))
EVERYTHING = {"model.peft": "bias,ssf,lora,adapter", "peft.lora.sites": "qkv,proj,fc1,fc2"}


def with_random_weights(model):
    rng = np.random.default_rng(0)
    shapes = model.init(0)
    trainable = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(np.float32), shapes)
    return Folded(model, random_backbone(model.architecture, 16).params, trainable)


def assert_onnx_matches(original):
    pixels = np.random.default_rng(1).integers(0, 256, (7, 16, 16, 3), np.uint8)
    expected = jax.nn.softmax(jax.jit(original.model.apply)(*original[1:], pixels).logits)
    onnx.checker.check_model(graph := onnx_model.build(fold(*original)), full_check=True)
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    for count in (1, 7):
        got = session.run(None, {"image": pixels[:count]})[0]
        np.testing.assert_allclose(got, expected[:count], rtol=2e-4, atol=1e-7)


@pytest.mark.parametrize("spec", [VIT, SWIN], ids=["vit", "swin"])
@pytest.mark.parametrize(
    "settings",
    [
        *(
            {"method": m}
            for m in ("pib_routed", "vpt_shallow", "linear", "bias", "lora", "adapter", "ssf")
        ),
        EVERYTHING | {"model.prompt_layers": 2},
        {"method": "full"},
        {"method": "vfpt", "model.peft": "pace,adapter_plus,dora,fact"},
    ],
    ids=lambda settings: settings.get("method", "everything"),
)
def test_onnx_gives_the_models_probabilities(spec, settings, tmp_path):
    shared = {"data.source": "demo/digits", "data.image_size": 16, "train.precision": "float32"}
    config = run_config(shared | {"model.prompt_length": 3} | settings)
    model = build_engine(config, random_backbone(spec, 16), 5, Devices.choose(1)).model
    assert_onnx_matches(with_random_weights(model))


def test_pib_and_vpt_are_the_model_that_pib_routed_is():
    assert all(key.startswith("loss.") for name in ("pib", "vpt") for key in METHODS[name])


def model_with(spec=VIT, **tuning):
    return Classifier(spec, Tuning(**tuning), 5, InputSpec(16), (0.4, 0.5, 0.6), (0.2, 0.3, 0.4))


def test_the_mean_token_and_tanh_gelu(tmp_path):
    model = model_with(dataclasses.replace(VIT, gelu="tanh"), mean_token=True, shallow_length=2)
    assert_onnx_matches(with_random_weights(model))


@dataclasses.dataclass(frozen=True)
class Own:
    linear: bool
    sites = ("proj", "norm2")

    def init(self, key, inputs, outputs):
        return {"gain": jax.numpy.zeros(outputs)}

    def apply(self, weights, x, y, dtype):
        return y + weights["gain"] * (y if self.linear else jax.numpy.tanh(y))


@dataclasses.dataclass(frozen=True)
class Everywhere:
    """Not linear, at every site, and with each operation on one token that ONNX can take."""

    sites, tokenwise = tuple(site for site in SITES if site != "prompts"), True

    def init(self, key, inputs, outputs):
        return {"down": jnp.zeros((4, inputs)), "up": jnp.zeros((4, outputs))}

    def apply(self, weights, x, y, dtype, context):
        hidden = jnp.einsum("...i,hi->...h", x, weights["down"])
        hidden = jax.nn.standardize(hidden, algorithm="stable")
        pairs = hidden.reshape(-1, 2, 2)
        hidden = (pairs - 0.3 * pairs.mean(axis=2, keepdims=True)).reshape(hidden.shape)
        hidden = jnp.where(hidden > 0, jax.nn.silu(hidden), hidden**2) + (hidden < 1) / 2
        return y + jnp.tanh(hidden @ weights["up"]) * (1 + context.block) / context.blocks / 3


@pytest.mark.parametrize("linear", [True, False])
def test_a_users_method_is_folded_if_it_is_linear_and_written_out_if_not(tmp_path, linear):
    original = with_random_weights(model_with(peft=(("own", Own(linear)), ("ssf", ScaleShift()))))
    assert len(fold(*original).model.tuning.peft) == (0 if linear else 2)
    assert_onnx_matches(original)


@pytest.mark.parametrize("spec", [VIT, SWIN], ids=["vit", "swin"])
def test_a_method_that_is_not_linear_at_any_site(tmp_path, spec):
    model = model_with(spec, peft=(("own", Everywhere()),), prompt_lengths=(2,) * spec.depth)
    assert_onnx_matches(with_random_weights(model))


@dataclasses.dataclass(frozen=True)
class AcrossTokens(Own):
    """With each operation that moves or mixes an image's tokens."""

    sites = SITES

    def apply(self, weights, x, y, dtype, context):
        weighed = jax.nn.softmax(x @ x.T / 50) @ x
        first, rest = jnp.split(y, [1], axis=1)
        mixed = jnp.concatenate([rest[:, ::2], rest[:, 1::2], first, jnp.ones((len(y), 1))], 1)
        mixed = jnp.pad(mixed[1:, 1:], ((1, 0), (0, 0))) + weighed.max() - x[0].min() * y[-1]
        place = (jnp.arange(len(y)) < context.patches.stop)[:, None] * (1 + context.grid[0])
        return y + jnp.tanh(weights["gain"] * jnp.where(place > 0, mixed, y) * (1 + place) / 9) / 9


@dataclasses.dataclass(frozen=True)
class OnPatches(Own):
    """Linear, but not what any matrix does to each token."""

    def apply(self, weights, x, y, dtype, context):
        return y + weights["gain"] * y[context.patches].sum(axis=0) / 9


@pytest.mark.parametrize("spec", [VIT, SWIN], ids=["vit", "swin"])
def test_methods_that_mix_an_images_tokens(spec):
    peft = ("across", AcrossTokens(False)), ("convpass", Convpass(2))
    model = model_with(spec, peft=peft, prompt_lengths=(2,) * spec.depth)
    assert_onnx_matches(with_random_weights(model))
    peft = (
        ("lora", LoRA(2, 1, ("proj",))),
        ("dora", DoRA(2, 1, ("proj",))),
        ("own", OnPatches(True)),
    )
    assert_onnx_matches(with_random_weights(model_with(spec, peft=peft, shallow_length=2)))


@dataclasses.dataclass(frozen=True)
class Sorting(Own):
    def apply(self, weights, x, y, dtype):
        return jnp.sort(y)


def test_an_operation_that_onnx_cannot_take_is_named():
    folded = fold(*with_random_weights(model_with(peft=(("own", Sorting(False)),))))
    with pytest.raises(CannotFoldError, match="own, which uses JAX's sort at proj"):
        onnx_model.build(folded)


def test_folded_methods_add_no_node():
    def kinds(**tuning):
        graph = onnx_model.build(fold(*with_random_weights(model_with(**tuning)))).graph
        return [node.op_type for node in graph.node]

    config = run_config({"data.source": "demo/digits", "model.peft": "bias,ssf,lora,dora,fact"})
    assert kinds(peft=peft_methods(config)) == kinds()
    assert kinds(prompt_lengths=(50, 50)).count("MatMul") == kinds().count("MatMul")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Seven files, among them a large, finely striped JPEG that is stored on its side."""
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    striped = np.zeros((3000, 2001, 3), np.uint8)
    striped[:1000, ::2, 0] = striped[::3, 900:, 2] = 255
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(striped).save(folder / "striped.jpg", exif=exif, quality=95)
    Image.fromarray(rng.integers(0, 65536, (30, 20), np.uint16)).save(folder / "deep.png")
    noise = Image.fromarray(rng.integers(0, 256, (21, 40, 4), np.uint8))
    noise.save(folder / "clear.png")
    noise.convert("CMYK").save(folder / "print.tif", exif=exif, icc_profile=b"not a profile")
    noise.convert("P").save(folder / "palette.gif")
    noise.convert("L").save(folder / "grey.bmp")
    noise.convert("RGB").save(folder / "web.webp")
    return sorted(folder.iterdir())


@pytest.fixture(scope="module")
def lean_python(tmp_path_factory):
    """Starts a Python that sees onnxruntime, NumPy and Pillow, and no other package."""
    folder = tmp_path_factory.mktemp("packages")
    for name in ("onnxruntime", "numpy", "PIL", "numpy.libs", "pillow.libs"):
        if (package := Path(sysconfig.get_path("platlib"), name)).exists():
            (folder / name).symlink_to(package)

    def run(*arguments):
        command = [sys.executable, "-S", *map(str, arguments)]
        return subprocess.run(
            command, env={"PYTHONPATH": str(folder)}, capture_output=True, text=True
        )

    assert "No module named 'jax'" in run("-c", "import numpy, jax").stderr
    return run


@pytest.mark.parametrize("backbone", ["vit", "swin"])
@pytest.mark.heavy
def test_the_script_gives_predicts_answers_without_jax(
    toy_settings, photos, lean_python, tmp_path, request, capsys, backbone
):
    settings = {"model.backbone": request.getfixturevalue(backbone)}
    settings |= {"data.augment": "rrc", "model.peft": "lora"} if backbone == "swin" else {}
    run = tmp_path / "run"
    assert main(toys.flags(toy_settings | settings, run)) == 0
    assert main(["export", str(run), f"--output={tmp_path / 'model'}"]) == 0
    capsys.readouterr()
    assert main(["predict", str(run), *map(str, photos)]) == 0
    ours = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    expected, script = pib_jax.load(run).predict_proba(photos), tmp_path / "model" / "classify.py"
    for batch in (1, 7):
        _, *rows = csv.reader(
            lean_python(script, *photos, f"--batch_size={batch}").stdout.splitlines()
        )
        assert [row[:2] for row in rows] == [[row["path"], row["label"]] for row in ours]
        assert [row[-1] for row in rows] == [row["foreign"] for row in ours]
        np.testing.assert_allclose(
            np.array([row[3:-1] for row in rows], float), expected, atol=1e-4
        )
    assert lean_python(script, "--check").returncode == 0
    broken = lean_python(script, run / "result.json", photos[0])
    assert (
        broken.returncode == 2
        and "result.json" in broken.stderr
        and len(broken.stdout.splitlines()) == 2
    )


def test_the_script_decodes_as_training_does(photos):
    for path in photos:
        np.testing.assert_array_equal(classify.read(path), decode(path))


def test_the_files_of_an_export(finished_run, tmp_path):
    model = pib_jax.load(finished_run)
    folder = model.export(tmp_path / "model")
    card = json.loads((folder / "model.json").read_text())
    assert (card["format_version"], card["classes"], card["image_size"]) == (
        3,
        list(toys.CLASSES),
        16,
    )
    assert card["backbone"]["licence"] == "mit" and "/" not in card["backbone"]["name"]
    assert card["preprocessing"]["resize"]["filter"] == "bicubic"
    (image,) = onnx.load(folder / "model.onnx").graph.input
    assert [d.dim_param or d.dim_value for d in image.type.tensor_type.shape.dim] == [
        "batch",
        16,
        16,
        3,
    ]

    pixels, expected = (np.load(folder / f"reference_{name}.npy") for name in ("input", "output"))
    np.testing.assert_allclose(model.predict_proba(folder / "reference.png"), expected, atol=1e-5)
    stablehlo = jax.export.deserialize(bytearray((folder / "model.stablehlo").read_bytes()))
    np.testing.assert_allclose(
        stablehlo.call(pixels.repeat(7, axis=0)), expected.repeat(7, axis=0), atol=1e-5
    )
    tensors = load_file(folder / "trained.safetensors")
    assert sum(tensor.size for tensor in tensors.values()) == model.result["trainable_parameters"]
    model.export(folder, formats=["onnx"])
    assert not (folder / "model.stablehlo").exists() and len(list(folder.glob("[!.]*"))) == 9


def test_an_export_that_is_off_fails_and_leaves_nothing(finished_run, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_model.Graph, "activate", lambda self, x, form: self.op("Relu", x))
    with pytest.raises(RunError, match="does not give the run's predictions"):
        pib_jax.load(finished_run).export(tmp_path)
    assert not list(tmp_path.iterdir())


def test_bad_requests(finished_run, tmp_path, refused, monkeypatch):
    command = ("export", finished_run, f"--output={tmp_path}")
    assert "Did you mean 'onnx'" in refused(*command, "--formats=onx")
    (tmp_path / "model.onnx").write_text("mine")
    assert "did not write it" in refused(*command)
    assert "not a writable folder" in refused(
        "export", finished_run, f"--output={tmp_path / 'model.onnx'}"
    )
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert ".[export]" in refused(*command)
