"""VTAB-1k: `--config=configs/vtab.py:dtd`. With no task, `train` runs eurosat, `suite` all 19."""

from ml_collections import ConfigDict

from pib_jax.config import benchmark_config


def get_config(task: str = "") -> ConfigDict:
    return benchmark_config("vtab", task)
