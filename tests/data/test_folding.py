"""When cross-validation takes a split's place, and which fold each image gets."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pib_jax.config.build import build_config
from pib_jax.data import splits
from pib_jax.data.cross_validation import folds_for, with_folds
from pib_jax.data.dataset import ArraySource, Dataset, Listing
from pib_jax.data.reading import NUMBER
from pib_jax.data.table import new_table
from pib_jax.errors import UserError


def listing(labels, groups=None, given_split="all"):
    names = [f"{row}.png" for row in range(len(labels))]
    groups = range(len(labels)) if groups is None else groups
    table = new_table(names, label=labels, group=groups, digest=names, given_split=given_split)
    classes = tuple(map(str, range(max(labels) + 1)))
    return Listing("photos", classes, "arrays", ArraySource(names, labels), table)


def dealt(labels, groups=None, folds=5, seed=0, **more):
    dataset = Dataset.of(listing(labels, groups), np.full(len(labels), "train"), None)
    return with_folds(dataset, folds, seed, **more).table["fold"]


def of_sizes(*sizes):
    return np.repeat(range(len(sizes)), sizes)


@pytest.mark.parametrize(
    ("sizes", "photos", "folds"),
    [
        ((5, 5), 1, 5),
        ((60, 3), 1, 5),
        ((2, 2), 1, 0),  # Nothing can be scored either way.
        ((300, 300), 1, 5),  # 90 validation images.
        ((400, 400), 1, 0),
        ((400, 400), 6, 0),
        ((80, 40), 6, 5),  # 720 photos, but few parts.
        ((2000, 200), 1, 5),  # 30 defects would validate.
        ((2000, 400), 1, 0),
        ((2000, 400, 30), 1, 5),  # Four test images would make a third of the score.
        ((10,) * 100, 1, 0),
        ((20_000, 100), 1, 0),
    ],
)
def test_a_split_that_would_say_little_gives_way(sizes, photos, folds):
    data = listing(of_sizes(*sizes).repeat(photos), np.arange(sum(sizes)).repeat(photos))
    assert folds_for(data, splits.SplitRule(), None) == folds


@pytest.mark.parametrize(
    ("parts", "folds"), [(("train", "val", "test"), 5), (("train", "val", "val"), 0)]
)
def test_a_validation_split_is_pooled_only_beside_a_test_split(parts, folds):
    data = listing(of_sizes(30, 30), given_split=parts * 20)
    assert folds_for(data, None, None) == folds
    assert folds_for(dataclasses.replace(data, official=True), None, None) == 0


@pytest.mark.parametrize(
    ("parts", "each", "folds"),
    [(("train", "val", "test"), 20, 0), (("train", "val", "test"), 19, 5), (("all",) * 3, 100, 5)],
)
def test_beside_a_test_split_twenty_groups_validate_a_number(parts, each, folds):
    data = listing(of_sizes(each, each, each), given_split=parts * each)
    rule = splits.SplitRule() if "all" in parts else None
    assert folds_for(dataclasses.replace(data, form=NUMBER), rule, None) == folds


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 40)), min_size=60), st.integers(2, 5))
def test_a_group_has_one_fold_and_each_fold_can_learn_what_it_is_asked(rows, folds):
    labels, groups = np.array([*rows, *((n % 2, 100 + n) for n in range(10))]).T
    fold = dealt(labels, groups, folds)
    assert all(len(set(fold[groups == group])) == 1 for group in groups)
    assert all(set(labels[fold == one]) <= set(labels[fold != one]) for one in range(folds))


def test_classes_are_spread_evenly_in_an_order_that_the_seed_decides():
    fold = dealt(labels := of_sizes(83, 11, 6))
    counts = np.array([np.bincount(fold[labels == label], minlength=5) for label in range(3)])
    assert np.ptp(counts, axis=1).max() == 1 and np.ptp(counts.sum(axis=0)) <= 2
    assert (fold != dealt(labels, seed=1)).any() and (fold == dealt(labels)).all()


def test_what_no_fold_could_score_fairly_only_trains():
    labels, groups = of_sizes(40, 10, 3), np.r_[[0] * 20, range(20, 50), [50] * 3]
    fold = dealt(labels, groups, hard_cases=frozenset({"45.png"}))
    assert np.flatnonzero(fold < 0).tolist() == [*range(20), 45, 50, 51, 52]


def test_an_earlier_run_decides_the_folds_of_what_it_has_met():
    """Image 2 was edited, 3 only trained, and the new image 6 joins the groups of 4 and 5."""
    seen = np.array([b"0.png", b"1.png", b"old", b"3.png", b"4.png", b"5.png"], "S16")
    known = {b"0.png": 4, b"1.png": 4, "2.png": 3, b"4.png": 0, b"5.png": 1}
    earlier = splits.EarlierSplit(seen, np.zeros(0), {}, 5, known)
    labels, groups = np.arange(30) % 2, np.r_[0, 1, 2, 3, 4, 4, 4, 0, range(8, 30)]
    assert dealt(labels, groups, earlier=earlier)[:8].tolist() == [4, 4, 3, -1, -1, -1, -1, 4]
    assert (dealt(labels, groups, 3, earlier=earlier)[:8] == -1).all()
    by_name = splits.EarlierSplit(
        seen[:0], np.zeros(0), {"8.png": "val", "9.png": "test"}, 0, {"10.png": -1}
    )
    assert np.flatnonzero(dealt(labels, groups, earlier=by_name) < 0).tolist() == [8, 10]
    for folds in (0, 5):
        parent = dataclasses.replace(earlier, folds=folds)
        assert folds_for(listing(labels), splits.SplitRule(), parent) == folds


def test_too_few_groups_are_refused():
    with pytest.raises(UserError, match="groups of images, and there are 4"):
        dealt(of_sizes(4, 4), np.arange(8) // 2)
    with pytest.raises(UserError, match="Too few images can be held out"):
        dealt(np.arange(6))


@pytest.mark.parametrize(
    "asked",
    [
        {"data.val_fraction": 0.2},
        {"data.test_fraction": 0},
        {"data.folds": 3},
        {"data.shots": 2},
        {"data.train_split": "trainval"},
        {"train.select": "best"},
        {"train.test": False},
        {"recipe": "paper"},
    ],
)
def test_whoever_asks_for_a_split_gets_it(asked):
    usual = {"data.source": "photos", "recipe": "tuned"}
    assert build_config(usual).data.cross_validate is None
    assert build_config(usual | asked).data.cross_validate == 0
    if asked.keys() & {"data.test_fraction", "train.test", "recipe"}:
        config = build_config(usual | asked | {"data.cross_validate": 3})
        assert (config.train.select, config.data.val_fraction) == ("last", 0)
    else:
        with pytest.raises(UserError, match="needs a validation split"):
            build_config(usual | asked | {"data.cross_validate": 3})
