"""How a model's images are read: their transform, the batch size, the decoders and the caches."""

import dataclasses
import math
from collections.abc import Iterable

from tqdm import tqdm

from pib_jax.data.dataset import Source
from pib_jax.data.loading.cache import BASE_BYTES, GROWING, fits
from pib_jax.data.loading.loader import EvalLoader
from pib_jax.data.loading.transforms import Transform
from pib_jax.data.pool import worker_count
from pib_jax.engine.devices import Devices
from pib_jax.engine.hosts import is_primary
from pib_jax.structs import Batch

_DEVICE_SHARE = 1 / 8  # Of a device's memory, for each split that stays on it.
STEP_SHARE = (
    0.95 - 2 * _DEVICE_SHARE
)  # What that leaves for a step, beside the batches on their way.


@dataclasses.dataclass(frozen=True)
class Loading:
    transform: Transform
    batch_size: int
    devices: Devices
    # These three are the keys of the same names under `data`.
    workers: int = 0
    cache_mb: int = -1
    resident: str = "auto"

    @property
    def on_device(self) -> bool:
        """Whether the devices augment the images, and keep those that they have room for."""
        return self.resident == "on" or (self.resident == "auto" and self.devices.platform != "cpu")

    @property
    def decoders(self) -> int:
        cards = 1 if self.devices.platform == "cpu" else len(self.devices.local)
        return worker_count(self.workers, cards)

    @property
    def cache_bytes(self) -> int:
        """A CPU's step needs the memory itself, and is slow enough for the decoders to keep up."""
        if self.cache_mb >= 0:
            return self.cache_mb << 20
        return BASE_BYTES if self.devices.platform == "cpu" else GROWING

    def keeps_on_device(self, images: int) -> bool:
        """Whether each device should, and can, hold this many images."""
        needed = images * math.prod(self.transform.input.shape)
        has_room = needed <= self.devices.memory * _DEVICE_SHARE and fits(needed, self.cache_bytes)
        return self.on_device and has_room

    def eval_loader(self, source: Source, keep: bool = False) -> EvalLoader:
        """`keep` caches the decoded images, for a split that will be read again."""
        return EvalLoader(
            source,
            self.transform,
            batch_size=self.devices.round_up(self.batch_size),
            shard=self.devices.shard,
            workers=self.decoders,
            cache_bytes=self.cache_bytes if keep else 0,
        )

    def batches(self, source: Source, label: str, keep: bool = False) -> Iterable[Batch]:
        """One pass over the images, with a progress bar of this label."""
        return with_progress(self.eval_loader(source, keep), label)


def with_progress(loader: EvalLoader, label: str) -> Iterable[Batch]:
    return tqdm(loader, label, unit="batch", leave=False, disable=None if is_primary() else True)
