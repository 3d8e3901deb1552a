"""Groups from Python: in `fit`, and through scikit-learn's tools."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import sklearn
import toys
from PIL import Image
from sklearn.model_selection import GroupKFold, cross_validate

import pib_jax


@pytest.fixture(scope="module")
def subjects(toy_settings, tmp_path_factory):
    """Paths, labels, and 30 subjects of four photos each, which no pixel gives away."""
    paths, labels = toys.listed(toy_settings["data.source"], "test")
    chosen = np.concatenate([np.flatnonzero(labels == label)[:40] for label in range(3)])
    folder, groups = tmp_path_factory.mktemp("subjects"), np.arange(120) // 4
    files = [folder / f"{row}s{group}x.png" for row, group in enumerate(groups)]
    for file, row in zip(files, chosen, strict=True):
        Image.open(paths[row]).save(file)
    return np.array(list(map(str, files))), labels[chosen], groups


@pytest.fixture
def settings(toy_settings):
    return {k: v for k, v in toy_settings.items() if k != "data.source"} | {"train.epochs": 1}


def assert_no_subject_is_split(model):
    table = pq.read_table(model.workdir / "images.parquet").to_pydict()
    subject = [path.rpartition("s")[2] for path in table["path"]]
    assert len(set(zip(subject, table["split"], strict=True))) == len(set(subject))
    assert len(set(table["group"])) == len(set(subject)) and "val" in table["split"]


def test_groups_stay_in_one_split_and_belong_to_the_run(subjects, settings, tmp_path):
    paths, labels, groups = subjects
    model = pib_jax.fit(paths, labels, group=list(groups), workdir=tmp_path, **settings)
    assert_no_subject_is_split(model)
    again = pib_jax.fit(paths, labels, groups=groups + 1.0, workdir=tmp_path, **settings)
    assert again.result == model.result
    for others in (groups // 2, None):
        with pytest.raises(pib_jax.UserError, match="differs in the groups"):
            pib_jax.fit(paths, labels, groups=others, workdir=tmp_path, **settings)


def test_a_pattern_finds_the_groups_in_given_paths(subjects, settings, tmp_path):
    paths, labels, _ = subjects
    model = pib_jax.fit(paths, labels, group=r"s(\d+)x\.png", workdir=tmp_path, **settings)
    assert_no_subject_is_split(model)
    assert model.evaluate(model.preprocess(paths), labels)["images"] == 120


@pytest.mark.parametrize("routing", [False, True])
def test_cross_validation_hands_the_estimator_its_groups(subjects, settings, routing):
    paths, labels, groups = subjects
    fold = next(GroupKFold(4).split(paths, labels, groups))
    with sklearn.config_context(enable_metadata_routing=routing):
        found = cross_validate(
            pib_jax.Classifier(settings=settings),
            *(paths, labels),
            cv=[fold],
            params={"groups": groups},
            return_estimator=True,
            error_score="raise",
        )
    assert_no_subject_is_split(found["estimator"][0].model_)
