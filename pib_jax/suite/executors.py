"""Where the trials run: in this process, in one process per GPU, or as submitit's jobs.

Importing submitit reconfigures logging, so that waits until it is needed.
"""

import dataclasses
import importlib.metadata
import logging
import multiprocessing
import os
import platform
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from pib_jax.config.files import run_file
from pib_jax.data import images
from pib_jax.errors import RunError, UserError, unknown_choice
from pib_jax.suite.folder import SuiteFolder
from pib_jax.suite.plan import Cell
from pib_jax.train import runtime

logger = logging.getLogger(__name__)

_SLURM_DEFAULTS = {"job_name": "pib", "time": 240, "cpus_per_task": 8, "gpus_per_node": 1}
_SLURM_JOBS = 16
_TIMEOUTS = 50  # How often a job may run out of time and be requeued.
_LOCAL_MINUTES = 30 * 24 * 60


@dataclasses.dataclass(frozen=True)
class Assignment:
    """All that another process needs in order to work on some cells."""

    workdir: Path
    cells: list[Cell]
    files: list[Path]  # The user's config and extensions, which may add methods.

    def __call__(self, epochs_in_log: bool = True) -> None:
        logging.getLogger("pib_jax").addHandler(logging.StreamHandler())
        logging.getLogger("pib_jax").setLevel(logging.INFO)
        logging.getLogger("pib_jax").propagate = False
        logging.getLogger("pib_jax.train").setLevel("INFO" if epochs_in_log else "WARNING")
        logger.info("Process %d is at work on %s.", os.getpid(), platform.node())
        sys.unraisablehook = _honour_exit
        images.allow_large_images()
        for file in self.files:
            run_file(file)
        folder = SuiteFolder(self.workdir)
        plan = folder.plan()
        runtime.prepare_process(plan.settings.get("train.deterministic", False))

        from submitit.core.utils import UncompletedJobError

        from pib_jax.suite.worker import Worker

        # That error says that Slurm's time is up, which is no fault of the trial.
        Worker(folder, plan).work(self.cells, stop_at=(UncompletedJobError,))

    def checkpoint(self) -> Any:
        """submitit calls this on pre-emption. The runs resume from their own checkpoints."""
        import submitit

        return submitit.helpers.DelayedSubmission(self)


def _honour_exit(unraisable: Any) -> None:
    """submitit exits from a signal handler, and Python drops an exit that lands in a `__del__`."""
    if isinstance(unraisable.exc_value, SystemExit):
        code = unraisable.exc_value.code
        os._exit(code if isinstance(code, int) else 1)
    sys.__unraisablehook__(unraisable)


def visible_gpus() -> list[str]:
    """Found without JAX, which would take memory on every one of them."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return []
    if not importlib.metadata.entry_points(group="jax_plugins"):
        return []
    if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in named.replace(" ", "").split(",") if name not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    return [name for name in listed.split() if name.startswith("GPU-")]


@dataclasses.dataclass(frozen=True)
class Executor:
    kind: str  # A value of `suite.executor`.
    jobs: int
    gpus: list[str]
    slurm: dict[str, Any]

    @classmethod
    def from_settings(cls, given: dict[str, Any]) -> "Executor":
        kind, jobs = given.get("suite.executor", "here"), given.get("suite.jobs", 0)
        if kind == "slurm":
            return cls(kind, jobs or _SLURM_JOBS, [], _slurm_options(given.get("suite.slurm", {})))
        gpus = visible_gpus() if given.get("train.devices", 0) <= 1 else []
        if gpus and jobs > len(gpus):
            raise UserError(f"suite.jobs is {jobs}, but there are {len(gpus)} GPUs, one per job.")
        return cls(kind, jobs or len(gpus) or 1, gpus, {})

    @property
    def in_this_process(self) -> bool:
        return self.kind == "here" and self.jobs == 1

    def check(self) -> None:
        if self.kind == "slurm" and not shutil.which("sbatch"):
            raise UserError("suite.executor=slurm needs sbatch. Run this on a login node.")

    def run(self, assignment: Assignment) -> None:
        """Returns when every worker has ended."""
        if self.kind == "here":
            self._processes(assignment)
        else:
            self._submit(assignment)

    def _processes(self, assignment: Assignment) -> None:
        context = multiprocessing.get_context("spawn")
        workers = [
            context.Process(target=self._work, args=(assignment, number), daemon=True)
            for number in range(self.jobs)
        ]
        for worker in workers:
            worker.start()
        try:
            for worker in workers:
                worker.join()
        finally:
            for worker in workers:
                worker.kill()

    def _work(self, assignment: Assignment, number: int) -> None:
        def follow_parent() -> None:
            if parent := multiprocessing.parent_process():
                parent.join()
                os._exit(1)

        threading.Thread(target=follow_parent, daemon=True).start()
        if self.gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = self.gpus[number]
        elif hasattr(os, "sched_getaffinity"):
            cores = sorted(os.sched_getaffinity(0))
            os.sched_setaffinity(0, cores[number :: self.jobs] or cores)
        assignment(epochs_in_log=False)

    def _submit(self, assignment: Assignment) -> None:
        import submitit

        logs = assignment.workdir / "jobs"
        if "%" in str(logs):
            raise UserError(f"Slurm reads the % in {logs} as a pattern. Choose another --workdir.")
        jobs: list[Any] = []
        try:
            if self.kind == "slurm":
                cluster = submitit.SlurmExecutor(logs, max_num_timeout=_TIMEOUTS)
                cluster.update_parameters(array_parallelism=self.jobs, **self.slurm)
                parts = [dataclasses.replace(assignment, cells=[c]) for c in assignment.cells]
                jobs = cluster.submit_array(parts)
            else:
                for number in range(self.jobs):
                    machine = submitit.LocalExecutor(logs)
                    card = [f"export CUDA_VISIBLE_DEVICES={gpu}" for gpu in self.gpus[number:][:1]]
                    machine.update_parameters(timeout_min=_LOCAL_MINUTES, setup=card)
                    jobs.append(machine.submit(assignment))
            logger.info("Submitted %d job(s); their logs are in %s.", len(jobs), logs)
            for job in jobs:
                job.wait()
        except submitit.core.utils.FailedJobError as error:
            raise RunError(f"Slurm refused the jobs. Check suite.slurm. {error}") from None
        except KeyboardInterrupt:
            for job in jobs:
                job.cancel(check=False)
            raise


def _slurm_options(given: dict[str, Any]) -> dict[str, Any]:
    import submitit

    known = submitit.SlurmExecutor._valid_parameters()
    known -= {"command", "folder", "map_count", "array_parallelism", "nodes", "ntasks_per_node"}
    options = dict(_SLURM_DEFAULTS)
    for name, value in given.items():
        if name not in known:
            raise unknown_choice("suite.slurm option", name, sorted(known))
        if name == "time" and not str(value).isdigit():
            raise UserError(f"suite.slurm takes time in whole minutes, not {value!r}.")
        if name in ("setup", "teardown", "srun_args") and isinstance(value, str):
            value = [value]
        options[name] = int(value) if isinstance(value, str) and value.isdigit() else value
    return {name: value for name, value in options.items() if value != 0}
