"""The hooks of `pib_jax.extend`, and the model in a loop of the user's own."""

import dataclasses
import json
import shutil
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toys
from rig import Rig

import pib_jax
from pib_jax import extend, losses
from pib_jax.config.build import full_name
from pib_jax.config.extensions import OWN_NAMES
from pib_jax.models.backbone import spec_of
from pib_jax.pipeline.request import run_config
from pib_jax.speed.cases import Case
from pib_jax.speed.ours import Ours
from pib_jax.store.run_folder import RunFolder

PIXELS = np.random.default_rng(1).integers(0, 256, (4, 16, 16, 3), np.uint8)


def fit(toy_settings, workdir, **more):
    settings = toy_settings | more
    return pib_jax.fit(settings.pop("data.source"), workdir=workdir, **settings)


@pytest.mark.parametrize(("normalise", "expected"), [(True, -2.0), (False, -12.0)])
def test_a_negative_regulariser_is_scaled_by_its_size_or_not_at_all(normalise, expected):
    extend.add_regulariser("reward", lambda layer: -layer.pooled[:, 0], normalise=normalise)
    layers = [(jnp.ones((2, 3, 4)), jnp.full((2, 4), value)) for value in (4.0, 8.0)]
    weights = losses.Coefficients.create(2, reward=1.0)
    result = losses.objective(jnp.zeros((2, 2)), jnp.arange(2), layers, weights, terms=["reward"])
    assert result.regulariser == pytest.approx(expected)


def test_a_term_cannot_take_the_name_of_a_field_in_the_log_or_of_pibs_own(finished_run):
    for name in [*toys.history(finished_run)[0], "path"]:
        with pytest.raises(pib_jax.UserError, match="Choose another name"):
            extend.add_regulariser(name, lambda layer: layer.pooled[:, 0])


@dataclasses.dataclass(frozen=True)
class Gain:
    gain: float = 2.0
    sites = ("proj",)

    def init(self, key, inputs, outputs):
        return {"gain": jnp.zeros(outputs)}

    def apply(self, weights, x, y, dtype):
        return y * (1 + self.gain * weights["gain"])


@pytest.mark.parametrize("name", ["pace", "lora", "vfpt", "linear"])
def test_a_users_method_takes_the_place_of_a_built_in_one(toy_settings, name):
    extend.add_peft(name, Gain)
    rig = Rig(toy_settings | {"method": name})
    assert rig.config.peft[name].to_dict() == {"gain": 2.0} and not rig.config.loss.terms
    assert rig.job.engine.model.tuning.peft == ((name, Gain()),) and name in OWN_NAMES


def test_a_method_that_draws_no_noise_gets_no_key(toy_settings):
    seen = set()

    @dataclasses.dataclass(frozen=True)
    class Plain(Gain):
        draws_noise = False

        def apply(self, weights, x, y, dtype, context):
            seen.add(context.training)
            return super().apply(weights, x, y, dtype)

    extend.add_peft("plain", Plain)
    Rig(toy_settings | {"method": "plain"}).lowered("cpu")
    assert seen == {False}


def test_a_part_of_another_kind_leaves_nothing_of_the_built_in_one(toy_settings):
    extend.add_prompt_transform("lora", Shared)
    with pytest.raises(pib_jax.UserError, match="Unknown PEFT method 'lora'"):
        Rig(toy_settings | {"model.peft": "lora"})
    extend.add_regulariser("pace", lambda layer: layer.pooled[:, 0])
    spec = Rig(toy_settings | {"loss.terms": "pace"}).job.spec
    assert spec.terms == ("pace",) and not spec.output_losses


def test_a_users_backbone_takes_the_place_of_a_published_one():
    mine = extend.random_backbone(extend.ViTSpec(16, 1, 2, 16, 8), 16)
    extend.add_backbone("dinov2_s14", lambda: mine)
    assert spec_of("dinov2_s14").architecture == mine.architecture
    assert Ours(Case("eval", "vpt", "dinov2_s14", 16, 2, 1, "float32")).engine.backbone is mine


