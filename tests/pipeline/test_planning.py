"""Real runs with automatic choices: the facts that they gather, and the plans that they keep."""

import dataclasses
import json
import logging
import subprocess
import sys

import pytest
import toys

import pib_jax
from pib_jax import UserError
from pib_jax.config.keys import KEYS
from pib_jax.config.presets import RECIPES
from pib_jax.data import catalog
from pib_jax.engine.devices import Devices
from pib_jax.evaluation import survey, symmetry
from pib_jax.main import main
from pib_jax.models.backbone import CUSTOM_BACKBONES, BackboneSpec, random_backbone
from pib_jax.models.vit import ViTSpec
from pib_jax.pipeline import machine
from pib_jax.pipeline.model import build_engine, build_loading
from pib_jax.pipeline.request import run_config
from pib_jax.plan.planner import LEAST_STEPS
from pib_jax.store.run_folder import RunFolder
from pib_jax.store.settings import defining

S = "dinov2_s14"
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
def open_run(toy_settings):
    """The toy run under `tuned`, with its length left open."""
    kept = ("data.source", "data.image_size", "model.backbone", "train.devices", "train.batch_size")
    fixed = {"data.augment": "none", "train.report": False, "train.precision": "float32"}
    return {name: toy_settings[name] for name in kept} | fixed | {"recipe": "tuned"}


def with_speed(monkeypatch, rate):
    monkeypatch.setattr(machine, "speed", lambda *_: rate)


def assert_same_weights(first, second):
    digests = {toys.result(run)["model"]["sha256"] for run in (first, second)}
    assert len(digests) == 1 and toys.history(first) == toys.history(second)


def test_the_machine_is_measured_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PIB_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(machine, "_SECONDS", 0.05)
    devices = Devices.choose(1)
    assert 1e7 < (rate := machine.speed(devices, False)) < 1e14
    assert machine.speed(devices, False) == rate
    (kept,) = tmp_path.glob("machines/*.json")
    for damage in ("{", '{"rate": 0}'):
        kept.write_text(damage)
        assert machine.speed(devices, False) == json.loads(kept.read_text())["rate"] > 1e7
    monkeypatch.setenv("PIB_CACHE_DIR", str(kept))
    assert machine.speed(devices, False) > 1e7 and "cannot be saved" in caplog.text


@pytest.mark.heavy
def test_a_run_beside_a_busy_process_ends_with_the_same_weights(costly, tmp_path):
    extension, settings = costly
    command = [*toys.flags(settings | {"train.minutes": 1.2}), extension]
    toys.finish(toys.launch([*command, f"--workdir={tmp_path / 'quiet'}"]))
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            toys.finish(toys.launch([*command, f"--workdir={tmp_path / 'busy'}"]))
        finally:
            busy.kill()
    assert_same_weights(tmp_path / "quiet", tmp_path / "busy")


def test_a_time_that_cannot_be_kept_is_told_once_and_first(open_run, tmp_path, caplog):
    caplog.set_level(logging.INFO, "pib_jax")
    source = open_run.pop("data.source")
    pib_jax.fit(source, workdir=tmp_path, **open_run, minutes=0.01, cross_validate=0)
    (told,) = (n for n, line in enumerate(caplog.messages) if "is too short here" in line)
    assert not any("A linear probe" in m or "Training has" in m for m in caplog.messages[:told])
    assert RunFolder(tmp_path).settings()["train.steps"] == LEAST_STEPS
    assert toys.history(tmp_path)[-1]["step"] == LEAST_STEPS
    assert 0 < toys.result(tmp_path)["counted_seconds"] < 600


@pytest.mark.heavy
def test_a_stored_plan_outlives_the_machine_and_the_defaults(open_run, tmp_path, monkeypatch):
    """The stopped run resumes, and the whole one's config repeats it."""
    monkeypatch.chdir(tmp_path)
    source = open_run.pop("data.source")
    open_run |= {"data.shift": 0.1, "train.save_seconds": 0, "data.cross_validate": 0}
    with_speed(monkeypatch, 3e5)
    pib_jax.fit(source, workdir="whole", **open_run)
    assert LEAST_STEPS < RunFolder("whole").settings()["train.steps"] < 90

    def stop(row):
        if row["epoch"] == 6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pib_jax.fit(source, callback=stop, **open_run)
    with_speed(monkeypatch, 1e12)
    for name, value in {"model.prompt_length": 4, "train.feature_bank": 0}.items():
        monkeypatch.setitem(KEYS, name, dataclasses.replace(KEYS[name], default=value))
    monkeypatch.setitem(RECIPES, "tuned", {"": RECIPES["tuned"][""] | {"loss.strength": 3.0}})
    resumed = pib_jax.fit(source, **open_run)
    assert resumed.result["resumed_from_step"] and (resumed.workdir / "features.npz").exists()
    assert_same_weights(tmp_path / "whole", resumed.workdir)
    (tmp_path / "plan.json").write_text((tmp_path / "whole" / "config.json").read_text())
    assert main(["--config=plan.json", "--config.train.devices=1", "--workdir=again"]) == 0
    assert_same_weights(tmp_path / "whole", tmp_path / "again")
    ours, theirs = (defining(RunFolder(name).settings()) for name in ("whole", "again"))
    assert ours == theirs
    assert main(["--config=plan.json", "--workdir=whole"]) == 0


