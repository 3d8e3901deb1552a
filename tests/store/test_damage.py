"""A run's damaged file, or another run's, is refused by name, and never gives other answers."""

import json
import shutil

import numpy as np
import pytest
import toys

import pib_jax
from pib_jax.errors import UserError
from pib_jax.main import main
from pib_jax.store import weights
from pib_jax.store.checkpoints import Checkpoints, Progress
from pib_jax.store.run_folder import RunFolder
from pib_jax.structs import TrainState

TREE = {"head": np.random.default_rng(0).normal(size=(40, 3)).astype("f4")}
STATE = TrainState(3, TREE, {"moment": TREE["head"] + 1})


def flipped(path, places):
    """Yields while each of these many bytes, spread over the file, has a wrong bit."""
    whole = path.read_bytes()
    for at in np.unique(np.linspace(0, len(whole) - 1, places).astype(int)) if whole else ():
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        yield
    path.write_bytes(whole)


def refusals(path, places, read, name):
    """Each damaged form must be refused, or be read as the whole file is. Counts the first."""
    whole, count = read(), 0
    for _ in flipped(path, places):
        try:
            np.testing.assert_equal(read(), whole)
        except UserError as error:
            count += 1
            assert name in str(error)
    return count


def test_any_flipped_byte_of_a_probe_is_noticed(own_run):
    weights.save(path := own_run / "probe.safetensors", TREE, c=10.0)

    def read():
        return (record := weights.load(path))["arrays"], record["c"]

    assert refusals(path, 10_000, read, path.name) > TREE["head"].nbytes


# Orbax leaves reads running when one of them fails.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_flipped_byte_of_a_checkpoint_stops_a_resume(tmp_path):
    with Checkpoints(folder := tmp_path / "checkpoints") as checkpoints:
        checkpoints.save(STATE, TREE, Progress([{"val_accuracy": 71.0}], 1))
    with Checkpoints(folder, read_only=True) as checkpoints:

        def read():
            state, selected, progress = checkpoints.restore(STATE)
            return state.step, state.trainable, state.opt_state, selected, vars(progress)

        files = [path for path in folder.rglob("*") if path.is_file()]
        assert sum(refusals(path, 6, read, str(folder)) for path in files) > 12


@pytest.mark.parametrize("name", ["result.json", "inputs.json", "config.json", "images.parquet"])
def test_a_flipped_byte_beside_the_weights_is_noticed(own_run, name):
    folder = RunFolder(own_run)

    def read():
        folder.require_intact(result := folder.result())
        # A wrong path is found out when it is opened, and a free key changes no answer.
        return result, _learnt(folder)

    assert refusals(own_run / name, 60, read, name) > 5


def _learnt(folder):
    settings = folder.settings()
    return [settings[name] for name in folder.inputs()["settings"]]


@pytest.mark.parametrize(
    "change", [{"temperature": 2.0}, {"classes": toys.CLASSES[::-1]}, {"test_accuracy": 100.0}]
)
def test_an_edited_result_is_refused(own_run, toy_settings, refused, change):
    (own_run / "result.json").write_text(json.dumps(toys.result(own_run) | change))
    for command in (["evaluate", own_run], toys.flags(toy_settings, own_run)):
        assert "result.json is damaged or edited" in refused(*command)


def test_another_runs_files_are_refused(toy_settings, own_run, tmp_path, refused):
    other = tmp_path / "other"
    assert main(toys.flags(toy_settings | {"seed": 1}, other)) == 0
    weights.save(other / "probe.safetensors", TREE)
    shutil.copy(other / "probe.safetensors", own_run)
    with pytest.raises(UserError, match=r"probe\.safetensors is another run's"):
        weights.load(own_run / "probe.safetensors")
    for name in ("result.json", "config.json"):
        whole = (own_run / name).read_bytes()
        shutil.copy(other / name, own_run)
        assert f"{name} is damaged or edited" in refused("evaluate", own_run)
        (own_run / name).write_bytes(whole)
    shutil.rmtree(own_run / "checkpoints")
    shutil.copytree(other / "checkpoints", own_run / "checkpoints")
    assert "checkpoints is damaged, or is another run's" in refused("evaluate", own_run)
    (own_run / "result.json").unlink()
    assert "checkpoints is another run's" in refused(*toys.flags(toy_settings, own_run))


def test_a_run_without_digests_is_checked_against_its_own_inputs(tmp_path):
    run = shutil.copytree(toys.ROOT / "tests/released/fcf04bd/run", tmp_path / "run")
    (folder := RunFolder(run)).require_intact(result := folder.result())
    with pytest.raises(UserError, match="differ in the classes"):
        folder.require_intact(result | {"classes": result["classes"][::-1]})


@pytest.mark.parametrize("name", ["a\\b", "runs [old]", "logs:", "a.__lock"])
def test_a_path_that_orbax_misreads_is_refused_first(toy_settings, tmp_path, refused, name):
    for command in ("train", "suite"):
        flags = toys.flags(toy_settings, tmp_path / name / "run")
        assert "checkpoints cannot be kept there" in refused(command, *flags)
    assert not list(tmp_path.iterdir())


def test_other_odd_paths_keep_their_checkpoints(tmp_path):
    folder = tmp_path / "50% of {a} #1?*: 猫\n" / "checkpoints"
    with Checkpoints(folder) as checkpoints:
        checkpoints.save(STATE, TREE, Progress())
    moved = folder.parent.rename(tmp_path / "runs [old]")
    with Checkpoints(moved / "checkpoints", read_only=True) as checkpoints:
        np.testing.assert_equal(checkpoints.selected_by_name(), TREE)


def test_a_run_that_was_moved_under_a_backslash_says_so(own_run, tmp_path):
    with pytest.raises(UserError, match="Move the run"):
        pib_jax.load(own_run.rename(tmp_path / "a\\b"))


def test_a_save_that_was_killed_is_cleared_at_once_but_not_by_a_reader(own_run):
    (unfinished := own_run / "checkpoints" / "12.orbax-checkpoint-tmp" / "arrays").mkdir(
        parents=True
    )
    for read_only in (True, False):
        with Checkpoints(own_run / "checkpoints", read_only) as checkpoints:
            assert unfinished.parent.exists() == read_only and not checkpoints.empty
