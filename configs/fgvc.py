"""FGVC: `--config=configs/fgvc.py:cub`. With no task, `train` runs flowers and `suite` all 5."""

from ml_collections import ConfigDict

from pib_jax.config import benchmark_config


def get_config(task: str = "") -> ConfigDict:
    return benchmark_config("fgvc", task)