@pytest.mark.parametrize(("late", "blocks", "probe"), [(False, 1, False), (True, 0, True)])
def test_the_look_at_the_task_decides_the_run(tmp_path, monkeypatch, late, blocks, probe):
    tiny = random_backbone(ViTSpec(width=16, depth=2, heads=2, mlp_width=16, patch=28), 224)
    monkeypatch.setitem(CUSTOM_BACKBONES, "tiny", lambda: tiny)
    monkeypatch.setattr(BackboneSpec, "small_crops", True)
    with_speed(monkeypatch, 1e5)
    looked, look = [], survey.late_blocks_help
    monkeypatch.setattr(survey, "late_blocks_help", lambda *a: (looked.append(look(*a)), late)[1])
    photos = toys.write_folders(tmp_path / "photos", {"a": 60, "b": 60})
    settings = {"workdir": tmp_path / "run", "backbone": "tiny", "devices": 1, "report": False}
    settings["cross_validate"] = 0
    for _ in range(2):  # The second call finds the run.
        model = pib_jax.fit(photos, **settings)
    stored = RunFolder(tmp_path / "run").settings()
    assert (stored["model.blocks"], stored["train.probe_only"]) == (blocks, probe)
    assert model.result["method"] == ("linear" if probe else "pib_routed")
    assert len(looked) == 1 and model.evaluate()["accuracy"] == model.result["test_accuracy"]


def test_a_run_with_no_settings_takes_the_largest_backbone_that_fits(tmp_path, monkeypatch):
    photos = toys.write_folders(tmp_path / "photos", {"a": 5, "b": 5})
    tiny = random_backbone(ViTSpec(width=16, depth=1, heads=2, mlp_width=16, patch=112), 224)
    for name in ("dinov2_s14", "dinov2_b14"):
        monkeypatch.setitem(CUSTOM_BACKBONES, name, lambda: tiny)
    assert len(pib_jax.fit(photos, workdir=tmp_path / "run").predict(photos)) == 10
    assert RunFolder(tmp_path / "run").settings()["model.backbone"] == "dinov2_b14"


def test_the_choice_is_announced_before_the_download(tmp_path, monkeypatch, refused):
    def download(name):
        raise UserError("Downloading.")

    monkeypatch.setattr("pib_jax.models.weights.locate.locate", download)
    command = ["--config=folder:demo/digits", f"--workdir={tmp_path}", "--config.train.minutes=999"]
    message = refused(*command, "--config.data.image_size=28")
    assert message.index("Loading dinov2_b14") < message.index("Downloading")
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


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("archive", "late", "augment"),
    [
        ("gtsrb-1k", False, "none"),
        ("dsprites-ori-1k", False, "none"),
        ("eurosat-vtab1k", False, "d4"),
        ("cifar100-random1k", True, None),
    ],
)
def test_the_real_tasks_get_the_right_choices(shared_archive, archive, late, augment):
    from pib_jax.data.reading import Reading
    from pib_jax.models.backbone import load_backbone

    path = str(shared_archive(archive))
    listing = catalog.read_listing(path, "", reading=Reading(near_copies=False))
    data, devices = catalog.open_dataset(path, listing=listing), Devices.choose(1)

    def bare(size, blocks):
        given = {"data.image_size": size, "model.blocks": blocks, "model.mean_token": True}
        config = run_config({"data.source": path, "data.augment": "none"} | given)
        engine = build_engine(config, load_backbone(S), 2, devices)
        return engine, build_loading(config, devices)

    assert survey.late_blocks_help(data, *bare(survey.DEPTH_SIZE, 0)) == late
    if augment:
        source, labels = survey.sample(data, 300)
        embed = survey.embedder(*bare(56, 6), source, "")
        seen = embed, embed(lambda same: same), labels
        assert (symmetry.judge(*seen), symmetry.judge_shift(*seen)) == (augment, symmetry.SHIFT)
