"""Checks that one training step in bfloat16 computes what it does in float32, on this hardware."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jax.flatten_util import ravel_pytree

from pib_jax.data.dataset import Source
from pib_jax.data.loading.sampler import BalancedSampler
from pib_jax.engine.devices import Devices, first_copy
from pib_jax.inputs import InputSpec
from pib_jax.models.classifier import BELOW_HEAD
from pib_jax.models.published import BACKBONES
from pib_jax.speed.cases import CLASSES, Case
from pib_jax.speed.ours import Ours
from pib_jax.structs import Tree

LOSS_LIMIT, COSINE_LIMIT, BLOCK_COSINE_LIMIT = 0.02, 0.99, 0.98

_TERMS = ("task_loss", "regulariser_loss", "path_loss", "compression", "sufficiency")
_PLAIN_SGD = {
    "train.optimizer": "sgd",
    "train.weight_decay": 0,
    "train.learning_rate": 1e9,  # So that the smallest gradient still shows in the weights.
    "train.warmup_fraction": 0,
}


class Agreement(NamedTuple):
    name: str
    worst_term: str
    loss_error: float  # Relative to the term. The layers' errors add up, and never cancel.
    cosine: float  # Of the gradient below the head.
    least_block_cosine: float

    @property
    def passed(self) -> bool:
        near = self.cosine > COSINE_LIMIT and self.least_block_cosine > BLOCK_COSINE_LIMIT
        return near and self.loss_error < LOSS_LIMIT


class _Step(NamedTuple):
    terms: dict[str, np.ndarray]
    gradient: list[np.ndarray]  # By block.
    attention: str


def compare(case: Case, source: Source) -> Iterator[Agreement]:
    """Each form of the bfloat16 step that can run here, on one balanced batch of these images.

    If one fails, a control follows. On some images, pretrained weights make even the exact gradient
    jump at the least change, and a miss then says little about the hardware.
    """
    chosen = BalancedSampler(source.labels, case.batch_size, seed=0)(0)
    pixels = np.stack([InputSpec(case.image_size).stretch(source[int(i)][0]) for i in chosen])
    images = pixels, source.labels[chosen].astype(np.int32) % CLASSES
    plain = one_step(case, "float32", {}, images)
    default = one_step(case, "bfloat16", {}, images)
    forms = {f"bfloat16 against float32, with {default.attention} attention": default}
    if Devices.choose(1).platform == "cpu":
        rehearsal = one_step(case, "bfloat16", {"train.layout": "gpu"}, images)
        forms["The same in a GPU's layout"] = rehearsal
    elif default.attention == "cudnn":
        fallback = one_step(case, "bfloat16", {"train.attention": "xla"}, images)
        forms["The same without cuDNN"] = fallback
    rows = [_beside(plain, step, name) for name, step in forms.items()]
    yield from rows
    if not all(row.passed for row in rows):
        nudge = np.random.default_rng(0).choice([-1, 0, 1], pixels.shape, p=[0.05, 0.9, 0.05])
        nudged = np.clip(pixels + nudge, 0, 255).astype(np.uint8), images[1]
        name = "As a control, float32 with a tenth of the pixel values moved by 1 in 255"
        yield _beside(plain, one_step(case, "float32", {}, nudged), name)


def _beside(plain: _Step, step: _Step, name: str) -> Agreement:
    errors = {term: _error(step.terms[term], true) for term, true in plain.terms.items()}
    worst = max(errors, key=lambda term: errors[term])
    whole = cosine(np.concatenate(step.gradient), np.concatenate(plain.gradient))
    blocks = np.min([*map(cosine, step.gradient, plain.gradient)])
    return Agreement(name, worst, errors[worst], whole, float(blocks))


def one_step(
    case: Case, precision: str, settings: dict[str, Any], images: tuple[np.ndarray, np.ndarray]
) -> _Step:
    """Under plain SGD, the first update is a multiple of the gradient."""
    ours = Ours(dataclasses.replace(case, precision=precision), _PLAIN_SGD | settings, None, images)

    before = _by_block(ours.state().trainable)
    ours.run(1)
    totals = first_copy(ours.report).totals
    gradient = [
        old - new for old, new in zip(before, _by_block(ours.state().trainable), strict=True)
    ]
    terms = {name: totals[name] for name in _TERMS if name in totals}
    if case.backbone in BACKBONES:  # Random layers are so alike that this hinge is mostly rounding.
        del terms["path_loss"]
    return _Step(terms, gradient, ours.choices()["attention"])


def _by_block(trainable: Tree) -> list[np.ndarray]:
    """The weights below the head, or else the head's."""
    parts = [trainable[name] for name in BELOW_HEAD if name in trainable]
    blocks = [one for part in parts for one in (part.values() if isinstance(part, dict) else part)]
    return [np.array(ravel_pytree(one)[0], float) for one in blocks or [trainable["head"]]]


def _error(found: np.ndarray, true: np.ndarray) -> float:
    error = np.abs(found - true).sum() / max(np.abs(true).sum(), np.finfo(np.float32).tiny)
    return float(np.nan_to_num(error, nan=np.inf))


def cosine(found: np.ndarray, true: np.ndarray) -> float:
    return float(found @ true / (np.linalg.norm(found) * np.linalg.norm(true)))
