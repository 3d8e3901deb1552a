"""The summary behind the foreign mark: what it hides, and what its limit promises."""

import numpy as np
import pytest
from scipy import linalg

from pib_jax.evaluation import centres, limits
from pib_jax.store.thresholds import FeatureBank, ForeignLimit

WIDTH = 48


def drawn(rng, sizes, kin=0.15):
    """Features, labels and groups. The images of a group lie close together."""
    groups = np.arange(len(sizes)).repeat(sizes)
    scales = 0.3 * np.arange(1, WIDTH + 1) ** -0.7
    parts = rng.normal(size=(len(sizes), WIDTH)) * rng.lognormal(0, 0.2, (len(sizes), 1))
    noise = parts[groups] + kin * rng.normal(size=(len(groups), WIDTH))
    return centres.unit(1 / 7 + np.eye(WIDTH)[-1 - groups % 3] + scales * noise), groups % 3, groups


def bank_of(features, labels):
    return FeatureBank(np.float16(features), labels, labels, labels, 0.0)


def test_no_centre_is_the_mean_of_a_few_images_or_of_one_part():
    features, labels, groups = drawn(np.random.default_rng(0), [1] * 90 + [12])
    labels[:2], labels[90:] = (3, 4), 5  # Two classes of one image, and one of a single part.
    copies = [*range(len(labels)), *[0] * 20]
    found = centres.summarise(features[copies], labels[copies], np.r_[groups, 100:120])
    expected = [
        features[among].mean(axis=0) for among in (labels > 2, *(labels == [[0], [1], [2]]))
    ]
    np.testing.assert_allclose(found.centres, expected, atol=1e-6)
    alone = centres.summarise(features[:90], labels[:90], groups[:90])
    np.testing.assert_allclose(alone.centres, expected[1:], atol=1e-6)
    assert centres.summarised(bank_of(features[:9], labels[:9]), groups[:9]).summary is None


@pytest.mark.parametrize("count", [20, 45, 300])
def test_the_subspace_holds_no_image_even_of_fewer_than_it_has_dimensions(count):
    rng = np.random.default_rng(0)
    features, labels, groups = drawn(rng, [1] * count)
    stray = centres.unit(rng.normal(size=WIDTH))
    features[:2] = centres.unit(stray + 0.01 * rng.normal(size=(2, WIDTH)))
    means, axes = centres.summarise(features, 0 * labels, groups)
    deviations = centres.unit(features - means[0])
    within = ((deviations @ axes) ** 2).sum(axis=1)
    assert axes.shape[1] <= count // 15 and within.max() < 0.999 and within[:2].max() < 0.6


def test_the_basis_spans_the_principal_subspace_and_hides_its_axes():
    features, labels, groups = drawn(np.random.default_rng(0), [1] * 60)
    means, axes = centres.summarise(features, 0 * labels, groups)
    principal = linalg.svd(centres.unit(features - means[0]))[2][: axes.shape[1]].T
    assert np.degrees(linalg.subspace_angles(axes, principal[:, :2])).max() < 10
    assert np.abs(axes.T @ principal[:, :2]).max() < 0.98


def former_limit(features, val, groups):
    """As releases without a summary set it."""
    far = 1 - np.sort(val @ features.T)[:, -3:].mean(axis=1)
    sample = limits.Sample(far, groups)
    return {"share": 0.05, "val_images": sample.size, "former_distance": sample.limit(0.05)}


@pytest.mark.parametrize("route", ["new", "few", "refit", "stored"])
def test_the_promised_share_holds_on_unseen_groups_and_foreign_images_are_marked(route):
    rng, kept, caught = np.random.default_rng(0), [], []
    new = drawn(rng, rng.integers(1, 8, 1500))[0]
    other = centres.unit(new[:100] + 0.1 * rng.normal(size=(100, WIDTH)))
    for _ in range(25):
        features, labels, groups = drawn(rng, rng.integers(1, 8, 60))
        val, _, kin = drawn(rng, rng.integers(1, 8, 16 if route == "few" else 70))
        bank = bank_of(features, labels)
        if route == "stored":
            bank, limit = limits.fitted_again(bank, ForeignLimit(former_limit(features, val, kin)))
        else:
            bank, tuned = centres.summarised(bank, groups), route != "refit"
            sample = limits.Sample(centres.distances(bank.summary, val), kin) if tuned else None
            limit = limits.choose(sample, limits.of_training(bank, groups), 0.05, tuned, None)
        own, foreign = (
            centres.distances(bank.summary, x) > limit["distance"] for x in (new, other)
        )
        assert limit["at_most"] < (0.25 if route == "few" else 0.06)
        kept.append(own.mean() <= limit["at_most"])
        caught.append(foreign.mean())
    assert np.mean(kept) >= 0.88 and np.mean(caught) > 0.9


def test_many_images_of_a_few_groups_set_no_limit():
    far, training = np.arange(200.0), limits.Sample(np.arange(100.0), None)
    assert limits.choose(limits.Sample(far, far // 25), training, 0.05, False, None) is None
    assert limits.choose(limits.Sample(far, far // 20), training, 0.05, False, None)
