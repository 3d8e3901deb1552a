"""What a suite asks of Slurm, and how it submits its jobs and waits for them.

With `suite.executor=slurm`, each task and method is an array job. A job gets `train.devices` GPUs,
or one. By default it has 8 cores and 24 GB for each GPU, and four times `data.cache_mb` more, which
makes 32 GB for one GPU. That memory is a guess. A default is dropped if `suite.slurm` has a rival
option, such as `gres`, `cpus_per_gpu` or `mem_per_cpu`.

The command builds any missing data before it submits, so no job downloads. Jobs that ask for GPUs
are not submitted if the installed JAX is for CPUs only, unless `setup` or `srun_args` may change
that. The command may itself run in a job: its `SLURM_*` and `SRUN_*` variables are not passed on,
apart from those that locate the cluster. If Slurm cancels the jobs, it writes the tables and exits
with status 1.
"""

import logging
import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pib_jax.data.loading.cache import BASE_BYTES
from pib_jax.engine import gpus
from pib_jax.errors import RunError, UserError, unknown_choice

logger = logging.getLogger(__name__)

_TIMEOUTS = 50  # How often a job may run out of time and be requeued.
_POLL_SECONDS = 30
_CPUS_PER_GPU, _MB_PER_GPU = 8, 24 * 1024
_GPU_OPTIONS = ("gpus_per_node", "gpus_per_task", "gpus", "num_gpus", "gres")
# Slurm refuses a default of ours together with another way to ask for the same thing.
_RIVALS = {
    "gpus_per_node": _GPU_OPTIONS,
    "cpus_per_task": ("cpus_per_gpu",),
    "mem": ("mem_per_cpu", "mem_per_gpu"),
}
# These are the site's or the user's own settings, and describe no job.
_KEPT_VARIABLES = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SBATCH_")


def options(settings: dict[str, Any]) -> dict[str, Any]:
    """submitit's parameters: `suite.slurm`, over defaults that grow with the GPUs."""
    import submitit

    known = submitit.SlurmExecutor._valid_parameters()
    known -= {"command", "folder", "map_count", "array_parallelism", "nodes", "ntasks_per_node"}
    given = {}
    for name, value in settings.get("suite.slurm", {}).items():
        if name not in known:
            raise unknown_choice("suite.slurm option", name, sorted(known))
        if name == "time" and not str(value).isdigit():
            raise UserError(f"suite.slurm takes time in whole minutes, not {value!r}.")
        if name == "additional_parameters" and not isinstance(value, dict):
            raise UserError(f"suite.slurm takes {name} as a JSON object, not {value!r}.")
        if name in ("setup", "teardown", "srun_args") and isinstance(value, str):
            value = [value]
        given[name] = int(value) if isinstance(value, str) and value.isdigit() else value
    devices = settings.get("train.devices", 0) or 1
    cache_mb = max(settings.get("data.cache_mb", 0), BASE_BYTES >> 20)
    cards = max(devices, gpus_per_job(given))
    defaults = {
        "job_name": "pib",
        "time": 240,
        "gpus_per_node": devices,
        "cpus_per_task": _CPUS_PER_GPU * cards,
        "mem": _MB_PER_GPU * cards + 4 * cache_mb,  # Each of four splits may fill a cache.
    }
    for name, rivals in _RIVALS.items():
        if _flags(given).keys() & set(rivals):
            del defaults[name]
    chosen = {name: value for name, value in (defaults | given).items() if value != 0}
    if 0 < (count := gpus_per_job(chosen)) < devices:
        raise UserError(f"train.devices is {devices}, but suite.slurm asks for {count} GPU(s).")
    return chosen


def _flags(chosen: dict[str, Any]) -> dict[str, Any]:
    """The options that reach sbatch. Of `gres`, only the part about GPUs is kept."""
    more = chosen.get("additional_parameters", {})
    flags = chosen | {name.replace("-", "_"): value for name, value in more.items()}
    if found := re.search(r"(?:^|,)(gpu[^,]*)", str(flags.pop("gres", ""))):
        flags["gres"] = found[1]
    return flags


def gpus_per_job(chosen: dict[str, Any]) -> int:
    """From any of `2`, `a100:2`, `gpu:a100:2` and `gpu`."""
    flags = _flags(chosen)
    counts = (str(flags[name]).rpartition(":")[2] for name in _GPU_OPTIONS if name in flags)
    return max((int(count) if count.isdigit() else 1 for count in counts), default=0)


def check(chosen: dict[str, Any]) -> None:
    """Refuses, before anything is submitted, what would fail in every job."""
    if not all(map(shutil.which, ("sbatch", "srun", "squeue"))):
        raise UserError(
            "suite.executor=slurm needs sbatch, srun and squeue. Run this on a login node."
        )
    # These two can give the jobs other packages than ours, so each job must check for itself.
    if not gpus_per_job(chosen) or chosen.keys() & {"setup", "srun_args"}:
        return
    if gpus.cpu_chosen():
        logger.warning("The jobs inherit JAX_PLATFORMS=cpu, so they will leave their GPUs idle.")
    elif not gpus.has_plugin():
        raise UserError(
            f"The jobs ask for GPUs, but the installed JAX is for CPUs only. {gpus.INSTALL} "
            "For jobs without GPUs, add gpus_per_node=0 to suite.slurm."
        )


def submit(
    tasks: Sequence[Callable[[], None]], logs: Path, at_once: int, chosen: dict[str, Any]
) -> list[Any]:
    """As one array. If this process is itself a job, they inherit none of its resources."""
    import submitit

    cluster = submitit.SlurmExecutor(logs, max_num_timeout=_TIMEOUTS)
    if cores := _flags(chosen).get("cpus_per_task"):  # In some versions, srun does not inherit it.
        chosen = chosen | {"srun_args": [f"--cpus-per-task={cores}", *chosen.get("srun_args", ())]}
    cluster.update_parameters(array_parallelism=at_once, **chosen)
    kept = {name: value for name, value in os.environ.items() if name.startswith(_KEPT_VARIABLES)}
    try:
        with submitit.helpers.clean_env(extra_names=("CUDA_VISIBLE_DEVICES",)):
            os.environ.update(kept)
            return list(cluster.submit_array(tasks))
    except submitit.core.utils.FailedJobError as error:
        raise RunError(f"Slurm refused the jobs. Check suite.slurm. {error}") from None


def wait(jobs: list[Any], chosen: dict[str, Any]) -> None:
    """Returns once every job has either left a result or left the queue.

    submitit's own wait never ends for a job that pre-emption cancelled, since it expects a
    requeue; nor for any killed job on a cluster without accounting.
    """
    array, absent, asked = jobs[0].job_id.partition("_")[0], 0, time.monotonic()
    while absent < 2:  # Twice in a row, in case a requeue fell between its two states.
        if all(job.paths.result_pickle.exists() for job in jobs):
            return
        if time.monotonic() - asked >= _POLL_SECONDS:
            absent = 0 if _may_be_queued(array, chosen) else absent + 1
            asked = time.monotonic()
        time.sleep(min(1, _POLL_SECONDS))


def _may_be_queued(array: str, chosen: dict[str, Any]) -> bool:
    """A controller that does not answer may still hold the jobs."""
    command = ["squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%F"]
    if clusters := _flags(chosen).get("clusters"):
        command.append(f"--clusters={clusters}")
    unfiltered = {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
    reply = subprocess.run(command, env=unfiltered, capture_output=True, text=True, check=False)
    return reply.returncode != 0 or array in reply.stdout.split()