def test_a_run_with_its_own_part_of_a_later_name_opens_and_says_so(finished_run, tmp_path, caplog):
    run = shutil.copytree(finished_run, tmp_path / "run")
    config = json.loads((run / "config.json").read_text())
    config["loss"]["weights"]["pace"] = [0.01, 0.1]
    (run / "config.json").write_text(json.dumps(config))
    with pytest.raises(pib_jax.UserError, match="pace takes a number"):
        pib_jax.load(run)
    own, folder = {"extensions": {"pace": {"copy": "mine.py", "sha256": ""}}}, RunFolder(run)
    folder.write("result.json", folder.result() | own)
    folder.write("inputs.json", folder.inputs() | own)
    assert pib_jax.load(run).classes == toys.CLASSES and "a pace of its own" in caplog.text


def test_a_probe_alone_trains_no_backbone():
    settings = {"data.source": "demo/digits", "method": "full", "train.probe_only": True}
    assert not run_config(settings).model.train_backbone


def test_a_short_name_still_means_its_key():
    released = json.loads((toys.ROOT / "tests/released/fcf04bd/interface.json").read_text())["keys"]
    names = [name for name in released if not name.startswith(("suite.", "recipe_edition"))]
    for name in names:
        short = name.rsplit(".")[-1]
        if sum(other.rsplit(".")[-1] == short for other in names) == 1:
            assert full_name(short) == name


@dataclasses.dataclass(frozen=True)
class Shared:
    def init(self, key, prompts):
        return {"common": prompts[0], "offsets": jax.random.normal(key, (len(prompts), 1, 1))}

    def apply(self, weights):
        return list(weights["common"] + weights["offsets"])


def test_prompts_can_share_weights_across_blocks(toy_settings, tmp_path):
    extend.add_prompt_transform("shared", Shared)
    model = fit(toy_settings, tmp_path, method="shared")
    assert model.result["parameters_by_partition"]["prompts"] == 3 * toys.WIDTH + toys.DEPTH
    first, second = (
        slot["tokens"] for slot in pib_jax.load(tmp_path).variables["prompts"].values()
    )
    assert np.ptp(first - second) < 1e-5 < np.abs(first - second).max()


def test_a_loss_can_call_the_model_on_other_images_even_with_a_head_alone(toy_settings):
    def mirrored(forward):
        other = forward.again(forward.images[:, :, ::-1], training=False)
        return jnp.abs(forward.logits - other.logits).sum(axis=1)

    extend.add_loss("mirrored", mirrored, weight=3)
    settings = {"method": "linear", "loss.terms": "mirrored", "data.augment": "none"}
    rig = Rig(toy_settings | settings | {"loss.ramp_fraction": 0}, random_head=True)
    (batch,) = rig.batches(1)
    images = np.float32(np.array(batch.image[0]) / 127.5 - 1)
    plain, flipped = (
        toys.plain_vit(toys.vit_weights(), x, {})[0][:, 0] @ rig.start["head"]["kernel"]
        for x in (images, images[:, :, ::-1])
    )
    expected = 3 * np.abs(plain - flipped).sum(axis=1).mean()
    assert rig.losses([batch], "regulariser_loss") == [pytest.approx(expected, rel=1e-4)]


class Noisy(nn.Module):
    @nn.compact
    def __call__(self, images, rng_keys=None, pooled_only=False):
        x = nn.Dense(8)(images.mean(axis=(1, 2)))
        x *= self.variable("peft", "gain", jnp.ones, 8).value
        if rng_keys is not None:
            x += jax.vmap(lambda key: jax.random.normal(key, (8,)))(rng_keys)
        return x, (extend.LayerState(x[:, None], x),)


@dataclasses.dataclass(frozen=True)
class NoisySpec:
    depth: int = 1
    patch: int = 8

    def module(self, tuning):
        return Noisy()

    def check_image_size(self, size):
        pass

    def fit_image_size(self, params, size):
        return params


def test_an_architecture_of_ones_own_trains_its_weights_and_gets_a_key(toy_settings):
    extend.add_backbone("noisy", lambda: extend.random_backbone(NoisySpec(), 16))
    settings = toy_settings | {
        "model.backbone": "noisy",
        "method": "linear",
        "data.augment": "none",
    }
    rig = Rig(settings, random_head=True)
    rig.run(rig.batches(2))
    assert np.abs(rig.trainable()["peft"]["gain"] - 1).min() > 1e-3
    still = Rig(settings | {"train.learning_rate": 0}, random_head=True)
    first, second = still.losses(still.batches(1) * 2)
    assert first != second


