"""Gets a run's images to the devices by the cheapest route that gives the same batches."""

import contextlib
import functools
from collections.abc import Generator, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from pib_jax.data.dataset import Source
from pib_jax.data.loader import EvalLoader, Plan, TrainLoader
from pib_jax.data.transforms import Transform
from pib_jax.structs import Batch, Tree
from pib_jax.train.devices import Devices, is_primary
from pib_jax.train.engine import Engine


def transform_of(config: ConfigDict) -> Transform:
    return Transform(config.data.image_size, config.data.augment, config.data.crop_scale)


def eval_loader(
    config: ConfigDict, engine: Engine, source: Source, keep: bool = False
) -> EvalLoader:
    """`keep` caches the decoded images, for a split that is read every epoch."""
    return EvalLoader(
        source,
        transform_of(config),
        batch_size=engine.batch_size(config.train.batch_size),
        shard=engine.devices.shard,
        workers=config.data.workers,
        cache_bytes=config.data.cache_mb << 20 if keep else 0,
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
        return eval_loader(config, engine, source, keep=True)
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
            workers=config.data.workers,
            cache_bytes=config.data.cache_mb << 20,
        )
        self.steps_per_epoch = self._loader.steps_per_epoch

    def batches(self, trainable: Tree, start: int, stop: int) -> Generator[Batch, None, None]:
        """The batches of these steps, already on the devices."""
        config, engine, devices = self._config, self._engine, self._engine.devices
        wanted = config.data.resident
        resident = wanted == "on" or (wanted == "auto" and devices.platform != "cpu")
        bank = None
        if features_are_fixed(config, engine):
            images = with_progress(eval_loader(config, engine, self._source), "Features")
            bank = engine.predict_all(trainable, images).features
        elif resident:
            bank = self._loader.resident()
        if bank is None:
            with contextlib.closing(self._loader.batches(start, stop)) as batches:
                yield from map(devices.split, batches)
            return
        draw, bank = _make_draw(devices), devices.place((bank, self._source.labels))
        for step in range(start, stop):
            yield draw(bank, devices.split(self._loader.plan(step)))


@functools.cache
def _make_draw(devices: Devices) -> Any:
    def draw(bank: tuple[jax.Array, jax.Array], plan: Plan) -> Batch:
        rows, labels = (array[plan.indices] for array in bank)
        if rows.ndim == 4:

            def where(chosen: Any, changed: jax.Array) -> jax.Array:
                return jnp.where(chosen[:, None, None, None], changed, rows)

            rows = where(plan.turns % 2 == 1, jnp.rot90(rows, axes=(1, 2)))
            rows = where(plan.turns >= 2, rows[:, ::-1, ::-1])
            rows = where(plan.flips, rows[:, :, ::-1])
        return Batch(rows, labels, jnp.ones_like(plan.flips))

    return devices.pmap(draw, in_axes=(None, 0))
