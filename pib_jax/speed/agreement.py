"""Checks that the fast paths compute what the plain one does, on this hardware."""

import dataclasses
from typing import Any

import jax
import numpy as np

from pib_jax.speed.cases import Case
from pib_jax.speed.ours import Ours
from pib_jax.train.devices import first_copy

LOSS_LIMIT, COSINE_LIMIT = 0.02, 0.99


def _one_step(case: Case, precision: str, attention: str) -> tuple[float, np.ndarray, str]:
    """The loss, the update that plain SGD makes below the head, and the attention kernel used."""
    settings = {"train.attention": attention, "train.optimizer": "sgd", "train.weight_decay": 0}
    settings |= {"train.learning_rate": 1.0, "train.warmup_fraction": 0}
    ours = Ours(dataclasses.replace(case, precision=precision), settings)

    def weights() -> np.ndarray:
        trainable = ours.state().trainable
        below = [trainable[part] for part in ("prompts", "peft") if part in trainable]
        return np.concatenate([x.ravel() for x in jax.tree.leaves(below or trainable)])

    before = weights()
    ours.run(1)
    loss = float(first_copy(ours.report).totals["train_loss"])
    return loss, (weights() - before).astype(np.float64), ours.describe()["attention"]


def compare(case: Case) -> list[dict[str, Any]]:
    """bfloat16 against float32, and cuDNN's attention against XLA's where there is cuDNN."""
    plain, half = _one_step(case, "float32", "xla"), _one_step(case, "bfloat16", "xla")
    pairs = {"bfloat16 against float32": (half, plain)}
    if (
        jax.default_backend() == "gpu"
        and (fused := _one_step(case, "bfloat16", "auto"))[2] != "xla"
    ):
        pairs["cuDNN against XLA"] = (fused, half)
    rows = []
    for name, ((loss, update, _), (true_loss, true_update, _)) in pairs.items():
        error = abs(loss - true_loss) / abs(true_loss)
        cosine = float(update @ true_update / np.linalg.norm(update) / np.linalg.norm(true_update))
        passed = error < LOSS_LIMIT and cosine > COSINE_LIMIT
        rows.append(
            {"name": name, "loss_error": error, "gradient_cosine": cosine, "passed": passed}
        )
    return rows
