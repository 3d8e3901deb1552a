"""Each target's scores, losses and probes against scikit-learn and optax."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn import linear_model, metrics

from pib_jax.evaluation.patch_probe import fit_heads, pooled_logits
from pib_jax.evaluation.probe import head_logits
from pib_jax.losses import sufficiency
from pib_jax.targets import Classification, MultiLabel, Regression
from pib_jax.targets.ordinal import Ordinal
from pib_jax.targets.regression import ridge

TAGS, GRADES, GRAMS = (
    MultiLabel(tuple("abc")),
    Ordinal(tuple("01234")),
    Regression(("g",), 1, 50, 20),
)


def drawn(target, rng, images, size=1):
    """A fair model's scores. A group's `size` images share their answer and most of their error."""
    groups = np.arange(images) // size

    def noise(*shape):
        return rng.normal(size=(images, *shape))[groups] + 0.2 * rng.normal(size=(images, *shape))

    if target is TAGS:
        labels = np.float32(rng.random((images, 3)) < [0.5, 0.3, 0.2])[groups]
        logits = 2 * labels - 1 + noise(3)
    elif target is GRADES:
        labels = rng.integers(0, 5, images)[groups]
        logits = -((np.arange(5) - (labels + 0.7 * noise())[:, None]) ** 2)
    else:
        labels = rng.normal(50, 20, images)[groups]
        logits = target.encoded(labels)[:, None] + 0.4 * noise(1)
    return target.score(np.float32(logits), labels, groups)


@given(st.integers(0, 999))
def test_average_precision_and_f1_leave_unknown_cells_out(seed):
    scores = drawn(TAGS, rng := np.random.default_rng(seed), 60)
    labels = np.where(rng.random((60, 3)) < 0.2, np.nan, scores.labels)
    scores = TAGS.score(scores.logits.round(1), labels)  # With ties.
    pairs = [
        (y[~np.isnan(y)], z[~np.isnan(y)]) for y, z in zip(labels.T, scores.logits.T, strict=True)
    ]
    each = [100 * metrics.average_precision_score(y, z) for y, z in pairs]
    f1 = [100 * metrics.f1_score(y, z >= 0) for y, z in pairs]
    assert scores.value == pytest.approx(np.mean(each))
    assert scores.summary()["f1"] == pytest.approx(np.mean(f1))
    found = scores.by_output(TAGS.names)["labels"].values()
    np.testing.assert_allclose(
        [[one["average_precision"], one["f1"]] for one in found], np.c_[each, f1]
    )


def test_a_label_without_images_has_no_score():
    scores = drawn(TAGS, np.random.default_rng(0), 40)
    scores.labels[:, 1] = 0
    two = metrics.average_precision_score(scores.labels[:, ::2], scores.logits[:, ::2])
    assert scores.value == pytest.approx(100 * two) and scores.about("abc") == {
        "classes": ["a", "c"]
    }
    assert scores.by_output("abc")["labels"]["b"] is None
    assert TAGS.score(scores.logits, 0 * scores.labels).why_unscored


def test_each_threshold_has_the_best_f1():
    scores = drawn(TAGS, np.random.default_rng(1), 300).at(1.7)
    tuned = TAGS.calibrated_on(scores).score(scores.logits, scores.labels).at(1.7)
    for label, one in enumerate(tuned.by_output("abc")["labels"].values()):
        p, r, _ = metrics.precision_recall_curve(scores.labels[:, label], scores.logits[:, label])
        assert one["f1"] == pytest.approx(100 * (2 * p * r / (p + r + 1e-12)).max())
    assert TAGS.calibrated_on(scores.among(np.arange(300) < 4)).thresholds == (0.5,) * 3


def test_the_labels_temperature_undoes_overconfidence():
    logits = (rng := np.random.default_rng(0)).normal(0, 2, (4000, 3))
    scores = TAGS.score(3 * logits, np.float32(rng.random(logits.shape) < expit(logits)))
    assert scores.best_temperature() == pytest.approx(3, rel=0.06)


@given(st.integers(0, 999))
def test_kappa_and_the_errors_are_scikit_learns(seed):
    grades, grams = (drawn(one, np.random.default_rng(seed), 50) for one in (GRADES, GRAMS))
    pair = grades.labels, grades.predicted
    kappa = metrics.cohen_kappa_score(*pair, weights="quadratic", labels=range(5))
    assert grades.value == pytest.approx(kappa)
    assert grades.summary()["mean_absolute_error"] == pytest.approx(
        metrics.mean_absolute_error(*pair)
    )
    pair = grams.labels, 50 + 20 * np.float64(grams.logits[:, 0])
    assert (grams.value, -grams.merit) == pytest.approx([metrics.mean_absolute_error(*pair)] * 2)
    assert grams.r2 == pytest.approx(metrics.r2_score(*pair))


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("target", [TAGS, GRADES, GRAMS], ids=lambda one: one.name)
def test_intervals_cover_and_tests_raise_few_false_alarms(target, size):
    rng = np.random.default_rng(size)
    truth, covered, alarms = drawn(target, rng, 100_000).value, [], []
    for _ in range(120):
        scores = drawn(target, rng, 60 * size, size)
        covered.append(scores.interval[0] <= truth <= scores.interval[1])
        first, second = (
            dataclasses.replace(
                scores, logits=scores.logits + rng.normal(0, 0.5, scores.logits.shape)
            )
            for _ in "ab"
        )
        alarms.append(first.against(second).p_value < 0.05)
    assert np.mean(covered) >= 0.9 and np.mean(alarms) <= 0.1
    worse = dataclasses.replace(scores, logits=rng.permutation(scores.logits))
    assert scores.against(worse).p_value < 0.01 and scores.merit > worse.merit


def test_a_perfect_score_on_few_images_is_still_unsure():
    labels = np.arange(20) % 5
    marks = np.float32(np.eye(5)[labels][:, :3])
    assert 0.8 < GRADES.score(np.eye(5)[labels], labels).interval[0] < 0.95
    assert 60 < TAGS.score(marks, marks).interval[0] < 90


@pytest.mark.parametrize(("size", "power"), [(1, 1), (4, 1), (1, 0.5), (1, 0)])
def test_conformal_intervals_hold_nine_in_ten(size, power):
    rng, shares = np.random.default_rng(0), []
    target = Regression(("g",), power, 3, 0.5)

    def scores(target, images):
        bent = rng.normal(size=images)
        labels = target.calibrated(bent[:, None], 1)[:, 0]
        groups = np.arange(images) // size
        return target.score(
            (bent + 0.4 * rng.standard_t(4, images)[groups])[:, None], labels, groups
        )

    for _ in range(200):
        new = scores(target.calibrated_on(scores(target, 30 * size)), 400)
        shares.append(
            np.mean((new.estimates[:, 1] <= new.labels) & (new.labels <= new.estimates[:, 2]))
        )
    assert 0.89 <= np.mean(shares) <= 0.93
    assert new.summary()["coverage"]["percent"] == pytest.approx(100 * shares[-1])


def test_the_losses_are_optaxs_and_unknown_cells_get_no_gradient():
    rng = np.random.default_rng(0)
    logits, marks = np.float32(rng.normal(size=(6, 3))), np.float32(rng.random((6, 3)) < 0.5)
    each = np.array(optax.sigmoid_binary_cross_entropy(logits, marks))
    marks[0, 1], each[0, 1] = np.nan, 0
    loss, gradient = jax.value_and_grad(MultiLabel.loss)(logits, marks, 0.0)
    assert float(loss) == pytest.approx(each.sum(axis=1).mean(), rel=1e-5)
    assert gradient[0, 1] == 0 and np.count_nonzero(np.nan_to_num(gradient)) == 17
    huber = optax.huber_loss(logits[:, 0], logits[:, 1], delta=0.5).mean() / 0.5
    assert Regression.loss(logits[:, :1], logits[:, 1], 0.0) == pytest.approx(
        float(huber), rel=1e-5
    )
    near, far = (
        Ordinal.loss(3 * np.eye(5, dtype="f")[[said]], np.array([0]), 0.0) for said in (1, 4)
    )
    assert far > near + 5


def test_ridge_knows_what_it_would_say_without_each_image():
    features = (rng := np.random.default_rng(0)).normal(size=(30, 4)) * [1, 2, 3, 4] + 5
    values, scaled = features[:, 0] + rng.normal(size=30), features / features.std(axis=0)
    head, left_out = ridge(features, values, 2.0)
    oracle = linear_model.Ridge(5.0)
    np.testing.assert_allclose(
        head_logits(head, features)[:, 0], oracle.fit(scaled, values).predict(scaled), 1e-5
    )
    others = [
        oracle.fit(scaled[kept], values[kept]).predict(scaled[~kept])[0]
        for kept in ~np.eye(30, dtype=bool)
    ]
    np.testing.assert_allclose(left_out, others)


def test_a_probe_learns_nothing_from_unknown_cells():
    features = (rng := np.random.default_rng(0)).normal(size=(200, 4))
    marks = np.float32(np.c_[features[:, 0] > 0, np.ones(200), np.zeros(200)])
    hidden = marks.copy()
    hidden[(features[:, 0] > 0) & (rng.random(200) < 0.7), 0] = np.nan
    chances = TAGS.calibrated(head_logits(TAGS.fit_head(features, hidden, 10, False), features), 1)
    assert ((chances > 0.5) == marks).mean(axis=0).min() > 0.9


def scatter_ratio(pooled, alike):
    """The definition in docs/method.md, pair by pair."""
    sizes = alike.sum(axis=1)
    means = alike @ pooled / sizes[:, None]
    within = np.square(pooled - means).sum() / max((np.minimum(sizes - 1, 1) / sizes).sum(), 1)
    pairs = np.square(means[:, None] - means[None]).sum(axis=2) / np.outer(sizes, sizes)
    return within / pairs.sum()


@given(
    st.lists(st.integers(0, 3), min_size=8, max_size=8).filter(lambda labels: len({*labels}) > 1)
)
def test_sufficiency_by_likeness_is_the_classes_own_for_classes(labels):
    labels, pooled = np.array(labels), np.float32(np.random.default_rng(0).normal(size=(8, 5)))
    classes = [pooled[labels == label] for label in np.unique(labels)]
    within = np.mean([len(one) * one.var(axis=0).sum() for one in classes if len(one) > 1])
    between = sum(
        np.square(a.mean(axis=0) - b.mean(axis=0)).sum() for a in classes for b in classes
    )
    alike = MultiLabel.likeness(np.eye(4)[labels]), Regression.likeness(10.0 * labels), labels
    for one in alike:
        assert jax.jit(sufficiency)(pooled, one) == pytest.approx(within / between, rel=1e-4)


@pytest.mark.parametrize("target", [TAGS, GRADES, GRAMS], ids=lambda one: one.name)
def test_sufficiency_is_low_where_like_targets_lie_together(target):
    truths = target.encoded(drawn(target, rng := np.random.default_rng(0), 32).labels)
    alike = np.float32(target.likeness(truths))
    assert (alike.diagonal() == 1).all() and (alike == alike.T).all() and alike.min() >= 0
    noise = rng.normal(size=(32, 3))
    ordered = np.float32(truths.reshape(32, -1) + 0.1 * noise)
    assert sufficiency(ordered, alike) == pytest.approx(scatter_ratio(ordered, alike), rel=1e-4)
    assert sufficiency(ordered, alike) < sufficiency(np.float32(noise), alike) / 5


def test_likeness_of_sets_is_jaccards_over_the_known_labels():
    marks = np.float32([[1, 1, 0], [1, 0, 1], [1, np.nan, 0], [0, 0, 0], [0, 0, 0]])
    alike = MultiLabel.likeness(marks)
    assert alike[0, 1] == pytest.approx(metrics.jaccard_score(marks[0], marks[1]))
    assert (alike[0, 2], alike[1, 2], alike[0, 3], alike[3, 4]) == (1, 0.5, 0, 1)


def test_a_patch_head_finds_the_one_odd_patch_that_the_mean_hides():
    rng, labels, target = (
        np.random.default_rng(0),
        np.arange(300) % 2,
        Classification(("ok", "flaw")),
    )
    patches, places = rng.normal(size=(300, 10, 12, 8)), rng.integers(0, 10, 300)
    patches[np.arange(300), places, 3, 0] += 7 * labels
    patches, among = np.float16(patches + 4), np.arange(300) < [[200], [100]]
    heads = fit_heads(target, patches, labels, among, False)
    (mean,) = fit_heads(target, patches.mean(axis=(1, 2), keepdims=True), labels, among[:1], False)
    whole = pooled_logits(mean, patches[200:].mean(axis=(1, 2), keepdims=True))
    assert target.score(whole, labels[200:]).accuracy < 75
    for head in heads:
        assert target.score(pooled_logits(head, patches[200:]), labels[200:]).accuracy > 95
    peaks = (patches[1::2] @ heads[0]["kernel"][:, 1]).reshape(150, -1).argmax(axis=1)
    assert np.mean(peaks == 12 * places[1::2] + 3) > 0.95
    labels[100:] = 0  # What the second head lacked cannot matter to it.
    again = fit_heads(target, patches, labels, among, False)[1]
    np.testing.assert_allclose(again["kernel"], heads[1]["kernel"], atol=0.02)
