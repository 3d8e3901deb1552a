"""HTA: `--config=configs/hta.py:gtsrb`. With no task, `train` runs dtd and `suite` all 10."""

from ml_collections import ConfigDict

from pib_jax.config import benchmark_config


def get_config(task: str = "") -> ConfigDict:
    return benchmark_config("hta", task)
