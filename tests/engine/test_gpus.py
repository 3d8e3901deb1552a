"""A job that asked for a GPU and got none stops, and never trains on its CPUs."""

import logging
from unittest.mock import Mock

import jax
import pytest
import stand_ins
import toys
from toys import finish, flags, launch

import pib_jax
from pib_jax.engine import gpus
from pib_jax.errors import UserError
from pib_jax.main import main

pytestmark = pytest.mark.skipif(gpus.has_plugin(), reason="needs a JAX that is for CPUs only")

ONE_RUN = {"suite.methods": "vpt", "suite.seeds": 0, "suite.learning_rates": 0.03}


@pytest.fixture
def undecided(monkeypatch):
    """As if the user had not set JAX_PLATFORMS. JAX has started, so it keeps its CPUs."""
    jax.devices()
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    jax.config.update("jax_platforms", None)
    yield
    jax.config.update("jax_platforms", "cpu")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SLURM_GPUS_ON_NODE", "4"),
        ("SLURM_GPUS_PER_NODE", "a100:1"),
        ("SLURM_GPUS_PER_TASK", "1"),
        ("SLURM_JOB_GPUS", "0"),  # This one lists the cards' numbers.
        ("SLURM_STEP_GPUS", "0,1"),
    ],
)
def test_train_stops_in_an_allocation_with_gpus(
    undecided, toy_settings, tmp_path, monkeypatch, refused, name, value
):
    monkeypatch.setenv(name, value)
    message = refused(*flags(toy_settings, tmp_path / "run"))
    assert "for CPUs only" in message and '".[cuda12]"' in message and "PLATFORMS=cpu" in message
    assert not (tmp_path / "run").exists()


def test_train_stops_in_a_pbs_job_with_cards(
    undecided, toy_settings, tmp_path, monkeypatch, refused
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    gpus.require_if_asked()  # On a workstation, that variable may be for other programs.
    monkeypatch.setenv("PBS_JOBID", "7.server")
    assert "for CPUs only" in refused(*flags(toy_settings, tmp_path / "run"))


def test_a_gpu_job_says_that_it_will_download(toy_settings, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "4")
    monkeypatch.setattr("pib_jax.pipeline.run.train", Mock(side_effect=UserError("Far enough.")))
    assert main(["--config=vtab:dtd", f"--workdir={tmp_path}"]) == 2
    warnings = capsys.readouterr().err
    assert "idle during a download" in warnings and "pib prepare vtab/dtd" in warnings


def test_a_host_stops_without_waiting_for_the_others(toy_settings, tmp_path):
    hosts = ["--coordinator=127.0.0.1:1", "--processes=2", "--process_id=1"]
    env = {"JAX_PLATFORMS": "", "SLURM_GPUS_ON_NODE": "4"}
    _, errors = finish(launch([*flags(toy_settings, tmp_path), *hosts], env=env), 2)
    assert "for CPUs only" in errors


def test_fit_and_suites_stop_too(undecided, toy_settings, tmp_path, monkeypatch, refused):
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "1")
    with pytest.raises(UserError, match="for CPUs only"):
        pib_jax.fit(toy_settings["data.source"], workdir=tmp_path / "run")
    for more in ({}, {"suite.jobs": 2}, {"suite.executor": "local"}):
        assert "for CPUs only" in refused("suite", *flags(toy_settings | more, tmp_path / "suite"))
    assert not list(tmp_path.iterdir())


def test_an_allocation_without_gpus_trains(undecided, toy_settings, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "NoDevFiles")
    monkeypatch.setattr(gpus, "has_plugin", lambda: True)
    assert main(flags(toy_settings, tmp_path)) == 0


def test_choosing_the_cpus_is_respected(toy_settings, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "4")  # The tests run under JAX_PLATFORMS=cpu.
    assert main(flags(toy_settings, tmp_path / "run")) == 0
    assert "JAX_PLATFORMS=cpu keeps it on its CPUs" in capsys.readouterr().err
    assert main(["suite", *flags(toy_settings | ONE_RUN, tmp_path / "suite")]) == 0


def test_a_working_gpu_passes_and_jaxs_messages_are_kept(undecided, monkeypatch, caplog):
    def start():
        logging.getLogger("jax._src.xla_bridge").warning("An experimental platform.")
        return "gpu"

    monkeypatch.setattr(jax, "default_backend", start)
    gpus.require_if_asked(True)
    assert caplog.messages == ["An experimental platform."]


@pytest.mark.parametrize("platforms", ["cuda", "cuda,cpu"])
def test_naming_cuda_is_asking_for_it(toy_settings, tmp_path, platforms):
    _, errors = finish(launch(flags(toy_settings, tmp_path), env={"JAX_PLATFORMS": platforms}), 2)
    assert "for CPUs only" in errors and "Traceback" not in errors


def test_a_failed_version_check_is_named_in_one_line(toy_settings, tmp_path):
    path = stand_ins.programs(tmp_path / "bin", nvidia_smi="echo GPU-1234")
    env = stand_ins.broken_cuda(tmp_path / "site") | {"PATH": path}
    _, errors = finish(launch(flags(toy_settings, tmp_path / "run"), env=env), 2)
    (line,) = errors.splitlines()
    assert "CUDA did not start (Outdated cuDNN installation found. Version" in line
    assert not (tmp_path / "run").exists()


@pytest.mark.heavy
def test_the_plugin_without_a_card_costs_one_line(toy_settings, tmp_path):
    path = stand_ins.programs(tmp_path / "bin", nvidia_smi="exit 9")
    env = stand_ins.broken_cuda(tmp_path / "site") | {"PATH": path}
    _, errors = finish(launch(flags(toy_settings, tmp_path / "run"), env=env), 0)
    assert "Running on the CPUs, since CUDA did not start" in errors and "Traceback" not in errors


def test_two_cudnns_in_one_environment_are_named(undecided, tmp_path, monkeypatch, caplog):
    for name in ("jax_cuda12_plugin", "nvidia_cudnn_cu12", "nvidia_cudnn_cu13"):
        stand_ins.install(tmp_path, name, "[jax_plugins]\nxla_cuda12 = unused\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match="no card is visible"):
        gpus.require_if_asked(True)
    assert '".[cuda13,peer]"' in caplog.text


@pytest.mark.parametrize("executor", ["here", "local"])
@pytest.mark.heavy
def test_workers_get_their_own_cards_and_stop_without_them(toy_settings, tmp_path, executor):
    env = stand_ins.broken_cuda(tmp_path / "site") | {"CUDA_VISIBLE_DEVICES": "4,5,6,7,8"}
    settings = toy_settings | ONE_RUN | {"suite.executor": executor, "train.devices": 2}
    process = toys.launch(["suite", *flags(settings, tmp_path / "suite")], devices=2, env=env)
    _, errors = finish(process, 1)
    assert "CUDA did not start (Outdated cuDNN" in errors and "Traceback" not in errors
    assert not list(tmp_path.glob("suite/runs/*/*/*/config.json"))
    # "none" says that neither would write XLA's autotuning folder.
    assert sorted((tmp_path / "site/seen.txt").read_text().splitlines()) == ["4,5 none", "6,7 none"]
