"""Gets a run's images to the devices by the cheapest route that gives the same batches."""

import contextlib
from collections.abc import Generator, Iterable

import jax
import numpy as np

from pib_jax.data.dataset import Source
from pib_jax.data.loading import patches
from pib_jax.data.loading.loader import TrainLoader
from pib_jax.data.loading.transforms import Cut
from pib_jax.data.pool import map_ahead
from pib_jax.engine.loading import Loading
from pib_jax.engine.model import Engine
from pib_jax.structs import Batch, Tree
from pib_jax.train import crops

_DRAWN_AT_ONCE = 16  # Batches, from rows that lie on the devices.
_PACKERS = 4  # Threads that each copy a batch's patches together and send them to the devices.


def validation_batches(
    engine: Engine, loading: Loading, trainable: Tree, source: Source
) -> Iterable[Batch]:
    """Batches that can be read again every epoch; features, where only the head trains."""
    if engine.model.adapts_backbone or engine.model.by_patch:
        devices, loader = engine.devices, loading.eval_loader(source, keep=True)
        share = len(loader) * loader.batch_size // devices.count
        if not loading.keeps_on_device(share):
            return loader
        # Each device's rows stay on it, so the engine's own `split` has nothing to send.
        return [jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), devices.split(b)) for b in loader]
    loader, (index, count) = loading.eval_loader(source), engine.devices.shard
    batches = []
    for _, features, labels in engine.predict(trainable, loader):
        rows = np.array_split(np.arange(loader.batch_size), count)[index]
        mask = rows < len(labels)
        batches.append(Batch(features[rows * mask], labels[rows * mask], mask))
    return batches


class TrainFeed:
    def __init__(
        self,
        engine: Engine,
        loading: Loading,
        source: Source,
        seed: int,
        balanced: bool,
        needs_pixels: bool = False,
        truths: np.ndarray | None = None,
    ) -> None:
        self._needs_pixels = needs_pixels  # Whether a loss may read them, or the step shifts them.
        self._engine, self._loading, self.source = engine, loading, source
        self._loader = TrainLoader(
            source,
            loading.transform,
            batch_size=loading.batch_size,
            seed=seed,
            balanced=balanced,
            shard=engine.devices.shard,
            workers=loading.decoders,
            cache_bytes=loading.cache_bytes,
            truths=truths,
        )
        self.labels = self._loader.labels
        self.steps_per_epoch = self._loader.steps_per_epoch

    @property
    def features_are_fixed(self) -> bool:
        """Whether an image gives the same features at every step, so that they can be kept."""
        model, plain = self._engine.model, self._loading.transform.augment == "none"
        varies = model.adapts_backbone or model.tuning.drop_path or not model.built_in
        return plain and not (varies or self._needs_pixels or model.by_patch)

    def batches(self, trainable: Tree, start: int, stop: int) -> Generator[Batch, None, None]:
        """The batches of these steps, already on the devices."""
        loading, devices, bank = self._loading, self._engine.devices, None
        if self.features_are_fixed:
            images = loading.batches(self.source, "Features")
            bank = self._engine.predict_all(trainable, images).features
        elif loading.keeps_on_device(len(self.source)):
            bank = self._loader.resident()
        if bank is not None:
            draw, bank = crops.make_draw(devices), devices.place((bank, self.labels))
            for first in range(start, stop, _DRAWN_AT_ONCE):
                plan = self._loader.plan(range(first, first + _DRAWN_AT_ONCE))
                yield from draw(devices.split(crops.joined(plan)), *bank)[: stop - first]
        elif loading.on_device:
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
                yield crops.make_finish(devices, transform.input, side)(packed)
