"""The rules that choose the keys which `auto` lists, from the data, backbone and hardware.

They use counts and nominal rates, so the same command makes the same choices. Where the number of
steps is open too, `sizing` chooses the model in place of `for_budget`.
"""

import math
from collections.abc import Mapping

import numpy as np
from ml_collections import ConfigDict

from pib_jax.config.keys import KEYS
from pib_jax.config.presets import Settings
from pib_jax.data.dataset import Dataset
from pib_jax.engine.devices import Devices
from pib_jax.errors import UserError
from pib_jax.models.backbone import Backbone, BackboneSpec, spec_of
from pib_jax.pipeline import cost
from pib_jax.pipeline.request import with_choices

_BACKBONES = ("dinov2_b14", "dinov2_s14")  # The largest first. Both are under Apache-2.0.
_SIZES = (224, 168, 112)  # Multiples of DINOv2's patch; the first suits any backbone.
_SEARCHED_SIZES = range(32, 1025)  # For a backbone that cannot take 224 px.
_WANTED_EPOCHS = 10  # With fewer, a smaller model that trains for longer does better.
_LEAST_EPOCHS, _MOST_EPOCHS = 3, 30
_LEAST_STEPS = 100  # A tiny data set gets more epochs, up to this many steps.
_RELIABLE_VALIDATION = 1000  # A smaller split picks a lucky epoch more often than a better one.
_HEAD_STEPS_PER_CLASS, _MOST_SOLVED = 40, 5000
_SPLIT_KEYS = ("data.val_fraction", "data.test_fraction")
_QUIET = (
    *("model.blocks", "model.mean_token"),
    *("train.feature_bank", "train.probe_only", "train.solve_head"),
)


def possible_backbones(config: ConfigDict) -> tuple[str, ...]:
    return (config.model.backbone,) if config.model.backbone else _BACKBONES


def shared_by(config: ConfigDict) -> tuple[object, ...]:
    """On one task, runs that agree in this can share their choices."""
    given = (config[name] for name in KEYS["auto"].choices)
    return config.train.minutes, config.model.heads, config.data.shots, *given


def for_data(config: ConfigDict, dataset: Dataset) -> Settings:
    """The shares that the split was made with, and whether batches are balanced."""
    record = dataset.split_record or {}
    made = {key: record.get(key.removeprefix("data."), KEYS[key].default) for key in _SPLIT_KEYS}
    counts = np.unique(dataset.splits["train"].labels, return_counts=True)[1]
    uneven = counts.max() >= 3 * counts.min() + 20  # Far more than chance gives equal classes.
    if config.recipe_edition >= 4:  # Balance costs accuracy, most of all with many classes.
        uneven &= counts.max() > 2 / 3 * counts.sum()
    return made | {"data.balanced": bool(uneven)}


