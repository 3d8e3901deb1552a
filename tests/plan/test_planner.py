"""The planner, as tables of cases. It is pure, so no model runs here."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pib_jax.config.build import flatten, open_keys, with_choices
from pib_jax.inputs import InputSpec
from pib_jax.models.backbone import spec_of
from pib_jax.models.published import BACKBONES
from pib_jax.pipeline.facts import possible_backbones
from pib_jax.pipeline.request import run_config
from pib_jax.plan import cost, models
from pib_jax.plan.cost import Machine
from pib_jax.plan.planner import HEAD_RATE, LEAST_STEPS, Task, plan
from pib_jax.plan.shapes import Photos, shaped, side_of

S, B = "dinov2_s14", "dinov2_b14"
TWO_CORES = Machine(110e9, decoders=2)
CARD = Machine(100e12, accelerated=True, decoders=16, memory=60 * 2**30, value_bytes=2)


@dataclasses.dataclass
class Known:
    late: bool
    size: float = 1140
    details: bool = False
    asked: list = dataclasses.field(default_factory=list)

    def late_blocks_help(self, backbone):
        self.asked.append("depth")
        return self.late

    def patches_help(self, settings):
        self.asked.append("patches")
        return self.details

    def augmentation(self, settings, images, keys):
        self.asked.append("augmentation")
        return {key: {"data.augment": "d4", "data.shift": 0.08}[key] for key in keys}

    def feature_size(self, backbone):
        return self.size


def planned(
    minutes, machine=TWO_CORES, late=False, images=800, counts=None, survey=None, photos=(), **more
):
    """The whole config, and the seconds that it should take."""
    config = run_config(
        {"data.source": "demo/digits", "recipe": "tuned", "train.minutes": minutes} | more
    )
    splits = {"train": images, "val": min(images // 4, 1500), "test": 10**6}
    task = Task(splits, counts or (max(images // 10, 1),) * 10, 64 * 64, photos=Photos(*photos))
    task = task._replace(is_amount=config.data.target == "regression")
    made = plan(flatten(config), task, machine, possible_backbones(config), survey or Known(late))
    assert made.choices.keys() == set(open_keys(config))
    return with_choices(config, made.choices), made.seconds


def model_of(config):
    return config.model.backbone, config.data.image_size, config.model.blocks


@pytest.mark.parametrize(
    ("minutes", "machine", "late", "settings", "model"),
    [
        (2, TWO_CORES, False, {}, (S, 56, 6)),
        (10, TWO_CORES, False, {}, (S, 112, 6)),
        (60, TWO_CORES, False, {}, (S, 168, 0)),
        (5, TWO_CORES, True, {}, (S, 140, 0)),
        (2, TWO_CORES, True, {"images": 30_000}, (S, 56, 0)),
        (10, TWO_CORES, True, {}, (S, 168, 0)),
        (2, CARD, False, {}, (B, 224, 0)),
        (10, CARD, True, {"images": 10**6}, (B, 224, 0)),
        (10, Machine(440e9), False, {"images": 6}, (B, 224, 0)),
        (2, TWO_CORES, False, {"data.image_size": 84}, (S, 84, 6)),
        (2, TWO_CORES, False, {"model.blocks": 0}, (S, 56, 0)),
        (2.2, TWO_CORES, False, {"model.blocks": 3}, (S, 84, 3)),
        (2, TWO_CORES, False, {"model.prompt_layers": (11, 12)}, (S, 56, 0)),
        (2, TWO_CORES, False, {"loss.alpha": (1.0,) * 12}, (S, 56, 0)),
        (2, TWO_CORES, True, {"model.backbone": "vit_b16_in21k"}, ("vit_b16_in21k", 224, 0)),
        # A length of the user's goes by the same rule, and has to fit the time as well.
        (10, TWO_CORES, False, {"train.epochs": 1}, (S, 112, 6)),
        (10, TWO_CORES, False, {"train.epochs": 100}, (S, 56, 6)),
        (60, TWO_CORES, False, {"train.epochs": 100}, (S, 112, 6)),
        (60, TWO_CORES, False, {"train.steps": 5000}, (S, 112, 6)),
    ],
)
def test_the_model_follows_the_task_the_time_and_the_user(minutes, machine, late, settings, model):
    config, _ = planned(minutes, machine, late, **settings)
    assert model_of(config) == model and not config.train.probe_only
    assert cost.steps(config, settings.get("images", 800)) >= LEAST_STEPS
    assert {BACKBONES[name].licence for name in models.BACKBONES} == {"Apache-2.0"}


@given(st.floats(3, 200), st.booleans(), st.integers(100, 20_000))
def test_giving_the_chosen_length_changes_nothing_else(minutes, late, images):
    tuning = {"train.probe_only": False}
    free, _ = planned(minutes, late=late, images=images, **tuning)
    tuning["train.steps"] = free.train.steps
    fixed, _ = planned(minutes, late=late, images=images, **tuning)
    assert flatten(fixed) | {"auto": ()} == flatten(free) | {"auto": ()}


@given(st.floats(2, 200), st.booleans(), st.integers(20, 20_000))
def test_a_plan_fits_its_time_unless_it_is_the_least_possible(minutes, late, images):
    config, seconds = planned(minutes, late=late, images=images)
    assert seconds <= 60 * minutes or config.train.steps == LEAST_STEPS


@given(st.floats(0.5, 200), st.floats(1, 4), st.booleans(), st.integers(20, 20_000))
def test_more_minutes_never_buy_a_smaller_model(minutes, factor, late, images):
    less, more = (
        planned(m, late=late, images=images, **{"train.probe_only": False})[0]
        for m in (minutes, minutes * factor)
    )
    specs = possible_backbones(run_config({"data.source": "x", "recipe": "tuned"}))
    before, after = (cost.operations(c, specs[c.model.backbone]).training for c in (less, more))
    assert after >= before


def test_a_known_task_with_no_time_to_tune_gets_a_probe_on_larger_images():
    sizes = []
    for minutes in (0.7, 1, 2, 3):
        config, seconds = planned(minutes, late=True)
        assert config.train.probe_only and seconds <= 60 * minutes
        sizes.append(config.data.image_size)
    assert 112 <= sizes[0] < sizes[1] < sizes[2] == sizes[3] == 224
    for refusal in ({"train.keep_probe": False}, {"train.probe_only": False}, {"train.epochs": 1}):
        assert not planned(1.5, late=True, **refusal)[0].train.probe_only
    assert planned(10, **{"train.probe_only": True})[0].data.image_size == 224


def test_an_amount_is_tuned_where_a_class_would_get_a_probe():
    survey, number = Known(True, details=True), {"data.target": "regression"}
    config, _ = planned(2, survey=survey, photos=(300, 1.0), **number)
    assert not (config.train.probe_only or config.train.patch_probe or "patches" in survey.asked)


def test_a_small_card_gets_a_batch_that_fits_or_else_recomputes():
    """The figures are the MB that `pib speed --target` compiled DINOv2-B's step to need."""
    roomy, _ = planned(10, CARD, images=20_000)
    spec = possible_backbones(roomy)[B]
    for width, batch, needed in ((2, 64, 6827), (2, 32, 3588), (2, 16, 1924), (4, 32, 5871)):
        config = flatten(roomy) | {"train.batch_size": batch}
        estimate = cost.memory(config, spec, CARD._replace(value_bytes=width), False) / 2**20
        assert 0.97 < estimate / needed < 1.15
    small = CARD._replace(memory=6144 * 2**20)
    halved, _ = planned(10, small, images=20_000)
    assert (roomy.train.batch_size, halved.train.batch_size) == (64, 32)
    assert cost.recomputes(roomy, spec, small) and not cost.recomputes(halved, spec, small)
    fixed = {"images": 20_000, "train.batch_size": 64}
    assert planned(10, small, **fixed)[0].model.backbone == B
    assert planned(10, small._replace(memory=2**30), **fixed)[0].model.backbone == S


