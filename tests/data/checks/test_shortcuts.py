"""The check says when the files alone predict the label, and when one picture has two."""

import numpy as np
import pytest
from data import shots
from data.pictures import write_image

from pib_jax.data.catalog import open_dataset
from pib_jax.data.checks.shortcuts import about_shortcuts
from pib_jax.data.reading import collecting_remarks
from pib_jax.data.table import new_table


def cautions(labels, format="JPEG", width=64, height=64):
    count = len(labels)
    facts = {"format": format, "width": width, "height": height, "group": range(count)}
    digests = np.random.default_rng(0).permutation(count).astype(str)
    with collecting_remarks() as remarks:
        about_shortcuts(new_table([""] * count, label=labels, digest=digests, **facts), "abcdef")
    return "".join(remarks)


def test_each_fact_is_named_with_the_classes_that_it_tells():
    labels, rng = np.arange(120) % 4, np.random.default_rng(0)
    odd, sides = labels == 2, rng.integers(200, 400, 120)
    said = cautions(labels, format=np.where(odd, "PNG", "JPEG"))
    assert said.startswith("The file format alone can predict the label ('c').")
    said = cautions(labels, width=sides + 300 * odd, height=sides + 300 * odd)
    assert said.startswith("The image size alone can predict the label ('c').")
    assert "('c')" in cautions(labels, width=sides, height=np.where(odd, sides // 2, sides))
    assert "('c')" in cautions(labels, width=np.where(odd, 300, sides), height=sides[::-1])
    both = cautions(labels, np.where(labels % 2, "PNG", "JPEG"), 64 + labels // 2)
    assert "format and image size alone can predict the label ('a', 'b', 'c' and 1 more)" in both


@pytest.mark.parametrize("shares", [(1, 1), (30, 1), (1,) * 6])
def test_files_that_vary_by_chance_draw_no_caution(shares):
    rng = np.random.default_rng(0)
    for count in (12, 40, 300) * 20:
        labels = rng.choice(len(shares), count, p=np.divide(shares, sum(shares)))
        sizes = rng.integers(100, 110, (2, count))
        assert not cautions(labels, rng.choice(["PNG", "JPEG"], count), *sizes)


def test_it_stands_beside_the_score(tmp_path):
    for number in range(40):
        write_image(tmp_path / (f"real/{number}.jpg" if number % 2 else f"made/{number}.png"))
    assert "The file format alone can predict" in open_dataset(str(tmp_path)).cautions[0]


def test_a_picture_saved_again_under_another_label(tmp_path, caplog):
    for number in range(20):
        (tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        shots.scene(number, 48).save(tmp_path / "ab"[number % 2] / f"{number}.png")
    for number in range(4):
        shots.scene(number, 48).save(tmp_path / "ba"[number % 2] / f"again{number}.jpg")
    dataset = open_dataset(str(tmp_path))
    assert dataset.cautions == ("4 picture(s) appear under more than one label.",)
    assert "4 image(s) appear under more than one label, such as" in caplog.text
