"""Where the trials run: in this process, in one process per GPU, or as submitit's jobs.

Importing submitit reconfigures logging, so that waits until it is needed.
"""

import dataclasses
import logging
import multiprocessing
import os
import platform
import re
import sys
import threading
from pathlib import Path
from typing import Any

from pib_jax.config.files import run_file
from pib_jax.data import decoder
from pib_jax.engine import gpus, runtime
from pib_jax.errors import UserError
from pib_jax.suite import slurm
from pib_jax.suite.folder import SuiteFolder
from pib_jax.suite.plan import Cell

logger = logging.getLogger(__name__)

_SLURM_JOBS = 16
_LOCAL_MINUTES = 30 * 24 * 60


@dataclasses.dataclass(frozen=True)
class Assignment:
    """All that another process needs in order to work on some cells."""

    workdir: Path
    cells: list[Cell]
    files: list[Path]  # The user's config and extensions, which may add methods.
    cards: tuple[str, ...] = ()  # Its own GPUs, where we share them out and Slurm does not.
    needs_gpu: bool = False

    def __call__(self, epochs_in_log: bool = True) -> None:
        if self.cards:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(self.cards)
        logging.getLogger("pib_jax").addHandler(logging.StreamHandler())
        logging.getLogger("pib_jax").setLevel(logging.INFO)
        logging.getLogger("pib_jax").propagate = False
        for package in ("pipeline", "train", "evaluation"):
            logging.getLogger(f"pib_jax.{package}").setLevel("INFO" if epochs_in_log else "WARNING")
        logger.info("Process %d is at work on %s.", os.getpid(), platform.node())
        sys.unraisablehook = _honour_exit
        decoder.allow_large_images()
        for file in self.files:
            run_file(file)
        folder = SuiteFolder(self.workdir)
        plan = folder.plan()
        runtime.prepare_process(plan.settings.get("train.deterministic", False))
        runtime.keep_autotuning_private()
        gpus.require_if_asked(self.needs_gpu)

        from submitit.core.utils import UncompletedJobError

        from pib_jax.suite.worker import Worker

        # That error says that Slurm's time is up, which is no fault of the trial.
        Worker(folder, plan, downloads=False).work(self.cells, stop_at=(UncompletedJobError,))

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


@dataclasses.dataclass(frozen=True)
class Executor:
    kind: str  # A value of `suite.executor`.
    jobs: int
    gpus: list[str]
    slurm: dict[str, Any]
    gpus_per_job: int = 0

    @classmethod
    def from_settings(cls, given: dict[str, Any]) -> "Executor":
        kind, jobs = given.get("suite.executor", "here"), given.get("suite.jobs", 0)
        if kind == "slurm":
            options = slurm.options(given)
            return cls(kind, jobs or _SLURM_JOBS, [], options, slurm.gpus_per_job(options))
        cards, each = gpus.visible_gpus(), given.get("train.devices", 0) or 1
        jobs = jobs or len(cards) // each or 1
        if cards and jobs * each > len(cards):
            raise UserError(
                f"{jobs} job(s) with {each} GPU(s) each need {jobs * each}, but there are "
                f"{len(cards)}. Lower suite.jobs or train.devices."
            )
        return cls(kind, jobs, cards, {}, each if cards else 0)

    @property
    def in_this_process(self) -> bool:
        return self.kind == "here" and self.jobs == 1

    def check(self) -> None:
        """Refuses what the workers could not do, before any of them starts."""
        if self.kind == "slurm":
            slurm.check(self.slurm)
        else:
            gpus.require_plugin_in_allocation()

    def run(self, assignment: Assignment) -> str:
        """Returns when every worker has ended, with what is known of one that ended early."""
        assignment = dataclasses.replace(assignment, needs_gpu=self.gpus_per_job > 0)
        if self.kind != "here":
            return self._submit(assignment)
        self._processes(assignment)
        return ""

    def _share(self, assignment: Assignment, number: int) -> Assignment:
        """With the GPUs of this machine that belong to one worker."""
        cards = self.gpus[number * self.gpus_per_job :][: self.gpus_per_job]
        return dataclasses.replace(assignment, cards=tuple(cards))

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
        if not self.gpus and hasattr(os, "sched_getaffinity"):
            cores = sorted(os.sched_getaffinity(0))
            os.sched_setaffinity(0, cores[number :: self.jobs] or cores)
        try:
            self._share(assignment, number)(epochs_in_log=False)
        except UserError as error:
            sys.exit(f"pib: {error}")

    def _submit(self, assignment: Assignment) -> str:
        import submitit

        logs = assignment.workdir / "jobs"
        if "%" in str(logs):
            raise UserError(f"Slurm reads the % in {logs} as a pattern. Choose another --workdir.")
        jobs: list[Any] = []
        try:
            if self.kind == "slurm":
                parts = [dataclasses.replace(assignment, cells=[c]) for c in assignment.cells]
                jobs = slurm.submit(parts, logs, self.jobs, self.slurm)
            else:
                machine = submitit.LocalExecutor(logs)
                machine.update_parameters(timeout_min=_LOCAL_MINUTES)
                for number in range(self.jobs):
                    jobs.append(machine.submit(self._share(assignment, number)))
            logger.info("Submitted %d job(s); their logs are in %s.", len(jobs), logs)
            if self.kind == "slurm":
                slurm.wait(jobs, self.slurm)
            else:
                for job in jobs:
                    job.wait()
        except KeyboardInterrupt:
            for job in jobs:
                job.cancel(check=False)
            raise
        return next(filter(None, map(_early_end, jobs)), "")


def _early_end(job: Any) -> str:
    """Why a job did not do its share, or nothing if it did."""
    if not job.paths.result_pickle.exists():
        return f"Job {job.job_id} was cancelled or killed; see {job.paths.stderr}."
    if not (error := job.exception()):
        return ""
    ours = re.search(r"^pib_jax\.errors\.UserError: (.*)", str(error), re.MULTILINE)
    return ours[1] if ours else f"Job {job.job_id} failed; see {job.paths.stderr}."
