"""The real steps, traced and lowered for CUDA and TPU with JAX's own checks, on no such device."""

import re

import jax
import numpy as np
import pytest
import toys
from rig import Rig

from configs.study import STAGES
from pib_jax.analysis import observe
from pib_jax.config.build import flatten
from pib_jax.config.files import BUNDLED, read_config
from pib_jax.config.presets import METHODS
from pib_jax.data.loading import patches
from pib_jax.data.loading.loader import Plan
from pib_jax.data.loading.transforms import Cut, Transform
from pib_jax.engine.devices import Devices
from pib_jax.inputs import InputSpec
from pib_jax.models.kernels import Linear
from pib_jax.models.published import BACKBONES
from pib_jax.speed.cases import Case
from pib_jax.speed.ours import Ours
from pib_jax.speed.target import AssumedCards, assumed_cudnn
from pib_jax.suite.planning import make_plan
from pib_jax.train import crops

FORWARD, BACKWARD = "__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"
UNTRAINED = {
    "model.head_init": "zero",
    "model.prompt_init": "normal",
}


class AssumedTpus(AssumedCards):
    platform = "tpu"


DEVICES = {"cuda": AssumedCards, "tpu": AssumedTpus}
on_both = pytest.mark.parametrize("platform", DEVICES)


def lower(platform, step, arguments):
    with assumed_cudnn():
        return step.trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def fused_calls(text):
    return set(re.findall(r"__cudnn\$\w+", text))


def build(platform, backbone, settings=(), kind="train", method="pib_routed", size=16, prompts=3):
    case = Case(kind, method, str(backbone), size, 8, prompts, "auto")
    return Ours(case, dict(settings) | UNTRAINED, DEVICES[platform].choose(2))


def check_training(platform, ours, fused=True):
    text = lower(platform, *ours.call())
    assert ours.choices()["precision"] == "bfloat16" and "all_reduce" in text
    assert fused_calls(text) >= {FORWARD, BACKWARD} if fused else not fused_calls(text)
    return text


def test_197_tokens_and_50_prompts_train_with_cudnn(toy_settings, monkeypatch):
    """JAX refuses to differentiate odd lengths: "Unsupported sequence length Q 197, KV 247"."""
    monkeypatch.setattr(Devices, "platform", "gpu")
    monkeypatch.setattr(Devices, "has_cudnn_attention", True)
    monkeypatch.setattr(Devices, "present", False, raising=False)
    place = "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version"
    monkeypatch.setattr(place, lambda: 92200)
    sizes = {"data.image_size": 112, "model.prompt_length": 50, "train.precision": "auto"}
    assert BACKWARD in Rig(toy_settings | sizes).lowered("cuda")


@pytest.mark.parametrize("prompts", ["deep", "shallow"])
@pytest.mark.parametrize(("size", "length"), [(16, 1), (16, 4), (24, 6), (24, 7)])
def test_odd_and_even_numbers_of_tokens_and_prompts(vit, size, length, prompts):
    check_training(
        "cuda", build("cuda", vit, {"model.prompts": prompts}, size=size, prompts=length)
    )


@on_both
@pytest.mark.parametrize("method", METHODS)
def test_every_method(vit, platform, method):
    ours = build(platform, vit, method=method)
    if method == "linear":  # Nothing below the head gets a gradient.
        assert fused_calls(lower(platform, *ours.call())) <= {FORWARD}
    else:
        check_training(platform, ours, fused=platform == "cuda")


@on_both
@pytest.mark.parametrize("kind", ["vit", "swin"])
@pytest.mark.heavy
def test_remat_with_noise_and_odd_shallow_prompts(request, platform, kind):
    settings = {"train.remat": True, "model.drop_path": 0.1, "model.prompt_dropout": 0.1}
    for prompts in ("deep", "shallow"):
        ours = build(platform, request.getfixturevalue(kind), settings | {"model.prompts": prompts})
        check_training(platform, ours, fused=(platform, kind) == ("cuda", "vit"))


@on_both
@pytest.mark.parametrize("kind", ["vit", "swin"])
def test_evaluation_and_diagnostics(request, platform, kind):
    ours = build(platform, request.getfixturevalue(kind), kind="eval")
    step, (frozen, trainable, batch) = ours.call()
    looking = observe._make_step(ours.engine.model, ours.engine.devices, pictured=(0,))
    expected = {FORWARD} if (platform, kind) == ("cuda", "vit") else set()
    for text in (
        lower(platform, step, (frozen, trainable, batch)),
        lower(platform, looking, (frozen, trainable, batch.image, batch.mask)),
    ):
        assert fused_calls(text) == expected and "all_gather" in text


@pytest.mark.parametrize(
    "settings", [{"train.attention": "xla"}, {"train.deterministic": True}, {"train.layout": "cpu"}]
)
def test_the_keys_that_turn_cudnn_off(vit, settings):
    check_training("cuda", build("cuda", vit, settings), fused=False)


@pytest.mark.parametrize(("pool", "recomputes"), [(2**30, False), (2**14, True)])
def test_a_card_without_room_recomputes_in_any_recipe(vit, pool, recomputes):
    devices = AssumedCards(AssumedCards.choose(1).local, pool)
    ours = Ours(Case("train", "vpt", str(vit), 16, 8, 3, "auto"), devices=devices)
    assert ours.engine.model.tuning.kernels.remat == recomputes


