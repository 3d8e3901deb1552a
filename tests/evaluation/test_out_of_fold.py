"""What cross-validation promises, on simulated parts whose truth is known."""

import runpy

import numpy as np
import pytest
import toys
from scipy import stats

from pib_jax.evaluation.out_of_fold import unflattered
from pib_jax.evaluation.probe import best_penalty
from pib_jax.targets import rates
from pib_jax.targets.classification import ClassScores


def test_the_best_of_many_guesses_scores_as_a_guess():
    rng, fold, gaps = np.random.default_rng(0), np.arange(100) % 5, []
    for _ in range(30):
        labels = rng.integers(0, 2, 100)
        guesses = {c: ClassScores(rng.normal(size=(100, 2)), labels) for c in range(20)}
        best = guesses[best_penalty(guesses)]
        fair = unflattered(best, fold, lambda among, g=guesses: g[best_penalty(g, among)])
        gaps.append([best.accuracy - 50, fair.accuracy - 50])
    lucky, fair = np.mean(gaps, axis=0)
    assert lucky > 8 and abs(fair) < 3


def test_another_candidates_answers_keep_their_confidence():
    rng, labels = np.random.default_rng(0), np.arange(100) % 2
    winner = ClassScores(2 * np.eye(2)[labels] + rng.normal(size=(100, 2)), labels)
    louder = ClassScores(3 * winner.logits, labels)
    mixed = unflattered(winner, np.arange(100) % 5, lambda among: louder if among[0] else winner)
    np.testing.assert_allclose(mixed.logits, winner.logits, rtol=1e-3)


def test_five_folds_count_as_four_ninths_of_their_images():
    right = np.arange(900) < 720
    theirs = stats.binomtest(320, 400).proportion_ci(method="wilson")
    assert rates.interval(right, None, 5) == pytest.approx([100 * end for end in theirs])
    assert rates.corrected(2 * stats.norm.sf(3), 5) == pytest.approx(2 * stats.norm.sf(2))


def test_some_photos_of_a_part_are_a_fraction_of_a_miss():
    """Of 32 single images none may be missed, and of 38 one."""
    allowed = [
        rates.allowed_misses(6 * n, 0.1, 0.9, np.arange(6 * n) // 6) for n in (21, 22, 32, 38)
    ]
    assert allowed == [-1, 0, 3, 6]


@pytest.mark.heavy
def test_the_interval_and_the_promised_recall_hold_in_200_draws():
    study = runpy.run_path(str(toys.ROOT / "launch/benchmarks/measure_folds.py"))
    outcomes = study["repeated"](next(iter(study["SIMULATED"].values())))
    assert len(outcomes) == 200 and np.mean([one.covered for one in outcomes]) >= 0.92
    assert np.mean([one.recall >= 0.9 for one in outcomes]) >= 0.87
    assert np.mean([one.false_alarms for one in outcomes]) < 0.8  # Catching all would do too.
