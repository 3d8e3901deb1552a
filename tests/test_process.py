"""pib_jax in a process that forks, has no home folder, or writes into a closed pipe."""

import os
import subprocess
import sys

import pytest
import toys

FORKING = """
import faulthandler, os, sys, warnings
import numpy as np
import pib_jax

warnings.simplefilter("ignore")
run, image = sys.argv[1], np.zeros((16, 16, 3), np.uint8)

def in_a_child(*calls):
    sys.stdout.flush()
    if not os.fork():
        faulthandler.dump_traceback_later(120, exit=True)
        for call in calls:
            try:
                print(call())
            except pib_jax.UserError as error:
                print("refused" if "forked" in str(error) else error)
        sys.exit()
    assert os.wait()[1] == 0

estimator = pib_jax.Classifier()
estimator.__setstate__(estimator.__getstate__() | {"_files": {"weights": b""}})
in_a_child(lambda: pib_jax.load(run).predict(image))
assert estimator.__getstate__()["_files"] == {"weights": b""}
model = pib_jax.load(run)
print(model.predict(image))
in_a_child(
    lambda: model.predict(image),
    lambda: model.explain(image),
    model.evaluate,
    lambda: model.apply(model.variables, image[None]),
    lambda: model.export(sys.argv[2]),
    lambda: model.diagnose(sys.argv[2]),
    lambda: pib_jax.load(run),
)
"""


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_fork_before_load_works_and_one_after_it_is_refused_at_once(finished_run, tmp_path):
    command = [sys.executable, "-c", FORKING, finished_run, tmp_path / "output"]
    child, parent, *later = subprocess.check_output(command, cwd=toys.ROOT, text=True).splitlines()
    assert child == parent and later == ["refused"] * 7


@pytest.mark.heavy
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_closed_pipe_is_silent(toy_settings, unbuffered):
    os.close((pipe := os.pipe())[0])
    command = [sys.executable, "-m", "pib_jax.main", "check", toy_settings["data.source"]]
    options = {"cwd": toys.ROOT, "env": os.environ | {"PYTHONUNBUFFERED": unbuffered}}
    with os.fdopen(pipe[1], "w") as closed:
        done = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE, **options)
        failed = subprocess.run(
            [*command, "--no_such_flag"], stdout=closed, stderr=closed, **options
        )
    assert (done.stderr, done.returncode, failed.returncode) == (b"", int(unbuffered or 0), 2)


def test_without_a_home_folder_the_error_names_the_remedy(
    toy_settings, tmp_path, monkeypatch, refused
):
    def no_such_user(number):
        raise KeyError(number)

    for name in ("HOME", "XDG_CACHE_HOME", "PIB_CACHE_DIR", "TFDS_DATA_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", no_such_user)
    monkeypatch.chdir(tmp_path)
    assert "PIB_CACHE_DIR" in refused(*toys.flags(toy_settings, tmp_path / "run"))
    monkeypatch.setenv("PIB_CACHE_DIR", str(tmp_path / "cache"))
    assert "does not exist" in refused("check", "~/photos")
    assert "~/vit" in refused(
        *toys.flags(toy_settings | {"model.backbone": "~/vit"}, tmp_path / "run")
    )
    assert not (tmp_path / "~").exists()


def test_an_empty_path_is_not_the_current_folder(finished_run, refused):
    assert "path is empty" in refused("predict", finished_run, "")


FULL_DISK = """
import pathlib, resource, sys
import numpy as np
from pib_jax import main
from pib_jax.commands import keys
from pib_jax.store.checkpoints import Checkpoints, Progress, TrainState

def save(args):
    weights = {f"w{n}": np.random.default_rng(n).random(100_000) for n in range(40)}
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    with Checkpoints(pathlib.Path("checkpoints")) as checkpoints:
        checkpoints.save(TrainState(np.int32(1), weights, weights), weights, Progress())

keys.run = save
main.cli()
"""


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="limits the size of files")
def test_a_large_checkpoint_on_a_full_disk_fails_in_one_line(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(toys.ROOT), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-c", FULL_DISK, "keys"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("pib: Could not save a checkpoint")
    assert done.stderr.count("\n") == 1
