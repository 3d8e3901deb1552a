"""The measure that leads and selects: its rule, its interval, its chance level and its test."""

import itertools

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import balanced_accuracy_score

from pib_jax.data.balance import uneven
from pib_jax.evaluation.headline import headline_of
from pib_jax.evaluation.leaks import Leaks
from pib_jax.evaluation.probe import SEARCHED_C, choose_probe, head_logits
from pib_jax.evaluation.score_text import describe_headline
from pib_jax.pipeline.candidates import select
from pib_jax.pipeline.fitted import Candidate
from pib_jax.targets import Criterion, rates
from pib_jax.targets.classification import Classification, ClassScores

SIZES = (152, 16, 16, 16)  # One class has 76%.
LABELS = np.arange(4).repeat(SIZES)


def scores_with(hits, margin=1.0, **fields):
    """So many images of each class are right, and the others are taken for the next class."""
    right = np.concatenate([np.arange(size) < n for size, n in zip(SIZES, hits, strict=True)])
    logits = np.eye(4)[np.where(right, LABELS, (LABELS + 1) % 4)]
    return ClassScores(logits * np.where(right, 3, margin)[:, None], LABELS, **fields)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ((660, 70, 60, 40, 20, 20), True),
        ((23, 7), True),
        ((100,) * 9 + (5,), True),
        ((40, 40, 40) + (2,) * 40, True),
        ((3000, 2000, 2500), False),
        ((5, 2), False),
        ((50, 0, 45), False),
        ((), False),
    ],
)
def test_which_class_sizes_are_uneven(sizes, expected):
    assert uneven(np.array(sizes, int)) == expected


def test_a_small_draw_from_even_classes_is_seldom_uneven():
    draws = np.random.default_rng(0).multinomial(700, [0.01] * 100, 200)
    assert np.mean([*map(uneven, draws)]) < 0.1


@pytest.mark.parametrize(
    ("sizes", "recalls", "burst"),
    [
        ((150, 10, 8, 6), (0.95, 0.8, 0.6, 0.7), 1),
        ((200,) * 5 + (6,), (0.99,) * 5 + (0.5,), 1),
        ((20,) + (1,) * 30, (0.9,) + (0.8,) * 30, 1),
        ((60, 10), (0.9, 0.6), 6),
    ],
)
def test_the_balanced_interval_covers_the_truth_and_is_not_much_wider(sizes, recalls, burst):
    rng, labels = np.random.default_rng(0), np.arange(len(sizes)).repeat(sizes)
    groups = np.arange(len(labels)).repeat(burst)
    draws = rng.random((800, len(labels))) < np.array(recalls)[labels]
    ends = np.array([rates.balanced_interval(d[groups], labels[groups], groups) for d in draws])
    truth = 100 * np.mean(recalls)
    assert ((ends[:, 0] <= truth) & (truth <= ends[:, 1])).mean() >= 0.92
    deviation = 100 * np.sqrt(sum(r * (1 - r) / n for r, n in zip(recalls, sizes, strict=True)))
    assert np.diff(ends).mean() < 1.5 * 3.92 * deviation / len(sizes)


def test_an_interval_over_few_groups_follows_its_own_share():
    groups = np.arange(3).repeat(12)
    high, low = (rates.interval(np.arange(36) < right, groups) for right in (26, 21))  # 72% and 58%
    assert high[0] > low[0] and high[1] > low[1]


def test_the_test_of_a_balanced_gap_swaps_whole_groups():
    groups = np.arange(200) // 2
    ours, theirs = (scores_with(h, groups=groups) for h in ((146, 16, 13, 16), (152, 10, 10, 13)))
    changed = np.unique(groups[ours.right != theirs.right])

    def gap(swapped):
        mask = np.isin(groups, changed[np.array(swapped)])
        pair = np.where(mask, theirs.right, ours.right), np.where(mask, ours.right, theirs.right)
        return abs(sum((pair[0] * 1.0 - pair[1])[c == LABELS].mean() for c in range(4)))

    gaps = np.array([*map(gap, itertools.product((False, True), repeat=len(changed)))])
    assert ours.balanced_p_value(theirs) == pytest.approx((gaps >= gaps[0] - 1e-9).mean())
    assert ours.balanced_p_value(ours) == 1
    wins, losses, p_value = ours.against(theirs)
    assert (wins, losses, p_value) == (7, 3, stats.binomtest(7, 10).pvalue)


