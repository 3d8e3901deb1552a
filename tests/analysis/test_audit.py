"""`pib check --deep`."""

import csv
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import toys
import viewers
from data import shots
from data.pictures import table_of
from PIL import Image

from pib_jax.analysis.suspects import judge
from pib_jax.main import main


def rows(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def deep(source, vit, output):
    small = [f"--backbone={vit}", f"--image_size={toys.SIZE}"]
    return ["check", str(source), "--deep", f"--output={output}", *small]


@pytest.fixture(scope="module")
def audited(vit, tmp_path_factory):
    """Red and blue scenes. Scene 3 has the wrong label, and scene 4 has a second crop."""
    folder, classes = tmp_path_factory.mktemp("audited"), ("<script>red", "=blue")
    for number in range(60):
        tint = Image.new("RGB", (64, 64), ("red", "blue")[number % 2])
        image = Image.blend(shots.scene(number), tint, 0.4)
        place = folder / "photos" / ("test" if number < 10 else "train")
        (place := place / classes[number % 2 * (number != 3)]).mkdir(parents=True, exist_ok=True)
        image.save(place / f"{number}.png")
        if number == 4:
            again = shots.recropped(image, np.random.default_rng(0))
    again.save(folder / "photos/train" / classes[0] / "again.png")
    assert main(deep(folder / "photos", vit, folder / "out")) == 0
    return folder


def test_the_wrong_label_comes_first_and_the_copies_are_paired(audited):
    first, *others = rows(audited / "out/suspects.csv")
    assert (Path(first["path"]).name, first["split"]) == ("3.png", "test") and len(others) == 60
    assert (first["label"], first["suggested"]) == ("<script>red", "'=blue")
    copies = {
        (Path(row["path"]).name, row["group"]) for row in rows(audited / "out/duplicates.csv")
    }
    assert copies == {("4.png", "1"), ("again.png", "1")}


def test_its_files_serve_as_groups_and_are_replaced(audited, vit, capsys):
    groups = f"--group={audited / 'out/duplicates.csv'}"
    assert main([*deep(audited / "photos", vit, audited / "out"), groups, "--near_copies=no"]) == 0
    report = capsys.readouterr().out
    assert "form 60 group(s)" in report and "strongly disputes 1 label(s)" in report
    assert "None were found" in (audited / "out/report.html").read_text()
    assert main(deep(audited / "photos", vit, audited / "out")) == 0


def test_a_small_and_hard_class_does_not_fill_the_list():
    """Class 2 lies almost on class 0, which is large. Ten images of class 1 are labelled 0."""
    truth, rng = np.repeat([0, 1, 2], [800, 100, 60]), np.random.default_rng(0)
    features = rng.normal(size=(960, 16)) + np.diag([0, 4, 0.7] + [0] * 13)[truth]
    labels = np.where((truth == 1) & (np.arange(960) % 10 == 0), 0, truth)
    verdicts = judge(features.astype(np.float32), table_of(labels, range(960)))
    top = np.argsort(-verdicts.doubt)[:30]
    assert (labels != truth)[top].sum() >= 9 and (labels[top] == 2).sum() <= 5
    assert (verdicts.suggested[labels != truth] == 1).sum() >= 9


def test_many_classes_take_little_memory(monkeypatch):
    monkeypatch.setattr("pib_jax.analysis.suspects._LOGITS", 100_000)
    labels, rng = np.arange(5000) % 500, np.random.default_rng(0)
    features = 3 * rng.normal(size=(500, 16))[labels] + rng.normal(size=(5000, 16))
    table, features = table_of(labels, range(5000)), features.astype(np.float32)
    judge(features[:1000], table[:1000])  # Its imports.
    tracemalloc.start()
    verdicts, peak = judge(features, table), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (verdicts.suggested == labels).mean() > 0.99 and peak < 4 * 5000 * 500


@pytest.mark.heavy
def test_the_page_in_a_browser(audited):
    with viewers.browse(audited / "out/report.html") as page:
        assert "Labelled <script>red (test)" in page.locator("figure").first.inner_text()
        assert "1 of those span two splits" in page.inner_text("body")


def test_bad_requests_are_refused(audited, vit, tmp_path, refused):
    assert "needs --output" in refused("check", audited / "photos", "--deep")
    shutil.copytree(audited / "out", tmp_path / "edited")
    with (tmp_path / "edited/suspects.csv").open("a") as file:
        file.write("Seen.")
    assert "was edited" in refused(*deep(audited / "photos", vit, tmp_path / "edited"))
    for name in ("suspects.csv", "report.html"):
        (tmp_path / name).write_text("Mine.")
        assert f"{name} exists" in refused(*deep(audited / "photos", vit, tmp_path))
        assert (tmp_path / name).read_text() == "Mine."
        (tmp_path / name).unlink()
    one_class = toys.write_folders(tmp_path / "photos", {"a": 3})
    assert "one class only" in refused(*deep(one_class, vit, tmp_path / "out"))
    assert "one group" in refused(
        *deep(audited / "photos", vit, tmp_path / "out"), "--group=png", "--val_fraction=0"
    )


@pytest.mark.heavy
def test_flipped_labels_of_aerial_photos_rise_to_the_top(shared_archive, tmp_path):
    source, rng = shared_archive("eurosat-vtab1k"), np.random.default_rng(18)
    listed = [line.split() for line in (source / "test.txt").read_text().splitlines()[:400]]
    flipped = {str(source / path) for path, _ in listed[:20]}
    with (tmp_path / "labels.csv").open("w") as table:
        table.write("path,label\n")
        for number, (path, label) in enumerate(listed):
            table.write(
                f"{source / path},{(int(label) + (number < 20) * rng.integers(1, 10)) % 10}\n"
            )
    flags = ["--deep", "--image_size=56", f"--output={tmp_path}"]
    assert main(["check", str(tmp_path / "labels.csv"), *flags]) == 0
    assert len(flipped & {row["path"] for row in rows(tmp_path / "suspects.csv")[:40]}) >= 16
