"""The extension file in docs/extending.md, run as it stands there."""

import dataclasses
import json

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
import toys
from docs.manual import DOCS, blocks

from pib_jax import extend
from pib_jax.errors import UserError
from pib_jax.main import main
from pib_jax.models.backbone import load_backbone
from pib_jax.registry import CUSTOM_BACKBONES

HOOKS = DOCS / "examples" / "hooks.py"


@pytest.mark.heavy
def test_the_documented_file_trains_resumes_and_evaluates(toy_settings, tmp_path):
    (file := tmp_path / "mine.py").write_text(
        blocks(DOCS / "extending.md")[0].text + HOOKS.read_text()
    )
    settings = {"method": "gain_spread", "model.backbone": "random_vit", "peft.gain.limit": 0.25}
    run = tmp_path / "run"
    command = [*toys.flags(toy_settings | settings, run), f"--extension={file}"]
    assert main(command) == 0
    rows, first = toys.history(run), toys.result(run)
    assert len(rows[0]["token_spread"]) == 2 and rows[-1]["regulariser_loss"] > 0
    assert first["parameters_by_partition"]["peft"] == 2 * 2 * 32
    assert json.loads((run / "config.json").read_text())["peft"]["gain"] == {"limit": 0.25}

    (run / "result.json").unlink()
    toys.finish(toys.launch(command))
    assert toys.result(run)["resumed_from_step"] == 9
    assert toys.result(run)["test_accuracy"] == first["test_accuracy"]
    _, errors = toys.finish(toys.launch(["evaluate", run]), status=2)
    assert "--extension=FILE" in errors


def test_the_documented_hooks_train_together(toy_settings, tmp_path):
    settings = {"model.peft": "jitter", "model.prompt_transform": "tied", "loss.terms": "mirror"}
    command = toys.flags(toy_settings | settings | {"train.epochs": 1}, tmp_path / "run")
    assert main([*command, f"--extension={HOOKS}"]) == 0
    assert toys.history(tmp_path / "run")[0]["mirror"] > 0
    assert toys.result(tmp_path / "run")["parameters_by_partition"]["prompts"] == 3 * toys.WIDTH


def test_mistakes_in_an_extension(tmp_path, refused):
    @dataclasses.dataclass(frozen=True)
    class Misplaced:
        sites = ("fc3",)

    with pytest.raises(UserError, match="Unknown site 'fc3'"):
        extend.add_peft("misplaced", Misplaced)
    with pytest.raises(UserError, match="not an identifier"):
        extend.add_backbone("my/vit", lambda: load_backbone("x"))
    (tmp_path / "broken.py").write_text("\nimport no_such_package\n")
    assert "broken.py, line 2" in refused("keys", f"--extension={tmp_path / 'broken.py'}")
    assert "no extension file" in refused("keys", f"--extension={tmp_path / 'absent.py'}")


class Mixer(nn.Module):
    """The least that an architecture of one's own must do."""

    lengths: tuple

    @nn.compact
    def __call__(self, images, noise=None, pooled_only=False):
        tokens = nn.Dense(8)(images.reshape(len(images), 4, -1))
        if self.lengths:
            slots = self.variable("prompts", "block0", lambda: {"tokens": jnp.zeros((2, 8))})
            tokens = jnp.tanh(tokens + slots.value["tokens"].mean(axis=0))
        return tokens.mean(axis=1), (extend.LayerState(tokens, tokens.mean(axis=1)),)


@dataclasses.dataclass(frozen=True)
class MixerSpec:
    depth: int = 1
    patch: int = 8

    def check_image_size(self, size):
        pass

    def fit_image_size(self, params, size):
        return params

    def module(self, tuning):
        return Mixer(tuning.prompt_lengths)


def test_an_architecture_of_ones_own_trains_under_tuned(
    toy_settings, tmp_path, monkeypatch, capsys
):
    params = {"Dense_0": {"kernel": np.eye(192, 8, dtype="f"), "bias": np.zeros(8, "f")}}
    backbone = extend.Backbone(MixerSpec(), params, ((0.5,) * 3, (0.5,) * 3), "MIT")
    monkeypatch.setitem(CUSTOM_BACKBONES, "mixer", lambda: backbone)
    changes = {"recipe": "tuned", "model.backbone": "mixer", "train.keep_probe": False}
    assert main(toys.flags(toy_settings | changes, tmp_path)) == 0
    assert "prompts start at random" in capsys.readouterr().err
    assert toys.result(tmp_path)["parameters_by_partition"]["prompts"] == 16
