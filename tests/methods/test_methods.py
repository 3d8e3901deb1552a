"""Adapter+, VFPT, PACE and full fine-tuning, against their formulas written out by hand."""

import ast
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.special
import toys
from rig import Rig

from pib_jax import extend
from pib_jax.config.keys import KEYS
from pib_jax.engine.devices import first_copy
from pib_jax.inputs import InputSpec
from pib_jax.main import main
from pib_jax.methods import adapter_plus, convpass, dora, fact, pace, vfpt
from pib_jax.models.backbone import load_backbone
from pib_jax.models.classifier import Classifier

PIXELS = np.random.default_rng(1).integers(0, 256, (6, 16, 16, 3), np.uint8)
IMAGES = np.float32(PIXELS / 127.5 - 1)
WEIGHTS = toys.vit_weights()
PARTS = {
    "adapter_plus": adapter_plus.AdapterPlus,
    "vfpt": vfpt.FourierPrompts,
    "pace": pace.NoisyLoRA,
}


def tuned(vit, **tuning):
    """A function from any random keys to the features, and the random weights that it uses."""
    backbone, rng = load_backbone(str(vit)), np.random.default_rng(0)
    model = Classifier(
        backbone.architecture, extend.Tuning(**tuning), 3, InputSpec(16), *backbone.pixels
    )
    weights = jax.tree.map(lambda x: np.float32(rng.normal(0, 0.3, x.shape)), model.init(0))
    return jax.jit(
        lambda keys: model.apply(backbone.params, weights, PIXELS, keys).features
    ), weights


def test_adapter_plus_follows_each_block(vit):
    features, weights = tuned(vit, peft=(("a", adapter_plus.AdapterPlus(3)),))

    def edit(block, site, x, y):
        if site != "stream":
            return y
        own = weights["peft"][f"block{block}"]["stream_a"]
        hidden = np.asarray(y) @ own["down"] + own["down_bias"]
        return y + own["scale"] * (hidden * scipy.special.ndtr(hidden) @ own["up"] + own["up_bias"])

    expected = toys.plain_vit(WEIGHTS, IMAGES, {}, edit=edit)[0][:, 0]
    np.testing.assert_allclose(features(None), expected, atol=2e-5)


def in_training(method, weights, x, block=0, images=4000):
    def one(key):
        return method.apply(
            weights, x, 0 * x, jnp.float32, extend.Context("", block, 4, key, jnp.float32)
        )

    return np.asarray(jax.vmap(one)(jax.random.split(jax.random.key(0), images)))


def test_adapter_plus_starts_small_and_drops_whole_images():
    method, x = adapter_plus.AdapterPlus(64, 0.25), np.ones((3, 64), np.float32)
    weights = method.init(jax.random.key(0), 64, 64)
    assert np.abs(weights["up"]).max() <= 0.02 and 0.008 < weights["down"].std() < 0.01
    plain = method.apply(weights, x, 0 * x, None, extend.Context("", 0, 4, None, jnp.float32))
    updates = in_training(method, weights, x)
    kept = updates.any(axis=(1, 2))
    assert kept.mean() == pytest.approx(0.75, abs=0.02)
    np.testing.assert_allclose(
        updates[kept], np.broadcast_to(plain / 0.75, updates[kept].shape), rtol=1e-3, atol=1e-8
    )


@pytest.mark.parametrize(("share", "count"), [(0.0, 0), (0.58, 29), (1.0, 50)])
def test_vfpt_is_the_real_part_of_two_dft_matrices(vit, share, count):
    features, weights = tuned(
        vit, prompt_lengths=(50, 50), prompt_transform=vfpt.FourierPrompts(share)
    )

    def prompts(tokens):
        spectrum = scipy.linalg.dft(count) @ tokens[:count] @ scipy.linalg.dft(toys.WIDTH)
        return np.float32(np.concatenate([spectrum.real, tokens[count:]]))

    expected = toys.plain_vit(WEIGHTS, IMAGES, dict(enumerate(map(prompts, weights["prompts"]))))
    np.testing.assert_allclose(features(None), expected[0][:, 0], atol=2e-5)


