"""What users do to a finished run and its data never gives a flattering score or another answer."""

import json
import pickle
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import toys
from data import shots
from data.pictures import write_classes, write_image
from PIL import Image
from store.test_images import Started, summary

import pib_jax
from pib_jax.data.catalog import read_listing
from pib_jax.data.reopen import Growth
from pib_jax.errors import UserError
from pib_jax.evaluation.score_text import cautions_of, headline_text
from pib_jax.main import main


def write_scenes(top, numbers):
    """Class a is redder, and class b greener."""
    for number in numbers:
        pixels = np.array(shots.scene(number)) // 4 * 3
        pixels[..., number % 2] += 60
        (folder := top / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return top


@pytest.fixture(scope="module")
def probe(toy_settings, tmp_path_factory):
    """The folder of `photos` and of a `run` without a feature bank, and that run's settings."""
    top = tmp_path_factory.mktemp("later")
    settings = toy_settings | {"train.probe_only": True, "train.report": True}
    settings["train.feature_bank"] = 0
    settings |= {"data.source": write_scenes(top / "photos", range(80)), "data.val_fraction": 0.3}
    assert main(toys.flags(settings, top / "run")) == 0
    return top, settings


@pytest.fixture
def project(probe, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(probe[0], tmp_path / "project")


@pytest.fixture
def alone(probe, tmp_path):
    """The same, but the run knows of no other photos than these."""
    photos = shutil.copytree(probe[0] / "photos", tmp_path / "photos")
    assert main(toys.flags(probe[1] | {"data.source": photos}, tmp_path / "run")) == 0
    return tmp_path


def write_edited(top, to):
    """Six training photos, each resized and saved again or mirrored; and eight new photos."""
    rows = pq.read_table(top / "run/images.parquet").to_pylist()
    write_scenes(to, range(100, 108))
    for number, path in enumerate(
        [row["path"] for row in rows if row["split"] == "train"][::7][:6]
    ):
        image = Image.open(top / "photos" / path)
        image = image.resize((48, 48)) if number % 2 else image.transpose(Image.FLIP_LEFT_RIGHT)
        image.save((to / path).with_suffix(".jpg"), quality=92)
    return to


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").replace(",", ";").encode("utf-8-sig"),
        lambda text: text.replace(",", "\t").encode("utf-16"),
    ],
)
def test_the_table_of_a_check_never_hides_later_photos(tmp_path, resave):
    photos = write_classes(tmp_path / "photos", {"a": 8, "b": 8})
    assert main(["check", str(photos), f"--output={photos}"]) == 0
    copy = shutil.copytree(photos, tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    for top in (photos, copy):
        (top / "images.csv").write_bytes(resave((top / "images.csv").read_text("utf-8-sig")))
        write_image(top / "a/new.png")
        assert len(read_listing(str(top)).table) == 17


def test_new_photos_that_no_table_lists_are_refused(tmp_path):
    photos = write_classes(tmp_path / "photos", {"a": 10, "b": 10})
    rows = (f"{c}/{n}.png,{c},{'test' if n < 2 else 'train'}\n" for c in "ab" for n in range(9))
    (photos / "labels.csv").write_text("path,label,split\n" + "".join(rows))
    before = summary((run := Started(tmp_path / "run", photos)).dataset)
    (photos / "README.md").write_text("Two photos were never listed.")
    write_image(photos / "inbox/0.png")
    assert summary(run.reopen()) == before
    write_image(photos / "b/new.png")
    with pytest.raises(UserError, match=r"photos/b has gained 1 image.*List them.*data\.exclude"):
        run.reopen()
    assert summary(run.reopen(growth=Growth.ANY)) == before


def test_a_run_that_kept_its_parent_is_not_refitted(finished_run, toy_settings, tmp_path, refused):
    worse = {"train.init_from": finished_run, "train.learning_rate": 5, "train.select": "best"}
    assert main(toys.flags(toy_settings | worse, child := tmp_path / "child")) == 0
    assert toys.result(child)["model"]["candidate"] == "start"
    assert "would learn nothing" in refused("refit", child, f"--workdir={tmp_path / 'all'}")
    assert not (tmp_path / "all").exists()


def test_edited_training_photos_are_not_new(project, tmp_path):
    other, model = write_edited(project, tmp_path / "other"), pib_jax.load(project / "run")
    headline = model.evaluate(other)["headline"]
    assert (headline["images"], headline["left_out"]) == (8, 6)
    assert "exact copies" not in str(headline["cautions"])
    assert model.compare(model, other)["left_out"] == 6


def test_edited_photos_are_not_new_to_a_run_on_images_in_memory(probe, tmp_path):
    settings = {name: value for name, value in probe[1].items() if name != "data.source"}
    images = [Image.open(path).copy() for path in sorted(probe[0].glob("photos/*/*.png"))]
    model = pib_jax.fit(images, ["a"] * 40 + ["b"] * 40, workdir=tmp_path / "run", **settings)
    smaller = [image.resize((48, 48)) for image in images]
    headline = model.evaluate(smaller, ["a"] * 40 + ["b"] * 40)["headline"]
    assert headline["images"] == model.result["test_images"]


def test_a_score_says_when_only_exact_copies_could_be_found(alone):
    other = write_edited(alone, alone / "other")
    shutil.rmtree(alone / "photos")
    headline = pib_jax.load(alone / "run").evaluate(other)["headline"]
    assert headline["left_out"] == 0 and "only exact copies" in str(headline["cautions"])


def test_edited_photos_of_a_parent_are_not_new(probe, tmp_path):
    write_edited(probe[0], tmp_path / "next/test")
    write_scenes(tmp_path / "next/train", range(200, 220))
    more = {"data.source": tmp_path / "next", "train.init_from": probe[0] / "run"}
    assert main(toys.flags(probe[1] | more, tmp_path / "run")) == 0
    headline = toys.result(tmp_path / "run")["headline"]
    assert (headline["images"], headline["left_out"]) == (8, 6)


def test_other_tests_are_clean_name_their_classes_and_stay_current(
    probe, tmp_path, capsys, refused
):
    other = write_edited(probe[0], tmp_path / "other")
    for path in other.glob("b/*.png"):
        path.unlink()
    command = toys.flags(probe[1] | {"data.other_tests": other}, tmp_path / "run")
    for _ in range(2):
        assert main(command) == 0
        said = capsys.readouterr().out
        assert "on 4 test images" in said and "only 1 of the 2 classes (a)" in said
    write_scenes(other, [300])
    assert "has changed since" in refused(*command)
    (tmp_path / "run/result.json").unlink()
    assert main(command) == 0 and "on 5 test images" in capsys.readouterr().out


def test_a_backbone_that_was_replaced_in_place_is_refused(probe, vit, tmp_path, refused):
    backbone = shutil.copytree(vit, tmp_path / "vit")
    command = toys.flags(probe[1] | {"model.backbone": backbone}, tmp_path / "run")
    assert main(command) == 0
    toys.write_checkpoint(backbone, toys.vit_weights())
    assert main(command) == 0
    toys.write_checkpoint(backbone, toys.vit_weights(3))
    assert "weights of model.backbone" in refused(*command)


def test_a_point_catches_a_noisy_black_frame_without_a_bank(project):
    model = pib_jax.load(project / "run")
    frames = list(np.random.default_rng(0).integers(0, 5, (4, 16, 16, 3), np.uint8))
    assert not (project / "run/features.npz").exists()
    for name in "ab":
        model.threshold(0.7, all_but=name)
        assert name not in pib_jax.load(project / "run").predict(frames)


def test_a_limit_may_not_ruin_a_point_and_clearing_renews_the_page(alone):
    model, page = pib_jax.load(alone / "run"), alone / "run/report.html"
    before = model.threshold(0.7, of="b")
    assert "perating point" in page.read_text()
    with pytest.raises(UserError, match="hardly better than guessing"):
        model.threshold(foreign=0.99)
    assert model.threshold() == before
    model.threshold(clear=True)
    assert "perating point" not in page.read_text()
    model.threshold(0.7, of="b")
    shutil.rmtree(alone / "photos")
    model.threshold(clear=True)
    assert not page.exists()


@pytest.mark.parametrize(
    "names",
    ["images.parquet", "inputs.json", "thresholds.json", "features.npz", "thresholds.json *.npz"],
)
def test_a_file_that_a_run_had_must_be_there(project, refused, names):
    run, photo = project / "run", project / "photos/a/0.png"
    pib_jax.load(run).threshold(0.7, of="b")
    for name in names.split():
        next(run.glob(name)).unlink()
    assert f"{names.split()[0]} is missing" in refused("predict", run, photo)
    if names.startswith(("thresholds", "features")):
        assert main(["threshold", str(run), "--foreign=0.05"]) == 0
        assert main(["predict", str(run), str(photo)]) == 0


def test_evaluate_scores_the_photos_that_came_since(project, capsys):
    model, photos = pib_jax.load(project / "run"), project / "photos"
    final, tested = model.refit(project / "final"), model.result["test_images"]
    assert model.evaluate(photos) == model.evaluate()
    assert final.evaluate(photos)["headline"] == final.result["headline"]
    write_scenes(photos, range(100, 110))
    assert main(["evaluate", str(project / "run"), f"--data={photos}", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["headline"]["images"] == tested + 10
    assert final.evaluate(photos)["headline"]["images"] == 10
    assert model.evaluate(photos, split="val")["accuracy"] == model.result["val_accuracy"]


def test_a_refit_that_stored_no_headline_leads_with_no_number(probe):
    source = {"run": "old", "test_accuracy": 60.0, "test_images": 30}
    result = toys.result(probe[0] / "run") | {"refit_of": source}
    assert "%" not in headline_text(result)
    assert "60.00% of 30 images), which counts any copies" in cautions_of(result)[0]


def test_a_prediction_that_an_earlier_release_pickled_loads():
    stored = b"cpib_jax.api\nPrediction\n(NVcat\nF0.5\nNN(dtR."
    assert pickle.loads(stored).label == "cat"