@pytest.mark.parametrize(
    ("images", "devices", "more", "batch"),
    [
        (6, 1, {}, 8),
        (700, 1, {}, 16),
        (700, 3, {}, 18),
        (700, 3, {"loss.gate_rule": "held_out"}, 18),
        (700, 5, {"loss.gate_rule": "held_out"}, 20),
        (3000, 1, {}, 32),
        (10**5, 1, {}, 64),
    ],
)
def test_the_batch_follows_the_images_and_the_devices(images, devices, more, batch):
    config, _ = planned(10, CARD._replace(devices=devices), images=images, **more)
    assert config.train.batch_size == batch


@pytest.mark.parametrize(
    ("images", "classes", "settings", "solved"),
    [
        (800, 100, {}, True),
        (800, 4, {}, False),
        (50_000, 100, {}, False),
        (800, 100, {"train.solve_head": False}, False),
        (800, 4, {"train.solve_head": True}, True),
    ],
)
def test_a_head_with_few_steps_for_each_class_is_solved(images, classes, settings, solved):
    settings = settings | {"train.steps": 500}
    config, _ = planned(10, images=images, counts=(8,) * classes, **settings)
    assert config.train.solve_head == solved


@pytest.mark.parametrize(
    ("counts", "balanced"), [((50, 45), False), ((200, 20, 0), True), ((100, 90, 80, 10), False)]
)
def test_only_a_class_that_swamps_the_rest_brings_balance(counts, balanced):
    assert planned(10, counts=counts)[0].data.balanced == balanced


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("minutes", [1, 10])
def test_a_parent_competes_whatever_the_time(finished_run, minutes, late):
    config, _ = planned(minutes, late=late, **{"train.init_from": str(finished_run)})
    assert (config.train.select, config.train.probe_only) == ("best", False)