@pytest.mark.parametrize(("block", "sigma"), [(0, 1.2), (3, 0.3)])
def test_paces_noise_is_normal_per_channel_and_shared_by_an_images_tokens(block, sigma):
    weights = {"down": np.ones((5, 1), "f"), "up": np.ones((1, 5), "f"), "bias": np.ones(5, "f")}
    noise = in_training(pace.NoisyLoRA(1), weights, np.ones((3, 5), "f"), block) / 6
    assert (noise == noise[:, :1]).all()
    np.testing.assert_allclose(noise.mean(axis=0), 1, atol=0.06 * sigma)
    np.testing.assert_allclose(np.cov(noise[:, 0].T), sigma**2 * np.eye(5), atol=0.08 * sigma**2)


@pytest.mark.heavy
def test_paces_step_is_two_noisy_passes_of_a_textbook_vit(toy_settings):
    """A method that only listens reports the key of each site, from which the noise follows."""
    heard = []

    @dataclasses.dataclass(frozen=True)
    class Overheard(pace.NoisyLoRA):
        def apply(self, weights, x, y, dtype, context):
            if context.training:
                noise = jax.random.normal(context.key, y.shape[-1:])
                jax.debug.callback(
                    lambda block, noise: heard.append((int(block), context.site, np.array(noise))),
                    *(context.block, noise),
                    ordered=False,
                )
            return super().apply(weights, x, y, dtype, context)

    extend.add_peft("overheard", Overheard)
    settings = toy_settings | {"method": "vpt", "model.peft": "overheard", "data.balanced": False}
    settings |= {"loss.ramp_fraction": 0, "train.batch_size": 1}

    def step(settings):
        heard.clear()
        rig = Rig(settings, random_head=True, random_peft=True)
        (batch,) = rig.batches(1)
        (report,) = first_copy(rig.run([batch]))
        jax.effects_barrier()
        return rig, batch, report

    # Callbacks come in any order, so a step of one pass tells which draws are the first's.
    step(settings)
    first = {(block, site): noise for block, site, noise in heard}
    rig, batch, report = step(settings | {"loss.terms": "pace", "loss.weights.pace": 0.5})
    second = {(b, site): noise for b, site, noise in heard if (noise != first[b, site]).any()}
    # The prompts and the tokens each report the same.
    assert len(first) == len(second) == 8 and len({n.tobytes() for *_, n in heard}) == 16
    images, start = np.float32(np.array(batch.image[0]) / 127.5 - 1), rig.start
    prompts = {block: start["prompts"][f"block{block}"]["tokens"] for block in (0, 1)}

    def logits(draws):
        def edit(block, site, x, y):
            if site == "stream":
                return y
            own = start["peft"][f"block{block}"][f"{site}_overheard"]
            noise = 1 + 1.2 * (1 - block / 2) * draws[block, site]
            return y + noise * (x @ own["down"] @ own["up"] + own["bias"])

        return (
            toys.plain_vit(WEIGHTS, images, prompts, edit=edit)[0][0, 0] @ start["head"]["kernel"]
        )

    passes = logits(first), logits(second)
    distance = float(np.square(passes[0] - passes[1]).sum())
    task = -scipy.special.log_softmax(passes[0])[int(batch.label[0, 0])]
    assert report.totals["pace"] == pytest.approx(distance, rel=1e-4)
    assert report.totals["train_loss"] == pytest.approx(task + distance / 2, rel=1e-4)


LATER = {"dora": dora.DoRA, "convpass": convpass.Convpass, "fact": fact.FacT}


@pytest.mark.parametrize("name", PARTS | LATER)
def test_a_bundled_method_imports_only_public_names_and_has_its_keys_defaults(name):
    tree = ast.parse((toys.ROOT / "pib_jax" / "methods" / f"{name}.py").read_text())
    modules = {a.name for n in ast.walk(tree) if isinstance(n, ast.Import) for a in n.names}
    ours = (n for n in ast.walk(tree) if isinstance(n, ast.ImportFrom) and "pib_jax" in n.module)
    assert {a.name for n in ours for a in n.names} <= set(extend.__all__)
    assert not any("pib_jax" in module for module in modules)
    own = {
        key.rsplit(".")[-1]: KEYS[key].default for key in KEYS if key.startswith(f"peft.{name}.")
    }
    assert own == dataclasses.asdict((PARTS | LATER)[name]())


