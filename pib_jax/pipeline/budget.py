"""How `train.minutes` is spent: on which backbone, blocks and image size, and on how many steps.

Nothing here reads a clock. The rules take the seconds that are left and the devices' rate.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ml_collections import ConfigDict

from pib_jax.config.keys import KEYS
from pib_jax.config.presets import Settings
from pib_jax.models.backbone import BackboneSpec
from pib_jax.models.operations import Operations
from pib_jax.pipeline import choices
from pib_jax.pipeline.cost import Sizes

LEAST_STEPS = 20
_MOST_EPOCHS = 100  # Unless there is no larger model to spend the time on: see `choices`.
_LARGE, _SMALL = (224, 168, 140, 112), (112, 84, 56)  # Multiples of DINOv2's patch.
# On a task that the backbone knows, tuning below this size loses to a probe on much larger images.
_LEAST_TUNED_SIZE, _MUCH_LARGER = 140, 1.5
_FORWARD_GAIN = 1.45  # How much faster the operations go without a backward pass.
# The epochs that a rung must get. A task that the late blocks know needs few, and wants pixels.
_EPOCHS_WHOLE, _EPOCHS_HALVED, _PIXELS_PER_EPOCH = 20, 12, 84
_EPOCH_IMAGES = (400, 2000)  # In those rules, an epoch counts as at least and at most this long.
_STARTING_SECONDS, _COMPILING_SECONDS = 15.0, 2.0  # The second is for each block.
_PROBE_SECONDS = 5.0  # Beside its one pass. A probe compiles no training step.
_SIDE_SHARE = 0.04  # Of the time, for the feature bank; and again for choosing the augmentation.
_LEAST_BANK = 200


class Rung(NamedTuple):
    """A model that a run may train."""

    backbone: str
    size: int
    blocks: int  # 0 is all.
    each: Operations
    wanted_epochs: float


class Plan(NamedTuple):
    rung: Rung
    steps: int  # As many as the rate promises, and 0 for a probe. A timed step may correct them.
    most_steps: int
    batch: int
    side_images: int  # How many forward passes a job beside the training may take.
    lacking_seconds: float  # Above 0 if even the least run does not fit.


class Task(NamedTuple):
    sizes: Sizes
    classes: int
    batch: int
    late_blocks_help: bool


def plan(
    config: ConfigDict,
    outlines: Mapping[str, BackboneSpec],
    task: Task,
    seconds: float,
    rate: float,
) -> Plan:
    """`outlines` has the largest backbone first, and `rate` is in operations per second.

    The method plays no part, so that all methods of a comparison get the same model.
    """
    train, tuning = config.train, _for_tuning(config, outlines, task, seconds, rate)
    may_probe = train.probe_only is None and train.keep_probe and not train.init_from
    probe, size = _for_probe(config, outlines, task, seconds, rate), tuning.rung.size
    starved = size < _LEAST_TUNED_SIZE and probe.rung.size >= _MUCH_LARGER * size
    starved |= tuning.steps * task.batch < min(_epoch_images(task), tuning.most_steps * task.batch)
    starved &= probe.lacking_seconds <= max(tuning.lacking_seconds, 0)
    known = task.late_blocks_help and outlines[tuning.rung.backbone].small_crops
    return probe if train.probe_only or (may_probe and known and starved) else tuning


def _for_probe(
    config: ConfigDict,
    outlines: Mapping[str, BackboneSpec],
    task: Task,
    seconds: float,
    rate: float,
) -> Plan:
    """The first rung that fits, or else the last. With no steps to set, it takes any size."""
    sizes, patch = task.sizes, [*outlines.values()][-1].architecture.patch
    for rung in ladder(config, outlines, True, range(_LARGE[0], _SMALL[-1], -patch), _SMALL[-1:]):
        forward, left = rung.each.evaluation / rate / _FORWARD_GAIN, seconds - _PROBE_SECONDS
        if (lacking := (sizes.train + sizes.val) * forward - left) <= 0:
            break
    return Plan(rung, 0, LEAST_STEPS, task.batch, sizes.train, lacking)  # The bank costs no pass.


def _epoch_images(task: Task) -> int:
    return min(max(task.sizes.train, _EPOCH_IMAGES[0]), max(_EPOCH_IMAGES[1], 20 * task.classes))


def _for_tuning(
    config: ConfigDict,
    outlines: Mapping[str, BackboneSpec],
    task: Task,
    seconds: float,
    rate: float,
) -> Plan:
    """The first rung that gets its epochs, or else the last."""
    sizes, rungs = task.sizes, ladder(config, outlines, task.late_blocks_help)
    epoch = per_epoch(sizes, task.batch)
    enough = epoch * choices.most_epochs(sizes.train, task.batch)
    for rung in rungs:
        forward = rung.each.evaluation / rate
        step = task.batch * rung.each.training / rate
        left = seconds - _STARTING_SECONDS - _COMPILING_SECONDS * len(rung.each.blocks)
        side = max(int(_SIDE_SHARE * left / forward), 0)
        once = min(sizes.train, config.train.probe_images or sizes.train) + 2 * sizes.val
        once += sizes.train * choices.solves_head(config, sizes, task.classes, LEAST_STEPS)
        left -= (once + min(sizes.train, bank_size(side, task.classes))) * forward
        steps = affordable_steps(left, step, sizes.val * forward, epoch)
        if steps >= min(rung.wanted_epochs * _epoch_images(task) / task.batch, enough):
            break
    most = max(enough, _MOST_EPOCHS * epoch * (rung != rungs[0]))
    lacking = LEAST_STEPS * step + sizes.val * forward - left
    return Plan(rung, min(max(steps, LEAST_STEPS), most), most, task.batch, side, lacking)


def ladder(
    config: ConfigDict,
    outlines: Mapping[str, BackboneSpec],
    late_help: bool,
    large: Sequence[int] = _LARGE,
    small: Sequence[int] = _SMALL,
) -> list[Rung]:
    """From the costliest down. What the user has set stays as it is on every rung."""
    *larger, (name, outline) = outlines.items()
    given, blocks = config.data.image_size, config.model.blocks or 0

    def rung(name: str, size: int, blocks: int, epochs: float) -> Rung:
        each = outlines[name].first(blocks).operations(size, 0)
        return Rung(name, size, blocks, each, size / _PIXELS_PER_EPOCH if late_help else epochs)

    rungs = [
        rung(other, choices.usual_size(config, o), blocks, _EPOCHS_WHOLE) for other, o in larger
    ]
    if not outline.small_crops:
        return [*rungs, rung(name, choices.usual_size(config, outline), blocks, _EPOCHS_WHOLE)]
    rungs += [rung(name, size, blocks, _EPOCHS_WHOLE) for size in ((given,) if given else large)]
    if not late_help and config.model.blocks is None and not _names_blocks(config):
        blocks = outline.architecture.depth // 2
    return rungs + [rung(name, s, blocks, _EPOCHS_HALVED) for s in ((given,) if given else small)]


def _names_blocks(config: ConfigDict) -> bool:
    """Whether some setting counts on the backbone's own number of blocks."""
    model, loss = config.model, config.loss
    by_depth = (loss.alpha, loss.delta, *loss.weights.values())
    listed = any(isinstance(values, tuple) and len(values) > 2 for values in by_depth)
    return bool(listed or model.prompt_layers or model.prompt_depth or model.prompt_lengths)