@pytest.mark.parametrize(
    ("images", "settings", "select"),
    [
        (800, {}, "last"),
        (4000, {}, "best"),
        (800, {"model.head_init": "probe"}, "best"),
        (4000, {"data.train_split": "trainval"}, "last"),
    ],
)
def test_a_small_validation_split_chooses_no_epoch(images, settings, select):
    assert planned(10, images=images, **settings)[0].train.select == select


@pytest.mark.parametrize(
    ("size", "settings", "scale"),
    [
        (1550, {}, 0.1),  # The sizes of DINOv2-B, MAE and ViT-B/16.
        (390, {}, 0.3),
        (160, {}, 1),
        (160, {HEAD_RATE: 0.5}, 0.5),
        (1140, {"recipe": "paper", "train.learning_rate": 0.01}, 0.1),
        (1140, {"recipe": "paper", "train.learning_rate": 0.003}, 1 / 3),
        (390, {"recipe": "paper", "train.learning_rate": 0.003}, 1),
        (1140, {"recipe": "paper", "train.learning_rate": 0.5, "train.optimizer": "sgd"}, 1),
        (1140, {"recipe": "paper", "train.learning_rate": 0.01, "method": "linear"}, 1),
    ],
)
def test_larger_features_get_a_slower_head(size, settings, scale):
    config, _ = planned(10, survey=Known(False, size), **{"model.backbone": S} | settings)
    assert config[HEAD_RATE] == pytest.approx(scale, abs=1e-6)


def test_the_papers_backbone_and_the_papers_rate_are_left_as_published():
    for settings in ({"train.learning_rate": 0.01}, {"model.backbone": "swin_b_in22k"}):
        config = run_config({"data.source": "vtab/dtd"} | settings)
        assert (config.auto, config[HEAD_RATE]) == ((), 1)


def test_the_survey_is_asked_only_what_matters():
    for minutes, machine, more, asked in (
        (10, CARD, {}, ["augmentation"]),
        (10, TWO_CORES, {}, ["depth", "augmentation"]),
        (10, CARD, {"data.augment": "flip"}, []),
        (10, CARD, {"train.epochs": 1}, []),
    ):
        config, _ = planned(minutes, machine, survey=(survey := Known(False)), **more)
        assert survey.asked == asked
        assert config.data.shift == (0.08 if asked else 0)


def test_without_the_clock_every_method_gets_the_same_plan():
    def steps(method, timed):
        config, _ = planned(10, method=method, **{"train.use_clock": timed})
        return *model_of(config), config.train.steps

    assert len({steps(method, False) for method in ("vpt", "linear", "full", "pace")}) == 1
    assert steps("pace", True) != steps("vpt", True) == steps("pib_routed", True)


def test_only_what_auto_names_is_chosen():
    config, _ = planned(10, auto="train.epochs", **{"model.backbone": S, "data.image_size": 56})
    assert (config.train.batch_size, config.train.steps) == (64, 0) and config.train.epochs > 5


def test_large_photos_leave_time_for_fewer_steps():
    def steps(pixels):
        fixed = {"model.backbone": S, "data.image_size": 112, "model.blocks": 0}
        config = run_config({"data.source": "x", "recipe": "tuned"} | fixed)
        task = Task({"train": 800, "val": 200}, (80,) * 10, pixels)
        made = plan(flatten(config), task, TWO_CORES, possible_backbones(config), Known(False))
        return made.choices["train.steps"]

    assert steps(12e6) < 0.7 * steps(1e4)


@pytest.mark.parametrize(
    ("settings", "work"),
    [
        ({}, (8000, 5000 + 10 * 200)),
        ({"train.probe": True, "train.test": False}, (8000, 1000 + 10 * 200)),
        ({"data.train_split": "trainval", "model.head_init": "probe"}, (10_000, 5000 + 1000)),
        ({"train.select": "last", "train.validate": "end"}, (8000, 5000 + 200)),
        ({"method": "linear", "data.augment": "none"}, (0, 6000)),
        ({"method": "linear"}, (0, 8000 + 5200)),
        ({"train.probe_only": True}, (0, 6000)),
    ],
)
def test_the_workload_counts_each_pass_over_the_images(settings, work):
    ten_epochs = {"data.source": "demo/digits", "train.epochs": 10, "train.batch_size": 50}
    config = run_config(ten_epochs | settings)
    sizes = cost.Sizes.in_use(config, {"train": 800, "val": 200, "test": 5000})
    bank = 0 if config.train.probe_only else 1000  # A probe's one pass serves its bank too.
    assert cost.workload(config, sizes) == (work[0], work[1] + bank)
    config.train.feature_bank = 0
    assert cost.workload(config, sizes) == work


