"""How a diagnosis sums up several tasks and seeds, from scores that the tests make up."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from pib_jax.analysis import differences, findings
from pib_jax.analysis.layers import SCORES, Measured


def panel(*runs):
    """Each run is a task, a curve that all its scores share, the bare one, and two accuracies."""

    def measured(curve):
        return Measured(dict.fromkeys(SCORES, np.array(curve, float)), {}, 1)

    result = {"headline": {"measure": "accuracy"}}
    made = [
        SimpleNamespace(
            subject=SimpleNamespace(task=task, series="a", seed=0, result=result),
            measured=measured(curve),
            bare=measured(bare),
            robustness={("clean", 0): clean, ("blur", 1): damaged},
        )
        for task, curve, bare, clean, damaged in runs
    ]
    return findings.Panel("", made, ["a"])


def test_a_task_with_many_classes_does_not_swamp_the_separability():
    many, few = ("x", [500, 1500], [1000, 3000], 1, 1), ("y", [2, 6], [1, 3], 1, 1)
    curves = panel(many, few).curves("separability")  # One is halved, and the other doubled.
    np.testing.assert_allclose([curves["a"], curves[findings.BARE]], [[[0.5, 1.5]]] * 2)
    np.testing.assert_array_equal(panel(many).curves("separability")["a"], [[500, 1500]])
    assert "Path score, relative, late third" in differences.summaries(panel(many, few))


def test_the_late_trajectory_leaves_out_the_last_blocks_cosine_with_itself():
    curve = [0, 0, 0, 0, 0.2, 1]
    late = differences.summaries(panel(("x", curve, curve, 1, 1)))
    assert late["Trajectory, late third"]["a"] == [0.2]
    assert late["CKA with the last block, late third"]["a"] == [0.2]
    assert late["Redundancy, late third"]["a"] == [0.6]


def test_robustness_is_set_against_each_tasks_clean_accuracy():
    found = differences.summaries(panel(("x", [1], [1], 90, 45), ("y", [1], [1], 20, 20)))
    assert [float(by["a"][0]) for by in [*found.values()][-3:]] == [55, 32.5, 75]


@given(st.integers(3, 8), st.integers(0, 1000))
def test_intervals_match_scipys_and_need_three_seeds(count, seed):
    ours, base = np.random.default_rng(seed).normal(5, [[1], [3]], (2, count + 1))
    for arguments, test in {
        (count + 1, True, False): stats.ttest_rel(ours, base),
        (count, False, False): stats.ttest_ind(ours, base[:count], equal_var=False),
        (1, False, True): stats.ttest_1samp(ours - base[0], 0),
    }.items():
        found = differences.interval(ours, base[: arguments[0]], *arguments[1:])
        assert found == pytest.approx(test.confidence_interval())
    assert differences.interval(ours[:2] + 99, base[:2], True, False) is None
    assert differences.interval(np.ones(3), np.ones(3), True, False) == (0, 0)
