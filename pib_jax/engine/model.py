"""A model with its frozen weights on the devices, and inference with it."""

import collections
import dataclasses
import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from pib_jax.engine.devices import AXIS, Devices, first_copy
from pib_jax.models.backbone import Backbone
from pib_jax.models.classifier import Classifier
from pib_jax.models.tuning import Tuning
from pib_jax.structs import Batch, Tree

_PLACED: weakref.WeakKeyDictionary[Backbone, dict[object, Tree]] = weakref.WeakKeyDictionary()


class Predictions(NamedTuple):
    """One row per real image; padding is gone."""

    logits: np.ndarray
    features: np.ndarray
    labels: np.ndarray

    @classmethod
    def joined(cls, batches: Iterable["Predictions"]) -> "Predictions":
        return cls(*map(np.concatenate, zip(*batches, strict=True)))


@dataclasses.dataclass(frozen=True)
class Engine:
    model: Classifier
    backbone: Backbone
    devices: Devices

    @property
    def params(self) -> Tree:
        """The frozen weights in NumPy, for this size of image."""
        return self.backbone.params_for(self.model.input)

    @property
    def frozen(self) -> Tree:
        """Placed once for all models on this backbone: matrices in the products' dtype."""
        placed, dtype = _PLACED.setdefault(self.backbone, {}), self.model.tuning.dtype
        if (key := (self.model.input, dtype, self.devices)) not in placed:
            params = jax.tree.map_with_path(
                lambda path, x: x.astype(dtype, copy=False) if _is_multiplied(path) else x,
                self.params,
            )
            placed[key] = self.devices.place(params)
        return placed[key]

    @property
    def precision(self) -> str:
        return np.dtype(self.model.tuning.dtype).name

    @property
    def attention(self) -> str:
        return self.model.tuning.kernels.attention

    def bare(self) -> tuple["Engine", Tree]:
        """The backbone without prompts or PEFT weights, and a blank head for it."""
        tuning = Tuning(mean_token=self.model.tuning.mean_token, kernels=self.model.tuning.kernels)
        model = dataclasses.replace(self.model, tuning=tuning, head=None)
        return dataclasses.replace(self, model=model), model.init(0)

    def predict(
        self, trainable: Tree, batches: Iterable[Batch], patches: bool = False
    ) -> Iterator[Predictions]:
        """For each batch of this process's share, the predictions of the whole batch.

        With `patches`, what a patch head reads takes the logits' place, in float16.
        """
        step = make_eval_step(self.model, self.devices, patches)
        frozen, weights = self.frozen, self.devices.place(trainable)
        pending: collections.deque[Any] = collections.deque()
        for batch in batches:
            pending.append(step(frozen, weights, self.devices.split(batch)))
            if len(pending) > 2:  # Fetch late, so that the device always has work queued.
                yield _real_rows(pending.popleft())
        yield from map(_real_rows, pending)

    def predict_all(self, trainable: Tree, batches: Iterable[Batch]) -> Predictions:
        return Predictions.joined(self.predict(trainable, batches))


def _is_multiplied(path: tuple[Any, ...]) -> bool:
    """Whether a frozen weight is an operand in the products' dtype."""
    return path[-1].key == "kernel" and path[0].key != "patch_embed"


def _real_rows(result: Tree) -> Predictions:
    *columns, mask = first_copy(result)
    return Predictions(*(column[mask] for column in columns))


@functools.lru_cache(maxsize=8)
def make_eval_step(model: Classifier, devices: Devices, patches: bool = False) -> Any:
    """`(frozen, trainable, batch) -> (logits, features, labels, mask)`, of the global batch."""

    def eval_step(frozen: Tree, trainable: Tree, batch: Batch) -> tuple[jax.Array, ...]:
        output = model.apply(frozen, trainable, batch.image, pooled_only=True)
        first = model.patches(output.layers[-1]).astype(np.float16) if patches else output.logits
        rows = (first, output.features, batch.label, batch.mask)
        return jax.lax.all_gather(rows, AXIS, tiled=True)

    return devices.pmap(eval_step, in_axes=(None, None, 0))
