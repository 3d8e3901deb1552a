"""A run is sized for the backbone and the images that it really has."""

import dataclasses
import json
import re

import filelock
import pytest
import toys

from pib_jax import UserError, extend
from pib_jax.main import main
from pib_jax.models.backbone import CUSTOM_BACKBONES

SMALL = extend.ViTSpec(width=384, depth=12, heads=6, mlp_width=1536, patch=14, layer_scale=True)

COSTLY = """
import dataclasses
from pib_jax import extend

@dataclasses.dataclass(frozen=True)
class Costly(extend.ViTSpec):
    def operations(self, size, prompts=0):
        return extend.ViTSpec(768, 12, 12, 3072, 16).operations(size, prompts)

extend.add_backbone("costly", lambda: extend.random_backbone(Costly(16, 1, 2, 16, 8), 16))
"""


@pytest.fixture
def announced(tmp_path, monkeypatch, refused):
    """The choices for the digits. The folder is locked, so the run stops once it has made them."""

    def run(name, architecture, **more):
        backbone = extend.Backbone(architecture, {}, ((0.5,), (0.5,)))
        monkeypatch.setitem(CUSTOM_BACKBONES, name, lambda: backbone)
        settings = {"data.source": "demo/digits", "model.backbone": name, "data.augment": "none"}
        settings["recipe_edition"] = 3  # The fourth would run them, and they have no weights.
        with filelock.FileLock(tmp_path / ".lock"):
            message = refused(*toys.flags(settings | more, tmp_path))
        return {key: int(value) for key, value in re.findall(r"(image_size|epochs)=(\d+)", message)}

    return run


def test_the_cost_follows_from_the_architecture_and_not_the_name(announced):
    assert announced("by_hub_id", SMALL) == announced("dinov2_s14", SMALL)
    size = {"data.image_size": 56, "train.minutes": 100 / toys.cores()}
    shallow, deep = (
        announced("mine", dataclasses.replace(SMALL, depth=depth), **size)["epochs"]
        for depth in (120, 240)
    )
    assert 3 < deep < shallow < 30 and abs(shallow - 2 * deep) <= 2  # Both are rounded down.


def test_trainval_is_sized_for_the_images_that_train(announced):
    size = {"data.image_size": 112, "train.minutes": 40 / toys.cores()}
    alone, both = (
        announced("dinov2_s14", SMALL, **size, **{"data.train_split": split})["epochs"]
        for split in ("train", "trainval")
    )
    assert both < alone < 30


def test_the_choice_is_announced_before_the_download(tmp_path, monkeypatch, refused):
    def download(name):
        raise UserError("Downloading.")

    monkeypatch.setattr("pib_jax.models.weights.locate.locate", download)
    command = ["--config=folder:demo/digits", f"--workdir={tmp_path}", "--config.train.minutes=99"]
    message = refused(*command, "--config.data.image_size=28")
    assert message.index("model.backbone=dinov2_b14") < message.index("Downloading")
    assert "Downloading" not in refused(*command, "--config.data.image_size=30")


@pytest.fixture
def costly(toy_settings, tmp_path):
    """A tiny backbone that claims to cost as much as ViT-B, and settings for it."""
    (file := tmp_path / "costly.py").write_text(COSTLY)
    settings = {key: toy_settings[key] for key in ("data.source", "data.image_size")}
    return f"--extension={file}", settings | {"model.backbone": "costly", "data.augment": "none"}


def test_each_budget_of_a_sweep_makes_its_own_choices(costly, tmp_path):
    extension, settings = costly
    settings |= {"suite.sweep": "train.minutes=0.01,1000", "suite.methods": "vpt", "suite.seeds": 0}
    settings |= {"suite.learning_rates": 0.01, "train.devices": 1}
    assert main(["suite", *toys.flags(settings, tmp_path / "suite"), extension]) == 0
    runs = (json.loads(path.read_text()) for path in tmp_path.glob("suite/runs/*/*/*/config.json"))
    epochs = {run["train"]["minutes"]: run["train"]["epochs"] for run in runs}
    assert epochs[0.01] < epochs[1000] == 30


@pytest.mark.heavy
def test_the_first_host_chooses_for_a_slower_and_larger_one(costly, tmp_path):
    extension, settings = costly
    (file := tmp_path / "other.py").write_text(
        f"import os; os.environ['PIB_CACHE_DIR'] = {str(tmp_path / 'cold')!r}\n"
        "os.sched_getaffinity = lambda process: range(16)"
    )
    (own := tmp_path / "first.py").write_text("import os; os.sched_getaffinity = lambda _: [0]")
    command = [*toys.flags(settings | {"train.minutes": 0.05}, tmp_path / "run"), extension]
    primary, other = toys.two_hosts(command, [f"--extension={own}"], [f"--extension={file}"])
    try:
        toys.finish(primary), toys.finish(other)
    finally:
        other.kill()
    assert toys.result(tmp_path / "run")["epochs"] < 10
