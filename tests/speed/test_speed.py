"""`pib speed`, and that its PyTorch baseline computes our loss."""

import dataclasses
import itertools
import json
from collections import Counter

import jax
import pytest
import toys
from PIL import Image
from sklearn.datasets import load_sample_images

from pib_jax import losses
from pib_jax.commands import parser, speed
from pib_jax.inputs import InputSpec
from pib_jax.main import main
from pib_jax.models.backbone import load_backbone, spec_of
from pib_jax.models.classifier import Classifier
from pib_jax.models.published import BACKBONES
from pib_jax.models.tuning import Tuning
from pib_jax.speed import agreement
from pib_jax.speed.cases import Case
from pib_jax.speed.ours import Ours


def tiny(vit):
    return ["speed", f"--backbone={vit}", "--image_size=16", "--batch_size=4", "--rounds=2"]


@pytest.mark.heavy
def test_speed_reports_each_case(vit, tmp_path, capsys):
    output = tmp_path / "speed.json"
    assert main([*tiny(vit), "--train_prompts=3", "--eval_prompts=", f"--output={output}"]) == 0
    report = json.loads(output.read_text())
    cases = [(case["kind"], case["method"], case["prompt_length"]) for case in report["cases"]]
    assert cases == [("train", "pib_routed", 3), ("train", "vpt", 3)]
    for case in report["cases"]:
        assert 0 < case["slowest_images_per_second"] <= case["images_per_second"]
        assert 0 < case["share_of_matrix_rate"] < 1 and case["peak_memory_mb"] > 50
    assert "regularisers take" in capsys.readouterr().out


@pytest.mark.heavy
def test_speed_beside_pytorch(vit, tmp_path):
    cases = ["--train_prompts=", "--eval_prompts=2", f"--output={tmp_path / 'speed.json'}"]
    assert main([*tiny(vit), "--peer", "--no_compile", *cases]) == 0
    (case,) = json.loads((tmp_path / "speed.json").read_text())["cases"]
    assert case["peer_images_per_second"] == case["peers"]["eager"]["images_per_second"] > 0


@pytest.mark.heavy
def test_the_default_recipe_beside_peft(vit, tmp_path, capsys):
    flags = ["--peer", "--no_compile", "--recipe=tuned", f"--output={tmp_path / 'speed.json'}"]
    assert main([*tiny(vit), *flags, "--eval_prompts="]) == 0
    (case,) = json.loads((tmp_path / "speed.json").read_text())["cases"]
    assert (case["recipe"], case["prompt_length"]) == ("tuned", 10)
    assert case["peer_images_per_second"] > 0 and "peft, eager" in capsys.readouterr().out


@pytest.mark.heavy
def test_pefts_lora_trains_as_many_weights_as_ours_and_is_merged_to_evaluate(vit):
    from pib_jax.speed.peer import Peer

    case = Case("train", "pib_routed", str(vit), 16, 4, 10, "float32", recipe="tuned")
    ours, shape = Ours(case).state().trainable["peft"], vars(spec_of(str(vit)).architecture)
    for kind, expected in (("train", sum(x.size for x in jax.tree.leaves(ours))), ("eval", 0)):
        (peer := Peer(dataclasses.replace(case, kind=kind), shape, False, False)).run(1)
        weights = peer._model.backbone.named_parameters()
        assert sum(x.numel() for name, x in weights if "lora" in name) == expected


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], {"vit_b16_in21k 224 8": 4, "dinov2_s14 112 16": 2, "dinov2_b14 224 8": 2}),
        (["--train_prompts=5", "--batch_size=2"], {"vit_b16_in21k 224 2": 2}),
        (["--recipe=tuned", "--target=t4"], {"dinov2_s14 112 64": 2, "dinov2_b14 224 64": 2}),
        (["--recipe=tuned", "--backbone=mae_b16", "--eval_prompts="], {"mae_b16 224 8": 1}),
    ],
)
def test_which_cases_the_flags_ask_for(flags, expected):
    cases = speed._cases(parser.parse(["speed", *flags]))
    assert Counter(f"{c.backbone} {c.image_size} {c.batch_size}" for c in cases) == expected


def test_bfloat16_agrees_with_float32(vit, capsys):
    assert main([*tiny(vit), "--agreement"]) == 0
    assert "bfloat16 against float32" in capsys.readouterr().out


