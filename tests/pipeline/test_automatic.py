"""A folder of photos with no settings: the choices, the probe, and the score."""

import csv
import json
import math
import shutil

import numpy as np
import pytest
import toys
import viewers
from PIL import Image
from sklearn import metrics

import pib_jax
from pib_jax.evaluation import details
from pib_jax.main import main
from pib_jax.pages import text
from pib_jax.targets import classification, rates


def command(photos, vit, workdir, **more):
    small = {"model.backbone": vit, "data.image_size": 16, "train.devices": 1, "train.epochs": 6}
    return toys.flags({"data.source": photos} | small | more, workdir)


@pytest.fixture(scope="module")
def skewed(vit, tmp_path_factory):
    """A run on classes of 250, 20 and 5 images."""
    folder = tmp_path_factory.mktemp("skewed")
    toys.write_folders(folder / "photos", {"<script>": 250, "007": 20, "$x^$": 5})
    assert main(command(folder / "photos", vit, folder / "run")) == 0
    return folder


def test_a_fifty_to_one_imbalance(skewed):
    result = toys.result(skewed / "run")
    assert result["recipe"] == "tuned" and result["data"]["images"] == {"train": 275}
    assert result["test_balanced_accuracy"] > 90 and result["probe"]["split"] == "folds"
    config = json.loads((skewed / "run" / "config.json").read_text())
    assert config["data"]["balanced"] and config["train"]["rate_scale"]["head"] == 1
    assert sorted(rate["images"] for rate in result["class_recall"].values()) == [5, 20, 250]


