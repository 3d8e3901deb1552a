"""Chooses the settings that the `auto` key names, from the data, the backbone and the hardware.

The choices follow from counts and nominal rates, never from a timing, so they can be repeated.
"""

import math
from collections.abc import Mapping

import numpy as np
from ml_collections import ConfigDict

from pib_jax.config.build import flatten, nest
from pib_jax.data import catalog
from pib_jax.data.dataset import Dataset, Listing
from pib_jax.data.pool import worker_count
from pib_jax.data.splits import held_out_share
from pib_jax.data.tasks import TASKS
from pib_jax.errors import UserError
from pib_jax.models.backbone import Backbone, load_backbone
from pib_jax.models.weights.locate import BACKBONES
from pib_jax.train import assemble, symmetry
from pib_jax.train.devices import Devices
from pib_jax.train.inputs import open_data
from pib_jax.train.run_folder import RunFolder

TRAINING_COST = 2.3
"""Of a training step, in forward passes of the same images."""

_SMALL, _BASE = "dinov2_s14", "dinov2_b14"  # Both are under Apache-2.0.
_SIZES = (224, 168, 112)
_WANTED_EPOCHS, _LEAST_EPOCHS = 10, 3
_SPLIT_KEYS = ("data.val_fraction", "data.test_fraction")


def settle(
    config: ConfigDict, folder: RunFolder, data: Dataset | Listing | None = None
) -> tuple[ConfigDict, Dataset]:
    """The config with its choices made, and its data. A started run keeps those that it made."""
    if config.auto and folder.started:
        config = copy_choices(config, folder.config())
    if not isinstance(data, Dataset):
        config = config if folder.started else with_split(config, data)
        data = open_data(config, folder, listing=data)
    if config.auto and not folder.started:
        record = data.split_record or {}
        made = {key: record[name] for key in _SPLIT_KEYS if (name := key[5:]) in record}
        made["data.balanced"] = _is_lopsided(data.splits["train"].labels)
        sizes = {name: len(split) for name, split in data.splits.items()}
        config = choose(_set(config, made), sizes, len(data.classes))
        backbone = load_backbone(config.model.backbone, config.model.heads)
        config = with_head_rate(config, backbone)
        if "data.augment" in config.auto:
            devices = Devices.choose(config.train.devices)
            engine = assemble.build_engine(config, backbone, len(data.classes), devices)
            config.data.augment = symmetry.choose_augmentation(config, data, engine)
    return config, data


def request(config: ConfigDict) -> tuple[object, ...]:
    """On one task, configs that agree in this can share their choices."""
    return config.auto, config.model.backbone


def copy_choices(config: ConfigDict, other: ConfigDict) -> ConfigDict:
    return _set(config, flatten(other))


def with_split(config: ConfigDict, listing: Listing | None = None) -> ConfigDict:
    if not set(_SPLIT_KEYS) & set(config.auto) or config.data.source in TASKS:
        return config
    listing = listing or catalog.read_listing(config.data.source, config.data.root)
    return _set(config, dict.fromkeys(_SPLIT_KEYS, held_out_share(listing)))


def backbones(config: ConfigDict) -> tuple[str, ...]:
    """Those that a run may use, the largest first."""
    return (_BASE, _SMALL) if "model.backbone" in config.auto else (config.model.backbone,)