def test_chance_is_that_of_the_measure():
    def headline(hits, measure):
        return headline_of(scores_with(hits), "abcd", "test", measure, Leaks({}, LABELS >= 0))

    good = headline((125, 13, 13, 13), "balanced_accuracy")
    assert good["chance"] == 25 and not good["cautions"]
    assert "no better than guessing" in headline((122, 13, 13, 13), "accuracy")["cautions"][0]
    assert "score 25.0%" in headline((152, 0, 0, 0), "balanced_accuracy")["cautions"][0]


@pytest.mark.parametrize(
    ("kept", "words"),
    [(4, "all 4 classes."), (3, "only 3 of the 4 classes (not d)."), (1, "4 classes (a).")],
)
def test_the_sentence_names_the_classes_that_it_covers(kept, words):
    leaks = Leaks({}, kept > LABELS)
    headline = headline_of(scores_with(SIZES), "abcd", "test", "accuracy", leaks)
    assert words in describe_headline(headline, "abcd")


def test_a_probe_at_80_balanced_beats_tuning_at_76():
    """Tuning has the higher accuracy and the lower loss."""
    probe, tuned = scores_with((134, 13, 12, 12), 3), scores_with((150, 11, 11, 11), 0.1)
    assert [round(one.balanced_accuracy) for one in (probe, tuned)] == [80, 76]
    for criterion, winner in ((Criterion(balanced=True), "probe"), (Criterion(), "tuned")):
        field = {"probe": criterion(probe), "tuned": criterion(tuned)}
        assert select([Candidate(n, "", None, s) for n, s in field.items()]).name == winner


def test_a_parent_needs_no_more_than_a_lead():
    start, tuned = scores_with((150, 16, 16, 16), 30), scores_with((148, 16, 16, 16), 0.1)
    for is_parent, winner in ((True, "start"), (False, "tuned")):
        rival = Candidate("start", "", None, start, is_parent=is_parent)
        assert select([rival, Candidate("tuned", "", None, tuned)]).name == winner


def test_only_the_images_that_count_select_and_calibrate():
    scores, counted = scores_with((100, 16, 8, 16)), np.arange(200) % 3 > 0
    judged = Criterion(True, counted)(scores)
    alone = ClassScores(scores.logits[counted], LABELS[counted])
    assert judged.merit == pytest.approx(
        100 * balanced_accuracy_score(alone.labels, alone.predicted)
    )
    assert judged.best_temperature() == alone.best_temperature() != scores.best_temperature()
    assert judged.accuracy == scores.accuracy


def test_the_probes_penalty_goes_by_the_criterion():
    rng, target = np.random.default_rng(0), Classification(tuple("abcd"))
    train, val = (rng.normal(size=(200, 40)) + 1.5 * np.eye(4, 40)[LABELS] for _ in range(2))
    heads = {c: target.fit_head(train, LABELS, c, True) for c in SEARCHED_C}
    answers = {c: head_logits(head, val).argmax(axis=1) for c, head in heads.items()}
    expected = [
        max(answers, key=lambda c: measure(LABELS, answers[c]))
        for measure in (lambda a, b: np.mean(a == b), balanced_accuracy_score)
    ]
    sets = (train, LABELS), (val, LABELS)
    chosen = [choose_probe(target, *sets, True, Criterion(b))[0] for b in (False, True)]
    assert chosen == expected and expected[0] != expected[1]


@pytest.mark.parametrize(("sizes", "expected"), [((8, 12), 0.5), ((80, 120), 0.6)])
def test_a_probe_learns_the_classes_shares_only_beyond_chance(sizes, expected):
    blind = np.zeros((sum(sizes), 1), np.float32)
    head = Classification(("a", "b")).fit_head(blind, np.repeat([0, 1], sizes), 0.1, False)
    assert 1 / (1 + np.exp(-np.diff(head["bias"]))) == pytest.approx(expected, abs=0.01)
