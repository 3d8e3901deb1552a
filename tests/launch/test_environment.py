"""Which JAX the launch scripts install. A stand-in for Python records what pip is asked for."""

import importlib.metadata
import subprocess
import sys
import tomllib

import pytest
import stand_ins
import toys
from packaging.requirements import Requirement

from pib_jax.export.request import WEB_RUNTIME

PYTHON = r"""
case "$*" in
  "-m venv "*) mkdir -p "$3/bin"; cp "$0" "$3/bin/python"; cp "$0" "$3/bin/pip" ;;
  "-m pip install "*) echo "${0#"$PIB_VENV"} ${*: -1}" >> "$LOG" ;;
esac"""
CARD, CLUSTER = {"nvidia_smi": "echo 'GPU 0: H100'"}, {"sinfo": "echo '(null)'; echo gpu:a100:4"}
CUDA12, TORCH = ["nvidia_cudnn_cu12"], ["torch", "nvidia_cudnn_cu13"]
FOR_COMPILING = "/cuda12/bin/python .[cuda12]\n" if sys.platform == "linux" else ""


def launch(folder, command, machine, installed, env):
    scripts = {"python": PYTHON, "nvidia_smi": "exit 9", "sinfo": "exit 1"} | machine
    scripts["npm"] = 'echo "${*: -1}" > "$LOG.npm"'
    venv, log = folder / "my [venv]", folder / "log"
    for name in installed:
        stand_ins.install(venv / "lib/python3.12/site-packages", name)
    env = env | {"PATH": stand_ins.programs(folder / "bin", **scripts), "PYTHON": "python"}
    script, *arguments = command.split()
    done = subprocess.run(
        ["bash", toys.ROOT / "launch" / script, *arguments],
        env=env | {"PIB_VENV": venv, "LOG": log},
        capture_output=True,
        text=True,
    )
    return done, log.read_text().strip() if log.exists() else ""


@pytest.mark.parametrize(
    ("command", "machine", "installed", "env", "expected"),
    [
        ("run.sh", {}, [], {}, "/bin/python ."),
        ("test.sh", {}, [], {}, "/bin/python .[dev]"),
        ("test.sh --all", {}, [], {}, f"{FOR_COMPILING}/bin/python .[dev,oracles]"),
        ("test.sh --all", {}, TORCH, {}, f"{FOR_COMPILING}/bin/python .[dev,oracles]"),
        ("run.sh speed --target=h100", {}, [], {}, "/bin/python .[cuda12]"),
        ("run.sh speed --target h100", {}, TORCH, {}, "/bin/python .[cuda13]"),
        ("run.sh", CARD, [], {}, "/bin/python .[cuda12]"),
        ("run.sh prepare vtab", CLUSTER, [], {}, "/bin/python .[tfds,cuda12]"),
        ("run.sh", {"sinfo": "echo '(null)'"}, [], {}, "/bin/python ."),
        ("run.sh", CLUSTER, [], {"PIB_ACCELERATOR": "cpu"}, "/bin/python ."),
        ("run.sh", CARD, [], {"PIB_ACCELERATOR": "cuda13"}, "/bin/python .[cuda13]"),
        ("run.sh", {}, [], {"PIB_ACCELERATOR": "tpu"}, "/bin/python .[tpu]"),
        ("run.sh", {}, [], {"PIB_EXTRAS": "cuda12"}, "/bin/python .[cuda12]"),
        ("run.sh", CARD, [], {"PIB_EXTRAS": "cuda13,tfds"}, "/bin/python .[cuda13,tfds]"),
        ("run.sh speed --peer", CARD, [], {}, "/bin/python .[peer,cuda13]"),
        ("run.sh speed --peer", CARD, CUDA12, {}, "/cuda13/bin/python .[peer,cuda13]"),
        ("run.sh speed --peer", CARD, ["torch", *CUDA12], {}, "/bin/python .[peer,cuda12]"),
        ("run.sh", CARD, TORCH, {}, "/bin/python .[cuda13]"),
    ],
)
def test_what_is_installed_and_where(tmp_path, command, machine, installed, env, expected):
    done, log = launch(tmp_path, command, machine, installed, env)
    assert (done.returncode, log) == (0, expected), done.stderr


@pytest.mark.parametrize(
    ("command", "installed", "accelerator", "message"),
    [
        ("run.sh", [], "cuda", "takes cuda12, cuda13, tpu or cpu"),
        ("run.sh speed --peer", [], "cuda12", "PyTorch brings CUDA 13"),
        ("run.sh", CUDA12, "cuda13", "holds cuda12"),
        ("run.sh", TORCH, "cuda12", "holds cuda13"),
    ],
)
def test_a_bad_choice_installs_nothing(tmp_path, command, installed, accelerator, message):
    done, log = launch(tmp_path, command, CARD, installed, {"PIB_ACCELERATOR": accelerator})
    assert (done.returncode, log) == (2, "") and message in done.stderr


@pytest.mark.parametrize("name", ["cuda12", "cuda13", "tpu"])
def test_each_accelerators_extra_is_one_that_jax_has(name):
    project = tomllib.loads((toys.ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    (wanted,) = map(Requirement, project["optional-dependencies"][name])
    assert (wanted.name, wanted.extras) == ("jax", {name})
    assert Requirement(f"jax{wanted.specifier}") in map(Requirement, project["dependencies"])
    assert name in importlib.metadata.metadata("jax").get_all("Provides-Extra")


def test_all_tests_get_the_runtime_that_the_exported_page_asks_for(tmp_path):
    launch(tmp_path, "test.sh --all", {}, [], {})
    assert (tmp_path / "log.npm").read_text().strip() == WEB_RUNTIME
