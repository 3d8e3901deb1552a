"""Gets a run's images to the devices by the cheapest route that gives the same batches."""

import contextlib
import math
from collections.abc import Generator, Iterable

import jax
import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from pib_jax.data import patches
from pib_jax.data.cache import BASE_BYTES, GROWING, fits
from pib_jax.data.dataset import Source
from pib_jax.data.loader import EvalLoader, TrainLoader
from pib_jax.data.pool import map_ahead, worker_count
from pib_jax.data.transforms import Cut, Transform
from pib_jax.structs import Batch, Tree
from pib_jax.train import crops
from pib_jax.train.devices import Devices, is_primary
from pib_jax.train.engine import Engine

_PACKERS = 4  # Threads that each copy a batch's patches together and send them to the devices.
_DEVICE_SHARE = 1 / 8  # Of a device's memory, for each split that stays on it.


def transform_of(config: ConfigDict) -> Transform:
    return Transform(config.data.image_size, config.data.augment, config.data.crop_scale)


def _on_device(config: ConfigDict, devices: Devices) -> bool:
    wanted = config.data.resident
    return bool(wanted == "on" or (wanted == "auto" and devices.platform != "cpu"))


def _workers(config: ConfigDict, devices: Devices) -> int:
    return worker_count(config.data.workers, 1 if devices.platform == "cpu" else len(devices.local))


def _cache_bytes(config: ConfigDict, devices: Devices) -> int:
    """A CPU's step needs the memory itself, and is slow enough for the decoders to keep up."""
    if config.data.cache_mb >= 0:
        return int(config.data.cache_mb) << 20
    return BASE_BYTES if devices.platform == "cpu" else GROWING


def _may_stay(config: ConfigDict, devices: Devices, images: int) -> bool:
    """Whether each device has room to keep this many images."""
    needed = images * config.data.image_size**2 * 3
    memory = (devices.local[0].memory_stats() or {}).get("bytes_limit", math.inf)
    return needed <= memory * _DEVICE_SHARE and fits(needed, _cache_bytes(config, devices))


def eval_loader(
    config: ConfigDict, engine: Engine, source: Source, keep: bool = False
) -> EvalLoader:
    """`keep` caches the decoded images, for a split that is read every epoch."""
    return EvalLoader(
        source,
        transform_of(config),
        batch_size=engine.batch_size(config.train.batch_size),
        shard=engine.devices.shard,
        workers=_workers(config, engine.devices),
        cache_bytes=_cache_bytes(config, engine.devices) if keep else 0,
    )


def with_progress(loader: EvalLoader, label: str) -> Iterable[Batch]:
    return tqdm(loader, label, unit="batch", leave=False, disable=None if is_primary() else True)


def features_are_fixed(config: ConfigDict, engine: Engine) -> bool:
    """Whether an image gives the same features at every step, so that they can be kept."""
    tuning = engine.model.tuning
    return config.data.augment == "none" and not (tuning.adapts_backbone or tuning.drop_path)


def validation_batches(
    config: ConfigDict, engine: Engine, trainable: Tree, source: Source
) -> Iterable[Batch]:
    """Batches that can be read again every epoch; features, where only the head trains."""
    if engine.model.tuning.adapts_backbone:
        devices, loader = engine.devices, eval_loader(config, engine, source, keep=True)
        share = len(loader) * loader.batch_size // devices.count
        if not (_on_device(config, devices) and _may_stay(config, devices, share)):
            return loader
        # Each device's rows stay on it, so the engine's own `split` has nothing to send.
        return [jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), devices.split(b)) for b in loader]
    loader, (index, count) = eval_loader(config, engine, source), engine.devices.shard
    batches = []
    for _, features, labels in engine.predict(trainable, loader):
        rows = np.array_split(np.arange(loader.batch_size), count)[index]
        mask = rows < len(labels)
        batches.append(Batch(features[rows * mask], labels[rows * mask], mask))
    return batches


class TrainFeed:
    def __init__(self, config: ConfigDict, engine: Engine, source: Source) -> None:
        self._config, self._engine, self._source = config, engine, source
        self._loader = TrainLoader(
            source,
            transform_of(config),
            batch_size=config.train.batch_size,
            seed=config.seed,
            balanced=config.data.balanced,
            shard=engine.devices.shard,
            workers=_workers(config, engine.devices),
            cache_bytes=_cache_bytes(config, engine.devices),
        )
        self.steps_per_epoch = self._loader.steps_per_epoch

    def batches(self, trainable: Tree, start: int, stop: int) -> Generator[Batch, None, None]:
        """The batches of these steps, already on the devices."""
        config, engine, devices = self._config, self._engine, self._engine.devices
        on_device, bank = _on_device(config, devices), None
        if features_are_fixed(config, engine):
            images = with_progress(eval_loader(config, engine, self._source), "Features")
            bank = engine.predict_all(trainable, images).features
        elif on_device and _may_stay(config, devices, len(self._source)):
            bank = self._loader.resident()
        if bank is not None:
            draw, bank = crops.make_draw(devices), devices.place((bank, self._source.labels))
            for step in range(start, stop):
                yield draw(devices.split(self._loader.plan(step)), *bank)
        elif on_device:
            yield from self._finished_on_device(start, stop)
        else:
            with contextlib.closing(self._loader.batches(start, stop)) as batches:
                yield from map(devices.split, batches)

    def _finished_on_device(self, start: int, stop: int) -> Generator[Batch, None, None]:
        devices, transform = self._engine.devices, self._loader.transform

        def send(batch: tuple[list[Cut], np.ndarray]) -> tuple[patches.Patches, int]:
            packed, side = patches.pack(*batch, transform, len(devices.local))
            return devices.split(packed), side

        with (
            contextlib.closing(self._loader.cuts(start, stop)) as cuts,
            contextlib.closing(map_ahead(send, cuts, _PACKERS)) as sent,
        ):
            for packed, side in sent:
                yield crops.make_finish(devices, transform.size, side)(packed)
