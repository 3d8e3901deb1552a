"""`data.augment=auto`."""

import json

import numpy as np
import pytest
import toys

import pib_jax
from pib_jax.evaluation.symmetry import judge

SIDE = 6
ROWS, COLUMNS = np.indices((SIDE, SIDE))


def decide(patterns, each=30, noise=0.5):
    """With the pixels themselves as features."""
    labels = np.repeat(np.arange(len(patterns)), each)
    images = np.array(patterns, float)[labels]
    images = images + np.random.default_rng(0).normal(0, noise, images.shape)
    return judge(lambda change: change(images).reshape(len(images), -1), labels)


def rings(count):
    """Patterns that no mirror or turn changes."""
    near, far = np.sort([np.minimum(x, SIDE - 1 - x) for x in (ROWS, COLUMNS)], axis=0)
    return [np.random.default_rng(seed).normal(0, 2, (3, 3))[near, far] for seed in range(count)]


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (rings(4), "d4"),
        ([ROWS < 3, ROWS >= 3], "flip"),
        ([COLUMNS < 3, COLUMNS >= 3], "none"),
        ([*rings(30), COLUMNS < 3, COLUMNS >= 3], "none"),
        ([0 * ROWS] * 3, "none"),
    ],
    ids=["symmetric", "up or down", "left or right", "two classes of 32", "nothing to learn"],
)
def test_only_what_keeps_every_class_is_chosen(patterns, expected):
    assert decide(patterns) == expected


def test_too_few_images_get_no_augmentation():
    assert decide(rings(2), each=2) == "none"


def test_a_run_records_its_choice_and_keeps_it(toy_settings, tmp_path, monkeypatch):
    settings = toy_settings | {"data.augment": "auto"}
    source = settings.pop("data.source")
    pib_jax.fit(source, workdir=tmp_path, **settings)
    stored = json.loads((tmp_path / "config.json").read_text())
    assert (stored["data"]["augment"], stored["auto"]) == ("d4", ["data.augment"])  # Plain colours.
    before = toys.result(tmp_path)
    (tmp_path / "result.json").unlink()
    monkeypatch.delattr("pib_jax.pipeline.resolve.choose_augmentation")
    pib_jax.fit(source, workdir=tmp_path, **settings)
    assert toys.result(tmp_path)["test_accuracy"] == before["test_accuracy"]
