"""`pib_jax.Classifier` in scikit-learn's own tools."""

import gc
import pickle

import numpy as np
import pytest
import toys
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import StratifiedKFold, cross_val_score

import pib_jax


@pytest.fixture
def blank(toy_settings):
    settings = {name: value for name, value in toy_settings.items() if name != "data.source"}
    return pib_jax.Classifier(epochs=4, settings=settings)


def test_cross_validation_scores_what_a_fit_by_hand_scores(blank, toy_settings):
    paths, labels = toys.listed(toy_settings["data.source"], "test")
    images, folds = np.array(list(map(str, paths))), StratifiedKFold(2)
    scores = cross_val_score(blank, images[:, None], labels, cv=folds, error_score="raise")
    train, test = next(folds.split(images, labels))
    model = clone(blank).fit(list(images[train]), labels[train]).model_
    assert scores[0] == np.mean(np.array(model.predict(images[test]), int) == labels[test])
    assert is_classifier(blank) and scores.min() > 0.5
    assert model.result["epochs"] == 4 and model.result["test_images"] == 0


def test_a_pickle_outlives_the_run_and_labels_keep_their_order(blank, toy_settings):
    paths, numbers = toys.listed(toy_settings["data.source"], "test")
    labels = np.array(["10", "9", "-1"])[numbers]  # As text they sort otherwise than as numbers.
    fitted = blank.fit(paths[:100], labels[:100])
    pixels, folder = fitted.model_.preprocess(paths[100:]), fitted.model_.workdir
    chances, stored = fitted.predict_proba(pixels), pickle.dumps(fitted)
    assert np.array_equal(fitted.classes_[chances.argmax(axis=1)], fitted.predict(pixels))
    buffer = np.zeros_like(pixels[0])
    reused = (np.copyto(buffer, frame) or buffer for frame in pixels)
    assert np.array_equal(fitted.predict_proba(reused), chances)
    assert fitted.score(pixels, labels[100:]) > 0.5
    fitted.fit(paths[:100], numbers[:100].astype(float))
    assert fitted.predict(pixels).dtype == float
    gc.collect()
    assert not folder.exists()
    model = (copy := pickle.loads(pickle.dumps(pickle.loads(stored)))).model_
    np.testing.assert_allclose(copy.predict_proba(pixels), chances, atol=1e-6)
    del copy
    gc.collect()
    assert model.result["classes"] == ["-1", "9", "10"]


def test_bad_input(blank, tmp_path):
    assert not hasattr(pickle.loads(pickle.dumps(blank)), "model_")
    for call in (blank.predict, blank.predict_proba):
        with pytest.raises(NotFittedError):
            call([tmp_path])
    for images, message in (
        (np.zeros((2, 256), np.uint8), "shape"),
        (tmp_path, "pib_jax.fit"),
        ([tmp_path, tmp_path], "is a folder"),
    ):
        with pytest.raises(pib_jax.UserError, match=message):
            blank.fit(images, [0, 1])
    with pytest.raises(pib_jax.UserError, match="labels are a dict"):
        blank.fit([tmp_path, tmp_path], {0: "a", 1: "b"})
    with pytest.raises(ValueError, match="continuous"):
        blank.fit([tmp_path, tmp_path], [0.5, 1.7])