def for_budget(
    config: ConfigDict,
    splits: Mapping[str, int],
    classes: int,
    devices: Devices,
    loaded: Backbone | None = None,
) -> Settings:
    """The largest backbone and image that get ten epochs in `train.minutes`, as many epochs as
    fit, and what follows from those. A backbone with a short name need not have been fetched."""
    sizes, names = cost.Sizes.in_use(config, splits), possible_backbones(config)
    options = []
    for name in names:
        outline = loaded.first(0).spec if loaded else spec_of(name, config.model.heads)
        for size in _image_sizes(config, outline, shrink=name == names[-1]):
            each = outline.first(config.model.blocks or 0).operations(size, 0)
            epochs = cost.affordable_epochs(each, sizes, config.train.minutes, devices)
            options.append((name, size, epochs))
    name, size, epochs = next((o for o in options if o[2] >= _WANTED_EPOCHS), options[-1])
    batch, blocks = batch_size(config, sizes.train, devices), config.model.blocks or 0
    made = {"model.backbone": name, "data.image_size": size, "train.batch_size": batch}
    made |= {"model.blocks": 0, "model.mean_token": bool(blocks), "train.probe_only": False}
    made["train.feature_bank"] = KEYS["train.feature_bank"].default
    made["train.epochs"] = min(max(epochs, _LEAST_EPOCHS), most_epochs(sizes.train, batch))
    if config.train.steps:
        made["train.epochs"] = math.ceil(config.train.steps / max(sizes.train // batch, 1))
    config = with_choices(config, made)
    # A head from zero follows the features as the prompts change them, if it has the steps.
    needed = _LEAST_STEPS if config.train.centre_head else max(2 * _LEAST_STEPS, 20 * classes)
    steps = config.train.steps or config.train.epochs * (sizes.train // batch)
    made["train.solve_head"] = solves_head(config, sizes, classes, steps)
    return made | head_and_selection(config, sizes, "zero" if steps >= needed else "probe")


def for_backbone(config: ConfigDict, backbone: Backbone) -> Settings:
    """A step of Adam moves a logit by the rate times the features' summed size, which the final
    norm sets. ViT-B/16's is a seventh of DINOv2-S's, so its head needs a higher rate."""
    if config.recipe_edition == 1:
        rate = 1.0 if config.model.head_init == "zero" else 0.1
    else:
        size = np.abs(backbone.params.get("norm", {}).get("scale", np.inf)).sum()
        rate = 1.0 if size < 200 else 0.3 if size < 650 else 0.1  # DINOv2-S has 1,140.
    return {"train.rate_scale.head": rate}


def describe(made: Settings, dataset: Dataset) -> str:
    shown = [name for name in made if dataset.split_record or name not in _SPLIT_KEYS]
    shown = [name for name in shown if name not in _QUIET or made[name] != KEYS[name].default]
    sizes = (f"{size:,} {name}" for name, size in dataset.sizes.items() if name != "trainval")
    return (
        f"For {', '.join(sizes)} images on this machine, chose "
        f"{', '.join(f'{name}={made[name]}' for name in shown)}. "
        "Set any of them with --config.KEY=VALUE, or allow more time with --config.train.minutes."
    )


def _image_sizes(config: ConfigDict, outline: BackboneSpec, shrink: bool) -> tuple[int, ...]:
    small = outline.small_crops and shrink and not config.data.image_size
    return _SIZES if small else (usual_size(config, outline),)


def usual_size(config: ConfigDict, outline: BackboneSpec) -> int:
    """The user's, or else 224 px or the nearest that the backbone takes."""
    if config.data.image_size:
        return int(config.data.image_size)
    for size in sorted(_SEARCHED_SIZES, key=lambda size: abs(size - _SIZES[0])):
        try:
            outline.architecture.check_image_size(size)
        except UserError:
            continue
        return size
    return _SIZES[0]


def most_epochs(images: int, batch: int) -> int:
    return max(_MOST_EPOCHS, _LEAST_STEPS // max(images // batch, 1))


def batch_size(config: ConfigDict, images: int, devices: Devices) -> int:
    """Few images get small batches, since a short run needs steps more than it needs speed."""
    if config.train.batch_size:
        return int(config.train.batch_size)
    few = 256 if config.recipe_edition == 1 else 2000
    batch = 8 if images < 64 else 16 if images < few else 32 if images < 5000 else 64
    unit = devices.count * (2 if config.loss.gate_rule == "held_out" else 1)
    return unit * math.ceil(batch / unit)


def head_and_selection(config: ConfigDict, sizes: cost.Sizes, head: str) -> Settings:
    head = config.model.head_init or head
    # From a probe, even a small split chooses, since tuning may never beat its start.
    unreliable = head == "zero" and sizes.val < _RELIABLE_VALIDATION
    last = unreliable or config.data.train_split == "trainval"
    return {"model.head_init": head, "train.select": "last" if last else "best"}


def solves_head(config: ConfigDict, sizes: cost.Sizes, classes: int, steps: int) -> bool:
    """Where the head has too few steps to catch up, and one more pass over the images is cheap."""
    if config.train.solve_head is not None:
        return bool(config.train.solve_head)
    return 0 < steps < _HEAD_STEPS_PER_CLASS * classes and sizes.train <= _MOST_SOLVED