def folded(minutes, machine=TWO_CORES, folds=5, **more):
    return planned(minutes, machine, images=500, **{"data.cross_validate": folds}, **more)


def test_folds_fit_the_time_and_cost_a_card_nothing_in_quality():
    (split, _), (five, seconds) = folded(10, folds=0), folded(10)
    assert 540 < seconds <= 600 and five.train.select == "last"
    work = [c.train.steps * cost.operations(c, spec_of(S, 0)).training for c in (split, five)]
    assert 5 < work[0] / work[1] < 10
    one, other = (folded(10, CARD, folds)[0] for folds in (0, 5))
    assert (model_of(one), one.train.steps) == (model_of(other), other.train.steps)
    assert other.train.probe_size == split.train.probe_size == 0


def test_under_folds_the_probe_keeps_the_pixels_that_tuning_cannot_afford():
    config, _ = folded(10)
    assert config.data.image_size < 112 and config.train.probe_size == 224
    assert folded(10, **{"data.image_size": 56})[0].train.probe_size == 0
    assert folded(0.8)[0].train.probe_only and not folded(0.8, folds=0)[0].train.probe_only


@pytest.mark.parametrize(
    ("sizes", "tallness"),
    [
        ([(840, 336)] * 9 + [(336, 336)], 2.5),
        ([(480, 640)] * 10, 0.75),
        ([(480, 640)] * 6 + [(640, 480)] * 4, 1),
        ([(100, 110)] * 10, 1),
        ([(100, 100 * n) for n in range(1, 11)], 1),
    ],
)
def test_only_proportions_that_the_photos_share_count(sizes, tallness):
    assert Photos.of(*np.array(sizes).T).tallness == pytest.approx(tallness)


@given(st.integers(4, 96), st.floats(-5, 5), st.sampled_from([0, 112, 448]))
def test_a_shape_keeps_to_its_budget_and_to_whole_tiles(side, power, tile):
    size = InputSpec(shaped(14 * side, 2**power, 14, tile), tile)
    spec_of(S, 0).check_input(size)
    assert size.pixels <= (14 * side) ** 2 and max(size.tile.shape) <= (tile or 4096)
    assert (size.shape[0] - size.shape[1]) * power >= 0


@pytest.mark.parametrize(
    ("machine", "photos", "settings", "size", "tile"),
    [
        (CARD, (100, 2.5), {}, "350x140", 0),
        (TWO_CORES, (100, 0.5), {}, "84x140", 0),
        (CARD, (100, 1 / 16), {}, "56x896", 448),
        (CARD, (100, 1 / 16), {"data.tile_size": 0}, "56x896", 0),
        (CARD, (100, 2.5), {"data.image_size": 224}, 224, 0),
        (CARD, (100, 2.5), {"data.augment": "rrc"}, 224, 0),
        (CARD, (100, 2.5), {"model.backbone": "swin_b_in22k"}, 224, 0),
    ],
)
def test_the_input_follows_the_photos(machine, photos, settings, size, tile):
    config, _ = planned(10, machine, photos=photos, **settings)
    assert (config.data.image_size, config.data.tile_size) == (size, tile)


def test_a_patch_probe_gets_time_only_where_details_decide():
    few = {"images": 200, "photos": (530, 2.5)}
    plain, flawed = (Known(True, details=details) for details in (False, True))
    (without, _), (config, seconds) = (planned(3, survey=one, **few) for one in (plain, flawed))
    assert plain.asked[0] == "patches" and not without.train.patch_probe
    assert 260 < side_of(config.train.patch_probe) <= 530 and seconds <= 180


def test_a_card_fits_a_patch_probe_unasked_and_within_the_photos_own_size():
    config, _ = planned(10, CARD, survey=(survey := Known(True)), photos=(700, 1.0))
    assert "patches" not in survey.asked and 300 < config.train.patch_probe <= 700
    assert config.data.tile_size == 448 * (config.train.patch_probe > 448)
    small, _ = planned(10, CARD, survey=(survey := Known(True)), photos=(64, 1.0))
    many, _ = planned(10, CARD, images=10**5, photos=(700, 1.0))
    assert "patches" not in survey.asked and small.train.patch_probe == many.train.patch_probe == 0
