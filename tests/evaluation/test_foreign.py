"""Images that are unlike the training images, in the run, in Python and in the export."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import toys
from PIL import Image
from scipy import stats
from scipy.spatial.distance import cdist
from sklearn.preprocessing import normalize

import pib_jax
from pib_jax.evaluation import foreign
from pib_jax.main import main
from pib_jax.store.run_folder import RunFolder
from pib_jax.store.thresholds import FeatureBank
from pib_jax.targets import rates

BLANK = np.stack([np.full((16, 16, 3), shade, np.uint8) for shade in (0, 100, 255)])
STRIPES = np.tile(np.uint8([[0], [255]]), (8, 16))


def test_the_distance_is_mahalanobis_and_the_limit_lies_beyond_the_validation_images(
    finished_run, toy_settings
):
    model, data = pib_jax.load(finished_run), toy_settings["data.source"]
    (train, labels), (val, _), (test, _) = (
        toys.listed(data, split) for split in ("train800", "val200", "test")
    )
    known, axes = normalize(model.embed(train)), RunFolder(finished_run).bank().summary.axes
    means = [known[labels == label].mean(axis=0) for label in range(3)]
    precision = np.eye(len(axes)) - 0.8 * axes @ axes.T
    far = cdist(normalize(model.embed(test)), means, "mahalanobis", VI=precision).min(axis=1)
    found, limit = model.classify(test), model.threshold()["foreign"]
    np.testing.assert_allclose([one.distance for one in found], far**2 / 2, atol=1e-3)
    assert limit["distance"] > max(one.distance for one in model.classify(val))
    assert [one.foreign for one in found] == [one.distance > limit["distance"] for one in found]
    share = pytest.approx(100 * np.mean([one.foreign for one in found]))
    assert limit["marked"]["percent"] == share == model.evaluate()["foreign"]["percent"]
    assert [one.path for one in found] == list(map(str, test))
    assert "at most 16.3% of this task's own images, which is the least that 13" in repr(model)
    assert stats.beta.ppf(0.9, 1, 13) == pytest.approx(limit["at_most"], abs=1e-3)


@pytest.mark.parametrize(("count", "copies"), [(45, 1), (200, 1), (100, 4)])
def test_the_limit_keeps_its_promise_nine_times_in_ten(count, copies):
    groups = np.arange(count).repeat(copies)
    misses = rates.allowed_misses(len(groups), 0.05, 0.9, groups)
    draws = np.sort(np.random.default_rng(0).random((4000, count)).repeat(copies, axis=1))
    assert 0.89 < (draws[:, misses] <= 0.05).mean() < 0.98
    assert stats.beta.cdf(0.05, misses // copies + 2, count - misses // copies - 1) < 0.9
    assert rates.allowed_misses(44, 0.05, 0.9, None) == -1


def test_a_blank_frame_is_foreign_however_near_its_features_are(own_run):
    folder = RunFolder(own_run)
    thresholds = folder.thresholds()
    thresholds["foreign"]["distance"] = 2.0
    folder.save_thresholds(thresholds)
    marks = [one.foreign for one in pib_jax.load(own_run).classify([*BLANK, STRIPES])]
    assert marks == [True, True, True, False]
    assert foreign.contrast(np.tile(np.uint8([0, 100, 200]), (64, 64, 1))) == 0


def test_every_way_of_predicting_gives_the_same_marks(finished_run, toy_settings, tmp_path, table):
    paths = toys.listed(toy_settings["data.source"], "test")[0][:40]
    for number, pixels in enumerate([*BLANK, STRIPES]):
        Image.fromarray(pixels).save(path := tmp_path / f"{number}.png")
        paths.append(path)
    model = pib_jax.load(finished_run)
    found, rows = model.classify(paths), table("predict", finished_run, *paths, "--per_class")
    assert list(rows[0])[7:] == ["foreign", *(f"p({name})" for name in toys.CLASSES)]
    assert [row["foreign"] for row in rows] == [str(one.foreign).lower() for one in found]
    assert {one.foreign for one in found[:40]} >= {False} and all(o.foreign for o in found[40:43])
    shown = [[float(row[f"p({name})"]) for name in toys.CLASSES] for row in rows]
    np.testing.assert_allclose(shown, model.predict_proba(paths), atol=1e-5)

    session = onnxruntime.InferenceSession(model.export(tmp_path / "model", "onnx") / "model.onnx")
    names = [output.name for output in session.get_outputs()]
    assert names == ["probabilities", "embedding", "label", "foreign", "distance"]
    _, embedding, labels, marks, far = session.run(None, {"image": model.preprocess(paths)})
    np.testing.assert_allclose(embedding, model.embed(paths), atol=1e-4)
    np.testing.assert_allclose(far, [one.distance for one in found], atol=1e-5)
    assert marks.tolist() == [one.foreign for one in found]
    assert [toys.CLASSES[label] for label in labels] == [one.label for one in found]
    carried = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert carried["classes"] == list(toys.CLASSES)
    assert carried["preprocessing"]["resize"]["filter"] == "bicubic"


def test_a_released_run_says_what_it_lacks_and_can_gain_it(tmp_path, vit, toy_settings, capsys):
    run = shutil.copytree(toys.ROOT / "tests/released/fcf04bd/run", tmp_path / "old")
    image, moved = toys.listed(toy_settings["data.source"], "test")[0][0], f"--backbone={vit}"
    for command in (
        ["predict", run, image],
        ["export", run, f"--output={tmp_path / 'model'}", "--formats=onnx"],
        ["explain", run, image, f"--output={tmp_path / 'why'}"],
    ):
        assert main([*map(str, command), moved]) == 0
        shown = capsys.readouterr()
        assert "no `foreign` mark and no nearest training images" in shown.err
        assert f"pib threshold {run} --foreign=0.05" in shown.err and ",foreign" not in shown.out
    assert pib_jax.load(run, backbone=vit).classify(image)[0].foreign is None
    data = f"--data={toy_settings['data.source']}"
    assert main(["threshold", str(run), "--foreign=0.3", moved, data]) == 0
    assert "at most 30% of this task's own images." in capsys.readouterr().out
    assert [one.foreign for one in pib_jax.load(run, backbone=vit).classify(BLANK)] == [True] * 3


def test_a_small_bank_holds_each_class_alike_and_needs_validation_images(toy_settings, tmp_path):
    changes = {"train.feature_bank": 12, "data.train_split": "trainval"}
    assert main(toys.flags(toy_settings | changes, tmp_path / "run")) == 0
    assert np.bincount(RunFolder(tmp_path / "run").bank().labels).tolist() == [4, 4, 4]
    model = pib_jax.load(tmp_path / "run")
    assert "because it had no validation images" in model._run.lacks()
    with pytest.raises(pib_jax.UserError, match="no validation images"):
        model.threshold(foreign=0.05)


def test_damaged_and_newer_files_are_refused(own_run, refused, toy_settings):
    image = toys.listed(toy_settings["data.source"], "test")[0][0]
    whole = (bank := own_run / "features.npz").read_bytes()
    for content in (whole[:-50], b"", b"text", whole[:200] + bytes(60) + whole[260:]):
        bank.write_bytes(content)
        assert "features.npz is damaged" in refused("predict", own_run, image)
    np.savez(bank, format_version=99)
    with pytest.raises(pib_jax.UserError, match="Upgrade"):
        FeatureBank.load(bank)
    bank.unlink()
    stored = json.loads((own_run / "thresholds.json").read_text())
    for distance in ("far", -1.0, float("nan")):
        stored["foreign"]["distance"] = distance
        (own_run / "thresholds.json").write_text(json.dumps(stored))
        assert "thresholds.json is damaged" in refused("predict", own_run, image)


@pytest.mark.heavy
def test_on_real_solar_cells(shared_archive, tmp_path):
    cells, photos = shared_archive("elpv-1k"), shared_archive("cifar100-random1k")
    quick = {"backbone": "dinov2_s14", "image_size": 56, "probe_only": True, "report": False}
    model = pib_jax.fit(cells, workdir=tmp_path / "run", test=False, shots=50, **quick)
    own, other = (toys.listed(folder, "test")[0][:150] for folder in (cells, photos))
    shares = [np.mean([one.foreign for one in model.classify(x)]) for x in (own, other, BLANK)]
    assert shares[0] <= 0.07 and shares[1] >= 0.9 and shares[2] == 1
