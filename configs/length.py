"""A study on VTAB-1k: VPT against PIB as the prompts get longer (the paper's Figure 3)."""

from ml_collections import ConfigDict

from pib_jax.config import benchmark_config


def get_config(task: str = "") -> ConfigDict:
    config = benchmark_config("vtab", task)
    config.suite.sweep = {"model.prompt_length": (1, 5, 10, 50, 100, 200)}
    return config