def per_epoch(sizes: Sizes, batch: int) -> int:
    return max(sizes.train // batch, 1)


def affordable_steps(seconds: float, step: float, validation: float, epoch_steps: int) -> int:
    """Each epoch ends with a validation, and so does a part of one."""
    whole, rest = divmod(max(seconds, 0), epoch_steps * step + validation)
    return int(whole) * epoch_steps + int(max(rest - validation, 0) / step)


def bank_size(side_images: int, classes: int) -> int:
    return min(max(side_images, _LEAST_BANK, 3 * classes), KEYS["train.feature_bank"].default)


def model_settings(config: ConfigDict, made: Plan, task: Task) -> Settings:
    rung = made.rung
    return {
        "model.backbone": rung.backbone,
        "data.image_size": rung.size,
        "model.blocks": rung.blocks,
        "model.mean_token": bool(rung.blocks),  # A middle block's class token has gathered little.
        "train.probe_only": not made.steps,
        "train.solve_head": choices.solves_head(config, task.sizes, task.classes, made.steps),
        "train.batch_size": made.batch,
        "train.feature_bank": bank_size(made.side_images, task.classes),
        **choices.head_and_selection(config, task.sizes, "zero"),
    }


def length_settings(steps: int, made: Plan, sizes: Sizes) -> Settings:
    steps = min(max(steps, LEAST_STEPS), made.most_steps)
    return {"train.epochs": math.ceil(steps / per_epoch(sizes, made.batch)), "train.steps": steps}
