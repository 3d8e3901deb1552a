"""Stand-ins for what only a cluster has: its programs, and a CUDA plugin that fails to start."""

import os

import toys

PLUGIN = """
import os, pathlib

def initialize():
    import jax
    if jax.config.jax_platforms == "cpu":
        return
    caches = jax.config.jax_persistent_cache_enable_xla_caches
    with pathlib.Path(__file__).with_name("seen.txt").open("a") as file:
        print(os.environ.get("CUDA_VISIBLE_DEVICES"), caches, file=file)
    raise RuntimeError("Outdated cuDNN installation found.\\nVersion JAX was built against: 91002")
"""


def install(folder, name, entry_points=""):
    """The record by which Python knows that a package is installed."""
    (record := folder / f"{name}-1.0.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(entry_points)


def broken_cuda(folder):
    """The variables of a process in which JAX finds a plugin that fails its version check.

    Each process adds its cards and its XLA caches to `seen.txt` in the folder.
    """
    install(folder, "jax_cuda12_plugin", "[jax_plugins]\nxla_cuda12 = broken_cuda\n")
    (folder / "broken_cuda.py").write_text(PLUGIN)
    return {"PYTHONPATH": f"{toys.ROOT}{os.pathsep}{folder}", "JAX_PLATFORMS": ""}


def programs(folder, **scripts):
    """Writes shell scripts, and returns a PATH that finds them first."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, script in scripts.items():
        path = folder / name.replace("_", "-")
        path.write_text(f"#!/usr/bin/env bash\n{script}\n")
        path.chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"
