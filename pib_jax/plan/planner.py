"""Chooses the keys that `auto` lists, from the request and facts about the data and the machine.

One rule holds whatever the user has set: take the largest model that gets the steps it needs
within `train.minutes` and fits in memory, and then as many steps as fit.
"""

import bisect
import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple, Protocol

from pib_jax.config.keys import KEYS
from pib_jax.config.presets import METHODS, Settings
from pib_jax.inputs import sides
from pib_jax.models.backbone import BackboneSpec
from pib_jax.plan import cost, models
from pib_jax.plan.cost import Machine, Sizes
from pib_jax.plan.models import ModelSize
from pib_jax.plan.shapes import Photos, side_of
from pib_jax.plan.views import MUCH_LARGER, SIDE_SHARE, SQUEEZED, Views

HEAD_RATE = "train.rate_scale.head"
LEAST_STEPS = 20
_USUAL_EPOCHS, _USUAL_STEPS = 30, 100  # Whichever is more is enough for the largest model.
_MOST_EPOCHS = 100  # For a smaller one.
_EPOCH_IMAGES = (400, 2000)  # A model's wanted epochs count as at least and at most this long.
_OVERTIME = 1.1  # Of `train.minutes`, for a length that the user has set.
_LEAST_BATCH = 8
# On a task that the backbone knows, tuning below this size loses to a probe on much larger images.
_LEAST_TUNED_SIZE = 140
_SURVEYED_IMAGES = 128
_LEAST_BANK, _LEAST_SAMPLE, _SAMPLE_PASSES = 200, 300, 3
_RELIABLE_VALIDATION = 1000  # A smaller split picks a lucky epoch more often than a better one.
_HEAD_STEPS_PER_CLASS, _MOST_SOLVED = 40, 5000


class Task(NamedTuple):
    """What is known of the data without running a model."""

    splits: Mapping[str, int]
    class_sizes: tuple[int, ...]  # In the training split.
    pixels: float  # Of a stored image, on average.
    starts_tuned: bool = False  # Whether `train.init_from` has weights that a probe would lose.
    photos: Photos = Photos()
    is_amount: bool = False  # As `Target` has it. No probe does well there, by patch or whole.


class Survey(Protocol):
    """The facts that take a backbone's weights. They are asked for only where they matter."""

    def late_blocks_help(self, backbone: str) -> bool:
        """Whether the last block tells the classes apart much better than the middle one."""

    def patches_help(self, settings: Settings) -> bool:
        """Whether small details decide, as a patch head sees them under these settings."""

    def augmentation(self, settings: Settings, images: int, keys: set[str]) -> Settings:
        """The values of these keys that keep the labels, judged on so many images."""

    def feature_size(self, backbone: str) -> float:
        """The summed size of the final norm's scales."""


class Plan(NamedTuple):
    choices: Settings  # A value for each key that was open.
    seconds: float  # As expected, without downloads and the test split.


def plan(
    given: Settings,
    task: Task,
    machine: Machine,
    backbones: Mapping[str, BackboneSpec],
    survey: Survey,
) -> Plan:
    """`given` has every key but the open ones, and `backbones` those to choose from."""
    planner = _Planner(given, task, machine, backbones)
    if not task.is_amount and (view := planner.views.patch_survey(planner.choose(False))):
        planner = dataclasses.replace(planner, surveyed=view, details=survey.patches_help(view))
    chosen, otherwise = planner.choose(True), planner.choose(False)
    if chosen != otherwise and not survey.late_blocks_help([*backbones][-1]):
        chosen = otherwise
    settings, seconds = chosen | given, planner.seconds(chosen)
    sizes = (settings[key] for key in ("data.image_size", "train.probe_size", "train.patch_probe"))
    if max(max(sides(size)) for size in sizes) <= settings["data.tile_size"]:
        chosen["data.tile_size"] = 0
    if images := planner.sample_size(chosen):
        chosen |= survey.augmentation(settings, images, planner.open_augmentations)
    if HEAD_RATE not in given:
        chosen[HEAD_RATE] = head_rate(settings, survey)
    return Plan({name: chosen[name] for name in given["auto"] if name not in given}, seconds)


def head_rate(settings: Settings, survey: Survey) -> float:
    """A step of Adam moves a logit by the rate times the features' summed size.

    If that is much, the head overshoots, its wrong gradients undo the features, and a short run may
    never recover. ViT-B/16's size is 160, MAE's 390, and DINOv2-S's 1,140.
    """
    if settings["train.optimizer"] == "sgd" or not cost.adapts_backbone(settings):
        return 1.0
    size = survey.feature_size(settings["model.backbone"])
    most = math.inf if size < 200 else 0.003 if size < 650 else 0.001
    return round(most / max(settings["train.learning_rate"], most), 6) if most < 1 else 1.0


