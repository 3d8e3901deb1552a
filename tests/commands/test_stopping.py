"""A signal stops the program wherever it lands, and loses nothing."""

import time

import pytest
import toys
from toys import finish, flags, history, launch

import pib_jax
from pib_jax.main import main


def extension(folder, text):
    (folder / "extension.py").write_text(text)
    return f"--extension={folder / 'extension.py'}"


@pytest.mark.parametrize(("name", "status", "step"), [("SIGINT", 1, 5), ("SIGTERM", -15, 6)])
def test_a_stop_saves_the_step_that_it_reached(
    toy_settings, finished_run, tmp_path, name, status, step
):
    """Step 5 is within the second epoch. Step 6 ends it, and its validation is still to come."""
    command = flags(toy_settings, run := tmp_path / "run")
    stop = extension(tmp_path, toys.signal_at_step(name, step))
    _, errors = finish(launch([*command, stop]), status)
    assert main(command) == 0 and toys.result(run)["resumed_from_step"] == step
    assert history(run) == history(finished_run) and "Traceback" not in errors
    weights = (pib_jax.load(path)._run.trainable for path in (run, finished_run))
    toys.assert_trees_close(*weights, rtol=0)


def test_a_second_ctrl_c_does_not_wait_for_the_save(toy_settings, tmp_path):
    twice = toys.signal_at_step("SIGINT", 5) * 2
    _, errors = finish(
        launch([*flags(toy_settings, tmp_path / "run"), extension(tmp_path, twice)]), 1
    )
    assert "interrupted" in errors and not any(tmp_path.glob("run/checkpoints/*"))


IN_A_CALLBACK = """
import gc, signal, time
def callback(phase, info):
    gc.callbacks.remove(callback)
    signal.raise_signal(signal.SIGINT)
gc.callbacks.append(callback)
gc.collect()
time.sleep(1)
"""
IN_AN_IMPORT = """
import pathlib, sys, time
pathlib.Path(__file__).with_name("fragile.py").write_text('''
import signal
try:
    signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt:
    raise ImportError("initialisation failed")
''')
sys.path.append(str(pathlib.Path(__file__).parent))
import fragile
time.sleep(1)
"""


@pytest.mark.parametrize("text", [IN_A_CALLBACK, IN_AN_IMPORT], ids=["callback", "import"])
def test_ctrl_c_is_not_swallowed_and_the_message_fits_the_command(tmp_path, text):
    output, errors = finish(launch(["keys", extension(tmp_path, text)]), status=1)
    assert (output, errors) == ("", "pib: interrupted.\n")


LATE_IN_THE_IMPORTS = """
import signal, sys
class Finder:
    def find_spec(self, name, *_):
        if name == "pib_jax.engine.runtime":
            signal.raise_signal(signal.SIGINT)
if "hugetlb" not in __import__("os").environ["GLIBC_TUNABLES"]:
    sys.meta_path.insert(0, Finder())
"""


def test_ctrl_c_just_before_the_restart(toy_settings, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(LATE_IN_THE_IMPORTS)
    env = {"PYTHONPATH": f"{tmp_path}:{toys.ROOT}", "GLIBC_TUNABLES": ""}
    _, errors = finish(launch(flags(toy_settings, tmp_path / "run"), env=env), status=1)
    assert errors.startswith("pib: interrupted.") and "Traceback" not in errors


@pytest.mark.heavy
@pytest.mark.parametrize("seconds", [0.3, 0.6, 1, 2, 3])
def test_ctrl_c_in_the_first_seconds(toy_settings, tmp_path, seconds):
    process = launch(flags(toy_settings | {"train.epochs": 10_000}, tmp_path))
    time.sleep(seconds)
    process.send_signal(2)
    _, errors = finish(process, status=1)
    assert "pib: interrupted." in errors and "Traceback" not in errors


@pytest.mark.parametrize("command", ["export", "predict"])
def test_the_next_command_clears_what_a_killed_one_left(
    finished_run, toy_settings, tmp_path, command
):
    kill = (
        "import numpy, os, pib_jax.outputs as o\no.put = numpy.save = lambda *_, **__: os._exit(9)"
    )
    arguments = {
        "export": [f"--output={tmp_path / 'out'}", "--formats=onnx"],
        "predict": [
            f"{toy_settings['data.source']}/images",
            f"--output={tmp_path / 'out' / 'a.csv'}",
        ],
    }[command]
    finish(launch([command, finished_run, *arguments, extension(tmp_path, kill)]), status=9)
    assert any(tmp_path.glob("out/.partial-*"))
    assert main([command, str(finished_run), *arguments]) == 0
    assert not any(tmp_path.glob("out/.partial-*"))
