"""`train.minutes`: what it buys, and that a run keeps to it."""

import logging
import time

import numpy as np
import pytest
import toys
from hypothesis import given
from hypothesis import strategies as st

import pib_jax
from pib_jax.data import catalog
from pib_jax.engine.devices import Devices
from pib_jax.evaluation import survey, symmetry
from pib_jax.main import main
from pib_jax.models.backbone import CUSTOM_BACKBONES, BackboneSpec, random_backbone, spec_of
from pib_jax.models.vit import ViTSpec
from pib_jax.pipeline import budget, choices, clock, cost, sizing
from pib_jax.pipeline.model import build_engine, build_loading
from pib_jax.pipeline.request import run_config
from pib_jax.store.run_folder import RunFolder
from pib_jax.train import loop

TUNED = {"data.source": "demo/digits", "recipe": "tuned"}
TWO_CORES, H100 = 110e9, cost.h100_rate(spec_of("dinov2_b14"), "bfloat16")
S, B = "dinov2_s14", "dinov2_b14"


def planned(minutes, rate, late, images=800, **settings):
    config = run_config(TUNED | settings)
    outlines = {name: spec_of(name) for name in choices.possible_backbones(config)}
    task = budget.Task(cost.Sizes(images, min(images // 4, 1500), 0), 10, 16, late)
    return budget.plan(config, outlines, task, 60 * minutes, rate)


@pytest.mark.parametrize(
    ("minutes", "rate", "late", "settings", "model"),
    [
        (2, TWO_CORES, False, {}, (S, 56, 6)),
        (10, TWO_CORES, False, {}, (S, 112, 6)),
        (60, TWO_CORES, False, {}, (S, 168, 0)),
        (5, TWO_CORES, True, {}, (S, 140, 0)),
        (2, TWO_CORES, True, {"images": 30_000}, (S, 56, 0)),
        (10, TWO_CORES, True, {}, (S, 168, 0)),
        (1, H100, False, {}, (B, 224, 0)),
        (10, H100, True, {"images": 10**6}, (B, 224, 0)),
        (10, 4 * TWO_CORES, False, {"images": 6}, (B, 224, 0)),
        (2, TWO_CORES, False, {"data.image_size": 84}, (S, 84, 6)),
        (2, TWO_CORES, False, {"model.blocks": 0}, (S, 56, 0)),
        (2, TWO_CORES, False, {"model.blocks": 3}, (S, 84, 3)),
        (2, TWO_CORES, False, {"model.prompt_layers": (11, 12)}, (S, 56, 0)),
        (2, TWO_CORES, False, {"loss.alpha": (1.0,) * 12}, (S, 56, 0)),
        (2, TWO_CORES, True, {"model.backbone": "vit_b16_in21k"}, ("vit_b16_in21k", 224, 0)),
    ],
)
def test_the_model_follows_the_task_the_time_and_the_user(minutes, rate, late, settings, model):
    plan = planned(minutes, rate, late, **settings)
    assert plan.rung[:3] == model and plan.steps >= budget.LEAST_STEPS


def test_a_known_task_with_no_time_to_tune_gets_a_probe_on_larger_images():
    for minutes, size in ((0.6, 140), (1, 196), (2, 224), (4, 224)):
        plan = planned(minutes, TWO_CORES, True)
        assert (plan.rung[:3], plan.steps) == ((S, size, 0), 0) and plan.lacking_seconds < 0
    for refusal in ("train.keep_probe", "train.probe_only"):
        assert planned(1.5, TWO_CORES * 0.75, True, **{refusal: False}).steps
    assert planned(10, TWO_CORES, False, **{"train.probe_only": True}).steps == 0


@pytest.mark.parametrize(
    ("images", "classes", "steps", "settings", "solved"),
    [
        (800, 100, 500, {}, True),
        (800, 4, 500, {}, False),
        (800, 100, 0, {}, False),
        (50_000, 100, 500, {}, False),
        (800, 100, 500, {"train.solve_head": False}, False),
        (800, 4, 500, {"train.solve_head": True}, True),
    ],
)
def test_a_head_with_few_steps_for_each_class_is_solved(images, classes, steps, settings, solved):
    config, sizes = run_config(TUNED | settings), cost.Sizes(images, 200, 0)
    assert choices.solves_head(config, sizes, classes, steps) == solved


@given(st.floats(0.5, 200), st.floats(1, 4), st.booleans(), st.integers(20, 20_000))
def test_more_minutes_never_buy_a_smaller_model_or_less_training(minutes, factor, late, images):
    keeps_tuning = {"train.probe_only": False}
    less, more = (
        planned(m, TWO_CORES, late, images, **keeps_tuning) for m in (minutes, minutes * factor)
    )
    assert more.rung.each.training >= less.rung.each.training
    assert more.rung[:3] != less.rung[:3] or more.steps >= less.steps - 1


@given(st.floats(0, 500), st.floats(0.01, 3), st.floats(0, 9), st.integers(1, 60))
def test_the_steps_that_fit_are_the_most_that_do(seconds, step, validation, epoch):
    def taken(steps):
        return steps * step + -(-steps // epoch) * validation

    steps = budget.affordable_steps(seconds, step, validation, epoch)
    assert taken(steps) <= seconds + 1e-6 and taken(steps + 1) > seconds - 1e-6


@pytest.mark.parametrize(
    ("counts", "third", "fourth"),
    [((50, 45), False, False), ((200, 20), True, True), ((100, 90, 80, 10), True, False)],
)
def test_only_a_class_that_swamps_the_rest_brings_balance(counts, third, fourth):
    labels = np.repeat(np.arange(len(counts)), counts)
    split = type("Split", (), {"labels": labels})
    data = type("Data", (), {"split_record": None, "splits": {"train": split}})
    found = (choices.for_data(run_config(TUNED | {"recipe_edition": n}), data) for n in (3, 4))
    assert [made["data.balanced"] for made in found] == [third, fourth]


def test_the_measured_rate_is_that_of_a_cpu():
    assert 1e8 < clock.product_rate(Devices.choose(1), "float32") < 1e14


@pytest.fixture
def open_run(toy_settings):
    """The toy run under `tuned`, with its length left open."""
    kept = ("data.source", "data.image_size", "model.backbone", "train.devices", "train.batch_size")
    fixed = {"data.augment": "none", "train.report": False, "train.precision": "float32"}
    return {name: toy_settings[name] for name in kept} | fixed | {"recipe": "tuned"}


@pytest.fixture
def slow_steps(monkeypatch):
    """Each step takes ten seconds by the clock, and none in truth."""
    taken, real, make = [], time.perf_counter, loop.make_train_step

    def make_slow(*arguments):
        return lambda *given: (taken.append(1), make(*arguments)(*given))[1]

    for module in (loop, clock):
        monkeypatch.setattr(module, "make_train_step", make_slow)
    monkeypatch.setattr(time, "perf_counter", lambda: real() + 10 * len(taken))


@pytest.mark.parametrize("minutes", [8, 14])
def test_a_run_ends_near_its_time(open_run, slow_steps, tmp_path, minutes):
    open_run |= {"train.feature_bank": 0, "train.validate": "end"}  # Only steps are slow here.
    began = time.perf_counter()
    assert main(toys.flags(open_run | {"train.minutes": minutes}, tmp_path)) == 0
    assert time.perf_counter() - began == pytest.approx(60 * minutes, rel=0.15)
    assert toys.result(tmp_path)["counted_seconds"] == pytest.approx(60 * minutes, rel=0.15)
    stored = RunFolder(tmp_path).settings()
    assert toys.history(tmp_path)[-1]["step"] == stored["train.steps"]
    assert len(toys.history(tmp_path)) == stored["train.epochs"]


def test_a_time_that_cannot_be_kept_is_told_once_and_first(open_run, tmp_path, caplog):
    caplog.set_level(logging.INFO, "pib_jax")
    source = open_run.pop("data.source")
    pib_jax.fit(source, workdir=tmp_path, **open_run, minutes=0.01)
    (told,) = (n for n, line in enumerate(caplog.messages) if "is too little here" in line)
    assert not any("probe" in line or "Training has" in line for line in caplog.messages[:told])
    assert RunFolder(tmp_path).settings()["train.steps"] == budget.LEAST_STEPS


def test_a_resumed_run_keeps_its_steps_and_ends_the_same(open_run, tmp_path, monkeypatch):
    source = open_run.pop("data.source")
    open_run |= {"data.shift": 0.1, "train.save_seconds": 0}
    monkeypatch.setattr(sizing, "timed_steps", lambda *_: 22)  # Seven epochs and a step.
    pib_jax.fit(source, workdir=tmp_path / "whole", **open_run)

    def stop(row):
        if row["epoch"] == 6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pib_jax.fit(source, workdir=tmp_path / "cut", callback=stop, **open_run)
    monkeypatch.delattr(sizing, "timed_steps")
    assert pib_jax.fit(source, workdir=tmp_path / "cut", **open_run).result["resumed_from_step"]
    whole, cut = (toys.history(tmp_path / name) for name in ("whole", "cut"))
    assert whole == cut and [row["step"] for row in cut[-2:]] == [21, 22]


@pytest.mark.parametrize(("late", "blocks", "probe"), [(False, 1, False), (True, 0, True)])
def test_the_look_at_the_task_decides_the_run(tmp_path, monkeypatch, late, blocks, probe):
    tiny = random_backbone(ViTSpec(width=16, depth=2, heads=2, mlp_width=16, patch=28), 224)
    monkeypatch.setitem(CUSTOM_BACKBONES, "tiny", lambda: tiny)
    monkeypatch.setattr(BackboneSpec, "small_crops", True)
    monkeypatch.setattr(sizing, "product_rate", lambda *_: 1e5)
    monkeypatch.setattr(sizing, "timed_steps", lambda *_: 0)
    looked, look = [], survey.late_blocks_help
    monkeypatch.setattr(survey, "late_blocks_help", lambda *a: (looked.append(look(*a)), late)[1])
    photos = toys.write_folders(tmp_path / "photos", {"a": 60, "b": 60})
    settings = {"workdir": tmp_path / "run", "backbone": "tiny", "devices": 1, "report": False}
    for _ in range(2):  # The second call finds the run.
        model = pib_jax.fit(photos, **settings)
    stored = RunFolder(tmp_path / "run").settings()
    assert (stored["model.blocks"], stored["train.probe_only"]) == (blocks, probe)
    assert model.result["method"] == ("linear" if probe else "pib_routed")
    assert len(looked) == 1 and model.evaluate()["accuracy"] == model.result["test_accuracy"]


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
        source = survey.sample(data, symmetry.LEAST_SAMPLE)
        embed = survey.embedder(*bare(56, 6), source, "")
        seen = embed, embed(lambda same: same), source.labels
        assert (symmetry.judge(*seen), symmetry.judge_shift(*seen)) == (augment, symmetry.SHIFT)
