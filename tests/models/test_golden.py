"""Values and gradients against the authors' PyTorch code and against transformers.

Every case, size and setting is read from the folder `PIB_GOLDEN_DIR`.
"""

import json
import os
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util
from safetensors.numpy import load_file

from pib_jax import losses
from pib_jax.models import peft
from pib_jax.models.backbone import load_backbone
from pib_jax.models.tuning import Tuning

GOLDEN = Path(os.environ.get("PIB_GOLDEN_DIR") or Path(__file__).parents[3] / "shared" / "golden")
OBJECTIVE_LIMIT, VALUE_LIMIT, GRADIENT_LIMIT, PRETRAINED_LIMIT = 2e-5, 2e-5, 1e-4, 5e-5
ABSENT = ["absent"]  # Keeps a test in the run, to skip or fail with the reason.


def listed(file, section):
    path = GOLDEN / file
    return list(json.loads(path.read_text())[section]) if path.exists() else ABSENT


def backbone_cases():
    files = [p for p in sorted(GOLDEN.glob("*/*.json")) if p.with_suffix(".safetensors").exists()]
    return [f"{path.parent.name}/{path.stem}" for path in files] or ABSENT


def assert_close(name, actual, expected, limit):
    actual = np.asarray(actual)
    assert actual.size == expected.size, name
    error, scale = np.abs(actual.reshape(expected.shape) - expected).max(), np.abs(expected).max()
    assert error <= limit * scale, f"{name}: off by {error:.2e}, on a scale of {scale:.2e}"


def pib_losses(case, logits, labels, layers, gate_logits):
    settings = case["objective"]
    assert settings["eps"] == losses.terms.EPS
    schedules = {
        name: (value["start"], value["end"]) if isinstance(value, dict) else value
        for name, value in settings.items()
        if name in ("compression", "sufficiency", "alpha", "delta")
    }
    coefficients = losses.Coefficients.create(
        len(layers),
        path_weight=settings["path_weight"],
        label_smoothing=settings["label_smoothing"],
        **schedules,
    )
    result = losses.objective(
        logits,
        labels,
        layers,
        coefficients,
        gate_logits=gate_logits if settings["routing"] else None,
        ramp=case["regularization_scale"],
        normalise=settings["normalization"] == "mean",
    )
    named = {"quality": result.quality, "regularizer": result.regulariser, **result.raw}
    return result.total, {"total": result.total, "task": result.task, "path": result.path, **named}


def check(forward, tensors, value_limit, gradient_limit):
    """Compares every output in the file; the inputs are the tensors that have a gradient."""
    inputs = {name[5:]: tensors[name[5:]] for name in tensors if name.startswith("grad.")}
    (_, outputs), gradients = jax.jit(jax.value_and_grad(forward, has_aux=True))(inputs)
    expected = {n for n in tensors if n not in inputs and not n.startswith("grad.")}
    for name in sorted(expected - {"images", "labels"}):
        assert_close(name, outputs[name], tensors[name], value_limit)
    assert inputs
    for name, gradient in gradients.items():
        assert_close(f"grad.{name}", gradient, tensors[f"grad.{name}"], gradient_limit)


@pytest.mark.parametrize("name", listed("losses.json", "cases"))
def test_objective(require, name):
    case = json.loads(require(GOLDEN / "losses.json").read_text())["cases"][name]
    stored = load_file(GOLDEN / "losses.safetensors")
    tensors = {k.removeprefix(f"{name}."): v for k, v in stored.items() if k.startswith(f"{name}.")}

    def forward(inputs):
        given = tensors | inputs
        layers = [(given[f"tokens.{i}"], given[f"pooled.{i}"]) for i in range(case["layers"])]
        gates = given.get("routing_logits")
        return pib_losses(case, given["logits"], given["labels"], layers, gates)

    check(forward, tensors, OBJECTIVE_LIMIT, OBJECTIVE_LIMIT)


def peft_methods(model):
    methods = []
    if model.get("ssf"):
        methods.append(("ssf", peft.ScaleShift()))
    if lora := model.get("lora"):
        scale = lora["alpha"] / lora["rank"]
        methods.append(("lora", peft.LoRA(lora["rank"], scale, tuple(lora["targets"]))))
    if adapter := model.get("adapter"):
        methods.append(("adapter", peft.Adapter(adapter["dim"], adapter["scale"])))
    return tuple(methods)


