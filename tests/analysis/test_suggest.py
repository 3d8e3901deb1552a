"""`pib suggest`: what it picks, and the way from its page to a model."""

import csv
import io
import shlex
import shutil

import numpy as np
import openpyxl
import pytest
import toys
import viewers
from PIL import Image
from sklearn import preprocessing

import pib_jax
from pib_jax.analysis import teaching
from pib_jax.data.readers.layouts import read_path
from pib_jax.data.reading import Reading
from pib_jax.main import main

CLASSES = ('=1+1, "a"', "<img src=x onerror=alert(1)>", "été 猫's")
NAMES = ('a,"b"', "<script>alert(1)", "=2; $(x)", "two\nlines", "back\\slash", "ö &amp; #")


def clusters(*sizes):
    kinds = np.repeat(np.arange(len(sizes)), sizes)
    return np.eye(16)[kinds] + np.random.default_rng(0).normal(0, 1e-4, (len(kinds), 16)), kinds


def test_it_picks_one_of_each_kind_that_has_no_label_and_no_lone_oddity():
    features, kinds = clusters(30, 20, 20, 20, 1)
    chances = np.full((len(kinds), 2), 0.5)
    chosen = teaching.choose(features, chances, features[:5], np.array([5, 5]), 3)
    assert set(kinds[chosen]) == {1, 2, 3}
    assert sorted(teaching.choose(features, chances, features[:0], np.ones(2), 500)) == [*range(91)]


def test_each_pick_lowers_a_ridge_regressions_variance_most():
    features = np.random.default_rng(0).normal(size=(40, 6))
    points = preprocessing.normalize(preprocessing.scale(preprocessing.normalize(features)))
    pool, labelled = points[:30], [*range(30, 40)]

    def variance(more):
        seen = points[[*labelled, more]]
        return np.trace(pool @ np.linalg.inv(np.eye(6) + seen.T @ seen / 0.3) @ pool.T)

    for pick in teaching.choose(features[:30], np.full((30, 2), 0.5), features[30:], np.ones(2), 5):
        assert pick == min(set(range(30)) - {*labelled}, key=variance)
        labelled.append(pick)


def test_it_prefers_the_unsure_and_the_rare():
    features, kinds = clusters(20, 20, 20, 20)
    chances = np.array([[1, 0, 0], [0.99, 0.01, 0], [0.6, 0.4, 0], [0.9, 0, 0.1]])[kinds]
    chosen = teaching.choose(features, chances, features[:0], np.array([100, 100, 20]), 2)
    assert set(kinds[chosen]) == {2, 3}
    chances = np.array([[0.6, 0.4, 0, 0], [0, 0, 0.6, 0.4]])[np.int32(kinds == 2)]
    (first,) = teaching.choose(features, chances, features[:0], np.array([99, 99, 9, 9]), 1)
    assert kinds[first] == 2


def test_a_large_pool_is_not_filled_by_one_clip():
    features, kinds = clusters(4000, 500, 500)
    chances = np.array([[0.5, 0.5], [0.6, 0.4], [0.6, 0.4]])[kinds]
    chosen = teaching.choose(features, chances, features[:0], np.ones(2), 5)
    assert set(kinds[chosen]) == {0, 1, 2}


def photo(path, kind, rng):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = rng.integers(0, 100, (16, 16, 3)) + 150 * np.eye(3)[kind]
    Image.fromarray(np.uint8(pixels)).save(path)


@pytest.fixture(scope="module")
def desk(tmp_path_factory, vit):
    """A run on 20 parts of each class, and twelve new photos whose names end in their class."""
    top, rng = tmp_path_factory.mktemp("desk"), np.random.default_rng(0)
    for number in range(120):
        photo(
            top / "photos" / CLASSES[number % 3] / f"p{number % 60}_{number}.png", number % 3, rng
        )
    for number in range(12):
        photo(top / "new" / f"p{60 + number}_{NAMES[number % 6]}{number % 3}.png", number % 3, rng)
    pib_jax.fit(top / "photos", workdir=top / "run", group=r"p(\d+)_", **probe(vit))
    return top


def probe(vit):
    return {"model.backbone": str(vit), "data.image_size": 16, "train.probe_only": True}


def rows(path):
    return [*csv.DictReader(io.StringIO(path.read_text("utf-8-sig")))]


def labels_in(source):
    listing = read_path(source, Reading())
    return {path: listing.classes[label] for path, label in listing.table[["path", "label"]]}


@pytest.fixture
def asked(desk, tmp_path):
    pib_jax.load(desk / "run").suggest(desk / "new", 6, output=tmp_path / "next")
    return tmp_path / "next"


def fill(table, target=None, labels=("cat", "dog", "cat", "dog", "", "")):
    filled = [row | {"label": label} for row, label in zip(rows(table), labels, strict=True)]
    with (target or table).open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, filled[0])
        writer.writeheader()
        writer.writerows(filled)
    return {row["path"]: row["label"] for row in filled if row["label"]}


