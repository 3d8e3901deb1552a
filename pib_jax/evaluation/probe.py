"""A linear probe: a head that is solved for on fixed features."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pib_jax.structs import Tree
from pib_jax.targets import Criterion, Scores, Target

USUAL_C = 0.1
SEARCHED_C = (USUAL_C, 1.0, 0.01)  # The first wins a tie.


def choose_probe(
    target: Target[Any],
    train: tuple[np.ndarray, np.ndarray],
    val: tuple[np.ndarray, np.ndarray],
    balanced: bool,
    criterion: Criterion,
) -> tuple[float, Tree]:
    """From features and labels: the `c` that does best on `val`, and its head."""
    heads = {c: target.fit_head(*train, c, balanced) for c in SEARCHED_C}
    scores = {
        c: criterion(target.score(head_logits(head, val[0]), val[1])) for c, head in heads.items()
    }
    return (best := best_penalty(scores)), heads[best]


def best_penalty(probes: Mapping[float, Scores], among: np.ndarray | None = None) -> float:
    """The first wins a tie."""
    return max(probes, key=lambda c: (probes[c] if among is None else probes[c].among(among)).merit)


def head_logits(head: Tree, features: np.ndarray) -> np.ndarray:
    return features @ head["kernel"] + head["bias"]