def our_variables(inputs):
    """Renames the reference's trainable tensors, and transposes its linear weights."""
    rules = {
        r"prompts\.(\d+)": r"prompts/block\1/tokens",
        r"lora\.(\d+)\.(\w+)\.(\w+)\.weight": r"peft/block\1/\2_lora/\3",
        r"adapter\.(\d+)\.(\w+)\.weight": r"peft/block\1/mlp_adapter/\2",
        r"adapter\.(\d+)\.(\w+)\.bias": r"peft/block\1/mlp_adapter/\2_bias",
        r"ssf\.(\d+)\.(\w+)\.(\w+)": r"peft/block\1/\2_ssf/\3",
        r"ssf\.(\w+)\.(\w+)": r"peft/\1_ssf/\2",
    }
    flat = {
        match.expand(ours): value.T if name.endswith(".weight") else value
        for name, value in inputs.items()
        for theirs, ours in rules.items()
        if (match := re.fullmatch(theirs, name))
    }
    return traverse_util.unflatten_dict(flat, sep="/")


@pytest.mark.parametrize("name", backbone_cases())
def test_backbone(require, name):
    case = json.loads(require(GOLDEN / f"{name}.json").read_text())
    tensors = load_file(GOLDEN / f"{name}.safetensors")
    backbone = load_backbone(str((GOLDEN / name).parent))
    architecture, images = backbone.architecture, tensors["images"]
    params = architecture.fit_image_size(backbone.params, images.shape[1])
    blocks = case["prompted_blocks_zero_based"]
    lengths = tuple(len(tensors.get(f"prompts.{i}", ())) for i in range(architecture.depth))
    tuned = architecture.module(Tuning(lengths, peft=peft_methods(case["model"])))

    def forward(inputs):
        features, layers = tuned.apply({"params": params, **our_variables(inputs)}, images)
        logits = features @ inputs["head.weight"].T + inputs["head.bias"]
        prompted, gates = [layers[i] for i in blocks], inputs.get("routing_logits")
        total, outputs = pib_losses(case, logits, tensors["labels"], prompted, gates)
        bare, _ = architecture.module(Tuning()).apply({"params": params}, images)
        pooled = {f"pooled.{i}": layers[i].pooled for i in blocks}
        return total, {"logits": logits, "features_unprompted": bare, **pooled, **outputs}

    check(forward, tensors, VALUE_LIMIT, GRADIENT_LIMIT)


def pretrained_input(description):
    """Evaluates the file's formula, which is arithmetic on the four indices."""
    formula = description["formula"].split("=", 1)[1].strip()
    assert re.fullmatch(r"(sin|cos|[byxc]|[\d.\s()*/+-])+", formula), formula
    names = dict(zip("byxc", np.indices(description["shape"], dtype=np.float64), strict=True))
    images = eval(formula, {"__builtins__": {}, "sin": np.sin, "cos": np.cos, **names})
    for probe in description["probes"]:
        assert images[tuple(probe["index"])] == pytest.approx(probe["value"], abs=1e-6)
    return images.astype(np.float32)


@pytest.mark.parametrize("name", listed("pretrained.json", "models"))
@pytest.mark.heavy
def test_pretrained(require, name):
    about = json.loads(require(GOLDEN / "pretrained.json").read_text())
    tensors = load_file(GOLDEN / "pretrained.safetensors")
    images, model = pretrained_input(about["input"]), about["models"][name]
    backbone = load_backbone(f"{model['model']}@{model['revision']}")
    module = backbone.architecture.module(Tuning())

    def forward(images):
        params = backbone.architecture.fit_image_size(backbone.params, images.shape[1])
        return jax.jit(module.apply)({"params": params}, jnp.asarray(images))

    features, layers = forward(images)
    assert_close("cls_final", features, tensors[f"{name}.cls_final"], PRETRAINED_LIMIT)
    for index, (layer, expected) in enumerate(
        zip(layers, tensors[f"{name}.cls_blocks"], strict=True)
    ):
        assert_close(f"block {index}", layer.pooled, expected, PRETRAINED_LIMIT)
    for key, expected in tensors.items():
        if match := re.fullmatch(rf"{re.escape(name)}\.cls_final_(\d+)px", key):
            size = int(match[1])
            assert_close(key, forward(images[:, :size, :size])[0], expected, PRETRAINED_LIMIT)
