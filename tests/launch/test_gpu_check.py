"""`launch/gpu_check.sh`, rehearsed on a CPU."""

import json
import os
import re
import subprocess
import sys
import zipfile

import pytest
import stand_ins
import toys


def check(output, *parts, **env):
    """The exit status, each part's verdict, and all that was printed."""
    done = subprocess.run(
        ["bash", toys.ROOT / "launch" / "gpu_check.sh", output, *parts],
        env=os.environ | {"PYTHON": sys.executable, "REHEARSE": "1"} | env,
        capture_output=True,
        text=True,
    )
    verdicts = dict(re.findall(r"^(\w+): (.+) after \d+ s$", done.stdout, re.M))
    return done.returncode, verdicts, done.stdout + done.stderr


def test_without_a_gpu_it_refuses(tmp_path):
    status, _, shown = check(tmp_path / "out", REHEARSE="")
    assert status == 2 and "JAX sees no GPU" in shown and not (tmp_path / "out").exists()


def test_a_part_runs_whatever_became_of_the_others(tmp_path):
    stand_ins.programs(
        tmp_path, python="case $2 in a) exit 1;; b) exec sleep 9;; c) exit 77;; esac"
    )
    env = {"PYTHON": str(tmp_path / "python"), "PART_SECONDS": "1"}
    status, verdicts, _ = check(tmp_path / "out", *"abcd", **env)
    late = "FAILED (out of time, or killed)"
    assert (status, verdicts) == (1, {"a": "FAILED", "b": late, "c": "skipped", "d": "passed"})


def test_packages_that_the_interpreter_lacks_come_from_wheels(tmp_path):
    with zipfile.ZipFile(tmp_path / "carried-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("carried.py", "")
    part = f'[ "$1" = -m ] || set -- -c "import carried"; exec "{sys.executable}" "$@"'
    stand_ins.programs(tmp_path, python=part)
    env = {"PYTHON": str(tmp_path / "python")}
    assert check(tmp_path / "out", "a", **env)[1] == {"a": "FAILED"}
    assert check(tmp_path / "out", "a", WHEELS=str(tmp_path), **env)[1] == {"a": "passed"}


@pytest.mark.heavy
def test_every_part(tmp_path, vit):
    """A toy's path penalty is a small difference that bfloat16 upsets, so `weights` may miss."""
    _, verdicts, shown = check(tmp_path, BACKBONE=str(vit), JAX_NUM_CPU_DEVICES="1")
    left = {part for part, verdict in verdicts.items() if verdict != "passed"}
    assert len(verdicts) == 9 and left <= {"peer", "forecast", "weights"}, shown
    assert "FAILED" not in verdicts["peer"] + verdicts["forecast"], shown
    assert shown.count("The same in a GPU's layout: losses within") == 2
    assert json.loads((tmp_path / "training.json").read_text())["resumed_from_step"] > 0


@pytest.mark.heavy
def test_without_real_weights_it_trains_random_ones(tmp_path):
    env = {"BACKBONE": "nobody/nothing", "JAX_NUM_CPU_DEVICES": "1"}
    _, verdicts, shown = check(tmp_path, "weights", "training", **env)
    assert verdicts == {"weights": "skipped", "training": "passed"}, shown