def test_a_miss_fails_and_comes_with_a_control(vit, monkeypatch, capsys):
    monkeypatch.setattr(agreement, "LOSS_LIMIT", 0)
    assert main([*tiny(vit), "--agreement"]) == 1
    *forms, control = capsys.readouterr().out.splitlines()
    assert all(line.endswith("FAILED") for line in forms) and control.startswith("As a control")


@pytest.mark.heavy
def test_agreement_says_when_its_weights_are_random(monkeypatch, capsys):
    row = BACKBONES["moco_v3_b16"]
    row = dataclasses.replace(row, shape=row.shape | {"depth": 1, "mlp_width": 8})
    monkeypatch.setitem(BACKBONES, "moco_v3_b16", row)
    flags = ["--backbone=moco_v3_b16", "--image_size=32", "--train_prompts=2"]
    assert main(["speed", "--agreement", *flags]) == 0
    assert "These are random weights" in capsys.readouterr().out


@pytest.mark.heavy
def test_the_real_dinov2_b_agrees_in_bfloat16(tmp_path):
    """One of its heads has a key bias of up to 80, which random weights do not show."""
    for label, photo in enumerate(load_sample_images().images):
        (folder := tmp_path / "train" / str(label)).mkdir(parents=True)
        for index, (top, left) in enumerate(itertools.product((0, 200), (0, 140, 280, 410))):
            crop = photo[top : top + 224, left : left + 224]
            Image.fromarray(crop).save(folder / f"{index}.png")
    flags = ["--agreement", "--backbone=dinov2_b14", "--train_prompts=50", f"--data={tmp_path}"]
    # XLA's CPU code would otherwise skip some of the roundings that a GPU makes.
    env = {"XLA_FLAGS": "--xla_allow_excess_precision=false"}
    output, errors = toys.launch(["speed", *flags], env=env).communicate()
    assert output.count(": ok") == 2 and "random" not in output, output + errors


def test_a_cpu_holds_the_frozen_weights_once(vit):
    ours = Ours(Case("eval", "vpt", str(vit), 16, 4, 1, "float32"))
    placed, loaded = (
        tree["block0"]["fc1"]["kernel"]
        for tree in (ours.engine.frozen, ours.engine.backbone.params)
    )
    assert placed.unsafe_buffer_pointer() == loaded.ctypes.data


def test_bad_flags(refused):
    assert "--train_prompts takes a whole number" in refused("speed", "--train_prompts=a")
    assert "nothing to time" in refused("speed", "--train_prompts=", "--eval_prompts=")


@pytest.mark.parametrize(("name", "published"), [("vit_b16_in21k", 17.56), ("swin_b_in22k", 15.43)])
def test_the_operation_count_is_the_published_one(name, published):
    """In billions of multiply-adds, with every block in full."""
    each = spec_of(name).operations(224, 0)
    assert each.embedding + each.dense + each.attention == pytest.approx(2e9 * published, rel=1e-3)


@pytest.mark.heavy
def test_the_baseline_computes_our_loss_and_gradients(vit):
    import torch

    from pib_jax.speed import peer

    backbone = load_backbone(str(vit))
    network = peer.build_vit(vars(backbone.architecture), 16)
    network.load_state_dict({k: torch.from_numpy(v) for k, v in toys.vit_weights().items()})
    torch.manual_seed(0)
    theirs = peer.PromptedViT(network, 3, 5)
    pixels, labels = Case("train", "", "", 16, 7, 3, "float32").batch()
    with torch.enable_grad():
        logits, layers = theirs(torch.from_numpy(pixels))
        expected = peer.routed_loss(logits, layers, torch.from_numpy(labels).long(), theirs.gates)
        expected.backward()

    def as_ours(read):
        prompts = {f"block{i}": {"tokens": x} for i, x in enumerate(read(theirs.prompts))}
        head = {"kernel": read(theirs.head.weight).T, "bias": read(theirs.head.bias)}
        return {"prompts": prompts, "head": head, "gates": read(theirs.gates)}

    def ours(trainable):
        model = Classifier(
            backbone.architecture, Tuning((3, 3)), 5, InputSpec(16), *backbone.pixels
        )
        logits, _, layers = model.apply(backbone.params, trainable, pixels)
        coefficients = losses.Coefficients.create(2)
        return losses.objective(
            logits, labels, layers, coefficients, gate_logits=trainable["gates"]
        )[0]

    loss, gradient = jax.jit(jax.value_and_grad(ours))(as_ours(lambda x: x.detach().numpy()))
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    toys.assert_trees_close(gradient, as_ours(lambda x: x.grad.numpy()), rtol=1e-3, atol=1e-5)
