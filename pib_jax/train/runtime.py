"""Process-wide settings that the command line makes, and the library never does."""

import os

from pib_jax.errors import UserError
from pib_jax.storage import cache_dir


def prepare_process(deterministic: bool = False) -> None:
    """Call before JAX first touches a device."""
    if deterministic:
        os.environ["XLA_FLAGS"] = (
            f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_deterministic_ops=true"
        )
    import jax

    if not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", str(cache_dir("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def join_hosts(coordinator: str, processes: int, process_id: int) -> None:
    """Joins the other processes of a run. Nothing is detected from the environment."""
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdigit()):
        raise UserError(f"--coordinator takes HOST:PORT, not {coordinator!r}.")
    if not 0 <= process_id < processes:
        raise UserError(f"--process_id must be from 0 to {processes - 1}, not {process_id}.")
    import jax

    on_loopback = host in ("localhost", "127.0.0.1", "[::1]")
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator if on_loopback else None,
    )
