"""How much `pib suggest` gains over labelling at random.

python launch/benchmarks/measure_suggest.py TASK FEATURES.npz

TASK is a folder with VTAB-style lists. Its images are embedded once, into FEATURES.npz. Each seed
labels 100 of the training images, and then three rounds of 50 more.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from measure_foreign import listed
from scipy import stats

import pib_jax
from pib_jax.analysis import teaching
from pib_jax.evaluation.probe import USUAL_C, head_logits
from pib_jax.targets.classification import Classification, probabilities

FIRST, ROUNDS, COUNT, SEEDS = 100, 3, 50, 10


def embed(task: str) -> dict[str, np.ndarray]:
    found, lists = {}, {name: listed(task, name, 2000) for name in ("train800", "test")}
    paths, labels = lists["train800"]
    with tempfile.TemporaryDirectory() as run:
        bare = {"backbone": "dinov2_s14", "image_size": 112, "precision": "float32"}
        model = pib_jax.fit(paths[:40], labels[:40], workdir=run, probe_only=True, **bare)
        for name, (paths, labels) in lists.items():
            found |= {name: model.embed(paths), f"{name}_labels": np.array(labels)}
    return found


def one_seed(data: dict[str, np.ndarray], seed: int) -> tuple[float, float]:
    """The probe's balanced accuracy after random labels, and after suggested ones."""
    features, labels = data["train800"], data["train800_labels"]
    target = Classification(tuple(map(str, range(labels.max() + 1))))

    def logits(known: np.ndarray, others: np.ndarray) -> np.ndarray:
        return head_logits(target.fit_head(features[known], labels[known], USUAL_C, False), others)

    def score(known: np.ndarray) -> float:
        return target.score(logits(known, data["test"]), data["test_labels"]).balanced_accuracy

    order = np.random.default_rng(seed).permutation(len(labels))
    known = order[:FIRST]
    for _ in range(ROUNDS):
        pool, sizes = np.setdiff1d(order, known), np.bincount(labels[known], None, target.outputs)
        chances = probabilities(logits(known, features[pool]))
        chosen = teaching.choose(features[pool], chances, features[known], sizes, COUNT)
        known = np.concatenate([known, pool[chosen]])
    return score(order[: len(known)]), score(known)


def main(task: str, file: str) -> None:
    if not Path(file).exists():
        np.savez(file, **embed(task))
    data = dict(np.load(file))
    random, suggested = np.transpose([one_seed(data, seed) for seed in range(SEEDS)])
    low, high = stats.ttest_rel(suggested, random).confidence_interval()
    gain = f"{np.mean(suggested - random):+.1f} ({low:+.1f} to {high:+.1f})"
    print(f"Random {random.mean():.1f}, suggested {suggested.mean():.1f}, gain {gain}")


if __name__ == "__main__":
    main(*sys.argv[1:])
