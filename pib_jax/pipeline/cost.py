"""What a run costs: the images that it trains on and scores, times the backbone's operations.

The automatic choices, the time estimate and a suite's dry run all count this way. They differ only
in the rate that they divide by.
"""

import math
import time
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from pib_jax.config.build import longest_prompt
from pib_jax.data.pool import worker_count
from pib_jax.engine.devices import Devices
from pib_jax.engine.model import Engine
from pib_jax.models.backbone import BackboneSpec
from pib_jax.models.operations import Operations
from pib_jax.models.vit import ViTSpec
from pib_jax.structs import Batch

# Recipe `tuned` budgets with these two, so changing one would change what it chooses.
_NOMINAL_FORWARD = 1.053  # A forward pass, as a multiple of its dense layers.
_NOMINAL_TRAINING = 2.3  # A training step, in forward passes.

# Operations per second in a whole step, a little below `pib speed --target=h100` for ViT-B/16 and
# Swin-B. float32 uses no tensor cores.
_H100_VIT, _H100_OTHER, _H100_FLOAT32 = 320e12, 90e12, 35e12


class Sizes(NamedTuple):
    """The images that a run trains on, validates on and tests on."""

    train: int
    val: int
    test: int

    @classmethod
    def in_use(cls, config: ConfigDict, splits: Mapping[str, int]) -> "Sizes":
        train, val = splits["train"], splits.get("val", 0)
        if config.data.train_split == "trainval":
            train, val = splits.get("trainval", train + val), 0
        return cls(train, val, splits.get("test", 0) if config.train.test else 0)


class Workload(NamedTuple):
    trained: int  # Images that go forward and backward through the backbone.
    scored: int  # Images that only go forward.

    def operations(self, each: Operations) -> float:
        return self.trained * each.training + self.scored * each.evaluation


def adapts_backbone(config: ConfigDict) -> bool:
    return bool(longest_prompt(config) or config.model.peft or config.model.train_backbone)


def steps(config: ConfigDict, images: int) -> int:
    train = config.train
    whole = max(round(train.shorten_to * train.epochs), 1) * max(images // train.batch_size, 1)
    return min(whole, max(round(train.shorten_to * train.steps), 1)) if train.steps else whole


def validates_each_epoch(config: ConfigDict) -> bool:
    return bool(config.train.validate == "epoch" or config.train.select == "best")


def step_workload(config: ConfigDict) -> Workload:
    """For one image. PACE takes two passes, and the matrices' gradients cost a forward pass."""
    passes = 1 + ("pace" in config.loss.terms)
    return Workload(passes, passes * config.model.train_backbone)


def workload(config: ConfigDict, sizes: Sizes) -> Workload:
    if config.train.probe_only:
        return Workload(0, sum(sizes))
    bank = min(sizes.train, config.train.feature_bank)
    bank += sizes.val * bool(bank)
    epochs = steps(config, sizes.train) / max(sizes.train // config.train.batch_size, 1)
    seen = round(epochs * sizes.train)
    once = bank + sizes.test + (sizes.train if config.model.head_init == "probe" else 0)
    if adapts_backbone(config):
        learnt = min(sizes.train, config.train.probe_images or sizes.train)
        probe = learnt + sizes.val + sizes.test if config.train.probe else 0
        once += sizes.train * config.train.solve_head
        validations = math.ceil(epochs) if validates_each_epoch(config) else 1
        trained, scored = (seen * passes for passes in step_workload(config))
        return Workload(trained, scored + once + probe + validations * sizes.val)
    varied = config.model.drop_path or config.data.shift
    features_are_kept = config.data.augment == "none" and not varied
    return Workload(0, once + sizes.val + (sizes.train if features_are_kept else seen))


def affordable_epochs(each: Operations, sizes: Sizes, minutes: float, devices: Devices) -> int:
    """At a nominal rate, never a timed one, so that the answer can be repeated.

    One pass is set aside for the probe. The test split plays no part, and neither does the method:
    all methods of a comparison get the same budget.
    """
    passes = 60 * minutes * nominal_rate(devices) / (_NOMINAL_FORWARD * each.dense)
    return int((passes - sizes.train) / (_NOMINAL_TRAINING * sizes.train + sizes.val))


def nominal_rate(devices: Devices) -> float:
    """The operations per second that a training step can count on."""
    if devices.platform == "cpu":
        return worker_count(0) * (75e9 if devices.fast_bfloat16 else 50e9)
    return devices.count * (30e12 if devices.fast_bfloat16 else 3e12)


def h100_rate(outline: BackboneSpec, precision: str) -> float:
    """A forecast of one card's operations per second."""
    if precision == "float32":
        return _H100_FLOAT32
    return _H100_VIT if isinstance(outline.architecture, ViTSpec) else _H100_OTHER


def measured_rate(engine: Engine, batch_size: int) -> float:
    """These devices' operations per second, from one timed batch of the bare backbone."""
    (bare, head), devices, side = engine.bare(), engine.devices, engine.model.image_size
    images = devices.round_up(batch_size)
    rows = images // devices.shard[1]
    pixels = np.zeros((rows, side, side, 3), np.uint8)
    batch = Batch(pixels, np.zeros(rows, np.int32), np.ones(rows, bool))
    bare.predict_all(head, [batch])  # This one compiles.
    began = time.perf_counter()
    bare.predict_all(head, [batch])
    return images * engine.backbone.operations(side).evaluation / (time.perf_counter() - began)
