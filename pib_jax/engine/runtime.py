"""The process itself. The command line changes its settings; the library never does."""

import contextlib
import functools
import os
import re
import signal
import sys
import warnings
from pathlib import Path
from typing import Any

from pib_jax.errors import UserError
from pib_jax.storage import cache_dir

_TRITON = "xla_gpu_enable_triton_gemm"
_DAMAGED_ENTRY = re.compile(r"Error reading persistent compilation cache entry for '(\w+)")


def restart_with_huge_pages() -> None:
    """Replaces this process with one whose allocator asks Linux for 2 MB pages.

    On a CPU, XLA maps a step's working memory anew at every step, and faulting it in 4 kB at a
    time takes about a sixth of the step. glibc reads the switch only when a process starts, and
    `GLIBC_TUNABLES=glibc.malloc.hugetlb=0` prevents the restart. Having glibc keep freed memory
    gains as much, but its heap then grows to eight copies of a step's memory.
    """
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    started_as = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
    ours = started_as[-2:] == ["-m", "pib_jax.main"] or Path(started_as[-1]).name == "pib"
    if ours and "hugetlb" not in tunables:
        with contextlib.suppress(OSError):
            if "[madvise]" in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text():
                wanted = f"{tunables}:glibc.malloc.hugetlb=1".lstrip(":")
                arguments = [sys.executable, *sys.orig_argv[1:]]
                # Ctrl-C waits until the new process has a handler for it.
                signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
                os.execve(sys.executable, arguments, {**os.environ, "GLIBC_TUNABLES": wanted})


@functools.cache
def cpu_info() -> dict[str, str]:
    with contextlib.suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
        pairs = (line.partition(":") for line in first.splitlines())
        return {name.strip(): value.strip() for name, _, value in pairs}
    return {}


def _best_options() -> dict[str, Any]:
    """XLA's options that suit this machine, where they differ from its defaults."""
    # cuBLAS adds biases, GELU and the residual within a product, which the step is shaped for.
    # XLA's own products (Triton's) would also be timed one by one in every first compilation.
    options: dict[str, Any] = {_TRITON: False}
    # Products that share an operand would be joined, at the price of copying the other operands.
    options["xla_gpu_dot_merger_threshold_mb"] = 0
    # A product of a slice would be wrapped in a fusion, where no forecast can see its arithmetic.
    options["xla_gpu_enable_dynamic_slice_fusion"] = False
    features = cpu_info().get("flags", "").split()
    if "avx2" in features and "avx512f" not in features:  # YNNPACK's sums are slower there.
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    if "avx512_bf16" in features:  # These lose no clock speed to the widest vectors.
        options["xla_cpu_prefer_vector_width"] = 512
    return options


def compiler_options() -> dict[str, Any]:
    """For a step, so that the Python calls get the same one as `pib`. `XLA_FLAGS` overrules."""
    flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in _best_options().items() if name not in flags}


def set_xla_flags() -> None:
    """The same options for all that this process and its children compile, on every host."""
    for name, value in _best_options().items():
        _add_xla_flag(name, str(value).lower())


def triton_is_off() -> bool:
    """Whether every matrix product of a step on an NVIDIA card goes to cuBLAS."""
    import jax

    by_option = _TRITON in compiler_options() and jax.process_count() == 1
    return by_option or f"--{_TRITON}=false" in os.environ.get("XLA_FLAGS", "").split()


def _add_xla_flag(name: str, value: str) -> None:
    """Unless the user has set it."""
    if name not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{flags} --{name}={value}".strip()


def prepare_process(
    deterministic: bool = False, cpu_only: bool = False, cache: bool = True
) -> None:
    """Call before JAX first touches a device."""
    if deterministic:
        _add_xla_flag("xla_gpu_deterministic_ops", "true")
    set_xla_flags()
    import jax

    if cpu_only:  # Leaves the GPUs to the processes that this one starts.
        jax.config.update("jax_platforms", "cpu")
    if cache and not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_dir("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        warnings.showwarning = functools.partial(_heal_cache, warnings.showwarning)


def _heal_cache(show: Any, message: Warning | str, *details: Any) -> None:
    """JAX warns of a damaged entry and compiles again, but never overwrites a file.

    Its warning names only the function, so every entry for that name goes.
    """
    if not (damaged := _DAMAGED_ENTRY.match(str(message))):
        return show(message, *details)
    for entry in cache_dir("compiled").glob(f"{damaged[1]}-*"):
        with contextlib.suppress(OSError):
            entry.unlink()


def keep_autotuning_private() -> None:
    """For one of several workers. XLA's folder of autotuning results allows only one writer.

    The workers still share the compiled programs, which hold the kernels that autotuning chose.
    """
    import jax

    if "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES" not in os.environ:
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


def join_hosts(coordinator: str, processes: int, process_id: int) -> None:
    """Joins the other processes of a run. Nothing is detected from the environment."""
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdigit()):
        raise UserError(f"--coordinator takes HOST:PORT, not {coordinator!r}.")
    if not 0 <= process_id < processes:
        raise UserError(f"--process_id must be from 0 to {processes - 1}, not {process_id}.")
    import jax

    # Only process 0 fills the cache, and a collective that it loads from there never meets the
    # others' freshly compiled one (seen on CPUs with jax 0.12.1).
    jax.config.update("jax_enable_compilation_cache", False)
    # That service would take SIGTERM away from the training loop, which saves and stops on it.
    jax.config.update("jax_enable_preemption_service", False)
    on_loopback = host in ("localhost", "127.0.0.1", "[::1]")
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator if on_loopback else None,
    )


def peak_host_memory_mb() -> int:
    if sys.platform == "win32":  # It has no `resource` module.
        import psutil

        return int(psutil.Process().memory_info().peak_wset) >> 20
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak >> (20 if sys.platform == "darwin" else 10)
