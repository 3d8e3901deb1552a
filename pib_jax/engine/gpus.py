"""Which GPUs this process was given, and the check that JAX can really use them.

When CUDA is missing or fails to start, JAX goes on with the CPUs, even under
`JAX_PLATFORMS=cuda,cpu`. On a cluster, that would waste a GPU job's hours unnoticed.
"""

import contextlib
import importlib.metadata
import importlib.util
import logging
import os
import shutil
import subprocess
from collections.abc import Iterator

from pib_jax.errors import UserError

logger = logging.getLogger(__name__)

INSTALL = (
    'In the checkout, run `pip install ".[cuda12]"` (or cuda13), or '
    "`PIB_ACCELERATOR=cuda12 launch/run.sh --version`."
)
_OR_CPU = "To train on the CPUs, set JAX_PLATFORMS=cpu."
# Which of these Slurm sets depends on its version and on how the job asked.
_SLURM_COUNTS = ("SLURM_GPUS_ON_NODE", "SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK")
_SLURM_LISTS = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS")


def cpu_chosen() -> bool:
    return os.environ.get("JAX_PLATFORMS", "").partition(",")[0] == "cpu"


def has_plugin() -> bool:
    """Whether JAX's support for GPUs is installed, found in the two ways that JAX looks for it."""
    named = importlib.metadata.entry_points(group="jax_plugins")
    return bool(named or importlib.util.find_spec("jax_plugins"))


def visible_gpus() -> list[str]:
    """Those that JAX should be able to use. Found without JAX, which would take their memory."""
    if cpu_chosen() or not has_plugin():
        return []
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return _named_gpus()
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    return [name for name in listed.split() if name.startswith("GPU-")]


def _named_gpus() -> list[str]:
    none = ("", "-1", "NoDevFiles")  # The last is Slurm's, in a job without GPUs.
    named = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(" ", "").split(",")
    return [name for name in named if name not in none]


def _other_scheduler_gave_gpus() -> bool:
    """PBS, LSF and Grid Engine tell a job its cards only through CUDA's own variable."""
    return any(map(os.getenv, ("PBS_JOBID", "LSB_JOBID", "SGE_TASK_ID"))) and bool(_named_gpus())


def slurm_gave_gpus() -> bool:
    counts = (os.environ.get(name, "").rpartition(":")[2] for name in _SLURM_COUNTS)  # TYPE:COUNT
    return any(count not in ("", "0") for count in counts) or any(map(os.getenv, _SLURM_LISTS))


def require_plugin_in_allocation() -> None:
    """The part of `require_if_asked` that needs no JAX, and so can precede other processes."""
    if slurm_gave_gpus() and not cpu_chosen() and not has_plugin():
        raise _not_installed()


def require_if_asked(asked: bool = False) -> None:
    """Stops a process that should have a GPU and would train on its CPUs.

    `asked` is for a caller that knows, and otherwise the environment tells. This starts JAX's
    backends, so call it after `runtime.prepare_process` and `runtime.join_hosts`.
    """
    import jax

    first = (jax.config.values["jax_platforms"] or "").partition(",")[0]
    named = first in ("cuda", "rocm", "gpu")
    given = slurm_gave_gpus() or _other_scheduler_gave_gpus()
    wanted = named or (not first and (asked or given or visible_gpus()))
    if not wanted and (first or not has_plugin()):
        if first == "cpu" and given:  # sbatch passes on the login shell's variables.
            logger.warning("This job has GPUs, but JAX_PLATFORMS=cpu keeps it on its CPUs.")
        return
    if clash := _cuda_clash():
        logger.warning("%s", clash)
    with _held_back(logging.getLogger("jax._src.xla_bridge")) as records:
        try:
            if jax.default_backend() != "cpu":
                return
            errors = [record.exc_info[1] for record in records if record.exc_info]
        except (RuntimeError, AssertionError) as error:  # The latter if it skipped every platform.
            errors = [*(record.exc_info[1] for record in records if record.exc_info), error]
        if not has_plugin():
            raise _not_installed()
        cause = " ".join(str(errors[0]).split())[:300].rstrip(".") if errors else ""
        cause = cause or "no card is visible"
        if not wanted:  # requirements.txt brings the plugin to machines without a card too.
            records.clear()
            logger.warning("Running on the CPUs, since CUDA did not start (%s).", cause)
            return
        raise UserError(
            f"This job should have a GPU, but CUDA did not start ({cause}). Check nvidia-smi and "
            f"CUDA_VISIBLE_DEVICES, and that LD_LIBRARY_PATH holds no other CUDA. {_OR_CPU}"
        )


def _not_installed() -> UserError:
    return UserError(
        f"This job should have a GPU, but the installed JAX is for CPUs only. {INSTALL} {_OR_CPU}"
    )


@contextlib.contextmanager
def _held_back(source: logging.Logger) -> Iterator[list[logging.LogRecord]]:
    """JAX logs a traceback when a plugin fails. It is shown only if the block raises no error."""
    records: list[logging.LogRecord] = []

    def hold(record: logging.LogRecord) -> bool:
        records.append(record)
        return False

    source.addFilter(hold)
    try:
        yield records
    finally:
        source.removeFilter(hold)
    for record in records:
        source.handle(record)


def _cuda_clash() -> str:
    names = ("jax-cuda12-plugin", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13")
    if not all(any(importlib.metadata.distributions(name=name)) for name in names):
        return ""
    return (
        "cuDNN for CUDA 12 and for CUDA 13 have overwritten each other in this environment; PyPI's "
        'PyTorch brings the latter. Make a new one, with ".[cuda12]" or with ".[cuda13,peer]".'
    )
