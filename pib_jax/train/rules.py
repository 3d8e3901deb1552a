"""Training rules: small objects whose methods each take over one part of training."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pib_jax.engine.devices import AXIS
from pib_jax.errors import UserError
from pib_jax.losses.terms import cross_entropies, soft_targets
from pib_jax.structs import Batch
from pib_jax.train.optimiser import Hyper

HOOKS = (
    *("change_batch", "task_loss", "optimiser", "schedule", "average", "start_prompts"),
    *("gate_loss", "divisors"),
)


def _sole(hook: str) -> Any:
    return property(lambda rules: next(iter(rules.with_hook(hook).values()), None))


@dataclasses.dataclass(frozen=True)
class Rules:
    """Any number may change the batch, in turn. Each other hook is one rule's method, or None."""

    members: tuple[tuple[str, Any], ...] = ()

    task_loss, optimiser, schedule = _sole("task_loss"), _sole("optimiser"), _sole("schedule")
    average, start_prompts = _sole("average"), _sole("start_prompts")
    gate_loss, divisors = _sole("gate_loss"), _sole("divisors")

    def __post_init__(self) -> None:
        for hook in HOOKS[1:]:
            if len(rivals := self.with_hook(hook)) > 1:
                raise UserError(f"{' and '.join(rivals)} each bring a `{hook}`. Use one of them.")

    def with_hook(self, hook: str) -> dict[str, Callable[..., Any]]:
        return {name: getattr(rule, hook) for name, rule in self.members if hasattr(rule, hook)}

    @property
    def change_batch(self) -> list[Callable[..., Any]]:
        return [*self.with_hook("change_batch").values()]

    @property
    def change_the_task(self) -> bool:
        return bool(self.change_batch or self.task_loss)

    def task(
        self, key: jax.Array, batch: Batch, places: jax.Array, classes: int, hyper: Hyper
    ) -> tuple[Batch, Callable[..., jax.Array]]:
        """This device's images, at their `places` in the whole batch, and their task loss.

        The labels stay, for the class terms. A rule sees the whole batch, so that the number of
        devices changes nothing.
        """
        targets = soft_targets(batch.label, classes, hyper.coefficients.label_smoothing)
        if self.change_batch:
            images, targets = jax.lax.all_gather((batch.image, targets), AXIS, tiled=True)
            images = images.astype(jnp.float32)
            for number, change in enumerate(self.change_batch):
                images, targets = change(jax.random.fold_in(key, number), images, targets)
            images, targets = jax.tree.map(lambda rows: rows[places], (images, targets))
            batch = batch._replace(image=images)
        loss = self.task_loss or cross_entropies
        return batch, lambda logits, *_: loss(logits, targets).mean()