def test_pretrained_gives_true_gradients_for_the_backbone_and_distinct_prompts(vit):
    module, variables, normalise = pib_jax.pretrained(
        vit, image_size=16, prompt_length=3, precision="float32"
    )
    images, direction = normalise(PIXELS), np.float32(np.linspace(-1, 1, toys.WIDTH))
    prompts = {block: variables["prompts"][f"block{block}"]["tokens"] for block in (0, 1)}
    assert 0.01 < prompts[0].std(axis=0).mean() < 0.03
    ours = jax.jit(jax.grad(lambda own: (module.apply(own, images)[0] @ direction).sum()))(
        variables
    )
    theirs, by_prompt = jax.jit(
        jax.grad(lambda w, p: (toys.plain_vit(w, images, p)[0][:, 0] @ direction).sum(), (0, 1))
    )(toys.vit_weights(), prompts)
    block = ours["params"]["block0"]
    pairs = [
        (block["fc1"]["kernel"], theirs["blocks.0.mlp.fc1.weight"].T),
        (block["proj"]["bias"], theirs["blocks.0.attn.proj.bias"]),
        (block["key"]["kernel"], theirs["blocks.0.attn.qkv.weight"][16:32].T),
        (
            ours["params"]["patch_embed"]["kernel"],
            theirs["patch_embed.proj.weight"].transpose(2, 3, 1, 0).reshape(-1, 16),
        ),
        (ours["prompts"]["block1"]["tokens"], by_prompt[1]),
    ]
    for actual, expected in pairs:
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=2e-5)
    fresh = jax.jit(module.init)(jax.random.key(0), images)["prompts"]
    assert len(np.unique(np.concatenate(jax.tree.leaves(fresh)), axis=0)) == 6
    with pytest.raises(pib_jax.UserError, match="no data"):
        pib_jax.pretrained(vit, recipe="tuned")


def test_a_model_gives_its_variables_and_a_pure_function(finished_run):
    model = pib_jax.load(finished_run)
    logits = jax.jit(model.apply)(model.variables, model.preprocess(PIXELS)).logits
    calibrated = jax.nn.softmax(logits / model.result["temperature"])
    np.testing.assert_allclose(calibrated, model.predict_proba(PIXELS), atol=1e-5)
    slope = jax.jit(jax.grad(lambda x: model.apply(model.variables, x).logits[0, 0]))(PIXELS * 1.0)
    assert slope[0].any() and not slope[1:].any()


def test_callbacks_hear_each_epoch_and_an_error_in_one_loses_none(
    toy_settings, finished_run, tmp_path
):
    rows, everywhere = [], []

    def callback(row):
        rows.append(row)
        if len(rows) == 2:
            raise ZeroDivisionError

    extend.add_callback("mine", everywhere.append)
    with pytest.raises(ZeroDivisionError):
        fit(toy_settings, tmp_path, callback=callback)
    assert fit(toy_settings, tmp_path, callback=callback).result["resumed_from_step"] == 6
    assert rows == everywhere == [row | {"workdir": tmp_path} for row in toys.history(finished_run)]


def test_wandb_is_asked_for_before_any_work(toy_settings, tmp_path, refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pib_jax[wandb]" in refused(*toys.flags(toy_settings | {"train.wandb": "a"}, tmp_path))


@pytest.mark.heavy
def test_wandb_gets_the_epochs_and_the_score_offline(toy_settings, tmp_path):
    from wandb.proto import wandb_internal_pb2

    folders = {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", **folders}
    toys.finish(
        toys.launch(toys.flags(toy_settings | {"train.wandb": "toys"}, tmp_path / "run"), env=env)
    )
    (file,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    assert file.stem == "run-" + (tmp_path / "run/wandb/id.txt").read_text()
    data = file.read_bytes()
    for row in toys.history(tmp_path / "run"):
        item = wandb_internal_pb2.HistoryItem(value_json=repr(row["task_loss"]))
        assert item.SerializeToString() in data
    assert b"test_accuracy" in data and b"compression/block01" in data
