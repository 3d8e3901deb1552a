"""The one model of what a run costs, in seconds and in memory.

The planner, the time estimate and a suite's dry run all count this way. A run's settings are read
by their dotted names, so a dict serves as well as a config.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from pib_jax.config.build import longest_prompt
from pib_jax.config.presets import patch_view, probe_view
from pib_jax.inputs import InputSpec
from pib_jax.models.backbone import BackboneSpec
from pib_jax.models.operations import Operations

Config = Mapping[str, Any]

# Seconds on a core of an AMD EPYC (Zen 5). The host's speed varies far less than a device's.
_STARTING, _PROBE_STARTING = 24.0, 12.0  # Imports, loading the weights, solving heads, the report.
_COMPILING_BLOCK = 1.1  # The training step and the forward passes, from an empty cache.
_STEP_BLOCK = 0.0025  # On a CPU, what a block takes in each step whatever the batch: its update.
_DISPATCH = 0.001  # For each step. An accelerator can work meanwhile.
_OPENING, _DECODING = 3e-4, 1e-8  # For each image, and for each of its pixels.
_FOLD = 1.5  # To start, save and sum up a tuned model.
_SOLVING = 2e-4  # For each image, in each fit of a probe.
_PATCH_STARTING = 4.0  # To compile a patch probe.
_PATCH_SOLVING = 30_000  # To solve for it, as so many operations for each value that it reads.
MOST_PATCH_VALUES = 6e8  # All are held in memory, in six bytes each.
MOST_READING = 0.25  # Of `train.minutes`. The first check of a large data set may take far longer.

_FORWARD_GAIN = 1.2  # How much faster a CPU's operations go without a backward pass.
_PROMPTS_GAIN = 1.2  # And in a step without LoRA's thin matrices.
_CACHED_BYTES = 2**31  # Training images that take more are decoded again in each epoch.
# What the backward pass keeps for each value of a block's output, from steps compiled for cards.
_KEPT_VALUES = 22
_MATRIX_INPUTS = 2  # More of them, where the matrices train.
_FROZEN_BYTES = 4  # For a weight. In bfloat16 there is a second copy, with LoRA's update in it.
_TRAINED_BYTES = 32  # For one that trains: itself, its gradient, two moments, and a copy to save.


class Machine(NamedTuple):
    rate: float  # Operations per second in a step of the default recipe, over all devices.
    devices: int = 1
    accelerated: bool = False
    decoders: int = 1
    memory: float = math.inf  # Bytes on each device.
    value_bytes: int = 4  # Of the matrix multiplications' operands.


class Sizes(NamedTuple):
    """The images that a run trains on, validates on and tests on."""

    train: int
    val: int
    test: int

    @classmethod
    def in_use(cls, config: Config, splits: Mapping[str, int]) -> "Sizes":
        train, val = splits["train"], splits.get("val", 0)
        if config["data.train_split"] == "trainval":
            train, val = splits.get("trainval", train + val), 0
        return cls(train, val, splits.get("test", 0) if config["train.test"] else 0)


class Workload(NamedTuple):
    trained: int  # Images that go forward and backward through the backbone.
    scored: int  # Images that only go forward.


def adapts_backbone(config: Config) -> bool:
    return bool(longest_prompt(config) or config["model.peft"] or config["model.train_backbone"])


def steps_per_epoch(config: Config, images: int) -> int:
    return max(images // int(config["train.batch_size"]), 1)


def steps(config: Config, images: int) -> int:
    share, most = config["train.shorten_to"], config["train.steps"]
    whole = max(round(share * config["train.epochs"]), 1) * steps_per_epoch(config, images)
    return min(whole, max(round(share * most), 1)) if most else whole


def validates_each_epoch(config: Config) -> bool:
    return bool(config["train.validate"] == "epoch" or config["train.select"] == "best")


def operations(config: Config, backbone: BackboneSpec) -> Operations:
    """For one image."""
    used = backbone.first(config["model.blocks"])
    input = InputSpec(config["data.image_size"], config["data.tile_size"])
    return used.operations(input.tile.size, longest_prompt(config)).times(input.tile_count)


def step_workload(config: Config) -> Workload:
    """For one image. PACE takes two passes, and the matrices' gradients cost a forward pass."""
    passes = 1 + ("pace" in config["loss.terms"])
    return Workload(passes, passes * config["model.train_backbone"])


def fits(config: Config) -> int:
    """A run's training, in fits on all of its images. Each fold leaves a share out."""
    return int(config["data.cross_validate"] or 1)


def workload(config: Config, sizes: Sizes) -> Workload:
    if config["train.probe_only"]:
        return Workload(0, sum(sizes))
    taken = steps(config, sizes.train)
    epochs, seen = taken / steps_per_epoch(config, sizes.train), taken * config["train.batch_size"]
    bank = min(sizes.train, config["train.feature_bank"])
    solved = (config["model.head_init"] == "probe") + config["train.solve_head"]
    once = bank + sizes.val * bool(bank) + sizes.train * solved * fits(config) + sizes.test
    most = config["train.probe_images"] or sizes.train
    if folds := config["data.cross_validate"]:
        starts = bool(config["train.init_from"] or config["model.head_init"] == "probe")
        once += sizes.train * (1 + starts) + min(folds * bank, (folds - 1) * sizes.train)
        seen, most = seen * folds, sizes.train
    if not adapts_backbone(config):
        varied = config["model.drop_path"] or config["data.shift"]
        features_are_kept = config["data.augment"] == "none" and not varied
        return Workload(
            0, once + sizes.val + (sizes.train * fits(config) if features_are_kept else seen)
        )
    if config["train.probe"] and not config["train.probe_size"]:
        once += min(sizes.train, most) + sum(sizes[1:])
    validations = math.ceil(epochs) if validates_each_epoch(config) else 1
    trained, scored = (seen * passes for passes in step_workload(config))
    return Workload(trained, scored + once + validations * sizes.val)