@dataclasses.dataclass(frozen=True)
class _Planner:
    given: Settings
    task: Task
    machine: Machine
    backbones: Mapping[str, BackboneSpec]
    surveyed: Settings | None = None  # How it looked for small details, if it did,
    details: bool = False  # and whether those decide.

    @property
    def sizes(self) -> Sizes:
        return Sizes.in_use(self.given, self.task.splits)._replace(test=0)

    @property
    def allowed(self) -> float:
        return 60 * float(self.given["train.minutes"])

    @property
    def views(self) -> Views:
        facts = self.task.photos, self.sizes, self.machine, self.backbones, self.details
        return Views(self.given, *facts)

    @property
    def length_is_open(self) -> bool:
        return "train.epochs" not in self.given and not self.given.get("train.steps")

    @property
    def open_augmentations(self) -> set[str]:
        return {"data.augment", "data.shift"} - self.given.keys()

    def choose(self, late_blocks_help: bool) -> Settings:
        """Tuning; or a probe alone, if tuning would starve and the task or the folds favour it."""
        if self.given.get("train.probe_only"):
            return self._probe()
        tuning = self._tuning(late_blocks_help)
        allowed = "train.probe_only" not in self.given and self.given["train.keep_probe"]
        known = late_blocks_help and self.backbones[tuning["model.backbone"]].small_crops
        known &= not self.task.is_amount
        allowed &= bool(known or self.given.get("data.cross_validate"))
        if not (allowed and self.length_is_open) or self.task.starts_tuned:
            return tuning
        probe = self._probe()
        size, larger = (side_of(one["data.image_size"]) for one in (tuning, probe))
        starved = known and size < SQUEEZED * _LEAST_TUNED_SIZE and larger >= MUCH_LARGER * size
        starved |= self._steps(tuning) < self._wanted_steps(tuning, 1)
        in_time = self.seconds(probe) <= max(self.seconds(tuning), self.allowed)
        return probe if starved and in_time else tuning

    def seconds(self, settings: Settings) -> float:
        config, backbone = self._costed(settings), self.backbones[settings["model.backbone"]]
        survey = _SAMPLE_PASSES * self.sample_size(settings)
        survey_seconds = survey * cost.forward_seconds(config, backbone, self.machine)
        run = cost.seconds(config, self.sizes, self.task.pixels, backbone, self.machine)
        if view := self.surveyed:
            smallest = self.backbones[view["model.backbone"]]
            run += cost.patch_probe_seconds(view, _SURVEYED_IMAGES, smallest, self.machine)
        return survey_seconds + run

    def sample_size(self, settings: Settings) -> int:
        """For choosing the augmentation, which does nothing where each image is seen about once."""
        repeats = self._steps(settings) >= 2 * cost.steps_per_epoch(settings, self.sizes.train)
        if settings["train.probe_only"] or not (repeats and self.open_augmentations):
            return 0
        # Enough to see a loss of a tenth, and ten of each class.
        enough = min(max(600, 10 * len(self.task.class_sizes)), 5000, sum(self.sizes))
        return min(enough, max(self._side_images(settings) // 2, _LEAST_SAMPLE))

    def _tuning(self, late_blocks_help: bool) -> Settings:
        choices = models.for_tuning(self.given, self.backbones, late_blocks_help)
        for model in choices:
            settings = self._settings(model)
            wanted = self._with_steps(settings, self._wanted_steps(settings, model.wanted_epochs))
            own = self._with_steps(settings, self._given_steps(settings))
            in_time = self.seconds(wanted) <= self.allowed
            in_time &= self.length_is_open or self.seconds(own) <= _OVERTIME * self.allowed
            if (
                in_time
                and self._fits_memory(settings, remat=True)
                and self.views.see_details(settings)
            ):
                break
        if not self.length_is_open:
            return own | self.given
        epoch = cost.steps_per_epoch(settings, self.sizes.train)
        most = max(self._usual_steps(settings), _MOST_EPOCHS * epoch * (model != choices[0]))
        too_many = bisect.bisect(
            range(most + 1),
            self.allowed,
            LEAST_STEPS,
            key=lambda steps: self.seconds(self._with_steps(settings, steps)),
        )
        steps = max(too_many - 1, LEAST_STEPS)
        if "train.steps" in self.given:  # At 0, so only whole epochs can be had.
            steps = max(steps // epoch, 1) * epoch
        return self._with_steps(settings, steps) | self.given

    def _probe(self) -> Settings:
        """Its one pass gives the feature bank too."""
        for model in models.for_probe(self.given, self.backbones):
            settings = self._with_steps(self._settings(model), LEAST_STEPS)
            settings |= {"train.probe_only": True, "train.solve_head": False, "train.probe_size": 0}
            if self.seconds(settings) <= self.allowed and self.views.see_details(settings):
                break
        return settings | {"train.feature_bank": KEYS["train.feature_bank"].default} | self.given

    def _settings(self, model: ModelSize) -> Settings:
        """All but the length, and what the survey decides."""
        counts, sizes = [size for size in self.task.class_sizes if size], self.sizes
        # Balanced batches see less of the large classes, so it takes one that swamps the rest.
        swamped = max(counts) > 2 / 3 * sum(counts) and max(counts) >= 3 * min(counts) + 20
        # From a model, even a small split chooses, since tuning may never beat its start.
        from_model = self.given.get("model.head_init") == "probe" or self.given["train.init_from"]
        chooses = sizes.val >= _RELIABLE_VALIDATION or from_model
        settings: Settings = {name: KEYS[name].default for name in self.given["auto"]} | {
            **model.settings(),
            "data.image_size": self.views.shaped(model.image_size, model.backbone),
            "data.tile_size": self.views.tile_size(model.backbone),
            "data.augment": "none",
            "data.balanced": swamped,
            "train.batch_size": self._batch_size(),
            "train.select": "best" if chooses and sizes.val else "last",
            **self.given,
        }
        while "train.batch_size" not in self.given and not self._fits_memory(
            settings, settings["train.remat"]
        ):
            half = self._shared(settings["train.batch_size"] // 2)
            if not _LEAST_BATCH <= half < settings["train.batch_size"]:
                break
            settings["train.batch_size"] = half
        bank = max(self._side_images(settings), _LEAST_BANK, 3 * len(counts))
        bank = min(bank, KEYS["train.feature_bank"].default)
        return settings | {"train.feature_bank": bank} | self.views.of_probes(model) | self.given

    def _with_steps(self, settings: Settings, steps: int) -> Settings:
        """A head with too few steps to catch up is solved, if one more pass is cheap."""
        lags = steps < _HEAD_STEPS_PER_CLASS * len(self.task.class_sizes)
        solved = self.given.get("train.solve_head", lags and self.sizes.train <= _MOST_SOLVED)
        epochs = math.ceil(steps / cost.steps_per_epoch(settings, self.sizes.train))
        return settings | {"train.steps": steps, "train.epochs": epochs, "train.solve_head": solved}

    def _steps(self, settings: Settings) -> int:
        return cost.steps(settings | {"train.shorten_to": 1.0}, self.sizes.train)

    def _given_steps(self, settings: Settings) -> int:
        limit = self.given.get("train.steps", 0)
        epochs = self.given.get("train.epochs", limit or 1)
        return self._steps(settings | {"train.epochs": epochs, "train.steps": limit})

    def _wanted_steps(self, settings: Settings, epochs: float) -> int:
        most = max(_EPOCH_IMAGES[1], 20 * len(self.task.class_sizes))
        images = epochs * min(max(self.sizes.train, _EPOCH_IMAGES[0]), most)
        return min(math.ceil(images / settings["train.batch_size"]), self._usual_steps(settings))

    def _usual_steps(self, settings: Settings) -> int:
        epoch = cost.steps_per_epoch(settings, self.sizes.train)
        return epoch * max(_USUAL_EPOCHS, _USUAL_STEPS // epoch)

    def _batch_size(self) -> int:
        """Few images get small batches, since a short run needs steps more than it needs speed."""
        images = self.sizes.train
        return self._shared(
            8 if images < 64 else 16 if images < 2000 else 32 if images < 5000 else 64
        )

    def _shared(self, batch: int) -> int:
        unit = self.machine.devices * (2 if self.given["loss.gate_rule"] == "held_out" else 1)
        return unit * math.ceil(batch / unit)

    def _side_images(self, settings: Settings) -> int:
        """How many forward passes a job beside the training may take."""
        backbone = self.backbones[settings["model.backbone"]]
        each = cost.forward_seconds(self._costed(settings), backbone, self.machine)
        return int(SIDE_SHARE * self.allowed / each)

    def _fits_memory(self, settings: Settings, remat: bool) -> bool:
        config, backbone = self._costed(settings), self.backbones[settings["model.backbone"]]
        return cost.memory(config, backbone, self.machine, remat) <= self.machine.memory

    def _costed(self, settings: Settings) -> Settings:
        """Without `train.use_clock` every method counts as LoRA, so all get the same plan."""
        method = {} if self.given["train.use_clock"] else _NOMINAL_METHOD
        return settings | method | {"train.shorten_to": 1.0}


_NOMINAL_METHOD = METHODS["lora"] | {"model.train_backbone": False}
