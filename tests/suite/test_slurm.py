"""Suites and runs under Slurm, whose programs are shell scripts here. submitit is the real one."""

import os
import re
import shlex
import signal
import socket
import subprocess
import time

import pytest
import stand_ins
import toys
from data import miniatures

from pib_jax.data.benchmarks import download
from pib_jax.engine import gpus
from pib_jax.errors import UserError
from pib_jax.main import main
from pib_jax.suite import slurm
from pib_jax.suite.folder import SuiteFolder
from pib_jax.suite.worker import Worker

ON_SLURM = {
    "suite.executor": "slurm",
    "suite.methods": "vpt",
    "suite.seeds": 0,
    "suite.learning_rates": 0.03,
}
SBATCH = 'cd "$(dirname "$0")"; cp "$1" script; env > env; {run}; echo Submitted batch job 77'
RUN_THE_JOB = {
    "run": "echo 77 > queue; { (SLURM_JOB_ID=77 bash script; : > queue) > log 2>&1 & }",
    "squeue": 'cat "$(dirname "$0")/queue"',
}
SRUN = 'while [[ $1 != *python* ]]; do shift; done; exec "$@"'
cpu_jax = pytest.mark.skipif(gpus.has_plugin(), reason="needs a JAX that is for CPUs only")


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Sets up a Slurm and returns its folder. By default it loses every job, as if cancelled."""

    def start(run="true", squeue="true"):
        scripts = {"sbatch": SBATCH.format(run=run), "srun": SRUN, "squeue": squeue}
        scripts["sacct"] = "printf 'JobID|State|NodeList\\n77|PREEMPTED|node\\n'"
        monkeypatch.setenv("PATH", stand_ins.programs(tmp_path / "bin", **scripts))
        return tmp_path / "bin"

    monkeypatch.setattr(slurm, "_POLL_SECONDS", 0.1)
    monkeypatch.setenv("PYTHONPATH", str(toys.ROOT))
    return start


def suite(settings, folder):
    return ["suite", *toys.flags(ON_SLURM | settings, folder / "suite")]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"gpus_per_node": 1, "cpus_per_task": 8, "mem": 32768}),
        ({"train.devices": 4}, {"gpus_per_node": 4, "cpus_per_task": 32, "mem": 106496}),
        (
            {"suite.slurm": {"gpus_per_node": "4"}},
            {"gpus_per_node": 4, "cpus_per_task": 32, "mem": 106496},
        ),
        ({"data.cache_mb": 10240}, {"gpus_per_node": 1, "cpus_per_task": 8, "mem": 65536}),
        ({"suite.slurm": {"mem": "0", "gpus_per_node": "0"}}, {"cpus_per_task": 8}),
        (
            {"suite.slurm": {"mem_per_cpu": "4G", "gres": "gpu:a100:1"}},
            {"mem_per_cpu": "4G", "gres": "gpu:a100:1", "cpus_per_task": 8},
        ),
        (
            {"suite.slurm": {"mem": "9G", "gres": "scratch:50"}},
            {"mem": "9G", "gres": "scratch:50", "gpus_per_node": 1, "cpus_per_task": 8},
        ),
        (
            {"suite.slurm": {"additional_parameters": (more := {"mem-per-gpu": "9G", "gpus": 1})}},
            {"additional_parameters": more, "cpus_per_task": 8},
        ),
    ],
)
def test_the_request_follows_the_settings(settings, expected):
    assert slurm.options(settings) == {"job_name": "pib", "time": 240} | expected


@cpu_jax
def test_gpu_jobs_are_not_submitted_with_a_cpu_jax(
    cluster, toy_settings, tmp_path, monkeypatch, refused
):
    folder = cluster()
    monkeypatch.delenv("JAX_PLATFORMS")
    message = refused(*suite(toy_settings, tmp_path))
    assert "for CPUs only" in message and "gpus_per_node=0" in message
    assert not (folder / "script").exists() and not (tmp_path / "suite").exists()


def test_a_machine_without_slurm_is_refused(toy_settings, tmp_path, monkeypatch, refused):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "login node" in refused(*suite(toy_settings, tmp_path))


@cpu_jax
def test_a_job_that_finds_no_gpu_stops_and_the_suite_says_why(
    cluster, toy_settings, tmp_path, monkeypatch, capsys
):
    cluster(**RUN_THE_JOB)
    monkeypatch.delenv("JAX_PLATFORMS")
    assert main(suite(toy_settings | {"suite.slurm": "setup=true"}, tmp_path)) == 1
    assert "seed 0: This job should have a GPU, but the installed" in capsys.readouterr().err
    assert not list(tmp_path.glob("suite/runs/*/*/*/config.json"))


@pytest.mark.heavy
def test_a_job_asks_for_memory_and_inherits_no_allocation(
    cluster, toy_settings, tmp_path, monkeypatch, capsys
):
    folder = cluster(**RUN_THE_JOB)
    outer = {"SLURM_MEM_PER_CPU": "1", "SLURM_CPU_BIND": "0x1", "CUDA_VISIBLE_DEVICES": "3"}
    own = {"SLURM_CONF": "/site/slurm.conf", "SBATCH_ACCOUNT": "lab"}
    for name, value in (outer | own).items():
        monkeypatch.setenv(name, value)
    assert main(suite(toy_settings, tmp_path)) == 0
    assert "leave their GPUs idle" in capsys.readouterr().err  # Under JAX_PLATFORMS=cpu.
    assert "#SBATCH --mem=32768\n" in (script := (folder / "script").read_text())
    assert re.search(r"^srun .* --cpus-per-task=8 ", script, re.M)
    names = {line.partition("=")[0] for line in (folder / "env").read_text().splitlines()}
    assert names & (outer | own).keys() == own.keys()
    assert (outer | own).items() <= os.environ.items()


def test_the_wait_ends_when_a_cancelled_job_has_left_the_queue(
    cluster, toy_settings, tmp_path, monkeypatch, capsys
):
    # Queued; no answer, twice; missed during a requeue; queued; and then gone.
    squeue = """cd "$(dirname "$0")"; echo "$* $SQUEUE_STATES" >> calls
        case $(wc -l < calls) in 1 | 5) echo 77;; 2 | 3) exit 1;; *) echo 177;; esac"""
    folder = cluster(squeue=squeue)
    monkeypatch.setenv("SQUEUE_STATES", "RUNNING")
    elsewhere = {"suite.slurm": '{"additional_parameters": {"clusters": "far"}}'}
    assert main(suite(toy_settings | elsewhere, tmp_path)) == 1
    assert "Job 77 was cancelled or killed" in capsys.readouterr().err
    calls = (folder / "calls").read_text().splitlines()
    assert len(calls) == 7 and calls[0].endswith("--clusters=far ")


def test_a_refusal_by_slurm_is_passed_on(cluster, toy_settings, tmp_path, capsys):
    cluster("echo Invalid partition >&2; exit 1")
    assert main(suite(toy_settings, tmp_path)) == 1
    assert "Slurm refused the jobs" in (errors := capsys.readouterr().err)
    assert "Invalid partition" in errors


def test_data_is_fetched_before_submitting_and_never_by_a_job(
    cluster, toy_settings, tmp_path, monkeypatch, capsys
):
    folder, root, built = cluster(), tmp_path / "root", []
    root.mkdir()

    def build(name, target, source, manual_dir=None):
        built.append((source, (folder / "script").exists()))
        if source != "hta/dtd":
            raise UserError("The link is dead.")
        miniatures.write("dtd", target)

    monkeypatch.setattr(download, "build", build)
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "1")
    tasks = {"suite.tasks": "hta/food101,hta/dtd", "data.root": root, "suite.seeds": "0,1"}
    assert main(suite(toy_settings | tasks, tmp_path)) == 1
    assert built == [("hta/food101", False), ("hta/dtd", False)]
    errors = capsys.readouterr().err
    assert "Submitted 1 job(s)" in errors and "seed 0: The link is dead." in errors
    assert "GPUs will be idle during a download. hta/dtd is not in" in errors

    (root / "dtd").rename(tmp_path / "out of the node's sight")
    stored = SuiteFolder(tmp_path / "suite")
    Worker(stored, plan := stored.plan(), downloads=False).work(cells := plan.cells(["hta/dtd"]))
    message = stored.failure(stored.finals(plan, cells[0])[0])["message"]
    assert "pib prepare hta/dtd" in message and "Every node" in message and len(built) == 2


def test_the_script_counts_its_processes_without_slurm_ntasks(tmp_path):
    srun = 'shift; for n in 0 1; do SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=$n "$@"; done'
    path = stand_ins.programs(tmp_path / "slurm", srun=srun, scontrol="printf 'a1\\na2\\n'")
    job = {"SLURM_JOB_ID": "10005", "SLURM_JOB_NODELIST": "a[1-2]", "SLURM_SUBMIT_DIR": tmp_path}
    command = ["bash", toys.ROOT / "launch/slurm.sh", "--workdir=my $(run)"]

    def run():
        return subprocess.run(command, env=job | {"PATH": path}, capture_output=True, text=True)

    assert (failed := run()).returncode == 2 and "launch/run.sh" in failed.stderr
    stand_ins.programs(tmp_path / ".venv/bin", python='printf "%q " "$@"; echo')
    common = ["-m", "pib_jax.main", "train", "--workdir=my $(run)", "--coordinator=a1:20005"]
    assert [shlex.split(line) for line in run().stdout.splitlines()] == [
        [*common, "--processes=2", f"--process_id={number}"] for number in (0, 1)
    ]
    stand_ins.programs(tmp_path / ".venv/bin", python='echo "$SRUN_CPUS_PER_TASK"')
    job["SLURM_CPUS_PER_TASK"] = "12"
    assert run().stdout.split() == ["12", "12"]


def test_sigterm_ends_a_run_across_hosts(toy_settings, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        hosts = [f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--processes=2"]
    command = toys.flags(toy_settings | {"train.epochs": 100_000, "train.devices": 0}, tmp_path)
    processes = [toys.launch([*command, *hosts, f"--process_id={n}"]) for n in (0, 1)]
    try:
        deadline = time.monotonic() + 240
        while not (tmp_path / "config.json").exists():
            assert time.monotonic() < deadline and all(p.poll() is None for p in processes)
            time.sleep(0.05)
        for process in processes:
            process.terminate()
        assert [process.wait(20) for process in processes] == [-signal.SIGTERM] * 2
    finally:
        for process in processes:
            process.kill()
            process.communicate()