@pytest.mark.parametrize("classes", [2, 500])
@pytest.mark.heavy
def test_five_images_per_class(vit, tmp_path, capsys, classes):
    photos = toys.write_folders(tmp_path / "photos", {str(number): 5 for number in range(classes)})
    assert main(command(photos, vit, tmp_path / "run")) == 0
    shown, result = capsys.readouterr(), toys.result(tmp_path / "run")
    sizes = [size // classes for size in result["data"]["images"].values()]
    assert sizes == ([5] if classes == 2 else [3, 1, 1, 4])
    assert ("fewer than 5 images" in (tmp_path / "run/report.html").read_text()) == (classes > 2)
    assert result["test_accuracy"] > min(20 * 100 / classes, 99)
    assert "data.balanced=False" in shown.err
    assert ("chose data.val_fraction=" in shown.err) == (classes > 2)
    assert "should take about" in shown.err
    assert shown.err.index("linear probe scores") < shown.err.index("Training has started")
    assert "95% interval" in shown.out and "Ship it" in shown.out


def test_tuning_that_only_does_harm_keeps_the_start(skewed, vit, tmp_path):
    wild = {"train.learning_rate": 30, "train.rate_scale.head": 1, "train.epochs": 1}
    wild |= {"train.centre_head": False, "model.prompt_init": "normal", "train.solve_head": False}
    wild["train.precision"] = "float32"  # Where so wild a run lands depends on the rounding.
    assert main(command(skewed / "photos", vit, tmp_path, **wild)) == 0
    result = toys.result(tmp_path)
    assert result["selected_epoch"] == 0 and result["test_accuracy"] > 90
    assert result["val_accuracy"] > result["beaten_val_accuracy"]


def test_a_resumed_run_keeps_its_choices(skewed, vit, tmp_path, refused):
    run = shutil.copytree(skewed / "run", tmp_path / "run")
    (run / "result.json").unlink()
    before = json.loads((run / "config.json").read_text())
    assert main(command(skewed / "photos", vit, run, **{"train.devices": 2})) == 0
    assert json.loads((run / "config.json").read_text()) == before
    assert toys.result(run)["probe"] == toys.result(skewed / "run")["probe"]
    without_epochs = [flag for flag in command(skewed / "photos", vit, run) if "epochs" not in flag]
    assert "train.epochs (6 there, 'auto' now)" in refused(*without_epochs)
    without_backbone = [f for f in command(skewed / "photos", vit, run) if "backbone" not in f]
    assert "there, 'auto' now" in refused(*without_backbone)


def test_check_shows_the_split_that_training_makes(skewed, capsys):
    assert main(["check", str(skewed / "photos")]) == 0
    assert toys.result(skewed / "run")["data"]["fingerprint"] in capsys.readouterr().out


def test_a_tilde_in_a_flag_is_the_home_folder(skewed, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert main(["predict", f"{skewed}/run", f"{skewed}/photos/007", "--output=~/a.csv"]) == 0
    assert (tmp_path / "a.csv").is_file()


@pytest.mark.heavy
def test_the_score_page_shows_the_worst_mistakes(skewed, tmp_path, refused):
    swapped, rng = tmp_path / "photos", np.random.default_rng(1)
    for looks, label in (("007", "<script>"), ("$x^$", "$x^$")):
        (swapped / label).mkdir(parents=True)
        for path in (skewed / "photos" / looks).iterdir():  # New photos, in the same colours.
            pixels = rng.permutation(np.asarray(Image.open(path)).reshape(-1, 3))
            Image.fromarray(pixels.reshape(16, 16, 3)).save(swapped / label / path.name)
    arguments = ["evaluate", str(skewed / "run"), f"--data={swapped}"]
    assert main([*arguments, f"--report={tmp_path / 'score.html'}"]) == 0
    with viewers.browse(tmp_path / "score.html") as page:
        assert page.locator(".gallery img").count() == 20 + 8 * 4  # A map and three neighbours.
        assert "Labelled <script>" in page.inner_text(".gallery")
        assert "Balanced accuracy 50.00% on 25 test images" in page.inner_text("body")
    with viewers.browse(skewed / "run" / "report.html") as page:
        assert "a linear probe" in page.inner_text("body")
    assert "did not write it" in refused(*arguments, f"--report={skewed / 'run' / 'result.json'}")


def test_predict_adds_runners_up_and_marks_the_unsure(skewed, tmp_path, capsys, refused):
    arguments = ["predict", str(skewed / "run"), str(skewed / "photos" / "007")]
    assert main(arguments) == 0
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    for row in rows:
        chances = [float(row[f"confidence{rank}"]) for rank in ("", "_2", "_3")]
        assert chances == sorted(chances)[::-1] and sum(chances) == pytest.approx(1, abs=1e-5)
        assert {row[f"label{rank}"] for rank in ("", "_2", "_3")} == {"<script>", "007", "$x^$"}
    limit = np.median([float(row["confidence"]) for row in rows])
    for _ in range(2):  # The second replaces the first.
        flags = ["--top_k=1", f"--unsure={limit}", "--excel", f"--output={tmp_path / 'out.csv'}"]
        assert main([*arguments, *flags]) == 0
    header, *marked = csv.reader((tmp_path / "out.csv").read_text(encoding="utf-8").splitlines())
    assert (
        header == ["\ufeffpath", "label", "confidence", "unsure", "foreign"]
        and marked[0][1] == '="007"'
    )
    assert [row[3] for row in marked] == [str(float(r["confidence"]) < limit).lower() for r in rows]
    assert "at most 1" in refused(*arguments, "--unsure=80")


@pytest.mark.parametrize(
    ("name", "cell"),
    [("cat", "cat"), ("1-2", '="1-2"'), ("TRUE", '="TRUE"'), ('=A1&"x"', '="=A1&""x"""')],
)
def test_excel_cells(name, cell):
    assert text.excel(name) == cell


@pytest.mark.parametrize(("right", "total"), [(0, 3), (5, 5), (139, 150), (4999, 5400)])
def test_the_interval_is_wilsons(right, total):
    """Its ends are the shares from which the observed one lies 1.96 standard errors away."""
    for end in np.array(rates.wilson_interval(right, total)) / 100:
        assert (right / total - end) ** 2 == pytest.approx(1.959964**2 * end * (1 - end) / total)


def test_scores_match_scikit_learn_and_the_temperature_is_recovered():
    rng = np.random.default_rng(0)
    logits = rng.normal([2, 0, 0, -1], 2, (20_000, 4))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)  # Drawn from their softmax.
    temperature = classification.fit_temperature(3 * logits, labels)
    ours, guesses = (
        classification.ClassScores(3 * logits, labels, temperature),
        logits.argmax(axis=1),
    )
    assert temperature == pytest.approx(3, rel=0.03)
    assert (
        ours.calibration_error < 1.5
        and classification.ClassScores(3 * logits, labels).calibration_error > 10
    )
    np.testing.assert_array_equal(ours.confusion, metrics.confusion_matrix(labels, guesses))
    assert ours.summary()["balanced_accuracy"] == pytest.approx(
        100 * metrics.balanced_accuracy_score(labels, guesses)
    )


def test_a_few_right_answers_do_not_make_a_model_certain():
    logits = 4 * np.eye(2)[[0, 1, 0, 1]]
    temperature = classification.fit_temperature(logits, np.array([0, 1, 0, 1]))
    assert classification.probabilities(logits, temperature).max() == pytest.approx(5 / 6, abs=1e-3)


@pytest.mark.parametrize(
    ("wins", "losses", "words"),
    [
        (30, 10, ("Tuning beat", "unlikely")),
        (4, 2, ("Tuning beat", "could be chance")),
        (0, 0, ("did not beat",)),
        (1, 9, ("did not beat", "train.probe_only=True")),
    ],
)
def test_the_verdict_on_the_probe(wins, losses, words):
    tuned = np.array([True] * wins + [False] * losses + [True, False])
    counted = classification.mcnemar(tuned, np.r_[~tuned[:-2], tuned[-2:]])
    tail = sum(math.comb(wins + losses, k) for k in range(min(wins, losses) + 1))
    assert counted == pytest.approx((wins, losses, min(2 * tail / 2 ** (wins + losses), 1)))
    record = dict(zip(("only_tuned_right", "only_probe_right", "p_value"), counted, strict=True))
    record |= {"score": 50, "split": "test", "unit": "images"}
    result = {"headline": {"measure": "accuracy", "value": 50 + wins - losses}}
    assert all(word in details._verdict(result, record) for word in words)


@pytest.mark.heavy
def test_a_tuned_run_is_diagnosed_beside_a_paper_run(toy_settings, finished_run, tmp_path):
    tuned = {"recipe": "tuned", "train.keep_probe": False}
    assert main(toys.flags(toy_settings | tuned, tmp_path / "tuned")) == 0
    page = pib_jax.load(tmp_path / "tuned").diagnose(tmp_path / "d", finished_run, images=16)
    assert "centre_head=True" in page.read_text()