@pytest.mark.heavy
def test_a_table_that_the_browser_saved_trains_with_the_old_images(desk, vit, tmp_path, capsys):
    output = tmp_path / "it's next"
    assert main(["suggest", str(desk / "run"), str(desk / "new"), f"--output={output}"]) == 0
    command = shlex.split(capsys.readouterr().out.split("the run's: pib ")[1])
    paths = [row["path"] for row in rows(output / "to_label.csv")]
    wanted = {path: CLASSES[int(path[-5])] for path in paths[2:]} | {paths[1]: '-new, "one"'}
    with viewers.browse(output / "to_label.html", scripts=1) as page:
        cards, save = page.locator("figure").all(), page.locator("#bar button")
        assert len(cards) == 12 and save.is_disabled()
        for card, path in zip(cards[2:], paths[2:], strict=True):
            card.get_by_role("button", name=wanted[path], exact=True).click()
        cards[0].locator("button").first.click(click_count=2)  # On, and off again.
        cards[1].locator("input").fill(wanted[paths[1]])
        page.reload()
        assert page.locator("output").inner_text() == "11 of 12 labelled"
        with page.expect_download() as download:
            save.click()
        download.value.save_as(saved := tmp_path / "downloads" / download.value.suggested_filename)
    assert labels_in(saved) == wanted and all(row["label"][:1] != "=" for row in rows(saved))
    shutil.copy(saved, output / "to_label (1).csv")
    flags = [f"--config.{key}={value}" for key, value in probe(vit).items()]
    assert main([*command, *flags, f"--workdir={tmp_path / 'second'}"]) == 0
    before, after = (toys.result(run) for run in (desk / "run", tmp_path / "second"))
    sizes = before["data"]["images"]
    assert after["data"]["images"]["train"] == sizes["train"] + 11
    assert (after["test_images"], after["test_groups"]) == (sizes["train"], sizes["train"] // 2)
    assert set(after["classes"]) == {*CLASSES, '-new, "one"'}
    assert main(["compare", str(desk / "run"), str(tmp_path / "second")]) == 0


def test_the_table_alone_and_its_folder(desk, asked, refused):
    assert [row["label"] for row in rows(asked / "to_label.csv")] == [""] * 6
    assert "no new label yet" in refused("check", asked)
    new = fill(asked / "to_label.csv")
    assert labels_in(asked / "to_label.csv") == new
    assert labels_in(asked) == labels_in(desk / "photos") | new
    book = openpyxl.Workbook()
    for row in csv.reader(io.StringIO((asked / "to_label.csv").read_text("utf-8"))):
        book.active.append([cell or None for cell in row])
    book.active["C1"] = "Model guess"
    book.save(asked / "to_label.xlsx")
    (asked / "to_label.csv").unlink()
    assert labels_in(asked) == labels_in(desk / "photos") | new


@pytest.mark.parametrize("name", ["to_label.csv", "to_label (1).csv"])
def test_labels_are_never_overwritten_or_mixed_up(desk, asked, refused, name):
    command = ["suggest", str(desk / "run"), str(desk / "new"), f"--output={asked}", "--count=6"]
    assert main(command) == 0
    fill(asked / "to_label.csv", asked / name)
    assert name in refused(*command)


def test_its_tables_never_replace_a_folders_classes(desk, asked, tmp_path, refused):
    photos = shutil.copytree(desk / "photos", tmp_path / "photos")
    before, inside = labels_in(photos), shutil.copytree(asked, photos / "next")
    fill(inside / "to_label.csv", inside / "to_label (1).csv")
    assert labels_in(photos) == before
    shutil.move(inside / "to_label (1).csv", photos)
    assert "is from `pib suggest`" in refused("check", photos)


def test_it_passes_over_labelled_images_copies_and_broken_files(desk, tmp_path, refused):
    pool = shutil.copytree(desk / "photos", tmp_path / "pool")
    command = "suggest", desk / "run", pool, f"--output={tmp_path / 'next'}"
    assert "None of these images" in refused(*command)
    for name in ("a.png", "b.png"):
        shutil.copy(next((desk / "new").iterdir()), pool / name)
    photo(pool / "\udcff.png", 0, np.random.default_rng(1))
    (pool / "broken.png").write_text("no picture")
    assert "broken.png" in refused(*command)
    assert [row["path"] for row in rows(tmp_path / "next/to_label.csv")] == [str(pool / "a.png")]
    assert "count" in refused(*command, "--count=1001")


def test_images_in_memory(desk, vit, tmp_path):
    pixels = pib_jax.load(desk / "run").preprocess(desk / "photos")
    labels = ["a"] * 40 + ["b"] * 40 + ["rare"] * 4
    model = pib_jax.fit(pixels[:84], labels, workdir=tmp_path / "run", **probe(vit))
    found = model.suggest(pixels[80:], 2)
    assert all(one.number >= 4 and one.path is None and one.guesses[0] == "rare" for one in found)
    with pytest.raises(pib_jax.UserError, match="only name files"):
        model.suggest(pixels, output=tmp_path)
    with pytest.raises(pib_jax.UserError, match="no images"):
        model.suggest([])
    model.suggest(desk / "new", 6, output=tmp_path / "next")
    new = fill(tmp_path / "next/to_label.csv")
    assert labels_in(tmp_path / "next") == new
