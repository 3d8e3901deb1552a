"""A head and training rules of the user's own, as docs/examples/hooks.py has them."""

import dataclasses

import jax
import numpy as np
import pytest
import scipy.special
import toys
from rig import Rig

import pib_jax
from pib_jax import extend
from pib_jax.main import main


@pytest.fixture(autouse=True)
def documented():
    extend.load(toys.ROOT / "docs" / "examples" / "hooks.py")


def features_of(rig, batch):
    prompts = {block: rig.start["prompts"][f"block{block}"]["tokens"] for block in (0, 1)}
    images = np.float32(np.concatenate(batch.image) / 127.5 - 1)
    return toys.plain_vit(toys.vit_weights(), images, prompts)[0][:, 0]


def test_a_rule_gives_the_loss_the_optimiser_and_the_schedule(toy_settings):
    more = {"train.rules": "my_recipe", "train.weight_decay": 0, "train.rate_scale.prompts": 0.5}
    rig = Rig(toy_settings | more | {"method": "vpt", "train.devices": 2}, random_head=True)
    first, second = rig.batches(2)
    p = scipy.special.softmax(features_of(rig, first) @ rig.start["head"]["kernel"], axis=1)
    right = p[np.arange(16), np.concatenate(first.label)]
    assert rig.losses([first]) == [pytest.approx(-np.mean((1 - right) ** 2 * np.log(right)), 1e-4)]
    before = rig.trainable()
    rig.run([second])
    moves = jax.tree.map(lambda new, old: abs(new - old), rig.trainable(), before)
    rate = 0.03 * (1 - 1 / 9)  # Lion moves each weight by just that.
    np.testing.assert_allclose(moves["head"]["kernel"], rate, rtol=1e-4)
    np.testing.assert_allclose(moves["prompts"]["block0"]["tokens"], rate / 2, rtol=1e-4)


def test_a_head_trains_and_exports_with_its_temperature(toy_settings, tmp_path, refused):
    settings, run = toy_settings | {"model.head_type": "mlp_head"}, tmp_path / "run"
    assert main(toys.flags(settings, run)) == 0
    model, pixels = pib_jax.load(run), np.arange(768, dtype=np.uint8).reshape(1, 16, 16, 3)
    head, output = model.variables["head"], model.apply(model.variables, pixels)
    assert head["last"].any() and model.result["temperature"] != 1
    expected = jax.nn.gelu(output.features @ head["first"]) @ head["last"]
    np.testing.assert_allclose(output.logits, expected, atol=1e-5)
    assert main(["export", str(run), f"--output={tmp_path / 'model'}", "--formats=onnx"]) == 0
    solved = toys.flags(settings | {"train.solve_head": True}, tmp_path / "solved")
    assert "needs the linear head" in refused(*solved)


@pytest.mark.heavy
def test_a_run_starts_from_another_only_with_its_head(
    toy_settings, finished_run, tmp_path, refused
):
    settings = toy_settings | {"model.head_type": "mlp_head"}
    assert main(toys.flags(settings, tmp_path / "first")) == 0
    still = {"train.init_from": tmp_path / "first", "train.learning_rate": 0}
    assert main(toys.flags(toy_settings | still, tmp_path / "next")) == 0
    heads = (pib_jax.load(tmp_path / name).variables["head"] for name in ("first", "next"))
    toys.assert_trees_close(*heads)
    linear = toys.flags(settings | {"train.init_from": finished_run}, tmp_path / "linear")
    assert "head" in refused(*linear)


def test_rules_that_cannot_work_are_refused(toy_settings):
    @dataclasses.dataclass(frozen=True)
    class Misspelt:
        def optimizer(self, rate, weight_decay): ...

    @dataclasses.dataclass(frozen=True)
    class Constant:
        def schedule(self, step, steps): ...

    with pytest.raises(pib_jax.UserError, match="mean 'optimiser'"):
        extend.add_rule("misspelt", Misspelt)
    extend.add_rule("constant", Constant)
    with pytest.raises(pib_jax.UserError, match="my_recipe and constant each bring a `schedule`"):
        Rig(toy_settings | {"train.rules": "my_recipe,constant"})
    with pytest.raises(pib_jax.UserError, match="mean 'constant'"):
        Rig(toy_settings | {"train.rules": "konstant"})
    extend.load(toys.ROOT / "docs/examples/image_prompts.py")
    with pytest.raises(pib_jax.UserError, match="changes deep prompts"):
        Rig(toy_settings | {"method": "linear", "model.peft": "image_prompts"})


def test_an_export_never_claims_the_score_of_other_code(toy_settings, tmp_path, refused):
    (file := tmp_path / "mine.py").write_text(
        "import dataclasses, jax.numpy as jnp\nfrom pib_jax import extend\n"
        "@dataclasses.dataclass(frozen=True)\nclass Head:\n"
        "    def init(self, key, features, outputs): return {'w': jnp.zeros((features, outputs))}\n"
        "    def apply(self, weights, features): return +features @ weights['w']\n"
        "extend.add_head('own', Head)\n"
    )
    flags = toys.flags(
        toy_settings | {"method": "linear", "model.head_type": "own"}, tmp_path / "run"
    )
    assert main([*flags, f"--extension={file}"]) == 0
    export = ["export", str(tmp_path / "run"), f"--output={tmp_path / 'model'}", "--formats=onnx"]
    file.write_text(file.read_text() + "# A harmless edit.\n")
    assert main([*export, f"--extension={file}"]) == 0
    file.write_text(file.read_text().replace("+features", "-features"))
    assert "With the edited code, the model scores" in refused(*export, f"--extension={file}")
    assert "--extension=FILE" in refused(*toys.flags(toy_settings | {"method": "mine"}))
