"""The candidates of a run, the selection among them, and the winner as the stored model."""

import json
import shutil

import numpy as np
import pytest
import toys

import pib_jax
from pib_jax.pipeline import candidates
from pib_jax.pipeline.candidates import select
from pib_jax.pipeline.fitted import Candidate
from pib_jax.store import weights
from pib_jax.store.run_folder import RunFolder
from pib_jax.targets.base import Criterion
from pib_jax.targets.classification import Classification, ClassScores


def candidate(name, wrong, margin=0.1, competes=True):
    """It misses the first images of 200, each by this margin in its logits."""
    logits = np.tile([3.0, 0.0], (200, 1))
    logits[:wrong] = 0, margin
    return Candidate(name, "", None, ClassScores(logits, np.zeros(200, int)), competes)


@pytest.mark.parametrize(
    ("field", "winner"),
    [
        ([("probe", 5), ("tuned", 5)], "tuned"),
        ([("start", 5), ("tuned", 5)], "start"),
        ([("start", 5, 30), ("tuned", 5)], "tuned"),
        ([("probe", 9), ("tuned", 2)], "tuned"),
        ([("probe", 2), ("tuned", 7)], "probe"),  # Within chance, but its loss is lower too.
        ([("probe", 2, 30), ("tuned", 7)], "tuned"),  # Five of five is p = 0.0625.
        ([("probe", 2, 30), ("tuned", 8)], "probe"),  # Six of six is p = 0.031.
        ([("probe", 0, 0.1, False), ("tuned", 50)], "tuned"),
        ([("probe", 20), ("start", 10), ("tuned", 50)], "start"),
        ([("probe", 1), ("start", 10), ("tuned", 50)], "probe"),
    ],
)
def test_a_simpler_model_wins_only_by_a_lead_that_is_not_luck(field, winner):
    assert select([candidate(*one) for one in field]).name == winner


def test_without_validation_images_the_tuned_model_wins():
    assert select([Candidate(name, "", None, None) for name in ("probe", "tuned")]).name == "tuned"


def fit(settings, workdir, **more):
    settings = dict(settings)
    return pib_jax.fit(settings.pop("data.source"), workdir=workdir, **settings | more)


def test_a_probe_on_some_images_takes_each_class_and_is_fitted_once(
    toy_settings, tmp_path, monkeypatch
):
    sizes, fit_head = [], Classification.fit_head

    def counted(self, features, labels, *more):
        sizes.append(np.bincount(labels).tolist())
        return fit_head(self, features, labels, *more)

    monkeypatch.setattr(Classification, "fit_head", counted)
    first = fit(toy_settings, tmp_path, probe=True, probe_images=9).result
    (tmp_path / "result.json").unlink()
    assert fit(toy_settings, tmp_path, probe=True, probe_images=9).result["probe"] == first["probe"]
    assert sizes == [[3, 3, 3]] * 3  # One for each penalty.
    assert json.loads((tmp_path / "probe.json").read_text()).items() >= first["probe"].items()


def test_the_refit_of_a_kept_probe_start_solves_its_head_and_tunes_nothing(toy_settings, tmp_path):
    still = toy_settings | {"model.head_init": "probe", "train.learning_rate": 0.0}
    model = fit(still, tmp_path / "run")
    assert model.result["model"]["candidate"] == "start"
    refit = model.refit(tmp_path / "refit")
    assert refit.result["epochs"] == 0 and not (refit.workdir / "checkpoints").exists()
    assert (refit.variables["head"]["kernel"] != model.variables["head"]["kernel"]).any()


def test_a_run_keeps_its_start_and_needs_its_parent_no_more(own_run, toy_settings, tmp_path):
    expected = pib_jax.load(own_run).variables["head"]["kernel"]
    still = toy_settings | {"train.init_from": own_run, "train.learning_rate": 0.0}
    model = fit(still, tmp_path / "next")
    assert model.result["model"]["candidate"] == "start" and "epoch 0" in repr(model)
    with pytest.raises(pib_jax.UserError, match="a refit would learn nothing"):
        model.refit(tmp_path / "refit")
    shutil.rmtree(own_run)
    (model.workdir / "result.json").unlink()
    np.testing.assert_array_equal(fit(still, model.workdir).variables["head"]["kernel"], expected)


def test_weights_that_are_not_the_winners_are_refused(toy_settings, own_run, tmp_path, refused):
    run = fit(toy_settings, tmp_path / "probe", probe_only=True).workdir
    head = RunFolder(run).model_weights()
    weights.save(run / "probe.safetensors", head | {"head-bias": head["head-bias"] + 1e-3}, c=1)
    assert "probe.safetensors is damaged" in refused("evaluate", run)
    shutil.rmtree(own_run / "checkpoints")
    assert "Copy the whole run folder" in refused("evaluate", own_run)
    other = fit(toy_settings, tmp_path / "other", seed=1).workdir
    shutil.copytree(other / "checkpoints", own_run / "checkpoints")
    assert "is another run's" in refused("evaluate", own_run)


def test_a_target_of_a_later_release_is_refused(own_run, refused):
    (folder := RunFolder(own_run)).write("result.json", folder.result() | {"target": "boxes"})
    assert "Upgrade pib_jax" in refused("evaluate", own_run)


def test_a_probe_as_the_head_starts_far_below_chance(toy_settings, tmp_path):
    for head, least, most in (("zero", 0.999, 1.001), ("probe", 0, 0.85)):
        fit(toy_settings | {"train.learning_rate": 0.0}, tmp_path / head, head_init=head)
        assert least < toys.history(tmp_path / head)[0]["task_loss"] / np.log(3) < most


@pytest.mark.parametrize(("sizes", "luck"), [((49, 51), True), ((10, 90), False)])
def test_a_balanced_lead_of_less_than_an_image_is_luck(sizes, luck):
    """Each model misses one image, and the leader's is of the larger class."""
    labels = np.repeat([0, 1], sizes)

    def scores(missed, sureness):
        logits = np.eye(2)[labels]
        logits[missed] = sureness * logits[missed, ::-1]
        return Criterion(balanced=True)(Classification(("a", "b")).score(logits, labels))

    leader, other = scores(-1, 20), scores(0, 0.01)
    assert leader.merit > other.merit and other.calibrated_loss < leader.calibrated_loss
    assert candidates.leads_by_luck(leader, other) == luck
