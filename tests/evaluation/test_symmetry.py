"""`data.augment=auto`."""

import json

import numpy as np
import pytest
import toys

import pib_jax
from pib_jax.evaluation.ridge import Labels, Ridge
from pib_jax.evaluation.symmetry import SHIFT, judge, judge_shift

SIDE = 20
ROWS, COLUMNS = np.indices((SIDE, SIDE))


def decide(patterns, each=30, noise=0.5, rule=judge, blind=None):
    """With the pixels themselves as features."""
    labels = np.repeat(np.arange(len(patterns)), each)
    images = np.array(patterns, float)[labels]
    images = images + np.random.default_rng(0).normal(0, noise, images.shape)

    def embed(change):
        return change(images).reshape(len(images), -1) if blind is None else blind(change(images))

    return rule(embed, embed(lambda same: same), Labels(labels))


def rings(count):
    """Patterns that no mirror or turn changes."""
    near, far = np.sort([np.minimum(x, SIDE - 1 - x) for x in (ROWS, COLUMNS)], axis=0)
    return [
        np.random.default_rng(seed).normal(0, 2, (SIDE // 2,) * 2)[near, far]
        for seed in range(count)
    ]


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (rings(4), "d4"),
        ([ROWS < 10, ROWS >= 10], "flip"),
        ([COLUMNS < 10, COLUMNS >= 10], "none"),
        (rings(32), "d4"),
        ([*rings(30), COLUMNS < 10, COLUMNS >= 10], "none"),
        ([0 * ROWS] * 3, "none"),
    ],
    ids=[
        "symmetric",
        "up or down",
        "left or right",
        "32 symmetric",
        "two classes of 32",
        "nothing to learn",
    ],
)
def test_only_what_keeps_every_class_is_chosen(patterns, expected):
    assert decide(patterns) == expected


def test_a_probe_that_is_blind_to_a_mirror_cannot_vouch_for_one():
    def both_ways(images):
        return (images + images[:, :, ::-1]).reshape(len(images), -1)

    assert decide(rings(8), blind=both_ways) == "d4"
    assert decide([*rings(8), COLUMNS < 10, COLUMNS >= 10], blind=both_ways) == "none"


def test_shifts_are_refused_where_the_label_is_a_position():
    columns = np.indices((25, 25))[1]
    places = [4 * (columns == column) for column in range(10, 15)]
    brightness = [level + 0 * columns for level in range(5)]
    assert decide(places, rule=judge_shift) == 0
    assert decide(brightness, rule=judge_shift) == SHIFT
    assert decide(brightness, each=10, rule=judge_shift) == 0  # Too few to tell.


@pytest.mark.parametrize("size", [1, 4])
def test_the_quick_probe_equals_one_fitted_without_each_group(size):
    from sklearn.kernel_ridge import KernelRidge

    rng, labels = np.random.default_rng(0), np.arange(24) % 3 * 2
    features, changed = rng.normal(size=(2, 24, 7)) * np.arange(2, 9) + labels[:, None]
    rows, others = ((x - features.mean(0)) / features.std(0) / 7**0.5 for x in (features, changed))
    targets, expected = np.eye(3)[labels // 2] - 1 / 3, []
    groups = np.arange(24) // size
    for kept in groups != np.unique(groups)[:, None]:
        fit = KernelRidge(0.5, kernel="poly", degree=1, gamma=1).fit(rows[kept], targets[kept])
        expected += zip(fit.predict(rows[~kept]), fit.predict(others[~kept]), strict=True)
    own, other = np.swapaxes(expected, 0, 1)
    probe = Ridge(features, Labels(labels, groups))
    np.testing.assert_allclose(probe.answers(changed), other, atol=1e-9)
    assert list(probe.labels(features)) == list(2 * own.argmax(axis=1))
    assert probe.explained == pytest.approx(1 - ((own - targets) ** 2).sum() / (targets**2).sum())


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [(rings(1)[0], "d4"), (ROWS < 10, "flip"), (COLUMNS < 10, "none"), (0 * ROWS, "none")],
)
def test_a_number_is_judged_by_how_well_it_is_still_predicted(pattern, expected):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(200, 1))
    images = values[:, :, None] * pattern + rng.normal(0, 0.5, (200, *pattern.shape))

    def embed(change):
        return change(images).reshape(200, -1)

    assert judge(embed, embed(lambda same: same), Labels(np.zeros(200), None, values)) == expected


def test_too_few_images_get_no_augmentation():
    assert decide(rings(2), each=2) == "none"


def test_a_run_records_its_choice_and_keeps_it(toy_settings, tmp_path, monkeypatch):
    settings = toy_settings | {"data.augment": "auto"}
    del settings["data.source"]
    source, tmp_path = toys.write_folders(tmp_path / "data", {"a": 35, "b": 35}), tmp_path / "run"
    pib_jax.fit(source, workdir=tmp_path, **settings)
    stored = json.loads((tmp_path / "config.json").read_text())
    assert stored["data"]["augment"] == "d4" and "data.augment" in stored["auto"]  # Plain colours.
    before = toys.result(tmp_path)
    (tmp_path / "result.json").unlink()
    monkeypatch.delattr("pib_jax.evaluation.symmetry.judge")
    pib_jax.fit(source, workdir=tmp_path, **settings)
    assert toys.result(tmp_path)["test_accuracy"] == before["test_accuracy"]