def choose(
    config: ConfigDict, sizes: Mapping[str, int], classes: int, devices: Devices | None = None
) -> ConfigDict:
    """The largest backbone and image that get ten epochs in `train.minutes`, and then as many
    epochs as fit. The test split plays no part. `devices` are by default this machine's."""
    devices = devices or Devices.choose(config.train.devices)
    learnt, checked = sizes["train"], sizes.get("val")
    budget = 60 * config.train.minutes * _nominal_rate(devices)

    def affordable_epochs(backbone: str, size: int) -> int:
        weights = 21.3e6 if backbone == _SMALL else 85e6
        forward = 2.1 * weights * ((size // (14 if backbone in (_SMALL, _BASE) else 16)) ** 2 + 1)
        return int((budget / forward - learnt) / (TRAINING_COST * learnt + (checked or 0)))

    options = [
        (backbone, size)
        for backbone in backbones(config)
        for size in _image_sizes(config, backbone, shrink=backbone == backbones(config)[-1])
    ]
    backbone, size = next(
        (o for o in options if affordable_epochs(*o) >= _WANTED_EPOCHS), options[-1]
    )
    batch = config.train.batch_size
    if "train.batch_size" in config.auto:
        few = 256 if config.recipe_edition == 1 else 2000
        batch = 8 if learnt < 64 else 16 if learnt < few else 32 if learnt < 5000 else 64
        unit = devices.count * (2 if config.loss.gate_rule == "held_out" else 1)
        batch = unit * math.ceil(batch / unit)
    most = max(30, 100 // max(learnt // batch, 1))  # A tiny set still needs some steps.
    epochs = min(max(affordable_epochs(backbone, size), _LEAST_EPOCHS), most)
    chosen: dict[str, object] = {"model.backbone": backbone, "data.image_size": size}
    config = _set(config, chosen | {"train.batch_size": batch, "train.epochs": epochs})
    # A head from zero follows the features as the prompts change them, if it has the steps.
    needed = 100 if config.train.centre_head else max(200, 20 * classes)
    enough = config.train.epochs * (learnt // batch) >= needed
    config = _set(config, {"model.head_init": "zero" if enough else "probe"})
    from_zero = config.model.head_init == "zero"
    # A small validation split picks a lucky epoch more often than a better one. From a probe it
    # still chooses, since tuning may never beat its start.
    last = (from_zero and (checked or 0) < 1000) or config.data.train_split == "trainval"
    return _set(config, {"train.select": "last" if last else "best"})


def with_head_rate(config: ConfigDict, backbone: Backbone) -> ConfigDict:
    """A step of Adam moves a logit by the rate times the features' summed size, which the final
    norm sets. ViT-B/16's is a seventh of DINOv2-S's, so its head needs a higher rate."""
    if config.recipe_edition == 1:
        rate = 1.0 if config.model.head_init == "zero" else 0.1
    else:
        size = np.abs(backbone.params.get("norm", {}).get("scale", np.inf)).sum()
        rate = 1.0 if size < 200 else 0.3 if size < 650 else 0.1  # DINOv2-S has 1,140.
    return _set(config, {"train.rate_scale.head": rate})


def describe(config: ConfigDict, dataset: Dataset) -> str:
    names = [name for name in config.auto if dataset.split_record or name not in _SPLIT_KEYS]
    sizes = (f"{len(s):,} {name}" for name, s in dataset.splits.items() if name != "trainval")
    return (
        f"For {', '.join(sizes)} images on this machine, chose "
        f"{', '.join(f'{name}={config[name]}' for name in names)}. "
        "Set any of them with --config.KEY=VALUE, or allow more time with --config.train.minutes."
    )


def _is_lopsided(labels: np.ndarray) -> bool:
    """Whether the classes differ in size by far more than a random draw would make them."""
    counts = np.unique(labels, return_counts=True)[1]
    return bool(counts.max() >= 3 * counts.min() + 20)


def _set(config: ConfigDict, values: Mapping[str, object]) -> ConfigDict:
    return nest(flatten(config) | {name: values[name] for name in config.auto if name in values})


def _image_sizes(config: ConfigDict, backbone: str, shrink: bool) -> tuple[int, ...]:
    """Only DINOv2 was trained on small crops as well. Other backbones get 224 px, or near it."""
    if "data.image_size" not in config.auto:
        return (config.data.image_size,)
    if backbone in (_SMALL, _BASE):
        return _SIZES if shrink else _SIZES[:1]
    if backbone in BACKBONES:  # So a dry run need not fetch the weights.
        return _SIZES[:1]
    architecture = load_backbone(backbone, config.model.heads).architecture
    for size in sorted(range(32, 1025), key=lambda size: abs(size - _SIZES[0])):
        try:
            architecture.check_image_size(size)
        except UserError:
            continue
        return (size,)
    return _SIZES[:1]


def _nominal_rate(devices: Devices) -> float:
    """Floating-point operations per second that a training step can count on."""
    if devices.platform == "cpu":
        return worker_count(0) * (75e9 if devices.fast_bfloat16 else 50e9)
    return devices.count * (30e12 if devices.fast_bfloat16 else 3e12)