@pytest.mark.heavy
def test_added_as_a_users_own_they_give_the_same_losses_on_any_devices(toy_settings):
    """All three at once, with PIB's regularisers."""
    extend.add_prompt_transform("fourier", vfpt.FourierPrompts)
    extend.add_loss("agreement", pace.consistency)

    def losses(peft, transform, term, devices):
        settings = {
            "model.peft": peft,
            "model.prompt_transform": transform,
            "train.devices": devices,
        }
        settings |= {"loss.terms": f"compression,sufficiency,path,{term}", "loss.ramp_fraction": 0}
        rig = Rig(toy_settings | settings | {"model.drop_path": 0.1}, random_head=True)
        return rig.losses(rig.batches(3), "train_loss")

    bundled = losses("pace,adapter_plus", "vfpt", "pace", 1)
    # The noise follows from a method's name, so the user's take the names of the bundled ones.
    extend.add_peft("pace", pace.NoisyLoRA)
    extend.add_peft("adapter_plus", adapter_plus.AdapterPlus)
    assert losses("pace,adapter_plus", "fourier", "agreement", 4) == pytest.approx(
        bundled, rel=1e-4
    )


@pytest.mark.heavy
@pytest.mark.parametrize("method", [*PARTS, "full"])
def test_each_trains_resumes_exports_and_is_diagnosed(toy_settings, tmp_path, method):
    settings = toy_settings | {"method": method, "train.epochs": 8, "train.select": "last"}
    (stop := tmp_path / "stop.py").write_text(toys.signal_at_step("SIGTERM", 4))
    toys.finish(
        toys.launch([*toys.flags(settings, run := tmp_path / "run"), f"--extension={stop}"]), -15
    )
    assert main(toys.flags(settings, run)) == 0
    result = toys.result(run)
    assert result["resumed_from_step"] == 4 and result["test_accuracy"] > 50
    assert ("pretrained" in result["parameters_by_partition"]) == (method == "full")
    assert main(["export", str(run), f"--output={tmp_path / 'model'}"]) == 0
    flags = [f"--output={tmp_path / 'out'}", "--robustness_images=0", "--devices=1", "--images=16"]
    assert main(["diagnose", str(run), *flags]) == 0


@pytest.mark.heavy
@pytest.mark.parametrize("family", ["vit", "swin"])
def test_full_takes_pytorchs_step_with_layer_decay(toy_settings, tmp_path, family):
    import timm
    import torch

    torch.manual_seed(0)
    name, arguments = {
        "vit": (
            "vit_tiny_patch16_224",
            {"patch_size": 8, "depth": 3, "num_heads": 2, "init_values": 0.5},
        ),
        "swin": (
            "swin_tiny_patch4_window7_224",
            {"depths": (2, 1), "num_heads": (2, 2), "window_size": 2},
        ),
    }[family]
    arguments |= {"img_size": 16, "embed_dim": 16}
    theirs = timm.create_model(name, num_classes=0, drop_path_rate=0, **arguments)
    for weights in theirs.parameters():
        weights.data += 0.2 * torch.randn_like(weights)

    def saved(folder):
        arrays = {key: value.numpy().copy() for key, value in theirs.state_dict().items()}
        return toys.write_checkpoint(tmp_path / folder, arrays, **arguments)

    settings = {"method": "full", "model.backbone": saved("before"), "train.optimizer": "sgd"}
    settings |= {
        "train.learning_rate": 1,
        "train.rate_scale.pretrained": 0.5,
        "train.layer_decay": 0.6,
    }
    settings |= {"train.weight_decay": 0, "train.warmup_fraction": 0, "train.devices": 2}
    rig = Rig(toy_settings | settings, random_head=True)
    (batch,) = rig.batches(1)
    images, labels = (torch.tensor(np.concatenate(part)) for part in (batch.image, batch.label))
    rig.run([batch])

    logits = theirs(images.permute(0, 3, 1, 2) / 127.5 - 1) @ torch.tensor(
        rig.start["head"]["kernel"]
    )
    torch.nn.functional.cross_entropy(logits, labels.long()).backward()
    heights = {"cls_token": 0, "pos_embed": 0, "patch_embed": 0, "norm": 4}
    heights |= {"blocks.0": 1, "blocks.1": 2, "blocks.2": 3}
    heights |= {"layers.0.blocks.0": 1, "layers.0.blocks.1": 2, "layers.1": 3}
    for key, weights in theirs.named_parameters():
        height = next(value for start, value in heights.items() if key.startswith(start))
        weights.data -= 0.5 * 0.6 ** (4 - height) * weights.grad
    expected, before = load_backbone(str(saved("after"))).params, rig.start["pretrained"]
    steps = (
        jax.tree.map(np.subtract, after, before)
        for after in (rig.trainable()["pretrained"], expected)
    )
    toys.assert_trees_close(*steps, rtol=1e-3, atol=1e-6)