def test_heads_that_cudnn_cannot_take_use_xla(tmp_path):
    narrow_heads = toys.write_checkpoint(tmp_path, toys.vit_weights(), num_heads=4)
    check_training("cuda", build("cuda", narrow_heads), fused=False)


@pytest.mark.parametrize(
    ("capability", "precision", "attention"),
    [
        ("7.5", "float32", "xla"),
        ("8.0", "bfloat16", "cudnn"),
        ("12.0", "bfloat16", "cudnn"),
        ("gfx906", "float32", "xla"),
        ("gfx90a", "bfloat16", "xla"),
        ("gfx942", "bfloat16", "xla"),
        ("gfx1030", "float32", "xla"),
        ("gfx1100", "bfloat16", "xla"),
    ],
)
def test_what_each_card_gets(vit, monkeypatch, capability, precision, attention):
    monkeypatch.setattr(AssumedCards, "_capability", capability)
    assert build("cuda", vit).choices() == {"precision": precision, "attention": attention}


@on_both
def test_float32_asks_for_exact_products(vit, platform):
    text = lower(platform, *build(platform, vit, {"train.precision": "float32"}).call())
    products = re.findall(r"stablehlo.dot_general.*", text)
    assert products and all("[HIGHEST, HIGHEST]" in line for line in products)
    assert "bf16" not in text and not fused_calls(text)


@pytest.mark.parametrize(
    ("platform", "triton", "left_to_cublas"),
    [
        ("cuda", "", True),
        ("cuda", "=false", True),
        ("cuda", "=true", False),
        ("tpu", "=false", False),
    ],
)
def test_only_cublas_gets_a_bias_and_gelu_in_bfloat16(
    vit, monkeypatch, platform, triton, left_to_cublas
):
    def layer(x, kernel, bias):
        return kernels.activate(kernels.dense(x, Linear(kernel, bias), x.dtype), "exact")

    monkeypatch.setenv("XLA_FLAGS", triton and f"--xla_gpu_enable_triton_gemm{triton}")
    kernels = build(platform, vit).engine.model.tuning.kernels
    matrix = jax.ShapeDtypeStruct((8, 8), jax.numpy.bfloat16)
    text = lower(platform, jax.jit(layer), (matrix, matrix, np.zeros(8, np.float32)))
    dtypes = set(re.findall(r"stablehlo\.(?:add|tanh) .*8x8x(\w+)>", text))
    assert dtypes == {"bf16" if left_to_cublas else "f32"}


@on_both
def test_augmentation_on_the_device(platform):
    devices, transform = DEVICES[platform].choose(2), Transform(InputSpec(16), "rrc")
    cuts = [Cut(np.zeros((9 + i, 30, 3), np.uint8), 0, False) for i in range(4)]
    labels = np.arange(4, dtype=np.int32)
    packed, side = patches.pack(cuts, labels, transform, 2)
    text = lower(
        platform, crops.make_finish(devices, InputSpec(16), side), (devices.split(packed),)
    )
    assert "-> (tensor<2x2x16x16x3xui8>" in text
    bank = devices.place((np.zeros((4, 16, 16, 3), np.uint8), labels))
    plan = devices.split(crops.joined(Plan(labels[None], labels[None], labels[None] > 1)))
    assert "-> (tensor<2x2x16x16x3xui8>" in lower(platform, crops.make_draw(devices), (plan, *bank))


@pytest.mark.heavy
@on_both
@pytest.mark.parametrize("backbone", {str(row.shape): n for n, row in BACKBONES.items()}.values())
def test_each_backbones_shape(platform, backbone):
    ours = build(platform, backbone, size=224, prompts=50)
    check_training(platform, ours, fused=platform == "cuda" and "swin" not in backbone)


def bundled_columns():
    for file in sorted(BUNDLED.glob("[a-z]*.py")):
        arguments = {"folder": ["demo/digits"], "study": STAGES}.get(file.stem, [""])
        for argument in arguments:
            given = read_config(f"{file.stem}:{argument}".rstrip(":"), [])
            plan = make_plan({"data.source": "demo/digits"} | given)
            for cell in plan.cells([next(iter(plan.tasks))]):
                yield plan.finals(cell, plan.choices(cell)[0])[0].config()


@pytest.mark.heavy
def test_every_column_of_every_bundled_config(tmp_path):
    """With a narrow backbone of the real depth. Columns that share a step are lowered once.

    Only CUDA has rules about shapes, and a TPU gets each method and backbone above.
    """
    deep, seen = toys.write_checkpoint(tmp_path, toys.vit_weights(depth=12)), set()
    small = {"data.image_size": 16, "train.batch_size": 8, "train.precision": "auto"}
    for config in bundled_columns():
        ours = build("cuda", deep, flatten(config) | small | {"auto": ()})
        if ours.spec not in seen:
            seen.add(ours.spec)
            assert FORWARD in lower("cuda", *ours.call()), config
    assert len(seen) > 25