def forward_seconds(config: Config, backbone: BackboneSpec, machine: Machine) -> float:
    """For one image."""
    gain = 1 if machine.accelerated else _FORWARD_GAIN
    return operations(config, backbone).evaluation / machine.rate / gain


def probe_seconds(config: Config, backbone: BackboneSpec, machine: Machine) -> float:
    """For one image, at `train.probe_size`."""
    return forward_seconds(_bare(config) | probe_view(config), backbone, machine)


def patch_probe_seconds(
    config: Config, images: int, backbone: BackboneSpec, machine: Machine
) -> float:
    """All that `train.patch_probe` takes for so many images."""
    view = _bare(config) | patch_view(config, backbone.early_blocks)
    solving = _PATCH_SOLVING * patch_values(view, backbone) / machine.rate
    each = forward_seconds(view, backbone, machine) + solving
    return _PATCH_STARTING + images * each


def patch_values(config: Config, backbone: BackboneSpec) -> float:
    """About how many a patch head reads of one image."""
    return operations(config, backbone).blocks[-1].values


def _bare(config: Config) -> dict[str, Any]:
    plain = {"model.prompts": "none", "model.prompt_lengths": (), "model.prompt_length": 0}
    return plain | {"data.tile_size": config["data.tile_size"]}


def seconds(
    config: Config, sizes: Sizes, pixels: float, backbone: BackboneSpec, machine: Machine
) -> float:
    """Of the whole command, without downloads. `pixels` is a stored image's mean number."""
    reading = sum(sizes) * _decoding_seconds(pixels, machine)
    starting = _STARTING + _COMPILING_BLOCK * len(operations(config, backbone).blocks)
    return (
        min(reading, MOST_READING * 60 * config["train.minutes"])
        + (_PROBE_STARTING if config["train.probe_only"] else starting)
        + working_seconds(config, sizes, pixels, backbone, machine)
    )


def working_seconds(
    config: Config, sizes: Sizes, pixels: float, backbone: BackboneSpec, machine: Machine
) -> float:
    """The same without starting, compiling and checking the data."""
    work, decoding = workload(config, sizes), _decoding_seconds(pixels, machine)
    scoring = work.scored * forward_seconds(config, backbone, machine)
    scoring += min(work.scored, 2 * sizes.train + sizes.val + sizes.test) * decoding
    if folds := config["data.cross_validate"]:
        probed = config["train.probe_only"] or config["train.probe"]
        scoring += probed * _SOLVING * 3 * (folds - 1) * sizes.train  # For three penalties.
        scoring += _FOLD * folds * (not config["train.probe_only"])
    if config["train.patch_probe"]:
        scoring += patch_probe_seconds(config, sum(sizes), backbone, machine)
    if config["train.probe_only"]:
        return scoring
    if config["train.probe"] and config["train.probe_size"]:
        scoring += sum(sizes) * probe_seconds(config, backbone, machine)
    each = operations(config, backbone)
    training = work.trained * each.training / machine.rate
    training /= 1 if config["model.peft"] or machine.accelerated else _PROMPTS_GAIN
    if recomputes(config, backbone, machine):
        training += work.trained * each.evaluation / machine.rate
    cached = 3 * sizes.train * InputSpec(config["data.image_size"]).pixels <= _CACHED_BYTES
    feeding = (sizes.train if cached else work.trained) * decoding
    each_step = _DISPATCH if machine.accelerated else _STEP_BLOCK * len(each.blocks)
    feeding += each_step * steps(config, sizes.train) * fits(config) * bool(work.trained)
    return scoring + (max(training, feeding) if machine.accelerated else training + feeding)


def _decoding_seconds(pixels: float, machine: Machine) -> float:
    return (_OPENING + _DECODING * pixels) / machine.decoders


def memory(config: Config, backbone: BackboneSpec, machine: Machine, remat: bool) -> float:
    """The bytes that a training step needs on each device."""
    each, trained = operations(config, backbone), config["model.train_backbone"]
    outputs = [block.values for block in each.blocks]
    per_value = _KEPT_VALUES + _MATRIX_INPUTS * trained
    kept = per_value * max(outputs) + 2 * sum(outputs) if remat else per_value * sum(outputs)
    images = config["train.batch_size"] / machine.devices * step_workload(config).trained
    weights = sum(block.weights for block in each.blocks)
    return (
        machine.value_bytes * kept * images + (_FROZEN_BYTES + _TRAINED_BYTES * trained) * weights
    )


def recomputes(config: Config, backbone: BackboneSpec, machine: Machine) -> bool:
    """Whether each block runs again in the backward pass: if asked to, or if memory needs it."""
    cramped = adapts_backbone(config) and memory(config, backbone, machine, False) > machine.memory
    return bool(config["train.remat"] or cramped)
